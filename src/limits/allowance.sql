-- Enforcing concurrency limits, rates, holds and tenants' pauses.
--
-- A limit has a scope: a whole queue, which functions name by a NULL tenant and tables by per_tenant = false, or one
-- tenant of it. The claims of a limited queue run one at a time. Each asks for its allowance, takes no more than that,
-- and is charged for what it took.

-- What a scope may start now.
CREATE TYPE allowance AS (
    tenant      text COLLATE "C",
    weight      integer,
    free        integer,     -- starts
    spare       integer,     -- how many of those may be prefetched
    cause       text,        -- why there are none: 'paused', 'hold', 'rate' or 'concurrency'
    until       timestamptz, -- the end of the pause or the hold, or the next permit
    holders     bigint[],    -- this and the next two are its usage, and NULL if it has no such limit
    recounted   integer,
    slices      rate_slice[],
    rate_count  integer,
    rate_period float8
);

CREATE TYPE charge AS (may allowance, leases bigint[]);

CREATE FUNCTION no_limit() RETURNS allowance IMMUTABLE
RETURN ROW(NULL, 1, 2147483647, 2147483647, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::allowance;

-- How long a start counts against a rate. A handler begins a little after its claim, and not always equally soon, so a
-- margin of 3% keeps the limit true for the service that the handler calls.
CREATE FUNCTION rate_window(_period float8) RETURNS interval IMMUTABLE
RETURN seconds(_period + least(_period * 0.03, 1));

-- A prefetched task that is given back has spent its permit, so only permits that come at least every 100 ms may be risked.
CREATE FUNCTION has_scarce_permits(_count integer, _period float8) RETURNS boolean IMMUTABLE
RETURN (_period > 0.1 * _count) IS TRUE;

-- The starts that count against a rate, and when the next permit comes if none is left.
CREATE FUNCTION rate_use(_slices rate_slice[], _count integer, _period float8, _now timestamptz, OUT used bigint, OUT until timestamptz)
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    used := 0;
    FOR _index IN REVERSE cardinality(_slices)..1 LOOP
        EXIT WHEN (_slices[_index]).last_start <= _now - rate_window(_period);
        used := used + (_slices[_index]).starts;
        IF used >= _count THEN
            until := (_slices[_index]).last_start + rate_window(_period);
            RETURN;
        END IF;
    END LOOP;
END $$;

-- Adds starts to a rate's slices, and drops the slices that have left the window. A slice spans at most 1/40 of the
-- period, which is therefore the most that counting in slices costs of the rate.
CREATE FUNCTION add_starts(_slices rate_slice[], _starts integer, _period float8, _at timestamptz) RETURNS rate_slice[]
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _first integer := 1;
    _last integer := cardinality(_slices);
    _newest rate_slice := _slices[_last];
BEGIN
    WHILE (_slices[_first]).last_start <= least(_at, clock()) - rate_window(_period) LOOP
        _first := _first + 1;
    END LOOP;
    -- The comparison also merges after the clock was set back, which keeps the slices in order.
    IF floor(date_part('epoch', _newest.last_start) * 40 / _period) >= floor(date_part('epoch', _at) * 40 / _period) THEN
        RETURN _slices[_first:_last - 1] || ROW(greatest(_newest.last_start, _at), _newest.starts + _starts)::rate_slice;
    END IF;
    RETURN _slices[_first:_last] || ROW(_at, _starts)::rate_slice;
END $$;

-- What each of the scopes may start, for a claim that has _room. Past that, a figure may be too low. It writes nothing
-- unless _saves, which needs the queue's claim lock.
--
-- Only the first half of a limit may be prefetched, so that one process cannot hoard it. A rate whose count is under
-- 2,000, whatever its period, is not prefetched, because a buffered task starts late.
CREATE FUNCTION allowances(_queue text, _tenants text[], _room integer, _now timestamptz, _saves boolean) RETURNS allowance[]
LANGUAGE plpgsql AS $$
DECLARE
    _any constant integer := (no_limit()).free;
    _rules queue := (SELECT queue FROM queue WHERE name = _queue);
BEGIN
    RETURN ARRAY(
        SELECT ROW(tenant, weight, CASE WHEN cause IS NULL THEN least(rate_count - (rate).used, concurrency - slots, _any) ELSE 0 END,
                   CASE WHEN cause IS NOT NULL OR rate_count < 2000 OR has_scarce_permits(rate_count, rate_period) THEN 0
                        ELSE greatest(least(rate_count / 2 - (rate).used, concurrency / 2 - slots, _any), 0) END,
                   cause, CASE cause WHEN 'paused' THEN 'infinity' WHEN 'hold' THEN held_until ELSE (rate).until END,
                   holders, CASE WHEN recounts THEN slots ELSE recounted END, slices, rate_count, rate_period)::allowance
        FROM unnest(_tenants) WITH ORDINALITY s (tenant, n), LATERAL (
            SELECT coalesce(o.weight, 1) AS weight, o.paused, o.held_until,
                   coalesce(o.concurrency,
                            CASE WHEN s.tenant IS NULL THEN _rules.concurrency ELSE _rules.tenant_concurrency END) AS concurrency,
                   coalesce(o.rate_count,
                            CASE WHEN s.tenant IS NULL THEN _rules.rate_count ELSE _rules.tenant_rate_count END) AS rate_count,
                   coalesce(o.rate_period,
                            CASE WHEN s.tenant IS NULL THEN _rules.rate_period ELSE _rules.tenant_rate_period END) AS rate_period,
                   coalesce(u.holders, '{}') AS recorded, coalesce(u.recounted, 0) AS recounted, coalesce(u.slices, '{}') AS starts
            FROM (SELECT) one
            LEFT JOIN limit_override o ON (o.queue, o.per_tenant, o.tenant) = (_queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''))
            LEFT JOIN limit_usage u ON (u.queue, u.per_tenant, u.tenant) = (_queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''))
            OFFSET 0) limits,
        -- The second condition keeps the list of holders short under a limit that is never reached.
        LATERAL (SELECT cardinality(recorded) + _room::bigint > concurrency / 2
                     OR cardinality(recorded) > 1.5 * recounted + 32 AS recounts) due,
        LATERAL (SELECT CASE WHEN recounts THEN ARRAY(SELECT * FROM live_holders(_queue, recorded, _now, _saves))
                             WHEN concurrency IS NOT NULL THEN recorded END AS holders,
                        CASE WHEN rate_count IS NOT NULL THEN starts END AS slices, rate_use(starts, rate_count, rate_period, _now) AS rate
                 OFFSET 0) used,
        LATERAL (SELECT cardinality(holders) AS slots) taken,
        LATERAL (SELECT CASE WHEN paused THEN 'paused' WHEN held_until > _now THEN 'hold' WHEN (rate).until IS NOT NULL THEN 'rate'
                             WHEN slots >= concurrency THEN 'concurrency' END AS cause) why
        ORDER BY n);
END $$;

-- Records leases that start at _at against the limits of their scopes.
CREATE FUNCTION charge_limits(_queue text, _charges charge[], _at timestamptz) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO limit_usage (queue, per_tenant, tenant, holders, recounted, slices, forget_at)
    SELECT _queue, (may).tenant IS NOT NULL, coalesce((may).tenant, ''),
           CASE WHEN (may).holders IS NULL THEN '{}' ELSE (may).holders || leases END, (may).recounted,
           coalesce(add_starts((may).slices, cardinality(leases), (may).rate_period, _at), '{}'),
           -- Rounding keeps the indexed time the same for a while, so that most updates write no index entry.
           date_bin('5 seconds', _at + rate_window(coalesce((may).rate_period, 0)) + interval '6 seconds', 'epoch')
    FROM unnest(_charges) WHERE (may).holders IS NOT NULL OR (may).slices IS NOT NULL
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = excluded.holders, recounted = excluded.recounted, slices = excluded.slices, forget_at = excluded.forget_at;
END $$;

-- Whether a scope's row is needed when it has no hold.
CREATE FUNCTION has_settings(_scope limit_override) RETURNS boolean IMMUTABLE
RETURN _scope.paused OR num_nonnulls(_scope.weight, _scope.concurrency, _scope.rate_count) > 0;

-- Deletes up to _limit rows of each kind that tenants and holds leave behind. Returns the present if more may be left.
CREATE FUNCTION forget_idle_scopes(_limit integer, _now timestamptz) RETURNS timestamptz
LANGUAGE sql AS $$
    WITH unused AS MATERIALIZED (
        SELECT ctid AS place, EXISTS (SELECT FROM live_holders(queue, holders, '-infinity', false)) AS stays
        FROM limit_usage WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED
    ), ended AS MATERIALIZED (
        SELECT ctid AS place, has_settings(o) AS stays
        FROM limit_override o WHERE held_until <= _now ORDER BY held_until LIMIT _limit FOR UPDATE SKIP LOCKED
    ), forgotten AS (DELETE FROM limit_usage WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE NOT stays))),
    postponed AS (UPDATE limit_usage SET forget_at = _now + interval '30 seconds'
                  WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE stays))),
    bare_holds AS (DELETE FROM limit_override WHERE ctid = ANY (ARRAY(SELECT place FROM ended WHERE NOT stays))),
    other_holds AS (UPDATE limit_override SET held_until = NULL WHERE ctid = ANY (ARRAY(SELECT place FROM ended WHERE stays)))
    SELECT _now WHERE _limit IN ((SELECT count(*) FROM unused), (SELECT count(*) FROM ended))
$$;

-- Enforcing concurrency limits, rates, holds and tenants' pauses.
--
-- The claims of a limited queue run one at a time, under an advisory lock. Each asks for its allowance,
-- takes no more than that, and records what it took. A slot is a live lease and not a counter, so nothing
-- can leak: the recorded holders are only an upper bound, which is recounted whenever it matters.

CREATE OR REPLACE FUNCTION rules_of(_queue text) RETURNS queue_rules
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT ROW(_queue, q.concurrency, q.rate_count, q.rate_period, q.tenant_concurrency, q.tenant_rate_count,
                   q.tenant_rate_period,
                   num_nonnulls(q.concurrency, q.rate_count) > 0
                       OR EXISTS (SELECT FROM limit_override WHERE queue = _queue AND per_tenant = false),
                   num_nonnulls(q.tenant_concurrency, q.tenant_rate_count) > 0
                       OR EXISTS (SELECT FROM limit_override WHERE queue = _queue AND per_tenant = true))::queue_rules
        FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue);
END $$;

-- The settings that apply to a scope: its overrides, and the queue's limits for what those leave unset.
CREATE OR REPLACE FUNCTION scope_limits(_rules queue_rules, _tenant text)
RETURNS TABLE (weight integer, concurrency integer, rate_count integer, rate_period float8, paused boolean, held_until timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(o.weight, 1),
           coalesce(o.concurrency, CASE WHEN _tenant IS NULL THEN (_rules).concurrency ELSE (_rules).tenant_concurrency END),
           coalesce(o.rate_count, CASE WHEN _tenant IS NULL THEN (_rules).rate_count ELSE (_rules).tenant_rate_count END),
           coalesce(o.rate_period, CASE WHEN _tenant IS NULL THEN (_rules).rate_period ELSE (_rules).tenant_rate_period END),
           o.paused, o.held_until
    FROM (SELECT) one LEFT JOIN limit_override o
        ON o.queue = (_rules).queue AND o.per_tenant = (_tenant IS NOT NULL) AND o.tenant = coalesce(_tenant, '')
$$;

-- How long a start counts against a rate. A handler begins a little after its claim, and not always equally
-- soon, so a margin of 3% keeps the limit true for the service that the handler calls.
CREATE OR REPLACE FUNCTION rate_window(_period float8) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN seconds(_period + least(_period * 0.03, 1));

-- Adds starts to a rate's slices, and drops the slices that have left the window. A slice spans at most
-- 1/40 of the period, which is therefore the most that counting in slices costs of the rate.
CREATE OR REPLACE FUNCTION add_starts(_slices rate_slice[], _starts integer, _period float8, _now timestamptz)
RETURNS rate_slice[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _first integer := 1;
    _last integer := cardinality(_slices);
    _newest rate_slice := _slices[_last];
BEGIN
    WHILE (_slices[_first]).last_start <= _now - rate_window(_period) LOOP
        _first := _first + 1;
    END LOOP;
    -- The comparison also merges after the clock was set back, which keeps the slices in order.
    IF floor(date_part('epoch', _newest.last_start) * 40 / _period) >= floor(date_part('epoch', _now) * 40 / _period) THEN
        RETURN _slices[_first:_last - 1] || ROW(greatest(_newest.last_start, _now), _newest.starts + _starts)::rate_slice;
    END IF;
    RETURN _slices[_first:_last] || ROW(_now, _starts)::rate_slice;
END $$;

-- Returns those of a scope's recorded holders that have a live lease. With _saves, which needs the queue's
-- claim lock, it also forgets the others. The rows _picked are about to be leased again, and must not move.
CREATE OR REPLACE FUNCTION recount_holders(
    _queue text, _tenant text, _holders bigint[], _now timestamptz, _saves boolean, _picked tid[])
RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _live bigint[];
    _lapsed bigint[];
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE lease_until > _now), '{}'), array_agg(id) FILTER (WHERE lease_until <= _now)
    INTO _live, _lapsed
    FROM work
    WHERE id = ANY (_holders) AND token IS DISTINCT FROM slot_lost_token AND (_tenant IS NULL OR coalesce(tenant, '') = _tenant)
      AND (lease_until > _now OR _picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)));
    IF NOT _saves THEN
        RETURN _live;
    END IF;

    IF _lapsed IS NOT NULL THEN
        -- A lease that ran out loses its slot only once it can no longer be renewed. If its row is locked,
        -- a renewal may be committing, so it still counts.
        WITH lost AS (
            UPDATE work SET slot_lost_token = token
            WHERE id = ANY (ARRAY(SELECT id FROM work WHERE id = ANY (_lapsed) AND lease_until <= _now FOR UPDATE SKIP LOCKED))
            RETURNING id
        )
        SELECT _live || ARRAY(SELECT unnest(_lapsed) EXCEPT SELECT id FROM lost) INTO _live;
    END IF;
    UPDATE limit_usage SET holders = _live, recounted = cardinality(_live)
    WHERE queue = _queue AND per_tenant = (_tenant IS NOT NULL) AND tenant = coalesce(_tenant, '')
      AND (cardinality(_live) < cardinality(_holders) OR cardinality(_live) > 2 * recounted);
    RETURN _live;
END $$;

-- What a scope may start, for a claim that wants _wanted starts and has room for _room. Numbers that are
-- larger than those may be too low. It writes nothing unless _saves, which needs the queue's claim lock.
--
-- Only the first half of a limit may be prefetched, so that one process cannot hoard it. A rate under 2,000
-- is never prefetched, because a buffered task starts late, and wastes its permit if it is given back.
CREATE OR REPLACE FUNCTION allowance_of(
    _rules queue_rules, _tenant text, _wanted integer, _room integer, _now timestamptz, _saves boolean,
    _picked tid[] DEFAULT NULL)
RETURNS allowance
LANGUAGE plpgsql AS $$
DECLARE
    _scope record;
    _allowance allowance;
    _slice rate_slice;
    _used bigint := 0;
    _holders bigint[];
BEGIN
    SELECT l.*, coalesce(u.holders, '{}') AS holders, u.recounted, u.slices INTO _scope
    FROM scope_limits(_rules, _tenant) l LEFT JOIN limit_usage u
        ON u.queue = _rules.queue AND u.per_tenant = (_tenant IS NOT NULL) AND u.tenant = coalesce(_tenant, '');
    IF _scope.paused THEN
        RETURN ROW(_scope.weight, 0, 0, 'paused', NULL, NULL, NULL)::allowance;
    ELSIF _scope.held_until > _now THEN
        RETURN ROW(_scope.weight, 0, 0, 'hold', _scope.held_until, NULL, NULL)::allowance;
    END IF;
    _allowance := ROW(_scope.weight, 2147483647, 2147483647, NULL, NULL, NULL, NULL);

    IF _scope.rate_count IS NOT NULL THEN
        FOR _index IN REVERSE coalesce(cardinality(_scope.slices), 0)..1 LOOP
            _slice := _scope.slices[_index];
            EXIT WHEN _slice.last_start <= _now - rate_window(_scope.rate_period);
            _used := _used + _slice.starts;
            IF _used >= _scope.rate_count THEN
                RETURN ROW(_scope.weight, 0, 0, 'rate', _slice.last_start + rate_window(_scope.rate_period),
                           _scope.rate_period / _scope.rate_count, NULL)::allowance;
            END IF;
        END LOOP;
        _allowance.free := _scope.rate_count - _used;
        _allowance.spare := CASE WHEN _scope.rate_count < 2000 THEN 0 ELSE greatest(_scope.rate_count / 2 - _used, 0) END;
    END IF;

    IF _scope.concurrency IS NOT NULL THEN
        _holders := _scope.holders;
        _used := cardinality(_holders);
        -- The last condition keeps the list short under a limit that is never reached.
        IF _used > 0 AND (_used + _wanted >= _scope.concurrency OR (_room > _wanted AND _used + _room > _scope.concurrency / 2)
                          OR _used > 2 * _scope.recounted + 32) THEN
            _holders := recount_holders(_rules.queue, _tenant, _holders, _now, _saves, _picked);
            _used := cardinality(_holders);
        END IF;
        IF _used >= _scope.concurrency THEN
            RETURN ROW(_scope.weight, 0, 0, 'concurrency', NULL, NULL, _holders)::allowance;
        END IF;
        _allowance.free := least(_allowance.free, _scope.concurrency - _used);
        _allowance.spare := least(_allowance.spare, greatest(_scope.concurrency / 2 - _used, 0));
    END IF;
    RETURN _allowance;
END $$;

-- The allowance of a whole claim. If no task names a tenant, all belong to the tenant '', whose limits then
-- bind the whole claim too.
CREATE OR REPLACE FUNCTION claim_allowance(
    _rules queue_rules, _has_tenants boolean, _wanted integer, _room integer, _now timestamptz, _saves boolean)
RETURNS allowance
LANGUAGE plpgsql AS $$
DECLARE
    _queue allowance := CASE WHEN _rules.for_queue THEN allowance_of(_rules, NULL, _wanted, _room, _now, _saves)
                             ELSE ROW(1, 2147483647, 2147483647, NULL, NULL, NULL, NULL)::allowance END;
    _tenant allowance;
BEGIN
    IF _has_tenants OR NOT _rules.for_tenants OR _queue.free = 0 THEN
        RETURN _queue;
    END IF;
    _tenant := allowance_of(_rules, '', _wanted, _room, _now, _saves);
    _tenant.free := least(_tenant.free, _queue.free);
    _tenant.spare := least(_tenant.spare, _queue.spare);
    RETURN _tenant;
END $$;

-- Records the leases of a claim, given as in claim_result. Returns whether any limit counted them.
CREATE OR REPLACE FUNCTION charge_limits(_rules queue_rules, _ids bigint[], _tenants text[], _holders bigint[], _now timestamptz)
RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- A batch is one lease, which its key's row carries.
    IF _holders IS NOT NULL THEN
        SELECT array_agg(id), array_agg(tenant) INTO _ids, _tenants FROM work WHERE id = ANY (_holders);
    END IF;
    INSERT INTO limit_usage AS u (queue, per_tenant, tenant, holders, slices, forget_at)
    SELECT _rules.queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''),
           CASE WHEN l.concurrency IS NULL THEN '{}' ELSE s.ids END,
           CASE WHEN l.rate_count IS NULL THEN '{}' ELSE add_starts(coalesce((
               SELECT slices FROM limit_usage
               WHERE queue = _rules.queue AND per_tenant = (s.tenant IS NOT NULL) AND tenant = coalesce(s.tenant, '')), '{}'),
               cardinality(s.ids), l.rate_period, _now) END,
           -- Rounding keeps the indexed time the same for a while, so that most updates write no index entry.
           date_bin('5 seconds', _now + rate_window(coalesce(l.rate_period, 0)) + interval '6 seconds', 'epoch')
    FROM (SELECT NULL::text COLLATE "C" AS tenant, _ids AS ids WHERE _rules.for_queue
          UNION ALL
          SELECT coalesce(tenant, '') COLLATE "C", array_agg(id)
          FROM (SELECT unnest(_ids) AS id, unnest(_tenants) AS tenant WHERE _rules.for_tenants) leased GROUP BY 1) s,
         LATERAL (SELECT * FROM scope_limits(_rules, s.tenant) OFFSET 0) l
    WHERE num_nonnulls(l.concurrency, l.rate_count) > 0
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = u.holders || excluded.holders, slices = excluded.slices, forget_at = excluded.forget_at;
    RETURN FOUND;
END $$;

-- Adds to a hint what a consumer needs to know about scopes that may start nothing, and makes sure that a
-- slot which is freed notifies. Only leases that somebody waits for pay for that with a slower ack.
CREATE OR REPLACE FUNCTION await_limits(_hint poll_hint, _blocked allowance[], _now timestamptz) RETURNS poll_hint
LANGUAGE plpgsql AS $$
DECLARE
    _scope allowance;
    _permit allowance;
    _holders bigint[];
    _slots record;
BEGIN
    FOREACH _scope IN ARRAY _blocked LOOP
        _hint.limited := true;
        _holders := _holders || _scope.holders;
        IF _scope.cause = 'hold' THEN
            _hint.next_at := least(_hint.next_at, _scope.until);
        ELSIF _scope.cause = 'rate' AND (_permit.until IS NULL OR _scope.until < _permit.until) THEN
            _permit := _scope;
        END IF;
    END LOOP;

    IF _holders IS NOT NULL THEN
        WITH leases AS MATERIALIZED (
            SELECT id, lease_until, slot_awaited IS TRUE AS awaited FROM work WHERE id = ANY (_holders) AND token IS NOT NULL
        ), marked AS (
            UPDATE work SET slot_awaited = true, needs_finish = true
            WHERE id = ANY (ARRAY(SELECT id FROM work WHERE id = ANY (ARRAY(SELECT id FROM leases WHERE NOT awaited))
                                    AND token IS NOT NULL FOR UPDATE SKIP LOCKED))
            RETURNING 1
        )
        SELECT count(*) < (SELECT count(DISTINCT id) FROM unnest(_holders) id) AS freed,
               min(lease_until) FILTER (WHERE lease_until > _now) AS first_end,
               count(*) FILTER (WHERE NOT awaited) > (SELECT count(*) FROM marked) OR min(lease_until) <= _now AS locked
        INTO _slots FROM leases;
        _hint.ready := greatest(_hint.ready, _slots.freed::integer);
        _hint.next_at := least(_hint.next_at, _slots.first_end);
        -- A lease whose row is locked may be ending with no notification.
        _hint.contended := _hint.contended OR _slots.locked IS TRUE;
    END IF;

    IF _permit.until <= coalesce(_hint.next_at, 'infinity') THEN
        _hint.slack := least(64 * _permit.spacing, 5, date_part('epoch', _hint.next_at - _permit.until));
        _hint.next_at := _permit.until;
    END IF;
    RETURN _hint;
END $$;

-- Wakes a queue's consumers of both kinds, since they share its limits.
CREATE OR REPLACE FUNCTION notify_consumers(_queue text) RETURNS boolean
LANGUAGE sql
RETURN notify(work_topic(_queue, false)) = notify(work_topic(_queue, true));

-- Deletes up to _limit rows of each kind that tenants and holds leave behind. Returns whether more may be left.
CREATE OR REPLACE FUNCTION forget_idle_scopes(_queues text[], _limit integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _more boolean;
BEGIN
    WITH unused AS MATERIALIZED (
        SELECT ctid AS place, EXISTS (
            SELECT FROM work WHERE id = ANY (u.holders) AND token IS DISTINCT FROM slot_lost_token AND token IS NOT NULL) AS has_leases
        FROM limit_usage u WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED
    ), forgotten AS (
        DELETE FROM limit_usage WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE NOT has_leases))
    ), postponed AS (
        UPDATE limit_usage SET forget_at = _now + interval '30 seconds'
        WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE has_leases))
    ), ended_holds AS MATERIALIZED (
        SELECT ctid AS place, paused OR num_nonnulls(weight, concurrency, rate_count) > 0 AS has_settings
        FROM limit_override WHERE held_until <= _now ORDER BY held_until LIMIT _limit FOR UPDATE SKIP LOCKED
    ), bare_holds AS (
        DELETE FROM limit_override WHERE ctid = ANY (ARRAY(SELECT place FROM ended_holds WHERE NOT has_settings))
    ), other_holds AS (
        UPDATE limit_override SET held_until = NULL WHERE ctid = ANY (ARRAY(SELECT place FROM ended_holds WHERE has_settings))
    ), cursors AS (
        DELETE FROM tenant_cursor WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM tenant_cursor c
            WHERE c.queue = ANY (_queues) AND (
                SELECT true FROM work w
                WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(c.queue, c.keyed, true) AND w.priority = c.priority
                ORDER BY w.due_at DESC LIMIT 1) IS NULL
            LIMIT _limit FOR UPDATE SKIP LOCKED))
    )
    SELECT _limit IN ((SELECT count(*) FROM unused), (SELECT count(*) FROM ended_holds)) INTO _more;
    RETURN _more;
END $$;

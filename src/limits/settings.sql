-- Changing the settings of queues and tenants, and saying what they hold back. The caller has checked every value.
--
-- A change is a JSON object with only the columns that it sets, so two changes at the same time both take effect. Once
-- it commits, no claim that saw the old settings is in flight. Its field `was` may have what those columns must hold.

-- Lets a change through that has been made already, since it is sent again after a lost reply.
CREATE FUNCTION refuse_stale(_row anyelement, _change jsonb) RETURNS void
LANGUAGE sql AS $$
    SELECT refuse('someone else has changed that limit meanwhile')
    WHERE _row IS DISTINCT FROM jsonb_populate_record(_row, _change -> 'was') AND _row IS DISTINCT FROM jsonb_populate_record(_row, _change)
$$;

CREATE FUNCTION change_queue(_queue text, _change jsonb) RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO queue (name) VALUES (_queue) ON CONFLICT DO NOTHING;
    PERFORM refuse_stale(q, _change) FROM queue q WHERE name = _queue;
    UPDATE queue q SET (paused, keep_dead, concurrency, rate_count, rate_period, tenant_concurrency, tenant_rate_count, tenant_rate_period) = (
        SELECT paused, keep_dead, concurrency, rate_count, rate_period, tenant_concurrency, tenant_rate_count, tenant_rate_period
        FROM jsonb_populate_record(q, _change))
    WHERE name = _queue;
    DELETE FROM queue WHERE name = _queue AND NOT paused
        AND num_nonnulls(keep_dead, concurrency, rate_count, tenant_concurrency, tenant_rate_count) = 0;
    PERFORM unblock_turns(_queue, NULL) WHERE _change ?| '{tenant_concurrency, tenant_rate_count}';
    PERFORM notify_consumers(_queue);
END $$;

-- The same for one tenant, or for the hold of the whole queue if _tenant is NULL.
CREATE FUNCTION change_scope(_queue text, _tenant text, _change jsonb) RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _place tid;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_override AS o (queue, per_tenant, tenant) VALUES (_queue, _tenant IS NOT NULL, coalesce(_tenant, ''))
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET paused = o.paused RETURNING ctid INTO _place;
    PERFORM refuse_stale(o, _change) FROM limit_override o WHERE ctid = _place;
    UPDATE limit_override o SET (weight, concurrency, rate_count, rate_period, paused, held_until) = (
        SELECT weight, concurrency, rate_count, rate_period, paused, held_until FROM jsonb_populate_record(o, _change))
    WHERE ctid = _place RETURNING ctid INTO _place;
    DELETE FROM limit_override WHERE ctid = _place AND NOT paused AND num_nonnulls(weight, concurrency, rate_count, held_until) = 0;
    PERFORM unblock_turns(_queue, _tenant) WHERE _tenant IS NOT NULL;
    PERFORM notify_consumers(_queue);
END $$;

-- Lets a scope start nothing for _seconds. It never shortens a hold, as handlers may report in any order.
CREATE FUNCTION extend_hold(_queue text, _tenant text, _seconds float8) RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
BEGIN
    INSERT INTO limit_override AS o (queue, per_tenant, tenant, held_until)
    VALUES (_queue, _tenant IS NOT NULL, coalesce(_tenant, ''), clock() + seconds(_seconds))
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET held_until = greatest(o.held_until, excluded.held_until);
END $$;

-- Up to _limit of the tenants that have overrides, a pause or a hold, by name from _from on.
CREATE FUNCTION tenant_settings(_queue text, _from text, _limit integer)
RETURNS TABLE (tenant text, weight integer, concurrency integer, rate_count integer, rate_period float8, paused boolean, held_for float8)
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    RETURN QUERY
    SELECT o.tenant, o.weight, o.concurrency, o.rate_count, o.rate_period, o.paused,
           CASE WHEN o.held_until > _now THEN date_part('epoch', o.held_until - _now) END
    FROM limit_override o
    WHERE o.queue = _queue AND o.per_tenant = true AND o.tenant >= _from COLLATE "C" AND o.tenant <> ''
      AND (o.paused OR o.held_until > _now OR num_nonnulls(o.weight, o.concurrency, o.rate_count) > 0)
    ORDER BY o.tenant LIMIT _limit;
END $$;

-- The first of the scopes that could start nothing now, and why. It returns no row if all could.
CREATE FUNCTION held_back(_queue text, _tenants text[]) RETURNS TABLE (cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    RETURN QUERY SELECT a.cause, a.tenant IS NOT NULL, date_part('epoch', nullif(a.until, 'infinity') - _now)
    FROM unnest(allowances(rules_of(_queue), _tenants, 1, _now, _saves => false)) a WHERE a.cause IS NOT NULL LIMIT 1;
END $$;

-- The same for a queue's ready work, judged by the tenants of the first 100 tasks of each lane and priority. A rule of
-- the whole queue comes before a tenant's.
CREATE FUNCTION queue_held_back(_queue text) RETURNS TABLE (cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
    _tenants text[];
BEGIN
    IF EXISTS (SELECT FROM queue WHERE name = _queue) OR EXISTS (SELECT FROM limit_override WHERE queue = _queue) THEN
        _tenants := ARRAY(
            SELECT coalesce(r.tenant, '') FROM (VALUES (false), (true)) k (keyed), (VALUES (0), (tenant_bit())) t (bit), LATERAL (
                SELECT tenant FROM claimable_rows(_queue, start_scan(whole_lane(lane_of(_queue, keyed) | bit), _now), _now) LIMIT 100) r
            UNION
            SELECT b.tenant FROM (VALUES (false), (true)) k (keyed), LATERAL (
                SELECT tenant FROM turn WHERE ~lane = ~(lane_of(_queue, keyed) | tenant_bit()) AND tenant >= '' AND is_blocked LIMIT 100) b);
        RETURN QUERY SELECT * FROM held_back(_queue, NULL::text || _tenants) WHERE _tenants <> '{}';
    END IF;
END $$;

-- The same for one task that is ready. The tenant's reason comes first, since the queue's slots and permits come and go.
CREATE FUNCTION task_held_back(_id bigint) RETURNS TABLE (cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql {bounded_entry} AS $$
BEGIN
    RETURN QUERY SELECT h.* FROM tasks t, held_back(t.queue, ARRAY[coalesce(t.tenant, ''), NULL]) h WHERE t.id = _id AND t.state = 'ready';
END $$;

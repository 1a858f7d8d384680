-- Changing the settings of queues and tenants, and saying what they hold back. The caller has checked every value.
--
-- A change is a JSON object with only the columns that it sets, so two changes at the same time both take effect. Once
-- it commits, no claim that saw the old settings is in flight. Its field `was` may have what those columns must hold.

-- A row with a change applied. A change that has been made already is let through, since it is sent again after a lost reply.
CREATE FUNCTION changed(_row anyelement, _change jsonb) RETURNS anyelement
LANGUAGE sql AS $$
    SELECT refuse('someone else has changed that limit meanwhile')
    WHERE _row IS DISTINCT FROM jsonb_populate_record(_row, _change -> 'was')
      AND _row IS DISTINCT FROM jsonb_populate_record(_row, _change);
    SELECT jsonb_populate_record(_row, _change)
$$;

CREATE FUNCTION change_queue(_queue text, _change jsonb) RETURNS void
LANGUAGE sql {bounded_entry} AS $$
    SELECT pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO queue (name) VALUES (_queue) ON CONFLICT DO NOTHING;
    WITH old AS (DELETE FROM queue WHERE name = _queue RETURNING queue)
    INSERT INTO queue SELECT new.* FROM old, changed(queue, _change) new
    WHERE paused OR num_nonnulls(keep_dead, concurrency, rate_count, tenant_concurrency, tenant_rate_count) > 0;
    SELECT notify_consumers(_queue), CASE WHEN _change ?| '{tenant_concurrency, tenant_rate_count}' THEN unblock_turns(_queue, NULL) END
$$;

-- The same for one tenant, or for the hold of the whole queue if _tenant is NULL.
CREATE FUNCTION change_scope(_queue text, _tenant text, _change jsonb) RETURNS void
LANGUAGE sql {bounded_entry} AS $$
    SELECT pg_advisory_xact_lock(lock_id('pause', _queue)), extend_hold(_queue, _tenant, NULL);
    WITH old AS (DELETE FROM limit_override o
                 WHERE (queue, per_tenant, tenant) = (_queue, _tenant IS NOT NULL, coalesce(_tenant, '')) RETURNING o)
    INSERT INTO limit_override SELECT new.* FROM old, changed(o, _change) new WHERE has_settings(new) OR held_until IS NOT NULL;
    SELECT notify_consumers(_queue), CASE WHEN _tenant IS NOT NULL THEN unblock_turns(_queue, _tenant) END
$$;

CREATE FUNCTION queue_settings(_queue text) RETURNS queue STABLE {bounded_entry}
RETURN (SELECT queue FROM queue WHERE name = _queue);

-- Lets a scope start nothing for _seconds. It never shortens a hold, as handlers may report in any order. With NULL it
-- only locks the scope's row, which it makes if there is none.
CREATE FUNCTION extend_hold(_queue text, _tenant text, _seconds float8) RETURNS void
LANGUAGE sql {bounded_entry} AS $$
    INSERT INTO limit_override AS o (queue, per_tenant, tenant, held_until)
    VALUES (_queue, _tenant IS NOT NULL, coalesce(_tenant, ''), clock() + seconds(_seconds))
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET held_until = greatest(o.held_until, excluded.held_until)
$$;

-- Up to _limit of the tenants that have overrides, a pause or a hold, by name from _from on.
CREATE FUNCTION tenant_settings(_queue text, _from text, _limit integer)
RETURNS TABLE (tenant text, weight integer, concurrency integer, rate_count integer, rate_period float8, paused boolean, held_for float8)
LANGUAGE sql {bounded_entry} AS $$
    SELECT tenant, weight, concurrency, rate_count, rate_period, paused,
           nullif(greatest(date_part('epoch', held_until - statement_clock()), 0), 0)
    FROM limit_override o WHERE queue = _queue AND per_tenant = true AND tenant >= _from COLLATE "C" AND tenant <> ''
      AND (has_settings(o) OR held_until > statement_clock()) ORDER BY tenant LIMIT _limit
$$;

CREATE TYPE hindrance AS (cause text, per_tenant boolean, seconds float8);

-- The first of the scopes that could start nothing now, and why. It returns no row if all could.
CREATE FUNCTION held_back(_queue text, _tenants text[]) RETURNS SETOF hindrance
LANGUAGE sql STABLE AS $$
    SELECT cause, tenant IS NOT NULL, date_part('epoch', nullif(until, 'infinity') - statement_clock())
    FROM unnest(allowances(_queue, _tenants, 1, statement_clock(), _saves => false)) WHERE cause IS NOT NULL LIMIT 1
$$;

-- The same for a queue's ready work, judged by the tenants of the first 100 tasks of each lane and priority. A rule of
-- the whole queue comes before a tenant's.
CREATE FUNCTION queue_held_back(_queue text) RETURNS SETOF hindrance
LANGUAGE sql {bounded_entry} AS $$
    SELECT h.* FROM (SELECT array_agg(DISTINCT coalesce(tenant, '')) AS tenants FROM tenant_lanes(ARRAY[_queue]) l, LATERAL (
        SELECT r.tenant FROM (VALUES (l.lane), (l.lane & ~tenant_bit())) kinds (lane),
             start_scan(whole_lane(kinds.lane), statement_clock()) s,
             LATERAL (SELECT tenant FROM claimable_rows(_queue, s, statement_clock(), 'any') LIMIT 100) r
        UNION ALL (SELECT tenant FROM turn WHERE ~lane = ~l.lane AND tenant >= '' AND is_blocked LIMIT 100)) ready
        WHERE EXISTS (SELECT FROM queue WHERE name = _queue) OR EXISTS (SELECT FROM limit_override WHERE queue = _queue)) t,
    held_back(_queue, NULL::text || tenants) h WHERE tenants IS NOT NULL
$$;

-- The same for one task that is ready. The tenant's reason comes first, since the queue's slots and permits come and go.
CREATE FUNCTION task_held_back(_id bigint) RETURNS SETOF hindrance {bounded_entry}
BEGIN ATOMIC SELECT h.* FROM work, held_back(queue, ARRAY[coalesce(tenant, ''), NULL]) h WHERE id = _id AND state_of(work) = 'ready'; END;

-- Finding the running tasks without reading a whole queue. No index holds leases, because a claim would have to write to it.

-- The running tasks at the head of one priority of a lane, or of one tenant's part of it. Claims take tasks from the head,
-- so it stops once it has read 40 tasks in a row that are not running.
CREATE FUNCTION running_at_head(_queue text, _lane bigint, _priority smallint, _tenant text, _now timestamptz)
RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _task record;
    _idle integer := 0;
BEGIN
    FOR _task IN
        (SELECT id, lease_until FROM work
         WHERE _tenant IS NULL AND lane = _lane AND priority = _priority AND scan_at <= _now AND queue = _queue ORDER BY scan_at)
        UNION ALL
        (SELECT id, lease_until FROM work
         WHERE ~lane = ~_lane AND priority = _priority AND tenant = _tenant AND scan_at <= _now AND queue = _queue ORDER BY scan_at)
    LOOP
        IF _task.lease_until > _now THEN
            RETURN NEXT _task.id;
            _idle := 0;
        ELSE
            _idle := _idle + 1;
            EXIT WHEN _idle = 40;
        END IF;
    END LOOP;
END $$;

-- Each priority and tenant that has tasks in a lane. Each takes one index probe.
CREATE FUNCTION lane_tenants(_lane bigint) RETURNS TABLE (priority smallint, tenant text)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (priority, tenant) AS (
        (SELECT priority, tenant FROM work WHERE ~lane = ~_lane AND tenant IS NOT NULL ORDER BY priority, tenant LIMIT 1)
        UNION ALL
        SELECT n.* FROM found f, LATERAL (
            (SELECT priority, tenant FROM work WHERE ~lane = ~_lane AND priority = f.priority AND tenant > f.tenant ORDER BY tenant LIMIT 1)
            UNION ALL
            (SELECT priority, tenant FROM work WHERE ~lane = ~_lane AND priority > f.priority AND tenant IS NOT NULL ORDER BY priority, tenant LIMIT 1)
            LIMIT 1) n
    )
    SELECT * FROM found
$$;

-- The ids of a queue's running tasks of one kind.
CREATE FUNCTION running_tasks(_queue text, _keyed boolean, _now timestamptz) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _lane bigint := lane_of(_queue, false);
    _watched bigint[];
    _ids bigint[];
BEGIN
    IF _keyed THEN
        RETURN ARRAY(SELECT unnest(members) FROM key_lease
                     WHERE queue = _queue AND (SELECT lease_until FROM work WHERE id = members[1]) > _now);
    END IF;
    -- A renewal moves a task from its place.
    _ids := ARRAY(SELECT id FROM work WHERE queue = _queue AND scan_at <> due_at AND scan_at < 'infinity' AND key IS NULL AND lease_until > _now
                  UNION ALL
                  SELECT id FROM (SELECT * FROM used_priorities(_queue, false) LIMIT many_priorities()) p,
                                 running_at_head(_queue, _lane, p.priority, NULL, _now) id);
    -- Tenants' leases are all in the lease watches, among those that have ended since. After very many claims, it is
    -- cheaper to look at the head of each tenant, unless the tenants are very many too.
    _watched := ARRAY(SELECT unnest(leases) FROM turn WHERE lane = _lane | tenant_bit() AND priority = watch_priority() LIMIT 5001);
    IF cardinality(_watched) > 5000 THEN
        IF (SELECT count(*) FROM (SELECT FROM lane_tenants(_lane | tenant_bit()) LIMIT 1001) t) <= 1000 THEN
            _watched := ARRAY(SELECT id FROM lane_tenants(_lane | tenant_bit()) t,
                                             running_at_head(_queue, _lane | tenant_bit(), t.priority, t.tenant, _now) id);
        ELSE
            _watched := ARRAY(SELECT unnest(leases) FROM turn WHERE lane = _lane | tenant_bit() AND priority = watch_priority());
        END IF;
    END IF;
    RETURN ARRAY(SELECT unnest(_ids) UNION SELECT id FROM work WHERE id = ANY (_watched) AND lease_until > _now);
END $$;

-- The _limit tenants that have the most ready and running tasks. In a queue of more than 10,000 tasks, they are chosen from
-- a sample, the running tasks and the first tenants by name. Each is then counted, up to its share of 5,000 ready tasks.
CREATE FUNCTION busiest_tenants(_queue text, _limit integer)
RETURNS TABLE (tenant text, backlog bigint, running bigint, is_exact boolean, cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql {bounded_entry} AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := statement_clock();
    _lanes bigint[] := ARRAY(SELECT lane FROM (VALUES (false), (true)) k (keyed), lanes(_queue, keyed) WHERE lane & tenant_bit() <> 0);
    _is_long boolean := (SELECT count(*) > 10000 FROM (SELECT FROM work WHERE lane = ANY (_lanes) LIMIT 10001) w);
    _running bigint[] := CASE WHEN _is_long THEN running_tasks(_queue, false, _now) || running_tasks(_queue, true, _now) END;
BEGIN
    RETURN QUERY
    WITH seen (tenant, ready, running) AS (
        SELECT tenant, (state = 'ready')::integer::bigint, (state = 'running')::integer
        FROM work, state_of(scan_at, due_at, is_timer, lease_until) state
        WHERE NOT _is_long AND lane = ANY (_lanes) AND queue = _queue AND state <> 'scheduled'
        UNION ALL
        SELECT tenant, 0, 1 FROM work WHERE id = ANY (_running) AND (tenant IS NULL) IS FALSE
        UNION ALL
        SELECT w.tenant, p.weight, 0 FROM sample_pages('work', 300) p, LATERAL (
            SELECT tenant FROM work WHERE ctid BETWEEN p.first_row AND p.last_row AND queue = _queue AND (tenant IS NULL) IS FALSE
              AND state_of(scan_at, due_at, is_timer, lease_until) = 'ready' OFFSET 0) w
        WHERE _is_long
        UNION ALL
        SELECT t.tenant, 0, 0 FROM unnest(_lanes) lane, LATERAL (SELECT * FROM lane_tenants(lane) LIMIT _limit) t WHERE _is_long
    ), chosen AS MATERIALIZED (
        SELECT tenant, sum(ready) AS ready, sum(running) AS running FROM seen
        GROUP BY tenant ORDER BY sum(ready + running) DESC, tenant LIMIT _limit
    ), levels AS MATERIALIZED (
        SELECT lane, priority FROM unnest(_lanes) lane, used_priorities(_queue, lane & keyed_bit() <> 0) WHERE _is_long LIMIT many_priorities()
    ), counted AS MATERIALIZED (
        SELECT tenant, CASE WHEN NOT _is_long THEN ready WHEN c.tasks <= share THEN c.tasks ELSE greatest(ready, share) END::bigint AS backlog,
               running::bigint, c.tasks <= share AS is_exact
        FROM (SELECT *, greatest(5000 / count(*) OVER (), 50) AS share FROM chosen) chosen, LATERAL (SELECT count(*) AS tasks FROM (
            SELECT FROM levels l, LATERAL (
                SELECT FROM work w WHERE ~w.lane = ~l.lane AND w.priority = l.priority AND w.tenant = chosen.tenant AND w.scan_at <= _now
                  AND w.queue = _queue AND (w.lease_until > _now) IS NOT TRUE OFFSET 0) w
            LIMIT share + 1) head) c
    )
    SELECT readable(b.tenant) COLLATE "default", b.backlog, b.running, b.is_exact, h.*
    FROM counted b LEFT JOIN held_back(_queue, ARRAY[b.tenant, NULL]) h ON true
    WHERE b.backlog + b.running > 0 ORDER BY b.backlog + b.running DESC, b.tenant;
END $$;

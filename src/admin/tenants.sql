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
BEGIN
    RETURN QUERY
    WITH RECURSIVE in_line (lane, tenant) AS (
        SELECT unnest(_lanes), '' COLLATE "C" WHERE _is_long
        UNION ALL
        SELECT l.lane, n.tenant FROM in_line l, LATERAL (
            SELECT tenant FROM turn WHERE ~lane = ~l.lane AND tenant > l.tenant ORDER BY tenant LIMIT 1) n
    ), seen (tenant, ready, running) AS (
        SELECT tenant, 0::bigint, 1 FROM running_tasks(ARRAY[_queue], _now) WHERE tenant IS NOT NULL
        UNION ALL
        SELECT tenant, 1, 0 FROM work
        WHERE NOT _is_long AND lane = ANY (_lanes) AND queue = _queue AND state_of(work) = 'ready'
        UNION ALL
        SELECT w.tenant, p.weight, 0 FROM sample_pages('work', 300) p, LATERAL (
            SELECT tenant FROM work WHERE ctid BETWEEN p.first_row AND p.last_row AND queue = _queue AND (tenant IS NULL) IS FALSE
              AND state_of(work) = 'ready' OFFSET 0) w
        WHERE _is_long
        UNION ALL
        (SELECT tenant, 0, 0 FROM in_line WHERE tenant <> '' LIMIT _limit)
    ), chosen AS MATERIALIZED (
        SELECT tenant, sum(ready) AS ready, sum(running) AS running FROM seen
        GROUP BY tenant ORDER BY sum(ready + running) DESC, tenant LIMIT _limit
    ), levels AS MATERIALIZED (
        SELECT lane, priority FROM unnest(_lanes) lane, used_priorities(_queue, lane & 1 = 1) WHERE _is_long LIMIT many_priorities()
    ), counted AS MATERIALIZED (
        SELECT tenant, CASE WHEN NOT _is_long THEN ready WHEN c.tasks <= share THEN c.tasks
                            ELSE greatest(ready, share) END::bigint AS backlog,
               running::bigint, c.tasks <= share AS is_exact
        FROM (SELECT *, greatest(5000 / count(*) OVER (), 50) AS share FROM chosen) chosen, LATERAL (SELECT count(*) AS tasks FROM (
            SELECT FROM levels l, tenant_rows(_queue, l.lane, l.priority, chosen.tenant, _now) WHERE is_claimable LIMIT share + 1) head) c
    )
    SELECT readable(b.tenant) COLLATE "default", b.backlog, b.running, b.is_exact, h.*
    FROM counted b LEFT JOIN held_back(_queue, ARRAY[b.tenant, NULL]) h ON true
    WHERE b.backlog + b.running > 0 ORDER BY b.backlog + b.running DESC, b.tenant;
END $$;

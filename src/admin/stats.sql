-- Statistics of queues, from the counts of counts.sql and the claims that metrics/log.sql records.

-- The backlog of one kind, its age in seconds, the add and dispatch rates, and the running tasks at the head.
-- With _is_drained, the caller knows that nothing is waiting, and no task is counted.
CREATE FUNCTION queue_stats(
    _queue text, _keyed boolean, _is_drained boolean DEFAULT false,
    OUT backlog bigint, OUT backlog_age float8, OUT add_rate float8, OUT dispatch_rate float8, OUT running bigint)
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    backlog := 0;
    backlog_age := 0;
    add_rate := 0;
    IF NOT _is_drained THEN
        SELECT coalesce(sum(c.waiting), 0), coalesce(date_part('epoch', _now - min(c.oldest)), 0), coalesce(sum(c.running), 0),
               coalesce(sum(c.waiting + c.blocked) FILTER (WHERE c.part = 'new'), 0)
        INTO backlog, backlog_age, running, add_rate
        -- The sample is small, because claims ask for these figures.
        FROM unnest(count_parts(ARRAY[_queue], ARRAY[_keyed], '{old, new}', _now, 300, false)) c;
    END IF;
    SELECT (add_rate + coalesce(sum(recent), 0)) / 30, coalesce(sum(tasks), 0)::float8 / 30 INTO add_rate, dispatch_rate
    FROM recent_claims(_now) WHERE queue = _queue AND keyed = _keyed;
END $$;

-- The queues that have tasks or settings, or finished a task in the last day. Each takes one index probe.
CREATE FUNCTION known_queues() RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE unfinished (lane, name) AS (
            (SELECT lane, queue FROM work WHERE lane >= '-9223372036854775808'::bigint ORDER BY lane LIMIT 1)
            UNION ALL
            SELECT n.* FROM unfinished u, LATERAL (SELECT lane, queue FROM work WHERE lane > u.lane | 7 ORDER BY lane LIMIT 1) n
        ), ended (name) AS (
            (SELECT queue FROM finished WHERE queue > '' ORDER BY queue LIMIT 1)
            UNION ALL
            SELECT n.* FROM ended e, LATERAL (SELECT queue FROM finished WHERE queue > e.name ORDER BY queue LIMIT 1) n
        )
        SELECT name FROM unfinished UNION SELECT name FROM ended UNION SELECT name FROM queue
        UNION SELECT queue FROM rollup WHERE step = 0 AND delete_at > rollup_end(statement_clock() - interval '24 hours', 0, '168 hours')
        UNION SELECT queue FROM metric_log WHERE at > statement_clock() - interval '24 hours'
        ORDER BY 1);
END $$;

-- Everything about the given queues, or about all if _queues is NULL, with both kinds together. count_parts
-- explains _shared.
CREATE FUNCTION queue_overview(_queues text[], _shared boolean)
RETURNS TABLE (
    name text, backlog bigint, backlog_age float8, add_rate float8, dispatch_rate float8,
    running bigint, scheduled bigint, dead bigint, paused boolean, is_exact boolean, is_held boolean, is_unserved boolean)
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := clock();
    _names text[] := coalesce(_queues, known_queues());
    _counts part_count[] := count_parts(_names, '{false, true}', '{old, new, future, dead}', _now, 900, _shared);
BEGIN
    RETURN QUERY
    WITH kinds AS MATERIALIZED (
        SELECT queue, keyed, sum(waiting) FILTER (WHERE part IN ('old', 'new')) AS backlog,
               min(oldest) FILTER (WHERE part IN ('old', 'new')) AS oldest,
               sum(waiting + blocked) FILTER (WHERE part = 'new') AS added,
               CASE WHEN bool_and(is_exact) FILTER (WHERE part <> 'dead') IS NOT FALSE THEN sum(running)
                    ELSE cardinality(running_tasks(queue, keyed, _now)) END AS running,
               sum(blocked + CASE WHEN part = 'future' THEN waiting ELSE 0 END) AS scheduled,
               sum(waiting) FILTER (WHERE part = 'dead') AS dead, bool_and(is_exact) AS is_exact
        FROM unnest(_counts) GROUP BY queue, keyed
    )
    SELECT readable(queue) COLLATE "default", coalesce(sum(backlog), 0)::bigint, coalesce(date_part('epoch', _now - min(oldest)), 0),
           coalesce(sum(added), 0)::float8 / 30, coalesce(sum(claimed), 0)::float8 / 30, coalesce(sum(running), 0)::bigint,
           coalesce(sum(scheduled), 0)::bigint, coalesce(sum(dead), 0)::bigint,
           (SELECT q.paused FROM queue q WHERE q.name = figures.queue) IS TRUE, bool_and(is_exact) IS NOT FALSE,
           (SELECT held_until > _now FROM limit_override o WHERE o.queue = figures.queue AND per_tenant = false AND tenant = '') IS TRUE,
           bool_or(is_unserved) IS TRUE
    FROM (SELECT queue, backlog, oldest, added, NULL::bigint AS claimed, running, scheduled, dead, is_exact,
                 -- A consumer that is no listed worker shows itself by its claims.
                 backlog > 0 AND running = 0 AND (queue, keyed) NOT IN (
                     SELECT unnest(plain_queues), false FROM workers WHERE alive
                     UNION ALL SELECT unnest(keyed_queues), true FROM workers WHERE alive
                     UNION ALL SELECT queue, keyed FROM recent_claims(_now)) AS is_unserved,
                 false AS is_wanted
          FROM kinds
          UNION ALL
          SELECT queue, NULL, NULL, recent, tasks, NULL, NULL, NULL, NULL, NULL, false FROM recent_claims(_now)
          UNION ALL
          SELECT unnest(_names), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true) figures
    GROUP BY queue HAVING bool_or(is_wanted) ORDER BY queue;
END $$;

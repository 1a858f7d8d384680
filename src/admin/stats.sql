-- Statistics of queues, from the counts of counts.sql and the claims that metrics/log.sql records.

-- The backlog of one kind, its age in seconds, and the add and dispatch rates. With _is_drained, the caller knows that
-- nothing is waiting, and no task is counted.
CREATE FUNCTION queue_stats(
    _queue text, _keyed boolean, _is_drained boolean DEFAULT false,
    OUT backlog bigint, OUT backlog_age float8, OUT add_rate float8, OUT dispatch_rate float8)
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    backlog := 0;
    backlog_age := 0;
    add_rate := 0;
    IF NOT _is_drained THEN
        -- The sample is small, because claims ask for these figures.
        SELECT coalesce(sum(waiting), 0), coalesce(date_part('epoch', _now - min(oldest)), 0),
               coalesce(sum(waiting + blocked) FILTER (WHERE part = 'new'), 0)
        INTO backlog, backlog_age, add_rate FROM count_parts(ARRAY[_queue], ARRAY[_keyed], '{old, new}', _now, 300, false);
    END IF;
    SELECT (add_rate + coalesce(sum(recent), 0)) / 30, coalesce(sum(tasks), 0)::float8 / 30 INTO add_rate, dispatch_rate
    FROM recent_claims(_now) WHERE queue = _queue AND keyed = _keyed;
END $$;

-- The queues that have tasks or settings, or finished a task in the last day. Each takes one index probe.
CREATE FUNCTION known_queues() RETURNS text[]
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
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

-- The queues that a live worker serves. A consumer that is no listed worker shows itself by its claims of the last 30 s.
CREATE FUNCTION served_queues(_now timestamptz) RETURNS TABLE (queue text, keyed boolean)
LANGUAGE sql STABLE AS $$
    SELECT unnest(plain_queues), false FROM workers WHERE alive UNION ALL SELECT unnest(keyed_queues), true FROM workers WHERE alive
    UNION ALL SELECT queue, keyed FROM recent_claims(_now)
$$;

-- Everything about the given queues, or about all if _queues is NULL, with both kinds together. count_parts
-- explains _shared and _parts.
CREATE FUNCTION queue_overview(_queues text[], _shared boolean, _parts text[] DEFAULT '{old, new, future, dead}')
RETURNS TABLE (
    name text, backlog bigint, backlog_age float8, add_rate float8, dispatch_rate float8,
    running bigint, scheduled bigint, dead bigint, paused boolean, is_exact boolean, is_held boolean, is_unserved boolean)
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := clock();
    _names text[] := coalesce(_queues, known_queues());
BEGIN
    RETURN QUERY
    WITH figures AS (
        SELECT * FROM count_parts(_names, '{false, true}', _parts, _now, 900, _shared)
        UNION ALL SELECT queue, keyed, 'running', 1, 0, NULL, true FROM running_tasks(_names, _now)
        UNION ALL SELECT queue, keyed, 'claimed', tasks, 0, NULL, true FROM recent_claims(_now)
        UNION ALL SELECT queue, keyed, 'new and claimed', recent, 0, NULL, true FROM recent_claims(_now)
        UNION ALL SELECT unnest(_names), false, 'wanted', 0, 0, NULL, true
    )
    SELECT readable(queue) COLLATE "default", coalesce(sum(waiting) FILTER (WHERE is_ready), 0)::bigint,
           coalesce(date_part('epoch', _now - min(oldest) FILTER (WHERE is_ready)), 0),
           coalesce(sum(waiting + blocked) FILTER (WHERE part IN ('new', 'new and claimed')), 0)::float8 / 30,
           coalesce(sum(waiting) FILTER (WHERE part = 'claimed'), 0)::float8 / 30, count(*) FILTER (WHERE part = 'running'),
           sum(blocked + CASE WHEN part = 'future' THEN waiting ELSE 0 END)::bigint,
           coalesce(sum(waiting) FILTER (WHERE part = 'dead'), 0)::bigint,
           (SELECT q.paused FROM queue q WHERE q.name = figures.queue) IS TRUE, bool_and(is_exact),
           (SELECT held_until > _now FROM limit_override o WHERE o.queue = figures.queue AND per_tenant = false AND tenant = '') IS TRUE,
           -- A kind is unserved if it has a backlog, and neither a consumer nor a running task.
           (array_agg(keyed) FILTER (WHERE is_ready AND waiting > 0 AND (queue, keyed) NOT IN (SELECT * FROM served_queues(_now)))
               <@ coalesce(array_agg(keyed) FILTER (WHERE part = 'running'), '{}')) IS FALSE
    FROM figures, LATERAL (SELECT part IN ('old', 'new') AS is_ready) r
    GROUP BY queue HAVING bool_or(part = 'wanted') ORDER BY queue;
END $$;

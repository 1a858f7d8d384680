-- Statistics of queues, from the counts of counts.sql and the claims that are recorded here.

-- Counts claimed tasks for the rates. A row belongs to one backend for one second, so none is contended.
CREATE OR REPLACE FUNCTION count_claims(_queue text, _keyed boolean, _now timestamptz, _tasks integer, _newest_due timestamptz)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dispatch AS d (second, queue, keyed, backend, tasks, newest_due)
    VALUES (floor(date_part('epoch', _now)), _queue, _keyed, pg_backend_pid(), _tasks, _newest_due)
    ON CONFLICT (second, queue, keyed, backend) DO UPDATE
    SET tasks = d.tasks + excluded.tasks, newest_due = greatest(d.newest_due, excluded.newest_due);
END $$;

-- The claims of the last 30 s. Producers count nothing: a task that became ready in that time is either
-- still waiting, or is among `recent`.
CREATE OR REPLACE FUNCTION recent_claims(_now timestamptz)
RETURNS TABLE (queue text, keyed boolean, tasks bigint, recent bigint)
LANGUAGE sql STABLE AS $$
    SELECT queue, keyed, tasks, CASE WHEN newest_due > _now - interval '30 seconds' THEN tasks ELSE 0 END FROM dispatch
    WHERE second = ANY (ARRAY(SELECT floor(date_part('epoch', _now))::bigint - generate_series(0, 29)))
$$;

-- The backlog of one kind, its age in seconds, the add and dispatch rates, and the running tasks at the head.
-- With _is_drained, the caller knows that nothing is waiting, and no task is counted.
CREATE OR REPLACE FUNCTION queue_stats(
    _queue text, _keyed boolean, _is_drained boolean DEFAULT false,
    OUT backlog bigint, OUT backlog_age float8, OUT add_rate float8, OUT dispatch_rate float8, OUT running bigint)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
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

-- Adds those figures to a claim's reply.
CREATE OR REPLACE FUNCTION with_stats(_result claim_result, _queue text, _keyed boolean, _is_drained boolean) RETURNS claim_result
LANGUAGE plpgsql AS $$
DECLARE
    _stats record := queue_stats(_queue, _keyed, _is_drained);
BEGIN
    _result.backlog := _stats.backlog;
    _result.backlog_age := _stats.backlog_age;
    _result.add_rate := _stats.add_rate;
    _result.dispatch_rate := _stats.dispatch_rate;
    RETURN _result;
END $$;

-- The queues that have tasks or settings, or finished a task in the last day. Each takes one index probe.
CREATE OR REPLACE FUNCTION known_queues() RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _drained text[];
BEGIN
    IF has_table_privilege('job_total'::regclass, 'SELECT') AND has_table_privilege('metric_log'::regclass, 'SELECT') THEN
        _drained := ARRAY(SELECT queue FROM job_total WHERE active_at > statement_timestamp() - interval '24 hours'
                          UNION SELECT queue FROM metric_log WHERE at > statement_timestamp() - interval '24 hours');
    END IF;
    RETURN ARRAY(
        WITH RECURSIVE unfinished (hash, name) AS (
            (SELECT queue_hash(queue, keyed, tenant IS NOT NULL), queue FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IS NOT NULL ORDER BY 1 LIMIT 1)
            UNION ALL
            SELECT n.* FROM unfinished u, LATERAL (
                SELECT queue_hash(queue, keyed, tenant IS NOT NULL), queue FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) > u.hash ORDER BY 1 LIMIT 1) n
        ), ended (name) AS (
            (SELECT queue FROM finished WHERE queue > '' ORDER BY queue LIMIT 1)
            UNION ALL
            SELECT n.* FROM ended e, LATERAL (SELECT queue FROM finished WHERE queue > e.name ORDER BY queue LIMIT 1) n
        )
        SELECT name FROM unfinished UNION SELECT name FROM ended UNION SELECT name FROM queue UNION SELECT unnest(_drained)
        ORDER BY 1);
END $$;

CREATE OR REPLACE FUNCTION queue_names() RETURNS SETOF text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY SELECT readable(unnest(known_queues()));
END $$;

-- Everything about the given queues, or about all if _queues is NULL, with both kinds together. count_parts
-- explains _shared.
CREATE OR REPLACE FUNCTION queue_overview(_queues text[], _shared boolean)
RETURNS TABLE (
    name text, backlog bigint, backlog_age float8, add_rate float8, dispatch_rate float8,
    running bigint, scheduled bigint, dead bigint, paused boolean, is_exact boolean)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := clock_timestamp();
    _names text[] := coalesce(_queues, known_queues());
    _counts part_count[] := count_parts(_names, '{false, true}', '{old, new, future, dead}', _now, 900, _shared);
BEGIN
    RETURN QUERY
    WITH kinds AS (
        SELECT queue, keyed, sum(waiting) FILTER (WHERE part IN ('old', 'new')) AS backlog,
               min(oldest) FILTER (WHERE part IN ('old', 'new')) AS oldest,
               sum(waiting + blocked) FILTER (WHERE part = 'new') AS added,
               coalesce(sum(running) FILTER (WHERE part <> 'future'), 0) AS running_at_head,
               coalesce(sum(running) FILTER (WHERE part = 'future'), 0) AS running_renewed,
               sum(blocked + CASE WHEN part = 'future' THEN waiting ELSE 0 END) AS scheduled,
               sum(waiting) FILTER (WHERE part = 'dead') AS dead, bool_and(is_exact) AS is_exact
        FROM unnest(_counts) GROUP BY queue, keyed
    )
    SELECT readable(queue) COLLATE "default", coalesce(sum(backlog), 0)::bigint, coalesce(date_part('epoch', _now - min(oldest)), 0),
           coalesce(sum(added), 0)::float8 / 30, coalesce(sum(claimed), 0)::float8 / 30, coalesce(sum(running), 0)::bigint,
           coalesce(sum(scheduled), 0)::bigint, coalesce(sum(dead), 0)::bigint,
           (SELECT q.paused FROM queue q WHERE q.name = figures.queue) IS TRUE, bool_and(is_exact) IS NOT FALSE
    FROM (SELECT queue, backlog, oldest, added, NULL::bigint AS claimed,
                 CASE WHEN is_exact THEN running_at_head + running_renewed
                      WHEN keyed THEN greatest(running_at_head, (SELECT tasks FROM count_leases(queue, true, _now)))
                      ELSE running_at_head + greatest(running_renewed, (SELECT tasks FROM count_leases(queue, false, _now)))
                 END AS running,
                 scheduled, dead, is_exact, false AS is_wanted
          FROM kinds
          UNION ALL
          SELECT queue, NULL, NULL, recent, tasks, NULL, NULL, NULL, NULL, false FROM recent_claims(_now)
          UNION ALL
          SELECT unnest(_names), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true) figures
    GROUP BY queue HAVING bool_or(is_wanted) ORDER BY queue;
END $$;

CREATE OR REPLACE FUNCTION is_empty(_queue text, _keyed boolean) RETURNS boolean
LANGUAGE sql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s'
RETURN next_priority(_queue, _keyed, NULL) IS NULL;

-- Statistics. Counts are exact up to 10,000 rows; beyond, they come from a sample of the table.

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

-- The percentage of a table that makes a sample of about 300 pages.
CREATE OR REPLACE FUNCTION sample_percent(_table regclass) RETURNS float8
LANGUAGE sql
RETURN least(100, 100 * 300 * 8192::float8 / greatest(pg_relation_size(_table), 1));

-- Counts a queue's unfinished tasks of one kind that are due after _after and by _until.
CREATE OR REPLACE FUNCTION count_tasks(
    _queue text, _keyed boolean, _after timestamptz, _until timestamptz,
    OUT waiting bigint, OUT running bigint, OUT oldest timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    _exact constant integer := 10000;
    _priority smallint := next_priority(_queue, _keyed, NULL);
    _percent float8;
    _sampled bigint;
BEGIN
    waiting := 0;
    running := 0;
    WHILE _priority IS NOT NULL LOOP
        -- Past the limit, each priority is still asked for its oldest task.
        SELECT waiting + count(*) FILTER (WHERE state <> 'running'),
               running + count(*) FILTER (WHERE state = 'running'),
               least(oldest, min(due_at) FILTER (WHERE state <> 'running'))
        INTO waiting, running, oldest
        FROM (SELECT due_at, state FROM unfinished_tasks(_queue, _keyed, _priority, _after, 0, _until)
              LIMIT greatest(_exact + 1 - waiting - running, 10)) s;
        _priority := next_priority(_queue, _keyed, _priority);
    END LOOP;

    IF waiting + running > _exact THEN
        _percent := sample_percent(CASE WHEN _keyed THEN 'message'::regclass ELSE 'work'::regclass END);
        IF _keyed THEN
            SELECT count(*) INTO _sampled FROM message TABLESAMPLE SYSTEM (_percent)
            WHERE queue = _queue AND due_at > _after AND due_at <= _until;
        ELSE
            SELECT count(*) INTO _sampled FROM work TABLESAMPLE SYSTEM (_percent)
            WHERE queue = _queue AND NOT keyed AND due_at > _after AND due_at <= _until;
        END IF;
        waiting := greatest(waiting, _sampled * 100 / _percent - running);
    END IF;
END $$;

-- Backlog, its age in seconds, the add and dispatch rates, and the running tasks at the head.
-- Producers count nothing: what became ready in the last 30 s is either still waiting, or was
-- counted by the claim that took it.
CREATE OR REPLACE FUNCTION queue_stats(
    _queue text, _keyed boolean,
    OUT backlog bigint, OUT backlog_age float8, OUT add_rate float8, OUT dispatch_rate float8, OUT running bigint)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _since timestamptz := _now - interval '30 seconds';
    _second bigint := floor(date_part('epoch', _now));
    _due record := count_tasks(_queue, _keyed, '-infinity', _now);
    _added bigint := _due.waiting;
    _dispatched bigint;
BEGIN
    IF _due.oldest <= _since THEN
        _added := (count_tasks(_queue, _keyed, _since, _now)).waiting;
    END IF;
    SELECT coalesce(sum(tasks), 0), _added + coalesce(sum(tasks) FILTER (WHERE newest_due > _since), 0)
    INTO _dispatched, _added
    FROM dispatch
    WHERE second = ANY (ARRAY(SELECT generate_series(_second - 29, _second))) AND queue = _queue AND keyed = _keyed;
    backlog := _due.waiting;
    backlog_age := coalesce(date_part('epoch', _now - _due.oldest), 0);
    add_rate := _added / 30.0;
    dispatch_rate := _dispatched / 30.0;
    running := _due.running;
END $$;

-- Everything about one queue name, both kinds together.
CREATE OR REPLACE FUNCTION overview(
    _queue text, OUT stats float8[], OUT running bigint, OUT scheduled bigint, OUT dead bigint, OUT paused boolean)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _plain record := queue_stats(_queue, false);
    _keyed record := queue_stats(_queue, true);
    _percent float8 := sample_percent('finished');
BEGIN
    stats := ARRAY[_plain.backlog + _keyed.backlog, greatest(_plain.backlog_age, _keyed.backlog_age),
                   _plain.add_rate + _keyed.add_rate, _plain.dispatch_rate + _keyed.dispatch_rate];
    SELECT _plain.running + _keyed.running + sum(t.running), sum(t.waiting) INTO running, scheduled
    FROM unnest(ARRAY[false, true]) kind, count_tasks(_queue, kind, clock_timestamp(), 'infinity') t;

    SELECT count(*) INTO dead
    FROM (SELECT FROM finished WHERE queue = _queue AND state = 'dead' ORDER BY finished_at LIMIT 10001) d;
    IF dead > 10000 THEN
        SELECT greatest(dead, count(*) * 100 / _percent) INTO dead FROM finished TABLESAMPLE SYSTEM (_percent)
        WHERE queue = _queue AND state = 'dead';
    END IF;
    paused := EXISTS (SELECT FROM queue q WHERE q.name = _queue AND q.paused);
END $$;

-- The names that have tasks or settings, found with one index probe each.
CREATE OR REPLACE FUNCTION queue_names() RETURNS SETOF text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY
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
    SELECT readable(name) FROM (SELECT name FROM unfinished UNION SELECT name FROM ended UNION SELECT name FROM queue) known
    ORDER BY name;
END $$;

CREATE OR REPLACE FUNCTION is_empty(_queue text, _keyed boolean) RETURNS boolean
LANGUAGE sql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s'
RETURN next_priority(_queue, _keyed, NULL) IS NULL;

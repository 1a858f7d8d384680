-- Counting the tasks that are not running, at a bounded cost. A queue is counted in parts, each of which is a range of an
-- index. A part is read up to a limit, and if it is longer, its size comes from one sample of pages that serves all queues.

-- The count of one part of a queue, while it is being worked out.
CREATE TYPE part_count AS (
    queue      text COLLATE "C",
    keyed      boolean,
    part       text COLLATE "C", -- old, new (due in the last 30 s), future or dead
    priorities smallint[],
    waiting    bigint,
    blocked    bigint,           -- messages that are due, but behind one that waits for its retry
    oldest     timestamptz,      -- of those that are waiting
    is_exact   boolean,
    is_small   boolean           -- the sample has too little of it, so reading more rows would help
);

-- The priorities that a queue's unfinished tasks of one kind have, from the highest down until one reaches _lowest.
CREATE FUNCTION used_priorities(_queue text, _keyed boolean, _lowest integer DEFAULT -32768) RETURNS TABLE (priority smallint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE level (bound) AS (
        SELECT 32768
        UNION ALL
        SELECT (SELECT max(top.priority) FROM lanes(_queue, _keyed) l, LATERAL (
                    SELECT w.priority FROM work w WHERE w.lane = l.lane AND w.queue = _queue AND w.priority < bound
                    ORDER BY w.priority DESC, w.scan_at LIMIT 1) top)
        FROM level WHERE bound > _lowest
    )
    SELECT bound::smallint FROM level WHERE bound < 32768
$$;

-- Each priority costs a few steps in the index, so a queue that has this many is estimated and not counted.
CREATE FUNCTION many_priorities() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 1000;

-- The due time at which a part starts, or at which the one before it ends.
CREATE FUNCTION part_start(_part text, _now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE _part WHEN 'old' THEN '-infinity' WHEN 'new' THEN _now - interval '30 seconds' WHEN 'future' THEN _now ELSE 'infinity' END;

-- Whether a task is a message that is due, but behind one that waits for its retry.
CREATE FUNCTION is_behind_retry(_queue text, _key text, _due_at timestamptz, _now timestamptz) RETURNS TABLE (is_blocked boolean)
LANGUAGE sql STABLE AS $$
    SELECT _key IS NOT NULL AND _due_at <= _now AND (
        SELECT due_at > _now FROM work WHERE queue = _queue AND key = _key AND order_at = in_line() AND order_id < 0 ORDER BY order_id LIMIT 1) IS TRUE
    OFFSET 0
$$;

-- The rows of a part that have one priority and lane, in order.
CREATE FUNCTION part_rows(_queue text, _lane bigint, _part text, _priority smallint, _now timestamptz)
RETURNS TABLE (due_at timestamptz, is_blocked boolean)
LANGUAGE sql STABLE AS $$
    SELECT due_at, is_blocked
    FROM (SELECT * FROM work WHERE _part <> 'dead' AND lane = _lane AND queue = _queue AND priority = _priority
            AND scan_at > part_start(_part, _now) AND scan_at <= part_start(CASE _part WHEN 'old' THEN 'new' WHEN 'new' THEN 'future' END, _now)
            AND (lease_until > _now) IS NOT TRUE ORDER BY scan_at) w, is_behind_retry(w.queue, w.key, w.scan_at, _now)
    UNION ALL
    (SELECT NULL, false FROM finished WHERE _part = 'dead' AND _lane & tenant_bit() = 0 AND queue = _queue AND state = 'dead' ORDER BY finished_at)
$$;

-- Reads inexact parts, up to _each rows of each priority and lane, and up to _rows of each part. With _shared, it reads only
-- the small ones, which share the _rows. A part that turns out to be empty is dropped.
CREATE FUNCTION read_parts(_counts part_count[], _now timestamptz, _each integer, _rows integer, _shared boolean) RETURNS part_count[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN is_whole THEN ROW(queue, keyed, part, priorities, c.waiting, c.blocked, c.oldest, true, NULL)::part_count
               ELSE ROW(queue, keyed, part, priorities, greatest(p.waiting, c.waiting), greatest(p.blocked, c.blocked),
                        least(p.oldest, c.oldest), is_exact, NULL)::part_count END
        FROM (SELECT *, CASE WHEN is_exact OR (_rows IS NOT NULL AND cardinality(priorities) = many_priorities()) THEN 0 WHEN NOT _shared THEN _rows
                             WHEN is_small THEN _rows / count(*) OVER (PARTITION BY is_exact, is_small) ELSE 0 END AS row_limit
              FROM unnest(_counts)) p,
        LATERAL (
            SELECT count(*) FILTER (WHERE NOT is_blocked) AS waiting, count(*) FILTER (WHERE is_blocked) AS blocked,
                   min(due_at) FILTER (WHERE NOT is_blocked) AS oldest,
                   count(*) < least(_each, row_limit) AND cardinality(priorities) < many_priorities() AS is_whole
            FROM (SELECT r.* FROM unnest(p.priorities) priority, lanes(p.queue, p.keyed) l,
                       LATERAL (SELECT * FROM part_rows(p.queue, l.lane, p.part, priority, _now) LIMIT _each) r
                  LIMIT p.row_limit) head) c
        WHERE c.waiting + c.blocked > 0 OR NOT is_whole);
END $$;

-- Up to _count pages of a table, each with the number of pages that it stands for. The table is cut into
-- equal stretches and one page is taken from each, because the tasks of a queue tend to lie together, and
-- pages drawn from the whole table would often miss them. The choice is repeatable, so the pages stay cached.
CREATE FUNCTION sample_pages(_table regclass, _count integer)
RETURNS TABLE (stretch integer, first_row tid, last_row tid, weight bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _pages bigint := pg_relation_size(_table) / current_setting('block_size')::integer;
    _stretches integer := least(_count, _pages);
BEGIN
    RETURN QUERY
    SELECT n, ('(' || page || ',0)')::tid, ('(' || page || ',65535)')::tid, length
    FROM generate_series(0, _stretches - 1) n,
         LATERAL (SELECT (n + 1) * _pages / _stretches - n * _pages / _stretches AS length) l,
         LATERAL (SELECT n * _pages / _stretches + abs(hashint4(n)::bigint) % length AS page) p;
END $$;

-- Estimates the inexact parts from about _pages pages of `work`, and half as many of `finished`, which is denser.
CREATE FUNCTION estimate_parts(_counts part_count[], _now timestamptz, _pages integer) RETURNS part_count[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _recent timestamptz := part_start('new', _now);
    _needs record;
BEGIN
    SELECT bool_or(part <> 'dead') AS tasks, bool_or(part = 'dead') AS dead, CASE WHEN min(queue) = max(queue) THEN min(queue) END AS only_queue,
           pg_relation_size('work') <= _pages * 8192 AS has_all_tasks, pg_relation_size('finished') <= _pages / 2 * 8192 AS has_all_dead
    INTO _needs FROM unnest(_counts) WHERE NOT is_exact;
    RETURN ARRAY(
        SELECT c FROM unnest(_counts) c WHERE is_exact
        UNION ALL
        -- Grouping stands in for a join, which the planner would run as a nested loop.
        SELECT ROW(queue, keyed, part, max(priorities), max(waiting), max(blocked), min(oldest),
                   CASE WHEN part = 'dead' THEN _needs.has_all_dead ELSE _needs.has_all_tasks END, bool_and(is_small) IS NOT FALSE)::part_count
        FROM (SELECT * FROM unnest(_counts) WHERE NOT is_exact
              UNION ALL
              SELECT queue, keyed, part, NULL, sum(weight) FILTER (WHERE NOT is_blocked), sum(weight) FILTER (WHERE is_blocked),
                     min(due_at) FILTER (WHERE NOT is_blocked), NULL, count(*) < 10 OR max(stretch) - min(stretch) < 2
              FROM sample_pages('work', _pages) p, LATERAL (
                  SELECT queue, key IS NOT NULL AS keyed, due_at, key IS NOT NULL AND (SELECT * FROM is_behind_retry(queue, key, scan_at, _now)) AS is_blocked,
                         CASE WHEN scan_at <= _recent THEN 'old' WHEN scan_at <= _now THEN 'new' ELSE 'future' END COLLATE "C" AS part
                  FROM work WHERE ctid BETWEEN p.first_row AND p.last_row AND (_needs.only_queue IS NULL OR queue = _needs.only_queue)
                    AND (lease_until > _now) IS NOT TRUE OFFSET 0) r
              WHERE _needs.tasks GROUP BY 1, 2, 3
              UNION ALL
              SELECT queue, false, 'dead', NULL, sum(weight), 0, NULL, NULL, count(*) < 10 OR max(stretch) - min(stretch) < 2
              FROM sample_pages('finished', _pages / 2) p, LATERAL (SELECT queue, state FROM finished WHERE ctid BETWEEN p.first_row AND p.last_row OFFSET 0) r
              WHERE _needs.dead AND state = 'dead' GROUP BY 1) both_counts
        GROUP BY queue, keyed, part HAVING count(is_exact) > 0);
END $$;

-- Counts the given parts of queues. Each is exact up to 10,000 rows, unless _shared: then the queues share
-- a fixed number of rows, so that the cost does not grow with their lengths.
CREATE FUNCTION count_parts(_queues text[], _kinds boolean[], _parts text[], _now timestamptz, _pages integer, _shared boolean)
RETURNS part_count[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _counts part_count[] := ARRAY(
        SELECT ROW(queue, keyed, part, priorities, 0, 0, NULL, false, NULL)::part_count
        FROM (SELECT queue, keyed, ARRAY(SELECT * FROM used_priorities(queue, keyed) LIMIT many_priorities()) AS priorities
              FROM unnest(_queues) queue, unnest(_kinds) keyed OFFSET 0) kinds, unnest(array_remove(_parts, 'dead')) part WHERE priorities <> '{}'
        UNION ALL
        SELECT ROW(queue, false, 'dead', '{0}', 0, 0, NULL, false, NULL)::part_count FROM unnest(_queues) queue WHERE 'dead' = ANY (_parts));
BEGIN
    -- The first 20 rows of each priority settle most parts, and hold the oldest task of the others.
    _counts := read_parts(_counts, _now, 20, NULL, _shared => false);
    IF NOT EXISTS (SELECT FROM unnest(_counts) WHERE NOT is_exact) THEN
        RETURN _counts;
    ELSIF _shared THEN
        RETURN read_parts(estimate_parts(_counts, _now, _pages), _now, NULL, 5000, _shared);
    END IF;
    RETURN estimate_parts(read_parts(_counts, _now, NULL, 10001, _shared), _now, _pages);
END $$;

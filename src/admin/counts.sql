-- Counting the tasks that are not running, at a bounded cost. A queue is counted in parts, each of which is a range of an
-- index: old, new (due in the last 30 s), future and dead. A part is read up to a limit, and if it is longer, its size comes
-- from one sample of pages that serves all queues. A message is `blocked` if it is due, but behind one that waits for its retry.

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
CREATE FUNCTION many_priorities() RETURNS integer IMMUTABLE RETURN 1000;

-- The due time at which a part starts, or at which the one before it ends.
CREATE FUNCTION part_start(_part text, _now timestamptz) RETURNS timestamptz STABLE
RETURN CASE _part WHEN 'old' THEN '-infinity' WHEN 'new' THEN _now - interval '30 seconds' WHEN 'future' THEN _now ELSE 'infinity' END;

CREATE FUNCTION is_behind_retry(_queue text, _key text, _due_at timestamptz, _now timestamptz) RETURNS TABLE (is_blocked boolean)
LANGUAGE sql STABLE AS $$
    SELECT _key IS NOT NULL AND _due_at <= _now AND (
        SELECT due_at > _now FROM work WHERE queue = _queue AND key = _key AND order_at = in_line() AND order_id < 0
        ORDER BY order_id LIMIT 1) IS TRUE
    OFFSET 0
$$;

-- Counts a part by reading up to _each rows of each priority and lane, and up to _rows in all.
CREATE FUNCTION read_part(_queue text, _keyed boolean, _part text, _priorities smallint[], _now timestamptz, _each integer, _rows bigint)
RETURNS TABLE (waiting bigint, blocked bigint, oldest timestamptz, is_whole boolean)
LANGUAGE sql STABLE AS $$
    SELECT count(*) FILTER (WHERE NOT is_blocked), count(*) FILTER (WHERE is_blocked), min(due_at) FILTER (WHERE NOT is_blocked),
           count(*) < least(_each, _rows) AND cardinality(_priorities) < many_priorities()
    FROM (SELECT r.* FROM unnest(_priorities) p (priority), lanes(_queue, _keyed) l, LATERAL (
              SELECT due_at, is_blocked FROM (
                  SELECT * FROM work WHERE _part <> 'dead' AND lane = l.lane AND queue = _queue AND priority = p.priority
                    AND scan_at > part_start(_part, _now)
                    AND scan_at <= part_start(CASE _part WHEN 'old' THEN 'new' WHEN 'new' THEN 'future' END, _now)
                    AND (lease_until > _now) IS NOT TRUE ORDER BY scan_at) w, is_behind_retry(w.queue, w.key, w.scan_at, _now)
              UNION ALL
              (SELECT NULL, false FROM finished
               WHERE _part = 'dead' AND l.lane & tenant_bit() = 0 AND queue = _queue AND state = 'dead' ORDER BY finished_at)
              LIMIT _each) r
          WHERE _rows IS NULL OR cardinality(_priorities) < many_priorities() LIMIT _rows) head
$$;

CREATE FUNCTION page_count(_table regclass) RETURNS bigint STABLE
RETURN pg_relation_size(_table) / current_setting('block_size')::integer;

-- Up to _count pages of a table, each with the number of pages that it stands for. The table is cut into
-- equal stretches and one page is taken from each, because the tasks of a queue tend to lie together, and
-- pages drawn from the whole table would often miss them. The choice is repeatable, so the pages stay cached.
CREATE FUNCTION sample_pages(_table regclass, _count integer) RETURNS TABLE (stretch bigint, first_row tid, last_row tid, weight bigint)
LANGUAGE sql STABLE AS $$
    SELECT n, ('(' || page || ',0)')::tid, ('(' || page || ',65535)')::tid, length
    FROM (SELECT pages, least(_count, pages) AS stretches FROM page_count(_table) pages) t, generate_series(0, stretches - 1) n,
         LATERAL (SELECT (n + 1) * pages / stretches - n * pages / stretches AS length) l,
         LATERAL (SELECT n * pages / stretches + abs(hashint8(n)::bigint) % length AS page) p OFFSET 0
$$;

-- Counts the given parts of queues. Each is exact up to 10,000 rows, unless _shared: then the queues share a fixed number
-- of rows, so that the cost does not grow with their lengths. The sample has _pages pages of `work`, and half as many of
-- `finished`, which is denser.
CREATE FUNCTION count_parts(_queues text[], _kinds boolean[], _parts text[], _now timestamptz, _pages integer, _shared boolean)
RETURNS TABLE (queue text, keyed boolean, part text, waiting bigint, blocked bigint, oldest timestamptz, is_exact boolean)
LANGUAGE sql STABLE AS $$
    -- The first 20 rows of each priority settle most parts, and hold the oldest task of the others.
    WITH head AS MATERIALIZED (
        SELECT * FROM (
            SELECT queue COLLATE "C", keyed, part COLLATE "C", priorities
            FROM (SELECT queue, keyed, ARRAY(SELECT * FROM used_priorities(queue, keyed) LIMIT many_priorities()) AS priorities
                  FROM unnest(_queues) queue, unnest(_kinds) keyed OFFSET 0) kinds,
                 unnest(array_remove(_parts, 'dead')) part WHERE priorities <> '{}'
            UNION ALL SELECT unnest(_queues), false, 'dead', '{0}' WHERE 'dead' = ANY (_parts)) parts,
        read_part(queue, keyed, part, priorities, _now, 20, NULL) WHERE waiting + blocked > 0 OR NOT is_whole
    ), long AS MATERIALIZED (
        SELECT queue, keyed, part, priorities, r.*
        FROM (SELECT * FROM head WHERE NOT is_whole) h,
             read_part(queue, keyed, part, priorities, _now, NULL, CASE WHEN _shared THEN 0 ELSE 10001 END) r
    ), sampled AS MATERIALIZED (
        SELECT queue, keyed, part, sum(weight) FILTER (WHERE NOT is_blocked)::bigint AS waiting,
               sum(weight) FILTER (WHERE is_blocked)::bigint AS blocked,
               min(due_at) FILTER (WHERE NOT is_blocked) AS oldest, count(*) >= 10 AND max(stretch) - min(stretch) >= 2 AS is_reliable
        FROM (SELECT part = 'dead' AS is_dead, CASE WHEN min(queue) = max(queue) THEN min(queue) END AS only_queue
              FROM long WHERE NOT is_whole GROUP BY 1) needs,
        sample_pages(CASE WHEN is_dead THEN 'finished' ELSE 'work' END::regclass, _pages / (1 + is_dead::integer)) p, LATERAL (
            SELECT queue, key IS NOT NULL,
                   CASE WHEN scan_at <= part_start('new', _now) THEN 'old' WHEN scan_at <= _now THEN 'new' ELSE 'future' END COLLATE "C",
                   due_at, key IS NOT NULL AND (SELECT * FROM is_behind_retry(queue, key, scan_at, _now))
            FROM work WHERE NOT is_dead AND ctid BETWEEN first_row AND last_row AND (queue <> only_queue OR lease_until > _now) IS NOT TRUE
            UNION ALL
            SELECT queue, false, 'dead', NULL, false FROM finished
            WHERE is_dead AND ctid BETWEEN first_row AND last_row AND (state = 'dead') IS TRUE
            OFFSET 0) r (queue, keyed, part, due_at, is_blocked)
        GROUP BY queue, keyed, part
    ), sparse AS MATERIALIZED (
        -- The sample has too little of these parts, so they are read further.
        SELECT queue, keyed, part, priorities, r.*
        FROM (SELECT *, 5000 / count(*) OVER () AS share FROM long
              WHERE _shared AND (queue, keyed, part) NOT IN (SELECT queue, keyed, part FROM sampled WHERE is_reliable)) l,
             read_part(queue, keyed, part, priorities, _now, NULL, share) r
    )
    -- Grouping stands in for a join, which the planner would run as a nested loop.
    SELECT queue, keyed, part, coalesce(max(waiting) FILTER (WHERE is_whole), max(waiting)),
           coalesce(max(blocked) FILTER (WHERE is_whole), max(blocked)), min(oldest),
           bool_or(is_whole) OR CASE WHEN part = 'dead' THEN page_count('finished') <= _pages / 2 ELSE page_count('work') <= _pages END
    FROM (TABLE head UNION ALL TABLE long UNION ALL TABLE sparse
          UNION ALL SELECT queue, keyed, part, NULL, waiting, blocked, oldest, NULL FROM sampled) counts
    GROUP BY queue, keyed, part HAVING count(is_whole) > 0
$$;

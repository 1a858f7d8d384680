-- Counting tasks at a bounded cost. A queue is counted in parts, each of which is a range of an index.
-- A part is read up to a limit, and if it is longer, its size comes from a sample of the table's pages.
-- One sample serves all queues.

-- The count of one part of a queue, while it is being worked out.
CREATE TYPE part_count AS (
    queue      text COLLATE "C",
    keyed      boolean,
    part       text COLLATE "C", -- old, new (due in the last 30 s), future or dead
    priorities smallint[],
    waiting    bigint,
    running    bigint,
    blocked    bigint,           -- messages that are due, but behind one that waits for its retry
    oldest     timestamptz,      -- of those that are waiting
    is_exact   boolean,
    recount    text              -- why reading more rows would help: 'running' or 'small'
);

-- The priorities that a queue's unfinished tasks of one kind have, from the highest down.
CREATE FUNCTION used_priorities(_queue text, _keyed boolean) RETURNS TABLE (priority smallint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE level (bound) AS (
        SELECT 32768
        UNION ALL
        SELECT (SELECT max(top.priority) FROM lanes(_queue, _keyed) l, LATERAL (
                    SELECT w.priority FROM work w WHERE w.lane = l.lane AND w.queue = _queue AND w.priority < bound
                    ORDER BY w.priority DESC, w.scan_at LIMIT 1) top)
        FROM level WHERE bound IS NOT NULL
    )
    SELECT bound::smallint FROM level WHERE bound < 32768
$$;

-- Each priority costs a few steps in the index, so a queue that has this many is estimated and not counted.
CREATE FUNCTION many_priorities() RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 1000;

-- The due times at which a part starts and ends.
CREATE FUNCTION part_start(_part text, _now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE _part WHEN 'old' THEN '-infinity' WHEN 'new' THEN _now - interval '30 seconds' ELSE _now END;

CREATE FUNCTION part_end(_part text, _now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE _part WHEN 'old' THEN _now - interval '30 seconds' WHEN 'new' THEN _now ELSE 'infinity' END;

-- Whether a task is a message that is due, but behind one that waits for its retry.
CREATE FUNCTION is_behind_retry(_queue text, _key text, _due_at timestamptz, _now timestamptz) RETURNS TABLE (is_blocked boolean)
LANGUAGE sql STABLE AS $$
    SELECT _key IS NOT NULL AND _due_at <= _now AND (
        SELECT due_at > _now FROM work WHERE queue = _queue AND key = _key AND order_at = in_line() AND order_id < 0 ORDER BY order_id LIMIT 1) IS TRUE
    OFFSET 0
$$;

-- The rows of a part that have one priority and lane, in order.
CREATE FUNCTION part_rows(_queue text, _lane bigint, _part text, _priority smallint, _now timestamptz)
RETURNS TABLE (due_at timestamptz, is_running boolean, is_blocked boolean)
LANGUAGE sql STABLE AS $$
    (SELECT due_at, (lease_until > _now) IS TRUE, b.is_blocked
     FROM (SELECT * FROM work WHERE _part <> 'dead' AND lane = _lane AND queue = _queue AND priority = _priority
             AND scan_at > part_start(_part, _now) AND scan_at <= part_end(_part, _now) ORDER BY scan_at) w,
          is_behind_retry(w.queue, w.key, w.scan_at, _now) b)
    UNION ALL
    (SELECT NULL, false, false FROM finished
     WHERE _part = 'dead' AND _lane & tenant_bit() = 0 AND queue = _queue AND state = 'dead' ORDER BY finished_at)
$$;

-- Counts the first 20 rows of each priority of each part. That finds the oldest task of every priority.
CREATE FUNCTION count_heads(_queues text[], _kinds boolean[], _parts text[], _now timestamptz) RETURNS part_count[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(q.queue, q.keyed, q.part, q.priorities, c.waiting, c.running, c.blocked, c.oldest, c.is_exact,
                   CASE WHEN c.is_busy THEN 'running' END)::part_count
        FROM (SELECT queue, keyed, part, priorities
              FROM (SELECT queue, keyed, ARRAY(SELECT * FROM used_priorities(queue, keyed) LIMIT many_priorities()) AS priorities
                    FROM unnest(_queues) queue, unnest(_kinds) keyed OFFSET 0) kinds, unnest(array_remove(_parts, 'dead')) part
              UNION ALL
              SELECT queue, false, 'dead', '{0}' FROM unnest(_queues) queue WHERE 'dead' = ANY (_parts) OFFSET 0) q,
        LATERAL (
            SELECT sum(total - running - blocked) AS waiting, sum(running) AS running, sum(blocked) AS blocked,
                   min(oldest) AS oldest, max(total) < 20 AND cardinality(q.priorities) < many_priorities() AS is_exact,
                   bool_or(total = 20 AND running >= 10) AS is_busy
            FROM unnest(q.priorities) priority, lanes(q.queue, q.keyed) l, LATERAL (
                SELECT count(*) AS total, count(*) FILTER (WHERE is_running) AS running,
                       count(*) FILTER (WHERE is_blocked AND NOT is_running) AS blocked,
                       min(due_at) FILTER (WHERE NOT is_running AND NOT is_blocked) AS oldest
                FROM (SELECT * FROM part_rows(q.queue, l.lane, q.part, priority, _now) LIMIT 20) head) level) c
        WHERE c.waiting + c.running + c.blocked > 0 OR NOT c.is_exact);
END $$;

-- Counts inexact parts again, reading up to 10,001 rows of each. With a _budget, it takes only those that
-- have a reason for it, and the parts with the same reason share that many rows.
CREATE FUNCTION recount_parts(_counts part_count[], _now timestamptz, _budget integer) RETURNS part_count[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN c.total < p.row_limit
               THEN ROW(queue, keyed, part, priorities, c.total - c.running - c.blocked, c.running, c.blocked, c.oldest,
                        true, NULL)::part_count
               ELSE ROW(queue, keyed, part, priorities, greatest(p.waiting, c.total - c.running - c.blocked),
                        greatest(p.running, c.running), greatest(p.blocked, c.blocked), least(p.oldest, c.oldest),
                        is_exact, NULL)::part_count END
        FROM (SELECT *, CASE WHEN is_exact OR cardinality(priorities) = many_priorities() THEN 0
                             WHEN _budget IS NULL THEN 10001 WHEN recount IS NULL THEN 0
                             ELSE least(10001, _budget / count(*) OVER (PARTITION BY is_exact, recount)) END AS row_limit
              FROM unnest(_counts)) p,
        LATERAL (
            SELECT count(*) AS total, count(*) FILTER (WHERE is_running) AS running,
                   count(*) FILTER (WHERE is_blocked AND NOT is_running) AS blocked,
                   min(due_at) FILTER (WHERE NOT is_running AND NOT is_blocked) AS oldest
            FROM (SELECT r.* FROM unnest(p.priorities) priority, lanes(p.queue, p.keyed) l,
                       LATERAL (SELECT * FROM part_rows(p.queue, l.lane, p.part, priority, _now) OFFSET 0) r
                  LIMIT p.row_limit) head) c);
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
    SELECT bool_or(part <> 'dead') AS tasks, bool_or(part = 'dead') AS dead,
           CASE WHEN min(queue) = max(queue) THEN min(queue) END AS only_queue
    INTO _needs FROM unnest(_counts) WHERE NOT is_exact;
    IF _needs.tasks IS NULL THEN
        RETURN _counts;
    END IF;

    RETURN ARRAY(
        WITH sampled AS (
            SELECT queue, keyed, part, is_running, is_blocked AND NOT is_running AS is_blocked, count(*) AS hits,
                   sum(weight) AS tasks, max(stretch) - min(stretch) AS spread, min(due_at) AS oldest
            FROM (SELECT p.stretch, p.weight, r.*, b.is_blocked FROM sample_pages('work', _pages) p, LATERAL (
                      SELECT queue, key, key IS NOT NULL AS keyed, scan_at, due_at, (lease_until > _now) IS TRUE AS is_running
                      FROM work WHERE ctid BETWEEN p.first_row AND p.last_row AND queue = coalesce(_needs.only_queue, queue) OFFSET 0) r,
                      is_behind_retry(r.queue, r.key, r.scan_at, _now) b
                  WHERE _needs.tasks) found,
            LATERAL (SELECT CASE WHEN scan_at <= _recent THEN 'old' WHEN scan_at <= _now THEN 'new' ELSE 'future' END AS part) p
            GROUP BY 1, 2, 3, 4, 5
            UNION ALL
            SELECT r.queue, false, 'dead', false, false, count(*), sum(p.weight), max(p.stretch) - min(p.stretch), NULL
            FROM sample_pages('finished', _pages / 2) p, LATERAL (
                SELECT queue, state FROM finished WHERE ctid BETWEEN p.first_row AND p.last_row OFFSET 0) r
            WHERE _needs.dead AND r.state = 'dead' GROUP BY r.queue
        ), merged AS (
            -- Grouping stands in for a join, which the planner would run as a nested loop.
            SELECT queue, keyed, part, max(priorities) AS priorities, bool_or(is_exact) AS is_exact, max(recount) AS recount,
                   max(waiting) AS waiting, max(running) AS running, max(blocked) AS blocked, min(oldest) AS oldest,
                   max(waiting) FILTER (WHERE is_exact) AS exact_waiting, max(running) FILTER (WHERE is_exact) AS exact_running,
                   max(blocked) FILTER (WHERE is_exact) AS exact_blocked, bool_or(is_solid) AS is_solid
            FROM (SELECT *, false AS is_solid FROM unnest(_counts)
                  UNION ALL
                  SELECT queue, keyed, part, NULL, CASE WHEN NOT is_running AND NOT is_blocked THEN tasks END,
                         -- A few running tasks lie together, and one page of them must not pass for thousands.
                         CASE WHEN is_running AND (is_solid OR tasks = hits) THEN tasks END, CASE WHEN is_blocked THEN tasks END,
                         CASE WHEN NOT is_running AND NOT is_blocked THEN oldest END, NULL, NULL, is_solid
                  FROM sampled, LATERAL (SELECT hits >= 10 AND spread >= 2 AS is_solid) s) both_counts
            GROUP BY queue, keyed, part
        )
        SELECT ROW(queue, keyed, part, priorities, coalesce(exact_waiting, waiting), coalesce(exact_running, running),
                   coalesce(exact_blocked, blocked), oldest, is_exact OR is_whole,
                   coalesce(recount, CASE WHEN NOT is_solid THEN 'small' END))::part_count
        FROM merged, LATERAL (
            SELECT CASE WHEN part = 'dead' THEN _needs.dead AND (SELECT pg_relation_size('finished')) <= _pages / 2 * 8192
                        ELSE _needs.tasks AND (SELECT pg_relation_size('work')) <= _pages * 8192 END AS is_whole) w
        WHERE is_exact IS NOT NULL);
END $$;

-- Counts the given parts of queues. Each is exact up to 10,000 rows, unless _shared: then the queues share
-- a fixed number of rows, so that the cost does not grow with their lengths.
CREATE FUNCTION count_parts(
    _queues text[], _kinds boolean[], _parts text[], _now timestamptz, _pages integer, _shared boolean)
RETURNS part_count[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _counts part_count[] := count_heads(_queues, _kinds, _parts, _now);
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(_counts) WHERE NOT is_exact) THEN
        RETURN _counts;
    ELSIF _shared THEN
        RETURN recount_parts(estimate_parts(_counts, _now, _pages), _now, 5000);
    END IF;
    RETURN estimate_parts(recount_parts(_counts, _now, NULL), _now, _pages);
END $$;

-- The running tasks that can be found without reading a whole queue: up to _limit whose leases were renewed, and those
-- among the first _head rows of each lane. A task that is neither has run for less than a third of its lease.
CREATE FUNCTION visible_leases(_queue text, _limit integer, _head integer, _now timestamptz)
RETURNS TABLE (id bigint, keyed boolean, is_renewed boolean, started_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT member, key IS NOT NULL, is_renewed, started_at
    FROM ((SELECT id, key, started_at, lease_until, true AS is_renewed FROM work
           WHERE queue = _queue AND scan_at <> due_at AND scan_at < 'infinity' AND scan_at > _now AND NOT is_parked(lane)
           ORDER BY priority DESC, due_at LIMIT _limit)
          UNION ALL
          SELECT head.* FROM generate_series(0, keyed_bit() | tenant_bit()) bits, LATERAL (
              SELECT id, key, started_at, CASE WHEN scan_at <= _now THEN lease_until END, false FROM work
              WHERE lane = lane_of(_queue, false) | bits AND queue = _queue ORDER BY priority DESC, scan_at LIMIT _head) head) w,
         unnest(CASE WHEN key IS NULL THEN ARRAY[id]
                     ELSE (SELECT members FROM key_lease k WHERE k.queue = _queue AND k.key = w.key AND members[1] = w.id) END) member
    WHERE lease_until > _now
$$;

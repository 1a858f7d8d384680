-- Walking a queue in the order of its index. The functions in LANGUAGE sql are inlined into their callers'
-- queries, so a LIMIT in the caller ends the scan.

-- The highest priority among a queue's unfinished tasks of one kind: under _below, unless that is NULL.
CREATE OR REPLACE FUNCTION next_priority(_queue text, _keyed boolean, _below integer) RETURNS smallint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _bound integer := coalesce(_below, 32768);
BEGIN
    IF _keyed THEN
        RETURN (SELECT priority FROM message
                WHERE queue = _queue AND priority < _bound AND due_at > '-infinity'
                ORDER BY priority DESC, due_at LIMIT 1);
    END IF;
    RETURN (SELECT max(top.priority) FROM (VALUES (false), (true)) part (has_tenant), LATERAL (
                SELECT priority FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, has_tenant)
                  AND queue = _queue AND priority < _bound
                ORDER BY priority DESC, due_at LIMIT 1) top);
END $$;

-- Unfinished tasks of one kind and priority, in order, from after (_after, _after_id) to _until.
CREATE OR REPLACE FUNCTION unfinished_tasks(
    _queue text, _keyed boolean, _priority smallint, _after timestamptz, _after_id bigint, _until timestamptz)
RETURNS TABLE (id bigint, due_at timestamptz, created_at timestamptz, state text)
LANGUAGE sql STABLE AS $$
    (SELECT id, due_at, created_at, state_of(due_at, lease_until)
     FROM ((SELECT id, due_at, created_at, lease_until FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, false) AND queue = _queue
              AND priority = _priority AND (due_at, id) > (_after, _after_id) AND due_at <= _until
            ORDER BY due_at, id)
           UNION ALL
           (SELECT id, due_at, created_at, lease_until FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, true) AND queue = _queue
              AND priority = _priority AND (due_at, id) > (_after, _after_id) AND due_at <= _until
            ORDER BY due_at, id)) both_ranges
     WHERE NOT _keyed
     ORDER BY due_at, id)
    UNION ALL
    (SELECT id, due_at, created_at,
            state_of(due_at, CASE WHEN attempt > 0 THEN message_lease(queue, key, id) END)
     FROM message
     WHERE _keyed AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
$$;

-- The priorities of a range from the highest down, each with the position after which its scan starts.
-- A claim scans them one at a time, or it would step over the future tasks of one to reach the next.
-- Priorities whose rows are all leased past _free_by are left out, unless that is NULL.
CREATE OR REPLACE FUNCTION priorities(_range scan_range, _free_by timestamptz)
RETURNS TABLE (priority smallint, after_due timestamptz, after_id bigint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE level (priority, after_due, after_id) AS (
        SELECT (_range).top, (_range).top_due, (_range).top_id
        UNION ALL
        SELECT below.* FROM level, LATERAL (
            (SELECT w.priority, w.due_at, 0::bigint FROM work w
             WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = (_range).hash
               AND w.priority < level.priority AND w.priority > coalesce((_range).resume, -32769)
               AND (w.lease_until > _free_by AND w.due_at <= _free_by) IS NOT TRUE
             ORDER BY w.priority DESC, w.due_at LIMIT 1)
            UNION ALL
            SELECT (_range).resume, (_range).resume_due, (_range).resume_id WHERE (_range).resume < level.priority
            LIMIT 1) below
    )
    SELECT * FROM level
$$;

-- Where a scan of one hash starts. `top` is NULL if there is nothing to scan.
--
-- Finding the first row steps over every dead row that vacuum has not removed, and over expired tasks,
-- so it is done once here and the other queries of the claim start from it.
CREATE OR REPLACE FUNCTION start_scan(
    _hash bigint, _now timestamptz, _resume smallint, _resume_due timestamptz, _resume_id bigint)
RETURNS scan_range
LANGUAGE plpgsql AS $$
DECLARE
    _priority smallint;
    _due_at timestamptz;
    _id bigint;
BEGIN
    SELECT priority, due_at, id INTO _priority, _due_at, _id FROM work
    WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash AND priority > coalesce(_resume, -32769)
      AND (start_by IS NULL OR start_by > _now)
    ORDER BY priority DESC, due_at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN ROW(_hash, _priority, _due_at, _id - 1, _resume, _resume_due, _resume_id)::scan_range
                ELSE ROW(_hash, _resume, _resume_due, _resume_id, _resume, _resume_due, _resume_id)::scan_range END;
END $$;

-- What is left of a range after the position that a claim has reached.
CREATE OR REPLACE FUNCTION rest_of(_range scan_range, _claim claim_state) RETURNS scan_range
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (_claim).last_id IS NULL THEN _range
            ELSE ROW((_range).hash, (_claim).last_priority, (_claim).last_due, (_claim).last_id,
                     (_range).resume, (_range).resume_due, (_range).resume_id)::scan_range END;

-- Whether a row that is due can be claimed: nobody holds it, and it has not expired.
CREATE OR REPLACE FUNCTION is_claimable(_lease_until timestamptz, _start_by timestamptz, _now timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (_lease_until IS NULL OR _lease_until <= _now) AND (_start_by IS NULL OR _start_by > _now);

-- How many rows of a range could be claimed, up to 16.
CREATE OR REPLACE FUNCTION count_ready(_queue text, _range scan_range, _now timestamptz) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM priorities(_range, _now) p, LATERAL (
            SELECT FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
              AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
              AND is_claimable(lease_until, start_by, _now)
            ORDER BY due_at, id LIMIT 16) level
        LIMIT 16) ready);
END $$;

-- Moves up to 5,000 rows that have been leased for a second to the ends of their leases, as a renewal would.
-- A claim leaves a row where it is, so every scan steps over those whose holders neither settle nor renew.
CREATE OR REPLACE FUNCTION move_running_aside(_queue text, _range scan_range, _now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE work SET due_at = lease_until, first_due_at = coalesce(first_due_at, due_at)
    WHERE ctid = ANY (ARRAY(
        SELECT running.ctid FROM priorities(_range, NULL) p, LATERAL (
            SELECT ctid FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
              AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
              AND lease_until > _now AND started_at < _now - interval '1 second'
            ORDER BY due_at, id LIMIT 5000 FOR UPDATE SKIP LOCKED) running
        LIMIT 5000));
END $$;

-- When the next delay or lease in a range ends, and whether the claim passed over a row that is ready,
-- which is usually because another transaction has it locked. If it meets many long-running rows, it moves them aside.
CREATE OR REPLACE FUNCTION next_due(
    _queue text, _range scan_range, _now timestamptz, OUT next_at timestamptz, OUT passed_over boolean)
LANGUAGE plpgsql AS $$
DECLARE
    _long_running bigint;
BEGIN
    SELECT min(free_at) FILTER (WHERE free_at > _now), bool_or(free_at <= _now) IS TRUE,
           count(*) FILTER (WHERE free_at > _now AND started_at < _now - interval '1 second')
    INTO next_at, passed_over, _long_running
    FROM priorities(_range, NULL) p, LATERAL (
        (SELECT greatest(due_at, lease_until) AS free_at, started_at FROM work
         WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
           AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now AND (start_by IS NULL OR start_by > _now))
        UNION ALL
        (SELECT due_at, NULL FROM work
         WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
           AND due_at > _now AND due_at < 'infinity'
         ORDER BY due_at LIMIT 1)) level;
    IF _long_running > 500 THEN
        PERFORM move_running_aside(_queue, _range, _now);
    END IF;
END $$;

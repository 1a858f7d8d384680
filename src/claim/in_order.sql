-- Choosing candidates in a queue that has no tenants: by priority, then by due time.

-- Whether a task waits for no time and yet lies in the future, because the clock was set back past its enqueue.
CREATE FUNCTION is_early(_task work, _now timestamptz) RETURNS boolean IMMUTABLE
RETURN _task.scan_at > _now AND _task.scan_at < 'infinity' AND NOT _task.is_timer AND _task.token IS NULL;

-- The priorities of a range from the highest down, each with the position after which its scan starts. A claim scans
-- them one at a time, or it would step over the future tasks of one to reach the next. Priorities whose rows are all
-- leased past _free_by are left out, unless that is NULL.
CREATE FUNCTION priorities(_range scan_range, _free_by timestamptz) RETURNS TABLE (priority integer, after_at timestamptz, after_id bigint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE level (priority, after_at, after_id) AS (
        SELECT _range.top, _range.top_at, _range.top_id
        UNION ALL
        SELECT below.* FROM level, LATERAL (
            (SELECT w.priority::integer, w.scan_at, 0::bigint FROM work w
             WHERE w.lane = _range.lane AND w.priority < level.priority AND w.priority > gap_floor(_range, level.priority)
               AND (w.lease_until > _free_by AND w.scan_at <= _free_by) IS NOT TRUE
             ORDER BY w.priority DESC, w.scan_at LIMIT 1)
            UNION ALL
            SELECT _range.resume[i], _range.resume_at[i], _range.resume_id[i]
            FROM (SELECT resume_below(_range, level.priority)) r (i) WHERE i > 0
            LIMIT 1) below
    )
    SELECT * FROM level
$$;

-- Moves a range's `top` to its first row. It is NULL if there is nothing to scan.
--
-- Finding that row steps over every dead row that vacuum has not removed, so it is done once here and the other
-- queries of the claim start from it.
CREATE FUNCTION start_scan(_range scan_range, _now timestamptz) RETURNS scan_range
LANGUAGE plpgsql AS $$
BEGIN
    SELECT priority, scan_at, id - 1 INTO _range.top, _range.top_at, _range.top_id FROM work
    WHERE lane = _range.lane AND priority > gap_floor(_range, 32768) AND is_in_sight(work, _now)
    ORDER BY priority DESC, scan_at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN _range ELSE resumed_at(_range, cardinality(_range.resume)) END;
END $$;

-- The rows of a range that can be claimed, in order. It is inlined into its caller's query, whose LIMIT ends the scan.
CREATE FUNCTION claimable_rows(_queue text, _range scan_range, _now timestamptz, _poison_policy text) RETURNS SETOF work
LANGUAGE sql STABLE AS $$
    SELECT level.* FROM priorities(_range, _now) p, LATERAL (
        SELECT * FROM work
        WHERE lane = _range.lane AND queue = _queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
          AND scan_at <= _now AND is_claimable(work, _now, _poison_policy)
        ORDER BY scan_at, id) level
$$;

-- Finds the next candidates. Plain tasks are locked as they are found, and messages are locked through their keys later.
CREATE FUNCTION pick_in_order(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _count integer := greatest(_claim.room, _claim.min_read);
    _scan scan_range := _claim.scan;
    _priority integer;
    _at timestamptz;
BEGIN
    -- The rows come in the order of the scan, and the aggregates keep it.
    IF _claim.keyed THEN
        SELECT array_agg(id), min(priority), (array_agg(scan_at))[count(*)] INTO _claim.candidates, _priority, _at
        FROM (SELECT * FROM claimable_rows(_claim.queue, _scan, _claim.now, _claim.poison_policy)
              WHERE key NOT IN (SELECT unnest(_claim.passed_keys)) LIMIT _count) found;
    ELSE
        SELECT array_agg(id), min(priority), max(scan_at), array_agg(place), sum(bytes), min(fitness)
        INTO _claim.candidates, _priority, _at, _claim.places, _claim.found_bytes, _claim.fitness
        FROM (SELECT level.* FROM priorities(_scan, _claim.now) p, LATERAL (
                  SELECT ctid AS place, id, priority, scan_at, octet_length(payload) AS bytes, fitness(work, _claim.lease_until) FROM work
                  WHERE lane = _scan.lane AND queue = _claim.queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
                    AND scan_at <= _claim.now AND is_claimable(work, _claim.now, _claim.poison_policy)
                  ORDER BY scan_at, id LIMIT _count FOR UPDATE SKIP LOCKED) level
              LIMIT _count) found;
        IF _priority < _scan.top THEN
            -- The latest time may be that of a higher priority than the last row's.
            _at := (SELECT scan_at FROM work WHERE ctid = _claim.places[cardinality(_claim.places)]);
        END IF;
    END IF;
    _claim.is_scan_done := coalesce(cardinality(_claim.candidates), 0) < _count;
    IF _claim.candidates IS NOT NULL THEN
        _claim.scan := ROW(_scan.lane, _priority, _at, _claim.candidates[cardinality(_claim.candidates)],
                           _scan.resume, _scan.resume_at, _scan.resume_id);
    END IF;
    RETURN _claim;
END $$;

-- The picker for a plain queue that has at most one ready task, as when a notification wakes an idle consumer. Its one
-- query stands for start_scan, pick_in_order and hint_in_order, which together would delay the pickup by about 5%. In any
-- other queue it changes nothing.
CREATE FUNCTION pick_lone(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _lane bigint := lane_of(_claim.queue, false);
    _now timestamptz := _claim.now;
    _found record;
BEGIN
    SELECT head.is_whole AND (head.place IS NULL OR lone.id IS NOT NULL) AS is_whole, head.next_at, lone.* INTO _found
    FROM (SELECT count(*) FILTER (WHERE free_at <= _now) <= 1 AND bool_or(is_early) IS NOT TRUE
                     -- The rows that were read are all that matter if they reach the future tasks of the lowest priority.
                     AND (count(*) < 64 OR min(priority) FILTER (WHERE scan_at > _now)
                              = (SELECT priority FROM work WHERE lane = _lane ORDER BY priority, scan_at DESC LIMIT 1)) AS is_whole,
                 min(place) FILTER (WHERE free_at <= _now) AS place, min(free_at) FILTER (WHERE free_at > _now) AS next_at
          FROM (SELECT ctid AS place, priority, scan_at, greatest(scan_at, lease_until) AS free_at, is_early(work, _now)
                FROM work WHERE lane = _lane AND queue = _claim.queue AND is_in_sight(work, _now)
                ORDER BY priority DESC, scan_at LIMIT 64) first_rows) head
    LEFT JOIN LATERAL (SELECT ctid AS place, id, priority, scan_at FROM work
                       WHERE ctid = head.place AND head.is_whole AND token IS NULL AND scan_at <= _now FOR UPDATE SKIP LOCKED) lone ON true;
    IF _found.is_whole THEN
        _claim.is_scan_done := true;
        _claim.next_at := least(_found.next_at, CASE WHEN _found.id IS NULL THEN 'infinity' ELSE _claim.lease_until END);
    END IF;
    IF _found.id IS NOT NULL THEN
        _claim.scan := ROW(_lane, _found.priority, _found.scan_at, _found.id, NULL, NULL, NULL);
        _claim.candidates := ARRAY[_found.id];
        _claim.places := ARRAY[_found.place];
        -- A claim's first task always fits.
        _claim.found_bytes := 0;
        _claim.fitness := 0;
    END IF;
    RETURN _claim;
END $$;

-- Moves up to 5,000 rows that have been leased for a second to the ends of their leases, as a renewal would. A claim
-- leaves a row where it is, so every scan steps over those whose holders neither settle nor renew.
CREATE FUNCTION move_running_aside(_range scan_range, _now timestamptz) RETURNS void
LANGUAGE sql AS $$
    UPDATE work SET scan_at = lease_until WHERE ctid = ANY (ARRAY(
        SELECT running.ctid FROM priorities(_range, NULL) p, LATERAL (
            SELECT ctid FROM work
            WHERE lane = _range.lane AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id) AND scan_at <= _now
              AND lease_until > _now AND started_at < _now - interval '1 second'
            ORDER BY scan_at, id LIMIT 5000 FOR UPDATE SKIP LOCKED) running
        LIMIT 5000))
$$;

-- Makes the early tasks of a lane ready again. They then lie before what their tenants' turns cover, so they get new turns.
CREATE FUNCTION follow_clock_step(_lane bigint, _now timestamptz DEFAULT clock()) RETURNS void
LANGUAGE sql AS $$
    WITH moved AS (
        UPDATE work SET scan_at = _now, due_at = least(due_at, _now), order_at = CASE WHEN order_at > _now THEN _now ELSE order_at END
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM work WHERE lane = _lane AND is_early(work, _now) FOR UPDATE SKIP LOCKED))
        RETURNING id, tenant
    )
    SELECT ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL)) FROM moved
$$;

-- Adds to a claim what a range says of the next poll. _rest is the part of the range that the claim has not scanned. A claim
-- that wanted more ignores it, since a ready row that it left behind is locked, and to report that as ready would spin.
CREATE FUNCTION hint_in_order(_claim claim_state, _range scan_range, _rest scan_range) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _long_running bigint;
    _clock_stepped boolean;
BEGIN
    IF _claim.room = 0 AND _rest.top IS NOT NULL THEN
        _claim.ready := (SELECT count(*) FROM (SELECT FROM claimable_rows(_claim.queue, _rest, _now, 'any') LIMIT 16) ready);
    END IF;
    IF _claim.ready > 0 OR _range.top IS NULL THEN
        RETURN _claim;
    END IF;
    SELECT least(_claim.next_at, min(free_at) FILTER (WHERE free_at > _now)), _claim.contended OR bool_or(free_at <= _now),
           count(*) FILTER (WHERE free_at > _now AND started_at < _now - interval '1 second'), bool_or(is_early)
    INTO _claim.next_at, _claim.contended, _long_running, _clock_stepped
    FROM priorities(_range, NULL) p, LATERAL (
        (SELECT greatest(scan_at, lease_until) AS free_at, started_at, false AS is_early FROM work
         WHERE lane = _range.lane AND queue = _claim.queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
           AND scan_at <= _now AND is_in_sight(work, _now))
        UNION ALL
        -- The first future row gives the time. A few more are read because timers may hide that the clock was set back.
        (SELECT scan_at, NULL, is_early(work, clock()) FROM work
         WHERE lane = _range.lane AND queue = _claim.queue AND priority = p.priority AND scan_at > _now AND scan_at < 'infinity'
         ORDER BY scan_at LIMIT 16)) level;
    IF _clock_stepped THEN
        PERFORM follow_clock_step(_range.lane);
        _claim.ready := 1;
    ELSIF _long_running > 500 THEN
        PERFORM move_running_aside(_range, _now);
    END IF;
    RETURN _claim;
END $$;

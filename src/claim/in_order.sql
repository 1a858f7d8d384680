-- Choosing candidates in a queue that has no tenants: by priority, then by due time.

-- The priorities of a range from the highest down, each with the position after which its scan starts. A claim scans
-- them one at a time, or it would step over the future tasks of one to reach the next. Priorities whose rows are all
-- leased past _free_by are left out, unless that is NULL.
CREATE FUNCTION priorities(_range scan_range, _free_by timestamptz) RETURNS TABLE (priority integer, after_at timestamptz, after_id bigint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE level (priority, after_at, after_id) AS (
        SELECT (_range).top, (_range).top_at, (_range).top_id
        UNION ALL
        SELECT below.* FROM level, LATERAL (
            (SELECT w.priority::integer, w.scan_at, 0::bigint FROM work w
             WHERE w.lane = (_range).lane AND w.priority < level.priority AND w.priority > gap_floor(_range, level.priority)
               AND (w.lease_until > _free_by AND w.scan_at <= _free_by) IS NOT TRUE
             ORDER BY w.priority DESC, w.scan_at LIMIT 1)
            UNION ALL
            SELECT (_range).resume[i], (_range).resume_at[i], (_range).resume_id[i] FROM (SELECT resume_below(_range, level.priority)) r (i) WHERE i > 0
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
    WHERE lane = _range.lane AND priority > gap_floor(_range, 32768) AND is_claimable(NULL, start_by, key, _now)
    ORDER BY priority DESC, scan_at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN _range ELSE resumed_at(_range, cardinality(_range.resume)) END;
END $$;

-- The rows of a range that can be claimed, in order. It is inlined into its caller's query, whose LIMIT ends the scan.
CREATE FUNCTION claimable_rows(_queue text, _range scan_range, _now timestamptz) RETURNS SETOF work
LANGUAGE sql STABLE AS $$
    SELECT level.* FROM priorities(_range, _now) p, LATERAL (
        SELECT * FROM work
        WHERE lane = (_range).lane AND queue = _queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
          AND scan_at <= _now AND is_claimable(lease_until, start_by, key, _now)
        ORDER BY scan_at, id) level
$$;

-- Finds the next candidates. Plain tasks are locked as they are found, and messages are locked through their keys later.
CREATE FUNCTION pick_in_order(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _lease_until timestamptz := _claim.lease_until;
    _count integer := greatest(_claim.room, _claim.reach);
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _scan scan_range := _claim.scan;
    _found record;
BEGIN
    -- The rows come in the order of the scan, and the aggregates keep it.
    IF _claim.keyed THEN
        SELECT array_agg(id) AS ids, min(priority) AS priority, (array_agg(scan_at))[count(*)] AS at INTO _found
        FROM (SELECT * FROM claimable_rows(_queue, _scan, _now)
              WHERE key NOT IN (SELECT unnest(_claim.passed_keys))
                AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts)) LIMIT _count) found;
    ELSE
        SELECT array_agg(id) AS ids, min(priority) AS priority, max(scan_at) AS at, array_agg(place) AS places,
               sum(bytes) AS bytes, min(fitness) AS fitness
        INTO _found
        FROM (SELECT level.* FROM priorities(_scan, _now) p, LATERAL (
                  SELECT ctid AS place, id, priority, scan_at, octet_length(payload) AS bytes,
                         fitness(token, attempt, max_attempts, start_by, _lease_until)
                  FROM work
                  WHERE lane = _scan.lane AND queue = _queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
                    AND scan_at <= _now AND is_claimable(lease_until, start_by, NULL, _now)
                    AND (token IS NULL OR _takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                  ORDER BY scan_at, id LIMIT _count FOR UPDATE SKIP LOCKED) level
              LIMIT _count) found;
        IF _found.priority < _scan.top THEN
            -- The latest time may be that of a higher priority than the last row's.
            _found.at := (SELECT scan_at FROM work WHERE ctid = _found.places[cardinality(_found.places)]);
        END IF;
        _claim.places := _found.places;
        _claim.found_bytes := _found.bytes;
        _claim.fitness := _found.fitness;
    END IF;
    _claim.candidates := _found.ids;
    _claim.is_at_end := coalesce(cardinality(_found.ids), 0) < _count;
    IF _found.ids IS NOT NULL THEN
        _claim.scan := ROW(_scan.lane, _found.priority, _found.at, _found.ids[cardinality(_found.ids)],
                           _scan.resume, _scan.resume_at, _scan.resume_id);
    END IF;
    RETURN _claim;
END $$;

-- The picker for a plain queue that has at most one ready task, as when a notification wakes an idle consumer. Its one
-- query stands for start_scan, pick_in_order and hint_in_order, each of which would delay the pickup. In any other queue
-- it changes nothing.
CREATE FUNCTION pick_lone(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _lane bigint := lane_of(_queue, false);
    _now timestamptz := _claim.now;
    _found record;
BEGIN
    SELECT head.is_whole AND (head.place IS NULL OR lone.id IS NOT NULL) AS is_whole, head.next_at, lone.* INTO _found
    FROM (SELECT count(*) FILTER (WHERE free_at <= _now) <= 1 AND bool_or(is_early) IS NOT TRUE
                     -- The rows that were read are all that matter if they reach the future tasks of the lowest priority.
                     AND (count(*) < 64 OR min(priority) FILTER (WHERE scan_at > _now)
                              = (SELECT priority FROM work WHERE lane = _lane ORDER BY priority, scan_at DESC LIMIT 1)) AS is_whole,
                 min(place) FILTER (WHERE free_at <= _now) AS place, min(free_at) FILTER (WHERE free_at > _now) AS next_at
          FROM (SELECT ctid AS place, priority, scan_at, greatest(scan_at, lease_until) AS free_at,
                       scan_at > _now AND scan_at < 'infinity' AND NOT is_timer AND token IS NULL AS is_early
                FROM work WHERE lane = _lane AND queue = _queue AND NOT has_expired(start_by, _now)
                ORDER BY priority DESC, scan_at LIMIT 64) first_rows) head
    LEFT JOIN LATERAL (SELECT ctid AS place, id, priority, scan_at FROM work
                       WHERE ctid = head.place AND head.is_whole AND token IS NULL AND scan_at <= _now FOR UPDATE SKIP LOCKED) lone ON true;
    IF _found.is_whole THEN
        _claim.is_at_end := true;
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
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE work SET scan_at = lease_until WHERE ctid = ANY (ARRAY(
        SELECT running.ctid FROM priorities(_range, NULL) p, LATERAL (
            SELECT ctid FROM work
            WHERE lane = _range.lane AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id) AND scan_at <= _now
              AND lease_until > _now AND started_at < _now - interval '1 second'
            ORDER BY scan_at, id LIMIT 5000 FOR UPDATE SKIP LOCKED) running
        LIMIT 5000));
END $$;

-- Makes the tasks of a lane that wait for no time ready again, after the clock was set back past their enqueue.
CREATE FUNCTION follow_clock_step(_lane bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _with_tenants bigint[];
BEGIN
    WITH moved AS (
        UPDATE work SET scan_at = _now, due_at = least(due_at, _now), order_at = CASE WHEN order_at > _now THEN _now ELSE order_at END
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM work WHERE lane = _lane AND scan_at > _now AND scan_at < 'infinity' AND NOT is_timer AND token IS NULL
            FOR UPDATE SKIP LOCKED))
        RETURNING id, tenant
    )
    SELECT array_agg(id) INTO _with_tenants FROM moved WHERE tenant IS NOT NULL;
    -- The tasks now lie before what their old turns cover.
    PERFORM ask_for_turns(_with_tenants);
END $$;

-- Adds to a hint what a range says of the next poll. _rest is the part of the range that the claim has not scanned. It is
-- NULL if the claim wanted more, since a ready row that it then left behind is locked, and to report it as ready would spin.
CREATE FUNCTION hint_in_order(_hint poll_hint, _queue text, _range scan_range, _rest scan_range, _now timestamptz) RETURNS poll_hint
LANGUAGE plpgsql AS $$
DECLARE
    _next record;
BEGIN
    IF _rest.top IS NOT NULL THEN
        _hint.ready := (SELECT count(*) FROM (SELECT FROM claimable_rows(_queue, _rest, _now) LIMIT 16) ready);
        IF _hint.ready > 0 THEN
            RETURN _hint;
        END IF;
    END IF;
    SELECT min(free_at) FILTER (WHERE free_at > _now) AS at, bool_or(free_at <= _now) IS TRUE AS passed_over,
           count(*) FILTER (WHERE free_at > _now AND started_at < _now - interval '1 second') AS long_running,
           bool_or(is_early AND free_at > clock()) AS clock_stepped
    INTO _next
    FROM priorities(_range, NULL) p, LATERAL (
        (SELECT greatest(scan_at, lease_until) AS free_at, started_at, false AS is_early FROM work
         WHERE lane = _range.lane AND queue = _queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
           AND scan_at <= _now AND is_claimable(NULL, start_by, key, _now))
        UNION ALL
        -- The first future row gives the time. A few more are read because timers may hide that the clock was set back.
        (SELECT scan_at, NULL, NOT is_timer AND token IS NULL FROM work
         WHERE lane = _range.lane AND queue = _queue AND priority = p.priority AND scan_at > _now AND scan_at < 'infinity'
         ORDER BY scan_at LIMIT 16)) level;
    _hint.next_at := least(_hint.next_at, _next.at);
    _hint.contended := _hint.contended OR _next.passed_over;
    IF _next.clock_stepped THEN
        PERFORM follow_clock_step(_range.lane);
        _hint.ready := 1;
    ELSIF _next.long_running > 500 THEN
        PERFORM move_running_aside(_range, _now);
    END IF;
    RETURN _hint;
END $$;

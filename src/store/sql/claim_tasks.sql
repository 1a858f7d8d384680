-- Claiming plain tasks: pick_tasks locks them, and lease_tasks leases what was picked.

-- Finishes those of the 500 tasks from _first on whose lease ran out and that get no further attempt,
-- because it was their last or they were replaced. A crash leaves many such tasks together.
CREATE OR REPLACE FUNCTION finish_exhausted(_first work, _now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _dead bigint[];
    _replaced bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE attempt >= max_attempts), array_agg(id) FILTER (WHERE attempt < max_attempts)
    INTO _dead, _replaced
    FROM (SELECT id, attempt, max_attempts FROM work
          WHERE id = ANY (ARRAY(
                SELECT id FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_first.queue, false, _first.tenant IS NOT NULL)
                  AND queue = _first.queue AND priority = _first.priority AND (due_at, id) >= (_first.due_at, _first.id)
                ORDER BY due_at, id LIMIT 500))
            AND lease_until <= _now AND (attempt >= max_attempts OR is_replaced(successor))
            AND (successor IS NULL OR try_lock_successor(successor))
          FOR UPDATE SKIP LOCKED) exhausted;
    PERFORM record_failures(_dead || _replaced, NULL);
    PERFORM finish_tasks(_dead, 'dead', NULL, NULL) WHERE _dead IS NOT NULL;
    PERFORM finish_tasks(_replaced, 'cancelled', 'replaced', NULL) WHERE _replaced IS NOT NULL;
END $$;

-- Adds locked tasks to a claim in the given order, and ends the claim at the first that it must not take.
CREATE OR REPLACE FUNCTION admit_tasks(_claim claim_state, _places tid[]) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
    _admitted bigint[];
    _lapsed bigint[];
BEGIN
    FOR _task IN
        SELECT w.id, w.successor, w.priority, w.due_at, w.token IS NOT NULL AS is_lapsed, octet_length(w.payload) AS bytes,
               w.token IS NOT NULL AND (w.attempt >= w.max_attempts OR is_replaced(w.successor)) AS is_exhausted,
               can_prefetch(w.token, w.attempt, w.max_attempts, w.start_by, _claim.lease_until) AS can_prefetch,
               is_poison_candidate(w.token, w.attempt, w.max_attempts) AS is_poison_candidate
        FROM unnest(_places) WITH ORDINALITY p (place, n) JOIN work w ON w.ctid = p.place ORDER BY p.n
    LOOP
        CONTINUE WHEN _task.successor IS NOT NULL AND NOT try_lock_successor(_task.successor);
        IF _task.is_exhausted THEN
            PERFORM finish_exhausted(w, _claim.now) FROM work w WHERE id = _task.id;
            _claim.room := 0;
        ELSIF NOT has_room_for(_claim, _task.bytes, _task.can_prefetch) THEN
            _claim.room := 0;
        END IF;
        EXIT WHEN _claim.room = 0;

        _admitted := _admitted || _task.id;
        IF _task.is_lapsed THEN
            _lapsed := _lapsed || _task.id;
        END IF;
        _claim.wanted := _claim.wanted - 1;
        _claim.room := _claim.room - 1;
        _claim.bytes := _claim.bytes + _task.bytes;
        _claim.last_priority := _task.priority;
        _claim.last_due := _task.due_at;
        _claim.last_id := _task.id;
        IF _task.is_poison_candidate AND _claim.poison_policy = 'one' THEN
            _claim.poison_id := _task.id;
            _claim.room := 0;
            EXIT;
        END IF;
    END LOOP;

    IF _lapsed IS NOT NULL THEN
        PERFORM record_failures(_lapsed, NULL);
        -- The new lease changes these tasks' due times.
        _claim.is_reordered := true;
    END IF;
    -- Recording a failure moves the row, so the places are read again.
    _claim.picked := _claim.picked || ARRAY(
        SELECT (SELECT ctid FROM work WHERE id = a.id) FROM unnest(_admitted) WITH ORDINALITY a (id, n) ORDER BY n);
    RETURN _claim;
END $$;

-- Locks the first tasks of a range that can be claimed, as many as the claim has room for.
CREATE OR REPLACE FUNCTION pick_tasks(_claim claim_state, _range scan_range) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _room integer := _claim.room;
    _lease_until timestamptz := _claim.lease_until;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _locked record;
BEGIN
    SELECT array_agg(place) AS places, count(*) AS tasks, _claim.bytes + sum(bytes) AS bytes,
           bool_or(is_lapsed) AS any_lapsed, bool_and(can_prefetch) AS can_prefetch,
           min(priority) AS last_priority, (array_agg(due_at))[count(*)] AS last_due, (array_agg(id))[count(*)] AS last_id
    INTO _locked
    -- The rows come in the order of the scan, and the aggregates keep it.
    FROM (SELECT level.* FROM priorities(_range) p, LATERAL (
              SELECT ctid AS place, priority, due_at, id, octet_length(payload) AS bytes, token IS NOT NULL AS is_lapsed,
                     can_prefetch(token, attempt, max_attempts, start_by, _lease_until)
              FROM work
              WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _claim.queue
                AND priority = p.priority AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
                AND is_claimable(lease_until, start_by, _now)
                AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                AND (successor IS NULL OR try_lock_successor(successor))
              ORDER BY due_at, id LIMIT _room FOR UPDATE SKIP LOCKED) level
          LIMIT _room) locked;
    IF _locked.tasks = 0 THEN
        RETURN _claim;
    END IF;

    -- Usually all of them can be taken, so there is no need to examine each.
    IF _locked.any_lapsed OR _locked.bytes > claim_bytes()
        OR (_locked.tasks > _claim.wanted AND (NOT _locked.can_prefetch OR _locked.bytes > _claim.ahead_bytes)) THEN
        RETURN admit_tasks(_claim, _locked.places);
    END IF;
    _claim.picked := _claim.picked || _locked.places;
    _claim.wanted := _claim.wanted - _locked.tasks;
    _claim.room := _claim.room - _locked.tasks;
    _claim.bytes := _locked.bytes;
    _claim.last_priority := _locked.last_priority;
    _claim.last_due := _locked.last_due;
    _claim.last_id := _locked.last_id;
    RETURN _claim;
END $$;

-- Leases the picked tasks, and returns them in the order in which they were picked. That is usually the order
-- of the index, which is cheaper to sort by.
CREATE OR REPLACE FUNCTION lease_tasks(_claim claim_state) RETURNS claim_result
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _token bigint := _claim.token;
    _lease_until timestamptz := _claim.lease_until;
    _worker text := _claim.worker;
    _order bigint[];
    _result claim_result;
BEGIN
    IF _claim.is_reordered THEN
        _order := ARRAY(SELECT (SELECT id FROM work WHERE ctid = p.place) FROM unnest(_claim.picked) p (place));
    END IF;
    WITH leased AS (
        UPDATE work w
        SET token = _token, lease_until = _lease_until, worker = _worker, started_at = _now, attempt = w.attempt + 1,
            -- A task whose lease ran out has been ready only since then.
            due_at = greatest(w.due_at, w.lease_until), first_due_at = NULL
        WHERE ctid = ANY (_claim.picked)
        RETURNING priority, id, attempt, max_attempts, created_at, due_at, payload, job, headers, tenant, start_by,
                  group_id, after_group, progress_count, progress_note
    )
    SELECT array_agg(id), array_agg(attempt), array_agg(max_attempts), array_agg(created_at),
           array_agg(date_part('epoch', _now - due_at)), array_agg(payload), array_agg(job),
           array_agg(array_send(headers)), array_agg(tenant), array_agg(date_part('epoch', start_by - _now)),
           array_agg(group_id), array_agg(after_group), array_agg(progress_count), array_agg(progress_note)
    INTO _result FROM (SELECT * FROM leased ORDER BY array_position(_order, id), priority DESC, due_at, id) in_order;
    RETURN _result;
END $$;

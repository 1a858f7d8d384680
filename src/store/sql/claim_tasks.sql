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
CREATE OR REPLACE FUNCTION admit_each(_claim claim_state, _places tid[]) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
BEGIN
    FOR _task IN
        SELECT p.place, w.id, w.successor, w.priority, w.due_at, w.token IS NOT NULL AS is_lapsed, octet_length(w.payload) AS bytes,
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

        _claim.picked := _claim.picked || _task.place;
        _claim.picked_ids := _claim.picked_ids || _task.id;
        _claim.has_lapsed := _claim.has_lapsed OR _task.is_lapsed;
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
    RETURN _claim;
END $$;

-- As admit_each, but takes them all at once if none needs a check, which is usual.
CREATE OR REPLACE FUNCTION admit_tasks(_claim claim_state, _locked locked_tasks) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _count integer := cardinality(_locked.places);
    _bytes bigint := _claim.bytes + _locked.bytes;
BEGIN
    IF NOT _locked.is_routine OR _bytes > claim_bytes()
        OR (_count > _claim.wanted AND (NOT _locked.can_prefetch OR _bytes > _claim.ahead_bytes)) THEN
        RETURN admit_each(_claim, _locked.places);
    END IF;
    _claim.picked := _claim.picked || _locked.places;
    _claim.picked_ids := _claim.picked_ids || _locked.ids;
    _claim.has_lapsed := _claim.has_lapsed OR _locked.has_lapsed;
    _claim.wanted := _claim.wanted - _count;
    _claim.room := _claim.room - _count;
    _claim.bytes := _bytes;
    _claim.last_priority := _locked.last_priority;
    _claim.last_due := _locked.last_due;
    _claim.last_id := _locked.ids[_count];
    RETURN _claim;
END $$;

-- Locks the first tasks of a range that can be claimed, as many as the claim has room for.
CREATE OR REPLACE FUNCTION pick_tasks(_claim claim_state, _range scan_range) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _room integer := _claim.room;
    _lease_until timestamptz := _claim.lease_until;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _locked locked_tasks;
BEGIN
    SELECT array_agg(place), array_agg(id), sum(bytes), bool_or(is_lapsed), bool_and(can_prefetch), bool_and(is_routine),
           min(priority), (array_agg(due_at))[count(*)]
    INTO _locked
    -- The rows come in the order of the scan, and the aggregates keep it.
    FROM (SELECT level.* FROM priorities(_range, _now) p, LATERAL (
              SELECT ctid AS place, priority, due_at, id, octet_length(payload) AS bytes, token IS NOT NULL AS is_lapsed,
                     can_prefetch(token, attempt, max_attempts, start_by, _lease_until),
                     is_routine(token, attempt, max_attempts, successor)
              FROM work
              WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue
                AND priority = p.priority AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
                AND is_claimable(lease_until, start_by, _now)
                AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                AND (successor IS NULL OR try_lock_successor(successor))
              ORDER BY due_at, id LIMIT _room FOR UPDATE SKIP LOCKED) level
          LIMIT _room) locked;
    RETURN CASE WHEN _locked.places IS NULL THEN _claim ELSE admit_tasks(_claim, _locked) END;
END $$;

-- Leases the picked tasks, and returns them in the order of the table, because sorting is cheaper in the client.
-- Where an earlier lease ran out, it records that as record_failures would, which spares the row a second update.
CREATE OR REPLACE FUNCTION lease_tasks(_claim claim_state) RETURNS claim_result
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _token bigint := _claim.token;
    _lease_until timestamptz := _claim.lease_until;
    _worker text := _claim.worker;
    _picked tid[] := _claim.picked;
    _result claim_result;
BEGIN
    IF _claim.has_lapsed THEN
        PERFORM log_outcomes('failed', array_agg(queue), array_agg(job), NULL, array_agg(coalesce(first_due_at, due_at)),
                             array_agg(started_at), array_agg(lease_until))
        FROM work WHERE ctid = ANY (_picked) AND token IS NOT NULL;
    END IF;
    WITH leased AS (
        UPDATE work w
        SET token = _token, lease_until = _lease_until, worker = _worker, started_at = _now, attempt = w.attempt + 1,
            -- A task whose lease ran out has been ready only since then.
            due_at = greatest(w.due_at, w.lease_until), first_due_at = NULL,
            last_error = CASE WHEN token IS NULL THEN last_error ELSE lease_expired_error() END,
            history = CASE WHEN token IS NULL THEN history ELSE with_attempt(
                history, ROW(attempt, worker, started_at, lease_until, lease_expired_error())::failed_attempt) END
        WHERE ctid = ANY (_picked)
        RETURNING id, attempt, max_attempts, created_at, due_at, payload, CASE WHEN NOT needs_finish THEN w.ctid END AS place,
                  has_details(attempt, max_attempts, created_at, due_at,
                              num_nonnulls(headers, start_by, group_id, after_group, progress_count, progress_note)),
                  job, tenant, headers, start_by, group_id, after_group, progress_count, progress_note
    )
    SELECT array_agg(id), array_agg(due_at), array_agg(payload), array_agg(job), array_agg(tenant),
           array_agg(id) FILTER (WHERE has_details), array_agg(attempt) FILTER (WHERE has_details),
           array_agg(max_attempts) FILTER (WHERE has_details), array_agg(created_at) FILTER (WHERE has_details),
           array_agg(array_send(headers)) FILTER (WHERE has_details),
           array_agg(date_part('epoch', start_by - _now)) FILTER (WHERE has_details),
           array_agg(group_id) FILTER (WHERE has_details), array_agg(after_group) FILTER (WHERE has_details),
           array_agg(progress_count) FILTER (WHERE has_details), array_agg(progress_note) FILTER (WHERE has_details),
           array_agg(place)
    INTO _result FROM leased;
    _result.start_order := nullif(_claim.picked_ids, _result.ids);
    RETURN _result;
END $$;

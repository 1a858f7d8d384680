-- Steps that wait: for a time, for a promise, or for a child.
--
-- A task suspends in two transactions. await_step records what it waits for. Once its handler has returned, settle_claims
-- asks suspended_until, and makes it an ordinary timer that is due at the deadline.

-- Whether a promise came in time for a step, and was still kept when the step began.
CREATE FUNCTION answers(_promise promise, _step step) RETURNS boolean IMMUTABLE
RETURN (_promise).resolved_at <= (_step).deadline AND (_promise).expires_at > (_step).started_at;

-- Begins or continues a step that waits for _promise, if any, for at most _seconds. Unless it is finished, the claim must
-- suspend. Only the first call fixes the promise and the deadline.
CREATE FUNCTION await_step(
    _id bigint, _token bigint, _name text, _occurrence integer, _kind text, _promise text, _seconds float8,
    OUT is_finished boolean, OUT answer bytea, OUT has_advanced boolean)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _now timestamptz;
    _step step;
BEGIN
    PERFORM lock_claim(_id, _token);
    _now := clock();
    INSERT INTO step (task_id, name, occurrence, kind, promise, started_at, deadline, token)
    VALUES (_id, _name, _occurrence, _kind, _promise, _now, _now + bounded(_seconds), _token) ON CONFLICT DO NOTHING;
    has_advanced := FOUND;
    SELECT * INTO _step FROM step WHERE task_id = _id AND name = _name AND occurrence = _occurrence;
    answer := CASE WHEN _step.finished_at IS NOT NULL THEN _step.value
                   ELSE (SELECT value FROM promise p WHERE name = _step.promise AND answers(p, _step)) END;
    is_finished := _step.finished_at IS NOT NULL OR answer IS NOT NULL OR _step.deadline <= _now;
    IF is_finished OR NOT has_advanced THEN
        UPDATE step
        SET finished_at = CASE WHEN is_finished THEN coalesce(finished_at, _now) END, value = answer,
            token = CASE WHEN NOT is_finished THEN _token END
        WHERE task_id = _id AND name = _name AND occurrence = _occurrence;
    END IF;
    has_advanced := has_advanced OR (is_finished AND _step.finished_at IS NULL);
    PERFORM advance_tasks(ARRAY[_id]) WHERE has_advanced;
END $$;

-- When the locked task of a claim that was told to suspend should come back, or NULL if it was not told so.
CREATE FUNCTION suspended_until(_id bigint, _token bigint, _now timestamptz) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT min(CASE WHEN finished_at IS NOT NULL OR (SELECT answers(p, s) FROM promise p WHERE name = s.promise) THEN _now
                            ELSE greatest(deadline, _now) END)
            FROM step s WHERE task_id = _id AND token = _token);
END $$;

-- What a task that has no lease is suspended for: sleep, promise or child. NULL means that it is not suspended.
CREATE FUNCTION suspended_for(_id bigint) RETURNS text
LANGUAGE plpgsql STABLE {entry} AS $$
BEGIN
    RETURN (SELECT CASE kind WHEN 'wait' THEN 'promise' WHEN 'join' THEN 'child' ELSE kind END FROM step
            WHERE task_id = _id AND finished_at IS NULL AND deadline = (SELECT due_at FROM work WHERE id = _id AND token IS NULL) LIMIT 1);
END $$;

-- Moves the deadline of the step at which a locked task is suspended, before the task itself is moved.
CREATE FUNCTION move_deadline(_id bigint, _deadline timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE step SET deadline = _deadline
    WHERE task_id = _id AND finished_at IS NULL AND deadline = (SELECT due_at FROM work WHERE id = _id);
END $$;

-- Prepares a locked task for a new due time. A sleep then ends at that time. A wait is refused, because an operator who
-- hurries a queue along does not mean that every payment which it waits for has failed to come.
CREATE FUNCTION reschedule_steps(_id bigint, _due_at timestamptz) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _reason text := suspended_for(_id);
BEGIN
    IF _reason = 'sleep' THEN
        PERFORM move_deadline(_id, _due_at);
    ELSIF _reason IS NOT NULL AND (SELECT due_at FROM work WHERE id = _id) > clock() THEN
        PERFORM refuse(format('the task waits for a %s, so its time cannot be changed', _reason));
    END IF;
END $$;

-- For tests: times out the waits for promises in a queue that has no ready task, and returns how many.
CREATE FUNCTION time_out_waits(_queue text) RETURNS integer
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
    _ids bigint[] := lock_tasks(ARRAY(
        SELECT id FROM work WHERE lane = ANY (ARRAY(SELECT lane FROM lanes(_queue, false))) AND queue = _queue AND trail ? 'steps'
          AND NOT EXISTS (SELECT FROM tasks
                          WHERE queue = _queue AND key IS NULL AND state = 'ready' AND NOT has_expired(expires_at, _now))), true);
BEGIN
    _ids := ARRAY(SELECT id FROM unnest(_ids) id WHERE suspended_for(id) = 'promise');
    PERFORM move_deadline(id, _now) FROM unnest(_ids) id;
    PERFORM requeue_tasks(_ids, array_fill(_now, ARRAY[cardinality(_ids)]));
    RETURN cardinality(_ids);
END $$;

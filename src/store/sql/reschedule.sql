-- Changes a waiting task's due time, its priority, or both; NULL leaves either as it is. The outcome is
-- done, lost if the task is running, finished or unknown, or locked if another transaction has it.
--
-- A task that waits for a group or a predecessor goes on waiting, and the new time applies after that.
-- A keyed message that has not run yet takes the place in its key that the new time gives it.
CREATE OR REPLACE FUNCTION reschedule(_id bigint, _delay float8, _run_at timestamptz, _priority smallint) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _due_at timestamptz := CASE WHEN num_nonnulls(_delay, _run_at) > 0 THEN greatest(_now, _now + seconds(_delay), _run_at) END;
    _task record;
BEGIN
    SELECT queue, lease_until INTO _task FROM work WHERE id = _id AND NOT keyed FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        IF _task.lease_until > _now THEN
            RETURN 'lost';
        END IF;
        UPDATE work
        SET priority = coalesce(_priority, priority),
            due_at = CASE WHEN due_at = 'infinity' THEN due_at ELSE coalesce(_due_at, due_at) END,
            first_due_at = CASE WHEN due_at = 'infinity' THEN coalesce(_due_at, first_due_at) END
        WHERE id = _id;
        PERFORM notify(work_topic(_task.queue, false));
        RETURN 'done';
    END IF;

    SELECT queue, key INTO _task FROM message WHERE id = _id;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND NOT keyed), 'lost');
    ELSIF NOT lock_key(_task.queue, _task.key, false) THEN
        RETURN 'locked';
    END IF;
    -- A batch whose lease ran out is taken back first, or its recovery would overwrite the new time.
    PERFORM recover_batch(id), free_keys(queue, ARRAY[key]) FROM work
    WHERE queue = _task.queue AND key = _task.key AND ticket = 0 AND _id = ANY (members) AND lease_until <= _now;
    UPDATE message
    SET priority = coalesce(_priority, priority),
        due_at = CASE WHEN due_at = 'infinity' THEN due_at ELSE coalesce(_due_at, due_at) END,
        first_due_at = CASE WHEN fresh AND due_at < 'infinity' THEN coalesce(_due_at, first_due_at) ELSE first_due_at END,
        held_due_at = CASE WHEN due_at = 'infinity' THEN coalesce(_due_at, held_due_at) END
    WHERE id = _id AND message_lease(queue, key, id) IS NULL
    RETURNING queue, key INTO _task;
    IF NOT FOUND THEN
        RETURN 'lost';
    END IF;
    -- The update makes an ack whose snapshot is too old to see the new time fail to serialize.
    UPDATE work SET due_at = due_at WHERE queue = _task.queue AND key = _task.key AND ticket = 0 AND token IS NOT NULL;
    -- A key that nobody holds moves to where its first message now belongs.
    PERFORM notify(work_topic(queue, true)), free_keys(queue, ARRAY[key]) FROM work
    WHERE queue = _task.queue AND key = _task.key AND ticket = 0 AND token IS NULL;
    RETURN 'done';
END $$;

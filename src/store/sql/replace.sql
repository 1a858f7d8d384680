-- Debounce: an enqueue that replaces the task which has its dedup key.
--
-- A waiting holder of the key is updated in place. A running one gets a successor: a task that is held
-- back until the holder's attempt has ended, and then inherits the key. Every replacement first locks the
-- holder's row, so replacements, claims and acks of one key happen one after the other.

-- Returns the task that will run with the new payload. It has its owner's rights, because producers may
-- only insert.
CREATE OR REPLACE FUNCTION replace_task(_task new_task, OUT task_id bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT {index_plans} AS $$
DECLARE
    _holder_id bigint;
    _holder record;
    _target record;
    _is_held boolean;
    _due_at timestamptz;
BEGIN
    LOOP
        SELECT id INTO _holder_id FROM dedup WHERE queue = _task.queue AND dedup_key = _task.dedup_key;
        SELECT id, successor, lease_until > clock_timestamp() AS is_running INTO _holder
        FROM work WHERE id = _holder_id AND NOT keyed FOR UPDATE;
        EXIT WHEN FOUND;
        IF EXISTS (SELECT FROM message WHERE id = _holder_id) THEN
            RAISE invalid_parameter_value USING MESSAGE = format(
                'pgwake: the dedup key belongs to keyed message %s, which cannot be replaced', _holder_id);
        END IF;
        -- The holder has finished. Its window does not count, since the last payload must always run. The key is
        -- locked first, so that the next statement sees the holder if a retry has just brought it back.
        PERFORM FROM dedup WHERE queue = _task.queue AND dedup_key = _task.dedup_key FOR UPDATE;
        DELETE FROM dedup WHERE queue = _task.queue AND dedup_key = _task.dedup_key AND id = _holder_id
          AND NOT EXISTS (SELECT FROM work WHERE id = _holder_id) AND NOT EXISTS (SELECT FROM message WHERE id = _holder_id);
        IF acquire_dedup_key(_task.queue, _task.dedup_key, _task.id, NULL) = _task.id THEN
            PERFORM insert_tasks(ARRAY[_task], true, false);
            task_id := _task.id;
            RETURN;
        END IF;
    END LOOP;

    SELECT id, due_at, created_at INTO _target FROM work WHERE id = _holder.successor FOR UPDATE;
    IF NOT FOUND AND _holder.is_running THEN
        _due_at := _task.due_at;
        _task.due_at := 'infinity';
        _task.notify := false;
        PERFORM insert_tasks(ARRAY[_task], true, false);
        UPDATE work SET first_due_at = _due_at WHERE id = _task.id;
        UPDATE work SET successor = _task.id WHERE id = _holder.id;
        task_id := _task.id;
        RETURN;
    ELSIF NOT FOUND THEN
        SELECT id, due_at, created_at INTO _target FROM work WHERE id = _holder.id;
    END IF;

    task_id := _target.id;
    _is_held := _target.due_at = 'infinity';
    _due_at := least(_task.due_at, _target.created_at + _task.max_delay);
    -- The token is cleared so that a holder whose lease has run out cannot ack the new payload.
    UPDATE work
    SET payload = _task.payload, priority = _task.priority, max_attempts = _task.max_attempts, keep = _task.keep,
        job = _task.job, headers = _task.headers, tenant = _task.tenant, start_by = _task.start_by,
        due_at = CASE WHEN _is_held THEN due_at ELSE _due_at END, first_due_at = CASE WHEN _is_held THEN _due_at END,
        attempt = 0, token = NULL, lease_until = NULL, progress_count = NULL, progress_note = NULL
    WHERE id = task_id;
    -- A consumer that sleeps until the old time finds the new one then, so only an earlier time is news.
    -- A task that is due already may have been passed over while it had expired or was under a limit.
    IF _task.notify AND NOT _is_held AND (_due_at < _target.due_at OR _target.due_at <= clock_timestamp()) THEN
        PERFORM notify(work_topic(_task.queue, false));
    END IF;
END $$;

-- Whether a running task has been replaced, so that it is not tried again. Its successor may have been
-- cancelled since.
CREATE OR REPLACE FUNCTION is_replaced(_successor bigint) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM work WHERE id = _successor);
END $$;

-- Locks a task's successor, if it has one. False means that another transaction has it locked, so the task
-- cannot be finished without waiting.
CREATE OR REPLACE FUNCTION try_lock_successor(_successor bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM work WHERE id = _successor FOR UPDATE SKIP LOCKED;
    RETURN FOUND OR NOT is_replaced(_successor);
END $$;

-- Lets successors run, now that their predecessors have finished and freed the dedup keys. One whose
-- predecessor was cancelled while it ran waits until that lease ends, since its handler may still be running.
CREATE OR REPLACE FUNCTION release_successors(_ids bigint[], _not_before timestamptz[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
BEGIN
    PERFORM FROM work WHERE id = ANY (_ids) FOR UPDATE;
    FOR _task IN
        UPDATE work w SET due_at = greatest(w.first_due_at, s.not_before, clock_timestamp()), first_due_at = NULL
        FROM (SELECT (SELECT ctid FROM work WHERE id = given.id) AS place, not_before
              FROM unnest(_ids, _not_before) given (id, not_before) OFFSET 0) s
        WHERE w.ctid = s.place
        RETURNING w.id, w.queue, w.dedup_key
    LOOP
        PERFORM reacquire_dedup_key(_task.queue, _task.dedup_key, _task.id), notify(work_topic(_task.queue, false));
    END LOOP;
END $$;

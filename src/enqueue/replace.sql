-- Debounce: an enqueue that replaces the task which has its dedup key.
--
-- A waiting holder of the key is updated in place. A running one gets a successor: a task that is held until the
-- holder's attempt has ended, and then inherits the key. Every replacement first locks the holder, so replacements,
-- claims and acks of one key happen one after the other.

CREATE FUNCTION successor_of(_trail jsonb) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN (_trail -> 'successor')::bigint;

-- Whether a task with this successor is not to be tried again. The successor may have been cancelled since, or expired.
CREATE FUNCTION is_replaced(_successor bigint) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN EXISTS (SELECT FROM work WHERE id = _successor AND NOT has_expired(start_by, clock()));
END $$;

-- Locks a successor. False means that another transaction has it, so its predecessor cannot end without waiting.
CREATE FUNCTION try_lock_successor(_successor bigint) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM FROM work WHERE id = _successor FOR UPDATE SKIP LOCKED;
    RETURN FOUND OR NOT is_replaced(_successor);
END $$;

-- Returns the task that will run with the new payload.
CREATE FUNCTION replace_task(_task new_task) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _holder_id bigint;
    _holder record;
    _target record;
    _due_at timestamptz;
BEGIN
    LOOP
        _holder_id := take_dedup_key(_task.id, _task.queue, _task.tenant, _task.job, _task.options, _ignores_window => true);
        IF _holder_id = _task.id THEN
            PERFORM insert_tasks(ARRAY[_task]);
            RETURN _task.id;
        END IF;
        SELECT key, group_id, options, trail, lease_until > clock() AS is_running INTO _holder FROM work WHERE id = _holder_id FOR UPDATE;
        EXIT WHEN FOUND;
        -- The holder has just ended. If its row was deleted by hand, its key must be freed here or the loop would not end.
        UPDATE dedup SET forget_at = clock()
        WHERE queue = _task.queue AND dedup_key = _task.options ->> 'dedup_key' AND id = _holder_id AND forget_at IS NULL
          AND NOT EXISTS (SELECT FROM work WHERE id = _holder_id);
    END LOOP;
    PERFORM refuse(format('the dedup key belongs to %s %s, which cannot be replaced', what, _holder_id))
    FROM (VALUES ('keyed message', _holder.key IS NOT NULL), ('group member', _holder.group_id IS NOT NULL),
                 ('group follower', _holder.options ? 'after_group')) kinds (what, applies) WHERE applies;

    SELECT id, scan_at, created_at INTO _target FROM work WHERE id = successor_of(_holder.trail) FOR UPDATE;
    IF NOT FOUND AND _holder.is_running THEN
        _task.notifies := false;
        PERFORM insert_tasks(ARRAY[_task], _holds => true);
        UPDATE work SET trail = coalesce(trail, '{}') || jsonb_build_object('successor', _task.id) WHERE id = _holder_id;
        RETURN _task.id;
    ELSIF NOT FOUND THEN
        SELECT id, scan_at, created_at INTO _target FROM work WHERE id = _holder_id;
    END IF;

    _due_at := least(_task.due_at, _target.created_at + bounded((_task.options ->> 'max_delay')::float8));
    -- The new payload starts from the top, and `origin` gives its steps keys that the old payload's did not have.
    PERFORM forget_steps(_target.id) WHERE _target.id = _holder_id AND _holder.trail ? 'steps';
    UPDATE work
    SET payload = _task.payload, priority = _task.priority, max_attempts = _task.max_attempts, start_by = _task.start_by,
        options = _task.options, trail = jsonb_build_object('origin', _task.id), attempt = 0, due_at = _due_at, is_timer = _due_at > clock()
    WHERE id = _target.id;
    IF _target.scan_at < 'infinity' THEN
        -- This also ends a lease that has run out, whose holder could otherwise ack the new payload. A consumer that
        -- sleeps until the old time finds the new one then, so a task that is only put off needs no notification.
        PERFORM requeue_tasks(ARRAY[_target.id], ARRAY[_due_at],
                              _notifies => _task.notifies AND (_due_at < _target.scan_at OR _target.scan_at <= clock()));
    END IF;
    RETURN _target.id;
END $$;

-- Lets locked successors run, now that their predecessors have ended and freed the dedup keys.
CREATE FUNCTION release_successors(_ids bigint[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM take_dedup_key(id, queue, tenant, job, options, _ignores_window => true) FROM work WHERE id = ANY (_ids);
    PERFORM release_held(_ids);
END $$;

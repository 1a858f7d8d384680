-- Debounce: an enqueue that replaces the task which has its dedup key.
--
-- A waiting holder of the key is updated in place. A running one gets a successor: a task that is held until the
-- holder's attempt has ended, and then inherits the key. Every replacement first locks the holder, so replacements,
-- claims and acks of one key happen one after the other.

CREATE FUNCTION successor_of(_trail jsonb) RETURNS bigint IMMUTABLE
RETURN (_trail -> 'successor')::bigint;

-- Whether a task with this successor is not to be tried again. The successor may have been cancelled since, or expired.
CREATE FUNCTION is_replaced(_successor bigint) RETURNS boolean STABLE STRICT
RETURN EXISTS (SELECT FROM work WHERE id = _successor AND NOT has_expired(start_by, clock()));

-- Locks a successor. False means that another transaction has it, so its predecessor cannot end without waiting.
CREATE FUNCTION try_lock_successor(_successor bigint) RETURNS boolean STRICT
RETURN coalesce((SELECT true FROM work WHERE id = _successor FOR UPDATE SKIP LOCKED), NOT is_replaced(_successor));

-- A replacement supersedes every dead task that has its key, whatever that task's own on_duplicate was. A retry would
-- otherwise write the old version over the new one.
CREATE FUNCTION cancel_dead_versions(_queue text, _tenant text, _job text, _key text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH replaced AS (
        UPDATE finished SET state = 'cancelled', last_error = 'replaced', delete_at = clock() + kept_for(options)
        WHERE options ->> 'dedup_key' = _key COLLATE "C" AND coalesce(tenant, '') = coalesce(_tenant, '') AND state = 'dead'
          AND (queue = _queue AND job IS NOT DISTINCT FROM _job) IS TRUE
        RETURNING group_id
    )
    INSERT INTO group_change (group_id, dead, cancelled) SELECT group_id, -1, 1 FROM replaced WHERE group_id IS NOT NULL;
END $$;

-- Replaces the holder that take_dedup_key has locked. Returns the task that will run with the new payload.
CREATE FUNCTION replace_task(_task new_task) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _holder record;
    _target record;
    _due_at timestamptz;
BEGIN
    SELECT id, trail, lease_until > clock() AS is_running,
           CASE WHEN key IS NOT NULL THEN 'keyed message' WHEN group_id IS NOT NULL THEN 'group member'
                WHEN options ? 'after_group' THEN 'group follower' END AS kind
    INTO STRICT _holder FROM work WHERE id = (
        SELECT id FROM dedup
        WHERE queue = _task.queue AND dedup_key = _task.options ->> 'dedup_key' AND scope = dedup_scope(_task.tenant, _task.job));
    PERFORM refuse('the dedup key belongs to ' || _holder.kind || ' ' || _holder.id || ', which cannot be replaced');

    -- The task to update is the successor, or else the holder.
    SELECT id, scan_at, created_at, trail INTO _target FROM work WHERE id = coalesce(
        (SELECT id FROM work WHERE id = successor_of(_holder.trail) FOR UPDATE),
        CASE WHEN _holder.is_running IS NOT TRUE THEN _holder.id END);
    IF NOT FOUND THEN
        _task.notifies := false;
        PERFORM insert_tasks(ARRAY[_task], _holds => true);
        UPDATE work SET trail = coalesce(trail, '{}') || jsonb_build_object('successor', _task.id) WHERE id = _holder.id;
        RETURN _task.id;
    END IF;

    _due_at := least(_task.due_at, _target.created_at + bounded((_task.options ->> 'max_delay')::float8));
    -- The new payload starts from the top, and `origin` gives its steps keys that the old payload's did not have.
    PERFORM forget_steps(_target.id) WHERE _target.trail ? 'steps';
    UPDATE work
    SET payload = _task.payload, priority = _task.priority, max_attempts = _task.max_attempts, start_by = _task.start_by,
        options = _task.options, attempt = 0, due_at = _due_at, is_timer = _due_at > clock(),
        trail = jsonb_strip_nulls(jsonb_build_object('origin', _task.id, 'death_tasks', trail -> 'death_tasks'))
    WHERE id = _target.id;
    -- This also ends a lease that has run out, whose holder could otherwise ack the new payload. A consumer that sleeps
    -- until the old time finds the new one then, so a task that is only put off needs no notification.
    PERFORM requeue_tasks(ARRAY[_target.id], ARRAY[_due_at],
                          _notifies => _task.notifies AND (_due_at < _target.scan_at OR _target.scan_at <= clock()))
    WHERE _target.scan_at < 'infinity';
    RETURN _target.id;
END $$;

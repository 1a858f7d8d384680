-- What operators do to tasks.

CREATE FUNCTION unfinished_states() RETURNS text[] LANGUAGE sql IMMUTABLE RETURN '{scheduled, ready, running}'::text[];

-- Public: cancels a task. False means that it had finished or is unknown.
CREATE OR REPLACE FUNCTION cancel(id bigint) RETURNS boolean
LANGUAGE plpgsql {entry} AS $$
BEGIN
    RETURN remove_tasks(ARRAY[id], unfinished_states(), 'cancelled', _waits => true) > 0;
END $$;

-- The same on one of the library's connections. The outcome is done, lost when there is no such task, or locked.
CREATE FUNCTION try_cancel(_id bigint) RETURNS text
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
BEGIN
    IF remove_tasks(ARRAY[_id], unfinished_states(), 'cancelled', _waits => false) > 0 THEN
        RETURN 'done';
    END IF;
    RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id), 'lost');
END $$;

-- The transition from dead back to ready. The tasks keep their ids and their history, and get all their attempts. A task
-- whose return would break a promise stays dead, and `problem` says why for one of them.
CREATE FUNCTION revive_tasks(_ids bigint[], OUT revived integer, OUT problem text)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _task finished;
    _problem text;
    _holder bigint;
BEGIN
    revived := 0;
    FOR _task IN SELECT * FROM finished WHERE id = ANY (_ids) AND state = 'dead' ORDER BY id FOR UPDATE LOOP
        _problem := CASE WHEN has_expired(_task.start_by, clock()) THEN 'it has expired, so no attempt may start'
                         WHEN EXISTS (SELECT FROM task_group WHERE id = _task.group_id AND cancelled_at IS NOT NULL)
                             THEN format('its group %s was cancelled', _task.group_id)
                         ELSE overlap_problem(_task.options ->> 'schedule') END;
        IF _problem IS NULL AND _task.options ? 'dedup_key' THEN
            _holder := take_dedup_key(_task.id, _task.queue, _task.tenant, _task.job, _task.options);
            _problem := 'its dedup key now belongs to task ' || nullif(_holder, _task.id) || ', which is unfinished';
        END IF;
        problem := coalesce(_problem, problem);
        CONTINUE WHEN _problem IS NOT NULL;

        DELETE FROM finished WHERE id = _task.id;
        PERFORM insert_tasks(ARRAY[ROW(_task.id, _task.queue, _task.key, _task.job, _task.tenant, _task.payload, _task.priority,
                                       _task.max_attempts, _task.created_at, clock(), _task.start_by, _task.group_id, _task.options,
                                       coalesce(_task.trail, '{}'), false)::new_task]),
                notify(work_topic(_task.queue, _task.key IS NOT NULL));
        UPDATE schedule SET last_task = _task.id WHERE name = _task.options ->> 'schedule' AND skip_while_unfinished;
        INSERT INTO group_change (group_id, retried) SELECT _task.group_id, 1 WHERE _task.group_id IS NOT NULL;
        revived := revived + 1;
    END LOOP;
END $$;

-- Retries a dead task with another payload, in another queue, or both; NULL leaves either as it is. False means that the
-- task is not dead. A refusal is an error, so that the correction is rolled back with it.
CREATE FUNCTION revive_corrected(_id bigint, _payload bytea, _queue text) RETURNS boolean
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _task record;
BEGIN
    SELECT queue, options ->> 'dedup_key' AS dedup_key INTO _task FROM finished WHERE id = _id AND (state = 'dead') IS TRUE FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- A dedup key belongs to its queue, where it would go on swallowing tasks for one that has left.
    DELETE FROM dedup WHERE _queue <> _task.queue AND queue = _task.queue AND dedup_key = _task.dedup_key AND id = _id;
    UPDATE finished SET payload = coalesce(_payload, payload), queue = coalesce(_queue, queue) WHERE id = _id;
    PERFORM refuse(problem) FROM revive_tasks(ARRAY[_id]);
    RETURN true;
END $$;

-- Those of the tasks that still match the parts of a filter which a correction or a replacement can change. Without this, a
-- purge that was confirmed late would delete a task that someone has rescued since it was counted.
CREATE FUNCTION still_matching(_ids bigint[], _queue text, _payload_part bytea, _headers text[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
BEGIN
    RETURN ARRAY(
        SELECT g.id FROM unnest(_ids) g (id), LATERAL (SELECT queue, payload, headers FROM tasks WHERE id = g.id OFFSET 0) t
        WHERE (_queue IS NULL OR queue = _queue) AND (_payload_part IS NULL OR position(_payload_part IN payload) > 0)
          AND coalesce(headers, '{}') @> jsonb_object(_headers));
END $$;

-- One step of a bulk repair. It applies retry, run, cancel or purge to those of the tasks that are still in one of _states,
-- and returns how many. Without _waits it leaves out the tasks that another transaction has locked.
--
-- A step that is sent again after a lost reply would find its tasks changed and count none. So it records its count
-- under its random _step, in its own transaction.
CREATE FUNCTION repair_tasks(_step bigint, _action text, _ids bigint[], _states text[], _waits boolean) RETURNS bigint
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _count bigint;
BEGIN
    INSERT INTO repair_step VALUES (_step, 0, clock()) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN (SELECT tasks FROM repair_step WHERE id = _step);
    END IF;
    _count := CASE _action
        WHEN 'retry' THEN (revive_tasks(_ids)).revived
        WHEN 'cancel' THEN remove_tasks(_ids, _states, 'cancelled', _waits)
        WHEN 'purge' THEN erase_tasks(_ids, _states, _waits)
        WHEN 'run' THEN (SELECT count(*) FILTER (WHERE reschedule_task(id, 0, NULL, NULL) = 'done') FROM unnest(ARRAY(
            SELECT id FROM work WHERE id = ANY (_ids) AND state_of(scan_at, due_at, is_timer, lease_until) = 'scheduled'
              AND NOT is_held(id, scan_at, trail))) id) END;
    UPDATE repair_step SET tasks = _count WHERE id = _step;
    RETURN _count;
END $$;

-- Changes a waiting task's due time, its priority, or both; NULL leaves either as it is. The outcome is done, lost if the
-- task is running, finished or unknown, or locked if another transaction has it.
CREATE FUNCTION reschedule_task(_id bigint, _delay float8, _run_at timestamptz, _priority smallint) RETURNS text
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _now timestamptz := clock();
    _due_at timestamptz := CASE WHEN num_nonnulls(_delay, _run_at) > 0 THEN greatest(_now, _now + seconds(_delay), _run_at) END;
    _task record;
BEGIN
    IF lock_tasks(ARRAY[_id], false) = '{}' THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id), 'lost');
    END IF;
    -- A lease that ran out is taken back first, or its holder's renewal would undo the new time. After the last attempt
    -- there is nothing to reschedule, and the death is left to a claim, which reports it.
    PERFORM settle_claims(ARRAY[id], ARRAY[token], '{lapse}', NULL, NULL, NULL, _waits => false)
    FROM work WHERE id = _id AND lease_until <= _now AND attempt < max_attempts;
    UPDATE work SET priority = coalesce(_priority, priority) WHERE id = _id AND token IS NULL
    RETURNING scan_at = 'infinity' AS is_held, is_due(scan_at, due_at, is_timer, _now) INTO _task;
    IF NOT FOUND THEN
        RETURN 'lost';
    ELSIF _task.is_held THEN
        -- The task goes on waiting for its group or its predecessor, and the new time applies after that.
        UPDATE work SET due_at = _due_at, is_timer = _due_at > _now WHERE id = _id AND _due_at IS NOT NULL;
    ELSE
        PERFORM reschedule_steps(_id, _due_at);
        -- A task that is due already keeps its place when it is made due now.
        PERFORM requeue_tasks(ARRAY[_id], ARRAY[CASE WHEN _due_at > _now OR NOT _task.is_due THEN _due_at END]);
    END IF;
    RETURN 'done';
END $$;

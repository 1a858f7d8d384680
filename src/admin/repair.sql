-- What operators do to tasks.

-- The outcome for a task that could not be locked.
CREATE FUNCTION locked_or_lost(_id bigint) RETURNS text RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id), 'lost');

-- Public: cancels a task. False means that it had finished or is unknown.
CREATE OR REPLACE FUNCTION cancel(id bigint) RETURNS boolean {entry}
RETURN remove_tasks(ARRAY[id], '{scheduled, ready, running}', 'cancelled', _waits => true) > 0;

-- The same on one of the library's connections. The outcome is done, lost when there is no such task, or locked.
CREATE FUNCTION try_cancel(_id bigint) RETURNS text
LANGUAGE sql {entry} AS $$
    SELECT begin_own_transaction();
    SELECT CASE WHEN remove_tasks(ARRAY[_id], '{scheduled, ready, running}', 'cancelled', _waits => false) > 0 THEN 'done'
                ELSE locked_or_lost(_id) END
$$;

-- Why the return of a dead task would break a promise, or NULL. _holder is the unfinished task that has its dedup key.
CREATE FUNCTION retry_refusal(_task finished, _holder bigint) RETURNS text
RETURN CASE WHEN has_expired(_task.start_by, clock()) THEN 'it has expired, so no attempt may start'
            WHEN _holder <> _task.id THEN format('its dedup key now belongs to task %s, which is unfinished', _holder)
            WHEN EXISTS (SELECT FROM task_group WHERE id = _task.group_id AND cancelled_at IS NOT NULL)
                THEN format('its group %s was cancelled', _task.group_id)
            ELSE overlap_problem(_task.options ->> 'schedule') END;

-- For a dry run, those of the dead tasks whose retry may be refused. Of tasks that share one of `needs`, only one can return.
CREATE FUNCTION foresee_retries(_ids bigint[]) RETURNS TABLE (id bigint, refusal text, needs bigint[])
LANGUAGE sql {bounded_entry} AS $$
    SELECT f.id, retry_refusal(f, (
               SELECT w.id FROM dedup d, work w
               WHERE (d.queue, dedup_key, scope) = (f.queue, f.options ->> 'dedup_key', dedup_scope(f.tenant, f.job))
                 AND w.id = d.id AND is_overdue(w, clock()) IS NOT TRUE)),
           array_remove(ARRAY[lock_id(format('dedup %L %L', f.queue, dedup_scope(f.tenant, f.job)), f.options ->> 'dedup_key'),
                              (SELECT lock_id('schedule', name) FROM schedule
                               WHERE name = f.options ->> 'schedule' AND skip_while_unfinished)], NULL)
    FROM finished f WHERE f.id = ANY (_ids) AND (num_nonnulls(f.start_by, f.group_id) > 0 OR f.options ?| '{dedup_key, schedule}')
$$;

-- The transition from dead back to ready. The tasks keep their ids and their history, and get all their attempts. It
-- returns a row for each that was dead, and one that has a refusal stays so.
CREATE FUNCTION revive_tasks(_ids bigint[]) RETURNS TABLE (task_id bigint, refusal text)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _task finished;
BEGIN
    FOR _task IN SELECT * FROM finished WHERE id = ANY (_ids) AND (state = 'dead') IS TRUE ORDER BY id FOR UPDATE LOOP
        task_id := _task.id;
        -- The dedup key is taken last, since a refusal for another reason would not give it back.
        refusal := coalesce(retry_refusal(_task, NULL), (
            SELECT retry_refusal(_task, holder) FROM take_dedup_key(_task.id, _task.queue, _task.tenant, _task.job, _task.options) holder
            WHERE _task.options ? 'dedup_key' AND holder <> _task.id));
        RETURN NEXT;
        CONTINUE WHEN refusal IS NOT NULL;

        DELETE FROM finished WHERE id = _task.id;
        PERFORM insert_tasks(ARRAY[ROW(_task.id, _task.queue, _task.key, _task.job, _task.tenant, _task.payload, _task.priority,
                                       _task.max_attempts, _task.created_at, clock(), _task.start_by, _task.group_id, _task.options,
                                       coalesce(_task.trail, '{}'), false)::new_task]),
                notify(work_topic(_task.queue, _task.key IS NOT NULL));
        UPDATE schedule SET last_task = _task.id WHERE name = _task.options ->> 'schedule' AND skip_while_unfinished;
        INSERT INTO group_change (group_id, retried) SELECT _task.group_id, 1 WHERE _task.group_id IS NOT NULL;
    END LOOP;
END $$;

-- Retries one dead task, perhaps with another payload or in another queue. False means that it is not dead, or did not die
-- at _died_at if that is given. A refusal is an error, so that the correction is rolled back with it.
CREATE FUNCTION retry_task(_id bigint, _payload bytea, _queue text, _forgets_steps boolean, _died_at timestamptz) RETURNS boolean
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _task record;
BEGIN
    SELECT queue, payload, options ->> 'dedup_key' AS dedup_key INTO _task FROM finished
    WHERE id = _id AND (state = 'dead' AND finished_at = coalesce(_died_at, finished_at)) IS TRUE FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- A run would delete the corrected task wherever it is, and run the input that it has on record.
    PERFORM refuse('it is a job of `pgwake run`, so it cannot be corrected or moved; edit the input and repeat the run')
    FROM inputs_of_tasks(ARRAY[_id]) WHERE _payload <> _task.payload OR _queue <> _task.queue;
    -- A dedup key belongs to its queue, where it would go on swallowing tasks for one that has left.
    DELETE FROM dedup WHERE _queue <> _task.queue AND queue = _task.queue AND dedup_key = _task.dedup_key AND id = _id;
    UPDATE finished SET payload = coalesce(_payload, payload), queue = coalesce(_queue, queue) WHERE id = _id;
    PERFORM refuse(refusal) FROM revive_tasks(ARRAY[_id]);
    PERFORM forget_steps(_id) WHERE _forgets_steps;
    RETURN true;
END $$;

-- One step of a bulk repair. It applies retry, run, cancel or purge to those of the tasks that still match _filter once they
-- are locked. Without _waits it leaves out the tasks that another transaction has. `running` are those that a purge left.
--
-- A step that is sent again after a lost reply would find its tasks changed and count none. So it records its count
-- under its random _step, in its own transaction.
CREATE FUNCTION repair_tasks(
    _step bigint, _action text, _ids bigint[], _filter task_filter, _waits boolean,
    OUT changed bigint, OUT refusals text[], OUT running bigint[])
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _chosen bigint[];
BEGIN
    INSERT INTO repair_step VALUES (_step, 0, clock()) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM FROM finished WHERE _action = 'retry' AND id = ANY (_ids) ORDER BY id FOR UPDATE;
        _chosen := lock_tasks(_ids, _waits) || ARRAY(SELECT id FROM finished WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED);
        _chosen := ARRAY(SELECT id FROM stored_task t WHERE id = ANY (_chosen) AND matches(t, _filter) IS TRUE);
        IF _action = 'retry' THEN
            refusals := ARRAY(SELECT format('task %s: %s', task_id, refusal) FROM revive_tasks(_chosen) WHERE refusal IS NOT NULL);
        END IF;
        changed := CASE _action
            WHEN 'retry' THEN cardinality(_chosen) - cardinality(refusals)
            WHEN 'cancel' THEN remove_tasks(_chosen, _filter.states, 'cancelled', _waits)
            WHEN 'purge' THEN erase_tasks(_chosen, _filter.states)
            WHEN 'run' THEN (SELECT count(*) FILTER (WHERE reschedule_task(id, 0, NULL, NULL) = 'done') FROM unnest(_chosen) id) END;
        UPDATE repair_step SET tasks = changed WHERE id = _step;
    END IF;
    changed := (SELECT tasks FROM repair_step WHERE id = _step);
    running := ARRAY(SELECT id FROM work WHERE _action = 'purge' AND id = ANY (_ids) AND lease_until > statement_clock());
END $$;

-- The groups other than _known that can no longer succeed if these tasks go, and how many followers are then cancelled.
CREATE FUNCTION followers_at_stake(_ids bigint[], _known bigint[], OUT groups bigint[], OUT followers bigint)
LANGUAGE sql STABLE {bounded_entry} AS $$
    SELECT ids, (SELECT count(*) FROM group_follower WHERE group_id = ANY (ids) AND require_success) FROM (SELECT ARRAY(
        SELECT group_id FROM tasks WHERE EXISTS (SELECT FROM group_follower) AND id = ANY (_ids) AND state <> 'done'
        EXCEPT SELECT unnest(_known || NULL::bigint)) OFFSET 0) g (ids)
$$;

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
        RETURN locked_or_lost(_id);
    END IF;
    -- A lease that ran out is taken back first, or its holder's renewal would undo the new time. After the last attempt
    -- there is nothing to reschedule, and the death is left to a claim, which reports it.
    PERFORM settle_lapsed(ARRAY[id]) FROM work WHERE id = _id AND lease_until <= _now AND attempt < max_attempts;
    UPDATE work SET priority = coalesce(_priority, priority) WHERE id = _id AND token IS NULL
    RETURNING scan_at = 'infinity' AS is_held, is_due(work, _now) INTO _task;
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

-- The transition out of `work`, and the one out of the database.

-- How long a task that is done or cancelled stays in `finished`.
CREATE FUNCTION kept_for(_options jsonb) RETURNS interval IMMUTABLE
RETURN seconds(coalesce((_options ->> 'keep')::float8, 3600));

-- Ends locked tasks. _ending is done, dead, cancelled, expired, replaced or purged. _error replaces their last error,
-- and _results runs parallel to _ids.
--
-- Every task ends here, except one whose needs_finish is false and that delete_acked deletes.
CREATE FUNCTION end_tasks(_ids bigint[], _ending text, _error text DEFAULT NULL, _results bytea[] DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _state text := CASE WHEN _ending IN ('expired', 'replaced') THEN 'cancelled' ELSE _ending END;
    _reason text := coalesce(_error, CASE WHEN _state <> _ending THEN _ending END);
    _ended record;
BEGIN
    WITH ended AS (
        DELETE FROM work w
        USING (SELECT (SELECT ctid FROM work WHERE id = g.id) AS place, result FROM unnest(_ids, _results) g (id, result) OFFSET 0) g
        WHERE w.ctid = g.place
        RETURNING w.*, g.result, _state IN ('dead', 'cancelled') OR (_state = 'done' AND options ? 'keep') IS TRUE AS is_kept
    ), kept AS (
        INSERT INTO finished (id, created_at, finished_at, delete_at, attempt, max_attempts, priority, state, queue, job, payload,
                              key, tenant, start_by, group_id, options, trail, last_error, result)
        SELECT id, created_at, _now, CASE WHEN _state <> 'dead' THEN _now + kept_for(options) END, attempt, max_attempts, priority,
               _state, queue, job, payload, key, tenant, start_by, group_id, options, trail - 'successor',
               coalesce(_reason, (SELECT error FROM failure f WHERE task_id = ended.id ORDER BY f.id DESC LIMIT 1)), result
        FROM ended WHERE is_kept
    ), history AS (
        DELETE FROM failure WHERE task_id = ANY (ARRAY(SELECT id FROM ended WHERE NOT is_kept))
    ), followers AS (
        DELETE FROM group_follower WHERE task_id = ANY (ARRAY(SELECT id FROM ended WHERE options ? 'after_group'))
    ), results AS (
        INSERT INTO group_result SELECT group_id, id, result FROM ended WHERE group_id IS NOT NULL AND result IS NOT NULL
    )
    SELECT count(notify('outcome:' || id)) FILTER (WHERE options ? 'keep') AS notified,
           count(unblock_turns(queue, coalesce(tenant, ''))) FILTER (WHERE slot = 'awaited') AS slots,
           count(end_steps(id, trail, is_kept, _state, result, coalesce(_reason, last_error_of(id))))
               FILTER (WHERE trail ?| '{steps, parent}') AS steps,
           free_dedup_keys(array_agg(ROW(id, queue, tenant, job, options, lease_until)::dedup_holder)
                               FILTER (WHERE options ? 'dedup_key'), _ending),
           advance_keys(array_agg(queue) FILTER (WHERE key IS NOT NULL), array_agg(key) FILTER (WHERE key IS NOT NULL)),
           leave_groups(array_agg(group_id) FILTER (WHERE group_id IS NOT NULL), _ending),
           array_agg(successor_of(trail)) FILTER (WHERE trail ? 'successor') AS successors,
           array_agg((options -> 'on_dead') || jsonb_build_object('dead_task', id, 'dead_error', last_error_of(id)))
               FILTER (WHERE _ending = 'dead' AND options ? 'on_dead') AS on_dead,
           log_outcomes(_ending, array_agg(queue), array_agg(job), array_agg(started_at - due_at), array_agg(_now - started_at))
    INTO _ended FROM ended;

    IF _ended.successors IS NOT NULL THEN
        -- A dead task's successor has expired. It ends now, or a step back of the clock could run it before a retry of the old version.
        PERFORM remove_tasks(_ended.successors, '{scheduled}', 'expired', _waits => false) WHERE _ending = 'dead';
        PERFORM take_dedup_key(id, queue, tenant, job, options) FROM work WHERE id = ANY (_ended.successors);
        PERFORM requeue_tasks(_ended.successors, NULL);
    END IF;
    PERFORM enqueue_death_tasks(_ended.on_dead);
END $$;

-- Five values for each of these tasks that is dead, by which a client reports it. lease/deaths.rs reads them.
CREATE FUNCTION deaths_among(_ids bigint[]) RETURNS text[]
RETURN ARRAY(SELECT unnest(ARRAY[id::text, attempt::text, readable(queue), readable(job), readable(tenant)])
             FROM finished WHERE id = ANY (_ids) AND (state = 'dead') IS TRUE);

-- Whether the end of a task's lease is its death. An expiry must not hide that, so it leaves the task to whoever reports deaths.
CREATE FUNCTION is_dying(_task work) RETURNS boolean STABLE
RETURN _task.token IS NOT NULL AND _task.attempt >= _task.max_attempts AND is_replaced(successor_of(_task.trail)) IS NOT TRUE;

-- Ends those of the given tasks that are in one of _states, whoever holds them, and returns how many. Without _waits, it
-- leaves out the ones that another transaction has locked.
CREATE FUNCTION remove_tasks(_ids bigint[], _states text[], _ending text, _waits boolean) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[] := lock_tasks(_ids, _waits);
    _found record;
    _batch record;
BEGIN
    SELECT array_agg(id) AS ids, array_agg(id) FILTER (WHERE token IS NOT NULL) AS leased INTO _found
    FROM work WHERE id = ANY (_locked) AND state_of(work) = ANY (_states)
      AND (_ending <> 'expired' OR (has_expired(start_by, clock()) AND NOT is_dying(work)));
    IF _found.leased IS NOT NULL THEN
        PERFORM record_failures(_found.leased, NULL) WHERE _ending = 'expired';
        PERFORM notify('revoked');
        -- A batch that loses a message is over, and the others get their attempt back. Its key stays shut until its
        -- lease ends or its holder settles, so that nobody else runs the key while the holder is still stopping.
        FOR _batch IN
            SELECT DISTINCT w.queue, w.key, w.token, w.lease_until, l.members FROM work w, held_lease(w.id, w.token) l
            WHERE w.id = ANY (_found.leased) AND (w.key IS NULL) IS FALSE
        LOOP
            UPDATE key_lease
            SET members = NULL, revoked_id = members[1], revoked_token = _batch.token, revoked_until = _batch.lease_until
            WHERE queue = _batch.queue AND key = _batch.key;
            PERFORM drop_idle_key_rows(_batch.queue, ARRAY[_batch.key]), requeue_tasks(ARRAY(
                SELECT id FROM unnest(_batch.members) id WHERE id <> ALL (_found.leased)), NULL, _refunds => true);
        END LOOP;
    END IF;
    PERFORM end_tasks(_found.ids, _ending) WHERE _found.ids IS NOT NULL;
    RETURN coalesce(cardinality(_found.ids), 0);
END $$;

-- Deletes finished tasks that the caller has locked, with their history. With _erases, it also deletes their results in
-- groups and the dedup keys whose windows are still open, since those may be as private as the payloads.
CREATE FUNCTION forget_tasks(_ids bigint[], _erases boolean) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    _forgotten record;
BEGIN
    WITH forgotten AS (
        DELETE FROM finished WHERE id = ANY (_ids) RETURNING id, state, queue, group_id, options, trail
    ), history AS (
        DELETE FROM failure WHERE task_id = ANY (_ids)
    ), results AS (
        DELETE FROM group_result WHERE _erases AND ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM group_result WHERE group_id = f.group_id AND task_id = f.id)
            FROM forgotten f WHERE group_id IS NOT NULL))
    ), keys AS (
        DELETE FROM dedup WHERE _erases AND ctid = ANY (ARRAY(
            SELECT d.ctid FROM forgotten f, LATERAL (
                SELECT ctid FROM dedup WHERE queue = f.queue AND dedup_key = f.options ->> 'dedup_key' AND id = f.id OFFSET 0) d))
    )
    SELECT count(*) AS tasks, array_agg(group_id) FILTER (WHERE state = 'dead' AND group_id IS NOT NULL) AS groups,
           count(forget_steps(id)) FILTER (WHERE trail ? 'steps') AS steps
    INTO _forgotten FROM forgotten;
    -- A dead member that is gone can never be retried, so its group's followers must stop waiting for that.
    INSERT INTO group_change (group_id, dead, purged) SELECT id, -count(*), count(*) FROM unnest(_forgotten.groups) id GROUP BY id;
    RETURN _forgotten.tasks;
END $$;

-- Deleting tasks so that a dump holds nothing of them. Their payloads, errors, results and keys may be private.

-- Enqueues the tasks that on_dead asked for. Each holds a copy of a dead task's error, so that task records where it is.
CREATE FUNCTION enqueue_death_tasks(_on_dead jsonb[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _task new_task;
BEGIN
    FOREACH _task IN ARRAY death_tasks(_on_dead) LOOP
        PERFORM insert_tasks(ARRAY[_task]);
        UPDATE finished
        SET trail = coalesce(trail, '{}') || jsonb_build_object('death_tasks', coalesce(trail -> 'death_tasks', '[]') || to_jsonb(_task.id))
        WHERE id = (_task.options ->> 'dead_task')::bigint;
    END LOOP;
END $$;

-- Deletes the name of a tenant that has no task left from the line of turns, and from the usage of limits. Its starts stay
-- until their rate's window has passed, or deleting tasks would lift the limit. A task and its turn are committed together.
CREATE FUNCTION erase_idle_tenant(_queue text, _lane bigint, _priority smallint, _tenant text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM tenant_rows(_queue, _lane, _priority, _tenant, 'infinity')) THEN
        DELETE FROM turn WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM turn t WHERE ~lane = ~_lane AND tenant = _tenant
              AND (SELECT true FROM tenant_rows(_queue, _lane, t.priority, _tenant, 'infinity') LIMIT 1) IS NULL FOR UPDATE SKIP LOCKED));
        DELETE FROM limit_usage WHERE ctid = (
            SELECT ctid FROM limit_usage
            WHERE (queue, per_tenant, tenant) = (_queue, true, _tenant) AND (slices = '{}' OR forget_at <= clock())
              AND NOT EXISTS (SELECT FROM live_holders(queue, holders, '-infinity', false)) FOR UPDATE SKIP LOCKED);
    END IF;
END $$;

-- Deletes those of the tasks that are in one of _states, with what other rows hold of them, and returns how many. It leaves
-- out the ones that another transaction has locked.
CREATE FUNCTION erase_tasks(_ids bigint[], _states text[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    _traces jsonb := (SELECT jsonb_agg(t) FROM (
        SELECT id, queue, key IS NOT NULL AS keyed, priority, tenant, trail -> 'death_tasks' AS death_tasks
        FROM stored_task WHERE id = ANY (_ids)) t
        WHERE num_nonnulls(tenant, death_tasks) > 0);
    -- A child's result or error is kept for its parent, so it goes when the parent does.
    _children bigint[] := ARRAY(SELECT child FROM step WHERE task_id = ANY (_ids) AND (child IS NULL) IS FALSE);
    _inputs run_input[] := ARRAY(SELECT i FROM inputs_of_tasks(_ids) i);
    _count integer := remove_tasks(_ids, _states, 'purged', _waits => false);
    _copies bigint[];
BEGIN
    _count := _count + forget_tasks(ARRAY(
        SELECT id FROM finished WHERE id = ANY (_ids) AND (state = ANY (_states)) IS TRUE FOR UPDATE SKIP LOCKED), _erases => true);
    _copies := ARRAY(SELECT unnest(death_tasks) FROM jsonb_to_recordset(_traces) t (id bigint, death_tasks bigint[])
                     WHERE death_tasks IS NOT NULL AND (SELECT true FROM stored_task WHERE id = t.id) IS NULL);
    UPDATE work SET options = options || '{"dead_error": "(deleted)"}' WHERE id = ANY (_copies);
    UPDATE finished SET options = options || '{"dead_error": "(deleted)"}' WHERE id = ANY (_copies);
    PERFORM erase_idle_tenant(queue, lane_of(queue, keyed) | tenant_bit(), priority, tenant)
    FROM jsonb_to_recordset(_traces) t (queue text, keyed boolean, priority smallint, tenant text)
    WHERE tenant IS NOT NULL GROUP BY queue, keyed, priority, tenant;
    DELETE FROM promise WHERE name = ANY (ARRAY(SELECT 'pgwake:child:' || id FROM unnest(_children) id WHERE NOT has_parent(id)));
    PERFORM erase_inputs(_inputs) WHERE cardinality(_inputs) > 0;
    RETURN _count;
END $$;

-- Deletes one task. The outcome is done, running, locked, or lost if nothing of it is stored.
CREATE FUNCTION erase_task(_id bigint) RETURNS text
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _outcome text := CASE WHEN erase_tasks(ARRAY[_id], '{scheduled, ready, dead, cancelled, done}') > 0 THEN 'done' END;
BEGIN
    _outcome := coalesce(_outcome, (SELECT CASE WHEN state = 'running' THEN state ELSE 'locked' END FROM stored_task WHERE id = _id));
    -- A task that is done and was not kept can still have a dedup window, and a result in its group. No index leads from
    -- its id to those, so this reads every open window and looks into every group.
    WITH keys AS (DELETE FROM dedup WHERE _outcome IS NULL AND forget_at IS NOT NULL AND id = _id RETURNING 1),
    results AS (DELETE FROM group_result WHERE _outcome IS NULL AND task_id = _id
                  AND group_id = ANY (ARRAY(SELECT id FROM task_group WHERE id < _id)) RETURNING 1)
    SELECT coalesce(_outcome, CASE WHEN count(*) > 0 THEN 'done' ELSE 'lost' END)
    INTO _outcome FROM (TABLE keys UNION ALL TABLE results) erased;
    RETURN _outcome;
END $$;

-- Adding tasks. The caller has checked every option. Without _wait, the transaction is the library's own.

-- A follower is never due until its group releases it.
CREATE OR REPLACE FUNCTION due_unless_follower(_due_at timestamptz, _after_group bigint) RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _after_group IS NULL THEN _due_at ELSE 'infinity' END;

-- Inserts tasks that have their ids and their dedup keys. A keyed message also gets a marker in `work`,
-- so that a producer never touches the key's row. A task that follows a group is held back.
CREATE OR REPLACE FUNCTION insert_tasks(_tasks new_task[], _has_plain boolean, _has_keyed boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _has_plain THEN
        INSERT INTO work (id, queue, keyed, payload, due_at, first_due_at, created_at, priority, max_attempts, dedup_key,
                          keep, rings, job, headers, tenant, start_by, group_id, after_group, needs_finish)
        SELECT id, queue, false, payload, due_unless_follower(due_at, after_group), CASE WHEN after_group IS NOT NULL THEN due_at END,
               created_at, priority, max_attempts, dedup_key, keep,
               notify, job, headers, tenant, start_by, group_id, after_group,
               num_nonnulls(dedup_key, keep) > 0
        FROM unnest(_tasks) WHERE key IS NULL;
    END IF;
    IF _has_keyed THEN
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant, rings)
        SELECT min(id), min(id), queue, true, key, min(due_unless_follower(due_at, after_group)), min(created_at),
               priority, tenant, bool_or(notify)
        FROM unnest(_tasks) WHERE key IS NOT NULL GROUP BY queue, key, priority, tenant;

        INSERT INTO message (id, queue, key, payload, due_at, first_due_at, held_due_at, created_at, priority, max_attempts,
                             dedup_key, keep, job, headers, tenant, start_by, group_id, after_group)
        SELECT id, queue, key, payload, due_unless_follower(due_at, after_group), due_unless_follower(due_at, after_group),
               CASE WHEN after_group IS NOT NULL THEN due_at END, created_at, priority, max_attempts,
               dedup_key, keep, job, headers, tenant, start_by, group_id, after_group
        FROM unnest(_tasks) WHERE key IS NOT NULL;
    END IF;
END $$;

-- Adds tasks. Returns for each its id, or that of the task which has its dedup key. `duplicates` is NULL
-- if no task has a dedup key. Otherwise it has 'kept' or 'replaced' for each task whose key was taken.
CREATE OR REPLACE FUNCTION add_tasks(_tasks new_task[], _wait boolean, OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql SET search_path FROM CURRENT {insert_plans} AS $$
DECLARE
    _has record;
    _task record;
    _new new_task[] := _tasks;
BEGIN
    SELECT bool_or(key IS NULL) AS plain, bool_or(key IS NOT NULL) AS keyed, bool_or(dedup_key IS NOT NULL) AS dedup_keys,
           bool_or(replaces) AS replacements, bool_or(coalesce(group_id, after_group) IS NOT NULL) AS groups,
           array_agg(id ORDER BY ordinality) AS ids
    INTO _has FROM unnest(_tasks) WITH ORDINALITY;
    ids := _has.ids;

    IF _has.dedup_keys THEN
        duplicates := array_fill(NULL::text, ARRAY[cardinality(ids)]);
        -- A key that an open transaction holds must not tie up one of the library's connections.
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        -- The keys are taken in order, so that two batches cannot deadlock.
        FOR _task IN
            SELECT id, queue, dedup_key, dedup_window, ordinality AS n FROM unnest(_tasks) WITH ORDINALITY
            WHERE dedup_key IS NOT NULL ORDER BY queue, dedup_key, n
        LOOP
            ids[_task.n] := acquire_dedup_key(_task.queue, _task.dedup_key, _task.id, _task.dedup_window);
            duplicates[_task.n] := CASE WHEN ids[_task.n] <> _task.id THEN 'kept' END;
        END LOOP;
        IF 'kept' = ANY (duplicates) THEN
            _new := ARRAY(SELECT task FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate) t
                          WHERE duplicate IS NULL);
        END IF;
        PERFORM limit_lock_waits() WHERE NOT _wait;
    END IF;

    -- This comes before the insert, so that a commit which the group refuses fails before it notifies.
    IF _has.groups THEN
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        PERFORM join_groups(array_agg(id), array_agg(group_id), array_agg(after_group), array_agg(require_success))
        FROM unnest(_new);
        PERFORM limit_lock_waits() WHERE NOT _wait;
    END IF;

    IF cardinality(_new) > 0 THEN
        PERFORM insert_tasks(_new, _has.plain, _has.keyed);
    END IF;

    -- Replacements come last, since the task that has the key may be one of this batch.
    IF _has.replacements THEN
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        FOR _task IN
            SELECT task, n
            FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate, generate_subscripts(ids, 1) AS n) t
            WHERE duplicate IS NOT NULL AND (task).replaces ORDER BY (task).queue, (task).dedup_key, n
        LOOP
            ids[_task.n] := replace_task(_task.task);
            duplicates[_task.n] := CASE WHEN ids[_task.n] <> (_task.task).id THEN 'replaced' END;
        END LOOP;
        PERFORM limit_lock_waits() WHERE NOT _wait;
    END IF;
END $$;

-- Enqueues one task for each element of _payloads. The other arrays run parallel to it. An option that no
-- task uses is left out, and a queue that all share is given once. Times are in seconds. The last four
-- arrays describe groups to create first.
CREATE OR REPLACE FUNCTION enqueue_tasks(
    _queues text[], _payloads bytea[], _wait boolean, _notify boolean[] DEFAULT NULL, _keys text[] DEFAULT NULL,
    _delays float8[] DEFAULT NULL, _run_ats timestamptz[] DEFAULT NULL, _priorities smallint[] DEFAULT NULL,
    _max_attempts integer[] DEFAULT NULL, _dedup_keys text[] DEFAULT NULL, _dedup_windows float8[] DEFAULT NULL,
    _keeps float8[] DEFAULT NULL, _jobs text[] DEFAULT NULL, _headers text[] DEFAULT NULL, _tenants text[] DEFAULT NULL,
    _expires_in float8[] DEFAULT NULL, _expires_at timestamptz[] DEFAULT NULL, _replaces boolean[] DEFAULT NULL,
    _max_delays float8[] DEFAULT NULL, _group_ids bigint[] DEFAULT NULL, _after_groups bigint[] DEFAULT NULL,
    _require_success boolean[] DEFAULT NULL, _new_groups bigint[] DEFAULT NULL, _group_names text[] DEFAULT NULL,
    _group_keeps float8[] DEFAULT NULL, _groups_closed boolean[] DEFAULT NULL,
    OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql SET search_path FROM CURRENT {insert_plans} AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _queue text := _queues[1];
    _ignored text := CASE WHEN NOT _wait THEN begin_own_transaction() END;
    _added record;
BEGIN
    IF _new_groups IS NOT NULL THEN
        PERFORM create_groups(_new_groups, _group_names, _group_keeps, _groups_closed);
    END IF;
    _added := add_tasks(ARRAY(
        SELECT ROW(nextval('task_id'), coalesce(queue, _queue), key, payload,
                   greatest(_now, _now + seconds(delay), run_at), coalesce(priority, 0), coalesce(max_attempts, 10),
                   dedup_key, seconds(dedup_window), seconds(keep), notify IS TRUE, job, headers::text[], tenant,
                   coalesce(expires_at, _now + seconds(expires_in)), replaces IS TRUE, seconds(max_delay),
                   group_id, after_group, _now, require_success)::new_task
        FROM (SELECT unnest(_queues) AS queue, unnest(_payloads) AS payload, unnest(_notify) AS notify,
                     unnest(_keys) AS key, unnest(_delays) AS delay, unnest(_run_ats) AS run_at,
                     unnest(_priorities) AS priority, unnest(_max_attempts) AS max_attempts,
                     unnest(_dedup_keys) AS dedup_key, unnest(_dedup_windows) AS dedup_window, unnest(_keeps) AS keep,
                     unnest(_jobs) AS job, unnest(_headers) AS headers, unnest(_tenants) AS tenant,
                     unnest(_expires_in) AS expires_in, unnest(_expires_at) AS expires_at,
                     unnest(_replaces) AS replaces, unnest(_max_delays) AS max_delay,
                     unnest(_group_ids) AS group_id, unnest(_after_groups) AS after_group,
                     unnest(_require_success) AS require_success) t), _wait);
    ids := _added.ids;
    duplicates := _added.duplicates;
END $$;

-- The same for the commonest case, in one INSERT: tasks for one queue that are due now and have no option
-- but a job name.
CREATE OR REPLACE FUNCTION enqueue_plain(
    _queue text, _payloads bytea[], _wait boolean, _jobs text[] DEFAULT NULL, OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ignored text := CASE WHEN NOT _wait THEN begin_own_transaction() END;
    _first bigint := nextval('task_id');
BEGIN
    -- The ids are drawn beforehand, because RETURNING would need a grant that producers lack.
    ids := ARRAY[_first];
    IF cardinality(_payloads) > 1 THEN
        ids := ids || ARRAY(SELECT nextval('task_id') FROM generate_series(2, cardinality(_payloads)));
    END IF;
    INSERT INTO work (id, queue, keyed, payload, job, due_at, created_at, priority, max_attempts, rings, needs_finish)
    SELECT id, _queue, false, payload, job, _now, _now, 0, 10, id = _first, false
    FROM (SELECT unnest(ids) AS id, unnest(_payloads) AS payload, unnest(_jobs) AS job) t;
END $$;

-- The first transition of a task's life: into `work`.

-- Inserts tasks that have their ids and their dedup keys. With _holds they wait to be released, as new followers do anyway.
-- A task has a trail only if a retry brings it back.
CREATE FUNCTION insert_tasks(_tasks new_task[], _holds boolean DEFAULT false) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _ignored text;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT *, (_holds OR (options ? 'after_group' AND trail IS NULL)) IS TRUE AS is_held,
               CASE WHEN is_replacement(options) THEN greatest(due_at, busy_until(queue, tenant, job, options)) ELSE due_at END AS due
        FROM unnest(_tasks)
    ), inserted AS (
        INSERT INTO work (id, lane, scan_at, due_at, created_at, attempt, max_attempts, priority, is_timer, needs_finish, notifies,
                          queue, job, payload, key, order_at, order_id, tenant, start_by, group_id, options, trail)
        SELECT id,
               lane_of(queue, key IS NOT NULL) | CASE WHEN tenant IS NULL THEN 0 ELSE tenant_bit() END
                   -- A claim needs only one of a key's new messages to find the key.
                   | CASE WHEN key IS NULL OR is_held OR due > _now OR id IN (
                              SELECT min(id) FROM given WHERE key IS NOT NULL AND NOT is_held AND due <= _now
                              GROUP BY queue, key, priority, tenant)
                          THEN 0 ELSE parked_bit() END,
               CASE WHEN is_held THEN 'infinity' ELSE due END, due, created_at, 0, max_attempts, priority, due > _now,
               key IS NOT NULL OR (options - 'headers' <> '{}') IS TRUE OR trail IS NOT NULL,
               id IN (SELECT min(id) FROM given WHERE notifies GROUP BY queue, key IS NULL),
               queue, job, payload, key,
               CASE WHEN key IS NULL THEN NULL WHEN is_held THEN 'infinity' WHEN due > _now THEN due ELSE in_line() END,
               -- A message that a retry brings back goes before the newer ones of its key.
               CASE WHEN key IS NULL THEN NULL WHEN trail IS NULL THEN id ELSE handed_back(id) END,
               tenant, start_by, group_id, options, trail
        FROM given RETURNING id, tenant
    )
    SELECT ask_for_turns(array_agg(id)) INTO _ignored FROM inserted WHERE tenant IS NOT NULL;
END $$;

-- Does the work of enqueue_many for tasks that have options.
CREATE FUNCTION add_tasks(_queue text, _payloads bytea[], _options jsonb[], OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _tasks new_task[] := new_tasks(_queue, _payloads, _options);
    _has record;
    _task record;
    _new new_task[] := _tasks;
BEGIN
    SELECT array_agg(id) AS ids, bool_or(options ? 'dedup_key') AS dedup_keys, bool_or(is_replacement(options)) AS replacements,
           bool_or(group_id IS NOT NULL OR options ?| '{after_group, new_group}') AS groups
    INTO _has FROM unnest(_tasks);
    ids := _has.ids;
    -- A dedup key or a group that an open transaction holds must not tie up one of the library's connections.
    IF (_has.dedup_keys OR _has.groups) AND is_own_transaction() THEN
        PERFORM set_config('lock_timeout', '50ms', true);
    END IF;

    IF _has.dedup_keys THEN
        duplicates := array_fill(NULL::text, ARRAY[cardinality(ids)]);
        -- The keys are taken in order, so that two batches cannot deadlock.
        FOR _task IN
            SELECT * FROM unnest(_tasks) WITH ORDINALITY WHERE options ? 'dedup_key'
            ORDER BY queue, options ->> 'dedup_key', tenant, job, ordinality
        LOOP
            ids[_task.ordinality] := take_dedup_key(_task.id, _task.queue, _task.tenant, _task.job, _task.options, _has.ids);
            duplicates[_task.ordinality] := CASE WHEN ids[_task.ordinality] <> _task.id THEN 'kept' END;
        END LOOP;
        IF 'kept' = ANY (duplicates) THEN
            _new := ARRAY(SELECT task FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate) t WHERE duplicate IS NULL);
        END IF;
    END IF;

    -- Groups come before the insert, so that a commit which a group refuses fails before it notifies.
    IF _has.groups THEN
        PERFORM create_group(g.id, g.name, g.keep, g.closed)
        FROM unnest(_tasks) t, jsonb_to_record(t.options -> 'new_group') g (id bigint, name text, keep float8, closed boolean)
        WHERE t.options ? 'new_group';
        PERFORM join_groups(_new);
    END IF;
    PERFORM insert_tasks(_new);

    -- Replacements come last, since the task that has the key may be one of this batch.
    IF _has.replacements THEN
        FOR _task IN
            SELECT * FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate, generate_subscripts(ids, 1) AS n) t
            WHERE duplicate IS NOT NULL AND is_replacement((task).options) ORDER BY (task).queue, (task).options ->> 'dedup_key', n
        LOOP
            ids[_task.n] := replace_task(_task.task);
            duplicates[_task.n] := CASE WHEN ids[_task.n] <> (_task.task).id THEN 'replaced' END;
        END LOOP;
    END IF;
    IF (_has.dedup_keys OR _has.groups) AND is_own_transaction() THEN
        PERFORM begin_own_transaction();
    END IF;
END $$;

-- Public: enqueues a task for each payload. `options` has an object for each, or one for all. It returns for each task
-- its id or that of the task which has its dedup key, and in the second case 'kept' or 'replaced'.
--
-- Every producer comes through here, the library too. It has its owner's rights, so producers can read no table.
CREATE OR REPLACE FUNCTION enqueue_many(
    queue text, payloads bytea[], options jsonb[] DEFAULT NULL, autocommit boolean DEFAULT false,
    OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _now timestamptz := clock();
    _ignored text := CASE WHEN autocommit THEN begin_own_transaction() END;
    _count integer := coalesce(cardinality(payloads), 0);
    _job text := options[1] ->> 'job';
    _lane bigint := lane_of(queue, false);
BEGIN
    _ignored := refuse(coalesce(name_problem('queue', coalesce(queue, '')), name_problem('job', _job),
        CASE WHEN cardinality(options) NOT IN (1, _count) THEN 'options must have one element, or one for each payload' END));
    IF _count = 0 THEN
        ids := '{}';
    ELSIF options IS NULL OR options = ARRAY[jsonb_build_object('job', _job)] THEN
        -- Tasks that have no option but a shared job name are the commonest, and take one statement.
        WITH inserted AS (
            INSERT INTO work (id, lane, scan_at, due_at, created_at, attempt, max_attempts, priority, is_timer, needs_finish,
                              notifies, queue, job, payload)
            SELECT nextval('task_id'), _lane, _now, _now, _now, 0, 10, 0, false, false, n = 1, enqueue_many.queue, _job,
                   CASE WHEN octet_length(payload) <= 67108864 THEN payload
                        ELSE refuse(task_problem(payload, NULL))::text::bytea END
            FROM (SELECT unnest(payloads) AS payload, generate_series(1, _count) AS n) given
            RETURNING id
        )
        SELECT array_agg(id) INTO ids FROM inserted;
    ELSE
        SELECT * INTO ids, duplicates FROM add_tasks(queue, payloads, options);
    END IF;
END $$;

-- Public: enqueues one task and returns its id, or that of the task which has the dedup key.
CREATE OR REPLACE FUNCTION enqueue(
    queue text, payload bytea, key text DEFAULT NULL, delay interval DEFAULT NULL,
    run_at timestamptz DEFAULT NULL, priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL,
    dedup_key text DEFAULT NULL, dedup_window interval DEFAULT NULL, keep interval DEFAULT NULL,
    notify boolean DEFAULT true, job text DEFAULT NULL, headers jsonb DEFAULT NULL, tenant text DEFAULT NULL,
    on_duplicate text DEFAULT 'keep', max_delay interval DEFAULT NULL, expires_in interval DEFAULT NULL,
    expires_at timestamptz DEFAULT NULL, group_id bigint DEFAULT NULL, after_group bigint DEFAULT NULL,
    require_success boolean DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (enqueue_many(queue, ARRAY[payload], nullif(ARRAY[jsonb_strip_nulls(jsonb_build_object(
        'key', key, 'delay', date_part('epoch', delay), 'run_at', date_part('epoch', run_at), 'priority', priority,
        'max_attempts', max_attempts, 'dedup_key', dedup_key, 'dedup_window', date_part('epoch', dedup_window),
        'keep', float8smaller(date_part('epoch', keep), 3155760000), 'notify', nullif(notify, true), 'job', job, 'tenant', tenant,
        'on_duplicate', nullif(lower(trim(on_duplicate)), 'keep'), 'max_delay', date_part('epoch', max_delay),
        'expires_in', date_part('epoch', expires_in), 'expires_at', date_part('epoch', expires_at), 'group_id', group_id,
        'after_group', after_group, 'require_success', require_success))
        || CASE WHEN headers IS NULL THEN '{}' ELSE jsonb_build_object('headers', headers) END], ARRAY['{}'::jsonb]))).ids[1];
END $$;

-- Public: the same for a `text` payload, which is stored as UTF-8, and for a `jsonb` one, which is stored as the JSON text
-- that a typed job reads. The arguments are copied from the function above, so that they cannot come to differ.
EXECUTE (SELECT string_agg(format(
             'CREATE OR REPLACE FUNCTION enqueue(%s) RETURNS bigint RETURN enqueue(queue, convert_to(payload::text, %L), %s)',
             replace(pg_get_function_arguments(oid), 'bytea', type), 'UTF8', array_to_string(proargnames[3:], ', ')), '; ')
         FROM pg_proc, unnest('{text, jsonb}'::text[]) type
         WHERE proname = 'enqueue' AND pronamespace = _namespace AND proargtypes[1] = 'bytea'::regtype);

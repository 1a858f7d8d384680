-- Turning the options of an enqueue into a task's record, and checking them.

-- Every option, by its name in JSON. Times are in seconds, and moments in seconds since 1970.
CREATE TYPE task_options AS (
    queue text, key text, job text, tenant text, priority bigint, max_attempts integer, notify boolean,
    delay float8, run_at float8, expires_in float8, expires_at float8, keep float8, headers jsonb,
    dedup_key text, dedup_window float8, on_duplicate text, max_delay float8,
    group_id bigint, after_group bigint, require_success boolean, new_group jsonb,
    on_dead jsonb, dead_task bigint, dead_error text, schedule text
);

-- A task on its way into `work`. `options` has those that did not become a column, as they were given.
CREATE TYPE new_task AS (
    id bigint, queue text COLLATE "C", key text COLLATE "C", job text COLLATE "C", tenant text COLLATE "C", payload bytea,
    priority smallint, max_attempts integer, created_at timestamptz, due_at timestamptz, start_by timestamptz,
    group_id bigint, options jsonb, trail jsonb, notifies boolean
);

-- A time of at most 100 years, so that no arithmetic on it overflows.
CREATE FUNCTION bounded(_seconds float8) RETURNS interval IMMUTABLE
RETURN seconds(float8larger(float8smaller(_seconds, 3155760000), -3155760000));

-- A moment from 1970 to the end of the year 9999.
CREATE FUNCTION moment(_seconds float8) RETURNS timestamptz IMMUTABLE
RETURN to_timestamp(float8larger(float8smaller(_seconds, 253402300799), 0));

-- What is wrong with a name, or NULL. A NULL name passes.
CREATE FUNCTION name_problem(_field text, _name text) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    -- convert_to raises its own error for a character that workers could not be sent.
    RETURN CASE WHEN octet_length(_name) NOT BETWEEN 1 AND 255 THEN _field || ' must be 1 to 255 bytes long'
                WHEN NOT is_readable(_name) OR convert_to(_name, 'UTF8') = '' THEN _field || ' must be valid UTF-8' END;
END $$;

CREATE FUNCTION headers_problem(_headers jsonb) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    IF jsonb_typeof(_headers) <> 'object' OR jsonb_path_exists(_headers, 'strict $.* ? (@.type() != "string")', silent => true) THEN
        RETURN 'headers must be a JSON object whose values are strings';
    END IF;
    RETURN (SELECT CASE WHEN count(*) > 64 THEN 'a task must have at most 64 headers'
                        WHEN sum(octet_length(convert_to(key || value, 'UTF8'))) > 16384
                            THEN 'headers must have at most 16384 bytes in all'
                        ELSE min(name_problem('a header''s name', key)) END
            FROM jsonb_each_text(_headers));
END $$;

-- What is wrong with a task, or NULL.
CREATE FUNCTION task_problem(_payload bytea, o task_options) RETURNS text STABLE
RETURN coalesce(
    name_problem('queue', o.queue), name_problem('key', o.key), name_problem('dedup_key', o.dedup_key),
    name_problem('job', o.job), name_problem('tenant', o.tenant), headers_problem(o.headers),
    CASE
        WHEN _payload IS NULL THEN 'payload must not be NULL'
        WHEN octet_length(_payload) > 67108864 THEN 'payload must be at most 67108864 bytes long'
        WHEN o.priority NOT BETWEEN -32768 AND 32767 THEN 'priority must be between -32768 and 32767'
        WHEN o.max_attempts < 1 THEN 'max_attempts must be at least 1'
        WHEN o.delay + o.run_at IS NOT NULL THEN 'give delay or run_at, not both'
        WHEN o.run_at > 253402128000 THEN 'run_at must be before the year 10000'
        WHEN o.dedup_window IS NOT NULL AND o.dedup_key IS NULL THEN 'dedup_window needs a dedup_key'
        WHEN o.keep <= 0 THEN 'keep must be longer than zero'
        WHEN o.keep > 3155760000 THEN 'keep must be at most 100 years'
        WHEN o.expires_in + o.expires_at IS NOT NULL THEN 'give expires_in or expires_at, not both'
        WHEN o.expires_at > 253402128000 THEN 'expires_at must be before the year 10000'
        WHEN o.on_duplicate NOT IN ('keep', 'replace') THEN 'on_duplicate must be ''keep'' or ''replace'''
        WHEN o.max_delay IS NOT NULL AND o.on_duplicate IS DISTINCT FROM 'replace' THEN 'max_delay needs on_duplicate => ''replace'''
        WHEN o.max_delay < 0 THEN 'max_delay must not be negative'
        WHEN o.require_success AND o.after_group IS NULL THEN 'require_success needs an after_group'
        WHEN o.on_duplicate = 'replace' AND o.dedup_key IS NULL THEN 'on_duplicate => ''replace'' needs a dedup_key'
        WHEN o.on_duplicate = 'replace' AND num_nonnulls(o.key, o.dedup_window, o.group_id, o.after_group) > 0
            THEN 'on_duplicate => ''replace'' cannot be combined with key, dedup_window, group_id or after_group'
    END);

-- Checks tasks, and gives each its id and its defaults. _options has an element for each payload, or one for all.
CREATE FUNCTION new_tasks(_queue text, _payloads bytea[], _options jsonb[]) RETURNS new_task[]
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _names text[] := ARRAY(SELECT jsonb_object_keys(to_jsonb(jsonb_populate_record(NULL::task_options, '{}'))));
    _all record;
BEGIN
    SELECT min(problem) AS problem, array_agg(given -> 'on_dead') FILTER (WHERE (o).on_dead IS NOT NULL) AS on_dead,
           array_agg(ROW(
               nextval('task_id'), coalesce((o).queue, _queue), (o).key, (o).job, (o).tenant, payload, coalesce((o).priority, 0),
               coalesce((o).max_attempts, 10), _now, greatest(_now, _now + bounded((o).delay), moment((o).run_at)),
               coalesce(moment((o).expires_at), _now + bounded((o).expires_in)), (o).group_id,
               nullif(jsonb_strip_nulls(given) - '{queue, key, job, tenant, priority, max_attempts, notify, delay, run_at,
                                                   expires_in, expires_at, group_id}'::text[], '{}'),
               NULL, (o).notify IS NOT FALSE)::new_task) FILTER (WHERE problem IS NULL) AS tasks
    INTO _all
    FROM (SELECT *, coalesce('there is no option ' || nullif(given - _names, '{}')::text, task_problem(payload, o)) AS problem
          FROM (SELECT payload, given, jsonb_populate_record(NULL::task_options, coalesce(given, '{}')) AS o
                FROM (SELECT unnest(_payloads) AS payload, unnest(CASE WHEN cardinality(_options) = 1
                          THEN array_fill(_options[1], ARRAY[cardinality(_payloads)]) ELSE _options END) AS given) g OFFSET 0) parsed
          OFFSET 0) checked;
    -- A task that is enqueued at a death must be known to succeed, or the dead task could never be settled.
    PERFORM refuse(_all.problem), death_tasks(_all.on_dead);
    RETURN _all.tasks;
END $$;

-- The tasks that the option `on_dead` describes. Each has its options, its queue, and its payload in hexadecimal.
CREATE FUNCTION death_tasks(_on_dead jsonb[]) RETURNS new_task[] STRICT
BEGIN ATOMIC
    SELECT refuse(CASE
        WHEN num_nulls(task ->> 'queue', task ->> 'payload') > 0 THEN 'on_dead needs a queue and a payload'
        WHEN length(task ->> 'payload') > 2097152 THEN 'the payload of on_dead must be at most 1048576 bytes long'
        WHEN task ?| '{dedup_key, group_id, after_group, new_group}' THEN 'the task of on_dead cannot have a dedup key or a group' END)
    FROM unnest(_on_dead) task;
    SELECT new_tasks(NULL, array_agg(decode(task ->> 'payload', 'hex')), array_agg(task - 'payload')) FROM unnest(_on_dead) task;
END;

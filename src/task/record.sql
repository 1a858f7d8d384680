-- Reading a task's record.
--
-- A lane is a range of the index `work_due`. It is a hash of the queue's name, which is much cheaper to compare than
-- the name, with the kind of task in its three lowest bits. Each kind has a range of its own, so that a scan for one
-- never steps over another's backlog. The lowest bit says that the task has a key.

CREATE FUNCTION tenant_bit() RETURNS integer IMMUTABLE RETURN 2;
-- A parked message waits behind another of its key, and no claim scans it: see lease/keys.sql.
CREATE FUNCTION parked_bit() RETURNS integer IMMUTABLE RETURN 4;

-- IS TRUE keeps the test from implying the predicate of `work_due`, which the planner might then read whole.
CREATE FUNCTION is_parked(_lane bigint) RETURNS boolean IMMUTABLE RETURN (_lane & parked_bit() <> 0) IS TRUE;

-- The lane of a queue's tasks of one kind that have no tenant and are not parked.
CREATE FUNCTION lane_of(_queue text, _keyed boolean) RETURNS bigint IMMUTABLE
RETURN (hashtextextended(_queue COLLATE "C", 0) & ~7) | _keyed::integer;

-- Every lane that a queue's tasks of one kind can be in.
CREATE FUNCTION lanes(_queue text, _keyed boolean) RETURNS TABLE (lane bigint)
LANGUAGE sql IMMUTABLE AS $$
    SELECT lane_of(_queue, _keyed) | bits
    FROM (VALUES (0), (tenant_bit()), (parked_bit()), (tenant_bit() | parked_bit())) kinds (bits)
    WHERE _keyed OR bits < parked_bit()
$$;

-- The lanes, of both kinds, in which the tenants of these queues have their turns.
CREATE FUNCTION tenant_lanes(_queues text[]) RETURNS TABLE (lane bigint) IMMUTABLE
BEGIN ATOMIC SELECT lane_of(name, keyed) | tenant_bit() FROM unnest(_queues) name, (VALUES (false), (true)) kinds (keyed) OFFSET 0; END;

-- A function that takes a row of `work` is inlined, so its caller reads only the columns that it names.
--
-- Whether a task has no time left to wait for. One that is held for a group or a predecessor is never due.
CREATE FUNCTION is_due(_task work, _now timestamptz) RETURNS boolean IMMUTABLE
RETURN _task.scan_at < 'infinity' AND (NOT _task.is_timer OR _task.due_at <= _now);

CREATE FUNCTION has_expired(_start_by timestamptz, _now timestamptz) RETURNS boolean IMMUTABLE
RETURN (_start_by <= _now) IS TRUE;

-- Whether a task has expired and is not running, so that it only waits to be ended.
CREATE FUNCTION is_overdue(_task work, _now timestamptz) RETURNS boolean IMMUTABLE
RETURN _task.start_by <= _now AND (_task.lease_until > _now) IS NOT TRUE;

-- No column stores the state of an unfinished task, so a lease or a delay ends without a write.
CREATE FUNCTION state_of(_task work) RETURNS text STABLE
RETURN CASE WHEN _task.lease_until > statement_clock() THEN 'running'
            WHEN _task.lease_until IS NOT NULL OR is_due(_task, statement_clock()) THEN 'ready' ELSE 'scheduled' END;

CREATE FUNCTION last_error_of(_id bigint) RETURNS text STABLE
RETURN (SELECT error FROM failure WHERE task_id = _id ORDER BY id DESC LIMIT 1);

-- Every row of `work` and of `finished`. An outdated task only waits to be deleted. An unfinished task's last error is not
-- here, because every reader would pay for finding it.
CREATE VIEW stored_task AS
SELECT id, queue, key, job, tenant, group_id, attempt, max_attempts, priority, payload, created_at, start_by, options, trail,
       state_of(work) AS state, CASE WHEN lease_until <= statement_clock() THEN lease_until ELSE due_at END AS due_at, scan_at,
       worker, started_at, lease_until, needs_finish, NULL::timestamptz AS finished_at, NULL::text AS final_error, NULL::bytea AS result,
       false AS is_finished, false AS is_outdated, ctid AS place, xmin AS written_by
FROM work
UNION ALL
SELECT id, queue, key, job, tenant, group_id, attempt, max_attempts, priority, payload, created_at, start_by, options, trail,
       state COLLATE "default", NULL, NULL, NULL, NULL, NULL, false, finished_at, last_error, result,
       true, (delete_at <= statement_clock()) IS TRUE, ctid, xmin
FROM finished;

-- Public: every task of both kinds of queue. It calls no function that reads a table, so SELECT on the view is the
-- only grant that a reader needs.
CREATE OR REPLACE VIEW tasks AS
SELECT id, queue, key, state, attempt, max_attempts, priority::integer, payload,
       coalesce(final_error, (SELECT error FROM failure f WHERE needs_finish AND task_id = t.id ORDER BY f.id DESC LIMIT 1)) AS last_error,
       result, (options ->> 'dedup_key') COLLATE "C" AS dedup_key, seconds((options -> 'keep')::float8) AS keep,
       created_at, due_at, finished_at, job, options -> 'headers' AS headers, tenant, start_by AS expires_at, group_id,
       CASE WHEN state = 'running' THEN worker END AS worker, CASE WHEN state = 'running' THEN started_at END AS started_at,
       (options -> 'after_group')::bigint AS after_group, (trail -> 'progress_count')::bigint AS progress_count,
       trail ->> 'progress_note' AS progress_note, CASE WHEN state = 'running' THEN lease_until END AS lease_until
FROM stored_task t WHERE NOT is_outdated;

-- Public: the failed attempts of every stored task.
CREATE OR REPLACE VIEW attempts AS
SELECT task_id, attempt, worker, started_at, ended_at, error FROM failure
WHERE attempt IS NOT NULL AND NOT EXISTS (SELECT FROM finished WHERE id = task_id AND delete_at <= statement_clock());

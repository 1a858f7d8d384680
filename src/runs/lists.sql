-- A session's list of inputs, and which of them have tasks.

-- The first half of the SHA-256 of an input and a NUL. Changing it would make every stored run start over.
CREATE FUNCTION input_digest(_input bytea) RETURNS uuid IMMUTABLE
RETURN encode(substr(sha256(_input || decode('00', 'hex')), 1, 16), 'hex')::uuid;

CREATE FUNCTION task_state(_id bigint) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (SELECT state FROM tasks WHERE id = _id);
END $$;

CREATE FUNCTION is_on_list(_list bigint, _digest uuid, _occurrence integer) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM run_line WHERE digest = _digest AND session + 0 = _list AND occurrence = _occurrence);
END $$;

-- Whether a file that a finished input names is no longer as its job left it. A file that is gone has not changed,
-- since users move away what is done. Nor has the jobs' output, or a file that the job of an equal line has edited in its turn.
CREATE FUNCTION has_changed(_input run_input, _stamp bytea, _since timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    -- The stamp may have been taken before a job ended that ran during this session.
    RETURN coalesce(_input.finished_at < _since, _input.stamp IS NOT NULL) AND EXISTS (
        SELECT FROM generate_series(1, length(_stamp), 16) start
        WHERE (SELECT true FROM run_file
               WHERE run = _input.run AND name = substr(_stamp, start, 8) AND editor IS DISTINCT FROM _input.number) IS NULL
          AND NOT EXISTS (SELECT FROM run_input WHERE digest = _input.digest AND run + 0 = _input.run
                            AND position(substr(_stamp, start, 16) IN stamp) > 0 AND coalesce(finished_at < _since, true)));
END $$;

-- Adds lines to a session's list from position _first on, and enqueues the inputs among them that must run. A preview
-- takes the same decisions and acts on none. A call that is repeated only returns its lines again.
CREATE FUNCTION list_inputs(
    _session bigint, _first bigint, _inputs bytea[], _stamps bytea[], _retries_failed boolean, _max_attempts integer,
    _is_last boolean)
RETURNS SETOF run_line
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _locked record := lock_run(_session);
    _run run := _locked._run;
    _own run_session := _locked._own;
    _acts boolean := _own.role = 'list';
    _new bigint := 0;
BEGIN
    IF _own.lines < _first THEN
        WITH given AS MATERIALIZED (
            SELECT n, input, stamp, input_digest(input) AS digest FROM unnest(_inputs, _stamps) WITH ORDINALITY g (input, stamp, n)
        ), counted AS MATERIALIZED (
            SELECT *, (row_number() OVER (PARTITION BY digest ORDER BY n) + coalesce(
                (SELECT max(occurrence) FROM run_line WHERE digest = given.digest AND session + 0 = _session), 0))::integer AS occurrence
            FROM given
        ), found AS MATERIALIZED (
            SELECT c.*, (i.known).number AS known_number, (i.known).state,
                   (i.known).task_id, coalesce(task_state((i.known).task_id) IN ('scheduled', 'ready', 'running'), false) AS has_task,
                   (i.known).spent_at < _own.started_at OR ((i.known).state = 'failed' AND _retries_failed) OR is_changed AS is_outdated,
                   is_changed
            FROM counted c LEFT JOIN LATERAL (
                SELECT run_input AS known FROM run_input
                WHERE digest = c.digest AND run + 0 = _run.id AND occurrence = c.occurrence OFFSET 0) i ON true,
                LATERAL (SELECT (i.known).stamp IS DISTINCT FROM c.stamp AND has_changed(i.known, c.stamp, _own.started_at) AS is_changed) s
        ), judged AS MATERIALIZED (
            -- A failed input has a task again if `pgwake retry` revived it.
            SELECT *, coalesce(known_number, _run.last_number + _own.new_inputs
                                             + count(*) FILTER (WHERE known_number IS NULL) OVER (ORDER BY n)) AS number,
                   CASE WHEN state IS NULL OR is_outdated OR (state = 'failed' AND task_state(task_id) IN ('scheduled', 'ready'))
                        THEN 'pending' ELSE state END AS new_state
            FROM found
        ), ranked AS MATERIALIZED (
            SELECT *, _acts AND new_state = 'pending' AND NOT has_task AS needs_task,
                   count(*) FILTER (WHERE new_state = 'pending' AND NOT has_task) OVER (ORDER BY n) AS rank
            FROM judged
        ), enqueued AS MATERIALIZED (
            SELECT enqueue_inputs(_run, array_agg(number ORDER BY n), array_agg(input ORDER BY n), _max_attempts,
                                  array_agg(CASE WHEN is_changed IS NOT TRUE THEN task_id END ORDER BY n)) AS ids,
                   delete_input_tasks(array_agg(task_id) FILTER (WHERE task_id IS NOT NULL))
            FROM ranked WHERE needs_task
        ), inserted AS (
            INSERT INTO run_input (run, number, digest, occurrence, list, task_id, state, input)
            SELECT _run.id, number, digest, occurrence, _session, (SELECT ids FROM enqueued)[rank], 'pending', input
            FROM ranked WHERE _acts AND known_number IS NULL
        ), updated AS (
            UPDATE run_input i
            SET list = CASE WHEN _run.list = _session THEN _session ELSE i.list END, state = r.new_state,
                task_id = CASE WHEN r.needs_task THEN (SELECT ids FROM enqueued)[r.rank] ELSE i.task_id END,
                spent_at = CASE WHEN r.new_state <> 'pending' THEN i.spent_at END, input = coalesce(i.input, r.input),
                stamp = CASE WHEN i.finished_at IS NULL THEN coalesce(i.stamp, r.stamp) ELSE i.stamp END
            FROM (SELECT *, (SELECT ctid FROM run_input WHERE run = _run.id AND number = known_number) AS place
                  FROM ranked WHERE _acts AND known_number IS NOT NULL OFFSET 0) r
            WHERE i.ctid = r.place
        ), lines AS (
            INSERT INTO run_line SELECT _session, _first + n - 1, number, digest, occurrence, new_state, is_changed IS TRUE FROM ranked
        )
        SELECT count(*) INTO _new FROM ranked WHERE known_number IS NULL;

        UPDATE run_session SET lines = lines + cardinality(_inputs), new_inputs = CASE WHEN _acts THEN 0 ELSE new_inputs + _new END
        WHERE id = _session;
        UPDATE run SET last_number = last_number + _new, is_list_whole = is_list_whole OR (_is_last AND list = _session)
        WHERE id = _run.id AND _acts;
    END IF;
    RETURN QUERY SELECT * FROM run_line WHERE session = _session AND position >= _first ORDER BY position;
END $$;

-- The next three functions each go through the inputs whose numbers are over _after and up to _until.

-- Deletes the tasks of inputs that are on no list, apart from those of _silent sessions. A running task stays if an
-- open session holds it, since its job is under way.
CREATE FUNCTION withdraw_inputs(_session bigint, _after bigint, _until bigint, _silent bigint[]) RETURNS bigint
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _run run := (lock_run(_session))._run;
    _lists bigint[] := ARRAY(SELECT id FROM run_session
                             WHERE run = _run.id AND role = 'list' AND NOT has_ended AND lines > 0 AND id <> ALL (_silent));
    _numbers bigint[];
    _tasks bigint[];
    _running bigint[];
    _survivors bigint[];
BEGIN
    SELECT array_agg(i.number), array_agg(t.id), array_agg(t.id) FILTER (WHERE t.state = 'running')
    INTO _numbers, _tasks, _running
    FROM (SELECT number, state, task_id FROM run_input
          WHERE run = _run.id AND number > _after AND number <= _until AND task_id IS NOT NULL
            AND NOT EXISTS (SELECT FROM unnest(_lists) l WHERE is_on_list(l, digest, occurrence)) OFFSET 0) i,
         LATERAL (SELECT id, state, worker, started_at FROM tasks WHERE id = i.task_id OFFSET 0) t
    WHERE t.state IN ('scheduled', 'ready') OR (t.state = 'running' AND NOT EXISTS (
        SELECT FROM run_session s
        WHERE s.run = _run.id AND NOT s.has_ended AND s.holder = t.worker AND s.started_at <= t.started_at));
    PERFORM cancel(id) FROM unnest(_running) id;
    PERFORM delete_input_tasks(_tasks);
    -- A task that was claimed meanwhile is still there. A failed input had a waiting task only if an operator retried it.
    _survivors := ARRAY(SELECT id FROM tasks WHERE id = ANY (_tasks));
    UPDATE run_input
    SET task_id = NULL, state = CASE WHEN state = 'failed' THEN 'pending' ELSE state END
    WHERE run = _run.id AND number = ANY (_numbers) AND task_id <> ALL (_survivors);
    RETURN 0;
END $$;

-- The list by which a session is judged: its own, or the run's latest if it has joined.
CREATE FUNCTION list_of(_run run, _own run_session) RETURNS bigint IMMUTABLE
RETURN CASE WHEN (_own).role = 'join' THEN (_run).list ELSE (_own).id END;

-- Gives a new task to each pending input of the session's list whose task was withdrawn, or died with its holder.
-- With _overrides_operator, so it does where the task was cancelled. Returns how many of the list's
-- pending inputs then have a task.
CREATE FUNCTION requeue_inputs(
    _session bigint, _after bigint, _until bigint, _max_attempts integer, _overrides_operator boolean)
RETURNS bigint
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _locked record := lock_run(_session);
    _run run := _locked._run;
    _list bigint := list_of(_run, _locked._own);
    _found record;
    _ids bigint[];
BEGIN
    SELECT count(*) FILTER (WHERE has_task OR needs_task) AS unfinished,
           array_agg(number ORDER BY number) FILTER (WHERE needs_task) AS numbers,
           array_agg(input ORDER BY number) FILTER (WHERE needs_task) AS inputs,
           array_agg(task_id ORDER BY number) FILTER (WHERE needs_task) AS old_tasks
    INTO _found
    FROM (SELECT number, input, task_id, coalesce(task_state(task_id), 'gone') AS task FROM run_input
          WHERE run = _run.id AND number > _after AND number <= _until AND state = 'pending'
            AND (list = _list OR (_list <> _run.list AND is_on_list(_list, digest, occurrence))) OFFSET 0) i,
         LATERAL (SELECT task IN ('scheduled', 'ready', 'running') AS has_task) h,
         LATERAL (SELECT NOT has_task AND input IS NOT NULL AND (task_id IS NULL OR task = 'dead' OR _overrides_operator) AS needs_task) n;
    _ids := enqueue_inputs(_run, _found.numbers, _found.inputs, _max_attempts, _found.old_tasks);
    PERFORM delete_input_tasks(array_remove(_found.old_tasks, NULL));
    UPDATE run_input i SET task_id = n.id
    FROM (SELECT id, (SELECT ctid FROM run_input WHERE run = _run.id AND number = u.number) AS place
          FROM unnest(_found.numbers, _ids) u (number, id) OFFSET 0) n
    WHERE i.ctid = n.place;
    RETURN _found.unfinished;
END $$;

-- Makes the inputs of a list that has succeeded count as new for the sessions that begin later.
CREATE FUNCTION spend_inputs(_session bigint, _after bigint, _until bigint) RETURNS bigint
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _run run := (lock_run(_session))._run;
BEGIN
    UPDATE run_input SET spent_at = statement_clock()
    WHERE run = _run.id AND number > _after AND number <= _until AND state = 'done'
      AND (list = _session OR is_on_list(_session, digest, occurrence));
    RETURN 0;
END $$;

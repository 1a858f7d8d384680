-- The functions of `pgwake run`. tables.sql describes the record, and mod.rs its rules.

-- ===== What a run needs of the store. Nothing below this part reads or writes the store's tables. =====

-- Enqueues a task for each input, and returns their ids in the same order. Each goes on from the steps of its dead task
-- in _predecessors, if it has one there.
CREATE FUNCTION enqueue_inputs(_run run, _numbers bigint[], _inputs bytea[], _max_attempts integer, _predecessors bigint[])
RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := (enqueue_many(_run.name, _inputs, ARRAY(
        SELECT jsonb_build_object('max_attempts', _max_attempts, 'headers', jsonb_build_object('run', _run.id::text, 'run-job', number::text))
        FROM unnest(_numbers) number))).ids;
BEGIN
    PERFORM inherit_steps(id, predecessor) FROM unnest(_ids, _predecessors) t (id, predecessor);
    RETURN _ids;
END $$;

-- Deletes those of the tasks that are not running, and leaves no trace of them.
CREATE FUNCTION delete_input_tasks(_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _ids <> '{}' THEN
        PERFORM remove_tasks(_ids, '{scheduled, ready}', 'purged', _waits => false);
        PERFORM forget_tasks(ARRAY(SELECT id FROM finished WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED), _erases => true);
    END IF;
END $$;

-- Removes and returns the dedup keys by which release 0.2.0 recorded the inputs of a run.
CREATE FUNCTION take_input_keys(_queue text) RETURNS TABLE (digest uuid, task bigint, is_finished boolean)
LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM dedup WHERE queue = _queue AND dedup_key ~ '^[0-9a-f]{32}$' RETURNING dedup_key::uuid, id, forget_at IS NOT NULL;
END;

-- ===== Sessions =====

-- Locks a session's run, which every change of its record does first, and notes that the session is alive.
CREATE FUNCTION lock_run(_session bigint, OUT _run run, OUT _own run_session)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO _run FROM run WHERE id = (SELECT run FROM run_session WHERE id = _session) FOR UPDATE;
    UPDATE run_session SET seen_at = clock() WHERE id = _session AND NOT has_ended RETURNING * INTO _own;
    IF NOT FOUND THEN
        PERFORM refuse_ended_session();
    END IF;
END $$;

CREATE FUNCTION refuse_ended_session() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'another process has taken over the run or forgotten it, as this one seemed dead' USING ERRCODE = 'PW002';
END $$;

-- Converts what release 0.2.0 left of a run, and returns the number of its inputs. That release also remembered
-- runs that had succeeded. Those are dropped unless they are kept, or their next repeat would do nothing.
CREATE FUNCTION import_run(_run run) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _count bigint;
BEGIN
    WITH inputs AS MATERIALIZED (
        SELECT k.*, t.id, t.payload, t.last_error,
               CASE WHEN NOT is_finished THEN 'pending' WHEN t.state = 'dead' THEN 'failed' ELSE 'done' END AS state
        FROM take_input_keys(_run.name) k LEFT JOIN LATERAL (SELECT * FROM tasks WHERE id = k.task OFFSET 0) t ON true
    )
    INSERT INTO run_input (run, number, digest, occurrence, list, task_id, state, input, error)
    SELECT _run.id, row_number() OVER (ORDER BY task), digest, 1, 0, id, state, payload, convert_to(last_error, 'UTF8')
    FROM inputs WHERE _run.is_kept OR EXISTS (SELECT FROM inputs WHERE state <> 'done');
    GET DIAGNOSTICS _count = ROW_COUNT;
    RETURN _count;
END $$;

-- Locks the run of this name. If there is none, it makes one from what release 0.2.0 left or, with _creates, from nothing.
CREATE FUNCTION find_run(_name text, _is_kept boolean, _creates boolean) RETURNS run
LANGUAGE plpgsql AS $$
DECLARE
    _run run;
BEGIN
    -- A run may be forgotten between the insert that conflicts with it and the select, which then finds nothing.
    LOOP
        SELECT * INTO _run FROM run WHERE name = _name FOR UPDATE;
        IF FOUND THEN
            RETURN _run;
        END IF;
        INSERT INTO run (id, name, is_kept, started_at)
        VALUES (hashtextextended(gen_random_uuid()::text, 0) & 9223372036854775807, _name, _is_kept, clock())
        ON CONFLICT (name) DO NOTHING RETURNING * INTO _run;
        EXIT WHEN FOUND;
    END LOOP;
    _run.last_number := import_run(_run);
    IF _run.last_number = 0 AND NOT _creates THEN
        DELETE FROM run WHERE id = _run.id;
        RETURN NULL;
    END IF;
    UPDATE run SET last_number = _run.last_number WHERE id = _run.id;
    RETURN _run;
END $$;

-- Begins a session. It returns no row if there is no such run and the role makes none.
CREATE FUNCTION open_run(
    _session bigint, _name text, _command bytea, _is_kept boolean, _role text, _holder text, _mark integer, _timeout float8)
RETURNS TABLE (run_id bigint, is_resumed boolean, is_same_command boolean)
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _run run := find_run(_name, _is_kept, _role = 'list');
    _now timestamptz := clock();
BEGIN
    IF _run.id IS NULL THEN
        RETURN;
    END IF;
    run_id := _run.id;
    is_resumed := _run.last_number > 0;
    is_same_command := _command IS NULL OR _run.command IS NULL OR _run.command = _command;
    IF is_same_command THEN
        INSERT INTO run_session (id, run, role, holder, mark, timeout, started_at, seen_at)
        VALUES (_session, _run.id, _role, _holder, _mark, make_interval(secs => _timeout), _now, _now)
        ON CONFLICT DO NOTHING;
        UPDATE run SET command = _command, list = _session, is_list_whole = false, started_at = _now
        WHERE id = _run.id AND _role = 'list';
    END IF;
    RETURN NEXT;
END $$;

-- Notes that a session is alive, and returns the open sessions of its run, with itself. It takes no lock on the run,
-- so that another session's long statement does not make this one seem dead.
CREATE FUNCTION run_heartbeat(_session bigint)
RETURNS TABLE (session bigint, role text, holder text, mark integer, seen_at timestamptz, is_expired boolean,
               predates_server boolean, departures bigint)
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off SET lock_timeout = '2s' AS $$
DECLARE
    _run bigint;
BEGIN
    UPDATE run_session SET seen_at = clock() WHERE id = _session AND NOT has_ended RETURNING run INTO _run;
    IF NOT FOUND THEN
        PERFORM refuse_ended_session();
    END IF;
    RETURN QUERY
    SELECT s.id, s.role, s.holder, s.mark, s.seen_at, s.seen_at + s.timeout < clock(),
           s.seen_at < pg_postmaster_start_time(), r.departures
    FROM run_session s JOIN run r ON r.id = s.run WHERE s.run = _run AND NOT s.has_ended;
END $$;

CREATE FUNCTION end_run_sessions(_run bigint, _sessions bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    WITH ended AS (
        UPDATE run_session SET has_ended = true WHERE id = ANY (_sessions) AND run = _run AND NOT has_ended
        RETURNING role, seen_at
    )
    UPDATE run SET departures = departures + (SELECT count(*) FROM ended WHERE role = 'list'),
                   active_at = greatest(active_at, (SELECT max(seen_at) FROM ended WHERE role <> 'preview'))
    WHERE id = _run;
END $$;

-- Forgets a session's run in one step, unless other sessions work on it. Returns whether the run is forgotten.
CREATE FUNCTION forget_run(_run bigint, _session bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    IF EXISTS (SELECT FROM run_session WHERE run = _run AND id <> _session AND role <> 'preview' AND NOT has_ended) THEN
        RETURN false;
    END IF;
    UPDATE run_session SET has_ended = true WHERE run = _run;
    UPDATE run SET name = NULL WHERE id = _run;
    RETURN true;
END $$;

-- Deletes some rows of ended sessions and forgotten runs, with those runs' tasks. Returns whether more may be left.
CREATE FUNCTION sweep_runs() RETURNS boolean
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _limit constant integer := 10000;
    _id bigint;
    _tasks bigint[];
BEGIN
    SELECT id INTO _id FROM run_session WHERE has_ended LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        DELETE FROM run_line
        WHERE session = _id AND position < (SELECT min(position) + _limit FROM run_line WHERE session = _id);
        DELETE FROM run_session WHERE id = _id AND NOT EXISTS (SELECT FROM run_line WHERE session = _id);
        RETURN true;
    END IF;
    SELECT id INTO _id FROM run WHERE name IS NULL LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM run_output WHERE ctid = ANY (ARRAY(SELECT ctid FROM run_output WHERE run = _id LIMIT 100));
    IF FOUND THEN
        RETURN true;
    END IF;
    WITH deleted AS (
        DELETE FROM run_input WHERE run = _id AND number < (SELECT min(number) + _limit FROM run_input WHERE run = _id)
        RETURNING task_id
    )
    SELECT array_agg(task_id) FILTER (WHERE task_id IS NOT NULL) INTO _tasks FROM deleted;
    PERFORM cancel(id) FROM unnest(_tasks) id WHERE task_state(id) = 'running';
    PERFORM delete_input_tasks(_tasks);
    DELETE FROM run WHERE id = _id AND NOT EXISTS (SELECT FROM run_input WHERE run = _id);
    RETURN true;
END $$;

-- ===== Lists =====

-- The first half of the SHA-256 of an input and a NUL. Changing it would make every stored run start over.
CREATE FUNCTION input_digest(_input bytea) RETURNS uuid
LANGUAGE sql IMMUTABLE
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

-- Whether the file that a finished input names is no longer as its job left it. A file that is gone has not changed,
-- since users move away what is done. Nor has one that the job of an equal line has edited in its turn.
CREATE FUNCTION has_changed(_input run_input, _stamp bigint, _since timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    -- The stamp may have been taken before a job ended that ran during this session.
    RETURN coalesce(_input.finished_at < _since, _input.stamp IS NOT NULL) AND NOT EXISTS (
        SELECT FROM run_input
        WHERE digest = _input.digest AND run + 0 = _input.run AND stamp = _stamp AND coalesce(finished_at < _since, true));
END $$;

-- Adds lines to a session's list from position _first on, and enqueues the inputs among them that must run. A preview
-- takes the same decisions and acts on none. A call that is repeated only returns its lines again.
CREATE FUNCTION list_inputs(
    _session bigint, _first bigint, _inputs bytea[], _stamps bigint[], _retries_failed boolean, _max_attempts integer,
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
            INSERT INTO run_line SELECT _session, _first + n - 1, number, digest, occurrence, new_state FROM ranked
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
CREATE FUNCTION list_of(_run run, _own run_session) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (_own).role = 'join' THEN (_run).list ELSE (_own).id END;

-- Gives a new task to each pending input of the session's list whose task was withdrawn, or died with its holder.
-- With _overrides_operator, so it does where the task was cancelled or deleted. Returns how many of the list's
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
         LATERAL (SELECT NOT has_task AND (task_id IS NULL OR task = 'dead' OR _overrides_operator) AS needs_task) n;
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

-- ===== Outcomes and output =====

-- Records how jobs ended. The arrays are parallel, and a job without an error has succeeded. A success stands, and
-- a failure counts only if its task is still the input's.
CREATE FUNCTION record_jobs(
    _run bigint, _numbers bigint[], _tasks bigint[], _errors bytea[], _stamps bigint[], _stdouts bytea[], _stderrs bytea[],
    _outputs bigint[], _parts integer[], _shown_on bigint[], _shown_until bigint[])
RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    WITH recorded AS (
        UPDATE run_input i
        SET state = CASE WHEN j.error IS NULL THEN 'done' ELSE 'failed' END, finished_at = _now, spent_at = NULL,
            task_id = CASE WHEN j.error IS NOT NULL THEN j.task END, error = j.error, stamp = j.stamp,
            stdout = j.stdout, stderr = j.stderr, output = j.output, parts = j.parts,
            shown_on = j.shown_on, shown_until = j.shown_until
        FROM (SELECT u.*, old.place, old.output AS old_output
              FROM unnest(_numbers, _tasks, _errors, _stamps, _stdouts, _stderrs, _outputs, _parts, _shown_on, _shown_until)
                  u (number, task, error, stamp, stdout, stderr, output, parts, shown_on, shown_until),
                  LATERAL (SELECT ctid AS place, output FROM run_input WHERE run = _run AND number = u.number OFFSET 0) old
              OFFSET 0) j
        WHERE i.ctid = j.place AND i.state <> 'done' AND (j.error IS NULL OR i.task_id = j.task)
        RETURNING nullif(j.old_output, j.output) AS replaced
    )
    DELETE FROM run_output WHERE run = _run AND id = ANY (ARRAY(SELECT replaced FROM recorded WHERE replaced IS NOT NULL));
END $$;

CREATE FUNCTION mark_shown(_session bigint, _numbers bigint[], _shown_on bigint, _shown_until bigint) RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _run run := (lock_run(_session))._run;
BEGIN
    UPDATE run_input SET shown_on = _shown_on, shown_until = _shown_until WHERE run = _run.id AND number = ANY (_numbers);
END $$;

-- Notes that a file has lost what was printed to it beyond _length, among the inputs over _after and up to _until.
CREATE FUNCTION unmark_shown(_session bigint, _after bigint, _until bigint, _shown_on bigint, _length bigint)
RETURNS bigint
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _run run := (lock_run(_session))._run;
BEGIN
    UPDATE run_input SET shown_on = 0
    WHERE run = _run.id AND number > _after AND number <= _until AND shown_on = _shown_on AND shown_until > _length;
    RETURN 0;
END $$;

-- The lines of a session's list after position _after, with what has become of their inputs.
CREATE FUNCTION run_lines(_session bigint, _after bigint, _limit integer)
RETURNS TABLE (number bigint, state text, has_output boolean, is_output_lost boolean, shown_on bigint)
LANGUAGE plpgsql STABLE {entry} AS $$
DECLARE
    _run bigint := (SELECT run FROM run_session WHERE id = _session AND NOT has_ended);
BEGIN
    IF _run IS NULL THEN
        PERFORM refuse_ended_session();
    END IF;
    RETURN QUERY
    SELECT l.number, i.state, num_nonnulls(i.stdout, i.stderr) > 0, i.state <> 'pending' AND i.finished_at IS NULL, i.shown_on
    FROM run_line l, LATERAL (SELECT * FROM run_input WHERE run = _run AND run_input.number = l.number OFFSET 0) i
    WHERE l.session = _session AND l.position > _after AND l.position <= _after + _limit ORDER BY l.position;
END $$;

-- ===== Progress =====

-- Counts the inputs of a list. `recent` is how many ended after _since.
CREATE FUNCTION count_inputs(
    _run run, _list bigint, _since timestamptz, OUT total bigint, OUT done bigint, OUT failed bigint, OUT recent bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT count(*), count(*) FILTER (WHERE state = 'done'), count(*) FILTER (WHERE state = 'failed'),
           count(*) FILTER (WHERE state <> 'pending' AND finished_at > _since)
    INTO total, done, failed, recent
    FROM run_input
    WHERE run = _run.id AND (list = _list OR (_list <> _run.list AND is_on_list(_list, digest, occurrence)));
END $$;

-- Every run with the progress of its latest list, or one run by its name, or the run and the list of one session.
-- Sessions report twice a second, so a few seconds of silence mean that a process is not at work.
CREATE FUNCTION run_progress(_name text, _session bigint)
RETURNS TABLE (id bigint, list bigint, name text, command bytea, is_kept boolean, is_list_whole boolean, is_being_listed boolean,
               processes bigint, total bigint, done bigint, failed bigint, rate float8, idle_for float8)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET jit = off AS $$
DECLARE
    _now timestamptz := statement_clock();
    _own run_session := (SELECT s FROM run_session s WHERE s.id = _session AND NOT s.has_ended);
BEGIN
    IF _session IS NOT NULL AND _own.id IS NULL THEN
        PERFORM refuse_ended_session();
    END IF;
    RETURN QUERY
    SELECT r.id, l.list, r.name, r.command, r.is_kept, r.is_list_whole, s.is_listing AND NOT r.is_list_whole,
           s.processes, c.total, c.done, c.failed,
           c.recent / greatest(date_part('epoch', _now - l.since), 0.001),
           date_part('epoch', _now - greatest(r.started_at, r.active_at, s.seen_at))
    FROM run r,
         LATERAL (SELECT coalesce(list_of(r, _own), r.list) AS list, greatest(r.started_at, _now - interval '5 minutes') AS since) l,
         LATERAL (SELECT count(*) FILTER (WHERE seen_at > _now - interval '5 seconds') AS processes, max(seen_at) AS seen_at,
                         count(*) FILTER (WHERE run_session.id = r.list AND seen_at + timeout > _now) > 0 AS is_listing
                  FROM run_session WHERE run = r.id AND role <> 'preview' AND NOT has_ended) s,
         count_inputs(r, l.list, l.since) c
    WHERE r.name IS NOT NULL AND (_name IS NULL OR r.name = _name) AND (_session IS NULL OR r.id = _own.run)
    ORDER BY r.started_at DESC;
END $$;

-- The failed inputs of a list whose numbers are over _after.
CREATE FUNCTION failed_inputs(_run bigint, _list bigint, _after bigint, _limit integer) RETURNS SETOF run_input
LANGUAGE plpgsql STABLE {entry} AS $$
BEGIN
    RETURN QUERY SELECT * FROM run_input
    WHERE run = _run AND number > _after AND state = 'failed' AND (list = _list OR is_on_list(_list, digest, occurrence))
    ORDER BY number LIMIT _limit;
END $$;

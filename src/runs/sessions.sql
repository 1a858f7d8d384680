-- Opening, ending and forgetting runs and their sessions. tables.sql describes the record, and mod.rs its rules.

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
    IF NOT FOUND THEN
        DELETE FROM run_file WHERE ctid = ANY (ARRAY(SELECT ctid FROM run_file WHERE run = _id LIMIT _limit));
    END IF;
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

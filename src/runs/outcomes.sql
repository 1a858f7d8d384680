-- How jobs ended, and where their output was shown.

-- Records how jobs ended. The arrays are parallel, and a job without an error has succeeded. A success stands, and
-- a failure counts only if its task is still the input's. The last two arrays are rows for run_file.
CREATE FUNCTION record_jobs(
    _run bigint, _numbers bigint[], _tasks bigint[], _errors bytea[], _stamps bytea[], _stdouts bytea[], _stderrs bytea[],
    _outputs bigint[], _parts integer[], _shown_on bigint[], _shown_until bigint[], _files bytea[], _editors bigint[])
RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    INSERT INTO run_file AS f
    SELECT _run, name, CASE WHEN count(editor) = count(*) AND min(editor) = max(editor) THEN min(editor) END
    FROM unnest(_files, _editors) u (name, editor) WHERE EXISTS (SELECT FROM run WHERE id = _run) GROUP BY name
    ON CONFLICT (run, name) DO UPDATE SET editor = NULL WHERE f.editor <> excluded.editor;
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

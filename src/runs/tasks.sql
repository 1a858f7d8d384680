-- What a run needs of the store. No other file of this folder reads or writes the store's tables.

-- Enqueues a task for each input, and returns their ids in the same order. Each goes on from the steps of its dead task
-- in _predecessors, if it has one there.
CREATE FUNCTION enqueue_inputs(_run run, _numbers bigint[], _inputs bytea[], _max_attempts integer, _predecessors bigint[])
RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := (enqueue_many(_run.name, _inputs, ARRAY(
        SELECT jsonb_build_object('max_attempts', _max_attempts,
                                  'headers', jsonb_build_object('run', _run.id::text, 'run-job', number::text))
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

-- The inputs whose tasks these are. A forgotten run has no name, but its tasks are still its own to delete.
CREATE FUNCTION inputs_of_tasks(_ids bigint[]) RETURNS SETOF run_input
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT i.* FROM (SELECT id, queue, payload FROM tasks WHERE EXISTS (SELECT FROM run) AND id = ANY (_ids) OFFSET 0) t,
         LATERAL (SELECT id FROM run WHERE name = t.queue OR name IS NULL OFFSET 0) r,
         LATERAL (SELECT * FROM run_input WHERE digest = input_digest(t.payload) AND run + 0 = r.id AND task_id = t.id OFFSET 0) i;
END $$;

-- Erases the text, error and output of those of the inputs whose tasks are gone, so that they count as never run. Their
-- rows stay, since the lists of open sessions point to them.
CREATE FUNCTION erase_inputs(_inputs run_input[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _input run_input;
BEGIN
    PERFORM FROM run WHERE id = ANY (ARRAY(SELECT run FROM unnest(_inputs))) ORDER BY id FOR UPDATE;
    FOR _input IN SELECT * FROM unnest(_inputs) WHERE task_state(task_id) IS NULL LOOP
        UPDATE run_input SET state = 'pending', input = NULL, error = NULL, stdout = NULL, stderr = NULL, output = NULL, parts = 0,
                             stamp = NULL, finished_at = NULL, shown_on = NULL, shown_until = NULL
        WHERE run = _input.run AND number = _input.number AND task_id = _input.task_id;
        DELETE FROM run_output WHERE FOUND AND run = _input.run AND id = _input.output;
    END LOOP;
END $$;

-- Removes and returns the dedup keys by which release 0.2.0 recorded the inputs of a run.
CREATE FUNCTION take_input_keys(_queue text) RETURNS TABLE (digest uuid, task bigint, is_finished boolean)
BEGIN ATOMIC
    DELETE FROM dedup WHERE queue = _queue AND dedup_key ~ '^[0-9a-f]{32}$' RETURNING dedup_key::uuid, id, forget_at IS NOT NULL;
END;

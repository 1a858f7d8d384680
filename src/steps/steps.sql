-- Storing, reading and forgetting steps.
--
-- Whoever writes a task's steps first locks its row in `work`. So no step is stored under a token that is no longer the
-- task's, and none outlives its task.

-- Records that locked, running tasks have got further. Their failures so far then no longer count against them.
CREATE FUNCTION advance_tasks(_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE work SET attempt = 1, needs_finish = true, trail = coalesce(trail, '{}') || '{"steps": true}'
    WHERE id = ANY (_ids) AND (attempt > 1 OR (trail ? 'steps') IS NOT TRUE);
END $$;

-- Locks a claim's task, or raises an error if the claim is lost. On one of the library's connections it does not wait.
CREATE FUNCTION lock_claim(_id bigint, _token bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF is_own_transaction() THEN
        PERFORM FROM work WHERE id = _id AND token = _token FOR UPDATE SKIP LOCKED;
        IF NOT FOUND AND EXISTS (SELECT FROM work WHERE id = _id AND token = _token) THEN
            RAISE lock_not_available USING MESSAGE = 'an open transaction has the task locked';
        END IF;
    ELSE
        PERFORM FROM work WHERE id = _id AND token = _token FOR UPDATE;
    END IF;
    IF NOT FOUND THEN
        PERFORM refuse_lost_claim(_id);
    END IF;
END $$;

-- Stores the values of steps that ran for _seconds, without waiting for any lock. The arrays are parallel, and the
-- outcomes are done, lost and locked. A step that is sent again after a lost reply is done.
CREATE FUNCTION store_steps(_ids bigint[], _tokens bigint[], _names text[], _occurrences integer[], _values bytea[], _seconds float8[])
RETURNS text[]
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _now timestamptz := clock();
    _outcomes text[];
    _advanced bigint[];
BEGIN
    WITH given AS MATERIALIZED (
        SELECT *, (SELECT attempt > 1 OR (trail ? 'steps') IS NOT TRUE FROM work WHERE id = g.id AND token = g.token
                   FOR UPDATE SKIP LOCKED) AS must_advance
        FROM (SELECT unnest(_ids) AS id, unnest(_tokens) AS token, unnest(_names) AS name, unnest(_occurrences) AS occurrence,
                     unnest(_values) AS value, unnest(_seconds) AS span) g
    ), stored AS (
        INSERT INTO step (task_id, name, occurrence, kind, started_at, finished_at, value)
        SELECT id, name, occurrence, 'run', _now - seconds(span), _now, value FROM given WHERE must_advance IS NOT NULL
        ON CONFLICT DO NOTHING
    )
    SELECT array_agg(CASE WHEN must_advance IS NOT NULL THEN 'done'
                          ELSE coalesce((SELECT 'locked' FROM work WHERE id = given.id AND token = given.token), 'lost') END),
           array_agg(id) FILTER (WHERE must_advance)
    INTO _outcomes, _advanced FROM given;
    IF _advanced IS NOT NULL THEN
        PERFORM advance_tasks(_advanced);
    END IF;
    RETURN _outcomes;
END $$;

-- Stores one step in the caller's transaction. A lost claim is an error, so that the transaction commits nothing.
CREATE FUNCTION store_step_in(_id bigint, _token bigint, _name text, _occurrence integer, _value bytea, _seconds float8) RETURNS void
LANGUAGE plpgsql {entry} AS $$
BEGIN
    PERFORM lock_claim(_id, _token);
    PERFORM store_steps(ARRAY[_id], ARRAY[_token], ARRAY[_name], ARRAY[_occurrence], ARRAY[_value], ARRAY[_seconds]);
END $$;

-- The steps that a claim's earlier attempts left.
CREATE FUNCTION load_steps(_id bigint, _token bigint)
RETURNS TABLE (name text, occurrence integer, kind text, is_finished boolean, value bytea, child bigint)
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
BEGIN
    PERFORM refuse_lost_claim(_id) WHERE NOT EXISTS (SELECT FROM work WHERE id = _id AND token = _token);
    RETURN QUERY SELECT s.name, s.occurrence, s.kind, s.finished_at IS NOT NULL, s.value, s.child FROM step s WHERE task_id = _id;
END $$;

-- Counts a call of step _name by a process that a claim's holder started, and returns what that process cannot know.
-- `kind` and `value` are NULL unless the step is stored.
CREATE FUNCTION begin_delegated_step(
    _id bigint, _token bigint, _name text,
    OUT occurrence integer, OUT kind text, OUT value bytea, OUT origin bigint,
    OUT created_at timestamptz, OUT steps bigint, OUT bytes bigint,
    OUT is_passed boolean)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _occurrence integer;
BEGIN
    PERFORM lock_claim(_id, _token);
    UPDATE work w SET needs_finish = true, trail = coalesce(trail, '{}') || '{"steps": true}' WHERE id = _id
    RETURNING coalesce((trail -> 'origin')::bigint, id), w.created_at INTO origin, created_at;
    INSERT INTO step_call AS c (task_id, name, token, calls) VALUES (_id, _name, _token, 1)
    ON CONFLICT (task_id, name) DO UPDATE SET token = _token, calls = CASE WHEN c.token = _token THEN c.calls + 1 ELSE 1 END
    RETURNING calls - 1 INTO _occurrence;
    occurrence := _occurrence;
    SELECT s.kind, s.value INTO kind, value FROM step s WHERE task_id = _id AND name = _name AND s.occurrence = _occurrence;
    SELECT count(*), coalesce(sum(octet_length(s.value)), 0), bool_or(name = _name AND s.occurrence > _occurrence) IS TRUE
    INTO steps, bytes, is_passed FROM step s WHERE task_id = _id;
END $$;

-- Deletes the steps of a locked task, and returns true.
CREATE FUNCTION forget_steps(_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    WITH calls AS (DELETE FROM step_call WHERE task_id = _id) DELETE FROM step WHERE task_id = _id;
    RETURN true;
END $$;

-- Gives the new task _id the steps of _predecessor, if that is dead, and what their keys are made from.
CREATE FUNCTION inherit_steps(_id bigint, _predecessor bigint) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _dead record;
BEGIN
    SELECT created_at, coalesce((trail -> 'origin')::bigint, id) AS origin INTO _dead FROM finished
    WHERE id = _predecessor AND (state = 'dead' AND trail ? 'steps') IS TRUE FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE step SET task_id = _id WHERE task_id = _predecessor;
        UPDATE work
        SET needs_finish = true, created_at = _dead.created_at, trail = jsonb_build_object('steps', true, 'origin', _dead.origin)
        WHERE id = _id;
    END IF;
END $$;

-- A stored task's steps for an operator, with at most _bytes of each value.
CREATE FUNCTION list_steps(_id bigint, _bytes integer)
RETURNS TABLE (name text, occurrence integer, kind text, started_at timestamptz, finished_at timestamptz, deadline timestamptz,
               promise text, value bytea, value_size integer)
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
BEGIN
    RETURN QUERY
    SELECT readable(s.name), s.occurrence, s.kind, s.started_at, s.finished_at, CASE WHEN s.kind <> 'join' THEN s.deadline END,
           CASE WHEN s.kind = 'wait' THEN readable(s.promise) END, substr(s.value, 1, _bytes), octet_length(s.value)
    FROM step s WHERE task_id = _id AND EXISTS (
        -- A task that is cancelled or done waits for nothing.
        SELECT FROM tasks t WHERE id = _id AND (s.finished_at IS NOT NULL OR t.state NOT IN ('cancelled', 'done')))
    ORDER BY s.started_at, s.finished_at;
END $$;

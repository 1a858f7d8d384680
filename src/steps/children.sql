-- Children: the tasks and groups that steps start. A child's end resolves a promise, which lasts as long as its parent's steps.
-- The value is a word for how it ended, a newline, and the details. steps/children.rs reads it.

CREATE FUNCTION has_parent(_child bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM step WHERE child = _child);
END $$;

-- Stores the step that started _child, which this statement has just added. Every error undoes that too, including
-- the unique violation of a statement that is sent again after a lost reply. _noun is task or group.
CREATE FUNCTION store_spawn(_id bigint, _token bigint, _name text, _occurrence integer, _noun text, _child bigint) RETURNS bigint
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _now timestamptz := clock();
BEGIN
    PERFORM lock_claim(_id, _token);
    INSERT INTO step (task_id, name, occurrence, kind, started_at, finished_at, child, value)
    VALUES (_id, _name, _occurrence, 'spawn', _now, _now, _child, convert_to(_noun || ' ' || _child, 'UTF8'));
    UPDATE work SET needs_finish = true, trail = jsonb_build_object('parent', _id) WHERE id = _child;
    PERFORM advance_tasks(ARRAY[_id]);
    RETURN _child;
END $$;

-- A child that is retried after its death ends twice, and its parent keeps the first ending.
CREATE FUNCTION end_child(_child bigint, _ending text, _details bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO promise (name, child, value, resolved_at, expires_at, upkeep_at)
    SELECT 'pgwake:child:' || _child, _child, convert_to(_ending || E'\n', 'UTF8') || coalesce(_details, ''),
           clock(), 'infinity', '-infinity'
    WHERE NOT EXISTS (SELECT FROM promise WHERE name = 'pgwake:child:' || _child)
    ON CONFLICT DO NOTHING;
END $$;

-- What end_tasks does for a task that has steps or a parent. It returns true.
CREATE FUNCTION end_steps(_id bigint, _trail jsonb, _is_kept boolean, _state text, _result bytea, _error text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF _trail ? 'parent' THEN
        PERFORM end_child(_id, CASE WHEN _state IN ('done', 'dead') THEN _state ELSE 'cancelled' END,
                          CASE _state WHEN 'done' THEN _result WHEN 'dead' THEN convert_to(readable(_error), 'UTF8') END);
    END IF;
    RETURN CASE WHEN _trail ? 'steps' AND NOT _is_kept THEN forget_steps(_id) ELSE true END;
END $$;

-- Tells the parent of a group that has just finished, if it has one. The details are each result's task id, length and bytes.
CREATE FUNCTION end_child_group(_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_parent(_id) THEN
        RETURN;
    ELSIF (SELECT sum(12 + octet_length(result)) FROM group_result WHERE group_id = _id) > 67108864 THEN
        PERFORM end_child(_id, 'too large', NULL);
    ELSE
        PERFORM end_child(_id, (SELECT CASE WHEN succeeded THEN 'succeeded' ELSE 'failed' END FROM groups WHERE id = _id),
                          (SELECT string_agg(int8send(task_id) || int4send(octet_length(result)) || result, '' ORDER BY task_id)
                           FROM group_result WHERE group_id = _id));
    END IF;
END $$;

-- Followers: the tasks that are held until a group has finished.

-- Those of the groups that have a member which still follows a group.
CREATE FUNCTION waiting_groups(_ids bigint[]) RETURNS SETOF bigint
LANGUAGE sql STABLE AS $$
    SELECT id FROM unnest(_ids) id, LATERAL (
        SELECT FROM group_follower WHERE member_of = id AND task_id > 0 ORDER BY require_success LIMIT 1) f
$$;

-- Raises an error if group _id waiting for the groups _waits_for closes a cycle. One must come back through a group that
-- itself waits. Without that test, linking a chain from its tail would walk the whole chain for each link.
CREATE FUNCTION check_cycle(_id bigint, _waits_for bigint[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM refuse_group(_id, format('cannot have a member that follows group %s: that would be a cycle, which never finishes', id)) FROM (
        WITH RECURSIVE waiting (id) AS (
            SELECT _id WHERE EXISTS (SELECT FROM waiting_groups(_waits_for))
            UNION
            SELECT f.member_of FROM waiting w, LATERAL (
                SELECT member_of FROM group_follower WHERE group_id = w.id AND member_of IS NOT NULL OFFSET 0) f
        )
        SELECT id FROM waiting WHERE id = ANY (_waits_for) LIMIT 1) culprit;
END $$;

-- Two transactions may each add half of a cycle. So those that link groups commit one at a time, and
-- check their links again if another has committed since they were first checked.
CREATE FUNCTION recheck_cycles(_changes group_change[]) RETURNS void
LANGUAGE sql STRICT AS $$
    INSERT INTO group_graph AS g (version) VALUES (1) ON CONFLICT (id) DO UPDATE SET version = g.version + 1;
    SELECT count(check_cycle(group_id, waits_for)) FROM unnest(_changes)
    WHERE graph_version <> (SELECT version - 1 FROM group_graph WHERE id)
$$;

-- Releases the followers of a finished group, or cancels those that require a success which can no longer come. While
-- only dead members stand in its way they go on waiting, since a retry may yet make every member done.
--
-- Returns false if it left some because another transaction has them locked. The last member's ack must not wait for
-- that transaction, so upkeep releases them later.
CREATE FUNCTION release_followers(_id bigint) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
DECLARE
    _group record;
    _due bigint[];
    _locked bigint[];
    _taken record;
BEGIN
    IF NOT EXISTS (SELECT FROM group_follower WHERE group_id = _id) THEN
        RETURN true;
    END IF;
    SELECT succeeded, cancelled_at IS NOT NULL OR cancelled + expired + purged > 0 AS is_lost INTO _group FROM groups WHERE id = _id;
    _due := ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id AND (_group.succeeded OR _group.is_lost OR NOT require_success)
                  ORDER BY task_id);
    BEGIN
        _locked := lock_tasks(_due, _waits => true);
    EXCEPTION WHEN lock_not_available THEN
        _locked := lock_tasks(_due, _waits => false);
    END;
    WITH taken AS (DELETE FROM group_follower WHERE task_id = ANY (_locked)
                   RETURNING task_id, require_success AND NOT _group.succeeded AS fails)
    SELECT array_agg(task_id) FILTER (WHERE fails) AS cancelled, array_agg(task_id ORDER BY task_id) FILTER (WHERE NOT fails) AS released
    INTO _taken FROM taken;
    PERFORM end_tasks(_taken.cancelled, 'cancelled', format('group %s did not succeed', _id)) WHERE _taken.cancelled IS NOT NULL;
    PERFORM requeue_tasks(_taken.released, NULL) WHERE _taken.released IS NOT NULL;
    INSERT INTO group_former_follower SELECT _id, unnest(_taken.released || _taken.cancelled) ON CONFLICT DO NOTHING;
    RETURN NOT EXISTS (SELECT FROM group_follower WHERE task_id = ANY (_due));
END $$;

-- The followers that only a retry can release: those of a group that has finished with dead members, and those of
-- every group in which one of them is a member.
CREATE FUNCTION stuck_followers() RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE followed (id) AS (
            (SELECT group_id FROM group_follower WHERE group_id > 0 ORDER BY group_id LIMIT 1)
            UNION ALL
            SELECT (SELECT group_id FROM group_follower WHERE group_id > followed.id ORDER BY group_id LIMIT 1)
            FROM followed WHERE id IS NOT NULL
        ), stuck (task_id, member_of) AS (
            SELECT f.* FROM followed, LATERAL (
                SELECT task_id, member_of FROM group_follower WHERE group_id = followed.id AND require_success OFFSET 0) f
            WHERE (SELECT sum(dead) > 0 AND max(finished_at) IS NOT NULL FROM group_counter WHERE group_id = followed.id)
            UNION
            SELECT f.* FROM stuck, LATERAL (SELECT task_id, member_of FROM group_follower WHERE group_id = stuck.member_of OFFSET 0) f
        )
        SELECT task_id FROM stuck);
END $$;

-- The given groups. One has waiting members if a member still follows a group. It is stuck if it is closed and has only
-- stuck followers left, so that it cannot finish until another group is retried.
CREATE FUNCTION read_groups(_ids bigint[]) RETURNS TABLE (info groups, has_waiting_members boolean, is_stuck boolean)
LANGUAGE sql STABLE {bounded_entry} AS $$
    WITH stuck AS MATERIALIZED (SELECT (SELECT member_of FROM group_follower WHERE task_id = id), count(*)
                                FROM unnest(stuck_followers()) id GROUP BY 1)
    SELECT g, waits, (waits AND closed_at IS NOT NULL AND (id, unfinished) IN (TABLE stuck)) IS TRUE
    FROM groups g, LATERAL (SELECT EXISTS (SELECT FROM waiting_groups(ARRAY[g.id])) AS waits OFFSET 0) w WHERE id = ANY (_ids)
$$;

-- Followers: the tasks that wait for a group. They are held back by a due time of infinity.

-- Raises an error if group _id waiting for the groups _waits_for closes a cycle.
CREATE OR REPLACE FUNCTION check_cycle(_id bigint, _waits_for bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _culprit bigint;
BEGIN
    WITH RECURSIVE waiting (id) AS (
        SELECT _id
        UNION
        SELECT f.member_of FROM waiting w, LATERAL (
            SELECT member_of FROM group_follower WHERE group_id = w.id AND member_of IS NOT NULL OFFSET 0) f
    )
    SELECT id INTO _culprit FROM waiting WHERE id = ANY (_waits_for) LIMIT 1;
    IF FOUND THEN
        PERFORM refuse_group(_id, format(
            'cannot have a member that follows group %s: that would be a cycle, which never finishes', _culprit));
    END IF;
END $$;

-- Two transactions may each add half of a cycle. So those that link groups commit one at a time, and
-- check their links again if another has committed since they were first checked.
CREATE OR REPLACE FUNCTION recheck_cycles(_changes group_change[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _version bigint;
BEGIN
    UPDATE group_graph SET version = version + 1 WHERE version >= 0 RETURNING version - 1 INTO _version;
    PERFORM check_cycle(group_id, waits_for) FROM unnest(_changes) WHERE graph_version <> _version;
END $$;

-- Releases those followers of a finished group that it can lock, or cancels those that required a success
-- which did not come. Returns whether none is left.
CREATE OR REPLACE FUNCTION release_lockable_followers(_id bigint, _wait boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _failed boolean := (SELECT NOT succeeded FROM groups WHERE id = _id);
    _reason text := format('group %s did not succeed', _id);
    _followers bigint[] := ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id ORDER BY task_id);
    _locked bigint[];
    _cancelled bigint[];
    _key record;
BEGIN
    IF _wait THEN
        PERFORM FROM work WHERE id = ANY (_followers) AND NOT keyed FOR UPDATE;
    END IF;
    _locked := ARRAY(SELECT id FROM work WHERE id = ANY (_followers) AND NOT keyed FOR UPDATE SKIP LOCKED);
    WITH taken AS (DELETE FROM group_follower WHERE task_id = ANY (_locked) RETURNING task_id, require_success)
    SELECT array_agg(task_id) FILTER (WHERE require_success AND _failed) INTO _cancelled FROM taken;
    PERFORM finish_tasks(_cancelled, 'cancelled', _reason, NULL) WHERE _cancelled IS NOT NULL;
    WITH released AS (
        UPDATE work SET due_at = greatest(first_due_at, _now), first_due_at = NULL WHERE id = ANY (_locked) RETURNING queue
    )
    SELECT count(notify(work_topic(queue, false))) INTO _key FROM (SELECT DISTINCT queue FROM released) queues;

    FOR _key IN
        SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_followers) GROUP BY queue, key ORDER BY queue, key
    LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, _wait);
        WITH taken AS (DELETE FROM group_follower WHERE task_id = ANY (_key.ids) RETURNING task_id, require_success)
        SELECT array_agg(task_id) FILTER (WHERE require_success AND _failed) INTO _cancelled FROM taken;
        -- The marker covers the messages if the key has a holder whose snapshot is too old to see them.
        WITH released AS (
            UPDATE message SET due_at = greatest(held_due_at, _now), first_due_at = greatest(held_due_at, _now), held_due_at = NULL
            WHERE id = ANY (_key.ids) RETURNING due_at, priority, tenant
        )
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant)
        SELECT id, id, _key.queue, true, _key.key, due_at, _now, priority, tenant
        FROM (SELECT nextval('task_id') AS id, min(due_at) AS due_at, priority, tenant FROM released GROUP BY priority, tenant) marker;
        -- This also moves a key that nobody holds to where its first message now belongs.
        PERFORM remove_messages(_key.queue, _key.key, coalesce(_cancelled, '{}'), 'cancelled', _reason);
    END LOOP;
    RETURN NOT EXISTS (SELECT FROM group_follower WHERE group_id = _id);
END $$;

-- Releases the followers of a finished group, and returns whether none is left. It waits only briefly for
-- one that another transaction has locked, because the last member's ack must not depend on that
-- transaction. Maintenance releases what is left.
CREATE OR REPLACE FUNCTION release_followers(_id bigint) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM group_follower WHERE group_id = _id) OR release_lockable_followers(_id, false) THEN
        RETURN true;
    END IF;
    BEGIN
        RETURN release_lockable_followers(_id, true);
    EXCEPTION WHEN lock_not_available THEN
        RETURN false;
    END;
END $$;

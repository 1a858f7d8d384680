-- Opening, joining, closing, cancelling and reading groups. What producers call has its owner's rights,
-- because they may only insert.

-- Public: every group, with its counts.
CREATE OR REPLACE VIEW groups AS
SELECT g.id, g.name,
       CASE WHEN c.finished_at IS NOT NULL THEN 'finished' WHEN g.closed_at IS NOT NULL THEN 'closed' ELSE 'open' END AS state,
       c.unfinished + c.done + c.failed AS members, c.unfinished, c.done, c.dead, c.cancelled, c.expired, c.purged,
       (SELECT count(*) FROM group_follower f WHERE f.group_id = g.id) AS followers,
       CASE WHEN c.finished_at IS NOT NULL THEN c.failed = 0 AND g.cancelled_at IS NULL END AS succeeded,
       greatest(statement_timestamp() - g.created_at, '0') AS age,
       g.created_at, g.closed_at, g.cancelled_at, c.finished_at, g.keep
FROM task_group g, LATERAL (
    SELECT sum(unfinished)::bigint AS unfinished, sum(done)::bigint AS done, sum(dead)::bigint AS dead,
           sum(cancelled)::bigint AS cancelled, sum(expired)::bigint AS expired, sum(purged)::bigint AS purged,
           sum(dead + cancelled + expired + purged)::bigint AS failed, max(finished_at) AS finished_at
    FROM group_counter WHERE group_id = g.id) c;

-- Creates groups whose ids were drawn from task_id. The arrays are parallel. The transaction that creates
-- a closed group may add members to it.
CREATE OR REPLACE FUNCTION create_groups(_new_groups bigint[], _group_names text[], _group_keeps float8[], _groups_closed boolean[])
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    INSERT INTO task_group (id, name, keep, created_at, closed_at)
    SELECT id, name, coalesce(seconds(keep), '7 days'), _now, CASE WHEN closed THEN _now END
    FROM unnest(_new_groups, _group_names, _group_keeps, _groups_closed) g (id, name, keep, closed);
    INSERT INTO group_counter (group_id, slot) SELECT id, slot FROM unnest(_new_groups) id, generate_series(0, 7) slot;
    PERFORM defer_group_changes();
    INSERT INTO group_change (group_id, may_add)
    SELECT id, true FROM unnest(_new_groups, _groups_closed) g (id, closed) WHERE closed;
END $$;

CREATE OR REPLACE FUNCTION next_group_id() RETURNS bigint
LANGUAGE sql
RETURN nextval('task_id');

-- Public: opens a group and returns its id. Once the group has finished, it is kept for `keep`.
CREATE OR REPLACE FUNCTION open_group(name text DEFAULT NULL, keep interval DEFAULT NULL) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _id bigint := next_group_id();
    _problem text := coalesce(name_problem('name', name), CASE WHEN keep <= '0' THEN 'keep must be longer than zero' END);
BEGIN
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    PERFORM create_groups(ARRAY[_id], ARRAY[name], ARRAY[date_part('epoch', bounded(keep))], ARRAY[false]);
    RETURN _id;
END $$;

CREATE OR REPLACE FUNCTION refuse_unknown_group(_id bigint) RETURNS void
LANGUAGE sql
BEGIN ATOMIC SELECT refuse_group(_id, 'does not exist: the id is wrong, or the group finished and was cleaned up'); END;

-- Public: closes a group, after waiting for the transactions that are adding members to it. False means
-- that it was closed already.
CREATE OR REPLACE FUNCTION close_group(id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT {index_plans} AS $$
DECLARE
    _id bigint := id;
BEGIN
    PERFORM FROM task_group g WHERE g.id = _id AND closed_at IS NULL FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM refuse_unknown_group(_id) WHERE NOT EXISTS (SELECT FROM task_group g WHERE g.id = _id);
        RETURN false;
    END IF;
    UPDATE task_group g SET closed_at = clock_timestamp() WHERE g.id = _id;
    PERFORM defer_group_changes();
    INSERT INTO group_change (group_id) VALUES (_id);
    RETURN true;
END $$;

-- The same on one of the library's connections, which a producer's open transaction must not tie up.
CREATE OR REPLACE FUNCTION try_close_group(_id bigint) RETURNS boolean
LANGUAGE sql SET lock_timeout = '200ms'
RETURN close_group(_id);

-- Whether a member of the group may be running. Leases are not indexed, so this reads at most 1,000 tasks
-- and as many messages, and says yes if there are more.
CREATE OR REPLACE FUNCTION may_have_running_member(_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM (SELECT token, row_number() OVER (ORDER BY id) AS n FROM work WHERE group_id = _id) w
                   WHERE token IS NOT NULL OR n > 1000)
        OR EXISTS (SELECT FROM (SELECT queue, key, id, row_number() OVER (ORDER BY id) AS n FROM message WHERE group_id = _id) m
                   WHERE n > 1000 OR message_lease(queue, key, id) IS NOT NULL);
END $$;

-- Raises an error unless this transaction may add members to the group. Returns whether it is closed.
-- An enqueue does not say who sends it, so a closed group accepts anyone's while a member is running.
CREATE OR REPLACE FUNCTION admit_members(_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _group task_group;
BEGIN
    -- Only close_group waits for this lock.
    PERFORM FROM task_group WHERE id = _id AND closed_at IS NULL FOR KEY SHARE;
    IF FOUND THEN
        RETURN false;
    END IF;
    SELECT * INTO _group FROM task_group WHERE id = _id;
    IF NOT FOUND THEN
        PERFORM refuse_unknown_group(_id);
    ELSIF _group.cancelled_at IS NOT NULL THEN
        PERFORM refuse_group(_id, 'was cancelled, so it takes no more members');
    ELSIF NOT EXISTS (SELECT FROM group_change WHERE xact = pg_current_xact_id() AND group_id = _id AND may_add)
        AND NOT may_have_running_member(_id)
    THEN
        PERFORM refuse_group(_id, 'is closed, so only a running member can add to it');
    END IF;
    RETURN true;
END $$;

-- Records tasks that are about to be inserted as members and followers. The arrays are parallel.
CREATE OR REPLACE FUNCTION join_groups(_ids bigint[], _groups bigint[], _after_groups bigint[], _require_success boolean[])
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT {index_plans} AS $$
DECLARE
    _group record;
    _graph_version bigint;
BEGIN
    PERFORM defer_group_changes();
    FOR _group IN SELECT id, count(*) AS followers FROM unnest(_after_groups) id WHERE id IS NOT NULL GROUP BY id LOOP
        PERFORM refuse_unknown_group(_group.id) WHERE NOT EXISTS (SELECT FROM task_group WHERE id = _group.id);
        INSERT INTO group_change (group_id, followers) VALUES (_group.id, _group.followers);
    END LOOP;
    IF FOUND THEN
        INSERT INTO group_follower (task_id, group_id, member_of, require_success)
        SELECT id, after_group, group_id, require_success IS TRUE
        FROM unnest(_ids, _groups, _after_groups, _require_success) t (id, group_id, after_group, require_success)
        WHERE after_group IS NOT NULL;
    END IF;

    FOR _group IN
        SELECT id, count(*) AS added, array_agg(DISTINCT after_group) FILTER (WHERE after_group IS NOT NULL) AS waits_for
        FROM unnest(_groups, _after_groups) t (id, after_group) WHERE id IS NOT NULL GROUP BY id ORDER BY id
    LOOP
        _graph_version := NULL;
        IF _group.waits_for IS NOT NULL THEN
            SELECT version INTO _graph_version FROM group_graph;
            PERFORM check_cycle(_group.id, _group.waits_for);
        END IF;
        INSERT INTO group_change (group_id, added, may_add, waits_for, graph_version)
        VALUES (_group.id, _group.added, admit_members(_group.id), _group.waits_for, _graph_version);
    END LOOP;
END $$;

-- Closes a group to everyone. Once this has committed, cancel_members finds every member.
CREATE OR REPLACE FUNCTION begin_group_cancel(_id bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _state text := (SELECT state FROM groups WHERE id = _id);
BEGIN
    PERFORM refuse_unknown_group(_id) WHERE _state IS NULL;
    IF _state = 'finished' THEN
        RETURN;
    END IF;
    UPDATE task_group SET closed_at = coalesce(closed_at, _now), cancelled_at = coalesce(cancelled_at, _now) WHERE id = _id;
    INSERT INTO group_change (group_id, cancels) VALUES (_id, true);
END $$;

-- The ids of up to _limit of a group's tasks, in order, from after _after. _kind is unfinished, dead,
-- failed (dead or cancelled) or followers.
CREATE OR REPLACE FUNCTION group_tasks(_id bigint, _kind text, _after bigint, _limit integer) RETURNS bigint[]
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    IF _kind = 'followers' THEN
        RETURN ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id AND task_id > _after ORDER BY task_id LIMIT _limit);
    ELSIF _kind = 'unfinished' THEN
        RETURN ARRAY((SELECT id FROM work WHERE group_id = _id AND id > _after ORDER BY id LIMIT _limit)
                     UNION ALL (SELECT id FROM message WHERE group_id = _id AND id > _after ORDER BY id LIMIT _limit)
                     ORDER BY id LIMIT _limit);
    END IF;
    RETURN ARRAY(
        SELECT f.id FROM unnest(CASE WHEN _kind = 'dead' THEN '{dead}' ELSE '{dead, cancelled}' END::text[]) s (state), LATERAL (
            SELECT id FROM finished
            WHERE group_id = _id AND state = s.state COLLATE "C" AND id > _after
              AND (expires_at IS NULL OR expires_at > statement_timestamp())
            ORDER BY id LIMIT _limit) f
        ORDER BY f.id LIMIT _limit);
END $$;

-- Cancels those of the given members that are unfinished, and returns how many. It fails if another
-- transaction keeps one locked.
CREATE OR REPLACE FUNCTION cancel_members(_ids bigint[]) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '200ms' AS $$
DECLARE
    _tasks record;
    _key record;
    _messages bigint[];
    _count bigint;
BEGIN
    SELECT array_agg(id) AS ids, count(*) AS tasks, bool_or(token IS NOT NULL) AS any_running INTO _tasks
    FROM (SELECT id, token FROM work WHERE id = ANY (_ids) AND NOT keyed FOR UPDATE) locked;
    PERFORM finish_tasks(_tasks.ids, 'cancelled', NULL, NULL) WHERE _tasks.tasks > 0;
    PERFORM notify('revoked') WHERE _tasks.any_running;
    _count := _tasks.tasks;

    FOR _key IN
        SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key ORDER BY queue, key
    LOOP
        PERFORM lock_key(_key.queue, _key.key, true);
        _messages := ARRAY(SELECT id FROM message WHERE id = ANY (_key.ids));
        PERFORM remove_messages(_key.queue, _key.key, _messages, 'cancelled', NULL);
        _count := _count + cardinality(_messages);
    END LOOP;
    RETURN _count;
END $$;

-- The ids of up to _limit groups from before _before, the newest first.
CREATE OR REPLACE FUNCTION group_page(_before bigint, _limit integer, _only_unfinished boolean) RETURNS bigint[]
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    IF _only_unfinished THEN
        RETURN ARRAY(SELECT group_id FROM group_counter WHERE slot = 0 AND finished_at IS NULL AND group_id < _before
                     ORDER BY group_id DESC LIMIT _limit);
    END IF;
    RETURN ARRAY(SELECT id FROM task_group WHERE id < _before ORDER BY id DESC LIMIT _limit);
END $$;

CREATE OR REPLACE FUNCTION read_groups(_ids bigint[]) RETURNS SETOF groups
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY SELECT * FROM groups WHERE id = ANY (_ids) ORDER BY id DESC;
END $$;

-- Upkeep for up to _limit finished groups: it releases followers that were locked when the group finished,
-- and deletes the groups that have been kept long enough. Returns when it is next needed.
CREATE OR REPLACE FUNCTION maintain_groups(_limit integer) RETURNS timestamptz
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT {index_plans} AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    -- Whatever changes a finished group locks its first counter before the others.
    _due bigint[] := ARRAY(
        SELECT group_id FROM group_counter WHERE upkeep_at <= _now ORDER BY upkeep_at LIMIT _limit FOR UPDATE SKIP LOCKED);
    _outdated bigint[];
BEGIN
    IF _due = '{}' THEN
        RETURN (SELECT upkeep_at FROM group_counter WHERE upkeep_at > _now ORDER BY upkeep_at LIMIT 1);
    END IF;
    _outdated := ARRAY(
        SELECT id FROM task_group g
        WHERE id = ANY (_due) AND (SELECT true FROM group_follower WHERE group_id = g.id LIMIT 1) IS NULL
          AND (SELECT finished_at FROM group_counter WHERE group_id = g.id AND slot = 0) + keep <= _now
        FOR UPDATE SKIP LOCKED);
    DELETE FROM group_counter WHERE group_id = ANY (_outdated);
    DELETE FROM task_group WHERE id = ANY (_outdated);
    INSERT INTO group_change (group_id) SELECT unnest(_due) EXCEPT SELECT unnest(_outdated);
    RETURN CASE WHEN cardinality(_outdated) = _limit THEN _now ELSE _now + interval '1 second' END;
END $$;

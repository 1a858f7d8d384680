-- Opening, joining, closing, cancelling and reading groups. What producers call has its owner's rights.

-- Public: every group, with its counts.
CREATE OR REPLACE VIEW groups AS
SELECT g.id, g.name,
       CASE WHEN c.finished_at IS NOT NULL THEN 'finished' WHEN g.closed_at IS NOT NULL THEN 'closed' ELSE 'open' END AS state,
       c.unfinished + c.done + c.failed AS members, c.unfinished, c.done, c.dead, c.cancelled, c.expired, c.purged,
       (SELECT count(*) FROM group_follower f WHERE f.group_id = g.id) AS followers,
       CASE WHEN c.finished_at IS NOT NULL THEN c.failed = 0 AND g.cancelled_at IS NULL END AS succeeded,
       greatest(statement_clock() - g.created_at, '0') AS age,
       g.created_at, g.closed_at, g.cancelled_at, c.finished_at, g.keep
FROM task_group g, LATERAL (
    SELECT sum(unfinished)::bigint AS unfinished, sum(done)::bigint AS done, sum(dead)::bigint AS dead,
           sum(cancelled)::bigint AS cancelled, sum(expired)::bigint AS expired, sum(purged)::bigint AS purged,
           sum(dead + cancelled + expired + purged)::bigint AS failed, max(finished_at) AS finished_at
    FROM group_counter WHERE group_id = g.id) c;

-- Public: creates a group whose id came from next_group_id, and returns that. A call that is sent again is therefore refused
-- as a duplicate. The transaction that creates a closed group may add members.
CREATE OR REPLACE FUNCTION create_group(_id bigint, _name text, _keep float8, _is_closed boolean) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    PERFORM refuse(coalesce(name_problem('name', _name), CASE WHEN _keep <= 0 THEN 'keep must be longer than zero' END));
    INSERT INTO task_group (id, name, keep, created_at, closed_at)
    VALUES (_id, _name, coalesce(bounded(_keep), '7 days'), _now, CASE WHEN _is_closed THEN _now END);
    INSERT INTO group_counter (group_id, slot) SELECT _id, generate_series(0, 7);
    INSERT INTO group_change (group_id, may_add) SELECT _id, true WHERE _is_closed;
    RETURN _id;
END $$;

-- Public: an id for create_group.
CREATE OR REPLACE FUNCTION next_group_id() RETURNS bigint SECURITY DEFINER
RETURN nextval('task_id');

-- Public: opens a group and returns its id. Once the group has finished, it is kept for `keep`.
CREATE OR REPLACE FUNCTION open_group(name text DEFAULT NULL, keep interval DEFAULT NULL) RETURNS bigint
RETURN create_group(next_group_id(), name, date_part('epoch', keep), _is_closed => false);

CREATE FUNCTION existing_group(_id bigint, OUT found_group task_group)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO found_group FROM task_group WHERE id = _id;
    PERFORM refuse_group(_id, 'does not exist: the id is wrong, or the group finished and was cleaned up') WHERE NOT FOUND;
END $$;

-- Public: closes a group, after waiting for the transactions that are adding members to it. False means
-- that it was closed already.
CREATE OR REPLACE FUNCTION close_group(id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER {entry} AS $$
BEGIN
    PERFORM existing_group(id);
    UPDATE task_group g SET closed_at = clock()
    WHERE g.id = (SELECT o.id FROM task_group o WHERE o.id = close_group.id AND closed_at IS NULL FOR UPDATE);
    INSERT INTO group_change (group_id) SELECT id WHERE FOUND;
    RETURN FOUND;
END $$;

-- Public: the same on a shared connection, which a producer's open transaction must not tie up.
CREATE OR REPLACE FUNCTION close_group_or_give_up(_id bigint) RETURNS boolean
BEGIN ATOMIC
    SELECT begin_own_transaction() || set_config('lock_timeout', '200ms', true);
    SELECT close_group(_id);
END;

-- Raises an error unless this transaction may add members to the group. Returns whether it is closed.
-- An enqueue does not say who sends it, so a closed group accepts anyone's while a member is running.
CREATE FUNCTION admit_members(_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- Only close_group waits for this lock.
    PERFORM FROM task_group WHERE id = _id AND closed_at IS NULL FOR KEY SHARE;
    IF FOUND THEN
        RETURN false;
    ELSIF (existing_group(_id)).cancelled_at IS NOT NULL THEN
        PERFORM refuse_group(_id, 'was cancelled, so it takes no more members');
    ELSIF NOT EXISTS (SELECT FROM group_change WHERE xact = pg_current_xact_id() AND group_id = _id AND may_add)
        -- Leases are not indexed, so this reads at most 1,000 members, and takes one to be running if there are more.
        AND NOT EXISTS (SELECT FROM (SELECT token, row_number() OVER (ORDER BY id) AS n FROM work WHERE group_id = _id) w
                        WHERE token IS NOT NULL OR n > 1000)
    THEN
        PERFORM refuse_group(_id, 'is closed, so only a running member can add to it');
    END IF;
    RETURN true;
END $$;

-- Records tasks that are about to be inserted as members and followers. It links one group at a time, or the check of each
-- link in a chain would walk all the later ones.
CREATE FUNCTION join_groups(_tasks new_task[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _group record;
BEGIN
    FOR _group IN
        SELECT group_id AS id, count(*) AS added, array_agg(DISTINCT after) FILTER (WHERE after IS NOT NULL) AS waits_for,
               array_agg(ROW(id, after, group_id, (options ->> 'require_success')::boolean IS NOT FALSE)::group_follower)
                   FILTER (WHERE after IS NOT NULL) AS followers,
               CASE WHEN group_id IS NOT NULL AND count(after) > 0
                        THEN coalesce((SELECT version FROM group_graph WHERE id), 0) END AS graph_version
        FROM unnest(_tasks), CAST(options ->> 'after_group' AS bigint) after GROUP BY group_id ORDER BY group_id
    LOOP
        IF _group.followers IS NOT NULL THEN
            INSERT INTO group_follower SELECT * FROM unnest(_group.followers);
            INSERT INTO group_change (group_id, followers)
            SELECT (existing_group(group_id)).id, count(*) FROM unnest(_group.followers) GROUP BY group_id;
            PERFORM check_cycle(_group.id, _group.waits_for);
        END IF;
        INSERT INTO group_change (group_id, added, may_add, waits_for, graph_version)
        SELECT _group.id, _group.added, admit_members(_group.id), _group.waits_for, _group.graph_version WHERE _group.id IS NOT NULL;
    END LOOP;
END $$;

-- Closes a group to everyone, unless it has succeeded. Once this has committed, a listing finds every member.
CREATE FUNCTION mark_group_cancelled(_id bigint) RETURNS void {entry}
BEGIN ATOMIC
    SELECT begin_own_transaction(), existing_group(_id);
    UPDATE task_group SET closed_at = coalesce(closed_at, clock()), cancelled_at = coalesce(cancelled_at, clock())
    WHERE id = _id AND (SELECT succeeded FROM groups WHERE id = _id) IS NOT TRUE;
    INSERT INTO group_change (group_id, cancels) VALUES (_id, true);
END;

-- The ids of up to _limit of a group's tasks, in order, from after _after. _kind is unfinished, dead,
-- failed (dead or cancelled), followers or former_followers.
CREATE FUNCTION group_tasks(_id bigint, _kind text, _after bigint, _limit integer) RETURNS bigint[] STABLE {bounded_entry}
RETURN CASE _kind
    WHEN 'followers' THEN ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id AND task_id > _after ORDER BY task_id LIMIT _limit)
    WHEN 'former_followers' THEN ARRAY(
        SELECT task_id FROM group_former_follower WHERE group_id = _id AND task_id > _after ORDER BY task_id LIMIT _limit)
    WHEN 'unfinished' THEN ARRAY(SELECT id FROM work WHERE group_id = _id AND id > _after ORDER BY id LIMIT _limit)
    ELSE ARRAY(
        SELECT f.id FROM unnest(CASE WHEN _kind = 'dead' THEN '{dead}' ELSE '{dead, cancelled}' END::text[]) s (state), LATERAL (
            SELECT id FROM finished
            WHERE group_id = _id AND state = s.state COLLATE "C" AND id > _after AND (delete_at IS NULL OR delete_at > statement_clock())
            ORDER BY id LIMIT _limit) f
        ORDER BY f.id LIMIT _limit) END;

-- The results of up to _limit done members, in order, from after _after. It stops once it has 64 MiB.
CREATE FUNCTION group_results(_id bigint, _after bigint, _limit integer) RETURNS TABLE (task_id bigint, result bytea)
LANGUAGE sql STABLE {bounded_entry} AS $$
    SELECT existing_group(_id);
    SELECT task_id, result FROM (SELECT *, sum(octet_length(result)) OVER (ORDER BY task_id) - octet_length(result) AS bytes_before
                                 FROM group_result WHERE group_id = _id AND task_id > _after ORDER BY task_id LIMIT _limit) r
    WHERE bytes_before < 67108864
$$;

-- The ids of up to _limit groups from before _before, the newest first.
CREATE FUNCTION group_page(_before bigint, _limit integer, _only_unfinished boolean) RETURNS bigint[] STABLE {bounded_entry}
RETURN CASE WHEN _only_unfinished
    THEN ARRAY(SELECT group_id FROM group_counter WHERE slot = 0 AND finished_at IS NULL AND group_id < _before
               ORDER BY group_id DESC LIMIT _limit)
    ELSE ARRAY(SELECT id FROM task_group WHERE id < _before ORDER BY id DESC LIMIT _limit) END;

-- Upkeep for up to _limit finished groups: it releases followers that were locked when the group finished,
-- and deletes the groups that have been kept long enough. Returns when it is next needed.
CREATE FUNCTION maintain_groups(_limit integer, _now timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    -- Whatever changes a finished group locks its first counter before the others.
    _due bigint[] := ARRAY(
        SELECT group_id FROM group_counter WHERE upkeep_at <= _now ORDER BY upkeep_at LIMIT _limit FOR UPDATE SKIP LOCKED);
    _outdated bigint[];
BEGIN
    IF _due = '{}' THEN
        RETURN (SELECT revisit_at(upkeep_at, _now) FROM group_counter WHERE upkeep_at IS NOT NULL ORDER BY upkeep_at LIMIT 1);
    END IF;
    _outdated := ARRAY(
        SELECT id FROM task_group g
        WHERE id = ANY (_due) AND (SELECT true FROM group_follower WHERE group_id = g.id LIMIT 1) IS NULL
          AND (SELECT finished_at FROM group_counter WHERE group_id = g.id AND slot = 0) + keep <= _now
        FOR UPDATE SKIP LOCKED);
    DELETE FROM group_counter WHERE group_id = ANY (_outdated);
    DELETE FROM group_result WHERE group_id = ANY (_outdated);
    DELETE FROM group_former_follower WHERE group_id = ANY (_outdated);
    DELETE FROM task_group WHERE id = ANY (_outdated);
    INSERT INTO group_change (group_id) SELECT unnest(_due) EXCEPT SELECT unnest(_outdated);
    RETURN CASE WHEN cardinality(_outdated) = _limit THEN _now ELSE _now + interval '1 second' END;
END $$;

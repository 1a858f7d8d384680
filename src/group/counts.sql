-- How a group counts its members, and finds out that the last one has finished.
--
-- A statement only records its changes in group_change. A deferred trigger applies them at the commit, in
-- the order of the groups' ids, so an open transaction holds no counter and blocks nobody.
--
-- A commit keeps its lock until it is flushed, so a single counter would make acks take turns. Instead the
-- unfinished members are shared out among eight counters, none of which is ever negative. A commit that
-- leaves any one counter above zero has not finished the group, and needs no other. Any other commit
-- locks all eight, and so sees the true total.
--
-- Every change updates a counter. A REPEATABLE READ transaction whose snapshot lacks a change therefore
-- fails to serialize when it locks all eight, and never decides from old counts.

CREATE FUNCTION refuse_group(_id bigint, _problem text) RETURNS void
RETURN refuse(format('group %s %s', _id, _problem), 'PW002');

-- Records that members have ended, all in the same way. _groups has an element for each.
CREATE FUNCTION leave_groups(_groups bigint[], _ending text) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO group_change (group_id, done, dead, cancelled, expired, purged, may_add)
    SELECT id, count(*) FILTER (WHERE _ending = 'done'), count(*) FILTER (WHERE _ending = 'dead'),
           count(*) FILTER (WHERE _ending IN ('cancelled', 'replaced')), count(*) FILTER (WHERE _ending = 'expired'),
           count(*) FILTER (WHERE _ending = 'purged'), _ending = 'done'
    FROM unnest(_groups) id GROUP BY id;
END $$;

CREATE FUNCTION add_to_counter(_change group_change, _slot integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE group_counter
    SET unfinished = unfinished + _change.unfinished, done = done + _change.done,
        dead = dead + _change.dead - _change.retried, cancelled = cancelled + _change.cancelled,
        expired = expired + _change.expired, purged = purged + _change.purged
    WHERE group_id = _change.group_id AND slot = _slot;
END $$;

-- Applies a change to one counter that nobody has locked and that stays above zero. Returns false, with
-- nothing locked, if there is none.
CREATE FUNCTION apply_to_one_counter(_change group_change) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    -- A REPEATABLE READ transaction fails on a counter that has changed since its snapshot. Other transactions try the
    -- counters from the first, so it tries them from the last, which change least.
    _direction integer := CASE WHEN current_setting('transaction_isolation') = 'read committed' THEN 1 ELSE -1 END;
    _slot integer;
BEGIN
    -- Many new members are shared out at once, so that their acks find several counters to use.
    IF _change.unfinished >= 64 AND _direction = 1 THEN
        RETURN false;
    END IF;
    FOR _slot IN
        SELECT slot FROM group_counter
        WHERE group_id = _change.group_id AND finished_at IS NULL AND unfinished + _change.unfinished > 0 ORDER BY slot * _direction
    LOOP
        BEGIN
            PERFORM FROM group_counter
            WHERE group_id = _change.group_id AND slot = _slot AND finished_at IS NULL AND unfinished + _change.unfinished > 0
            FOR UPDATE SKIP LOCKED;
            IF FOUND THEN
                PERFORM add_to_counter(_change, _slot);
                RETURN true;
            END IF;
            -- A row that has just stopped matching is locked all the same. The rollback unlocks it, so
            -- that locking all eight in order cannot deadlock.
            RAISE serialization_failure;
        EXCEPTION WHEN serialization_failure THEN
            CONTINUE;
        END;
    END LOOP;
    RETURN false;
END $$;

-- Applies a change with every counter locked, and finishes the group if nothing is left of it.
CREATE FUNCTION apply_to_all_counters(_change group_change) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _id bigint := _change.group_id;
    _was_finished_at timestamptz;
    _finished_at timestamptz;
    _total bigint;
    _share bigint;
    _group task_group;
BEGIN
    SELECT sum(unfinished) + _change.unfinished, max(finished_at) INTO _total, _was_finished_at
    FROM (SELECT unfinished, finished_at FROM group_counter WHERE group_id = _id ORDER BY slot FOR UPDATE) locked;
    -- The group is read after the locks are held, so that a close which committed meanwhile is seen.
    SELECT * INTO _group FROM task_group WHERE id = _id;
    IF NOT FOUND THEN
        -- A dead member may be retried after its group was cleaned up. It then counts for nothing.
        PERFORM refuse_group(_id, 'was cleaned up before this transaction committed')
        WHERE _change.added + _change.followers > 0;
        RETURN;
    ELSIF _was_finished_at IS NOT NULL AND _change.added > 0 THEN
        PERFORM refuse_group(_id, 'finished before this transaction committed, so it takes no more members');
    END IF;

    IF _total = 0 AND _group.closed_at IS NOT NULL THEN
        _finished_at := coalesce(_was_finished_at, clock());
    END IF;
    -- A few members all go to the first counter, since smaller shares would run out at once.
    _share := CASE WHEN _total >= 64 THEN _total / 8 ELSE 0 END;
    PERFORM add_to_counter(_change, 0);
    UPDATE group_counter
    SET unfinished = CASE WHEN slot = 0 THEN _total - 7 * _share ELSE _share END, finished_at = _finished_at,
        -- Followers that wait for a retry keep their group past its time, so upkeep looks again only now and then.
        upkeep_at = CASE WHEN slot = 0 AND _finished_at + _group.keep > clock() THEN _finished_at + _group.keep
                         WHEN slot = 0 AND _finished_at IS NOT NULL THEN clock() + least(_group.keep, '1 hour') END
    WHERE group_id = _id
      AND (slot = 0 OR unfinished <> _share OR finished_at IS DISTINCT FROM _finished_at OR _change.cancels);

    IF _finished_at IS NOT NULL THEN
        PERFORM notify('group:' || _id), end_child_group(_id) WHERE _was_finished_at IS NULL;
        IF NOT release_followers(_id) THEN
            UPDATE group_counter SET upkeep_at = clock() + interval '1 second' WHERE group_id = _id AND slot = 0;
            PERFORM notify('maintenance') WHERE _was_finished_at IS NULL;
        END IF;
    END IF;
END $$;

-- Applies all of this transaction's changes. It has its owner's rights, because it runs as whoever commits.
CREATE FUNCTION apply_group_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER {entry} AS $$
DECLARE
    _changes group_change[];
    _change group_change;
    _ignored text;
BEGIN
    -- The trigger fires for every row, and its first call deletes them all.
    IF NOT EXISTS (SELECT FROM group_change WHERE ctid = NEW.ctid) THEN
        RETURN NULL;
    ELSIF pg_trigger_depth() > 1 THEN
        -- This tells defer_group_changes that the trigger was not deferred.
        DELETE FROM group_change WHERE ctid = NEW.ctid;
        RETURN NULL;
    END IF;
    WITH own AS (DELETE FROM group_change c WHERE xact = pg_current_xact_id() RETURNING c)
    SELECT array_agg(c), recheck_cycles(array_agg(c) FILTER (WHERE (c).graph_version IS NOT NULL)) INTO _changes, _ignored FROM own;

    FOR _change IN
        SELECT NULL, group_id, sum(unfinished), sum(added), sum(followers), sum(retried), sum(done), sum(dead), sum(cancelled),
               sum(expired), sum(purged), NULL, bool_or(cancels), NULL, NULL
        FROM unnest(_changes) WHERE group_id IS NOT NULL GROUP BY group_id ORDER BY group_id
    LOOP
        IF _change.cancels OR NOT apply_to_one_counter(_change) THEN
            PERFORM apply_to_all_counters(_change);
        END IF;
        -- A cancel locks every counter, so it has either committed by now or will find these members.
        IF _change.added + _change.retried > 0 THEN
            PERFORM refuse_group(id, 'was cancelled, so it takes no more members')
            FROM task_group WHERE id = _change.group_id AND cancelled_at IS NOT NULL;
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- SET CONSTRAINTS ALL IMMEDIATE fires a caller's deferred triggers long before its commit. Counting then would hold up
-- the group's other acks, and could finish it between an ack and the members that the same handler adds. So in a caller's
-- transaction this trigger only queues the second one. If that fires at once, this is not the commit, and the trigger defers
-- itself again with an empty change.
CREATE FUNCTION defer_group_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _place tid;
BEGIN
    -- While such an empty change waits, it stands for the rest. They would take the deferred trigger for a sign of the commit.
    IF current_setting('pgwake.deferred_' || TG_RELID, true) NOT IN ('', NEW.ctid::text) THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('pgwake.deferred_' || TG_RELID, '', true);
    INSERT INTO group_change (group_id) SELECT NULL WHERE notify_alone() IS NOT NULL RETURNING ctid INTO _place;
    IF NOT EXISTS (SELECT FROM group_change WHERE ctid = _place) THEN
        SET CONSTRAINTS defer_group_changes, apply_group_changes DEFERRED;
        INSERT INTO group_change (group_id) VALUES (NEW.group_id) RETURNING ctid INTO _place;
        PERFORM set_config('pgwake.deferred_' || TG_RELID, _place::text, true);
    END IF;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER defer_group_changes AFTER INSERT ON group_change DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.group_id IS NOT NULL AND NOT is_own_transaction()) EXECUTE FUNCTION defer_group_changes();
CREATE CONSTRAINT TRIGGER apply_group_changes AFTER INSERT ON group_change DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.group_id IS NULL OR is_own_transaction()) EXECUTE FUNCTION apply_group_changes();

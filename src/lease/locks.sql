-- Locks tasks for a change, and returns those of them that exist and are now locked. Without _waits, it leaves out the
-- ones that another transaction has.
--
-- With a task it locks whatever a change to it may touch: a message's key and that key's batch, and a task's successor.
CREATE FUNCTION lock_tasks(_ids bigint[], _waits boolean) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[];
    _queue record;
    _keys text[];
    _messages bigint[];
BEGIN
    IF _waits THEN
        PERFORM FROM work WHERE id = ANY (ARRAY(
            SELECT successor_of(trail) FROM work WHERE id = ANY (_ids) AND key IS NULL FOR UPDATE)) FOR UPDATE;
    END IF;
    _locked := ARRAY(SELECT id FROM (SELECT id, trail FROM work WHERE id = ANY (_ids) AND key IS NULL FOR UPDATE SKIP LOCKED) task
                     WHERE try_lock_successor(successor_of(trail)) IS NOT FALSE);
    IF cardinality(_locked) = cardinality(_ids) THEN
        RETURN _locked;
    END IF;

    FOR _queue IN
        SELECT queue AS name, array_agg(id) AS ids, array_agg(DISTINCT key) AS keys
        FROM work WHERE id = ANY (_ids) AND (key IS NULL) IS FALSE GROUP BY queue ORDER BY queue
    LOOP
        _keys := CASE WHEN _waits THEN lock_keys(_queue.name, _queue.keys) ELSE try_lock_keys(_queue.name, _queue.keys) END;
        PERFORM drop_idle_key_rows(_queue.name, _keys);
        -- Whoever has one of these rows without its key only marks it or passes by, so the wait is short.
        _messages := ARRAY(SELECT id FROM work WHERE id = ANY (_queue.ids) AND (key IN (SELECT unnest(_keys))) IS TRUE FOR UPDATE);
        PERFORM FROM work WHERE id = ANY (ARRAY(
            SELECT unnest(members) FROM key_lease WHERE queue = _queue.name AND key = ANY (_keys))) FOR UPDATE;
        _locked := _locked || _messages;
    END LOOP;
    RETURN _locked;
END $$;

-- The lease with this id and token, if it is still held. `members` are its task, or the messages of its batch.
CREATE FUNCTION held_lease(_id bigint, _token bigint)
RETURNS TABLE (members bigint[], queue text, key text, attempt integer, max_attempts integer, due_at timestamptz,
               lease_until timestamptz, slot text, trail jsonb)
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN w.key IS NULL THEN ARRAY[_id] ELSE (SELECT members FROM key_lease WHERE queue = w.queue AND key = w.key) END,
           queue, key, attempt, max_attempts, due_at, lease_until, slot, trail
    FROM work w WHERE id = _id AND token = _token OFFSET 0
$$;

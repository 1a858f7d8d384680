-- Cancels one unfinished task. The verdict is done, lost when there is no such task, or, without
-- _wait, locked.
CREATE OR REPLACE FUNCTION cancel_one(_id bigint, _wait boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
BEGIN
    PERFORM limit_lock_waits() WHERE NOT _wait;
    SELECT queue, key INTO _task FROM message WHERE id = _id;
    IF FOUND THEN
        IF NOT lock_key(_task.queue, _task.key, _wait) THEN
            RETURN 'locked';
        ELSIF NOT EXISTS (SELECT FROM message WHERE id = _id) THEN
            RETURN 'lost';
        END IF;
        PERFORM withdraw(_task.queue, _task.key, ARRAY[_id], 'cancelled');
        RETURN 'done';
    END IF;

    IF _wait THEN
        SELECT token INTO _task FROM work WHERE id = _id AND ticket IS NULL FOR UPDATE;
    ELSE
        SELECT token INTO _task FROM work WHERE id = _id AND ticket IS NULL FOR UPDATE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND ticket IS NULL), 'lost');
    END IF;
    PERFORM finish(ARRAY[_id], 'cancelled', NULL, NULL);
    PERFORM announce('revoked') WHERE _task.token IS NOT NULL;
    RETURN 'done';
END $$;

-- Public: cancels a task. False means that it had finished or is unknown.
CREATE OR REPLACE FUNCTION cancel(id bigint) RETURNS boolean
LANGUAGE sql
RETURN cancel_one(id, true) = 'done';

-- Changes a queue's pause. Once this commits, no claim that saw the queue unpaused is in flight.
CREATE OR REPLACE FUNCTION set_paused(_queue text, _paused boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue)) WHERE _paused;
    INSERT INTO queue (name, paused) VALUES (_queue, _paused) ON CONFLICT (name) DO UPDATE SET paused = _paused;
    DELETE FROM queue WHERE name = _queue AND NOT paused AND keep_dead IS NULL;
    PERFORM announce(work_topic(_queue, keyed)) FROM unnest(ARRAY[false, true]) keyed WHERE NOT _paused;
END $$;

CREATE OR REPLACE FUNCTION set_keep_dead(_queue text, _seconds float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queue (name, keep_dead) VALUES (_queue, seconds(_seconds))
    ON CONFLICT (name) DO UPDATE SET keep_dead = excluded.keep_dead;
    DELETE FROM queue WHERE name = _queue AND NOT paused AND keep_dead IS NULL;
END $$;

-- Makes dead tasks ready again, with their ids and all their attempts. Returns how many.
CREATE OR REPLACE FUNCTION revive(_ids bigint[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _task finished;
    _ticket bigint;
    _count bigint := 0;
BEGIN
    FOR _task IN DELETE FROM finished WHERE id = ANY (_ids) AND state = 'dead' RETURNING * LOOP
        IF _task.key IS NULL THEN
            INSERT INTO work (id, queue, keyed, payload, due_at, created_at, priority, max_attempts,
                              dedup_key, keep, last_error, rings)
            VALUES (_task.id, _task.queue, false, _task.payload, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error, true);
        ELSE
            INSERT INTO message (id, queue, key, payload, due_at, first_due_at, created_at, priority,
                                 max_attempts, dedup_key, keep, last_error)
            VALUES (_task.id, _task.queue, _task.key, _task.payload, _now, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error);
            _ticket := nextval('task_id');
            INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, rings)
            VALUES (_ticket, _ticket, _task.queue, true, _task.key, _now, _now, _task.priority, true);
        END IF;
        IF _task.dedup_key IS NOT NULL THEN
            -- The task takes its dedup key back, unless another has it.
            UPDATE dedup SET finished = false
            WHERE queue = _task.queue AND dedup_key = _task.dedup_key AND id = _task.id;
            PERFORM take_dedup_key(_task.queue, _task.dedup_key, _task.id, NULL);
        END IF;
        _count := _count + 1;
    END LOOP;
    RETURN _count;
END $$;

-- Deletes those of the given tasks that are in _state and not locked. Returns how many.
CREATE OR REPLACE FUNCTION purge(_ids bigint[], _state text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _count bigint;
    _key record;
    _doomed bigint[];
BEGIN
    IF _state IN ('done', 'dead', 'cancelled') THEN
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE id = ANY (_ids) AND state = _state FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _count = ROW_COUNT;
        RETURN _count;
    END IF;

    _doomed := ARRAY(
        SELECT id FROM work WHERE id = ANY (_ids) AND ticket IS NULL AND state_of(due_at, lease_until) = _state
        FOR UPDATE SKIP LOCKED);
    PERFORM finish(_doomed, 'purged', NULL, NULL);
    _count := cardinality(_doomed);

    FOR _key IN SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        _doomed := ARRAY(
            SELECT id FROM message WHERE id = ANY (_key.ids) AND state_of(due_at, message_lease(queue, key, id)) = _state);
        PERFORM withdraw(_key.queue, _key.key, _doomed, 'purged');
        _count := _count + cardinality(_doomed);
    END LOOP;
    RETURN _count;
END $$;

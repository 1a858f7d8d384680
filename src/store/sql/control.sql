-- What operators do to tasks and queues.

-- Cancels one unfinished task. The outcome is done, lost when there is no such task, or, without _wait,
-- locked.
CREATE OR REPLACE FUNCTION cancel_one(_id bigint, _wait boolean) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} AS $$
DECLARE
    _task record;
BEGIN
    PERFORM limit_lock_waits() WHERE NOT _wait;
    IF _wait THEN
        SELECT token INTO _task FROM work WHERE id = _id AND NOT keyed FOR UPDATE;
    ELSE
        SELECT token INTO _task FROM work WHERE id = _id AND NOT keyed FOR UPDATE SKIP LOCKED;
    END IF;
    IF FOUND THEN
        PERFORM finish_tasks(ARRAY[_id], 'cancelled', NULL, NULL);
        PERFORM notify('revoked') WHERE _task.token IS NOT NULL;
        RETURN 'done';
    END IF;

    SELECT queue, key INTO _task FROM message WHERE id = _id;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND NOT keyed), 'lost');
    ELSIF NOT lock_key(_task.queue, _task.key, _wait) THEN
        RETURN 'locked';
    ELSIF NOT EXISTS (SELECT FROM message WHERE id = _id) THEN
        -- Locking the key may have created its row, which this removes again.
        PERFORM remove_messages(_task.queue, _task.key, '{}', 'cancelled', NULL);
        RETURN 'lost';
    END IF;
    PERFORM remove_messages(_task.queue, _task.key, ARRAY[_id], 'cancelled', NULL);
    RETURN 'done';
END $$;

-- Public: cancels a task. False means that it had finished or is unknown.
CREATE OR REPLACE FUNCTION cancel(id bigint) RETURNS boolean
LANGUAGE sql SET search_path FROM CURRENT
RETURN cancel_one(id, true) = 'done';

-- Changes a queue's pause. Once this commits, no claim that saw the queue unpaused is in flight.
CREATE OR REPLACE FUNCTION set_paused(_queue text, _paused boolean) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue)) WHERE _paused;
    INSERT INTO queue (name, paused) VALUES (_queue, _paused) ON CONFLICT (name) DO UPDATE SET paused = _paused;
    PERFORM forget_default_queue(_queue);
    PERFORM notify(work_topic(_queue, keyed)) FROM unnest(ARRAY[false, true]) keyed WHERE NOT _paused;
END $$;

CREATE OR REPLACE FUNCTION set_keep_dead(_queue text, _seconds float8) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    INSERT INTO queue (name, keep_dead) VALUES (_queue, seconds(_seconds))
    ON CONFLICT (name) DO UPDATE SET keep_dead = excluded.keep_dead;
    PERFORM forget_default_queue(_queue);
END $$;

-- Deletes a queue's row once every setting has its default again.
CREATE OR REPLACE FUNCTION forget_default_queue(_queue text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM queue WHERE name = _queue AND NOT paused
        AND num_nonnulls(keep_dead, concurrency, rate_count, tenant_concurrency, tenant_rate_count) = 0;
END $$;

-- Makes dead tasks ready again, with their ids, their history and all their attempts. A task stays dead if
-- an unfinished one has its dedup key, and `blocked_by` then names one such task.
CREATE OR REPLACE FUNCTION retry_dead(_ids bigint[], OUT retried bigint, OUT blocked_by bigint)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _task finished;
    _holder bigint;
    _marker bigint;
BEGIN
    retried := 0;
    FOR _task IN SELECT * FROM finished WHERE id = ANY (_ids) AND state = 'dead' ORDER BY id FOR UPDATE LOOP
        IF _task.dedup_key IS NOT NULL THEN
            _holder := reacquire_dedup_key(_task.queue, _task.dedup_key, _task.id);
            IF _holder <> _task.id THEN
                blocked_by := _holder;
                CONTINUE;
            END IF;
        END IF;
        IF _task.key IS NULL THEN
            INSERT INTO work (id, queue, keyed, payload, due_at, created_at, priority, max_attempts, dedup_key, keep,
                              last_error, job, headers, tenant, start_by, group_id, after_group, history,
                              progress_count, progress_note)
            VALUES (_task.id, _task.queue, false, _task.payload, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error, _task.job, _task.headers,
                    _task.tenant, _task.start_by, _task.group_id, _task.after_group, _task.history,
                    _task.progress_count, _task.progress_note);
        ELSE
            _marker := nextval('task_id');
            INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant)
            VALUES (_marker, _marker, _task.queue, true, _task.key, _now, _now, _task.priority, _task.tenant);
            INSERT INTO message (id, queue, key, payload, due_at, first_due_at, created_at, priority, max_attempts,
                                 dedup_key, keep, last_error, job, headers, tenant, start_by, group_id, after_group,
                                 history, progress_count, progress_note)
            VALUES (_task.id, _task.queue, _task.key, _task.payload, _now, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error, _task.job, _task.headers,
                    _task.tenant, _task.start_by, _task.group_id, _task.after_group, _task.history,
                    _task.progress_count, _task.progress_note);
        END IF;
        DELETE FROM finished WHERE id = _task.id;
        PERFORM rejoin_group(_task.group_id);
        PERFORM notify(work_topic(_task.queue, _task.key IS NOT NULL));
        retried := retried + 1;
    END LOOP;
END $$;

-- Deletes those of the given tasks that are in _state and not locked. Returns how many.
CREATE OR REPLACE FUNCTION purge(_ids bigint[], _state text) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _count bigint;
    _key record;
    _purged bigint[];
BEGIN
    IF _state IN ('done', 'dead', 'cancelled') THEN
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE id = ANY (_ids) AND state = _state FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _count = ROW_COUNT;
        RETURN _count;
    END IF;

    _purged := ARRAY(
        SELECT id FROM work WHERE id = ANY (_ids) AND NOT keyed AND state_of(due_at, lease_until) = _state
        FOR UPDATE SKIP LOCKED);
    PERFORM finish_tasks(_purged, 'purged', NULL, NULL);
    _count := cardinality(_purged);

    FOR _key IN SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        _purged := ARRAY(
            SELECT id FROM message WHERE id = ANY (_key.ids) AND state_of(due_at, message_lease(queue, key, id)) = _state);
        PERFORM remove_messages(_key.queue, _key.key, _purged, 'purged', NULL);
        _count := _count + cardinality(_purged);
    END LOOP;
    RETURN _count;
END $$;

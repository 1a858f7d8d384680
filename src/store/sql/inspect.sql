-- The given tasks in the given order, with at most _bytes of each payload and result.
CREATE OR REPLACE FUNCTION inspect(_ids bigint[], _bytes integer)
RETURNS TABLE (
    id bigint, queue text, key text, state text, attempt integer, max_attempts integer, priority smallint,
    payload bytea, payload_size integer, last_error text, result bytea,
    created_at timestamptz, due_at timestamptz, finished_at timestamptz)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY
    SELECT t.id, readable(t.queue), readable(t.key), t.state, t.attempt, t.max_attempts, t.priority::smallint,
           substr(t.payload, 1, _bytes), octet_length(t.payload), t.last_error, substr(t.result, 1, _bytes),
           t.created_at, t.due_at, t.finished_at
    FROM unnest(_ids) WITH ORDINALITY w (id, n)
    CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
    ORDER BY w.n;
END $$;

-- What a waiter needs to know of one task. No row means that the id is unknown or expired.
CREATE OR REPLACE FUNCTION outcome(_id bigint)
RETURNS TABLE (state text, kept boolean, last_error text, result bytea)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY SELECT t.state, t.keep IS NOT NULL, t.last_error, t.result FROM tasks t WHERE t.id = _id;
END $$;

-- The ids of one page of a listing, and where the next page starts; all NULL starts a listing. Each
-- state is walked by something that cannot change while a task stays in that state. Tasks that were
-- created or finished after as_of are left out, so that a walk ends.
CREATE OR REPLACE FUNCTION page(
    _queue text, _state text, _limit integer, INOUT as_of timestamptz, INOUT after_keyed boolean,
    INOUT after_priority smallint, INOUT after_at timestamptz, INOUT after_id bigint, OUT ids bigint[])
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := statement_timestamp();
    _floor timestamptz := CASE WHEN _state = 'scheduled' THEN _now ELSE '-infinity' END;
    _ceiling timestamptz := CASE WHEN _state = 'scheduled' THEN 'infinity' ELSE _now END;
    _row record;
BEGIN
    ids := '{}';
    IF as_of IS NULL THEN
        SELECT _now, false, next_priority(_queue, false, NULL), '-infinity', 0
        INTO as_of, after_keyed, after_priority, after_at, after_id;
    END IF;

    IF _state IN ('done', 'dead', 'cancelled') THEN
        FOR _row IN
            SELECT id, finished_at FROM finished
            WHERE queue = _queue AND state = _state AND (finished_at, id) > (after_at, after_id)
              AND finished_at <= as_of AND (expires_at IS NULL OR expires_at > _now)
            ORDER BY finished_at, id LIMIT _limit
        LOOP
            ids := ids || _row.id;
            after_at := _row.finished_at;
            after_id := _row.id;
        END LOOP;
    ELSIF _state = 'running' THEN
        -- Leases are not indexed, so this reads all of the queue's unfinished tasks.
        ids := ARRAY(
            SELECT member FROM work, unnest(CASE WHEN keyed THEN members ELSE ARRAY[id] END) member
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IN (
                      queue_hash(_queue, false, false), queue_hash(_queue, false, true),
                      queue_hash(_queue, true, false), queue_hash(_queue, true, true))
              AND queue = _queue
              AND lease_until > _now AND member > after_id
            ORDER BY member LIMIT _limit);
        after_at := as_of;
        after_id := ids[cardinality(ids)];
    ELSE
        LOOP
            FOR _row IN
                SELECT id, due_at FROM unfinished_tasks(_queue, after_keyed, after_priority, greatest(after_at, _floor),
                                            CASE WHEN after_at >= _floor THEN after_id ELSE 0 END, _ceiling)
                WHERE state = _state AND created_at <= as_of LIMIT _limit - cardinality(ids)
            LOOP
                ids := ids || _row.id;
                after_at := _row.due_at;
                after_id := _row.id;
            END LOOP;
            EXIT WHEN cardinality(ids) = _limit;
            after_at := '-infinity';
            after_priority := next_priority(_queue, after_keyed, after_priority);
            IF after_priority IS NULL THEN
                EXIT WHEN after_keyed;
                after_keyed := true;
                after_priority := next_priority(_queue, true, NULL);
            END IF;
        END LOOP;
    END IF;
END $$;

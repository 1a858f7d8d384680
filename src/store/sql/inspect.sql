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

-- Why a waiting task is not running, and the id of the group or the message that it waits for. The reason is
-- NULL if the task waits only for a limit or a worker, which task_details tells apart.
CREATE OR REPLACE FUNCTION wait_reason(
    _id bigint, _queue text, _key text, _tenant text, _state text, _attempt integer, _expires_at timestamptz,
    _after_group bigint, OUT reason text, OUT waits_for bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := statement_timestamp();
    _is_held boolean;
BEGIN
    IF _key IS NULL THEN
        _is_held := (SELECT due_at = 'infinity' FROM work WHERE id = _id);
    ELSE
        _is_held := (SELECT due_at = 'infinity' FROM message WHERE id = _id);
        waits_for := (SELECT nullif(id, _id) FROM message
                      WHERE queue = _queue AND key = _key AND (start_by IS NULL OR start_by > _now)
                      ORDER BY fresh, first_due_at, id LIMIT 1);
    END IF;
    reason := CASE
        WHEN _expires_at <= _now THEN 'expired'
        WHEN _is_held AND _after_group IS NOT NULL THEN 'group'
        WHEN _is_held THEN 'predecessor'
        WHEN _state = 'scheduled' AND _attempt > 0 THEN 'retry'
        WHEN _state = 'scheduled' THEN 'delay'
        WHEN EXISTS (SELECT FROM queue WHERE name = _queue AND paused) THEN 'paused'
        WHEN waits_for IS NOT NULL THEN 'key' END;
    waits_for := CASE reason WHEN 'group' THEN _after_group WHEN 'key' THEN waits_for END;
END $$;

-- Whether a limit, a hold or a tenant's pause keeps a task of this tenant from starting now.
CREATE OR REPLACE FUNCTION is_held_by_limit(_rules queue_rules, _tenant text, _now timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (_rules.for_queue AND (allowance_of(_rules, NULL, 1, 1, _now, false)).free = 0)
        OR (_rules.for_tenants AND (allowance_of(_rules, coalesce(_tenant, ''), 1, 1, _now, false)).free = 0);
END $$;

-- Whether a live worker serves a queue, or any other consumer has claimed from it in the last 30 s.
CREATE OR REPLACE FUNCTION is_consumed(_queue text, _keyed boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A role that cannot see the consumers must not be told that there are none.
    IF NOT has_table_privilege('workers'::regclass, 'SELECT') OR NOT has_table_privilege('dispatch'::regclass, 'SELECT') THEN
        RETURN true;
    END IF;
    RETURN EXISTS (SELECT FROM workers WHERE alive AND _queue = ANY (CASE WHEN _keyed THEN keyed_queues ELSE plain_queues END))
        OR EXISTS (SELECT FROM recent_claims(statement_timestamp()) WHERE queue = _queue AND keyed = _keyed);
END $$;

-- The given tasks in the given order, with at most _bytes of each payload and result. The arrays that start
-- with `failed` are parallel, and are left out unless _with_history.
CREATE OR REPLACE FUNCTION task_details(_ids bigint[], _bytes integer, _with_history boolean)
RETURNS TABLE (
    id bigint, queue text, key text, state text, attempt integer, max_attempts integer, priority smallint,
    payload bytea, payload_size integer, last_error text, result bytea,
    created_at timestamptz, due_at timestamptz, finished_at timestamptz,
    job text, headers text[], tenant text, dedup_key text, expires_at timestamptz,
    group_id bigint, after_group bigint, worker text, started_at timestamptz, lease_until timestamptz,
    progress_count bigint, progress_note text, reason text, waits_for bigint,
    failed_attempts integer[], failed_workers text[], failed_starts timestamptz[], failed_ends timestamptz[], failed_errors text[])
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY
    WITH task AS (
        SELECT w.n, t.*, t.key IS NOT NULL AS keyed, r.reason, r.waits_for
        FROM unnest(_ids) WITH ORDINALITY w (id, n)
        CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
        LEFT JOIN LATERAL (SELECT * FROM wait_reason(t.id, t.queue, t.key, t.tenant, t.state, t.attempt, t.expires_at, t.after_group)
                           WHERE t.state IN ('ready', 'scheduled') OFFSET 0) r ON true
    ), scope AS MATERIALIZED (
        -- These reasons are costly to find, and the same for all of a tenant's tasks in a queue.
        SELECT s.*, CASE WHEN is_held_by_limit(rules_of(s.queue), s.tenant, statement_timestamp()) THEN 'limit'
                         WHEN is_consumed(s.queue, s.keyed) THEN 'backlog' ELSE 'no_worker' END AS reason
        FROM (SELECT DISTINCT t.queue, t.keyed, t.tenant FROM task t WHERE t.state = 'ready' AND t.reason IS NULL) s
    )
    SELECT t.id, readable(t.queue), readable(t.key), t.state, t.attempt, t.max_attempts, t.priority::smallint,
           substr(t.payload, 1, _bytes), octet_length(t.payload), readable(t.last_error), substr(t.result, 1, _bytes),
           t.created_at, t.due_at, t.finished_at, readable(t.job), h.pairs, readable(t.tenant),
           readable(t.dedup_key), t.expires_at, t.group_id, t.after_group, t.worker, t.started_at, t.lease_until,
           t.progress_count, t.progress_note,
           coalesce(t.reason, (SELECT s.reason FROM scope s WHERE t.state = 'ready' AND s.queue = t.queue AND s.keyed = t.keyed
                                 AND s.tenant IS NOT DISTINCT FROM t.tenant LIMIT 1)),
           t.waits_for, a.numbers, a.workers, a.starts, a.ends, a.errors
    FROM task t
    CROSS JOIN LATERAL (SELECT array_agg(readable(part)) AS pairs
                        FROM jsonb_each_text(t.headers) e, unnest(ARRAY[e.key, e.value]) part) h
    CROSS JOIN LATERAL (
        SELECT array_agg(f.attempt) AS numbers, array_agg(f.worker) AS workers, array_agg(f.started_at) AS starts,
               array_agg(f.ended_at) AS ends, array_agg(readable(f.error)) AS errors
        FROM unnest(CASE WHEN _with_history THEN coalesce(
            (SELECT history FROM work s WHERE s.id = t.id), (SELECT history FROM message s WHERE s.id = t.id),
            (SELECT history FROM finished s WHERE s.id = t.id)) END) f) a
    ORDER BY t.n;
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

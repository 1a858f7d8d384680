-- Reading single tasks.

-- Why a waiting task is not running, and the id of the group or the message that it waits for. The reason is NULL if the
-- task waits only for a limit or a worker, which task_details tells apart.
CREATE FUNCTION wait_reason(_id bigint, _now timestamptz) RETURNS TABLE (reason text, waits_for bigint)
LANGUAGE sql STABLE AS $$
    SELECT reason, CASE reason WHEN 'group' THEN (options ->> 'after_group')::bigint WHEN 'key' THEN first END
    FROM work w,
    LATERAL (SELECT (SELECT id FROM key_front(w.queue, w.key, 1, _now) ORDER BY at, order_id LIMIT 1) AS first) front, LATERAL (
        SELECT CASE WHEN has_expired(start_by, _now) THEN 'expired'
                    WHEN scan_at = 'infinity' THEN CASE WHEN options ? 'after_group' THEN 'group' ELSE 'predecessor' END
                    WHEN state_of(w) = 'scheduled'
                        THEN coalesce(CASE WHEN trail ? 'steps' THEN suspended_for(id) END,
                                      CASE WHEN attempt > 0 THEN 'retry' ELSE 'delay' END)
                    WHEN EXISTS (SELECT FROM queue WHERE name = w.queue AND paused) THEN 'paused'
                    WHEN first <> _id THEN 'key' END AS reason OFFSET 0) why
    WHERE id = _id
$$;

-- The given tasks in the given order, with at most _bytes of each payload and result. The arrays that start
-- with `failed` are parallel, and are left out unless _with_history.
CREATE FUNCTION task_details(_ids bigint[], _bytes integer, _with_history boolean)
RETURNS TABLE (
    id bigint, queue text, key text, state text, attempt integer, max_attempts integer, priority smallint,
    payload bytea, payload_size integer, last_error text, result bytea,
    created_at timestamptz, due_at timestamptz, finished_at timestamptz,
    job text, headers text[], tenant text, dedup_key text, expires_at timestamptz,
    group_id bigint, after_group bigint, worker text, started_at timestamptz, lease_until timestamptz,
    progress_count bigint, progress_note text, reason text, waits_for bigint,
    failed_attempts integer[], failed_workers text[], failed_starts timestamptz[], failed_ends timestamptz[], failed_errors text[])
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
BEGIN
    RETURN QUERY
    WITH task AS (
        SELECT w.n, t.*, t.key IS NOT NULL AS keyed, r.reason, r.waits_for
        FROM unnest(_ids) WITH ORDINALITY w (id, n)
        CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
        LEFT JOIN LATERAL (SELECT * FROM wait_reason(t.id, statement_clock()) WHERE t.state IN ('ready', 'scheduled') OFFSET 0) r ON true
    ), scope AS MATERIALIZED (
        -- These reasons are costly to find, and the same for all of a tenant's tasks in a queue.
        SELECT s.*, CASE WHEN EXISTS (SELECT FROM held_back(s.queue, ARRAY[NULL, coalesce(s.tenant, '')])) THEN 'limit'
                         WHEN (s.queue, s.keyed) IN (SELECT * FROM served_queues(statement_clock())) THEN 'backlog'
                         ELSE 'no_worker' END AS reason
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
        FROM (SELECT * FROM failure s WHERE _with_history AND s.task_id = t.id AND s.attempt IS NOT NULL ORDER BY s.id) f) a
    ORDER BY t.n;
END $$;

-- The state of each of the tasks, with what a waiter needs to know of it. One that is unknown or expired has no row.
CREATE FUNCTION outcome(_ids bigint[]) RETURNS TABLE (id bigint, state text, kept boolean, last_error text, result bytea)
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
BEGIN
    RETURN QUERY SELECT t.id, t.state, t.keep IS NOT NULL, t.last_error, t.result FROM tasks t WHERE t.id = ANY (_ids);
END $$;

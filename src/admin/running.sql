-- Finding every running task without reading a whole queue. No index holds leases, because a claim would have to write to
-- it. So each kind is found by what its claim records anyway:
--   a message, in `key_lease`;  a task that was claimed by turn, in a lease watch;
--   any other, in `work_moved` once it has been moved to its lease's end, and until then within the reach that `dispatch` has.

-- The running tasks that lie where the scans of claims have been.
CREATE FUNCTION leases_in_reach(_queues text[], _now timestamptz) RETURNS SETOF work
LANGUAGE sql STABLE AS $$
    SELECT w.*
    FROM (SELECT queue, -max((reach).depth) AS lowest, array_agg(d) AS claims FROM dispatch d
          WHERE lease_until > _now AND (reach).id IS NOT NULL AND (queue = ANY (_queues)) IS TRUE GROUP BY queue) q,
         used_priorities(q.queue, false, q.lowest) p,
         -- A scan that went on to a lower priority has passed all that was due at this one.
         LATERAL (SELECT CASE WHEN (reach).depth = -p.priority THEN (reach).at ELSE to_timestamp(second + 1) END AS at, (reach).id
                  FROM unnest(q.claims) WHERE (reach).depth >= -p.priority ORDER BY 1 DESC, 2 DESC LIMIT 1) last,
         -- Forwards, this scan would go on through all the tasks to which one enqueue gave the same time.
         LATERAL (SELECT * FROM work WHERE lane = lane_of(q.queue, false) AND priority = p.priority AND (scan_at, id) <= (last.at, last.id)
                    AND lease_until > _now ORDER BY scan_at DESC, id DESC) w
$$;

CREATE FUNCTION running_tasks(_queues text[], _now timestamptz)
RETURNS TABLE (id bigint, queue text, keyed boolean, tenant text, started_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT id, queue, key IS NOT NULL, tenant, started_at FROM (
        SELECT * FROM leases_in_reach(_queues, _now)
        UNION ALL SELECT * FROM work WHERE queue = ANY (_queues) AND scan_at <> due_at AND scan_at < 'infinity'
        UNION ALL SELECT * FROM work WHERE id = ANY (ARRAY(
            SELECT unnest(leases) FROM turn
            WHERE lane = ANY (ARRAY(SELECT lane_of(unnest(_queues), false) | tenant_bit())) AND priority = watch_priority()
            UNION ALL SELECT unnest(members) FROM key_lease WHERE queue = ANY (_queues)))) leased
    WHERE lease_until > _now
$$;

-- Up to _limit running tasks of one queue or of all, the longest running first.
CREATE FUNCTION longest_running(_queue text, _limit integer) RETURNS bigint[]
LANGUAGE sql STABLE {bounded_entry} AS $$
    SELECT ARRAY(SELECT id FROM running_tasks(queues, statement_clock()) ORDER BY started_at, id LIMIT _limit)
    FROM (SELECT CASE WHEN _queue IS NULL THEN known_queues() ELSE ARRAY[_queue] END OFFSET 0) q (queues)
$$;

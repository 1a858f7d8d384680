-- The transition that makes a stored task wait for a claim again: after a failure, a release or a lapsed lease, at a
-- reschedule or a replacement, and when its hold ends.

-- Gives locked tasks the due times _due_ats, and ends their leases and holds. NULL keeps a task's place, and puts a held one
-- last unless its own delay is still running. With _refunds, the attempts under those leases do not count. With
-- _keeps_turn, their tenants return to the front of the line.
CREATE FUNCTION requeue_tasks(
    _ids bigint[], _due_ats timestamptz[], _refunds boolean DEFAULT false,
    _notifies boolean DEFAULT true, _keeps_turn boolean DEFAULT false)
RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _ignored record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT w.*, CASE WHEN key IS NOT NULL THEN nextval('task_id') END AS next_id
        FROM unnest(_ids, _due_ats) g (id, due_at), LATERAL (
            SELECT ctid AS place, key, slot, token IS NOT NULL AS was_leased, g.due_at IS NULL AND scan_at < 'infinity' AS keeps_place,
                   greatest(coalesce(g.due_at, CASE WHEN token IS NULL AND is_timer THEN due_at ELSE least(due_at, _now) END),
                            CASE WHEN scan_at = 'infinity' THEN _now END,
                            CASE WHEN is_replacement(options) THEN busy_until(queue, tenant, job, options) END) AS due_at
            FROM work WHERE id = g.id OFFSET 0) w
    ), moved AS (
        UPDATE work w
        SET token = NULL, lease_until = NULL, started_at = NULL, worker = NULL, slot = NULL,
            attempt = attempt - (_refunds AND was_leased)::integer, needs_finish = needs_finish OR NOT _refunds,
            lane = lane & ~parked_bit(), scan_at = g.due_at, due_at = g.due_at, is_timer = g.due_at > _now,
            -- A message that has had an attempt comes first in its key. Any other joins its key anew at its new time,
            -- unless it is in line and stays there.
            order_at = CASE WHEN w.key IS NULL THEN NULL WHEN was_leased OR order_id < 0 THEN in_line()
                            WHEN keeps_place THEN order_at WHEN g.due_at > _now THEN g.due_at ELSE in_line() END,
            order_id = CASE WHEN order_id < 0 THEN order_id WHEN was_leased THEN handed_back(next_id)
                            WHEN keeps_place OR (order_at = in_line() AND g.due_at <= _now) THEN order_id ELSE next_id END
        FROM given g WHERE w.ctid = g.place
        RETURNING w.id, w.queue, w.key, w.tenant, g.slot
    )
    SELECT count(notify(work_topic(queue, false))) FILTER (WHERE _notifies AND key IS NULL) AS notified,
           count(unblock_turns(queue, coalesce(tenant, ''))) FILTER (WHERE slot = 'awaited') AS slots,
           -- A resumed scan has passed the front of the line, so a turn there comes on top of the usual one.
           ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL)) AS turns,
           ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL AND _keeps_turn), '-infinity') AS kept_turns,
           advance_keys(array_agg(queue) FILTER (WHERE key IS NOT NULL), array_agg(key) FILTER (WHERE key IS NOT NULL))
    INTO _ignored FROM moved;
END $$;

-- Ends locked tasks or messages as done, dead, cancelled or purged. Every task ends here, except one whose
-- needs_finish is false and that is acked. _error replaces their last error, and _results runs parallel
-- to _ids. So does _places, if the caller knows where the tasks are. It has NULL for a message.
CREATE OR REPLACE FUNCTION finish_tasks(_ids bigint[], _state text, _error text, _results bytea[], _places tid[] DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ended record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT id, result, CASE WHEN _places IS NULL THEN (SELECT ctid FROM work WHERE id = g.id AND NOT keyed) ELSE place END AS place
        FROM (SELECT unnest(_ids) AS id, unnest(_results) AS result, unnest(_places) AS place) g
    ), tasks AS (
        DELETE FROM work w USING given g WHERE w.ctid = g.place
        RETURNING w.id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, last_error, payload,
                  job, headers, tenant, start_by, group_id, after_group, history, progress_count, progress_note,
                  g.result, successor, lease_until, started_at, coalesce(first_due_at, due_at) AS due_at, slot_awaited
    ), messages AS (
        DELETE FROM message m
        USING (SELECT result, (SELECT ctid FROM message WHERE id = given.id) AS place FROM given WHERE place IS NULL OFFSET 0) g
        WHERE m.ctid = g.place
        RETURNING m.id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, last_error, payload,
                  job, headers, tenant, start_by, group_id, after_group, history, progress_count, progress_note,
                  g.result, NULL::bigint, NULL::timestamptz, NULL::timestamptz, due_at, false
    ), ended AS MATERIALIZED (
        TABLE tasks UNION ALL TABLE messages
    ), kept AS (
        INSERT INTO finished (id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, last_error,
                              payload, job, headers, tenant, start_by, group_id, after_group, history,
                              progress_count, progress_note, result, state, finished_at, expires_at)
        SELECT id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, coalesce(_error, last_error),
               payload, job, headers, tenant, start_by, group_id, after_group, history,
               progress_count, progress_note, result, _state, _now,
               CASE WHEN _state <> 'dead' THEN _now + coalesce(keep, '1 hour') END
        FROM ended WHERE _state IN ('dead', 'cancelled') OR (_state = 'done' AND keep IS NOT NULL)
    ), dedup_keys AS MATERIALIZED (
        -- A task that was cancelled or purged has not done its work, so its window does not hold its key.
        SELECT d.ctid AS place, _state IN ('done', 'dead') AND d.window_end > _now AS stays_taken
        FROM ended e, LATERAL (SELECT ctid, window_end FROM dedup
                               WHERE queue = e.queue AND dedup_key = e.dedup_key AND id = e.id OFFSET 0) d
        WHERE e.dedup_key IS NOT NULL
    ), freed AS (
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(SELECT place FROM dedup_keys WHERE NOT stays_taken))
    ), in_window AS (
        UPDATE dedup SET finished = true WHERE ctid = ANY (ARRAY(SELECT place FROM dedup_keys WHERE stays_taken))
    )
    SELECT count(notify('outcome:' || id)) FILTER (WHERE keep IS NOT NULL) AS notified,
           count(notify_consumers(queue)) FILTER (WHERE slot_awaited AND lease_until > _now) AS slots_freed,
           array_agg(group_id) FILTER (WHERE group_id IS NOT NULL) AS groups,
           array_agg(id) FILTER (WHERE after_group IS NOT NULL) AS followers,
           array_agg(successor) FILTER (WHERE successor IS NOT NULL) AS successors,
           array_agg(CASE WHEN _state IN ('cancelled', 'purged') AND _error IS NULL THEN lease_until END)
               FILTER (WHERE successor IS NOT NULL) AS successors_wait_until,
           log_outcomes(CASE WHEN _state IN ('done', 'dead') THEN _state WHEN _error = 'expired' THEN _error END,
                        array_agg(queue), array_agg(job), array_agg(key), array_agg(due_at), array_agg(started_at), NULL)
    INTO _ended FROM ended;

    IF _ended.groups IS NOT NULL OR _ended.followers IS NOT NULL THEN
        PERFORM leave_groups(_ended.groups, _ended.followers, CASE WHEN _error = 'expired' THEN 'expired' ELSE _state END);
    END IF;
    IF _ended.successors IS NOT NULL THEN
        PERFORM release_successors(_ended.successors, _ended.successors_wait_until);
    END IF;
END $$;

-- A poll of a plain queue that has no limits, no tenants and at most one ready task, as when a notification wakes an
-- idle consumer. It does what claim_v2 would in half the statements, each of which delays the pickup. In any other
-- case it changes nothing and returns NULL, and the client's statement goes on to claim_v2.
CREATE OR REPLACE FUNCTION claim_short(_queue text, _token bigint, _lease float8, _worker text, _with_stats boolean)
RETURNS claim_result
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    -- Both locks come before the snapshots that they guard.
    _ignored text := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    _contended boolean := is_committing(lock_id('committing', work_topic(_queue, false)));
    _now timestamptz := clock_timestamp();
    _hash bigint := queue_hash(_queue, false, false);
    _head record;
    _result claim_result;
BEGIN
    -- The first 100 rows have every ready task and the next due time if there are no more, or if they reach
    -- the future tasks of the lowest priority.
    SELECT (count(*) < 100 OR bool_or(due_at > _now AND priority = (
                SELECT priority FROM work WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash
                ORDER BY priority, due_at DESC LIMIT 1)))
           AND count(*) FILTER (WHERE free_at <= _now) <= 1
           AND NOT _contended AND current_setting('transaction_read_only') = 'off'
           AND NOT EXISTS (SELECT FROM queue WHERE name = _queue AND (
                paused OR num_nonnulls(concurrency, rate_count, tenant_concurrency, tenant_rate_count) > 0))
           AND NOT EXISTS (SELECT FROM limit_override WHERE queue = _queue)
           AND (SELECT true FROM work WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, true)
                ORDER BY priority, due_at DESC LIMIT 1) IS NULL AS is_short,
           min(place) FILTER (WHERE free_at <= _now) AS place,
           min(free_at) FILTER (WHERE free_at > _now AND free_at < 'infinity') AS next_at,
           clock_timestamp() AS ended
    INTO _head
    FROM (SELECT ctid AS place, priority, due_at, greatest(due_at, lease_until) AS free_at FROM work
          WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash AND queue = _queue
          ORDER BY priority DESC, due_at LIMIT 100) first_rows;
    IF NOT _head.is_short THEN
        RETURN NULL;
    END IF;

    IF _head.place IS NOT NULL THEN
        UPDATE work
        SET token = _token, lease_until = _now + seconds(_lease), worker = _worker, started_at = _now,
            attempt = attempt + 1, first_due_at = NULL
        WHERE ctid = (SELECT ctid FROM work
                      WHERE ctid = _head.place AND queue = _queue AND due_at <= _now AND token IS NULL AND successor IS NULL
                        AND is_claimable(NULL, start_by, _now)
                      FOR UPDATE SKIP LOCKED)
        RETURNING ARRAY[id], ARRAY[due_at], ARRAY[payload], ARRAY[job], NULL::text[], ARRAY[id], ARRAY[attempt],
                  ARRAY[max_attempts], ARRAY[created_at], ARRAY[array_send(headers)], ARRAY[date_part('epoch', start_by - _now)],
                  ARRAY[group_id], ARRAY[after_group], ARRAY[progress_count], ARRAY[progress_note],
                  CASE WHEN NOT needs_finish THEN ARRAY[ctid] END, priority, due_at, id
        INTO _result;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
        _head.next_at := least(_head.next_at, _now + seconds(_lease));
        _ignored := count_claims(_queue, false, _now, 1, _result.last_due);
        IF _with_stats THEN
            _result := with_stats(_result, _queue, false, true);
        END IF;
    END IF;
    _result.is_short := true;
    _result.claimed_at := _now;
    _result.seek_time := date_part('epoch', _head.ended - _now);
    _result.next_in := date_part('epoch', _head.next_at - clock_timestamp());
    -- As in claim_v2, a crash may forget a plain claim.
    _ignored := set_config('synchronous_commit', 'off', true);
    RETURN _result;
END $$;

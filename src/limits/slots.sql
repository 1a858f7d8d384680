-- The slots of a concurrency limit. A slot is a live lease and not a counter, so nothing can leak: the holders that
-- limit_usage records are only an upper bound, which is recounted whenever it matters.
--
-- `work.slot` is 'awaited' if the end of the lease must wake a consumer, and 'lost' if the lease ran out and stopped
-- counting, so that it must not be renewed.

-- Takes its slot from a lease that ran out. NULL means that the row is locked, so a renewal may be committing.
CREATE FUNCTION try_take_slot(_id bigint, _now timestamptz) RETURNS boolean
LANGUAGE sql AS $$
    UPDATE work SET slot = 'lost' WHERE id = (SELECT id FROM work WHERE id = _id AND lease_until <= _now FOR UPDATE SKIP LOCKED)
    RETURNING true
$$;

-- Those of the recorded holders that still have a slot.
CREATE FUNCTION live_holders(_queue text, _holders bigint[], _now timestamptz, _saves boolean) RETURNS TABLE (id bigint)
LANGUAGE sql STABLE AS $$
    SELECT id FROM work WHERE id = ANY (_holders) AND (queue = _queue) IS TRUE
      AND CASE WHEN token IS NULL OR slot = 'lost' THEN false WHEN lease_until > _now THEN true
               WHEN _saves THEN try_take_slot(id, _now) IS NULL ELSE false END
$$;

-- When a scope that may start nothing is to be tried again. It makes sure that a slot which is freed sooner says so, and
-- only those leases pay for that with a slower ack. NULL means that a lease may be ending with no notification.
--
-- With _marks_anew it writes every holder, even one that is marked already. An ack under REPEATABLE READ then fails to
-- serialize, where its snapshot would have hidden the newly blocked turn that it must wake.
CREATE FUNCTION await_allowance(_allowance allowance, _now timestamptz, _marks_anew boolean) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _at timestamptz;
BEGIN
    IF _allowance.cause <> 'concurrency' THEN
        RETURN _allowance.until;
    END IF;
    WITH leases AS MATERIALIZED (
        SELECT id, lease_until, _marks_anew OR slot IS DISTINCT FROM 'awaited' AS needs_mark
        FROM work WHERE id = ANY (_allowance.holders) AND lease_until > _now
    ), marked AS (
        UPDATE work SET slot = 'awaited', needs_finish = true
        WHERE id = ANY (ARRAY(SELECT id FROM work WHERE id = ANY (ARRAY(SELECT id FROM leases WHERE needs_mark)) AND lease_until > _now
                              FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT min(lease_until) INTO _at FROM leases
    HAVING count(*) = (SELECT count(DISTINCT id) FROM unnest(_allowance.holders) id)
       AND count(*) FILTER (WHERE needs_mark) = (SELECT count(*) FROM marked);
    RETURN _at;
END $$;

-- Counts the leases that are older than a concurrency limit against it.
--
-- Leases are not indexed, so it reads every unfinished task of the queue. That is why it follows the change of the limit
-- in a transaction of its own, and keeps claims waiting only after it has read.
CREATE FUNCTION count_older_leases(_queue text) RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM work w WHERE lane BETWEEN lane_of(_queue, false) AND lane_of(_queue, false) + 7 AND queue = _queue
          AND token IS NOT NULL AND (key IS NULL OR id = (SELECT members[1] FROM key_lease WHERE queue = _queue AND key = w.key)));
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_usage AS u (queue, per_tenant, tenant, holders, forget_at)
    SELECT _queue, tenant IS NOT NULL, coalesce(tenant, ''), array_agg(id), clock() + interval '5 seconds'
    FROM (SELECT id, unnest(ARRAY[NULL, coalesce(tenant, '')]) AS tenant FROM work WHERE id = ANY (_ids)) scopes GROUP BY tenant
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = ARRAY(SELECT DISTINCT unnest(u.holders || excluded.holders)), forget_at = greatest(u.forget_at, excluded.forget_at);
END $$;

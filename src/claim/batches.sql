-- The steps of a claim that only keyed queues need. lease/keys.sql explains parking and the keys' locks.

-- Locks the keys of the round's candidates. Keys that others have locked are left out for the rest of the claim.
CREATE FUNCTION open_keys(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _keys text[] := ARRAY(SELECT DISTINCT key FROM work WHERE id = ANY (_claim.candidates));
BEGIN
    _claim.keys := try_lock_keys(_claim.queue, _keys);
    _claim.passed_keys := _claim.passed_keys || ARRAY(SELECT unnest(_keys) EXCEPT SELECT unnest(_claim.keys));
    -- The candidates are read again, since they were found before the lock. A key that has a batch out counts only
    -- through that batch's first message, and only if its lease has run out.
    _claim.found_keys := ARRAY(
        SELECT ROW(key, id, tenant)::found_key FROM (
            SELECT DISTINCT ON (w.key) w.key, c.id, w.tenant, c.n
            FROM unnest(_claim.candidates) WITH ORDINALITY c (id, n), LATERAL (SELECT * FROM work WHERE id = c.id OFFSET 0) w
            WHERE (w.key IN (SELECT unnest(_claim.keys))) IS TRUE AND (w.lease_until > _claim.now) IS NOT TRUE
              AND (SELECT members[1] = c.id OR (members IS NULL AND (revoked_until > _claim.now) IS NOT TRUE)
                   FROM key_lease WHERE queue = _claim.queue AND key = w.key)
            ORDER BY w.key, c.n) first_of_key
        ORDER BY n);
    RETURN _claim;
END $$;

-- The next batch of each found key: its due messages from the front, within the claim's limits. A key belongs to the
-- tenant of its first message, so one that was found in another tenant's turn has no batch here.
CREATE FUNCTION next_batches(_claim claim_state, _keys found_key[]) RETURNS SETOF offer
LANGUAGE sql STABLE AS $$
    SELECT n, min(found_id), min(key), array_agg(id ORDER BY position), sum(bytes)::bigint, bool_and(can_prefetch)
    FROM (SELECT k.ordinality AS n, k.id AS found_id, k.key, m.id, m.can_prefetch, m.bytes,
                 row_number() OVER so_far AS position, bool_and(m.is_due) OVER so_far AS is_due,
                 bool_and(m.can_batch) OVER so_far AND sum(m.bytes) OVER so_far <= _claim.batch_bytes AS fits,
                 first_value(m.tenant) OVER so_far IS NOT DISTINCT FROM k.tenant AS is_own
          FROM unnest(_keys) WITH ORDINALITY k, key_front(_claim.queue, k.key, _claim.batch_count, _claim.now, _claim.lease_until) m
          WINDOW so_far AS (PARTITION BY k.ordinality ORDER BY m.at, m.order_id ROWS UNBOUNDED PRECEDING)) front
    WHERE is_own AND is_due AND (position = 1 OR fits) AND position <= _claim.batch_count
    GROUP BY n ORDER BY n
$$;

-- Ends a round. It gives the admitted keys their batches, and parks the candidates that have to wait. _unreached are the
-- keys for which there was no room, and which therefore keep their places in the queue.
CREATE FUNCTION close_keys(_claim claim_state, _admitted offer[], _unreached text[]) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _waiting text[] := ARRAY(SELECT unnest(_claim.keys) EXCEPT SELECT unnest(_unreached) EXCEPT SELECT key FROM unnest(_admitted));
    _parked integer;
BEGIN
    UPDATE key_lease k SET members = o.members, revoked_id = NULL, revoked_token = NULL, revoked_until = NULL
    FROM (SELECT (SELECT ctid FROM key_lease WHERE queue = _queue AND key = a.key) AS place, members FROM unnest(_admitted) a OFFSET 0) o
    WHERE k.ctid = o.place;

    -- A batch's first message must be unparked, because the end of its lease is found through it.
    UPDATE work SET lane = lane & ~parked_bit()
    WHERE id = ANY (ARRAY(SELECT members[1] FROM unnest(_admitted) WHERE members[1] <> found_id)) AND is_parked(lane);
    UPDATE work w SET lane = lane | parked_bit(), scan_at = least(due_at, scan_at)
    WHERE id = ANY (ARRAY(SELECT unnest(_claim.candidates) EXCEPT SELECT unnest(_claim.ids)))
      AND (key IN (SELECT unnest(_claim.keys))) IS TRUE AND key NOT IN (SELECT unnest(_unreached))
      AND id IS DISTINCT FROM (SELECT members[1] FROM key_lease WHERE queue = _queue AND key = w.key);
    GET DIAGNOSTICS _parked = ROW_COUNT;

    IF _waiting <> '{}' OR _unreached <> '{}' THEN
        PERFORM drop_idle_key_rows(_queue, _waiting || _unreached),
                advance_keys(array_fill(_queue, ARRAY[cardinality(_waiting)]), _waiting);
    END IF;
    _claim.effort := _claim.effort + _parked;
    -- A flood of messages for one key must not keep the others waiting, so later claims park the rest of it.
    IF _claim.effort >= 2000 THEN
        _claim.passed_keys := _claim.passed_keys || _claim.keys;
    END IF;
    RETURN _claim;
END $$;

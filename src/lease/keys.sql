-- Keys. A key's messages run in order, and only one batch of them is out at a time.
--
-- Order. A message that is due when it joins its key is "in line", and is ordered by an id, so that a step of the clock
-- cannot reorder it. A negative id puts a message that was handed back before the rest. A timer has its due time in
-- `order_at`, and key_front merges the timers into the line.
--
-- Parking. A claim finds a key through any of its messages that is not parked. An enqueue leaves one due message of
-- each key, priority and tenant unparked, so it need not lock the key. A claim that meets a message which has to wait parks
-- it, so that no later claim steps over it.
-- This holds throughout: a key that has parked messages either has a batch out, or has its first message unparked.
--
-- Locking. A key's lock is its row in `key_lease`, and every change to its messages takes it. A key that has no row is
-- locked by inserting one. Deleting the row again does not end the lock, which lasts until the transaction ends.

CREATE FUNCTION in_line() RETURNS timestamptz IMMUTABLE RETURN timestamptz '1970-01-01 00:00+00';
CREATE FUNCTION handed_back(_order_id bigint) RETURNS bigint IMMUTABLE RETURN _order_id - (1::bigint << 62);

-- Up to _count of the first messages in line and as many timers. ORDER BY at, order_id gives the key's order. Only a message
-- that `can_batch` may share a batch, so that a neighbour's failure costs it one attempt at most, and never its last.
CREATE FUNCTION key_front(_queue text, _key text, _count integer, _now timestamptz, _lease_until timestamptz DEFAULT NULL)
RETURNS TABLE (at timestamptz, is_due boolean, id bigint, order_id bigint, can_batch boolean, can_prefetch boolean, tenant text,
               lane bigint, bytes integer)
LANGUAGE sql STABLE AS $$
    WITH message AS NOT MATERIALIZED (
        SELECT order_at, due_at, is_due(work, _now), id, order_id, attempt = 0 AND max_attempts > 1 AS can_batch,
               can_prefetch(work, _lease_until), tenant, lane, octet_length(payload) AS bytes
        FROM work WHERE queue = _queue AND key = _key AND NOT has_expired(start_by, _now))
    -- The running maximum keeps the line in its order when due times are not, as after a step of the clock.
    SELECT CASE WHEN order_id < 0 THEN in_line()
                ELSE least(_now, max(due_at) FILTER (WHERE order_id > 0) OVER (ORDER BY order_id ROWS UNBOUNDED PRECEDING)) END,
           is_due, id, order_id, can_batch, can_prefetch, tenant, lane, bytes
    -- A message that runs alone ends the batch, so a key full of retries must not be read a whole batch deep for each.
    FROM (SELECT * FROM message WHERE order_at = in_line() ORDER BY order_id LIMIT CASE
              WHEN _count > 1 AND (SELECT can_batch FROM message WHERE order_at = in_line() ORDER BY order_id LIMIT 1) THEN _count
              ELSE 1 END) line
    UNION ALL
    (SELECT order_at, order_at <= _now, id, order_id, can_batch, can_prefetch, tenant, lane, bytes FROM message
     WHERE order_at > in_line() AND order_at < 'infinity' ORDER BY order_at, order_id LIMIT _count)
$$;

-- Locks keys that have no row, and returns those that it got. The insert waits for a transaction that has inserted the
-- same key, which may stay open for long, so it gives up soon and tries each half alone.
CREATE FUNCTION insert_key_rows(_queue text, _keys text[]) RETURNS text[]
LANGUAGE plpgsql STRICT SET lock_timeout = '20ms' AS $$
DECLARE
    _half integer := cardinality(_keys) / 2;
    _locked text[];
BEGIN
    WITH inserted AS (INSERT INTO key_lease (queue, key) SELECT _queue, unnest(_keys) ON CONFLICT DO NOTHING RETURNING key)
    SELECT array_agg(key) INTO _locked FROM inserted;
    RETURN _locked;
EXCEPTION WHEN lock_not_available THEN
    RETURN CASE WHEN _half > 0 THEN insert_key_rows(_queue, _keys[:_half]) || insert_key_rows(_queue, _keys[_half + 1:]) END;
END $$;

-- Locks those of the keys that nobody else has locked, and returns them.
--
-- Before it inserts a key's row it locks the key's first message. A rival sees that lock and passes the key over,
-- where it would have to wait for the insert. These are row locks, of which a statement may take any number.
CREATE FUNCTION try_lock_keys(_queue text, _keys text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _locked text[];
    _rowless text[];
BEGIN
    SELECT array_agg(k.key) FILTER (WHERE got.key IS NOT NULL),
           -- NOT EXISTS would let the planner read the whole table into a hash.
           array_agg(k.key) FILTER (WHERE got.key IS NULL AND (SELECT true FROM key_lease WHERE queue = _queue AND key = k.key) IS NULL
               AND (SELECT true FROM work WHERE ctid = (SELECT ctid FROM work WHERE queue = _queue AND key = k.key
                                                        ORDER BY order_at, order_id LIMIT 1) FOR UPDATE SKIP LOCKED))
    INTO _locked, _rowless
    FROM unnest(_keys) k (key) LEFT JOIN LATERAL (
        SELECT key FROM key_lease WHERE queue = _queue AND key = k.key FOR UPDATE SKIP LOCKED) got ON true;
    RETURN coalesce(_locked || insert_key_rows(_queue, _rowless), '{}');
END $$;

-- Locks the keys, and waits for the transactions that have them.
CREATE FUNCTION lock_keys(_queue text, _keys text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _key text;
BEGIN
    FOREACH _key IN ARRAY _keys LOOP
        PERFORM FROM key_lease WHERE queue = _queue AND key = _key FOR UPDATE;
        CONTINUE WHEN FOUND;
        -- If a row has appeared meanwhile, this locks it and changes nothing.
        INSERT INTO key_lease (queue, key) VALUES (_queue, _key) ON CONFLICT (queue, key) DO UPDATE SET members = NULL WHERE false;
        -- The first message is locked for try_lock_keys to see. To hold it while waiting for the key could deadlock.
        PERFORM FROM work WHERE queue = _queue AND key = _key ORDER BY order_at, order_id LIMIT 1 FOR UPDATE;
    END LOOP;
    RETURN _keys;
END $$;

-- Deletes the rows of locked keys that have no holder.
CREATE FUNCTION drop_idle_key_rows(_queue text, _keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM key_lease WHERE queue = _queue AND key = ANY (_keys) AND members IS NULL AND (revoked_until > clock()) IS NOT TRUE;
END $$;

-- Unparks the first message of each locked key that has no batch out. Call it after any change to a key's messages.
-- The arrays are parallel. A key whose first message was parked goes to the back of the queue, so that no key hogs it.
--
-- It also writes the row that the parked messages now rely on. A REPEATABLE READ transaction that removes that row
-- with an older snapshot then fails to serialize, where it would have missed them and left them parked for ever.
CREATE FUNCTION advance_keys(_queues text[], _keys text[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now timestamptz := clock();
    _ignored record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT k.*, l.* FROM (SELECT DISTINCT * FROM unnest(_queues, _keys) k (queue, key)) k LEFT JOIN LATERAL (
            SELECT ctid AS place, members, CASE WHEN revoked_until > _now THEN revoked_until END AS not_before
            FROM key_lease WHERE queue = k.queue AND key = k.key OFFSET 0) l ON true
    ), held AS (
        UPDATE key_lease SET members = members WHERE ctid = ANY (ARRAY(SELECT place FROM given))
    ), moved AS (
        UPDATE work w
        -- A timer that has come due gets a later position here, for which it must not wait if the clock is set back.
        SET lane = lane & ~parked_bit(), is_timer = (is_timer AND due_at > _now) OR f.not_before IS NOT NULL,
            scan_at = greatest(due_at, f.not_before, CASE WHEN is_parked(lane) THEN _now ELSE least(scan_at, _now) END)
        FROM (SELECT (SELECT ctid FROM work WHERE id = first.id) AS place, not_before FROM given k, LATERAL (
                  SELECT id FROM key_front(k.queue, k.key, 1, _now) ORDER BY at, order_id LIMIT 1) first
              WHERE members IS NULL OFFSET 0) f
        WHERE w.ctid = f.place
        RETURNING id, queue, tenant
    )
    SELECT count(notify(work_topic(queue, true))), ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL)) INTO _ignored FROM moved;
END $$;

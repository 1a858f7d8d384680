-- A key's bookkeeping. Every committed message is covered by a marker, or by a key row that is leased or
-- due no later than the message. Only the transaction that has locked the key row changes either.
--
-- A key that has no row is locked by inserting one, which the unique index lets only one transaction do.
-- That insert would wait for a rival, so the key's markers are locked first, and a rival that must not
-- wait sees those locks and passes the key over. These are all row locks, of which a statement may take
-- any number.

-- Locks those of the keys that nobody else has locked, and returns them.
CREATE OR REPLACE FUNCTION try_lock_keys(_queue text, _keys text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _locked text[];
    _rowless text[];
BEGIN
    SELECT array_agg(k.key) FILTER (WHERE got.key IS NOT NULL),
           -- NOT EXISTS would let the planner read the whole table into a hash.
           array_agg(k.key) FILTER (WHERE got.key IS NULL AND (
               SELECT true FROM work WHERE queue = _queue AND key = k.key AND ticket = 0) IS NULL)
    INTO _locked, _rowless
    FROM unnest(_keys) k (key) LEFT JOIN LATERAL (
        SELECT key FROM work WHERE queue = _queue AND key = k.key AND ticket = 0 FOR UPDATE SKIP LOCKED) got ON true;
    IF _rowless IS NULL THEN
        RETURN coalesce(_locked, '{}');
    END IF;

    WITH created AS (
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant)
        SELECT nextval('task_id'), 0, _queue, true, k.key, coalesce(oldest.due_at, clock_timestamp()),
               clock_timestamp(), coalesce(oldest.priority, 0), oldest.tenant
        FROM unnest(_rowless) k (key) LEFT JOIN LATERAL (
            SELECT due_at, priority, tenant FROM work WHERE queue = _queue AND key = k.key AND ticket > 0
            ORDER BY ticket LIMIT 1) oldest ON true
        -- This stops at the first marker that it cannot lock, so that two claims do not each get half.
        WHERE (SELECT true FROM (SELECT ctid FROM work WHERE queue = _queue AND key = k.key AND ticket > 0
                                 ORDER BY ticket LIMIT 100) marker
               WHERE (SELECT true FROM work WHERE ctid = marker.ctid FOR UPDATE SKIP LOCKED) IS NULL LIMIT 1) IS NULL
        ON CONFLICT DO NOTHING
        RETURNING key
    )
    SELECT _locked || array_agg(key) INTO _locked FROM created;
    RETURN coalesce(_locked, '{}');
END $$;

-- Locks one key. Without _wait, it returns false if another transaction has it.
CREATE OR REPLACE FUNCTION lock_key(_queue text, _key text, _wait boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT _wait THEN
        RETURN try_lock_keys(_queue, ARRAY[_key]) <> '{}';
    END IF;
    PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket = 0 FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket > 0 ORDER BY ticket LIMIT 100 FOR UPDATE;
        -- If a row has appeared meanwhile, this locks it and changes nothing.
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority)
        VALUES (nextval('task_id'), 0, _queue, true, _key, clock_timestamp(), clock_timestamp(), 0)
        ON CONFLICT (queue, key, ticket) WHERE key IS NOT NULL DO UPDATE SET keyed = true WHERE false;
    END IF;
    RETURN true;
END $$;

-- Deletes up to 10,000 markers of each locked key, and returns how many. The caller must then read the
-- keys' messages, or update their leased rows. A marker that is left over only costs a later claim a step.
CREATE OR REPLACE FUNCTION delete_markers(_queue text, _keys text[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    _deleted integer;
BEGIN
    DELETE FROM work WHERE ctid = ANY (ARRAY(
        SELECT marker.ctid FROM unnest(_keys) k (key), LATERAL (
            SELECT ctid FROM work WHERE queue = _queue AND key = k.key AND ticket > 0
            ORDER BY ticket LIMIT 10000 FOR UPDATE SKIP LOCKED) marker));
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    RETURN _deleted;
END $$;

-- Ends the leases of locked keys. A key with messages left goes to the back of the queue, so that a long
-- key takes turns with the others, and the row of any other is deleted. Returns whether messages are left.
CREATE OR REPLACE FUNCTION free_keys(_queue text, _keys text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _ignored integer := delete_markers(_queue, _keys);
    _now timestamptz := clock_timestamp();
BEGIN
    WITH freed AS MATERIALIZED (
        SELECT (SELECT ctid FROM work WHERE queue = _queue AND key = k.key AND ticket = 0) AS place, head.*
        FROM unnest(_keys) k (key) LEFT JOIN LATERAL (
            SELECT due_at, priority, tenant FROM message
            WHERE queue = _queue AND key = k.key AND (start_by IS NULL OR start_by > _now)
            ORDER BY fresh, first_due_at, id LIMIT 1) head ON true
    ), emptied AS (
        DELETE FROM work WHERE ctid = ANY (ARRAY(SELECT place FROM freed WHERE due_at IS NULL))
    )
    UPDATE work w
    SET due_at = greatest(f.due_at, _now), priority = f.priority, tenant = f.tenant, first_due_at = NULL,
        token = NULL, lease_until = NULL, worker = NULL, started_at = NULL, members = NULL, revoked = false
    FROM freed f WHERE w.ctid = f.place AND f.due_at IS NOT NULL;
    RETURN FOUND;
END $$;

-- Puts claimed messages back at the front of their key, to be tried again at _due_at.
CREATE OR REPLACE FUNCTION requeue_messages(_ids bigint[], _due_at timestamptz, _refund_attempt boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE message SET fresh = false, due_at = _due_at, attempt = attempt - _refund_attempt::integer WHERE id = ANY (_ids);
END $$;

-- Finishes messages of a locked key as cancelled or purged. The key's holder may have some of them.
CREATE OR REPLACE FUNCTION remove_messages(_queue text, _key text, _ids bigint[], _state text, _error text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _row work;
BEGIN
    PERFORM finish_tasks(_ids, _state, _error, NULL);
    SELECT * INTO _row FROM work WHERE queue = _queue AND key = _key AND ticket = 0;
    IF _row.members && _ids THEN
        -- The key stays leased, so that nobody else runs it while its holder is still stopping.
        PERFORM requeue_messages(_row.members, clock_timestamp(), true);
        UPDATE work SET revoked = true, members = NULL WHERE id = _row.id;
        PERFORM notify('revoked');
    END IF;
    IF _row.token IS NULL OR (_row.members && _ids AND _row.lease_until <= clock_timestamp()) THEN
        PERFORM notify(work_topic(_queue, true)) WHERE free_keys(_queue, ARRAY[_key]);
    END IF;
END $$;

-- A key's bookkeeping. Every committed message is covered by a ticket, or by a key's row that is
-- leased or due no later than the message. Only whoever has locked the key changes either.

-- Locks a key: its row, and an advisory lock that stands in while there is no row.
CREATE OR REPLACE FUNCTION lock_key(_queue text, _key text, _wait boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _lock bigint := hashtextextended(_key, lock_id('key', _queue));
BEGIN
    IF _wait THEN
        PERFORM pg_advisory_xact_lock(_lock);
        PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket = 0 FOR UPDATE;
        RETURN true;
    ELSIF NOT pg_try_advisory_xact_lock(_lock) THEN
        RETURN false;
    END IF;
    PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket = 0 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        RETURN true;
    END IF;
    RETURN NOT EXISTS (SELECT FROM work WHERE queue = _queue AND key = _key AND ticket = 0);
END $$;

-- Drops a bounded number of a locked key's tickets, and returns how many. The caller must then read
-- the key's messages, or update its leased row.
CREATE OR REPLACE FUNCTION drop_tickets(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    _dropped integer;
BEGIN
    DELETE FROM work WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM work WHERE queue = _queue AND key = _key AND ticket > 0 ORDER BY ticket LIMIT 10000));
    GET DIAGNOSTICS _dropped = ROW_COUNT;
    RETURN _dropped;
END $$;

-- Frees a locked key. Its row goes to the back of the queue, so that a long key takes turns with
-- the others, or is deleted. Returns whether messages are left.
CREATE OR REPLACE FUNCTION free_key(_queue text, _key text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _dropped integer := drop_tickets(_queue, _key);
    _head record;
BEGIN
    SELECT due_at, priority INTO _head FROM message WHERE queue = _queue AND key = _key
    ORDER BY fresh, first_due_at, id LIMIT 1;
    IF NOT FOUND THEN
        DELETE FROM work WHERE queue = _queue AND key = _key AND ticket = 0;
        RETURN false;
    END IF;
    INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority)
    VALUES (nextval('task_id'), 0, _queue, true, _key, greatest(_head.due_at, clock_timestamp()),
            clock_timestamp(), _head.priority)
    ON CONFLICT (queue, key, ticket) WHERE key IS NOT NULL DO UPDATE
    SET due_at = excluded.due_at, priority = excluded.priority,
        token = NULL, lease_until = NULL, members = NULL, revoked = false;
    RETURN true;
END $$;

-- Puts claimed messages back at the front of their key, to be tried again at _due_at.
CREATE OR REPLACE FUNCTION hand_back(_ids bigint[], _due_at timestamptz, _refund integer, _error text)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE message
    SET fresh = false, due_at = _due_at, attempt = attempt - _refund, last_error = coalesce(_error, last_error)
    WHERE id = ANY (_ids);
END $$;

-- Ends messages of a locked key, some of which its holder may have.
CREATE OR REPLACE FUNCTION withdraw(_queue text, _key text, _ids bigint[], _state text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _row work;
BEGIN
    PERFORM finish(_ids, _state, NULL, NULL);
    SELECT * INTO _row FROM work WHERE queue = _queue AND key = _key AND ticket = 0;
    IF _row.members && _ids THEN
        -- The key stays leased, so that nobody else runs it while its holder is still stopping.
        PERFORM hand_back(_row.members, clock_timestamp(), 1, NULL);
        UPDATE work SET revoked = true, members = NULL WHERE id = _row.id;
        PERFORM announce('revoked');
    END IF;
    IF _row.token IS NULL OR (_row.members && _ids AND _row.lease_until <= clock_timestamp()) THEN
        PERFORM announce(work_topic(_queue, true)) WHERE free_key(_queue, _key);
    END IF;
END $$;

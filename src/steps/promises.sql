-- Promises, and how their values reach the steps that wait for them.
--
-- Resolving only inserts a row, so a caller's open transaction holds no task. A value is delivered in three places:
--
--  1. The resolving transaction delivers it as it commits, to the waits that it can see. This is the fast way.
--  2. A task looks for it when it records its wait, and again, in a later transaction, when it suspends.
--  3. Upkeep delivers every promise once more after its commit.
--
-- The last two lose no wake-up, whatever the order of commits. If upkeep does not see a wait, then the promise committed
-- before that wait did, and the task finds it when it suspends. If upkeep does see the wait, it locks the task, and so
-- comes wholly before the suspension or wholly after it.

-- Gives a promise's value to up to 1,000 tasks that wait for it, and wakes them. False means that some may be left.
CREATE FUNCTION deliver_promise(_promise promise) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _waiting bigint[] := ARRAY(
        SELECT task_id FROM step s WHERE promise = _promise.name AND finished_at IS NULL AND answers(_promise, s)
          AND (SELECT true FROM work WHERE id = s.task_id) LIMIT 1000);
    _locked bigint[];
    _suspended bigint[];
BEGIN
    IF _waiting = '{}' THEN
        RETURN true;
    END IF;
    _locked := lock_tasks(_waiting, false);
    WITH answered AS (
        UPDATE step s SET finished_at = _now, value = _promise.value
        WHERE task_id = ANY (_locked) AND (promise = _promise.name AND finished_at IS NULL AND answers(_promise, s)) IS TRUE
        RETURNING task_id
    )
    SELECT array_agg(id) INTO _suspended FROM work
    WHERE id = ANY (ARRAY(SELECT task_id FROM answered)) AND token IS NULL AND is_timer AND due_at > _now;
    IF _suspended IS NOT NULL THEN
        PERFORM requeue_tasks(_suspended, array_fill(_now, ARRAY[cardinality(_suspended)]));
    END IF;
    RETURN _waiting <@ _locked AND cardinality(_waiting) < 1000;
END $$;

-- It has its owner's rights, because it runs as whoever commits. At a stricter isolation level it would miss the waits that
-- are newer than the snapshot, and fail the caller's commit over a task that has changed since, so it calls upkeep instead.
CREATE FUNCTION deliver_on_commit() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER {entry} AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM notify('maintenance');
    ELSIF NOT deliver_promise(NEW) THEN
        PERFORM notify('maintenance');
    END IF;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER deliver_on_commit AFTER INSERT ON promise DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION deliver_on_commit();

-- Upkeep for up to _limit promises: it delivers the new ones, and deletes those that nobody can need. Returns when it is
-- next needed.
CREATE FUNCTION maintain_promises(_limit integer, _now timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _promise promise;
BEGIN
    FOR _promise IN SELECT * FROM promise WHERE upkeep_at <= _now ORDER BY upkeep_at LIMIT _limit FOR UPDATE SKIP LOCKED LOOP
        _limit := _limit - 1;
        IF NOT deliver_promise(_promise) THEN
            UPDATE promise SET upkeep_at = _now + interval '0.1 seconds' WHERE name = _promise.name;
        ELSIF _promise.expires_at <= _now OR (_promise.child IS NOT NULL AND NOT has_parent(_promise.child)) THEN
            DELETE FROM promise WHERE name = _promise.name;
        ELSE
            UPDATE promise SET upkeep_at = CASE WHEN child IS NULL THEN expires_at ELSE _now + interval '1 day' END
            WHERE name = _promise.name;
        END IF;
    END LOOP;
    RETURN CASE WHEN _limit = 0 THEN _now ELSE (SELECT revisit_at(upkeep_at, _now) FROM promise ORDER BY upkeep_at LIMIT 1) END;
END $$;

-- Public: resolves a promise, and keeps its value for seven days. False means that it has a value already, which stays.
--
-- It has its owner's rights, so producers can call it.
CREATE OR REPLACE FUNCTION resolve(name text, value bytea, autocommit boolean DEFAULT false) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER {entry} AS $$
DECLARE
    -- A name that an open transaction has resolved must not tie up one of the library's connections.
    _ignored text := CASE WHEN autocommit THEN begin_own_transaction() || set_config('lock_timeout', '50ms', true) END;
    _now timestamptz := clock();
    _expires_at timestamptz := (SELECT expires_at FROM promise p WHERE p.name = resolve.name);
BEGIN
    _ignored := refuse(coalesce(name_problem('a promise''s name', coalesce(name, '')), CASE
        WHEN starts_with(name, 'pgwake:') THEN 'a promise''s name must not start with pgwake:, which is reserved'
        WHEN value IS NULL THEN 'a promise''s value must not be NULL'
        WHEN octet_length(value) > 1048576 THEN 'a promise''s value must be at most 1048576 bytes long' END));
    IF _expires_at > _now THEN
        RETURN false;
    ELSIF _expires_at IS NOT NULL THEN
        DELETE FROM promise p WHERE p.name = resolve.name AND (expires_at <= _now) IS TRUE;
    END IF;
    INSERT INTO promise (name, value, resolved_at, expires_at, upkeep_at)
    VALUES (resolve.name, resolve.value, _now, _now + interval '168 hours', '-infinity') ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- Public: the same, with the value stored as UTF-8.
CREATE OR REPLACE FUNCTION resolve(name text, value text DEFAULT 'null') RETURNS boolean
RETURN resolve(name, convert_to(value, 'UTF8'));

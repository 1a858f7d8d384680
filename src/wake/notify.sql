-- Every notification goes out on the channel named after the schema, with a topic as its payload.
CREATE FUNCTION notify(_topic text) RETURNS boolean
RETURN pg_notify(current_schema(), _topic) IS NULL;

CREATE FUNCTION work_topic(_queue text, _keyed boolean) RETURNS text IMMUTABLE
RETURN CASE WHEN _keyed THEN 'keyed:' ELSE 'plain:' END || _queue;

-- Wakes a queue's consumers of both kinds, since they share its settings and limits.
CREATE FUNCTION notify_consumers(_queue text) RETURNS boolean
RETURN notify(work_topic(_queue, false)) = notify(work_topic(_queue, true));

-- Keeps other transactions from relying on this one's notification, because its commit may yet wait or fail.
CREATE FUNCTION notify_alone() RETURNS text
RETURN set_config('pgwake.notify_calls', '8', true);

-- Notifies, unless another transaction that is committing now does. Call it only just before the commit.
--
-- A commit that notifies holds a server-wide lock through its flush, so such commits cannot share one.
-- Of the enqueues that commit together, only the one that gets the `notifier` lock notifies. All hold
-- `committing` until they are visible, and a consumer that finds that lock taken polls again.
CREATE FUNCTION notify_once(_topic text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _calls integer := coalesce(nullif(current_setting('pgwake.notify_calls', true), ''), '0')::integer;
    _ignored text;
BEGIN
    -- A transaction takes these locks at most 8 times, as the lock table is small. A serializable one
    -- may yet fail to commit, so nobody may rely on it.
    IF _calls >= 8 OR current_setting('transaction_isolation') = 'serializable' THEN
        RETURN notify(_topic);
    END IF;
    _ignored := set_config('pgwake.notify_calls', (_calls + 1)::text, true);
    RETURN CASE
        WHEN NOT pg_try_advisory_xact_lock_shared(lock_id('committing', _topic)) THEN notify(_topic)
        -- The lock changes every 20 ms, so a stalled notifier silences nobody for longer.
        WHEN pg_try_advisory_xact_lock(
            lock_id('notifier', _topic) # floor(date_part('epoch', clock()) * 50)::bigint) THEN notify(_topic)
    END;
END $$;

-- Fires for a new row that asks for a notification.
--
-- In a caller's transaction a deferred trigger is no proof that the commit is next: SET CONSTRAINTS can
-- fire it early, and a later one can be slow or fail. So it queues a second deferred trigger, which runs
-- after all the others. Before PostgreSQL 18 both run as whoever commits, who may have no rights here.
CREATE FUNCTION notify_on_commit() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    _place tid;
    _topic text := work_topic(NEW.queue, NEW.key IS NOT NULL);
    _ignored boolean;
BEGIN
    IF NEW.created_at < clock() - interval '0.5 seconds' THEN
        -- Consumers may have resumed their scans after this row, so they are first told from which second to read again.
        _ignored := notify('late:' || floor(date_part('epoch', NEW.created_at)) || ':' || _topic);
        _ignored := notify(_topic);
    ELSIF is_own_transaction() THEN
        _ignored := notify_once(_topic);
    ELSE
        INSERT INTO commit_notification VALUES (_topic) RETURNING ctid INTO _place;
        DELETE FROM commit_notification WHERE ctid = _place;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION notify_last() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    -- This trigger runs inside the first one only if constraints are immediate, and then the commit may be far off.
    _ignored boolean := CASE WHEN pg_trigger_depth() > 1 THEN notify(NEW.topic) ELSE notify_once(NEW.topic) END;
BEGIN
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER notify_on_commit AFTER INSERT ON work DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.notifies) EXECUTE FUNCTION notify_on_commit();
CREATE CONSTRAINT TRIGGER notify_last AFTER INSERT ON commit_notification DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION notify_last();

-- Whether an enqueue may be about to become visible without a notification of its own. It takes the lock
-- only to test it, and CASE makes sure that the unlock follows.
CREATE FUNCTION is_committing(_lock bigint) RETURNS boolean
RETURN CASE WHEN pg_try_advisory_lock(_lock) THEN NOT pg_advisory_unlock(_lock) ELSE true END;

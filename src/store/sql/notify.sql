-- Every notification goes out on the channel named after the schema, with a topic as its payload.
CREATE OR REPLACE FUNCTION announce(_topic text) RETURNS boolean
LANGUAGE sql
RETURN pg_notify(current_schema(), _topic) IS NULL;

CREATE OR REPLACE FUNCTION work_topic(_queue text, _keyed boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _keyed THEN 'keyed:' ELSE 'plain:' END || _queue;

-- The advisory lock for one _purpose and _name in this schema.
CREATE OR REPLACE FUNCTION lock_id(_purpose text, _name text) RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(_name, hashtextextended(_purpose || current_schema()::text, 0));

-- For the library's own transactions, which must not hold a shared connection behind a long lock.
CREATE OR REPLACE FUNCTION limit_lock_waits() RETURNS text
LANGUAGE sql
RETURN set_config('lock_timeout', '2s', true);

-- A commit that notifies holds a server-wide lock through its flush. So, of the enqueues that are
-- committing together, only one notifies: the ringer. The others hold `committing` until they are
-- visible, and a consumer that finds that lock taken looks again rather than sleep.
--
-- Before PostgreSQL 18 a deferred trigger runs as whoever commits, who may have no rights in this schema.
CREATE OR REPLACE FUNCTION ring() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    _topic text := work_topic(NEW.queue, NEW.keyed);
    _rung text := coalesce(current_setting('pgwake.rung', true), '');
    _quiet boolean := false;
BEGIN
    -- A transaction takes these locks at most 8 times, as the lock table is small. A serializable
    -- one may yet fail to commit, so nobody may rely on it.
    IF length(_rung) < 8 AND current_setting('transaction_isolation') <> 'serializable' THEN
        _rung := set_config('pgwake.rung', _rung || '.', true);
        -- The ringer's lock changes every 20 ms, so a stalled ringer silences nobody for longer.
        _quiet := pg_try_advisory_xact_lock_shared(lock_id('committing', _topic))
            AND NOT pg_try_advisory_xact_lock(
                lock_id('ringer', _topic) # floor(date_part('epoch', clock_timestamp()) * 50)::bigint);
    END IF;
    IF NOT _quiet THEN
        _quiet := announce(_topic);
    END IF;
    RETURN NULL;
END $$;

IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'work'::regclass AND tgname = 'doorbell') THEN
    CREATE CONSTRAINT TRIGGER doorbell AFTER INSERT ON work DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.rings) EXECUTE FUNCTION ring();
END IF;

-- Whether an enqueue may be about to become visible without a notification of its own.
CREATE OR REPLACE FUNCTION is_committing(_lock bigint) RETURNS boolean
LANGUAGE sql
RETURN NOT (pg_try_advisory_lock(_lock) AND pg_advisory_unlock(_lock));

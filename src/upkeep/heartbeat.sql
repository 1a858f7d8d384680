-- The list of workers. Each sends a heartbeat with its broker's upkeep statement.

-- Stores a worker's heartbeat, and drops the workers that have been silent for an hour. Returns how many
-- workers would race for one of its tasks: itself, and the live ones that have the same queues and a free thread.
CREATE FUNCTION store_heartbeat(
    _id bigint, _name text, _version text, _label text, _plain_queues text[], _keyed_queues text[],
    _threads integer, _busy_threads integer, _listening boolean, _uptime float8)
RETURNS integer
LANGUAGE sql {bounded_entry} AS $$
    INSERT INTO heartbeat
    VALUES (_id, clock() - seconds(_uptime), clock(), _threads, _busy_threads, _listening,
            _name, _version, _label, _plain_queues, _keyed_queues)
    ON CONFLICT (id) DO UPDATE
    SET seen_at = excluded.seen_at, threads = _threads, busy_threads = _busy_threads, listening = _listening,
        plain_queues = _plain_queues, keyed_queues = _keyed_queues;
    DELETE FROM heartbeat WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM heartbeat WHERE seen_at <= statement_clock() - interval '1 hour' FOR UPDATE SKIP LOCKED));
    SELECT 1 + count(*) FROM workers WHERE id <> _id AND alive AND busy_threads < threads AND wake_mode = 'listening'
      AND plain_queues = _plain_queues AND keyed_queues = _keyed_queues
$$;

-- Takes a worker that has stopped off the list.
CREATE FUNCTION remove_heartbeat(_id bigint) RETURNS void SET lock_timeout = '2s'
BEGIN ATOMIC DELETE FROM heartbeat WHERE id = _id; END;

-- Public: the workers that were heard from in the last hour. An idle one reports about every 30 s, so
-- a minute of silence means that it is dead or cut off.
CREATE OR REPLACE VIEW workers AS
SELECT id, name, regexp_replace(name, ':\d+$', '') AS host, substring(name FROM ':(\d+)$')::bigint AS pid, version, label,
       plain_queues, keyed_queues, threads,
       CASE WHEN seen_at > statement_clock() - interval '1 minute' THEN busy_threads ELSE 0 END AS busy_threads,
       CASE WHEN listening THEN 'listening' ELSE 'polling' END AS wake_mode,
       started_at, seen_at, seen_at > statement_clock() - interval '1 minute' AS alive
FROM heartbeat
WHERE seen_at > statement_clock() - interval '1 hour';

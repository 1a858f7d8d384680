-- When the lease on a message ends, if its key's holder has it.
CREATE OR REPLACE FUNCTION message_lease(_queue text, _key text, _id bigint) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN (SELECT w.lease_until FROM work w
        WHERE w.queue = _queue AND w.key = _key AND w.ticket = 0 AND _id = ANY (w.members));

CREATE OR REPLACE FUNCTION state_of(_due_at timestamptz, _lease_until timestamptz) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN _lease_until > statement_timestamp() THEN 'running'
            WHEN _due_at > statement_timestamp() THEN 'scheduled'
            ELSE 'ready' END;

-- Public: every task of both kinds of queue. It calls no function that reads a table, so SELECT on
-- the view is the only grant that a reader needs.
CREATE OR REPLACE VIEW tasks AS
SELECT id, queue, key, state_of(due_at, lease_until) AS state, attempt, max_attempts,
       priority::integer, payload, last_error, NULL::bytea AS result, dedup_key, keep,
       created_at, due_at, NULL::timestamptz AS finished_at
FROM work
WHERE NOT keyed
UNION ALL
SELECT m.id, m.queue, m.key, state_of(m.due_at, w.lease_until), m.attempt, m.max_attempts,
       m.priority, m.payload, m.last_error, NULL, m.dedup_key, m.keep,
       m.created_at, m.due_at, NULL
FROM message m
LEFT JOIN work w ON w.queue = m.queue AND w.key = m.key AND w.ticket = 0 AND m.id = ANY (w.members)
UNION ALL
SELECT id, queue, key, state COLLATE "default", attempt, max_attempts,
       priority, payload, last_error, result, dedup_key, keep,
       created_at, NULL, finished_at
FROM finished
WHERE expires_at IS NULL OR expires_at > statement_timestamp();

-- The highest priority under _below among a queue's unfinished tasks of one kind.
CREATE OR REPLACE FUNCTION next_priority(_queue text, _keyed boolean, _below integer) RETURNS smallint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _keyed THEN
        RETURN (SELECT priority FROM message
                WHERE queue = _queue AND priority < _below AND due_at > '-infinity'
                ORDER BY priority DESC, due_at LIMIT 1);
    END IF;
    RETURN (SELECT priority FROM work
            WHERE lane(queue, keyed) = lane(_queue, false) AND queue = _queue AND priority < _below
            ORDER BY priority DESC, due_at LIMIT 1);
END $$;

-- Unfinished tasks of one kind and priority, in index order, from after (_after, _after_id) to
-- _until. It is inlined, so a LIMIT in the caller ends the scan.
CREATE OR REPLACE FUNCTION span(
    _queue text, _keyed boolean, _priority smallint, _after timestamptz, _after_id bigint, _until timestamptz)
RETURNS TABLE (id bigint, due_at timestamptz, created_at timestamptz, state text)
LANGUAGE sql STABLE AS $$
    (SELECT id, due_at, created_at, state_of(due_at, lease_until)
     FROM work
     WHERE NOT _keyed AND lane(queue, keyed) = lane(_queue, false) AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
    UNION ALL
    (SELECT id, due_at, created_at,
            state_of(due_at, CASE WHEN attempt > 0 THEN message_lease(queue, key, id) END)
     FROM message
     WHERE _keyed AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
$$;

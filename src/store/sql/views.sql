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
       priority::integer, payload, last_error, NULL::bytea AS result, dedup_key, keep, created_at,
       CASE WHEN lease_until <= statement_timestamp() THEN greatest(due_at, lease_until)
            ELSE coalesce(first_due_at, due_at) END AS due_at,
       NULL::timestamptz AS finished_at,
       job, jsonb_object(headers) AS headers, tenant, start_by AS expires_at, group_id,
       CASE WHEN lease_until > statement_timestamp() THEN worker END AS worker,
       CASE WHEN lease_until > statement_timestamp() THEN started_at END AS started_at,
       after_group, progress_count, progress_note,
       CASE WHEN lease_until > statement_timestamp() THEN lease_until END AS lease_until
FROM work
WHERE NOT keyed
UNION ALL
SELECT m.id, m.queue, m.key, state_of(m.due_at, w.lease_until), m.attempt, m.max_attempts,
       m.priority, m.payload, m.last_error, NULL, m.dedup_key, m.keep, m.created_at,
       CASE WHEN m.due_at = 'infinity' THEN m.held_due_at ELSE m.due_at END, NULL,
       m.job, jsonb_object(m.headers), m.tenant, m.start_by, m.group_id, w.worker, w.started_at,
       m.after_group, m.progress_count, m.progress_note, w.lease_until
FROM message m
LEFT JOIN work w ON w.queue = m.queue AND w.key = m.key AND w.ticket = 0 AND m.id = ANY (w.members)
                AND w.lease_until > statement_timestamp()
UNION ALL
SELECT id, queue, key, state COLLATE "default", attempt, max_attempts,
       priority, payload, last_error, result, dedup_key, keep, created_at, NULL, finished_at,
       job, jsonb_object(headers), tenant, start_by, group_id, NULL, NULL,
       after_group, progress_count, progress_note, NULL
FROM finished
WHERE expires_at IS NULL OR expires_at > statement_timestamp();

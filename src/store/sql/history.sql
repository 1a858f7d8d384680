-- The history of failed attempts. It is a column of the task's row, so a success writes none.

CREATE OR REPLACE FUNCTION lease_expired_error() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'the lease ran out: its holder crashed, stalled or dropped it';

-- A history with one more attempt. It keeps the first and the latest 19.
CREATE OR REPLACE FUNCTION with_attempt(_history failed_attempt[], _attempt failed_attempt) RETURNS failed_attempt[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN cardinality(_history) >= 20 THEN _history[:1] || _history[3:] ELSE _history END || _attempt;

-- Records that the attempts under the leases of these locked rows failed. The rows are tasks or key rows.
-- _errors runs parallel to _ids, or is NULL if the leases ran out.
CREATE OR REPLACE FUNCTION record_failures(_ids bigint[], _errors text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ignored text;
BEGIN
    WITH failed AS MATERIALIZED (
        SELECT w.*, CASE WHEN _errors IS NULL THEN w.lease_until ELSE _now END AS ended_at,
               CASE WHEN _errors IS NULL THEN lease_expired_error() ELSE f.error END AS error
        FROM unnest(_ids, _errors) f (id, error), LATERAL (
            SELECT ctid AS place, keyed, members, worker, started_at, lease_until FROM work WHERE id = f.id OFFSET 0) w
    ), tasks AS (
        UPDATE work w
        SET last_error = f.error,
            history = with_attempt(w.history, ROW(w.attempt, f.worker, f.started_at, f.ended_at, f.error)::failed_attempt)
        FROM failed f WHERE w.ctid = f.place AND NOT f.keyed
        RETURNING w.queue, w.job, coalesce(w.first_due_at, w.due_at) AS due_at, f.started_at, f.ended_at
    ), messages AS (
        UPDATE message m
        SET last_error = f.error,
            history = with_attempt(m.history, ROW(m.attempt, f.worker, f.started_at, f.ended_at, f.error)::failed_attempt)
        FROM (SELECT (SELECT ctid FROM message WHERE id = member) AS message_place, failed.*
              FROM failed, unnest(members) member OFFSET 0) f
        WHERE m.ctid = f.message_place
        RETURNING m.queue, m.job, m.due_at, f.started_at, f.ended_at
    )
    SELECT log_outcomes('failed', array_agg(queue), array_agg(job), NULL, array_agg(due_at), array_agg(started_at),
                        array_agg(ended_at))
    INTO _ignored FROM (TABLE tasks UNION ALL TABLE messages) attempts;
END $$;

-- Public: the failed attempts of every stored task.
CREATE OR REPLACE VIEW attempts AS
SELECT t.id AS task_id, a.attempt, a.worker, a.started_at, a.ended_at, a.error
FROM (SELECT id, history FROM work WHERE NOT keyed
      UNION ALL SELECT id, history FROM message
      UNION ALL SELECT id, history FROM finished WHERE expires_at IS NULL OR expires_at > statement_timestamp()) t,
     unnest(t.history) a;

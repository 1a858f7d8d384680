-- Format 2: what indexes.sql needs. An upgrade of large tables commits this file first, so that it can build the
-- indexes while the queues run. It then runs again with the rest, so each statement must be safe to repeat.

ALTER TABLE work
    ADD IF NOT EXISTS tenant       text COLLATE "C",
    -- The task's own due time, while due_at is a lease's end, or is infinity to hold the task back.
    ADD IF NOT EXISTS first_due_at timestamptz,
    -- The expiry.
    ADD IF NOT EXISTS start_by     timestamptz,
    ADD IF NOT EXISTS group_id     bigint;

ALTER TABLE message ADD IF NOT EXISTS start_by timestamptz, ADD IF NOT EXISTS group_id bigint;
ALTER TABLE finished ADD IF NOT EXISTS group_id bigint;

-- Stands for a queue in the index, where a number is much cheaper to compare than a name. Scans check
-- the name too, so a collision only costs time. Rows that have a tenant get a range of their own, so
-- that a scan for the others never steps over a tenant's backlog.
CREATE OR REPLACE FUNCTION queue_hash(_queue text, _keyed boolean, _has_tenant boolean) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN hashtextextended(_queue COLLATE "C", _keyed::integer + 2 * _has_tenant::integer);

-- A concurrent build that failed leaves an invalid index, which would pass for a finished one.
FOR _object IN
    SELECT indexrelid::regclass AS name FROM pg_index
    WHERE indrelid IN ('work'::regclass, 'message'::regclass, 'finished'::regclass) AND NOT indisvalid
LOOP
    EXECUTE format('DROP INDEX %s', _object.name);
END LOOP;

-- Format 2: what tasks gain. Format 1's `lane` and `hunt` stay, and so do its functions in a schema
-- that had them, because a 0.1.0 call that waited for this migration still uses them when it goes on.
--
-- A row of `work` is a plain task, a key marker or a key row; docs/architecture.md describes them. The
-- column `ticket` is a marker's own id, and 0 in a key row. The column `rings` asks for a notification.

-- One failed attempt. A task carries its latest ones, so they move and disappear with it.
CREATE TYPE failed_attempt AS (attempt integer, worker text, started_at timestamptz, ended_at timestamptz, error text);

ALTER TABLE work
    -- False only if an ack has nothing to do but delete the row and count it. The default is the safe choice.
    ADD needs_finish   boolean NOT NULL DEFAULT true,
    ADD worker         text,
    ADD started_at     timestamptz,
    -- The task that replaces this running one once its attempt has ended.
    ADD successor      bigint,
    ADD job            text COLLATE "C",
    ADD headers        text[], -- names and values, alternating
    ADD after_group    bigint,
    ADD history        failed_attempt[],
    ADD progress_count bigint,
    ADD progress_note  text,
    ADD CONSTRAINT work_row_type CHECK (
        keyed = (key IS NOT NULL) AND keyed = (ticket IS NOT NULL) AND keyed = (payload IS NULL)) NOT VALID;

ALTER TABLE message
    ADD job            text COLLATE "C",
    ADD headers        text[],
    ADD tenant         text COLLATE "C",
    ADD after_group    bigint,
    ADD history        failed_attempt[],
    ADD progress_count bigint,
    ADD progress_note  text;

ALTER TABLE finished
    ADD job            text COLLATE "C",
    ADD headers        text[],
    ADD tenant         text COLLATE "C",
    ADD start_by       timestamptz,
    ADD after_group    bigint,
    ADD history        failed_attempt[],
    ADD progress_count bigint,
    ADD progress_note  text;

-- A leased row is larger than a waiting one, and both versions must fit on the page for a claim to
-- write no index entry.
ALTER TABLE work SET (fillfactor = 40);
ALTER TABLE message SET (fillfactor = 48);

-- Dead rows gather at the head of a queue, where every scan from the start steps over them. So vacuum
-- runs after a fixed number of them however long the queue is, and always cleans the indexes.
-- It does not truncate, since that takes a lock which stops claims.
ALTER TABLE work SET (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000,
                      autovacuum_vacuum_cost_delay = 1, vacuum_index_cleanup = on, vacuum_truncate = off);
ALTER TABLE message SET (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000,
                         autovacuum_vacuum_cost_delay = 1, vacuum_index_cleanup = on, vacuum_truncate = off);
ALTER TABLE dedup SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off);
ALTER TABLE dispatch SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off);

-- An upgrade of large tables drops the old index itself, once the claims that waited for this migration have ended.
IF current_setting('pgwake.keep_old_index', true) = 'on' THEN
    ALTER INDEX work_due RENAME TO work_due_v1;
ELSE
    DROP INDEX work_due;
END IF;
ALTER INDEX work_due_v2 RENAME TO work_due;

-- A cancelled task no longer keeps its dedup key for the rest of its window.
DELETE FROM dedup d USING finished f WHERE d.finished AND f.id = d.id AND f.state = 'cancelled';

-- A row is inserted and deleted at once, only to fire a trigger. See notify.sql.
CREATE UNLOGGED TABLE commit_notification (topic text NOT NULL);
DROP TRIGGER IF EXISTS doorbell ON work;

-- A second overload of the public `enqueue` would make old calls ambiguous, and dropping the old ones
-- would fail if a user's view depends on them. So they only give up their name.
IF _version = 1 THEN
    ALTER FUNCTION enqueue(text, bytea, text, interval, timestamptz, integer, integer, text, interval, interval, boolean)
    RENAME TO enqueue_v1;
    ALTER FUNCTION enqueue(text, text, text, interval, timestamptz, integer, integer, text, interval, interval, boolean)
    RENAME TO enqueue_v1;
END IF;

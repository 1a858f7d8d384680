-- Format 1: the tables. Functions and views are replaced whole by every migration.

CREATE SEQUENCE task_id;

-- Everything that a claim scans. A row is one of three things:
--   a plain task    keyed is false.
--   a ticket        says that a key has new messages. Producers leave tickets, so that they never
--                   touch the key's row. ticket is the row's own id.
--   a key's row     carries the key's lease, or the time of its next message. ticket is 0.
--
-- A claim changes no indexed column and pages start less than half full, so it writes no index entry.
CREATE TABLE work (
    id           bigint PRIMARY KEY,
    due_at       timestamptz NOT NULL,
    created_at   timestamptz NOT NULL,
    attempt      integer NOT NULL DEFAULT 0,
    max_attempts integer NOT NULL DEFAULT 0,
    priority     smallint NOT NULL,
    keyed        boolean NOT NULL,
    rings        boolean NOT NULL DEFAULT false, -- the insert rings the doorbell at commit
    revoked      boolean NOT NULL DEFAULT false, -- a member was cancelled under the key's holder
    queue        text COLLATE "C" NOT NULL,
    token        bigint,
    lease_until  timestamptz,
    ticket       bigint,
    keep         interval,
    key          text COLLATE "C",
    members      bigint[],                       -- the messages that the key's holder has
    dedup_key    text COLLATE "C",
    last_error   text,
    payload      bytea
) WITH (fillfactor = 45);

-- Stands for a queue in the index, where a number is much cheaper to compare than a name. Scans check
-- the name too, so a collision would only cost time.
CREATE FUNCTION lane(_queue text, _keyed boolean) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN hashtextextended(_queue COLLATE "C", _keyed::integer);

-- Several indexes here have a predicate that is always true. It hides them from look-ups by id or by
-- key, for which the planner would otherwise scan them whole while it believes the table to be tiny.
CREATE INDEX work_due ON work (lane(queue, keyed), priority DESC, due_at, id) WHERE lane(queue, keyed) IS NOT NULL;
CREATE UNIQUE INDEX work_key ON work (queue, key, ticket) WHERE key IS NOT NULL;

-- The messages of keyed queues. Those that were handed back come first in their key.
CREATE TABLE message (
    id           bigint PRIMARY KEY,
    due_at       timestamptz NOT NULL,
    first_due_at timestamptz NOT NULL,
    created_at   timestamptz NOT NULL,
    attempt      integer NOT NULL DEFAULT 0,
    max_attempts integer NOT NULL,
    priority     smallint NOT NULL,
    fresh        boolean NOT NULL DEFAULT true,
    queue        text COLLATE "C" NOT NULL,
    key          text COLLATE "C" NOT NULL,
    keep         interval,
    dedup_key    text COLLATE "C",
    last_error   text,
    payload      bytea NOT NULL
) WITH (fillfactor = 70);

CREATE INDEX message_order ON message (queue, key, fresh, first_due_at, id) WHERE key IS NOT NULL;
CREATE INDEX message_due ON message (queue, priority DESC, due_at, id) WHERE due_at IS NOT NULL;

-- Dead and cancelled tasks and kept outcomes, out of the claim's way.
CREATE TABLE finished (
    id           bigint PRIMARY KEY,
    created_at   timestamptz NOT NULL,
    finished_at  timestamptz NOT NULL,
    expires_at   timestamptz,
    attempt      integer NOT NULL,
    max_attempts integer NOT NULL,
    priority     smallint NOT NULL,
    state        text COLLATE "C" NOT NULL CHECK (state IN ('done', 'dead', 'cancelled')),
    queue        text COLLATE "C" NOT NULL,
    key          text COLLATE "C",
    keep         interval,
    dedup_key    text COLLATE "C",
    last_error   text,
    payload      bytea NOT NULL,
    result       bytea
);

CREATE INDEX finished_order ON finished (queue, state, finished_at, id) WHERE queue IS NOT NULL;
CREATE INDEX finished_expiry ON finished (expires_at) WHERE expires_at IS NOT NULL;

-- A dedup key is taken while its task is unfinished, and until its window ends.
CREATE TABLE dedup (
    id         bigint NOT NULL,
    window_end timestamptz NOT NULL,
    finished   boolean NOT NULL DEFAULT false,
    queue      text COLLATE "C",
    dedup_key  text COLLATE "C",
    PRIMARY KEY (queue, dedup_key)
);

CREATE INDEX dedup_expiry ON dedup (window_end) WHERE finished;

-- What is set for a whole queue. Most queues have no row.
CREATE TABLE queue (
    name      text COLLATE "C" PRIMARY KEY,
    paused    boolean NOT NULL DEFAULT false,
    keep_dead interval
);

-- The last tick that each periodic task enqueued.
CREATE TABLE schedule (
    name      text COLLATE "C" PRIMARY KEY,
    last_tick timestamptz NOT NULL
);

-- Tasks claimed, for the rates. A row belongs to one backend for one second, so none is contended.
CREATE TABLE dispatch (
    second     bigint,
    tasks      bigint NOT NULL,
    newest_due timestamptz NOT NULL,
    backend    integer,
    keyed      boolean,
    queue      text COLLATE "C",
    PRIMARY KEY (second, queue, keyed, backend)
) WITH (fillfactor = 50);

-- A claim in progress, as pick_tasks and pick_keys advance it.
CREATE TYPE hunt AS (
    wanted      integer,     -- claims that can start at once
    room        integer,     -- those, and the claims that may be made ahead
    bytes       bigint,      -- of the payloads picked
    ahead_bytes bigint,      -- nothing is claimed ahead past this
    suspects    boolean,     -- false passes over suspects, true takes one, NULL takes any
    suspect     bigint,      -- the row of that one
    due_at      timestamptz, -- how far the scan of this priority has come
    id          bigint,
    picked      tid[]        -- locked by this transaction, so they cannot move
);

-- Format 2: groups. group_counts.sql explains how these tables work together.

CREATE TABLE task_group (
    id           bigint PRIMARY KEY,
    created_at   timestamptz NOT NULL,
    closed_at    timestamptz,
    cancelled_at timestamptz,
    keep         interval NOT NULL,
    name         text COLLATE "C"
);

-- A group's counts are the sums over its eight counters. All eight have the same finished_at.
CREATE TABLE group_counter (
    group_id    bigint,
    unfinished  bigint NOT NULL DEFAULT 0,
    done        bigint NOT NULL DEFAULT 0,
    dead        bigint NOT NULL DEFAULT 0,
    cancelled   bigint NOT NULL DEFAULT 0,
    expired     bigint NOT NULL DEFAULT 0,
    purged      bigint NOT NULL DEFAULT 0,
    finished_at timestamptz,
    upkeep_at   timestamptz, -- when maintenance next has something to do; set in slot 0 only
    slot        smallint,
    PRIMARY KEY (group_id, slot)
) WITH (fillfactor = 70);

CREATE INDEX group_unfinished ON group_counter (group_id) WHERE slot = 0 AND finished_at IS NULL;
CREATE INDEX group_upkeep ON group_counter (upkeep_at) WHERE upkeep_at IS NOT NULL;

-- What one statement did to one group. A transaction deletes its own rows before it commits.
CREATE UNLOGGED TABLE group_change (
    xact          xid8 NOT NULL DEFAULT pg_current_xact_id(),
    group_id      bigint NOT NULL,
    added         bigint NOT NULL DEFAULT 0,
    followers     bigint NOT NULL DEFAULT 0,
    retried       bigint NOT NULL DEFAULT 0,
    done          bigint NOT NULL DEFAULT 0,
    dead          bigint NOT NULL DEFAULT 0,
    cancelled     bigint NOT NULL DEFAULT 0,
    expired       bigint NOT NULL DEFAULT 0,
    purged        bigint NOT NULL DEFAULT 0,
    may_add       boolean NOT NULL DEFAULT false, -- the transaction may add members though the group is closed
    cancels       boolean NOT NULL DEFAULT false,
    waits_for     bigint[],                       -- the groups that the added members follow
    graph_version bigint                          -- at which waits_for was checked for cycles
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off);

CREATE INDEX group_change_own ON group_change (xact, group_id, may_add);

-- The tasks that still wait for a group.
CREATE TABLE group_follower (
    task_id         bigint PRIMARY KEY,
    group_id        bigint NOT NULL,
    member_of       bigint,
    require_success boolean NOT NULL
);

CREATE INDEX group_follower_order ON group_follower (group_id, task_id) WHERE group_id IS NOT NULL;
CREATE INDEX group_follower_edge ON group_follower (group_id, member_of) WHERE member_of IS NOT NULL;

-- Its one row counts the transactions that made one group wait for another.
CREATE TABLE group_graph (version bigint NOT NULL);
INSERT INTO group_graph VALUES (0);

-- A message that waits for a group has infinity in both of its due times, so that it is last in its key
-- and holds back no other message. Its own due time is kept here meanwhile.
ALTER TABLE message ADD held_due_at timestamptz;

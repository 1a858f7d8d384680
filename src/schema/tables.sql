-- Every table of the current format. Each has a replica identity and starts empty, so that logical replication can
-- carry the schema to a subscriber that was migrated beforehand.

-- Numbers tasks and groups, and gives messages their order. An upgrade keeps the sequence that it finds.
CREATE SEQUENCE IF NOT EXISTS task_id;
-- Numbers the rows that users never see.
CREATE SEQUENCE row_id;

-- Tasks -----------------------------------------------------------------------------------------------------------

-- Every unfinished task. A message of a keyed queue is a task that has a key.
CREATE TABLE work (
    id           bigint PRIMARY KEY,
    lane         bigint NOT NULL,      -- the queue and the kind of task as one number: see task/record.sql
    scan_at      timestamptz NOT NULL, -- its position for claims: due_at, a renewed lease's end, or infinity while it is held
    due_at       timestamptz NOT NULL,
    created_at   timestamptz NOT NULL,
    attempt      integer NOT NULL,
    max_attempts integer NOT NULL,
    priority     smallint NOT NULL,
    is_timer     boolean NOT NULL,     -- it waits for a time; any other task stays ready when the clock is set back
    needs_finish boolean NOT NULL,     -- an ack must do more than delete the row and count it
    notifies     boolean NOT NULL,     -- its insert sends a notification at the commit
    queue        text COLLATE "C" NOT NULL,
    token        bigint,               -- these four are the lease
    lease_until  timestamptz,
    started_at   timestamptz,
    worker       text,
    job          text COLLATE "C",
    payload      bytea NOT NULL,
    key          text COLLATE "C",
    order_at     timestamptz,          -- these two order a key's messages: see lease/keys.sql
    order_id     bigint,
    tenant       text COLLATE "C",
    start_by     timestamptz,          -- the expiry
    group_id     bigint,
    slot         text,                 -- 'awaited' or 'lost': see limits/slots.sql
    options      jsonb,                -- the options of the enqueue that need no index
    trail        jsonb                 -- what has happened to it since: its progress and its successor
) WITH (
    -- A row and its leased version must fit on one page, or the claim would have to write index entries.
    fillfactor = 40,
    -- Dead rows gather where scans begin, so vacuum must come after a fixed number of them however long the queue is.
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 1,
    vacuum_index_cleanup = on);

-- A predicate that is always true hides an index from lookups by id, for which the planner would otherwise read the
-- whole index while it believes the table to be tiny. A lookup that tests a column of a partial index wraps the
-- test in IS TRUE or IS FALSE for the same reason.
CREATE INDEX work_due ON work (lane, priority DESC, scan_at, id) WHERE lane IS NOT NULL;
-- The lane is inverted so that the planner cannot answer a query for one tenant from `work_due`. Each lookup tests
-- all of a page's entries, which takes three times as long if they hold a name in place of its hash.
CREATE INDEX work_tenant ON work ((~lane), hashtextextended(tenant, priority), scan_at, id) WHERE tenant IS NOT NULL;
CREATE INDEX work_key ON work (queue, key, order_at, order_id) WHERE key IS NOT NULL;
-- Listings go by the due time, and find here the tasks that `work_due` has somewhere else.
CREATE INDEX work_moved ON work (queue, priority DESC, due_at, id) WHERE scan_at <> due_at AND scan_at < 'infinity';
CREATE INDEX work_expiry ON work (start_by) WHERE start_by IS NOT NULL;
CREATE INDEX work_group ON work (group_id, id) WHERE group_id IS NOT NULL;

-- Dead and cancelled tasks and kept outcomes, out of the claim's way.
CREATE TABLE finished (
    id           bigint PRIMARY KEY,
    created_at   timestamptz NOT NULL,
    finished_at  timestamptz NOT NULL,
    delete_at    timestamptz,
    attempt      integer NOT NULL,
    max_attempts integer NOT NULL,
    priority     smallint NOT NULL,
    state        text COLLATE "C" NOT NULL CONSTRAINT known_state CHECK (state IN ('done', 'dead', 'cancelled')),
    queue        text COLLATE "C" NOT NULL,
    job          text COLLATE "C",
    payload      bytea NOT NULL,
    key          text COLLATE "C",
    tenant       text COLLATE "C",
    start_by     timestamptz,
    group_id     bigint,
    options      jsonb,
    trail        jsonb,
    last_error   text,
    result       bytea
);

CREATE INDEX finished_order ON finished (queue, state, finished_at, id) WHERE queue IS NOT NULL;
CREATE INDEX finished_outdated ON finished (delete_at) WHERE delete_at IS NOT NULL;
CREATE INDEX finished_group ON finished (group_id, state, id) WHERE group_id IS NOT NULL;
-- The second condition is always true. It keeps a query for one queue from stepping over the others' dead tasks here.
CREATE INDEX finished_dead ON finished (finished_at, id) WHERE state = 'dead' AND attempt >= 0;
-- A replacement finds the dead versions of its task here.
CREATE INDEX finished_version ON finished ((options ->> 'dedup_key') COLLATE "C", coalesce(tenant, ''))
    WHERE state = 'dead' AND options ->> 'dedup_key' IS NOT NULL;

-- The failed attempts of stored tasks. Each is written once, however often its task fails afterwards.
CREATE TABLE failure (
    task_id    bigint,
    id         bigint DEFAULT nextval('row_id'),
    started_at timestamptz,
    ended_at   timestamptz,
    attempt    integer, -- NULL if only the error was recorded
    worker     text,
    error      text,
    PRIMARY KEY (task_id, id)
);

-- Which task has each dedup key: see enqueue/dedup.sql.
CREATE TABLE dedup (
    id         bigint NOT NULL,
    window_end timestamptz NOT NULL,
    forget_at  timestamptz, -- NULL while the task is unfinished
    queue      text COLLATE "C",
    dedup_key  text COLLATE "C",
    scope      text COLLATE "C",
    PRIMARY KEY (queue, dedup_key, scope)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE INDEX dedup_outdated ON dedup (forget_at) WHERE forget_at IS NOT NULL;

-- The keys that have a holder: see lease/keys.sql.
CREATE TABLE key_lease (
    queue         text COLLATE "C",
    key           text COLLATE "C",
    members       bigint[],    -- the batch, in order
    revoked_id    bigint,      -- these three replace the batch when one of its messages is cancelled
    revoked_token bigint,
    revoked_until timestamptz,
    PRIMARY KEY (queue, key)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000);

CREATE INDEX key_lease_revoked ON key_lease (revoked_id) WHERE revoked_id IS NOT NULL;

-- The line in which tenants wait for their turns: see claim/turns.sql.
CREATE TABLE turn (
    lane         bigint NOT NULL,
    at           timestamptz NOT NULL,
    id           bigint NOT NULL DEFAULT nextval('row_id'),
    covers_from  timestamptz,                    -- these three bound the tasks that the turn stands for
    covers_id    bigint,
    covers_until timestamptz,                    -- lies ahead of a claim only after the clock was set back
    priority     integer NOT NULL,
    served       integer NOT NULL DEFAULT 0,     -- the starts that the tenant has had of this turn
    length       integer NOT NULL DEFAULT 0,     -- its last turn's, in weights: see turn_length
    is_timer     boolean NOT NULL DEFAULT false, -- as in `work`
    is_blocked   boolean NOT NULL DEFAULT false, -- a limit has put it off
    tenant       text COLLATE "C",
    leases       bigint[]                        -- set in place of a tenant, in a lease watch
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 1,
        vacuum_index_cleanup = on);

CREATE UNIQUE INDEX turn_due ON turn (lane, priority DESC, at, id);
CREATE INDEX turn_tenant ON turn ((~lane), tenant, is_blocked, priority, at) WHERE tenant IS NOT NULL;
ALTER TABLE turn REPLICA IDENTITY USING INDEX turn_due, ALTER leases SET STORAGE EXTERNAL;

-- A row is inserted and deleted at once, only to fire a trigger: see wake/notify.sql.
CREATE UNLOGGED TABLE commit_notification (topic text NOT NULL);
ALTER TABLE commit_notification REPLICA IDENTITY FULL;

-- Settings and limits. Periods are in seconds ---------------------------------------------------------------------

-- What is set for a whole queue. Most queues have no row.
CREATE TABLE queue (
    name               text COLLATE "C" PRIMARY KEY,
    paused             boolean NOT NULL DEFAULT false,
    keep_dead          float8,
    concurrency        integer,
    rate_count         integer,
    rate_period        float8,
    tenant_concurrency integer,
    tenant_rate_count  integer,
    tenant_rate_period float8
);

-- What is set for one tenant. A queue's own row has only a hold, which is here because workers may not write to `queue`.
CREATE TABLE limit_override (
    queue       text COLLATE "C",
    per_tenant  boolean,
    tenant      text COLLATE "C",
    weight      integer,
    concurrency integer,
    rate_count  integer,
    rate_period float8,
    paused      boolean NOT NULL DEFAULT false,
    held_until  timestamptz,
    PRIMARY KEY (queue, per_tenant, tenant)
);

CREATE INDEX limit_override_hold ON limit_override (held_until) WHERE held_until IS NOT NULL;

-- Starts that were close together. They all count until the last of them leaves the rate's window.
CREATE TYPE rate_slice AS (last_start timestamptz, starts integer);

-- What a queue or a tenant has used of its limits. Producers and acks never touch it.
CREATE TABLE limit_usage (
    queue      text COLLATE "C",
    per_tenant boolean,
    tenant     text COLLATE "C",
    holders    bigint[] NOT NULL DEFAULT '{}',     -- every task with a live lease, and some that had one
    recounted  integer NOT NULL DEFAULT 0,         -- how many holders the last recount left
    slices     rate_slice[] NOT NULL DEFAULT '{}', -- oldest first
    forget_at  timestamptz NOT NULL,               -- when upkeep checks whether the row is still needed
    PRIMARY KEY (queue, per_tenant, tenant)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

-- Every claim rewrites the holders, so compressing them would cost more than it saves.
ALTER TABLE limit_usage ALTER holders SET STORAGE EXTERNAL;
CREATE INDEX limit_usage_outdated ON limit_usage (forget_at);

-- Groups: see group/counts.sql ------------------------------------------------------------------------------------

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
    upkeep_at   timestamptz, -- when upkeep next has something to do; set in slot 0 only
    slot        smallint,
    PRIMARY KEY (group_id, slot)
) WITH (fillfactor = 70);

CREATE INDEX group_unfinished ON group_counter (group_id) WHERE slot = 0 AND finished_at IS NULL;
CREATE INDEX group_upkeep ON group_counter (upkeep_at) WHERE upkeep_at IS NOT NULL;

-- What one statement did to one group. A transaction deletes its own rows before it commits.
CREATE UNLOGGED TABLE group_change (
    xact          xid8 NOT NULL DEFAULT pg_current_xact_id(),
    group_id      bigint,                         -- NULL in the row that puts the changes off until the commit
    unfinished    bigint GENERATED ALWAYS AS (added + retried - done - dead - cancelled - expired - purged) STORED,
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
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

CREATE INDEX group_change_own ON group_change (xact, group_id, may_add);
ALTER TABLE group_change REPLICA IDENTITY FULL;

-- The tasks that still wait for a group.
CREATE TABLE group_follower (
    task_id         bigint PRIMARY KEY,
    group_id        bigint NOT NULL,
    member_of       bigint,
    require_success boolean NOT NULL
);

CREATE INDEX group_follower_order ON group_follower (group_id, task_id) WHERE group_id IS NOT NULL;
CREATE INDEX group_follower_edge ON group_follower (group_id, member_of) WHERE member_of IS NOT NULL;
CREATE INDEX group_follower_member ON group_follower (member_of, require_success) WHERE member_of IS NOT NULL AND task_id > 0;

-- The followers that a group has released or cancelled, for operators. They last as long as the group.
CREATE TABLE group_former_follower (group_id bigint, task_id bigint, PRIMARY KEY (group_id, task_id));

-- The results of done members, which last as long as their group.
CREATE TABLE group_result (group_id bigint, task_id bigint, result bytea NOT NULL, PRIMARY KEY (group_id, task_id));

-- Its one row counts the transactions that made one group wait for another.
CREATE TABLE group_graph (id boolean PRIMARY KEY DEFAULT true, version bigint NOT NULL);

-- Schedules -------------------------------------------------------------------------------------------------------

-- An interval, or a cron expression that the client has expanded into the values of each field.
CREATE TYPE tick_rule AS (
    every      interval,
    zone       text,
    fixed_time boolean,   -- the time of day has no wildcard or step
    seconds    integer[],
    minutes    integer[],
    hours      integer[],
    days       integer[], -- a bit for each day, for each of the 28 shapes of a month: see cron_wall_time
    months     integer[],
    years      integer[]  -- NULL means every year
);

-- A schedule that is declared in code has no payload, since that code makes each tick's task.
CREATE TABLE schedule (
    name          text COLLATE "C" PRIMARY KEY,
    rule          tick_rule,
    cron          text,
    missed        text NOT NULL CONSTRAINT known_policy CHECK (missed IN ('latest', 'all', 'skip')),
    skip_while_unfinished boolean NOT NULL,
    paused        boolean NOT NULL DEFAULT false,
    handled_until timestamptz NOT NULL, -- ticks up to this time have been enqueued or skipped
    next_tick     timestamptz,          -- after an error, the time of the next try
    ticked_at     timestamptz,          -- the last tick that enqueued a task
    last_task     bigint,
    skipped       bigint NOT NULL DEFAULT 0,
    last_error    text,
    queue         text COLLATE "C",
    payload       bytea,
    options       jsonb
);

CREATE INDEX schedule_due ON schedule (queue, next_tick) WHERE payload IS NOT NULL AND NOT paused;
CREATE INDEX schedule_handled ON schedule (queue, handled_until) WHERE payload IS NOT NULL AND NOT paused;

-- What operators read. No task depends on these -------------------------------------------------------------------

-- A position in a lane of `work_due`. The depth is the negated priority, so that positions compare in the order of a scan.
CREATE TYPE scan_position AS (depth integer, at timestamptz, id bigint);

-- Tasks claimed, for the rates and for admin/running.sql. A row belongs to one backend for one second, so none is contended.
CREATE TABLE dispatch (
    second     bigint,
    tasks      bigint NOT NULL,
    newest_due timestamptz NOT NULL,
    backend    integer,
    keyed      boolean,
    queue      text COLLATE "C",
    reach      scan_position, -- the furthest that these claims scanned among plain tasks
    lease_until timestamptz,
    PRIMARY KEY (second, queue, keyed, backend)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- Every statement that ends attempts appends here, so none waits for another's counter. A row stands for the
-- attempts of one job that fall in the same histogram buckets.
CREATE TABLE metric_log (
    at           timestamptz NOT NULL,
    wait_seconds float8,
    run_seconds  float8,
    done         integer NOT NULL,
    failed       integer NOT NULL,
    dead         integer NOT NULL,
    expired      integer NOT NULL,
    wait_bucket  smallint,
    run_bucket   smallint,
    queue        text COLLATE "C" NOT NULL,
    job          text COLLATE "C" NOT NULL -- empty for tasks that have no job name
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

ALTER TABLE metric_log REPLICA IDENTITY FULL;

-- The log, summed over intervals of `step` seconds: see metrics/rollup.sql.
CREATE TABLE rollup (
    at             timestamptz,
    delete_at      timestamptz NOT NULL,
    done           bigint NOT NULL DEFAULT 0,
    failed         bigint NOT NULL DEFAULT 0,
    dead           bigint NOT NULL DEFAULT 0,
    expired        bigint NOT NULL DEFAULT 0,
    wait_seconds   float8 NOT NULL DEFAULT 0,
    run_seconds    float8 NOT NULL DEFAULT 0,
    backlog        bigint, -- these three are the highest values that were sampled in the interval
    backlog_age    float8,
    running        bigint,
    step           integer,
    queue          text COLLATE "C",
    job            text COLLATE "C",
    wait_histogram bigint[],
    run_histogram  bigint[],
    PRIMARY KEY (step, queue, at, job)
) WITH (fillfactor = 60);

CREATE INDEX rollup_outdated ON rollup (delete_at);

-- When each periodic step of the metrics last ran, and when a queue's SQL consumers next owe it upkeep.
CREATE TABLE metric_step (name text COLLATE "C" PRIMARY KEY, ran_at timestamptz NOT NULL);

-- The latest heartbeat of each worker. A process may run several.
CREATE TABLE heartbeat (
    id           bigint PRIMARY KEY,
    started_at   timestamptz NOT NULL,
    seen_at      timestamptz NOT NULL,
    threads      integer NOT NULL,
    busy_threads integer NOT NULL,
    listening    boolean NOT NULL,
    name         text NOT NULL, -- as on the tasks that it holds
    version      text NOT NULL,
    label        text,
    plain_queues text[] COLLATE "C" NOT NULL,
    keyed_queues text[] COLLATE "C" NOT NULL
) WITH (fillfactor = 50);

-- The steps of bulk repairs that have committed, so that one which is sent again reports its first count.
CREATE TABLE repair_step (id bigint PRIMARY KEY, tasks bigint NOT NULL, at timestamptz NOT NULL);
CREATE INDEX repair_step_outdated ON repair_step (at);

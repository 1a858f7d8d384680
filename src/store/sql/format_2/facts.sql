-- Format 2: what operators read. These tables hold metrics and the list of workers, and no task depends on them.

-- Every statement that ends attempts appends here, so none waits for another's counter. A row stands for
-- the attempts of one job that fall in the same histogram buckets.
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
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off);

-- A database that publishes all its tables refuses deletes from one that has no identity.
ALTER TABLE metric_log REPLICA IDENTITY FULL;

-- The log is folded into the next three tables: by job and hour, by job, and by queue and interval.
CREATE TABLE job_hour (
    hour           timestamptz,
    done           bigint NOT NULL,
    failed         bigint NOT NULL,
    dead           bigint NOT NULL,
    expired        bigint NOT NULL,
    wait_seconds   float8 NOT NULL,
    run_seconds    float8 NOT NULL,
    queue          text COLLATE "C",
    job            text COLLATE "C",
    wait_histogram bigint[] NOT NULL,
    run_histogram  bigint[] NOT NULL,
    PRIMARY KEY (queue, hour, job)
) WITH (fillfactor = 70);

CREATE INDEX job_hour_age ON job_hour (hour);

CREATE TABLE job_total (
    active_at      timestamptz NOT NULL,
    done           bigint NOT NULL,
    failed         bigint NOT NULL,
    dead           bigint NOT NULL,
    expired        bigint NOT NULL,
    wait_seconds   float8 NOT NULL,
    run_seconds    float8 NOT NULL,
    queue          text COLLATE "C",
    job            text COLLATE "C",
    wait_histogram bigint[] NOT NULL,
    run_histogram  bigint[] NOT NULL,
    PRIMARY KEY (queue, job)
) WITH (fillfactor = 50);

-- In both series, `step` is the interval's length in seconds, and the empty name stands for all queues.
CREATE TABLE throughput_point (
    at         timestamptz,
    expires_at timestamptz NOT NULL,
    done       bigint NOT NULL,
    failed     bigint NOT NULL,
    dead       bigint NOT NULL,
    expired    bigint NOT NULL,
    step       integer,
    queue      text COLLATE "C",
    PRIMARY KEY (queue, step, at)
) WITH (fillfactor = 70);

CREATE INDEX throughput_point_expiry ON throughput_point (expires_at);

-- The highest values that were sampled in an interval. An idle queue has no row.
CREATE TABLE backlog_point (
    at          timestamptz,
    expires_at  timestamptz NOT NULL,
    backlog     bigint NOT NULL,
    backlog_age float8 NOT NULL,
    running     bigint NOT NULL,
    step        integer,
    queue       text COLLATE "C",
    PRIMARY KEY (queue, step, at)
) WITH (fillfactor = 70);

CREATE INDEX backlog_point_expiry ON backlog_point (expires_at);

-- When each periodic step of the metrics last ran. Whoever has locked a row runs that step.
CREATE TABLE metric_step (name text COLLATE "C" PRIMARY KEY, ran_at timestamptz NOT NULL);
INSERT INTO metric_step VALUES ('fold', '-infinity'), ('sample', '-infinity');

-- The latest heartbeat of each worker. A process may run several.
CREATE TABLE heartbeat (
    id           bigint PRIMARY KEY,
    started_at   timestamptz NOT NULL,
    seen_at      timestamptz NOT NULL,
    threads      integer NOT NULL,
    busy_threads integer NOT NULL,
    listening    boolean NOT NULL,
    name         text NOT NULL, -- host:pid, as on the tasks that it holds
    version      text NOT NULL,
    label        text,
    plain_queues text[] COLLATE "C" NOT NULL,
    keyed_queues text[] COLLATE "C" NOT NULL
) WITH (fillfactor = 50);

-- The count of one part of a queue, while stats.sql works it out.
CREATE TYPE part_count AS (
    queue      text COLLATE "C",
    keyed      boolean,
    part       text COLLATE "C", -- old, new (due in the last 30 s), future or dead
    priorities smallint[],
    waiting    bigint,
    running    bigint,
    blocked    bigint,           -- messages that are due, but behind one that waits for its retry
    oldest     timestamptz,      -- of those that are waiting
    is_exact   boolean,
    recount    text              -- why reading more rows would help: 'running' or 'small'
);

-- What a search looks for. NULL matches anything.
CREATE TYPE task_filter AS (
    queue         text COLLATE "C",
    states        text[],
    job           text COLLATE "C",
    tenant        text COLLATE "C",
    key           text COLLATE "C",
    group_id      bigint,
    error_text    text,
    error_pattern text,
    since         timestamptz,
    until         timestamptz,
    newest_first  boolean
);

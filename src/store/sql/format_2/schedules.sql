-- `schedule` has a row for every schedule, so that both kinds share one set of names. For a stored
-- schedule that row only reserves the name. For one declared in code it holds the state, and
-- last_tick is the time up to which ticks have been enqueued or skipped.
ALTER TABLE schedule
    ADD stored    boolean NOT NULL DEFAULT false,
    ADD paused    boolean NOT NULL DEFAULT false,
    ADD cron      text,        -- cron, zone and every are all NULL in a row that release 0.1.0 wrote
    ADD zone      text,
    ADD every     interval,
    ADD missed    text NOT NULL DEFAULT 'latest',
    ADD skip_while_unfinished boolean NOT NULL DEFAULT false,
    ADD next_tick timestamptz,
    ADD queue     text COLLATE "C",
    ADD ticked_at timestamptz, -- the last tick that enqueued a task
    ADD last_task bigint,
    ADD skipped   bigint NOT NULL DEFAULT 0;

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

-- Schedules that the consumers of a queue tick. They are apart from `schedule` because workers must
-- write them and producers must not read their payloads.
CREATE TABLE stored_schedule (
    name          text COLLATE "C" PRIMARY KEY REFERENCES schedule ON DELETE CASCADE,
    rule          tick_rule NOT NULL,
    cron          text,
    missed        text NOT NULL CHECK (missed IN ('latest', 'all', 'skip')),
    skip_while_unfinished boolean NOT NULL,
    paused        boolean NOT NULL DEFAULT false,
    handled_until timestamptz NOT NULL, -- ticks up to this time have been enqueued or skipped
    next_tick     timestamptz,          -- after an error, the time of the next try
    ticked_at     timestamptz,          -- the last tick that enqueued a task
    last_task     bigint,
    skipped       bigint NOT NULL DEFAULT 0,
    last_error    text,
    queue         text COLLATE "C" NOT NULL,
    key           text,
    payload       bytea NOT NULL,
    options       jsonb NOT NULL        -- arguments of enqueue by name, with durations in seconds
);

CREATE INDEX stored_schedule_due ON stored_schedule (queue, next_tick) WHERE NOT paused;
CREATE INDEX stored_schedule_handled ON stored_schedule (queue, handled_until) WHERE NOT paused;

-- The steps of stored tasks. A task that has any has the key `steps` in its trail, so no other task looks here.
CREATE TABLE step (
    task_id     bigint,
    started_at  timestamptz NOT NULL,
    finished_at timestamptz,      -- NULL while it waits
    deadline    timestamptz,      -- when a sleep ends, or a wait times out
    token       bigint,           -- the claim that was last told to suspend here
    child       bigint,           -- the task or group that it started
    occurrence  integer,          -- how many steps of the same name the handler called before it
    kind        text NOT NULL CONSTRAINT known_kind CHECK (kind IN ('run', 'sleep', 'wait', 'spawn', 'join')),
    name        text COLLATE "C",
    promise     text COLLATE "C", -- what a wait or a join waits for
    value       bytea,            -- NULL in a sleep, and in a wait that timed out
    PRIMARY KEY (task_id, name, occurrence)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE INDEX step_waiting ON step (promise) WHERE promise IS NOT NULL AND finished_at IS NULL;
CREATE INDEX step_child ON step (child) WHERE child IS NOT NULL;

-- How often a shell job's attempt has called each name. Its steps are separate processes, which cannot count for themselves.
CREATE TABLE step_call (
    task_id bigint,
    token   bigint NOT NULL,
    calls   integer NOT NULL,
    name    text COLLATE "C",
    PRIMARY KEY (task_id, name)
);

-- Promises that have been resolved: see promises.sql.
CREATE TABLE promise (
    resolved_at timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL,
    upkeep_at   timestamptz NOT NULL,
    child       bigint, -- set if the value is how this task or group ended
    name        text COLLATE "C" PRIMARY KEY,
    value       bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE INDEX promise_upkeep ON promise (upkeep_at);

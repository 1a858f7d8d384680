-- The record of `pgwake run`. It says what is done; a run's tasks only hand its jobs to the processes.

CREATE TABLE run (
    id            bigint PRIMARY KEY,
    name          text COLLATE "C" UNIQUE,        -- its queue; NULL once it is forgotten and its rows await deletion
    command       bytea,                          -- NULL if release 0.2.0 began the run, until it is resumed
    is_kept       boolean NOT NULL,               -- whether it is remembered after it has succeeded
    last_number   bigint NOT NULL DEFAULT 0,
    list          bigint NOT NULL DEFAULT 0,      -- the latest session that had a list
    is_list_whole boolean NOT NULL DEFAULT false, -- whether that session has read its list to the end
    departures    bigint NOT NULL DEFAULT 0,      -- counts the sessions with a list that have ended
    started_at    timestamptz NOT NULL,           -- when `list` began
    active_at     timestamptz                     -- the last sign of life of the sessions that have ended
);

-- One process's part in a run.
CREATE TABLE run_session (
    id         bigint PRIMARY KEY,
    run        bigint NOT NULL,
    role       text NOT NULL CHECK (role IN ('list', 'join', 'preview')),
    holder     text NOT NULL,             -- host:pid, as on the tasks that it holds
    mark       integer NOT NULL,          -- see src/holder/mark.rs
    timeout    interval NOT NULL,         -- after this much silence it counts as dead
    started_at timestamptz NOT NULL,
    seen_at    timestamptz NOT NULL,
    lines      bigint NOT NULL DEFAULT 0, -- the length of its list so far
    new_inputs bigint NOT NULL DEFAULT 0, -- how many numbers a preview has pretended to take
    has_ended  boolean NOT NULL DEFAULT false
);

-- Every input that a list of the run has named. Equal inputs are told apart by `occurrence`, which counts from 1.
CREATE TABLE run_input (
    run         bigint,
    number      bigint,
    digest      uuid NOT NULL,
    list        bigint NOT NULL,            -- equals run.list if the latest list names it
    task_id     bigint,                     -- its latest task, unless that is done or was withdrawn
    stamp       bytea,                      -- when its job ended, 8 bytes for the name of each of its files and 8 for the state
    finished_at timestamptz,                -- NULL if release 0.2.0 finished it, which kept no output
    spent_at    timestamptz,                -- when its list succeeded, if other sessions kept the run from being forgotten
    shown_on    bigint,                     -- where its output was printed, or NULL if nowhere yet
    shown_until bigint,                     -- how long that file was afterwards
    output      bigint,                     -- the rest of its output in run_output
    parts       integer NOT NULL DEFAULT 0, -- how many rows that has
    occurrence  integer NOT NULL,
    state       text COLLATE "C" NOT NULL CHECK (state IN ('pending', 'done', 'failed')),
    input       bytea,                      -- NULL from when its task is erased until a list names it again
    error       bytea,
    stdout      bytea,
    stderr      bytea,
    PRIMARY KEY (run, number)
) WITH (fillfactor = 60);

-- A look-up by digest writes `run + 0`, which the primary key cannot serve. While the statistics say that runs are
-- small, the planner might otherwise take that key, and read the whole run for each input.
CREATE UNIQUE INDEX run_input_digest ON run_input (digest, (run + 0), occurrence);

-- The list of each session, in its order.
CREATE TABLE run_line (
    session    bigint,
    position   bigint,
    number     bigint NOT NULL,
    digest     uuid NOT NULL,
    occurrence integer NOT NULL,
    state      text COLLATE "C" NOT NULL, -- of its input, once the line had been listed
    is_changed boolean NOT NULL,          -- whether it runs again because its files have changed
    PRIMARY KEY (session, position)
);

CREATE UNIQUE INDEX run_line_digest ON run_line (digest, (session + 0), occurrence);

-- Output that is too long for run_input.
CREATE TABLE run_output (
    run    bigint,
    id     bigint,
    part   integer,
    stdout bytea NOT NULL,
    stderr bytea NOT NULL,
    PRIMARY KEY (run, id, part)
);

-- The files that a table's rows name and that changed while those rows' jobs ran.
CREATE TABLE run_file (
    run    bigint,
    name   bytea,  -- as in run_input.stamp
    editor bigint, -- the one input whose job edits it in place; NULL if a job created it, or several wrote to it
    PRIMARY KEY (run, name)
);

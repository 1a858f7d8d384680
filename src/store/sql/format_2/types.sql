-- Format 2: the types that functions pass to each other. No table stores them.

-- A task on its way in, with every option checked and every default applied.
CREATE TYPE new_task AS (
    id           bigint,
    queue        text COLLATE "C",
    key          text COLLATE "C",
    payload      bytea,
    due_at       timestamptz,
    priority     smallint,
    max_attempts integer,
    dedup_key    text COLLATE "C",
    dedup_window interval,
    keep         interval,
    notify       boolean,
    job          text COLLATE "C",
    headers      text[],
    tenant       text COLLATE "C",
    start_by     timestamptz,
    replaces     boolean,
    max_delay    interval,
    group_id     bigint,
    after_group  bigint,
    created_at   timestamptz,
    require_success boolean
);

-- The part of the index `work_due` that a claim scans. It starts after a position in the priority `top`,
-- and goes down through the lower ones. A resumed scan ends with the priority `resume`, of which it
-- reads only what follows the last claim.
CREATE TYPE scan_range AS (
    hash       bigint,
    top        smallint,
    top_due    timestamptz,
    top_id     bigint,
    resume     smallint,
    resume_due timestamptz,
    resume_id  bigint
);

-- A claim in progress: what the caller asked for, and what has been picked so far.
CREATE TYPE claim_state AS (
    queue         text COLLATE "C",
    now           timestamptz,
    token         bigint,
    lease_until   timestamptz,
    worker        text,
    batch_count   integer,
    batch_bytes   bigint,
    poison_policy text,        -- how many poison candidates to take: 'any', 'one' or 'none'
    ahead_bytes   bigint,      -- nothing is prefetched past this
    wanted        integer,     -- further claims that can start at once
    room          integer,     -- those and the claims that may be prefetched; 0 ends the claim
    bytes         bigint,      -- of the payloads picked
    upkeep        integer,     -- a measure of the work that keys have caused, to bound it
    picked        tid[],       -- rows that this transaction has locked, so they cannot move
    picked_ids    bigint[],    -- their ids, if they are tasks
    poison_id     bigint,      -- the one poison candidate among them
    last_priority smallint,    -- the position that the scan has reached
    last_due      timestamptz,
    last_id       bigint,
    has_lapsed    boolean      -- some of the picked tasks had a lease that ran out
);

-- Tasks that a scan has locked, and what decides whether a claim can take them all without examining each.
CREATE TYPE locked_tasks AS (
    places        tid[],
    ids           bigint[],
    bytes         bigint,
    has_lapsed    boolean,
    can_prefetch  boolean,
    is_routine    boolean, -- none may be a poison candidate, be out of attempts or have been replaced
    last_priority smallint,
    last_due      timestamptz
);

-- A key as a scan found it: through a marker or through its row, at this position.
CREATE TYPE found_key AS (key text COLLATE "C", priority smallint, due_at timestamptz, id bigint, tenant text COLLATE "C");

-- A key that a claim takes: its row, its batch, and where the scan found it.
CREATE TYPE taken_key AS (
    row_id       bigint,
    members      bigint[],
    attempt      integer,
    max_attempts integer,
    priority     smallint,
    due_at       timestamptz,
    tenant       text COLLATE "C"
);

-- What a claim returns. The arrays have an element for each task or message, and the messages of a
-- batch are neighbours. Each element costs time to send, so the arrays from `attempts` to `progress_notes` have
-- one only for each of `detailed_ids`, and has_details says what holds for the other tasks.
CREATE TYPE claim_result AS (
    ids             bigint[],
    due_ats         timestamptz[],
    payloads        bytea[],
    jobs            text[],
    tenants         text[],
    detailed_ids    bigint[],
    attempts        integer[],
    max_attempts    integer[],
    created_ats     timestamptz[],
    headers         bytea[],     -- each is a text[] in the binary format, as arrays cannot be ragged
    expires_in      float8[],
    group_ids       bigint[],
    after_groups    bigint[],
    progress_counts bigint[],
    progress_notes  text[],
    places          tid[],       -- where each task is, or NULL if its ack must do more than delete it
    last_priority   smallint,    -- where the next scan may resume
    last_due        timestamptz,
    last_id         bigint,
    holders         bigint[],    -- keyed only: the key row, which carries the lease
    keys            text[],
    start_order     bigint[],    -- `ids` in the order in which they should start, if that is another
    claimed_at      timestamptz,
    poison_id       bigint,      -- the task or key row that is a poison candidate
    is_short        boolean,     -- claim_short answered, so nothing more is ready, contended or limited
    ready           integer,     -- rows that are ready beyond those claimed, up to 16
    next_in         float8,      -- seconds until a delay or a lease ends
    contended       boolean,     -- a due row was locked, or an enqueue was committing
    limited         boolean,     -- a limit holds work back, and next_in includes the time of the next permit
    slack           float8,      -- seconds by which a consumer that keeps losing permits to others may be late
    run_time        float8,      -- seconds from claimed_at to the moment from which next_in counts
    seek_time       float8,      -- seconds that it took to find the first row
    backlog         bigint,      -- these four are set when statistics were asked for
    backlog_age     float8,
    add_rate        float8,
    dispatch_rate   float8
);

-- A claim that is being settled. `queue` is NULL if its row could not be locked.
CREATE TYPE settlement AS (
    id       bigint,
    place    tid,
    queue    text COLLATE "C",
    key      text COLLATE "C",
    task_ids bigint[], -- the task itself, or the messages of the batch
    action   text,
    delay    float8,
    error    text,
    result   bytea,
    outcome  text,
    awaited  boolean   -- a consumer is waiting for its slot
);

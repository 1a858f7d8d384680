-- What the steps of a claim pass to each other, and the rules of what a claim may take.

-- The part of an index that a claim still has to scan. It goes on after a position in the priority `top`, and then down
-- through the lower ones. A resumed scan has a position for each of the priorities `resume`, which ascend. It reads only
-- what follows those positions, so as not to step over dead rows, and it ends with the lowest of them.
CREATE TYPE scan_range AS (
    lane bigint, top integer, top_at timestamptz, top_id bigint, resume integer[], resume_at timestamptz[], resume_id bigint[]);

CREATE FUNCTION whole_lane(_lane bigint) RETURNS scan_range IMMUTABLE
RETURN ROW(_lane, NULL, NULL, NULL, NULL, NULL, NULL)::scan_range;

-- The index in `resume` of the next priority under _priority.
CREATE FUNCTION resume_below(_range scan_range, _priority integer) RETURNS integer IMMUTABLE
RETURN width_bucket(_priority - 1, _range.resume);

-- The priorities between this and _priority have no position, so a scan reads them from their starts. With positions for
-- 2 and 7, it is 2 for 7, so that 6 to 3 are read whole. It is 2 for 2 as well, so that the scan ends there.
CREATE FUNCTION gap_floor(_range scan_range, _priority integer) RETURNS integer IMMUTABLE
RETURN coalesce(_range.resume[resume_below(_range, _priority)], _range.resume[1], -32769);

-- The range from the position _index on. Its `top` is NULL if there is no such position.
CREATE FUNCTION resumed_at(_range scan_range, _index integer) RETURNS scan_range IMMUTABLE
RETURN ROW(_range.lane, _range.resume[_index], _range.resume_at[_index], _range.resume_id[_index],
           _range.resume, _range.resume_at, _range.resume_id)::scan_range;

-- A key that a round has locked, with the candidate through which it was found.
CREATE TYPE found_key AS (key text COLLATE "C", id bigint, tenant text COLLATE "C");

-- What one lease would take: a task, or the batch of a key. `n` is its position among the round's candidates or found keys.
CREATE TYPE offer AS (n bigint, found_id bigint, key text COLLATE "C", members bigint[], bytes bigint, can_prefetch boolean);

CREATE TYPE claim_state AS (
    -- The request.
    queue text COLLATE "C", keyed boolean, token bigint, worker text, batch_count integer, batch_bytes bigint,
    poison_policy text,        -- how many poison candidates to take: 'any', 'one' or 'none'
    ahead_bytes   bigint,      -- nothing is prefetched past this
    -- How far the claim has come.
    wanted        integer,     -- further leases that can start at once
    room          integer,     -- those and the ones that may be prefetched; 0 ends the claim
    bytes         bigint,      -- of the payloads taken
    effort        integer,     -- the rows that it has tidied, which bounds the statement's time
    is_scan_done  boolean,     -- the scan has no candidates beyond the present round's
    is_cut_short  boolean,     -- the claim has met a candidate that it must not take
    now           timestamptz,
    lease_until   timestamptz,
    has_tenant_limits boolean, -- some tenant may have a limit, a hold, a pause or a weight
    scan          scan_range,
    min_read      integer,     -- how many rows a round reads at least; it grows while rounds bring nothing
    passed_keys   text[],      -- keys that the scan leaves out
    -- The present round.
    candidates    bigint[],    -- the tasks that the scan found, in order; plain ones are locked
    fitness       integer,     -- the lowest among plain candidates: see the function of that name
    found_bytes   bigint,      -- of their payloads
    keys          text[],      -- the keys that the round has locked
    found_keys    found_key[], -- those of them that may have a batch, in order
    leases        bigint[],    -- each task, or batch's first message, that is admitted
    ids           bigint[],    -- all of the admitted tasks, in the order in which they should start
    places        tid[],       -- their rows, or before that those of plain candidates
    -- What the reply must say: see poll_reply.
    must_repoll   boolean,     -- it may have made a task ready where its scan will not find it
    poison_id bigint, deaths text[], ready integer, next_at timestamptz, contended boolean, limited boolean
);

CREATE TYPE poll_reply AS (
    -- These arrays have an element for each task. A place is NULL if an ack must do more than delete.
    ids bigint[], due_ats timestamptz[], payloads bytea[], max_attempts integer[], jobs text[], tenants text[], keys text[], places tid[],
    details        text[],   -- see details_of
    start_order    bigint[], -- `ids` in the order in which they should start, if that is another
    poison_id      bigint,   -- the one poison candidate among the leases
    deaths         text[],   -- the tasks that died of a lapsed lease: see deaths_among
    first_priority integer,  -- where the scan began; the next may resume after the position that follows
    last_priority integer, last_at timestamptz, last_id bigint,
    claimed_at     timestamptz,
    seek_time      float8,   -- seconds that it took to find the first row
    run_time       float8,   -- seconds from claimed_at to the moment from which next_in counts
    ready          integer,  -- rows that are ready beyond those claimed, up to 16
    next_in        float8,   -- seconds until a delay, a lease or a limit ends
    contended      boolean,  -- a due row was locked or was refused as poison, or an enqueue was committing
    limited        boolean,  -- a limit holds work back
    slack          float8,   -- seconds by which a consumer that keeps losing permits to others may be late
    backlog bigint, backlog_age float8, add_rate float8, dispatch_rate float8
);

-- True if the lease ran out, and the attempt that is left is the third or later, or the last. Such a task may be crashing
-- its process, so a worker runs one at a time, and the innocent ones among them finish.
CREATE FUNCTION is_poison_candidate(_task work) RETURNS boolean IMMUTABLE
RETURN _task.token IS NOT NULL AND _task.attempt < _task.max_attempts AND _task.attempt >= least(2, _task.max_attempts - 1);

-- Scans ignore a task that has expired. They must not ignore a message, which may be the only way to find its key.
CREATE FUNCTION is_in_sight(_task work, _now timestamptz) RETURNS boolean IMMUTABLE
RETURN _task.start_by IS NULL OR _task.start_by > _now OR _task.key IS NOT NULL;

-- Whether a row that is due is a candidate.
CREATE FUNCTION is_claimable(_task work, _now timestamptz, _poison_policy text) RETURNS boolean IMMUTABLE
RETURN (_task.lease_until IS NULL OR (_task.lease_until <= _now AND (_poison_policy <> 'none' OR NOT is_poison_candidate(_task))))
    AND is_in_sight(_task, _now);

-- Whether a task may be claimed before a thread is free for it. A crash while it waits in the buffer costs it an attempt,
-- so that must not be its last. A task that expires before its lease would end is left for a thread that can start it at once.
CREATE FUNCTION can_prefetch(_task work, _lease_until timestamptz) RETURNS boolean IMMUTABLE
RETURN _task.attempt + 1 < _task.max_attempts AND (_task.start_by IS NULL OR _task.start_by > _lease_until);

-- 1 if a task can be prefetched, 0 if it can only start at once, and -1 if a lapsed lease must be settled first.
CREATE FUNCTION fitness(_task work, _lease_until timestamptz) RETURNS integer IMMUTABLE
RETURN CASE WHEN _task.token IS NULL THEN can_prefetch(_task, _lease_until)::integer ELSE -1 END;

-- Whether a claim has room for _leases more that have _bytes in all. One claim carries 4 MiB, unless its first task is larger.
CREATE FUNCTION has_room_for(_claim claim_state, _leases bigint, _bytes bigint, _can_prefetch boolean) RETURNS boolean IMMUTABLE
RETURN CASE WHEN _leases > _claim.room THEN false
            WHEN _leases <= _claim.wanted THEN (_leases = 1 AND _claim.bytes = 0) OR _claim.bytes + _bytes <= 4194304
            ELSE _can_prefetch AND _claim.bytes + _bytes <= least(_claim.ahead_bytes, 4194304) END;

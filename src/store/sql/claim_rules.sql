-- What a claim may take, for tasks and keys alike.

-- True if the lease ran out and the next attempt is the third or later, or the last. Such a task may be
-- crashing its process, so a worker runs one at a time, and the innocent ones among them finish.
CREATE OR REPLACE FUNCTION is_poison_candidate(_token bigint, _attempt integer, _max_attempts integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _token IS NOT NULL AND _attempt < _max_attempts AND _attempt >= least(2, _max_attempts - 1);

-- Whether a task may be claimed before a thread is free for it. A crash while it waits in the buffer costs
-- it an attempt, so that must not be its last. A task that expires before its lease would end is left for
-- a thread that can start it at once.
CREATE OR REPLACE FUNCTION can_prefetch(
    _token bigint, _attempt integer, _max_attempts integer, _start_by timestamptz, _lease_until timestamptz)
RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _attempt + 1 < _max_attempts AND (_token IS NULL OR _attempt < 2) AND (_start_by IS NULL OR _start_by > _lease_until);

-- Whether a task that can be claimed needs no check of its own. If its lease ran out, it must not be a poison
-- candidate, be out of attempts or have a successor.
CREATE OR REPLACE FUNCTION is_routine(_token bigint, _attempt integer, _max_attempts integer, _successor bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _token IS NULL OR (_attempt < least(2, _max_attempts - 1) AND _successor IS NULL);

-- Whether a message may share a batch. A neighbour's failure then costs it one attempt at most, and never
-- its last.
CREATE OR REPLACE FUNCTION can_batch(_attempt integer, _max_attempts integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _attempt = 0 AND _max_attempts > 1;

-- The payload bytes that one claim carries, unless a single task or batch is larger: 4 MiB.
CREATE OR REPLACE FUNCTION claim_bytes() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN 4194304;

-- Whether a claim has room for one more task or batch of _bytes.
CREATE OR REPLACE FUNCTION has_room_for(_claim claim_state, _bytes bigint, _can_prefetch boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (_claim).room <= 0 THEN false
            WHEN (_claim).wanted > 0 THEN (_claim).bytes = 0 OR (_claim).bytes + _bytes <= claim_bytes()
            ELSE _can_prefetch AND (_claim).bytes + _bytes <= least((_claim).ahead_bytes, claim_bytes()) END;

-- False for the usual leased task, whose details a client knows without being told: it is on the first of ten
-- attempts, it was due when it was created, and it has none of the other _options.
CREATE OR REPLACE FUNCTION has_details(
    _attempt integer, _max_attempts integer, _created_at timestamptz, _due_at timestamptz, _options integer)
RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _attempt <> 1 OR _max_attempts <> 10 OR _created_at <> _due_at OR _options > 0;

-- Format 2: limits, and fairness between tenants.
--
-- A limit has a scope: a whole queue, or one tenant of it. Tasks that name no tenant count as the tenant
-- '', which is not a valid name. Functions take a NULL tenant for the whole queue, and tables store that
-- as per_tenant = false. Periods are in seconds.

ALTER TABLE queue
    ADD concurrency        integer,
    ADD rate_count         integer,
    ADD rate_period        float8,
    ADD tenant_concurrency integer,
    ADD tenant_rate_count  integer,
    ADD tenant_rate_period float8;

ALTER TABLE work
    -- A consumer is waiting for this lease's slot, so the end of the lease must notify.
    ADD slot_awaited    boolean,
    -- The lease with this token ran out and stopped counting against a limit, so it cannot be renewed.
    ADD slot_lost_token bigint;

-- What is set for one tenant. A queue's own row has only a hold, which is here because workers set it and
-- they may not write to `queue`.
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

-- Every claim asks whether its queue has a tenant's limits. This lets a role that uses none do without a grant.
GRANT SELECT (queue) ON limit_override TO PUBLIC;

-- Starts that were close together. They all count until the last of them leaves the rate's window.
CREATE TYPE rate_slice AS (last_start timestamptz, starts integer);

-- What a scope has used of its limits. Producers and acks never touch it.
CREATE TABLE limit_usage (
    queue      text COLLATE "C",
    per_tenant boolean,
    tenant     text COLLATE "C",
    holders    bigint[] NOT NULL DEFAULT '{}',     -- every row of `work` with a live lease, and some that had one
    recounted  integer NOT NULL DEFAULT 0,         -- how many holders the last recount left
    slices     rate_slice[] NOT NULL DEFAULT '{}', -- oldest first
    forget_at  timestamptz NOT NULL,               -- when maintenance checks whether the row is still needed
    PRIMARY KEY (queue, per_tenant, tenant)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off);

-- Every claim rewrites the list, so compressing it would cost more than it saves.
ALTER TABLE limit_usage ALTER holders SET STORAGE EXTERNAL;
CREATE INDEX limit_usage_expiry ON limit_usage (forget_at);

-- Where the round-robin of one priority goes on: at the first tenant whose name is not before `tenant`.
CREATE TABLE tenant_cursor (
    queue    text COLLATE "C",
    keyed    boolean,
    priority smallint,
    tenant   text COLLATE "C" NOT NULL,
    served   integer NOT NULL, -- the starts that `tenant` has had in its present turn
    PRIMARY KEY (queue, keyed, priority)
) WITH (fillfactor = 50, vacuum_truncate = off);

-- What a claim knows of a queue's limits before it reads any scope's rows.
CREATE TYPE queue_rules AS (
    queue              text COLLATE "C",
    concurrency        integer,
    rate_count         integer,
    rate_period        float8,
    tenant_concurrency integer,
    tenant_rate_count  integer,
    tenant_rate_period float8,
    for_queue          boolean, -- the whole queue may have a limit or a hold
    for_tenants        boolean  -- some tenant may have a limit, a hold, a pause or a weight
);

-- What a scope may start now. The last four fields are set only when `free` is 0.
CREATE TYPE allowance AS (
    weight  integer,
    free    integer,     -- starts
    spare   integer,     -- how many of those may be prefetched
    cause   text,        -- 'paused', 'hold', 'rate' or 'concurrency'
    until   timestamptz, -- the end of the hold, or the next permit
    spacing float8,      -- the rate's mean seconds between starts
    holders bigint[]     -- the leases that fill the slots
);

-- A tenant that may be served: its first row that can be claimed, and how many it may have.
CREATE TYPE tenant_turn AS (tenant text COLLATE "C", due_at timestamptz, id bigint, place tid, weight integer, cap integer);

-- When to poll again. The fields mean what they do in claim_result.
CREATE TYPE poll_hint AS (ready integer, next_at timestamptz, contended boolean, limited boolean, slack float8);

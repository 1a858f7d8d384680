-- Format 2: the new indexes of the tables that may be large. An upgrade of such tables splits this file at its
-- semicolons, and runs each statement CONCURRENTLY beforehand.

-- tasks.sql renames this one to `work_due`. The predicate is always true. It hides the index from lookups by id or
-- by key, for which the planner would otherwise scan it whole while it believes the table to be tiny.
CREATE INDEX IF NOT EXISTS work_due_v2 ON work (queue_hash(queue, keyed, tenant IS NOT NULL), priority DESC, due_at, id)
WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IS NOT NULL;

-- Lets a claim step from one tenant to the next without reading the rows between. The first column differs
-- from that of `work_due`, so that each query can use only the index that it was written for.
CREATE INDEX IF NOT EXISTS work_tenant ON work (queue_hash(queue, keyed, true), priority DESC, tenant, due_at, id)
WHERE tenant IS NOT NULL AND queue_hash(queue, keyed, true) IS NOT NULL;

-- A renewal moves a running task in among the scheduled ones. This finds it at its original position.
-- A claim leaves first_due_at NULL, so it still writes no index entry.
CREATE INDEX IF NOT EXISTS work_renewed ON work (queue, priority DESC, first_due_at, id)
WHERE first_due_at IS NOT NULL AND due_at < 'infinity';

CREATE INDEX IF NOT EXISTS work_expiry ON work (start_by) WHERE start_by IS NOT NULL;
CREATE INDEX IF NOT EXISTS message_expiry ON message (start_by) WHERE start_by IS NOT NULL;

CREATE INDEX IF NOT EXISTS work_group ON work (group_id, id) WHERE group_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS message_group ON message (group_id, id) WHERE group_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS finished_group ON finished (group_id, state, id) WHERE group_id IS NOT NULL;

-- Messages that wait for a retry, and so hold up their keys.
CREATE INDEX IF NOT EXISTS message_retry ON message (queue, key, due_at) WHERE NOT fresh;

-- The dead tasks of all queues by time. The second condition is always true. It hides the index from
-- queries for one queue, which would otherwise step over the others' tasks.
CREATE INDEX IF NOT EXISTS finished_dead ON finished (finished_at, id) WHERE state = 'dead' AND attempt >= 0;

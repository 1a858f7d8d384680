-- Setting limits, and saying what they hold back. The caller has checked every value.

-- Once this commits, no claim that saw the old limits is in flight.
CREATE OR REPLACE FUNCTION set_limits(
    _queue text, _concurrency integer, _rate_count integer, _rate_period float8,
    _tenant_concurrency integer, _tenant_rate_count integer, _tenant_rate_period float8)
RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO queue (name) VALUES (_queue) ON CONFLICT (name) DO NOTHING;
    UPDATE queue
    SET concurrency = _concurrency, rate_count = _rate_count, rate_period = _rate_period,
        tenant_concurrency = _tenant_concurrency, tenant_rate_count = _tenant_rate_count, tenant_rate_period = _tenant_rate_period
    WHERE name = _queue;
    PERFORM forget_default_queue(_queue), notify_consumers(_queue);
END $$;

-- Deletes a scope's overrides once none is left, and wakes the consumers that the change may have freed.
CREATE OR REPLACE FUNCTION override_changed(_queue text, _tenant text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM limit_override
    WHERE queue = _queue AND per_tenant = (_tenant IS NOT NULL) AND tenant = coalesce(_tenant, '')
      AND NOT paused AND num_nonnulls(weight, concurrency, rate_count, held_until) = 0;
    PERFORM notify_consumers(_queue);
END $$;

CREATE OR REPLACE FUNCTION set_tenant_limits(
    _queue text, _tenant text, _weight integer, _concurrency integer, _rate_count integer, _rate_period float8)
RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_override (queue, per_tenant, tenant, weight, concurrency, rate_count, rate_period)
    VALUES (_queue, true, _tenant, _weight, _concurrency, _rate_count, _rate_period)
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET weight = _weight, concurrency = _concurrency, rate_count = _rate_count, rate_period = _rate_period;
    PERFORM override_changed(_queue, _tenant);
END $$;

-- Counts the leases that are older than a concurrency limit against it: those of one tenant, or all.
--
-- Leases are not indexed, so it reads every unfinished task of the scope. That is why it follows the change
-- in a transaction of its own, and keeps claims waiting only after it has read.
CREATE OR REPLACE FUNCTION adopt_leases(_queue text, _tenant text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _ids bigint[];
    _rules queue_rules;
BEGIN
    IF _tenant IS NULL THEN
        _ids := ARRAY(
            SELECT id FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IN (
                      queue_hash(_queue, false, false), queue_hash(_queue, false, true),
                      queue_hash(_queue, true, false), queue_hash(_queue, true, true))
              AND queue = _queue AND token IS NOT NULL);
    ELSE
        _ids := ARRAY(
            SELECT w.id
            FROM unnest(ARRAY[false, true]) kind,
                 priorities(start_scan(queue_hash(_queue, kind, true), '-infinity', NULL, NULL, NULL), NULL) p,
                 LATERAL (SELECT id FROM work
                          WHERE queue_hash(queue, keyed, true) = queue_hash(_queue, kind, true) AND queue = _queue
                            AND priority = p.priority AND tenant = _tenant AND token IS NOT NULL OFFSET 0) w);
    END IF;

    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    _rules := rules_of(_queue);
    INSERT INTO limit_usage AS u (queue, per_tenant, tenant, holders, forget_at)
    SELECT _queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''), s.ids, clock_timestamp() + interval '5 seconds'
    FROM (SELECT coalesce(tenant, '') AS tenant, array_agg(id) AS ids FROM work WHERE id = ANY (_ids) GROUP BY 1
          UNION ALL
          SELECT NULL, _ids WHERE _tenant IS NULL AND _ids <> '{}') s,
         scope_limits(_rules, s.tenant) l
    WHERE l.concurrency IS NOT NULL
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = ARRAY(SELECT DISTINCT unnest(u.holders || excluded.holders)), forget_at = greatest(u.forget_at, excluded.forget_at);
END $$;

CREATE OR REPLACE FUNCTION pause_tenant(_queue text, _tenant text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_override (queue, per_tenant, tenant, paused) VALUES (_queue, true, _tenant, true)
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET paused = true;
END $$;

-- Lets a scope start nothing for _seconds. It never shortens a hold, as handlers may report in any order.
CREATE OR REPLACE FUNCTION hold_scope(_queue text, _tenant text, _seconds float8) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    INSERT INTO limit_override AS o (queue, per_tenant, tenant, held_until)
    VALUES (_queue, _tenant IS NOT NULL, coalesce(_tenant, ''), clock_timestamp() + seconds(_seconds))
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET held_until = greatest(o.held_until, excluded.held_until);
END $$;

-- Ends a scope's hold, and a tenant's pause.
CREATE OR REPLACE FUNCTION resume_scope(_queue text, _tenant text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    UPDATE limit_override SET paused = false, held_until = NULL
    WHERE queue = _queue AND per_tenant = (_tenant IS NOT NULL) AND tenant = coalesce(_tenant, '');
    PERFORM override_changed(_queue, _tenant);
END $$;

CREATE OR REPLACE FUNCTION queue_limits(_queue text) RETURNS queue_rules
LANGUAGE sql STABLE SET search_path FROM CURRENT SET lock_timeout = '2s'
RETURN rules_of(_queue);

-- Why a task of a tenant could not start now, if it could not. With a NULL tenant, only what holds back the
-- whole queue counts.
CREATE OR REPLACE FUNCTION held_back(_queue text, _tenant text, OUT cause text, OUT per_tenant boolean, OUT seconds float8)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _rules queue_rules := rules_of(_queue);
    _allowance allowance;
BEGIN
    -- The tenant's reason comes first, since the queue's slots and permits come and go.
    IF _tenant IS NOT NULL THEN
        _allowance := allowance_of(_rules, _tenant, 0, 0, _now, false);
    END IF;
    per_tenant := _allowance.cause IS NOT NULL;
    IF NOT per_tenant THEN
        _allowance := allowance_of(_rules, NULL, 0, 0, _now, false);
    END IF;
    cause := _allowance.cause;
    seconds := date_part('epoch', _allowance.until - _now);
END $$;

-- The same for a queue's ready work, judged by the first 100 tenants that have some. A rule of the whole
-- queue comes before a tenant's. It returns no row if no work is held back.
CREATE OR REPLACE FUNCTION queue_held_back(_queue text) RETURNS TABLE (cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _rules queue_rules := rules_of(_queue);
    _claim claim_state;
    _keyed boolean;
    _level record;
    _below integer;
    _turns tenant_turn[];
    _tenants text[] := '{}';
BEGIN
    IF NOT _rules.for_queue AND NOT _rules.for_tenants THEN
        RETURN;
    END IF;
    _claim.queue := _queue;
    _claim.now := clock_timestamp();
    _claim.poison_policy := 'any';
    FOREACH _keyed IN ARRAY ARRAY[false, true] LOOP
        _below := 32768;
        WHILE cardinality(_tenants) < 100 LOOP
            SELECT * INTO _level FROM next_level(_queue, _keyed, _below);
            EXIT WHEN NOT FOUND;
            _below := _level.priority;
            _turns := (find_turns(_claim, NULL, _keyed, _level.priority, '', 100 - cardinality(_tenants), 'report')).turns;
            _tenants := _tenants || ARRAY(SELECT tenant FROM unnest(_turns));
        END LOOP;
    END LOOP;
    RETURN QUERY SELECT h.* FROM held_back(_queue, NULL) h WHERE h.cause IS NOT NULL AND _tenants <> '{}';
    IF NOT FOUND AND _rules.for_tenants THEN
        RETURN QUERY SELECT h.* FROM unnest(_tenants) t, held_back(_queue, t) h WHERE h.cause IS NOT NULL LIMIT 1;
    END IF;
END $$;

-- The same for one task. It returns no row unless the task is ready.
CREATE OR REPLACE FUNCTION task_held_back(_id bigint) RETURNS TABLE (cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN QUERY SELECT h.* FROM tasks t, held_back(t.queue, coalesce(t.tenant, '')) h WHERE t.id = _id AND t.state = 'ready';
END $$;

-- Up to _limit of the tenants that have overrides, a pause or a hold, by name from _from on.
CREATE OR REPLACE FUNCTION tenant_settings(_queue text, _from text, _limit integer)
RETURNS TABLE (tenant text, weight integer, concurrency integer, rate_count integer, rate_period float8, paused boolean, held_for float8)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT o.tenant, o.weight, o.concurrency, o.rate_count, o.rate_period, o.paused,
           CASE WHEN o.held_until > _now THEN date_part('epoch', o.held_until - _now) END
    FROM limit_override o
    WHERE o.queue = _queue AND o.per_tenant = true AND o.tenant >= _from COLLATE "C" AND o.tenant <> ''
      AND (o.paused OR o.held_until > _now OR num_nonnulls(o.weight, o.concurrency, o.rate_count) > 0)
    ORDER BY o.tenant LIMIT _limit;
END $$;

-- The _limit tenants that have the most ready and running tasks. The counts are exact while the queue has
-- up to 10,000 unfinished tasks of each kind; beyond, they come from a sample of the table.
CREATE OR REPLACE FUNCTION busiest_tenants(_queue text, _limit integer)
RETURNS TABLE (tenant text, backlog bigint, running bigint, cause text, per_tenant boolean, seconds float8)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _exact constant integer := 10000;
    -- Each sample is about 300 pages.
    _task_percent float8 := least(100, 100 * 300 * 8192::float8 / greatest(pg_relation_size('work'), 1));
    _message_percent float8 := least(100, 100 * 300 * 8192::float8 / greatest(pg_relation_size('message'), 1));
BEGIN
    RETURN QUERY
    WITH first_tasks AS MATERIALIZED (
        SELECT w.tenant, state_of(w.due_at, w.lease_until) AS state FROM work w
        WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(_queue, false, true) AND w.queue = _queue
        ORDER BY w.priority DESC, w.due_at LIMIT _exact + 1
    ), first_messages AS MATERIALIZED (
        SELECT m.tenant, state_of(m.due_at, CASE WHEN m.attempt > 0 THEN message_lease(m.queue, m.key, m.id) END) AS state
        FROM message m WHERE m.queue = _queue AND m.due_at > '-infinity'
        ORDER BY m.priority DESC, m.due_at LIMIT _exact + 1
    ), seen (tenant, keyed, state, counted, estimated) AS (
        SELECT t.tenant, false, t.state, 1, 0::float8 FROM first_tasks t
        UNION ALL
        SELECT m.tenant, true, m.state, 1, 0 FROM first_messages m
        UNION ALL
        SELECT w.tenant, false, state_of(w.due_at, w.lease_until), 0, 100 / _task_percent
        FROM work w TABLESAMPLE SYSTEM (_task_percent)
        WHERE (SELECT count(*) FROM first_tasks) > _exact AND w.queue = _queue AND NOT w.keyed
        UNION ALL
        SELECT m.tenant, true, state_of(m.due_at, CASE WHEN m.attempt > 0 THEN message_lease(m.queue, m.key, m.id) END),
               0, 100 / _message_percent
        FROM message m TABLESAMPLE SYSTEM (_message_percent)
        WHERE (SELECT count(*) FROM first_messages) > _exact AND m.queue = _queue
    ), busiest AS MATERIALIZED (
        SELECT c.tenant, coalesce(sum(c.tasks) FILTER (WHERE c.state = 'ready'), 0)::bigint AS backlog,
               coalesce(sum(c.tasks) FILTER (WHERE c.state = 'running'), 0)::bigint AS running
        FROM (SELECT s.tenant, s.state, greatest(sum(s.counted), sum(s.estimated)) AS tasks FROM seen s
              WHERE s.tenant IS NOT NULL AND s.state <> 'scheduled' GROUP BY s.tenant, s.keyed, s.state) c
        GROUP BY c.tenant ORDER BY sum(c.tasks) DESC, c.tenant LIMIT _limit
    )
    SELECT readable(b.tenant), b.backlog, b.running, h.* FROM busiest b, held_back(_queue, b.tenant) h
    ORDER BY b.backlog + b.running DESC, b.tenant;
END $$;

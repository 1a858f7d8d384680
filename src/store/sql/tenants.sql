-- Claiming from a queue whose tasks name tenants: weighted round-robin within each priority.
--
-- Tenants take turns in the order of their names, and a turn is as many starts as the tenant's weight. The
-- index `work_tenant` is the only list of tenants, so one needs no registration. These claims run one at a
-- time, under the same lock as limited ones, because they share the position in `tenant_cursor`.

-- The first possible name after a tenant's. Names are compared as bytes and cannot contain NUL.
CREATE OR REPLACE FUNCTION name_after(_tenant text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN _tenant || chr(1);

-- The highest priority under _below that has rows, with or without a tenant. It comes with the time of its
-- first row and with its cursor.
CREATE OR REPLACE FUNCTION next_level(_queue text, _keyed boolean, _below integer)
RETURNS TABLE (priority smallint, due_at timestamptz, tenant text, served integer)
LANGUAGE sql STABLE AS $$
    SELECT top.priority, top.due_at, coalesce(c.tenant, ''), coalesce(c.served, 0)
    FROM (SELECT first.* FROM (VALUES (false), (true)) part (has_tenant), LATERAL (
              SELECT w.priority, w.due_at FROM work w
              WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(_queue, _keyed, has_tenant) AND w.priority < _below
              ORDER BY w.priority DESC, w.due_at LIMIT 1) first
          ORDER BY first.priority DESC, first.due_at LIMIT 1) top
    LEFT JOIN tenant_cursor c ON c.queue = _queue AND c.keyed = _keyed AND c.priority = top.priority
$$;

-- The first tenant from _from on that has a due row. It gets past a long run of tenants that have only
-- future tasks: through the due rows if they are few, and otherwise through the index alone.
CREATE OR REPLACE FUNCTION next_due_tenant(_hash bigint, _priority smallint, _from text, _now timestamptz) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _due record;
BEGIN
    SELECT count(*) AS rows, min(tenant) FILTER (WHERE tenant >= _from COLLATE "C") AS tenant INTO _due
    FROM (SELECT tenant FROM work
          WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash AND priority = _priority AND due_at <= _now
          ORDER BY due_at DESC LIMIT 256) newest;
    IF _due.rows < 256 THEN
        RETURN _due.tenant;
    END IF;
    RETURN (SELECT tenant FROM work
            WHERE queue_hash(queue, keyed, true) = _hash AND priority = _priority AND tenant >= _from COLLATE "C" AND due_at <= _now
            ORDER BY tenant LIMIT 1);
END $$;

-- Goes once round the tenants of one priority, beginning at _from, until it has found _count that have a row
-- to claim and may start it. Each costs one step in the index, however long its backlog is.
--
-- _purpose is one of:
--   start, prefetch   the claim will take the rows. _taken has what it took before, as a count for each tenant.
--   report            the caller only wants to know.
--   wait              the same, but rows that are leased count too, and `blocked` has the tenants that may not start.
CREATE OR REPLACE FUNCTION find_turns(
    _claim claim_state, _rules queue_rules, _keyed boolean, _priority smallint, _from text, _count integer, _purpose text,
    _taken jsonb DEFAULT NULL, _passed_keys text[] DEFAULT NULL, _passed_tenants text[] DEFAULT '{}',
    OUT turns tenant_turn[], OUT weights bigint, OUT blocked allowance[])
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _picked tid[] := _claim.picked;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _takes_any boolean := _purpose = 'wait';
    _has_rules boolean := _rules.for_tenants;
    _hash bigint := queue_hash(_queue, _keyed, true);
    _wanted integer := greatest(_claim.wanted, 0);
    _room integer := _claim.room;
    _before text;
BEGIN
    turns := '{}';
    weights := 0;
    blocked := '{}';
    LOOP
        WITH RECURSIVE head (tenant, due_at, id, place, next, misses) AS (
            SELECT '' COLLATE "C", first.*, _from COLLATE "C", 0
            FROM (SELECT) one LEFT JOIN (
                SELECT due_at, id, ctid FROM work
                WHERE _from = '' AND queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, _keyed, false)
                  AND queue = _queue AND priority = _priority AND due_at <= _now
                  AND (_takes_any OR is_claimable(lease_until, start_by, _now)
                       AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                       AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                       AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys))))
                ORDER BY due_at, id LIMIT 1) first ON true
            UNION ALL
            SELECT first.*, name_after(first.tenant), CASE WHEN first.due_at > _now THEN head.misses + 1 ELSE 0 END
            FROM head, LATERAL (
                -- A future row ends the step, or the scan would read all of its tenant's future rows.
                SELECT tenant, due_at, id, ctid FROM work
                WHERE queue_hash(queue, keyed, true) = _hash AND queue = _queue AND priority = _priority
                  AND tenant >= CASE WHEN head.misses < 8 THEN head.next ELSE next_due_tenant(_hash, _priority, head.next, _now) END
                  AND (_takes_any OR due_at > _now OR is_claimable(lease_until, start_by, _now)
                       AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                       AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                       AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys))))
                ORDER BY tenant, due_at, id LIMIT 1) first
            WHERE _before IS NULL OR first.tenant < _before
        ), allowed AS (
            SELECT *, coalesce((_taken ->> tenant)::integer, 0) AS earlier,
                   CASE WHEN _has_rules THEN allowance_of(
                       _rules, tenant, coalesce((_taken ->> tenant)::integer, 0) + _wanted,
                       coalesce((_taken ->> tenant)::integer, 0) + _room, _now, _purpose IN ('start', 'prefetch'), _picked) END AS may
            FROM head WHERE due_at <= _now AND tenant <> ALL (_passed_tenants)
        ), capped AS (
            SELECT *, coalesce((may).weight, 1) AS weight,
                   coalesce(CASE WHEN _purpose = 'prefetch' THEN (may).spare ELSE (may).free END - earlier, 2147483647) AS cap
            FROM allowed
        )
        SELECT turns || array_agg(ROW(tenant, due_at, id, place, weight, cap)::tenant_turn) FILTER (WHERE cap > 0),
               weights + coalesce(sum(weight) FILTER (WHERE cap > 0), 0), blocked || array_agg(may) FILTER (WHERE cap <= 0)
        INTO turns, weights, blocked
        FROM (SELECT * FROM capped WHERE cap > 0 OR _takes_any LIMIT _count - cardinality(turns)) enough;
        EXIT WHEN _from = '' OR cardinality(turns) = _count;
        _before := _from;
        _from := '';
    END LOOP;
END $$;

-- Locks up to _count rows for the given turns, and returns them in the order in which they are served. If
-- there is room, every tenant has the same number of further turns. The tenant _resumed has had _served
-- starts of its first turn already. `serveds` says how far into its tenant's turn each row is.
CREATE OR REPLACE FUNCTION lock_turns(
    _claim claim_state, _keyed boolean, _priority smallint, _turns tenant_turn[], _weights bigint, _count integer,
    _resumed text, _served integer, _passed_keys text[],
    OUT places tid[], OUT ids bigint[], OUT due_ats timestamptz[], OUT keys text[], OUT tenants text[], OUT serveds integer[],
    OUT bytes bigint, OUT has_lapsed boolean, OUT can_prefetch boolean, OUT is_routine boolean)
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _lease_until timestamptz := _claim.lease_until;
    _rounds integer := greatest(_count / _weights, 1);
    _picked tid[] := _claim.picked;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _named bigint := queue_hash(_queue, _keyed, true);
    _unnamed bigint := queue_hash(_queue, _keyed, false);
BEGIN
    -- Where each tenant gets one row, that row has been found already, unless another transaction has it.
    IF _rounds = 1 AND _weights = cardinality(_turns) THEN
        SELECT array_agg(t.place), array_agg(t.id), array_agg(t.due_at), array_agg(w.key), array_agg(t.tenant), array_agg(0),
               sum(w.bytes), bool_or(w.is_lapsed), bool_and(w.can_prefetch), bool_and(w.is_routine)
        INTO places, ids, due_ats, keys, tenants, serveds, bytes, has_lapsed, can_prefetch, is_routine
        FROM unnest(_turns) t, LATERAL (
            SELECT key, octet_length(payload) AS bytes, token IS NOT NULL AS is_lapsed,
                   can_prefetch(token, attempt, max_attempts, start_by, _lease_until) AS can_prefetch,
                   is_routine(token, attempt, max_attempts, successor) AS is_routine
            FROM work WHERE ctid = t.place AND id = t.id AND due_at = t.due_at AND is_claimable(lease_until, start_by, _now)
            FOR UPDATE SKIP LOCKED) w;
        IF cardinality(ids) = cardinality(_turns) THEN
            RETURN;
        END IF;
    END IF;

    SELECT array_agg(l.place), array_agg(l.id), array_agg(l.due_at), array_agg(l.key), array_agg(l.tenant),
           array_agg((l.start % l.weight)::integer), sum(l.bytes), bool_or(l.is_lapsed), bool_and(l.can_prefetch),
           bool_and(l.is_routine)
    INTO places, ids, due_ats, keys, tenants, serveds, bytes, has_lapsed, can_prefetch, is_routine
    FROM (SELECT * FROM (
        SELECT t.tenant, t.weight, t.ordinality AS turn, t.served + r.n AS start, r.*
        FROM (SELECT *, CASE WHEN tenant = _resumed THEN least(_served, weight - 1) ELSE 0 END AS served
              FROM unnest(_turns) WITH ORDINALITY) t,
        LATERAL (
            SELECT w.place, w.id, w.due_at, w.key, w.bytes, w.token IS NOT NULL AS is_lapsed,
                   can_prefetch(w.token, w.attempt, w.max_attempts, w.start_by, _lease_until) AS can_prefetch,
                   is_routine(w.token, w.attempt, w.max_attempts, w.successor) AS is_routine,
                   row_number() OVER (ROWS UNBOUNDED PRECEDING) AS n
            FROM (SELECT * FROM (
                      SELECT ctid AS place, id, due_at, key, octet_length(payload) AS bytes, token, attempt, max_attempts,
                             start_by, successor
                      FROM work
                      WHERE t.tenant <> '' AND queue_hash(queue, keyed, true) = _named AND queue = _queue
                        AND priority = _priority AND tenant = t.tenant AND due_at >= t.due_at AND due_at <= _now
                        AND (due_at, id) >= (t.due_at, t.id) AND is_claimable(lease_until, start_by, _now)
                        AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                        AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                        AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys)))
                      ORDER BY due_at, id FOR UPDATE SKIP LOCKED) named
                  UNION ALL
                  SELECT * FROM (
                      SELECT ctid, id, due_at, key, octet_length(payload), token, attempt, max_attempts, start_by, successor
                      FROM work
                      WHERE t.tenant = '' AND queue_hash(queue, keyed, tenant IS NOT NULL) = _unnamed AND queue = _queue
                        AND priority = _priority AND (due_at, id) >= (t.due_at, t.id) AND due_at <= _now
                        AND is_claimable(lease_until, start_by, _now)
                        AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                        AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                        AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys)))
                      ORDER BY due_at, id FOR UPDATE SKIP LOCKED) unnamed
                  LIMIT least(t.cap, t.weight * _rounds - t.served, _count)) w) r
        LIMIT _count) locked
    ORDER BY (start - 1) / weight, turn, n) l;
END $$;

-- Adds keys to a claim, as admit_keys does. A key belongs to the tenant of its first message. One that was
-- found through another tenant's message is only moved to where it belongs, and is listed in `moved`.
CREATE OR REPLACE FUNCTION admit_tenants_keys(
    INOUT claim claim_state, _priority smallint, _keys text[], _due_ats timestamptz[], _ids bigint[], _tenants text[],
    OUT moved text[])
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := claim.now;
    _queue text := claim.queue;
    _own found_key[];
    _strays found_key[];
    _no_room claim_state := claim;
BEGIN
    SELECT array_agg(entry ORDER BY n) FILTER (WHERE is_own), array_agg(entry ORDER BY n) FILTER (WHERE NOT is_own),
           array_agg((entry).key) FILTER (WHERE NOT is_own)
    INTO _own, _strays, moved
    FROM (SELECT DISTINCT ON (f.key) f.n, coalesce(head.tenant, f.tenant) = f.tenant AS is_own,
                 ROW(f.key, _priority, f.due_at, f.id, nullif(coalesce(head.tenant, f.tenant), ''))::found_key AS entry
          FROM unnest(_keys, _due_ats, _ids, _tenants) WITH ORDINALITY f (key, due_at, id, tenant, n)
          LEFT JOIN LATERAL (
              SELECT coalesce(m.tenant, '') AS tenant FROM message m
              WHERE m.queue = _queue AND m.key = f.key COLLATE "C" AND (m.start_by IS NULL OR m.start_by > _now)
              ORDER BY m.fresh, m.first_due_at, m.id LIMIT 1) head ON true
          ORDER BY f.key, f.n) first_of_key;
    IF _strays IS NOT NULL THEN
        _no_room.room := 0;
        claim.upkeep := (admit_keys(_no_room, _strays)).upkeep;
    END IF;
    IF _own IS NOT NULL THEN
        claim := admit_keys(claim, _own);
    END IF;
END $$;

-- Picks what the claim has room for, as pick_tasks and pick_keys do, but from each tenant in turn.
CREATE OR REPLACE FUNCTION pick_fairly(_claim claim_state, _rules queue_rules, _keyed boolean) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _below integer := 32768;
    _level record;
    _found record;
    _locked record;
    _admitted record;
    _count integer;
    _last integer;
    _has_moved boolean;
    _taken jsonb;
    _passed_tenants text[];
    _passed_keys text[];
    _moved_keys text[];
BEGIN
    WHILE _claim.room > 0 LOOP
        SELECT * INTO _level FROM next_level(_claim.queue, _keyed, _below);
        EXIT WHEN NOT FOUND;
        _below := _level.priority;
        _has_moved := false;
        _passed_tenants := '{}';

        WHILE _claim.room > 0 AND _level.due_at <= _claim.now LOOP
            -- A tenant's limits allow less for prefetching, so what can start at once is picked first.
            _count := CASE WHEN _rules.for_tenants AND _claim.wanted > 0 THEN least(_claim.wanted, _claim.room) ELSE _claim.room END;
            IF _rules.for_tenants AND _claim.picked IS NOT NULL THEN
                SELECT jsonb_object_agg(tenant, rows) INTO _taken
                FROM (SELECT coalesce(tenant, '') AS tenant, count(*) AS rows FROM work WHERE ctid = ANY (_claim.picked) GROUP BY 1) t;
            END IF;
            _found := find_turns(_claim, _rules, _keyed, _level.priority, _level.tenant, _count,
                                 CASE WHEN _claim.wanted > 0 THEN 'start' ELSE 'prefetch' END, _taken, _passed_keys, _passed_tenants);
            EXIT WHEN _found.weights = 0;
            _locked := lock_turns(_claim, _keyed, _level.priority, _found.turns, _found.weights, _count,
                                  _level.tenant, _level.served, _passed_keys);
            IF _locked.ids IS NULL THEN
                -- Other transactions have locked all that these tenants have.
                _passed_tenants := _passed_tenants || ARRAY(SELECT tenant FROM unnest(_found.turns));
                CONTINUE;
            END IF;

            IF _keyed THEN
                _admitted := admit_tenants_keys(_claim, _level.priority, _locked.keys, _locked.due_ats, _locked.ids, _locked.tenants);
                _claim := _admitted.claim;
                -- A key that was moved gets one more chance, under its own tenant.
                _passed_keys := _passed_keys || ARRAY(
                    SELECT unnest(_locked.keys) EXCEPT (SELECT unnest(_admitted.moved) EXCEPT SELECT unnest(_moved_keys)));
                _moved_keys := _moved_keys || _admitted.moved;
            ELSE
                _last := cardinality(_locked.ids);
                _claim := admit_tasks(_claim, ROW(_locked.places, _locked.ids, _locked.bytes, _locked.has_lapsed,
                                                  _locked.can_prefetch, _locked.is_routine, _level.priority, _locked.due_ats[_last]));
            END IF;

            _last := array_position(_locked.ids, _claim.last_id);
            CONTINUE WHEN _last IS NULL;
            _has_moved := true;
            _level.served := _locked.serveds[_last];
            _level.tenant := CASE WHEN _level.served = 0 THEN name_after(_locked.tenants[_last]) ELSE _locked.tenants[_last] END;
        END LOOP;

        IF _has_moved THEN
            INSERT INTO tenant_cursor VALUES (_claim.queue, _keyed, _level.priority, _level.tenant, _level.served)
            ON CONFLICT (queue, keyed, priority) DO UPDATE SET tenant = excluded.tenant, served = excluded.served;
        END IF;
    END LOOP;
    RETURN _claim;
END $$;

-- One tenant's rows that are due from _since to _now.
CREATE OR REPLACE FUNCTION due_rows(
    _queue text, _keyed boolean, _priority smallint, _tenant text, _since timestamptz, _now timestamptz)
RETURNS TABLE (lease_until timestamptz, start_by timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT lease_until, start_by FROM work
    WHERE _tenant <> '' AND queue_hash(queue, keyed, true) = queue_hash(_queue, _keyed, true) AND queue = _queue
      AND priority = _priority AND tenant = _tenant AND due_at BETWEEN _since AND _now
    UNION ALL
    SELECT lease_until, start_by FROM work
    WHERE _tenant = '' AND queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, _keyed, false) AND queue = _queue
      AND priority = _priority AND due_at BETWEEN _since AND _now
$$;

-- Adds to a hint when to poll again, after a claim's leases have been written and recorded.
CREATE OR REPLACE FUNCTION hint_fairly(_hint poll_hint, _claim claim_state, _rules queue_rules, _keyed boolean) RETURNS poll_hint
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _named bigint := queue_hash(_queue, _keyed, true);
    _unnamed bigint := queue_hash(_queue, _keyed, false);
    -- If the claim wanted more, a row that it left behind is locked, and to report it as ready would spin.
    _is_satisfied boolean := _claim.room = 0 OR _claim.wanted <= 0;
    _below integer := 32768;
    _level record;
    _found record;
    _blocked allowance[] := '{}';
    _has_tenant boolean;
    _next record;
BEGIN
    _claim.picked := NULL;
    _claim.wanted := 0;
    _claim.room := 0;
    WHILE _is_satisfied LOOP
        SELECT * INTO _level FROM next_level(_queue, _keyed, _below);
        EXIT WHEN NOT FOUND;
        _below := _level.priority;
        CONTINUE WHEN _level.due_at > _now;
        -- These claims run one at a time, so it is enough that each wakes the next consumer.
        _hint.ready := cardinality((find_turns(_claim, _rules, _keyed, _level.priority, _level.tenant, 1, 'report')).turns);
        IF _hint.ready > 0 THEN
            RETURN _hint;
        END IF;
    END LOOP;

    IF _rules.for_tenants IS NOT TRUE THEN
        FOREACH _has_tenant IN ARRAY ARRAY[false, true] LOOP
            _next := next_due(_queue, start_scan(queue_hash(_queue, _keyed, _has_tenant), _now, NULL, NULL, NULL), _now);
            _hint.next_at := least(_hint.next_at, _next.next_at);
            _hint.contended := _hint.contended OR _next.passed_over;
        END LOOP;
        RETURN _hint;
    END IF;

    -- next_due would read the backlogs of blocked tenants, so this asks each of the others.
    _below := 32768;
    LOOP
        SELECT * INTO _level FROM next_level(_queue, _keyed, _below);
        EXIT WHEN NOT FOUND;
        _below := _level.priority;
        IF _level.due_at > _now THEN
            _hint.next_at := least(_hint.next_at, nullif(_level.due_at, 'infinity'));
            CONTINUE;
        END IF;
        _found := find_turns(_claim, _rules, _keyed, _level.priority, '', NULL, 'wait');
        _blocked := _blocked || _found.blocked;
        SELECT min(free_at) FILTER (WHERE free_at > _now) AS next_at, bool_or(free_at <= _now) IS TRUE AS passed_over INTO _next
        FROM (SELECT coalesce(
                  (SELECT _now FROM due_rows(_queue, _keyed, _level.priority, t.tenant, t.due_at, _now)
                   WHERE is_claimable(lease_until, start_by, _now) LIMIT 1),
                  (SELECT min(lease_until) FROM due_rows(_queue, _keyed, _level.priority, t.tenant, t.due_at, _now)
                   WHERE lease_until > _now)) AS free_at
              FROM unnest(_found.turns) t
              UNION ALL
              SELECT future.due_at FROM unnest(ARRAY[_named, _unnamed]) hash, LATERAL (
                  SELECT due_at FROM work
                  WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = hash AND queue = _queue AND priority = _level.priority
                    AND due_at > _now AND due_at < 'infinity'
                  ORDER BY due_at LIMIT 1) future
              OFFSET 0) unblocked;
        _hint.next_at := least(_hint.next_at, _next.next_at);
        _hint.contended := _hint.contended OR _next.passed_over;
    END LOOP;
    RETURN await_limits(_hint, _blocked, _now);
END $$;

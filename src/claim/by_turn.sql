-- Choosing candidates in a queue that has tenants: by priority, then by weighted round-robin.
--
-- A round takes the first tenants out of the line that turns.sql describes, and picks their first tasks. Once those are
-- leased, finish_turns puts the tenants back. A turn is as many starts as the tenant's weight, or a multiple.

-- A tenant that a round has taken out of the line.
CREATE TYPE taken_turn AS (
    tenant text COLLATE "C", at timestamptz, id bigint, served integer, covers_from timestamptz, covers_id bigint,
    covers_until timestamptz, was_blocked boolean);

CREATE TYPE turn_round AS (
    turns         taken_turn[],
    allowances    allowance[], -- parallel to the turns
    is_ahead      boolean,     -- it only prefetches, and a tenant's limit may cut it short
    is_crowded    boolean,     -- many tenants wait, so it prefetches more than the limits otherwise allow
    is_full       boolean,     -- it found as many candidates as it looked for
    found_tenants text[]       -- those that had a candidate
);

-- One tenant's rows in order, from a position on and up to _until. `is_claimable` is for a claim at _now.
CREATE FUNCTION tenant_rows(
    _queue text, _lane bigint, _priority integer, _tenant text, _now timestamptz, _from timestamptz DEFAULT '-infinity',
    _from_id bigint DEFAULT 0, _until timestamptz DEFAULT NULL, _poison_policy text DEFAULT 'any')
RETURNS TABLE (place tid, id bigint, scan_at timestamptz, key text, token bigint, is_claimable boolean)
LANGUAGE sql STABLE AS $$
    (SELECT ctid, id, scan_at, key, token, is_claimable(work, _now, _poison_policy) FROM work
     WHERE _tenant <> '' AND ~lane = ~_lane AND hashtextextended(tenant, priority) = hashtextextended(_tenant, _priority)
       AND (priority = _priority AND tenant = _tenant) IS TRUE AND tenant IS NOT NULL AND queue = _queue
       AND (scan_at, id) >= (_from, _from_id) AND scan_at <= coalesce(_until, _now) ORDER BY scan_at, id)
    UNION ALL
    (SELECT ctid, id, scan_at, key, token, is_claimable(work, _now, _poison_policy) FROM work
     WHERE _tenant = '' AND lane = _lane & ~tenant_bit() AND priority = _priority AND queue = _queue
       AND (scan_at, id) >= (_from, _from_id) AND scan_at <= coalesce(_until, _now) ORDER BY scan_at, id)
$$;

-- Moves a range of `turn` to the first row of its next priority. `top` becomes NULL after the last.
CREATE FUNCTION next_turn_level(_range scan_range) RETURNS scan_range
LANGUAGE plpgsql AS $$
DECLARE
    _below integer := coalesce(_range.top, 32768);
BEGIN
    SELECT priority, at, id - 1 INTO _range.top, _range.top_at, _range.top_id FROM turn
    WHERE lane = _range.lane AND priority < _below AND priority > gap_floor(_range, _below)
    ORDER BY priority DESC, at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN _range ELSE resumed_at(_range, resume_below(_range, _below)) END;
END $$;

-- Takes the tenants of the first _count due rows out of the line, each with its other rows that are due or blocked.
-- The rows go before the tasks are read, so that a task which commits later keeps its own.
CREATE FUNCTION take_turns(_range scan_range, _now timestamptz, _count integer, OUT turns taken_turn[], OUT rows integer)
LANGUAGE plpgsql AS $$
BEGIN
    WITH first AS MATERIALIZED (
        SELECT tenant, at, id FROM turn
        WHERE lane = _range.lane AND priority = _range.top AND (at, id) > (_range.top_at, _range.top_id) AND at <= _now
        ORDER BY at, id LIMIT _count
    ), taken AS (
        DELETE FROM turn WHERE ctid = ANY (ARRAY(
            SELECT own.ctid FROM (SELECT tenant, min(at) AS at FROM first GROUP BY tenant) f, LATERAL (
                (SELECT ctid FROM turn WHERE ~lane = ~_range.lane AND tenant = f.tenant AND is_blocked AND priority = _range.top
                   AND at >= f.at ORDER BY at)
                UNION ALL
                (SELECT ctid FROM turn WHERE ~lane = ~_range.lane AND tenant = f.tenant AND NOT is_blocked AND priority = _range.top
                   AND at BETWEEN f.at AND _now ORDER BY at LIMIT 10000)) own))
        RETURNING *
    )
    SELECT array_agg(t ORDER BY (t).at, (t).id), (SELECT count(*) FROM first) INTO turns, rows
    FROM (SELECT ROW(tenant, min(at), min(id), max(served), min(covers_from), min(covers_id), greatest(_now, max(covers_until)),
                     bool_or(is_blocked))::taken_turn AS t
          FROM taken GROUP BY tenant) tenants;
END $$;

-- How many times its weight each of the next tenants may start in one turn. A turn costs as much as five tasks, so turns
-- grow, by doubling at most, while that adds less than 100 ms to the time in which the line goes round. If turns of 4 took
-- 200 ms to come round, each unit of length costs 50 ms, so the next are 1 + 100 / 50 = 3 long.
CREATE FUNCTION turn_length(_range scan_range, _now timestamptz) RETURNS float8
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT greatest(round(least(2 * avg(length), 1 + avg(length) * 0.1 / date_part('epoch', _now - min(at)))), 1)
            FROM (SELECT length, at FROM turn
                  WHERE lane = _range.lane AND priority = _range.top AND at >= _range.top_at AND at < _now ORDER BY at LIMIT 100) first);
END $$;

-- Finds the next candidates, at the highest priority at which a turn is due. Plain tasks are locked as they are found.
CREATE FUNCTION pick_by_turn(INOUT claim claim_state, OUT round turn_round)
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := claim.now;
    _scan scan_range := claim.scan;
    -- Tenants' limits allow less for prefetching, so what can start at once has rounds of its own.
    _is_ahead boolean := claim.has_tenant_limits AND claim.wanted <= 0;
    _count integer := CASE WHEN claim.has_tenant_limits AND NOT _is_ahead THEN least(claim.wanted, claim.room) ELSE claim.room END;
    -- A worker that got nothing ahead asks for little, so a round must look further than that or it would never see a crowd.
    _crowd constant integer := 32;
    _rows integer;
    -- Most of a keyed round's candidates may only be parked, so it reads this many for each lease.
    _depth integer := CASE WHEN claim.keyed THEN greatest(claim.min_read, 1) ELSE 1 END;
    _taken record;
    _turns integer; -- how many turns each tenant has in this round
BEGIN
    LOOP
        IF _scan.top IS NULL THEN
            claim.is_scan_done := true;
            RETURN;
        ELSIF _scan.top_at <= _now THEN
            -- Only handlers that are quick enough to prefetch for get long turns, and a few tenants share each claim anyway.
            _rows := CASE WHEN _count > _crowd AND claim.ahead_bytes > 0
                              THEN greatest(ceil(_count / turn_length(_scan, _now)), _crowd) ELSE _count END;
            _rows := greatest(_rows, claim.min_read, CASE WHEN _is_ahead THEN _crowd END);
            _taken := take_turns(_scan, _now, _rows);
            EXIT WHEN _taken.turns IS NOT NULL;
        END IF;
        _scan := next_turn_level(_scan);
    END LOOP;
    round.turns := _taken.turns;
    round.allowances := CASE WHEN claim.has_tenant_limits
        THEN allowances(claim.queue, ARRAY(SELECT tenant FROM unnest(round.turns)), _count, _now, _saves => true)
        ELSE array_fill(no_limit(), ARRAY[cardinality(round.turns)]) END;
    -- While many tenants wait, a prefetched task starts no later than its tenant's next turn would have come. So half
    -- of the tenants, or all if there are more behind them, may then prefetch a turn's worth of their limits.
    round.is_crowded := _is_ahead AND cardinality(round.turns) >= _crowd;
    round.is_ahead := _is_ahead AND EXISTS (SELECT FROM unnest(round.allowances) WHERE spare < _count);
    -- If every waiting tenant is here, each gets as many turns as there is room for.
    _turns := CASE WHEN _taken.rows = _rows THEN ceil(_count / _rows::float8)
                   ELSE greatest(_count / (SELECT sum(weight) FROM unnest(round.allowances)), 1) END;

    SELECT array_agg(id ORDER BY (start - 1) / weight, n, start), count(*) = _count * _depth, array_agg(tenant) FILTER (WHERE nth = 1),
           array_agg(place), sum(bytes), min(fitness)
    INTO claim.candidates, round.is_full, round.found_tenants, claim.places, claim.found_bytes, claim.fitness
    FROM (SELECT t.tenant, t.n, t.weight, t.served + own.nth AS start, own.*
          FROM (SELECT (turn).tenant, (turn).covers_from, (turn).covers_id,
                       least((turn).served, (may).weight - 1) AS served, (may).weight, n,
                       CASE WHEN NOT _is_ahead THEN (may).free
                            WHEN round.is_crowded AND (_taken.rows = _rows OR n <= cardinality(round.turns) / 2)
                                 AND NOT has_scarce_permits((may).rate_count, (may).rate_period)
                                THEN greatest((may).spare, least((may).free, (may).weight))
                            ELSE (may).spare END AS cap
                FROM (SELECT unnest(round.turns) AS turn, unnest(round.allowances) AS may,
                             generate_subscripts(round.turns, 1) AS n) given) t,
          LATERAL (SELECT *, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS nth FROM (
              SELECT r.id, locked.*
              FROM tenant_rows(claim.queue, _scan.lane, _scan.top, t.tenant, _now, t.covers_from, t.covers_id, _now, claim.poison_policy) r
              LEFT JOIN LATERAL (
                  SELECT ctid AS place, octet_length(payload) AS bytes, fitness(work, claim.lease_until)
                  FROM work WHERE NOT claim.keyed AND ctid = r.place AND token IS NOT DISTINCT FROM r.token AND scan_at = r.scan_at
                    AND (lease_until > _now) IS NOT TRUE AND try_lock_successor(successor_of(trail)) IS NOT FALSE
                  FOR UPDATE SKIP LOCKED) locked ON true
              WHERE is_claimable AND CASE WHEN claim.keyed THEN r.key NOT IN (SELECT unnest(claim.passed_keys))
                                          ELSE locked.place IS NOT NULL END
              LIMIT least(t.cap, t.weight::bigint * _turns * _depth - t.served)) first) own
          LIMIT _count * _depth) found;

    -- Rows that the round does not reach go back to their places, so the scan stays before the first.
    _scan.top_at := (round.turns[1]).at;
    _scan.top_id := 0;
    claim.scan := _scan;
    claim.effort := claim.effort + cardinality(round.turns) - cardinality(coalesce(round.found_tenants, '{}'));
END $$;

-- A turn at this time is beyond the claim at _now, and due for every later one.
CREATE FUNCTION just_after(_now timestamptz) RETURNS timestamptz STABLE RETURN _now + interval '1 microsecond';

-- Ends a round. _tenants has the tenant of each of the claim's tasks _ids. It charges the leases to the tenants' limits, and puts each
-- tenant that has more tasks back in line.
CREATE FUNCTION finish_turns(_claim claim_state, _round turn_round, _ids bigint[], _tenants text[]) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _lane bigint := (_claim.scan).lane;
    _charges charge[];
    _clock_stepped boolean;
BEGIN
    -- A tenant whose turn is finished goes to the back, and one that is still waiting keeps its place. A blocked one waits for
    -- its limit, and one whose tasks are all locked for the next claim. One that has no task left drops out.
    WITH started AS MATERIALIZED (
        -- A full join is made with a hash table, where any other would compare every pair.
        SELECT turn, may, n, ids, coalesce(cardinality(ids), 0) AS starts
        FROM (SELECT unnest(_round.turns) AS turn, unnest(_round.allowances) AS may, generate_subscripts(_round.turns, 1) AS n) t
        FULL JOIN (SELECT coalesce(tenant, '') COLLATE "C" AS tenant, array_agg(id) AS ids
                   FROM unnest(_ids, _tenants) l (id, tenant) WHERE (id IN (SELECT unnest(_claim.leases))) IS TRUE
                   GROUP BY 1) l ON l.tenant = (turn).tenant
    ), waiting AS MATERIALIZED (
        SELECT s.*, next.scan_at, next.id AS next_id, (((turn).served + starts) % (may).weight) AS served,
               CASE WHEN next.scan_at > _now THEN 'later'
                    WHEN (may).free = 0 THEN 'blocked'
                    WHEN starts > 0 AND ((turn).served + starts) % (may).weight = 0 THEN 'finished'
                    WHEN _round.is_full OR _round.is_ahead OR (turn).tenant IN (SELECT unnest(_round.found_tenants)) THEN 'waiting'
                    ELSE 'locked' END AS status
        FROM started s, LATERAL (
            SELECT * FROM tenant_rows(_claim.queue, _lane, (_claim.scan).top, (turn).tenant, _now, (turn).covers_from, (turn).covers_id,
                                      (turn).covers_until) WHERE is_claimable LIMIT 1) next
    ), placed AS MATERIALIZED (
        SELECT *, CASE status WHEN 'later' THEN scan_at WHEN 'finished' THEN _now WHEN 'waiting' THEN (turn).at
                              WHEN 'blocked' THEN await_allowance(may, _now, _marks_anew => NOT (turn).was_blocked) END AS at
        FROM waiting ORDER BY n
    ), put_back AS (
        INSERT INTO turn (lane, priority, tenant, at, id, served, length, covers_from, covers_id, covers_until, is_timer, is_blocked)
        SELECT _lane, (_claim.scan).top, (turn).tenant, coalesce(at, just_after(_now)),
               CASE WHEN status = 'waiting' THEN (turn).id ELSE nextval('row_id') END, CASE WHEN status = 'waiting' THEN served ELSE 0 END,
               -- A turn that is longer than the tenant's limits allow would leave its round part empty.
               least(starts, (may).spare / 2) / (may).weight,
               -- No turn is asked for when a task of the tenant '' comes back, so its scan always starts from the beginning.
               CASE WHEN (turn).tenant = '' THEN '-infinity' ELSE scan_at END, next_id, (turn).covers_until,
               status IN ('blocked', 'later') AND at IS NOT NULL, status = 'blocked'
        -- A turn in the future would keep claims from enlisting the tenant ''.
        FROM placed WHERE status <> 'later' OR (turn).tenant <> ''
    )
    SELECT (SELECT array_agg(ROW(may, ids)::charge) FROM started WHERE _claim.has_tenant_limits AND starts > 0),
           _claim.contended OR bool_or(at IS NULL), bool_or(status = 'later')
    INTO _charges, _claim.contended, _clock_stepped FROM placed;
    -- A due turn covers a later task only after the clock was set back. The turn now waits for that time, as a timer
    -- must, so the tasks that wait for no time need turns of their own.
    IF _clock_stepped THEN
        PERFORM follow_clock_step(_lane);
        _claim.must_repoll := true;
    END IF;

    -- A prefetched task starts up to 100 ms after its claim, so it must count against a rate from then.
    PERFORM charge_limits(_claim.queue, _charges, _now + CASE WHEN _round.is_crowded THEN interval '100 ms' ELSE '0' END),
            watch_leases(_lane, _claim.leases, _claim.lease_until);
    -- A second round of prefetching would find the tenants that the first had to leave.
    IF _round.is_ahead THEN
        _claim.room := 0;
    END IF;
    RETURN _claim;
END $$;

-- Adds to a claim what the line says of the next poll.
CREATE FUNCTION hint_by_turn(_claim claim_state, _range scan_range) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _next record;
BEGIN
    WHILE _range.top IS NOT NULL LOOP
        SELECT min(at) AS at, bool_or(is_blocked) AS is_blocked, bool_or(NOT is_timer AND at > clock()) AS clock_stepped INTO _next
        FROM (SELECT * FROM turn WHERE lane = _range.lane AND priority = _range.top AND at >= _range.top_at ORDER BY at LIMIT 16) first;
        IF _next.clock_stepped AND pg_try_advisory_xact_lock(lock_id('claim', _claim.queue)) THEN
            PERFORM follow_clock_step(_range.lane);
            UPDATE turn SET at = clock(), covers_from = '-infinity' WHERE lane = _range.lane AND NOT is_timer AND at > clock();
        END IF;
        IF _next.at <= _now OR _next.clock_stepped THEN
            _claim.ready := 1;
            RETURN _claim;
        END IF;
        _claim.limited := _claim.limited OR _next.is_blocked;
        -- A turn that was put off to the next claim has locked tasks, and polling for it at once would spin.
        IF _next.at = just_after(_now) THEN
            _claim.contended := true;
        ELSE
            _claim.next_at := least(_claim.next_at, nullif(_next.at, 'infinity'));
        END IF;
        _range := next_turn_level(_range);
    END LOOP;

    _claim.next_at := least(_claim.next_at, (SELECT at FROM watches(_range) LIMIT 1));
    IF _claim.next_at <= _now THEN
        _claim.ready := 1;
    ELSIF (SELECT true FROM turn WHERE ~lane = ~_range.lane AND tenant = '' AND is_blocked LIMIT 1) IS NULL THEN
        -- The tenant '' has no turns for its timers and leases, so its tasks are asked. A limit on it would make that a waste.
        _range := start_scan(whole_lane(_range.lane & ~tenant_bit()), _now);
        RETURN hint_in_order(_claim, _range, _range);
    END IF;
    RETURN _claim;
END $$;

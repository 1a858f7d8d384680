-- The line in which tenants wait, which is the table `turn`. by_turn.sql serves it.
--
-- A row says that a tenant may have tasks to claim at one priority, from the time `at` on. A tenant may have many rows, each
-- covering its tasks from a position on, and no claim finds a task that none covers. A claim reads only rows that are due,
-- so its cost does not depend on how many tenants there are or how many of them a limit has put off.
--
-- Whatever makes a tenant's task wait for a claim inserts a row, and takes no lock. Claims run one at a time: each deletes
-- all of a tenant's due rows, and leaves one behind if the tenant has more tasks. Upkeep deletes the rows of empty lanes.
--
-- Tasks that name no tenant are the tenant '', which is not a valid name. Their producers write no turn, so that they
-- stay cheap, and each claim enlists them itself.

-- Gives the tenants of these tasks a turn for when they are due.
CREATE FUNCTION ask_for_turns(_ids bigint[], _not_before timestamptz DEFAULT clock()) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO turn (lane, priority, tenant, at, covers_from, covers_id, is_timer)
    SELECT lane, priority, tenant, greatest(scan_at, _not_before), min(scan_at), min(id), bool_and(is_timer)
    FROM work WHERE id = ANY (_ids) AND (tenant IS NULL) IS FALSE AND NOT is_parked(lane) AND isfinite(scan_at)
    GROUP BY 1, 2, 3, 4 ORDER BY min(id);
END $$;

-- A lease watch is a row of `turn` that lists the leases of one claim, and comes due when they end. It takes the place
-- of a turn for each tenant's running tasks, which would be rewritten at every claim.
CREATE FUNCTION watch_priority() RETURNS integer IMMUTABLE RETURN -32769;

CREATE FUNCTION watch_leases(_lane bigint, _ids bigint[], _until timestamptz) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO turn (lane, priority, at, is_timer, leases) VALUES (_lane, watch_priority(), _until, true, _ids);
END $$;

-- The watches of a range, in order. A resumed scan leaves those before its latest position to the next scan from the start.
CREATE FUNCTION watches(_range scan_range) RETURNS TABLE (place tid, at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT ctid, at FROM turn WHERE lane = _range.lane AND priority = watch_priority()
      AND at >= (SELECT coalesce(max(at), '-infinity') FROM unnest(_range.resume_at) at) ORDER BY at
$$;

-- Checks up to 50 watches that are due. A lease that has lapsed gets its tenant a turn. Every lease is watched until it is
-- settled, because a late renewal makes that turn find nothing, and the task would be lost to claims if its holder then died.
CREATE FUNCTION check_lease_watches(_range scan_range, _now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[];
BEGIN
    WITH due AS (DELETE FROM turn WHERE ctid = ANY (ARRAY(SELECT place FROM watches(_range) WHERE at <= _now LIMIT 50)) RETURNING leases)
    SELECT array_agg(id) INTO _ids FROM due, unnest(leases) id;
    IF _ids IS NOT NULL THEN
        PERFORM ask_for_turns(array_agg(id) FILTER (WHERE lease_until <= _now), lease_until),
                watch_leases(_range.lane, array_agg(id),
                             CASE WHEN lease_until > _now THEN lease_until ELSE _now + interval '10 seconds' END)
        FROM work WHERE id = ANY (_ids) AND token IS NOT NULL GROUP BY lease_until;
    END IF;
END $$;

-- Gives the tenant '' a turn at each priority at which it has a task to claim and no turn.
CREATE FUNCTION enlist_unnamed_tenant(_queue text, _lane bigint, _now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _tasks scan_range := start_scan(whole_lane(_lane & ~tenant_bit()), _now);
BEGIN
    IF _tasks.top IS NOT NULL THEN
        INSERT INTO turn (lane, priority, tenant, at, covers_from, covers_id)
        SELECT _lane, p.priority, '', _now, '-infinity', 0 FROM priorities(_tasks, _now) p
        WHERE (SELECT true FROM turn WHERE ~lane = ~_lane AND tenant = '' AND is_blocked IN (false, true) AND priority = p.priority
               ORDER BY is_blocked, priority, at LIMIT 1) IS NULL
          AND (SELECT true FROM tenant_rows(_queue, _lane, p.priority, '', _now, p.after_at, p.after_id) WHERE is_claimable LIMIT 1);
    END IF;
END $$;

-- Lets a tenant that a limit has put off try again, and wakes the consumers. With a NULL _tenant it lets every tenant of the queue.
CREATE FUNCTION unblock_turns(_queue text, _tenant text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turn (lane, priority, tenant, at, covers_from, covers_id)
    SELECT l.lane, priority, tenant, clock(), covers_from, covers_id
    FROM tenant_lanes(ARRAY[_queue]) l, LATERAL (
        SELECT * FROM turn WHERE ~lane = ~l.lane AND tenant = _tenant AND is_blocked
        UNION ALL SELECT * FROM turn WHERE ~lane = ~l.lane AND tenant >= '' AND is_blocked AND _tenant IS NULL
        OFFSET 0) blocked;
    RETURN notify_consumers(_queue);
END $$;

-- Deletes up to _limit rows that nobody needs, and returns the present if more may be left. A watch stays while it has a
-- lease, since it is the only record of that: see admin/running.sql. Testing the watches of a busy lane is costly, so that
-- needs _of_busy_lanes.
CREATE FUNCTION delete_idle_turns(_queues text[], _limit integer, _of_busy_lanes boolean) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _deleted integer;
BEGIN
    DELETE FROM turn WHERE ctid = ANY (ARRAY(
        SELECT idle.ctid FROM tenant_lanes(_queues) l,
        -- A lane in which no tenant has a task loses its turns too, so that its claims stop taking turns. A task and its turn
        -- are committed together, so this statement sees both or neither.
        LATERAL (SELECT (SELECT true FROM work WHERE lane = l.lane ORDER BY priority, scan_at DESC LIMIT 1) IS NULL AS is_empty OFFSET 0) e,
        LATERAL (SELECT ctid FROM turn WHERE (is_empty OR _of_busy_lanes) AND lane = l.lane
                   AND priority <= CASE WHEN is_empty THEN 32767 ELSE watch_priority() END
                   -- A claim that is about to delete a watch would wait for this lock.
                   AND at >= CASE WHEN is_empty THEN '-infinity' ELSE statement_clock() + interval '5 seconds' END
                   AND (tenant = '' AND is_blocked) IS NOT TRUE
                   AND (SELECT true FROM work WHERE id = ANY (leases) AND token IS NOT NULL LIMIT 1) IS NULL
                 LIMIT _limit FOR UPDATE SKIP LOCKED) idle
        LIMIT _limit));
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    RETURN CASE WHEN _deleted = _limit THEN clock() END;
END $$;

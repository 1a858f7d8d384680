-- Upkeep. Every broker that consumes a queue calls do_upkeep from one thread. There is no leader, so each step skips the
-- rows that another broker has locked. Each does a bounded amount of work, and returns when it is next needed,
-- which is the present if it has left some.

-- Claims skip a task that has expired, and this ends it. `deaths` has those whose last lease had run out. The consumers of
-- other queues leave such a task for a minute, so that a worker of its own queue, if there is one, has the event.
CREATE FUNCTION expire_tasks(_queues text[], _limit integer, _now timestamptz, OUT next_at timestamptz, OUT deaths text[])
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM work WHERE is_overdue(work, _now)
          AND (queue = ANY (_queues) OR NOT is_dying(work) OR greatest(start_by, lease_until) <= _now - interval '1 minute')
        ORDER BY start_by LIMIT _limit);
    _locked bigint[];
BEGIN
    IF _ids <> '{}' THEN
        _locked := lock_tasks(_ids, false);
        PERFORM settle_lapsed(array_agg(id)) FROM work WHERE id = ANY (_locked) AND lease_until <= _now AND is_dying(work);
        deaths := deaths_among(_locked);
        next_at := CASE WHEN remove_tasks(_locked, '{scheduled, ready}', 'expired', _waits => false) + cardinality(deaths) > 0
                             AND cardinality(_ids) = _limit THEN _now
                        WHEN cardinality(_locked) < cardinality(_ids) THEN _now + interval '1 second' END;
    END IF;
    -- Tasks that expire one after the other are ended together, a second at a time.
    next_at := coalesce(next_at, (SELECT start_by + interval '1 second' FROM work WHERE start_by > _now ORDER BY start_by LIMIT 1));
END $$;

-- Deletes rows that are no longer needed.
CREATE FUNCTION delete_outdated(_queues text[], _limit integer, _now timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _count integer := forget_tasks(
        ARRAY(SELECT id FROM finished WHERE delete_at <= _now ORDER BY delete_at LIMIT _limit FOR UPDATE SKIP LOCKED)
        || ARRAY(SELECT old.id FROM queue q, LATERAL (
                     SELECT id FROM finished WHERE queue = q.name AND state = 'dead' AND finished_at <= _now - seconds(q.keep_dead)
                     ORDER BY finished_at LIMIT _limit FOR UPDATE SKIP LOCKED) old
                 WHERE q.name = ANY (_queues) AND q.keep_dead IS NOT NULL LIMIT _limit), _erases => false);
BEGIN
    DELETE FROM key_lease WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM key_lease WHERE revoked_id IS NOT NULL AND revoked_until <= _now LIMIT _limit FOR UPDATE SKIP LOCKED));
    DELETE FROM repair_step WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM repair_step WHERE at < _now - interval '1 day' ORDER BY at LIMIT _limit FOR UPDATE SKIP LOCKED));
    WITH keys AS (DELETE FROM dedup WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dedup WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED)) RETURNING 1)
    SELECT greatest(_count, count(*)) INTO _count FROM keys;
    -- A pool of many queues leaves a count for almost every claim, and each further round would read all its queues.
    RETURN CASE WHEN delete_old_claim_counts(20 * _limit, _now) OR _count >= _limit THEN _now END;
END $$;

-- One round of upkeep for a consumer of _queues. `needed_in` is the seconds until the next is needed: 0 if work is left,
-- and NULL if none is in sight. A step that fails is undone and named in `problem`, and the others still run.
CREATE FUNCTION do_upkeep(
    _queues text[], _samples boolean DEFAULT false, _is_own boolean DEFAULT true, OUT needed_in float8, OUT problem text, OUT deaths text[])
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _limit constant integer := 1000;
    _now timestamptz := clock();
    _next timestamptz;
    _step text;
BEGIN
    PERFORM CASE WHEN _is_own THEN begin_own_transaction() END, refuse_read_only();
    FOREACH _step IN ARRAY '{clean-up, expiry, turns, limits, schedules, groups, promises, metrics, samples}'::text[] LOOP
        BEGIN
            CASE _step
                WHEN 'clean-up' THEN _next := least(_next, delete_outdated(_queues, _limit, clock()));
                WHEN 'expiry' THEN SELECT least(_next, next_at), e.deaths INTO _next, deaths FROM expire_tasks(_queues, _limit, clock()) e;
                WHEN 'turns' THEN _next := least(_next, delete_idle_turns(_queues, _limit, _of_busy_lanes => false));
                WHEN 'limits' THEN _next := least(_next, forget_idle_scopes(_limit, clock()));
                WHEN 'schedules' THEN _next := least(_next, tick_stored_schedules(_queues));
                WHEN 'groups' THEN _next := least(_next, maintain_groups(_limit, clock()));
                WHEN 'promises' THEN _next := least(_next, maintain_promises(_limit, clock()));
                WHEN 'metrics' THEN _next := least(_next, CASE WHEN fold_metrics('2 seconds') THEN _now END);
                ELSE PERFORM sample_backlogs() WHERE _samples;
            END CASE;
        EXCEPTION
            WHEN lock_not_available OR deadlock_detected THEN _next := least(_next, _now + interval '1 second');
            WHEN OTHERS THEN problem := concat_ws('; ', problem, format('%s: %s', _step, SQLERRM));
        END;
    END LOOP;
    needed_in := float8larger(date_part('epoch', _next - clock()), 0);
END $$;

-- Upkeep. Every broker that consumes a queue calls do_upkeep from one thread. There is no leader, so each step skips the
-- rows that another broker has locked. Each does a bounded amount of work, and returns when it is next needed.

-- Claims skip a task that has expired, and this ends it. `deaths` has those whose last lease had run out. The consumers of
-- other queues leave such a task for a minute, so that a worker of its own queue, if there is one, has the event.
CREATE FUNCTION expire_tasks(_queues text[], _limit integer, OUT next_at timestamptz, OUT deaths text[])
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _ids bigint[] := ARRAY(
        SELECT id FROM work WHERE is_overdue(start_by, lease_until, _now)
          AND (queue = ANY (_queues) OR NOT is_dying(work) OR greatest(start_by, lease_until) <= _now - interval '1 minute')
        ORDER BY start_by LIMIT _limit);
    _locked bigint[];
BEGIN
    IF _ids <> '{}' THEN
        _locked := lock_tasks(_ids, false);
        PERFORM settle_claims(array_agg(id), array_agg(token), array_agg('lapse'::text), NULL, NULL, NULL, _waits => false)
        FROM work WHERE id = ANY (_locked) AND lease_until <= _now AND is_dying(work) HAVING count(*) > 0;
        deaths := deaths_among(_locked);
        IF remove_tasks(_locked, '{scheduled, ready}', 'expired', _waits => false) + cardinality(deaths) > 0 AND cardinality(_ids) = _limit THEN
            next_at := _now;
        ELSIF cardinality(_locked) < cardinality(_ids) THEN
            next_at := revisit_at(_now, _now);
        END IF;
    END IF;
    -- Tasks that expire one after the other are ended together, a second at a time.
    next_at := coalesce(next_at, (SELECT start_by + interval '1 second' FROM work WHERE start_by > _now ORDER BY start_by LIMIT 1));
END $$;

-- Deletes a bounded number of the rows that are no longer needed. Returns whether more may be left.
CREATE FUNCTION delete_outdated(_queues text[], _limit integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _tasks bigint[] := ARRAY(SELECT id FROM finished WHERE delete_at <= _now ORDER BY delete_at LIMIT _limit FOR UPDATE SKIP LOCKED)
        || ARRAY(SELECT old.id FROM queue q, LATERAL (
                     SELECT id FROM finished WHERE queue = q.name AND state = 'dead' AND finished_at <= _now - seconds(q.keep_dead)
                     ORDER BY finished_at LIMIT _limit FOR UPDATE SKIP LOCKED) old
                 WHERE q.name = ANY (_queues) AND q.keep_dead IS NOT NULL LIMIT _limit);
    _more boolean;
BEGIN
    PERFORM forget_tasks(_tasks, _erases => false) WHERE _tasks <> '{}';
    WITH dedup_keys AS (
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dedup WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    ), revoked_keys AS (
        DELETE FROM key_lease WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM key_lease WHERE revoked_id IS NOT NULL AND revoked_until <= _now LIMIT _limit FOR UPDATE SKIP LOCKED))
    ), repairs AS (
        DELETE FROM repair_step WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM repair_step WHERE at < _now - interval '1 day' ORDER BY at LIMIT _limit FOR UPDATE SKIP LOCKED))
    )
    SELECT _limit <= greatest(cardinality(_tasks), (SELECT count(*) FROM dedup_keys)) INTO _more;
    -- A pool of many queues leaves a count for almost every claim, and each further round would read all its queues.
    RETURN delete_old_claim_counts(20 * _limit) OR _more;
END $$;

-- One round of upkeep for a consumer of _queues. `needed_in` is the seconds until the next is needed: 0 if work is left,
-- and NULL if none is in sight. A step that fails is undone and named in `problem`, and the others still run.
CREATE FUNCTION do_upkeep(
    _queues text[], _samples boolean DEFAULT false, _is_own boolean DEFAULT true, OUT needed_in float8, OUT problem text, OUT deaths text[])
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := CASE WHEN _is_own THEN begin_own_transaction() END;
    _limit constant integer := 1000;
    _now timestamptz := clock();
    _next timestamptz;
    _step text;
    _expiry record;
BEGIN
    PERFORM refuse_read_only() WHERE current_setting('transaction_read_only') = 'on';
    FOREACH _step IN ARRAY '{clean-up, expiry, turns, limits, schedules, groups, promises, metrics, samples}'::text[] LOOP
        BEGIN
            _next := least(_next, CASE _step
                WHEN 'clean-up' THEN CASE WHEN delete_outdated(_queues, _limit) THEN _now END
                WHEN 'turns' THEN CASE WHEN delete_idle_turns(_queues, _limit) THEN _now END
                WHEN 'limits' THEN CASE WHEN forget_idle_scopes(_limit) THEN _now END
                WHEN 'schedules' THEN tick_stored_schedules(_queues)
                WHEN 'groups' THEN maintain_groups(_limit)
                WHEN 'promises' THEN maintain_promises(_limit)
                WHEN 'metrics' THEN CASE WHEN fold_metrics('2 seconds') THEN _now END END);
            IF _step = 'expiry' THEN
                _expiry := expire_tasks(_queues, _limit);
                _next := least(_next, _expiry.next_at);
                deaths := _expiry.deaths;
            END IF;
            PERFORM sample_backlogs() WHERE _step = 'samples' AND _samples;
        EXCEPTION
            WHEN lock_not_available OR deadlock_detected THEN _next := least(_next, _now + interval '1 second');
            WHEN OTHERS THEN problem := concat_ws('; ', problem, format('%s: %s', _step, SQLERRM));
        END;
    END LOOP;
    needed_in := float8larger(date_part('epoch', _next - clock()), 0);
END $$;

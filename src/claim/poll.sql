-- The claim. One poll of a queue of either kind leases what it can, and says when to poll again.

-- The claims of a queue that has limits or tenants take this lock, and so run one at a time.
CREATE FUNCTION claim_lock(_queue text) RETURNS bigint
LANGUAGE sql STABLE
RETURN lock_id('claim', _queue);

-- _wanted leases can start at once, and _ahead more may be prefetched. With neither, the poll only reports. The arrays
-- from _resume on are those of a scan_range. If the clock is past _latest, it has stepped forward and ended the caller's
-- own leases, so the poll does nothing and returns NULLs.
--
-- The arrays from `ids` to `places` have an element for each task. A place is NULL if an ack must do more than delete.
CREATE FUNCTION poll(
    _queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _poison_policy text,
    _token bigint, _lease float8, _worker text, _batch_count integer, _batch_bytes bigint, _with_stats boolean,
    _resume integer[], _resume_at timestamptz[], _resume_id bigint[], _latest timestamptz DEFAULT NULL,
    _is_own boolean DEFAULT true, -- false in a caller's transaction, whose settings and durability must stay as they are
    OUT ids bigint[], OUT due_ats timestamptz[], OUT payloads bytea[], OUT max_attempts integer[], OUT jobs text[],
    OUT tenants text[], OUT keys text[], OUT places tid[],
    OUT details text[],          -- see details_of
    OUT start_order bigint[],    -- `ids` in the order in which they should start, if that is another
    OUT deaths text[], OUT poison_id bigint, OUT claimed_at timestamptz,
    OUT last_priority integer, OUT last_at timestamptz, OUT last_id bigint, -- where the next scan may resume
    OUT first_priority integer,  -- where this one began
    OUT ready integer, OUT next_in float8, OUT contended boolean, OUT limited boolean, OUT slack float8, -- see poll_hint
    OUT run_time float8,         -- seconds from claimed_at to the moment from which next_in counts
    OUT seek_time float8,        -- seconds that it took to find the first row
    OUT backlog bigint, OUT backlog_age float8, OUT add_rate float8, OUT dispatch_rate float8)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := CASE WHEN _is_own THEN begin_own_transaction() END;
    _lane bigint := lane_of(_queue, _keyed);
    _committing bigint := lock_id('committing', work_topic(_queue, _keyed));
    _claim claim_state;
    _hint poll_hint := ROW(0, NULL, false, false, NULL);
    _queue_has record;
    _rules queue_rules;
    _allowance allowance;
    _is_serial boolean;
    _by_turn boolean;
    _range scan_range;
    _step record;
    _round turn_round;
    _leases bigint[];
    _count integer;
    _time timestamptz;
BEGIN
    IF current_setting('transaction_read_only') = 'on' THEN
        PERFORM refuse_read_only();
    ELSIF clock() > _latest THEN
        RETURN;
    END IF;
    -- Step 1: the queue's rules. A pause waits for this lock, so it must come before the snapshot that reads them.
    IF _wanted + _ahead > 0 THEN
        _ignored := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    END IF;
    -- Testing the `committing` lock takes it for an instant, so two claims can mistake each other for an enqueue that is
    -- committing. A second test makes that rare.
    _hint.contended := is_committing(_committing) AND is_committing(_committing);
    SELECT q.paused IS TRUE AS pause,
           num_nonnulls(q.concurrency, q.rate_count, q.tenant_concurrency, q.tenant_rate_count) > 0
               OR EXISTS (SELECT FROM limit_override WHERE queue = _queue) AS limits,
           -- Turns are sought from the end of their lane, because dead rows gather at its start.
           (SELECT true FROM turn WHERE lane = _lane | tenant_bit() ORDER BY priority, at DESC LIMIT 1) IS NOT NULL AS tenants
    INTO _queue_has FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue;
    _is_serial := _wanted + _ahead > 0 AND NOT _queue_has.pause AND (_queue_has.limits OR _queue_has.tenants);
    IF _is_serial THEN
        _ignored := pg_advisory_xact_lock(claim_lock(_queue));
    END IF;
    claimed_at := clock();
    _claim := new_claim(_queue, _keyed, claimed_at, _token, _lease, _worker, _batch_count, _batch_bytes, _poison_policy,
                        _ahead_bytes, _wanted, _ahead);

    -- Step 2: how much the limits of the whole queue allow.
    IF _queue_has.limits THEN
        _rules := rules_of(_queue);
        _allowance := (allowances(_rules, '{NULL}', _claim.room, claimed_at, _saves => _is_serial))[1];
        _claim.wanted := least(_claim.wanted, _allowance.free);
        _claim.room := greatest(_claim.wanted, least(_claim.room, _allowance.spare));
    END IF;
    _by_turn := _queue_has.tenants OR _rules.for_tenants IS TRUE;

    -- Step 3: where the scan starts.
    _range := ROW(_lane | CASE WHEN _by_turn THEN tenant_bit() ELSE 0 END, NULL, NULL, NULL, _resume, _resume_at, _resume_id);
    seek_time := 0;
    IF _queue_has.pause OR _allowance.free = 0 THEN
        _claim.room := 0;
    ELSE
        IF _by_turn AND _claim.room > 0 THEN
            PERFORM check_lease_watches(_range, claimed_at), enlist_unnamed_tenant(_queue, _range.lane, claimed_at);
        END IF;
        _time := clock_timestamp();
        IF _wanted > 0 AND _resume IS NULL AND NOT (_keyed OR _is_serial) THEN
            _claim := pick_lone(_claim);
        END IF;
        IF NOT _claim.is_at_end THEN
            _range := CASE WHEN _by_turn THEN next_turn_level(_range) ELSE start_scan(_range, claimed_at) END;
            _claim.scan := _range;
            _claim.is_at_end := _range.top IS NULL;
        END IF;
        seek_time := date_part('epoch', clock_timestamp() - _time);
    END IF;

    -- Step 4: rounds of picking candidates, admitting them and leasing them. Most claims need one.
    WHILE _claim.room > 0 LOOP
        IF _claim.is_at_end THEN
            EXIT WHEN _claim.candidates IS NULL;
        ELSIF _by_turn THEN
            _step := pick_by_turn(_claim, _rules);
            _claim := _step.claim;
            _round := _step.round;
            EXIT WHEN _claim.is_at_end;
        ELSE
            _claim := pick_in_order(_claim);
        END IF;
        -- Usually no lease has lapsed and all of the tasks fit, so that admit_candidates need not look at each.
        IF _claim.fitness >= 0 AND has_room_for(_claim, cardinality(_claim.places), _claim.found_bytes, _claim.fitness = 1) THEN
            _claim.bytes := _claim.bytes + _claim.found_bytes;
            _claim.ids := _claim.candidates;
            _claim.leases := _claim.candidates;
        ELSIF _claim.candidates IS NOT NULL THEN
            _claim := admit_candidates(_claim);
        END IF;

        _count := coalesce(cardinality(_claim.leases), 0);
        IF _count > 0 THEN
            _step := lease_tasks(_claim);
            ids := ids || _step.ids;
            due_ats := due_ats || _step.due_ats;
            payloads := payloads || _step.payloads;
            max_attempts := max_attempts || _step.max_attempts;
            jobs := jobs || _step.jobs;
            tenants := tenants || _step.tenants;
            keys := keys || _step.keys;
            places := places || _step.places;
            details := details || details_of(_step.detailed, claimed_at);
            start_order := start_order || _claim.ids;
            _leases := _leases || _claim.leases;
            _time := _step.due_ats[cardinality(_step.ids)];
        END IF;
        IF _by_turn THEN
            _claim := finish_turns(_claim, _rules, _round, ids, tenants);
        END IF;
        EXIT WHEN _claim.is_at_end;
        _claim := next_round(_claim, _count);
    END LOOP;

    -- Step 5: recording the claim.
    IF ids IS NOT NULL THEN
        _ignored := count_claims(_queue, _keyed, claimed_at, cardinality(ids), _time, CASE WHEN NOT (_keyed OR _by_turn)
            THEN ROW(-(_claim.scan).top, (_claim.scan).top_at, (_claim.scan).top_id)::scan_position END, _claim.lease_until);
        IF _queue_has.limits THEN
            PERFORM charge_limits(_queue, ARRAY[ROW(_allowance, _leases)::charge], claimed_at);
            IF _allowance.free = cardinality(_leases) THEN
                _allowance := (allowances(_rules, '{NULL}', 1, claimed_at, _saves => false))[1];
            END IF;
        END IF;
        -- The commit waits until a large reply has been read, so a frozen client would keep the claim lock for ever.
        IF _is_serial AND _is_own AND _claim.bytes + 100 * cardinality(ids) > 16384 THEN
            _ignored := set_config('tcp_user_timeout', '5000', true);
        END IF;
        start_order := nullif(start_order, ids);
        poison_id := _claim.poison_id;
        first_priority := _range.top;
        -- A scan that passed a candidate for which it had no room must not be resumed after that.
        IF _by_turn OR NOT _claim.is_cut_short THEN
            last_at := (_claim.scan).top_at;
            last_id := (_claim.scan).top_id;
            last_priority := (_claim.scan).top;
        ELSE
            SELECT priority, due_at, id INTO last_priority, last_at, last_id FROM work WHERE id = _leases[cardinality(_leases)];
        END IF;
    END IF;

    -- Step 6: when to poll again.
    _hint.contended := _hint.contended OR _claim.contended;
    IF _queue_has.pause OR _claim.next_at IS NOT NULL THEN
        _hint.next_at := nullif(_claim.next_at, 'infinity');
    ELSIF _allowance.free = 0 THEN
        _hint := hint_at_limit(_allowance, claimed_at);
    ELSIF _claim.has_tidied OR (_claim.is_cut_short AND NOT _by_turn) THEN
        _hint.ready := 1;
    ELSIF _by_turn THEN
        _hint := hint_by_turn(_hint, _claim, _range);
    ELSIF _range.top IS NOT NULL THEN
        _hint := hint_in_order(_hint, _queue, _range, CASE WHEN _claim.room = 0 THEN _claim.scan END, claimed_at);
    END IF;

    IF _with_stats AND ids IS NOT NULL THEN
        -- A claim that has emptied a plain queue knows its backlog, and counting would delay every first pickup.
        _step := queue_stats(_queue, _keyed, _is_drained => _hint.ready = 0 AND NOT (_keyed OR _is_serial OR _hint.contended));
        backlog := _step.backlog;
        backlog_age := _step.backlog_age;
        add_rate := _step.add_rate;
        dispatch_rate := _step.dispatch_rate;
    END IF;
    _time := clock();
    run_time := date_part('epoch', _time - claimed_at);
    ready := least(_hint.ready, _allowance.free);
    next_in := date_part('epoch', _hint.next_at - _time);
    contended := _hint.contended;
    limited := _hint.limited;
    slack := _hint.slack;
    deaths := nullif(_claim.deaths, '{}');

    -- A crash may forget a plain claim: its token is then worthless, and the task runs again. A key's claim must last,
    -- or the key could have two holders, and so must one that counts against a limit or reports a death.
    IF _is_own AND deaths IS NULL AND (ids IS NULL OR NOT (_keyed OR _queue_has.limits)) THEN
        _ignored := set_config('synchronous_commit', 'off', true);
    END IF;
END $$;

CREATE FUNCTION new_claim(
    _queue text, _keyed boolean, _now timestamptz, _token bigint, _lease float8, _worker text, _batch_count integer,
    _batch_bytes bigint, _poison_policy text, _ahead_bytes bigint, _wanted integer, _ahead integer)
RETURNS claim_state
LANGUAGE sql STABLE
RETURN ROW(_queue, _keyed, _now, _token, _now + seconds(_lease), _worker, _batch_count, _batch_bytes, _poison_policy, _ahead_bytes,
           _wanted, _wanted + _ahead, 0, 0, 0, NULL, false, false, NULL,
           NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, false, NULL)::claim_state;

-- Counts a round's leases against the claim's room, and clears the round.
CREATE FUNCTION next_round(_claim claim_state, _leases integer) RETURNS claim_state
LANGUAGE plpgsql AS $$
BEGIN
    _claim.wanted := _claim.wanted - _leases;
    -- The bound on the effort keeps one statement short. The caller is told that more is ready, and claims again.
    _claim.is_cut_short := _claim.is_cut_short OR _claim.effort >= 10000;
    _claim.room := CASE WHEN _claim.is_cut_short THEN 0 ELSE greatest(_claim.room - _leases, 0) END;
    IF _claim.room > 0 THEN
        -- Reading further ahead locks work that rivals could take, so the reach grows only with what had to be passed.
        _claim.reach := CASE WHEN _leases = 0 THEN least((_claim.effort + coalesce(cardinality(_claim.passed_keys), 0)) / 8, 512) ELSE 0 END;
        _claim.effort := _claim.effort + 1;
        _claim.candidates := NULL;
        _claim.leases := NULL;
        _claim.ids := NULL;
    END IF;
    RETURN _claim;
END $$;

-- Says for each of many queues when to poll it, and claims nothing. The arrays are parallel.
CREATE FUNCTION survey_queues(_queues text[], _keyed boolean[])
RETURNS TABLE (ready integer, next_in float8, contended boolean, limited boolean)
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT p.ready, p.next_in, p.contended, p.limited FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n),
           poll(q.name, q.keyed, 0, 0, 0, 'any', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL) p
    ORDER BY q.n;
END $$;

-- What queues still hold for consumers. The followers of a group that has failed wait for an operator's retry, so they
-- are not work, and nobody who waits for the queue to empty should wait for them.
CREATE FUNCTION queue_contents(_queues text[], _keyed boolean[])
RETURNS TABLE (has_own_kind boolean, has_other_kind boolean, paused boolean, has_stuck_followers boolean)
LANGUAGE plpgsql STABLE {bounded_entry} AS $$
BEGIN
    RETURN QUERY
    WITH stuck AS MATERIALIZED (SELECT unnest(stuck_followers()) AS id)
    SELECT bool_or(found.is_work AND k.keyed = q.keyed) IS TRUE, bool_or(found.is_work AND k.keyed <> q.keyed) IS TRUE,
           EXISTS (SELECT FROM queue s WHERE s.name = q.name AND s.paused), bool_or(NOT found.is_work AND k.keyed = q.keyed) IS TRUE
    FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n)
    CROSS JOIN (VALUES (false), (true)) k (keyed) CROSS JOIN lanes(q.name, k.keyed) l
    LEFT JOIN LATERAL (
        (SELECT true FROM work WHERE lane = l.lane AND queue = q.name AND (scan_at < 'infinity' OR id NOT IN (TABLE stuck))
         ORDER BY priority DESC, scan_at LIMIT 1)
        UNION ALL
        (SELECT false FROM work WHERE lane = l.lane AND queue = q.name ORDER BY priority DESC, scan_at LIMIT 1)
        LIMIT 1) found (is_work) ON true
    GROUP BY q.n, q.name ORDER BY q.n;
END $$;

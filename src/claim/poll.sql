-- The claim. One poll of a queue of either kind leases what it can, and says when to poll again.

-- _wanted leases can start at once, and _ahead more may be prefetched. With neither, the poll only reports. The arrays
-- from _resume on are those of a scan_range. If the clock is past _latest, it has stepped forward and ended the caller's
-- own leases, so the poll does nothing and returns NULLs.
CREATE FUNCTION poll(
    _queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _poison_policy text,
    _token bigint, _lease float8, _worker text, _batch_count integer, _batch_bytes bigint, _with_stats boolean,
    _resume integer[], _resume_at timestamptz[], _resume_id bigint[], _latest timestamptz DEFAULT NULL,
    _is_own boolean DEFAULT true, -- false in a caller's transaction, whose settings and durability must stay as they are
    OUT reply poll_reply)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := CASE WHEN _is_own THEN begin_own_transaction() END;
    _committing bigint := lock_id('committing', work_topic(_queue, _keyed));
    _claim claim_state;
    _range scan_range := ROW(lane_of(_queue, _keyed), NULL, NULL, NULL, _resume, _resume_at, _resume_id)::scan_range;
    _queue_has record;
    _allowance allowance;
    _is_serial boolean;
    _by_turn boolean;
    _picked record;
    _leases bigint[];
    _time timestamptz;
BEGIN
    _ignored := refuse_read_only();
    IF clock() > _latest THEN
        RETURN;
    END IF;
    SELECT _queue, _keyed, _token, _worker, _batch_count, _batch_bytes, _poison_policy, _ahead_bytes, _wanted, _wanted + _ahead,
           0, 0, false, false, false
    INTO _claim.queue, _claim.keyed, _claim.token, _claim.worker, _claim.batch_count, _claim.batch_bytes, _claim.poison_policy,
         _claim.ahead_bytes, _claim.wanted, _claim.room, _claim.bytes, _claim.effort, _claim.is_scan_done, _claim.is_cut_short,
         _claim.has_tenant_limits;

    -- Step 1: the queue's rules. A pause waits for this lock, so it must come before the snapshot that reads them.
    IF _claim.room > 0 THEN
        _ignored := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    END IF;
    -- Testing the `committing` lock takes it for an instant, so two claims can mistake each other for an enqueue that is
    -- committing. A second test makes that rare.
    _claim.contended := is_committing(_committing) AND is_committing(_committing);
    SELECT q.paused IS TRUE AS pause, num_nonnulls(q.tenant_concurrency, q.tenant_rate_count) > 0 AS tenant_defaults,
           num_nonnulls(q.concurrency, q.rate_count, q.tenant_concurrency, q.tenant_rate_count) > 0
               OR EXISTS (SELECT FROM limit_override WHERE queue = _queue) AS limits,
           -- Turns are sought from the end of their lane, because dead rows gather at its start.
           (SELECT true FROM turn WHERE lane = _range.lane | tenant_bit() ORDER BY priority, at DESC LIMIT 1) IS NOT NULL AS tenants
    INTO _queue_has FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue;
    _is_serial := _claim.room > 0 AND NOT _queue_has.pause AND (_queue_has.limits OR _queue_has.tenants);
    -- The claims of a queue that has limits or tenants run one at a time.
    IF _is_serial THEN
        _ignored := pg_advisory_xact_lock(lock_id('claim', _queue));
    END IF;
    _claim.now := clock();
    _claim.lease_until := _claim.now + seconds(_lease);

    -- Step 2: how much the limits of the whole queue allow. Its scope is the NULL tenant.
    IF _queue_has.limits THEN
        -- A hold takes no lock, so this is read only now, or a claim that had to wait would miss a new one.
        _claim.has_tenant_limits := _queue_has.tenant_defaults
            OR EXISTS (SELECT FROM limit_override WHERE queue = _queue AND per_tenant = true);
        _allowance := (allowances(_queue, '{NULL}', _claim.room, _claim.now, _saves => _is_serial))[1];
        _claim.wanted := least(_claim.wanted, _allowance.free);
        _claim.room := greatest(_claim.wanted, least(_claim.room, _allowance.spare));
    END IF;

    -- Step 3: where the scan starts.
    _by_turn := _queue_has.tenants OR _claim.has_tenant_limits;
    _range.lane := _range.lane | CASE WHEN _by_turn THEN tenant_bit() ELSE 0 END;
    IF _queue_has.pause OR _allowance.free = 0 THEN
        _claim.room := 0;
        _claim.is_scan_done := true;
    ELSIF _by_turn AND _claim.room > 0 THEN
        PERFORM check_lease_watches(_range, _claim.now), enlist_unnamed_tenant(_queue, _range.lane, _claim.now);
    END IF;
    _time := clock_timestamp();
    IF _claim.room > 0 AND _wanted > 0 AND _resume IS NULL AND NOT (_keyed OR _is_serial) THEN
        _claim := pick_lone(_claim);
    END IF;
    IF NOT _claim.is_scan_done THEN
        _range := CASE WHEN _by_turn THEN next_turn_level(_range) ELSE start_scan(_range, _claim.now) END;
        _claim.scan := _range;
        _claim.is_scan_done := _range.top IS NULL;
    END IF;
    reply.seek_time := date_part('epoch', clock_timestamp() - _time);

    -- Step 4: rounds of picking candidates, admitting them and leasing them. Most claims need one.
    WHILE _claim.room > 0 LOOP
        IF _claim.is_scan_done THEN
            -- Only pick_lone has a candidate by now.
            EXIT WHEN _claim.candidates IS NULL;
        ELSIF _by_turn THEN
            _picked := pick_by_turn(_claim);
            _claim := _picked.claim;
            EXIT WHEN _claim.is_scan_done;
        ELSE
            _claim := pick_in_order(_claim);
        END IF;
        -- Usually no lease has lapsed and all of the tasks fit, so that admit_candidates need not look at each. A keyed
        -- round has no fitness, and is always admitted there.
        IF _claim.fitness >= 0 AND has_room_for(_claim, cardinality(_claim.places), _claim.found_bytes, _claim.fitness = 1) THEN
            _claim.bytes := _claim.bytes + _claim.found_bytes;
            _claim.ids := _claim.candidates;
            _claim.leases := _claim.candidates;
        ELSIF _claim.candidates IS NOT NULL THEN
            _claim := admit_candidates(_claim);
        END IF;
        IF _claim.leases IS NOT NULL THEN
            reply := lease_tasks(_claim, reply);
            _leases := _leases || _claim.leases;
        END IF;
        IF _by_turn THEN
            _claim := finish_turns(_claim, _picked.round, reply.ids, reply.tenants);
        END IF;
        EXIT WHEN _claim.is_scan_done;
        _claim := next_round(_claim);
    END LOOP;

    -- Step 5: recording the claim.
    IF _leases IS NOT NULL THEN
        _ignored := count_claims(_queue, _keyed, _claim.now, cardinality(reply.ids), reply.due_ats[cardinality(reply.ids)], CASE
            WHEN NOT (_keyed OR _by_turn) THEN ROW(-(_claim.scan).top, (_claim.scan).top_at, (_claim.scan).top_id)::scan_position END,
            _claim.lease_until);
        IF _queue_has.limits THEN
            PERFORM charge_limits(_queue, ARRAY[ROW(_allowance, _leases)::charge], _claim.now);
            IF _allowance.free = cardinality(_leases) THEN
                _allowance := (allowances(_queue, '{NULL}', 1, _claim.now, _saves => false))[1];
            END IF;
        END IF;
        -- The commit waits until a large reply has been read, so a frozen client would keep the claim lock for ever.
        IF _is_serial AND _is_own AND _claim.bytes + 100 * cardinality(reply.ids) > 16384 THEN
            _ignored := set_config('tcp_user_timeout', '5000', true);
        END IF;
        reply.start_order := nullif(reply.start_order, reply.ids);
        reply.poison_id := _claim.poison_id;
        reply.first_priority := _range.top;
        -- A scan that passed a candidate for which it had no room must not be resumed after that.
        IF _by_turn OR NOT _claim.is_cut_short THEN
            reply.last_at := (_claim.scan).top_at;
            reply.last_id := (_claim.scan).top_id;
            reply.last_priority := (_claim.scan).top;
        ELSE
            SELECT priority, due_at, id INTO reply.last_priority, reply.last_at, reply.last_id
            FROM work WHERE id = _leases[cardinality(_leases)];
        END IF;
    END IF;

    -- Step 6: when to poll again.
    IF _queue_has.pause OR _claim.next_at IS NOT NULL THEN
        -- A pause ends with a notification, and pick_lone has seen all that a hint would read.
        _claim.next_at := nullif(_claim.next_at, 'infinity');
    ELSIF _allowance.free = 0 THEN
        _claim.next_at := await_allowance(_allowance, _claim.now, _marks_anew => false);
        _claim.contended := _claim.next_at IS NULL;
        _claim.limited := true;
        reply.slack := CASE WHEN _allowance.cause = 'rate' THEN least(64 * _allowance.rate_period / _allowance.rate_count, 5) END;
    ELSIF _claim.must_repoll OR (_claim.is_cut_short AND NOT _by_turn) THEN
        _claim.ready := 1;
    ELSIF _range.top IS NOT NULL OR _by_turn THEN
        _claim := CASE WHEN _by_turn THEN hint_by_turn(_claim, _range) ELSE hint_in_order(_claim, _range, _claim.scan) END;
    END IF;
    reply.ready := least(coalesce(_claim.ready, 0), _allowance.free);
    reply.contended := _claim.contended IS TRUE;
    reply.limited := _claim.limited IS TRUE;
    reply.deaths := nullif(_claim.deaths, '{}');
    IF _with_stats AND _leases IS NOT NULL THEN
        -- A claim that has emptied a plain queue knows its backlog, and counting would delay every first pickup.
        SELECT * INTO reply.backlog, reply.backlog_age, reply.add_rate, reply.dispatch_rate
        FROM queue_stats(_queue, _keyed, _is_drained => reply.ready = 0 AND NOT (_keyed OR _is_serial OR reply.contended));
    END IF;
    _time := clock();
    reply.claimed_at := _claim.now;
    reply.run_time := date_part('epoch', _time - _claim.now);
    reply.next_in := date_part('epoch', _claim.next_at - _time);

    -- A crash may forget a plain claim: its token is then worthless, and the task runs again. A key's claim must last,
    -- or the key could have two holders, and so must one that reports a death or may count against a limit.
    IF _is_own AND reply.deaths IS NULL AND (_leases IS NULL OR NOT (_keyed OR _queue_has.limits)) THEN
        _ignored := set_config('synchronous_commit', 'off', true);
    END IF;
END $$;

-- Counts a round's leases against the claim's room, and clears the round.
CREATE FUNCTION next_round(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _leases integer := coalesce(cardinality(_claim.leases), 0);
BEGIN
    _claim.wanted := _claim.wanted - _leases;
    -- The bound on the effort keeps one statement short. The caller is told that more is ready, and claims again.
    _claim.is_cut_short := _claim.is_cut_short OR _claim.effort >= 10000;
    _claim.room := CASE WHEN _claim.is_cut_short THEN 0 ELSE greatest(_claim.room - _leases, 0) END;
    -- Reading further ahead locks work that rivals could take, so it grows only with what had to be passed.
    _claim.min_read := CASE WHEN _leases = 0 THEN least((_claim.effort + coalesce(cardinality(_claim.passed_keys), 0)) / 8, 512) END;
    _claim.effort := _claim.effort + 1;
    _claim.candidates := NULL;
    _claim.leases := NULL;
    RETURN _claim;
END $$;

-- Says for each of many queues when to poll it, and claims nothing. The arrays are parallel.
CREATE FUNCTION survey_queues(_queues text[], _keyed boolean[])
RETURNS TABLE (ready integer, next_in float8, contended boolean, limited boolean)
LANGUAGE sql SET search_path FROM CURRENT SET jit = off AS $$
    SELECT p.ready, p.next_in, p.contended, p.limited FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n),
           poll(q.name, q.keyed, 0, 0, 0, 'any', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL) p ORDER BY q.n
$$;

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

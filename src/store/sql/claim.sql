-- One poll of a queue of either kind. It picks and leases what it can, and says when to poll again.
--
-- _wanted claims can start at once, and _ahead more may be prefetched. With neither, it only reports.
-- If _resume names a priority, its scan goes on after the given position, and lower ones are left out.
--
-- A queue that has limits or tenants takes the further steps of limits.sql and tenants.sql. Others run no
-- statement for them.
CREATE OR REPLACE FUNCTION claim_v2(
    _queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _poison_policy text,
    _token bigint, _lease float8, _worker text, _batch_count integer, _batch_bytes bigint, _with_stats boolean,
    _resume smallint, _resume_due timestamptz, _resume_id bigint)
RETURNS claim_result
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _claim claim_state := ROW(_queue, _now, _token, _now + seconds(_lease), _worker, _batch_count, _batch_bytes,
                              _poison_policy, _ahead_bytes, _wanted, _wanted + _ahead, 0, 0, NULL, NULL, NULL, NULL, NULL,
                              NULL, false);
    _committing bigint := lock_id('committing', work_topic(_queue, _keyed));
    _hint poll_hint := ROW(0, NULL, false, false, NULL);
    _queue_has record;
    _rules queue_rules;
    _is_serial boolean;
    _allowance allowance;
    _free integer := 2147483647;
    _must_last boolean := _keyed;
    _range scan_range;
    _began timestamptz;
    _seek_time interval;
    _ended timestamptz;
    _result claim_result;
    _next record;
    _ignored text;
BEGIN
    -- A poll that finds nothing writes nothing, so it would take a demoted server for an empty queue.
    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
    -- Both locks come before the snapshots that they guard. A pause waits for the first. The second is
    -- tested twice, because another claim that is testing it holds it for a moment too.
    IF _claim.room > 0 THEN
        _ignored := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    END IF;
    _hint.contended := is_committing(_committing) AND is_committing(_committing);

    -- Tenants are sought from the end of their range, as its start is where dead rows gather.
    SELECT coalesce(q.paused, false) AS pause,
           q.paused IS NOT TRUE AND (num_nonnulls(q.concurrency, q.rate_count, q.tenant_concurrency, q.tenant_rate_count) > 0
                                     OR EXISTS (SELECT FROM limit_override WHERE queue = _queue)) AS limits,
           q.paused IS NOT TRUE AND (
               SELECT true FROM work WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, _keyed, true)
               ORDER BY priority, due_at DESC LIMIT 1) IS NOT NULL AS tenants
    INTO _queue_has FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue;

    _is_serial := _claim.room > 0 AND (_queue_has.limits OR _queue_has.tenants);
    IF _is_serial THEN
        _ignored := pg_advisory_xact_lock(lock_id('claim', _queue));
        _now := clock_timestamp();
        _claim.now := _now;
        _claim.lease_until := _now + seconds(_lease);
    END IF;
    IF _queue_has.limits THEN
        _rules := rules_of(_queue);
        _allowance := claim_allowance(_rules, _queue_has.tenants, _claim.wanted, _claim.room, _now, _is_serial);
        _free := _allowance.free;
        _claim.wanted := least(_claim.wanted, _free);
        _claim.room := greatest(_claim.wanted, least(_claim.room, _allowance.spare));
    END IF;

    _began := clock_timestamp();
    IF NOT _queue_has.pause AND NOT _queue_has.tenants AND _free > 0 THEN
        _range := start_scan(queue_hash(_queue, _keyed, false), _now, _resume, _resume_due, _resume_id);
    END IF;
    _seek_time := clock_timestamp() - _began;

    IF _queue_has.tenants THEN
        _claim := pick_fairly(_claim, _rules, _keyed);
    ELSIF _range.top IS NOT NULL AND _claim.room > 0 THEN
        _claim := CASE WHEN _keyed THEN pick_keys(_claim, _range) ELSE pick_tasks(_claim, _range) END;
    END IF;
    IF cardinality(_claim.picked) > 0 THEN
        _result := CASE WHEN _keyed THEN lease_keys(_claim) ELSE lease_tasks(_claim) END;
        _result.poison_id := _claim.poison_id;
        _result.last_priority := _claim.last_priority;
        _result.last_due := _claim.last_due;
        _result.last_id := _claim.last_id;
        _ignored := count_claims(_queue, _keyed, _now, cardinality(_result.ids), _claim.last_due);
        IF _queue_has.limits THEN
            _must_last := charge_limits(_rules, _result.ids, _result.tenants, _result.holders, _now) OR _must_last;
            _free := _free - cardinality(_claim.picked);
            IF _free = 0 THEN
                _allowance := claim_allowance(_rules, _queue_has.tenants, 0, 0, _now, false);
                _free := _allowance.free;
            END IF;
        END IF;
        -- The commit waits until a large reply has been read, so a frozen client would keep the lock for ever.
        IF _is_serial AND _claim.bytes + 100 * cardinality(_result.ids) > 16384 THEN
            _ignored := set_config('tcp_user_timeout', '5000', true);
        END IF;
    END IF;

    IF _free = 0 THEN
        -- An enqueue that is committing matters only if it may be for a tenant that is not at its limit.
        _hint.contended := _hint.contended AND _rules.for_tenants;
        _hint := await_limits(_hint, ARRAY[_allowance], _now);
    ELSIF _queue_has.tenants THEN
        _hint := hint_fairly(_hint, _claim, _rules, _keyed);
    ELSIF _range.top IS NOT NULL THEN
        _hint.ready := CASE WHEN _claim.room = 0 THEN least(count_ready(_queue, rest_of(_range, _claim), _now), _free) ELSE 0 END;
        IF _hint.ready = 0 THEN
            _next := next_due(_queue, _range, _now);
            _hint.next_at := _next.next_at;
            _hint.contended := _hint.contended OR _next.passed_over;
        END IF;
    END IF;

    IF _with_stats AND _result.ids IS NOT NULL THEN
        -- A claim that has emptied a plain queue knows its backlog, and counting would delay every first pickup.
        _result := with_stats(_result, _queue, _keyed, _hint.ready = 0 AND NOT (_keyed OR _is_serial OR _hint.contended));
    END IF;
    _ended := clock_timestamp();
    _result.claimed_at := _now;
    _result.run_time := date_part('epoch', _ended - _now);
    _result.ready := _hint.ready;
    _result.next_in := date_part('epoch', _hint.next_at - _ended);
    _result.contended := _hint.contended;
    _result.limited := _hint.limited;
    _result.slack := _hint.slack;
    _result.seek_time := date_part('epoch', _seek_time);

    -- A crash may forget a plain claim: its token is then worthless, and the task runs again. A key's
    -- claim must last, or the key could have two holders, and so must one that counts against a limit.
    IF NOT _must_last OR _result.ids IS NULL THEN
        _ignored := set_config('synchronous_commit', 'off', true);
    END IF;
    RETURN _result;
END $$;

-- Says for each of many queues when to poll it, and claims nothing. The arrays are parallel.
CREATE OR REPLACE FUNCTION survey(_queues text[], _keyed boolean[]) RETURNS SETOF claim_result
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT c.* FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n),
                    claim_v2(q.name, q.keyed, 0, 0, 0, 'any', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL) c
    ORDER BY q.n;
END $$;

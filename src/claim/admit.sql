-- Deciding which of a round's candidates the claim takes, and leasing them.

-- Takes back the leases that ran out among the candidates, as failed attempts, and drops the candidates after the first
-- for which the claim has no room. The leases from that one on are left alone, so that their late acks still count.
CREATE FUNCTION recover_lapsed(INOUT claim claim_state, _candidates bigint[], OUT usable integer)
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
    _ended integer := 0;
    _ids bigint[];
BEGIN
    usable := cardinality(_candidates);
    FOR _task IN
        SELECT c.n, w.* FROM unnest(_candidates) WITH ORDINALITY c (id, n), LATERAL (
            SELECT id, attempt >= max_attempts OR is_replaced(successor_of(trail)) AS will_end,
                   is_poison_candidate(work) AND claim.poison_policy = 'one' AS is_poison,
                   NOT is_poison_candidate(work) AND can_prefetch(work, claim.lease_until) AS can_prefetch
            FROM work WHERE id = c.id AND token IS NOT NULL OFFSET 0) w
        ORDER BY c.n
    LOOP
        IF _task.will_end THEN
            _ended := _ended + 1;
        -- Settling makes a poison candidate an ordinary task, so it is taken only as a claim's first, which always fits.
        ELSIF _task.n - _ended > (CASE WHEN _task.can_prefetch THEN claim.room ELSE claim.wanted END)
              OR (_task.is_poison AND (_task.n - _ended > 1 OR claim.bytes > 0)) THEN
            usable := _task.n - 1;
            EXIT;
        ELSIF _task.is_poison THEN
            claim.poison_id := _task.id;
            usable := _task.n;
        END IF;
        _ids := _ids || _task.id;
        EXIT WHEN claim.poison_id IS NOT NULL;
    END LOOP;
    IF _ids IS NOT NULL THEN
        claim.must_repoll := settle_lapsed(_ids) && '{retry, dead, replaced}' OR claim.must_repoll;
        claim.deaths := claim.deaths || deaths_among(_ids);
        claim.effort := claim.effort + _ended;
        -- Settling has deleted the rows of these keys, which the round still holds.
        PERFORM insert_key_rows(claim.queue, claim.keys);
    END IF;
END $$;

-- Sets the round's `leases`, `ids` and `places` to what the claim takes, and ends the claim at the first candidate that
-- it must not take.
CREATE FUNCTION admit_candidates(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := _claim.candidates;
    _recovered record;
    _offers offer[];
    _reached integer; -- how many of _ids come before the cut
BEGIN
    IF _claim.keyed THEN
        _claim := open_keys(_claim);
        _ids := ARRAY(SELECT id FROM unnest(_claim.found_keys));
    END IF;
    _recovered := recover_lapsed(_claim, _ids);
    _claim := _recovered.claim;
    IF _claim.keyed THEN
        _offers := ARRAY(SELECT b FROM next_batches(_claim, _claim.found_keys[:_recovered.usable]) b);
        _claim.must_repoll := _claim.must_repoll OR cardinality(_offers) < _recovered.usable;
    ELSE
        _offers := ARRAY(SELECT o FROM unnest(_ids[:_recovered.usable]) WITH ORDINALITY c (id, n), LATERAL (
            SELECT ROW(n, id, NULL, ARRAY[id], octet_length(payload), can_prefetch(work, _claim.lease_until))::offer AS o
            FROM work WHERE id = c.id AND token IS NULL OFFSET 0) w);
    END IF;

    SELECT coalesce(min(n) - 1, _recovered.usable) INTO _reached
    FROM (SELECT n, ordinality AS leases, sum(bytes) OVER (ORDER BY ordinality) AS bytes, can_prefetch
          FROM unnest(_offers) WITH ORDINALITY) o
    WHERE NOT has_room_for(_claim, leases, bytes::bigint, can_prefetch);
    _claim.is_cut_short := _reached < cardinality(_ids) OR _claim.poison_id IS NOT NULL;
    SELECT array_agg(id) FILTER (WHERE id = first), array_agg(id), _claim.bytes + coalesce(sum(bytes) FILTER (WHERE id = first), 0)
    INTO _claim.leases, _claim.ids, _claim.bytes
    FROM (SELECT members[1] AS first, unnest(members) AS id, bytes FROM unnest(_offers) WHERE n <= _reached) admitted;
    IF _claim.keyed THEN
        _claim := close_keys(_claim, _offers[:coalesce(cardinality(_claim.leases), 0)],
                             ARRAY(SELECT key FROM unnest(_claim.found_keys[_reached + 1:])));
    END IF;
    _claim.places := ARRAY(SELECT ctid FROM work WHERE id = ANY (_claim.ids) FOR UPDATE);
    RETURN _claim;
END $$;

-- The transition from waiting to running. It adds the round's tasks to the reply in the order of the table, because sorting
-- is cheaper in the client. Unless it moves a retry, it changes no indexed column and so writes no index entry.
CREATE FUNCTION lease_tasks(_claim claim_state, r poll_reply) RETURNS poll_reply
LANGUAGE plpgsql AS $$
DECLARE
    _may_have_tenants boolean := _claim.keyed OR (_claim.scan).lane & tenant_bit() <> 0;
    -- A lapse has put its task beyond the scan, where admin/running.sql finds it only if it is moved as by a renewal.
    _moves_retries boolean := _claim.must_repoll AND NOT _may_have_tenants;
    _detailed bigint[];
BEGIN
    WITH leased AS (
        UPDATE work SET token = _claim.token, lease_until = _claim.lease_until, worker = _claim.worker, started_at = _claim.now,
                        attempt = attempt + 1, scan_at = CASE WHEN _moves_retries AND attempt > 0 THEN _claim.lease_until ELSE scan_at END
        WHERE ctid = ANY (_claim.places)
        RETURNING id, due_at, payload, max_attempts, job, tenant, key, CASE WHEN NOT needs_finish THEN ctid END AS place,
                  attempt > 1 OR created_at <> due_at OR start_by IS NOT NULL OR group_id IS NOT NULL OR trail IS NOT NULL
                      OR options ?| '{headers, after_group, dead_task}' AS has_details
    )
    SELECT r.ids || array_agg(id), r.due_ats || array_agg(due_at), r.payloads || array_agg(payload),
           r.max_attempts || array_agg(max_attempts), r.jobs || array_agg(job),
           r.tenants || array_agg(tenant) FILTER (WHERE _may_have_tenants), r.places || array_agg(place),
           r.keys || array_agg(readable(key)) FILTER (WHERE key IS NOT NULL), array_agg(id) FILTER (WHERE has_details)
    INTO r.ids, r.due_ats, r.payloads, r.max_attempts, r.jobs, r.tenants, r.places, r.keys, _detailed FROM leased;
    r.details := r.details || details_of(_detailed, _claim.now);
    r.start_order := r.start_order || _claim.ids;
    RETURN r;
END $$;

-- What a handler is told of tasks that are not plain ones on their first attempt: a name and a value in turn, after the
-- name 'id' for each task. claim/reply.rs reads them.
CREATE FUNCTION details_of(_ids bigint[], _now timestamptz) RETURNS text[]
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(ARRAY[d.name, readable(d.value)]) FROM work, LATERAL (
            VALUES ('id', id::text), ('attempt', attempt::text), ('age', date_part('epoch', due_at - created_at)::text),
                   ('expires_in', date_part('epoch', start_by - _now)::text), ('group', group_id::text),
                   ('after_group', options ->> 'after_group'), ('dead_task', options ->> 'dead_task'),
                   ('dead_error', options ->> 'dead_error'), ('progress_count', trail ->> 'progress_count'),
                   ('progress_note', trail ->> 'progress_note'), ('steps', trail ->> 'steps'), ('origin', trail ->> 'origin')
            UNION ALL
            SELECT 'header ' || h.key, h.value FROM jsonb_each_text(options -> 'headers') h) d (name, value)
        WHERE id = ANY (_ids) AND d.value IS NOT NULL);
END $$;

-- Deciding which of a round's candidates the claim takes, and leasing them.

-- Takes back the leases that ran out among the candidates, as failed attempts, and drops the candidates after the first
-- that the claim must not take. A lease that is not about to be taken is left alone, so that its late ack still counts.
CREATE FUNCTION recover_lapsed(_claim claim_state, _candidates bigint[], OUT claim claim_state, OUT usable integer)
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
    _ended integer := 0;
    _ids bigint[];
    _tokens bigint[];
    _outcomes text[];
BEGIN
    claim := _claim;
    usable := cardinality(_candidates);
    FOR _task IN
        SELECT c.n, w.* FROM unnest(_candidates) WITH ORDINALITY c (id, n), LATERAL (
            SELECT id, token, attempt >= max_attempts OR is_replaced(successor_of(trail)) AS is_last,
                   attempt < 2 AND can_prefetch(attempt, max_attempts, start_by, _claim.lease_until) AS can_prefetch,
                   is_poison_candidate(token, attempt, max_attempts) AS is_poison_candidate
            FROM work WHERE id = c.id AND token IS NOT NULL OFFSET 0) w
        ORDER BY c.n
    LOOP
        IF _task.is_last THEN
            _ended := _ended + 1;
        ELSIF _task.n - _ended > _claim.room OR (_task.n - _ended > _claim.wanted AND NOT _task.can_prefetch) THEN
            usable := _task.n - 1;
            EXIT;
        END IF;
        _ids := _ids || _task.id;
        _tokens := _tokens || _task.token;
        IF _task.is_poison_candidate AND _task.is_last IS NOT TRUE AND _claim.poison_policy = 'one' THEN
            claim.poison_id := _task.id;
            usable := _task.n;
            EXIT;
        END IF;
    END LOOP;
    IF _ids IS NOT NULL THEN
        _outcomes := settle_claims(_ids, _tokens, array_fill('lapse'::text, ARRAY[cardinality(_ids)]), NULL, NULL, NULL, _waits => false);
        claim.deaths := claim.deaths || deaths_among(_ids);
        claim.effort := claim.effort + _ended;
        claim.has_tidied := claim.has_tidied OR _outcomes && '{retry, dead, replaced}';
        -- Settling has deleted the rows of these keys, which the round still holds.
        PERFORM insert_key_rows(_claim.queue, _claim.keys);
    END IF;
END $$;

-- Sets the round's `leases`, `ids` and `places` to what the claim takes, and ends the claim at the first candidate that
-- it must not take.
CREATE FUNCTION admit_candidates(_claim claim_state) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := _claim.candidates;
    _recovered record;
    _unreached text[];
    _offers offer[];
    _offer offer;
    _count integer := 0;
    _left claim_state;
BEGIN
    IF _claim.keyed THEN
        _claim := open_keys(_claim);
        _ids := ARRAY(SELECT id FROM unnest(_claim.found_keys));
    END IF;
    _recovered := recover_lapsed(_claim, _ids);
    _claim := _recovered.claim;
    IF _claim.keyed THEN
        _unreached := ARRAY(SELECT key FROM unnest(_claim.found_keys[_recovered.usable + 1:]));
        _claim.found_keys := _claim.found_keys[:_recovered.usable];
        _offers := ARRAY(SELECT b FROM next_batches(_claim) b);
        _claim.has_tidied := _claim.has_tidied OR cardinality(_offers) < cardinality(_claim.found_keys);
    ELSE
        _offers := ARRAY(
            SELECT ROW(c.id, NULL, ARRAY[c.id], w.bytes, w.can_prefetch)::offer FROM unnest(_ids[:_recovered.usable]) c (id), LATERAL (
                SELECT octet_length(payload) AS bytes, can_prefetch(attempt, max_attempts, start_by, _claim.lease_until)
                FROM work WHERE id = c.id AND token IS NULL OFFSET 0) w);
    END IF;

    -- has_room_for would copy the round's arrays for each offer, so it gets a state without them.
    SELECT _claim.wanted, _claim.room, _claim.bytes, _claim.ahead_bytes INTO _left.wanted, _left.room, _left.bytes, _left.ahead_bytes;
    FOREACH _offer IN ARRAY _offers LOOP
        EXIT WHEN NOT has_room_for(_left, 1, _offer.bytes, _offer.can_prefetch);
        _left.wanted := _left.wanted - 1;
        _left.room := _left.room - 1;
        _left.bytes := _left.bytes + _offer.bytes;
        _count := _count + 1;
    END LOOP;
    _claim.bytes := _left.bytes;
    _claim.is_cut_short := _count < cardinality(_offers) OR _recovered.usable < cardinality(_ids) OR _claim.poison_id IS NOT NULL;
    SELECT array_agg(id) FILTER (WHERE id = members[1]), array_agg(id) INTO _claim.leases, _claim.ids
    FROM (SELECT members, unnest(members) AS id FROM unnest(_offers[:_count])) admitted;

    IF _claim.keyed THEN
        _claim := close_keys(_claim, _offers[:_count], _unreached || ARRAY(SELECT key FROM unnest(_offers[_count + 1:])));
    END IF;
    _claim.places := nullif(ARRAY(SELECT ctid FROM work WHERE id = ANY (_claim.ids) FOR UPDATE), '{}');
    RETURN _claim;
END $$;

-- The transition from waiting to running. It returns the tasks in the order of the table, because sorting is cheaper in
-- the client. It changes no indexed column, so it writes no index entry.
CREATE FUNCTION lease_tasks(
    _claim claim_state, OUT ids bigint[], OUT due_ats timestamptz[], OUT payloads bytea[], OUT max_attempts integer[],
    OUT jobs text[], OUT tenants text[], OUT keys text[], OUT places tid[], OUT detailed bigint[])
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := _claim.now;
    _token bigint := _claim.token;
    _lease_until timestamptz := _claim.lease_until;
    _worker text := _claim.worker;
    _places tid[] := _claim.places;
    _may_have_tenants boolean := _claim.keyed OR (_claim.scan).lane & tenant_bit() <> 0;
    -- A lapse has put its task beyond the scan, where admin/running.sql finds it only if it is moved as by a renewal.
    _moves_retries boolean := _claim.has_tidied AND NOT _may_have_tenants;
BEGIN
    WITH leased AS (
        UPDATE work SET token = _token, lease_until = _lease_until, worker = _worker, started_at = _now, attempt = attempt + 1,
                        scan_at = CASE WHEN _moves_retries AND attempt > 0 THEN _lease_until ELSE scan_at END
        WHERE ctid = ANY (_places)
        RETURNING id, due_at, payload, max_attempts, job, tenant, key, CASE WHEN NOT needs_finish THEN ctid END AS place,
                  attempt > 1 OR created_at <> due_at OR start_by IS NOT NULL OR group_id IS NOT NULL OR trail IS NOT NULL
                      OR options ?| '{headers, after_group, dead_task}' AS has_details
    )
    SELECT array_agg(id), array_agg(due_at), array_agg(payload), array_agg(max_attempts), array_agg(job),
           array_agg(tenant) FILTER (WHERE _may_have_tenants), array_agg(readable(key)) FILTER (WHERE key IS NOT NULL),
           array_agg(place), array_agg(id) FILTER (WHERE has_details)
    INTO ids, due_ats, payloads, max_attempts, jobs, tenants, keys, places, detailed FROM leased;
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

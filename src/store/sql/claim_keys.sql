-- Claiming keys: pick_keys locks and leases them, and lease_keys spends their messages' attempts and returns those.

-- The next batch of a locked key: its due messages from the front, within the claim's limits. `members`
-- is NULL if there is none. The attempts are those of the first message.
CREATE OR REPLACE FUNCTION choose_batch(
    _claim claim_state, _key text,
    OUT members bigint[], OUT bytes bigint, OUT attempt integer, OUT max_attempts integer, OUT start_by timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    _message record;
BEGIN
    bytes := 0;
    FOR _message IN
        SELECT m.id, m.due_at, m.attempt, m.max_attempts, m.start_by, octet_length(m.payload) AS bytes
        FROM message m WHERE m.queue = _claim.queue AND m.key = _key AND (m.start_by IS NULL OR m.start_by > _claim.now)
        ORDER BY m.fresh, m.first_due_at, m.id LIMIT _claim.batch_count
    LOOP
        EXIT WHEN _message.due_at > _claim.now;
        IF members IS NULL THEN
            attempt := _message.attempt;
            max_attempts := _message.max_attempts;
        ELSE
            EXIT WHEN NOT can_batch(attempt, max_attempts) OR NOT can_batch(_message.attempt, _message.max_attempts)
                OR bytes + _message.bytes > _claim.batch_bytes;
        END IF;
        members := members || _message.id;
        bytes := bytes + _message.bytes;
        start_by := least(start_by, _message.start_by);
    END LOOP;
END $$;

-- Takes back the batch of a locked key row whose lease ran out.
CREATE OR REPLACE FUNCTION recover_batch(_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM record_failures(ARRAY[_id], NULL);
    PERFORM CASE WHEN attempt >= max_attempts THEN finish_tasks(members, 'dead', NULL, NULL)
                 ELSE requeue_messages(members, lease_until, false) END
    FROM work WHERE id = _id;
END $$;

-- Gives locked key rows their batches and the claim's lease. Returns their new places, in the given order.
CREATE OR REPLACE FUNCTION lease_key_rows(_claim claim_state, _taken taken_key[]) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    _places tid[];
BEGIN
    WITH leased AS (
        UPDATE work w
        SET members = k.members, attempt = k.attempt + 1, max_attempts = k.max_attempts, revoked = false,
            priority = k.priority, due_at = k.due_at, tenant = k.tenant,
            token = _claim.token, lease_until = _claim.lease_until, worker = _claim.worker, started_at = _claim.now
        FROM (SELECT *, (SELECT ctid FROM work WHERE id = t.row_id) AS place FROM unnest(_taken) WITH ORDINALITY t OFFSET 0) k
        WHERE w.ctid = k.place
        RETURNING w.ctid AS place, k.ordinality
    )
    SELECT array_agg(place ORDER BY ordinality) INTO _places FROM leased;
    RETURN _places;
END $$;

-- Adds keys to a claim in the given order, and ends the claim at the first that it must not take. Each is
-- named by the marker or key row through which the scan found it. Keys that others have locked are passed over.
CREATE OR REPLACE FUNCTION admit_keys(_claim claim_state, _found found_key[]) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _locked text[] := try_lock_keys(_claim.queue, ARRAY(SELECT key FROM unnest(_found)));
    -- The markers go before the messages are read, so that a message which commits later keeps its own.
    _markers integer := delete_markers(_claim.queue, _locked);
    _key record;
    _batch record;
    _taken taken_key[];
    _idle text[];
    _was_leased boolean := false;
BEGIN
    FOR _key IN
        SELECT f.key, f.priority, f.due_at, f.id, f.tenant, w.row_id, w.token, w.lease_until, w.is_lapsed,
               w.is_poison_candidate
        FROM unnest(_found) WITH ORDINALITY f, LATERAL (
            SELECT id AS row_id, token, lease_until, members IS NOT NULL AS is_lapsed,
                   members IS NOT NULL AND is_poison_candidate(token, attempt, max_attempts) AS is_poison_candidate
            FROM work WHERE queue = _claim.queue AND key = f.key AND ticket = 0 OFFSET 0) w
        -- IS TRUE makes the test a lookup in a hash table, where the planner would otherwise join.
        WHERE (f.key IN (SELECT unnest(_locked))) IS TRUE ORDER BY f.ordinality
    LOOP
        IF _key.lease_until > _claim.now THEN
            -- The holder will find the new messages. The update makes sure of it, as an ack whose snapshot is
            -- too old to see them now fails to serialize. It also moves the row out of later scans' way.
            -- A row that this claim has picked is left alone, because `picked` holds its place.
            UPDATE work SET due_at = lease_until WHERE id = _key.row_id AND token <> _claim.token;
            CONTINUE;
        END IF;
        IF _key.is_poison_candidate AND _claim.poison_policy = 'none' THEN
            -- A late ack may still come, and must fail to serialize for the same reason.
            UPDATE work SET due_at = due_at WHERE id = _key.row_id;
            CONTINUE;
        END IF;
        IF _key.is_lapsed AND _claim.wanted <= 0 THEN
            _claim.room := 0;
        END IF;

        IF _claim.room > 0 THEN
            IF _key.is_lapsed THEN
                PERFORM recover_batch(_key.row_id);
            END IF;
            _batch := choose_batch(_claim, _key.key);
            IF _batch.members IS NULL THEN
                _idle := _idle || _key.key;
                _was_leased := _was_leased OR _key.token IS NOT NULL;
                CONTINUE;
            ELSIF NOT _key.is_lapsed AND NOT has_room_for(
                _claim, _batch.bytes, can_prefetch(NULL, _batch.attempt, _batch.max_attempts, _batch.start_by, _claim.lease_until))
            THEN
                _claim.room := 0;
            END IF;
        END IF;
        IF _claim.room = 0 THEN
            -- The key's markers are gone, so its row takes their place in the queue.
            UPDATE work SET priority = _key.priority, due_at = _key.due_at, tenant = _key.tenant WHERE id = _key.row_id;
            CONTINUE;
        END IF;

        _taken := array_append(_taken, ROW(_key.row_id, _batch.members, _batch.attempt, _batch.max_attempts,
                                           _key.priority, _key.due_at, _key.tenant)::taken_key);
        _claim.wanted := _claim.wanted - 1;
        _claim.room := _claim.room - 1;
        _claim.bytes := _claim.bytes + _batch.bytes;
        _claim.last_priority := _key.priority;
        _claim.last_due := _key.due_at;
        _claim.last_id := _key.id;
        IF _key.is_poison_candidate AND _claim.poison_policy = 'one' THEN
            _claim.poison_id := _key.row_id;
            _claim.room := 0;
        END IF;
    END LOOP;

    IF _taken IS NOT NULL THEN
        _claim.picked := _claim.picked || lease_key_rows(_claim, _taken);
    END IF;
    -- If a key's first message has just died, the key may have moved to a priority that this scan has passed.
    IF _idle IS NOT NULL AND free_keys(_claim.queue, _idle) AND _was_leased THEN
        PERFORM notify(work_topic(_claim.queue, true));
    END IF;
    -- Locking a key and reading its messages costs about as much as deleting ten markers.
    _claim.upkeep := _claim.upkeep + _markers + 10 * cardinality(_locked);
    -- The bound keeps one statement short. The caller is told that more is ready, and claims again.
    IF _claim.upkeep >= 10000 THEN
        _claim.room := 0;
    END IF;
    RETURN _claim;
END $$;

-- Locks the first keys of a range that have a batch, as many as the claim has room for.
CREATE OR REPLACE FUNCTION pick_keys(_claim claim_state, _range scan_range) RETURNS claim_state
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _rows found_key[];
    _found found_key[];
    _last found_key;
    _previous_keys text[] := '{}';
BEGIN
    WHILE _claim.room > 0 LOOP
        -- A locked key may have thousands of markers, so the keys of the previous round are left out.
        _rows := ARRAY(
            SELECT level.found FROM priorities(_range, _now) p, LATERAL (
                SELECT ROW(key, priority, due_at, id, tenant)::found_key AS found FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _claim.queue
                  AND priority = p.priority AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
                  AND is_claimable(lease_until, start_by, _now) AND key NOT IN (SELECT unnest(_previous_keys))
                  AND (_takes_poison OR members IS NULL OR NOT is_poison_candidate(token, attempt, max_attempts))
                ORDER BY due_at, id LIMIT _claim.room) level
            LIMIT _claim.room);
        EXIT WHEN cardinality(_rows) = 0;

        SELECT array_agg(ROW(key, priority, due_at, id, tenant)::found_key ORDER BY ordinality), array_agg(key)
        INTO _found, _previous_keys
        FROM (SELECT DISTINCT ON (key) * FROM unnest(_rows) WITH ORDINALITY ORDER BY key, ordinality) first_of_key;
        _claim := admit_keys(_claim, _found);

        _last := _rows[cardinality(_rows)];
        _range.top := _last.priority;
        _range.top_due := _last.due_at;
        _range.top_id := _last.id;
    END LOOP;
    RETURN _claim;
END $$;

-- Spends an attempt of each message in the picked batches, and returns the messages in order.
CREATE OR REPLACE FUNCTION lease_keys(_claim claim_state) RETURNS claim_result
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := _claim.now;
    _result claim_result;
BEGIN
    WITH leased AS (
        UPDATE message m SET attempt = m.attempt + 1
        FROM (SELECT w.id AS holder, p.n, b.position, (SELECT ctid FROM message WHERE id = b.id) AS place
              FROM unnest(_claim.picked) WITH ORDINALITY p (place, n) JOIN work w ON w.ctid = p.place,
                   unnest(w.members) WITH ORDINALITY b (id, position) OFFSET 0) c
        WHERE m.ctid = c.place
        RETURNING c.n, c.position, c.holder, m.id, attempt, max_attempts, created_at, due_at, payload, job, headers,
                  tenant, start_by, group_id, after_group, progress_count, progress_note, key,
                  has_details(attempt, max_attempts, created_at, due_at,
                              num_nonnulls(headers, start_by, group_id, after_group, progress_count, progress_note))
    )
    SELECT array_agg(id), array_agg(due_at), array_agg(payload), array_agg(job), array_agg(tenant),
           array_agg(id) FILTER (WHERE has_details), array_agg(attempt) FILTER (WHERE has_details),
           array_agg(max_attempts) FILTER (WHERE has_details), array_agg(created_at) FILTER (WHERE has_details),
           array_agg(array_send(headers)) FILTER (WHERE has_details),
           array_agg(date_part('epoch', start_by - _now)) FILTER (WHERE has_details),
           array_agg(group_id) FILTER (WHERE has_details), array_agg(after_group) FILTER (WHERE has_details),
           array_agg(progress_count) FILTER (WHERE has_details), array_agg(progress_note) FILTER (WHERE has_details),
           NULL::tid[], NULL::smallint, NULL::timestamptz, NULL::bigint, array_agg(holder), array_agg(readable(key))
    INTO _result FROM (SELECT * FROM leased ORDER BY n, position) in_order;
    RETURN _result;
END $$;

-- Choosing what a claim takes. Both functions go on from the hunt's place in one priority, lock
-- what they pick, and set room to 0 when the claim must take no more.

-- Whether a task may be claimed before a handler is free, or a message share a batch. A crash or a
-- neighbour's failure then costs it one attempt at most, and never its last.
CREATE OR REPLACE FUNCTION can_travel(_attempt integer, _max_attempts integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _attempt = 0 AND _max_attempts > 1;

-- Whether an unleased row may be what kills its holders: its lease ran out, and its next attempt is
-- the third or the last. A worker runs one suspect at a time, so that the innocent ones finish.
CREATE OR REPLACE FUNCTION is_suspect(_token bigint, _attempt integer, _max_attempts integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN _token IS NOT NULL AND _attempt < _max_attempts AND _attempt >= least(2, _max_attempts - 1);

-- What one claim carries, unless a single task or batch is larger: 4 MiB.
CREATE OR REPLACE FUNCTION claim_bytes() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN 4194304;

CREATE OR REPLACE FUNCTION lapse_error() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'the lease ran out: its holder crashed, stalled or dropped it';

-- Makes dead those of the next 500 tasks whose last attempt has run out. A crash leaves many together.
CREATE OR REPLACE FUNCTION bury_spent(_queue text, _priority smallint, _now timestamptz, _due_at timestamptz, _id bigint)
RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM finish(ARRAY(
        SELECT id FROM work
        WHERE id = ANY (ARRAY(SELECT id FROM span(_queue, false, _priority, _due_at, _id - 1, _now) LIMIT 500))
          AND lease_until <= _now AND attempt >= max_attempts
        FOR UPDATE SKIP LOCKED), 'dead', lapse_error(), NULL);
END $$;

CREATE OR REPLACE FUNCTION pick_tasks(_queue text, _priority smallint, _now timestamptz, _hunt hunt) RETURNS hunt
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
    _picked tid[];
    _count integer;
    _bytes bigint;
    _due_at timestamptz;
    _id bigint;
    _stop boolean := false;
    _usual boolean;
BEGIN
    -- Usually all that a claim has room for can be taken as it is, which needs no loop.
    SELECT array_agg(ctid), count(*), _hunt.bytes + coalesce(sum(bytes), 0), max(due_at), (array_agg(id))[count(*)],
           bool_and(usual)
    INTO _picked, _count, _bytes, _due_at, _id, _usual
    FROM (SELECT ctid, id, due_at, octet_length(payload) AS bytes,
                 token IS NULL AND (_hunt.room <= _hunt.wanted OR can_travel(attempt, max_attempts)) AS usual
          FROM work
          WHERE lane(queue, keyed) = lane(_queue, false) AND queue = _queue AND priority = _priority
            AND (due_at, id) > (_hunt.due_at, _hunt.id) AND due_at <= _now
            AND (lease_until IS NULL OR lease_until <= _now)
          ORDER BY due_at, id LIMIT _hunt.room FOR UPDATE SKIP LOCKED) t;
    IF _count = 0 OR (_usual AND _bytes <= claim_bytes() AND (_count <= _hunt.wanted OR _bytes <= _hunt.ahead_bytes)) THEN
        RETURN (_hunt.wanted - _count, _hunt.room - _count, _bytes, _hunt.ahead_bytes, _hunt.suspects, NULL,
                coalesce(_due_at, _hunt.due_at), coalesce(_id, _hunt.id), _picked)::hunt;
    END IF;

    SELECT NULL, 0, _hunt.bytes, _hunt.due_at, _hunt.id INTO _picked, _count, _bytes, _due_at, _id;
    FOR _task IN
        SELECT ctid AS place, id, due_at, octet_length(payload) AS bytes, token IS NOT NULL AS lapsed,
               attempt >= max_attempts AS spent, can_travel(attempt, max_attempts) AS can_travel,
               is_suspect(token, attempt, max_attempts) AS suspect
        FROM work
        WHERE lane(queue, keyed) = lane(_queue, false) AND queue = _queue AND priority = _priority
          AND (due_at, id) > (_hunt.due_at, _hunt.id) AND due_at <= _now
          AND (lease_until IS NULL OR lease_until <= _now)
          AND (_hunt.suspects IS NOT FALSE OR NOT is_suspect(token, attempt, max_attempts))
        ORDER BY due_at, id LIMIT _hunt.room FOR UPDATE SKIP LOCKED
    LOOP
        IF (CASE WHEN _count < _hunt.wanted THEN _bytes > 0 AND _bytes + _task.bytes > claim_bytes()
                 ELSE NOT _task.can_travel OR _bytes + _task.bytes > _hunt.ahead_bytes END) THEN
            _stop := true;
            EXIT;
        END IF;
        _due_at := _task.due_at;
        _id := _task.id;
        IF _task.lapsed THEN
            IF _task.spent THEN
                PERFORM bury_spent(_queue, _priority, _now, _due_at, _id);
                _stop := true;
                EXIT;
            END IF;
            UPDATE work SET due_at = lease_until, last_error = lapse_error() WHERE id = _id
            RETURNING ctid INTO _task.place;
            _hunt.suspect := CASE WHEN _task.suspect AND _hunt.suspects THEN _id END;
        END IF;
        _count := _count + 1;
        _picked[_count] := _task.place;
        _bytes := _bytes + _task.bytes;
        _stop := _hunt.suspect IS NOT NULL;
        EXIT WHEN _stop;
    END LOOP;

    RETURN (_hunt.wanted - _count, CASE WHEN _stop THEN 0 ELSE _hunt.room - _count END,
            _bytes, _hunt.ahead_bytes, _hunt.suspects, _hunt.suspect, _due_at, _id, _picked)::hunt;
END $$;

-- The next batch of a locked key: its due messages from the front, within the limits.
CREATE OR REPLACE FUNCTION next_batch(
    _queue text, _key text, _now timestamptz, _max_count integer, _max_bytes bigint,
    OUT members bigint[], OUT bytes bigint, OUT attempt integer, OUT max_attempts integer)
LANGUAGE plpgsql AS $$
DECLARE
    _message record;
BEGIN
    bytes := 0;
    FOR _message IN
        SELECT m.id, m.due_at, m.attempt, m.max_attempts, octet_length(m.payload) AS bytes
        FROM message m WHERE m.queue = _queue AND m.key = _key
        ORDER BY m.fresh, m.first_due_at, m.id LIMIT _max_count
    LOOP
        EXIT WHEN _message.due_at > _now;
        IF members IS NULL THEN
            attempt := _message.attempt;
            max_attempts := _message.max_attempts;
        ELSE
            EXIT WHEN NOT can_travel(attempt, max_attempts)
                OR NOT can_travel(_message.attempt, _message.max_attempts)
                OR bytes + _message.bytes > _max_bytes;
        END IF;
        members := members || _message.id;
        bytes := bytes + _message.bytes;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pick_keys(
    _queue text, _priority smallint, _now timestamptz, _hunt hunt, _max_count integer, _max_bytes bigint)
RETURNS hunt
LANGUAGE plpgsql AS $$
DECLARE
    _next record;
    _row work;
    _batch record;
    _passed text[] := '{}';
    _turns integer := 0;
    _dropped integer := 0;
    _suspect boolean;
    _place tid;
BEGIN
    _hunt.picked := NULL;
    -- Bounded, since each turn takes an advisory lock and may drop thousands of tickets. Keys that are
    -- passed over don't count, or enough of them would hide the rest.
    WHILE _hunt.room > 0 AND _turns < 64 AND _dropped < 10000 AND _hunt.bytes < claim_bytes() LOOP
        SELECT id, due_at, key INTO _next FROM work
        WHERE lane(queue, keyed) = lane(_queue, true) AND queue = _queue AND priority = _priority
          AND (due_at, id) > (_hunt.due_at, _hunt.id) AND due_at <= _now
          AND (lease_until IS NULL OR lease_until <= _now) AND key <> ALL (_passed)
        ORDER BY due_at, id LIMIT 1;
        IF NOT FOUND THEN
            RETURN _hunt;
        END IF;

        <<this_key>>
        BEGIN
            IF NOT lock_key(_queue, _next.key, false) THEN
                _passed := _passed || _next.key;
                EXIT this_key;
            END IF;
            SELECT * INTO _row FROM work WHERE queue = _queue AND key = _next.key AND ticket = 0;
            IF _row.lease_until > _now THEN
                -- The holder will find the new messages. The update makes sure of it, as an ack whose
                -- snapshot is too old to see them now fails to serialize, and moves the row out of the way.
                _turns := _turns + 1;
                _dropped := _dropped + drop_tickets(_queue, _next.key);
                UPDATE work SET due_at = lease_until WHERE id = _row.id;
                EXIT this_key;
            END IF;
            _suspect := _row.members IS NOT NULL AND is_suspect(_row.token, _row.attempt, _row.max_attempts);
            IF _suspect AND NOT _hunt.suspects THEN
                _passed := _passed || _next.key;
                EXIT this_key;
            END IF;

            _turns := _turns + 1;
            IF _row.members IS NOT NULL THEN
                IF _hunt.wanted <= 0 THEN
                    _hunt.room := 0;
                    RETURN _hunt;
                ELSIF _row.attempt >= _row.max_attempts THEN
                    PERFORM finish(_row.members, 'dead', lapse_error(), NULL);
                ELSE
                    PERFORM hand_back(_row.members, _row.lease_until, 0, lapse_error());
                END IF;
            END IF;
            _batch := next_batch(_queue, _next.key, _now, _max_count, _max_bytes);
            IF _batch.members IS NULL THEN
                -- Burying its head can move the key to a priority that this look has passed.
                IF free_key(_queue, _next.key) AND _row.token IS NOT NULL THEN
                    PERFORM announce(work_topic(_queue, true));
                END IF;
                EXIT this_key;
            ELSIF _hunt.wanted <= 0 AND (NOT can_travel(_batch.attempt, _batch.max_attempts)
                                         OR _hunt.bytes + _batch.bytes > _hunt.ahead_bytes) THEN
                _hunt.room := 0;
                RETURN _hunt;
            END IF;

            _dropped := _dropped + drop_tickets(_queue, _next.key);
            _passed := _passed || _next.key;
            INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, members, attempt, max_attempts)
            VALUES (nextval('task_id'), 0, _queue, true, _next.key, _next.due_at, _now, _priority,
                    _batch.members, _batch.attempt, _batch.max_attempts)
            ON CONFLICT (queue, key, ticket) WHERE key IS NOT NULL DO UPDATE
            SET members = excluded.members, attempt = excluded.attempt, max_attempts = excluded.max_attempts,
                due_at = excluded.due_at, priority = excluded.priority, revoked = false
            RETURNING ctid, CASE WHEN _suspect AND _hunt.suspects THEN id END INTO _place, _hunt.suspect;
            _hunt.picked := _hunt.picked || _place;
            _hunt.bytes := _hunt.bytes + _batch.bytes;
            _hunt.wanted := _hunt.wanted - 1;
            _hunt.room := CASE WHEN _hunt.suspect IS NULL THEN _hunt.room - 1 ELSE 0 END;
        END;
        _hunt.due_at := _next.due_at;
        _hunt.id := _next.id;
    END LOOP;
    _hunt.room := 0;
    RETURN _hunt;
END $$;

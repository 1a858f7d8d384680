-- When work of one priority can next be claimed: the end of a lease or a delay. A moment that has
-- passed means that a due row is locked.
CREATE OR REPLACE FUNCTION next_moment(
    _queue text, _lane bigint, _priority smallint, _after timestamptz, _now timestamptz)
RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _row record;
    _moment timestamptz;
BEGIN
    FOR _row IN
        SELECT due_at, lease_until FROM work
        WHERE lane(queue, keyed) = _lane AND queue = _queue AND priority = _priority AND due_at >= _after
        ORDER BY due_at, id
    LOOP
        _moment := least(_moment, greatest(_row.due_at, _row.lease_until));
        EXIT WHEN _row.due_at > _now OR _moment <= _now;
    END LOOP;
    RETURN _moment;
END $$;

-- One look at a queue of either kind: claims what it can, and says when to look again.
--
-- With after_*, the scan of that priority resumes there and lower ones are left out; they come back
-- as the place of the last claim. The arrays have an element for each task or message.
CREATE OR REPLACE FUNCTION claim(
    _queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _suspects boolean,
    _token bigint, _lease float8, _batch_count integer, _batch_bytes bigint, _with_stats boolean, _tidy boolean,
    INOUT after_priority smallint, INOUT after_due timestamptz, INOUT after_id bigint,
    OUT ids bigint[], OUT attempts integer[], OUT ready_for float8[], OUT payloads bytea[],
    OUT holders bigint[], OUT keys text[], -- keyed only: the key's row, and the key
    OUT suspect bigint,    -- the id or holder that is one
    OUT more integer,      -- rows seen ready beyond those claimed, up to 16
    OUT next_in float8,    -- seconds to the next moment
    OUT unsure boolean,    -- something was locked or committing: look again soon
    OUT untidy boolean,    -- expired rows are left
    OUT stats float8[],
    OUT seek_time float8)  -- seconds that it took to find the first row
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _until timestamptz := _now + seconds(_lease);
    _lane bigint := lane(_queue, _keyed);
    _resumed smallint := after_priority;
    _resumed_due timestamptz := after_due;
    _resumed_id bigint := after_id;
    _hunt hunt := (_wanted, _wanted + _ahead, 0, _ahead_bytes, _suspects, NULL, NULL, NULL, NULL)::hunt;
    _priority smallint;
    _lowest smallint;
    _began timestamptz;
    _start timestamptz;
    _moment timestamptz;
    _next timestamptz;
    _nap float8 := 0.001;
    _ignored text;
BEGIN
    -- A look that finds nothing writes nothing, and would take a demoted node for an empty queue.
    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
    more := 0;
    untidy := _tidy AND tidy(_queue);
    -- Both locks come before the snapshots that they guard. A pause waits for the first.
    _ignored := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    unsure := is_committing(lock_id('committing', work_topic(_queue, _keyed)));
    IF unsure THEN
        -- It may have been another claim, asking the same.
        unsure := is_committing(lock_id('committing', work_topic(_queue, _keyed)));
    END IF;

    -- The first row is found once, since that steps over every dead row which vacuum has not removed.
    _began := clock_timestamp();
    SELECT coalesce(top.priority, _resumed), top.due_at,
           coalesce(_resumed, (SELECT priority FROM work WHERE lane(queue, keyed) = _lane AND top.priority IS NOT NULL
                               ORDER BY priority LIMIT 1))
    INTO _priority, _start, _lowest
    FROM (SELECT) one
    LEFT JOIN (SELECT priority, due_at FROM work
               WHERE lane(queue, keyed) = _lane AND priority > coalesce(_resumed, -32769)
               ORDER BY priority DESC, due_at LIMIT 1) top ON true
    WHERE NOT EXISTS (SELECT FROM queue WHERE name = _queue AND paused);
    seek_time := date_part('epoch', clock_timestamp() - _began);

    -- One priority at a time, or the future tasks of one would hide the due tasks of the next.
    WHILE _priority >= _lowest LOOP
        _start := CASE WHEN _priority = _resumed THEN _resumed_due ELSE _start END;
        _hunt.due_at := _start;
        _hunt.id := CASE WHEN _priority = _resumed THEN _resumed_id ELSE 0 END;

        IF _hunt.room > 0 THEN
            _hunt := CASE WHEN _keyed
                THEN pick_keys(_queue, _priority, _now, _hunt, _batch_count, _batch_bytes)
                ELSE pick_tasks(_queue, _priority, _now, _hunt) END;
            IF _hunt.picked IS NOT NULL THEN
                after_priority := _priority;
                after_due := _hunt.due_at;
                after_id := _hunt.id;
                IF _keyed THEN
                    WITH leased AS (
                        UPDATE work w SET token = _token, lease_until = _until, attempt = w.attempt + 1
                        FROM unnest(_hunt.picked) WITH ORDINALITY p (place, n) WHERE w.ctid = p.place
                        RETURNING w.id AS holder, w.members, p.n
                    ), claimed AS (
                        UPDATE message m SET attempt = m.attempt + 1
                        FROM (SELECT holder, l.n, b.position, (SELECT ctid FROM message WHERE id = b.id) AS place
                              FROM leased l, unnest(l.members) WITH ORDINALITY b (id, position) OFFSET 0) c
                        WHERE m.ctid = c.place
                        RETURNING c.n, c.position, c.holder, m.id, m.attempt, m.due_at, m.payload, m.key
                    )
                    SELECT ids || array_agg(id), attempts || array_agg(attempt),
                           ready_for || array_agg(date_part('epoch', _now - due_at)), payloads || array_agg(payload),
                           holders || array_agg(holder), keys || array_agg(key)
                    INTO ids, attempts, ready_for, payloads, holders, keys
                    FROM (SELECT * FROM claimed ORDER BY n, position) c;
                ELSE
                    WITH claimed AS (
                        UPDATE work w SET token = _token, lease_until = _until, attempt = w.attempt + 1
                        WHERE w.ctid = ANY (_hunt.picked)
                        RETURNING w.id, w.attempt, w.due_at, w.payload
                    )
                    SELECT ids || array_agg(id), attempts || array_agg(attempt),
                           ready_for || array_agg(date_part('epoch', _now - due_at)), payloads || array_agg(payload)
                    INTO ids, attempts, ready_for, payloads
                    -- Retries first: they were picked for handlers that are idle now.
                    FROM (SELECT * FROM claimed ORDER BY attempt = 1, due_at, id) c;
                END IF;
            END IF;
        END IF;

        IF _hunt.room = 0 THEN
            SELECT count(*) INTO more FROM (
                SELECT FROM work
                WHERE lane(queue, keyed) = _lane AND queue = _queue AND priority = _priority
                  AND (due_at, id) > (_hunt.due_at, _hunt.id) AND due_at <= _now
                  AND (lease_until IS NULL OR lease_until <= _now)
                ORDER BY due_at, id LIMIT 16) ready;
            EXIT WHEN more > 0;
        END IF;

        _moment := next_moment(_queue, _lane, _priority, _start, _now);
        -- A locked row is most likely another claim's, about to commit. A short wait spares a second look.
        WHILE _moment <= _now AND ids IS NULL AND _nap < 0.02 LOOP
            PERFORM pg_sleep(_nap);
            _nap := _nap * 2;
            _moment := next_moment(_queue, _lane, _priority, _start, _now);
        END LOOP;
        IF _moment <= _now THEN
            unsure := true;
        ELSE
            _next := least(_next, _moment);
        END IF;

        EXIT WHEN _priority = _lowest;
        _start := '-infinity';
        _priority := coalesce((SELECT priority FROM work
                               WHERE lane(queue, keyed) = _lane AND priority < _priority AND priority > _lowest
                               ORDER BY priority DESC LIMIT 1), _lowest);
    END LOOP;

    IF ids IS NOT NULL THEN
        INSERT INTO dispatch AS d (second, queue, keyed, backend, tasks, newest_due)
        VALUES (floor(date_part('epoch', _now)), _queue, _keyed, pg_backend_pid(), cardinality(ids), after_due)
        ON CONFLICT (second, queue, keyed, backend) DO UPDATE
        SET tasks = d.tasks + excluded.tasks, newest_due = greatest(d.newest_due, excluded.newest_due);
        IF _with_stats THEN
            stats := describe(_queue, _keyed);
        END IF;
    END IF;
    -- A crash may forget a plain claim: its token is then worthless, and the task runs again. A key's
    -- claim must last, or the key could have two holders.
    IF NOT _keyed OR ids IS NULL THEN
        _ignored := set_config('synchronous_commit', 'off', true);
    END IF;
    suspect := _hunt.suspect;
    next_in := date_part('epoch', _next - clock_timestamp());
END $$;

-- Deletes a bounded number of expired rows. Returns whether more may be left.
CREATE OR REPLACE FUNCTION tidy(_queue text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _step constant integer := 1000;
    _now timestamptz := clock_timestamp();
    _keep_dead interval := (SELECT keep_dead FROM queue WHERE name = _queue);
    _deleted integer;
    _most integer;
BEGIN
    DELETE FROM finished WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM finished WHERE expires_at <= _now ORDER BY expires_at LIMIT _step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS _most = ROW_COUNT;

    DELETE FROM dedup WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dedup WHERE finished AND window_end <= _now
        ORDER BY window_end LIMIT _step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    _most := greatest(_most, _deleted);

    DELETE FROM dispatch WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dispatch WHERE second < date_part('epoch', _now)::bigint - 40
        ORDER BY second LIMIT _step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    _most := greatest(_most, _deleted);

    IF _keep_dead IS NOT NULL THEN
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE queue = _queue AND state = 'dead' AND finished_at <= _now - _keep_dead
            ORDER BY finished_at LIMIT _step FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _deleted = ROW_COUNT;
    END IF;
    RETURN greatest(_most, _deleted) = _step;
END $$;

-- pg_dump of a schema in format 1, with a plain task and a keyed message in every state.

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

CREATE SCHEMA pgwake;

CREATE TYPE pgwake.hunt AS (
	wanted integer,
	room integer,
	bytes bigint,
	ahead_bytes bigint,
	suspects boolean,
	suspect bigint,
	due_at timestamp with time zone,
	id bigint,
	picked tid[]
);

CREATE FUNCTION pgwake.ack(id bigint, token bigint, result bytea DEFAULT NULL::bytea) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    IF octet_length(result) > 67108864 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: result must be at most 67108864 bytes long';
    END IF;
    IF settle_one(id, token, 'ack', NULL, NULL, result, true) <> 'done' THEN
        RAISE 'pgwake: claim % was settled, cancelled or claimed again', id USING ERRCODE = 'PW001';
    END IF;
END $$;

CREATE FUNCTION pgwake.ack(id bigint, token bigint, result text) RETURNS void
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    BEGIN ATOMIC
 SELECT pgwake.ack(id, token, convert_to(result, 'UTF8'::name)) AS ack;
END;

CREATE FUNCTION pgwake.announce(_topic text) RETURNS boolean
    LANGUAGE sql
    RETURN (pg_notify(("current_schema"())::text, _topic) IS NULL);

CREATE FUNCTION pgwake.bury_spent(_queue text, _priority smallint, _now timestamp with time zone, _due_at timestamp with time zone, _id bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM finish(ARRAY(
        SELECT id FROM work
        WHERE id = ANY (ARRAY(SELECT id FROM span(_queue, false, _priority, _due_at, _id - 1, _now) LIMIT 500))
          AND lease_until <= _now AND attempt >= max_attempts
        FOR UPDATE SKIP LOCKED), 'dead', lapse_error(), NULL);
END $$;

CREATE FUNCTION pgwake.can_travel(_attempt integer, _max_attempts integer) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_attempt = 0) AND (_max_attempts > 1));

CREATE FUNCTION pgwake.cancel_one(_id bigint, _wait boolean) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    _task record;
BEGIN
    PERFORM limit_lock_waits() WHERE NOT _wait;
    SELECT queue, key INTO _task FROM message WHERE id = _id;
    IF FOUND THEN
        IF NOT lock_key(_task.queue, _task.key, _wait) THEN
            RETURN 'locked';
        ELSIF NOT EXISTS (SELECT FROM message WHERE id = _id) THEN
            RETURN 'lost';
        END IF;
        PERFORM withdraw(_task.queue, _task.key, ARRAY[_id], 'cancelled');
        RETURN 'done';
    END IF;

    IF _wait THEN
        SELECT token INTO _task FROM work WHERE id = _id AND ticket IS NULL FOR UPDATE;
    ELSE
        SELECT token INTO _task FROM work WHERE id = _id AND ticket IS NULL FOR UPDATE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND ticket IS NULL), 'lost');
    END IF;
    PERFORM finish(ARRAY[_id], 'cancelled', NULL, NULL);
    PERFORM announce('revoked') WHERE _task.token IS NOT NULL;
    RETURN 'done';
END $$;

CREATE FUNCTION pgwake.cancel(id bigint) RETURNS boolean
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    RETURN (pgwake.cancel_one(id, true) = 'done'::text);

CREATE FUNCTION pgwake.claim(_queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _suspects boolean, _token bigint, _lease double precision, _batch_count integer, _batch_bytes bigint, _with_stats boolean, _tidy boolean, INOUT after_priority smallint, INOUT after_due timestamp with time zone, INOUT after_id bigint, OUT ids bigint[], OUT attempts integer[], OUT ready_for double precision[], OUT payloads bytea[], OUT holders bigint[], OUT keys text[], OUT suspect bigint, OUT more integer, OUT next_in double precision, OUT unsure boolean, OUT untidy boolean, OUT stats double precision[], OUT seek_time double precision) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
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

CREATE FUNCTION pgwake.claim_bytes() RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN 4194304;

CREATE FUNCTION pgwake.describe(_queue text, _keyed boolean) RETURNS double precision[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _since timestamptz := _now - interval '30 seconds';
    _second bigint := floor(date_part('epoch', _now));
    _due record := tally(_queue, _keyed, '-infinity', _now);
    _added bigint := _due.waiting;
    _dispatched bigint;
BEGIN
    IF _due.oldest <= _since THEN
        _added := (tally(_queue, _keyed, _since, _now)).waiting;
    END IF;
    SELECT coalesce(sum(tasks), 0), _added + coalesce(sum(tasks) FILTER (WHERE newest_due > _since), 0)
    INTO _dispatched, _added
    FROM dispatch
    WHERE second = ANY (ARRAY(SELECT generate_series(_second - 29, _second))) AND queue = _queue AND keyed = _keyed;
    RETURN ARRAY[_due.waiting, coalesce(date_part('epoch', _now - _due.oldest), 0),
                 _added / 30.0, _dispatched / 30.0, _due.running];
END $$;

CREATE FUNCTION pgwake.drop_tickets(_queue text, _key text) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    _dropped integer;
BEGIN
    DELETE FROM work WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM work WHERE queue = _queue AND key = _key AND ticket > 0 ORDER BY ticket LIMIT 10000));
    GET DIAGNOSTICS _dropped = ROW_COUNT;
    RETURN _dropped;
END $$;

CREATE FUNCTION pgwake.enqueue(queue text, payload bytea, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _century constant float8 := 3155760000;
    _problem text := CASE
        WHEN coalesce(octet_length(queue), 0) NOT BETWEEN 1 AND 255 THEN 'queue must be 1 to 255 bytes long'
        WHEN octet_length(key) NOT BETWEEN 1 AND 255 THEN 'key must be 1 to 255 bytes long'
        WHEN octet_length(dedup_key) NOT BETWEEN 1 AND 255 THEN 'dedup_key must be 1 to 255 bytes long'
        WHEN payload IS NULL THEN 'payload must not be NULL'
        WHEN octet_length(payload) > 67108864 THEN 'payload must be at most 67108864 bytes long'
        WHEN priority NOT BETWEEN -32768 AND 32767 THEN 'priority must be between -32768 and 32767'
        WHEN max_attempts < 1 THEN 'max_attempts must be at least 1'
        WHEN delay IS NOT NULL AND run_at IS NOT NULL THEN 'give delay or run_at, not both'
        WHEN run_at > '9999-12-30 00:00+00' THEN 'run_at must be before the year 10000'
        WHEN dedup_window IS NOT NULL AND dedup_key IS NULL THEN 'dedup_window needs a dedup_key'
        WHEN keep <= '0' THEN 'keep must be longer than zero'
    END;
BEGIN
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    RETURN abs((enqueue_all(
        ARRAY[queue], CASE WHEN key IS NOT NULL THEN ARRAY[key] END, ARRAY[payload],
        ARRAY[float8smaller(date_part('epoch', delay), _century)], ARRAY[run_at],
        ARRAY[priority::smallint], ARRAY[max_attempts],
        CASE WHEN dedup_key IS NOT NULL THEN ARRAY[dedup_key] END,
        ARRAY[float8smaller(date_part('epoch', dedup_window), _century)],
        ARRAY[float8smaller(date_part('epoch', keep), _century)],
        ARRAY[notify IS NOT FALSE], true))[1]);
END $$;

CREATE FUNCTION pgwake.enqueue(queue text, payload text, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true) RETURNS bigint
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    RETURN pgwake.enqueue(queue, convert_to(payload, 'UTF8'::name), key, delay, run_at, priority, max_attempts, dedup_key, dedup_window, keep, notify);

CREATE FUNCTION pgwake.enqueue_all(_queues text[], _keys text[], _payloads bytea[], _delays double precision[], _run_ats timestamp with time zone[], _priorities smallint[], _max_attempts integer[], _dedup_keys text[], _dedup_windows double precision[], _keeps double precision[], _rings boolean[], _wait boolean) RETURNS bigint[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ids bigint[] := ARRAY(SELECT nextval('task_id') FROM generate_series(1, cardinality(_payloads)));
    _queue text := _queues[1];
    _task record;
    _holder bigint;
    _lock_timeout text := CASE WHEN NOT _wait THEN limit_lock_waits() END;
BEGIN
    IF _dedup_keys IS NOT NULL THEN
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        -- In key order, so that two batches cannot deadlock.
        FOR _task IN
            SELECT coalesce(name, _queue) AS queue, key, span, n
            FROM unnest(_queues, _dedup_keys, _dedup_windows) WITH ORDINALITY t (name, key, span, n)
            WHERE key IS NOT NULL ORDER BY queue, key, n
        LOOP
            _holder := take_dedup_key(_task.queue, _task.key, _ids[_task.n], _task.span);
            IF _holder <> _ids[_task.n] THEN
                _ids[_task.n] := -_holder;
            END IF;
        END LOOP;
        PERFORM set_config('lock_timeout', _lock_timeout, true) WHERE NOT _wait;
    END IF;

    IF _keys IS NULL OR array_position(_keys, NULL) IS NOT NULL THEN
        INSERT INTO work (id, queue, keyed, payload, due_at, created_at, priority, max_attempts, dedup_key, keep, rings)
        SELECT id, coalesce(queue, _queue), false, payload, greatest(_now, _now + seconds(delay), run_at), _now,
               coalesce(priority, 0), coalesce(max_attempts, 10), dedup_key, seconds(keep), rings IS TRUE
        FROM (SELECT unnest(_ids) id, unnest(_queues) queue, unnest(_keys) AS key, unnest(_payloads) payload,
                     unnest(_delays) delay, unnest(_run_ats) run_at, unnest(_priorities) priority,
                     unnest(_max_attempts) max_attempts, unnest(_dedup_keys) dedup_key,
                     unnest(_keeps) AS keep, unnest(_rings) rings) t
        WHERE id > 0 AND key IS NULL;
    END IF;

    IF _keys IS NOT NULL THEN
        WITH new AS (
            SELECT *, coalesce(name, _queue) AS queue, coalesce(rank, 0) AS priority,
                   greatest(_now, _now + seconds(delay), run_at) AS due_at
            FROM unnest(_ids, _queues, _keys, _payloads, _delays, _run_ats, _priorities, _max_attempts,
                        _dedup_keys, _keeps, _rings)
                 t (id, name, key, payload, delay, run_at, rank, max_attempts, dedup_key, keep, rings)
            WHERE id > 0 AND key IS NOT NULL
        ), messages AS (
            INSERT INTO message (id, queue, key, payload, due_at, first_due_at, created_at, priority,
                                 max_attempts, dedup_key, keep)
            SELECT id, queue, key, payload, due_at, due_at, _now, priority,
                   coalesce(max_attempts, 10), dedup_key, seconds(keep)
            FROM new
        )
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, rings)
        SELECT min(id), min(id), queue, true, key, min(due_at), _now, priority, bool_or(rings IS TRUE)
        FROM new GROUP BY queue, key, priority;
    END IF;
    RETURN _ids;
END $$;

CREATE FUNCTION pgwake.finish(_ids bigint[], _state text, _error text, _result bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _task record;
BEGIN
    FOR _task IN
        WITH tasks AS (
            DELETE FROM work WHERE id = ANY (_ids) AND ticket IS NULL
            RETURNING id, created_at, attempt, max_attempts, priority, queue, key, keep, dedup_key, last_error, payload
        ), messages AS (
            DELETE FROM message WHERE id = ANY (_ids)
            RETURNING id, created_at, attempt, max_attempts, priority, queue, key, keep, dedup_key, last_error, payload
        )
        SELECT * FROM (TABLE tasks UNION ALL TABLE messages) t
        WHERE keep IS NOT NULL OR dedup_key IS NOT NULL OR _state IN ('dead', 'cancelled')
    LOOP
        IF _state IN ('dead', 'cancelled') OR (_state = 'done' AND _task.keep IS NOT NULL) THEN
            INSERT INTO finished (id, created_at, finished_at, expires_at, attempt, max_attempts, priority,
                                  state, queue, key, keep, dedup_key, last_error, payload, result)
            VALUES (_task.id, _task.created_at, _now,
                    CASE WHEN _state <> 'dead' THEN _now + coalesce(_task.keep, '1 hour') END,
                    _task.attempt, _task.max_attempts, _task.priority, _state, _task.queue, _task.key,
                    _task.keep, _task.dedup_key, coalesce(_error, _task.last_error), _task.payload, _result);
        END IF;
        IF _task.dedup_key IS NOT NULL THEN
            DELETE FROM dedup
            WHERE queue = _task.queue AND dedup_key = _task.dedup_key AND id = _task.id
              AND (window_end <= _now OR _state = 'purged');
            IF NOT FOUND THEN
                UPDATE dedup SET finished = true
                WHERE queue = _task.queue AND dedup_key = _task.dedup_key AND id = _task.id;
            END IF;
        END IF;
        IF _task.keep IS NOT NULL THEN
            PERFORM announce('outcome:' || _task.id);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.free_key(_queue text, _key text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _dropped integer := drop_tickets(_queue, _key);
    _head record;
BEGIN
    SELECT due_at, priority INTO _head FROM message WHERE queue = _queue AND key = _key
    ORDER BY fresh, first_due_at, id LIMIT 1;
    IF NOT FOUND THEN
        DELETE FROM work WHERE queue = _queue AND key = _key AND ticket = 0;
        RETURN false;
    END IF;
    INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority)
    VALUES (nextval('task_id'), 0, _queue, true, _key, greatest(_head.due_at, clock_timestamp()),
            clock_timestamp(), _head.priority)
    ON CONFLICT (queue, key, ticket) WHERE key IS NOT NULL DO UPDATE
    SET due_at = excluded.due_at, priority = excluded.priority,
        token = NULL, lease_until = NULL, members = NULL, revoked = false;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.hand_back(_ids bigint[], _due_at timestamp with time zone, _refund integer, _error text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE message
    SET fresh = false, due_at = _due_at, attempt = attempt - _refund, last_error = coalesce(_error, last_error)
    WHERE id = ANY (_ids);
END $$;

CREATE FUNCTION pgwake.inspect(_ids bigint[], _bytes integer) RETURNS TABLE(id bigint, queue text, key text, state text, attempt integer, max_attempts integer, priority smallint, payload bytea, payload_size integer, last_error text, result bytea, created_at timestamp with time zone, due_at timestamp with time zone, finished_at timestamp with time zone)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    RETURN QUERY
    SELECT t.id, t.queue, t.key, t.state, t.attempt, t.max_attempts, t.priority::smallint,
           substr(t.payload, 1, _bytes), octet_length(t.payload), t.last_error, substr(t.result, 1, _bytes),
           t.created_at, t.due_at, t.finished_at
    FROM unnest(_ids) WITH ORDINALITY w (id, n)
    CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
    ORDER BY w.n;
END $$;

CREATE FUNCTION pgwake.is_committing(_lock bigint) RETURNS boolean
    LANGUAGE sql
    RETURN (NOT (pg_try_advisory_lock(_lock) AND pg_advisory_unlock(_lock)));

CREATE FUNCTION pgwake.next_priority(_queue text, _keyed boolean, _below integer) RETURNS smallint
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF _keyed THEN
        RETURN (SELECT priority FROM message
                WHERE queue = _queue AND priority < _below AND due_at > '-infinity'
                ORDER BY priority DESC, due_at LIMIT 1);
    END IF;
    RETURN (SELECT priority FROM work
            WHERE lane(queue, keyed) = lane(_queue, false) AND queue = _queue AND priority < _below
            ORDER BY priority DESC, due_at LIMIT 1);
END $$;

CREATE FUNCTION pgwake.is_empty(_queue text, _keyed boolean) RETURNS boolean
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    RETURN (pgwake.next_priority(_queue, _keyed, 32768) IS NULL);

CREATE FUNCTION pgwake.is_suspect(_token bigint, _attempt integer, _max_attempts integer) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_token IS NOT NULL) AND (_attempt < _max_attempts) AND (_attempt >= LEAST(2, (_max_attempts - 1))));

CREATE FUNCTION pgwake.lane(_queue text, _keyed boolean) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN hashtextextended((_queue COLLATE "C"), ((_keyed)::integer)::bigint);

CREATE FUNCTION pgwake.lapse_error() RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN 'the lease ran out: its holder crashed, stalled or dropped it'::text;

CREATE FUNCTION pgwake.last_tick(_name text, OUT tick timestamp with time zone, OUT clock timestamp with time zone) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    INSERT INTO schedule VALUES (_name, clock_timestamp()) ON CONFLICT DO NOTHING;
    SELECT s.last_tick, clock_timestamp() INTO tick, clock FROM schedule s WHERE s.name = _name;
END $$;

CREATE FUNCTION pgwake.limit_lock_waits() RETURNS text
    LANGUAGE sql
    RETURN set_config('lock_timeout'::text, '2s'::text, true);

CREATE FUNCTION pgwake.lock_id(_purpose text, _name text) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN hashtextextended(_name, hashtextextended((_purpose || ("current_schema"())::text), (0)::bigint));

CREATE FUNCTION pgwake.lock_key(_queue text, _key text, _wait boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _lock bigint := hashtextextended(_key, lock_id('key', _queue));
BEGIN
    IF _wait THEN
        PERFORM pg_advisory_xact_lock(_lock);
        PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket = 0 FOR UPDATE;
        RETURN true;
    ELSIF NOT pg_try_advisory_xact_lock(_lock) THEN
        RETURN false;
    END IF;
    PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket = 0 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        RETURN true;
    END IF;
    RETURN NOT EXISTS (SELECT FROM work WHERE queue = _queue AND key = _key AND ticket = 0);
END $$;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE pgwake.work (
    id bigint NOT NULL,
    due_at timestamp with time zone NOT NULL,
    created_at timestamp with time zone NOT NULL,
    attempt integer DEFAULT 0 NOT NULL,
    max_attempts integer DEFAULT 0 NOT NULL,
    priority smallint NOT NULL,
    keyed boolean NOT NULL,
    rings boolean DEFAULT false NOT NULL,
    revoked boolean DEFAULT false NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    token bigint,
    lease_until timestamp with time zone,
    ticket bigint,
    keep interval,
    key text COLLATE pg_catalog."C",
    members bigint[],
    dedup_key text COLLATE pg_catalog."C",
    last_error text,
    payload bytea
)
WITH (fillfactor='45');

CREATE FUNCTION pgwake.message_lease(_queue text, _key text, _id bigint) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN (SELECT w.lease_until FROM pgwake.work w WHERE ((w.queue = message_lease._queue) AND (w.key = message_lease._key) AND (w.ticket = 0) AND (message_lease._id = ANY (w.members))));

CREATE FUNCTION pgwake.next_batch(_queue text, _key text, _now timestamp with time zone, _max_count integer, _max_bytes bigint, OUT members bigint[], OUT bytes bigint, OUT attempt integer, OUT max_attempts integer) RETURNS record
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.next_moment(_queue text, _lane bigint, _priority smallint, _after timestamp with time zone, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.outcome(_id bigint) RETURNS TABLE(state text, kept boolean, last_error text, result bytea)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    RETURN QUERY SELECT t.state, t.keep IS NOT NULL, t.last_error, t.result FROM tasks t WHERE t.id = _id;
END $$;

CREATE FUNCTION pgwake.overview(_queue text, OUT stats double precision[], OUT running bigint, OUT scheduled bigint, OUT dead bigint, OUT paused boolean) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _plain float8[] := describe(_queue, false);
    _keyed float8[] := describe(_queue, true);
    _percent float8 := sample_percent('finished');
BEGIN
    stats := ARRAY[_plain[1] + _keyed[1], greatest(_plain[2], _keyed[2]), _plain[3] + _keyed[3], _plain[4] + _keyed[4]];
    SELECT _plain[5] + _keyed[5] + sum(t.running), sum(t.waiting) INTO running, scheduled
    FROM unnest(ARRAY[false, true]) kind, tally(_queue, kind, clock_timestamp(), 'infinity') t;

    SELECT count(*) INTO dead
    FROM (SELECT FROM finished WHERE queue = _queue AND state = 'dead' ORDER BY finished_at LIMIT 10001) d;
    IF dead > 10000 THEN
        SELECT greatest(dead, count(*) * 100 / _percent) INTO dead FROM finished TABLESAMPLE SYSTEM (_percent)
        WHERE queue = _queue AND state = 'dead';
    END IF;
    paused := EXISTS (SELECT FROM queue q WHERE q.name = _queue AND q.paused);
END $$;

CREATE FUNCTION pgwake.page(_queue text, _state text, _limit integer, INOUT as_of timestamp with time zone, INOUT after_keyed boolean, INOUT after_priority smallint, INOUT after_at timestamp with time zone, INOUT after_id bigint, OUT ids bigint[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _now timestamptz := statement_timestamp();
    _floor timestamptz := CASE WHEN _state = 'scheduled' THEN _now ELSE '-infinity' END;
    _ceiling timestamptz := CASE WHEN _state = 'scheduled' THEN 'infinity' ELSE _now END;
    _row record;
BEGIN
    ids := '{}';
    IF as_of IS NULL THEN
        SELECT _now, false, next_priority(_queue, false, 32768), '-infinity', 0
        INTO as_of, after_keyed, after_priority, after_at, after_id;
    END IF;

    IF _state IN ('done', 'dead', 'cancelled') THEN
        FOR _row IN
            SELECT id, finished_at FROM finished
            WHERE queue = _queue AND state = _state AND (finished_at, id) > (after_at, after_id)
              AND finished_at <= as_of AND (expires_at IS NULL OR expires_at > _now)
            ORDER BY finished_at, id LIMIT _limit
        LOOP
            ids := ids || _row.id;
            after_at := _row.finished_at;
            after_id := _row.id;
        END LOOP;
    ELSIF _state = 'running' THEN
        -- Leases are not indexed, so this reads all of the queue's unfinished tasks.
        ids := ARRAY(
            SELECT member FROM work, unnest(CASE WHEN keyed THEN members ELSE ARRAY[id] END) member
            WHERE lane(queue, keyed) IN (lane(_queue, false), lane(_queue, true)) AND queue = _queue
              AND lease_until > _now AND member > after_id
            ORDER BY member LIMIT _limit);
        after_at := as_of;
        after_id := ids[cardinality(ids)];
    ELSE
        LOOP
            FOR _row IN
                SELECT id, due_at FROM span(_queue, after_keyed, after_priority, greatest(after_at, _floor),
                                            CASE WHEN after_at >= _floor THEN after_id ELSE 0 END, _ceiling)
                WHERE state = _state AND created_at <= as_of LIMIT _limit - cardinality(ids)
            LOOP
                ids := ids || _row.id;
                after_at := _row.due_at;
                after_id := _row.id;
            END LOOP;
            EXIT WHEN cardinality(ids) = _limit;
            after_at := '-infinity';
            after_priority := next_priority(_queue, after_keyed, after_priority);
            IF after_priority IS NULL THEN
                EXIT WHEN after_keyed;
                after_keyed := true;
                after_priority := next_priority(_queue, true, 32768);
            END IF;
        END LOOP;
    END IF;
END $$;

CREATE FUNCTION pgwake.pick_keys(_queue text, _priority smallint, _now timestamp with time zone, _hunt pgwake.hunt, _max_count integer, _max_bytes bigint) RETURNS pgwake.hunt
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.pick_tasks(_queue text, _priority smallint, _now timestamp with time zone, _hunt pgwake.hunt) RETURNS pgwake.hunt
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.purge(_ids bigint[], _state text) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _count bigint;
    _key record;
    _doomed bigint[];
BEGIN
    IF _state IN ('done', 'dead', 'cancelled') THEN
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE id = ANY (_ids) AND state = _state FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _count = ROW_COUNT;
        RETURN _count;
    END IF;

    _doomed := ARRAY(
        SELECT id FROM work WHERE id = ANY (_ids) AND ticket IS NULL AND state_of(due_at, lease_until) = _state
        FOR UPDATE SKIP LOCKED);
    PERFORM finish(_doomed, 'purged', NULL, NULL);
    _count := cardinality(_doomed);

    FOR _key IN SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        _doomed := ARRAY(
            SELECT id FROM message WHERE id = ANY (_key.ids) AND state_of(due_at, message_lease(queue, key, id)) = _state);
        PERFORM withdraw(_key.queue, _key.key, _doomed, 'purged');
        _count := _count + cardinality(_doomed);
    END LOOP;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.queue_names() RETURNS SETOF text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE unfinished (lane, name) AS (
        (SELECT lane(queue, keyed), queue FROM work WHERE lane(queue, keyed) IS NOT NULL ORDER BY 1 LIMIT 1)
        UNION ALL
        SELECT n.* FROM unfinished u, LATERAL (
            SELECT lane(queue, keyed), queue FROM work WHERE lane(queue, keyed) > u.lane ORDER BY 1 LIMIT 1) n
    ), ended (name) AS (
        (SELECT queue FROM finished WHERE queue > '' ORDER BY queue LIMIT 1)
        UNION ALL
        SELECT n.* FROM ended e, LATERAL (SELECT queue FROM finished WHERE queue > e.name ORDER BY queue LIMIT 1) n
    )
    SELECT name FROM unfinished UNION SELECT name FROM ended UNION SELECT name FROM queue ORDER BY 1;
END $$;

CREATE FUNCTION pgwake.renew(_ids bigint[], _tokens bigint[], _seconds double precision[]) RETURNS text[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _renewed bigint[];
BEGIN
    WITH locked AS MATERIALIZED (
        SELECT w.ctid AS place, c.n, greatest(w.lease_until, clock_timestamp() + seconds(c.span)) AS until
        FROM unnest(_ids, _tokens, _seconds) WITH ORDINALITY c (id, token, span, n)
        CROSS JOIN LATERAL (
            SELECT ctid, lease_until FROM work WHERE id = c.id AND token = c.token AND NOT revoked
            FOR UPDATE SKIP LOCKED) w
        WHERE c.span IS NOT NULL
    ), renewed AS (
        UPDATE work w SET lease_until = l.until, due_at = l.until FROM locked l WHERE w.ctid = l.place
        RETURNING l.n
    )
    SELECT array_agg(n) INTO _renewed FROM renewed;

    RETURN ARRAY(
        SELECT CASE WHEN c.n IN (SELECT unnest(_renewed)) THEN 'done'
                    ELSE coalesce((SELECT 'locked' FROM work WHERE id = c.id AND token = c.token AND NOT revoked), 'lost')
               END
        FROM unnest(_ids, _tokens) WITH ORDINALITY c (id, token, n) ORDER BY c.n);
END $$;

CREATE FUNCTION pgwake.revive(_ids bigint[]) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _task finished;
    _ticket bigint;
    _count bigint := 0;
BEGIN
    FOR _task IN DELETE FROM finished WHERE id = ANY (_ids) AND state = 'dead' RETURNING * LOOP
        IF _task.key IS NULL THEN
            INSERT INTO work (id, queue, keyed, payload, due_at, created_at, priority, max_attempts,
                              dedup_key, keep, last_error, rings)
            VALUES (_task.id, _task.queue, false, _task.payload, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error, true);
        ELSE
            INSERT INTO message (id, queue, key, payload, due_at, first_due_at, created_at, priority,
                                 max_attempts, dedup_key, keep, last_error)
            VALUES (_task.id, _task.queue, _task.key, _task.payload, _now, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error);
            _ticket := nextval('task_id');
            INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, rings)
            VALUES (_ticket, _ticket, _task.queue, true, _task.key, _now, _now, _task.priority, true);
        END IF;
        IF _task.dedup_key IS NOT NULL THEN
            -- The task takes its dedup key back, unless another has it.
            UPDATE dedup SET finished = false
            WHERE queue = _task.queue AND dedup_key = _task.dedup_key AND id = _task.id;
            PERFORM take_dedup_key(_task.queue, _task.dedup_key, _task.id, NULL);
        END IF;
        _count := _count + 1;
    END LOOP;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.ring() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _topic text := work_topic(NEW.queue, NEW.keyed);
    _rung text := coalesce(current_setting('pgwake.rung', true), '');
    _quiet boolean := false;
BEGIN
    -- A transaction takes these locks at most 8 times, as the lock table is small. A serializable
    -- one may yet fail to commit, so nobody may rely on it.
    IF length(_rung) < 8 AND current_setting('transaction_isolation') <> 'serializable' THEN
        _rung := set_config('pgwake.rung', _rung || '.', true);
        -- The ringer's lock changes every 20 ms, so a stalled ringer silences nobody for longer.
        _quiet := pg_try_advisory_xact_lock_shared(lock_id('committing', _topic))
            AND NOT pg_try_advisory_xact_lock(
                lock_id('notifier', _topic) # floor(date_part('epoch', clock_timestamp()) * 50)::bigint);
    END IF;
    IF NOT _quiet THEN
        _quiet := announce(_topic);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.sample_percent(_table regclass) RETURNS double precision
    LANGUAGE sql
    RETURN LEAST((100)::double precision, ((((100 * 300))::double precision * (8192)::double precision) / (GREATEST(pg_relation_size(_table), (1)::bigint))::double precision));

CREATE FUNCTION pgwake.schema_version(OUT version integer, OUT oldest_client integer) RETURNS record
    LANGUAGE sql STABLE
    AS $$SELECT 1, 1$$;

CREATE FUNCTION pgwake.seconds(_seconds double precision) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN make_interval(secs => _seconds);

CREATE FUNCTION pgwake.set_keep_dead(_queue text, _seconds double precision) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    INSERT INTO queue (name, keep_dead) VALUES (_queue, seconds(_seconds))
    ON CONFLICT (name) DO UPDATE SET keep_dead = excluded.keep_dead;
    DELETE FROM queue WHERE name = _queue AND NOT paused AND keep_dead IS NULL;
END $$;

CREATE FUNCTION pgwake.set_paused(_queue text, _paused boolean) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue)) WHERE _paused;
    INSERT INTO queue (name, paused) VALUES (_queue, _paused) ON CONFLICT (name) DO UPDATE SET paused = _paused;
    DELETE FROM queue WHERE name = _queue AND NOT paused AND keep_dead IS NULL;
    PERFORM announce(work_topic(_queue, keyed)) FROM unnest(ARRAY[false, true]) keyed WHERE NOT _paused;
END $$;

CREATE FUNCTION pgwake.settle(_ids bigint[], _tokens bigint[], _actions text[], _delays double precision[], _errors text[], _results bytea[]) RETURNS text[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
DECLARE
    _deleted bigint[];
    _deleted_tokens bigint[];
    _verdicts text[];
    _claim record;
BEGIN
    -- Most claims are plain tasks that leave nothing behind.
    -- Locking them first would write each row twice, so a lock is met with a short timeout instead.
    DECLARE
        _ignored text := set_config('lock_timeout', '5ms', true);
    BEGIN
        WITH deleted AS (
            DELETE FROM work
            WHERE ctid = ANY (ARRAY(
                SELECT w.ctid
                FROM (SELECT token, array_agg(id) AS ids
                      FROM (SELECT unnest(_ids) id, unnest(_tokens) token, unnest(_actions) AS action) c
                      WHERE action IS NULL GROUP BY token) c
                CROSS JOIN LATERAL (SELECT ctid FROM work WHERE id = ANY (c.ids) AND token = c.token OFFSET 0) w))
              -- The token is checked again, in case the row was claimed while this waited for it.
              AND token = ANY (ARRAY(SELECT DISTINCT unnest(_tokens)))
              AND ticket IS NULL AND keep IS NULL AND dedup_key IS NULL
            RETURNING id, token
        )
        SELECT array_agg(id), array_agg(token), limit_lock_waits() INTO _deleted, _deleted_tokens FROM deleted;
    EXCEPTION WHEN lock_not_available THEN
        NULL;
    END;
    IF cardinality(_deleted) = cardinality(_ids) THEN
        RETURN NULL;
    END IF;

    _verdicts := array_fill('done'::text, ARRAY[cardinality(_ids)]);
    FOR _claim IN
        SELECT * FROM unnest(_ids, _tokens, _actions, _delays, _errors, _results)
            WITH ORDINALITY c (id, token, action, delay, error, result, n)
        WHERE (id, token) NOT IN (SELECT * FROM unnest(_deleted, _deleted_tokens))
    LOOP
        _verdicts[_claim.n] := settle_one(
            _claim.id, _claim.token, coalesce(_claim.action, 'ack'), _claim.delay, _claim.error, _claim.result, false);
    END LOOP;
    RETURN _verdicts;
END $$;

CREATE FUNCTION pgwake.settle_one(_id bigint, _token bigint, _action text, _delay double precision, _error text, _result bytea, _wait boolean) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    _row work;
    _ids bigint[];
    _due_at timestamptz;
    _refund integer := (_action = 'release')::integer;
    _verdict text := 'retry';
    _ignored text := CASE WHEN NOT _wait THEN limit_lock_waits() END;
BEGIN
    IF _wait THEN
        SELECT * INTO _row FROM work WHERE id = _id AND token = _token FOR UPDATE;
    ELSE
        SELECT * INTO _row FROM work WHERE id = _id AND token = _token FOR UPDATE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND token = _token), 'lost');
    END IF;

    _ids := coalesce(_row.members, ARRAY[_id]);
    _due_at := clock_timestamp() + seconds(coalesce(_delay, 0));
    IF _row.revoked THEN
        _verdict := 'lost';
    ELSIF _action = 'ack' THEN
        PERFORM finish(_ids, 'done', NULL, _result);
        _verdict := 'done';
    -- A batch of several kills nobody: its messages come back one at a time, to find the culprit.
    ELSIF cardinality(_ids) = 1 AND (_action = 'bury' OR (_action = 'fail' AND _row.attempt >= _row.max_attempts)) THEN
        PERFORM finish(_ids, 'dead', _error, NULL);
        _verdict := 'dead';
    ELSIF _row.keyed THEN
        PERFORM hand_back(_ids, _due_at, _refund, _error);
    ELSE
        UPDATE work
        SET token = NULL, lease_until = NULL, attempt = attempt - _refund, last_error = coalesce(_error, last_error),
            -- A task that is released with no delay keeps its place.
            due_at = CASE WHEN _action = 'release' AND _delay = 0 THEN least(due_at, _due_at) ELSE _due_at END
        WHERE id = _id;
    END IF;

    IF (CASE WHEN _row.keyed THEN free_key(_row.queue, _row.key) ELSE _verdict = 'retry' END) THEN
        PERFORM announce(work_topic(_row.queue, _row.keyed));
    END IF;
    RETURN _verdict;
END $$;

CREATE FUNCTION pgwake.span(_queue text, _keyed boolean, _priority smallint, _after timestamp with time zone, _after_id bigint, _until timestamp with time zone) RETURNS TABLE(id bigint, due_at timestamp with time zone, created_at timestamp with time zone, state text)
    LANGUAGE sql STABLE
    AS $$
    (SELECT id, due_at, created_at, state_of(due_at, lease_until)
     FROM work
     WHERE NOT _keyed AND lane(queue, keyed) = lane(_queue, false) AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
    UNION ALL
    (SELECT id, due_at, created_at,
            state_of(due_at, CASE WHEN attempt > 0 THEN message_lease(queue, key, id) END)
     FROM message
     WHERE _keyed AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
$$;

CREATE FUNCTION pgwake.state_of(_due_at timestamp with time zone, _lease_until timestamp with time zone) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (_lease_until > statement_timestamp()) THEN 'running'::text WHEN (_due_at > statement_timestamp()) THEN 'scheduled'::text ELSE 'ready'::text END;

CREATE FUNCTION pgwake.take_dedup_key(_queue text, _key text, _id bigint, _window double precision) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _found dedup;
BEGIN
    LOOP
        INSERT INTO dedup (queue, dedup_key, id, window_end)
        VALUES (_queue, _key, _id, clock_timestamp() + seconds(coalesce(_window, 0)))
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN _id;
        END IF;
        -- The key may be freed before this reads it. The loop then tries again.
        SELECT * INTO _found FROM dedup WHERE queue = _queue AND dedup_key = _key;
        IF _found.finished AND _found.window_end <= clock_timestamp() THEN
            DELETE FROM dedup WHERE queue = _queue AND dedup_key = _key AND id = _found.id;
        ELSIF FOUND THEN
            RETURN _found.id;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.tally(_queue text, _keyed boolean, _after timestamp with time zone, _until timestamp with time zone, OUT waiting bigint, OUT running bigint, OUT oldest timestamp with time zone) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _exact constant integer := 10000;
    _priority smallint := next_priority(_queue, _keyed, 32768);
    _percent float8;
    _sampled bigint;
BEGIN
    waiting := 0;
    running := 0;
    WHILE _priority IS NOT NULL LOOP
        -- Past the limit, each priority is still asked for its oldest task.
        SELECT waiting + count(*) FILTER (WHERE state <> 'running'),
               running + count(*) FILTER (WHERE state = 'running'),
               least(oldest, min(due_at) FILTER (WHERE state <> 'running'))
        INTO waiting, running, oldest
        FROM (SELECT due_at, state FROM span(_queue, _keyed, _priority, _after, 0, _until)
              LIMIT greatest(_exact + 1 - waiting - running, 10)) s;
        _priority := next_priority(_queue, _keyed, _priority);
    END LOOP;

    IF waiting + running > _exact THEN
        _percent := sample_percent(CASE WHEN _keyed THEN 'message'::regclass ELSE 'work'::regclass END);
        IF _keyed THEN
            SELECT count(*) INTO _sampled FROM message TABLESAMPLE SYSTEM (_percent)
            WHERE queue = _queue AND due_at > _after AND due_at <= _until;
        ELSE
            SELECT count(*) INTO _sampled FROM work TABLESAMPLE SYSTEM (_percent)
            WHERE queue = _queue AND NOT keyed AND due_at > _after AND due_at <= _until;
        END IF;
        waiting := greatest(waiting, _sampled * 100 / _percent - running);
    END IF;
END $$;

CREATE FUNCTION pgwake.tick(_name text, _tick timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2000'
    AS $$
BEGIN
    UPDATE schedule SET last_tick = _tick WHERE name = _name AND last_tick < _tick;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.tidy(_queue text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.withdraw(_queue text, _key text, _ids bigint[], _state text) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _row work;
BEGIN
    PERFORM finish(_ids, _state, NULL, NULL);
    SELECT * INTO _row FROM work WHERE queue = _queue AND key = _key AND ticket = 0;
    IF _row.members && _ids THEN
        -- The key stays leased, so that nobody else runs it while its holder is still stopping.
        PERFORM hand_back(_row.members, clock_timestamp(), 1, NULL);
        UPDATE work SET revoked = true, members = NULL WHERE id = _row.id;
        PERFORM announce('revoked');
    END IF;
    IF _row.token IS NULL OR (_row.members && _ids AND _row.lease_until <= clock_timestamp()) THEN
        PERFORM announce(work_topic(_queue, true)) WHERE free_key(_queue, _key);
    END IF;
END $$;

CREATE FUNCTION pgwake.work_topic(_queue text, _keyed boolean) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN (CASE WHEN _keyed THEN 'keyed:'::text ELSE 'plain:'::text END || _queue);

CREATE TABLE pgwake.dedup (
    id bigint NOT NULL,
    window_end timestamp with time zone NOT NULL,
    finished boolean DEFAULT false NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    dedup_key text NOT NULL COLLATE pg_catalog."C"
);

CREATE TABLE pgwake.dispatch (
    second bigint NOT NULL,
    tasks bigint NOT NULL,
    newest_due timestamp with time zone NOT NULL,
    backend integer NOT NULL,
    keyed boolean NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='50');

CREATE TABLE pgwake.finished (
    id bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone,
    attempt integer NOT NULL,
    max_attempts integer NOT NULL,
    priority smallint NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C",
    keep interval,
    dedup_key text COLLATE pg_catalog."C",
    last_error text,
    payload bytea NOT NULL,
    result bytea,
    CONSTRAINT finished_state_check CHECK ((state = ANY (ARRAY['done'::text, 'dead'::text, 'cancelled'::text])))
);

CREATE TABLE pgwake.message (
    id bigint NOT NULL,
    due_at timestamp with time zone NOT NULL,
    first_due_at timestamp with time zone NOT NULL,
    created_at timestamp with time zone NOT NULL,
    attempt integer DEFAULT 0 NOT NULL,
    max_attempts integer NOT NULL,
    priority smallint NOT NULL,
    fresh boolean DEFAULT true NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    keep interval,
    dedup_key text COLLATE pg_catalog."C",
    last_error text,
    payload bytea NOT NULL
)
WITH (fillfactor='70');

CREATE TABLE pgwake.queue (
    name text NOT NULL COLLATE pg_catalog."C",
    paused boolean DEFAULT false NOT NULL,
    keep_dead interval
);

CREATE TABLE pgwake.schedule (
    name text NOT NULL COLLATE pg_catalog."C",
    last_tick timestamp with time zone NOT NULL
);

CREATE SEQUENCE pgwake.task_id
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE VIEW pgwake.tasks AS
 SELECT work.id,
    work.queue,
    work.key,
    pgwake.state_of(work.due_at, work.lease_until) AS state,
    work.attempt,
    work.max_attempts,
    (work.priority)::integer AS priority,
    work.payload,
    work.last_error,
    NULL::bytea AS result,
    work.dedup_key,
    work.keep,
    work.created_at,
    work.due_at,
    NULL::timestamp with time zone AS finished_at
   FROM pgwake.work
  WHERE (NOT work.keyed)
UNION ALL
 SELECT m.id,
    m.queue,
    m.key,
    pgwake.state_of(m.due_at, w.lease_until) AS state,
    m.attempt,
    m.max_attempts,
    m.priority,
    m.payload,
    m.last_error,
    NULL::bytea AS result,
    m.dedup_key,
    m.keep,
    m.created_at,
    m.due_at,
    NULL::timestamp with time zone AS finished_at
   FROM (pgwake.message m
     LEFT JOIN pgwake.work w ON (((w.queue = m.queue) AND (w.key = m.key) AND (w.ticket = 0) AND (m.id = ANY (w.members)))))
UNION ALL
 SELECT finished.id,
    finished.queue,
    finished.key,
    (finished.state COLLATE "default") AS state,
    finished.attempt,
    finished.max_attempts,
    finished.priority,
    finished.payload,
    finished.last_error,
    finished.result,
    finished.dedup_key,
    finished.keep,
    finished.created_at,
    NULL::timestamp with time zone AS due_at,
    finished.finished_at
   FROM pgwake.finished
  WHERE ((finished.expires_at IS NULL) OR (finished.expires_at > statement_timestamp()));

INSERT INTO pgwake.dedup VALUES (1, '2126-12-26 11:04:25.103094+00', true, 'plain', 'done');
INSERT INTO pgwake.dedup VALUES (2, '2126-12-26 11:04:25.11367+00', true, 'plain', 'dead');
INSERT INTO pgwake.dedup VALUES (3, '2126-12-26 11:04:25.114615+00', true, 'plain', 'cancelled');
INSERT INTO pgwake.dedup VALUES (4, '2126-12-26 11:04:25.115502+00', false, 'plain', 'running');
INSERT INTO pgwake.dedup VALUES (5, '2126-12-26 11:04:25.116038+00', false, 'plain', 'scheduled');
INSERT INTO pgwake.dedup VALUES (6, '2126-12-26 11:04:25.116159+00', false, 'plain', 'ready');
INSERT INTO pgwake.dedup VALUES (7, '2126-12-26 11:04:25.159594+00', true, 'keyed', 'done');
INSERT INTO pgwake.dedup VALUES (9, '2126-12-26 11:04:25.172188+00', true, 'keyed', 'dead');
INSERT INTO pgwake.dedup VALUES (11, '2126-12-26 11:04:25.173487+00', true, 'keyed', 'cancelled');
INSERT INTO pgwake.dedup VALUES (12, '2126-12-26 11:04:25.175746+00', false, 'keyed', 'running');
INSERT INTO pgwake.dedup VALUES (14, '2126-12-26 11:04:25.176607+00', false, 'keyed', 'scheduled');
INSERT INTO pgwake.dedup VALUES (15, '2126-12-26 11:04:25.176842+00', false, 'keyed', 'ready');

INSERT INTO pgwake.dispatch VALUES (1798196665, 3, '2026-12-25 11:04:25.115458+00', 4896, false, 'plain');
INSERT INTO pgwake.dispatch VALUES (1798196665, 3, '2026-12-25 11:04:25.175693+00', 4898, true, 'keyed');

INSERT INTO pgwake.finished VALUES (1, '2026-12-25 11:04:25.101665+00', '2026-12-25 11:04:25.111512+00', '2126-12-26 11:04:25.111512+00', 1, 10, 2, 'done', 'plain', NULL, '876600:00:00', 'done', NULL, '\x646f6e65', '\x726573756c74');
INSERT INTO pgwake.finished VALUES (2, '2026-12-25 11:04:25.113578+00', '2026-12-25 11:04:25.114338+00', NULL, 1, 10, 2, 'dead', 'plain', NULL, '876600:00:00', 'dead', 'why', '\x64656164', NULL);
INSERT INTO pgwake.finished VALUES (3, '2026-12-25 11:04:25.114573+00', '2026-12-25 11:04:25.115193+00', '2126-12-26 11:04:25.115193+00', 0, 10, 2, 'cancelled', 'plain', NULL, '876600:00:00', 'cancelled', NULL, '\x63616e63656c6c6564', NULL);
INSERT INTO pgwake.finished VALUES (7, '2026-12-25 11:04:25.158249+00', '2026-12-25 11:04:25.170345+00', '2126-12-26 11:04:25.170345+00', 1, 10, 2, 'done', 'keyed', 'done', '876600:00:00', 'done', NULL, '\x646f6e65', '\x726573756c74');
INSERT INTO pgwake.finished VALUES (9, '2026-12-25 11:04:25.172112+00', '2026-12-25 11:04:25.173201+00', NULL, 1, 10, 2, 'dead', 'keyed', 'dead', '876600:00:00', 'dead', 'why', '\x64656164', NULL);
INSERT INTO pgwake.finished VALUES (11, '2026-12-25 11:04:25.173446+00', '2026-12-25 11:04:25.174386+00', '2126-12-26 11:04:25.174386+00', 0, 10, 2, 'cancelled', 'keyed', 'cancelled', '876600:00:00', 'cancelled', NULL, '\x63616e63656c6c6564', NULL);

INSERT INTO pgwake.message VALUES (12, '2026-12-25 11:04:25.175693+00', '2026-12-25 11:04:25.175693+00', '2026-12-25 11:04:25.175693+00', 1, 10, 2, true, 'keyed', 'running', '876600:00:00', 'running', NULL, '\x72756e6e696e67');
INSERT INTO pgwake.message VALUES (14, '2126-12-26 11:04:25.176568+00', '2126-12-26 11:04:25.176568+00', '2026-12-25 11:04:25.176568+00', 0, 10, 2, true, 'keyed', 'scheduled', '876600:00:00', 'scheduled', NULL, '\x7363686564756c6564');
INSERT INTO pgwake.message VALUES (15, '2026-12-25 11:04:25.176806+00', '2026-12-25 11:04:25.176806+00', '2026-12-25 11:04:25.176806+00', 0, 10, 2, true, 'keyed', 'ready', '876600:00:00', 'ready', NULL, '\x7265616479');

INSERT INTO pgwake.queue VALUES ('plain', true, NULL);

INSERT INTO pgwake.schedule VALUES ('hourly', '2026-12-25 11:04:25.219691+00');

INSERT INTO pgwake.work VALUES (4, '2026-12-25 11:04:25.115458+00', '2026-12-25 11:04:25.115458+00', 1, 10, 2, false, true, false, 'plain', 4, '2126-12-26 11:04:25.11561+00', NULL, '876600:00:00', NULL, NULL, 'running', NULL, '\x72756e6e696e67');
INSERT INTO pgwake.work VALUES (5, '2126-12-26 11:04:25.115992+00', '2026-12-25 11:04:25.115992+00', 0, 10, 2, false, true, false, 'plain', NULL, NULL, NULL, '876600:00:00', NULL, NULL, 'scheduled', NULL, '\x7363686564756c6564');
INSERT INTO pgwake.work VALUES (6, '2026-12-25 11:04:25.116127+00', '2026-12-25 11:04:25.116127+00', 0, 10, 2, false, true, false, 'plain', NULL, NULL, NULL, '876600:00:00', NULL, NULL, 'ready', NULL, '\x7265616479');
INSERT INTO pgwake.work VALUES (13, '2026-12-25 11:04:25.175693+00', '2026-12-25 11:04:25.176031+00', 1, 10, 2, true, false, false, 'keyed', 12, '2126-12-26 11:04:25.176031+00', 0, NULL, 'running', '{12}', NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (14, '2126-12-26 11:04:25.176568+00', '2026-12-25 11:04:25.176568+00', 0, 0, 2, true, true, false, 'keyed', NULL, NULL, 14, NULL, 'scheduled', NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (15, '2026-12-25 11:04:25.176806+00', '2026-12-25 11:04:25.176806+00', 0, 0, 2, true, true, false, 'keyed', NULL, NULL, 15, NULL, 'ready', NULL, NULL, NULL, NULL);

SELECT pg_catalog.setval('pgwake.task_id', 15, true);

ALTER TABLE ONLY pgwake.dedup
    ADD CONSTRAINT dedup_pkey PRIMARY KEY (queue, dedup_key);

ALTER TABLE ONLY pgwake.dispatch
    ADD CONSTRAINT dispatch_pkey PRIMARY KEY (second, queue, keyed, backend);

ALTER TABLE ONLY pgwake.finished
    ADD CONSTRAINT finished_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.message
    ADD CONSTRAINT message_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.queue
    ADD CONSTRAINT queue_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.schedule
    ADD CONSTRAINT schedule_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.work
    ADD CONSTRAINT work_pkey PRIMARY KEY (id);

CREATE INDEX dedup_expiry ON pgwake.dedup USING btree (window_end) WHERE finished;

CREATE INDEX finished_expiry ON pgwake.finished USING btree (expires_at) WHERE (expires_at IS NOT NULL);

CREATE INDEX finished_order ON pgwake.finished USING btree (queue, state, finished_at, id) WHERE (queue IS NOT NULL);

CREATE INDEX message_due ON pgwake.message USING btree (queue, priority DESC, due_at, id) WHERE (due_at IS NOT NULL);

CREATE INDEX message_order ON pgwake.message USING btree (queue, key, fresh, first_due_at, id) WHERE (key IS NOT NULL);

CREATE INDEX work_due ON pgwake.work USING btree (pgwake.lane(queue, keyed), priority DESC, due_at, id) WHERE (pgwake.lane(queue, keyed) IS NOT NULL);

CREATE UNIQUE INDEX work_key ON pgwake.work USING btree (queue, key, ticket) WHERE (key IS NOT NULL);

CREATE CONSTRAINT TRIGGER doorbell AFTER INSERT ON pgwake.work DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (new.rings) EXECUTE FUNCTION pgwake.ring();

CREATE OR REPLACE FUNCTION seconds(_seconds float8) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN make_interval(secs => _seconds);

-- Takes a dedup key for task _id. Returns the id of the task that then has the key.
CREATE OR REPLACE FUNCTION take_dedup_key(_queue text, _key text, _id bigint, _window float8) RETURNS bigint
LANGUAGE plpgsql AS $$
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

-- Enqueues one task for each element of the arrays, which the caller has checked. An option that no
-- task uses is NULL, and a queue that all share is given once. Returns the ids, negated where the
-- dedup key was taken. Without _wait, a dedup key that an open transaction holds is a lock timeout.
CREATE OR REPLACE FUNCTION enqueue_all(
    _queues text[], _keys text[], _payloads bytea[], _delays float8[], _run_ats timestamptz[],
    _priorities smallint[], _max_attempts integer[], _dedup_keys text[], _dedup_windows float8[],
    _keeps float8[], _rings boolean[], _wait boolean)
RETURNS bigint[]
LANGUAGE plpgsql AS $$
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

-- Public: enqueues one task and returns its id, or that of the task which has the dedup key.
CREATE OR REPLACE FUNCTION enqueue(
    queue text, payload bytea, key text DEFAULT NULL, delay interval DEFAULT NULL,
    run_at timestamptz DEFAULT NULL, priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL,
    dedup_key text DEFAULT NULL, dedup_window interval DEFAULT NULL, keep interval DEFAULT NULL,
    notify boolean DEFAULT true)
RETURNS bigint
LANGUAGE plpgsql AS $$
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

-- Public: the same, with the payload stored as UTF-8.
CREATE OR REPLACE FUNCTION enqueue(
    queue text, payload text, key text DEFAULT NULL, delay interval DEFAULT NULL,
    run_at timestamptz DEFAULT NULL, priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL,
    dedup_key text DEFAULT NULL, dedup_window interval DEFAULT NULL, keep interval DEFAULT NULL,
    notify boolean DEFAULT true)
RETURNS bigint
LANGUAGE sql
RETURN enqueue(queue, convert_to(payload, 'UTF8'), key, delay, run_at, priority, max_attempts,
               dedup_key, dedup_window, keep, notify);

-- Records _tick as a schedule's last, if it is newer. True tells the caller to enqueue it.
CREATE OR REPLACE FUNCTION tick(_name text, _tick timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE schedule SET last_tick = _tick WHERE name = _name AND last_tick < _tick;
    RETURN FOUND;
END $$;

-- A schedule's last tick, and the time. A new schedule starts now.
CREATE OR REPLACE FUNCTION last_tick(_name text, OUT tick timestamptz, OUT clock timestamptz)
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO schedule VALUES (_name, clock_timestamp()) ON CONFLICT DO NOTHING;
    SELECT s.last_tick, clock_timestamp() INTO tick, clock FROM schedule s WHERE s.name = _name;
END $$;

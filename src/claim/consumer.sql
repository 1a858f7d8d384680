-- The public consumer, for workers in any language. It is the library's claim, renewal and settlement, run in the
-- caller's transaction. A SET in a function's header ends with the call, so that transaction keeps its settings.

-- A claim reads the limits and the pause after it has waited for their locks, which an older snapshot would defeat.
CREATE FUNCTION consumer_problem(_queue text, _keyed boolean) RETURNS text STABLE
RETURN coalesce(name_problem('queue', coalesce(_queue, '')), CASE
    WHEN _keyed IS NULL THEN 'keyed must not be NULL'
    WHEN current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
        THEN 'claim and next_poll need the isolation level READ COMMITTED' END);

CREATE FUNCTION lease_problem(_lease interval) RETURNS text IMMUTABLE
RETURN CASE WHEN (date_part('epoch', _lease) BETWEEN 0.001 AND 3155760000) IS NOT TRUE THEN 'lease must be from 1 ms to 100 years' END;

CREATE FUNCTION delay_problem(_field text, _delay interval) RETURNS text IMMUTABLE
RETURN CASE WHEN date_part('epoch', _delay) NOT BETWEEN 0 AND 3155760000 THEN _field || ' must be from 0 to 100 years' END;

-- Upkeep ------------------------------------------------------------------------------------------------------------

-- Does a round of upkeep for a consumer of _queue, and returns the seconds until it should do the next. A consumer that
-- finds work does a round only when one is due, so the queue's row in metric_step holds that time.
CREATE FUNCTION consumer_upkeep(_queue text, _is_busy boolean) RETURNS float8
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    _step text := 'upkeep ' || _queue;
    _is_due boolean := take_step(_step, '0');
    _round record;
    _needed_in float8;
BEGIN
    IF _is_busy AND NOT _is_due THEN
        RETURN NULL;
    END IF;
    _round := do_upkeep(ARRAY[_queue], _samples => true, _is_own => false);
    IF _round.problem IS NOT NULL THEN
        RAISE WARNING 'pgwake: cannot do the upkeep of the queues: %', _round.problem;
    END IF;
    -- These are the two intervals of upkeep/thread.rs.
    _needed_in := least(_round.needed_in, CASE WHEN _is_busy THEN 1 ELSE 30 END);
    IF _is_due THEN
        UPDATE metric_step SET ran_at = clock() + seconds(_needed_in) WHERE name = _step;
        DELETE FROM metric_step WHERE name > 'upkeep ' AND name < 'upkeep!' AND ran_at < clock() - interval '1 hour';
    END IF;
    RETURN _needed_in;
END $$;

-- Claiming ----------------------------------------------------------------------------------------------------------

-- The token has 52 random bits, which a JavaScript number can hold. It carries no mark (see holder/mark.rs), and needs
-- none: the slash keeps the holder's name from starting with a host's, so no process takes these leases over.
CREATE FUNCTION consumer_poll(_queue text, _keyed boolean, _count integer, _lease float8) RETURNS poll_reply
LANGUAGE plpgsql AS $$
DECLARE
    _token bigint := ('x' || right(replace(gen_random_uuid()::text, '-', ''), 13))::bit(52)::bigint;
    _name text := format('sql/%s:%s', coalesce(nullif(current_setting('application_name'), ''), session_user), pg_backend_pid());
BEGIN
    RETURN poll(_queue, _keyed, _count, 0, 0, 'any', _token, _lease, _name, 1, 0, false, NULL, NULL, NULL, _is_own => false);
END $$;

-- Public: leases up to `count` tasks, in the order in which they should start. A keyed queue gives one message of each key.
CREATE OR REPLACE FUNCTION claim(queue text, count integer DEFAULT 1, lease interval DEFAULT '30 seconds', keyed boolean DEFAULT false)
RETURNS TABLE (id bigint, token bigint, payload bytea, attempt integer, max_attempts integer, job text, headers jsonb, tenant text,
               key text, created_at timestamptz, expires_at timestamptz, group_id bigint, after_group bigint,
               dead_task bigint, dead_error text)
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := refuse(coalesce(consumer_problem(queue, keyed), lease_problem(lease),
                                     CASE WHEN (count BETWEEN 1 AND 1000) IS NOT TRUE THEN 'count must be from 1 to 1000' END));
    _reply poll_reply := consumer_poll(queue, keyed, count, date_part('epoch', lease));
BEGIN
    RETURN QUERY
    SELECT w.id, w.token, w.payload, w.attempt, w.max_attempts, readable(w.job) COLLATE "default", w.options -> 'headers',
           readable(w.tenant) COLLATE "default", readable(w.key) COLLATE "default", w.created_at, w.start_by, w.group_id,
           (w.options ->> 'after_group')::bigint, (w.options ->> 'dead_task')::bigint, readable(w.options ->> 'dead_error')
    FROM unnest(coalesce(_reply.start_order, _reply.ids)) WITH ORDINALITY c (id, n),
         LATERAL (SELECT * FROM work t WHERE t.id = c.id OFFSET 0) w ORDER BY c.n;
    -- A consumer that always finds work never calls next_poll.
    IF FOUND THEN
        _ignored := consumer_upkeep(queue, _is_busy => true);
    END IF;
END $$;

-- What a claim would find now. It changes nothing, and waits only briefly for a lock.
CREATE FUNCTION consumer_hint(_queue text, _keyed boolean) RETURNS poll_reply
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
DECLARE
    _committing bigint := lock_id('committing', work_topic(_queue, _keyed));
    _hint poll_reply;
BEGIN
    -- An enqueue that is committing may rely on a notification that the consumer has already had, so this waits until it
    -- is visible. Each of the two blocks ends with an error of its own, which undoes it and frees its locks.
    IF is_committing(_committing) THEN
        BEGIN
            PERFORM pg_advisory_xact_lock(_committing);
            RAISE SQLSTATE 'PW999';
        EXCEPTION WHEN SQLSTATE 'PW999' OR lock_not_available THEN NULL;
        END;
    END IF;
    _hint := consumer_poll(_queue, _keyed, 0, NULL);
    -- A task counts as ready even while an open transaction has it locked, and a consumer that was sent back for it
    -- would spin. Only a claim can tell the two apart.
    IF _hint.ready > 0 THEN
        BEGIN
            _hint := consumer_poll(_queue, _keyed, 1, 1);
            _hint.ready := greatest(_hint.ready, cardinality(_hint.ids));
            RAISE SQLSTATE 'PW999';
        EXCEPTION
            WHEN SQLSTATE 'PW999' THEN NULL;
            WHEN lock_not_available THEN _hint := NULL;
        END;
        _hint.contended := true;
    END IF;
    RETURN _hint;
END $$;

-- Public: does the queue's upkeep, and says how long a consumer may sleep if nothing notifies it.
CREATE OR REPLACE FUNCTION next_poll(queue text, keyed boolean DEFAULT false) RETURNS interval
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := refuse(consumer_problem(queue, keyed));
    _upkeep_in float8 := consumer_upkeep(queue, _is_busy => false);
    _upkeep_at timestamptz := clock() + seconds(_upkeep_in);
    _hint poll_reply := consumer_hint(queue, keyed);
BEGIN
    -- No notification tells of the end of a lock, so a consumer that met one must come back by itself.
    RETURN greatest(interval '0', least(least(_upkeep_at, _hint.claimed_at + seconds(_hint.run_time + _hint.next_in)) - clock(),
        CASE WHEN _hint.ready > 0 THEN interval '0' WHEN _hint.contended THEN interval '100 milliseconds' END));
END $$;

-- Holding and settling ----------------------------------------------------------------------------------------------

-- Public: makes a lease last at least `lease` from now.
CREATE OR REPLACE FUNCTION extend(id bigint, token bigint, lease interval DEFAULT '30 seconds') RETURNS void
LANGUAGE plpgsql {entry} AS $$
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token), lease_problem(lease)));
    PERFORM lock_tasks(ARRAY[id], _waits => true);
    IF renew_leases(ARRAY[id], ARRAY[token], ARRAY[date_part('epoch', lease)]) <> '{done}' THEN
        PERFORM refuse_lost_claim(id);
    END IF;
END $$;

CREATE FUNCTION settle_or_refuse(_id bigint, _token bigint, _action text, _delay float8, _error text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _outcome text := (settle_claims(ARRAY[_id], ARRAY[_token], ARRAY[_action], ARRAY[_delay], ARRAY[_error], NULL, _waits => true))[1];
BEGIN
    IF _outcome NOT IN ('retry', 'dead', 'replaced') THEN
        PERFORM refuse_lost_claim(_id);
    END IF;
    RETURN _outcome;
END $$;

-- The seconds before the retry that follows _attempt. This is the default `retry_backoff` of broker/queue.rs.
CREATE FUNCTION default_backoff(_attempt integer) RETURNS float8
RETURN least(2 ^ least(_attempt - 1, 12), 3600) * (1 - 0.25 * random());

-- Public: records a failure, and returns 'retry', 'dead' or 'replaced'. The first 16 KiB of the error are stored.
CREATE OR REPLACE FUNCTION fail(id bigint, token bigint, error text, retry_in interval DEFAULT NULL, permanent boolean DEFAULT false)
RETURNS text
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _error text := left(error, 16384);
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token), delay_problem('retry_in', retry_in), CASE
        WHEN error IS NULL THEN 'error must not be NULL'
        WHEN permanent AND retry_in IS NOT NULL THEN 'give retry_in or permanent, not both' END));
    -- A character has at most four bytes, so no step cuts off one that would have fitted.
    WHILE octet_length(_error) > 16384 LOOP
        _error := left(_error, -greatest((octet_length(_error) - 16384) / 4, 1));
    END LOOP;
    IF permanent THEN
        RETURN settle_or_refuse(id, token, 'bury', NULL, _error);
    END IF;
    RETURN settle_or_refuse(id, token, 'fail', coalesce(date_part('epoch', retry_in), (
        SELECT default_backoff(l.attempt) FROM held_lease(id, token) l)), _error);
END $$;

-- Public: gives a task back without spending an attempt. With no delay it keeps its place.
CREATE OR REPLACE FUNCTION release(id bigint, token bigint, delay interval DEFAULT NULL) RETURNS void
LANGUAGE plpgsql {entry} AS $$
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token), delay_problem('delay', delay)));
    PERFORM settle_or_refuse(id, token, 'release', date_part('epoch', delay), NULL);
END $$;

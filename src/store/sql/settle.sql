-- Ends locked tasks or messages as done, dead, cancelled or purged: keeps the outcome if that is
-- wanted, frees the dedup key, and tells those who wait.
CREATE OR REPLACE FUNCTION finish(_ids bigint[], _state text, _error text, _result bytea) RETURNS void
LANGUAGE plpgsql AS $$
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

-- Settles one claim of either kind. _action is ack, fail, bury (fail for good) or release.
-- The verdict is done, retry, dead, lost, or, without _wait, locked.
CREATE OR REPLACE FUNCTION settle_one(
    _id bigint, _token bigint, _action text, _delay float8, _error text, _result bytea, _wait boolean)
RETURNS text
LANGUAGE plpgsql AS $$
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

-- Settles many claims without waiting for any. A NULL action is an ack. Returns a verdict for each,
-- or NULL when all are done.
CREATE OR REPLACE FUNCTION settle(
    _ids bigint[], _tokens bigint[], _actions text[], _delays float8[], _errors text[], _results bytea[])
RETURNS text[]
LANGUAGE plpgsql AS $$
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

-- Public: acks a claim. A lost claim is an error, so that its transaction commits nothing.
CREATE OR REPLACE FUNCTION ack(id bigint, token bigint, result bytea DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF octet_length(result) > 67108864 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: result must be at most 67108864 bytes long';
    END IF;
    IF settle_one(id, token, 'ack', NULL, NULL, result, true) <> 'done' THEN
        RAISE 'pgwake: claim % was settled, cancelled or claimed again', id USING ERRCODE = 'PW001';
    END IF;
END $$;

-- Public: the same, with the result stored as UTF-8.
CREATE OR REPLACE FUNCTION ack(id bigint, token bigint, result text) RETURNS void
LANGUAGE sql
BEGIN ATOMIC SELECT ack(id, token, convert_to(result, 'UTF8')); END;

-- Extends leases to at least _seconds from now; NULL only checks. A renewed row moves to its lease's
-- end, so that claims need not step over it. The verdicts are done, lost, and locked for a lease
-- that is held but was not extended.
CREATE OR REPLACE FUNCTION renew(_ids bigint[], _tokens bigint[], _seconds float8[]) RETURNS text[]
LANGUAGE plpgsql AS $$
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

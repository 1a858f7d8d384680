-- Settling claims of either kind. An action is ack, fail, bury (fail for good) or release, and NULL means
-- ack. An outcome is done, retry, dead, lost, or locked if another transaction has the row.

-- Makes locked tasks wait for their next attempt. The arrays are parallel.
CREATE OR REPLACE FUNCTION requeue_tasks(_ids bigint[], _delays float8[], _released boolean[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _requeued record;
BEGIN
    WITH requeued AS (
        UPDATE work w
        SET token = NULL, lease_until = NULL, worker = NULL, started_at = NULL, first_due_at = NULL,
            attempt = w.attempt - r.released::integer,
            -- A task that is released with no delay keeps its place.
            due_at = CASE WHEN r.released AND r.delay = 0 THEN least(coalesce(w.first_due_at, w.due_at), _now)
                          ELSE _now + seconds(coalesce(r.delay, 0)) END
        FROM (SELECT (SELECT ctid FROM work WHERE id = c.id) AS place, delay, released
              FROM unnest(_ids, _delays, _released) c (id, delay, released) OFFSET 0) r
        WHERE w.ctid = r.place
        RETURNING w.id, w.queue, w.successor
    )
    SELECT count(notify(work_topic(queue, false))) AS notified, array_agg(id) FILTER (WHERE is_replaced(successor)) AS replaced
    INTO _requeued FROM requeued;
    IF _requeued.replaced IS NOT NULL THEN
        PERFORM finish_tasks(_requeued.replaced, 'cancelled', 'replaced', NULL);
    END IF;
END $$;

-- Settles claims without waiting for any, and returns their outcomes. The arrays are parallel.
CREATE OR REPLACE FUNCTION settle_claims(
    _ids bigint[], _tokens bigint[], _actions text[], _delays float8[], _errors text[], _results bytea[])
RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _claims settlement[];
    _all record;
    _claim record;
BEGIN
    _claims := ARRAY(
        SELECT ROW(c.id, w.place, w.queue, w.key, coalesce(w.members, ARRAY[c.id]), c.action, c.delay, c.error, c.result,
                   CASE WHEN w.queue IS NULL
                            THEN coalesce((SELECT 'locked' FROM work WHERE id = c.id AND token = c.token), 'lost')
                        WHEN w.revoked THEN 'lost'
                        WHEN w.successor IS NOT NULL AND NOT try_lock_successor(w.successor) THEN 'locked'
                        WHEN coalesce(c.action, 'ack') = 'ack' THEN 'done'
                        -- A batch of several messages kills none: they come back one at a time, to find the culprit.
                        WHEN cardinality(w.members) > 1 THEN 'retry'
                        WHEN c.action = 'bury' OR (c.action = 'fail' AND w.attempt >= w.max_attempts) THEN 'dead'
                        ELSE 'retry' END, w.slot_awaited)::settlement
        FROM unnest(_ids, _tokens, _actions, _delays, _errors, _results)
            WITH ORDINALITY c (id, token, action, delay, error, result, n)
        LEFT JOIN LATERAL (SELECT ctid AS place, queue, key, members, revoked, attempt, max_attempts, slot_awaited, successor
                           FROM work WHERE id = c.id AND token = c.token FOR UPDATE SKIP LOCKED) w ON true
        ORDER BY c.n);

    SELECT array_agg(outcome) AS outcomes, bool_or(key IS NOT NULL) AS has_keys,
           count(notify_consumers(queue)) FILTER (WHERE awaited) AS notified
    INTO _all FROM unnest(_claims);

    -- This comes first, while the rows are still in their places.
    IF 'done' = ANY (_all.outcomes) THEN
        PERFORM finish_tasks(array_agg(task_id), 'done', NULL, array_agg(result), array_agg(place))
        FROM (SELECT unnest(task_ids) AS task_id, result, CASE WHEN key IS NULL THEN place END AS place
              FROM unnest(_claims) WHERE outcome = 'done') done;
    END IF;

    IF _all.outcomes && '{retry, dead}' THEN
        PERFORM record_failures(array_agg(id), array_agg(error)) FROM unnest(_claims)
        WHERE outcome IN ('retry', 'dead') AND action <> 'release' HAVING count(*) > 0;

        PERFORM finish_tasks(array_agg(task_ids[1]), 'dead', NULL, NULL) FROM unnest(_claims)
        WHERE outcome = 'dead' HAVING count(*) > 0;

        PERFORM requeue_tasks(array_agg(id), array_agg(delay), array_agg(action = 'release')) FROM unnest(_claims)
        WHERE outcome = 'retry' AND key IS NULL HAVING count(*) > 0;

        PERFORM requeue_messages(task_ids, clock_timestamp() + seconds(coalesce(delay, 0)), action = 'release')
        FROM unnest(_claims) WHERE outcome = 'retry' AND key IS NOT NULL;
    END IF;

    IF _all.has_keys THEN
        FOR _claim IN SELECT queue, array_agg(key) AS keys FROM unnest(_claims) WHERE key IS NOT NULL GROUP BY queue LOOP
            PERFORM notify(work_topic(_claim.queue, true)) WHERE free_keys(_claim.queue, _claim.keys);
        END LOOP;
    END IF;
    RETURN _all.outcomes;
END $$;

-- Settles one claim. With _wait, it waits for a transaction that has the row locked.
CREATE OR REPLACE FUNCTION settle_one(
    _id bigint, _token bigint, _action text, _delay float8, _error text, _result bytea, _wait boolean)
RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} AS $$
DECLARE
    _ignored text := CASE WHEN NOT _wait THEN limit_lock_waits() END;
    _place tid;
    _needs_finish boolean;
    _successor bigint;
BEGIN
    IF _wait THEN
        SELECT ctid, needs_finish, successor INTO _place, _needs_finish, _successor
        FROM work WHERE id = _id AND token = _token FOR UPDATE;
        IF _successor IS NOT NULL THEN
            PERFORM FROM work WHERE id = _successor FOR UPDATE;
        END IF;
    ELSE
        SELECT ctid, needs_finish INTO _place, _needs_finish FROM work WHERE id = _id AND token = _token FOR UPDATE SKIP LOCKED;
    END IF;
    IF _action = 'ack' AND NOT _needs_finish AND can_log() THEN
        _ignored := delete_acked(ARRAY[_id], ARRAY[_token], ARRAY[_place]);
        RETURN 'done';
    END IF;
    RETURN (settle_claims(ARRAY[_id], ARRAY[_token], ARRAY[_action], ARRAY[_delay], ARRAY[_error], ARRAY[_result]))[1];
END $$;

-- Deletes and counts those of the acked tasks that are still in their places and leave nothing behind, and returns
-- their ids and tokens. For a role that may not count them it deletes none.
CREATE OR REPLACE FUNCTION delete_acked(_ids bigint[], _tokens bigint[], _places tid[], OUT ids bigint[], OUT tokens bigint[])
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _groups bigint[];
BEGIN
    IF NOT can_log() THEN
        RETURN;
    END IF;
    WITH deleted AS (
        DELETE FROM work
        -- IS TRUE makes the test a lookup in a hash table, where the planner would otherwise join.
        WHERE ctid = ANY (_places) AND NOT needs_finish
          AND ((ctid, id, token) IN (SELECT unnest(_places), unnest(_ids), unnest(_tokens))) IS TRUE
        RETURNING id, token, group_id, started_at, started_at - coalesce(first_due_at, due_at) AS wait, queue, job
    ), counted AS (
        INSERT INTO metric_log
        SELECT _now, date_part('epoch', sum(wait)), date_part('epoch', _now - started_at) * count(*), count(*), 0, 0, 0,
               width_bucket(wait, histogram_bounds()), width_bucket(_now - started_at, histogram_bounds()), queue, coalesce(job, '')
        FROM deleted GROUP BY queue, job, started_at, width_bucket(wait, histogram_bounds())
    )
    SELECT array_agg(id), array_agg(token), array_agg(group_id) FILTER (WHERE group_id IS NOT NULL)
    INTO ids, tokens, _groups FROM deleted;
    IF _groups IS NOT NULL THEN
        PERFORM leave_groups(_groups, NULL, 'done');
    END IF;
    IF should_check_log() THEN
        PERFORM fold_metrics('1 minute');
    END IF;
END $$;

-- Settles many claims without waiting for any. Returns an outcome for each, or NULL when all are done. _places has
-- the places that their claims returned, for acks only.
CREATE OR REPLACE FUNCTION settle(
    _ids bigint[], _tokens bigint[], _actions text[], _delays float8[], _errors text[], _results bytea[], _places tid[])
RETURNS text[]
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _deleted record;
    _deleted_ids bigint[];
    _deleted_tokens bigint[];
    _ignored text;
BEGIN
    IF _places IS NOT NULL THEN
        -- Locking the rows before deleting them would write each twice, so a lock is met with a short timeout.
        BEGIN
            _ignored := set_config('lock_timeout', '5ms', true);
            _deleted := delete_acked(_ids, _tokens, _places);
            _deleted_ids := _deleted.ids;
            _deleted_tokens := _deleted.tokens;
            _ignored := limit_lock_waits();
        EXCEPTION WHEN lock_not_available THEN
            _deleted_ids := NULL;
        END;
    END IF;
    IF cardinality(_deleted_ids) = cardinality(_ids) THEN
        RETURN NULL;
    ELSIF _deleted_ids IS NULL THEN
        RETURN settle_claims(_ids, _tokens, _actions, _delays, _errors, _results);
    END IF;

    -- The claims that were just deleted are gone, so settle_claims reports them as lost.
    RETURN ARRAY(
        SELECT CASE WHEN (id, token) IN (SELECT * FROM unnest(_deleted_ids, _deleted_tokens)) THEN 'done' ELSE outcome END
        FROM unnest(_ids, _tokens, settle_claims(_ids, _tokens, _actions, _delays, _errors, _results))
            WITH ORDINALITY c (id, token, outcome, n)
        ORDER BY n);
END $$;

-- Public: acks a claim. A lost claim is an error, so that its transaction commits nothing.
CREATE OR REPLACE FUNCTION ack(id bigint, token bigint, result bytea DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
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

-- Settling: ending a lease, and deciding what becomes of its task or batch.
--
-- An action is ack, fail, bury (fail for good), release, give back (release what never started) or lapse, and NULL means
-- ack. An outcome is done, retry, dead, replaced, lost, or locked if another transaction has the task.

CREATE TYPE settlement AS (
    id bigint, token bigint, members bigint[], queue text COLLATE "C", key text COLLATE "C", action text, due_at timestamptz, error text,
    result bytea, outcome text);

CREATE FUNCTION is_release(_action text) RETURNS boolean IMMUTABLE RETURN _action IN ('release', 'give back');

-- Records that the running attempts of locked tasks failed. _errors runs parallel to _ids, and a NULL error means that
-- the lease ran out. A task keeps its first failure and its latest 19.
CREATE FUNCTION record_failures(_ids bigint[], _errors text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _ignored text;
BEGIN
    WITH failed AS MATERIALIZED (
        SELECT w.*, CASE WHEN f.error IS NULL THEN w.lease_until ELSE _now END AS ended_at,
               coalesce(f.error, 'the lease ran out: its holder crashed, stalled or dropped it') AS error
        FROM unnest(_ids, _errors) f (id, error), LATERAL (
            SELECT id, queue, job, attempt, worker, due_at, started_at, lease_until FROM work WHERE id = f.id OFFSET 0) w
    ), recorded AS (
        INSERT INTO failure (task_id, attempt, worker, started_at, ended_at, error)
        SELECT id, attempt, worker, started_at, ended_at, error FROM failed
    ), dropped AS (
        DELETE FROM failure WHERE ctid = ANY (ARRAY(
            SELECT history[2] FROM failed, LATERAL (SELECT ARRAY(
                SELECT ctid FROM failure WHERE task_id = failed.id ORDER BY failure.id) AS history OFFSET 0) h
            WHERE cardinality(history) >= 20))
    )
    SELECT log_outcomes('failed', array_agg(queue), array_agg(job), array_agg(started_at - due_at), array_agg(ended_at - started_at))
    INTO _ignored FROM failed;
END $$;

-- Settles claims, and returns their outcomes. The arrays are parallel.
CREATE FUNCTION settle_claims(
    _ids bigint[], _tokens bigint[], _actions text[], _delays float8[], _errors text[], _results bytea[], _waits boolean)
RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[];
    _now timestamptz;
    _claims settlement[];
    _outcomes text[];
BEGIN
    -- Acks of tasks that have no key, no successor and no steps leave nothing to decide.
    IF _actions IS NULL AND NOT _waits AND cardinality(_ids) = (SELECT count(*) FROM (
        SELECT FROM work WHERE id = ANY (_ids) AND key IS NULL AND trail IS NULL
          AND ((id, token) IN (SELECT unnest(_ids), unnest(_tokens))) IS TRUE FOR UPDATE SKIP LOCKED) simple)
    THEN
        PERFORM end_tasks(_ids, 'done', _results => _results);
        RETURN array_fill('done'::text, ARRAY[cardinality(_ids)]);
    END IF;

    _locked := lock_tasks(_ids, _waits);
    _now := clock();
    _claims := ARRAY(
        SELECT ROW(g.id, g.token, l.members, l.queue, l.key, c.action,
                   -- A task that is released with no delay keeps its place.
                   CASE WHEN c.action = 'lapse' THEN l.lease_until WHEN s.resumes_at IS NOT NULL THEN s.resumes_at
                        WHEN NOT is_release(c.action) OR g.delay > 0 THEN _now + seconds(coalesce(g.delay, 0)) END,
                   g.error, CASE WHEN c.action = 'ack' THEN g.result END,
                   CASE WHEN l.members IS NULL THEN 'lost'
                        WHEN g.id NOT IN (SELECT unnest(_locked)) THEN 'locked'
                        WHEN c.action = 'ack' THEN 'done'
                        -- A replaced task must not die, or a retry would write it over its successor's work.
                        WHEN is_replaced(successor_of(l.trail)) THEN 'replaced'
                        -- A batch of several messages kills none: they come back one at a time, to find the culprit.
                        WHEN is_release(c.action) OR cardinality(l.members) > 1 THEN 'retry'
                        WHEN c.action = 'bury' OR l.attempt >= l.max_attempts THEN 'dead' ELSE 'retry' END)::settlement
        FROM unnest(_ids, _tokens, _actions, _delays, _errors, _results) WITH ORDINALITY g (id, token, action, delay, error, result, n)
        LEFT JOIN held_lease(g.id, g.token) l ON true,
        -- A claim that a step has told to suspend is released, whatever its holder made of that.
        LATERAL (SELECT CASE WHEN l.trail ? 'steps' AND g.action IS DISTINCT FROM 'lapse' THEN suspended_until(g.id, g.token, _now) END
                 OFFSET 0) s (resumes_at),
        LATERAL (SELECT CASE WHEN s.resumes_at IS NOT NULL THEN 'release' ELSE coalesce(g.action, 'ack') END) c (action)
        ORDER BY g.n);
    WITH freed AS (
        DELETE FROM key_lease WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM key_lease WHERE queue = c.queue AND key = c.key) FROM unnest(_claims) c
            WHERE key IS NOT NULL AND outcome IN ('done', 'retry', 'dead'))))
    SELECT array_agg(outcome) INTO _outcomes FROM unnest(_claims);

    IF _outcomes && '{retry, dead, replaced}' THEN
        PERFORM record_failures(array_agg(member), array_agg(error)) FROM unnest(_claims), unnest(members) member
        WHERE outcome IN ('retry', 'dead', 'replaced') AND NOT is_release(action) HAVING count(*) > 0;
        -- A tenant whose tasks are given back keeps its turn, or a slow one before it would starve it.
        PERFORM requeue_tasks(array_agg(member ORDER BY n), array_agg(due_at ORDER BY n), _refunds => is_release(action),
                              _keeps_turn => action = 'give back')
        FROM unnest(_claims), unnest(members) WITH ORDINALITY m (member, n) WHERE outcome = 'retry' GROUP BY action;
    END IF;
    PERFORM end_tasks(array_agg(id), outcome, _results => array_agg(result))
    FROM (SELECT unnest(members) AS id, result, outcome FROM unnest(_claims) WHERE outcome IN ('done', 'dead', 'replaced')) ended
    GROUP BY outcome;
    IF 'lost' = ANY (_outcomes) THEN
        PERFORM reopen_revoked_keys(array_agg(id), array_agg(token)) FROM unnest(_claims) WHERE outcome = 'lost';
    END IF;
    RETURN _outcomes;
END $$;

-- Takes back the leases of locked tasks, which have run out, as failed attempts. Returns the outcomes in no order.
CREATE FUNCTION settle_lapsed(_ids bigint[]) RETURNS text[] STRICT
RETURN (SELECT settle_claims(array_agg(id), array_agg(token), array_agg('lapse'::text), NULL, NULL, NULL, _waits => false)
        FROM work WHERE id = ANY (_ids));

-- Opens the keys that were shut for the holders of these cancelled batches, since those have now stopped.
CREATE FUNCTION reopen_revoked_keys(_ids bigint[], _tokens bigint[]) RETURNS void
BEGIN ATOMIC
    WITH reopened AS (
        DELETE FROM key_lease WHERE ctid = ANY (ARRAY(
            SELECT k.ctid FROM unnest(_ids, _tokens) c (id, token), LATERAL (
                SELECT ctid FROM key_lease WHERE revoked_id = c.id AND revoked_token = c.token FOR UPDATE SKIP LOCKED) k))
        RETURNING queue, key
    )
    SELECT advance_keys(array_agg(queue), array_agg(key)) FROM reopened;
END;

-- Deletes and counts those of the acked tasks that are still in their places and leave nothing behind, and returns the
-- positions of the others in _ids. With _has_results it leaves the members of groups, whose results must be stored.
CREATE FUNCTION delete_acked(_ids bigint[], _tokens bigint[], _places tid[], _has_results boolean, OUT rest bigint[])
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock();
    _ignored text;
BEGIN
    WITH acked AS (
        DELETE FROM work
        -- IS TRUE makes the test a lookup in a hash table, where the planner would otherwise join.
        WHERE ctid = ANY (_places) AND NOT needs_finish AND (group_id IS NULL OR NOT _has_results)
          AND ((id, token) IN (SELECT unnest(_ids), unnest(_tokens))) IS TRUE
        RETURNING id, token, group_id, started_at, started_at - due_at AS wait, queue, job
    ), sums AS (
        SELECT count(*) AS tasks, sum(wait) AS wait, width_bucket(wait, histogram_bounds()) AS bucket, _now - started_at AS run, queue, job,
               bool_or(group_id IS NOT NULL) AS has_groups
        FROM acked GROUP BY started_at, bucket, queue, job
    ), counted AS (
        -- This repeats log_outcomes, because a plain ack cannot afford a second statement.
        INSERT INTO metric_log
        SELECT _now, date_part('epoch', wait), date_part('epoch', run) * tasks, tasks, 0, 0, 0, bucket,
               width_bucket(run, histogram_bounds()), queue, coalesce(job, '')
        FROM sums
    )
    SELECT CASE WHEN sum(tasks) = cardinality(_ids) THEN '{}' ELSE ARRAY(
               SELECT n FROM unnest(_ids, _tokens) WITH ORDINALITY c (id, token, n)
               WHERE (id, token) NOT IN (SELECT id, token FROM acked)) END,
           CASE WHEN bool_or(has_groups) THEN leave_groups(ARRAY(SELECT group_id FROM acked WHERE group_id IS NOT NULL), 'done') END
    INTO rest, _ignored FROM sums;
    _ignored := keep_log_short();
END $$;

-- Settles many claims without waiting for any. _places has the places that their claims returned, for acks only. `outcomes` has
-- those of the claims at the positions `rest`, or of all if that is NULL. The others are done.
CREATE FUNCTION settle_many(
    _ids bigint[], _tokens bigint[], _actions text[], _delays float8[], _errors text[], _results bytea[], _places tid[],
    OUT rest bigint[], OUT outcomes text[])
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _acks bigint[] := _ids;
    _ignored text;
BEGIN
    -- Another claim's row may have moved into an ack's place, so the ids of those that are no acks are hidden.
    IF _actions IS NOT NULL THEN
        _acks := ARRAY(SELECT CASE WHEN place IS NULL THEN 0 ELSE id END FROM unnest(_ids, _places) c (id, place));
    END IF;
    -- Locking the rows before deleting them would write each twice, so a lock is met with a short timeout.
    BEGIN
        _ignored := set_config('lock_timeout', '5ms', true);
        rest := CASE WHEN _places IS NOT NULL THEN delete_acked(_acks, _tokens, _places, _results IS NOT NULL) END;
    EXCEPTION WHEN lock_not_available THEN NULL;
    END;
    _ignored := begin_own_transaction();
    IF rest IS NULL THEN
        outcomes := settle_claims(_ids, _tokens, _actions, _delays, _errors, _results, _waits => false);
    ELSIF rest <> '{}' THEN
        SELECT settle_claims(array_agg(_ids[n]), array_agg(_tokens[n]), array_agg(_actions[n]) FILTER (WHERE _actions IS NOT NULL),
                             array_agg(_delays[n]), array_agg(_errors[n]), array_agg(_results[n]), _waits => false)
        INTO outcomes FROM unnest(rest) n;
    END IF;
END $$;

-- Acks one claim, and returns the outcome. With _waits the transaction is the caller's.
CREATE FUNCTION ack_claim(_id bigint, _token bigint, _result bytea, _waits boolean) RETURNS text
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := CASE WHEN NOT _waits THEN begin_own_transaction() END;
    _place tid := (SELECT ctid FROM work WHERE id = _id AND token = _token AND NOT needs_finish FOR UPDATE SKIP LOCKED);
BEGIN
    IF _place IS NOT NULL AND delete_acked(ARRAY[_id], ARRAY[_token], ARRAY[_place], _result IS NOT NULL) = '{}' THEN
        RETURN 'done';
    END IF;
    RETURN (settle_claims(ARRAY[_id], ARRAY[_token], NULL, NULL, NULL, ARRAY[_result], _waits))[1];
END $$;

-- Settles a batch whose holder handled the messages before _culprit. Those are done, and the action applies to the
-- culprit alone. The messages after it were never tried, so they get their attempt back.
CREATE FUNCTION settle_batch_part(
    _id bigint, _token bigint, _culprit bigint, _action text, _delay float8, _error text, _result bytea)
RETURNS text
LANGUAGE plpgsql {entry} AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _is_locked boolean := lock_tasks(ARRAY[_id], false) <> '{}';
    _lease record;
    _at integer;
    _outcome text;
BEGIN
    SELECT * INTO _lease FROM held_lease(_id, _token);
    _at := array_position(_lease.members, _culprit);
    IF _at IS NULL THEN
        PERFORM reopen_revoked_keys(ARRAY[_id], ARRAY[_token]);
        RETURN 'lost';
    ELSIF NOT _is_locked THEN
        RETURN 'locked';
    END IF;
    UPDATE key_lease SET members = ARRAY[_culprit] WHERE queue = _lease.queue AND key = _lease.key;
    PERFORM end_tasks(_lease.members[:_at - 1], 'done', _results => array_fill(_result, ARRAY[_at - 1])) WHERE _at > 1;
    _outcome := (settle_claims(ARRAY[_culprit], ARRAY[_token], ARRAY[_action], ARRAY[_delay], ARRAY[_error], NULL, false))[1];
    PERFORM requeue_tasks(_lease.members[_at + 1:], NULL, _refunds => true);
    RETURN _outcome;
END $$;

CREATE FUNCTION refuse_lost_claim(_id bigint) RETURNS void
RETURN refuse(format('claim %s was settled, cancelled or claimed again', _id), 'PW001');

CREATE FUNCTION receipt_problem(_id bigint, _token bigint) RETURNS text IMMUTABLE
RETURN CASE WHEN _id IS NULL OR _token IS NULL THEN 'id and token must not be NULL' END;

-- Public: acks a claim. A lost claim is an error, so that its transaction commits nothing.
CREATE OR REPLACE FUNCTION ack(id bigint, token bigint, result bytea DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token),
                            CASE WHEN octet_length(result) > 67108864 THEN 'result must be at most 67108864 bytes long' END));
    PERFORM refuse_lost_claim(id) WHERE ack_claim(id, token, result, _waits => true) <> 'done';
END $$;

-- Public: the same, with the result stored as UTF-8.
CREATE OR REPLACE FUNCTION ack(id bigint, token bigint, result text) RETURNS void
RETURN ack(id, token, convert_to(result, 'UTF8'));

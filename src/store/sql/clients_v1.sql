-- The entry points of release 0.1.0 that have a successor. They call it, so that a 0.1.0 process follows
-- the same rules as any other. Their signatures must never change.

-- Returns the ids, negated where the dedup key was taken.
CREATE OR REPLACE FUNCTION enqueue_all(
    _queues text[], _keys text[], _payloads bytea[], _delays float8[], _run_ats timestamptz[],
    _priorities smallint[], _max_attempts integer[], _dedup_keys text[], _dedup_windows float8[],
    _keeps float8[], _rings boolean[], _wait boolean)
RETURNS bigint[]
LANGUAGE plpgsql SET search_path FROM CURRENT {insert_plans} AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN duplicate IS NULL THEN id ELSE -id END
        FROM enqueue_tasks(_queues, _payloads, _wait, _rings, _keys, _delays, _run_ats, _priorities, _max_attempts,
                           _dedup_keys, _dedup_windows, _keeps) added,
             unnest(added.ids, added.duplicates) WITH ORDINALITY t (id, duplicate, n)
        ORDER BY n);
END $$;

CREATE OR REPLACE FUNCTION claim(
    _queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _suspects boolean,
    _token bigint, _lease float8, _batch_count integer, _batch_bytes bigint, _with_stats boolean, _tidy boolean,
    INOUT after_priority smallint, INOUT after_due timestamptz, INOUT after_id bigint,
    OUT ids bigint[], OUT attempts integer[], OUT ready_for float8[], OUT payloads bytea[],
    OUT holders bigint[], OUT keys text[], OUT suspect bigint, OUT more integer, OUT next_in float8,
    OUT unsure boolean, OUT untidy boolean, OUT stats float8[], OUT seek_time float8)
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _result claim_result;
    _attempts jsonb;
    _nap float8 := 0.001;
    _durability constant text := current_setting('synchronous_commit');
BEGIN
    LOOP
        _result := claim_v2(_queue, _keyed, _wanted, _ahead, _ahead_bytes,
                            CASE WHEN _suspects THEN 'one' WHEN NOT _suspects THEN 'none' ELSE 'any' END,
                            _token, _lease, NULL, _batch_count, _batch_bytes, _with_stats, after_priority, after_due, after_id);
        -- 0.1.0 relies on the server to wait out a rival claim before it reports a queue empty.
        EXIT WHEN _result.ids IS NOT NULL OR NOT _result.contended OR _result.ready > 0 OR _nap > 0.02;
        PERFORM pg_sleep(_nap);
        _nap := _nap * 2;
        -- The empty poll turned this off, and the next one may make a claim that must last.
        PERFORM set_config('synchronous_commit', _durability, true);
    END LOOP;
    -- 0.1.0 has no maintenance thread, and asks for upkeep with a claim once a second. That comes after the
    -- claim, which must not wait for its locks while it has rows that other claims wait for.
    untidy := _tidy AND current_setting('transaction_read_only') = 'off' AND maintain(ARRAY[_queue]) IS NOT DISTINCT FROM 0;
    _attempts := jsonb_object(_result.detailed_ids::text[], _result.attempts::text[]);
    SELECT array_agg(id), array_agg(coalesce((_attempts ->> id::text)::integer, 1)),
           array_agg(date_part('epoch', _result.claimed_at - due_at)), array_agg(payload)
    INTO ids, attempts, ready_for, payloads
    FROM (SELECT * FROM unnest(_result.ids, _result.due_ats, _result.payloads) WITH ORDINALITY t (id, due_at, payload, n)
          ORDER BY array_position(_result.start_order, id), n) in_order;
    SELECT _result.last_priority, _result.last_due, _result.last_id, _result.holders, _result.keys, _result.poison_id,
           _result.ready, _result.next_in, _result.contended, _result.seek_time,
           CASE WHEN _result.backlog IS NOT NULL
                THEN ARRAY[_result.backlog, _result.backlog_age, _result.add_rate, _result.dispatch_rate] END
    INTO after_priority, after_due, after_id, holders, keys, suspect, more, next_in, unsure, seek_time, stats;
END $$;

CREATE OR REPLACE FUNCTION settle(
    _ids bigint[], _tokens bigint[], _actions text[], _delays float8[], _errors text[], _results bytea[])
RETURNS text[]
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    RETURN settle(_ids, _tokens, _actions, _delays, _errors, _results, ARRAY(
        SELECT (SELECT ctid FROM work WHERE id = c.id AND c.action IS NULL) FROM unnest(_ids, _actions) c (id, action)));
END $$;

CREATE OR REPLACE FUNCTION describe(_queue text, _keyed boolean) RETURNS float8[]
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (SELECT ARRAY[backlog, backlog_age, add_rate, dispatch_rate, running] FROM queue_stats(_queue, _keyed));
END $$;

CREATE OR REPLACE FUNCTION revive(_ids bigint[]) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN (retry_dead(_ids)).retried;
END $$;

CREATE OR REPLACE FUNCTION overview(
    _queue text, OUT stats float8[], OUT running bigint, OUT scheduled bigint, OUT dead bigint, OUT paused boolean)
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    SELECT ARRAY[q.backlog, q.backlog_age, q.add_rate, q.dispatch_rate], q.running, q.scheduled, q.dead, q.paused
    INTO stats, running, scheduled, dead, paused FROM queue_overview(ARRAY[_queue], false) q;
END $$;

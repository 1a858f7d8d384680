-- pg_dump of a schema in format 2, with a plain task and a keyed message in every state, a group, limits and a
-- stored schedule.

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

CREATE TYPE pgwake.allowance AS (
	weight integer,
	free integer,
	spare integer,
	cause text,
	until timestamp with time zone,
	spacing double precision,
	holders bigint[]
);

CREATE TYPE pgwake.claim_result AS (
	ids bigint[],
	due_ats timestamp with time zone[],
	payloads bytea[],
	jobs text[],
	tenants text[],
	detailed_ids bigint[],
	attempts integer[],
	max_attempts integer[],
	created_ats timestamp with time zone[],
	headers bytea[],
	expires_in double precision[],
	group_ids bigint[],
	after_groups bigint[],
	progress_counts bigint[],
	progress_notes text[],
	places tid[],
	last_priority smallint,
	last_due timestamp with time zone,
	last_id bigint,
	holders bigint[],
	keys text[],
	start_order bigint[],
	claimed_at timestamp with time zone,
	poison_id bigint,
	is_short boolean,
	ready integer,
	next_in double precision,
	contended boolean,
	limited boolean,
	slack double precision,
	run_time double precision,
	seek_time double precision,
	backlog bigint,
	backlog_age double precision,
	add_rate double precision,
	dispatch_rate double precision
);

CREATE TYPE pgwake.claim_state AS (
	queue text COLLATE pg_catalog."C",
	now timestamp with time zone,
	token bigint,
	lease_until timestamp with time zone,
	worker text,
	batch_count integer,
	batch_bytes bigint,
	poison_policy text,
	ahead_bytes bigint,
	wanted integer,
	room integer,
	bytes bigint,
	upkeep integer,
	picked tid[],
	picked_ids bigint[],
	poison_id bigint,
	last_priority smallint,
	last_due timestamp with time zone,
	last_id bigint,
	has_lapsed boolean
);

CREATE TYPE pgwake.failed_attempt AS (
	attempt integer,
	worker text,
	started_at timestamp with time zone,
	ended_at timestamp with time zone,
	error text
);

CREATE TYPE pgwake.found_key AS (
	key text COLLATE pg_catalog."C",
	priority smallint,
	due_at timestamp with time zone,
	id bigint,
	tenant text COLLATE pg_catalog."C"
);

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

CREATE TYPE pgwake.locked_tasks AS (
	places tid[],
	ids bigint[],
	bytes bigint,
	has_lapsed boolean,
	can_prefetch boolean,
	is_routine boolean,
	last_priority smallint,
	last_due timestamp with time zone
);

CREATE TYPE pgwake.new_task AS (
	id bigint,
	queue text COLLATE pg_catalog."C",
	key text COLLATE pg_catalog."C",
	payload bytea,
	due_at timestamp with time zone,
	priority smallint,
	max_attempts integer,
	dedup_key text COLLATE pg_catalog."C",
	dedup_window interval,
	keep interval,
	notify boolean,
	job text COLLATE pg_catalog."C",
	headers text[],
	tenant text COLLATE pg_catalog."C",
	start_by timestamp with time zone,
	replaces boolean,
	max_delay interval,
	group_id bigint,
	after_group bigint,
	created_at timestamp with time zone,
	require_success boolean
);

CREATE TYPE pgwake.part_count AS (
	queue text COLLATE pg_catalog."C",
	keyed boolean,
	part text COLLATE pg_catalog."C",
	priorities smallint[],
	waiting bigint,
	running bigint,
	blocked bigint,
	oldest timestamp with time zone,
	is_exact boolean,
	recount text
);

CREATE TYPE pgwake.poll_hint AS (
	ready integer,
	next_at timestamp with time zone,
	contended boolean,
	limited boolean,
	slack double precision
);

CREATE TYPE pgwake.queue_rules AS (
	queue text COLLATE pg_catalog."C",
	concurrency integer,
	rate_count integer,
	rate_period double precision,
	tenant_concurrency integer,
	tenant_rate_count integer,
	tenant_rate_period double precision,
	for_queue boolean,
	for_tenants boolean
);

CREATE TYPE pgwake.rate_slice AS (
	last_start timestamp with time zone,
	starts integer
);

CREATE TYPE pgwake.scan_range AS (
	hash bigint,
	top smallint,
	top_due timestamp with time zone,
	top_id bigint,
	resume smallint,
	resume_due timestamp with time zone,
	resume_id bigint
);

CREATE TYPE pgwake.settlement AS (
	id bigint,
	place tid,
	queue text COLLATE pg_catalog."C",
	key text COLLATE pg_catalog."C",
	task_ids bigint[],
	action text,
	delay double precision,
	error text,
	result bytea,
	outcome text,
	awaited boolean
);

CREATE TYPE pgwake.taken_key AS (
	row_id bigint,
	members bigint[],
	attempt integer,
	max_attempts integer,
	priority smallint,
	due_at timestamp with time zone,
	tenant text COLLATE pg_catalog."C"
);

CREATE TYPE pgwake.task_filter AS (
	queue text COLLATE pg_catalog."C",
	states text[],
	job text COLLATE pg_catalog."C",
	tenant text COLLATE pg_catalog."C",
	key text COLLATE pg_catalog."C",
	group_id bigint,
	error_text text,
	error_pattern text,
	since timestamp with time zone,
	until timestamp with time zone,
	newest_first boolean
);

CREATE TYPE pgwake.tenant_turn AS (
	tenant text COLLATE pg_catalog."C",
	due_at timestamp with time zone,
	id bigint,
	place tid,
	weight integer,
	cap integer
);

CREATE TYPE pgwake.tick_rule AS (
	every interval,
	zone text,
	fixed_time boolean,
	seconds integer[],
	minutes integer[],
	hours integer[],
	days integer[],
	months integer[],
	years integer[]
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
    BEGIN ATOMIC
 SELECT pgwake.ack(id, token, convert_to(result, 'UTF8'::name)) AS ack;
END;

CREATE FUNCTION pgwake.acquire_dedup_key(_queue text, _key text, _id bigint, _window interval) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _found dedup;
BEGIN
    LOOP
        INSERT INTO dedup (queue, dedup_key, id, window_end)
        VALUES (_queue, _key, _id, clock_timestamp() + coalesce(_window, '0'))
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN _id;
        END IF;
        -- The key may be freed before this reads it. The loop then tries again.
        SELECT * INTO _found FROM dedup WHERE queue = _queue AND dedup_key = _key;
        IF _found.finished AND _found.window_end <= clock_timestamp() THEN
            DELETE FROM dedup WHERE queue = _queue AND dedup_key = _key AND id = _found.id AND finished;
        ELSIF FOUND THEN
            RETURN _found.id;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.add_histograms(_sum bigint[], _other bigint[]) RETURNS bigint[]
    LANGUAGE plpgsql IMMUTABLE STRICT
    AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(_sum) + unnest(_other));
END $$;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE pgwake.metric_log (
    at timestamp with time zone NOT NULL,
    wait_seconds double precision,
    run_seconds double precision,
    done integer NOT NULL,
    failed integer NOT NULL,
    dead integer NOT NULL,
    expired integer NOT NULL,
    wait_bucket smallint,
    run_bucket smallint,
    queue text NOT NULL COLLATE pg_catalog."C",
    job text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000', vacuum_truncate=off);

ALTER TABLE ONLY pgwake.metric_log REPLICA IDENTITY FULL;

CREATE FUNCTION pgwake.add_job_counts(_entries pgwake.metric_log[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    WITH hours AS MATERIALIZED (
        SELECT queue, job, interval_start(at, 3600) AS hour, max(at) AS active_at, sum(done) AS done, sum(failed) AS failed,
               sum(dead) AS dead, sum(expired) AS expired, coalesce(sum(wait_seconds), 0) AS wait_seconds,
               coalesce(sum(run_seconds), 0) AS run_seconds, histogram(wait_bucket, done + failed) AS wait_histogram,
               histogram(run_bucket, done + failed) AS run_histogram,
               (SELECT true FROM job_total t WHERE t.queue = e.queue AND t.job = e.job) IS NOT NULL AS is_known
        FROM unnest(_entries) e GROUP BY 1, 2, 3
    ), named AS MATERIALIZED (
        -- A queue counts at most 100 job names apart, so that names which are made from data cannot fill the tables.
        SELECT *, CASE WHEN is_known OR (SELECT count(*) FROM job_total t WHERE t.queue = hours.queue)
                                        + dense_rank() OVER (PARTITION BY queue, is_known ORDER BY job) <= 100
                       THEN job ELSE '(other)' END AS name
        FROM hours
    ), by_hour AS (
        INSERT INTO job_hour AS t
        SELECT hour, sum(done), sum(failed), sum(dead), sum(expired), sum(wait_seconds), sum(run_seconds), queue, name,
               sum_histograms(wait_histogram), sum_histograms(run_histogram)
        FROM named GROUP BY queue, name, hour
        ON CONFLICT (queue, hour, job) DO UPDATE
        SET done = t.done + excluded.done, failed = t.failed + excluded.failed, dead = t.dead + excluded.dead,
            expired = t.expired + excluded.expired, wait_seconds = t.wait_seconds + excluded.wait_seconds,
            run_seconds = t.run_seconds + excluded.run_seconds,
            wait_histogram = add_histograms(t.wait_histogram, excluded.wait_histogram),
            run_histogram = add_histograms(t.run_histogram, excluded.run_histogram)
    )
    INSERT INTO job_total AS t
    SELECT max(active_at), sum(done), sum(failed), sum(dead), sum(expired), sum(wait_seconds), sum(run_seconds), queue, name,
           sum_histograms(wait_histogram), sum_histograms(run_histogram)
    FROM named GROUP BY queue, name
    ON CONFLICT (queue, job) DO UPDATE
    SET active_at = greatest(t.active_at, excluded.active_at),
        done = t.done + excluded.done, failed = t.failed + excluded.failed, dead = t.dead + excluded.dead,
        expired = t.expired + excluded.expired, wait_seconds = t.wait_seconds + excluded.wait_seconds,
        run_seconds = t.run_seconds + excluded.run_seconds,
        wait_histogram = add_histograms(t.wait_histogram, excluded.wait_histogram),
        run_histogram = add_histograms(t.run_histogram, excluded.run_histogram);
END $$;

CREATE FUNCTION pgwake.add_starts(_slices pgwake.rate_slice[], _starts integer, _period double precision, _now timestamp with time zone) RETURNS pgwake.rate_slice[]
    LANGUAGE plpgsql IMMUTABLE
    AS $$
DECLARE
    _first integer := 1;
    _last integer := cardinality(_slices);
    _newest rate_slice := _slices[_last];
BEGIN
    WHILE (_slices[_first]).last_start <= _now - rate_window(_period) LOOP
        _first := _first + 1;
    END LOOP;
    -- The comparison also merges after the clock was set back, which keeps the slices in order.
    IF floor(date_part('epoch', _newest.last_start) * 40 / _period) >= floor(date_part('epoch', _now) * 40 / _period) THEN
        RETURN _slices[_first:_last - 1] || ROW(greatest(_newest.last_start, _now), _newest.starts + _starts)::rate_slice;
    END IF;
    RETURN _slices[_first:_last] || ROW(_now, _starts)::rate_slice;
END $$;

CREATE FUNCTION pgwake.add_tasks(_tasks pgwake.new_task[], _wait boolean, OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    _has record;
    _task record;
    _new new_task[] := _tasks;
BEGIN
    SELECT bool_or(key IS NULL) AS plain, bool_or(key IS NOT NULL) AS keyed, bool_or(dedup_key IS NOT NULL) AS dedup_keys,
           bool_or(replaces) AS replacements, bool_or(coalesce(group_id, after_group) IS NOT NULL) AS groups,
           array_agg(id ORDER BY ordinality) AS ids
    INTO _has FROM unnest(_tasks) WITH ORDINALITY;
    ids := _has.ids;

    IF _has.dedup_keys THEN
        duplicates := array_fill(NULL::text, ARRAY[cardinality(ids)]);
        -- A key that an open transaction holds must not tie up one of the library's connections.
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        -- The keys are taken in order, so that two batches cannot deadlock.
        FOR _task IN
            SELECT id, queue, dedup_key, dedup_window, ordinality AS n FROM unnest(_tasks) WITH ORDINALITY
            WHERE dedup_key IS NOT NULL ORDER BY queue, dedup_key, n
        LOOP
            ids[_task.n] := acquire_dedup_key(_task.queue, _task.dedup_key, _task.id, _task.dedup_window);
            duplicates[_task.n] := CASE WHEN ids[_task.n] <> _task.id THEN 'kept' END;
        END LOOP;
        IF 'kept' = ANY (duplicates) THEN
            _new := ARRAY(SELECT task FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate) t
                          WHERE duplicate IS NULL);
        END IF;
        PERFORM limit_lock_waits() WHERE NOT _wait;
    END IF;

    -- This comes before the insert, so that a commit which the group refuses fails before it notifies.
    IF _has.groups THEN
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        PERFORM join_groups(array_agg(id), array_agg(group_id), array_agg(after_group), array_agg(require_success))
        FROM unnest(_new);
        PERFORM limit_lock_waits() WHERE NOT _wait;
    END IF;

    IF cardinality(_new) > 0 THEN
        PERFORM insert_tasks(_new, _has.plain, _has.keyed);
    END IF;

    -- Replacements come last, since the task that has the key may be one of this batch.
    IF _has.replacements THEN
        PERFORM set_config('lock_timeout', '50ms', true) WHERE NOT _wait;
        FOR _task IN
            SELECT task, n
            FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate, generate_subscripts(ids, 1) AS n) t
            WHERE duplicate IS NOT NULL AND (task).replaces ORDER BY (task).queue, (task).dedup_key, n
        LOOP
            ids[_task.n] := replace_task(_task.task);
            duplicates[_task.n] := CASE WHEN ids[_task.n] <> (_task.task).id THEN 'replaced' END;
        END LOOP;
        PERFORM limit_lock_waits() WHERE NOT _wait;
    END IF;
END $$;

CREATE UNLOGGED TABLE pgwake.group_change (
    xact xid8 DEFAULT pg_current_xact_id() NOT NULL,
    group_id bigint NOT NULL,
    added bigint DEFAULT 0 NOT NULL,
    followers bigint DEFAULT 0 NOT NULL,
    retried bigint DEFAULT 0 NOT NULL,
    done bigint DEFAULT 0 NOT NULL,
    dead bigint DEFAULT 0 NOT NULL,
    cancelled bigint DEFAULT 0 NOT NULL,
    expired bigint DEFAULT 0 NOT NULL,
    purged bigint DEFAULT 0 NOT NULL,
    may_add boolean DEFAULT false NOT NULL,
    cancels boolean DEFAULT false NOT NULL,
    waits_for bigint[],
    graph_version bigint
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000', vacuum_truncate=off);

CREATE FUNCTION pgwake.add_to_counter(_change pgwake.group_change, _slot integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE group_counter
    SET unfinished = unfinished + unfinished_delta(_change), done = done + _change.done,
        dead = dead + _change.dead - _change.retried, cancelled = cancelled + _change.cancelled,
        expired = expired + _change.expired, purged = purged + _change.purged
    WHERE group_id = _change.group_id AND slot = _slot;
END $$;

CREATE FUNCTION pgwake.add_to_histogram(_histogram bigint[], _bucket smallint, _count integer) RETURNS bigint[]
    LANGUAGE plpgsql IMMUTABLE STRICT
    AS $$
BEGIN
    _histogram[_bucket + 1] := _histogram[_bucket + 1] + _count;
    RETURN _histogram;
END $$;

CREATE FUNCTION pgwake.admit_each(_claim pgwake.claim_state, _places tid[]) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _task record;
BEGIN
    FOR _task IN
        SELECT p.place, w.id, w.successor, w.priority, w.due_at, w.token IS NOT NULL AS is_lapsed, octet_length(w.payload) AS bytes,
               w.token IS NOT NULL AND (w.attempt >= w.max_attempts OR is_replaced(w.successor)) AS is_exhausted,
               can_prefetch(w.token, w.attempt, w.max_attempts, w.start_by, _claim.lease_until) AS can_prefetch,
               is_poison_candidate(w.token, w.attempt, w.max_attempts) AS is_poison_candidate
        FROM unnest(_places) WITH ORDINALITY p (place, n) JOIN work w ON w.ctid = p.place ORDER BY p.n
    LOOP
        CONTINUE WHEN _task.successor IS NOT NULL AND NOT try_lock_successor(_task.successor);
        IF _task.is_exhausted THEN
            PERFORM finish_exhausted(w, _claim.now) FROM work w WHERE id = _task.id;
            _claim.room := 0;
        ELSIF NOT has_room_for(_claim, _task.bytes, _task.can_prefetch) THEN
            _claim.room := 0;
        END IF;
        EXIT WHEN _claim.room = 0;

        _claim.picked := _claim.picked || _task.place;
        _claim.picked_ids := _claim.picked_ids || _task.id;
        _claim.has_lapsed := _claim.has_lapsed OR _task.is_lapsed;
        _claim.wanted := _claim.wanted - 1;
        _claim.room := _claim.room - 1;
        _claim.bytes := _claim.bytes + _task.bytes;
        _claim.last_priority := _task.priority;
        _claim.last_due := _task.due_at;
        _claim.last_id := _task.id;
        IF _task.is_poison_candidate AND _claim.poison_policy = 'one' THEN
            _claim.poison_id := _task.id;
            _claim.room := 0;
            EXIT;
        END IF;
    END LOOP;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.admit_keys(_claim pgwake.claim_state, _found pgwake.found_key[]) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.admit_members(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _group task_group;
BEGIN
    -- Only close_group waits for this lock.
    PERFORM FROM task_group WHERE id = _id AND closed_at IS NULL FOR KEY SHARE;
    IF FOUND THEN
        RETURN false;
    END IF;
    SELECT * INTO _group FROM task_group WHERE id = _id;
    IF NOT FOUND THEN
        PERFORM refuse_unknown_group(_id);
    ELSIF _group.cancelled_at IS NOT NULL THEN
        PERFORM refuse_group(_id, 'was cancelled, so it takes no more members');
    ELSIF NOT EXISTS (SELECT FROM group_change WHERE xact = pg_current_xact_id() AND group_id = _id AND may_add)
        AND NOT may_have_running_member(_id)
    THEN
        PERFORM refuse_group(_id, 'is closed, so only a running member can add to it');
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.admit_tasks(_claim pgwake.claim_state, _locked pgwake.locked_tasks) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _count integer := cardinality(_locked.places);
    _bytes bigint := _claim.bytes + _locked.bytes;
BEGIN
    IF NOT _locked.is_routine OR _bytes > claim_bytes()
        OR (_count > _claim.wanted AND (NOT _locked.can_prefetch OR _bytes > _claim.ahead_bytes)) THEN
        RETURN admit_each(_claim, _locked.places);
    END IF;
    _claim.picked := _claim.picked || _locked.places;
    _claim.picked_ids := _claim.picked_ids || _locked.ids;
    _claim.has_lapsed := _claim.has_lapsed OR _locked.has_lapsed;
    _claim.wanted := _claim.wanted - _count;
    _claim.room := _claim.room - _count;
    _claim.bytes := _bytes;
    _claim.last_priority := _locked.last_priority;
    _claim.last_due := _locked.last_due;
    _claim.last_id := _locked.ids[_count];
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.admit_tenants_keys(INOUT claim pgwake.claim_state, _priority smallint, _keys text[], _due_ats timestamp with time zone[], _ids bigint[], _tenants text[], OUT moved text[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := claim.now;
    _queue text := claim.queue;
    _own found_key[];
    _strays found_key[];
    _no_room claim_state := claim;
BEGIN
    SELECT array_agg(entry ORDER BY n) FILTER (WHERE is_own), array_agg(entry ORDER BY n) FILTER (WHERE NOT is_own),
           array_agg((entry).key) FILTER (WHERE NOT is_own)
    INTO _own, _strays, moved
    FROM (SELECT DISTINCT ON (f.key) f.n, coalesce(head.tenant, f.tenant) = f.tenant AS is_own,
                 ROW(f.key, _priority, f.due_at, f.id, nullif(coalesce(head.tenant, f.tenant), ''))::found_key AS entry
          FROM unnest(_keys, _due_ats, _ids, _tenants) WITH ORDINALITY f (key, due_at, id, tenant, n)
          LEFT JOIN LATERAL (
              SELECT coalesce(m.tenant, '') AS tenant FROM message m
              WHERE m.queue = _queue AND m.key = f.key COLLATE "C" AND (m.start_by IS NULL OR m.start_by > _now)
              ORDER BY m.fresh, m.first_due_at, m.id LIMIT 1) head ON true
          ORDER BY f.key, f.n) first_of_key;
    IF _strays IS NOT NULL THEN
        _no_room.room := 0;
        claim.upkeep := (admit_keys(_no_room, _strays)).upkeep;
    END IF;
    IF _own IS NOT NULL THEN
        claim := admit_keys(claim, _own);
    END IF;
END $$;

CREATE FUNCTION pgwake.adopt_leases(_queue text, _tenant text) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _ids bigint[];
    _rules queue_rules;
BEGIN
    IF _tenant IS NULL THEN
        _ids := ARRAY(
            SELECT id FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IN (
                      queue_hash(_queue, false, false), queue_hash(_queue, false, true),
                      queue_hash(_queue, true, false), queue_hash(_queue, true, true))
              AND queue = _queue AND token IS NOT NULL);
    ELSE
        _ids := ARRAY(
            SELECT w.id
            FROM unnest(ARRAY[false, true]) kind,
                 priorities(start_scan(queue_hash(_queue, kind, true), '-infinity', NULL, NULL, NULL), NULL) p,
                 LATERAL (SELECT id FROM work
                          WHERE queue_hash(queue, keyed, true) = queue_hash(_queue, kind, true) AND queue = _queue
                            AND priority = p.priority AND tenant = _tenant AND token IS NOT NULL OFFSET 0) w);
    END IF;

    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    _rules := rules_of(_queue);
    INSERT INTO limit_usage AS u (queue, per_tenant, tenant, holders, forget_at)
    SELECT _queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''), s.ids, clock_timestamp() + interval '5 seconds'
    FROM (SELECT coalesce(tenant, '') AS tenant, array_agg(id) AS ids FROM work WHERE id = ANY (_ids) GROUP BY 1
          UNION ALL
          SELECT NULL, _ids WHERE _tenant IS NULL AND _ids <> '{}') s,
         scope_limits(_rules, s.tenant) l
    WHERE l.concurrency IS NOT NULL
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = ARRAY(SELECT DISTINCT unnest(u.holders || excluded.holders)), forget_at = greatest(u.forget_at, excluded.forget_at);
END $$;

CREATE FUNCTION pgwake.advance_schedule(_name text, _now timestamp with time zone, _most integer) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    _missed_before constant timestamptz := _now - interval '1 minute';
    _s record;
    _tick timestamptz;
    _count integer := 0;
BEGIN
    SELECT rule, missed, skip_while_unfinished, handled_until, ticked_at, last_task, skipped INTO _s
    FROM stored_schedule WHERE name = _name;
    IF _s.handled_until > _now + interval '1 minute' AND tick_after(_s.rule, _now) < _s.handled_until THEN
        -- The clock was set back, and waiting for it to catch up would leave out ticks.
        _s.handled_until := _now;
    END IF;
    _tick := tick_after(_s.rule, _s.handled_until);
    IF _tick < _missed_before AND _s.missed <> 'all' THEN
        _tick := latest_tick(_s.rule, _tick, _now);
        IF _tick < _missed_before AND _s.missed = 'skip' THEN
            _s.handled_until := _now;
            _tick := tick_after(_s.rule, _now);
        END IF;
    END IF;
    WHILE _tick <= _now AND _count < _most LOOP
        IF _s.skip_while_unfinished AND is_unfinished(_s.last_task) THEN
            _s.skipped := _s.skipped + 1;
        ELSE
            _s.last_task := enqueue_tick(_name, _tick);
            _s.ticked_at := _tick;
        END IF;
        _s.handled_until := _tick;
        _tick := tick_after(_s.rule, _tick);
        _count := _count + 1;
    END LOOP;
    UPDATE stored_schedule
    SET handled_until = _s.handled_until, next_tick = _tick, ticked_at = _s.ticked_at, last_task = _s.last_task,
        skipped = _s.skipped, last_error = NULL
    WHERE name = _name;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.allowance_of(_rules pgwake.queue_rules, _tenant text, _wanted integer, _room integer, _now timestamp with time zone, _saves boolean, _picked tid[] DEFAULT NULL::tid[]) RETURNS pgwake.allowance
    LANGUAGE plpgsql
    AS $$
DECLARE
    _scope record;
    _allowance allowance;
    _slice rate_slice;
    _used bigint := 0;
    _holders bigint[];
BEGIN
    SELECT l.*, coalesce(u.holders, '{}') AS holders, u.recounted, u.slices INTO _scope
    FROM scope_limits(_rules, _tenant) l LEFT JOIN limit_usage u
        ON u.queue = _rules.queue AND u.per_tenant = (_tenant IS NOT NULL) AND u.tenant = coalesce(_tenant, '');
    IF _scope.paused THEN
        RETURN ROW(_scope.weight, 0, 0, 'paused', NULL, NULL, NULL)::allowance;
    ELSIF _scope.held_until > _now THEN
        RETURN ROW(_scope.weight, 0, 0, 'hold', _scope.held_until, NULL, NULL)::allowance;
    END IF;
    _allowance := ROW(_scope.weight, 2147483647, 2147483647, NULL, NULL, NULL, NULL);

    IF _scope.rate_count IS NOT NULL THEN
        FOR _index IN REVERSE coalesce(cardinality(_scope.slices), 0)..1 LOOP
            _slice := _scope.slices[_index];
            EXIT WHEN _slice.last_start <= _now - rate_window(_scope.rate_period);
            _used := _used + _slice.starts;
            IF _used >= _scope.rate_count THEN
                RETURN ROW(_scope.weight, 0, 0, 'rate', _slice.last_start + rate_window(_scope.rate_period),
                           _scope.rate_period / _scope.rate_count, NULL)::allowance;
            END IF;
        END LOOP;
        _allowance.free := _scope.rate_count - _used;
        _allowance.spare := CASE WHEN _scope.rate_count < 2000 THEN 0 ELSE greatest(_scope.rate_count / 2 - _used, 0) END;
    END IF;

    IF _scope.concurrency IS NOT NULL THEN
        _holders := _scope.holders;
        _used := cardinality(_holders);
        -- The last condition keeps the list short under a limit that is never reached.
        IF _used > 0 AND (_used + _wanted >= _scope.concurrency OR (_room > _wanted AND _used + _room > _scope.concurrency / 2)
                          OR _used > 2 * _scope.recounted + 32) THEN
            _holders := recount_holders(_rules.queue, _tenant, _holders, _now, _saves, _picked);
            _used := cardinality(_holders);
        END IF;
        IF _used >= _scope.concurrency THEN
            RETURN ROW(_scope.weight, 0, 0, 'concurrency', NULL, NULL, _holders)::allowance;
        END IF;
        _allowance.free := least(_allowance.free, _scope.concurrency - _used);
        _allowance.spare := least(_allowance.spare, greatest(_scope.concurrency / 2 - _used, 0));
    END IF;
    RETURN _allowance;
END $$;

CREATE FUNCTION pgwake.apply_group_changes() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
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
    _changes group_change[];
    _change group_change;
    _has_edges boolean;
BEGIN
    -- The trigger fires for every row, and its first call deletes them all.
    IF NOT EXISTS (SELECT FROM group_change WHERE ctid = NEW.ctid) THEN
        RETURN NULL;
    END IF;
    WITH own AS (DELETE FROM group_change c WHERE xact = pg_current_xact_id() RETURNING c)
    SELECT array_agg(c), bool_or((c).waits_for IS NOT NULL) INTO _changes, _has_edges FROM own;
    IF _has_edges THEN
        PERFORM recheck_cycles(_changes);
    END IF;

    FOR _change IN
        SELECT NULL, group_id, sum(added), sum(followers), sum(retried), sum(done), sum(dead), sum(cancelled),
               sum(expired), sum(purged), NULL, bool_or(cancels)
        FROM unnest(_changes) GROUP BY group_id ORDER BY group_id
    LOOP
        IF _change.cancels OR NOT apply_to_one_counter(_change) THEN
            PERFORM apply_to_all_counters(_change);
        END IF;
        -- A cancel locks every counter, so it has either committed by now or will find these members.
        IF _change.added > 0 THEN
            PERFORM refuse_group(id, 'was cancelled, so it takes no more members')
            FROM task_group WHERE id = _change.group_id AND cancelled_at IS NOT NULL;
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.apply_to_all_counters(_change pgwake.group_change) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _id bigint := _change.group_id;
    _was_finished_at timestamptz;
    _finished_at timestamptz;
    _total bigint;
    _share bigint;
    _group task_group;
BEGIN
    SELECT sum(unfinished) + unfinished_delta(_change), max(finished_at) INTO _total, _was_finished_at
    FROM (SELECT unfinished, finished_at FROM group_counter WHERE group_id = _id ORDER BY slot FOR UPDATE) locked;
    -- The group is read after the locks are held, so that a close which committed meanwhile is seen.
    SELECT * INTO _group FROM task_group WHERE id = _id;
    IF NOT FOUND THEN
        -- A dead member may be retried after its group was cleaned up. It then counts for nothing.
        PERFORM refuse_group(_id, 'was cleaned up before this transaction committed')
        WHERE _change.added + _change.followers > 0;
        RETURN;
    ELSIF _was_finished_at IS NOT NULL AND _change.added > 0 THEN
        PERFORM refuse_group(_id, 'finished before this transaction committed, so it takes no more members');
    END IF;

    IF _total = 0 AND _group.closed_at IS NOT NULL THEN
        _finished_at := coalesce(_was_finished_at, clock_timestamp());
    END IF;
    -- A few members all go to the first counter, since smaller shares would run out at once.
    _share := CASE WHEN _total >= 64 THEN _total / 8 ELSE 0 END;
    PERFORM add_to_counter(_change, 0);
    UPDATE group_counter
    SET unfinished = CASE WHEN slot = 0 THEN _total - 7 * _share ELSE _share END, finished_at = _finished_at,
        upkeep_at = CASE WHEN slot = 0 THEN _finished_at + _group.keep END
    WHERE group_id = _id
      AND (slot = 0 OR unfinished <> _share OR finished_at IS DISTINCT FROM _finished_at OR _change.cancels);

    IF _finished_at IS NOT NULL THEN
        PERFORM notify('group:' || _id) WHERE _was_finished_at IS NULL;
        IF NOT release_followers(_id) THEN
            UPDATE group_counter SET upkeep_at = clock_timestamp() + interval '1 second' WHERE group_id = _id AND slot = 0;
            PERFORM notify('maintenance') WHERE _was_finished_at IS NULL;
        END IF;
    END IF;
END $$;

CREATE FUNCTION pgwake.apply_to_one_counter(_change pgwake.group_change) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _delta bigint := unfinished_delta(_change);
    -- Stricter transactions can use no counter that has changed since their snapshot, so they start from
    -- the end that the others reach last.
    _direction integer := CASE WHEN current_setting('transaction_isolation') = 'read committed' THEN 1 ELSE -1 END;
    _slot integer;
BEGIN
    -- Many new members are shared out at once, so that their acks find several counters to use.
    IF _delta >= 64 AND _direction = 1 THEN
        RETURN false;
    END IF;
    FOR _slot IN
        SELECT slot FROM group_counter
        WHERE group_id = _change.group_id AND finished_at IS NULL AND unfinished + _delta > 0 ORDER BY slot * _direction
    LOOP
        BEGIN
            PERFORM FROM group_counter
            WHERE group_id = _change.group_id AND slot = _slot AND finished_at IS NULL AND unfinished + _delta > 0
            FOR UPDATE SKIP LOCKED;
            IF FOUND THEN
                PERFORM add_to_counter(_change, _slot);
                RETURN true;
            END IF;
            -- A row that has just stopped matching is locked all the same. The rollback unlocks it, so
            -- that locking all eight in order cannot deadlock.
            RAISE serialization_failure;
        EXCEPTION WHEN serialization_failure THEN
            CONTINUE;
        END;
    END LOOP;
    RETURN false;
END $$;

CREATE FUNCTION pgwake.await_limits(_hint pgwake.poll_hint, _blocked pgwake.allowance[], _now timestamp with time zone) RETURNS pgwake.poll_hint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _scope allowance;
    _permit allowance;
    _holders bigint[];
    _slots record;
BEGIN
    FOREACH _scope IN ARRAY _blocked LOOP
        _hint.limited := true;
        _holders := _holders || _scope.holders;
        IF _scope.cause = 'hold' THEN
            _hint.next_at := least(_hint.next_at, _scope.until);
        ELSIF _scope.cause = 'rate' AND (_permit.until IS NULL OR _scope.until < _permit.until) THEN
            _permit := _scope;
        END IF;
    END LOOP;

    IF _holders IS NOT NULL THEN
        WITH leases AS MATERIALIZED (
            SELECT id, lease_until, slot_awaited IS TRUE AS awaited FROM work WHERE id = ANY (_holders) AND token IS NOT NULL
        ), marked AS (
            UPDATE work SET slot_awaited = true, needs_finish = true
            WHERE id = ANY (ARRAY(SELECT id FROM work WHERE id = ANY (ARRAY(SELECT id FROM leases WHERE NOT awaited))
                                    AND token IS NOT NULL FOR UPDATE SKIP LOCKED))
            RETURNING 1
        )
        SELECT count(*) < (SELECT count(DISTINCT id) FROM unnest(_holders) id) AS freed,
               min(lease_until) FILTER (WHERE lease_until > _now) AS first_end,
               count(*) FILTER (WHERE NOT awaited) > (SELECT count(*) FROM marked) OR min(lease_until) <= _now AS locked
        INTO _slots FROM leases;
        _hint.ready := greatest(_hint.ready, _slots.freed::integer);
        _hint.next_at := least(_hint.next_at, _slots.first_end);
        -- A lease whose row is locked may be ending with no notification.
        _hint.contended := _hint.contended OR _slots.locked IS TRUE;
    END IF;

    IF _permit.until <= coalesce(_hint.next_at, 'infinity') THEN
        _hint.slack := least(64 * _permit.spacing, 5, date_part('epoch', _hint.next_at - _permit.until));
        _hint.next_at := _permit.until;
    END IF;
    RETURN _hint;
END $$;

CREATE FUNCTION pgwake.begin_group_cancel(_id bigint) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _state text := (SELECT state FROM groups WHERE id = _id);
BEGIN
    PERFORM refuse_unknown_group(_id) WHERE _state IS NULL;
    IF _state = 'finished' THEN
        RETURN;
    END IF;
    UPDATE task_group SET closed_at = coalesce(closed_at, _now), cancelled_at = coalesce(cancelled_at, _now) WHERE id = _id;
    INSERT INTO group_change (group_id, cancels) VALUES (_id, true);
END $$;

CREATE FUNCTION pgwake.limit_lock_waits() RETURNS text
    LANGUAGE sql
    RETURN set_config('lock_timeout'::text, '2s'::text, true);

CREATE FUNCTION pgwake.begin_own_transaction() RETURNS text
    LANGUAGE sql
    RETURN (pgwake.limit_lock_waits() || set_config('pgwake.own_transaction'::text, 'on'::text, true));

CREATE FUNCTION pgwake.begin_tick(_name text, _tick timestamp with time zone, _skip boolean) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _schedule schedule;
BEGIN
    SELECT * INTO _schedule FROM schedule WHERE name = _name AND last_tick < _tick AND NOT stored FOR UPDATE;
    RETURN FOUND AND NOT _schedule.paused AND NOT (_skip AND is_unfinished(_schedule.last_task));
END $$;

CREATE FUNCTION pgwake.seconds(_seconds double precision) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN make_interval(secs => _seconds);

CREATE FUNCTION pgwake.bounded(_span interval) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN pgwake.seconds(float8larger(float8smaller(date_part('epoch'::text, _span), ('3155760000'::bigint)::double precision), ('-3155760000'::bigint)::double precision));

CREATE FUNCTION pgwake.busiest_tenants(_queue text, _limit integer) RETURNS TABLE(tenant text, backlog bigint, running bigint, cause text, per_tenant boolean, seconds double precision)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _exact constant integer := 10000;
    -- Each sample is about 300 pages.
    _task_percent float8 := least(100, 100 * 300 * 8192::float8 / greatest(pg_relation_size('work'), 1));
    _message_percent float8 := least(100, 100 * 300 * 8192::float8 / greatest(pg_relation_size('message'), 1));
BEGIN
    RETURN QUERY
    WITH first_tasks AS MATERIALIZED (
        SELECT w.tenant, state_of(w.due_at, w.lease_until) AS state FROM work w
        WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(_queue, false, true) AND w.queue = _queue
        ORDER BY w.priority DESC, w.due_at LIMIT _exact + 1
    ), first_messages AS MATERIALIZED (
        SELECT m.tenant, state_of(m.due_at, CASE WHEN m.attempt > 0 THEN message_lease(m.queue, m.key, m.id) END) AS state
        FROM message m WHERE m.queue = _queue AND m.due_at > '-infinity'
        ORDER BY m.priority DESC, m.due_at LIMIT _exact + 1
    ), seen (tenant, keyed, state, counted, estimated) AS (
        SELECT t.tenant, false, t.state, 1, 0::float8 FROM first_tasks t
        UNION ALL
        SELECT m.tenant, true, m.state, 1, 0 FROM first_messages m
        UNION ALL
        SELECT w.tenant, false, state_of(w.due_at, w.lease_until), 0, 100 / _task_percent
        FROM work w TABLESAMPLE SYSTEM (_task_percent)
        WHERE (SELECT count(*) FROM first_tasks) > _exact AND w.queue = _queue AND NOT w.keyed
        UNION ALL
        SELECT m.tenant, true, state_of(m.due_at, CASE WHEN m.attempt > 0 THEN message_lease(m.queue, m.key, m.id) END),
               0, 100 / _message_percent
        FROM message m TABLESAMPLE SYSTEM (_message_percent)
        WHERE (SELECT count(*) FROM first_messages) > _exact AND m.queue = _queue
    ), busiest AS MATERIALIZED (
        SELECT c.tenant, coalesce(sum(c.tasks) FILTER (WHERE c.state = 'ready'), 0)::bigint AS backlog,
               coalesce(sum(c.tasks) FILTER (WHERE c.state = 'running'), 0)::bigint AS running
        FROM (SELECT s.tenant, s.state, greatest(sum(s.counted), sum(s.estimated)) AS tasks FROM seen s
              WHERE s.tenant IS NOT NULL AND s.state <> 'scheduled' GROUP BY s.tenant, s.keyed, s.state) c
        GROUP BY c.tenant ORDER BY sum(c.tasks) DESC, c.tenant LIMIT _limit
    )
    SELECT readable(b.tenant), b.backlog, b.running, h.* FROM busiest b, held_back(_queue, b.tenant) h
    ORDER BY b.backlog + b.running DESC, b.tenant;
END $$;

CREATE FUNCTION pgwake.can_batch(_attempt integer, _max_attempts integer) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_attempt = 0) AND (_max_attempts > 1));

CREATE FUNCTION pgwake.can_log() RETURNS boolean
    LANGUAGE sql STABLE
    RETURN has_table_privilege(('pgwake.metric_log'::regclass)::oid, 'INSERT'::text);

CREATE FUNCTION pgwake.can_prefetch(_token bigint, _attempt integer, _max_attempts integer, _start_by timestamp with time zone, _lease_until timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_attempt + 1) < _max_attempts) AND ((_token IS NULL) OR (_attempt < 2)) AND ((_start_by IS NULL) OR (_start_by > _lease_until)));

CREATE FUNCTION pgwake.can_write(VARIADIC _tables regclass[]) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN current_setting('transaction_read_only') = 'off' AND (
        SELECT bool_and(has_table_privilege(name, privilege))
        FROM unnest(_tables) name, unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege);
END $$;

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
    IF _wait THEN
        SELECT token INTO _task FROM work WHERE id = _id AND NOT keyed FOR UPDATE;
    ELSE
        SELECT token INTO _task FROM work WHERE id = _id AND NOT keyed FOR UPDATE SKIP LOCKED;
    END IF;
    IF FOUND THEN
        PERFORM finish_tasks(ARRAY[_id], 'cancelled', NULL, NULL);
        PERFORM notify('revoked') WHERE _task.token IS NOT NULL;
        RETURN 'done';
    END IF;

    SELECT queue, key INTO _task FROM message WHERE id = _id;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND NOT keyed), 'lost');
    ELSIF NOT lock_key(_task.queue, _task.key, _wait) THEN
        RETURN 'locked';
    ELSIF NOT EXISTS (SELECT FROM message WHERE id = _id) THEN
        -- Locking the key may have created its row, which this removes again.
        PERFORM remove_messages(_task.queue, _task.key, '{}', 'cancelled', NULL);
        RETURN 'lost';
    END IF;
    PERFORM remove_messages(_task.queue, _task.key, ARRAY[_id], 'cancelled', NULL);
    RETURN 'done';
END $$;

CREATE FUNCTION pgwake.cancel(id bigint) RETURNS boolean
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    RETURN (pgwake.cancel_one(id, true) = 'done'::text);

CREATE FUNCTION pgwake.cancel_expired(_limit integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ids bigint[];
    _lapsed bigint[];
    _key record;
    _messages integer := 0;
BEGIN
    SELECT array_agg(id), array_agg(id) FILTER (WHERE token IS NOT NULL) INTO _ids, _lapsed
    FROM (SELECT id, token FROM work WHERE start_by <= _now AND (lease_until IS NULL OR lease_until <= _now)
            AND (successor IS NULL OR try_lock_successor(successor))
          ORDER BY start_by LIMIT _limit FOR UPDATE SKIP LOCKED) expired;
    PERFORM record_failures(_lapsed, NULL) WHERE _lapsed IS NOT NULL;
    PERFORM finish_tasks(_ids, 'cancelled', 'expired', NULL) WHERE _ids IS NOT NULL;

    FOR _key IN
        SELECT queue, key, array_agg(id) AS ids
        FROM (SELECT queue, key, id FROM message
              WHERE start_by <= _now AND (attempt = 0 OR (message_lease(queue, key, id) > _now) IS NOT TRUE)
              ORDER BY start_by LIMIT _limit) expired
        GROUP BY queue, key
    LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        -- A claim that began before the expiry may have taken some of them since they were read.
        PERFORM remove_messages(_key.queue, _key.key, ARRAY(
            SELECT id FROM unnest(_key.ids) id WHERE (message_lease(_key.queue, _key.key, id) > _now) IS NOT TRUE),
            'cancelled', 'expired');
        _messages := _messages + cardinality(_key.ids);
    END LOOP;
    RETURN greatest(cardinality(_ids), _messages) = _limit;
END $$;

CREATE FUNCTION pgwake.cancel_members(_ids bigint[]) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '200ms'
    AS $$
DECLARE
    _tasks record;
    _key record;
    _messages bigint[];
    _count bigint;
BEGIN
    SELECT array_agg(id) AS ids, count(*) AS tasks, bool_or(token IS NOT NULL) AS any_running INTO _tasks
    FROM (SELECT id, token FROM work WHERE id = ANY (_ids) AND NOT keyed FOR UPDATE) locked;
    PERFORM finish_tasks(_tasks.ids, 'cancelled', NULL, NULL) WHERE _tasks.tasks > 0;
    PERFORM notify('revoked') WHERE _tasks.any_running;
    _count := _tasks.tasks;

    FOR _key IN
        SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key ORDER BY queue, key
    LOOP
        PERFORM lock_key(_key.queue, _key.key, true);
        _messages := ARRAY(SELECT id FROM message WHERE id = ANY (_key.ids));
        PERFORM remove_messages(_key.queue, _key.key, _messages, 'cancelled', NULL);
        _count := _count + cardinality(_messages);
    END LOOP;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.cancel_tasks(_ids bigint[], _states text[]) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _cancelled bigint[];
    _any_claimed boolean;
    _count bigint;
    _key record;
BEGIN
    SELECT array_agg(id), bool_or(token IS NOT NULL), count(*) INTO _cancelled, _any_claimed, _count
    FROM (SELECT id, token FROM work WHERE id = ANY (_ids) AND NOT keyed AND state_of(due_at, lease_until) = ANY (_states)
          FOR UPDATE SKIP LOCKED) locked;
    PERFORM finish_tasks(_cancelled, 'cancelled', NULL, NULL) WHERE _count > 0;
    PERFORM notify('revoked') WHERE _any_claimed;

    FOR _key IN SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        _cancelled := ARRAY(
            SELECT id FROM message WHERE id = ANY (_key.ids) AND state_of(due_at, message_lease(queue, key, id)) = ANY (_states));
        PERFORM remove_messages(_key.queue, _key.key, _cancelled, 'cancelled', NULL);
        _count := _count + cardinality(_cancelled);
    END LOOP;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.charge_limits(_rules pgwake.queue_rules, _ids bigint[], _tenants text[], _holders bigint[], _now timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    -- A batch is one lease, which its key's row carries.
    IF _holders IS NOT NULL THEN
        SELECT array_agg(id), array_agg(tenant) INTO _ids, _tenants FROM work WHERE id = ANY (_holders);
    END IF;
    INSERT INTO limit_usage AS u (queue, per_tenant, tenant, holders, slices, forget_at)
    SELECT _rules.queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''),
           CASE WHEN l.concurrency IS NULL THEN '{}' ELSE s.ids END,
           CASE WHEN l.rate_count IS NULL THEN '{}' ELSE add_starts(coalesce((
               SELECT slices FROM limit_usage
               WHERE queue = _rules.queue AND per_tenant = (s.tenant IS NOT NULL) AND tenant = coalesce(s.tenant, '')), '{}'),
               cardinality(s.ids), l.rate_period, _now) END,
           -- Rounding keeps the indexed time the same for a while, so that most updates write no index entry.
           date_bin('5 seconds', _now + rate_window(coalesce(l.rate_period, 0)) + interval '6 seconds', 'epoch')
    FROM (SELECT NULL::text COLLATE "C" AS tenant, _ids AS ids WHERE _rules.for_queue
          UNION ALL
          SELECT coalesce(tenant, '') COLLATE "C", array_agg(id)
          FROM (SELECT unnest(_ids) AS id, unnest(_tenants) AS tenant WHERE _rules.for_tenants) leased GROUP BY 1) s,
         LATERAL (SELECT * FROM scope_limits(_rules, s.tenant) OFFSET 0) l
    WHERE num_nonnulls(l.concurrency, l.rate_count) > 0
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = u.holders || excluded.holders, slices = excluded.slices, forget_at = excluded.forget_at;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.check_cycle(_id bigint, _waits_for bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _culprit bigint;
BEGIN
    WITH RECURSIVE waiting (id) AS (
        SELECT _id
        UNION
        SELECT f.member_of FROM waiting w, LATERAL (
            SELECT member_of FROM group_follower WHERE group_id = w.id AND member_of IS NOT NULL OFFSET 0) f
    )
    SELECT id INTO _culprit FROM waiting WHERE id = ANY (_waits_for) LIMIT 1;
    IF FOUND THEN
        PERFORM refuse_group(_id, format(
            'cannot have a member that follows group %s: that would be a cycle, which never finishes', _culprit));
    END IF;
END $$;

CREATE FUNCTION pgwake.choose_batch(_claim pgwake.claim_state, _key text, OUT members bigint[], OUT bytes bigint, OUT attempt integer, OUT max_attempts integer, OUT start_by timestamp with time zone) RETURNS record
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.claim(_queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _suspects boolean, _token bigint, _lease double precision, _batch_count integer, _batch_bytes bigint, _with_stats boolean, _tidy boolean, INOUT after_priority smallint, INOUT after_due timestamp with time zone, INOUT after_id bigint, OUT ids bigint[], OUT attempts integer[], OUT ready_for double precision[], OUT payloads bytea[], OUT holders bigint[], OUT keys text[], OUT suspect bigint, OUT more integer, OUT next_in double precision, OUT unsure boolean, OUT untidy boolean, OUT stats double precision[], OUT seek_time double precision) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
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

CREATE FUNCTION pgwake.claim_allowance(_rules pgwake.queue_rules, _has_tenants boolean, _wanted integer, _room integer, _now timestamp with time zone, _saves boolean) RETURNS pgwake.allowance
    LANGUAGE plpgsql
    AS $$
DECLARE
    _queue allowance := CASE WHEN _rules.for_queue THEN allowance_of(_rules, NULL, _wanted, _room, _now, _saves)
                             ELSE ROW(1, 2147483647, 2147483647, NULL, NULL, NULL, NULL)::allowance END;
    _tenant allowance;
BEGIN
    IF _has_tenants OR NOT _rules.for_tenants OR _queue.free = 0 THEN
        RETURN _queue;
    END IF;
    _tenant := allowance_of(_rules, '', _wanted, _room, _now, _saves);
    _tenant.free := least(_tenant.free, _queue.free);
    _tenant.spare := least(_tenant.spare, _queue.spare);
    RETURN _tenant;
END $$;

CREATE FUNCTION pgwake.claim_bytes() RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN 4194304;

CREATE FUNCTION pgwake.claim_short(_queue text, _token bigint, _lease double precision, _worker text, _with_stats boolean) RETURNS pgwake.claim_result
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    -- Both locks come before the snapshots that they guard.
    _ignored text := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    _contended boolean := is_committing(lock_id('committing', work_topic(_queue, false)));
    _now timestamptz := clock_timestamp();
    _hash bigint := queue_hash(_queue, false, false);
    _head record;
    _result claim_result;
BEGIN
    -- The first 100 rows have every ready task and the next due time if there are no more, or if they reach
    -- the future tasks of the lowest priority.
    SELECT (count(*) < 100 OR bool_or(due_at > _now AND priority = (
                SELECT priority FROM work WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash
                ORDER BY priority, due_at DESC LIMIT 1)))
           AND count(*) FILTER (WHERE free_at <= _now) <= 1
           AND NOT _contended AND current_setting('transaction_read_only') = 'off'
           AND NOT EXISTS (SELECT FROM queue WHERE name = _queue AND (
                paused OR num_nonnulls(concurrency, rate_count, tenant_concurrency, tenant_rate_count) > 0))
           AND NOT EXISTS (SELECT FROM limit_override WHERE queue = _queue)
           AND (SELECT true FROM work WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, true)
                ORDER BY priority, due_at DESC LIMIT 1) IS NULL AS is_short,
           min(place) FILTER (WHERE free_at <= _now) AS place,
           min(free_at) FILTER (WHERE free_at > _now AND free_at < 'infinity') AS next_at,
           clock_timestamp() AS ended
    INTO _head
    FROM (SELECT ctid AS place, priority, due_at, greatest(due_at, lease_until) AS free_at FROM work
          WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash AND queue = _queue
          ORDER BY priority DESC, due_at LIMIT 100) first_rows;
    IF NOT _head.is_short THEN
        RETURN NULL;
    END IF;

    IF _head.place IS NOT NULL THEN
        UPDATE work
        SET token = _token, lease_until = _now + seconds(_lease), worker = _worker, started_at = _now,
            attempt = attempt + 1, first_due_at = NULL
        WHERE ctid = (SELECT ctid FROM work
                      WHERE ctid = _head.place AND queue = _queue AND due_at <= _now AND token IS NULL AND successor IS NULL
                        AND is_claimable(NULL, start_by, _now)
                      FOR UPDATE SKIP LOCKED)
        RETURNING ARRAY[id], ARRAY[due_at], ARRAY[payload], ARRAY[job], NULL::text[], ARRAY[id], ARRAY[attempt],
                  ARRAY[max_attempts], ARRAY[created_at], ARRAY[array_send(headers)], ARRAY[date_part('epoch', start_by - _now)],
                  ARRAY[group_id], ARRAY[after_group], ARRAY[progress_count], ARRAY[progress_note],
                  CASE WHEN NOT needs_finish THEN ARRAY[ctid] END, priority, due_at, id
        INTO _result;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
        _head.next_at := least(_head.next_at, _now + seconds(_lease));
        _ignored := count_claims(_queue, false, _now, 1, _result.last_due);
        IF _with_stats THEN
            _result := with_stats(_result, _queue, false, true);
        END IF;
    END IF;
    _result.is_short := true;
    _result.claimed_at := _now;
    _result.seek_time := date_part('epoch', _head.ended - _now);
    _result.next_in := date_part('epoch', _head.next_at - clock_timestamp());
    -- As in claim_v2, a crash may forget a plain claim.
    _ignored := set_config('synchronous_commit', 'off', true);
    RETURN _result;
END $$;

CREATE FUNCTION pgwake.claim_v2(_queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _poison_policy text, _token bigint, _lease double precision, _worker text, _batch_count integer, _batch_bytes bigint, _with_stats boolean, _resume smallint, _resume_due timestamp with time zone, _resume_id bigint) RETURNS pgwake.claim_result
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _claim claim_state := ROW(_queue, _now, _token, _now + seconds(_lease), _worker, _batch_count, _batch_bytes,
                              _poison_policy, _ahead_bytes, _wanted, _wanted + _ahead, 0, 0, NULL, NULL, NULL, NULL, NULL,
                              NULL, false);
    _committing bigint := lock_id('committing', work_topic(_queue, _keyed));
    _hint poll_hint := ROW(0, NULL, false, false, NULL);
    _queue_has record;
    _rules queue_rules;
    _is_serial boolean;
    _allowance allowance;
    _free integer := 2147483647;
    _must_last boolean := _keyed;
    _range scan_range;
    _began timestamptz;
    _seek_time interval;
    _ended timestamptz;
    _result claim_result;
    _next record;
    _ignored text;
BEGIN
    -- A poll that finds nothing writes nothing, so it would take a demoted server for an empty queue.
    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the server is read-only';
    END IF;
    -- Both locks come before the snapshots that they guard. A pause waits for the first. The second is
    -- tested twice, because another claim that is testing it holds it for a moment too.
    IF _claim.room > 0 THEN
        _ignored := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    END IF;
    _hint.contended := is_committing(_committing) AND is_committing(_committing);

    -- Tenants are sought from the end of their range, as its start is where dead rows gather.
    SELECT coalesce(q.paused, false) AS pause,
           q.paused IS NOT TRUE AND (num_nonnulls(q.concurrency, q.rate_count, q.tenant_concurrency, q.tenant_rate_count) > 0
                                     OR EXISTS (SELECT FROM limit_override WHERE queue = _queue)) AS limits,
           q.paused IS NOT TRUE AND (
               SELECT true FROM work WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, _keyed, true)
               ORDER BY priority, due_at DESC LIMIT 1) IS NOT NULL AS tenants
    INTO _queue_has FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue;

    _is_serial := _claim.room > 0 AND (_queue_has.limits OR _queue_has.tenants);
    IF _is_serial THEN
        _ignored := pg_advisory_xact_lock(lock_id('claim', _queue));
        _now := clock_timestamp();
        _claim.now := _now;
        _claim.lease_until := _now + seconds(_lease);
    END IF;
    IF _queue_has.limits THEN
        _rules := rules_of(_queue);
        _allowance := claim_allowance(_rules, _queue_has.tenants, _claim.wanted, _claim.room, _now, _is_serial);
        _free := _allowance.free;
        _claim.wanted := least(_claim.wanted, _free);
        _claim.room := greatest(_claim.wanted, least(_claim.room, _allowance.spare));
    END IF;

    _began := clock_timestamp();
    IF NOT _queue_has.pause AND NOT _queue_has.tenants AND _free > 0 THEN
        _range := start_scan(queue_hash(_queue, _keyed, false), _now, _resume, _resume_due, _resume_id);
    END IF;
    _seek_time := clock_timestamp() - _began;

    IF _queue_has.tenants THEN
        _claim := pick_fairly(_claim, _rules, _keyed);
    ELSIF _range.top IS NOT NULL AND _claim.room > 0 THEN
        _claim := CASE WHEN _keyed THEN pick_keys(_claim, _range) ELSE pick_tasks(_claim, _range) END;
    END IF;
    IF cardinality(_claim.picked) > 0 THEN
        _result := CASE WHEN _keyed THEN lease_keys(_claim) ELSE lease_tasks(_claim) END;
        _result.poison_id := _claim.poison_id;
        _result.last_priority := _claim.last_priority;
        _result.last_due := _claim.last_due;
        _result.last_id := _claim.last_id;
        _ignored := count_claims(_queue, _keyed, _now, cardinality(_result.ids), _claim.last_due);
        IF _queue_has.limits THEN
            _must_last := charge_limits(_rules, _result.ids, _result.tenants, _result.holders, _now) OR _must_last;
            _free := _free - cardinality(_claim.picked);
            IF _free = 0 THEN
                _allowance := claim_allowance(_rules, _queue_has.tenants, 0, 0, _now, false);
                _free := _allowance.free;
            END IF;
        END IF;
        -- The commit waits until a large reply has been read, so a frozen client would keep the lock for ever.
        IF _is_serial AND _claim.bytes + 100 * cardinality(_result.ids) > 16384 THEN
            _ignored := set_config('tcp_user_timeout', '5000', true);
        END IF;
    END IF;

    IF _free = 0 THEN
        -- An enqueue that is committing matters only if it may be for a tenant that is not at its limit.
        _hint.contended := _hint.contended AND _rules.for_tenants;
        _hint := await_limits(_hint, ARRAY[_allowance], _now);
    ELSIF _queue_has.tenants THEN
        _hint := hint_fairly(_hint, _claim, _rules, _keyed);
    ELSIF _range.top IS NOT NULL THEN
        _hint.ready := CASE WHEN _claim.room = 0 THEN least(count_ready(_queue, rest_of(_range, _claim), _now), _free) ELSE 0 END;
        IF _hint.ready = 0 THEN
            _next := next_due(_queue, _range, _now);
            _hint.next_at := _next.next_at;
            _hint.contended := _hint.contended OR _next.passed_over;
        END IF;
    END IF;

    IF _with_stats AND _result.ids IS NOT NULL THEN
        -- A claim that has emptied a plain queue knows its backlog, and counting would delay every first pickup.
        _result := with_stats(_result, _queue, _keyed, _hint.ready = 0 AND NOT (_keyed OR _is_serial OR _hint.contended));
    END IF;
    _ended := clock_timestamp();
    _result.claimed_at := _now;
    _result.run_time := date_part('epoch', _ended - _now);
    _result.ready := _hint.ready;
    _result.next_in := date_part('epoch', _hint.next_at - _ended);
    _result.contended := _hint.contended;
    _result.limited := _hint.limited;
    _result.slack := _hint.slack;
    _result.seek_time := date_part('epoch', _seek_time);

    -- A crash may forget a plain claim: its token is then worthless, and the task runs again. A key's
    -- claim must last, or the key could have two holders, and so must one that counts against a limit.
    IF NOT _must_last OR _result.ids IS NULL THEN
        _ignored := set_config('synchronous_commit', 'off', true);
    END IF;
    RETURN _result;
END $$;

CREATE FUNCTION pgwake.close_group(id bigint) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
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
    _id bigint := id;
BEGIN
    PERFORM FROM task_group g WHERE g.id = _id AND closed_at IS NULL FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM refuse_unknown_group(_id) WHERE NOT EXISTS (SELECT FROM task_group g WHERE g.id = _id);
        RETURN false;
    END IF;
    UPDATE task_group g SET closed_at = clock_timestamp() WHERE g.id = _id;
    PERFORM defer_group_changes();
    INSERT INTO group_change (group_id) VALUES (_id);
    RETURN true;
END $$;

CREATE FUNCTION pgwake.count_claims(_queue text, _keyed boolean, _now timestamp with time zone, _tasks integer, _newest_due timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO dispatch AS d (second, queue, keyed, backend, tasks, newest_due)
    VALUES (floor(date_part('epoch', _now)), _queue, _keyed, pg_backend_pid(), _tasks, _newest_due)
    ON CONFLICT (second, queue, keyed, backend) DO UPDATE
    SET tasks = d.tasks + excluded.tasks, newest_due = greatest(d.newest_due, excluded.newest_due);
END $$;

CREATE FUNCTION pgwake.count_heads(_queues text[], _kinds boolean[], _parts text[], _now timestamp with time zone) RETURNS pgwake.part_count[]
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(q.queue, q.keyed, q.part, q.priorities, c.waiting, c.running, c.blocked, c.oldest, c.is_exact,
                   CASE WHEN c.is_busy THEN 'running' END)::part_count
        FROM (SELECT queue, keyed, part, priorities
              FROM (SELECT queue, keyed, ARRAY(SELECT * FROM used_priorities(queue, keyed) LIMIT many_priorities()) AS priorities
                    FROM unnest(_queues) queue, unnest(_kinds) keyed OFFSET 0) kinds, unnest(array_remove(_parts, 'dead')) part
              UNION ALL
              SELECT queue, false, 'dead', '{0}' FROM unnest(_queues) queue WHERE 'dead' = ANY (_parts) OFFSET 0) q,
        LATERAL (
            SELECT sum(total - running - blocked) AS waiting, sum(running) AS running, sum(blocked) AS blocked,
                   min(oldest) AS oldest, max(total) < 20 AND cardinality(q.priorities) < many_priorities() AS is_exact,
                   bool_or(total = 20 AND running >= 10) AS is_busy
            FROM unnest(q.priorities) priority, (VALUES (false), (true)) tenants (has_tenant), LATERAL (
                SELECT count(*) AS total, count(*) FILTER (WHERE is_running) AS running,
                       count(*) FILTER (WHERE is_blocked AND NOT is_running) AS blocked,
                       min(due_at) FILTER (WHERE NOT is_running AND NOT is_blocked) AS oldest
                FROM (SELECT * FROM part_rows(q.queue, q.keyed, q.part, priority, has_tenant, _now) LIMIT 20) head) level) c
        WHERE c.waiting + c.running + c.blocked > 0 OR NOT c.is_exact);
END $$;

CREATE FUNCTION pgwake.count_leases(_queue text, _keyed boolean, _now timestamp with time zone) RETURNS TABLE(tasks bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT sum(CASE WHEN keyed THEN cardinality(members) ELSE 1 END) FILTER (WHERE keyed = _keyed AND lease_until > _now)
    FROM ((SELECT keyed, members, lease_until FROM work
           WHERE queue = _queue AND first_due_at IS NOT NULL AND due_at < 'infinity'
           ORDER BY priority DESC, first_due_at LIMIT 1000)
          UNION ALL
          SELECT head.* FROM (VALUES (false), (true)) tenants (has_tenant), LATERAL (
              SELECT keyed, members, CASE WHEN first_due_at IS NULL THEN lease_until END FROM work
              WHERE _keyed AND queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, true, has_tenant) AND queue = _queue
              ORDER BY priority DESC, due_at LIMIT 100) head) leases
$$;

CREATE FUNCTION pgwake.count_parts(_queues text[], _kinds boolean[], _parts text[], _now timestamp with time zone, _pages integer, _shared boolean) RETURNS pgwake.part_count[]
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _counts part_count[] := count_heads(_queues, _kinds, _parts, _now);
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(_counts) WHERE NOT is_exact) THEN
        RETURN _counts;
    ELSIF _shared THEN
        RETURN recount_parts(estimate_parts(_counts, _now, _pages), _now, 5000);
    END IF;
    RETURN estimate_parts(recount_parts(_counts, _now, NULL), _now, _pages);
END $$;

CREATE FUNCTION pgwake.count_ready(_queue text, _range pgwake.scan_range, _now timestamp with time zone) RETURNS integer
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM priorities(_range, _now) p, LATERAL (
            SELECT FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
              AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
              AND is_claimable(lease_until, start_by, _now)
            ORDER BY due_at, id LIMIT 16) level
        LIMIT 16) ready);
END $$;

CREATE FUNCTION pgwake.create_groups(_new_groups bigint[], _group_names text[], _group_keeps double precision[], _groups_closed boolean[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    INSERT INTO task_group (id, name, keep, created_at, closed_at)
    SELECT id, name, coalesce(seconds(keep), '7 days'), _now, CASE WHEN closed THEN _now END
    FROM unnest(_new_groups, _group_names, _group_keeps, _groups_closed) g (id, name, keep, closed);
    INSERT INTO group_counter (group_id, slot) SELECT id, slot FROM unnest(_new_groups) id, generate_series(0, 7) slot;
    PERFORM defer_group_changes();
    INSERT INTO group_change (group_id, may_add)
    SELECT id, true FROM unnest(_new_groups, _groups_closed) g (id, closed) WHERE closed;
END $$;

CREATE FUNCTION pgwake.cron_time_on(_rule pgwake.tick_rule, _day date, _from timestamp without time zone) RETURNS timestamp without time zone
    LANGUAGE plpgsql IMMUTABLE
    AS $$
DECLARE
    _earliest float8 := date_part('epoch', _from - _day);
    _hour integer;
    _minute integer;
    _second integer;
BEGIN
    FOREACH _hour IN ARRAY _rule.hours LOOP
        CONTINUE WHEN (_hour + 1) * 3600 <= _earliest;
        FOREACH _minute IN ARRAY _rule.minutes LOOP
            CONTINUE WHEN _hour * 3600 + (_minute + 1) * 60 <= _earliest;
            FOREACH _second IN ARRAY _rule.seconds LOOP
                IF _hour * 3600 + _minute * 60 + _second >= _earliest THEN
                    RETURN _day + make_time(_hour, _minute, _second);
                END IF;
            END LOOP;
        END LOOP;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.cron_wall_time(_rule pgwake.tick_rule, _from timestamp without time zone) RETURNS timestamp without time zone
    LANGUAGE plpgsql IMMUTABLE
    AS $$
DECLARE
    _day date := _from::date;
    _first date;
    _next_month date;
    _days integer;
    _found timestamp;
BEGIN
    -- The client's cron library searches no further either.
    WHILE _day < '5000-01-01' LOOP
        _first := _day - (date_part('day', _day)::integer - 1);
        _next_month := _first + interval '1 month';
        IF date_part('year', _day)::integer <> ALL (_rule.years) THEN
            _next_month := (SELECT make_date(min(y), 1, 1) FROM unnest(_rule.years) y WHERE y > date_part('year', _day));
        ELSIF date_part('month', _day)::integer = ANY (_rule.months) THEN
            -- Which days match, even with L, W or #, depends only on the month's length and first weekday.
            _days := _rule.days[(_next_month - _first - 28) * 7 + date_part('dow', _first)::integer + 1];
            WHILE _day < _next_month LOOP
                IF _days & (1 << (_day - _first)) <> 0 THEN
                    _found := cron_time_on(_rule, _day, _from);
                    IF _found IS NOT NULL THEN
                        RETURN _found;
                    END IF;
                END IF;
                _day := _day + 1;
            END LOOP;
        END IF;
        _day := _next_month;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.declare_schedule(_name text, _cron text, _zone text, _every interval, _missed text, _skip boolean, _next timestamp with time zone, _seen timestamp with time zone, _start timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    INSERT INTO schedule AS s (name, last_tick, cron, zone, every, missed, skip_while_unfinished, next_tick)
    VALUES (_name, _start, _cron, _zone, _every, _missed, _skip, _next)
    ON CONFLICT (name) DO UPDATE
    SET last_tick = _start, cron = _cron, zone = _zone, every = _every, missed = _missed,
        skip_while_unfinished = _skip, next_tick = _next
    WHERE s.last_tick = _seen AND NOT s.stored;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.defer_group_changes() RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    SET CONSTRAINTS apply_group_changes DEFERRED;
END $$;

CREATE FUNCTION pgwake.delete_acked(_ids bigint[], _tokens bigint[], _places tid[], OUT ids bigint[], OUT tokens bigint[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.delete_heartbeat(_id bigint) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    IF can_write('heartbeat') THEN
        DELETE FROM heartbeat WHERE id = _id;
    END IF;
END $$;

CREATE FUNCTION pgwake.delete_markers(_queue text, _keys text[]) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    _deleted integer;
BEGIN
    DELETE FROM work WHERE ctid = ANY (ARRAY(
        SELECT marker.ctid FROM unnest(_keys) k (key), LATERAL (
            SELECT ctid FROM work WHERE queue = _queue AND key = k.key AND ticket > 0
            ORDER BY ticket LIMIT 10000 FOR UPDATE SKIP LOCKED) marker));
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    RETURN _deleted;
END $$;

CREATE FUNCTION pgwake.delete_outdated(_queues text[], _limit integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _more boolean;
BEGIN
    WITH outcomes AS (
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE expires_at <= _now ORDER BY expires_at LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    ), dead_tasks AS (
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT old.ctid FROM queue q, LATERAL (
                SELECT ctid FROM finished WHERE queue = q.name AND state = 'dead' AND finished_at <= _now - q.keep_dead
                ORDER BY finished_at LIMIT _limit FOR UPDATE SKIP LOCKED) old
            WHERE q.name = ANY (_queues) AND q.keep_dead IS NOT NULL LIMIT _limit))
        RETURNING 1
    ), dedup_keys AS (
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dedup WHERE finished AND window_end <= _now
            ORDER BY window_end LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    ), claim_counts AS (
        DELETE FROM dispatch WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dispatch WHERE second < date_part('epoch', _now)::bigint - 40
            ORDER BY second LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT _limit IN ((SELECT count(*) FROM outcomes), (SELECT count(*) FROM dead_tasks),
                      (SELECT count(*) FROM dedup_keys), (SELECT count(*) FROM claim_counts))
    INTO _more;
    RETURN _more;
END $$;

CREATE FUNCTION pgwake.describe(_queue text, _keyed boolean) RETURNS double precision[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    RETURN (SELECT ARRAY[backlog, backlog_age, add_rate, dispatch_rate, running] FROM queue_stats(_queue, _keyed));
END $$;

CREATE FUNCTION pgwake.due_rows(_queue text, _keyed boolean, _priority smallint, _tenant text, _since timestamp with time zone, _now timestamp with time zone) RETURNS TABLE(lease_until timestamp with time zone, start_by timestamp with time zone)
    LANGUAGE sql STABLE
    AS $$
    SELECT lease_until, start_by FROM work
    WHERE _tenant <> '' AND queue_hash(queue, keyed, true) = queue_hash(_queue, _keyed, true) AND queue = _queue
      AND priority = _priority AND tenant = _tenant AND due_at BETWEEN _since AND _now
    UNION ALL
    SELECT lease_until, start_by FROM work
    WHERE _tenant = '' AND queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, _keyed, false) AND queue = _queue
      AND priority = _priority AND due_at BETWEEN _since AND _now
$$;

CREATE FUNCTION pgwake.due_unless_follower(_due_at timestamp with time zone, _after_group bigint) RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (_after_group IS NULL) THEN _due_at ELSE 'infinity'::timestamp with time zone END;

CREATE FUNCTION pgwake.end_tick(_name text, _cron text, _zone text, _every interval, _missed text, _skip boolean, _next timestamp with time zone, _tick timestamp with time zone, _queue text, _task bigint) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    UPDATE schedule
    SET last_tick = _tick, cron = _cron, zone = _zone, every = _every, missed = _missed,
        skip_while_unfinished = _skip, next_tick = _next, queue = _queue,
        ticked_at = CASE WHEN _task IS NULL THEN ticked_at ELSE _tick END,
        last_task = coalesce(_task, last_task),
        skipped = skipped + (_task IS NULL AND NOT paused)::integer
    WHERE name = _name AND last_tick < _tick AND NOT stored;
END $$;

CREATE FUNCTION pgwake.enqueue(queue text, payload bytea, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true, job text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, tenant text DEFAULT NULL::text, on_duplicate text DEFAULT 'keep'::text, max_delay interval DEFAULT NULL::interval, expires_in interval DEFAULT NULL::interval, expires_at timestamp with time zone DEFAULT NULL::timestamp with time zone, group_id bigint DEFAULT NULL::bigint, after_group bigint DEFAULT NULL::bigint, require_success boolean DEFAULT false) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _replaces boolean := coalesce(lower(trim(on_duplicate)) = 'replace', false);
    _problem text := coalesce(
        name_problem('queue', coalesce(queue, '')), name_problem('key', key), name_problem('dedup_key', dedup_key),
        name_problem('job', job), name_problem('tenant', tenant),
        CASE
            WHEN payload IS NULL THEN 'payload must not be NULL'
            WHEN octet_length(payload) > 67108864 THEN 'payload must be at most 67108864 bytes long'
            WHEN priority NOT BETWEEN -32768 AND 32767 THEN 'priority must be between -32768 and 32767'
            WHEN max_attempts < 1 THEN 'max_attempts must be at least 1'
            WHEN delay IS NOT NULL AND run_at IS NOT NULL THEN 'give delay or run_at, not both'
            WHEN run_at > '9999-12-30 00:00+00' THEN 'run_at must be before the year 10000'
            WHEN dedup_window IS NOT NULL AND dedup_key IS NULL THEN 'dedup_window needs a dedup_key'
            WHEN keep <= '0' THEN 'keep must be longer than zero'
            WHEN expires_in IS NOT NULL AND expires_at IS NOT NULL THEN 'give expires_in or expires_at, not both'
            WHEN expires_at > '9999-12-30 00:00+00' THEN 'expires_at must be before the year 10000'
            WHEN lower(trim(on_duplicate)) NOT IN ('keep', 'replace') THEN 'on_duplicate must be ''keep'' or ''replace'''
            WHEN max_delay IS NOT NULL AND NOT _replaces THEN 'max_delay needs on_duplicate => ''replace'''
            WHEN max_delay < '0' THEN 'max_delay must not be negative'
            WHEN require_success AND after_group IS NULL THEN 'require_success needs an after_group'
            WHEN _replaces AND dedup_key IS NULL THEN 'on_duplicate => ''replace'' needs a dedup_key'
            WHEN _replaces AND num_nonnulls(key, dedup_window, group_id, after_group) > 0
                THEN 'on_duplicate => ''replace'' cannot be combined with key, dedup_window, group_id or after_group'
        END);
BEGIN
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    RETURN (add_tasks(ARRAY[ROW(
        nextval('task_id'), queue, key, payload, greatest(_now, _now + bounded(delay), run_at),
        coalesce(priority, 0), coalesce(max_attempts, 10), dedup_key, bounded(dedup_window), bounded(keep),
        notify IS NOT FALSE, job, CASE WHEN headers IS NOT NULL THEN header_pairs(headers) END, tenant,
        CASE WHEN expires_at IS NULL THEN _now + bounded(expires_in) ELSE greatest(expires_at, 'epoch') END,
        _replaces, bounded(max_delay), group_id, after_group, _now, require_success)::new_task], true)).ids[1];
END $$;

CREATE FUNCTION pgwake.enqueue(queue text, payload text, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true, job text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, tenant text DEFAULT NULL::text, on_duplicate text DEFAULT 'keep'::text, max_delay interval DEFAULT NULL::interval, expires_in interval DEFAULT NULL::interval, expires_at timestamp with time zone DEFAULT NULL::timestamp with time zone, group_id bigint DEFAULT NULL::bigint, after_group bigint DEFAULT NULL::bigint, require_success boolean DEFAULT false) RETURNS bigint
    LANGUAGE sql
    RETURN pgwake.enqueue(queue, convert_to(payload, 'UTF8'::name), key, delay, run_at, priority, max_attempts, dedup_key, dedup_window, keep, notify, job, headers, tenant, on_duplicate, max_delay, expires_in, expires_at, group_id, after_group, require_success);

CREATE FUNCTION pgwake.enqueue_all(_queues text[], _keys text[], _payloads bytea[], _delays double precision[], _run_ats timestamp with time zone[], _priorities smallint[], _max_attempts integer[], _dedup_keys text[], _dedup_windows double precision[], _keeps double precision[], _rings boolean[], _wait boolean) RETURNS bigint[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN duplicate IS NULL THEN id ELSE -id END
        FROM enqueue_tasks(_queues, _payloads, _wait, _rings, _keys, _delays, _run_ats, _priorities, _max_attempts,
                           _dedup_keys, _dedup_windows, _keeps) added,
             unnest(added.ids, added.duplicates) WITH ORDINALITY t (id, duplicate, n)
        ORDER BY n);
END $$;

CREATE FUNCTION pgwake.enqueue_plain(_queue text, _payloads bytea[], _wait boolean, _jobs text[] DEFAULT NULL::text[], OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ignored text := CASE WHEN NOT _wait THEN begin_own_transaction() END;
    _first bigint := nextval('task_id');
BEGIN
    -- The ids are drawn beforehand, because RETURNING would need a grant that producers lack.
    ids := ARRAY[_first];
    IF cardinality(_payloads) > 1 THEN
        ids := ids || ARRAY(SELECT nextval('task_id') FROM generate_series(2, cardinality(_payloads)));
    END IF;
    INSERT INTO work (id, queue, keyed, payload, job, due_at, created_at, priority, max_attempts, rings, needs_finish)
    SELECT id, _queue, false, payload, job, _now, _now, 0, 10, id = _first, false
    FROM (SELECT unnest(ids) AS id, unnest(_payloads) AS payload, unnest(_jobs) AS job) t;
END $$;

CREATE FUNCTION pgwake.enqueue_tasks(_queues text[], _payloads bytea[], _wait boolean, _notify boolean[] DEFAULT NULL::boolean[], _keys text[] DEFAULT NULL::text[], _delays double precision[] DEFAULT NULL::double precision[], _run_ats timestamp with time zone[] DEFAULT NULL::timestamp with time zone[], _priorities smallint[] DEFAULT NULL::smallint[], _max_attempts integer[] DEFAULT NULL::integer[], _dedup_keys text[] DEFAULT NULL::text[], _dedup_windows double precision[] DEFAULT NULL::double precision[], _keeps double precision[] DEFAULT NULL::double precision[], _jobs text[] DEFAULT NULL::text[], _headers text[] DEFAULT NULL::text[], _tenants text[] DEFAULT NULL::text[], _expires_in double precision[] DEFAULT NULL::double precision[], _expires_at timestamp with time zone[] DEFAULT NULL::timestamp with time zone[], _replaces boolean[] DEFAULT NULL::boolean[], _max_delays double precision[] DEFAULT NULL::double precision[], _group_ids bigint[] DEFAULT NULL::bigint[], _after_groups bigint[] DEFAULT NULL::bigint[], _require_success boolean[] DEFAULT NULL::boolean[], _new_groups bigint[] DEFAULT NULL::bigint[], _group_names text[] DEFAULT NULL::text[], _group_keeps double precision[] DEFAULT NULL::double precision[], _groups_closed boolean[] DEFAULT NULL::boolean[], OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _queue text := _queues[1];
    _ignored text := CASE WHEN NOT _wait THEN begin_own_transaction() END;
    _added record;
BEGIN
    IF _new_groups IS NOT NULL THEN
        PERFORM create_groups(_new_groups, _group_names, _group_keeps, _groups_closed);
    END IF;
    _added := add_tasks(ARRAY(
        SELECT ROW(nextval('task_id'), coalesce(queue, _queue), key, payload,
                   greatest(_now, _now + seconds(delay), run_at), coalesce(priority, 0), coalesce(max_attempts, 10),
                   dedup_key, seconds(dedup_window), seconds(keep), notify IS TRUE, job, headers::text[], tenant,
                   coalesce(expires_at, _now + seconds(expires_in)), replaces IS TRUE, seconds(max_delay),
                   group_id, after_group, _now, require_success)::new_task
        FROM (SELECT unnest(_queues) AS queue, unnest(_payloads) AS payload, unnest(_notify) AS notify,
                     unnest(_keys) AS key, unnest(_delays) AS delay, unnest(_run_ats) AS run_at,
                     unnest(_priorities) AS priority, unnest(_max_attempts) AS max_attempts,
                     unnest(_dedup_keys) AS dedup_key, unnest(_dedup_windows) AS dedup_window, unnest(_keeps) AS keep,
                     unnest(_jobs) AS job, unnest(_headers) AS headers, unnest(_tenants) AS tenant,
                     unnest(_expires_in) AS expires_in, unnest(_expires_at) AS expires_at,
                     unnest(_replaces) AS replaces, unnest(_max_delays) AS max_delay,
                     unnest(_group_ids) AS group_id, unnest(_after_groups) AS after_group,
                     unnest(_require_success) AS require_success) t), _wait);
    ids := _added.ids;
    duplicates := _added.duplicates;
END $$;

CREATE FUNCTION pgwake.enqueue_tick(_name text, _tick timestamp with time zone) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _task record;
BEGIN
    SELECT s.queue, s.key, s.payload, o.* INTO _task
    FROM stored_schedule s, jsonb_to_record(s.options) o (
        delay float8, priority integer, max_attempts integer, dedup_key text, dedup_window float8, keep float8,
        notify boolean, job text, headers text[], tenant text, on_duplicate text, max_delay float8, expires_in float8)
    WHERE s.name = _name;
    RETURN enqueue(
        _task.queue, _task.payload, key => _task.key, delay => seconds(_task.delay), priority => _task.priority,
        max_attempts => _task.max_attempts, dedup_key => _task.dedup_key,
        dedup_window => seconds(_task.dedup_window), keep => seconds(_task.keep), notify => _task.notify,
        job => _task.job, tenant => _task.tenant, on_duplicate => _task.on_duplicate,
        max_delay => seconds(_task.max_delay), expires_in => seconds(_task.expires_in),
        headers => coalesce(jsonb_object(_task.headers), '{}') || jsonb_build_object(
            'pgwake-schedule', _name,
            'pgwake-tick', to_char(_tick AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')));
END $$;

CREATE FUNCTION pgwake.error_pattern(_error text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN regexp_replace(("left"(split_part(ltrim(COALESCE(_error, ''::text), ' 
'::text), '
'::text, 1), 200) COLLATE "C"), '\m[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4})+\M|[0-9]+'::text, '#'::text, 'g'::text);

CREATE FUNCTION pgwake.estimate_parts(_counts pgwake.part_count[], _now timestamp with time zone, _pages integer) RETURNS pgwake.part_count[]
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _recent timestamptz := part_start('new', _now);
    _needs record;
BEGIN
    SELECT bool_or(NOT keyed AND part <> 'dead') AS tasks, bool_or(keyed) AS messages, bool_or(part = 'dead') AS dead,
           CASE WHEN min(queue) = max(queue) THEN min(queue) END AS only_queue
    INTO _needs FROM unnest(_counts) WHERE NOT is_exact;
    IF _needs.tasks IS NULL THEN
        RETURN _counts;
    END IF;

    RETURN ARRAY(
        WITH sampled AS (
            SELECT queue, keyed, part, is_running, is_blocked AND NOT is_running AS is_blocked, count(*) AS hits,
                   sum(weight) AS tasks, max(stretch) - min(stretch) AS spread, min(due_at) AS oldest
            FROM (SELECT p.stretch, p.weight, r.* FROM sample_pages('work', _pages) p, LATERAL (
                      SELECT queue, false AS keyed, due_at, (lease_until > _now) IS TRUE AS is_running, false AS is_blocked
                      FROM work WHERE ctid BETWEEN p.first_row AND p.last_row AND NOT keyed
                        AND queue = coalesce(_needs.only_queue, queue) OFFSET 0) r
                  WHERE _needs.tasks
                  UNION ALL
                  SELECT p.stretch, p.weight, r.queue, true, r.due_at, s.is_running, s.is_blocked
                  FROM sample_pages('message', _pages / 2) p, LATERAL (
                      SELECT queue, key, id, attempt, due_at FROM message
                      WHERE ctid BETWEEN p.first_row AND p.last_row AND queue = coalesce(_needs.only_queue, queue) OFFSET 0) r,
                      message_status(r.queue, r.key, r.id, r.attempt, r.due_at, _now) s
                  WHERE _needs.messages) found,
            LATERAL (SELECT CASE WHEN due_at <= _recent THEN 'old' WHEN due_at <= _now THEN 'new' ELSE 'future' END AS part) p
            GROUP BY 1, 2, 3, 4, 5
            UNION ALL
            SELECT r.queue, false, 'dead', false, false, count(*), sum(p.weight), max(p.stretch) - min(p.stretch), NULL
            FROM sample_pages('finished', _pages / 2) p, LATERAL (
                SELECT queue, state FROM finished WHERE ctid BETWEEN p.first_row AND p.last_row OFFSET 0) r
            WHERE _needs.dead AND r.state = 'dead' GROUP BY r.queue
        ), merged AS (
            -- Grouping stands in for a join, which the planner would run as a nested loop.
            SELECT queue, keyed, part, max(priorities) AS priorities, bool_or(is_exact) AS is_exact, max(recount) AS recount,
                   max(waiting) AS waiting, max(running) AS running, max(blocked) AS blocked, min(oldest) AS oldest,
                   max(waiting) FILTER (WHERE is_exact) AS exact_waiting, max(running) FILTER (WHERE is_exact) AS exact_running,
                   max(blocked) FILTER (WHERE is_exact) AS exact_blocked, bool_or(is_solid) AS is_solid
            FROM (SELECT *, false AS is_solid FROM unnest(_counts)
                  UNION ALL
                  SELECT queue, keyed, part, NULL, CASE WHEN NOT is_running AND NOT is_blocked THEN tasks END,
                         -- A few running tasks lie together, and one page of them must not pass for thousands.
                         CASE WHEN is_running AND (is_solid OR tasks = hits) THEN tasks END, CASE WHEN is_blocked THEN tasks END,
                         CASE WHEN NOT is_running AND NOT is_blocked THEN oldest END, NULL, NULL, is_solid
                  FROM sampled, LATERAL (SELECT hits >= 10 AND spread >= 2 AS is_solid) s) both_counts
            GROUP BY queue, keyed, part
        )
        SELECT ROW(queue, keyed, part, priorities, coalesce(exact_waiting, waiting), coalesce(exact_running, running),
                   coalesce(exact_blocked, blocked), oldest, is_exact OR is_whole,
                   coalesce(recount, CASE WHEN NOT is_solid THEN 'small' END))::part_count
        FROM merged, LATERAL (
            SELECT CASE WHEN part = 'dead' THEN _needs.dead AND (SELECT pg_relation_size('finished')) <= _pages / 2 * 8192
                        WHEN keyed THEN _needs.messages AND (SELECT pg_relation_size('message')) <= _pages / 2 * 8192
                        ELSE _needs.tasks AND (SELECT pg_relation_size('work')) <= _pages * 8192 END AS is_whole) w
        WHERE is_exact IS NOT NULL);
END $$;

CREATE FUNCTION pgwake.find_turns(_claim pgwake.claim_state, _rules pgwake.queue_rules, _keyed boolean, _priority smallint, _from text, _count integer, _purpose text, _taken jsonb DEFAULT NULL::jsonb, _passed_keys text[] DEFAULT NULL::text[], _passed_tenants text[] DEFAULT '{}'::text[], OUT turns pgwake.tenant_turn[], OUT weights bigint, OUT blocked pgwake.allowance[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _picked tid[] := _claim.picked;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _takes_any boolean := _purpose = 'wait';
    _has_rules boolean := _rules.for_tenants;
    _hash bigint := queue_hash(_queue, _keyed, true);
    _wanted integer := greatest(_claim.wanted, 0);
    _room integer := _claim.room;
    _before text;
BEGIN
    turns := '{}';
    weights := 0;
    blocked := '{}';
    LOOP
        WITH RECURSIVE head (tenant, due_at, id, place, next, misses) AS (
            SELECT '' COLLATE "C", first.*, _from COLLATE "C", 0
            FROM (SELECT) one LEFT JOIN (
                SELECT due_at, id, ctid FROM work
                WHERE _from = '' AND queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, _keyed, false)
                  AND queue = _queue AND priority = _priority AND due_at <= _now
                  AND (_takes_any OR is_claimable(lease_until, start_by, _now)
                       AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                       AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                       AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys))))
                ORDER BY due_at, id LIMIT 1) first ON true
            UNION ALL
            SELECT first.*, name_after(first.tenant), CASE WHEN first.due_at > _now THEN head.misses + 1 ELSE 0 END
            FROM head, LATERAL (
                -- A future row ends the step, or the scan would read all of its tenant's future rows.
                SELECT tenant, due_at, id, ctid FROM work
                WHERE queue_hash(queue, keyed, true) = _hash AND queue = _queue AND priority = _priority
                  AND tenant >= CASE WHEN head.misses < 8 THEN head.next ELSE next_due_tenant(_hash, _priority, head.next, _now) END
                  AND (_takes_any OR due_at > _now OR is_claimable(lease_until, start_by, _now)
                       AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                       AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                       AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys))))
                ORDER BY tenant, due_at, id LIMIT 1) first
            WHERE _before IS NULL OR first.tenant < _before
        ), allowed AS (
            SELECT *, coalesce((_taken ->> tenant)::integer, 0) AS earlier,
                   CASE WHEN _has_rules THEN allowance_of(
                       _rules, tenant, coalesce((_taken ->> tenant)::integer, 0) + _wanted,
                       coalesce((_taken ->> tenant)::integer, 0) + _room, _now, _purpose IN ('start', 'prefetch'), _picked) END AS may
            FROM head WHERE due_at <= _now AND tenant <> ALL (_passed_tenants)
        ), capped AS (
            SELECT *, coalesce((may).weight, 1) AS weight,
                   coalesce(CASE WHEN _purpose = 'prefetch' THEN (may).spare ELSE (may).free END - earlier, 2147483647) AS cap
            FROM allowed
        )
        SELECT turns || array_agg(ROW(tenant, due_at, id, place, weight, cap)::tenant_turn) FILTER (WHERE cap > 0),
               weights + coalesce(sum(weight) FILTER (WHERE cap > 0), 0), blocked || array_agg(may) FILTER (WHERE cap <= 0)
        INTO turns, weights, blocked
        FROM (SELECT * FROM capped WHERE cap > 0 OR _takes_any LIMIT _count - cardinality(turns)) enough;
        EXIT WHEN _from = '' OR cardinality(turns) = _count;
        _before := _from;
        _from := '';
    END LOOP;
END $$;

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
    payload bytea,
    tenant text COLLATE pg_catalog."C",
    first_due_at timestamp with time zone,
    start_by timestamp with time zone,
    group_id bigint,
    needs_finish boolean DEFAULT true NOT NULL,
    worker text,
    started_at timestamp with time zone,
    successor bigint,
    job text COLLATE pg_catalog."C",
    headers text[],
    after_group bigint,
    history pgwake.failed_attempt[],
    progress_count bigint,
    progress_note text,
    slot_awaited boolean,
    slot_lost_token bigint
)
WITH (fillfactor='40', autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='10000', autovacuum_vacuum_cost_delay='1', vacuum_index_cleanup='on', vacuum_truncate=off);

CREATE FUNCTION pgwake.finish_exhausted(_first pgwake.work, _now timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _dead bigint[];
    _replaced bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE attempt >= max_attempts), array_agg(id) FILTER (WHERE attempt < max_attempts)
    INTO _dead, _replaced
    FROM (SELECT id, attempt, max_attempts FROM work
          WHERE id = ANY (ARRAY(
                SELECT id FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_first.queue, false, _first.tenant IS NOT NULL)
                  AND queue = _first.queue AND priority = _first.priority AND (due_at, id) >= (_first.due_at, _first.id)
                ORDER BY due_at, id LIMIT 500))
            AND lease_until <= _now AND (attempt >= max_attempts OR is_replaced(successor))
            AND (successor IS NULL OR try_lock_successor(successor))
          FOR UPDATE SKIP LOCKED) exhausted;
    PERFORM record_failures(_dead || _replaced, NULL);
    PERFORM finish_tasks(_dead, 'dead', NULL, NULL) WHERE _dead IS NOT NULL;
    PERFORM finish_tasks(_replaced, 'cancelled', 'replaced', NULL) WHERE _replaced IS NOT NULL;
END $$;

CREATE FUNCTION pgwake.finish_tasks(_ids bigint[], _state text, _error text, _results bytea[], _places tid[] DEFAULT NULL::tid[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ended record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT id, result, CASE WHEN _places IS NULL THEN (SELECT ctid FROM work WHERE id = g.id AND NOT keyed) ELSE place END AS place
        FROM (SELECT unnest(_ids) AS id, unnest(_results) AS result, unnest(_places) AS place) g
    ), tasks AS (
        DELETE FROM work w USING given g WHERE w.ctid = g.place
        RETURNING w.id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, last_error, payload,
                  job, headers, tenant, start_by, group_id, after_group, history, progress_count, progress_note,
                  g.result, successor, lease_until, started_at, coalesce(first_due_at, due_at) AS due_at, slot_awaited
    ), messages AS (
        DELETE FROM message m
        USING (SELECT result, (SELECT ctid FROM message WHERE id = given.id) AS place FROM given WHERE place IS NULL OFFSET 0) g
        WHERE m.ctid = g.place
        RETURNING m.id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, last_error, payload,
                  job, headers, tenant, start_by, group_id, after_group, history, progress_count, progress_note,
                  g.result, NULL::bigint, NULL::timestamptz, NULL::timestamptz, due_at, false
    ), ended AS MATERIALIZED (
        TABLE tasks UNION ALL TABLE messages
    ), kept AS (
        INSERT INTO finished (id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, last_error,
                              payload, job, headers, tenant, start_by, group_id, after_group, history,
                              progress_count, progress_note, result, state, finished_at, expires_at)
        SELECT id, queue, key, created_at, attempt, max_attempts, priority, keep, dedup_key, coalesce(_error, last_error),
               payload, job, headers, tenant, start_by, group_id, after_group, history,
               progress_count, progress_note, result, _state, _now,
               CASE WHEN _state <> 'dead' THEN _now + coalesce(keep, '1 hour') END
        FROM ended WHERE _state IN ('dead', 'cancelled') OR (_state = 'done' AND keep IS NOT NULL)
    ), dedup_keys AS MATERIALIZED (
        -- A task that was cancelled or purged has not done its work, so its window does not hold its key.
        SELECT d.ctid AS place, _state IN ('done', 'dead') AND d.window_end > _now AS stays_taken
        FROM ended e, LATERAL (SELECT ctid, window_end FROM dedup
                               WHERE queue = e.queue AND dedup_key = e.dedup_key AND id = e.id OFFSET 0) d
        WHERE e.dedup_key IS NOT NULL
    ), freed AS (
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(SELECT place FROM dedup_keys WHERE NOT stays_taken))
    ), in_window AS (
        UPDATE dedup SET finished = true WHERE ctid = ANY (ARRAY(SELECT place FROM dedup_keys WHERE stays_taken))
    )
    SELECT count(notify('outcome:' || id)) FILTER (WHERE keep IS NOT NULL) AS notified,
           count(notify_consumers(queue)) FILTER (WHERE slot_awaited AND lease_until > _now) AS slots_freed,
           array_agg(group_id) FILTER (WHERE group_id IS NOT NULL) AS groups,
           array_agg(id) FILTER (WHERE after_group IS NOT NULL) AS followers,
           array_agg(successor) FILTER (WHERE successor IS NOT NULL) AS successors,
           array_agg(CASE WHEN _state IN ('cancelled', 'purged') AND _error IS NULL THEN lease_until END)
               FILTER (WHERE successor IS NOT NULL) AS successors_wait_until,
           log_outcomes(CASE WHEN _state IN ('done', 'dead') THEN _state WHEN _error = 'expired' THEN _error END,
                        array_agg(queue), array_agg(job), array_agg(key), array_agg(due_at), array_agg(started_at), NULL)
    INTO _ended FROM ended;

    IF _ended.groups IS NOT NULL OR _ended.followers IS NOT NULL THEN
        PERFORM leave_groups(_ended.groups, _ended.followers, CASE WHEN _error = 'expired' THEN 'expired' ELSE _state END);
    END IF;
    IF _ended.successors IS NOT NULL THEN
        PERFORM release_successors(_ended.successors, _ended.successors_wait_until);
    END IF;
END $$;

CREATE FUNCTION pgwake.finished_rows(_queue text, _state text, _newest_first boolean, _low timestamp with time zone, _low_id bigint, _high timestamp with time zone, _high_id bigint) RETURNS TABLE(id bigint, at timestamp with time zone, state text, job text, tenant text, key text, group_id bigint, last_error text, happened_at timestamp with time zone)
    LANGUAGE sql STABLE
    AS $$
    SELECT id, finished_at, CASE WHEN expires_at <= statement_timestamp() THEN 'outdated' ELSE state END,
           job, tenant, key, group_id, last_error, finished_at
    FROM ((SELECT * FROM finished WHERE _queue <> '' AND NOT _newest_first AND queue = _queue AND state = _state
             AND (finished_at, id) > (_low, _low_id) AND (finished_at, id) < (_high, _high_id) ORDER BY finished_at, id)
          UNION ALL
          (SELECT * FROM finished WHERE _queue <> '' AND _newest_first AND queue = _queue AND state = _state
             AND (finished_at, id) > (_low, _low_id) AND (finished_at, id) < (_high, _high_id) ORDER BY finished_at DESC, id DESC)
          UNION ALL
          (SELECT * FROM finished WHERE _queue = '' AND NOT _newest_first AND state = 'dead' AND attempt >= 0
             AND (finished_at, id) > (_low, _low_id) AND (finished_at, id) < (_high, _high_id) ORDER BY finished_at, id)
          UNION ALL
          (SELECT * FROM finished WHERE _queue = '' AND _newest_first AND state = 'dead' AND attempt >= 0
             AND (finished_at, id) > (_low, _low_id) AND (finished_at, id) < (_high, _high_id) ORDER BY finished_at DESC, id DESC)) f
$$;

CREATE FUNCTION pgwake.fold_metrics(_gap interval) RETURNS boolean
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
    _limit constant integer := 10000;
    _now timestamptz := clock_timestamp();
    _entries metric_log[];
    _taken bigint;
BEGIN
    IF NOT can_write('metric_log', 'metric_step', 'job_hour', 'job_total', 'throughput_point') THEN
        RETURN false;
    ELSIF NOT EXISTS (SELECT FROM metric_log) THEN
        RETURN false;
    ELSIF NOT take_step('fold', _gap) THEN
        RETURN false;
    END IF;
    WITH taken AS (
        DELETE FROM metric_log WHERE ctid = ANY (ARRAY(SELECT ctid FROM metric_log LIMIT _limit)) RETURNING *
    )
    SELECT array_agg(entry), sum(entries) INTO _entries, _taken
    FROM (SELECT ROW(interval_start(at, 10), sum(wait_seconds), sum(run_seconds), sum(done), sum(failed), sum(dead),
                     sum(expired), wait_bucket, run_bucket, queue, job)::metric_log AS entry, count(*) AS entries
          FROM taken GROUP BY interval_start(at, 10), wait_bucket, run_bucket, queue, job) merged;

    PERFORM add_job_counts(_entries);
    INSERT INTO throughput_point AS t
    SELECT interval_start(e.at, s.step), interval_start(e.at, s.step) + seconds(s.step) + s.span,
           sum(done), sum(failed), sum(dead), sum(expired), s.step, name
    FROM unnest(_entries) e, series_steps() s, unnest(ARRAY[e.queue, '']) name
    GROUP BY 1, 2, s.step, name
    ON CONFLICT (queue, step, at) DO UPDATE
    SET done = t.done + excluded.done, failed = t.failed + excluded.failed, dead = t.dead + excluded.dead,
        expired = t.expired + excluded.expired;

    -- Each of these can delete more rows than one fold adds.
    DELETE FROM throughput_point WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM throughput_point WHERE expires_at < _now ORDER BY expires_at LIMIT 6 * _limit));
    DELETE FROM job_hour WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM job_hour WHERE hour < _now - interval '169 hours' ORDER BY hour LIMIT _limit));
    IF FOUND THEN
        DELETE FROM job_total WHERE active_at < _now - interval '168 hours';
    END IF;

    UPDATE metric_step SET ran_at = '-infinity' WHERE name = 'fold' AND _taken = _limit;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.forget_default_queue(_queue text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    DELETE FROM queue WHERE name = _queue AND NOT paused
        AND num_nonnulls(keep_dead, concurrency, rate_count, tenant_concurrency, tenant_rate_count) = 0;
END $$;

CREATE FUNCTION pgwake.forget_idle_scopes(_queues text[], _limit integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _more boolean;
BEGIN
    WITH unused AS MATERIALIZED (
        SELECT ctid AS place, EXISTS (
            SELECT FROM work WHERE id = ANY (u.holders) AND token IS DISTINCT FROM slot_lost_token AND token IS NOT NULL) AS has_leases
        FROM limit_usage u WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED
    ), forgotten AS (
        DELETE FROM limit_usage WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE NOT has_leases))
    ), postponed AS (
        UPDATE limit_usage SET forget_at = _now + interval '30 seconds'
        WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE has_leases))
    ), ended_holds AS MATERIALIZED (
        SELECT ctid AS place, paused OR num_nonnulls(weight, concurrency, rate_count) > 0 AS has_settings
        FROM limit_override WHERE held_until <= _now ORDER BY held_until LIMIT _limit FOR UPDATE SKIP LOCKED
    ), bare_holds AS (
        DELETE FROM limit_override WHERE ctid = ANY (ARRAY(SELECT place FROM ended_holds WHERE NOT has_settings))
    ), other_holds AS (
        UPDATE limit_override SET held_until = NULL WHERE ctid = ANY (ARRAY(SELECT place FROM ended_holds WHERE has_settings))
    ), cursors AS (
        DELETE FROM tenant_cursor WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM tenant_cursor c
            WHERE c.queue = ANY (_queues) AND (
                SELECT true FROM work w
                WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(c.queue, c.keyed, true) AND w.priority = c.priority
                ORDER BY w.due_at DESC LIMIT 1) IS NULL
            LIMIT _limit FOR UPDATE SKIP LOCKED))
    )
    SELECT _limit IN ((SELECT count(*) FROM unused), (SELECT count(*) FROM ended_holds)) INTO _more;
    RETURN _more;
END $$;

CREATE FUNCTION pgwake.free_keys(_queue text, _keys text[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _ignored integer := delete_markers(_queue, _keys);
    _now timestamptz := clock_timestamp();
BEGIN
    WITH freed AS MATERIALIZED (
        SELECT (SELECT ctid FROM work WHERE queue = _queue AND key = k.key AND ticket = 0) AS place, head.*
        FROM unnest(_keys) k (key) LEFT JOIN LATERAL (
            SELECT due_at, priority, tenant FROM message
            WHERE queue = _queue AND key = k.key AND (start_by IS NULL OR start_by > _now)
            ORDER BY fresh, first_due_at, id LIMIT 1) head ON true
    ), emptied AS (
        DELETE FROM work WHERE ctid = ANY (ARRAY(SELECT place FROM freed WHERE due_at IS NULL))
    )
    UPDATE work w
    SET due_at = greatest(f.due_at, _now), priority = f.priority, tenant = f.tenant, first_due_at = NULL,
        token = NULL, lease_until = NULL, worker = NULL, started_at = NULL, members = NULL, revoked = false
    FROM freed f WHERE w.ctid = f.place AND f.due_at IS NOT NULL;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.group_failures(_ids bigint[]) RETURNS TABLE(queue text, pattern text, tasks bigint, first_at timestamp with time zone, last_at timestamp with time zone, jobs text[], example_id bigint, example_error text)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT readable(queue) COLLATE "default", readable(pattern) COLLATE "default", tasks, first_at, last_at,
           jobs[:10] COLLATE "default", example_id,
           (SELECT readable(left(last_error, 1000)) FROM finished WHERE id = example_id)
    FROM (SELECT queue, error_pattern(last_error) AS pattern, count(*) AS tasks, min(finished_at) AS first_at,
                 max(finished_at) AS last_at, array_remove(array_agg(DISTINCT readable(job)), NULL) AS jobs,
                 (array_agg(id ORDER BY finished_at DESC, id DESC))[1] AS example_id
          FROM unnest(_ids) wanted, LATERAL (SELECT * FROM finished WHERE id = wanted OFFSET 0) f
          WHERE state = 'dead' GROUP BY 1, 2) grouped;
END $$;

CREATE FUNCTION pgwake.group_page(_before bigint, _limit integer, _only_unfinished boolean) RETURNS bigint[]
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    IF _only_unfinished THEN
        RETURN ARRAY(SELECT group_id FROM group_counter WHERE slot = 0 AND finished_at IS NULL AND group_id < _before
                     ORDER BY group_id DESC LIMIT _limit);
    END IF;
    RETURN ARRAY(SELECT id FROM task_group WHERE id < _before ORDER BY id DESC LIMIT _limit);
END $$;

CREATE FUNCTION pgwake.group_tasks(_id bigint, _kind text, _after bigint, _limit integer) RETURNS bigint[]
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    IF _kind = 'followers' THEN
        RETURN ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id AND task_id > _after ORDER BY task_id LIMIT _limit);
    ELSIF _kind = 'unfinished' THEN
        RETURN ARRAY((SELECT id FROM work WHERE group_id = _id AND id > _after ORDER BY id LIMIT _limit)
                     UNION ALL (SELECT id FROM message WHERE group_id = _id AND id > _after ORDER BY id LIMIT _limit)
                     ORDER BY id LIMIT _limit);
    END IF;
    RETURN ARRAY(
        SELECT f.id FROM unnest(CASE WHEN _kind = 'dead' THEN '{dead}' ELSE '{dead, cancelled}' END::text[]) s (state), LATERAL (
            SELECT id FROM finished
            WHERE group_id = _id AND state = s.state COLLATE "C" AND id > _after
              AND (expires_at IS NULL OR expires_at > statement_timestamp())
            ORDER BY id LIMIT _limit) f
        ORDER BY f.id LIMIT _limit);
END $$;

CREATE FUNCTION pgwake.has_details(_attempt integer, _max_attempts integer, _created_at timestamp with time zone, _due_at timestamp with time zone, _options integer) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_attempt <> 1) OR (_max_attempts <> 10) OR (_created_at <> _due_at) OR (_options > 0));

CREATE FUNCTION pgwake.has_room_for(_claim pgwake.claim_state, _bytes bigint, _can_prefetch boolean) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((_claim).room <= 0) THEN false WHEN ((_claim).wanted > 0) THEN (((_claim).bytes = 0) OR (((_claim).bytes + _bytes) <= pgwake.claim_bytes())) ELSE (_can_prefetch AND (((_claim).bytes + _bytes) <= LEAST((_claim).ahead_bytes, pgwake.claim_bytes()))) END;

CREATE FUNCTION pgwake.header_pairs(_headers jsonb) RETURNS text[]
    LANGUAGE plpgsql
    AS $_$
DECLARE
    _pairs text[];
    _problem text;
BEGIN
    IF jsonb_typeof(_headers) <> 'object' OR jsonb_path_exists(_headers, 'strict $.* ? (@.type() != "string")', silent => true) THEN
        _problem := 'headers must be a JSON object whose values are strings';
    ELSE
        SELECT array_agg(part ORDER BY h.key COLLATE "C", n),
               CASE WHEN count(*) > 2 * 64 THEN 'a task must have at most 64 headers'
                    WHEN sum(octet_length(convert_to(part, 'UTF8'))) > 16384 THEN 'headers must have at most 16384 bytes in all'
                    ELSE min(name_problem('a header''s name', h.key)) END
        INTO _pairs, _problem
        FROM jsonb_each_text(_headers) h, unnest(ARRAY[h.key, h.value]) WITH ORDINALITY p (part, n);
    END IF;
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    RETURN _pairs;
END $_$;

CREATE FUNCTION pgwake.held_back(_queue text, _tenant text, OUT cause text, OUT per_tenant boolean, OUT seconds double precision) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _rules queue_rules := rules_of(_queue);
    _allowance allowance;
BEGIN
    -- The tenant's reason comes first, since the queue's slots and permits come and go.
    IF _tenant IS NOT NULL THEN
        _allowance := allowance_of(_rules, _tenant, 0, 0, _now, false);
    END IF;
    per_tenant := _allowance.cause IS NOT NULL;
    IF NOT per_tenant THEN
        _allowance := allowance_of(_rules, NULL, 0, 0, _now, false);
    END IF;
    cause := _allowance.cause;
    seconds := date_part('epoch', _allowance.until - _now);
END $$;

CREATE FUNCTION pgwake.hint_fairly(_hint pgwake.poll_hint, _claim pgwake.claim_state, _rules pgwake.queue_rules, _keyed boolean) RETURNS pgwake.poll_hint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _named bigint := queue_hash(_queue, _keyed, true);
    _unnamed bigint := queue_hash(_queue, _keyed, false);
    -- If the claim wanted more, a row that it left behind is locked, and to report it as ready would spin.
    _is_satisfied boolean := _claim.room = 0 OR _claim.wanted <= 0;
    _below integer := 32768;
    _level record;
    _found record;
    _blocked allowance[] := '{}';
    _has_tenant boolean;
    _next record;
BEGIN
    _claim.picked := NULL;
    _claim.wanted := 0;
    _claim.room := 0;
    WHILE _is_satisfied LOOP
        SELECT * INTO _level FROM next_level(_queue, _keyed, _below);
        EXIT WHEN NOT FOUND;
        _below := _level.priority;
        CONTINUE WHEN _level.due_at > _now;
        -- These claims run one at a time, so it is enough that each wakes the next consumer.
        _hint.ready := cardinality((find_turns(_claim, _rules, _keyed, _level.priority, _level.tenant, 1, 'report')).turns);
        IF _hint.ready > 0 THEN
            RETURN _hint;
        END IF;
    END LOOP;

    IF _rules.for_tenants IS NOT TRUE THEN
        FOREACH _has_tenant IN ARRAY ARRAY[false, true] LOOP
            _next := next_due(_queue, start_scan(queue_hash(_queue, _keyed, _has_tenant), _now, NULL, NULL, NULL), _now);
            _hint.next_at := least(_hint.next_at, _next.next_at);
            _hint.contended := _hint.contended OR _next.passed_over;
        END LOOP;
        RETURN _hint;
    END IF;

    -- next_due would read the backlogs of blocked tenants, so this asks each of the others.
    _below := 32768;
    LOOP
        SELECT * INTO _level FROM next_level(_queue, _keyed, _below);
        EXIT WHEN NOT FOUND;
        _below := _level.priority;
        IF _level.due_at > _now THEN
            _hint.next_at := least(_hint.next_at, nullif(_level.due_at, 'infinity'));
            CONTINUE;
        END IF;
        _found := find_turns(_claim, _rules, _keyed, _level.priority, '', NULL, 'wait');
        _blocked := _blocked || _found.blocked;
        SELECT min(free_at) FILTER (WHERE free_at > _now) AS next_at, bool_or(free_at <= _now) IS TRUE AS passed_over INTO _next
        FROM (SELECT coalesce(
                  (SELECT _now FROM due_rows(_queue, _keyed, _level.priority, t.tenant, t.due_at, _now)
                   WHERE is_claimable(lease_until, start_by, _now) LIMIT 1),
                  (SELECT min(lease_until) FROM due_rows(_queue, _keyed, _level.priority, t.tenant, t.due_at, _now)
                   WHERE lease_until > _now)) AS free_at
              FROM unnest(_found.turns) t
              UNION ALL
              SELECT future.due_at FROM unnest(ARRAY[_named, _unnamed]) hash, LATERAL (
                  SELECT due_at FROM work
                  WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = hash AND queue = _queue AND priority = _level.priority
                    AND due_at > _now AND due_at < 'infinity'
                  ORDER BY due_at LIMIT 1) future
              OFFSET 0) unblocked;
        _hint.next_at := least(_hint.next_at, _next.next_at);
        _hint.contended := _hint.contended OR _next.passed_over;
    END LOOP;
    RETURN await_limits(_hint, _blocked, _now);
END $$;

CREATE FUNCTION pgwake.histogram_bounds() RETURNS interval[]
    LANGUAGE sql IMMUTABLE
    RETURN '{00:00:00.001,00:00:00.005,00:00:00.01,00:00:00.025,00:00:00.05,00:00:00.1,00:00:00.25,00:00:00.5,00:00:01,00:00:02.5,00:00:05,00:00:10,00:00:30,00:01:00,00:05:00,00:15:00,01:00:00,06:00:00,24:00:00}'::interval[];

CREATE FUNCTION pgwake.hold_scope(_queue text, _tenant text, _seconds double precision) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    INSERT INTO limit_override AS o (queue, per_tenant, tenant, held_until)
    VALUES (_queue, _tenant IS NOT NULL, coalesce(_tenant, ''), clock_timestamp() + seconds(_seconds))
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET held_until = greatest(o.held_until, excluded.held_until);
END $$;

CREATE FUNCTION pgwake.insert_tasks(_tasks pgwake.new_task[], _has_plain boolean, _has_keyed boolean) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF _has_plain THEN
        INSERT INTO work (id, queue, keyed, payload, due_at, first_due_at, created_at, priority, max_attempts, dedup_key,
                          keep, rings, job, headers, tenant, start_by, group_id, after_group, needs_finish)
        SELECT id, queue, false, payload, due_unless_follower(due_at, after_group), CASE WHEN after_group IS NOT NULL THEN due_at END,
               created_at, priority, max_attempts, dedup_key, keep,
               notify, job, headers, tenant, start_by, group_id, after_group,
               num_nonnulls(dedup_key, keep) > 0
        FROM unnest(_tasks) WHERE key IS NULL;
    END IF;
    IF _has_keyed THEN
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant, rings)
        SELECT min(id), min(id), queue, true, key, min(due_unless_follower(due_at, after_group)), min(created_at),
               priority, tenant, bool_or(notify)
        FROM unnest(_tasks) WHERE key IS NOT NULL GROUP BY queue, key, priority, tenant;

        INSERT INTO message (id, queue, key, payload, due_at, first_due_at, held_due_at, created_at, priority, max_attempts,
                             dedup_key, keep, job, headers, tenant, start_by, group_id, after_group)
        SELECT id, queue, key, payload, due_unless_follower(due_at, after_group), due_unless_follower(due_at, after_group),
               CASE WHEN after_group IS NOT NULL THEN due_at END, created_at, priority, max_attempts,
               dedup_key, keep, job, headers, tenant, start_by, group_id, after_group
        FROM unnest(_tasks) WHERE key IS NOT NULL;
    END IF;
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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY
    SELECT t.id, readable(t.queue), readable(t.key), t.state, t.attempt, t.max_attempts, t.priority::smallint,
           substr(t.payload, 1, _bytes), octet_length(t.payload), t.last_error, substr(t.result, 1, _bytes),
           t.created_at, t.due_at, t.finished_at
    FROM unnest(_ids) WITH ORDINALITY w (id, n)
    CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
    ORDER BY w.n;
END $$;

CREATE FUNCTION pgwake.interval_start(_at timestamp with time zone, _step integer) RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE
    RETURN date_bin(pgwake.seconds((_step)::double precision), _at, '2000-01-01 00:00:00+00'::timestamp with time zone);

CREATE FUNCTION pgwake.is_claimable(_lease_until timestamp with time zone, _start_by timestamp with time zone, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_lease_until IS NULL) OR (_lease_until <= _now)) AND ((_start_by IS NULL) OR (_start_by > _now)));

CREATE FUNCTION pgwake.is_committing(_lock bigint) RETURNS boolean
    LANGUAGE sql
    RETURN CASE WHEN pg_try_advisory_lock(_lock) THEN (NOT pg_advisory_unlock(_lock)) ELSE true END;

CREATE FUNCTION pgwake.is_consumed(_queue text, _keyed boolean) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    -- A role that cannot see the consumers must not be told that there are none.
    IF NOT has_table_privilege('workers'::regclass, 'SELECT') OR NOT has_table_privilege('dispatch'::regclass, 'SELECT') THEN
        RETURN true;
    END IF;
    RETURN EXISTS (SELECT FROM workers WHERE alive AND _queue = ANY (CASE WHEN _keyed THEN keyed_queues ELSE plain_queues END))
        OR EXISTS (SELECT FROM recent_claims(statement_timestamp()) WHERE queue = _queue AND keyed = _keyed);
END $$;

CREATE FUNCTION pgwake.next_priority(_queue text, _keyed boolean, _below integer) RETURNS smallint
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _bound integer := coalesce(_below, 32768);
BEGIN
    IF _keyed THEN
        RETURN (SELECT priority FROM message
                WHERE queue = _queue AND priority < _bound AND due_at > '-infinity'
                ORDER BY priority DESC, due_at LIMIT 1);
    END IF;
    RETURN (SELECT max(top.priority) FROM (VALUES (false), (true)) part (has_tenant), LATERAL (
                SELECT priority FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, has_tenant)
                  AND queue = _queue AND priority < _bound
                ORDER BY priority DESC, due_at LIMIT 1) top);
END $$;

CREATE FUNCTION pgwake.is_empty(_queue text, _keyed boolean) RETURNS boolean
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    RETURN (pgwake.next_priority(_queue, _keyed, NULL::integer) IS NULL);

CREATE FUNCTION pgwake.is_held_by_limit(_rules pgwake.queue_rules, _tenant text, _now timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (_rules.for_queue AND (allowance_of(_rules, NULL, 1, 1, _now, false)).free = 0)
        OR (_rules.for_tenants AND (allowance_of(_rules, coalesce(_tenant, ''), 1, 1, _now, false)).free = 0);
END $$;

CREATE FUNCTION pgwake.is_poison_candidate(_token bigint, _attempt integer, _max_attempts integer) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_token IS NOT NULL) AND (_attempt < _max_attempts) AND (_attempt >= LEAST(2, (_max_attempts - 1))));

CREATE FUNCTION pgwake.is_readable(_text text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN ((getdatabaseencoding() <> 'SQL_ASCII'::name) OR (_text ~ (('^(?:[\x01-\x7f]|[\xc2-\xdf][\x80-\xbf]'::text || '|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]'::text) || '|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2})*$'::text)));

CREATE FUNCTION pgwake.is_replaced(_successor bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE STRICT
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM work WHERE id = _successor);
END $$;

CREATE FUNCTION pgwake.is_routine(_token bigint, _attempt integer, _max_attempts integer, _successor bigint) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_token IS NULL) OR ((_attempt < LEAST(2, (_max_attempts - 1))) AND (_successor IS NULL)));

CREATE FUNCTION pgwake.is_unfinished(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tasks WHERE id = _id AND finished_at IS NULL);
END $$;

CREATE FUNCTION pgwake.job_metrics(_queue text, _seconds double precision) RETURNS TABLE(queue text, job text, done bigint, failed bigint, dead bigint, expired bigint, wait_seconds double precision, run_seconds double precision, wait_histogram bigint[], run_histogram bigint[])
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_custom_plan'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
#variable_conflict use_column
DECLARE
    _since timestamptz := interval_start(statement_timestamp() - seconds(_seconds), 3600);
BEGIN
    RETURN QUERY
    SELECT readable(queue) COLLATE "default", readable(nullif(job, '')) COLLATE "default",
           sum(done)::bigint, sum(failed)::bigint, sum(dead)::bigint, sum(expired)::bigint,
           coalesce(sum(wait_seconds), 0), coalesce(sum(run_seconds), 0),
           sum_histograms(wait_histogram), sum_histograms(run_histogram)
    FROM (SELECT * FROM job_hour WHERE hour >= _since
          UNION ALL
          SELECT * FROM job_total WHERE _since IS NULL
          UNION ALL
          SELECT NULL, sum(done), sum(failed), sum(dead), sum(expired), sum(wait_seconds), sum(run_seconds),
                 queue, job, histogram(wait_bucket, done + failed), histogram(run_bucket, done + failed)
          FROM metric_log WHERE _since IS NULL OR at >= _since GROUP BY queue, job) counts
    WHERE _queue IS NULL OR queue = _queue
    GROUP BY counts.queue, counts.job ORDER BY counts.queue, counts.job;
END $$;

CREATE FUNCTION pgwake.join_groups(_ids bigint[], _groups bigint[], _after_groups bigint[], _require_success boolean[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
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
    _group record;
    _graph_version bigint;
BEGIN
    PERFORM defer_group_changes();
    FOR _group IN SELECT id, count(*) AS followers FROM unnest(_after_groups) id WHERE id IS NOT NULL GROUP BY id LOOP
        PERFORM refuse_unknown_group(_group.id) WHERE NOT EXISTS (SELECT FROM task_group WHERE id = _group.id);
        INSERT INTO group_change (group_id, followers) VALUES (_group.id, _group.followers);
    END LOOP;
    IF FOUND THEN
        INSERT INTO group_follower (task_id, group_id, member_of, require_success)
        SELECT id, after_group, group_id, require_success IS TRUE
        FROM unnest(_ids, _groups, _after_groups, _require_success) t (id, group_id, after_group, require_success)
        WHERE after_group IS NOT NULL;
    END IF;

    FOR _group IN
        SELECT id, count(*) AS added, array_agg(DISTINCT after_group) FILTER (WHERE after_group IS NOT NULL) AS waits_for
        FROM unnest(_groups, _after_groups) t (id, after_group) WHERE id IS NOT NULL GROUP BY id ORDER BY id
    LOOP
        _graph_version := NULL;
        IF _group.waits_for IS NOT NULL THEN
            SELECT version INTO _graph_version FROM group_graph;
            PERFORM check_cycle(_group.id, _group.waits_for);
        END IF;
        INSERT INTO group_change (group_id, added, may_add, waits_for, graph_version)
        VALUES (_group.id, _group.added, admit_members(_group.id), _group.waits_for, _graph_version);
    END LOOP;
END $$;

CREATE FUNCTION pgwake.known_queues() RETURNS text[]
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _drained text[];
BEGIN
    IF has_table_privilege('job_total'::regclass, 'SELECT') AND has_table_privilege('metric_log'::regclass, 'SELECT') THEN
        _drained := ARRAY(SELECT queue FROM job_total WHERE active_at > statement_timestamp() - interval '24 hours'
                          UNION SELECT queue FROM metric_log WHERE at > statement_timestamp() - interval '24 hours');
    END IF;
    RETURN ARRAY(
        WITH RECURSIVE unfinished (hash, name) AS (
            (SELECT queue_hash(queue, keyed, tenant IS NOT NULL), queue FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IS NOT NULL ORDER BY 1 LIMIT 1)
            UNION ALL
            SELECT n.* FROM unfinished u, LATERAL (
                SELECT queue_hash(queue, keyed, tenant IS NOT NULL), queue FROM work
                WHERE queue_hash(queue, keyed, tenant IS NOT NULL) > u.hash ORDER BY 1 LIMIT 1) n
        ), ended (name) AS (
            (SELECT queue FROM finished WHERE queue > '' ORDER BY queue LIMIT 1)
            UNION ALL
            SELECT n.* FROM ended e, LATERAL (SELECT queue FROM finished WHERE queue > e.name ORDER BY queue LIMIT 1) n
        )
        SELECT name FROM unfinished UNION SELECT name FROM ended UNION SELECT name FROM queue UNION SELECT unnest(_drained)
        ORDER BY 1);
END $$;

CREATE FUNCTION pgwake.lane(_queue text, _keyed boolean) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN hashtextextended((_queue COLLATE "C"), ((_keyed)::integer)::bigint);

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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    INSERT INTO schedule (name, last_tick) VALUES (_name, clock_timestamp()) ON CONFLICT DO NOTHING;
    SELECT s.last_tick, clock_timestamp() INTO tick, clock FROM schedule s WHERE s.name = _name;
END $$;

CREATE FUNCTION pgwake.latest_tick(_rule pgwake.tick_rule, _tick timestamp with time zone, _time timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _until timestamptz := _time;
    _middle timestamptz;
    _found timestamptz;
BEGIN
    IF _rule.every IS NOT NULL THEN
        RETURN date_bin(_rule.every, _time, 'epoch');
    END IF;
    -- A bisection: there is no tick between _until and _time, and cron ticks are a second or more apart.
    WHILE _until - _tick >= '1 second' LOOP
        _middle := to_timestamp((date_part('epoch', _tick) + date_part('epoch', _until)) / 2);
        _found := tick_after(_rule, _middle);
        IF _found <= _time THEN
            _tick := _found;
        ELSE
            _until := _middle;
        END IF;
    END LOOP;
    RETURN _tick;
END $$;

CREATE FUNCTION pgwake.lease_expired_error() RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN 'the lease ran out: its holder crashed, stalled or dropped it'::text;

CREATE FUNCTION pgwake.lease_key_rows(_claim pgwake.claim_state, _taken pgwake.taken_key[]) RETURNS tid[]
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.lease_keys(_claim pgwake.claim_state) RETURNS pgwake.claim_result
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.lease_tasks(_claim pgwake.claim_state) RETURNS pgwake.claim_result
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := _claim.now;
    _token bigint := _claim.token;
    _lease_until timestamptz := _claim.lease_until;
    _worker text := _claim.worker;
    _picked tid[] := _claim.picked;
    _result claim_result;
BEGIN
    IF _claim.has_lapsed THEN
        PERFORM log_outcomes('failed', array_agg(queue), array_agg(job), NULL, array_agg(coalesce(first_due_at, due_at)),
                             array_agg(started_at), array_agg(lease_until))
        FROM work WHERE ctid = ANY (_picked) AND token IS NOT NULL;
    END IF;
    WITH leased AS (
        UPDATE work w
        SET token = _token, lease_until = _lease_until, worker = _worker, started_at = _now, attempt = w.attempt + 1,
            -- A task whose lease ran out has been ready only since then.
            due_at = greatest(w.due_at, w.lease_until), first_due_at = NULL,
            last_error = CASE WHEN token IS NULL THEN last_error ELSE lease_expired_error() END,
            history = CASE WHEN token IS NULL THEN history ELSE with_attempt(
                history, ROW(attempt, worker, started_at, lease_until, lease_expired_error())::failed_attempt) END
        WHERE ctid = ANY (_picked)
        RETURNING id, attempt, max_attempts, created_at, due_at, payload, CASE WHEN NOT needs_finish THEN w.ctid END AS place,
                  has_details(attempt, max_attempts, created_at, due_at,
                              num_nonnulls(headers, start_by, group_id, after_group, progress_count, progress_note)),
                  job, tenant, headers, start_by, group_id, after_group, progress_count, progress_note
    )
    SELECT array_agg(id), array_agg(due_at), array_agg(payload), array_agg(job), array_agg(tenant),
           array_agg(id) FILTER (WHERE has_details), array_agg(attempt) FILTER (WHERE has_details),
           array_agg(max_attempts) FILTER (WHERE has_details), array_agg(created_at) FILTER (WHERE has_details),
           array_agg(array_send(headers)) FILTER (WHERE has_details),
           array_agg(date_part('epoch', start_by - _now)) FILTER (WHERE has_details),
           array_agg(group_id) FILTER (WHERE has_details), array_agg(after_group) FILTER (WHERE has_details),
           array_agg(progress_count) FILTER (WHERE has_details), array_agg(progress_note) FILTER (WHERE has_details),
           array_agg(place)
    INTO _result FROM leased;
    _result.start_order := nullif(_claim.picked_ids, _result.ids);
    RETURN _result;
END $$;

CREATE FUNCTION pgwake.leave_groups(_groups bigint[], _followers bigint[], _ending text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    IF _followers IS NOT NULL THEN
        DELETE FROM group_follower WHERE task_id = ANY (_followers);
    END IF;
    PERFORM defer_group_changes();
    INSERT INTO group_change (group_id, done, dead, cancelled, expired, purged, may_add)
    SELECT id, count(*) FILTER (WHERE _ending = 'done'), count(*) FILTER (WHERE _ending = 'dead'),
           count(*) FILTER (WHERE _ending = 'cancelled'), count(*) FILTER (WHERE _ending = 'expired'),
           count(*) FILTER (WHERE _ending = 'purged'), _ending = 'done'
    FROM unnest(_groups) id GROUP BY id;
END $$;

CREATE FUNCTION pgwake.lock_id(_purpose text, _name text) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN hashtextextended(_name, hashtextextended((_purpose || ("current_schema"())::text), (0)::bigint));

CREATE FUNCTION pgwake.lock_key(_queue text, _key text, _wait boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT _wait THEN
        RETURN try_lock_keys(_queue, ARRAY[_key]) <> '{}';
    END IF;
    PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket = 0 FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM FROM work WHERE queue = _queue AND key = _key AND ticket > 0 ORDER BY ticket LIMIT 100 FOR UPDATE;
        -- If a row has appeared meanwhile, this locks it and changes nothing.
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority)
        VALUES (nextval('task_id'), 0, _queue, true, _key, clock_timestamp(), clock_timestamp(), 0)
        ON CONFLICT (queue, key, ticket) WHERE key IS NOT NULL DO UPDATE SET keyed = true WHERE false;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.lock_turns(_claim pgwake.claim_state, _keyed boolean, _priority smallint, _turns pgwake.tenant_turn[], _weights bigint, _count integer, _resumed text, _served integer, _passed_keys text[], OUT places tid[], OUT ids bigint[], OUT due_ats timestamp with time zone[], OUT keys text[], OUT tenants text[], OUT serveds integer[], OUT bytes bigint, OUT has_lapsed boolean, OUT can_prefetch boolean, OUT is_routine boolean) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _lease_until timestamptz := _claim.lease_until;
    _rounds integer := greatest(_count / _weights, 1);
    _picked tid[] := _claim.picked;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _named bigint := queue_hash(_queue, _keyed, true);
    _unnamed bigint := queue_hash(_queue, _keyed, false);
BEGIN
    -- Where each tenant gets one row, that row has been found already, unless another transaction has it.
    IF _rounds = 1 AND _weights = cardinality(_turns) THEN
        SELECT array_agg(t.place), array_agg(t.id), array_agg(t.due_at), array_agg(w.key), array_agg(t.tenant), array_agg(0),
               sum(w.bytes), bool_or(w.is_lapsed), bool_and(w.can_prefetch), bool_and(w.is_routine)
        INTO places, ids, due_ats, keys, tenants, serveds, bytes, has_lapsed, can_prefetch, is_routine
        FROM unnest(_turns) t, LATERAL (
            SELECT key, octet_length(payload) AS bytes, token IS NOT NULL AS is_lapsed,
                   can_prefetch(token, attempt, max_attempts, start_by, _lease_until) AS can_prefetch,
                   is_routine(token, attempt, max_attempts, successor) AS is_routine
            FROM work WHERE ctid = t.place AND id = t.id AND due_at = t.due_at AND is_claimable(lease_until, start_by, _now)
            FOR UPDATE SKIP LOCKED) w;
        IF cardinality(ids) = cardinality(_turns) THEN
            RETURN;
        END IF;
    END IF;

    SELECT array_agg(l.place), array_agg(l.id), array_agg(l.due_at), array_agg(l.key), array_agg(l.tenant),
           array_agg((l.start % l.weight)::integer), sum(l.bytes), bool_or(l.is_lapsed), bool_and(l.can_prefetch),
           bool_and(l.is_routine)
    INTO places, ids, due_ats, keys, tenants, serveds, bytes, has_lapsed, can_prefetch, is_routine
    FROM (SELECT * FROM (
        SELECT t.tenant, t.weight, t.ordinality AS turn, t.served + r.n AS start, r.*
        FROM (SELECT *, CASE WHEN tenant = _resumed THEN least(_served, weight - 1) ELSE 0 END AS served
              FROM unnest(_turns) WITH ORDINALITY) t,
        LATERAL (
            SELECT w.place, w.id, w.due_at, w.key, w.bytes, w.token IS NOT NULL AS is_lapsed,
                   can_prefetch(w.token, w.attempt, w.max_attempts, w.start_by, _lease_until) AS can_prefetch,
                   is_routine(w.token, w.attempt, w.max_attempts, w.successor) AS is_routine,
                   row_number() OVER (ROWS UNBOUNDED PRECEDING) AS n
            FROM (SELECT * FROM (
                      SELECT ctid AS place, id, due_at, key, octet_length(payload) AS bytes, token, attempt, max_attempts,
                             start_by, successor
                      FROM work
                      WHERE t.tenant <> '' AND queue_hash(queue, keyed, true) = _named AND queue = _queue
                        AND priority = _priority AND tenant = t.tenant AND due_at >= t.due_at AND due_at <= _now
                        AND (due_at, id) >= (t.due_at, t.id) AND is_claimable(lease_until, start_by, _now)
                        AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                        AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                        AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys)))
                      ORDER BY due_at, id FOR UPDATE SKIP LOCKED) named
                  UNION ALL
                  SELECT * FROM (
                      SELECT ctid, id, due_at, key, octet_length(payload), token, attempt, max_attempts, start_by, successor
                      FROM work
                      WHERE t.tenant = '' AND queue_hash(queue, keyed, tenant IS NOT NULL) = _unnamed AND queue = _queue
                        AND priority = _priority AND (due_at, id) >= (t.due_at, t.id) AND due_at <= _now
                        AND is_claimable(lease_until, start_by, _now)
                        AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                        AND (_picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)))
                        AND (_passed_keys IS NULL OR key NOT IN (SELECT unnest(_passed_keys)))
                      ORDER BY due_at, id FOR UPDATE SKIP LOCKED) unnamed
                  LIMIT least(t.cap, t.weight * _rounds - t.served, _count)) w) r
        LIMIT _count) locked
    ORDER BY (start - 1) / weight, turn, n) l;
END $$;

CREATE FUNCTION pgwake.log_outcomes(_outcome text, _queues text[], _jobs text[], _keys text[], _due_ats timestamp with time zone[], _started_ats timestamp with time zone[], _ended_ats timestamp with time zone[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _has_times boolean := _outcome IN ('done', 'failed');
BEGIN
    IF _outcome IS NULL OR _queues IS NULL OR NOT can_log() THEN
        RETURN;
    END IF;
    INSERT INTO metric_log
    SELECT _now, date_part('epoch', sum(wait)), date_part('epoch', sum(run)),
           count(*) * (_outcome = 'done')::integer, count(*) * (_outcome = 'failed')::integer,
           count(*) * (_outcome = 'dead')::integer, count(*) * (_outcome = 'expired')::integer,
           width_bucket(wait, histogram_bounds()), width_bucket(run, histogram_bounds()), queue, coalesce(job, '')
    FROM (SELECT queue, job, started_at - unnest(due_ats) AS wait, coalesce(ended_at, _now) - started_at AS run
          FROM (SELECT queue, job, ended_at, array_agg(due_at) AS due_ats,
                       CASE WHEN _has_times THEN coalesce(started_at, (
                           SELECT w.started_at FROM work w WHERE w.queue = t.queue AND w.key = t.key AND w.ticket = 0))
                       END AS started_at
                FROM (SELECT unnest(_queues) COLLATE "C" AS queue, unnest(_jobs) AS job, unnest(_keys) COLLATE "C" AS key,
                             unnest(_due_ats) AS due_at, unnest(_started_ats) AS started_at, unnest(_ended_ats) AS ended_at) t
                GROUP BY queue, job, key, t.started_at, ended_at) claims) attempts
    GROUP BY 8, 9, queue, job;
    IF should_check_log() THEN
        PERFORM fold_metrics('1 minute');
    END IF;
END $$;

CREATE FUNCTION pgwake.longest_running(_queue text, _limit integer) RETURNS bigint[]
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _queues text[] := CASE WHEN _queue IS NULL THEN known_queues() ELSE ARRAY[_queue] END;
    _share integer := greatest(5000 / greatest(cardinality(_queues), 1), 20);
BEGIN
    RETURN ARRAY(
        SELECT member FROM unnest(_queues) name, LATERAL (
            (SELECT id, keyed, members, started_at, lease_until FROM work
             WHERE queue = name AND first_due_at IS NOT NULL AND due_at < 'infinity'
             ORDER BY priority DESC, first_due_at LIMIT greatest(_share, _limit))
            UNION ALL
            SELECT head.* FROM (VALUES (false, false), (false, true), (true, false), (true, true)) kinds (is_keyed, has_tenant),
            LATERAL (SELECT id, keyed, members, started_at, CASE WHEN first_due_at IS NULL THEN lease_until END FROM work
                     WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(name, is_keyed, has_tenant) AND queue = name
                     ORDER BY priority DESC, due_at LIMIT _share) head) leased,
            unnest(CASE WHEN keyed THEN members ELSE ARRAY[id] END) member
        WHERE lease_until > statement_timestamp() ORDER BY started_at, member LIMIT _limit);
END $$;

CREATE FUNCTION pgwake.maintain(_queues text[]) RETURNS double precision
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _limit constant integer := 1000;
    _more boolean := delete_outdated(_queues, _limit);
    _next timestamptz;
BEGIN
    _more := cancel_expired(_limit) OR _more;
    _more := fold_metrics('2 seconds') OR _more;
    -- Tasks that expire one after the other are cancelled together, a second at a time.
    _next := next_expiry() + interval '1 second';
    -- A role need not have the grants for the features that it does not use.
    IF has_table_privilege('limit_usage'::regclass, 'DELETE') THEN
        _more := forget_idle_scopes(_queues, _limit) OR _more;
    END IF;
    IF has_table_privilege('stored_schedule'::regclass, 'UPDATE') THEN
        _next := least(_next, tick_schedules(_queues));
    END IF;
    IF has_function_privilege('maintain_groups(integer)', 'EXECUTE') THEN
        _next := least(_next, maintain_groups(_limit));
    END IF;
    RETURN CASE WHEN _more THEN 0 ELSE float8larger(date_part('epoch', _next - clock_timestamp()), 0) END;
END $$;

CREATE FUNCTION pgwake.maintain_groups(_limit integer) RETURNS timestamp with time zone
    LANGUAGE plpgsql SECURITY DEFINER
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
    _now timestamptz := clock_timestamp();
    -- Whatever changes a finished group locks its first counter before the others.
    _due bigint[] := ARRAY(
        SELECT group_id FROM group_counter WHERE upkeep_at <= _now ORDER BY upkeep_at LIMIT _limit FOR UPDATE SKIP LOCKED);
    _outdated bigint[];
BEGIN
    IF _due = '{}' THEN
        RETURN (SELECT upkeep_at FROM group_counter WHERE upkeep_at > _now ORDER BY upkeep_at LIMIT 1);
    END IF;
    _outdated := ARRAY(
        SELECT id FROM task_group g
        WHERE id = ANY (_due) AND (SELECT true FROM group_follower WHERE group_id = g.id LIMIT 1) IS NULL
          AND (SELECT finished_at FROM group_counter WHERE group_id = g.id AND slot = 0) + keep <= _now
        FOR UPDATE SKIP LOCKED);
    DELETE FROM group_counter WHERE group_id = ANY (_outdated);
    DELETE FROM task_group WHERE id = ANY (_outdated);
    INSERT INTO group_change (group_id) SELECT unnest(_due) EXCEPT SELECT unnest(_outdated);
    RETURN CASE WHEN cardinality(_outdated) = _limit THEN _now ELSE _now + interval '1 second' END;
END $$;

CREATE FUNCTION pgwake.many_priorities() RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN 1000;

CREATE FUNCTION pgwake.may_have_running_member(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM (SELECT token, row_number() OVER (ORDER BY id) AS n FROM work WHERE group_id = _id) w
                   WHERE token IS NOT NULL OR n > 1000)
        OR EXISTS (SELECT FROM (SELECT queue, key, id, row_number() OVER (ORDER BY id) AS n FROM message WHERE group_id = _id) m
                   WHERE n > 1000 OR message_lease(queue, key, id) IS NOT NULL);
END $$;

CREATE FUNCTION pgwake.message_lease(_queue text, _key text, _id bigint) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN (SELECT w.lease_until FROM pgwake.work w WHERE ((w.queue = message_lease._queue) AND (w.key = message_lease._key) AND (w.ticket = 0) AND (message_lease._id = ANY (w.members))));

CREATE FUNCTION pgwake.message_status(_queue text, _key text, _id bigint, _attempt integer, _due_at timestamp with time zone, _now timestamp with time zone) RETURNS TABLE(is_running boolean, is_blocked boolean)
    LANGUAGE sql STABLE
    AS $$
    SELECT _attempt > 0 AND (SELECT lease_until > _now FROM work
                             WHERE queue = _queue AND key = _key AND ticket = 0 AND _id = ANY (members)) IS TRUE,
           _due_at <= _now AND (SELECT true FROM message WHERE NOT fresh LIMIT 1) IS TRUE
               AND (SELECT true FROM message WHERE queue = _queue AND key = _key AND NOT fresh AND due_at > _now LIMIT 1) IS TRUE
    OFFSET 0
$$;

CREATE FUNCTION pgwake.move_running_aside(_queue text, _range pgwake.scan_range, _now timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE work SET due_at = lease_until, first_due_at = coalesce(first_due_at, due_at)
    WHERE ctid = ANY (ARRAY(
        SELECT running.ctid FROM priorities(_range, NULL) p, LATERAL (
            SELECT ctid FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
              AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
              AND lease_until > _now AND started_at < _now - interval '1 second'
            ORDER BY due_at, id LIMIT 5000 FOR UPDATE SKIP LOCKED) running
        LIMIT 5000));
END $$;

CREATE FUNCTION pgwake.name_after(_tenant text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN (_tenant || chr(1));

CREATE FUNCTION pgwake.name_problem(_field text, _name text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((octet_length(_name) < 1) OR (octet_length(_name) > 255)) THEN (_field || ' must be 1 to 255 bytes long'::text) WHEN (NOT pgwake.is_readable(_name)) THEN (_field || ' must be valid UTF-8'::text) WHEN (convert_to(_name, 'UTF8'::name) = '\x'::bytea) THEN NULL::text ELSE NULL::text END;

CREATE FUNCTION pgwake.next_clock_change(_offset bigint, _from bigint, _until bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    -- No zone changes its clocks and changes them back within this time.
    _step constant bigint := 6 * 86400;
    _before bigint := _from - 1;
    _after bigint;
    _middle bigint;
BEGIN
    LOOP
        _after := least(_before + _step, _until);
        EXIT WHEN utc_offset(_after) <> _offset;
        IF _after = _until THEN
            RETURN NULL;
        END IF;
        _before := _after;
    END LOOP;
    WHILE _after - _before > 1 LOOP
        _middle := (_before + _after) / 2;
        IF utc_offset(_middle) = _offset THEN
            _before := _middle;
        ELSE
            _after := _middle;
        END IF;
    END LOOP;
    RETURN _after;
END $$;

CREATE FUNCTION pgwake.next_due(_queue text, _range pgwake.scan_range, _now timestamp with time zone, OUT next_at timestamp with time zone, OUT passed_over boolean) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _long_running bigint;
BEGIN
    SELECT min(free_at) FILTER (WHERE free_at > _now), bool_or(free_at <= _now) IS TRUE,
           count(*) FILTER (WHERE free_at > _now AND started_at < _now - interval '1 second')
    INTO next_at, passed_over, _long_running
    FROM priorities(_range, NULL) p, LATERAL (
        (SELECT greatest(due_at, lease_until) AS free_at, started_at FROM work
         WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
           AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now AND (start_by IS NULL OR start_by > _now))
        UNION ALL
        (SELECT due_at, NULL FROM work
         WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue AND priority = p.priority
           AND due_at > _now AND due_at < 'infinity'
         ORDER BY due_at LIMIT 1)) level;
    IF _long_running > 500 THEN
        PERFORM move_running_aside(_queue, _range, _now);
    END IF;
END $$;

CREATE FUNCTION pgwake.next_due_tenant(_hash bigint, _priority smallint, _from text, _now timestamp with time zone) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _due record;
BEGIN
    SELECT count(*) AS rows, min(tenant) FILTER (WHERE tenant >= _from COLLATE "C") AS tenant INTO _due
    FROM (SELECT tenant FROM work
          WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash AND priority = _priority AND due_at <= _now
          ORDER BY due_at DESC LIMIT 256) newest;
    IF _due.rows < 256 THEN
        RETURN _due.tenant;
    END IF;
    RETURN (SELECT tenant FROM work
            WHERE queue_hash(queue, keyed, true) = _hash AND priority = _priority AND tenant >= _from COLLATE "C" AND due_at <= _now
            ORDER BY tenant LIMIT 1);
END $$;

CREATE FUNCTION pgwake.next_expiry() RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := statement_timestamp();
BEGIN
    RETURN least((SELECT start_by FROM work WHERE start_by > _now ORDER BY start_by LIMIT 1),
                 (SELECT start_by FROM message WHERE start_by > _now ORDER BY start_by LIMIT 1));
END $$;

CREATE SEQUENCE pgwake.task_id
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE FUNCTION pgwake.next_group_id() RETURNS bigint
    LANGUAGE sql
    RETURN nextval('pgwake.task_id'::regclass);

CREATE FUNCTION pgwake.next_level(_queue text, _keyed boolean, _below integer) RETURNS TABLE(priority smallint, due_at timestamp with time zone, tenant text, served integer)
    LANGUAGE sql STABLE
    AS $$
    SELECT top.priority, top.due_at, coalesce(c.tenant, ''), coalesce(c.served, 0)
    FROM (SELECT first.* FROM (VALUES (false), (true)) part (has_tenant), LATERAL (
              SELECT w.priority, w.due_at FROM work w
              WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(_queue, _keyed, has_tenant) AND w.priority < _below
              ORDER BY w.priority DESC, w.due_at LIMIT 1) first
          ORDER BY first.priority DESC, first.due_at LIMIT 1) top
    LEFT JOIN tenant_cursor c ON c.queue = _queue AND c.keyed = _keyed AND c.priority = top.priority
$$;

CREATE FUNCTION pgwake.notify(_topic text) RETURNS boolean
    LANGUAGE sql
    RETURN (pg_notify(("current_schema"())::text, _topic) IS NULL);

CREATE FUNCTION pgwake.work_topic(_queue text, _keyed boolean) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN (CASE WHEN _keyed THEN 'keyed:'::text ELSE 'plain:'::text END || _queue);

CREATE FUNCTION pgwake.notify_consumers(_queue text) RETURNS boolean
    LANGUAGE sql
    RETURN (pgwake.notify(pgwake.work_topic(_queue, false)) = pgwake.notify(pgwake.work_topic(_queue, true)));

CREATE FUNCTION pgwake.notify_last() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    -- It runs inside the first trigger only if constraints are immediate, and then the commit may be far off.
    _ignored boolean := CASE WHEN pg_trigger_depth() > 1 THEN notify(NEW.topic) ELSE notify_once(NEW.topic) END;
BEGIN
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.notify_on_commit() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    _place tid;
    _ignored boolean;
BEGIN
    IF NEW.created_at < clock_timestamp() - interval '0.5 seconds' THEN
        -- Consumers may have resumed their scans after this row, so they are first told from which second to read again.
        _ignored := notify('late:' || floor(date_part('epoch', NEW.created_at)) || ':' || work_topic(NEW.queue, NEW.keyed));
        _ignored := notify(work_topic(NEW.queue, NEW.keyed));
    ELSIF current_setting('pgwake.own_transaction', true) = 'on' THEN
        _ignored := notify_once(work_topic(NEW.queue, NEW.keyed));
    ELSE
        INSERT INTO commit_notification VALUES (work_topic(NEW.queue, NEW.keyed)) RETURNING ctid INTO _place;
        DELETE FROM commit_notification WHERE ctid = _place;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.notify_once(_topic text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _calls integer := coalesce(nullif(current_setting('pgwake.notify_calls', true), ''), '0')::integer;
    _ignored text;
BEGIN
    -- A transaction takes these locks at most 8 times, as the lock table is small. A serializable one
    -- may yet fail to commit, so nobody may rely on it.
    IF _calls >= 8 OR current_setting('transaction_isolation') = 'serializable' THEN
        RETURN notify(_topic);
    END IF;
    _ignored := set_config('pgwake.notify_calls', (_calls + 1)::text, true);
    RETURN CASE
        WHEN NOT pg_try_advisory_xact_lock_shared(lock_id('committing', _topic)) THEN notify(_topic)
        -- The lock changes every 20 ms, so a stalled notifier silences nobody for longer.
        WHEN pg_try_advisory_xact_lock(
            lock_id('notifier', _topic) # floor(date_part('epoch', clock_timestamp()) * 50)::bigint) THEN notify(_topic)
    END;
END $$;

CREATE FUNCTION pgwake.open_group(name text DEFAULT NULL::text, keep interval DEFAULT NULL::interval) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _id bigint := next_group_id();
    _problem text := coalesce(name_problem('name', name), CASE WHEN keep <= '0' THEN 'keep must be longer than zero' END);
BEGIN
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    PERFORM create_groups(ARRAY[_id], ARRAY[name], ARRAY[date_part('epoch', bounded(keep))], ARRAY[false]);
    RETURN _id;
END $$;

CREATE FUNCTION pgwake.open_range(_filter pgwake.task_filter, _as_of timestamp with time zone, _queue text, _source integer, _priority smallint, _at timestamp with time zone, _id bigint) RETURNS refcursor
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := statement_timestamp();
    _is_reversed boolean := _source >= 2 AND _filter.newest_first;
    _low timestamptz := '-infinity';
    _low_id bigint := -9223372036854775807;
    _high timestamptz := 'infinity';
    _high_id bigint := 9223372036854775807;
    _rows refcursor;
BEGIN
    IF _source >= 2 THEN
        _low := coalesce(_filter.since, _low);
        _high := least(_filter.until, _as_of);
    ELSIF 'scheduled' <> ALL (_filter.states) THEN
        _high := _now;
    ELSIF NOT _filter.states && '{ready, running}' AND _filter.key IS NULL THEN
        _low := _now;
    END IF;
    IF _is_reversed AND _at <= _high THEN
        _high := _at;
        _high_id := _id;
    ELSIF NOT _is_reversed AND _at >= _low THEN
        _low := _at;
        _low_id := _id;
    END IF;

    OPEN _rows NO SCROLL FOR
    SELECT id, at,
           state = ANY (_filter.states) AND happened_at <= _as_of
           AND (_filter.job IS NULL OR job = _filter.job) AND (_filter.tenant IS NULL OR tenant = _filter.tenant)
           AND (_filter.key IS NULL OR key = _filter.key) AND (_filter.group_id IS NULL OR group_id = _filter.group_id)
           AND (_filter.since IS NULL OR happened_at >= _filter.since) AND (_filter.until IS NULL OR happened_at < _filter.until)
           AND (_filter.error_text IS NULL OR strpos(lower(last_error), lower(_filter.error_text)) > 0)
           AND (_filter.error_pattern IS NULL OR error_pattern(last_error) = _filter.error_pattern) AS is_match
    FROM (SELECT * FROM unfinished_rows(_queue, _source, _filter.key, _priority, _low, _low_id, _high) WHERE _source < 2
          UNION ALL
          SELECT * FROM finished_rows(_queue, ('{dead, cancelled, done}'::text[])[_source - 1], _is_reversed, _low, _low_id, _high, _high_id)
          WHERE _source >= 2) candidates;
    RETURN _rows;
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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY SELECT t.state, t.keep IS NOT NULL, t.last_error, t.result FROM tasks t WHERE t.id = _id;
END $$;

CREATE FUNCTION pgwake.override_changed(_queue text, _tenant text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    DELETE FROM limit_override
    WHERE queue = _queue AND per_tenant = (_tenant IS NOT NULL) AND tenant = coalesce(_tenant, '')
      AND NOT paused AND num_nonnulls(weight, concurrency, rate_count, held_until) = 0;
    PERFORM notify_consumers(_queue);
END $$;

CREATE FUNCTION pgwake.overview(_queue text, OUT stats double precision[], OUT running bigint, OUT scheduled bigint, OUT dead bigint, OUT paused boolean) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    SELECT ARRAY[q.backlog, q.backlog_age, q.add_rate, q.dispatch_rate], q.running, q.scheduled, q.dead, q.paused
    INTO stats, running, scheduled, dead, paused FROM queue_overview(ARRAY[_queue], false) q;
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
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := statement_timestamp();
    _floor timestamptz := CASE WHEN _state = 'scheduled' THEN _now ELSE '-infinity' END;
    _ceiling timestamptz := CASE WHEN _state = 'scheduled' THEN 'infinity' ELSE _now END;
    _row record;
BEGIN
    ids := '{}';
    IF as_of IS NULL THEN
        SELECT _now, false, next_priority(_queue, false, NULL), '-infinity', 0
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
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) IN (
                      queue_hash(_queue, false, false), queue_hash(_queue, false, true),
                      queue_hash(_queue, true, false), queue_hash(_queue, true, true))
              AND queue = _queue
              AND lease_until > _now AND member > after_id
            ORDER BY member LIMIT _limit);
        after_at := as_of;
        after_id := ids[cardinality(ids)];
    ELSE
        LOOP
            FOR _row IN
                SELECT id, due_at FROM unfinished_tasks(_queue, after_keyed, after_priority, greatest(after_at, _floor),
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
                after_priority := next_priority(_queue, true, NULL);
            END IF;
        END LOOP;
    END IF;
END $$;

CREATE FUNCTION pgwake.part_end(_part text, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN CASE _part WHEN 'old'::text THEN (_now - '00:00:30'::interval) WHEN 'new'::text THEN _now ELSE 'infinity'::timestamp with time zone END;

CREATE FUNCTION pgwake.part_rows(_queue text, _keyed boolean, _part text, _priority smallint, _has_tenant boolean, _now timestamp with time zone) RETURNS TABLE(due_at timestamp with time zone, is_running boolean, is_blocked boolean)
    LANGUAGE sql STABLE
    AS $$
    (SELECT due_at, (lease_until > _now) IS TRUE, false FROM work
     WHERE NOT _keyed AND _part <> 'dead'
       AND queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, _has_tenant) AND queue = _queue
       AND priority = _priority AND due_at > part_start(_part, _now) AND due_at <= part_end(_part, _now)
     ORDER BY due_at)
    UNION ALL
    (SELECT m.due_at, s.is_running, s.is_blocked
     FROM message m, message_status(m.queue, m.key, m.id, m.attempt, m.due_at, _now) s
     WHERE _keyed AND NOT _has_tenant AND m.queue = _queue
       AND m.priority = _priority AND m.due_at > part_start(_part, _now) AND m.due_at <= part_end(_part, _now)
     ORDER BY m.due_at)
    UNION ALL
    (SELECT NULL, false, false FROM finished
     WHERE _part = 'dead' AND NOT _has_tenant AND queue = _queue AND state = 'dead' ORDER BY finished_at)
$$;

CREATE FUNCTION pgwake.part_start(_part text, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN CASE _part WHEN 'old'::text THEN '-infinity'::timestamp with time zone WHEN 'new'::text THEN (_now - '00:00:30'::interval) ELSE _now END;

CREATE FUNCTION pgwake.pause_tenant(_queue text, _tenant text) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_override (queue, per_tenant, tenant, paused) VALUES (_queue, true, _tenant, true)
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET paused = true;
END $$;

CREATE FUNCTION pgwake.pick_fairly(_claim pgwake.claim_state, _rules pgwake.queue_rules, _keyed boolean) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _below integer := 32768;
    _level record;
    _found record;
    _locked record;
    _admitted record;
    _count integer;
    _last integer;
    _has_moved boolean;
    _taken jsonb;
    _passed_tenants text[];
    _passed_keys text[];
    _moved_keys text[];
BEGIN
    WHILE _claim.room > 0 LOOP
        SELECT * INTO _level FROM next_level(_claim.queue, _keyed, _below);
        EXIT WHEN NOT FOUND;
        _below := _level.priority;
        _has_moved := false;
        _passed_tenants := '{}';

        WHILE _claim.room > 0 AND _level.due_at <= _claim.now LOOP
            -- A tenant's limits allow less for prefetching, so what can start at once is picked first.
            _count := CASE WHEN _rules.for_tenants AND _claim.wanted > 0 THEN least(_claim.wanted, _claim.room) ELSE _claim.room END;
            IF _rules.for_tenants AND _claim.picked IS NOT NULL THEN
                SELECT jsonb_object_agg(tenant, rows) INTO _taken
                FROM (SELECT coalesce(tenant, '') AS tenant, count(*) AS rows FROM work WHERE ctid = ANY (_claim.picked) GROUP BY 1) t;
            END IF;
            _found := find_turns(_claim, _rules, _keyed, _level.priority, _level.tenant, _count,
                                 CASE WHEN _claim.wanted > 0 THEN 'start' ELSE 'prefetch' END, _taken, _passed_keys, _passed_tenants);
            EXIT WHEN _found.weights = 0;
            _locked := lock_turns(_claim, _keyed, _level.priority, _found.turns, _found.weights, _count,
                                  _level.tenant, _level.served, _passed_keys);
            IF _locked.ids IS NULL THEN
                -- Other transactions have locked all that these tenants have.
                _passed_tenants := _passed_tenants || ARRAY(SELECT tenant FROM unnest(_found.turns));
                CONTINUE;
            END IF;

            IF _keyed THEN
                _admitted := admit_tenants_keys(_claim, _level.priority, _locked.keys, _locked.due_ats, _locked.ids, _locked.tenants);
                _claim := _admitted.claim;
                -- A key that was moved gets one more chance, under its own tenant.
                _passed_keys := _passed_keys || ARRAY(
                    SELECT unnest(_locked.keys) EXCEPT (SELECT unnest(_admitted.moved) EXCEPT SELECT unnest(_moved_keys)));
                _moved_keys := _moved_keys || _admitted.moved;
            ELSE
                _last := cardinality(_locked.ids);
                _claim := admit_tasks(_claim, ROW(_locked.places, _locked.ids, _locked.bytes, _locked.has_lapsed,
                                                  _locked.can_prefetch, _locked.is_routine, _level.priority, _locked.due_ats[_last]));
            END IF;

            _last := array_position(_locked.ids, _claim.last_id);
            CONTINUE WHEN _last IS NULL;
            _has_moved := true;
            _level.served := _locked.serveds[_last];
            _level.tenant := CASE WHEN _level.served = 0 THEN name_after(_locked.tenants[_last]) ELSE _locked.tenants[_last] END;
        END LOOP;

        IF _has_moved THEN
            INSERT INTO tenant_cursor VALUES (_claim.queue, _keyed, _level.priority, _level.tenant, _level.served)
            ON CONFLICT (queue, keyed, priority) DO UPDATE SET tenant = excluded.tenant, served = excluded.served;
        END IF;
    END LOOP;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.pick_keys(_claim pgwake.claim_state, _range pgwake.scan_range) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.pick_tasks(_claim pgwake.claim_state, _range pgwake.scan_range) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _queue text := _claim.queue;
    _now timestamptz := _claim.now;
    _room integer := _claim.room;
    _lease_until timestamptz := _claim.lease_until;
    _takes_poison boolean := _claim.poison_policy <> 'none';
    _locked locked_tasks;
BEGIN
    SELECT array_agg(place), array_agg(id), sum(bytes), bool_or(is_lapsed), bool_and(can_prefetch), bool_and(is_routine),
           min(priority), (array_agg(due_at))[count(*)]
    INTO _locked
    -- The rows come in the order of the scan, and the aggregates keep it.
    FROM (SELECT level.* FROM priorities(_range, _now) p, LATERAL (
              SELECT ctid AS place, priority, due_at, id, octet_length(payload) AS bytes, token IS NOT NULL AS is_lapsed,
                     can_prefetch(token, attempt, max_attempts, start_by, _lease_until),
                     is_routine(token, attempt, max_attempts, successor)
              FROM work
              WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _range.hash AND queue = _queue
                AND priority = p.priority AND (due_at, id) > (p.after_due, p.after_id) AND due_at <= _now
                AND is_claimable(lease_until, start_by, _now)
                AND (_takes_poison OR NOT is_poison_candidate(token, attempt, max_attempts))
                AND (successor IS NULL OR try_lock_successor(successor))
              ORDER BY due_at, id LIMIT _room FOR UPDATE SKIP LOCKED) level
          LIMIT _room) locked;
    RETURN CASE WHEN _locked.places IS NULL THEN _claim ELSE admit_tasks(_claim, _locked) END;
END $$;

CREATE FUNCTION pgwake.priorities(_range pgwake.scan_range, _free_by timestamp with time zone) RETURNS TABLE(priority smallint, after_due timestamp with time zone, after_id bigint)
    LANGUAGE sql STABLE
    AS $$
    WITH RECURSIVE level (priority, after_due, after_id) AS (
        SELECT (_range).top, (_range).top_due, (_range).top_id
        UNION ALL
        SELECT below.* FROM level, LATERAL (
            (SELECT w.priority, w.due_at, 0::bigint FROM work w
             WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = (_range).hash
               AND w.priority < level.priority AND w.priority > coalesce((_range).resume, -32769)
               AND (w.lease_until > _free_by AND w.due_at <= _free_by) IS NOT TRUE
             ORDER BY w.priority DESC, w.due_at LIMIT 1)
            UNION ALL
            SELECT (_range).resume, (_range).resume_due, (_range).resume_id WHERE (_range).resume < level.priority
            LIMIT 1) below
    )
    SELECT * FROM level
$$;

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
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _count bigint;
    _key record;
    _purged bigint[];
BEGIN
    IF _state IN ('done', 'dead', 'cancelled') THEN
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE id = ANY (_ids) AND state = _state FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS _count = ROW_COUNT;
        RETURN _count;
    END IF;

    _purged := ARRAY(
        SELECT id FROM work WHERE id = ANY (_ids) AND NOT keyed AND state_of(due_at, lease_until) = _state
        FOR UPDATE SKIP LOCKED);
    PERFORM finish_tasks(_purged, 'purged', NULL, NULL);
    _count := cardinality(_purged);

    FOR _key IN SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_ids) GROUP BY queue, key LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        _purged := ARRAY(
            SELECT id FROM message WHERE id = ANY (_key.ids) AND state_of(due_at, message_lease(queue, key, id)) = _state);
        PERFORM remove_messages(_key.queue, _key.key, _purged, 'purged', NULL);
        _count := _count + cardinality(_purged);
    END LOOP;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.queue_hash(_queue text, _keyed boolean, _has_tenant boolean) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN hashtextextended((_queue COLLATE "C"), (((_keyed)::integer + (2 * (_has_tenant)::integer)))::bigint);

CREATE FUNCTION pgwake.queue_held_back(_queue text) RETURNS TABLE(cause text, per_tenant boolean, seconds double precision)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _rules queue_rules := rules_of(_queue);
    _claim claim_state;
    _keyed boolean;
    _level record;
    _below integer;
    _turns tenant_turn[];
    _tenants text[] := '{}';
BEGIN
    IF NOT _rules.for_queue AND NOT _rules.for_tenants THEN
        RETURN;
    END IF;
    _claim.queue := _queue;
    _claim.now := clock_timestamp();
    _claim.poison_policy := 'any';
    FOREACH _keyed IN ARRAY ARRAY[false, true] LOOP
        _below := 32768;
        WHILE cardinality(_tenants) < 100 LOOP
            SELECT * INTO _level FROM next_level(_queue, _keyed, _below);
            EXIT WHEN NOT FOUND;
            _below := _level.priority;
            _turns := (find_turns(_claim, NULL, _keyed, _level.priority, '', 100 - cardinality(_tenants), 'report')).turns;
            _tenants := _tenants || ARRAY(SELECT tenant FROM unnest(_turns));
        END LOOP;
    END LOOP;
    RETURN QUERY SELECT h.* FROM held_back(_queue, NULL) h WHERE h.cause IS NOT NULL AND _tenants <> '{}';
    IF NOT FOUND AND _rules.for_tenants THEN
        RETURN QUERY SELECT h.* FROM unnest(_tenants) t, held_back(_queue, t) h WHERE h.cause IS NOT NULL LIMIT 1;
    END IF;
END $$;

CREATE FUNCTION pgwake.rules_of(_queue text) RETURNS pgwake.queue_rules
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (
        SELECT ROW(_queue, q.concurrency, q.rate_count, q.rate_period, q.tenant_concurrency, q.tenant_rate_count,
                   q.tenant_rate_period,
                   num_nonnulls(q.concurrency, q.rate_count) > 0
                       OR EXISTS (SELECT FROM limit_override WHERE queue = _queue AND per_tenant = false),
                   num_nonnulls(q.tenant_concurrency, q.tenant_rate_count) > 0
                       OR EXISTS (SELECT FROM limit_override WHERE queue = _queue AND per_tenant = true))::queue_rules
        FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue);
END $$;

CREATE FUNCTION pgwake.queue_limits(_queue text) RETURNS pgwake.queue_rules
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET lock_timeout TO '2s'
    RETURN pgwake.rules_of(_queue);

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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY SELECT readable(unnest(known_queues()));
END $$;

CREATE FUNCTION pgwake.queue_overview(_queues text[], _shared boolean) RETURNS TABLE(name text, backlog bigint, backlog_age double precision, add_rate double precision, dispatch_rate double precision, running bigint, scheduled bigint, dead bigint, paused boolean, is_exact boolean)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := clock_timestamp();
    _names text[] := coalesce(_queues, known_queues());
    _counts part_count[] := count_parts(_names, '{false, true}', '{old, new, future, dead}', _now, 900, _shared);
BEGIN
    RETURN QUERY
    WITH kinds AS (
        SELECT queue, keyed, sum(waiting) FILTER (WHERE part IN ('old', 'new')) AS backlog,
               min(oldest) FILTER (WHERE part IN ('old', 'new')) AS oldest,
               sum(waiting + blocked) FILTER (WHERE part = 'new') AS added,
               coalesce(sum(running) FILTER (WHERE part <> 'future'), 0) AS running_at_head,
               coalesce(sum(running) FILTER (WHERE part = 'future'), 0) AS running_renewed,
               sum(blocked + CASE WHEN part = 'future' THEN waiting ELSE 0 END) AS scheduled,
               sum(waiting) FILTER (WHERE part = 'dead') AS dead, bool_and(is_exact) AS is_exact
        FROM unnest(_counts) GROUP BY queue, keyed
    )
    SELECT readable(queue) COLLATE "default", coalesce(sum(backlog), 0)::bigint, coalesce(date_part('epoch', _now - min(oldest)), 0),
           coalesce(sum(added), 0)::float8 / 30, coalesce(sum(claimed), 0)::float8 / 30, coalesce(sum(running), 0)::bigint,
           coalesce(sum(scheduled), 0)::bigint, coalesce(sum(dead), 0)::bigint,
           (SELECT q.paused FROM queue q WHERE q.name = figures.queue) IS TRUE, bool_and(is_exact) IS NOT FALSE
    FROM (SELECT queue, backlog, oldest, added, NULL::bigint AS claimed,
                 CASE WHEN is_exact THEN running_at_head + running_renewed
                      WHEN keyed THEN greatest(running_at_head, (SELECT tasks FROM count_leases(queue, true, _now)))
                      ELSE running_at_head + greatest(running_renewed, (SELECT tasks FROM count_leases(queue, false, _now)))
                 END AS running,
                 scheduled, dead, is_exact, false AS is_wanted
          FROM kinds
          UNION ALL
          SELECT queue, NULL, NULL, recent, tasks, NULL, NULL, NULL, NULL, false FROM recent_claims(_now)
          UNION ALL
          SELECT unnest(_names), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true) figures
    GROUP BY queue HAVING bool_or(is_wanted) ORDER BY queue;
END $$;

CREATE FUNCTION pgwake.queue_stats(_queue text, _keyed boolean, _is_drained boolean DEFAULT false, OUT backlog bigint, OUT backlog_age double precision, OUT add_rate double precision, OUT dispatch_rate double precision, OUT running bigint) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    backlog := 0;
    backlog_age := 0;
    add_rate := 0;
    IF NOT _is_drained THEN
        SELECT coalesce(sum(c.waiting), 0), coalesce(date_part('epoch', _now - min(c.oldest)), 0), coalesce(sum(c.running), 0),
               coalesce(sum(c.waiting + c.blocked) FILTER (WHERE c.part = 'new'), 0)
        INTO backlog, backlog_age, running, add_rate
        -- The sample is small, because claims ask for these figures.
        FROM unnest(count_parts(ARRAY[_queue], ARRAY[_keyed], '{old, new}', _now, 300, false)) c;
    END IF;
    SELECT (add_rate + coalesce(sum(recent), 0)) / 30, coalesce(sum(tasks), 0)::float8 / 30 INTO add_rate, dispatch_rate
    FROM recent_claims(_now) WHERE queue = _queue AND keyed = _keyed;
END $$;

CREATE FUNCTION pgwake.rate_window(_period double precision) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN pgwake.seconds((_period + LEAST((_period * (0.03)::double precision), (1)::double precision)));

CREATE FUNCTION pgwake.reacquire_dedup_key(_queue text, _key text, _id bigint) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE dedup SET id = _id, finished = false WHERE queue = _queue AND dedup_key = _key AND finished;
    RETURN CASE WHEN FOUND THEN _id ELSE acquire_dedup_key(_queue, _key, _id, NULL) END;
END $$;

CREATE TABLE pgwake.group_counter (
    group_id bigint NOT NULL,
    unfinished bigint DEFAULT 0 NOT NULL,
    done bigint DEFAULT 0 NOT NULL,
    dead bigint DEFAULT 0 NOT NULL,
    cancelled bigint DEFAULT 0 NOT NULL,
    expired bigint DEFAULT 0 NOT NULL,
    purged bigint DEFAULT 0 NOT NULL,
    finished_at timestamp with time zone,
    upkeep_at timestamp with time zone,
    slot smallint NOT NULL
)
WITH (fillfactor='70');

CREATE TABLE pgwake.group_follower (
    task_id bigint NOT NULL,
    group_id bigint NOT NULL,
    member_of bigint,
    require_success boolean NOT NULL
);

CREATE TABLE pgwake.task_group (
    id bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    closed_at timestamp with time zone,
    cancelled_at timestamp with time zone,
    keep interval NOT NULL,
    name text COLLATE pg_catalog."C"
);

CREATE VIEW pgwake.groups AS
 SELECT g.id,
    g.name,
        CASE
            WHEN (c.finished_at IS NOT NULL) THEN 'finished'::text
            WHEN (g.closed_at IS NOT NULL) THEN 'closed'::text
            ELSE 'open'::text
        END AS state,
    ((c.unfinished + c.done) + c.failed) AS members,
    c.unfinished,
    c.done,
    c.dead,
    c.cancelled,
    c.expired,
    c.purged,
    ( SELECT count(*) AS count
           FROM pgwake.group_follower f
          WHERE (f.group_id = g.id)) AS followers,
        CASE
            WHEN (c.finished_at IS NOT NULL) THEN ((c.failed = 0) AND (g.cancelled_at IS NULL))
            ELSE NULL::boolean
        END AS succeeded,
    GREATEST((statement_timestamp() - g.created_at), '00:00:00'::interval) AS age,
    g.created_at,
    g.closed_at,
    g.cancelled_at,
    c.finished_at,
    g.keep
   FROM pgwake.task_group g,
    LATERAL ( SELECT (sum(group_counter.unfinished))::bigint AS unfinished,
            (sum(group_counter.done))::bigint AS done,
            (sum(group_counter.dead))::bigint AS dead,
            (sum(group_counter.cancelled))::bigint AS cancelled,
            (sum(group_counter.expired))::bigint AS expired,
            (sum(group_counter.purged))::bigint AS purged,
            (sum((((group_counter.dead + group_counter.cancelled) + group_counter.expired) + group_counter.purged)))::bigint AS failed,
            max(group_counter.finished_at) AS finished_at
           FROM pgwake.group_counter
          WHERE (group_counter.group_id = g.id)) c;

CREATE FUNCTION pgwake.read_groups(_ids bigint[]) RETURNS SETOF pgwake.groups
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY SELECT * FROM groups WHERE id = ANY (_ids) ORDER BY id DESC;
END $$;

CREATE FUNCTION pgwake.readable(_text text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN pgwake.is_readable(_text) THEN _text ELSE encode(convert_to(_text, 'SQL_ASCII'::name), 'escape'::text) END;

CREATE FUNCTION pgwake.recent_claims(_now timestamp with time zone) RETURNS TABLE(queue text, keyed boolean, tasks bigint, recent bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT queue, keyed, tasks, CASE WHEN newest_due > _now - interval '30 seconds' THEN tasks ELSE 0 END FROM dispatch
    WHERE second = ANY (ARRAY(SELECT floor(date_part('epoch', _now))::bigint - generate_series(0, 29)))
$$;

CREATE FUNCTION pgwake.recheck_cycles(_changes pgwake.group_change[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _version bigint;
BEGIN
    UPDATE group_graph SET version = version + 1 WHERE version >= 0 RETURNING version - 1 INTO _version;
    PERFORM check_cycle(group_id, waits_for) FROM unnest(_changes) WHERE graph_version <> _version;
END $$;

CREATE FUNCTION pgwake.record_failures(_ids bigint[], _errors text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ignored text;
BEGIN
    WITH failed AS MATERIALIZED (
        SELECT w.*, CASE WHEN _errors IS NULL THEN w.lease_until ELSE _now END AS ended_at,
               CASE WHEN _errors IS NULL THEN lease_expired_error() ELSE f.error END AS error
        FROM unnest(_ids, _errors) f (id, error), LATERAL (
            SELECT ctid AS place, keyed, members, worker, started_at, lease_until FROM work WHERE id = f.id OFFSET 0) w
    ), tasks AS (
        UPDATE work w
        SET last_error = f.error,
            history = with_attempt(w.history, ROW(w.attempt, f.worker, f.started_at, f.ended_at, f.error)::failed_attempt)
        FROM failed f WHERE w.ctid = f.place AND NOT f.keyed
        RETURNING w.queue, w.job, coalesce(w.first_due_at, w.due_at) AS due_at, f.started_at, f.ended_at
    ), messages AS (
        UPDATE message m
        SET last_error = f.error,
            history = with_attempt(m.history, ROW(m.attempt, f.worker, f.started_at, f.ended_at, f.error)::failed_attempt)
        FROM (SELECT (SELECT ctid FROM message WHERE id = member) AS message_place, failed.*
              FROM failed, unnest(members) member OFFSET 0) f
        WHERE m.ctid = f.message_place
        RETURNING m.queue, m.job, m.due_at, f.started_at, f.ended_at
    )
    SELECT log_outcomes('failed', array_agg(queue), array_agg(job), NULL, array_agg(due_at), array_agg(started_at),
                        array_agg(ended_at))
    INTO _ignored FROM (TABLE tasks UNION ALL TABLE messages) attempts;
END $$;

CREATE FUNCTION pgwake.recount_holders(_queue text, _tenant text, _holders bigint[], _now timestamp with time zone, _saves boolean, _picked tid[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _live bigint[];
    _lapsed bigint[];
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE lease_until > _now), '{}'), array_agg(id) FILTER (WHERE lease_until <= _now)
    INTO _live, _lapsed
    FROM work
    WHERE id = ANY (_holders) AND token IS DISTINCT FROM slot_lost_token AND (_tenant IS NULL OR coalesce(tenant, '') = _tenant)
      AND (lease_until > _now OR _picked IS NULL OR ctid NOT IN (SELECT unnest(_picked)));
    IF NOT _saves THEN
        RETURN _live;
    END IF;

    IF _lapsed IS NOT NULL THEN
        -- A lease that ran out loses its slot only once it can no longer be renewed. If its row is locked,
        -- a renewal may be committing, so it still counts.
        WITH lost AS (
            UPDATE work SET slot_lost_token = token
            WHERE id = ANY (ARRAY(SELECT id FROM work WHERE id = ANY (_lapsed) AND lease_until <= _now FOR UPDATE SKIP LOCKED))
            RETURNING id
        )
        SELECT _live || ARRAY(SELECT unnest(_lapsed) EXCEPT SELECT id FROM lost) INTO _live;
    END IF;
    UPDATE limit_usage SET holders = _live, recounted = cardinality(_live)
    WHERE queue = _queue AND per_tenant = (_tenant IS NOT NULL) AND tenant = coalesce(_tenant, '')
      AND (cardinality(_live) < cardinality(_holders) OR cardinality(_live) > 2 * recounted);
    RETURN _live;
END $$;

CREATE FUNCTION pgwake.recount_parts(_counts pgwake.part_count[], _now timestamp with time zone, _budget integer) RETURNS pgwake.part_count[]
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN c.total < p.row_limit
               THEN ROW(queue, keyed, part, priorities, c.total - c.running - c.blocked, c.running, c.blocked, c.oldest,
                        true, NULL)::part_count
               ELSE ROW(queue, keyed, part, priorities, greatest(p.waiting, c.total - c.running - c.blocked),
                        greatest(p.running, c.running), greatest(p.blocked, c.blocked), least(p.oldest, c.oldest),
                        is_exact, NULL)::part_count END
        FROM (SELECT *, CASE WHEN is_exact OR cardinality(priorities) = many_priorities() THEN 0
                             WHEN _budget IS NULL THEN 10001 WHEN recount IS NULL THEN 0
                             ELSE least(10001, _budget / count(*) OVER (PARTITION BY is_exact, recount)) END AS row_limit
              FROM unnest(_counts)) p,
        LATERAL (
            SELECT count(*) AS total, count(*) FILTER (WHERE is_running) AS running,
                   count(*) FILTER (WHERE is_blocked AND NOT is_running) AS blocked,
                   min(due_at) FILTER (WHERE NOT is_running AND NOT is_blocked) AS oldest
            FROM (SELECT r.* FROM unnest(p.priorities) priority, (VALUES (false), (true)) tenants (has_tenant),
                       LATERAL (SELECT * FROM part_rows(p.queue, p.keyed, p.part, priority, has_tenant, _now) OFFSET 0) r
                  LIMIT p.row_limit) head) c);
END $$;

CREATE FUNCTION pgwake.recover_batch(_id bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM record_failures(ARRAY[_id], NULL);
    PERFORM CASE WHEN attempt >= max_attempts THEN finish_tasks(members, 'dead', NULL, NULL)
                 ELSE requeue_messages(members, lease_until, false) END
    FROM work WHERE id = _id;
END $$;

CREATE FUNCTION pgwake.refuse_group(_id bigint, _problem text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'pgwake: group % %', _id, _problem USING ERRCODE = 'PW002';
END $$;

CREATE FUNCTION pgwake.refuse_unknown_group(_id bigint) RETURNS void
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT pgwake.refuse_group(_id, 'does not exist: the id is wrong, or the group finished and was cleaned up'::text) AS refuse_group;
END;

CREATE FUNCTION pgwake.rejoin_group(_id bigint) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    PERFORM defer_group_changes();
    INSERT INTO group_change (group_id, retried) VALUES (_id, 1);
END $$;

CREATE FUNCTION pgwake.release_followers(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET lock_timeout TO '250ms'
    AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM group_follower WHERE group_id = _id) OR release_lockable_followers(_id, false) THEN
        RETURN true;
    END IF;
    BEGIN
        RETURN release_lockable_followers(_id, true);
    EXCEPTION WHEN lock_not_available THEN
        RETURN false;
    END;
END $$;

CREATE FUNCTION pgwake.release_lockable_followers(_id bigint, _wait boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _failed boolean := (SELECT NOT succeeded FROM groups WHERE id = _id);
    _reason text := format('group %s did not succeed', _id);
    _followers bigint[] := ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id ORDER BY task_id);
    _locked bigint[];
    _cancelled bigint[];
    _key record;
BEGIN
    IF _wait THEN
        PERFORM FROM work WHERE id = ANY (_followers) AND NOT keyed FOR UPDATE;
    END IF;
    _locked := ARRAY(SELECT id FROM work WHERE id = ANY (_followers) AND NOT keyed FOR UPDATE SKIP LOCKED);
    WITH taken AS (DELETE FROM group_follower WHERE task_id = ANY (_locked) RETURNING task_id, require_success)
    SELECT array_agg(task_id) FILTER (WHERE require_success AND _failed) INTO _cancelled FROM taken;
    PERFORM finish_tasks(_cancelled, 'cancelled', _reason, NULL) WHERE _cancelled IS NOT NULL;
    WITH released AS (
        UPDATE work SET due_at = greatest(first_due_at, _now), first_due_at = NULL WHERE id = ANY (_locked) RETURNING queue
    )
    SELECT count(notify(work_topic(queue, false))) INTO _key FROM (SELECT DISTINCT queue FROM released) queues;

    FOR _key IN
        SELECT queue, key, array_agg(id) AS ids FROM message WHERE id = ANY (_followers) GROUP BY queue, key ORDER BY queue, key
    LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, _wait);
        WITH taken AS (DELETE FROM group_follower WHERE task_id = ANY (_key.ids) RETURNING task_id, require_success)
        SELECT array_agg(task_id) FILTER (WHERE require_success AND _failed) INTO _cancelled FROM taken;
        -- The marker covers the messages if the key has a holder whose snapshot is too old to see them.
        WITH released AS (
            UPDATE message SET due_at = greatest(held_due_at, _now), first_due_at = greatest(held_due_at, _now), held_due_at = NULL
            WHERE id = ANY (_key.ids) RETURNING due_at, priority, tenant
        )
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant)
        SELECT id, id, _key.queue, true, _key.key, due_at, _now, priority, tenant
        FROM (SELECT nextval('task_id') AS id, min(due_at) AS due_at, priority, tenant FROM released GROUP BY priority, tenant) marker;
        -- This also moves a key that nobody holds to where its first message now belongs.
        PERFORM remove_messages(_key.queue, _key.key, coalesce(_cancelled, '{}'), 'cancelled', _reason);
    END LOOP;
    RETURN NOT EXISTS (SELECT FROM group_follower WHERE group_id = _id);
END $$;

CREATE FUNCTION pgwake.release_successors(_ids bigint[], _not_before timestamp with time zone[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _task record;
BEGIN
    PERFORM FROM work WHERE id = ANY (_ids) FOR UPDATE;
    FOR _task IN
        UPDATE work w SET due_at = greatest(w.first_due_at, s.not_before, clock_timestamp()), first_due_at = NULL
        FROM (SELECT (SELECT ctid FROM work WHERE id = given.id) AS place, not_before
              FROM unnest(_ids, _not_before) given (id, not_before) OFFSET 0) s
        WHERE w.ctid = s.place
        RETURNING w.id, w.queue, w.dedup_key
    LOOP
        PERFORM reacquire_dedup_key(_task.queue, _task.dedup_key, _task.id), notify(work_topic(_task.queue, false));
    END LOOP;
END $$;

CREATE FUNCTION pgwake.remove_messages(_queue text, _key text, _ids bigint[], _state text, _error text) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _row work;
BEGIN
    PERFORM finish_tasks(_ids, _state, _error, NULL);
    SELECT * INTO _row FROM work WHERE queue = _queue AND key = _key AND ticket = 0;
    IF _row.members && _ids THEN
        -- The key stays leased, so that nobody else runs it while its holder is still stopping.
        PERFORM requeue_messages(_row.members, clock_timestamp(), true);
        UPDATE work SET revoked = true, members = NULL WHERE id = _row.id;
        PERFORM notify('revoked');
    END IF;
    IF _row.token IS NULL OR (_row.members && _ids AND _row.lease_until <= clock_timestamp()) THEN
        PERFORM notify(work_topic(_queue, true)) WHERE free_keys(_queue, ARRAY[_key]);
    END IF;
END $$;

CREATE FUNCTION pgwake.remove_schedule(_name text) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    DELETE FROM schedule WHERE name = _name;
    RETURN FOUND;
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
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _renewed bigint[];
BEGIN
    WITH locked AS MATERIALIZED (
        SELECT w.ctid AS place, c.n, greatest(w.lease_until, clock_timestamp() + seconds(c.span)) AS until
        FROM unnest(_ids, _tokens, _seconds) WITH ORDINALITY c (id, token, span, n)
        CROSS JOIN LATERAL (
            SELECT ctid, lease_until FROM work WHERE id = c.id AND token = c.token AND NOT revoked
              AND token IS DISTINCT FROM slot_lost_token
            FOR UPDATE SKIP LOCKED) w
        WHERE c.span IS NOT NULL
    ), renewed AS (
        UPDATE work w SET lease_until = l.until, due_at = l.until, first_due_at = coalesce(w.first_due_at, w.due_at)
        FROM locked l WHERE w.ctid = l.place
        RETURNING l.n
    )
    SELECT array_agg(n) INTO _renewed FROM renewed;

    RETURN ARRAY(
        SELECT CASE WHEN c.n IN (SELECT unnest(_renewed)) THEN 'done'
                    ELSE coalesce((SELECT 'locked' FROM work WHERE id = c.id AND token = c.token AND NOT revoked
                                     AND token IS DISTINCT FROM slot_lost_token), 'lost')
               END
        FROM unnest(_ids, _tokens) WITH ORDINALITY c (id, token, n) ORDER BY c.n);
END $$;

CREATE FUNCTION pgwake.replace_task(_task pgwake.new_task, OUT task_id bigint) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER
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
    _holder_id bigint;
    _holder record;
    _target record;
    _is_held boolean;
    _due_at timestamptz;
BEGIN
    LOOP
        SELECT id INTO _holder_id FROM dedup WHERE queue = _task.queue AND dedup_key = _task.dedup_key;
        SELECT id, successor, lease_until > clock_timestamp() AS is_running INTO _holder
        FROM work WHERE id = _holder_id AND NOT keyed FOR UPDATE;
        EXIT WHEN FOUND;
        IF EXISTS (SELECT FROM message WHERE id = _holder_id) THEN
            RAISE invalid_parameter_value USING MESSAGE = format(
                'pgwake: the dedup key belongs to keyed message %s, which cannot be replaced', _holder_id);
        END IF;
        -- The holder has finished. Its window does not count, since the last payload must always run. The key is
        -- locked first, so that the next statement sees the holder if a retry has just brought it back.
        PERFORM FROM dedup WHERE queue = _task.queue AND dedup_key = _task.dedup_key FOR UPDATE;
        DELETE FROM dedup WHERE queue = _task.queue AND dedup_key = _task.dedup_key AND id = _holder_id
          AND NOT EXISTS (SELECT FROM work WHERE id = _holder_id) AND NOT EXISTS (SELECT FROM message WHERE id = _holder_id);
        IF acquire_dedup_key(_task.queue, _task.dedup_key, _task.id, NULL) = _task.id THEN
            PERFORM insert_tasks(ARRAY[_task], true, false);
            task_id := _task.id;
            RETURN;
        END IF;
    END LOOP;

    SELECT id, due_at, created_at INTO _target FROM work WHERE id = _holder.successor FOR UPDATE;
    IF NOT FOUND AND _holder.is_running THEN
        _due_at := _task.due_at;
        _task.due_at := 'infinity';
        _task.notify := false;
        PERFORM insert_tasks(ARRAY[_task], true, false);
        UPDATE work SET first_due_at = _due_at WHERE id = _task.id;
        UPDATE work SET successor = _task.id WHERE id = _holder.id;
        task_id := _task.id;
        RETURN;
    ELSIF NOT FOUND THEN
        SELECT id, due_at, created_at INTO _target FROM work WHERE id = _holder.id;
    END IF;

    task_id := _target.id;
    _is_held := _target.due_at = 'infinity';
    _due_at := least(_task.due_at, _target.created_at + _task.max_delay);
    -- The token is cleared so that a holder whose lease has run out cannot ack the new payload.
    UPDATE work
    SET payload = _task.payload, priority = _task.priority, max_attempts = _task.max_attempts, keep = _task.keep,
        job = _task.job, headers = _task.headers, tenant = _task.tenant, start_by = _task.start_by,
        due_at = CASE WHEN _is_held THEN due_at ELSE _due_at END, first_due_at = CASE WHEN _is_held THEN _due_at END,
        attempt = 0, token = NULL, lease_until = NULL, progress_count = NULL, progress_note = NULL
    WHERE id = task_id;
    -- A consumer that sleeps until the old time finds the new one then, so only an earlier time is news.
    -- A task that is due already may have been passed over while it had expired or was under a limit.
    IF _task.notify AND NOT _is_held AND (_due_at < _target.due_at OR _target.due_at <= clock_timestamp()) THEN
        PERFORM notify(work_topic(_task.queue, false));
    END IF;
END $$;

CREATE FUNCTION pgwake.requeue_messages(_ids bigint[], _due_at timestamp with time zone, _refund_attempt boolean) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE message SET fresh = false, due_at = _due_at, attempt = attempt - _refund_attempt::integer WHERE id = ANY (_ids);
END $$;

CREATE FUNCTION pgwake.requeue_tasks(_ids bigint[], _delays double precision[], _released boolean[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.reschedule(_id bigint, _delay double precision, _run_at timestamp with time zone, _priority smallint) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _due_at timestamptz := CASE WHEN num_nonnulls(_delay, _run_at) > 0 THEN greatest(_now, _now + seconds(_delay), _run_at) END;
    _task record;
BEGIN
    SELECT queue, lease_until INTO _task FROM work WHERE id = _id AND NOT keyed FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        IF _task.lease_until > _now THEN
            RETURN 'lost';
        END IF;
        UPDATE work
        SET priority = coalesce(_priority, priority),
            due_at = CASE WHEN due_at = 'infinity' THEN due_at ELSE coalesce(_due_at, due_at) END,
            first_due_at = CASE WHEN due_at = 'infinity' THEN coalesce(_due_at, first_due_at) END
        WHERE id = _id;
        PERFORM notify(work_topic(_task.queue, false));
        RETURN 'done';
    END IF;

    SELECT queue, key INTO _task FROM message WHERE id = _id;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND NOT keyed), 'lost');
    ELSIF NOT lock_key(_task.queue, _task.key, false) THEN
        RETURN 'locked';
    END IF;
    -- A batch whose lease ran out is taken back first, or its recovery would overwrite the new time.
    PERFORM recover_batch(id), free_keys(queue, ARRAY[key]) FROM work
    WHERE queue = _task.queue AND key = _task.key AND ticket = 0 AND _id = ANY (members) AND lease_until <= _now;
    UPDATE message
    SET priority = coalesce(_priority, priority),
        due_at = CASE WHEN due_at = 'infinity' THEN due_at ELSE coalesce(_due_at, due_at) END,
        first_due_at = CASE WHEN fresh AND due_at < 'infinity' THEN coalesce(_due_at, first_due_at) ELSE first_due_at END,
        held_due_at = CASE WHEN due_at = 'infinity' THEN coalesce(_due_at, held_due_at) END
    WHERE id = _id AND message_lease(queue, key, id) IS NULL
    RETURNING queue, key INTO _task;
    IF NOT FOUND THEN
        RETURN 'lost';
    END IF;
    -- The update makes an ack whose snapshot is too old to see the new time fail to serialize.
    UPDATE work SET due_at = due_at WHERE queue = _task.queue AND key = _task.key AND ticket = 0 AND token IS NOT NULL;
    -- A key that nobody holds moves to where its first message now belongs.
    PERFORM notify(work_topic(queue, true)), free_keys(queue, ARRAY[key]) FROM work
    WHERE queue = _task.queue AND key = _task.key AND ticket = 0 AND token IS NULL;
    RETURN 'done';
END $$;

CREATE FUNCTION pgwake.rest_of(_range pgwake.scan_range, _claim pgwake.claim_state) RETURNS pgwake.scan_range
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((_claim).last_id IS NULL) THEN _range ELSE ROW((_range).hash, (_claim).last_priority, (_claim).last_due, (_claim).last_id, (_range).resume, (_range).resume_due, (_range).resume_id)::pgwake.scan_range END;

CREATE FUNCTION pgwake.resume_scope(_queue text, _tenant text) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    UPDATE limit_override SET paused = false, held_until = NULL
    WHERE queue = _queue AND per_tenant = (_tenant IS NOT NULL) AND tenant = coalesce(_tenant, '');
    PERFORM override_changed(_queue, _tenant);
END $$;

CREATE FUNCTION pgwake.retry_dead(_ids bigint[], OUT retried bigint, OUT blocked_by bigint) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _task finished;
    _holder bigint;
    _marker bigint;
BEGIN
    retried := 0;
    FOR _task IN SELECT * FROM finished WHERE id = ANY (_ids) AND state = 'dead' ORDER BY id FOR UPDATE LOOP
        IF _task.dedup_key IS NOT NULL THEN
            _holder := reacquire_dedup_key(_task.queue, _task.dedup_key, _task.id);
            IF _holder <> _task.id THEN
                blocked_by := _holder;
                CONTINUE;
            END IF;
        END IF;
        IF _task.key IS NULL THEN
            INSERT INTO work (id, queue, keyed, payload, due_at, created_at, priority, max_attempts, dedup_key, keep,
                              last_error, job, headers, tenant, start_by, group_id, after_group, history,
                              progress_count, progress_note)
            VALUES (_task.id, _task.queue, false, _task.payload, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error, _task.job, _task.headers,
                    _task.tenant, _task.start_by, _task.group_id, _task.after_group, _task.history,
                    _task.progress_count, _task.progress_note);
        ELSE
            _marker := nextval('task_id');
            INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant)
            VALUES (_marker, _marker, _task.queue, true, _task.key, _now, _now, _task.priority, _task.tenant);
            INSERT INTO message (id, queue, key, payload, due_at, first_due_at, created_at, priority, max_attempts,
                                 dedup_key, keep, last_error, job, headers, tenant, start_by, group_id, after_group,
                                 history, progress_count, progress_note)
            VALUES (_task.id, _task.queue, _task.key, _task.payload, _now, _now, _task.created_at, _task.priority,
                    _task.max_attempts, _task.dedup_key, _task.keep, _task.last_error, _task.job, _task.headers,
                    _task.tenant, _task.start_by, _task.group_id, _task.after_group, _task.history,
                    _task.progress_count, _task.progress_note);
        END IF;
        DELETE FROM finished WHERE id = _task.id;
        PERFORM rejoin_group(_task.group_id);
        PERFORM notify(work_topic(_task.queue, _task.key IS NOT NULL));
        retried := retried + 1;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.revive(_ids bigint[]) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    RETURN (retry_dead(_ids)).retried;
END $$;

CREATE FUNCTION pgwake.run_schedule(_name text, OUT is_stored boolean, OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _s record;
    _fresh_id bigint;
BEGIN
    SELECT skip_while_unfinished, last_task, options INTO _s FROM stored_schedule WHERE name = _name FOR UPDATE;
    is_stored := FOUND;
    IF NOT is_stored THEN
        is_stored := (SELECT false FROM schedule WHERE name = _name AND NOT stored);
        ids := '{}';
    ELSIF _s.skip_while_unfinished AND is_unfinished(_s.last_task) THEN
        ids := ARRAY[_s.last_task];
        duplicates := '{kept}';
    ELSE
        _fresh_id := nextval('task_id');
        ids := ARRAY[enqueue_tick(_name, clock_timestamp())];
        UPDATE stored_schedule SET last_task = ids[1] WHERE name = _name;
        -- An older id is that of the task which has the dedup key.
        IF ids[1] < _fresh_id THEN
            duplicates := ARRAY[CASE _s.options->>'on_duplicate' WHEN 'replace' THEN 'replaced' ELSE 'kept' END];
        END IF;
    END IF;
END $$;

CREATE FUNCTION pgwake.sample_backlogs() RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    IF NOT can_write('metric_step', 'backlog_point') THEN
        RETURN;
    -- The gap is a little under the shortest step, so that a caller who comes every second misses no interval.
    ELSIF NOT take_step('sample', '9 seconds') THEN
        RETURN;
    END IF;
    WITH busy AS MATERIALIZED (
        SELECT name, backlog, backlog_age, running FROM queue_overview(NULL, true) WHERE backlog + running > 0
    )
    INSERT INTO backlog_point AS t
    SELECT interval_start(_now, s.step), interval_start(_now, s.step) + seconds(s.step) + s.span,
           q.backlog, q.backlog_age, q.running, s.step, q.name
    FROM series_steps() s,
         (TABLE busy UNION ALL
          SELECT '', coalesce(sum(backlog), 0), coalesce(max(backlog_age), 0), coalesce(sum(running), 0) FROM busy) q
    ON CONFLICT (queue, step, at) DO UPDATE
    SET backlog = greatest(t.backlog, excluded.backlog), backlog_age = greatest(t.backlog_age, excluded.backlog_age),
        running = greatest(t.running, excluded.running);
    DELETE FROM backlog_point WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM backlog_point WHERE expires_at < _now ORDER BY expires_at LIMIT 60000));
END $$;

CREATE FUNCTION pgwake.sample_pages(_table regclass, _count integer) RETURNS TABLE(stretch integer, first_row tid, last_row tid, weight bigint)
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _pages bigint := pg_relation_size(_table) / current_setting('block_size')::integer;
    _stretches integer := least(_count, _pages);
BEGIN
    RETURN QUERY
    SELECT n, ('(' || page || ',0)')::tid, ('(' || page || ',65535)')::tid, length
    FROM generate_series(0, _stretches - 1) n,
         LATERAL (SELECT (n + 1) * _pages / _stretches - n * _pages / _stretches AS length) l,
         LATERAL (SELECT n * _pages / _stretches + abs(hashint4(n)::bigint) % length AS page) p;
END $$;

CREATE FUNCTION pgwake.schema_version(OUT version integer, OUT oldest_client integer) RETURNS record
    LANGUAGE sql STABLE
    AS $$SELECT 2, 1$$;

CREATE FUNCTION pgwake.scope_limits(_rules pgwake.queue_rules, _tenant text) RETURNS TABLE(weight integer, concurrency integer, rate_count integer, rate_period double precision, paused boolean, held_until timestamp with time zone)
    LANGUAGE sql STABLE
    AS $$
    SELECT coalesce(o.weight, 1),
           coalesce(o.concurrency, CASE WHEN _tenant IS NULL THEN (_rules).concurrency ELSE (_rules).tenant_concurrency END),
           coalesce(o.rate_count, CASE WHEN _tenant IS NULL THEN (_rules).rate_count ELSE (_rules).tenant_rate_count END),
           coalesce(o.rate_period, CASE WHEN _tenant IS NULL THEN (_rules).rate_period ELSE (_rules).tenant_rate_period END),
           o.paused, o.held_until
    FROM (SELECT) one LEFT JOIN limit_override o
        ON o.queue = (_rules).queue AND o.per_tenant = (_tenant IS NOT NULL) AND o.tenant = coalesce(_tenant, '')
$$;

CREATE FUNCTION pgwake.search(_filter pgwake.task_filter, _limit integer, _bound integer, INOUT as_of timestamp with time zone, INOUT after_queue bytea, INOUT after_source integer, INOUT after_priority smallint, INOUT after_at timestamp with time zone, INOUT after_id bigint, OUT ids bigint[], OUT examined integer, OUT has_more boolean) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _from_queue text COLLATE "C" := convert_from(after_queue, getdatabaseencoding());
    _queue text COLLATE "C";
    _range record;
    _rows refcursor;
    _row record;
    _resumes boolean;
BEGIN
    ids := '{}';
    examined := 0;
    has_more := false;
    as_of := coalesce(as_of, statement_timestamp());
    FOREACH _queue IN ARRAY CASE WHEN _filter.queue IS NOT NULL THEN ARRAY[_filter.queue]
                                 WHEN _filter.states = '{dead}' THEN '{""}' ELSE known_queues() END
    LOOP
        CONTINUE WHEN _queue < _from_queue;
        FOR _range IN SELECT * FROM search_ranges(_filter, _queue) ORDER BY source, priority DESC LOOP
            _resumes := _queue = _from_queue AND examined = 0;
            CONTINUE WHEN _resumes AND (_range.source, after_priority) < (after_source, _range.priority);
            _resumes := _resumes AND _range.source = after_source AND _range.priority = after_priority;
            _rows := open_range(_filter, as_of, _queue, _range.source, _range.priority, CASE WHEN _resumes THEN after_at END, after_id);
            LOOP
                FETCH _rows INTO _row;
                EXIT WHEN NOT FOUND;
                -- A full page goes on to the next row, so that the last page is known to be the last.
                has_more := examined = _bound OR cardinality(ids) = _limit;
                EXIT WHEN has_more;
                IF _row.is_match THEN
                    ids := ids || _row.id;
                END IF;
                examined := examined + 1;
                after_at := _row.at;
                after_id := _row.id;
                IF _resumes IS NOT TRUE THEN
                    _resumes := true;
                    after_queue := convert_to(_queue, getdatabaseencoding());
                    after_source := _range.source;
                    after_priority := _range.priority;
                END IF;
            END LOOP;
            CLOSE _rows;
            IF has_more THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.search_ranges(_filter pgwake.task_filter, _queue text) RETURNS TABLE(source integer, priority smallint)
    LANGUAGE sql STABLE
    AS $$
    SELECT keyed::integer, p.priority FROM (VALUES (false), (true)) kinds (keyed), used_priorities(_queue, keyed) p
    WHERE (_filter).states && '{running, ready, scheduled}' AND (_filter).key IS NULL
    UNION ALL
    SELECT 1, p::smallint FROM (VALUES (1), (0)) levels (p)
    WHERE (_filter).states && '{running, ready, scheduled}' AND (_filter).key IS NOT NULL
    UNION ALL
    SELECT f.source, 0::smallint FROM (VALUES (2, 'dead'), (3, 'cancelled'), (4, 'done')) f (source, state)
    WHERE f.state = ANY ((_filter).states)
      AND (_queue = '' OR (SELECT true FROM finished WHERE queue = _queue AND state = f.state ORDER BY finished_at LIMIT 1))
$$;

CREATE FUNCTION pgwake.series_steps() RETURNS TABLE(step integer, span interval)
    LANGUAGE sql IMMUTABLE
    AS $$
    VALUES (10, interval '15 minutes'), (60, '6 hours'), (900, '168 hours')
$$;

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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    INSERT INTO queue (name, keep_dead) VALUES (_queue, seconds(_seconds))
    ON CONFLICT (name) DO UPDATE SET keep_dead = excluded.keep_dead;
    PERFORM forget_default_queue(_queue);
END $$;

CREATE FUNCTION pgwake.set_limits(_queue text, _concurrency integer, _rate_count integer, _rate_period double precision, _tenant_concurrency integer, _tenant_rate_count integer, _tenant_rate_period double precision) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO queue (name) VALUES (_queue) ON CONFLICT (name) DO NOTHING;
    UPDATE queue
    SET concurrency = _concurrency, rate_count = _rate_count, rate_period = _rate_period,
        tenant_concurrency = _tenant_concurrency, tenant_rate_count = _tenant_rate_count, tenant_rate_period = _tenant_rate_period
    WHERE name = _queue;
    PERFORM forget_default_queue(_queue), notify_consumers(_queue);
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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue)) WHERE _paused;
    INSERT INTO queue (name, paused) VALUES (_queue, _paused) ON CONFLICT (name) DO UPDATE SET paused = _paused;
    PERFORM forget_default_queue(_queue);
    PERFORM notify(work_topic(_queue, keyed)) FROM unnest(ARRAY[false, true]) keyed WHERE NOT _paused;
END $$;

CREATE FUNCTION pgwake.set_schedule(_name text, _rule pgwake.tick_rule, _cron text, _missed text, _skip boolean, _queue text, _key text, _payload bytea, _option_names text[], _option_values text[]) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now constant timestamptz := clock_timestamp();
    _options constant jsonb := jsonb_object(_option_names, _option_values);
    _start timestamptz;
    _stored boolean;
BEGIN
    BEGIN
        IF tick_after(_rule, _now) IS NULL THEN
            RETURN 'all of its ticks are in the past';
        END IF;
    EXCEPTION WHEN invalid_parameter_value THEN
        RETURN format('the database server does not know the time zone "%s"', _rule.zone);
    END;
    -- The update changes nothing. It locks the row, so that calls for one name take turns.
    INSERT INTO schedule AS s (name, last_tick, stored) VALUES (_name, _now, true)
    ON CONFLICT (name) DO UPDATE SET stored = s.stored RETURNING stored INTO _stored;
    IF NOT _stored THEN
        RETURN 'a schedule of that name is declared in code; take it out of the code and remove it first';
    END IF;
    -- An unchanged rule keeps the ticks that it owes. A changed one has no ticks in the past.
    SELECT CASE WHEN rule = _rule THEN handled_until ELSE greatest(handled_until, _now) END INTO _start
    FROM stored_schedule WHERE name = _name FOR UPDATE;
    _start := coalesce(_start, _now);
    INSERT INTO stored_schedule (
        name, rule, cron, missed, skip_while_unfinished, handled_until, next_tick, queue, key, payload, options)
    VALUES (_name, _rule, _cron, _missed, _skip, _start, tick_after(_rule, _start), _queue, _key, _payload, _options)
    ON CONFLICT (name) DO UPDATE
    SET rule = _rule, cron = _cron, missed = _missed, skip_while_unfinished = _skip, handled_until = _start,
        next_tick = excluded.next_tick, queue = _queue, key = _key, payload = _payload, options = _options,
        last_error = NULL;
    PERFORM notify('maintenance');
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.set_schedule_paused(_name text, _paused boolean) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now constant timestamptz := clock_timestamp();
BEGIN
    UPDATE schedule SET paused = _paused, last_tick = greatest(last_tick, _now)
    WHERE name = _name AND NOT stored AND paused <> _paused;
    UPDATE stored_schedule
    SET paused = _paused, handled_until = greatest(handled_until, _now),
        next_tick = tick_after(rule, greatest(handled_until, _now))
    WHERE name = _name AND paused <> _paused;
    IF FOUND THEN
        PERFORM notify('maintenance');
    END IF;
    RETURN EXISTS (SELECT FROM schedule WHERE name = _name);
END $$;

CREATE FUNCTION pgwake.set_tenant_limits(_queue text, _tenant text, _weight integer, _concurrency integer, _rate_count integer, _rate_period double precision) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_override (queue, per_tenant, tenant, weight, concurrency, rate_count, rate_period)
    VALUES (_queue, true, _tenant, _weight, _concurrency, _rate_count, _rate_period)
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET weight = _weight, concurrency = _concurrency, rate_count = _rate_count, rate_period = _rate_period;
    PERFORM override_changed(_queue, _tenant);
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
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN settle(_ids, _tokens, _actions, _delays, _errors, _results, ARRAY(
        SELECT (SELECT ctid FROM work WHERE id = c.id AND c.action IS NULL) FROM unnest(_ids, _actions) c (id, action)));
END $$;

CREATE FUNCTION pgwake.settle(_ids bigint[], _tokens bigint[], _actions text[], _delays double precision[], _errors text[], _results bytea[], _places tid[]) RETURNS text[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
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

CREATE FUNCTION pgwake.settle_claims(_ids bigint[], _tokens bigint[], _actions text[], _delays double precision[], _errors text[], _results bytea[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.settle_part(_id bigint, _token bigint, _culprit bigint, _action text, _delay double precision, _error text, _result bytea) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _members bigint[];
    _position integer;
BEGIN
    SELECT members INTO _members FROM work WHERE id = _id AND token = _token FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND token = _token), 'lost');
    END IF;
    -- A batch that was cancelled has no members, and settle_claims reports it as lost.
    _position := array_position(_members, _culprit);
    IF _position > 1 THEN
        PERFORM finish_tasks(_members[:_position - 1], 'done', NULL, array_fill(_result, ARRAY[_position - 1]));
    END IF;
    IF _position IS NOT NULL THEN
        PERFORM requeue_messages(_members[_position + 1:], clock_timestamp(), true);
        UPDATE work SET members = ARRAY[_culprit] WHERE id = _id;
    END IF;
    RETURN (settle_claims(ARRAY[_id], ARRAY[_token], ARRAY[_action], ARRAY[_delay], ARRAY[_error], ARRAY[NULL::bytea]))[1];
END $$;

CREATE FUNCTION pgwake.should_check_log() RETURNS boolean
    LANGUAGE sql
    RETURN ((random() < (0.01)::double precision) AND (current_setting('transaction_isolation'::text) = 'read committed'::text));

CREATE FUNCTION pgwake.start_scan(_hash bigint, _now timestamp with time zone, _resume smallint, _resume_due timestamp with time zone, _resume_id bigint) RETURNS pgwake.scan_range
    LANGUAGE plpgsql
    AS $$
DECLARE
    _priority smallint;
    _due_at timestamptz;
    _id bigint;
BEGIN
    SELECT priority, due_at, id INTO _priority, _due_at, _id FROM work
    WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = _hash AND priority > coalesce(_resume, -32769)
      AND (start_by IS NULL OR start_by > _now)
    ORDER BY priority DESC, due_at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN ROW(_hash, _priority, _due_at, _id - 1, _resume, _resume_due, _resume_id)::scan_range
                ELSE ROW(_hash, _resume, _resume_due, _resume_id, _resume, _resume_due, _resume_id)::scan_range END;
END $$;

CREATE FUNCTION pgwake.state_of(_due_at timestamp with time zone, _lease_until timestamp with time zone) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (_lease_until > statement_timestamp()) THEN 'running'::text WHEN (_due_at > statement_timestamp()) THEN 'scheduled'::text ELSE 'ready'::text END;

CREATE FUNCTION pgwake.storable(_utf8 bytea) RETURNS text
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    RETURN convert_from(_utf8, 'UTF8');
EXCEPTION WHEN untranslatable_character THEN
    RETURN encode(_utf8, 'escape');
END $$;

CREATE FUNCTION pgwake.store_heartbeat(_id bigint, _name text, _version text, _label text, _plain_queues text[], _keyed_queues text[], _threads integer, _busy_threads integer, _listening boolean, _uptime double precision) RETURNS integer
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    IF can_write('heartbeat') THEN
        INSERT INTO heartbeat
        VALUES (_id, _now - seconds(_uptime), _now, _threads, _busy_threads, _listening, _name, _version, _label,
                _plain_queues, _keyed_queues)
        ON CONFLICT (id) DO UPDATE
        SET seen_at = _now, busy_threads = _busy_threads, listening = _listening, plain_queues = _plain_queues,
            keyed_queues = _keyed_queues;
        DELETE FROM heartbeat WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM heartbeat WHERE seen_at <= _now - interval '1 hour' FOR UPDATE SKIP LOCKED));
        RETURN (SELECT 1 + count(*) FROM heartbeat
                WHERE id <> _id AND seen_at > _now - interval '1 minute' AND busy_threads < threads AND listening
                  AND plain_queues = _plain_queues AND keyed_queues = _keyed_queues);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.store_progress(_ids bigint[], _tokens bigint[], _counts bigint[], _notes bytea[]) RETURNS bigint[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _skipped bigint[];
BEGIN
    WITH reported AS MATERIALIZED (
        SELECT r.id, r.token, r.count, storable(r.note) AS note, w.*
        FROM unnest(_ids, _tokens, _counts, _notes) r (id, token, count, note) LEFT JOIN LATERAL (
            SELECT ctid AS place, keyed, (SELECT ctid FROM message WHERE id = members[1]) AS message_place
            FROM work WHERE id = r.id AND token = r.token FOR UPDATE SKIP LOCKED) w ON true
    ), tasks AS (
        UPDATE work w SET progress_count = r.count, progress_note = r.note
        FROM reported r WHERE w.ctid = r.place AND NOT r.keyed
    ), messages AS (
        UPDATE message m SET progress_count = r.count, progress_note = r.note FROM reported r WHERE m.ctid = r.message_place
    )
    SELECT array_agg(id) INTO _skipped FROM reported r
    WHERE place IS NULL AND (SELECT true FROM work WHERE id = r.id AND token = r.token);
    RETURN coalesce(_skipped, '{}');
END $$;

CREATE FUNCTION pgwake.survey(_queues text[], _keyed boolean[]) RETURNS SETOF pgwake.claim_result
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    AS $$
BEGIN
    RETURN QUERY
    SELECT c.* FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n),
                    claim_v2(q.name, q.keyed, 0, 0, 0, 'any', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL) c
    ORDER BY q.n;
END $$;

CREATE FUNCTION pgwake.take_step(_name text, _gap interval) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    -- A time in the future means that the clock was set back.
    UPDATE metric_step SET ran_at = _now WHERE name = (
        SELECT name FROM metric_step WHERE name = _name AND (ran_at <= _now - _gap OR ran_at > _now + '1 minute')
        FOR UPDATE SKIP LOCKED);
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.task_details(_ids bigint[], _bytes integer, _with_history boolean) RETURNS TABLE(id bigint, queue text, key text, state text, attempt integer, max_attempts integer, priority smallint, payload bytea, payload_size integer, last_error text, result bytea, created_at timestamp with time zone, due_at timestamp with time zone, finished_at timestamp with time zone, job text, headers text[], tenant text, dedup_key text, expires_at timestamp with time zone, group_id bigint, after_group bigint, worker text, started_at timestamp with time zone, lease_until timestamp with time zone, progress_count bigint, progress_note text, reason text, waits_for bigint, failed_attempts integer[], failed_workers text[], failed_starts timestamp with time zone[], failed_ends timestamp with time zone[], failed_errors text[])
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY
    WITH task AS (
        SELECT w.n, t.*, t.key IS NOT NULL AS keyed, r.reason, r.waits_for
        FROM unnest(_ids) WITH ORDINALITY w (id, n)
        CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
        LEFT JOIN LATERAL (SELECT * FROM wait_reason(t.id, t.queue, t.key, t.tenant, t.state, t.attempt, t.expires_at, t.after_group)
                           WHERE t.state IN ('ready', 'scheduled') OFFSET 0) r ON true
    ), scope AS MATERIALIZED (
        -- These reasons are costly to find, and the same for all of a tenant's tasks in a queue.
        SELECT s.*, CASE WHEN is_held_by_limit(rules_of(s.queue), s.tenant, statement_timestamp()) THEN 'limit'
                         WHEN is_consumed(s.queue, s.keyed) THEN 'backlog' ELSE 'no_worker' END AS reason
        FROM (SELECT DISTINCT t.queue, t.keyed, t.tenant FROM task t WHERE t.state = 'ready' AND t.reason IS NULL) s
    )
    SELECT t.id, readable(t.queue), readable(t.key), t.state, t.attempt, t.max_attempts, t.priority::smallint,
           substr(t.payload, 1, _bytes), octet_length(t.payload), readable(t.last_error), substr(t.result, 1, _bytes),
           t.created_at, t.due_at, t.finished_at, readable(t.job), h.pairs, readable(t.tenant),
           readable(t.dedup_key), t.expires_at, t.group_id, t.after_group, t.worker, t.started_at, t.lease_until,
           t.progress_count, t.progress_note,
           coalesce(t.reason, (SELECT s.reason FROM scope s WHERE t.state = 'ready' AND s.queue = t.queue AND s.keyed = t.keyed
                                 AND s.tenant IS NOT DISTINCT FROM t.tenant LIMIT 1)),
           t.waits_for, a.numbers, a.workers, a.starts, a.ends, a.errors
    FROM task t
    CROSS JOIN LATERAL (SELECT array_agg(readable(part)) AS pairs
                        FROM jsonb_each_text(t.headers) e, unnest(ARRAY[e.key, e.value]) part) h
    CROSS JOIN LATERAL (
        SELECT array_agg(f.attempt) AS numbers, array_agg(f.worker) AS workers, array_agg(f.started_at) AS starts,
               array_agg(f.ended_at) AS ends, array_agg(readable(f.error)) AS errors
        FROM unnest(CASE WHEN _with_history THEN coalesce(
            (SELECT history FROM work s WHERE s.id = t.id), (SELECT history FROM message s WHERE s.id = t.id),
            (SELECT history FROM finished s WHERE s.id = t.id)) END) f) a
    ORDER BY t.n;
END $$;

CREATE FUNCTION pgwake.task_held_back(_id bigint) RETURNS TABLE(cause text, per_tenant boolean, seconds double precision)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY SELECT h.* FROM tasks t, held_back(t.queue, coalesce(t.tenant, '')) h WHERE t.id = _id AND t.state = 'ready';
END $$;

CREATE FUNCTION pgwake.tenant_settings(_queue text, _from text, _limit integer) RETURNS TABLE(tenant text, weight integer, concurrency integer, rate_count integer, rate_period double precision, paused boolean, held_for double precision)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    RETURN QUERY
    SELECT o.tenant, o.weight, o.concurrency, o.rate_count, o.rate_period, o.paused,
           CASE WHEN o.held_until > _now THEN date_part('epoch', o.held_until - _now) END
    FROM limit_override o
    WHERE o.queue = _queue AND o.per_tenant = true AND o.tenant >= _from COLLATE "C" AND o.tenant <> ''
      AND (o.paused OR o.held_until > _now OR num_nonnulls(o.weight, o.concurrency, o.rate_count) > 0)
    ORDER BY o.tenant LIMIT _limit;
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
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _enqueue boolean;
BEGIN
    UPDATE schedule SET last_tick = _tick, ticked_at = CASE WHEN paused THEN ticked_at ELSE _tick END
    WHERE name = _name AND last_tick < _tick
    RETURNING NOT paused INTO _enqueue;
    RETURN _enqueue IS TRUE;
END $$;

CREATE FUNCTION pgwake.tick_after(_rule pgwake.tick_rule, _time timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET "TimeZone" TO 'UTC'
    AS $$
DECLARE
    _from bigint := floor(extract(epoch FROM _time)) + 1;
    _offset bigint;
    _tick bigint;
    _change bigint;
    _shift bigint;
BEGIN
    IF _rule.every IS NOT NULL THEN
        RETURN date_bin(_rule.every, _time, 'epoch') + _rule.every;
    END IF;
    PERFORM set_config('timezone', _rule.zone, true);
    _offset := utc_offset(_from - 1);
    -- Each turn searches as if the offset never changed, and starts again from the change if it does.
    LOOP
        _tick := extract(epoch FROM cron_wall_time(_rule, to_timestamp(_from + _offset) AT TIME ZONE 'UTC')) - _offset;
        IF _tick IS NULL THEN
            RETURN NULL;
        END IF;
        _change := next_clock_change(_offset, _from, _tick);
        IF _change IS NOT NULL THEN
            _shift := utc_offset(_change) - _offset;
            IF _rule.fixed_time AND _tick < _change + _shift THEN
                -- The clocks skip this time, so it ticks at the end of the gap.
                RETURN to_timestamp(_change);
            END IF;
            _from := _change;
            _offset := _offset + _shift;
        ELSE
            _shift := utc_offset(_tick - 86400) - _offset;
            IF NOT (_rule.fixed_time AND _shift > 0 AND utc_offset(_tick - _shift) <> _offset) THEN
                RETURN to_timestamp(_tick);
            END IF;
            -- The clocks went back and show this time for the second time.
            _from := _tick + 1;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.tick_schedules(_queues text[]) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '50ms'
    AS $$
DECLARE
    _now constant timestamptz := clock_timestamp();
    -- Each schedule takes a subtransaction, and more than 64 of those slow down every other session.
    _most_schedules constant integer := 25;
    _most_ticks constant integer := 100;
    _name text;
    _count integer := 0;
    _more boolean := false;
    _next timestamptz;
BEGIN
    -- State from the future means that the clock was set back, which advance_schedule deals with.
    UPDATE stored_schedule SET next_tick = _now WHERE name = ANY (ARRAY(
        SELECT name FROM stored_schedule
        WHERE queue = ANY (_queues) AND NOT paused AND handled_until > _now + interval '1 minute'
        FOR UPDATE SKIP LOCKED));
    FOR _name IN
        SELECT name FROM unnest(_queues) q, LATERAL (
            SELECT name, next_tick FROM stored_schedule WHERE queue = q AND NOT paused AND next_tick <= _now
            ORDER BY next_tick LIMIT _most_schedules FOR UPDATE SKIP LOCKED) due
        ORDER BY next_tick LIMIT _most_schedules
    LOOP
        _count := _count + 1;
        BEGIN
            _more := advance_schedule(_name, _now, _most_ticks) = _most_ticks OR _more;
        EXCEPTION WHEN OTHERS THEN
            -- One schedule's trouble must not stop the others or the rest of the maintenance.
            UPDATE stored_schedule SET last_error = SQLERRM, next_tick = _now + interval '1 second' WHERE name = _name;
        END;
    END LOOP;
    IF _more OR _count = _most_schedules THEN
        RETURN _now;
    END IF;
    SELECT min((SELECT min(next_tick) FROM stored_schedule WHERE queue = q AND NOT paused)) INTO _next
    FROM unnest(_queues) q;
    -- A tick that is still due is locked by another transaction, which may yet roll back.
    RETURN CASE WHEN _next <= _now THEN _now + interval '250 milliseconds' ELSE _next END;
END $$;

CREATE FUNCTION pgwake.time_series(_queue text, _seconds double precision) RETURNS TABLE(at timestamp with time zone, step integer, done bigint, failed bigint, dead bigint, expired bigint, backlog bigint, backlog_age double precision, running bigint)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := statement_timestamp();
    _step integer := (SELECT min(step) FROM series_steps() WHERE span >= seconds(_seconds));
    _since timestamptz := interval_start(_now - seconds(_seconds), _step);
BEGIN
    RETURN QUERY
    SELECT at, _step, sum(done)::bigint, sum(failed)::bigint, sum(dead)::bigint, sum(expired)::bigint,
           max(backlog), max(backlog_age), max(running)
    FROM (SELECT at, done, failed, dead, expired, NULL::bigint AS backlog, NULL::float8 AS backlog_age, NULL::bigint AS running
          FROM throughput_point WHERE queue = _queue AND step = _step AND at >= _since
          UNION ALL
          SELECT interval_start(at, _step), done, failed, dead, expired, NULL, NULL, NULL
          FROM metric_log WHERE _queue IN ('', queue) AND at >= _since
          UNION ALL
          SELECT at, 0, 0, 0, 0, backlog, backlog_age, running
          FROM backlog_point WHERE queue = _queue AND step = _step AND at >= _since
          UNION ALL
          -- A sample that has no row for the queue found it idle.
          SELECT at, 0, 0, 0, 0, 0, 0, 0 FROM backlog_point WHERE queue = '' AND step = _step AND at >= _since
          UNION ALL
          SELECT at, 0, 0, 0, 0, NULL, NULL, NULL FROM generate_series(_since, _now, seconds(_step)) at) points
    WHERE at <= _now GROUP BY at ORDER BY at;
END $$;

CREATE FUNCTION pgwake.try_close_group(_id bigint) RETURNS boolean
    LANGUAGE sql
    SET lock_timeout TO '200ms'
    RETURN pgwake.close_group(_id);

CREATE FUNCTION pgwake.try_lock_keys(_queue text, _keys text[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _locked text[];
    _rowless text[];
BEGIN
    SELECT array_agg(k.key) FILTER (WHERE got.key IS NOT NULL),
           -- NOT EXISTS would let the planner read the whole table into a hash.
           array_agg(k.key) FILTER (WHERE got.key IS NULL AND (
               SELECT true FROM work WHERE queue = _queue AND key = k.key AND ticket = 0) IS NULL)
    INTO _locked, _rowless
    FROM unnest(_keys) k (key) LEFT JOIN LATERAL (
        SELECT key FROM work WHERE queue = _queue AND key = k.key AND ticket = 0 FOR UPDATE SKIP LOCKED) got ON true;
    IF _rowless IS NULL THEN
        RETURN coalesce(_locked, '{}');
    END IF;

    WITH created AS (
        INSERT INTO work (id, ticket, queue, keyed, key, due_at, created_at, priority, tenant)
        SELECT nextval('task_id'), 0, _queue, true, k.key, coalesce(oldest.due_at, clock_timestamp()),
               clock_timestamp(), coalesce(oldest.priority, 0), oldest.tenant
        FROM unnest(_rowless) k (key) LEFT JOIN LATERAL (
            SELECT due_at, priority, tenant FROM work WHERE queue = _queue AND key = k.key AND ticket > 0
            ORDER BY ticket LIMIT 1) oldest ON true
        -- This stops at the first marker that it cannot lock, so that two claims do not each get half.
        WHERE (SELECT true FROM (SELECT ctid FROM work WHERE queue = _queue AND key = k.key AND ticket > 0
                                 ORDER BY ticket LIMIT 100) marker
               WHERE (SELECT true FROM work WHERE ctid = marker.ctid FOR UPDATE SKIP LOCKED) IS NULL LIMIT 1) IS NULL
        ON CONFLICT DO NOTHING
        RETURNING key
    )
    SELECT _locked || array_agg(key) INTO _locked FROM created;
    RETURN coalesce(_locked, '{}');
END $$;

CREATE FUNCTION pgwake.try_lock_successor(_successor bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM FROM work WHERE id = _successor FOR UPDATE SKIP LOCKED;
    RETURN FOUND OR NOT is_replaced(_successor);
END $$;

CREATE FUNCTION pgwake.unfinished_delta(_change pgwake.group_change) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN (((((((_change).added + (_change).retried) - (_change).done) - (_change).dead) - (_change).cancelled) - (_change).expired) - (_change).purged);

CREATE FUNCTION pgwake.unfinished_rows(_queue text, _source integer, _key text, _priority smallint, _after timestamp with time zone, _after_id bigint, _until timestamp with time zone) RETURNS TABLE(id bigint, at timestamp with time zone, state text, job text, tenant text, key text, group_id bigint, last_error text, happened_at timestamp with time zone)
    LANGUAGE sql STABLE
    AS $$
    (SELECT id, at, state_of(due_at, lease_until), job, tenant, key, group_id, last_error, created_at
     FROM ((SELECT due_at AS at, * FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, false) AND queue = _queue
              AND priority = _priority AND (due_at, id) > (_after, _after_id) AND due_at <= _until
              AND (first_due_at IS NULL OR due_at = 'infinity')
            ORDER BY due_at, id)
           UNION ALL
           (SELECT due_at, * FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, true) AND queue = _queue
              AND priority = _priority AND (due_at, id) > (_after, _after_id) AND due_at <= _until
              AND (first_due_at IS NULL OR due_at = 'infinity')
            ORDER BY due_at, id)
           UNION ALL
           (SELECT first_due_at, * FROM work
            WHERE queue = _queue AND NOT keyed AND priority = _priority AND (first_due_at, id) > (_after, _after_id)
              AND first_due_at IS NOT NULL AND first_due_at <= _until AND due_at < 'infinity'
            ORDER BY first_due_at, id)) ranges
     WHERE _source = 0 ORDER BY at, id)
    UNION ALL
    (SELECT id, due_at, state_of(due_at, CASE WHEN attempt > 0 THEN message_lease(queue, key, id) END),
            job, tenant, key, group_id, last_error, created_at
     FROM message
     WHERE _source = 1 AND _key IS NULL AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
    UNION ALL
    (SELECT id, first_due_at, state_of(due_at, CASE WHEN attempt > 0 THEN message_lease(queue, key, id) END),
            job, tenant, key, group_id, last_error, created_at
     FROM message
     WHERE _source = 1 AND queue = _queue AND key = _key AND fresh = (_priority = 0) AND (first_due_at, id) > (_after, _after_id)
     ORDER BY first_due_at, id)
$$;

CREATE FUNCTION pgwake.unfinished_tasks(_queue text, _keyed boolean, _priority smallint, _after timestamp with time zone, _after_id bigint, _until timestamp with time zone) RETURNS TABLE(id bigint, due_at timestamp with time zone, created_at timestamp with time zone, state text)
    LANGUAGE sql STABLE
    AS $$
    (SELECT id, due_at, created_at, state_of(due_at, lease_until)
     FROM ((SELECT id, due_at, created_at, lease_until FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, false) AND queue = _queue
              AND priority = _priority AND (due_at, id) > (_after, _after_id) AND due_at <= _until
            ORDER BY due_at, id)
           UNION ALL
           (SELECT id, due_at, created_at, lease_until FROM work
            WHERE queue_hash(queue, keyed, tenant IS NOT NULL) = queue_hash(_queue, false, true) AND queue = _queue
              AND priority = _priority AND (due_at, id) > (_after, _after_id) AND due_at <= _until
            ORDER BY due_at, id)) both_ranges
     WHERE NOT _keyed
     ORDER BY due_at, id)
    UNION ALL
    (SELECT id, due_at, created_at,
            state_of(due_at, CASE WHEN attempt > 0 THEN message_lease(queue, key, id) END)
     FROM message
     WHERE _keyed AND queue = _queue AND priority = _priority
       AND (due_at, id) > (_after, _after_id) AND due_at <= _until
     ORDER BY due_at, id)
$$;

CREATE FUNCTION pgwake.used_priorities(_queue text, _keyed boolean) RETURNS TABLE(priority smallint)
    LANGUAGE sql STABLE
    AS $$
    WITH RECURSIVE level (bound) AS (
        SELECT 32768
        UNION ALL
        SELECT CASE WHEN _keyed THEN
                   (SELECT m.priority FROM message m WHERE m.queue = _queue AND m.priority < bound AND m.due_at > '-infinity'
                    ORDER BY m.priority DESC, m.due_at LIMIT 1)
               ELSE
                   (SELECT max(top.priority) FROM (VALUES (false), (true)) part (has_tenant), LATERAL (
                        SELECT w.priority FROM work w
                        WHERE queue_hash(w.queue, w.keyed, w.tenant IS NOT NULL) = queue_hash(_queue, false, has_tenant)
                          AND w.queue = _queue AND w.priority < bound
                        ORDER BY w.priority DESC, w.due_at LIMIT 1) top)
               END
        FROM level WHERE bound IS NOT NULL
    )
    SELECT bound::smallint FROM level WHERE bound < 32768
$$;

CREATE FUNCTION pgwake.utc_offset(_time bigint) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN (date_part('timezone'::text, to_timestamp((_time)::double precision)))::bigint;

CREATE FUNCTION pgwake.wait_reason(_id bigint, _queue text, _key text, _tenant text, _state text, _attempt integer, _expires_at timestamp with time zone, _after_group bigint, OUT reason text, OUT waits_for bigint) RETURNS record
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _now timestamptz := statement_timestamp();
    _is_held boolean;
BEGIN
    IF _key IS NULL THEN
        _is_held := (SELECT due_at = 'infinity' FROM work WHERE id = _id);
    ELSE
        _is_held := (SELECT due_at = 'infinity' FROM message WHERE id = _id);
        waits_for := (SELECT nullif(id, _id) FROM message
                      WHERE queue = _queue AND key = _key AND (start_by IS NULL OR start_by > _now)
                      ORDER BY fresh, first_due_at, id LIMIT 1);
    END IF;
    reason := CASE
        WHEN _expires_at <= _now THEN 'expired'
        WHEN _is_held AND _after_group IS NOT NULL THEN 'group'
        WHEN _is_held THEN 'predecessor'
        WHEN _state = 'scheduled' AND _attempt > 0 THEN 'retry'
        WHEN _state = 'scheduled' THEN 'delay'
        WHEN EXISTS (SELECT FROM queue WHERE name = _queue AND paused) THEN 'paused'
        WHEN waits_for IS NOT NULL THEN 'key' END;
    waits_for := CASE reason WHEN 'group' THEN _after_group WHEN 'key' THEN waits_for END;
END $$;

CREATE FUNCTION pgwake.with_attempt(_history pgwake.failed_attempt[], _attempt pgwake.failed_attempt) RETURNS pgwake.failed_attempt[]
    LANGUAGE sql IMMUTABLE
    RETURN (CASE WHEN (cardinality(_history) >= 20) THEN ((_history)[:1] || (_history)[3:]) ELSE _history END || _attempt);

CREATE FUNCTION pgwake.with_stats(_result pgwake.claim_result, _queue text, _keyed boolean, _is_drained boolean) RETURNS pgwake.claim_result
    LANGUAGE plpgsql
    AS $$
DECLARE
    _stats record := queue_stats(_queue, _keyed, _is_drained);
BEGIN
    _result.backlog := _stats.backlog;
    _result.backlog_age := _stats.backlog_age;
    _result.add_rate := _stats.add_rate;
    _result.dispatch_rate := _stats.dispatch_rate;
    RETURN _result;
END $$;

CREATE AGGREGATE pgwake.histogram(smallint, integer) (
    SFUNC = pgwake.add_to_histogram,
    STYPE = bigint[],
    INITCOND = '{0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}'
);

CREATE AGGREGATE pgwake.sum_histograms(bigint[]) (
    SFUNC = pgwake.add_histograms,
    STYPE = bigint[]
);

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
    group_id bigint,
    job text COLLATE pg_catalog."C",
    headers text[],
    tenant text COLLATE pg_catalog."C",
    start_by timestamp with time zone,
    after_group bigint,
    history pgwake.failed_attempt[],
    progress_count bigint,
    progress_note text,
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
    payload bytea NOT NULL,
    start_by timestamp with time zone,
    group_id bigint,
    job text COLLATE pg_catalog."C",
    headers text[],
    tenant text COLLATE pg_catalog."C",
    after_group bigint,
    history pgwake.failed_attempt[],
    progress_count bigint,
    progress_note text,
    held_due_at timestamp with time zone
)
WITH (fillfactor='48', autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='10000', autovacuum_vacuum_cost_delay='1', vacuum_index_cleanup='on', vacuum_truncate=off);

CREATE VIEW pgwake.attempts AS
 SELECT t.id AS task_id,
    a.attempt,
    a.worker,
    a.started_at,
    a.ended_at,
    a.error
   FROM ( SELECT work.id,
            work.history
           FROM pgwake.work
          WHERE (NOT work.keyed)
        UNION ALL
         SELECT message.id,
            message.history
           FROM pgwake.message
        UNION ALL
         SELECT finished.id,
            finished.history
           FROM pgwake.finished
          WHERE ((finished.expires_at IS NULL) OR (finished.expires_at > statement_timestamp()))) t,
    LATERAL unnest(t.history) a(attempt, worker, started_at, ended_at, error);

CREATE TABLE pgwake.backlog_point (
    at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    backlog bigint NOT NULL,
    backlog_age double precision NOT NULL,
    running bigint NOT NULL,
    step integer NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='70');

CREATE UNLOGGED TABLE pgwake.commit_notification (
    topic text NOT NULL
);

CREATE TABLE pgwake.dedup (
    id bigint NOT NULL,
    window_end timestamp with time zone NOT NULL,
    finished boolean DEFAULT false NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    dedup_key text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='10000', vacuum_truncate=off);

CREATE TABLE pgwake.dispatch (
    second bigint NOT NULL,
    tasks bigint NOT NULL,
    newest_due timestamp with time zone NOT NULL,
    backend integer NOT NULL,
    keyed boolean NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000', vacuum_truncate=off);

CREATE VIEW pgwake.failures AS
 SELECT finished.queue,
    pgwake.error_pattern(finished.last_error) AS pattern,
    count(*) AS tasks,
    min(finished.finished_at) AS first_at,
    max(finished.finished_at) AS last_at,
    max(finished.id) AS example_id
   FROM pgwake.finished
  WHERE (finished.state = 'dead'::text)
  GROUP BY finished.queue, (pgwake.error_pattern(finished.last_error));

CREATE TABLE pgwake.group_graph (
    version bigint NOT NULL
);

CREATE TABLE pgwake.heartbeat (
    id bigint NOT NULL,
    started_at timestamp with time zone NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    threads integer NOT NULL,
    busy_threads integer NOT NULL,
    listening boolean NOT NULL,
    name text NOT NULL,
    version text NOT NULL,
    label text,
    plain_queues text[] NOT NULL COLLATE pg_catalog."C",
    keyed_queues text[] NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='50');

CREATE TABLE pgwake.job_hour (
    hour timestamp with time zone NOT NULL,
    done bigint NOT NULL,
    failed bigint NOT NULL,
    dead bigint NOT NULL,
    expired bigint NOT NULL,
    wait_seconds double precision NOT NULL,
    run_seconds double precision NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    job text NOT NULL COLLATE pg_catalog."C",
    wait_histogram bigint[] NOT NULL,
    run_histogram bigint[] NOT NULL
)
WITH (fillfactor='70');

CREATE TABLE pgwake.job_total (
    active_at timestamp with time zone NOT NULL,
    done bigint NOT NULL,
    failed bigint NOT NULL,
    dead bigint NOT NULL,
    expired bigint NOT NULL,
    wait_seconds double precision NOT NULL,
    run_seconds double precision NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    job text NOT NULL COLLATE pg_catalog."C",
    wait_histogram bigint[] NOT NULL,
    run_histogram bigint[] NOT NULL
)
WITH (fillfactor='50');

CREATE TABLE pgwake.limit_override (
    queue text NOT NULL COLLATE pg_catalog."C",
    per_tenant boolean NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    weight integer,
    concurrency integer,
    rate_count integer,
    rate_period double precision,
    paused boolean DEFAULT false NOT NULL,
    held_until timestamp with time zone
);

CREATE TABLE pgwake.limit_usage (
    queue text NOT NULL COLLATE pg_catalog."C",
    per_tenant boolean NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    holders bigint[] DEFAULT '{}'::bigint[] NOT NULL,
    recounted integer DEFAULT 0 NOT NULL,
    slices pgwake.rate_slice[] DEFAULT '{}'::pgwake.rate_slice[] NOT NULL,
    forget_at timestamp with time zone NOT NULL
)
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='1000', vacuum_truncate=off);
ALTER TABLE ONLY pgwake.limit_usage ALTER COLUMN holders SET STORAGE EXTERNAL;

CREATE TABLE pgwake.metric_step (
    name text NOT NULL COLLATE pg_catalog."C",
    ran_at timestamp with time zone NOT NULL
);

CREATE VIEW pgwake.metrics AS
 SELECT counts.hour,
    counts.queue,
    NULLIF(counts.job, ''::text) AS job,
    (sum(counts.done))::bigint AS done,
    (sum(counts.failed))::bigint AS failed,
    (sum(counts.dead))::bigint AS dead,
    (sum(counts.expired))::bigint AS expired,
    COALESCE(sum(counts.wait_seconds), (0)::double precision) AS wait_seconds,
    COALESCE(sum(counts.run_seconds), (0)::double precision) AS run_seconds,
    pgwake.sum_histograms(counts.wait_histogram) AS wait_histogram,
    pgwake.sum_histograms(counts.run_histogram) AS run_histogram
   FROM ( SELECT job_hour.hour,
            job_hour.done,
            job_hour.failed,
            job_hour.dead,
            job_hour.expired,
            job_hour.wait_seconds,
            job_hour.run_seconds,
            job_hour.queue,
            job_hour.job,
            job_hour.wait_histogram,
            job_hour.run_histogram
           FROM pgwake.job_hour
        UNION ALL
         SELECT pgwake.interval_start(metric_log.at, 3600) AS interval_start,
            sum(metric_log.done) AS sum,
            sum(metric_log.failed) AS sum,
            sum(metric_log.dead) AS sum,
            sum(metric_log.expired) AS sum,
            sum(metric_log.wait_seconds) AS sum,
            sum(metric_log.run_seconds) AS sum,
            metric_log.queue,
            metric_log.job,
            pgwake.histogram(metric_log.wait_bucket, (metric_log.done + metric_log.failed)) AS histogram,
            pgwake.histogram(metric_log.run_bucket, (metric_log.done + metric_log.failed)) AS histogram
           FROM pgwake.metric_log
          GROUP BY (pgwake.interval_start(metric_log.at, 3600)), metric_log.queue, metric_log.job) counts
  GROUP BY counts.hour, counts.queue, counts.job;

CREATE TABLE pgwake.queue (
    name text NOT NULL COLLATE pg_catalog."C",
    paused boolean DEFAULT false NOT NULL,
    keep_dead interval,
    concurrency integer,
    rate_count integer,
    rate_period double precision,
    tenant_concurrency integer,
    tenant_rate_count integer,
    tenant_rate_period double precision
);

CREATE TABLE pgwake.schedule (
    name text NOT NULL COLLATE pg_catalog."C",
    last_tick timestamp with time zone NOT NULL,
    stored boolean DEFAULT false NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    cron text,
    zone text,
    every interval,
    missed text DEFAULT 'latest'::text NOT NULL,
    skip_while_unfinished boolean DEFAULT false NOT NULL,
    next_tick timestamp with time zone,
    queue text COLLATE pg_catalog."C",
    ticked_at timestamp with time zone,
    last_task bigint,
    skipped bigint DEFAULT 0 NOT NULL
);

CREATE TABLE pgwake.stored_schedule (
    name text NOT NULL COLLATE pg_catalog."C",
    rule pgwake.tick_rule NOT NULL,
    cron text,
    missed text NOT NULL,
    skip_while_unfinished boolean NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    handled_until timestamp with time zone NOT NULL,
    next_tick timestamp with time zone,
    ticked_at timestamp with time zone,
    last_task bigint,
    skipped bigint DEFAULT 0 NOT NULL,
    last_error text,
    queue text NOT NULL COLLATE pg_catalog."C",
    key text,
    payload bytea NOT NULL,
    options jsonb NOT NULL,
    CONSTRAINT stored_schedule_missed_check CHECK ((missed = ANY (ARRAY['latest'::text, 'all'::text, 'skip'::text])))
);

CREATE VIEW pgwake.schedules AS
 SELECT stored_schedule.name,
    true AS stored,
    stored_schedule.queue,
    stored_schedule.cron,
    (stored_schedule.rule).zone AS zone,
    (stored_schedule.rule).every AS every,
    stored_schedule.missed,
    stored_schedule.skip_while_unfinished,
    stored_schedule.paused,
    stored_schedule.ticked_at AS last_tick,
        CASE
            WHEN (NOT stored_schedule.paused) THEN stored_schedule.next_tick
            ELSE NULL::timestamp with time zone
        END AS next_tick,
    stored_schedule.last_task,
    stored_schedule.skipped,
    stored_schedule.last_error,
    stored_schedule.key,
    stored_schedule.payload
   FROM pgwake.stored_schedule
UNION ALL
 SELECT schedule.name,
    false AS stored,
    schedule.queue,
    schedule.cron,
    schedule.zone,
    schedule.every,
    schedule.missed,
    schedule.skip_while_unfinished,
    schedule.paused,
    schedule.ticked_at AS last_tick,
        CASE
            WHEN ((NOT schedule.paused) AND (schedule.next_tick > schedule.last_tick)) THEN schedule.next_tick
            ELSE NULL::timestamp with time zone
        END AS next_tick,
    schedule.last_task,
    schedule.skipped,
    NULL::text AS last_error,
    NULL::text AS key,
    NULL::bytea AS payload
   FROM pgwake.schedule
  WHERE (NOT schedule.stored);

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
        CASE
            WHEN (work.lease_until <= statement_timestamp()) THEN GREATEST(work.due_at, work.lease_until)
            ELSE COALESCE(work.first_due_at, work.due_at)
        END AS due_at,
    NULL::timestamp with time zone AS finished_at,
    work.job,
    jsonb_object(work.headers) AS headers,
    work.tenant,
    work.start_by AS expires_at,
    work.group_id,
        CASE
            WHEN (work.lease_until > statement_timestamp()) THEN work.worker
            ELSE NULL::text
        END AS worker,
        CASE
            WHEN (work.lease_until > statement_timestamp()) THEN work.started_at
            ELSE NULL::timestamp with time zone
        END AS started_at,
    work.after_group,
    work.progress_count,
    work.progress_note,
        CASE
            WHEN (work.lease_until > statement_timestamp()) THEN work.lease_until
            ELSE NULL::timestamp with time zone
        END AS lease_until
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
        CASE
            WHEN (m.due_at = 'infinity'::timestamp with time zone) THEN m.held_due_at
            ELSE m.due_at
        END AS due_at,
    NULL::timestamp with time zone AS finished_at,
    m.job,
    jsonb_object(m.headers) AS headers,
    m.tenant,
    m.start_by AS expires_at,
    m.group_id,
    w.worker,
    w.started_at,
    m.after_group,
    m.progress_count,
    m.progress_note,
    w.lease_until
   FROM (pgwake.message m
     LEFT JOIN pgwake.work w ON (((w.queue = m.queue) AND (w.key = m.key) AND (w.ticket = 0) AND (m.id = ANY (w.members)) AND (w.lease_until > statement_timestamp()))))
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
    finished.finished_at,
    finished.job,
    jsonb_object(finished.headers) AS headers,
    finished.tenant,
    finished.start_by AS expires_at,
    finished.group_id,
    NULL::text AS worker,
    NULL::timestamp with time zone AS started_at,
    finished.after_group,
    finished.progress_count,
    finished.progress_note,
    NULL::timestamp with time zone AS lease_until
   FROM pgwake.finished
  WHERE ((finished.expires_at IS NULL) OR (finished.expires_at > statement_timestamp()));

CREATE TABLE pgwake.tenant_cursor (
    queue text NOT NULL COLLATE pg_catalog."C",
    keyed boolean NOT NULL,
    priority smallint NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    served integer NOT NULL
)
WITH (fillfactor='50', vacuum_truncate=off);

CREATE TABLE pgwake.throughput_point (
    at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    done bigint NOT NULL,
    failed bigint NOT NULL,
    dead bigint NOT NULL,
    expired bigint NOT NULL,
    step integer NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='70');

CREATE VIEW pgwake.workers AS
 SELECT heartbeat.id,
    heartbeat.name,
    regexp_replace(heartbeat.name, ':\d+$'::text, ''::text) AS host,
    ("substring"(heartbeat.name, ':(\d+)$'::text))::bigint AS pid,
    heartbeat.version,
    heartbeat.label,
    heartbeat.plain_queues,
    heartbeat.keyed_queues,
    heartbeat.threads,
    heartbeat.busy_threads,
        CASE
            WHEN heartbeat.listening THEN 'listening'::text
            ELSE 'polling'::text
        END AS wake_mode,
    heartbeat.started_at,
    heartbeat.seen_at,
    (heartbeat.seen_at > (statement_timestamp() - '00:01:00'::interval)) AS alive
   FROM pgwake.heartbeat
  WHERE (heartbeat.seen_at > (statement_timestamp() - '01:00:00'::interval));

INSERT INTO pgwake.dedup VALUES (1, '2126-12-05 04:23:39.478311+00', true, 'plain', 'done');
INSERT INTO pgwake.dedup VALUES (7, '2126-12-05 04:23:39.537161+00', true, 'keyed', 'done');

INSERT INTO pgwake.dispatch VALUES (1798518219, 3, '2026-12-29 04:23:39.524984+00', 16733, false, 'plain');
INSERT INTO pgwake.dispatch VALUES (1798518219, 3, '2026-12-29 04:23:39.57303+00', 16733, true, 'keyed');

INSERT INTO pgwake.finished VALUES (1, '2026-12-29 04:23:39.474658+00', '2026-12-29 04:23:39.495127+00', '2126-12-05 04:23:39.495127+00', 1, 10, 0, 'done', 'plain', NULL, '876000:00:00', 'done', NULL, '\x646f6e65', '\x726573756c74', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.finished VALUES (2, '2026-12-29 04:23:39.504515+00', '2026-12-29 04:23:39.511223+00', NULL, 1, 10, 0, 'dead', 'plain', NULL, '876000:00:00', NULL, 'it failed', '\x64656164', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"(1,host:1,\"2026-12-29 04:23:39.509052+00\",\"2026-12-29 04:23:39.510156+00\",\"it failed\")"}', NULL, NULL);
INSERT INTO pgwake.finished VALUES (3, '2026-12-29 04:23:39.517014+00', '2026-12-29 04:23:39.521306+00', '2126-12-05 04:23:39.521306+00', 0, 10, 0, 'cancelled', 'plain', NULL, '876000:00:00', NULL, NULL, '\x63616e63656c6c6564', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.finished VALUES (7, '2026-12-29 04:23:39.537001+00', '2026-12-29 04:23:39.549181+00', '2126-12-05 04:23:39.549181+00', 1, 10, 0, 'done', 'keyed', 'done', '876000:00:00', 'done', NULL, '\x646f6e65', '\x726573756c74', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.finished VALUES (9, '2026-12-29 04:23:39.553014+00', '2026-12-29 04:23:39.55738+00', NULL, 1, 10, 0, 'dead', 'keyed', 'dead', '876000:00:00', NULL, 'it failed', '\x64656164', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"(1,host:1,\"2026-12-29 04:23:39.554491+00\",\"2026-12-29 04:23:39.557108+00\",\"it failed\")"}', NULL, NULL);
INSERT INTO pgwake.finished VALUES (11, '2026-12-29 04:23:39.560991+00', '2026-12-29 04:23:39.565922+00', '2126-12-05 04:23:39.565922+00', 0, 10, 0, 'cancelled', 'keyed', 'cancelled', '876000:00:00', NULL, NULL, '\x63616e63656c6c6564', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);

INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 1);
INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 2);
INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 3);
INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 4);
INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 5);
INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 6);
INSERT INTO pgwake.group_counter VALUES (17, 0, 0, 0, 0, 0, 0, NULL, NULL, 7);
INSERT INTO pgwake.group_counter VALUES (17, 1, 0, 0, 0, 0, 0, NULL, NULL, 0);

INSERT INTO pgwake.group_follower VALUES (19, 17, NULL, false);

INSERT INTO pgwake.group_graph VALUES (0);

INSERT INTO pgwake.limit_override VALUES ('features', true, 'acme', 3, NULL, NULL, NULL, false, NULL);

INSERT INTO pgwake.message VALUES (13, '2026-12-29 04:23:39.57303+00', '2026-12-29 04:23:39.57303+00', '2026-12-29 04:23:39.57303+00', 1, 10, 0, true, 'keyed', 'running', '876000:00:00', NULL, NULL, '\x72756e6e696e67', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.message VALUES (15, '2026-12-29 04:23:39.581012+00', '2026-12-29 04:23:39.581012+00', '2026-12-29 04:23:39.581012+00', 0, 10, 0, true, 'keyed', 'ready', '876000:00:00', NULL, NULL, '\x7265616479', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.message VALUES (16, '2126-12-05 04:23:39.584992+00', '2126-12-05 04:23:39.584992+00', '2026-12-29 04:23:39.584992+00', 0, 10, 0, true, 'keyed', 'scheduled', '876000:00:00', NULL, NULL, '\x7363686564756c6564', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);

INSERT INTO pgwake.metric_log VALUES ('2026-12-29 04:23:39.501602+00', 0.010911, 0.016033, 1, 0, 0, 0, 3, 3, 'plain', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-29 04:23:39.510995+00', 0.004537, 0.001104, 0, 1, 0, 0, 1, 1, 'plain', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-29 04:23:39.511373+00', NULL, NULL, 0, 0, 1, 0, NULL, NULL, 'plain', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-29 04:23:39.549357+00', 0.003975, 0.008381, 1, 0, 0, 0, 1, 2, 'keyed', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-29 04:23:39.557228+00', 0.001477, 0.002617, 0, 1, 0, 0, 1, 1, 'keyed', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-29 04:23:39.5575+00', NULL, NULL, 0, 0, 1, 0, NULL, NULL, 'keyed', '');

INSERT INTO pgwake.metric_step VALUES ('fold', '-infinity');
INSERT INTO pgwake.metric_step VALUES ('sample', '-infinity');

INSERT INTO pgwake.queue VALUES ('plain', true, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.queue VALUES ('features', false, NULL, 5, NULL, NULL, NULL, NULL, NULL);

INSERT INTO pgwake.schedule VALUES ('nightly', '2026-12-29 04:23:39.709632+00', true, false, NULL, NULL, NULL, 'latest', false, NULL, NULL, NULL, NULL, 0);

INSERT INTO pgwake.stored_schedule VALUES ('nightly', '(,UTC,t,{0},{0},{3},"{268435455,268435455,268435455,268435455,268435455,268435455,268435455,536870911,536870911,536870911,536870911,536870911,536870911,536870911,1073741823,1073741823,1073741823,1073741823,1073741823,1073741823,1073741823,2147483647,2147483647,2147483647,2147483647,2147483647,2147483647,2147483647}","{1,2,3,4,5,6,7,8,9,10,11,12}",)', '0 3 * * *', 'latest', false, true, '2026-12-29 04:23:39.740948+00', '2026-12-30 03:00:00+00', NULL, NULL, 0, NULL, 'reports', NULL, '\x78', '{}');

INSERT INTO pgwake.task_group VALUES (17, '2026-12-29 04:23:39.614642+00', '2026-12-29 04:23:39.633247+00', NULL, '7 days', NULL);

INSERT INTO pgwake.work VALUES (4, '2026-12-29 04:23:39.524984+00', '2026-12-29 04:23:39.524984+00', 1, 10, 0, false, true, false, 'plain', 7, '2126-12-05 04:23:39.528986+00', NULL, '876000:00:00', NULL, NULL, NULL, NULL, '\x72756e6e696e67', NULL, NULL, NULL, NULL, true, 'host:1', '2026-12-29 04:23:39.528986+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (5, '2026-12-29 04:23:39.529841+00', '2026-12-29 04:23:39.529841+00', 0, 10, 0, false, true, false, 'plain', NULL, NULL, NULL, '876000:00:00', NULL, NULL, NULL, NULL, '\x7265616479', NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (6, '2126-12-05 04:23:39.53299+00', '2026-12-29 04:23:39.53299+00', 0, 10, 0, false, true, false, 'plain', NULL, NULL, NULL, '876000:00:00', NULL, NULL, NULL, NULL, '\x7363686564756c6564', NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (14, '2026-12-29 04:23:39.57303+00', '2026-12-29 04:23:39.577411+00', 1, 10, 0, true, false, false, 'keyed', 7, '2126-12-05 04:23:39.576988+00', 0, NULL, 'running', '{13}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 'host:1', '2026-12-29 04:23:39.576988+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (15, '2026-12-29 04:23:39.581012+00', '2026-12-29 04:23:39.581012+00', 0, 0, 0, true, true, false, 'keyed', NULL, NULL, 15, NULL, 'ready', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (16, '2126-12-05 04:23:39.584992+00', '2026-12-29 04:23:39.584992+00', 0, 0, 0, true, true, false, 'keyed', NULL, NULL, 16, NULL, 'scheduled', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (18, '2026-12-29 04:23:39.621108+00', '2026-12-29 04:23:39.621108+00', 0, 10, 0, false, true, false, 'features', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '\x6d656d626572', 'acme', NULL, '2126-12-05 04:23:39.621108+00', 17, false, NULL, NULL, NULL, 'resize', '{trace,t1}', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (19, 'infinity', '2026-12-29 04:23:39.629046+00', 0, 10, 0, false, true, false, 'features', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '\x666f6c6c6f776572', NULL, '2026-12-29 04:23:39.629046+00', NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, 17, NULL, NULL, NULL, NULL, NULL);

SELECT pg_catalog.setval('pgwake.task_id', 19, true);

ALTER TABLE ONLY pgwake.backlog_point
    ADD CONSTRAINT backlog_point_pkey PRIMARY KEY (queue, step, at);

ALTER TABLE ONLY pgwake.dedup
    ADD CONSTRAINT dedup_pkey PRIMARY KEY (queue, dedup_key);

ALTER TABLE ONLY pgwake.dispatch
    ADD CONSTRAINT dispatch_pkey PRIMARY KEY (second, queue, keyed, backend);

ALTER TABLE ONLY pgwake.finished
    ADD CONSTRAINT finished_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.group_counter
    ADD CONSTRAINT group_counter_pkey PRIMARY KEY (group_id, slot);

ALTER TABLE ONLY pgwake.group_follower
    ADD CONSTRAINT group_follower_pkey PRIMARY KEY (task_id);

ALTER TABLE ONLY pgwake.heartbeat
    ADD CONSTRAINT heartbeat_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.job_hour
    ADD CONSTRAINT job_hour_pkey PRIMARY KEY (queue, hour, job);

ALTER TABLE ONLY pgwake.job_total
    ADD CONSTRAINT job_total_pkey PRIMARY KEY (queue, job);

ALTER TABLE ONLY pgwake.limit_override
    ADD CONSTRAINT limit_override_pkey PRIMARY KEY (queue, per_tenant, tenant);

ALTER TABLE ONLY pgwake.limit_usage
    ADD CONSTRAINT limit_usage_pkey PRIMARY KEY (queue, per_tenant, tenant);

ALTER TABLE ONLY pgwake.message
    ADD CONSTRAINT message_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.metric_step
    ADD CONSTRAINT metric_step_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.queue
    ADD CONSTRAINT queue_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.schedule
    ADD CONSTRAINT schedule_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.stored_schedule
    ADD CONSTRAINT stored_schedule_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.task_group
    ADD CONSTRAINT task_group_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.tenant_cursor
    ADD CONSTRAINT tenant_cursor_pkey PRIMARY KEY (queue, keyed, priority);

ALTER TABLE ONLY pgwake.throughput_point
    ADD CONSTRAINT throughput_point_pkey PRIMARY KEY (queue, step, at);

ALTER TABLE ONLY pgwake.work
    ADD CONSTRAINT work_pkey PRIMARY KEY (id);

ALTER TABLE pgwake.work
    ADD CONSTRAINT work_row_type CHECK (((keyed = (key IS NOT NULL)) AND (keyed = (ticket IS NOT NULL)) AND (keyed = (payload IS NULL)))) NOT VALID;

CREATE INDEX backlog_point_expiry ON pgwake.backlog_point USING btree (expires_at);

CREATE INDEX dedup_expiry ON pgwake.dedup USING btree (window_end) WHERE finished;

CREATE INDEX finished_dead ON pgwake.finished USING btree (finished_at, id) WHERE ((state = 'dead'::text) AND (attempt >= 0));

CREATE INDEX finished_expiry ON pgwake.finished USING btree (expires_at) WHERE (expires_at IS NOT NULL);

CREATE INDEX finished_group ON pgwake.finished USING btree (group_id, state, id) WHERE (group_id IS NOT NULL);

CREATE INDEX finished_order ON pgwake.finished USING btree (queue, state, finished_at, id) WHERE (queue IS NOT NULL);

CREATE INDEX group_change_own ON pgwake.group_change USING btree (xact, group_id, may_add);

CREATE INDEX group_follower_edge ON pgwake.group_follower USING btree (group_id, member_of) WHERE (member_of IS NOT NULL);

CREATE INDEX group_follower_order ON pgwake.group_follower USING btree (group_id, task_id) WHERE (group_id IS NOT NULL);

CREATE INDEX group_unfinished ON pgwake.group_counter USING btree (group_id) WHERE ((slot = 0) AND (finished_at IS NULL));

CREATE INDEX group_upkeep ON pgwake.group_counter USING btree (upkeep_at) WHERE (upkeep_at IS NOT NULL);

CREATE INDEX job_hour_age ON pgwake.job_hour USING btree (hour);

CREATE INDEX limit_override_hold ON pgwake.limit_override USING btree (held_until) WHERE (held_until IS NOT NULL);

CREATE INDEX limit_usage_expiry ON pgwake.limit_usage USING btree (forget_at);

CREATE INDEX message_due ON pgwake.message USING btree (queue, priority DESC, due_at, id) WHERE (due_at IS NOT NULL);

CREATE INDEX message_expiry ON pgwake.message USING btree (start_by) WHERE (start_by IS NOT NULL);

CREATE INDEX message_group ON pgwake.message USING btree (group_id, id) WHERE (group_id IS NOT NULL);

CREATE INDEX message_order ON pgwake.message USING btree (queue, key, fresh, first_due_at, id) WHERE (key IS NOT NULL);

CREATE INDEX message_retry ON pgwake.message USING btree (queue, key, due_at) WHERE (NOT fresh);

CREATE INDEX stored_schedule_due ON pgwake.stored_schedule USING btree (queue, next_tick) WHERE (NOT paused);

CREATE INDEX stored_schedule_handled ON pgwake.stored_schedule USING btree (queue, handled_until) WHERE (NOT paused);

CREATE INDEX throughput_point_expiry ON pgwake.throughput_point USING btree (expires_at);

CREATE INDEX work_due ON pgwake.work USING btree (pgwake.queue_hash(queue, keyed, (tenant IS NOT NULL)), priority DESC, due_at, id) WHERE (pgwake.queue_hash(queue, keyed, (tenant IS NOT NULL)) IS NOT NULL);

CREATE INDEX work_expiry ON pgwake.work USING btree (start_by) WHERE (start_by IS NOT NULL);

CREATE INDEX work_group ON pgwake.work USING btree (group_id, id) WHERE (group_id IS NOT NULL);

CREATE UNIQUE INDEX work_key ON pgwake.work USING btree (queue, key, ticket) WHERE (key IS NOT NULL);

CREATE INDEX work_renewed ON pgwake.work USING btree (queue, priority DESC, first_due_at, id) WHERE ((first_due_at IS NOT NULL) AND (due_at < 'infinity'::timestamp with time zone));

CREATE INDEX work_tenant ON pgwake.work USING btree (pgwake.queue_hash(queue, keyed, true), priority DESC, tenant, due_at, id) WHERE ((tenant IS NOT NULL) AND (pgwake.queue_hash(queue, keyed, true) IS NOT NULL));

CREATE CONSTRAINT TRIGGER apply_group_changes AFTER INSERT ON pgwake.group_change DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pgwake.apply_group_changes();

CREATE CONSTRAINT TRIGGER notify_last AFTER INSERT ON pgwake.commit_notification DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pgwake.notify_last();

CREATE CONSTRAINT TRIGGER notify_on_commit AFTER INSERT ON pgwake.work DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (new.rings) EXECUTE FUNCTION pgwake.notify_on_commit();

ALTER TABLE ONLY pgwake.stored_schedule
    ADD CONSTRAINT stored_schedule_name_fkey FOREIGN KEY (name) REFERENCES pgwake.schedule(name) ON DELETE CASCADE;

REVOKE ALL ON FUNCTION pgwake.apply_group_changes() FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.close_group(id bigint) FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.create_groups(_new_groups bigint[], _group_names text[], _group_keeps double precision[], _groups_closed boolean[]) FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.join_groups(_ids bigint[], _groups bigint[], _after_groups bigint[], _require_success boolean[]) FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.leave_groups(_groups bigint[], _followers bigint[], _ending text) FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.maintain_groups(_limit integer) FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.notify_last() FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.notify_on_commit() FROM PUBLIC;

REVOKE ALL ON FUNCTION pgwake.replace_task(_task pgwake.new_task, OUT task_id bigint) FROM PUBLIC;

GRANT SELECT(queue) ON TABLE pgwake.limit_override TO PUBLIC;

-- pg_dump of a schema in format 3, with a plain task and a keyed message in every state, a group, limits, a stored
-- schedule, a task that is suspended between its steps, and a run with one job done and one failed.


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

CREATE TYPE pgwake.rate_slice AS (
	last_start timestamp with time zone,
	starts integer
);

CREATE TYPE pgwake.allowance AS (
	tenant text COLLATE pg_catalog."C",
	weight integer,
	free integer,
	spare integer,
	cause text,
	until timestamp with time zone,
	holders bigint[],
	recounted integer,
	slices pgwake.rate_slice[],
	rate_count integer,
	rate_period double precision
);

CREATE TYPE pgwake.charge AS (
	may pgwake.allowance,
	leases bigint[]
);

CREATE TYPE pgwake.found_key AS (
	key text COLLATE pg_catalog."C",
	id bigint,
	tenant text COLLATE pg_catalog."C"
);

CREATE TYPE pgwake.scan_range AS (
	lane bigint,
	top integer,
	top_at timestamp with time zone,
	top_id bigint,
	resume integer[],
	resume_at timestamp with time zone[],
	resume_id bigint[]
);

CREATE TYPE pgwake.claim_state AS (
	queue text COLLATE pg_catalog."C",
	keyed boolean,
	token bigint,
	worker text,
	batch_count integer,
	batch_bytes bigint,
	poison_policy text,
	ahead_bytes bigint,
	wanted integer,
	room integer,
	bytes bigint,
	effort integer,
	is_scan_done boolean,
	is_cut_short boolean,
	now timestamp with time zone,
	lease_until timestamp with time zone,
	has_tenant_limits boolean,
	scan pgwake.scan_range,
	min_read integer,
	passed_keys text[],
	candidates bigint[],
	fitness integer,
	found_bytes bigint,
	keys text[],
	found_keys pgwake.found_key[],
	leases bigint[],
	ids bigint[],
	places tid[],
	must_repoll boolean,
	poison_id bigint,
	deaths text[],
	ready integer,
	next_at timestamp with time zone,
	contended boolean,
	limited boolean
);

CREATE TYPE pgwake.dedup_holder AS (
	id bigint,
	queue text COLLATE pg_catalog."C",
	tenant text,
	job text,
	options jsonb,
	lease_until timestamp with time zone
);

CREATE TYPE pgwake.hindrance AS (
	cause text,
	per_tenant boolean,
	seconds double precision
);

CREATE TYPE pgwake.new_task AS (
	id bigint,
	queue text COLLATE pg_catalog."C",
	key text COLLATE pg_catalog."C",
	job text COLLATE pg_catalog."C",
	tenant text COLLATE pg_catalog."C",
	payload bytea,
	priority smallint,
	max_attempts integer,
	created_at timestamp with time zone,
	due_at timestamp with time zone,
	start_by timestamp with time zone,
	group_id bigint,
	options jsonb,
	trail jsonb,
	notifies boolean
);

CREATE TYPE pgwake.offer AS (
	n bigint,
	found_id bigint,
	key text COLLATE pg_catalog."C",
	members bigint[],
	bytes bigint,
	can_prefetch boolean
);

CREATE TYPE pgwake.poll_reply AS (
	ids bigint[],
	due_ats timestamp with time zone[],
	payloads bytea[],
	max_attempts integer[],
	jobs text[],
	tenants text[],
	keys text[],
	places tid[],
	details text[],
	start_order bigint[],
	poison_id bigint,
	deaths text[],
	first_priority integer,
	last_priority integer,
	last_at timestamp with time zone,
	last_id bigint,
	claimed_at timestamp with time zone,
	seek_time double precision,
	run_time double precision,
	ready integer,
	next_in double precision,
	contended boolean,
	limited boolean,
	slack double precision,
	backlog bigint,
	backlog_age double precision,
	add_rate double precision,
	dispatch_rate double precision
);

CREATE TYPE pgwake.scan_position AS (
	depth integer,
	at timestamp with time zone,
	id bigint
);

CREATE TYPE pgwake.settlement AS (
	id bigint,
	token bigint,
	members bigint[],
	queue text COLLATE pg_catalog."C",
	key text COLLATE pg_catalog."C",
	action text,
	due_at timestamp with time zone,
	error text,
	result bytea,
	outcome text
);

CREATE TYPE pgwake.taken_turn AS (
	tenant text COLLATE pg_catalog."C",
	at timestamp with time zone,
	id bigint,
	served integer,
	covers_from timestamp with time zone,
	covers_id bigint,
	covers_until timestamp with time zone,
	was_blocked boolean
);

CREATE TYPE pgwake.task_filter AS (
	queue text COLLATE pg_catalog."C",
	states text[],
	job text COLLATE pg_catalog."C",
	tenant text COLLATE pg_catalog."C",
	key text COLLATE pg_catalog."C",
	group_id bigint,
	error_regex text,
	error_pattern text,
	since timestamp with time zone,
	until timestamp with time zone,
	newest_first boolean,
	payload_part bytea,
	headers jsonb,
	dedup_key text,
	is_unheld boolean
);

CREATE TYPE pgwake.task_options AS (
	queue text,
	key text,
	job text,
	tenant text,
	priority bigint,
	max_attempts integer,
	notify boolean,
	delay double precision,
	run_at double precision,
	expires_in double precision,
	expires_at double precision,
	keep double precision,
	headers jsonb,
	dedup_key text,
	dedup_window double precision,
	on_duplicate text,
	max_delay double precision,
	group_id bigint,
	after_group bigint,
	require_success boolean,
	new_group jsonb,
	on_dead jsonb,
	dead_task bigint,
	dead_error text,
	schedule text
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

CREATE TYPE pgwake.turn_round AS (
	turns pgwake.taken_turn[],
	allowances pgwake.allowance[],
	is_ahead boolean,
	is_crowded boolean,
	is_full boolean,
	found_tenants text[]
);

CREATE FUNCTION pgwake.ack(id bigint, token bigint, result bytea DEFAULT NULL::bytea) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token),
                            CASE WHEN octet_length(result) > 67108864 THEN 'result must be at most 67108864 bytes long' END));
    PERFORM refuse_lost_claim(id) WHERE ack_claim(id, token, result, _waits => true) <> 'done';
END $$;

CREATE FUNCTION pgwake.ack(id bigint, token bigint, result text) RETURNS void
    LANGUAGE sql
    RETURN pgwake.ack(id, token, convert_to(result, 'UTF8'::name));

CREATE FUNCTION pgwake.ack_claim(_id bigint, _token bigint, _result bytea, _waits boolean) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := CASE WHEN NOT _waits THEN begin_own_transaction() END;
    _place tid := (SELECT ctid FROM work WHERE id = _id AND token = _token AND NOT needs_finish FOR UPDATE SKIP LOCKED);
BEGIN
    IF _place IS NOT NULL AND delete_acked(ARRAY[_id], ARRAY[_token], ARRAY[_place], _result IS NOT NULL) = '{}' THEN
        RETURN 'done';
    END IF;
    RETURN (settle_claims(ARRAY[_id], ARRAY[_token], NULL, NULL, NULL, ARRAY[_result], _waits))[1];
END $$;

CREATE FUNCTION pgwake.add_histograms(_sum bigint[], _other bigint[]) RETURNS bigint[]
    LANGUAGE sql IMMUTABLE STRICT
    RETURN ARRAY(SELECT (unnest(_sum) + unnest(_other)));

CREATE FUNCTION pgwake.add_starts(_slices pgwake.rate_slice[], _starts integer, _period double precision, _at timestamp with time zone) RETURNS pgwake.rate_slice[]
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _first integer := 1;
    _last integer := cardinality(_slices);
    _newest rate_slice := _slices[_last];
BEGIN
    WHILE (_slices[_first]).last_start <= least(_at, clock()) - rate_window(_period) LOOP
        _first := _first + 1;
    END LOOP;
    -- The comparison also merges after the clock was set back, which keeps the slices in order.
    IF floor(date_part('epoch', _newest.last_start) * 40 / _period) >= floor(date_part('epoch', _at) * 40 / _period) THEN
        RETURN _slices[_first:_last - 1] || ROW(greatest(_newest.last_start, _at), _newest.starts + _starts)::rate_slice;
    END IF;
    RETURN _slices[_first:_last] || ROW(_at, _starts)::rate_slice;
END $$;

CREATE FUNCTION pgwake.add_tasks(_queue text, _payloads bytea[], _options jsonb[], OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _tasks new_task[] := new_tasks(_queue, _payloads, _options);
    _has record;
    _task record;
    _new new_task[] := _tasks;
BEGIN
    SELECT array_agg(id) AS ids, bool_or(options ? 'dedup_key') AS dedup_keys, bool_or(is_replacement(options)) AS replacements,
           bool_or(group_id IS NOT NULL OR options ?| '{after_group, new_group}') AS groups
    INTO _has FROM unnest(_tasks);
    ids := _has.ids;
    -- A dedup key or a group that an open transaction holds must not tie up one of the library's connections.
    IF (_has.dedup_keys OR _has.groups) AND is_own_transaction() THEN
        PERFORM set_config('lock_timeout', '50ms', true);
    END IF;

    IF _has.dedup_keys THEN
        duplicates := array_fill(NULL::text, ARRAY[cardinality(ids)]);
        -- The keys are taken in order, so that two batches cannot deadlock.
        FOR _task IN
            SELECT * FROM unnest(_tasks) WITH ORDINALITY WHERE options ? 'dedup_key'
            ORDER BY queue, options ->> 'dedup_key', tenant, job, ordinality
        LOOP
            ids[_task.ordinality] := take_dedup_key(_task.id, _task.queue, _task.tenant, _task.job, _task.options, _has.ids);
            duplicates[_task.ordinality] := CASE WHEN ids[_task.ordinality] <> _task.id THEN 'kept' END;
        END LOOP;
        IF 'kept' = ANY (duplicates) THEN
            _new := ARRAY(SELECT task FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate) t WHERE duplicate IS NULL);
        END IF;
    END IF;

    -- Groups come before the insert, so that a commit which a group refuses fails before it notifies.
    IF _has.groups THEN
        PERFORM create_group(g.id, g.name, g.keep, g.closed)
        FROM unnest(_tasks) t, jsonb_to_record(t.options -> 'new_group') g (id bigint, name text, keep float8, closed boolean)
        WHERE t.options ? 'new_group';
        PERFORM join_groups(_new);
    END IF;
    PERFORM insert_tasks(_new);

    -- Replacements come last, since the task that has the key may be one of this batch.
    IF _has.replacements THEN
        FOR _task IN
            SELECT * FROM (SELECT unnest(_tasks) AS task, unnest(duplicates) AS duplicate, generate_subscripts(ids, 1) AS n) t
            WHERE duplicate IS NOT NULL AND is_replacement((task).options) ORDER BY (task).queue, (task).options ->> 'dedup_key', n
        LOOP
            ids[_task.n] := replace_task(_task.task);
            duplicates[_task.n] := CASE WHEN ids[_task.n] <> (_task.task).id THEN 'replaced' END;
        END LOOP;
    END IF;
    IF (_has.dedup_keys OR _has.groups) AND is_own_transaction() THEN
        PERFORM begin_own_transaction();
    END IF;
END $$;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE UNLOGGED TABLE pgwake.group_change (
    xact xid8 DEFAULT pg_current_xact_id() NOT NULL,
    group_id bigint,
    unfinished bigint GENERATED ALWAYS AS (((((((added + retried) - done) - dead) - cancelled) - expired) - purged)) STORED,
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
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000');

ALTER TABLE ONLY pgwake.group_change REPLICA IDENTITY FULL;

CREATE FUNCTION pgwake.add_to_counter(_change pgwake.group_change, _slot integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE group_counter
    SET unfinished = unfinished + _change.unfinished, done = done + _change.done,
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

CREATE FUNCTION pgwake.admit_candidates(_claim pgwake.claim_state) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _ids bigint[] := _claim.candidates;
    _recovered record;
    _offers offer[];
    _reached integer; -- how many of _ids come before the cut
BEGIN
    IF _claim.keyed THEN
        _claim := open_keys(_claim);
        _ids := ARRAY(SELECT id FROM unnest(_claim.found_keys));
    END IF;
    _recovered := recover_lapsed(_claim, _ids);
    _claim := _recovered.claim;
    IF _claim.keyed THEN
        _offers := ARRAY(SELECT b FROM next_batches(_claim, _claim.found_keys[:_recovered.usable]) b);
        _claim.must_repoll := _claim.must_repoll OR cardinality(_offers) < _recovered.usable;
    ELSE
        _offers := ARRAY(SELECT o FROM unnest(_ids[:_recovered.usable]) WITH ORDINALITY c (id, n), LATERAL (
            SELECT ROW(n, id, NULL, ARRAY[id], octet_length(payload), can_prefetch(work, _claim.lease_until))::offer AS o
            FROM work WHERE id = c.id AND token IS NULL OFFSET 0) w);
    END IF;

    SELECT coalesce(min(n) - 1, _recovered.usable) INTO _reached
    FROM (SELECT n, ordinality AS leases, sum(bytes) OVER (ORDER BY ordinality) AS bytes, can_prefetch
          FROM unnest(_offers) WITH ORDINALITY) o
    WHERE NOT has_room_for(_claim, leases, bytes::bigint, can_prefetch);
    _claim.is_cut_short := _reached < cardinality(_ids) OR _claim.poison_id IS NOT NULL;
    SELECT array_agg(id) FILTER (WHERE id = first), array_agg(id), _claim.bytes + coalesce(sum(bytes) FILTER (WHERE id = first), 0)
    INTO _claim.leases, _claim.ids, _claim.bytes
    FROM (SELECT members[1] AS first, unnest(members) AS id, bytes FROM unnest(_offers) WHERE n <= _reached) admitted;
    IF _claim.keyed THEN
        _claim := close_keys(_claim, _offers[:coalesce(cardinality(_claim.leases), 0)],
                             ARRAY(SELECT key FROM unnest(_claim.found_keys[_reached + 1:])));
    END IF;
    _claim.places := ARRAY(SELECT ctid FROM work WHERE id = ANY (_claim.ids) FOR UPDATE);
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.admit_members(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    -- Only close_group waits for this lock.
    PERFORM FROM task_group WHERE id = _id AND closed_at IS NULL FOR KEY SHARE;
    IF FOUND THEN
        RETURN false;
    ELSIF (existing_group(_id)).cancelled_at IS NOT NULL THEN
        PERFORM refuse_group(_id, 'was cancelled, so it takes no more members');
    ELSIF NOT EXISTS (SELECT FROM group_change WHERE xact = pg_current_xact_id() AND group_id = _id AND may_add)
        -- Leases are not indexed, so this reads at most 1,000 members, and takes one to be running if there are more.
        AND NOT EXISTS (SELECT FROM (SELECT token, row_number() OVER (ORDER BY id) AS n FROM work WHERE group_id = _id) w
                        WHERE token IS NOT NULL OR n > 1000)
    THEN
        PERFORM refuse_group(_id, 'is closed, so only a running member can add to it');
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.advance_keys(_queues text[], _keys text[]) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _now timestamptz := clock();
    _ignored record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT k.*, l.* FROM (SELECT DISTINCT * FROM unnest(_queues, _keys) k (queue, key)) k LEFT JOIN LATERAL (
            SELECT ctid AS place, members, CASE WHEN revoked_until > _now THEN revoked_until END AS not_before
            FROM key_lease WHERE queue = k.queue AND key = k.key OFFSET 0) l ON true
    ), held AS (
        UPDATE key_lease SET members = members WHERE ctid = ANY (ARRAY(SELECT place FROM given))
    ), moved AS (
        UPDATE work w
        -- A timer that has come due gets a later position here, for which it must not wait if the clock is set back.
        SET lane = lane & ~parked_bit(), is_timer = (is_timer AND due_at > _now) OR f.not_before IS NOT NULL,
            scan_at = greatest(due_at, f.not_before, CASE WHEN is_parked(lane) THEN _now ELSE least(scan_at, _now) END)
        FROM (SELECT (SELECT ctid FROM work WHERE id = first.id) AS place, not_before FROM given k, LATERAL (
                  SELECT id FROM key_front(k.queue, k.key, 1, _now) ORDER BY at, order_id LIMIT 1) first
              WHERE members IS NULL OFFSET 0) f
        WHERE w.ctid = f.place
        RETURNING id, queue, tenant
    )
    SELECT count(notify(work_topic(queue, true))), ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL)) INTO _ignored FROM moved;
END $$;

CREATE FUNCTION pgwake.advance_tasks(_ids bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE work SET attempt = 1, needs_finish = true, trail = coalesce(trail, '{}') || '{"steps": true}'
    WHERE id = ANY (_ids) AND (attempt > 1 OR (trail ? 'steps') IS NOT TRUE);
END $$;

CREATE FUNCTION pgwake.allowances(_queue text, _tenants text[], _room integer, _now timestamp with time zone, _saves boolean) RETURNS pgwake.allowance[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _any constant integer := (no_limit()).free;
    _rules queue := (SELECT queue FROM queue WHERE name = _queue);
BEGIN
    RETURN ARRAY(
        SELECT ROW(tenant, weight, CASE WHEN cause IS NULL THEN least(rate_count - (rate).used, concurrency - slots, _any) ELSE 0 END,
                   CASE WHEN cause IS NOT NULL OR rate_count < 2000 OR has_scarce_permits(rate_count, rate_period) THEN 0
                        ELSE greatest(least(rate_count / 2 - (rate).used, concurrency / 2 - slots, _any), 0) END,
                   cause, CASE cause WHEN 'paused' THEN 'infinity' WHEN 'hold' THEN held_until ELSE (rate).until END,
                   holders, CASE WHEN recounts THEN slots ELSE recounted END, slices, rate_count, rate_period)::allowance
        FROM unnest(_tenants) WITH ORDINALITY s (tenant, n), LATERAL (
            SELECT coalesce(o.weight, 1) AS weight, o.paused, o.held_until,
                   coalesce(o.concurrency,
                            CASE WHEN s.tenant IS NULL THEN _rules.concurrency ELSE _rules.tenant_concurrency END) AS concurrency,
                   coalesce(o.rate_count,
                            CASE WHEN s.tenant IS NULL THEN _rules.rate_count ELSE _rules.tenant_rate_count END) AS rate_count,
                   coalesce(o.rate_period,
                            CASE WHEN s.tenant IS NULL THEN _rules.rate_period ELSE _rules.tenant_rate_period END) AS rate_period,
                   coalesce(u.holders, '{}') AS recorded, coalesce(u.recounted, 0) AS recounted, coalesce(u.slices, '{}') AS starts
            FROM (SELECT) one
            LEFT JOIN limit_override o ON (o.queue, o.per_tenant, o.tenant) = (_queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''))
            LEFT JOIN limit_usage u ON (u.queue, u.per_tenant, u.tenant) = (_queue, s.tenant IS NOT NULL, coalesce(s.tenant, ''))
            OFFSET 0) limits,
        -- The second condition keeps the list of holders short under a limit that is never reached.
        LATERAL (SELECT cardinality(recorded) + _room::bigint > concurrency / 2
                     OR cardinality(recorded) > 1.5 * recounted + 32 AS recounts) due,
        LATERAL (SELECT CASE WHEN recounts THEN ARRAY(SELECT * FROM live_holders(_queue, recorded, _now, _saves))
                             WHEN concurrency IS NOT NULL THEN recorded END AS holders,
                        CASE WHEN rate_count IS NOT NULL THEN starts END AS slices, rate_use(starts, rate_count, rate_period, _now) AS rate
                 OFFSET 0) used,
        LATERAL (SELECT cardinality(holders) AS slots) taken,
        LATERAL (SELECT CASE WHEN paused THEN 'paused' WHEN held_until > _now THEN 'hold' WHEN (rate).until IS NOT NULL THEN 'rate'
                             WHEN slots >= concurrency THEN 'concurrency' END AS cause) why
        ORDER BY n);
END $$;

CREATE TABLE pgwake.promise (
    resolved_at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    upkeep_at timestamp with time zone NOT NULL,
    child bigint,
    name text NOT NULL COLLATE pg_catalog."C",
    value bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='10000');

CREATE TABLE pgwake.step (
    task_id bigint NOT NULL,
    started_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone,
    deadline timestamp with time zone,
    token bigint,
    child bigint,
    occurrence integer NOT NULL,
    kind text NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    promise text COLLATE pg_catalog."C",
    value bytea,
    CONSTRAINT known_kind CHECK ((kind = ANY (ARRAY['run'::text, 'sleep'::text, 'wait'::text, 'spawn'::text, 'join'::text])))
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='10000');

CREATE FUNCTION pgwake.answers(_promise pgwake.promise, _step pgwake.step) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_promise).resolved_at <= (_step).deadline) AND ((_promise).expires_at > (_step).started_at));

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
    SET row_security TO 'off'
    AS $$
DECLARE
    _changes group_change[];
    _change group_change;
    _ignored text;
BEGIN
    -- The trigger fires for every row, and its first call deletes them all.
    IF NOT EXISTS (SELECT FROM group_change WHERE ctid = NEW.ctid) THEN
        RETURN NULL;
    ELSIF pg_trigger_depth() > 1 THEN
        -- This tells defer_group_changes that the trigger was not deferred.
        DELETE FROM group_change WHERE ctid = NEW.ctid;
        RETURN NULL;
    END IF;
    WITH own AS (DELETE FROM group_change c WHERE xact = pg_current_xact_id() RETURNING c)
    SELECT array_agg(c), recheck_cycles(array_agg(c) FILTER (WHERE (c).graph_version IS NOT NULL)) INTO _changes, _ignored FROM own;

    FOR _change IN
        SELECT NULL, group_id, sum(unfinished), sum(added), sum(followers), sum(retried), sum(done), sum(dead), sum(cancelled),
               sum(expired), sum(purged), NULL, bool_or(cancels), NULL, NULL
        FROM unnest(_changes) WHERE group_id IS NOT NULL GROUP BY group_id ORDER BY group_id
    LOOP
        IF _change.cancels OR NOT apply_to_one_counter(_change) THEN
            PERFORM apply_to_all_counters(_change);
        END IF;
        -- A cancel locks every counter, so it has either committed by now or will find these members.
        IF _change.added + _change.retried > 0 THEN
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
    SELECT sum(unfinished) + _change.unfinished, max(finished_at) INTO _total, _was_finished_at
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
        _finished_at := coalesce(_was_finished_at, clock());
    END IF;
    -- A few members all go to the first counter, since smaller shares would run out at once.
    _share := CASE WHEN _total >= 64 THEN _total / 8 ELSE 0 END;
    PERFORM add_to_counter(_change, 0);
    UPDATE group_counter
    SET unfinished = CASE WHEN slot = 0 THEN _total - 7 * _share ELSE _share END, finished_at = _finished_at,
        -- Followers that wait for a retry keep their group past its time, so upkeep looks again only now and then.
        upkeep_at = CASE WHEN slot = 0 AND _finished_at + _group.keep > clock() THEN _finished_at + _group.keep
                         WHEN slot = 0 AND _finished_at IS NOT NULL THEN clock() + least(_group.keep, '1 hour') END
    WHERE group_id = _id
      AND (slot = 0 OR unfinished <> _share OR finished_at IS DISTINCT FROM _finished_at OR _change.cancels);

    IF _finished_at IS NOT NULL THEN
        PERFORM notify('group:' || _id), end_child_group(_id) WHERE _was_finished_at IS NULL;
        IF NOT release_followers(_id) THEN
            UPDATE group_counter SET upkeep_at = clock() + interval '1 second' WHERE group_id = _id AND slot = 0;
            PERFORM notify('maintenance') WHERE _was_finished_at IS NULL;
        END IF;
    END IF;
END $$;

CREATE FUNCTION pgwake.apply_to_one_counter(_change pgwake.group_change) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    -- A REPEATABLE READ transaction fails on a counter that has changed since its snapshot. Other transactions try the
    -- counters from the first, so it tries them from the last, which change least.
    _direction integer := CASE WHEN current_setting('transaction_isolation') = 'read committed' THEN 1 ELSE -1 END;
    _slot integer;
BEGIN
    -- Many new members are shared out at once, so that their acks find several counters to use.
    IF _change.unfinished >= 64 AND _direction = 1 THEN
        RETURN false;
    END IF;
    FOR _slot IN
        SELECT slot FROM group_counter
        WHERE group_id = _change.group_id AND finished_at IS NULL AND unfinished + _change.unfinished > 0 ORDER BY slot * _direction
    LOOP
        BEGIN
            PERFORM FROM group_counter
            WHERE group_id = _change.group_id AND slot = _slot AND finished_at IS NULL AND unfinished + _change.unfinished > 0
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

CREATE FUNCTION pgwake.clock() RETURNS timestamp with time zone
    LANGUAGE sql
    RETURN clock_timestamp();

CREATE FUNCTION pgwake.ask_for_turns(_ids bigint[], _not_before timestamp with time zone DEFAULT pgwake.clock()) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    INSERT INTO turn (lane, priority, tenant, at, covers_from, covers_id, is_timer)
    SELECT lane, priority, tenant, greatest(scan_at, _not_before), min(scan_at), min(id), bool_and(is_timer)
    FROM work WHERE id = ANY (_ids) AND (tenant IS NULL) IS FALSE AND NOT is_parked(lane) AND isfinite(scan_at)
    GROUP BY 1, 2, 3, 4 ORDER BY min(id);
END $$;

CREATE FUNCTION pgwake.await_allowance(_allowance pgwake.allowance, _now timestamp with time zone, _marks_anew boolean) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _at timestamptz;
BEGIN
    IF _allowance.cause <> 'concurrency' THEN
        RETURN _allowance.until;
    END IF;
    WITH leases AS MATERIALIZED (
        SELECT id, lease_until, _marks_anew OR slot IS DISTINCT FROM 'awaited' AS needs_mark
        FROM work WHERE id = ANY (_allowance.holders) AND lease_until > _now
    ), marked AS (
        UPDATE work SET slot = 'awaited', needs_finish = true
        WHERE id = ANY (ARRAY(SELECT id FROM work WHERE id = ANY (ARRAY(SELECT id FROM leases WHERE needs_mark)) AND lease_until > _now
                              FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT min(lease_until) INTO _at FROM leases
    HAVING count(*) = (SELECT count(DISTINCT id) FROM unnest(_allowance.holders) id)
       AND count(*) FILTER (WHERE needs_mark) = (SELECT count(*) FROM marked);
    RETURN _at;
END $$;

CREATE FUNCTION pgwake.await_step(_id bigint, _token bigint, _name text, _occurrence integer, _kind text, _promise text, _seconds double precision, OUT is_finished boolean, OUT answer bytea, OUT has_advanced boolean) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _now timestamptz;
    _step step;
BEGIN
    PERFORM lock_claim(_id, _token);
    _now := clock();
    INSERT INTO step (task_id, name, occurrence, kind, promise, started_at, deadline, token)
    VALUES (_id, _name, _occurrence, _kind, _promise, _now, _now + bounded(_seconds), _token) ON CONFLICT DO NOTHING;
    has_advanced := FOUND;
    SELECT * INTO _step FROM step WHERE task_id = _id AND name = _name AND occurrence = _occurrence;
    answer := CASE WHEN _step.finished_at IS NOT NULL THEN _step.value
                   ELSE (SELECT value FROM promise p WHERE name = _step.promise AND answers(p, _step)) END;
    is_finished := _step.finished_at IS NOT NULL OR answer IS NOT NULL OR _step.deadline <= _now;
    IF is_finished OR NOT has_advanced THEN
        UPDATE step
        SET finished_at = CASE WHEN is_finished THEN coalesce(finished_at, _now) END, value = answer,
            token = CASE WHEN NOT is_finished THEN _token END
        WHERE task_id = _id AND name = _name AND occurrence = _occurrence;
    END IF;
    has_advanced := has_advanced OR (is_finished AND _step.finished_at IS NULL);
    PERFORM advance_tasks(ARRAY[_id]) WHERE has_advanced;
END $$;

CREATE FUNCTION pgwake.begin_delegated_step(_id bigint, _token bigint, _name text, OUT occurrence integer, OUT kind text, OUT value bytea, OUT origin bigint, OUT created_at timestamp with time zone, OUT steps bigint, OUT bytes bigint, OUT is_passed boolean) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _occurrence integer;
BEGIN
    PERFORM lock_claim(_id, _token);
    UPDATE work w SET needs_finish = true, trail = coalesce(trail, '{}') || '{"steps": true}' WHERE id = _id
    RETURNING coalesce((trail -> 'origin')::bigint, id), w.created_at INTO origin, created_at;
    INSERT INTO step_call AS c (task_id, name, token, calls) VALUES (_id, _name, _token, 1)
    ON CONFLICT (task_id, name) DO UPDATE SET token = _token, calls = CASE WHEN c.token = _token THEN c.calls + 1 ELSE 1 END
    RETURNING calls - 1 INTO _occurrence;
    occurrence := _occurrence;
    SELECT s.kind, s.value INTO kind, value FROM step s WHERE task_id = _id AND name = _name AND s.occurrence = _occurrence;
    SELECT count(*), coalesce(sum(octet_length(s.value)), 0), bool_or(name = _name AND s.occurrence > _occurrence) IS TRUE
    INTO steps, bytes, is_passed FROM step s WHERE task_id = _id;
END $$;

CREATE FUNCTION pgwake.begin_own_transaction() RETURNS text
    LANGUAGE sql
    RETURN ((set_config('lock_timeout'::text, '2s'::text, true) || set_config('pgwake.own_transaction'::text, 'on'::text, true)) || CASE WHEN (current_setting('synchronous_commit'::text) = 'off'::text) THEN set_config('synchronous_commit'::text, 'on'::text, true) ELSE ''::text END);

CREATE FUNCTION pgwake.bloat_warning() RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $_$
DECLARE
    _table record;
    _cause text;
BEGIN
    -- Autovacuum starts at 10,000 dead rows and a hundredth of the table, so fewer than that prove nothing.
    SELECT oid::regclass::text AS name, dead, pg_stat_get_last_autovacuum_time(oid) AS vacuumed_at,
           (SELECT NOT option_value::boolean FROM pg_options_to_table(reloptions) WHERE option_name = 'autovacuum_enabled') AS is_off
    INTO _table FROM pg_class, pg_stat_get_dead_tuples(oid) dead
    WHERE oid IN ('work'::regclass, 'turn'::regclass, 'key_lease'::regclass, 'dedup'::regclass, 'metric_log'::regclass)
      AND dead > 10000 + pg_stat_get_live_tuples(oid) / 50
    ORDER BY dead DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    SELECT cause INTO _cause FROM (
        SELECT greatest(age(backend_xmin), age(backend_xid)) AS age,
               format('backend %s (user %s, application "%s", %s) holds an old snapshot; '
                      'end its transaction, or run SELECT pg_terminate_backend(%1$s)',
                      pid, usename, application_name,
                      coalesce(state || ', begun ' || date_trunc('second', statement_clock() - xact_start) || ' ago',
                               'state not visible to this role')) AS cause
        FROM pg_stat_activity
        WHERE (datname = current_database() OR datname IS NULL OR backend_xid IS NOT NULL)
          AND usename IS NOT NULL AND pid <> pg_backend_pid()
          AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
          -- Only some roles may see when another's transaction began, and a standby's feedback has no transaction.
          AND coalesce(xact_start < statement_clock() - interval '30 seconds', greatest(age(backend_xmin), age(backend_xid)) > 10000)
        UNION ALL
        SELECT age(xmin), format('replication slot %I holds an old snapshot; let its standby catch up, or drop the slot', slot_name)
        FROM pg_replication_slots WHERE age(xmin) > 10000
        UNION ALL
        SELECT age(transaction), format('prepared transaction %L is still open; commit it or roll it back', gid)
        FROM pg_prepared_xacts WHERE prepared < statement_clock() - interval '30 seconds') holders
    ORDER BY age DESC LIMIT 1;

    _cause := coalesce(_cause, CASE
        WHEN NOT current_setting('autovacuum')::boolean THEN 'autovacuum is off; turn it on'
        WHEN _table.is_off THEN 'autovacuum is off for that table; reset its autovacuum_enabled'
        WHEN _table.dead > 500000 AND _table.vacuumed_at < statement_clock() - interval '15 minutes'
            THEN 'autovacuum has not finished there for 15 minutes; see pg_stat_progress_vacuum for what its workers are doing' END);
    RETURN format('table %s has %s dead rows, which slow claims down: ', _table.name, _table.dead) || readable(_cause);
END $_$;

CREATE FUNCTION pgwake.seconds(_seconds double precision) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN make_interval(secs => _seconds);

CREATE FUNCTION pgwake.bounded(_seconds double precision) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN pgwake.seconds(float8larger(float8smaller(_seconds, ('3155760000'::bigint)::double precision), ('-3155760000'::bigint)::double precision));

CREATE FUNCTION pgwake.busiest_tenants(_queue text, _limit integer) RETURNS TABLE(tenant text, backlog bigint, running bigint, is_exact boolean, cause text, per_tenant boolean, seconds double precision)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := statement_clock();
    _lanes bigint[] := ARRAY(SELECT lane FROM (VALUES (false), (true)) k (keyed), lanes(_queue, keyed) WHERE lane & tenant_bit() <> 0);
    _is_long boolean := (SELECT count(*) > 10000 FROM (SELECT FROM work WHERE lane = ANY (_lanes) LIMIT 10001) w);
BEGIN
    RETURN QUERY
    WITH RECURSIVE in_line (lane, tenant) AS (
        SELECT unnest(_lanes), '' COLLATE "C" WHERE _is_long
        UNION ALL
        SELECT l.lane, n.tenant FROM in_line l, LATERAL (
            SELECT tenant FROM turn WHERE ~lane = ~l.lane AND tenant > l.tenant ORDER BY tenant LIMIT 1) n
    ), seen (tenant, ready, running) AS (
        SELECT tenant, 0::bigint, 1 FROM running_tasks(ARRAY[_queue], _now) WHERE tenant IS NOT NULL
        UNION ALL
        SELECT tenant, 1, 0 FROM work
        WHERE NOT _is_long AND lane = ANY (_lanes) AND queue = _queue AND state_of(work) = 'ready'
        UNION ALL
        SELECT w.tenant, p.weight, 0 FROM sample_pages('work', 300) p, LATERAL (
            SELECT tenant FROM work WHERE ctid BETWEEN p.first_row AND p.last_row AND queue = _queue AND (tenant IS NULL) IS FALSE
              AND state_of(work) = 'ready' OFFSET 0) w
        WHERE _is_long
        UNION ALL
        (SELECT tenant, 0, 0 FROM in_line WHERE tenant <> '' LIMIT _limit)
    ), chosen AS MATERIALIZED (
        SELECT tenant, sum(ready) AS ready, sum(running) AS running FROM seen
        GROUP BY tenant ORDER BY sum(ready + running) DESC, tenant LIMIT _limit
    ), levels AS MATERIALIZED (
        SELECT lane, priority FROM unnest(_lanes) lane, used_priorities(_queue, lane & 1 = 1) WHERE _is_long LIMIT many_priorities()
    ), counted AS MATERIALIZED (
        SELECT tenant, CASE WHEN NOT _is_long THEN ready WHEN c.tasks <= share THEN c.tasks
                            ELSE greatest(ready, share) END::bigint AS backlog,
               running::bigint, c.tasks <= share AS is_exact
        FROM (SELECT *, greatest(5000 / count(*) OVER (), 50) AS share FROM chosen) chosen, LATERAL (SELECT count(*) AS tasks FROM (
            SELECT FROM levels l, tenant_rows(_queue, l.lane, l.priority, chosen.tenant, _now) WHERE is_claimable LIMIT share + 1) head) c
    )
    SELECT readable(b.tenant) COLLATE "default", b.backlog, b.running, b.is_exact, h.*
    FROM counted b LEFT JOIN held_back(_queue, ARRAY[b.tenant, NULL]) h ON true
    WHERE b.backlog + b.running > 0 ORDER BY b.backlog + b.running DESC, b.tenant;
END $$;

CREATE FUNCTION pgwake.busy_key(_tenant text, _job text, _options jsonb) RETURNS text
    LANGUAGE sql STABLE
    RETURN encode(sha256(textsend((jsonb_build_array(_tenant, _job, (_options -> 'dedup_key'::text)))::text)), 'hex'::text);

CREATE FUNCTION pgwake.busy_until(_queue text, _tenant text, _job text, _options jsonb) RETURNS timestamp with time zone
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (SELECT forget_at FROM dedup WHERE queue = _queue AND dedup_key = busy_key(_tenant, _job, _options) AND scope = 'busy');
END $$;

CREATE TABLE pgwake.work (
    id bigint NOT NULL,
    lane bigint NOT NULL,
    scan_at timestamp with time zone NOT NULL,
    due_at timestamp with time zone NOT NULL,
    created_at timestamp with time zone NOT NULL,
    attempt integer NOT NULL,
    max_attempts integer NOT NULL,
    priority smallint NOT NULL,
    is_timer boolean NOT NULL,
    needs_finish boolean NOT NULL,
    notifies boolean NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    token bigint,
    lease_until timestamp with time zone,
    started_at timestamp with time zone,
    worker text,
    job text COLLATE pg_catalog."C",
    payload bytea NOT NULL,
    key text COLLATE pg_catalog."C",
    order_at timestamp with time zone,
    order_id bigint,
    tenant text COLLATE pg_catalog."C",
    start_by timestamp with time zone,
    group_id bigint,
    slot text,
    options jsonb,
    trail jsonb
)
WITH (fillfactor='40', autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='10000', autovacuum_vacuum_cost_delay='1', vacuum_index_cleanup='on');

CREATE FUNCTION pgwake.can_prefetch(_task pgwake.work, _lease_until timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((((_task).attempt + 1) < (_task).max_attempts) AND (((_task).start_by IS NULL) OR ((_task).start_by > _lease_until)));

CREATE FUNCTION pgwake.remove_tasks(_ids bigint[], _states text[], _ending text, _waits boolean) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    _locked bigint[] := lock_tasks(_ids, _waits);
    _found record;
    _batch record;
BEGIN
    SELECT array_agg(id) AS ids, array_agg(id) FILTER (WHERE token IS NOT NULL) AS leased INTO _found
    FROM work WHERE id = ANY (_locked) AND state_of(work) = ANY (_states)
      AND (_ending <> 'expired' OR (has_expired(start_by, clock()) AND NOT is_dying(work)));
    IF _found.leased IS NOT NULL THEN
        PERFORM record_failures(_found.leased, NULL) WHERE _ending = 'expired';
        PERFORM notify('revoked');
        -- A batch that loses a message is over, and the others get their attempt back. Its key stays shut until its
        -- lease ends or its holder settles, so that nobody else runs the key while the holder is still stopping.
        FOR _batch IN
            SELECT DISTINCT w.queue, w.key, w.token, w.lease_until, l.members FROM work w, held_lease(w.id, w.token) l
            WHERE w.id = ANY (_found.leased) AND (w.key IS NULL) IS FALSE
        LOOP
            UPDATE key_lease
            SET members = NULL, revoked_id = members[1], revoked_token = _batch.token, revoked_until = _batch.lease_until
            WHERE queue = _batch.queue AND key = _batch.key;
            PERFORM drop_idle_key_rows(_batch.queue, ARRAY[_batch.key]), requeue_tasks(ARRAY(
                SELECT id FROM unnest(_batch.members) id WHERE id <> ALL (_found.leased)), NULL, _refunds => true);
        END LOOP;
    END IF;
    PERFORM end_tasks(_found.ids, _ending) WHERE _found.ids IS NOT NULL;
    RETURN coalesce(cardinality(_found.ids), 0);
END $$;

CREATE FUNCTION pgwake.cancel(id bigint) RETURNS boolean
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    RETURN (pgwake.remove_tasks(ARRAY[id], '{scheduled,ready,running}'::text[], 'cancelled'::text, _waits => true) > 0);

CREATE FUNCTION pgwake.cancel_dead_versions(_queue text, _tenant text, _job text, _key text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    WITH replaced AS (
        UPDATE finished SET state = 'cancelled', last_error = 'replaced', delete_at = clock() + kept_for(options)
        WHERE options ->> 'dedup_key' = _key COLLATE "C" AND coalesce(tenant, '') = coalesce(_tenant, '') AND state = 'dead'
          AND (queue = _queue AND job IS NOT DISTINCT FROM _job) IS TRUE
        RETURNING group_id
    )
    INSERT INTO group_change (group_id, dead, cancelled) SELECT group_id, -1, 1 FROM replaced WHERE group_id IS NOT NULL;
END $$;

CREATE FUNCTION pgwake.change_queue(_queue text, _change jsonb) RETURNS void
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO queue (name) VALUES (_queue) ON CONFLICT DO NOTHING;
    WITH old AS (DELETE FROM queue WHERE name = _queue RETURNING queue)
    INSERT INTO queue SELECT new.* FROM old, changed(queue, _change) new
    WHERE paused OR num_nonnulls(keep_dead, concurrency, rate_count, tenant_concurrency, tenant_rate_count) > 0;
    SELECT notify_consumers(_queue), CASE WHEN _change ?| '{tenant_concurrency, tenant_rate_count}' THEN unblock_turns(_queue, NULL) END
$$;

CREATE FUNCTION pgwake.change_scope(_queue text, _tenant text, _change jsonb) RETURNS void
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT pg_advisory_xact_lock(lock_id('pause', _queue)), extend_hold(_queue, _tenant, NULL);
    WITH old AS (DELETE FROM limit_override o
                 WHERE (queue, per_tenant, tenant) = (_queue, _tenant IS NOT NULL, coalesce(_tenant, '')) RETURNING o)
    INSERT INTO limit_override SELECT new.* FROM old, changed(o, _change) new WHERE has_settings(new) OR held_until IS NOT NULL;
    SELECT notify_consumers(_queue), CASE WHEN _tenant IS NOT NULL THEN unblock_turns(_queue, _tenant) END
$$;

CREATE FUNCTION pgwake.changed(_row anyelement, _change jsonb) RETURNS anyelement
    LANGUAGE sql
    AS $$
    SELECT refuse('someone else has changed that limit meanwhile')
    WHERE _row IS DISTINCT FROM jsonb_populate_record(_row, _change -> 'was')
      AND _row IS DISTINCT FROM jsonb_populate_record(_row, _change);
    SELECT jsonb_populate_record(_row, _change)
$$;

CREATE FUNCTION pgwake.charge_limits(_queue text, _charges pgwake.charge[], _at timestamp with time zone) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    INSERT INTO limit_usage (queue, per_tenant, tenant, holders, recounted, slices, forget_at)
    SELECT _queue, (may).tenant IS NOT NULL, coalesce((may).tenant, ''),
           CASE WHEN (may).holders IS NULL THEN '{}' ELSE (may).holders || leases END, (may).recounted,
           coalesce(add_starts((may).slices, cardinality(leases), (may).rate_period, _at), '{}'),
           -- Rounding keeps the indexed time the same for a while, so that most updates write no index entry.
           date_bin('5 seconds', _at + rate_window(coalesce((may).rate_period, 0)) + interval '6 seconds', 'epoch')
    FROM unnest(_charges) WHERE (may).holders IS NOT NULL OR (may).slices IS NOT NULL
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = excluded.holders, recounted = excluded.recounted, slices = excluded.slices, forget_at = excluded.forget_at;
END $$;

CREATE FUNCTION pgwake.check_cycle(_id bigint, _waits_for bigint[]) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    PERFORM refuse_group(_id, format('cannot have a member that follows group %s: that would be a cycle, which never finishes', id)) FROM (
        WITH RECURSIVE waiting (id) AS (
            SELECT _id WHERE EXISTS (SELECT FROM waiting_groups(_waits_for))
            UNION
            SELECT f.member_of FROM waiting w, LATERAL (
                SELECT member_of FROM group_follower WHERE group_id = w.id AND member_of IS NOT NULL OFFSET 0) f
        )
        SELECT id FROM waiting WHERE id = ANY (_waits_for) LIMIT 1) culprit;
END $$;

CREATE FUNCTION pgwake.check_lease_watches(_range pgwake.scan_range, _now timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _ids bigint[];
BEGIN
    WITH due AS (DELETE FROM turn WHERE ctid = ANY (ARRAY(SELECT place FROM watches(_range) WHERE at <= _now LIMIT 50)) RETURNING leases)
    SELECT array_agg(id) INTO _ids FROM due, unnest(leases) id;
    IF _ids IS NOT NULL THEN
        PERFORM ask_for_turns(array_agg(id) FILTER (WHERE lease_until <= _now), lease_until),
                watch_leases(_range.lane, array_agg(id),
                             CASE WHEN lease_until > _now THEN lease_until ELSE _now + interval '10 seconds' END)
        FROM work WHERE id = ANY (_ids) AND token IS NOT NULL GROUP BY lease_until;
    END IF;
END $$;

CREATE FUNCTION pgwake.claim(queue text, count integer DEFAULT 1, lease interval DEFAULT '00:00:30'::interval, keyed boolean DEFAULT false) RETURNS TABLE(id bigint, token bigint, payload bytea, attempt integer, max_attempts integer, job text, headers jsonb, tenant text, key text, created_at timestamp with time zone, expires_at timestamp with time zone, group_id bigint, after_group bigint, dead_task bigint, dead_error text)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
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

CREATE FUNCTION pgwake.claimable_rows(_queue text, _range pgwake.scan_range, _now timestamp with time zone, _poison_policy text) RETURNS SETOF pgwake.work
    LANGUAGE sql STABLE
    AS $$
    SELECT level.* FROM priorities(_range, _now) p, LATERAL (
        SELECT * FROM work
        WHERE lane = _range.lane AND queue = _queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
          AND scan_at <= _now AND is_claimable(work, _now, _poison_policy)
        ORDER BY scan_at, id) level
$$;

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
    SET row_security TO 'off'
    AS $$
BEGIN
    PERFORM existing_group(id);
    UPDATE task_group g SET closed_at = clock()
    WHERE g.id = (SELECT o.id FROM task_group o WHERE o.id = close_group.id AND closed_at IS NULL FOR UPDATE);
    INSERT INTO group_change (group_id) SELECT id WHERE FOUND;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.close_group_or_give_up(_id bigint) RETURNS boolean
    LANGUAGE sql
    BEGIN ATOMIC
 SELECT (pgwake.begin_own_transaction() || set_config('lock_timeout'::text, '200ms'::text, true));
 SELECT pgwake.close_group(_id) AS close_group;
END;

CREATE FUNCTION pgwake.close_keys(_claim pgwake.claim_state, _admitted pgwake.offer[], _unreached text[]) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _queue text := _claim.queue;
    _waiting text[] := ARRAY(SELECT unnest(_claim.keys) EXCEPT SELECT unnest(_unreached) EXCEPT SELECT key FROM unnest(_admitted));
    _parked integer;
BEGIN
    UPDATE key_lease k SET members = o.members, revoked_id = NULL, revoked_token = NULL, revoked_until = NULL
    FROM (SELECT (SELECT ctid FROM key_lease WHERE queue = _queue AND key = a.key) AS place, members FROM unnest(_admitted) a OFFSET 0) o
    WHERE k.ctid = o.place;

    -- A batch's first message must be unparked, because the end of its lease is found through it.
    UPDATE work SET lane = lane & ~parked_bit()
    WHERE id = ANY (ARRAY(SELECT members[1] FROM unnest(_admitted) WHERE members[1] <> found_id)) AND is_parked(lane);
    UPDATE work w SET lane = lane | parked_bit(), scan_at = least(due_at, scan_at)
    WHERE id = ANY (ARRAY(SELECT unnest(_claim.candidates) EXCEPT SELECT unnest(_claim.ids)))
      AND (key IN (SELECT unnest(_claim.keys))) IS TRUE AND key NOT IN (SELECT unnest(_unreached))
      AND id IS DISTINCT FROM (SELECT members[1] FROM key_lease WHERE queue = _queue AND key = w.key);
    GET DIAGNOSTICS _parked = ROW_COUNT;

    IF _waiting <> '{}' OR _unreached <> '{}' THEN
        PERFORM drop_idle_key_rows(_queue, _waiting || _unreached),
                advance_keys(array_fill(_queue, ARRAY[cardinality(_waiting)]), _waiting);
    END IF;
    _claim.effort := _claim.effort + _parked;
    -- A flood of messages for one key must not keep the others waiting, so later claims park the rest of it.
    IF _claim.effort >= 2000 THEN
        _claim.passed_keys := _claim.passed_keys || _claim.keys;
    END IF;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.consumer_hint(_queue text, _keyed boolean) RETURNS pgwake.poll_reply
    LANGUAGE plpgsql
    SET lock_timeout TO '100ms'
    AS $$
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

CREATE FUNCTION pgwake.consumer_poll(_queue text, _keyed boolean, _count integer, _lease double precision) RETURNS pgwake.poll_reply
    LANGUAGE plpgsql
    AS $$
DECLARE
    _token bigint := ('x' || right(replace(gen_random_uuid()::text, '-', ''), 13))::bit(52)::bigint;
    _name text := format('sql/%s:%s', coalesce(nullif(current_setting('application_name'), ''), session_user), pg_backend_pid());
BEGIN
    RETURN poll(_queue, _keyed, _count, 0, 0, 'any', _token, _lease, _name, 1, 0, false, NULL, NULL, NULL, _is_own => false);
END $$;

CREATE FUNCTION pgwake.name_problem(_field text, _name text) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $$
BEGIN
    -- convert_to raises its own error for a character that workers could not be sent.
    RETURN CASE WHEN octet_length(_name) NOT BETWEEN 1 AND 255 THEN _field || ' must be 1 to 255 bytes long'
                WHEN NOT is_readable(_name) OR convert_to(_name, 'UTF8') = '' THEN _field || ' must be valid UTF-8' END;
END $$;

CREATE FUNCTION pgwake.consumer_problem(_queue text, _keyed boolean) RETURNS text
    LANGUAGE sql STABLE
    RETURN COALESCE(pgwake.name_problem('queue'::text, COALESCE(_queue, ''::text)), CASE WHEN (_keyed IS NULL) THEN 'keyed must not be NULL'::text WHEN (current_setting('transaction_isolation'::text) = ANY (ARRAY['repeatable read'::text, 'serializable'::text])) THEN 'claim and next_poll need the isolation level READ COMMITTED'::text ELSE NULL::text END);

CREATE FUNCTION pgwake.consumer_upkeep(_queue text, _is_busy boolean) RETURNS double precision
    LANGUAGE plpgsql
    SET lock_timeout TO '2s'
    AS $$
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

CREATE FUNCTION pgwake.count_claims(_queue text, _keyed boolean, _now timestamp with time zone, _tasks integer, _newest_due timestamp with time zone, _reach pgwake.scan_position, _lease_until timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO dispatch AS d (second, queue, keyed, backend, tasks, newest_due, reach, lease_until)
    VALUES (floor(date_part('epoch', _now)), _queue, _keyed, pg_backend_pid(), _tasks, _newest_due, _reach, _lease_until)
    ON CONFLICT (second, queue, keyed, backend) DO UPDATE
    SET tasks = d.tasks + excluded.tasks, newest_due = greatest(d.newest_due, excluded.newest_due),
        reach = greatest(d.reach, excluded.reach), lease_until = greatest(d.lease_until, excluded.lease_until);
END $$;

CREATE TABLE pgwake.run (
    id bigint NOT NULL,
    name text COLLATE pg_catalog."C",
    command bytea,
    is_kept boolean NOT NULL,
    last_number bigint DEFAULT 0 NOT NULL,
    list bigint DEFAULT 0 NOT NULL,
    is_list_whole boolean DEFAULT false NOT NULL,
    departures bigint DEFAULT 0 NOT NULL,
    started_at timestamp with time zone NOT NULL,
    active_at timestamp with time zone
);

CREATE FUNCTION pgwake.count_inputs(_run pgwake.run, _list bigint, _since timestamp with time zone, OUT total bigint, OUT done bigint, OUT failed bigint, OUT recent bigint) RETURNS record
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    SELECT count(*), count(*) FILTER (WHERE state = 'done'), count(*) FILTER (WHERE state = 'failed'),
           count(*) FILTER (WHERE state <> 'pending' AND finished_at > _since)
    INTO total, done, failed, recent
    FROM run_input
    WHERE run = _run.id AND (list = _list OR (_list <> _run.list AND is_on_list(_list, digest, occurrence)));
END $$;

CREATE FUNCTION pgwake.count_older_leases(_queue text) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM work w WHERE lane BETWEEN lane_of(_queue, false) AND lane_of(_queue, false) + 7 AND queue = _queue
          AND token IS NOT NULL AND (key IS NULL OR id = (SELECT members[1] FROM key_lease WHERE queue = _queue AND key = w.key)));
BEGIN
    PERFORM pg_advisory_xact_lock(lock_id('pause', _queue));
    INSERT INTO limit_usage AS u (queue, per_tenant, tenant, holders, forget_at)
    SELECT _queue, tenant IS NOT NULL, coalesce(tenant, ''), array_agg(id), clock() + interval '5 seconds'
    FROM (SELECT id, unnest(ARRAY[NULL, coalesce(tenant, '')]) AS tenant FROM work WHERE id = ANY (_ids)) scopes GROUP BY tenant
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE
    SET holders = ARRAY(SELECT DISTINCT unnest(u.holders || excluded.holders)), forget_at = greatest(u.forget_at, excluded.forget_at);
END $$;

CREATE FUNCTION pgwake.count_parts(_queues text[], _kinds boolean[], _parts text[], _now timestamp with time zone, _pages integer, _shared boolean) RETURNS TABLE(queue text, keyed boolean, part text, waiting bigint, blocked bigint, oldest timestamp with time zone, is_exact boolean)
    LANGUAGE sql STABLE
    AS $$
    -- The first 20 rows of each priority settle most parts, and hold the oldest task of the others.
    WITH head AS MATERIALIZED (
        SELECT * FROM (
            SELECT queue COLLATE "C", keyed, part COLLATE "C", priorities
            FROM (SELECT queue, keyed, ARRAY(SELECT * FROM used_priorities(queue, keyed) LIMIT many_priorities()) AS priorities
                  FROM unnest(_queues) queue, unnest(_kinds) keyed OFFSET 0) kinds,
                 unnest(array_remove(_parts, 'dead')) part WHERE priorities <> '{}'
            UNION ALL SELECT unnest(_queues), false, 'dead', '{0}' WHERE 'dead' = ANY (_parts)) parts,
        read_part(queue, keyed, part, priorities, _now, 20, NULL) WHERE waiting + blocked > 0 OR NOT is_whole
    ), long AS MATERIALIZED (
        SELECT queue, keyed, part, priorities, r.*
        FROM (SELECT * FROM head WHERE NOT is_whole) h,
             read_part(queue, keyed, part, priorities, _now, NULL, CASE WHEN _shared THEN 0 ELSE 10001 END) r
    ), sampled AS MATERIALIZED (
        SELECT queue, keyed, part, sum(weight) FILTER (WHERE NOT is_blocked)::bigint AS waiting,
               sum(weight) FILTER (WHERE is_blocked)::bigint AS blocked,
               min(due_at) FILTER (WHERE NOT is_blocked) AS oldest, count(*) >= 10 AND max(stretch) - min(stretch) >= 2 AS is_reliable
        FROM (SELECT part = 'dead' AS is_dead, CASE WHEN min(queue) = max(queue) THEN min(queue) END AS only_queue
              FROM long WHERE NOT is_whole GROUP BY 1) needs,
        sample_pages(CASE WHEN is_dead THEN 'finished' ELSE 'work' END::regclass, _pages / (1 + is_dead::integer)) p, LATERAL (
            SELECT queue, key IS NOT NULL,
                   CASE WHEN scan_at <= part_start('new', _now) THEN 'old' WHEN scan_at <= _now THEN 'new' ELSE 'future' END COLLATE "C",
                   due_at, key IS NOT NULL AND (SELECT * FROM is_behind_retry(queue, key, scan_at, _now))
            FROM work WHERE NOT is_dead AND ctid BETWEEN first_row AND last_row AND (queue <> only_queue OR lease_until > _now) IS NOT TRUE
            UNION ALL
            SELECT queue, false, 'dead', NULL, false FROM finished
            WHERE is_dead AND ctid BETWEEN first_row AND last_row AND (state = 'dead') IS TRUE
            OFFSET 0) r (queue, keyed, part, due_at, is_blocked)
        GROUP BY queue, keyed, part
    ), sparse AS MATERIALIZED (
        -- The sample has too little of these parts, so they are read further.
        SELECT queue, keyed, part, priorities, r.*
        FROM (SELECT *, 5000 / count(*) OVER () AS share FROM long
              WHERE _shared AND (queue, keyed, part) NOT IN (SELECT queue, keyed, part FROM sampled WHERE is_reliable)) l,
             read_part(queue, keyed, part, priorities, _now, NULL, share) r
    )
    -- Grouping stands in for a join, which the planner would run as a nested loop.
    SELECT queue, keyed, part, coalesce(max(waiting) FILTER (WHERE is_whole), max(waiting)),
           coalesce(max(blocked) FILTER (WHERE is_whole), max(blocked)), min(oldest),
           bool_or(is_whole) OR CASE WHEN part = 'dead' THEN page_count('finished') <= _pages / 2 ELSE page_count('work') <= _pages END
    FROM (TABLE head UNION ALL TABLE long UNION ALL TABLE sparse
          UNION ALL SELECT queue, keyed, part, NULL, waiting, blocked, oldest, NULL FROM sampled) counts
    GROUP BY queue, keyed, part HAVING count(is_whole) > 0
$$;

CREATE FUNCTION pgwake.create_group(_id bigint, _name text, _keep double precision, _is_closed boolean) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    PERFORM refuse(coalesce(name_problem('name', _name), CASE WHEN _keep <= 0 THEN 'keep must be longer than zero' END));
    INSERT INTO task_group (id, name, keep, created_at, closed_at)
    VALUES (_id, _name, coalesce(bounded(_keep), '7 days'), _now, CASE WHEN _is_closed THEN _now END);
    INSERT INTO group_counter (group_id, slot) SELECT _id, generate_series(0, 7);
    INSERT INTO group_change (group_id, may_add) SELECT _id, true WHERE _is_closed;
    RETURN _id;
END $$;

CREATE FUNCTION pgwake.cron_wall_time(_rule pgwake.tick_rule, _at timestamp without time zone) RETURNS timestamp without time zone
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _month date;
    _days integer;
    _mismatch text;
BEGIN
    -- The client's cron library searches no further than the year 4999 either.
    WHILE date_part('year', _at) <= coalesce(_rule.years[cardinality(_rule.years)], 4999) LOOP
        -- Which days match, even with L, W or #, depends only on the month's length and first weekday.
        _month := date_trunc('month', _at);
        _days := _rule.days[((_month + interval '1 month')::date - _month - 28) * 7 + date_part('dow', _month)::integer + 1];
        _mismatch := CASE WHEN date_part('year', _at)::integer <> ALL (_rule.years) THEN 'year'
                          WHEN date_part('month', _at)::integer <> ALL (_rule.months) OR _days = 0 THEN 'month'
                          WHEN _days & (1 << (_at::date - _month)) = 0 THEN 'day'
                          WHEN date_part('hour', _at)::integer <> ALL (_rule.hours) THEN 'hour'
                          WHEN date_part('minute', _at)::integer <> ALL (_rule.minutes) THEN 'minute'
                          WHEN date_part('second', _at)::integer <> ALL (_rule.seconds) THEN 'second' END;
        IF _mismatch IS NULL THEN
            RETURN _at;
        END IF;
        _at := date_trunc(_mismatch, _at) + ('1 ' || _mismatch)::interval;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.new_tasks(_queue text, _payloads bytea[], _options jsonb[]) RETURNS pgwake.new_task[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock();
    _names text[] := ARRAY(SELECT jsonb_object_keys(to_jsonb(jsonb_populate_record(NULL::task_options, '{}'))));
    _all record;
BEGIN
    SELECT min(problem) AS problem, array_agg(given -> 'on_dead') FILTER (WHERE (o).on_dead IS NOT NULL) AS on_dead,
           array_agg(ROW(
               nextval('task_id'), coalesce((o).queue, _queue), (o).key, (o).job, (o).tenant, payload, coalesce((o).priority, 0),
               coalesce((o).max_attempts, 10), _now, greatest(_now, _now + bounded((o).delay), moment((o).run_at)),
               coalesce(moment((o).expires_at), _now + bounded((o).expires_in)), (o).group_id,
               nullif(jsonb_strip_nulls(given) - '{queue, key, job, tenant, priority, max_attempts, notify, delay, run_at,
                                                   expires_in, expires_at, group_id}'::text[], '{}'),
               NULL, (o).notify IS NOT FALSE)::new_task) FILTER (WHERE problem IS NULL) AS tasks
    INTO _all
    FROM (SELECT *, coalesce('there is no option ' || nullif(given - _names, '{}')::text, task_problem(payload, o)) AS problem
          FROM (SELECT payload, given, jsonb_populate_record(NULL::task_options, coalesce(given, '{}')) AS o
                FROM (SELECT unnest(_payloads) AS payload, unnest(CASE WHEN cardinality(_options) = 1
                          THEN array_fill(_options[1], ARRAY[cardinality(_payloads)]) ELSE _options END) AS given) g OFFSET 0) parsed
          OFFSET 0) checked;
    -- A task that is enqueued at a death must be known to succeed, or the dead task could never be settled.
    PERFORM refuse(_all.problem), death_tasks(_all.on_dead);
    RETURN _all.tasks;
END $$;

CREATE FUNCTION pgwake.refuse(_problem text, _code text DEFAULT '22023'::text) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    RAISE USING ERRCODE = _code, MESSAGE = 'pgwake: ' || _problem;
END $$;

CREATE FUNCTION pgwake.death_tasks(_on_dead jsonb[]) RETURNS pgwake.new_task[]
    LANGUAGE sql STRICT
    BEGIN ATOMIC
 SELECT pgwake.refuse(
         CASE
             WHEN (num_nulls((task.task ->> 'queue'::text), (task.task ->> 'payload'::text)) > 0) THEN 'on_dead needs a queue and a payload'::text
             WHEN (length((task.task ->> 'payload'::text)) > 2097152) THEN 'the payload of on_dead must be at most 1048576 bytes long'::text
             WHEN (task.task ?| '{dedup_key,group_id,after_group,new_group}'::text[]) THEN 'the task of on_dead cannot have a dedup key or a group'::text
             ELSE NULL::text
         END) AS refuse
    FROM unnest(death_tasks._on_dead) task(task);
 SELECT pgwake.new_tasks(NULL::text, array_agg(decode((task.task ->> 'payload'::text), 'hex'::text)), array_agg((task.task - 'payload'::text))) AS new_tasks
    FROM unnest(death_tasks._on_dead) task(task);
END;

CREATE FUNCTION pgwake.is_readable(_text text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN ((getdatabaseencoding() <> 'SQL_ASCII'::name) OR (_text ~ (('^(?:[\x01-\x7f]|[\xc2-\xdf][\x80-\xbf]'::text || '|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]'::text) || '|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2})*$'::text)));

CREATE FUNCTION pgwake.readable(_text text) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN pgwake.is_readable(_text) THEN _text ELSE encode(convert_to(_text, 'SQL_ASCII'::name), 'escape'::text) END;

CREATE TABLE pgwake.finished (
    id bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone NOT NULL,
    delete_at timestamp with time zone,
    attempt integer NOT NULL,
    max_attempts integer NOT NULL,
    priority smallint NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    job text COLLATE pg_catalog."C",
    payload bytea NOT NULL,
    key text COLLATE pg_catalog."C",
    tenant text COLLATE pg_catalog."C",
    start_by timestamp with time zone,
    group_id bigint,
    options jsonb,
    trail jsonb,
    last_error text,
    result bytea,
    CONSTRAINT known_state CHECK ((state = ANY (ARRAY['done'::text, 'dead'::text, 'cancelled'::text])))
);

CREATE FUNCTION pgwake.deaths_among(_ids bigint[]) RETURNS text[]
    LANGUAGE sql
    RETURN ARRAY(SELECT unnest(ARRAY[(finished.id)::text, (finished.attempt)::text, pgwake.readable(finished.queue), pgwake.readable(finished.job), pgwake.readable(finished.tenant)]) AS unnest FROM pgwake.finished WHERE ((finished.id = ANY (deaths_among._ids)) AND ((finished.state = 'dead'::text) IS TRUE)));

CREATE FUNCTION pgwake.dedup_scope(_tenant text, _job text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN ((((COALESCE(length(_tenant), 0))::text || ':'::text) || COALESCE(_tenant, ''::text)) || COALESCE(_job, ''::text));

CREATE FUNCTION pgwake.default_backoff(_attempt integer) RETURNS double precision
    LANGUAGE sql
    RETURN (LEAST(((2)::double precision ^ (LEAST((_attempt - 1), 12))::double precision), (3600)::double precision) * ((1)::double precision - ((0.25)::double precision * random())));

CREATE FUNCTION pgwake.defer_group_changes() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _place tid;
BEGIN
    -- While such an empty change waits, it stands for the rest. They would take the deferred trigger for a sign of the commit.
    IF current_setting('pgwake.deferred_' || TG_RELID, true) NOT IN ('', NEW.ctid::text) THEN
        RETURN NULL;
    END IF;
    PERFORM set_config('pgwake.deferred_' || TG_RELID, '', true);
    INSERT INTO group_change (group_id) SELECT NULL WHERE notify_alone() IS NOT NULL RETURNING ctid INTO _place;
    IF NOT EXISTS (SELECT FROM group_change WHERE ctid = _place) THEN
        SET CONSTRAINTS defer_group_changes, apply_group_changes DEFERRED;
        INSERT INTO group_change (group_id) VALUES (NEW.group_id) RETURNING ctid INTO _place;
        PERFORM set_config('pgwake.deferred_' || TG_RELID, _place::text, true);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.delay_problem(_field text, _delay interval) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((date_part('epoch'::text, _delay) < (0)::double precision) OR (date_part('epoch'::text, _delay) > ('3155760000'::bigint)::double precision)) THEN (_field || ' must be from 0 to 100 years'::text) ELSE NULL::text END;

CREATE FUNCTION pgwake.delete_acked(_ids bigint[], _tokens bigint[], _places tid[], _has_results boolean, OUT rest bigint[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.delete_idle_turns(_queues text[], _limit integer, _of_busy_lanes boolean) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _deleted integer;
BEGIN
    DELETE FROM turn WHERE ctid = ANY (ARRAY(
        SELECT idle.ctid FROM tenant_lanes(_queues) l,
        -- A lane in which no tenant has a task loses its turns too, so that its claims stop taking turns. A task and its turn
        -- are committed together, so this statement sees both or neither.
        LATERAL (SELECT (SELECT true FROM work WHERE lane = l.lane ORDER BY priority, scan_at DESC LIMIT 1) IS NULL AS is_empty OFFSET 0) e,
        LATERAL (SELECT ctid FROM turn WHERE (is_empty OR _of_busy_lanes) AND lane = l.lane
                   AND priority <= CASE WHEN is_empty THEN 32767 ELSE watch_priority() END
                   -- A claim that is about to delete a watch would wait for this lock.
                   AND at >= CASE WHEN is_empty THEN '-infinity' ELSE statement_clock() + interval '5 seconds' END
                   AND (tenant = '' AND is_blocked) IS NOT TRUE
                   AND (SELECT true FROM work WHERE id = ANY (leases) AND token IS NOT NULL LIMIT 1) IS NULL
                 LIMIT _limit FOR UPDATE SKIP LOCKED) idle
        LIMIT _limit));
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    RETURN CASE WHEN _deleted = _limit THEN clock() END;
END $$;

CREATE FUNCTION pgwake.delete_input_tasks(_ids bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF _ids <> '{}' THEN
        PERFORM remove_tasks(_ids, '{scheduled, ready}', 'purged', _waits => false);
        PERFORM forget_tasks(ARRAY(SELECT id FROM finished WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED), _erases => true);
    END IF;
END $$;

CREATE FUNCTION pgwake.delete_old_claim_counts(_limit integer, _now timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _deleted dispatch[];
BEGIN
    WITH deleted AS (
        DELETE FROM dispatch d WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dispatch WHERE second < date_part('epoch', _now)::bigint - 40
            ORDER BY second LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING d
    )
    SELECT array_agg(d) INTO _deleted FROM deleted;
    PERFORM count_claims(queue, false, to_timestamp(max(second)), 0, max(newest_due),
                         (array_agg(reach ORDER BY reach DESC))[1], max(lease_until))
    FROM unnest(_deleted) WHERE lease_until > _now AND (reach).id IS NOT NULL GROUP BY queue;
    -- The rows that were left behind would fill every later batch, so they alone do not ask for another.
    RETURN cardinality(_deleted) = _limit AND EXISTS (SELECT FROM unnest(_deleted) WHERE tasks > 0);
END $$;

CREATE FUNCTION pgwake.delete_old_rollups() RETURNS void
    LANGUAGE sql
    AS $$
    WITH deleted AS (
        DELETE FROM rollup r WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM rollup WHERE delete_at < statement_clock() ORDER BY delete_at LIMIT 100000))
          -- Readers add the log to the totals, so a queue that is in the log is not idle.
          AND (step <> 0 OR queue NOT IN (SELECT queue FROM metric_log))
        RETURNING *
    )
    INSERT INTO rollup AS r (step, queue, at, job, delete_at, done, failed, dead, expired,
                             wait_seconds, run_seconds, wait_histogram, run_histogram)
    SELECT * FROM (
        SELECT 0, queue, at, '(other)',
               (SELECT max(delete_at) FROM rollup WHERE step = 0 AND queue = i.queue AND delete_at >= statement_clock()) AS delete_at,
               -- Another job's counts would look like new deaths.
               sum(done * (job = '(other)')::integer), sum(failed * (job = '(other)')::integer), sum(dead * (job = '(other)')::integer),
               sum(expired * (job = '(other)')::integer), sum(wait_seconds), sum(run_seconds),
               sum_histograms(wait_histogram), sum_histograms(run_histogram)
        FROM deleted i WHERE step = 0 GROUP BY queue, at) moved
    WHERE delete_at IS NOT NULL
    ON CONFLICT (step, queue, at, job) DO UPDATE
    SET wait_seconds = r.wait_seconds + excluded.wait_seconds, run_seconds = r.run_seconds + excluded.run_seconds,
        wait_histogram = add_histograms(r.wait_histogram, excluded.wait_histogram),
        run_histogram = add_histograms(r.run_histogram, excluded.run_histogram)
$$;

CREATE FUNCTION pgwake.delete_outdated(_queues text[], _limit integer, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _count integer := forget_tasks(
        ARRAY(SELECT id FROM finished WHERE delete_at <= _now ORDER BY delete_at LIMIT _limit FOR UPDATE SKIP LOCKED)
        || ARRAY(SELECT old.id FROM queue q, LATERAL (
                     SELECT id FROM finished WHERE queue = q.name AND state = 'dead' AND finished_at <= _now - seconds(q.keep_dead)
                     ORDER BY finished_at LIMIT _limit FOR UPDATE SKIP LOCKED) old
                 WHERE q.name = ANY (_queues) AND q.keep_dead IS NOT NULL LIMIT _limit), _erases => false);
BEGIN
    DELETE FROM key_lease WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM key_lease WHERE revoked_id IS NOT NULL AND revoked_until <= _now LIMIT _limit FOR UPDATE SKIP LOCKED));
    DELETE FROM repair_step WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM repair_step WHERE at < _now - interval '1 day' ORDER BY at LIMIT _limit FOR UPDATE SKIP LOCKED));
    WITH keys AS (DELETE FROM dedup WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM dedup WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED)) RETURNING 1)
    SELECT greatest(_count, count(*)) INTO _count FROM keys;
    -- A pool of many queues leaves a count for almost every claim, and each further round would read all its queues.
    RETURN CASE WHEN delete_old_claim_counts(20 * _limit, _now) OR _count >= _limit THEN _now END;
END $$;

CREATE TABLE pgwake.schedule (
    name text NOT NULL COLLATE pg_catalog."C",
    rule pgwake.tick_rule,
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
    queue text COLLATE pg_catalog."C",
    payload bytea,
    options jsonb,
    CONSTRAINT known_policy CHECK ((missed = ANY (ARRAY['latest'::text, 'all'::text, 'skip'::text])))
);

CREATE FUNCTION pgwake.delete_schedule(_name text) RETURNS boolean
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    BEGIN ATOMIC
 DELETE FROM pgwake.schedule
   WHERE (schedule.name = delete_schedule._name)
   RETURNING true;
END;

CREATE FUNCTION pgwake.deliver_on_commit() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM notify('maintenance');
    ELSIF NOT deliver_promise(NEW) THEN
        PERFORM notify('maintenance');
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION pgwake.deliver_promise(_promise pgwake.promise) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock();
    _waiting bigint[] := ARRAY(
        SELECT task_id FROM step s WHERE promise = _promise.name AND finished_at IS NULL AND answers(_promise, s)
          AND (SELECT true FROM work WHERE id = s.task_id) LIMIT 1000);
    _locked bigint[];
    _suspended bigint[];
BEGIN
    IF _waiting = '{}' THEN
        RETURN true;
    END IF;
    _locked := lock_tasks(_waiting, false);
    WITH answered AS (
        UPDATE step s SET finished_at = _now, value = _promise.value
        WHERE task_id = ANY (_locked) AND (promise = _promise.name AND finished_at IS NULL AND answers(_promise, s)) IS TRUE
        RETURNING task_id
    )
    SELECT array_agg(id) INTO _suspended FROM work
    WHERE id = ANY (ARRAY(SELECT task_id FROM answered)) AND token IS NULL AND is_timer AND due_at > _now;
    IF _suspended IS NOT NULL THEN
        PERFORM requeue_tasks(_suspended, array_fill(_now, ARRAY[cardinality(_suspended)]));
    END IF;
    RETURN _waiting <@ _locked AND cardinality(_waiting) < 1000;
END $$;

CREATE FUNCTION pgwake.details_of(_ids bigint[], _now timestamp with time zone) RETURNS text[]
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(ARRAY[d.name, readable(d.value)]) FROM work, LATERAL (
            VALUES ('id', id::text), ('attempt', attempt::text), ('age', date_part('epoch', due_at - created_at)::text),
                   ('expires_in', date_part('epoch', start_by - _now)::text), ('group', group_id::text),
                   ('after_group', options ->> 'after_group'), ('dead_task', options ->> 'dead_task'),
                   ('dead_error', options ->> 'dead_error'), ('progress_count', trail ->> 'progress_count'),
                   ('progress_note', trail ->> 'progress_note'), ('steps', trail ->> 'steps'), ('origin', trail ->> 'origin')
            UNION ALL
            SELECT 'header ' || h.key, h.value FROM jsonb_each_text(options -> 'headers') h) d (name, value)
        WHERE id = ANY (_ids) AND d.value IS NOT NULL);
END $$;

CREATE FUNCTION pgwake.do_upkeep(_queues text[], _samples boolean DEFAULT false, _is_own boolean DEFAULT true, OUT needed_in double precision, OUT problem text, OUT deaths text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _limit constant integer := 1000;
    _now timestamptz := clock();
    _next timestamptz;
    _step text;
BEGIN
    PERFORM CASE WHEN _is_own THEN begin_own_transaction() END, refuse_read_only();
    FOREACH _step IN ARRAY '{clean-up, expiry, turns, limits, schedules, groups, promises, metrics, samples}'::text[] LOOP
        BEGIN
            CASE _step
                WHEN 'clean-up' THEN _next := least(_next, delete_outdated(_queues, _limit, clock()));
                WHEN 'expiry' THEN SELECT least(_next, next_at), e.deaths INTO _next, deaths FROM expire_tasks(_queues, _limit, clock()) e;
                WHEN 'turns' THEN _next := least(_next, delete_idle_turns(_queues, _limit, _of_busy_lanes => false));
                WHEN 'limits' THEN _next := least(_next, forget_idle_scopes(_limit, clock()));
                WHEN 'schedules' THEN _next := least(_next, tick_stored_schedules(_queues));
                WHEN 'groups' THEN _next := least(_next, maintain_groups(_limit, clock()));
                WHEN 'promises' THEN _next := least(_next, maintain_promises(_limit, clock()));
                WHEN 'metrics' THEN _next := least(_next, CASE WHEN fold_metrics('2 seconds') THEN _now END);
                ELSE PERFORM sample_backlogs() WHERE _samples;
            END CASE;
        EXCEPTION
            WHEN lock_not_available OR deadlock_detected THEN _next := least(_next, _now + interval '1 second');
            WHEN OTHERS THEN problem := concat_ws('; ', problem, format('%s: %s', _step, SQLERRM));
        END;
    END LOOP;
    needed_in := float8larger(date_part('epoch', _next - clock()), 0);
END $$;

CREATE FUNCTION pgwake.drop_idle_key_rows(_queue text, _keys text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    DELETE FROM key_lease WHERE queue = _queue AND key = ANY (_keys) AND members IS NULL AND (revoked_until > clock()) IS NOT TRUE;
END $$;

CREATE FUNCTION pgwake.end_child(_child bigint, _ending text, _details bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO promise (name, child, value, resolved_at, expires_at, upkeep_at)
    SELECT 'pgwake:child:' || _child, _child, convert_to(_ending || E'\n', 'UTF8') || coalesce(_details, ''),
           clock(), 'infinity', '-infinity'
    WHERE NOT EXISTS (SELECT FROM promise WHERE name = 'pgwake:child:' || _child)
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION pgwake.end_child_group(_id bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT has_parent(_id) THEN
        RETURN;
    ELSIF (SELECT sum(12 + octet_length(result)) FROM group_result WHERE group_id = _id) > 67108864 THEN
        PERFORM end_child(_id, 'too large', NULL);
    ELSE
        PERFORM end_child(_id, (SELECT CASE WHEN succeeded THEN 'succeeded' ELSE 'failed' END FROM groups WHERE id = _id),
                          (SELECT string_agg(int8send(task_id) || int4send(octet_length(result)) || result, '' ORDER BY task_id)
                           FROM group_result WHERE group_id = _id));
    END IF;
END $$;

CREATE FUNCTION pgwake.end_leases(_holders text[], _marks integer[]) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock();
    _ended record;
BEGIN
    WITH ended AS (
        UPDATE work SET lease_until = _now, scan_at = least(scan_at, _now)
        WHERE lease_until > _now AND (worker, (token >> 32)::integer) IN (SELECT * FROM unnest(_holders, _marks))
        RETURNING id, queue, key, CASE WHEN slot = 'awaited' THEN unblock_turns(queue, coalesce(tenant, '')) END
    )
    SELECT array_agg(id) AS ids, count(notify(work_topic(queue, key IS NOT NULL))) AS notified INTO _ended FROM ended;
    PERFORM ask_for_turns(_ended.ids);
END $$;

CREATE FUNCTION pgwake.end_run_sessions(_run bigint, _sessions bigint[]) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    WITH ended AS (
        UPDATE run_session SET has_ended = true WHERE id = ANY (_sessions) AND run = _run AND NOT has_ended
        RETURNING role, seen_at
    )
    UPDATE run SET departures = departures + (SELECT count(*) FROM ended WHERE role = 'list'),
                   active_at = greatest(active_at, (SELECT max(seen_at) FROM ended WHERE role <> 'preview'))
    WHERE id = _run;
END $$;

CREATE FUNCTION pgwake.end_steps(_id bigint, _trail jsonb, _is_kept boolean, _state text, _result bytea, _error text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF _trail ? 'parent' THEN
        PERFORM end_child(_id, CASE WHEN _state IN ('done', 'dead') THEN _state ELSE 'cancelled' END,
                          CASE _state WHEN 'done' THEN _result WHEN 'dead' THEN convert_to(readable(_error), 'UTF8') END);
    END IF;
    RETURN CASE WHEN _trail ? 'steps' AND NOT _is_kept THEN forget_steps(_id) ELSE true END;
END $$;

CREATE FUNCTION pgwake.end_tasks(_ids bigint[], _ending text, _error text DEFAULT NULL::text, _results bytea[] DEFAULT NULL::bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock();
    _state text := CASE WHEN _ending IN ('expired', 'replaced') THEN 'cancelled' ELSE _ending END;
    _reason text := coalesce(_error, CASE WHEN _state <> _ending THEN _ending END);
    _ended record;
BEGIN
    WITH ended AS (
        DELETE FROM work w
        USING (SELECT (SELECT ctid FROM work WHERE id = g.id) AS place, result FROM unnest(_ids, _results) g (id, result) OFFSET 0) g
        WHERE w.ctid = g.place
        RETURNING w.*, g.result, _state IN ('dead', 'cancelled') OR (_state = 'done' AND options ? 'keep') IS TRUE AS is_kept
    ), kept AS (
        INSERT INTO finished (id, created_at, finished_at, delete_at, attempt, max_attempts, priority, state, queue, job, payload,
                              key, tenant, start_by, group_id, options, trail, last_error, result)
        SELECT id, created_at, _now, CASE WHEN _state <> 'dead' THEN _now + kept_for(options) END, attempt, max_attempts, priority,
               _state, queue, job, payload, key, tenant, start_by, group_id, options, trail - 'successor',
               coalesce(_reason, (SELECT error FROM failure f WHERE task_id = ended.id ORDER BY f.id DESC LIMIT 1)), result
        FROM ended WHERE is_kept
    ), history AS (
        DELETE FROM failure WHERE task_id = ANY (ARRAY(SELECT id FROM ended WHERE NOT is_kept))
    ), followers AS (
        DELETE FROM group_follower WHERE task_id = ANY (ARRAY(SELECT id FROM ended WHERE options ? 'after_group'))
    ), results AS (
        INSERT INTO group_result SELECT group_id, id, result FROM ended WHERE group_id IS NOT NULL AND result IS NOT NULL
    )
    SELECT count(notify('outcome:' || id)) FILTER (WHERE options ? 'keep') AS notified,
           count(unblock_turns(queue, coalesce(tenant, ''))) FILTER (WHERE slot = 'awaited') AS slots,
           count(end_steps(id, trail, is_kept, _state, result, coalesce(_reason, last_error_of(id))))
               FILTER (WHERE trail ?| '{steps, parent}') AS steps,
           free_dedup_keys(array_agg(ROW(id, queue, tenant, job, options, lease_until)::dedup_holder)
                               FILTER (WHERE options ? 'dedup_key'), _ending),
           advance_keys(array_agg(queue) FILTER (WHERE key IS NOT NULL), array_agg(key) FILTER (WHERE key IS NOT NULL)),
           leave_groups(array_agg(group_id) FILTER (WHERE group_id IS NOT NULL), _ending),
           array_agg(successor_of(trail)) FILTER (WHERE trail ? 'successor') AS successors,
           array_agg((options -> 'on_dead') || jsonb_build_object('dead_task', id, 'dead_error', last_error_of(id)))
               FILTER (WHERE _ending = 'dead' AND options ? 'on_dead') AS on_dead,
           log_outcomes(_ending, array_agg(queue), array_agg(job), array_agg(started_at - due_at), array_agg(_now - started_at))
    INTO _ended FROM ended;

    IF _ended.successors IS NOT NULL THEN
        -- A dead task's successor has expired. It ends now, or a step back of the clock could run it before a retry of the old version.
        PERFORM remove_tasks(_ended.successors, '{scheduled}', 'expired', _waits => false) WHERE _ending = 'dead';
        PERFORM take_dedup_key(id, queue, tenant, job, options) FROM work WHERE id = ANY (_ended.successors);
        PERFORM requeue_tasks(_ended.successors, NULL);
    END IF;
    PERFORM enqueue_death_tasks(_ended.on_dead);
END $$;

CREATE FUNCTION pgwake.enlist_unnamed_tenant(_queue text, _lane bigint, _now timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _tasks scan_range := start_scan(whole_lane(_lane & ~tenant_bit()), _now);
BEGIN
    IF _tasks.top IS NOT NULL THEN
        INSERT INTO turn (lane, priority, tenant, at, covers_from, covers_id)
        SELECT _lane, p.priority, '', _now, '-infinity', 0 FROM priorities(_tasks, _now) p
        WHERE (SELECT true FROM turn WHERE ~lane = ~_lane AND tenant = '' AND is_blocked IN (false, true) AND priority = p.priority
               ORDER BY is_blocked, priority, at LIMIT 1) IS NULL
          AND (SELECT true FROM tenant_rows(_queue, _lane, p.priority, '', _now, p.after_at, p.after_id) WHERE is_claimable LIMIT 1);
    END IF;
END $$;

CREATE FUNCTION pgwake.enqueue(queue text, payload bytea, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true, job text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, tenant text DEFAULT NULL::text, on_duplicate text DEFAULT 'keep'::text, max_delay interval DEFAULT NULL::interval, expires_in interval DEFAULT NULL::interval, expires_at timestamp with time zone DEFAULT NULL::timestamp with time zone, group_id bigint DEFAULT NULL::bigint, after_group bigint DEFAULT NULL::bigint, require_success boolean DEFAULT NULL::boolean) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
BEGIN
    RETURN (enqueue_many(queue, ARRAY[payload], nullif(ARRAY[jsonb_strip_nulls(jsonb_build_object(
        'key', key, 'delay', date_part('epoch', delay), 'run_at', date_part('epoch', run_at), 'priority', priority,
        'max_attempts', max_attempts, 'dedup_key', dedup_key, 'dedup_window', date_part('epoch', dedup_window),
        'keep', float8smaller(date_part('epoch', keep), 3155760000), 'notify', nullif(notify, true), 'job', job, 'tenant', tenant,
        'on_duplicate', nullif(lower(trim(on_duplicate)), 'keep'), 'max_delay', date_part('epoch', max_delay),
        'expires_in', date_part('epoch', expires_in), 'expires_at', date_part('epoch', expires_at), 'group_id', group_id,
        'after_group', after_group, 'require_success', require_success))
        || CASE WHEN headers IS NULL THEN '{}' ELSE jsonb_build_object('headers', headers) END], ARRAY['{}'::jsonb]))).ids[1];
END $$;

CREATE FUNCTION pgwake.enqueue(queue text, payload jsonb, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true, job text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, tenant text DEFAULT NULL::text, on_duplicate text DEFAULT 'keep'::text, max_delay interval DEFAULT NULL::interval, expires_in interval DEFAULT NULL::interval, expires_at timestamp with time zone DEFAULT NULL::timestamp with time zone, group_id bigint DEFAULT NULL::bigint, after_group bigint DEFAULT NULL::bigint, require_success boolean DEFAULT NULL::boolean) RETURNS bigint
    LANGUAGE sql
    RETURN pgwake.enqueue(queue, convert_to((payload)::text, 'UTF8'::name), key, delay, run_at, priority, max_attempts, dedup_key, dedup_window, keep, notify, job, headers, tenant, on_duplicate, max_delay, expires_in, expires_at, group_id, after_group, require_success);

CREATE FUNCTION pgwake.enqueue(queue text, payload text, key text DEFAULT NULL::text, delay interval DEFAULT NULL::interval, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, priority integer DEFAULT NULL::integer, max_attempts integer DEFAULT NULL::integer, dedup_key text DEFAULT NULL::text, dedup_window interval DEFAULT NULL::interval, keep interval DEFAULT NULL::interval, notify boolean DEFAULT true, job text DEFAULT NULL::text, headers jsonb DEFAULT NULL::jsonb, tenant text DEFAULT NULL::text, on_duplicate text DEFAULT 'keep'::text, max_delay interval DEFAULT NULL::interval, expires_in interval DEFAULT NULL::interval, expires_at timestamp with time zone DEFAULT NULL::timestamp with time zone, group_id bigint DEFAULT NULL::bigint, after_group bigint DEFAULT NULL::bigint, require_success boolean DEFAULT NULL::boolean) RETURNS bigint
    LANGUAGE sql
    RETURN pgwake.enqueue(queue, convert_to(payload, 'UTF8'::name), key, delay, run_at, priority, max_attempts, dedup_key, dedup_window, keep, notify, job, headers, tenant, on_duplicate, max_delay, expires_in, expires_at, group_id, after_group, require_success);

CREATE FUNCTION pgwake.enqueue_death_tasks(_on_dead jsonb[]) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _task new_task;
BEGIN
    FOREACH _task IN ARRAY death_tasks(_on_dead) LOOP
        PERFORM insert_tasks(ARRAY[_task]);
        UPDATE finished
        SET trail = coalesce(trail, '{}') || jsonb_build_object('death_tasks', coalesce(trail -> 'death_tasks', '[]') || to_jsonb(_task.id))
        WHERE id = (_task.options ->> 'dead_task')::bigint;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.handle_tick(_name text, _rule pgwake.tick_rule, _tick timestamp with time zone, _queue text, _payload bytea, _options jsonb, OUT following timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _is_skipped boolean := (enqueue_scheduled(_name, _queue, _payload, _options)).ids IS NULL;
BEGIN
    UPDATE schedule SET handled_until = _tick, next_tick = tick_after(_rule, _tick), skipped = skipped + _is_skipped::integer,
                        ticked_at = CASE WHEN _is_skipped THEN ticked_at ELSE _tick END, last_error = NULL
    WHERE name = _name RETURNING next_tick INTO following;
END $$;

CREATE FUNCTION pgwake.enqueue_declared_tick(_name text, _rule pgwake.tick_rule, _tick timestamp with time zone, _queue text, _payload bytea, _options jsonb) RETURNS void
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    BEGIN ATOMIC
 SELECT pgwake.begin_own_transaction() AS begin_own_transaction;
 SELECT pgwake.handle_tick(enqueue_declared_tick._name, enqueue_declared_tick._rule, enqueue_declared_tick._tick, enqueue_declared_tick._queue, enqueue_declared_tick._payload, enqueue_declared_tick._options) AS handle_tick
    FROM ( SELECT
            FROM pgwake.schedule
           WHERE ((schedule.name = enqueue_declared_tick._name) AND (schedule.payload IS NULL) AND (NOT schedule.paused) AND (schedule.handled_until < enqueue_declared_tick._tick))
          FOR UPDATE OF schedule) owed;
END;

CREATE FUNCTION pgwake.enqueue_inputs(_run pgwake.run, _numbers bigint[], _inputs bytea[], _max_attempts integer, _predecessors bigint[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _ids bigint[] := (enqueue_many(_run.name, _inputs, ARRAY(
        SELECT jsonb_build_object('max_attempts', _max_attempts,
                                  'headers', jsonb_build_object('run', _run.id::text, 'run-job', number::text))
        FROM unnest(_numbers) number))).ids;
BEGIN
    PERFORM inherit_steps(id, predecessor) FROM unnest(_ids, _predecessors) t (id, predecessor);
    RETURN _ids;
END $$;

CREATE FUNCTION pgwake.enqueue_many(queue text, payloads bytea[], options jsonb[] DEFAULT NULL::jsonb[], autocommit boolean DEFAULT false, OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    _now timestamptz := clock();
    _ignored text := CASE WHEN autocommit THEN begin_own_transaction() END;
    _count integer := coalesce(cardinality(payloads), 0);
    _job text := options[1] ->> 'job';
    _lane bigint := lane_of(queue, false);
BEGIN
    _ignored := refuse(coalesce(name_problem('queue', coalesce(queue, '')), name_problem('job', _job),
        CASE WHEN cardinality(options) NOT IN (1, _count) THEN 'options must have one element, or one for each payload' END));
    IF _count = 0 THEN
        ids := '{}';
    ELSIF options IS NULL OR options = ARRAY[jsonb_build_object('job', _job)] THEN
        -- Tasks that have no option but a shared job name are the commonest, and take one statement.
        WITH inserted AS (
            INSERT INTO work (id, lane, scan_at, due_at, created_at, attempt, max_attempts, priority, is_timer, needs_finish,
                              notifies, queue, job, payload)
            SELECT nextval('task_id'), _lane, _now, _now, _now, 0, 10, 0, false, false, n = 1, enqueue_many.queue, _job,
                   CASE WHEN octet_length(payload) <= 67108864 THEN payload
                        ELSE refuse(task_problem(payload, NULL))::text::bytea END
            FROM (SELECT unnest(payloads) AS payload, generate_series(1, _count) AS n) given
            RETURNING id
        )
        SELECT array_agg(id) INTO ids FROM inserted;
    ELSE
        SELECT * INTO ids, duplicates FROM add_tasks(queue, payloads, options);
    END IF;
END $$;

CREATE FUNCTION pgwake.enqueue_scheduled(_name text, _queue text, _payload bytea, _options jsonb, OUT ids bigint[], OUT duplicates text[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF overlap_problem(_name) IS NULL THEN
        SELECT * INTO ids, duplicates FROM add_tasks(_queue, ARRAY[_payload], ARRAY[_options || jsonb_build_object('schedule', _name)]);
        UPDATE schedule SET last_task = ids[1], queue = _queue WHERE name = _name;
    END IF;
END $$;

CREATE FUNCTION pgwake.erase_idle_tenant(_queue text, _lane bigint, _priority smallint, _tenant text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM tenant_rows(_queue, _lane, _priority, _tenant, 'infinity')) THEN
        DELETE FROM turn WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM turn t WHERE ~lane = ~_lane AND tenant = _tenant
              AND (SELECT true FROM tenant_rows(_queue, _lane, t.priority, _tenant, 'infinity') LIMIT 1) IS NULL FOR UPDATE SKIP LOCKED));
        DELETE FROM limit_usage WHERE ctid = (
            SELECT ctid FROM limit_usage
            WHERE (queue, per_tenant, tenant) = (_queue, true, _tenant) AND (slices = '{}' OR forget_at <= clock())
              AND NOT EXISTS (SELECT FROM live_holders(queue, holders, '-infinity', false)) FOR UPDATE SKIP LOCKED);
    END IF;
END $$;

CREATE TABLE pgwake.run_input (
    run bigint NOT NULL,
    number bigint NOT NULL,
    digest uuid NOT NULL,
    list bigint NOT NULL,
    task_id bigint,
    stamp bytea,
    finished_at timestamp with time zone,
    spent_at timestamp with time zone,
    shown_on bigint,
    shown_until bigint,
    output bigint,
    parts integer DEFAULT 0 NOT NULL,
    occurrence integer NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    input bytea,
    error bytea,
    stdout bytea,
    stderr bytea,
    CONSTRAINT run_input_state_check CHECK ((state = ANY (ARRAY['pending'::text, 'done'::text, 'failed'::text])))
)
WITH (fillfactor='60');

CREATE FUNCTION pgwake.erase_inputs(_inputs pgwake.run_input[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _input run_input;
BEGIN
    PERFORM FROM run WHERE id = ANY (ARRAY(SELECT run FROM unnest(_inputs))) ORDER BY id FOR UPDATE;
    FOR _input IN SELECT * FROM unnest(_inputs) WHERE task_state(task_id) IS NULL LOOP
        UPDATE run_input SET state = 'pending', input = NULL, error = NULL, stdout = NULL, stderr = NULL, output = NULL, parts = 0,
                             stamp = NULL, finished_at = NULL, shown_on = NULL, shown_until = NULL
        WHERE run = _input.run AND number = _input.number AND task_id = _input.task_id;
        DELETE FROM run_output WHERE FOUND AND run = _input.run AND id = _input.output;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.erase_task(_id bigint) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _outcome text := CASE WHEN erase_tasks(ARRAY[_id], '{scheduled, ready, dead, cancelled, done}') > 0 THEN 'done' END;
BEGIN
    _outcome := coalesce(_outcome, (SELECT CASE WHEN state = 'running' THEN state ELSE 'locked' END FROM stored_task WHERE id = _id));
    -- A task that is done and was not kept can still have a dedup window, and a result in its group. No index leads from
    -- its id to those, so this reads every open window and looks into every group.
    WITH keys AS (DELETE FROM dedup WHERE _outcome IS NULL AND forget_at IS NOT NULL AND id = _id RETURNING 1),
    results AS (DELETE FROM group_result WHERE _outcome IS NULL AND task_id = _id
                  AND group_id = ANY (ARRAY(SELECT id FROM task_group WHERE id < _id)) RETURNING 1)
    SELECT coalesce(_outcome, CASE WHEN count(*) > 0 THEN 'done' ELSE 'lost' END)
    INTO _outcome FROM (TABLE keys UNION ALL TABLE results) erased;
    RETURN _outcome;
END $$;

CREATE FUNCTION pgwake.erase_tasks(_ids bigint[], _states text[]) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    _traces jsonb := (SELECT jsonb_agg(t) FROM (
        SELECT id, queue, key IS NOT NULL AS keyed, priority, tenant, trail -> 'death_tasks' AS death_tasks
        FROM stored_task WHERE id = ANY (_ids)) t
        WHERE num_nonnulls(tenant, death_tasks) > 0);
    -- A child's result or error is kept for its parent, so it goes when the parent does.
    _children bigint[] := ARRAY(SELECT child FROM step WHERE task_id = ANY (_ids) AND (child IS NULL) IS FALSE);
    _inputs run_input[] := ARRAY(SELECT i FROM inputs_of_tasks(_ids) i);
    _count integer := remove_tasks(_ids, _states, 'purged', _waits => false);
    _copies bigint[];
BEGIN
    _count := _count + forget_tasks(ARRAY(
        SELECT id FROM finished WHERE id = ANY (_ids) AND (state = ANY (_states)) IS TRUE FOR UPDATE SKIP LOCKED), _erases => true);
    _copies := ARRAY(SELECT unnest(death_tasks) FROM jsonb_to_recordset(_traces) t (id bigint, death_tasks bigint[])
                     WHERE death_tasks IS NOT NULL AND (SELECT true FROM stored_task WHERE id = t.id) IS NULL);
    UPDATE work SET options = options || '{"dead_error": "(deleted)"}' WHERE id = ANY (_copies);
    UPDATE finished SET options = options || '{"dead_error": "(deleted)"}' WHERE id = ANY (_copies);
    PERFORM erase_idle_tenant(queue, lane_of(queue, keyed) | tenant_bit(), priority, tenant)
    FROM jsonb_to_recordset(_traces) t (queue text, keyed boolean, priority smallint, tenant text)
    WHERE tenant IS NOT NULL GROUP BY queue, keyed, priority, tenant;
    DELETE FROM promise WHERE name = ANY (ARRAY(SELECT 'pgwake:child:' || id FROM unnest(_children) id WHERE NOT has_parent(id)));
    PERFORM erase_inputs(_inputs) WHERE cardinality(_inputs) > 0;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.error_pattern(_error text) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN "left"(regexp_replace(regexp_replace(regexp_replace(("left"(split_part(ltrim(COALESCE(_error, ''::text), ' 
'::text), '
'::text, 1), 400) COLLATE "C"), '(?<![A-Za-z0-9])(?=[\w-]{21}(?![\w-]))(?=[\w-]*[A-Z])(?=[\w-]*[a-z])(?![A-Z]{0,5}[a-z]{3,}(?:(?:[A-Z]|[_-][A-Z]?)[a-z]{2,}|[A-Z][fnost](?=[A-Z]))*(?![\w-]))[\w-]{21}'::text, '#'::text, 'g'::text), '_(?:[A-Za-z]*[0-9]|[a-z]+[A-Z]|[A-Z]+[a-z][A-Za-z]{7}|[A-Z]{5,}[a-z]|[a-f]{6}\M)[\w-]*'::text, '_#'::text, 'g'::text), ((('[A-Za-z0-9]*[0-9][\w-]*'::text || '|[a-z]*[A-Z][\w-]*[0-9][\w-]*'::text) || '|[a-f]{8}[\w-]*|[A-F]{8}[\w-]*|[\w-]*[a-z][A-Z][A-Za-z]?[A-Z][\w-]*[a-z][A-Z][A-Za-z]?[A-Z][\w-]*'::text) || '|[\w.+-]+@[\w-]+(?:\.[\w-]+)+'::text), '#'::text, 'g'::text), 200);

CREATE TABLE pgwake.task_group (
    id bigint NOT NULL,
    created_at timestamp with time zone NOT NULL,
    closed_at timestamp with time zone,
    cancelled_at timestamp with time zone,
    keep interval NOT NULL,
    name text COLLATE pg_catalog."C"
);

CREATE FUNCTION pgwake.existing_group(_id bigint, OUT found_group pgwake.task_group) RETURNS pgwake.task_group
    LANGUAGE plpgsql
    AS $$
BEGIN
    SELECT * INTO found_group FROM task_group WHERE id = _id;
    PERFORM refuse_group(_id, 'does not exist: the id is wrong, or the group finished and was cleaned up') WHERE NOT FOUND;
END $$;

CREATE FUNCTION pgwake.expire_tasks(_queues text[], _limit integer, _now timestamp with time zone, OUT next_at timestamp with time zone, OUT deaths text[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM work WHERE is_overdue(work, _now)
          AND (queue = ANY (_queues) OR NOT is_dying(work) OR greatest(start_by, lease_until) <= _now - interval '1 minute')
        ORDER BY start_by LIMIT _limit);
    _locked bigint[];
BEGIN
    IF _ids <> '{}' THEN
        _locked := lock_tasks(_ids, false);
        PERFORM settle_lapsed(array_agg(id)) FROM work WHERE id = ANY (_locked) AND lease_until <= _now AND is_dying(work);
        deaths := deaths_among(_locked);
        next_at := CASE WHEN remove_tasks(_locked, '{scheduled, ready}', 'expired', _waits => false) + cardinality(deaths) > 0
                             AND cardinality(_ids) = _limit THEN _now
                        WHEN cardinality(_locked) < cardinality(_ids) THEN _now + interval '1 second' END;
    END IF;
    -- Tasks that expire one after the other are ended together, a second at a time.
    next_at := coalesce(next_at, (SELECT start_by + interval '1 second' FROM work WHERE start_by > _now ORDER BY start_by LIMIT 1));
END $$;

CREATE FUNCTION pgwake.extend(id bigint, token bigint, lease interval DEFAULT '00:00:30'::interval) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token), lease_problem(lease)));
    PERFORM lock_tasks(ARRAY[id], _waits => true);
    IF renew_leases(ARRAY[id], ARRAY[token], ARRAY[date_part('epoch', lease)]) <> '{done}' THEN
        PERFORM refuse_lost_claim(id);
    END IF;
END $$;

CREATE FUNCTION pgwake.extend_hold(_queue text, _tenant text, _seconds double precision) RETURNS void
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    INSERT INTO limit_override AS o (queue, per_tenant, tenant, held_until)
    VALUES (_queue, _tenant IS NOT NULL, coalesce(_tenant, ''), clock() + seconds(_seconds))
    ON CONFLICT (queue, per_tenant, tenant) DO UPDATE SET held_until = greatest(o.held_until, excluded.held_until)
$$;

CREATE FUNCTION pgwake.fail(id bigint, token bigint, error text, retry_in interval DEFAULT NULL::interval, permanent boolean DEFAULT false) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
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

CREATE FUNCTION pgwake.failed_inputs(_run bigint, _list bigint, _after bigint, _limit integer) RETURNS SETOF pgwake.run_input
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
BEGIN
    RETURN QUERY SELECT * FROM run_input
    WHERE run = _run AND number > _after AND state = 'failed' AND (list = _list OR is_on_list(_list, digest, occurrence))
    ORDER BY number LIMIT _limit;
END $$;

CREATE FUNCTION pgwake.find_run(_name text, _is_kept boolean, _creates boolean) RETURNS pgwake.run
    LANGUAGE plpgsql
    AS $$
DECLARE
    _run run;
BEGIN
    -- A run may be forgotten between the insert that conflicts with it and the select, which then finds nothing.
    LOOP
        SELECT * INTO _run FROM run WHERE name = _name FOR UPDATE;
        IF FOUND THEN
            RETURN _run;
        END IF;
        INSERT INTO run (id, name, is_kept, started_at)
        VALUES (hashtextextended(gen_random_uuid()::text, 0) & 9223372036854775807, _name, _is_kept, clock())
        ON CONFLICT (name) DO NOTHING RETURNING * INTO _run;
        EXIT WHEN FOUND;
    END LOOP;
    _run.last_number := import_run(_run);
    IF _run.last_number = 0 AND NOT _creates THEN
        DELETE FROM run WHERE id = _run.id;
        RETURN NULL;
    END IF;
    UPDATE run SET last_number = _run.last_number WHERE id = _run.id;
    RETURN _run;
END $$;

CREATE FUNCTION pgwake.finish_turns(_claim pgwake.claim_state, _round pgwake.turn_round, _ids bigint[], _tenants text[]) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := _claim.now;
    _lane bigint := (_claim.scan).lane;
    _charges charge[];
    _clock_stepped boolean;
BEGIN
    -- A tenant whose turn is finished goes to the back, and one that is still waiting keeps its place. A blocked one waits for
    -- its limit, and one whose tasks are all locked for the next claim. One that has no task left drops out.
    WITH started AS MATERIALIZED (
        -- A full join is made with a hash table, where any other would compare every pair.
        SELECT turn, may, n, ids, coalesce(cardinality(ids), 0) AS starts
        FROM (SELECT unnest(_round.turns) AS turn, unnest(_round.allowances) AS may, generate_subscripts(_round.turns, 1) AS n) t
        FULL JOIN (SELECT coalesce(tenant, '') COLLATE "C" AS tenant, array_agg(id) AS ids
                   FROM unnest(_ids, _tenants) l (id, tenant) WHERE (id IN (SELECT unnest(_claim.leases))) IS TRUE
                   GROUP BY 1) l ON l.tenant = (turn).tenant
    ), waiting AS MATERIALIZED (
        SELECT s.*, next.scan_at, next.id AS next_id, (((turn).served + starts) % (may).weight) AS served,
               CASE WHEN next.scan_at > _now THEN 'later'
                    WHEN (may).free = 0 THEN 'blocked'
                    WHEN starts > 0 AND ((turn).served + starts) % (may).weight = 0 THEN 'finished'
                    WHEN _round.is_full OR _round.is_ahead OR (turn).tenant IN (SELECT unnest(_round.found_tenants)) THEN 'waiting'
                    ELSE 'locked' END AS status
        FROM started s, LATERAL (
            SELECT * FROM tenant_rows(_claim.queue, _lane, (_claim.scan).top, (turn).tenant, _now, (turn).covers_from, (turn).covers_id,
                                      (turn).covers_until) WHERE is_claimable LIMIT 1) next
    ), placed AS MATERIALIZED (
        SELECT *, CASE status WHEN 'later' THEN scan_at WHEN 'finished' THEN _now WHEN 'waiting' THEN (turn).at
                              WHEN 'blocked' THEN await_allowance(may, _now, _marks_anew => NOT (turn).was_blocked) END AS at
        FROM waiting ORDER BY n
    ), put_back AS (
        INSERT INTO turn (lane, priority, tenant, at, id, served, length, covers_from, covers_id, covers_until, is_timer, is_blocked)
        SELECT _lane, (_claim.scan).top, (turn).tenant, coalesce(at, just_after(_now)),
               CASE WHEN status = 'waiting' THEN (turn).id ELSE nextval('row_id') END, CASE WHEN status = 'waiting' THEN served ELSE 0 END,
               -- A turn that is longer than the tenant's limits allow would leave its round part empty.
               least(starts, (may).spare / 2) / (may).weight,
               -- No turn is asked for when a task of the tenant '' comes back, so its scan always starts from the beginning.
               CASE WHEN (turn).tenant = '' THEN '-infinity' ELSE scan_at END, next_id, (turn).covers_until,
               status IN ('blocked', 'later') AND at IS NOT NULL, status = 'blocked'
        -- A turn in the future would keep claims from enlisting the tenant ''.
        FROM placed WHERE status <> 'later' OR (turn).tenant <> ''
    )
    SELECT (SELECT array_agg(ROW(may, ids)::charge) FROM started WHERE _claim.has_tenant_limits AND starts > 0),
           _claim.contended OR bool_or(at IS NULL), bool_or(status = 'later')
    INTO _charges, _claim.contended, _clock_stepped FROM placed;
    -- A due turn covers a later task only after the clock was set back. The turn now waits for that time, as a timer
    -- must, so the tasks that wait for no time need turns of their own.
    IF _clock_stepped THEN
        PERFORM follow_clock_step(_lane);
        _claim.must_repoll := true;
    END IF;

    -- A prefetched task starts up to 100 ms after its claim, so it must count against a rate from then.
    PERFORM charge_limits(_claim.queue, _charges, _now + CASE WHEN _round.is_crowded THEN interval '100 ms' ELSE '0' END),
            watch_leases(_lane, _claim.leases, _claim.lease_until);
    -- A second round of prefetching would find the tenants that the first had to leave.
    IF _round.is_ahead THEN
        _claim.room := 0;
    END IF;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.finished_rows(f pgwake.task_filter, _queue text, _state text, _at timestamp with time zone, _id bigint) RETURNS TABLE(at timestamp with time zone, at_id bigint, place tid)
    LANGUAGE sql STABLE
    AS $$
    WITH span AS NOT MATERIALIZED (
        SELECT finished_at, id, ctid, queue, state, attempt FROM finished
        WHERE (finished_at, id) > (greatest(f.since, CASE WHEN NOT f.newest_first THEN _at END, '-infinity'),
                                   CASE WHEN f.newest_first THEN 0 ELSE _id END)
          AND (finished_at, id) < (least(f.until, CASE WHEN f.newest_first THEN _at END, 'infinity'),
                                   CASE WHEN f.newest_first THEN _id ELSE 0 END)
    ), of_queue AS NOT MATERIALIZED (SELECT finished_at, id, ctid FROM span WHERE _queue <> '' AND queue = _queue AND state = _state),
    of_all AS NOT MATERIALIZED (SELECT finished_at, id, ctid FROM span WHERE _queue = '' AND state = 'dead' AND attempt >= 0)
    (SELECT * FROM of_queue WHERE NOT f.newest_first ORDER BY 1, 2)
    UNION ALL (SELECT * FROM of_queue WHERE f.newest_first ORDER BY 1 DESC, 2 DESC)
    UNION ALL
    (SELECT * FROM of_all WHERE NOT f.newest_first ORDER BY 1, 2)
    UNION ALL (SELECT * FROM of_all WHERE f.newest_first ORDER BY 1 DESC, 2 DESC)
$$;

CREATE FUNCTION pgwake.fitness(_task pgwake.work, _lease_until timestamp with time zone) RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((_task).token IS NULL) THEN (pgwake.can_prefetch(_task, _lease_until))::integer ELSE '-1'::integer END;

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
    SET row_security TO 'off'
    AS $$
DECLARE
    _limit constant integer := 10000;
    _taken bigint;
BEGIN
    IF NOT EXISTS (SELECT FROM metric_log) OR NOT take_step('fold', _gap) THEN
        RETURN false;
    END IF;
    WITH taken AS (
        DELETE FROM metric_log WHERE ctid = ANY (ARRAY(SELECT ctid FROM metric_log LIMIT _limit)) RETURNING *
    ), merged AS MATERIALIZED (
        SELECT queue, job, interval_start(at, 10) AS at, count(*) AS entries, sum(done) AS done, sum(failed) AS failed,
               sum(dead) AS dead, sum(expired) AS expired, sum(wait_seconds) AS wait_seconds, sum(run_seconds) AS run_seconds,
               histogram(wait_bucket, done + failed) AS waits, histogram(run_bucket, done + failed) AS runs,
               (SELECT true FROM rollup r
                WHERE (step, r.queue, r.at, r.job) = (0, e.queue, interval_start(NULL, 0), e.job)) IS NOT NULL AS is_known
        FROM taken e GROUP BY 1, 2, 3
    ), named AS (
        -- A queue counts at most 100 job names apart, so that names which are made from data cannot fill the table.
        SELECT *, CASE WHEN is_known OR (SELECT count(*) FROM rollup r WHERE step = 0 AND r.queue = merged.queue)
                                        + dense_rank() OVER (PARTITION BY queue, is_known ORDER BY job) <= 100
                       THEN job ELSE '(other)' END AS name
        FROM merged
    ), added AS (
        INSERT INTO rollup AS r (step, queue, at, job, delete_at, done, failed, dead, expired, wait_seconds, run_seconds,
                                 wait_histogram, run_histogram)
        SELECT step, target, interval_start(at, step), CASE WHEN is_by_job THEN name ELSE '' END, max(rollup_end(at, step, span)),
               sum(done), sum(failed), sum(dead), sum(expired), coalesce(sum(wait_seconds), 0), coalesce(sum(run_seconds), 0),
               sum_histograms(waits) FILTER (WHERE is_by_job), sum_histograms(runs) FILTER (WHERE is_by_job)
        FROM named, rollup_steps(), unnest(CASE WHEN is_by_job THEN ARRAY[queue] ELSE ARRAY[queue, ''] END) target GROUP BY 1, 2, 3, 4
        ON CONFLICT (step, queue, at, job) DO UPDATE
        SET delete_at = greatest(r.delete_at, excluded.delete_at), done = r.done + excluded.done, failed = r.failed + excluded.failed,
            dead = r.dead + excluded.dead, expired = r.expired + excluded.expired, wait_seconds = r.wait_seconds + excluded.wait_seconds,
            run_seconds = r.run_seconds + excluded.run_seconds, wait_histogram = add_histograms(r.wait_histogram, excluded.wait_histogram),
            run_histogram = add_histograms(r.run_histogram, excluded.run_histogram)
    )
    SELECT sum(entries) INTO _taken FROM merged;
    PERFORM delete_old_rollups();
    DELETE FROM metric_step WHERE name = 'fold' AND _taken = _limit;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.follow_clock_step(_lane bigint, _now timestamp with time zone DEFAULT pgwake.clock()) RETURNS void
    LANGUAGE sql
    AS $$
    WITH moved AS (
        UPDATE work SET scan_at = _now, due_at = least(due_at, _now), order_at = CASE WHEN order_at > _now THEN _now ELSE order_at END
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM work WHERE lane = _lane AND is_early(work, _now) FOR UPDATE SKIP LOCKED))
        RETURNING id, tenant
    )
    SELECT ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL)) FROM moved
$$;

CREATE FUNCTION pgwake.followers_at_stake(_ids bigint[], _known bigint[], OUT groups bigint[], OUT followers bigint) RETURNS record
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT ids, (SELECT count(*) FROM group_follower WHERE group_id = ANY (ids) AND require_success) FROM (SELECT ARRAY(
        SELECT group_id FROM tasks WHERE EXISTS (SELECT FROM group_follower) AND id = ANY (_ids) AND state <> 'done'
        EXCEPT SELECT unnest(_known || NULL::bigint)) OFFSET 0) g (ids)
$$;

CREATE FUNCTION pgwake.foresee_retries(_ids bigint[]) RETURNS TABLE(id bigint, refusal text, needs bigint[])
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT f.id, retry_refusal(f, (
               SELECT w.id FROM dedup d, work w
               WHERE (d.queue, dedup_key, scope) = (f.queue, f.options ->> 'dedup_key', dedup_scope(f.tenant, f.job))
                 AND w.id = d.id AND is_overdue(w, clock()) IS NOT TRUE)),
           array_remove(ARRAY[lock_id(format('dedup %L %L', f.queue, dedup_scope(f.tenant, f.job)), f.options ->> 'dedup_key'),
                              (SELECT lock_id('schedule', name) FROM schedule
                               WHERE name = f.options ->> 'schedule' AND skip_while_unfinished)], NULL)
    FROM finished f WHERE f.id = ANY (_ids) AND (num_nonnulls(f.start_by, f.group_id) > 0 OR f.options ?| '{dedup_key, schedule}')
$$;

CREATE FUNCTION pgwake.forget_idle_scopes(_limit integer, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql
    AS $$
    WITH unused AS MATERIALIZED (
        SELECT ctid AS place, EXISTS (SELECT FROM live_holders(queue, holders, '-infinity', false)) AS stays
        FROM limit_usage WHERE forget_at <= _now ORDER BY forget_at LIMIT _limit FOR UPDATE SKIP LOCKED
    ), ended AS MATERIALIZED (
        SELECT ctid AS place, has_settings(o) AS stays
        FROM limit_override o WHERE held_until <= _now ORDER BY held_until LIMIT _limit FOR UPDATE SKIP LOCKED
    ), forgotten AS (DELETE FROM limit_usage WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE NOT stays))),
    postponed AS (UPDATE limit_usage SET forget_at = _now + interval '30 seconds'
                  WHERE ctid = ANY (ARRAY(SELECT place FROM unused WHERE stays))),
    bare_holds AS (DELETE FROM limit_override WHERE ctid = ANY (ARRAY(SELECT place FROM ended WHERE NOT stays))),
    other_holds AS (UPDATE limit_override SET held_until = NULL WHERE ctid = ANY (ARRAY(SELECT place FROM ended WHERE stays)))
    SELECT _now WHERE _limit IN ((SELECT count(*) FROM unused), (SELECT count(*) FROM ended))
$$;

CREATE FUNCTION pgwake.forget_run(_run bigint, _session bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    IF EXISTS (SELECT FROM run_session WHERE run = _run AND id <> _session AND role <> 'preview' AND NOT has_ended) THEN
        RETURN false;
    END IF;
    UPDATE run_session SET has_ended = true WHERE run = _run;
    UPDATE run SET name = NULL WHERE id = _run;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.forget_steps(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    WITH calls AS (DELETE FROM step_call WHERE task_id = _id) DELETE FROM step WHERE task_id = _id;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.forget_tasks(_ids bigint[], _erases boolean) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    _forgotten record;
BEGIN
    WITH forgotten AS (
        DELETE FROM finished WHERE id = ANY (_ids) RETURNING id, state, queue, group_id, options, trail
    ), history AS (
        DELETE FROM failure WHERE task_id = ANY (_ids)
    ), results AS (
        DELETE FROM group_result WHERE _erases AND ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM group_result WHERE group_id = f.group_id AND task_id = f.id)
            FROM forgotten f WHERE group_id IS NOT NULL))
    ), keys AS (
        DELETE FROM dedup WHERE _erases AND ctid = ANY (ARRAY(
            SELECT d.ctid FROM forgotten f, LATERAL (
                SELECT ctid FROM dedup WHERE queue = f.queue AND dedup_key = f.options ->> 'dedup_key' AND id = f.id OFFSET 0) d))
    )
    SELECT count(*) AS tasks, array_agg(group_id) FILTER (WHERE state = 'dead' AND group_id IS NOT NULL) AS groups,
           count(forget_steps(id)) FILTER (WHERE trail ? 'steps') AS steps
    INTO _forgotten FROM forgotten;
    -- A dead member that is gone can never be retried, so its group's followers must stop waiting for that.
    INSERT INTO group_change (group_id, dead, purged) SELECT id, -count(*), count(*) FROM unnest(_forgotten.groups) id GROUP BY id;
    RETURN _forgotten.tasks;
END $$;

CREATE FUNCTION pgwake.free_dedup_keys(_holders pgwake.dedup_holder[], _ending text) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    WITH held AS MATERIALIZED (
        SELECT h.id, d.* FROM unnest(_holders) h, LATERAL (
            SELECT ctid AS place, window_end > _now AND _ending IN ('done', 'dead') AS stays FROM dedup
            WHERE queue = h.queue AND dedup_key = h.options ->> 'dedup_key'
              AND scope = dedup_scope(h.tenant, h.job) AND id = h.id OFFSET 0) d
    ), freed AS (
        -- The ids are tested again, because an enqueue may be taking the key of a task that is dying.
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(SELECT place FROM held WHERE NOT stays)) AND (id IN (SELECT id FROM held)) IS TRUE
    ), windows AS (
        UPDATE dedup SET forget_at = window_end
        WHERE ctid = ANY (ARRAY(SELECT place FROM held WHERE stays)) AND (id IN (SELECT id FROM held)) IS TRUE
    )
    INSERT INTO dedup AS d (queue, dedup_key, scope, id, window_end, forget_at)
    SELECT queue, busy_key(tenant, job, options), 'busy', 0, '-infinity', lease_until FROM unnest(_holders)
    WHERE _ending = 'cancelled' AND lease_until > _now AND (id IN (SELECT id FROM held)) IS TRUE
    ON CONFLICT (queue, dedup_key, scope) DO UPDATE SET forget_at = greatest(d.forget_at, excluded.forget_at);
END $$;

CREATE FUNCTION pgwake.resume_below(_range pgwake.scan_range, _priority integer) RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN width_bucket((_priority - 1), (_range).resume);

CREATE FUNCTION pgwake.gap_floor(_range pgwake.scan_range, _priority integer) RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN COALESCE((_range).resume[pgwake.resume_below(_range, _priority)], (_range).resume[1], '-32769'::integer);

CREATE FUNCTION pgwake.grant_role(role text, kind text) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    _kind text := lower(trim(kind));
    _schema regnamespace := quote_ident(current_schema());
    _grant text;
BEGIN
    PERFORM refuse(CASE WHEN (_kind IN ('producer', 'worker', 'operator')) IS NOT TRUE THEN 'kind must be producer, worker or operator'
                        WHEN role IS NULL THEN 'role must not be NULL' END);
    -- A grant by anyone but the owner would only warn, and change nothing.
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = 'work'::regclass), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgwake: only the role that owns the tables can grant their use';
    END IF;
    FOR _grant IN
        SELECT format('USAGE ON SCHEMA %s', _schema) WHERE NOT has_schema_privilege(role, _schema, 'USAGE')
        UNION ALL
        SELECT format('EXECUTE ON ALL FUNCTIONS IN SCHEMA %s', _schema)
        UNION ALL
        SELECT format(CASE WHEN relkind = 'S' THEN 'USAGE ON SEQUENCE %s'
                           WHEN relkind = 'v' OR (relname = 'queue' AND _kind = 'worker') THEN 'SELECT ON %s'
                           WHEN relname = 'schedule' AND _kind = 'worker' THEN 'SELECT, UPDATE ON %s'
                           ELSE 'SELECT, INSERT, UPDATE, DELETE ON %s' END, oid::regclass)
        FROM pg_class WHERE relnamespace = _schema AND relkind IN ('r', 'v', 'S') AND _kind <> 'producer' AND pg_has_role(relowner, 'USAGE')
    LOOP
        EXECUTE format('GRANT %s TO %I', _grant, role);
    END LOOP;
END $$;

CREATE FUNCTION pgwake.group_failures(_ids bigint[]) RETURNS TABLE(queue text, pattern text, tasks bigint, first_at timestamp with time zone, last_at timestamp with time zone, jobs text[], example_id bigint, example_error text)
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT *, (SELECT readable(left(last_error, 1000)) FROM finished WHERE id = example_id)
    FROM (SELECT readable(queue), readable(pattern), count(*), min(finished_at), max(finished_at),
                 (array_remove(array_agg(DISTINCT readable(job)), NULL))[:10],
                 (array_agg(id ORDER BY finished_at DESC, id DESC))[1] AS example_id
          FROM unnest(_ids) wanted, LATERAL (SELECT *, error_pattern(last_error) AS pattern FROM finished WHERE id = wanted OFFSET 0) f
          WHERE state = 'dead' GROUP BY queue, pattern) grouped
$$;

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

CREATE FUNCTION pgwake.group_page(_before bigint, _limit integer, _only_unfinished boolean) RETURNS bigint[]
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    RETURN CASE WHEN _only_unfinished THEN ARRAY(SELECT group_counter.group_id FROM pgwake.group_counter WHERE ((group_counter.slot = 0) AND (group_counter.finished_at IS NULL) AND (group_counter.group_id < group_page._before)) ORDER BY group_counter.group_id DESC LIMIT group_page._limit) ELSE ARRAY(SELECT task_group.id FROM pgwake.task_group WHERE (task_group.id < group_page._before) ORDER BY task_group.id DESC LIMIT group_page._limit) END;

CREATE FUNCTION pgwake.group_results(_id bigint, _after bigint, _limit integer) RETURNS TABLE(task_id bigint, result bytea)
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT existing_group(_id);
    SELECT task_id, result FROM (SELECT *, sum(octet_length(result)) OVER (ORDER BY task_id) - octet_length(result) AS bytes_before
                                 FROM group_result WHERE group_id = _id AND task_id > _after ORDER BY task_id LIMIT _limit) r
    WHERE bytes_before < 67108864
$$;

CREATE FUNCTION pgwake.statement_clock() RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN statement_timestamp();

CREATE TABLE pgwake.group_follower (
    task_id bigint NOT NULL,
    group_id bigint NOT NULL,
    member_of bigint,
    require_success boolean NOT NULL
);

CREATE TABLE pgwake.group_former_follower (
    group_id bigint NOT NULL,
    task_id bigint NOT NULL
);

CREATE FUNCTION pgwake.group_tasks(_id bigint, _kind text, _after bigint, _limit integer) RETURNS bigint[]
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    RETURN CASE _kind WHEN 'followers'::text THEN ARRAY(SELECT group_follower.task_id FROM pgwake.group_follower WHERE ((group_follower.group_id = group_tasks._id) AND (group_follower.task_id > group_tasks._after)) ORDER BY group_follower.task_id LIMIT group_tasks._limit) WHEN 'former_followers'::text THEN ARRAY(SELECT group_former_follower.task_id FROM pgwake.group_former_follower WHERE ((group_former_follower.group_id = group_tasks._id) AND (group_former_follower.task_id > group_tasks._after)) ORDER BY group_former_follower.task_id LIMIT group_tasks._limit) WHEN 'unfinished'::text THEN ARRAY(SELECT work.id FROM pgwake.work WHERE ((work.group_id = group_tasks._id) AND (work.id > group_tasks._after)) ORDER BY work.id LIMIT group_tasks._limit) ELSE ARRAY(SELECT f.id FROM unnest((CASE WHEN (group_tasks._kind = 'dead'::text) THEN '{dead}'::text ELSE '{dead, cancelled}'::text END)::text[]) s(state), LATERAL (SELECT finished.id FROM pgwake.finished WHERE ((finished.group_id = group_tasks._id) AND (finished.state = (s.state COLLATE "C")) AND (finished.id > group_tasks._after) AND ((finished.delete_at IS NULL) OR (finished.delete_at > pgwake.statement_clock()))) ORDER BY finished.id LIMIT group_tasks._limit) f ORDER BY f.id LIMIT group_tasks._limit) END;

CREATE FUNCTION pgwake.handed_back(_order_id bigint) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN (_order_id - ((1)::bigint << 62));

CREATE FUNCTION pgwake.has_changed(_input pgwake.run_input, _stamp bytea, _since timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql STABLE STRICT
    AS $$
BEGIN
    -- The stamp may have been taken before a job ended that ran during this session.
    RETURN coalesce(_input.finished_at < _since, _input.stamp IS NOT NULL) AND EXISTS (
        SELECT FROM generate_series(1, length(_stamp), 16) start
        WHERE (SELECT true FROM run_file
               WHERE run = _input.run AND name = substr(_stamp, start, 8) AND editor IS DISTINCT FROM _input.number) IS NULL
          AND NOT EXISTS (SELECT FROM run_input WHERE digest = _input.digest AND run + 0 = _input.run
                            AND position(substr(_stamp, start, 16) IN stamp) > 0 AND coalesce(finished_at < _since, true)));
END $$;

CREATE FUNCTION pgwake.has_expired(_start_by timestamp with time zone, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_start_by <= _now) IS TRUE);

CREATE FUNCTION pgwake.has_parent(_child bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM step WHERE child = _child);
END $$;

CREATE FUNCTION pgwake.has_room_for(_claim pgwake.claim_state, _leases bigint, _bytes bigint, _can_prefetch boolean) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (_leases > (_claim).room) THEN false WHEN (_leases <= (_claim).wanted) THEN (((_leases = 1) AND ((_claim).bytes = 0)) OR (((_claim).bytes + _bytes) <= 4194304)) ELSE (_can_prefetch AND (((_claim).bytes + _bytes) <= LEAST((_claim).ahead_bytes, (4194304)::bigint))) END;

CREATE FUNCTION pgwake.has_scarce_permits(_count integer, _period double precision) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_period > ((0.1 * (_count)::numeric))::double precision) IS TRUE);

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

CREATE FUNCTION pgwake.has_settings(_scope pgwake.limit_override) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((_scope).paused OR (num_nonnulls((_scope).weight, (_scope).concurrency, (_scope).rate_count) > 0));

CREATE FUNCTION pgwake.headers_problem(_headers jsonb) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $_$
BEGIN
    IF jsonb_typeof(_headers) <> 'object' OR jsonb_path_exists(_headers, 'strict $.* ? (@.type() != "string")', silent => true) THEN
        RETURN 'headers must be a JSON object whose values are strings';
    END IF;
    RETURN (SELECT CASE WHEN count(*) > 64 THEN 'a task must have at most 64 headers'
                        WHEN sum(octet_length(convert_to(key || value, 'UTF8'))) > 16384
                            THEN 'headers must have at most 16384 bytes in all'
                        ELSE min(name_problem('a header''s name', key)) END
            FROM jsonb_each_text(_headers));
END $_$;

CREATE FUNCTION pgwake.held_back(_queue text, _tenants text[]) RETURNS SETOF pgwake.hindrance
    LANGUAGE sql STABLE
    AS $$
    SELECT cause, tenant IS NOT NULL, date_part('epoch', nullif(until, 'infinity') - statement_clock())
    FROM unnest(allowances(_queue, _tenants, 1, statement_clock(), _saves => false)) WHERE cause IS NOT NULL LIMIT 1
$$;

CREATE FUNCTION pgwake.held_lease(_id bigint, _token bigint) RETURNS TABLE(members bigint[], queue text, key text, attempt integer, max_attempts integer, due_at timestamp with time zone, lease_until timestamp with time zone, slot text, trail jsonb)
    LANGUAGE sql STABLE
    AS $$
    SELECT CASE WHEN w.key IS NULL THEN ARRAY[_id] ELSE (SELECT members FROM key_lease WHERE queue = w.queue AND key = w.key) END,
           queue, key, attempt, max_attempts, due_at, lease_until, slot, trail
    FROM work w WHERE id = _id AND token = _token OFFSET 0
$$;

CREATE FUNCTION pgwake.hint_by_turn(_claim pgwake.claim_state, _range pgwake.scan_range) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := _claim.now;
    _next record;
BEGIN
    WHILE _range.top IS NOT NULL LOOP
        SELECT min(at) AS at, bool_or(is_blocked) AS is_blocked, bool_or(NOT is_timer AND at > clock()) AS clock_stepped INTO _next
        FROM (SELECT * FROM turn WHERE lane = _range.lane AND priority = _range.top AND at >= _range.top_at ORDER BY at LIMIT 16) first;
        IF _next.clock_stepped AND pg_try_advisory_xact_lock(lock_id('claim', _claim.queue)) THEN
            PERFORM follow_clock_step(_range.lane);
            UPDATE turn SET at = clock(), covers_from = '-infinity' WHERE lane = _range.lane AND NOT is_timer AND at > clock();
        END IF;
        IF _next.at <= _now OR _next.clock_stepped THEN
            _claim.ready := 1;
            RETURN _claim;
        END IF;
        _claim.limited := _claim.limited OR _next.is_blocked;
        -- A turn that was put off to the next claim has locked tasks, and polling for it at once would spin.
        IF _next.at = just_after(_now) THEN
            _claim.contended := true;
        ELSE
            _claim.next_at := least(_claim.next_at, nullif(_next.at, 'infinity'));
        END IF;
        _range := next_turn_level(_range);
    END LOOP;

    _claim.next_at := least(_claim.next_at, (SELECT at FROM watches(_range) LIMIT 1));
    IF _claim.next_at <= _now THEN
        _claim.ready := 1;
    ELSIF (SELECT true FROM turn WHERE ~lane = ~_range.lane AND tenant = '' AND is_blocked LIMIT 1) IS NULL THEN
        -- The tenant '' has no turns for its timers and leases, so its tasks are asked. A limit on it would make that a waste.
        _range := start_scan(whole_lane(_range.lane & ~tenant_bit()), _now);
        RETURN hint_in_order(_claim, _range, _range);
    END IF;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.hint_in_order(_claim pgwake.claim_state, _range pgwake.scan_range, _rest pgwake.scan_range) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := _claim.now;
    _long_running bigint;
    _clock_stepped boolean;
BEGIN
    IF _claim.room = 0 AND _rest.top IS NOT NULL THEN
        _claim.ready := (SELECT count(*) FROM (SELECT FROM claimable_rows(_claim.queue, _rest, _now, 'any') LIMIT 16) ready);
    END IF;
    IF _claim.ready > 0 OR _range.top IS NULL THEN
        RETURN _claim;
    END IF;
    SELECT least(_claim.next_at, min(free_at) FILTER (WHERE free_at > _now)), _claim.contended OR bool_or(free_at <= _now),
           count(*) FILTER (WHERE free_at > _now AND started_at < _now - interval '1 second'), bool_or(is_early)
    INTO _claim.next_at, _claim.contended, _long_running, _clock_stepped
    FROM priorities(_range, NULL) p, LATERAL (
        (SELECT greatest(scan_at, lease_until) AS free_at, started_at, false AS is_early FROM work
         WHERE lane = _range.lane AND queue = _claim.queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
           AND scan_at <= _now AND is_in_sight(work, _now))
        UNION ALL
        -- The first future row gives the time. A few more are read because timers may hide that the clock was set back.
        (SELECT scan_at, NULL, is_early(work, clock()) FROM work
         WHERE lane = _range.lane AND queue = _claim.queue AND priority = p.priority AND scan_at > _now AND scan_at < 'infinity'
         ORDER BY scan_at LIMIT 16)) level;
    IF _clock_stepped THEN
        PERFORM follow_clock_step(_range.lane);
        _claim.ready := 1;
    ELSIF _long_running > 500 THEN
        PERFORM move_running_aside(_range, _now);
    END IF;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.histogram_bounds() RETURNS interval[]
    LANGUAGE sql IMMUTABLE
    RETURN '{00:00:00.001,00:00:00.005,00:00:00.01,00:00:00.025,00:00:00.05,00:00:00.1,00:00:00.25,00:00:00.5,00:00:01,00:00:02.5,00:00:05,00:00:10,00:00:30,00:01:00,00:05:00,00:15:00,01:00:00,06:00:00,24:00:00}'::interval[];

CREATE FUNCTION pgwake.import_run(_run pgwake.run) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _count bigint;
BEGIN
    WITH inputs AS MATERIALIZED (
        SELECT k.*, t.id, t.payload, t.last_error,
               CASE WHEN NOT is_finished THEN 'pending' WHEN t.state = 'dead' THEN 'failed' ELSE 'done' END AS state
        FROM take_input_keys(_run.name) k LEFT JOIN LATERAL (SELECT * FROM tasks WHERE id = k.task OFFSET 0) t ON true
    )
    INSERT INTO run_input (run, number, digest, occurrence, list, task_id, state, input, error)
    SELECT _run.id, row_number() OVER (ORDER BY task), digest, 1, 0, id, state, payload, convert_to(last_error, 'UTF8')
    FROM inputs WHERE _run.is_kept OR EXISTS (SELECT FROM inputs WHERE state <> 'done');
    GET DIAGNOSTICS _count = ROW_COUNT;
    RETURN _count;
END $$;

CREATE FUNCTION pgwake.in_line() RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE
    RETURN '1970-01-01 00:00:00+00'::timestamp with time zone;

CREATE FUNCTION pgwake.inherit_steps(_id bigint, _predecessor bigint) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _dead record;
BEGIN
    SELECT created_at, coalesce((trail -> 'origin')::bigint, id) AS origin INTO _dead FROM finished
    WHERE id = _predecessor AND (state = 'dead' AND trail ? 'steps') IS TRUE FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE step SET task_id = _id WHERE task_id = _predecessor;
        UPDATE work
        SET needs_finish = true, created_at = _dead.created_at, trail = jsonb_build_object('steps', true, 'origin', _dead.origin)
        WHERE id = _id;
    END IF;
END $$;

CREATE FUNCTION pgwake.input_digest(_input bytea) RETURNS uuid
    LANGUAGE sql IMMUTABLE
    RETURN (encode(substr(sha256((_input || decode('00'::text, 'hex'::text))), 1, 16), 'hex'::text))::uuid;

CREATE FUNCTION pgwake.inputs_of_tasks(_ids bigint[]) RETURNS SETOF pgwake.run_input
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN QUERY
    SELECT i.* FROM (SELECT id, queue, payload FROM tasks WHERE EXISTS (SELECT FROM run) AND id = ANY (_ids) OFFSET 0) t,
         LATERAL (SELECT id FROM run WHERE name = t.queue OR name IS NULL OFFSET 0) r,
         LATERAL (SELECT * FROM run_input WHERE digest = input_digest(t.payload) AND run + 0 = r.id AND task_id = t.id OFFSET 0) i;
END $$;

CREATE FUNCTION pgwake.insert_key_rows(_queue text, _keys text[]) RETURNS text[]
    LANGUAGE plpgsql STRICT
    SET lock_timeout TO '20ms'
    AS $$
DECLARE
    _half integer := cardinality(_keys) / 2;
    _locked text[];
BEGIN
    WITH inserted AS (INSERT INTO key_lease (queue, key) SELECT _queue, unnest(_keys) ON CONFLICT DO NOTHING RETURNING key)
    SELECT array_agg(key) INTO _locked FROM inserted;
    RETURN _locked;
EXCEPTION WHEN lock_not_available THEN
    RETURN CASE WHEN _half > 0 THEN insert_key_rows(_queue, _keys[:_half]) || insert_key_rows(_queue, _keys[_half + 1:]) END;
END $$;

CREATE FUNCTION pgwake.insert_tasks(_tasks pgwake.new_task[], _holds boolean DEFAULT false) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock();
    _ignored text;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT *, (_holds OR (options ? 'after_group' AND trail IS NULL)) IS TRUE AS is_held,
               CASE WHEN is_replacement(options) THEN greatest(due_at, busy_until(queue, tenant, job, options)) ELSE due_at END AS due
        FROM unnest(_tasks)
    ), inserted AS (
        INSERT INTO work (id, lane, scan_at, due_at, created_at, attempt, max_attempts, priority, is_timer, needs_finish, notifies,
                          queue, job, payload, key, order_at, order_id, tenant, start_by, group_id, options, trail)
        SELECT id,
               lane_of(queue, key IS NOT NULL) | CASE WHEN tenant IS NULL THEN 0 ELSE tenant_bit() END
                   -- A claim needs only one of a key's new messages to find the key.
                   | CASE WHEN key IS NULL OR is_held OR due > _now OR id IN (
                              SELECT min(id) FROM given WHERE key IS NOT NULL AND NOT is_held AND due <= _now
                              GROUP BY queue, key, priority, tenant)
                          THEN 0 ELSE parked_bit() END,
               CASE WHEN is_held THEN 'infinity' ELSE due END, due, created_at, 0, max_attempts, priority, due > _now,
               key IS NOT NULL OR (options - 'headers' <> '{}') IS TRUE OR trail IS NOT NULL,
               id IN (SELECT min(id) FROM given WHERE notifies GROUP BY queue, key IS NULL),
               queue, job, payload, key,
               CASE WHEN key IS NULL THEN NULL WHEN is_held THEN 'infinity' WHEN due > _now THEN due ELSE in_line() END,
               -- A message that a retry brings back goes before the newer ones of its key.
               CASE WHEN key IS NULL THEN NULL WHEN trail IS NULL THEN id ELSE handed_back(id) END,
               tenant, start_by, group_id, options, trail
        FROM given RETURNING id, tenant
    )
    SELECT ask_for_turns(array_agg(id)) INTO _ignored FROM inserted WHERE tenant IS NOT NULL;
END $$;

CREATE FUNCTION pgwake.interval_start(_at timestamp with time zone, _step integer) RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (_step = 0) THEN '2000-01-01 00:00:00+00'::timestamp with time zone ELSE date_bin(pgwake.seconds((_step)::double precision), _at, '2000-01-01 00:00:00+00'::timestamp with time zone) END;

CREATE FUNCTION pgwake.is_behind_retry(_queue text, _key text, _due_at timestamp with time zone, _now timestamp with time zone) RETURNS TABLE(is_blocked boolean)
    LANGUAGE sql STABLE
    AS $$
    SELECT _key IS NOT NULL AND _due_at <= _now AND (
        SELECT due_at > _now FROM work WHERE queue = _queue AND key = _key AND order_at = in_line() AND order_id < 0
        ORDER BY order_id LIMIT 1) IS TRUE
    OFFSET 0
$$;

CREATE FUNCTION pgwake.is_in_sight(_task pgwake.work, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_task).start_by IS NULL) OR ((_task).start_by > _now) OR ((_task).key IS NOT NULL));

CREATE FUNCTION pgwake.is_poison_candidate(_task pgwake.work) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_task).token IS NOT NULL) AND ((_task).attempt < (_task).max_attempts) AND ((_task).attempt >= LEAST(2, ((_task).max_attempts - 1))));

CREATE FUNCTION pgwake.is_claimable(_task pgwake.work, _now timestamp with time zone, _poison_policy text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN ((((_task).lease_until IS NULL) OR (((_task).lease_until <= _now) AND ((_poison_policy <> 'none'::text) OR (NOT pgwake.is_poison_candidate(_task))))) AND pgwake.is_in_sight(_task, _now));

CREATE FUNCTION pgwake.is_committing(_lock bigint) RETURNS boolean
    LANGUAGE sql
    RETURN CASE WHEN pg_try_advisory_lock(_lock) THEN (NOT pg_advisory_unlock(_lock)) ELSE true END;

CREATE FUNCTION pgwake.is_due(_task pgwake.work, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_task).scan_at < 'infinity'::timestamp with time zone) AND ((NOT (_task).is_timer) OR ((_task).due_at <= _now)));

CREATE FUNCTION pgwake.is_replaced(_successor bigint) RETURNS boolean
    LANGUAGE sql STABLE STRICT
    RETURN (EXISTS (SELECT FROM pgwake.work WHERE ((work.id = is_replaced._successor) AND (NOT pgwake.has_expired(work.start_by, pgwake.clock())))));

CREATE FUNCTION pgwake.successor_of(_trail jsonb) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN ((_trail -> 'successor'::text))::bigint;

CREATE FUNCTION pgwake.is_dying(_task pgwake.work) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (((_task).token IS NOT NULL) AND ((_task).attempt >= (_task).max_attempts) AND (pgwake.is_replaced(pgwake.successor_of((_task).trail)) IS NOT TRUE));

CREATE FUNCTION pgwake.is_early(_task pgwake.work, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_task).scan_at > _now) AND ((_task).scan_at < 'infinity'::timestamp with time zone) AND (NOT (_task).is_timer) AND ((_task).token IS NULL));

CREATE FUNCTION pgwake.is_on_list(_list bigint, _digest uuid, _occurrence integer) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM run_line WHERE digest = _digest AND session + 0 = _list AND occurrence = _occurrence);
END $$;

CREATE FUNCTION pgwake.is_overdue(_task pgwake.work, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_task).start_by <= _now) AND (((_task).lease_until > _now) IS NOT TRUE));

CREATE FUNCTION pgwake.is_own_transaction() RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (NOT (current_setting('pgwake.own_transaction'::text, true) IS DISTINCT FROM 'on'::text));

CREATE FUNCTION pgwake.parked_bit() RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN 4;

CREATE FUNCTION pgwake.is_parked(_lane bigint) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_lane & (pgwake.parked_bit())::bigint) <> 0) IS TRUE);

CREATE FUNCTION pgwake.is_release(_action text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (_action = ANY (ARRAY['release'::text, 'give back'::text]));

CREATE FUNCTION pgwake.is_replacement(_options jsonb) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (((_options ->> 'on_duplicate'::text) = 'replace'::text) IS TRUE);

CREATE AGGREGATE pgwake.histogram(smallint, integer) (
    SFUNC = pgwake.add_to_histogram,
    STYPE = bigint[],
    INITCOND = '{0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}'
);

CREATE AGGREGATE pgwake.sum_histograms(bigint[]) (
    SFUNC = pgwake.add_histograms,
    STYPE = bigint[]
);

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
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000');

ALTER TABLE ONLY pgwake.metric_log REPLICA IDENTITY FULL;

CREATE TABLE pgwake.rollup (
    at timestamp with time zone NOT NULL,
    delete_at timestamp with time zone NOT NULL,
    done bigint DEFAULT 0 NOT NULL,
    failed bigint DEFAULT 0 NOT NULL,
    dead bigint DEFAULT 0 NOT NULL,
    expired bigint DEFAULT 0 NOT NULL,
    wait_seconds double precision DEFAULT 0 NOT NULL,
    run_seconds double precision DEFAULT 0 NOT NULL,
    backlog bigint,
    backlog_age double precision,
    running bigint,
    step integer NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    job text NOT NULL COLLATE pg_catalog."C",
    wait_histogram bigint[],
    run_histogram bigint[]
)
WITH (fillfactor='60');

CREATE VIEW pgwake.job_counts AS
 SELECT rollup.step,
    rollup.at,
    rollup.queue,
    rollup.job,
    rollup.done,
    rollup.failed,
    rollup.dead,
    rollup.expired,
    rollup.wait_seconds,
    rollup.run_seconds,
    rollup.wait_histogram,
    rollup.run_histogram
   FROM pgwake.rollup
  WHERE (rollup.step = ANY (ARRAY[0, 3600]))
UNION ALL
 SELECT steps.step,
    pgwake.interval_start(metric_log.at, steps.step) AS at,
    metric_log.queue,
    metric_log.job,
    sum(metric_log.done) AS done,
    sum(metric_log.failed) AS failed,
    sum(metric_log.dead) AS dead,
    sum(metric_log.expired) AS expired,
    sum(metric_log.wait_seconds) AS wait_seconds,
    sum(metric_log.run_seconds) AS run_seconds,
    pgwake.histogram(metric_log.wait_bucket, (metric_log.done + metric_log.failed)) AS wait_histogram,
    pgwake.histogram(metric_log.run_bucket, (metric_log.done + metric_log.failed)) AS run_histogram
   FROM pgwake.metric_log,
    ( VALUES (0), (3600)) steps(step)
  GROUP BY steps.step, (pgwake.interval_start(metric_log.at, steps.step)), metric_log.queue, metric_log.job;

CREATE VIEW pgwake.metrics AS
 SELECT job_counts.at AS hour,
    job_counts.queue,
    NULLIF(job_counts.job, ''::text) AS job,
    (sum(job_counts.done))::bigint AS done,
    (sum(job_counts.failed))::bigint AS failed,
    (sum(job_counts.dead))::bigint AS dead,
    (sum(job_counts.expired))::bigint AS expired,
    COALESCE(sum(job_counts.wait_seconds), (0)::double precision) AS wait_seconds,
    COALESCE(sum(job_counts.run_seconds), (0)::double precision) AS run_seconds,
    pgwake.sum_histograms(job_counts.wait_histogram) AS wait_histogram,
    pgwake.sum_histograms(job_counts.run_histogram) AS run_histogram
   FROM pgwake.job_counts
  WHERE (job_counts.step = 3600)
  GROUP BY job_counts.at, job_counts.queue, job_counts.job;

CREATE FUNCTION pgwake.job_metrics(_queue text, _seconds double precision) RETURNS SETOF pgwake.metrics
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_custom_plan'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _since timestamptz := interval_start(statement_clock() - seconds(_seconds), 3600);
BEGIN
    RETURN QUERY
    SELECT _since, readable(queue), readable(nullif(job, '')), sum(done)::bigint,
           sum(failed)::bigint, sum(dead)::bigint, sum(expired)::bigint,
           coalesce(sum(wait_seconds), 0), coalesce(sum(run_seconds), 0), sum_histograms(wait_histogram), sum_histograms(run_histogram)
    FROM job_counts counts
    WHERE step = CASE WHEN _since IS NULL THEN 0 ELSE 3600 END AND (_since IS NULL OR at >= _since) AND (_queue IS NULL OR queue = _queue)
    GROUP BY counts.queue, counts.job ORDER BY counts.queue, counts.job;
END $$;

CREATE FUNCTION pgwake.join_groups(_tasks pgwake.new_task[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _group record;
BEGIN
    FOR _group IN
        SELECT group_id AS id, count(*) AS added, array_agg(DISTINCT after) FILTER (WHERE after IS NOT NULL) AS waits_for,
               array_agg(ROW(id, after, group_id, (options ->> 'require_success')::boolean IS NOT FALSE)::group_follower)
                   FILTER (WHERE after IS NOT NULL) AS followers,
               CASE WHEN group_id IS NOT NULL AND count(after) > 0
                        THEN coalesce((SELECT version FROM group_graph WHERE id), 0) END AS graph_version
        FROM unnest(_tasks), CAST(options ->> 'after_group' AS bigint) after GROUP BY group_id ORDER BY group_id
    LOOP
        IF _group.followers IS NOT NULL THEN
            INSERT INTO group_follower SELECT * FROM unnest(_group.followers);
            INSERT INTO group_change (group_id, followers)
            SELECT (existing_group(group_id)).id, count(*) FROM unnest(_group.followers) GROUP BY group_id;
            PERFORM check_cycle(_group.id, _group.waits_for);
        END IF;
        INSERT INTO group_change (group_id, added, may_add, waits_for, graph_version)
        SELECT _group.id, _group.added, admit_members(_group.id), _group.waits_for, _group.graph_version WHERE _group.id IS NOT NULL;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.just_after(_now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN (_now + '00:00:00.000001'::interval);

CREATE FUNCTION pgwake.keep_log_short() RETURNS boolean
    LANGUAGE sql
    AS $$
    SELECT CASE WHEN random() < 0.01 AND current_setting('transaction_isolation') = 'read committed' THEN fold_metrics('1 minute') END
$$;

CREATE FUNCTION pgwake.kept_for(_options jsonb) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN pgwake.seconds(COALESCE(((_options ->> 'keep'::text))::double precision, (3600)::double precision));

CREATE FUNCTION pgwake.key_front(_queue text, _key text, _count integer, _now timestamp with time zone, _lease_until timestamp with time zone DEFAULT NULL::timestamp with time zone) RETURNS TABLE(at timestamp with time zone, is_due boolean, id bigint, order_id bigint, can_batch boolean, can_prefetch boolean, tenant text, lane bigint, bytes integer)
    LANGUAGE sql STABLE
    AS $$
    WITH message AS NOT MATERIALIZED (
        SELECT order_at, due_at, is_due(work, _now), id, order_id, attempt = 0 AND max_attempts > 1 AS can_batch,
               can_prefetch(work, _lease_until), tenant, lane, octet_length(payload) AS bytes
        FROM work WHERE queue = _queue AND key = _key AND NOT has_expired(start_by, _now))
    -- The running maximum keeps the line in its order when due times are not, as after a step of the clock.
    SELECT CASE WHEN order_id < 0 THEN in_line()
                ELSE least(_now, max(due_at) FILTER (WHERE order_id > 0) OVER (ORDER BY order_id ROWS UNBOUNDED PRECEDING)) END,
           is_due, id, order_id, can_batch, can_prefetch, tenant, lane, bytes
    -- A message that runs alone ends the batch, so a key full of retries must not be read a whole batch deep for each.
    FROM (SELECT * FROM message WHERE order_at = in_line() ORDER BY order_id LIMIT CASE
              WHEN _count > 1 AND (SELECT can_batch FROM message WHERE order_at = in_line() ORDER BY order_id LIMIT 1) THEN _count
              ELSE 1 END) line
    UNION ALL
    (SELECT order_at, order_at <= _now, id, order_id, can_batch, can_prefetch, tenant, lane, bytes FROM message
     WHERE order_at > in_line() AND order_at < 'infinity' ORDER BY order_at, order_id LIMIT _count)
$$;

CREATE FUNCTION pgwake.known_queues() RETURNS text[]
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE unfinished (lane, name) AS (
            (SELECT lane, queue FROM work WHERE lane >= '-9223372036854775808'::bigint ORDER BY lane LIMIT 1)
            UNION ALL
            SELECT n.* FROM unfinished u, LATERAL (SELECT lane, queue FROM work WHERE lane > u.lane | 7 ORDER BY lane LIMIT 1) n
        ), ended (name) AS (
            (SELECT queue FROM finished WHERE queue > '' ORDER BY queue LIMIT 1)
            UNION ALL
            SELECT n.* FROM ended e, LATERAL (SELECT queue FROM finished WHERE queue > e.name ORDER BY queue LIMIT 1) n
        )
        SELECT name FROM unfinished UNION SELECT name FROM ended UNION SELECT name FROM queue
        UNION SELECT queue FROM rollup WHERE step = 0 AND delete_at > rollup_end(statement_clock() - interval '24 hours', 0, '168 hours')
        UNION SELECT queue FROM metric_log WHERE at > statement_clock() - interval '24 hours'
        ORDER BY 1);
END $$;

CREATE FUNCTION pgwake.lane_of(_queue text, _keyed boolean) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN ((hashtextextended((_queue COLLATE "C"), (0)::bigint) & ((~ 7))::bigint) | ((_keyed)::integer)::bigint);

CREATE FUNCTION pgwake.lanes(_queue text, _keyed boolean) RETURNS TABLE(lane bigint)
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT lane_of(_queue, _keyed) | bits
    FROM (VALUES (0), (tenant_bit()), (parked_bit()), (tenant_bit() | parked_bit())) kinds (bits)
    WHERE _keyed OR bits < parked_bit()
$$;

CREATE SEQUENCE pgwake.row_id
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE TABLE pgwake.failure (
    task_id bigint NOT NULL,
    id bigint DEFAULT nextval('pgwake.row_id'::regclass) NOT NULL,
    started_at timestamp with time zone,
    ended_at timestamp with time zone,
    attempt integer,
    worker text,
    error text
);

CREATE FUNCTION pgwake.last_error_of(_id bigint) RETURNS text
    LANGUAGE sql STABLE
    RETURN (SELECT failure.error FROM pgwake.failure WHERE (failure.task_id = last_error_of._id) ORDER BY failure.id DESC LIMIT 1);

CREATE FUNCTION pgwake.latest_tick(_rule pgwake.tick_rule, _tick timestamp with time zone, _time timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    AS $$
DECLARE
    -- A step that would pass the last tick is halved.
    _step interval := _time - _tick;
    _found timestamptz;
BEGIN
    WHILE tick_after(_rule, _tick) <= _time LOOP
        _found := tick_after(_rule, _tick + _step);
        IF _found <= _time THEN
            _tick := _found;
        ELSE
            _step := _step / 2;
        END IF;
    END LOOP;
    RETURN _tick;
END $$;

CREATE FUNCTION pgwake.lease_holders(_host text) RETURNS TABLE(holder text, mark integer)
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    BEGIN ATOMIC
 SELECT DISTINCT work.worker,
     ((work.token >> 32))::integer AS int4
    FROM pgwake.work
   WHERE ((work.lease_until > pgwake.statement_clock()) AND starts_with(work.worker, (lease_holders._host || ':'::text)));
END;

CREATE FUNCTION pgwake.lease_problem(_lease interval) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (((date_part('epoch'::text, _lease) >= (0.001)::double precision) AND (date_part('epoch'::text, _lease) <= ('3155760000'::bigint)::double precision)) IS NOT TRUE) THEN 'lease must be from 1 ms to 100 years'::text ELSE NULL::text END;

CREATE FUNCTION pgwake.lease_tasks(_claim pgwake.claim_state, r pgwake.poll_reply) RETURNS pgwake.poll_reply
    LANGUAGE plpgsql
    AS $$
DECLARE
    _may_have_tenants boolean := _claim.keyed OR (_claim.scan).lane & tenant_bit() <> 0;
    -- A lapse has put its task beyond the scan, where admin/running.sql finds it only if it is moved as by a renewal.
    _moves_retries boolean := _claim.must_repoll AND NOT _may_have_tenants;
    _detailed bigint[];
BEGIN
    WITH leased AS (
        UPDATE work SET token = _claim.token, lease_until = _claim.lease_until, worker = _claim.worker, started_at = _claim.now,
                        attempt = attempt + 1, scan_at = CASE WHEN _moves_retries AND attempt > 0 THEN _claim.lease_until ELSE scan_at END
        WHERE ctid = ANY (_claim.places)
        RETURNING id, due_at, payload, max_attempts, job, tenant, key, CASE WHEN NOT needs_finish THEN ctid END AS place,
                  attempt > 1 OR created_at <> due_at OR start_by IS NOT NULL OR group_id IS NOT NULL OR trail IS NOT NULL
                      OR options ?| '{headers, after_group, dead_task}' AS has_details
    )
    SELECT r.ids || array_agg(id), r.due_ats || array_agg(due_at), r.payloads || array_agg(payload),
           r.max_attempts || array_agg(max_attempts), r.jobs || array_agg(job),
           r.tenants || array_agg(tenant) FILTER (WHERE _may_have_tenants), r.places || array_agg(place),
           r.keys || array_agg(readable(key)) FILTER (WHERE key IS NOT NULL), array_agg(id) FILTER (WHERE has_details)
    INTO r.ids, r.due_ats, r.payloads, r.max_attempts, r.jobs, r.tenants, r.places, r.keys, _detailed FROM leased;
    r.details := r.details || details_of(_detailed, _claim.now);
    r.start_order := r.start_order || _claim.ids;
    RETURN r;
END $$;

CREATE FUNCTION pgwake.leases_in_reach(_queues text[], _now timestamp with time zone) RETURNS SETOF pgwake.work
    LANGUAGE sql STABLE
    AS $$
    SELECT w.*
    FROM (SELECT queue, -max((reach).depth) AS lowest, array_agg(d) AS claims FROM dispatch d
          WHERE lease_until > _now AND (reach).id IS NOT NULL AND (queue = ANY (_queues)) IS TRUE GROUP BY queue) q,
         used_priorities(q.queue, false, q.lowest) p,
         -- A scan that went on to a lower priority has passed all that was due at this one.
         LATERAL (SELECT CASE WHEN (reach).depth = -p.priority THEN (reach).at ELSE to_timestamp(second + 1) END AS at, (reach).id
                  FROM unnest(q.claims) WHERE (reach).depth >= -p.priority ORDER BY 1 DESC, 2 DESC LIMIT 1) last,
         -- Forwards, this scan would go on through all the tasks to which one enqueue gave the same time.
         LATERAL (SELECT * FROM work WHERE lane = lane_of(q.queue, false) AND priority = p.priority AND (scan_at, id) <= (last.at, last.id)
                    AND lease_until > _now ORDER BY scan_at DESC, id DESC) w
$$;

CREATE FUNCTION pgwake.leave_groups(_groups bigint[], _ending text) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    INSERT INTO group_change (group_id, done, dead, cancelled, expired, purged, may_add)
    SELECT id, count(*) FILTER (WHERE _ending = 'done'), count(*) FILTER (WHERE _ending = 'dead'),
           count(*) FILTER (WHERE _ending IN ('cancelled', 'replaced')), count(*) FILTER (WHERE _ending = 'expired'),
           count(*) FILTER (WHERE _ending = 'purged'), _ending = 'done'
    FROM unnest(_groups) id GROUP BY id;
END $$;

CREATE TABLE pgwake.run_line (
    session bigint NOT NULL,
    "position" bigint NOT NULL,
    number bigint NOT NULL,
    digest uuid NOT NULL,
    occurrence integer NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    is_changed boolean NOT NULL
);

CREATE FUNCTION pgwake.list_inputs(_session bigint, _first bigint, _inputs bytea[], _stamps bytea[], _retries_failed boolean, _max_attempts integer, _is_last boolean) RETURNS SETOF pgwake.run_line
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _locked record := lock_run(_session);
    _run run := _locked._run;
    _own run_session := _locked._own;
    _acts boolean := _own.role = 'list';
    _new bigint := 0;
BEGIN
    IF _own.lines < _first THEN
        WITH given AS MATERIALIZED (
            SELECT n, input, stamp, input_digest(input) AS digest FROM unnest(_inputs, _stamps) WITH ORDINALITY g (input, stamp, n)
        ), counted AS MATERIALIZED (
            SELECT *, (row_number() OVER (PARTITION BY digest ORDER BY n) + coalesce(
                (SELECT max(occurrence) FROM run_line WHERE digest = given.digest AND session + 0 = _session), 0))::integer AS occurrence
            FROM given
        ), found AS MATERIALIZED (
            SELECT c.*, (i.known).number AS known_number, (i.known).state,
                   (i.known).task_id, coalesce(task_state((i.known).task_id) IN ('scheduled', 'ready', 'running'), false) AS has_task,
                   (i.known).spent_at < _own.started_at OR ((i.known).state = 'failed' AND _retries_failed) OR is_changed AS is_outdated,
                   is_changed
            FROM counted c LEFT JOIN LATERAL (
                SELECT run_input AS known FROM run_input
                WHERE digest = c.digest AND run + 0 = _run.id AND occurrence = c.occurrence OFFSET 0) i ON true,
                LATERAL (SELECT (i.known).stamp IS DISTINCT FROM c.stamp AND has_changed(i.known, c.stamp, _own.started_at) AS is_changed) s
        ), judged AS MATERIALIZED (
            -- A failed input has a task again if `pgwake retry` revived it.
            SELECT *, coalesce(known_number, _run.last_number + _own.new_inputs
                                             + count(*) FILTER (WHERE known_number IS NULL) OVER (ORDER BY n)) AS number,
                   CASE WHEN state IS NULL OR is_outdated OR (state = 'failed' AND task_state(task_id) IN ('scheduled', 'ready'))
                        THEN 'pending' ELSE state END AS new_state
            FROM found
        ), ranked AS MATERIALIZED (
            SELECT *, _acts AND new_state = 'pending' AND NOT has_task AS needs_task,
                   count(*) FILTER (WHERE new_state = 'pending' AND NOT has_task) OVER (ORDER BY n) AS rank
            FROM judged
        ), enqueued AS MATERIALIZED (
            SELECT enqueue_inputs(_run, array_agg(number ORDER BY n), array_agg(input ORDER BY n), _max_attempts,
                                  array_agg(CASE WHEN is_changed IS NOT TRUE THEN task_id END ORDER BY n)) AS ids,
                   delete_input_tasks(array_agg(task_id) FILTER (WHERE task_id IS NOT NULL))
            FROM ranked WHERE needs_task
        ), inserted AS (
            INSERT INTO run_input (run, number, digest, occurrence, list, task_id, state, input)
            SELECT _run.id, number, digest, occurrence, _session, (SELECT ids FROM enqueued)[rank], 'pending', input
            FROM ranked WHERE _acts AND known_number IS NULL
        ), updated AS (
            UPDATE run_input i
            SET list = CASE WHEN _run.list = _session THEN _session ELSE i.list END, state = r.new_state,
                task_id = CASE WHEN r.needs_task THEN (SELECT ids FROM enqueued)[r.rank] ELSE i.task_id END,
                spent_at = CASE WHEN r.new_state <> 'pending' THEN i.spent_at END, input = coalesce(i.input, r.input),
                stamp = CASE WHEN i.finished_at IS NULL THEN coalesce(i.stamp, r.stamp) ELSE i.stamp END
            FROM (SELECT *, (SELECT ctid FROM run_input WHERE run = _run.id AND number = known_number) AS place
                  FROM ranked WHERE _acts AND known_number IS NOT NULL OFFSET 0) r
            WHERE i.ctid = r.place
        ), lines AS (
            INSERT INTO run_line SELECT _session, _first + n - 1, number, digest, occurrence, new_state, is_changed IS TRUE FROM ranked
        )
        SELECT count(*) INTO _new FROM ranked WHERE known_number IS NULL;

        UPDATE run_session SET lines = lines + cardinality(_inputs), new_inputs = CASE WHEN _acts THEN 0 ELSE new_inputs + _new END
        WHERE id = _session;
        UPDATE run SET last_number = last_number + _new, is_list_whole = is_list_whole OR (_is_last AND list = _session)
        WHERE id = _run.id AND _acts;
    END IF;
    RETURN QUERY SELECT * FROM run_line WHERE session = _session AND position >= _first ORDER BY position;
END $$;

CREATE TABLE pgwake.run_session (
    id bigint NOT NULL,
    run bigint NOT NULL,
    role text NOT NULL,
    holder text NOT NULL,
    mark integer NOT NULL,
    timeout interval NOT NULL,
    started_at timestamp with time zone NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    lines bigint DEFAULT 0 NOT NULL,
    new_inputs bigint DEFAULT 0 NOT NULL,
    has_ended boolean DEFAULT false NOT NULL,
    CONSTRAINT run_session_role_check CHECK ((role = ANY (ARRAY['list'::text, 'join'::text, 'preview'::text])))
);

CREATE FUNCTION pgwake.list_of(_run pgwake.run, _own pgwake.run_session) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((_own).role = 'join'::text) THEN (_run).list ELSE (_own).id END;

CREATE FUNCTION pgwake.list_steps(_id bigint, _bytes integer) RETURNS TABLE(name text, occurrence integer, kind text, started_at timestamp with time zone, finished_at timestamp with time zone, deadline timestamp with time zone, promise text, value bytea, value_size integer)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY
    SELECT readable(s.name), s.occurrence, s.kind, s.started_at, s.finished_at, CASE WHEN s.kind <> 'join' THEN s.deadline END,
           CASE WHEN s.kind = 'wait' THEN readable(s.promise) END, substr(s.value, 1, _bytes), octet_length(s.value)
    FROM step s WHERE task_id = _id AND EXISTS (
        -- A task that is cancelled or done waits for nothing.
        SELECT FROM tasks t WHERE id = _id AND (s.finished_at IS NOT NULL OR t.state NOT IN ('cancelled', 'done')))
    ORDER BY s.started_at, s.finished_at;
END $$;

CREATE FUNCTION pgwake.live_holders(_queue text, _holders bigint[], _now timestamp with time zone, _saves boolean) RETURNS TABLE(id bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT id FROM work WHERE id = ANY (_holders) AND (queue = _queue) IS TRUE
      AND CASE WHEN token IS NULL OR slot = 'lost' THEN false WHEN lease_until > _now THEN true
               WHEN _saves THEN try_take_slot(id, _now) IS NULL ELSE false END
$$;

CREATE FUNCTION pgwake.load_steps(_id bigint, _token bigint) RETURNS TABLE(name text, occurrence integer, kind text, is_finished boolean, value bytea, child bigint)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    PERFORM refuse_lost_claim(_id) WHERE NOT EXISTS (SELECT FROM work WHERE id = _id AND token = _token);
    RETURN QUERY SELECT s.name, s.occurrence, s.kind, s.finished_at IS NOT NULL, s.value, s.child FROM step s WHERE task_id = _id;
END $$;

CREATE FUNCTION pgwake.lock_claim(_id bigint, _token bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF is_own_transaction() THEN
        PERFORM FROM work WHERE id = _id AND token = _token FOR UPDATE SKIP LOCKED;
        IF NOT FOUND AND EXISTS (SELECT FROM work WHERE id = _id AND token = _token) THEN
            RAISE lock_not_available USING MESSAGE = 'an open transaction has the task locked';
        END IF;
    ELSE
        PERFORM FROM work WHERE id = _id AND token = _token FOR UPDATE;
    END IF;
    IF NOT FOUND THEN
        PERFORM refuse_lost_claim(_id);
    END IF;
END $$;

CREATE FUNCTION pgwake.lock_id(_purpose text, _name text) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN hashtextextended(_name, hashtextextended((_purpose || ("current_schema"())::text), (0)::bigint));

CREATE FUNCTION pgwake.lock_keys(_queue text, _keys text[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _key text;
BEGIN
    FOREACH _key IN ARRAY _keys LOOP
        PERFORM FROM key_lease WHERE queue = _queue AND key = _key FOR UPDATE;
        CONTINUE WHEN FOUND;
        -- If a row has appeared meanwhile, this locks it and changes nothing.
        INSERT INTO key_lease (queue, key) VALUES (_queue, _key) ON CONFLICT (queue, key) DO UPDATE SET members = NULL WHERE false;
        -- The first message is locked for try_lock_keys to see. To hold it while waiting for the key could deadlock.
        PERFORM FROM work WHERE queue = _queue AND key = _key ORDER BY order_at, order_id LIMIT 1 FOR UPDATE;
    END LOOP;
    RETURN _keys;
END $$;

CREATE FUNCTION pgwake.lock_run(_session bigint, OUT _run pgwake.run, OUT _own pgwake.run_session) RETURNS record
    LANGUAGE plpgsql
    AS $$
BEGIN
    SELECT * INTO _run FROM run WHERE id = (SELECT run FROM run_session WHERE id = _session) FOR UPDATE;
    UPDATE run_session SET seen_at = clock() WHERE id = _session AND NOT has_ended RETURNING * INTO _own;
    IF NOT FOUND THEN
        PERFORM refuse_ended_session();
    END IF;
END $$;

CREATE FUNCTION pgwake.lock_tasks(_ids bigint[], _waits boolean) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _locked bigint[];
    _queue record;
    _keys text[];
    _messages bigint[];
BEGIN
    IF _waits THEN
        PERFORM FROM work WHERE id = ANY (ARRAY(
            SELECT successor_of(trail) FROM work WHERE id = ANY (_ids) AND key IS NULL FOR UPDATE)) FOR UPDATE;
    END IF;
    _locked := ARRAY(SELECT id FROM (SELECT id, trail FROM work WHERE id = ANY (_ids) AND key IS NULL FOR UPDATE SKIP LOCKED) task
                     WHERE try_lock_successor(successor_of(trail)) IS NOT FALSE);
    IF cardinality(_locked) = cardinality(_ids) THEN
        RETURN _locked;
    END IF;

    FOR _queue IN
        SELECT queue AS name, array_agg(id) AS ids, array_agg(DISTINCT key) AS keys
        FROM work WHERE id = ANY (_ids) AND (key IS NULL) IS FALSE GROUP BY queue ORDER BY queue
    LOOP
        _keys := CASE WHEN _waits THEN lock_keys(_queue.name, _queue.keys) ELSE try_lock_keys(_queue.name, _queue.keys) END;
        PERFORM drop_idle_key_rows(_queue.name, _keys);
        -- Whoever has one of these rows without its key only marks it or passes by, so the wait is short.
        _messages := ARRAY(SELECT id FROM work WHERE id = ANY (_queue.ids) AND (key IN (SELECT unnest(_keys))) IS TRUE FOR UPDATE);
        PERFORM FROM work WHERE id = ANY (ARRAY(
            SELECT unnest(members) FROM key_lease WHERE queue = _queue.name AND key = ANY (_keys))) FOR UPDATE;
        _locked := _locked || _messages;
    END LOOP;
    RETURN _locked;
END $$;

CREATE FUNCTION pgwake.locked_or_lost(_id bigint) RETURNS text
    LANGUAGE sql
    RETURN COALESCE((SELECT 'locked'::text FROM pgwake.work WHERE (work.id = locked_or_lost._id)), 'lost'::text);

CREATE FUNCTION pgwake.log_outcomes(_outcome text, _queues text[], _jobs text[], _waits interval[], _runs interval[]) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _has_times boolean := _outcome IN ('done', 'failed');
BEGIN
    INSERT INTO metric_log
    SELECT clock(), date_part('epoch', sum(wait)), date_part('epoch', sum(run)),
           count(*) * (_outcome = 'done')::integer, count(*) * (_outcome = 'failed')::integer,
           count(*) * (_outcome = 'dead')::integer, count(*) * (_outcome = 'expired')::integer,
           width_bucket(wait, histogram_bounds()), width_bucket(run, histogram_bounds()), queue, coalesce(job, '')
    FROM (SELECT unnest(_queues) AS queue, unnest(_jobs) AS job, unnest(CASE WHEN _has_times THEN _waits END) AS wait,
                 unnest(CASE WHEN _has_times THEN _runs END) AS run) attempts
    WHERE _has_times OR _outcome IN ('dead', 'expired') GROUP BY 8, 9, queue, job;
    PERFORM keep_log_short();
END $$;

CREATE FUNCTION pgwake.longest_running(_queue text, _limit integer) RETURNS bigint[]
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT ARRAY(SELECT id FROM running_tasks(queues, statement_clock()) ORDER BY started_at, id LIMIT _limit)
    FROM (SELECT CASE WHEN _queue IS NULL THEN known_queues() ELSE ARRAY[_queue] END OFFSET 0) q (queues)
$$;

CREATE FUNCTION pgwake.maintain_groups(_limit integer, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    -- Whatever changes a finished group locks its first counter before the others.
    _due bigint[] := ARRAY(
        SELECT group_id FROM group_counter WHERE upkeep_at <= _now ORDER BY upkeep_at LIMIT _limit FOR UPDATE SKIP LOCKED);
    _outdated bigint[];
BEGIN
    IF _due = '{}' THEN
        RETURN (SELECT revisit_at(upkeep_at, _now) FROM group_counter WHERE upkeep_at IS NOT NULL ORDER BY upkeep_at LIMIT 1);
    END IF;
    _outdated := ARRAY(
        SELECT id FROM task_group g
        WHERE id = ANY (_due) AND (SELECT true FROM group_follower WHERE group_id = g.id LIMIT 1) IS NULL
          AND (SELECT finished_at FROM group_counter WHERE group_id = g.id AND slot = 0) + keep <= _now
        FOR UPDATE SKIP LOCKED);
    DELETE FROM group_counter WHERE group_id = ANY (_outdated);
    DELETE FROM group_result WHERE group_id = ANY (_outdated);
    DELETE FROM group_former_follower WHERE group_id = ANY (_outdated);
    DELETE FROM task_group WHERE id = ANY (_outdated);
    INSERT INTO group_change (group_id) SELECT unnest(_due) EXCEPT SELECT unnest(_outdated);
    RETURN CASE WHEN cardinality(_outdated) = _limit THEN _now ELSE _now + interval '1 second' END;
END $$;

CREATE FUNCTION pgwake.maintain_promises(_limit integer, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _promise promise;
BEGIN
    FOR _promise IN SELECT * FROM promise WHERE upkeep_at <= _now ORDER BY upkeep_at LIMIT _limit FOR UPDATE SKIP LOCKED LOOP
        _limit := _limit - 1;
        IF NOT deliver_promise(_promise) THEN
            UPDATE promise SET upkeep_at = _now + interval '0.1 seconds' WHERE name = _promise.name;
        ELSIF _promise.expires_at <= _now OR (_promise.child IS NOT NULL AND NOT has_parent(_promise.child)) THEN
            DELETE FROM promise WHERE name = _promise.name;
        ELSE
            UPDATE promise SET upkeep_at = CASE WHEN child IS NULL THEN expires_at ELSE _now + interval '1 day' END
            WHERE name = _promise.name;
        END IF;
    END LOOP;
    RETURN CASE WHEN _limit = 0 THEN _now ELSE (SELECT revisit_at(upkeep_at, _now) FROM promise ORDER BY upkeep_at LIMIT 1) END;
END $$;

CREATE FUNCTION pgwake.many_priorities() RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN 1000;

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
    GREATEST((pgwake.statement_clock() - g.created_at), '00:00:00'::interval) AS age,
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

CREATE FUNCTION pgwake.mark_group_cancelled(_id bigint) RETURNS void
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    BEGIN ATOMIC
 SELECT pgwake.begin_own_transaction() AS begin_own_transaction,
     pgwake.existing_group(_id) AS existing_group;
 UPDATE pgwake.task_group SET closed_at = COALESCE(task_group.closed_at, pgwake.clock()), cancelled_at = COALESCE(task_group.cancelled_at, pgwake.clock())
   WHERE ((task_group.id = mark_group_cancelled._id) AND (( SELECT groups.succeeded
            FROM pgwake.groups
           WHERE (groups.id = mark_group_cancelled._id)) IS NOT TRUE));
 INSERT INTO pgwake.group_change (group_id, cancels)
   VALUES (mark_group_cancelled._id, true);
END;

CREATE FUNCTION pgwake.mark_shown(_session bigint, _numbers bigint[], _shown_on bigint, _shown_until bigint) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _run run := (lock_run(_session))._run;
BEGIN
    UPDATE run_input SET shown_on = _shown_on, shown_until = _shown_until WHERE run = _run.id AND number = ANY (_numbers);
END $$;

CREATE FUNCTION pgwake.state_of(_task pgwake.work) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((_task).lease_until > pgwake.statement_clock()) THEN 'running'::text WHEN (((_task).lease_until IS NOT NULL) OR pgwake.is_due(_task, pgwake.statement_clock())) THEN 'ready'::text ELSE 'scheduled'::text END;

CREATE VIEW pgwake.stored_task AS
 SELECT work.id,
    work.queue,
    work.key,
    work.job,
    work.tenant,
    work.group_id,
    work.attempt,
    work.max_attempts,
    work.priority,
    work.payload,
    work.created_at,
    work.start_by,
    work.options,
    work.trail,
    pgwake.state_of(work.*) AS state,
        CASE
            WHEN (work.lease_until <= pgwake.statement_clock()) THEN work.lease_until
            ELSE work.due_at
        END AS due_at,
    work.scan_at,
    work.worker,
    work.started_at,
    work.lease_until,
    work.needs_finish,
    NULL::timestamp with time zone AS finished_at,
    NULL::text AS final_error,
    NULL::bytea AS result,
    false AS is_finished,
    false AS is_outdated,
    work.ctid AS place,
    work.xmin AS written_by
   FROM pgwake.work
UNION ALL
 SELECT finished.id,
    finished.queue,
    finished.key,
    finished.job,
    finished.tenant,
    finished.group_id,
    finished.attempt,
    finished.max_attempts,
    finished.priority,
    finished.payload,
    finished.created_at,
    finished.start_by,
    finished.options,
    finished.trail,
    (finished.state COLLATE "default") AS state,
    NULL::timestamp with time zone AS due_at,
    NULL::timestamp with time zone AS scan_at,
    NULL::text AS worker,
    NULL::timestamp with time zone AS started_at,
    NULL::timestamp with time zone AS lease_until,
    false AS needs_finish,
    finished.finished_at,
    finished.last_error AS final_error,
    finished.result,
    true AS is_finished,
    ((finished.delete_at <= pgwake.statement_clock()) IS TRUE) AS is_outdated,
    finished.ctid AS place,
    finished.xmin AS written_by
   FROM pgwake.finished;

CREATE FUNCTION pgwake.matches(t pgwake.stored_task, f pgwake.task_filter) RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    SELECT t.state = ANY (f.states) AND NOT t.is_outdated AND (f.queue IS NULL OR t.queue = f.queue) AND (f.job IS NULL OR t.job = f.job)
       AND (f.tenant IS NULL OR t.tenant = f.tenant) AND (f.key IS NULL OR t.key = f.key)
       AND (f.group_id IS NULL OR t.group_id = f.group_id)
       AND (coalesce(t.finished_at, t.created_at) < f.since OR coalesce(t.finished_at, t.created_at) >= f.until) IS NOT TRUE
       AND (f.error_regex IS NULL OR coalesce(t.final_error, last_error_of(t.id)) ~ f.error_regex)
       AND (f.error_pattern IS NULL OR error_pattern(coalesce(t.final_error, last_error_of(t.id))) = f.error_pattern)
       AND (f.headers IS NULL OR t.options -> 'headers' @> f.headers) AND (f.dedup_key IS NULL OR t.options ->> 'dedup_key' = f.dedup_key)
       AND (f.is_unheld AND (t.scan_at = 'infinity' OR (t.trail ? 'steps' AND suspended_for(t.id) IN ('promise', 'child')))) IS NOT TRUE
       AND (f.payload_part IS NULL OR position(f.payload_part IN t.payload) > 0)
$$;

CREATE FUNCTION pgwake.moment(_seconds double precision) RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE
    RETURN to_timestamp(float8larger(float8smaller(_seconds, ('253402300799'::bigint)::double precision), (0)::double precision));

CREATE FUNCTION pgwake.move_deadline(_id bigint, _deadline timestamp with time zone) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE step SET deadline = _deadline
    WHERE task_id = _id AND finished_at IS NULL AND deadline = (SELECT due_at FROM work WHERE id = _id);
END $$;

CREATE FUNCTION pgwake.move_running_aside(_range pgwake.scan_range, _now timestamp with time zone) RETURNS void
    LANGUAGE sql
    AS $$
    UPDATE work SET scan_at = lease_until WHERE ctid = ANY (ARRAY(
        SELECT running.ctid FROM priorities(_range, NULL) p, LATERAL (
            SELECT ctid FROM work
            WHERE lane = _range.lane AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id) AND scan_at <= _now
              AND lease_until > _now AND started_at < _now - interval '1 second'
            ORDER BY scan_at, id LIMIT 5000 FOR UPDATE SKIP LOCKED) running
        LIMIT 5000))
$$;

CREATE FUNCTION pgwake.next_batches(_claim pgwake.claim_state, _keys pgwake.found_key[]) RETURNS SETOF pgwake.offer
    LANGUAGE sql STABLE
    AS $$
    SELECT n, min(found_id), min(key), array_agg(id ORDER BY position), sum(bytes)::bigint, bool_and(can_prefetch)
    FROM (SELECT k.ordinality AS n, k.id AS found_id, k.key, m.id, m.can_prefetch, m.bytes,
                 row_number() OVER so_far AS position, bool_and(m.is_due) OVER so_far AS is_due,
                 bool_and(m.can_batch) OVER so_far AND sum(m.bytes) OVER so_far <= _claim.batch_bytes AS fits,
                 first_value(m.tenant) OVER so_far IS NOT DISTINCT FROM k.tenant AS is_own
          FROM unnest(_keys) WITH ORDINALITY k, key_front(_claim.queue, k.key, _claim.batch_count, _claim.now, _claim.lease_until) m
          WINDOW so_far AS (PARTITION BY k.ordinality ORDER BY m.at, m.order_id ROWS UNBOUNDED PRECEDING)) front
    WHERE is_own AND is_due AND (position = 1 OR fits) AND position <= _claim.batch_count
    GROUP BY n ORDER BY n
$$;

CREATE FUNCTION pgwake.next_clock_change(_offset bigint, _from bigint, _until bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    -- No zone changes its clocks and changes them back within this time. A step that would pass a change is halved.
    _step bigint := 6 * 86400;
BEGIN
    WHILE _step > 0 AND _from <= _until LOOP
        IF utc_offset(_from + _step - 1) = _offset THEN
            _from := _from + _step;
        ELSE
            _step := _step / 2;
        END IF;
    END LOOP;
    RETURN CASE WHEN _from <= _until THEN _from END;
END $$;

CREATE FUNCTION pgwake.next_declared_tick(_name text, _rule pgwake.tick_rule, _cron text, _missed text, _skip boolean, _declares boolean, OUT tick timestamp with time zone, OUT due_in double precision) RETURNS record
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now constant timestamptz := clock();
    _s schedule;
BEGIN
    IF _declares OR NOT EXISTS (SELECT FROM schedule WHERE name = _name AND payload IS NULL) THEN
        PERFORM store_schedule(_name, _rule, _cron, _missed, _skip, NULL, NULL, NULL);
    END IF;
    UPDATE schedule SET handled_until = _now WHERE name = _name AND resumes_after(_rule, handled_until, _now) < handled_until;
    SELECT * INTO _s FROM schedule WHERE name = _name;
    tick := CASE WHEN _s.paused THEN tick_after(_rule, _now) ELSE next_tick(_rule, _missed, _s.handled_until, _now) END;
    UPDATE schedule SET next_tick = tick WHERE name = _name AND next_tick < _now - interval '1 minute' AND tick > _now;
    due_in := date_part('epoch', tick - _now);
END $$;

CREATE SEQUENCE pgwake.task_id
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE FUNCTION pgwake.next_group_id() RETURNS bigint
    LANGUAGE sql SECURITY DEFINER
    RETURN nextval('pgwake.task_id'::regclass);

CREATE FUNCTION pgwake.next_poll(queue text, keyed boolean DEFAULT false) RETURNS interval
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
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

CREATE FUNCTION pgwake.next_round(_claim pgwake.claim_state) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _leases integer := coalesce(cardinality(_claim.leases), 0);
BEGIN
    _claim.wanted := _claim.wanted - _leases;
    -- The bound on the effort keeps one statement short. The caller is told that more is ready, and claims again.
    _claim.is_cut_short := _claim.is_cut_short OR _claim.effort >= 10000;
    _claim.room := CASE WHEN _claim.is_cut_short THEN 0 ELSE greatest(_claim.room - _leases, 0) END;
    -- Reading further ahead locks work that rivals could take, so it grows only with what had to be passed.
    _claim.min_read := CASE WHEN _leases = 0 THEN least((_claim.effort + coalesce(cardinality(_claim.passed_keys), 0)) / 8, 512) END;
    _claim.effort := _claim.effort + 1;
    _claim.candidates := NULL;
    _claim.leases := NULL;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.next_tick(_rule pgwake.tick_rule, _missed text, _handled_until timestamp with time zone, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    AS $$
DECLARE
    _tolerance constant interval := '1 minute';
    _tick timestamptz := tick_after(_rule, _handled_until);
BEGIN
    IF _tick < _now - _tolerance AND _missed <> 'all' THEN
        _tick := latest_tick(_rule, _tick, _now);
        RETURN CASE WHEN _tick < _now - _tolerance AND _missed = 'skip' THEN tick_after(_rule, _now) ELSE _tick END;
    END IF;
    RETURN _tick;
END $$;

CREATE FUNCTION pgwake.next_turn_level(_range pgwake.scan_range) RETURNS pgwake.scan_range
    LANGUAGE plpgsql
    AS $$
DECLARE
    _below integer := coalesce(_range.top, 32768);
BEGIN
    SELECT priority, at, id - 1 INTO _range.top, _range.top_at, _range.top_id FROM turn
    WHERE lane = _range.lane AND priority < _below AND priority > gap_floor(_range, _below)
    ORDER BY priority DESC, at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN _range ELSE resumed_at(_range, resume_below(_range, _below)) END;
END $$;

CREATE FUNCTION pgwake.no_limit() RETURNS pgwake.allowance
    LANGUAGE sql IMMUTABLE
    RETURN ROW(NULL::text, 1, 2147483647, 2147483647, NULL::text, NULL::timestamp with time zone, NULL::bigint[], NULL::integer, NULL::pgwake.rate_slice[], NULL::integer, NULL::double precision)::pgwake.allowance;

CREATE FUNCTION pgwake.notify(_topic text) RETURNS boolean
    LANGUAGE sql
    RETURN (pg_notify(("current_schema"())::text, _topic) IS NULL);

CREATE FUNCTION pgwake.notify_alone() RETURNS text
    LANGUAGE sql
    RETURN set_config('pgwake.notify_calls'::text, '8'::text, true);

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
    -- This trigger runs inside the first one only if constraints are immediate, and then the commit may be far off.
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
    _topic text := work_topic(NEW.queue, NEW.key IS NOT NULL);
    _ignored boolean;
BEGIN
    IF NEW.created_at < clock() - interval '0.5 seconds' THEN
        -- Consumers may have resumed their scans after this row, so they are first told from which second to read again.
        _ignored := notify('late:' || floor(date_part('epoch', NEW.created_at)) || ':' || _topic);
        _ignored := notify(_topic);
    ELSIF is_own_transaction() THEN
        _ignored := notify_once(_topic);
    ELSE
        INSERT INTO commit_notification VALUES (_topic) RETURNING ctid INTO _place;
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
            lock_id('notifier', _topic) # floor(date_part('epoch', clock()) * 50)::bigint) THEN notify(_topic)
    END;
END $$;

CREATE FUNCTION pgwake.open_group(name text DEFAULT NULL::text, keep interval DEFAULT NULL::interval) RETURNS bigint
    LANGUAGE sql
    RETURN pgwake.create_group(pgwake.next_group_id(), name, date_part('epoch'::text, keep), _is_closed => false);

CREATE FUNCTION pgwake.open_keys(_claim pgwake.claim_state) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _keys text[] := ARRAY(SELECT DISTINCT key FROM work WHERE id = ANY (_claim.candidates));
BEGIN
    _claim.keys := try_lock_keys(_claim.queue, _keys);
    _claim.passed_keys := _claim.passed_keys || ARRAY(SELECT unnest(_keys) EXCEPT SELECT unnest(_claim.keys));
    -- The candidates are read again, since they were found before the lock. A key that has a batch out counts only
    -- through that batch's first message, and only if its lease has run out.
    _claim.found_keys := ARRAY(
        SELECT ROW(key, id, tenant)::found_key FROM (
            SELECT DISTINCT ON (w.key) w.key, c.id, w.tenant, c.n
            FROM unnest(_claim.candidates) WITH ORDINALITY c (id, n), LATERAL (SELECT * FROM work WHERE id = c.id OFFSET 0) w
            WHERE (w.key IN (SELECT unnest(_claim.keys))) IS TRUE AND (w.lease_until > _claim.now) IS NOT TRUE
              AND (SELECT members[1] = c.id OR (members IS NULL AND (revoked_until > _claim.now) IS NOT TRUE)
                   FROM key_lease WHERE queue = _claim.queue AND key = w.key)
            ORDER BY w.key, c.n) first_of_key
        ORDER BY n);
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.open_run(_session bigint, _name text, _command bytea, _is_kept boolean, _role text, _holder text, _mark integer, _timeout double precision) RETURNS TABLE(run_id bigint, is_resumed boolean, is_same_command boolean)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _run run := find_run(_name, _is_kept, _role = 'list');
    _now timestamptz := clock();
BEGIN
    IF _run.id IS NULL THEN
        RETURN;
    END IF;
    run_id := _run.id;
    is_resumed := _run.last_number > 0;
    is_same_command := _command IS NULL OR _run.command IS NULL OR _run.command = _command;
    IF is_same_command THEN
        INSERT INTO run_session (id, run, role, holder, mark, timeout, started_at, seen_at)
        VALUES (_session, _run.id, _role, _holder, _mark, make_interval(secs => _timeout), _now, _now)
        ON CONFLICT DO NOTHING;
        UPDATE run SET command = _command, list = _session, is_list_whole = false, started_at = _now
        WHERE id = _run.id AND _role = 'list';
    END IF;
    RETURN NEXT;
END $$;

CREATE FUNCTION pgwake.outcome(_ids bigint[]) RETURNS TABLE(id bigint, state text, kept boolean, last_error text, result bytea)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY SELECT t.id, t.state, t.keep IS NOT NULL, t.last_error, t.result FROM tasks t WHERE t.id = ANY (_ids);
END $$;

CREATE FUNCTION pgwake.overlap_problem(_name text) RETURNS text
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _last bigint := (SELECT last_task FROM schedule WHERE name = _name AND skip_while_unfinished FOR UPDATE);
BEGIN
    RETURN (SELECT format('its schedule allows one task at a time, and task %s is unfinished', id) FROM work WHERE id = _last);
END $$;

CREATE FUNCTION pgwake.page_count(_table regclass) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN (pg_relation_size(_table) / (current_setting('block_size'::text))::integer);

CREATE FUNCTION pgwake.part_start(_part text, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN CASE _part WHEN 'old'::text THEN '-infinity'::timestamp with time zone WHEN 'new'::text THEN (_now - '00:00:30'::interval) WHEN 'future'::text THEN _now ELSE 'infinity'::timestamp with time zone END;

CREATE FUNCTION pgwake.pause_schedule(_name text, _paused boolean) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now constant timestamptz := clock();
BEGIN
    -- A declared schedule that an upgrade brought has no fields until its program declares it again.
    UPDATE schedule SET paused = _paused, handled_until = greatest(handled_until, _now),
                        next_tick = CASE WHEN num_nonnulls((rule).every, (rule).hours) > 0
                                             THEN tick_after(rule, greatest(handled_until, _now)) END
    WHERE name = _name AND paused <> _paused;
    PERFORM notify('maintenance') WHERE FOUND;
    RETURN EXISTS (SELECT FROM schedule WHERE name = _name);
END $$;

CREATE FUNCTION pgwake.pick_by_turn(INOUT claim pgwake.claim_state, OUT round pgwake.turn_round) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := claim.now;
    _scan scan_range := claim.scan;
    -- Tenants' limits allow less for prefetching, so what can start at once has rounds of its own.
    _is_ahead boolean := claim.has_tenant_limits AND claim.wanted <= 0;
    _count integer := CASE WHEN claim.has_tenant_limits AND NOT _is_ahead THEN least(claim.wanted, claim.room) ELSE claim.room END;
    -- A worker that got nothing ahead asks for little, so a round must look further than that or it would never see a crowd.
    _crowd constant integer := 32;
    _rows integer;
    -- Most of a keyed round's candidates may only be parked, so it reads this many for each lease.
    _depth integer := CASE WHEN claim.keyed THEN greatest(claim.min_read, 1) ELSE 1 END;
    _taken record;
    _turns integer; -- how many turns each tenant has in this round
BEGIN
    LOOP
        IF _scan.top IS NULL THEN
            claim.is_scan_done := true;
            RETURN;
        ELSIF _scan.top_at <= _now THEN
            -- Only handlers that are quick enough to prefetch for get long turns, and a few tenants share each claim anyway.
            _rows := CASE WHEN _count > _crowd AND claim.ahead_bytes > 0
                              THEN greatest(ceil(_count / turn_length(_scan, _now)), _crowd) ELSE _count END;
            _rows := greatest(_rows, claim.min_read, CASE WHEN _is_ahead THEN _crowd END);
            _taken := take_turns(_scan, _now, _rows);
            EXIT WHEN _taken.turns IS NOT NULL;
        END IF;
        _scan := next_turn_level(_scan);
    END LOOP;
    round.turns := _taken.turns;
    round.allowances := CASE WHEN claim.has_tenant_limits
        THEN allowances(claim.queue, ARRAY(SELECT tenant FROM unnest(round.turns)), _count, _now, _saves => true)
        ELSE array_fill(no_limit(), ARRAY[cardinality(round.turns)]) END;
    -- While many tenants wait, a prefetched task starts no later than its tenant's next turn would have come. So half
    -- of the tenants, or all if there are more behind them, may then prefetch a turn's worth of their limits.
    round.is_crowded := _is_ahead AND cardinality(round.turns) >= _crowd;
    round.is_ahead := _is_ahead AND EXISTS (SELECT FROM unnest(round.allowances) WHERE spare < _count);
    -- If every waiting tenant is here, each gets as many turns as there is room for.
    _turns := CASE WHEN _taken.rows = _rows THEN ceil(_count / _rows::float8)
                   ELSE greatest(_count / (SELECT sum(weight) FROM unnest(round.allowances)), 1) END;

    SELECT array_agg(id ORDER BY (start - 1) / weight, n, start), count(*) = _count * _depth, array_agg(tenant) FILTER (WHERE nth = 1),
           array_agg(place), sum(bytes), min(fitness)
    INTO claim.candidates, round.is_full, round.found_tenants, claim.places, claim.found_bytes, claim.fitness
    FROM (SELECT t.tenant, t.n, t.weight, t.served + own.nth AS start, own.*
          FROM (SELECT (turn).tenant, (turn).covers_from, (turn).covers_id,
                       least((turn).served, (may).weight - 1) AS served, (may).weight, n,
                       CASE WHEN NOT _is_ahead THEN (may).free
                            WHEN round.is_crowded AND (_taken.rows = _rows OR n <= cardinality(round.turns) / 2)
                                 AND NOT has_scarce_permits((may).rate_count, (may).rate_period)
                                THEN greatest((may).spare, least((may).free, (may).weight))
                            ELSE (may).spare END AS cap
                FROM (SELECT unnest(round.turns) AS turn, unnest(round.allowances) AS may,
                             generate_subscripts(round.turns, 1) AS n) given) t,
          LATERAL (SELECT *, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS nth FROM (
              SELECT r.id, locked.*
              FROM tenant_rows(claim.queue, _scan.lane, _scan.top, t.tenant, _now, t.covers_from, t.covers_id, _now, claim.poison_policy) r
              LEFT JOIN LATERAL (
                  SELECT ctid AS place, octet_length(payload) AS bytes, fitness(work, claim.lease_until)
                  FROM work WHERE NOT claim.keyed AND ctid = r.place AND token IS NOT DISTINCT FROM r.token AND scan_at = r.scan_at
                    AND (lease_until > _now) IS NOT TRUE AND try_lock_successor(successor_of(trail)) IS NOT FALSE
                  FOR UPDATE SKIP LOCKED) locked ON true
              WHERE is_claimable AND CASE WHEN claim.keyed THEN r.key NOT IN (SELECT unnest(claim.passed_keys))
                                          ELSE locked.place IS NOT NULL END
              LIMIT least(t.cap, t.weight::bigint * _turns * _depth - t.served)) first) own
          LIMIT _count * _depth) found;

    -- Rows that the round does not reach go back to their places, so the scan stays before the first.
    _scan.top_at := (round.turns[1]).at;
    _scan.top_id := 0;
    claim.scan := _scan;
    claim.effort := claim.effort + cardinality(round.turns) - cardinality(coalesce(round.found_tenants, '{}'));
END $$;

CREATE FUNCTION pgwake.pick_in_order(_claim pgwake.claim_state) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _count integer := greatest(_claim.room, _claim.min_read);
    _scan scan_range := _claim.scan;
    _priority integer;
    _at timestamptz;
BEGIN
    -- The rows come in the order of the scan, and the aggregates keep it.
    IF _claim.keyed THEN
        SELECT array_agg(id), min(priority), (array_agg(scan_at))[count(*)] INTO _claim.candidates, _priority, _at
        FROM (SELECT * FROM claimable_rows(_claim.queue, _scan, _claim.now, _claim.poison_policy)
              WHERE key NOT IN (SELECT unnest(_claim.passed_keys)) LIMIT _count) found;
    ELSE
        SELECT array_agg(id), min(priority), max(scan_at), array_agg(place), sum(bytes), min(fitness)
        INTO _claim.candidates, _priority, _at, _claim.places, _claim.found_bytes, _claim.fitness
        FROM (SELECT level.* FROM priorities(_scan, _claim.now) p, LATERAL (
                  SELECT ctid AS place, id, priority, scan_at, octet_length(payload) AS bytes, fitness(work, _claim.lease_until) FROM work
                  WHERE lane = _scan.lane AND queue = _claim.queue AND priority = p.priority AND (scan_at, id) > (p.after_at, p.after_id)
                    AND scan_at <= _claim.now AND is_claimable(work, _claim.now, _claim.poison_policy)
                  ORDER BY scan_at, id LIMIT _count FOR UPDATE SKIP LOCKED) level
              LIMIT _count) found;
        IF _priority < _scan.top THEN
            -- The latest time may be that of a higher priority than the last row's.
            _at := (SELECT scan_at FROM work WHERE ctid = _claim.places[cardinality(_claim.places)]);
        END IF;
    END IF;
    _claim.is_scan_done := coalesce(cardinality(_claim.candidates), 0) < _count;
    IF _claim.candidates IS NOT NULL THEN
        _claim.scan := ROW(_scan.lane, _priority, _at, _claim.candidates[cardinality(_claim.candidates)],
                           _scan.resume, _scan.resume_at, _scan.resume_id);
    END IF;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.pick_lone(_claim pgwake.claim_state) RETURNS pgwake.claim_state
    LANGUAGE plpgsql
    AS $$
DECLARE
    _lane bigint := lane_of(_claim.queue, false);
    _now timestamptz := _claim.now;
    _found record;
BEGIN
    SELECT head.is_whole AND (head.place IS NULL OR lone.id IS NOT NULL) AS is_whole, head.next_at, lone.* INTO _found
    FROM (SELECT count(*) FILTER (WHERE free_at <= _now) <= 1 AND bool_or(is_early) IS NOT TRUE
                     -- The rows that were read are all that matter if they reach the future tasks of the lowest priority.
                     AND (count(*) < 64 OR min(priority) FILTER (WHERE scan_at > _now)
                              = (SELECT priority FROM work WHERE lane = _lane ORDER BY priority, scan_at DESC LIMIT 1)) AS is_whole,
                 min(place) FILTER (WHERE free_at <= _now) AS place, min(free_at) FILTER (WHERE free_at > _now) AS next_at
          FROM (SELECT ctid AS place, priority, scan_at, greatest(scan_at, lease_until) AS free_at, is_early(work, _now)
                FROM work WHERE lane = _lane AND queue = _claim.queue AND is_in_sight(work, _now)
                ORDER BY priority DESC, scan_at LIMIT 64) first_rows) head
    LEFT JOIN LATERAL (SELECT ctid AS place, id, priority, scan_at FROM work
                       WHERE ctid = head.place AND head.is_whole AND token IS NULL AND scan_at <= _now FOR UPDATE SKIP LOCKED) lone ON true;
    IF _found.is_whole THEN
        _claim.is_scan_done := true;
        _claim.next_at := least(_found.next_at, CASE WHEN _found.id IS NULL THEN 'infinity' ELSE _claim.lease_until END);
    END IF;
    IF _found.id IS NOT NULL THEN
        _claim.scan := ROW(_lane, _found.priority, _found.scan_at, _found.id, NULL, NULL, NULL);
        _claim.candidates := ARRAY[_found.id];
        _claim.places := ARRAY[_found.place];
        -- A claim's first task always fits.
        _claim.found_bytes := 0;
        _claim.fitness := 0;
    END IF;
    RETURN _claim;
END $$;

CREATE FUNCTION pgwake.poll(_queue text, _keyed boolean, _wanted integer, _ahead integer, _ahead_bytes bigint, _poison_policy text, _token bigint, _lease double precision, _worker text, _batch_count integer, _batch_bytes bigint, _with_stats boolean, _resume integer[], _resume_at timestamp with time zone[], _resume_id bigint[], _latest timestamp with time zone DEFAULT NULL::timestamp with time zone, _is_own boolean DEFAULT true, OUT reply pgwake.poll_reply) RETURNS pgwake.poll_reply
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := CASE WHEN _is_own THEN begin_own_transaction() END;
    _committing bigint := lock_id('committing', work_topic(_queue, _keyed));
    _claim claim_state;
    _range scan_range := ROW(lane_of(_queue, _keyed), NULL, NULL, NULL, _resume, _resume_at, _resume_id)::scan_range;
    _queue_has record;
    _allowance allowance;
    _is_serial boolean;
    _by_turn boolean;
    _picked record;
    _leases bigint[];
    _time timestamptz;
BEGIN
    _ignored := refuse_read_only();
    IF clock() > _latest THEN
        RETURN;
    END IF;
    SELECT _queue, _keyed, _token, _worker, _batch_count, _batch_bytes, _poison_policy, _ahead_bytes, _wanted, _wanted + _ahead,
           0, 0, false, false, false
    INTO _claim.queue, _claim.keyed, _claim.token, _claim.worker, _claim.batch_count, _claim.batch_bytes, _claim.poison_policy,
         _claim.ahead_bytes, _claim.wanted, _claim.room, _claim.bytes, _claim.effort, _claim.is_scan_done, _claim.is_cut_short,
         _claim.has_tenant_limits;

    -- Step 1: the queue's rules. A pause waits for this lock, so it must come before the snapshot that reads them.
    IF _claim.room > 0 THEN
        _ignored := pg_advisory_xact_lock_shared(lock_id('pause', _queue));
    END IF;
    -- Testing the `committing` lock takes it for an instant, so two claims can mistake each other for an enqueue that is
    -- committing. A second test makes that rare.
    _claim.contended := is_committing(_committing) AND is_committing(_committing);
    SELECT q.paused IS TRUE AS pause, num_nonnulls(q.tenant_concurrency, q.tenant_rate_count) > 0 AS tenant_defaults,
           num_nonnulls(q.concurrency, q.rate_count, q.tenant_concurrency, q.tenant_rate_count) > 0
               OR EXISTS (SELECT FROM limit_override WHERE queue = _queue) AS limits,
           -- Turns are sought from the end of their lane, because dead rows gather at its start.
           (SELECT true FROM turn WHERE lane = _range.lane | tenant_bit() ORDER BY priority, at DESC LIMIT 1) IS NOT NULL AS tenants
    INTO _queue_has FROM (SELECT) one LEFT JOIN queue q ON q.name = _queue;
    _is_serial := _claim.room > 0 AND NOT _queue_has.pause AND (_queue_has.limits OR _queue_has.tenants);
    -- The claims of a queue that has limits or tenants run one at a time.
    IF _is_serial THEN
        _ignored := pg_advisory_xact_lock(lock_id('claim', _queue));
    END IF;
    _claim.now := clock();
    _claim.lease_until := _claim.now + seconds(_lease);

    -- Step 2: how much the limits of the whole queue allow. Its scope is the NULL tenant.
    IF _queue_has.limits THEN
        -- A hold takes no lock, so this is read only now, or a claim that had to wait would miss a new one.
        _claim.has_tenant_limits := _queue_has.tenant_defaults
            OR EXISTS (SELECT FROM limit_override WHERE queue = _queue AND per_tenant = true);
        _allowance := (allowances(_queue, '{NULL}', _claim.room, _claim.now, _saves => _is_serial))[1];
        _claim.wanted := least(_claim.wanted, _allowance.free);
        _claim.room := greatest(_claim.wanted, least(_claim.room, _allowance.spare));
    END IF;

    -- Step 3: where the scan starts.
    _by_turn := _queue_has.tenants OR _claim.has_tenant_limits;
    _range.lane := _range.lane | CASE WHEN _by_turn THEN tenant_bit() ELSE 0 END;
    IF _queue_has.pause OR _allowance.free = 0 THEN
        _claim.room := 0;
        _claim.is_scan_done := true;
    ELSIF _by_turn AND _claim.room > 0 THEN
        PERFORM check_lease_watches(_range, _claim.now), enlist_unnamed_tenant(_queue, _range.lane, _claim.now);
    END IF;
    _time := clock_timestamp();
    IF _claim.room > 0 AND _wanted > 0 AND _resume IS NULL AND NOT (_keyed OR _is_serial) THEN
        _claim := pick_lone(_claim);
    END IF;
    IF NOT _claim.is_scan_done THEN
        _range := CASE WHEN _by_turn THEN next_turn_level(_range) ELSE start_scan(_range, _claim.now) END;
        _claim.scan := _range;
        _claim.is_scan_done := _range.top IS NULL;
    END IF;
    reply.seek_time := date_part('epoch', clock_timestamp() - _time);

    -- Step 4: rounds of picking candidates, admitting them and leasing them. Most claims need one.
    WHILE _claim.room > 0 LOOP
        IF _claim.is_scan_done THEN
            -- Only pick_lone has a candidate by now.
            EXIT WHEN _claim.candidates IS NULL;
        ELSIF _by_turn THEN
            _picked := pick_by_turn(_claim);
            _claim := _picked.claim;
            EXIT WHEN _claim.is_scan_done;
        ELSE
            _claim := pick_in_order(_claim);
        END IF;
        -- Usually no lease has lapsed and all of the tasks fit, so that admit_candidates need not look at each. A keyed
        -- round has no fitness, and is always admitted there.
        IF _claim.fitness >= 0 AND has_room_for(_claim, cardinality(_claim.places), _claim.found_bytes, _claim.fitness = 1) THEN
            _claim.bytes := _claim.bytes + _claim.found_bytes;
            _claim.ids := _claim.candidates;
            _claim.leases := _claim.candidates;
        ELSIF _claim.candidates IS NOT NULL THEN
            _claim := admit_candidates(_claim);
        END IF;
        IF _claim.leases IS NOT NULL THEN
            reply := lease_tasks(_claim, reply);
            _leases := _leases || _claim.leases;
        END IF;
        IF _by_turn THEN
            _claim := finish_turns(_claim, _picked.round, reply.ids, reply.tenants);
        END IF;
        EXIT WHEN _claim.is_scan_done;
        _claim := next_round(_claim);
    END LOOP;

    -- Step 5: recording the claim.
    IF _leases IS NOT NULL THEN
        _ignored := count_claims(_queue, _keyed, _claim.now, cardinality(reply.ids), reply.due_ats[cardinality(reply.ids)], CASE
            WHEN NOT (_keyed OR _by_turn) THEN ROW(-(_claim.scan).top, (_claim.scan).top_at, (_claim.scan).top_id)::scan_position END,
            _claim.lease_until);
        IF _queue_has.limits THEN
            PERFORM charge_limits(_queue, ARRAY[ROW(_allowance, _leases)::charge], _claim.now);
            IF _allowance.free = cardinality(_leases) THEN
                _allowance := (allowances(_queue, '{NULL}', 1, _claim.now, _saves => false))[1];
            END IF;
        END IF;
        -- The commit waits until a large reply has been read, so a frozen client would keep the claim lock for ever.
        IF _is_serial AND _is_own AND _claim.bytes + 100 * cardinality(reply.ids) > 16384 THEN
            _ignored := set_config('tcp_user_timeout', '5000', true);
        END IF;
        reply.start_order := nullif(reply.start_order, reply.ids);
        reply.poison_id := _claim.poison_id;
        reply.first_priority := _range.top;
        -- A scan that passed a candidate for which it had no room must not be resumed after that.
        IF _by_turn OR NOT _claim.is_cut_short THEN
            reply.last_at := (_claim.scan).top_at;
            reply.last_id := (_claim.scan).top_id;
            reply.last_priority := (_claim.scan).top;
        ELSE
            SELECT priority, due_at, id INTO reply.last_priority, reply.last_at, reply.last_id
            FROM work WHERE id = _leases[cardinality(_leases)];
        END IF;
    END IF;

    -- Step 6: when to poll again.
    IF _queue_has.pause OR _claim.next_at IS NOT NULL THEN
        -- A pause ends with a notification, and pick_lone has seen all that a hint would read.
        _claim.next_at := nullif(_claim.next_at, 'infinity');
    ELSIF _allowance.free = 0 THEN
        _claim.next_at := await_allowance(_allowance, _claim.now, _marks_anew => false);
        _claim.contended := _claim.next_at IS NULL;
        _claim.limited := true;
        reply.slack := CASE WHEN _allowance.cause = 'rate' THEN least(64 * _allowance.rate_period / _allowance.rate_count, 5) END;
    ELSIF _claim.must_repoll OR (_claim.is_cut_short AND NOT _by_turn) THEN
        _claim.ready := 1;
    ELSIF _range.top IS NOT NULL OR _by_turn THEN
        _claim := CASE WHEN _by_turn THEN hint_by_turn(_claim, _range) ELSE hint_in_order(_claim, _range, _claim.scan) END;
    END IF;
    reply.ready := least(coalesce(_claim.ready, 0), _allowance.free);
    reply.contended := _claim.contended IS TRUE;
    reply.limited := _claim.limited IS TRUE;
    reply.deaths := nullif(_claim.deaths, '{}');
    IF _with_stats AND _leases IS NOT NULL THEN
        -- A claim that has emptied a plain queue knows its backlog, and counting would delay every first pickup.
        SELECT * INTO reply.backlog, reply.backlog_age, reply.add_rate, reply.dispatch_rate
        FROM queue_stats(_queue, _keyed, _is_drained => reply.ready = 0 AND NOT (_keyed OR _is_serial OR reply.contended));
    END IF;
    _time := clock();
    reply.claimed_at := _claim.now;
    reply.run_time := date_part('epoch', _time - _claim.now);
    reply.next_in := date_part('epoch', _claim.next_at - _time);

    -- A crash may forget a plain claim: its token is then worthless, and the task runs again. A key's claim must last,
    -- or the key could have two holders, and so must one that reports a death or may count against a limit.
    IF _is_own AND reply.deaths IS NULL AND (_leases IS NULL OR NOT (_keyed OR _queue_has.limits)) THEN
        _ignored := set_config('synchronous_commit', 'off', true);
    END IF;
END $$;

CREATE FUNCTION pgwake.priorities(_range pgwake.scan_range, _free_by timestamp with time zone) RETURNS TABLE(priority integer, after_at timestamp with time zone, after_id bigint)
    LANGUAGE sql STABLE
    AS $$
    WITH RECURSIVE level (priority, after_at, after_id) AS (
        SELECT _range.top, _range.top_at, _range.top_id
        UNION ALL
        SELECT below.* FROM level, LATERAL (
            (SELECT w.priority::integer, w.scan_at, 0::bigint FROM work w
             WHERE w.lane = _range.lane AND w.priority < level.priority AND w.priority > gap_floor(_range, level.priority)
               AND (w.lease_until > _free_by AND w.scan_at <= _free_by) IS NOT TRUE
             ORDER BY w.priority DESC, w.scan_at LIMIT 1)
            UNION ALL
            SELECT _range.resume[i], _range.resume_at[i], _range.resume_id[i]
            FROM (SELECT resume_below(_range, level.priority)) r (i) WHERE i > 0
            LIMIT 1) below
    )
    SELECT * FROM level
$$;

CREATE FUNCTION pgwake.queue_contents(_queues text[], _keyed boolean[]) RETURNS TABLE(has_own_kind boolean, has_other_kind boolean, paused boolean, has_stuck_followers boolean)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY
    WITH stuck AS MATERIALIZED (SELECT unnest(stuck_followers()) AS id)
    SELECT bool_or(found.is_work AND k.keyed = q.keyed) IS TRUE, bool_or(found.is_work AND k.keyed <> q.keyed) IS TRUE,
           EXISTS (SELECT FROM queue s WHERE s.name = q.name AND s.paused), bool_or(NOT found.is_work AND k.keyed = q.keyed) IS TRUE
    FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n)
    CROSS JOIN (VALUES (false), (true)) k (keyed) CROSS JOIN lanes(q.name, k.keyed) l
    LEFT JOIN LATERAL (
        (SELECT true FROM work WHERE lane = l.lane AND queue = q.name AND (scan_at < 'infinity' OR id NOT IN (TABLE stuck))
         ORDER BY priority DESC, scan_at LIMIT 1)
        UNION ALL
        (SELECT false FROM work WHERE lane = l.lane AND queue = q.name ORDER BY priority DESC, scan_at LIMIT 1)
        LIMIT 1) found (is_work) ON true
    GROUP BY q.n, q.name ORDER BY q.n;
END $$;

CREATE FUNCTION pgwake.queue_held_back(_queue text) RETURNS SETOF pgwake.hindrance
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT h.* FROM (SELECT array_agg(DISTINCT coalesce(tenant, '')) AS tenants FROM tenant_lanes(ARRAY[_queue]) l, LATERAL (
        SELECT r.tenant FROM (VALUES (l.lane), (l.lane & ~tenant_bit())) kinds (lane),
             start_scan(whole_lane(kinds.lane), statement_clock()) s,
             LATERAL (SELECT tenant FROM claimable_rows(_queue, s, statement_clock(), 'any') LIMIT 100) r
        UNION ALL (SELECT tenant FROM turn WHERE ~lane = ~l.lane AND tenant >= '' AND is_blocked LIMIT 100)) ready
        WHERE EXISTS (SELECT FROM queue WHERE name = _queue) OR EXISTS (SELECT FROM limit_override WHERE queue = _queue)) t,
    held_back(_queue, NULL::text || tenants) h WHERE tenants IS NOT NULL
$$;

CREATE FUNCTION pgwake.queue_overview(_queues text[], _shared boolean, _parts text[] DEFAULT '{old,new,future,dead}'::text[]) RETURNS TABLE(name text, backlog bigint, backlog_age double precision, add_rate double precision, dispatch_rate double precision, running bigint, scheduled bigint, dead bigint, paused boolean, is_exact boolean, is_held boolean, is_unserved boolean)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := clock();
    _names text[] := coalesce(_queues, known_queues());
BEGIN
    RETURN QUERY
    WITH figures AS (
        SELECT * FROM count_parts(_names, '{false, true}', _parts, _now, 900, _shared)
        UNION ALL SELECT queue, keyed, 'running', 1, 0, NULL, true FROM running_tasks(_names, _now)
        UNION ALL SELECT queue, keyed, 'claimed', tasks, 0, NULL, true FROM recent_claims(_now)
        UNION ALL SELECT queue, keyed, 'new and claimed', recent, 0, NULL, true FROM recent_claims(_now)
        UNION ALL SELECT unnest(_names), false, 'wanted', 0, 0, NULL, true
    )
    SELECT readable(queue) COLLATE "default", coalesce(sum(waiting) FILTER (WHERE is_ready), 0)::bigint,
           coalesce(date_part('epoch', _now - min(oldest) FILTER (WHERE is_ready)), 0),
           coalesce(sum(waiting + blocked) FILTER (WHERE part IN ('new', 'new and claimed')), 0)::float8 / 30,
           coalesce(sum(waiting) FILTER (WHERE part = 'claimed'), 0)::float8 / 30, count(*) FILTER (WHERE part = 'running'),
           sum(blocked + CASE WHEN part = 'future' THEN waiting ELSE 0 END)::bigint,
           coalesce(sum(waiting) FILTER (WHERE part = 'dead'), 0)::bigint,
           (SELECT q.paused FROM queue q WHERE q.name = figures.queue) IS TRUE, bool_and(is_exact),
           (SELECT held_until > _now FROM limit_override o WHERE o.queue = figures.queue AND per_tenant = false AND tenant = '') IS TRUE,
           -- A kind is unserved if it has a backlog, and neither a consumer nor a running task.
           (array_agg(keyed) FILTER (WHERE is_ready AND waiting > 0 AND (queue, keyed) NOT IN (SELECT * FROM served_queues(_now)))
               <@ coalesce(array_agg(keyed) FILTER (WHERE part = 'running'), '{}')) IS FALSE
    FROM figures, LATERAL (SELECT part IN ('old', 'new') AS is_ready) r
    GROUP BY queue HAVING bool_or(part = 'wanted') ORDER BY queue;
END $$;

CREATE TABLE pgwake.queue (
    name text NOT NULL COLLATE pg_catalog."C",
    paused boolean DEFAULT false NOT NULL,
    keep_dead double precision,
    concurrency integer,
    rate_count integer,
    rate_period double precision,
    tenant_concurrency integer,
    tenant_rate_count integer,
    tenant_rate_period double precision
);

CREATE FUNCTION pgwake.queue_settings(_queue text) RETURNS pgwake.queue
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    RETURN (SELECT queue.*::pgwake.queue AS queue FROM pgwake.queue WHERE (queue.name = queue_settings._queue));

CREATE FUNCTION pgwake.queue_stats(_queue text, _keyed boolean, _is_drained boolean DEFAULT false, OUT backlog bigint, OUT backlog_age double precision, OUT add_rate double precision, OUT dispatch_rate double precision) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    backlog := 0;
    backlog_age := 0;
    add_rate := 0;
    IF NOT _is_drained THEN
        -- The sample is small, because claims ask for these figures.
        SELECT coalesce(sum(waiting), 0), coalesce(date_part('epoch', _now - min(oldest)), 0),
               coalesce(sum(waiting + blocked) FILTER (WHERE part = 'new'), 0)
        INTO backlog, backlog_age, add_rate FROM count_parts(ARRAY[_queue], ARRAY[_keyed], '{old, new}', _now, 300, false);
    END IF;
    SELECT (add_rate + coalesce(sum(recent), 0)) / 30, coalesce(sum(tasks), 0)::float8 / 30 INTO add_rate, dispatch_rate
    FROM recent_claims(_now) WHERE queue = _queue AND keyed = _keyed;
END $$;

CREATE FUNCTION pgwake.rate_use(_slices pgwake.rate_slice[], _count integer, _period double precision, _now timestamp with time zone, OUT used bigint, OUT until timestamp with time zone) RETURNS record
    LANGUAGE plpgsql IMMUTABLE STRICT
    AS $$
BEGIN
    used := 0;
    FOR _index IN REVERSE cardinality(_slices)..1 LOOP
        EXIT WHEN (_slices[_index]).last_start <= _now - rate_window(_period);
        used := used + (_slices[_index]).starts;
        IF used >= _count THEN
            until := (_slices[_index]).last_start + rate_window(_period);
            RETURN;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.rate_window(_period double precision) RETURNS interval
    LANGUAGE sql IMMUTABLE
    RETURN pgwake.seconds((_period + LEAST((_period * (0.03)::double precision), (1)::double precision)));

CREATE FUNCTION pgwake.read_groups(_ids bigint[]) RETURNS TABLE(info pgwake.groups, has_waiting_members boolean, is_stuck boolean)
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    WITH stuck AS MATERIALIZED (SELECT (SELECT member_of FROM group_follower WHERE task_id = id), count(*)
                                FROM unnest(stuck_followers()) id GROUP BY 1)
    SELECT g, waits, (waits AND closed_at IS NOT NULL AND (id, unfinished) IN (TABLE stuck)) IS TRUE
    FROM groups g, LATERAL (SELECT EXISTS (SELECT FROM waiting_groups(ARRAY[g.id])) AS waits OFFSET 0) w WHERE id = ANY (_ids)
$$;

CREATE FUNCTION pgwake.read_part(_queue text, _keyed boolean, _part text, _priorities smallint[], _now timestamp with time zone, _each integer, _rows bigint) RETURNS TABLE(waiting bigint, blocked bigint, oldest timestamp with time zone, is_whole boolean)
    LANGUAGE sql STABLE
    AS $$
    SELECT count(*) FILTER (WHERE NOT is_blocked), count(*) FILTER (WHERE is_blocked), min(due_at) FILTER (WHERE NOT is_blocked),
           count(*) < least(_each, _rows) AND cardinality(_priorities) < many_priorities()
    FROM (SELECT r.* FROM unnest(_priorities) p (priority), lanes(_queue, _keyed) l, LATERAL (
              SELECT due_at, is_blocked FROM (
                  SELECT * FROM work WHERE _part <> 'dead' AND lane = l.lane AND queue = _queue AND priority = p.priority
                    AND scan_at > part_start(_part, _now)
                    AND scan_at <= part_start(CASE _part WHEN 'old' THEN 'new' WHEN 'new' THEN 'future' END, _now)
                    AND (lease_until > _now) IS NOT TRUE ORDER BY scan_at) w, is_behind_retry(w.queue, w.key, w.scan_at, _now)
              UNION ALL
              (SELECT NULL, false FROM finished
               WHERE _part = 'dead' AND l.lane & tenant_bit() = 0 AND queue = _queue AND state = 'dead' ORDER BY finished_at)
              LIMIT _each) r
          WHERE _rows IS NULL OR cardinality(_priorities) < many_priorities() LIMIT _rows) head
$$;

CREATE FUNCTION pgwake.receipt_problem(_id bigint, _token bigint) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN ((_id IS NULL) OR (_token IS NULL)) THEN 'id and token must not be NULL'::text ELSE NULL::text END;

CREATE FUNCTION pgwake.recent_claims(_now timestamp with time zone) RETURNS TABLE(queue text, keyed boolean, tasks bigint, recent bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT queue, keyed, tasks, CASE WHEN newest_due > _now - interval '30 seconds' THEN tasks ELSE 0 END FROM dispatch
    WHERE second = ANY (ARRAY(SELECT floor(date_part('epoch', _now))::bigint - generate_series(0, 29)))
$$;

CREATE FUNCTION pgwake.recheck_cycles(_changes pgwake.group_change[]) RETURNS void
    LANGUAGE sql STRICT
    AS $$
    INSERT INTO group_graph AS g (version) VALUES (1) ON CONFLICT (id) DO UPDATE SET version = g.version + 1;
    SELECT count(check_cycle(group_id, waits_for)) FROM unnest(_changes)
    WHERE graph_version <> (SELECT version - 1 FROM group_graph WHERE id)
$$;

CREATE FUNCTION pgwake.record_failures(_ids bigint[], _errors text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.record_jobs(_run bigint, _numbers bigint[], _tasks bigint[], _errors bytea[], _stamps bytea[], _stdouts bytea[], _stderrs bytea[], _outputs bigint[], _parts integer[], _shown_on bigint[], _shown_until bigint[], _files bytea[], _editors bigint[]) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    PERFORM FROM run WHERE id = _run FOR UPDATE;
    INSERT INTO run_file AS f
    SELECT _run, name, CASE WHEN count(editor) = count(*) AND min(editor) = max(editor) THEN min(editor) END
    FROM unnest(_files, _editors) u (name, editor) WHERE EXISTS (SELECT FROM run WHERE id = _run) GROUP BY name
    ON CONFLICT (run, name) DO UPDATE SET editor = NULL WHERE f.editor <> excluded.editor;
    WITH recorded AS (
        UPDATE run_input i
        SET state = CASE WHEN j.error IS NULL THEN 'done' ELSE 'failed' END, finished_at = _now, spent_at = NULL,
            task_id = CASE WHEN j.error IS NOT NULL THEN j.task END, error = j.error, stamp = j.stamp,
            stdout = j.stdout, stderr = j.stderr, output = j.output, parts = j.parts,
            shown_on = j.shown_on, shown_until = j.shown_until
        FROM (SELECT u.*, old.place, old.output AS old_output
              FROM unnest(_numbers, _tasks, _errors, _stamps, _stdouts, _stderrs, _outputs, _parts, _shown_on, _shown_until)
                  u (number, task, error, stamp, stdout, stderr, output, parts, shown_on, shown_until),
                  LATERAL (SELECT ctid AS place, output FROM run_input WHERE run = _run AND number = u.number OFFSET 0) old
              OFFSET 0) j
        WHERE i.ctid = j.place AND i.state <> 'done' AND (j.error IS NULL OR i.task_id = j.task)
        RETURNING nullif(j.old_output, j.output) AS replaced
    )
    DELETE FROM run_output WHERE run = _run AND id = ANY (ARRAY(SELECT replaced FROM recorded WHERE replaced IS NOT NULL));
END $$;

CREATE FUNCTION pgwake.record_progress(_ids bigint[], _tokens bigint[], _counts bigint[], _notes bytea[]) RETURNS bigint[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _locked bigint[] := lock_tasks(_ids, false);
BEGIN
    UPDATE work w SET trail = coalesce(w.trail, '{}') || jsonb_build_object('progress_count', r.count, 'progress_note', storable(r.note))
    FROM (SELECT (SELECT ctid FROM work WHERE id = c.id AND token = c.token) AS place, count, note
          FROM unnest(_ids, _tokens, _counts, _notes) c (id, token, count, note)
          WHERE (c.id IN (SELECT unnest(_locked))) IS TRUE OFFSET 0) r
    WHERE w.ctid = r.place;
    RETURN ARRAY(SELECT c.id FROM unnest(_ids, _tokens) c (id, token), held_lease(c.id, c.token)
                 WHERE c.id NOT IN (SELECT unnest(_locked)));
END $$;

CREATE FUNCTION pgwake.recover_lapsed(INOUT claim pgwake.claim_state, _candidates bigint[], OUT usable integer) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    _task record;
    _ended integer := 0;
    _ids bigint[];
BEGIN
    usable := cardinality(_candidates);
    FOR _task IN
        SELECT c.n, w.* FROM unnest(_candidates) WITH ORDINALITY c (id, n), LATERAL (
            SELECT id, attempt >= max_attempts OR is_replaced(successor_of(trail)) AS will_end,
                   is_poison_candidate(work) AND claim.poison_policy = 'one' AS is_poison,
                   NOT is_poison_candidate(work) AND can_prefetch(work, claim.lease_until) AS can_prefetch
            FROM work WHERE id = c.id AND token IS NOT NULL OFFSET 0) w
        ORDER BY c.n
    LOOP
        IF _task.will_end THEN
            _ended := _ended + 1;
        -- Settling makes a poison candidate an ordinary task, so it is taken only as a claim's first, which always fits.
        ELSIF _task.n - _ended > (CASE WHEN _task.can_prefetch THEN claim.room ELSE claim.wanted END)
              OR (_task.is_poison AND (_task.n - _ended > 1 OR claim.bytes > 0)) THEN
            usable := _task.n - 1;
            EXIT;
        ELSIF _task.is_poison THEN
            claim.poison_id := _task.id;
            usable := _task.n;
        END IF;
        _ids := _ids || _task.id;
        EXIT WHEN claim.poison_id IS NOT NULL;
    END LOOP;
    IF _ids IS NOT NULL THEN
        claim.must_repoll := settle_lapsed(_ids) && '{retry, dead, replaced}' OR claim.must_repoll;
        claim.deaths := claim.deaths || deaths_among(_ids);
        claim.effort := claim.effort + _ended;
        -- Settling has deleted the rows of these keys, which the round still holds.
        PERFORM insert_key_rows(claim.queue, claim.keys);
    END IF;
END $$;

CREATE FUNCTION pgwake.refuse_ended_session() RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'another process has taken over the run or forgotten it, as this one seemed dead' USING ERRCODE = 'PW002';
END $$;

CREATE FUNCTION pgwake.refuse_group(_id bigint, _problem text) RETURNS void
    LANGUAGE sql
    RETURN pgwake.refuse(format('group %s %s'::text, _id, _problem), 'PW002'::text);

CREATE FUNCTION pgwake.refuse_lost_claim(_id bigint) RETURNS void
    LANGUAGE sql
    RETURN pgwake.refuse(format('claim %s was settled, cancelled or claimed again'::text, _id), 'PW001'::text);

CREATE FUNCTION pgwake.refuse_read_only() RETURNS void
    LANGUAGE sql
    RETURN pgwake.refuse(CASE WHEN (current_setting('transaction_read_only'::text) = 'on'::text) THEN 'the server is read-only'::text ELSE NULL::text END, '25006'::text);

CREATE FUNCTION pgwake.release(id bigint, token bigint, delay interval DEFAULT NULL::interval) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
BEGIN
    PERFORM refuse(coalesce(receipt_problem(id, token), delay_problem('delay', delay)));
    PERFORM settle_or_refuse(id, token, 'release', date_part('epoch', delay), NULL);
END $$;

CREATE FUNCTION pgwake.release_followers(_id bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET lock_timeout TO '250ms'
    AS $$
DECLARE
    _group record;
    _due bigint[];
    _locked bigint[];
    _taken record;
BEGIN
    IF NOT EXISTS (SELECT FROM group_follower WHERE group_id = _id) THEN
        RETURN true;
    END IF;
    SELECT succeeded, cancelled_at IS NOT NULL OR cancelled + expired + purged > 0 AS is_lost INTO _group FROM groups WHERE id = _id;
    _due := ARRAY(SELECT task_id FROM group_follower WHERE group_id = _id AND (_group.succeeded OR _group.is_lost OR NOT require_success)
                  ORDER BY task_id);
    BEGIN
        _locked := lock_tasks(_due, _waits => true);
    EXCEPTION WHEN lock_not_available THEN
        _locked := lock_tasks(_due, _waits => false);
    END;
    WITH taken AS (DELETE FROM group_follower WHERE task_id = ANY (_locked)
                   RETURNING task_id, require_success AND NOT _group.succeeded AS fails)
    SELECT array_agg(task_id) FILTER (WHERE fails) AS cancelled, array_agg(task_id ORDER BY task_id) FILTER (WHERE NOT fails) AS released
    INTO _taken FROM taken;
    PERFORM end_tasks(_taken.cancelled, 'cancelled', format('group %s did not succeed', _id)) WHERE _taken.cancelled IS NOT NULL;
    PERFORM requeue_tasks(_taken.released, NULL) WHERE _taken.released IS NOT NULL;
    INSERT INTO group_former_follower SELECT _id, unnest(_taken.released || _taken.cancelled) ON CONFLICT DO NOTHING;
    RETURN NOT EXISTS (SELECT FROM group_follower WHERE task_id = ANY (_due));
END $$;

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

CREATE FUNCTION pgwake.remove_heartbeat(_id bigint) RETURNS void
    LANGUAGE sql
    SET lock_timeout TO '2s'
    BEGIN ATOMIC
 DELETE FROM pgwake.heartbeat
   WHERE (heartbeat.id = remove_heartbeat._id);
END;

CREATE FUNCTION pgwake.renew_leases(_ids bigint[], _tokens bigint[], _seconds double precision[]) RETURNS text[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _locked bigint[] := lock_tasks(ARRAY(SELECT id FROM unnest(_ids, _seconds) c (id, span) WHERE span IS NOT NULL), false);
    _now timestamptz := clock();
    _outcomes text[];
BEGIN
    WITH lease AS MATERIALIZED (
        SELECT c.n, l.members, greatest(l.lease_until, _now + seconds(c.span)) AS until,
               CASE WHEN l.members IS NULL OR l.slot = 'lost' THEN 'lost'
                    WHEN c.span IS NOT NULL AND c.id IN (SELECT unnest(_locked)) THEN 'done' ELSE 'locked' END AS outcome
        FROM unnest(_ids, _tokens, _seconds) WITH ORDINALITY c (id, token, span, n) LEFT JOIN held_lease(c.id, c.token) l ON true
    ), renewed AS (
        UPDATE work w SET lease_until = m.until, scan_at = m.until
        FROM (SELECT (SELECT ctid FROM work WHERE id = member) AS place, until
              FROM lease, unnest(members) member WHERE outcome = 'done' OFFSET 0) m
        WHERE w.ctid = m.place
    )
    SELECT array_agg(outcome ORDER BY n) INTO _outcomes FROM lease;
    RETURN _outcomes;
END $$;

CREATE TABLE pgwake.key_lease (
    queue text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    members bigint[],
    revoked_id bigint,
    revoked_token bigint,
    revoked_until timestamp with time zone
)
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='10000');

CREATE FUNCTION pgwake.reopen_revoked_keys(_ids bigint[], _tokens bigint[]) RETURNS void
    LANGUAGE sql
    BEGIN ATOMIC
 WITH reopened AS (
          DELETE FROM pgwake.key_lease
           WHERE (key_lease.ctid = ANY (ARRAY( SELECT k.ctid
                    FROM UNNEST(reopen_revoked_keys._ids, reopen_revoked_keys._tokens) c(id, token),
                     LATERAL ( SELECT key_lease_1.ctid
                            FROM pgwake.key_lease key_lease_1
                           WHERE ((key_lease_1.revoked_id = c.id) AND (key_lease_1.revoked_token = c.token))
                          FOR UPDATE OF key_lease_1 SKIP LOCKED) k)))
           RETURNING key_lease.queue,
             key_lease.key
         )
  SELECT pgwake.advance_keys(array_agg(reopened.queue), array_agg(reopened.key)) AS advance_keys
    FROM reopened;
END;

CREATE FUNCTION pgwake.repair_tasks(_step bigint, _action text, _ids bigint[], _filter pgwake.task_filter, _waits boolean, OUT changed bigint, OUT refusals text[], OUT running bigint[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _chosen bigint[];
BEGIN
    INSERT INTO repair_step VALUES (_step, 0, clock()) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM FROM finished WHERE _action = 'retry' AND id = ANY (_ids) ORDER BY id FOR UPDATE;
        _chosen := lock_tasks(_ids, _waits) || ARRAY(SELECT id FROM finished WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED);
        _chosen := ARRAY(SELECT id FROM stored_task t WHERE id = ANY (_chosen) AND matches(t, _filter) IS TRUE);
        IF _action = 'retry' THEN
            refusals := ARRAY(SELECT format('task %s: %s', task_id, refusal) FROM revive_tasks(_chosen) WHERE refusal IS NOT NULL);
        END IF;
        changed := CASE _action
            WHEN 'retry' THEN cardinality(_chosen) - cardinality(refusals)
            WHEN 'cancel' THEN remove_tasks(_chosen, _filter.states, 'cancelled', _waits)
            WHEN 'purge' THEN erase_tasks(_chosen, _filter.states)
            WHEN 'run' THEN (SELECT count(*) FILTER (WHERE reschedule_task(id, 0, NULL, NULL) = 'done') FROM unnest(_chosen) id) END;
        UPDATE repair_step SET tasks = changed WHERE id = _step;
    END IF;
    changed := (SELECT tasks FROM repair_step WHERE id = _step);
    running := ARRAY(SELECT id FROM work WHERE _action = 'purge' AND id = ANY (_ids) AND lease_until > statement_clock());
END $$;

CREATE FUNCTION pgwake.replace_task(_task pgwake.new_task) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _holder record;
    _target record;
    _due_at timestamptz;
BEGIN
    SELECT id, trail, lease_until > clock() AS is_running,
           CASE WHEN key IS NOT NULL THEN 'keyed message' WHEN group_id IS NOT NULL THEN 'group member'
                WHEN options ? 'after_group' THEN 'group follower' END AS kind
    INTO STRICT _holder FROM work WHERE id = (
        SELECT id FROM dedup
        WHERE queue = _task.queue AND dedup_key = _task.options ->> 'dedup_key' AND scope = dedup_scope(_task.tenant, _task.job));
    PERFORM refuse('the dedup key belongs to ' || _holder.kind || ' ' || _holder.id || ', which cannot be replaced');

    -- The task to update is the successor, or else the holder.
    SELECT id, scan_at, created_at, trail INTO _target FROM work WHERE id = coalesce(
        (SELECT id FROM work WHERE id = successor_of(_holder.trail) FOR UPDATE),
        CASE WHEN _holder.is_running IS NOT TRUE THEN _holder.id END);
    IF NOT FOUND THEN
        _task.notifies := false;
        PERFORM insert_tasks(ARRAY[_task], _holds => true);
        UPDATE work SET trail = coalesce(trail, '{}') || jsonb_build_object('successor', _task.id) WHERE id = _holder.id;
        RETURN _task.id;
    END IF;

    _due_at := least(_task.due_at, _target.created_at + bounded((_task.options ->> 'max_delay')::float8));
    -- The new payload starts from the top, and `origin` gives its steps keys that the old payload's did not have.
    PERFORM forget_steps(_target.id) WHERE _target.trail ? 'steps';
    UPDATE work
    SET payload = _task.payload, priority = _task.priority, max_attempts = _task.max_attempts, start_by = _task.start_by,
        options = _task.options, attempt = 0, due_at = _due_at, is_timer = _due_at > clock(),
        trail = jsonb_strip_nulls(jsonb_build_object('origin', _task.id, 'death_tasks', trail -> 'death_tasks'))
    WHERE id = _target.id;
    -- This also ends a lease that has run out, whose holder could otherwise ack the new payload. A consumer that sleeps
    -- until the old time finds the new one then, so a task that is only put off needs no notification.
    PERFORM requeue_tasks(ARRAY[_target.id], ARRAY[_due_at],
                          _notifies => _task.notifies AND (_due_at < _target.scan_at OR _target.scan_at <= clock()))
    WHERE _target.scan_at < 'infinity';
    RETURN _target.id;
END $$;

CREATE FUNCTION pgwake.requeue_inputs(_session bigint, _after bigint, _until bigint, _max_attempts integer, _overrides_operator boolean) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _locked record := lock_run(_session);
    _run run := _locked._run;
    _list bigint := list_of(_run, _locked._own);
    _found record;
    _ids bigint[];
BEGIN
    SELECT count(*) FILTER (WHERE has_task OR needs_task) AS unfinished,
           array_agg(number ORDER BY number) FILTER (WHERE needs_task) AS numbers,
           array_agg(input ORDER BY number) FILTER (WHERE needs_task) AS inputs,
           array_agg(task_id ORDER BY number) FILTER (WHERE needs_task) AS old_tasks
    INTO _found
    FROM (SELECT number, input, task_id, coalesce(task_state(task_id), 'gone') AS task FROM run_input
          WHERE run = _run.id AND number > _after AND number <= _until AND state = 'pending'
            AND (list = _list OR (_list <> _run.list AND is_on_list(_list, digest, occurrence))) OFFSET 0) i,
         LATERAL (SELECT task IN ('scheduled', 'ready', 'running') AS has_task) h,
         LATERAL (SELECT NOT has_task AND input IS NOT NULL AND (task_id IS NULL OR task = 'dead' OR _overrides_operator) AS needs_task) n;
    _ids := enqueue_inputs(_run, _found.numbers, _found.inputs, _max_attempts, _found.old_tasks);
    PERFORM delete_input_tasks(array_remove(_found.old_tasks, NULL));
    UPDATE run_input i SET task_id = n.id
    FROM (SELECT id, (SELECT ctid FROM run_input WHERE run = _run.id AND number = u.number) AS place
          FROM unnest(_found.numbers, _ids) u (number, id) OFFSET 0) n
    WHERE i.ctid = n.place;
    RETURN _found.unfinished;
END $$;

CREATE FUNCTION pgwake.requeue_tasks(_ids bigint[], _due_ats timestamp with time zone[], _refunds boolean DEFAULT false, _notifies boolean DEFAULT true, _keeps_turn boolean DEFAULT false) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    _now timestamptz := clock();
    _ignored record;
BEGIN
    WITH given AS MATERIALIZED (
        SELECT w.*, CASE WHEN key IS NOT NULL THEN nextval('task_id') END AS next_id
        FROM unnest(_ids, _due_ats) g (id, due_at), LATERAL (
            SELECT ctid AS place, key, slot, token IS NOT NULL AS was_leased, g.due_at IS NULL AND scan_at < 'infinity' AS keeps_place,
                   greatest(coalesce(g.due_at, CASE WHEN token IS NULL AND is_timer THEN due_at ELSE least(due_at, _now) END),
                            CASE WHEN scan_at = 'infinity' THEN _now END,
                            CASE WHEN is_replacement(options) THEN busy_until(queue, tenant, job, options) END) AS due_at
            FROM work WHERE id = g.id OFFSET 0) w
    ), moved AS (
        UPDATE work w
        SET token = NULL, lease_until = NULL, started_at = NULL, worker = NULL, slot = NULL,
            attempt = attempt - (_refunds AND was_leased)::integer, needs_finish = needs_finish OR NOT _refunds,
            lane = lane & ~parked_bit(), scan_at = g.due_at, due_at = g.due_at, is_timer = g.due_at > _now,
            -- A message that has had an attempt comes first in its key. Any other joins its key anew at its new time,
            -- unless it is in line and stays there.
            order_at = CASE WHEN w.key IS NULL THEN NULL WHEN was_leased OR order_id < 0 THEN in_line()
                            WHEN keeps_place THEN order_at WHEN g.due_at > _now THEN g.due_at ELSE in_line() END,
            order_id = CASE WHEN order_id < 0 THEN order_id WHEN was_leased THEN handed_back(next_id)
                            WHEN keeps_place OR (order_at = in_line() AND g.due_at <= _now) THEN order_id ELSE next_id END
        FROM given g WHERE w.ctid = g.place
        RETURNING w.id, w.queue, w.key, w.tenant, g.slot
    )
    SELECT count(notify(work_topic(queue, false))) FILTER (WHERE _notifies AND key IS NULL) AS notified,
           count(unblock_turns(queue, coalesce(tenant, ''))) FILTER (WHERE slot = 'awaited') AS slots,
           -- A resumed scan has passed the front of the line, so a turn there comes on top of the usual one.
           ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL)) AS turns,
           ask_for_turns(array_agg(id) FILTER (WHERE tenant IS NOT NULL AND _keeps_turn), '-infinity') AS kept_turns,
           advance_keys(array_agg(queue) FILTER (WHERE key IS NOT NULL), array_agg(key) FILTER (WHERE key IS NOT NULL))
    INTO _ignored FROM moved;
END $$;

CREATE FUNCTION pgwake.reschedule_steps(_id bigint, _due_at timestamp with time zone) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
DECLARE
    _reason text := suspended_for(_id);
BEGIN
    IF _reason = 'sleep' THEN
        PERFORM move_deadline(_id, _due_at);
    ELSIF _reason IS NOT NULL AND (SELECT due_at FROM work WHERE id = _id) > clock() THEN
        PERFORM refuse(format('the task waits for a %s, so its time cannot be changed', _reason));
    END IF;
END $$;

CREATE FUNCTION pgwake.reschedule_task(_id bigint, _delay double precision, _run_at timestamp with time zone, _priority smallint) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _now timestamptz := clock();
    _due_at timestamptz := CASE WHEN num_nonnulls(_delay, _run_at) > 0 THEN greatest(_now, _now + seconds(_delay), _run_at) END;
    _task record;
BEGIN
    IF lock_tasks(ARRAY[_id], false) = '{}' THEN
        RETURN locked_or_lost(_id);
    END IF;
    -- A lease that ran out is taken back first, or its holder's renewal would undo the new time. After the last attempt
    -- there is nothing to reschedule, and the death is left to a claim, which reports it.
    PERFORM settle_lapsed(ARRAY[id]) FROM work WHERE id = _id AND lease_until <= _now AND attempt < max_attempts;
    UPDATE work SET priority = coalesce(_priority, priority) WHERE id = _id AND token IS NULL
    RETURNING scan_at = 'infinity' AS is_held, is_due(work, _now) INTO _task;
    IF NOT FOUND THEN
        RETURN 'lost';
    ELSIF _task.is_held THEN
        -- The task goes on waiting for its group or its predecessor, and the new time applies after that.
        UPDATE work SET due_at = _due_at, is_timer = _due_at > _now WHERE id = _id AND _due_at IS NOT NULL;
    ELSE
        PERFORM reschedule_steps(_id, _due_at);
        -- A task that is due already keeps its place when it is made due now.
        PERFORM requeue_tasks(ARRAY[_id], ARRAY[CASE WHEN _due_at > _now OR NOT _task.is_due THEN _due_at END]);
    END IF;
    RETURN 'done';
END $$;

CREATE FUNCTION pgwake.resolve(name text, value bytea, autocommit boolean DEFAULT false) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    -- A name that an open transaction has resolved must not tie up one of the library's connections.
    _ignored text := CASE WHEN autocommit THEN begin_own_transaction() || set_config('lock_timeout', '50ms', true) END;
    _now timestamptz := clock();
    _expires_at timestamptz := (SELECT expires_at FROM promise p WHERE p.name = resolve.name);
BEGIN
    _ignored := refuse(coalesce(name_problem('a promise''s name', coalesce(name, '')), CASE
        WHEN starts_with(name, 'pgwake:') THEN 'a promise''s name must not start with pgwake:, which is reserved'
        WHEN value IS NULL THEN 'a promise''s value must not be NULL'
        WHEN octet_length(value) > 1048576 THEN 'a promise''s value must be at most 1048576 bytes long' END));
    IF _expires_at > _now THEN
        RETURN false;
    ELSIF _expires_at IS NOT NULL THEN
        DELETE FROM promise p WHERE p.name = resolve.name AND (expires_at <= _now) IS TRUE;
    END IF;
    INSERT INTO promise (name, value, resolved_at, expires_at, upkeep_at)
    VALUES (resolve.name, resolve.value, _now, _now + interval '168 hours', '-infinity') ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.resolve(name text, value text DEFAULT 'null'::text) RETURNS boolean
    LANGUAGE sql
    RETURN pgwake.resolve(name, convert_to(value, 'UTF8'::name));

CREATE FUNCTION pgwake.resumed_at(_range pgwake.scan_range, _index integer) RETURNS pgwake.scan_range
    LANGUAGE sql IMMUTABLE
    RETURN ROW((_range).lane, (_range).resume[_index], (_range).resume_at[_index], (_range).resume_id[_index], (_range).resume, (_range).resume_at, (_range).resume_id)::pgwake.scan_range;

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
        _change := next_clock_change(_offset, _from, _tick);
        _shift := utc_offset(coalesce(_change, _tick - 86400)) - _offset;
        IF _rule.fixed_time AND _tick < _change + _shift THEN
            -- The clocks skip this time, so it ticks at the end of the gap.
            RETURN to_timestamp(_change);
        ELSIF _change IS NOT NULL THEN
            _from := _change;
            _offset := _offset + _shift;
        ELSIF _rule.fixed_time AND _shift > 0 AND utc_offset(_tick - _shift) <> _offset THEN
            -- The clocks went back and show this time for the second time.
            _from := _tick + 1;
        ELSE
            RETURN to_timestamp(_tick);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.resumes_after(_rule pgwake.tick_rule, _handled_until timestamp with time zone, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql
    RETURN CASE WHEN ((_handled_until > (_now + '00:01:00'::interval)) AND (pgwake.tick_after(_rule, _now) < _handled_until)) THEN _now ELSE _handled_until END;

CREATE FUNCTION pgwake.retry_refusal(_task pgwake.finished, _holder bigint) RETURNS text
    LANGUAGE sql
    RETURN CASE WHEN pgwake.has_expired((_task).start_by, pgwake.clock()) THEN 'it has expired, so no attempt may start'::text WHEN (_holder <> (_task).id) THEN format('its dedup key now belongs to task %s, which is unfinished'::text, _holder) WHEN (EXISTS (SELECT FROM pgwake.task_group WHERE ((task_group.id = (retry_refusal._task).group_id) AND (task_group.cancelled_at IS NOT NULL)))) THEN format('its group %s was cancelled'::text, (_task).group_id) ELSE pgwake.overlap_problem(((_task).options ->> 'schedule'::text)) END;

CREATE FUNCTION pgwake.retry_task(_id bigint, _payload bytea, _queue text, _forgets_steps boolean, _died_at timestamp with time zone) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _task record;
BEGIN
    SELECT queue, payload, options ->> 'dedup_key' AS dedup_key INTO _task FROM finished
    WHERE id = _id AND (state = 'dead' AND finished_at = coalesce(_died_at, finished_at)) IS TRUE FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- A run would delete the corrected task wherever it is, and run the input that it has on record.
    PERFORM refuse('it is a job of `pgwake run`, so it cannot be corrected or moved; edit the input and repeat the run')
    FROM inputs_of_tasks(ARRAY[_id]) WHERE _payload <> _task.payload OR _queue <> _task.queue;
    -- A dedup key belongs to its queue, where it would go on swallowing tasks for one that has left.
    DELETE FROM dedup WHERE _queue <> _task.queue AND queue = _task.queue AND dedup_key = _task.dedup_key AND id = _id;
    UPDATE finished SET payload = coalesce(_payload, payload), queue = coalesce(_queue, queue) WHERE id = _id;
    PERFORM refuse(refusal) FROM revive_tasks(ARRAY[_id]);
    PERFORM forget_steps(_id) WHERE _forgets_steps;
    RETURN true;
END $$;

CREATE FUNCTION pgwake.revisit_at(_at timestamp with time zone, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN CASE WHEN (_at <= _now) THEN (_now + '00:00:01'::interval) ELSE _at END;

CREATE FUNCTION pgwake.revive_tasks(_ids bigint[]) RETURNS TABLE(task_id bigint, refusal text)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _task finished;
BEGIN
    FOR _task IN SELECT * FROM finished WHERE id = ANY (_ids) AND (state = 'dead') IS TRUE ORDER BY id FOR UPDATE LOOP
        task_id := _task.id;
        -- The dedup key is taken last, since a refusal for another reason would not give it back.
        refusal := coalesce(retry_refusal(_task, NULL), (
            SELECT retry_refusal(_task, holder) FROM take_dedup_key(_task.id, _task.queue, _task.tenant, _task.job, _task.options) holder
            WHERE _task.options ? 'dedup_key' AND holder <> _task.id));
        RETURN NEXT;
        CONTINUE WHEN refusal IS NOT NULL;

        DELETE FROM finished WHERE id = _task.id;
        PERFORM insert_tasks(ARRAY[ROW(_task.id, _task.queue, _task.key, _task.job, _task.tenant, _task.payload, _task.priority,
                                       _task.max_attempts, _task.created_at, clock(), _task.start_by, _task.group_id, _task.options,
                                       coalesce(_task.trail, '{}'), false)::new_task]),
                notify(work_topic(_task.queue, _task.key IS NOT NULL));
        UPDATE schedule SET last_task = _task.id WHERE name = _task.options ->> 'schedule' AND skip_while_unfinished;
        INSERT INTO group_change (group_id, retried) SELECT _task.group_id, 1 WHERE _task.group_id IS NOT NULL;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.rollup_end(_at timestamp with time zone, _step integer, _span interval) RETURNS timestamp with time zone
    LANGUAGE sql STABLE
    RETURN ((pgwake.interval_start(_at, COALESCE(NULLIF(_step, 0), 3600)) + pgwake.seconds((COALESCE(NULLIF(_step, 0), 3600))::double precision)) + _span);

CREATE FUNCTION pgwake.rollup_steps() RETURNS TABLE(step integer, span interval, is_by_job boolean)
    LANGUAGE sql IMMUTABLE
    AS $$
    VALUES (10, interval '15 minutes', false), (60, '6 hours', false), (900, '168 hours', false), (3600, '168 hours', true),
           (0, '168 hours', true)
$$;

CREATE FUNCTION pgwake.run_heartbeat(_session bigint) RETURNS TABLE(session bigint, role text, holder text, mark integer, seen_at timestamp with time zone, is_expired boolean, predates_server boolean, departures bigint)
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _run bigint;
BEGIN
    UPDATE run_session SET seen_at = clock() WHERE id = _session AND NOT has_ended RETURNING run INTO _run;
    IF NOT FOUND THEN
        PERFORM refuse_ended_session();
    END IF;
    RETURN QUERY
    SELECT s.id, s.role, s.holder, s.mark, s.seen_at, s.seen_at + s.timeout < clock(),
           s.seen_at < pg_postmaster_start_time(), r.departures
    FROM run_session s JOIN run r ON r.id = s.run WHERE s.run = _run AND NOT s.has_ended;
END $$;

CREATE FUNCTION pgwake.run_lines(_session bigint, _after bigint, _limit integer) RETURNS TABLE(number bigint, state text, has_output boolean, is_output_lost boolean, shown_on bigint)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _run bigint := (SELECT run FROM run_session WHERE id = _session AND NOT has_ended);
BEGIN
    IF _run IS NULL THEN
        PERFORM refuse_ended_session();
    END IF;
    RETURN QUERY
    SELECT l.number, i.state, num_nonnulls(i.stdout, i.stderr) > 0, i.state <> 'pending' AND i.finished_at IS NULL, i.shown_on
    FROM run_line l, LATERAL (SELECT * FROM run_input WHERE run = _run AND run_input.number = l.number OFFSET 0) i
    WHERE l.session = _session AND l.position > _after AND l.position <= _after + _limit ORDER BY l.position;
END $$;

CREATE FUNCTION pgwake.run_progress(_name text, _session bigint) RETURNS TABLE(id bigint, list bigint, name text, command bytea, is_kept boolean, is_list_whole boolean, is_being_listed boolean, processes bigint, total bigint, done bigint, failed bigint, rate double precision, idle_for double precision)
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    AS $$
DECLARE
    _now timestamptz := statement_clock();
    _own run_session := (SELECT s FROM run_session s WHERE s.id = _session AND NOT s.has_ended);
BEGIN
    IF _session IS NOT NULL AND _own.id IS NULL THEN
        PERFORM refuse_ended_session();
    END IF;
    RETURN QUERY
    SELECT r.id, l.list, r.name, r.command, r.is_kept, r.is_list_whole, s.is_listing AND NOT r.is_list_whole,
           s.processes, c.total, c.done, c.failed,
           c.recent / greatest(date_part('epoch', _now - l.since), 0.001),
           date_part('epoch', _now - greatest(r.started_at, r.active_at, s.seen_at))
    FROM run r,
         LATERAL (SELECT coalesce(list_of(r, _own), r.list) AS list, greatest(r.started_at, _now - interval '5 minutes') AS since) l,
         LATERAL (SELECT count(*) FILTER (WHERE seen_at > _now - interval '5 seconds') AS processes, max(seen_at) AS seen_at,
                         count(*) FILTER (WHERE run_session.id = r.list AND seen_at + timeout > _now) > 0 AS is_listing
                  FROM run_session WHERE run = r.id AND role <> 'preview' AND NOT has_ended) s,
         count_inputs(r, l.list, l.since) c
    WHERE r.name IS NOT NULL AND (_name IS NULL OR r.name = _name) AND (_session IS NULL OR r.id = _own.run)
    ORDER BY r.started_at DESC;
END $$;

CREATE FUNCTION pgwake.tick_options(_name text, _options jsonb, _tick timestamp with time zone) RETURNS jsonb
    LANGUAGE sql STABLE
    RETURN (_options || jsonb_build_object('headers', (COALESCE((_options -> 'headers'::text), '{}'::jsonb) || jsonb_build_object('pgwake-schedule', _name, 'pgwake-tick', to_char((_tick AT TIME ZONE 'UTC'::text), 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'::text)))));

CREATE FUNCTION pgwake.run_schedule_now(_name text) RETURNS TABLE(ids bigint[], duplicates text[])
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    BEGIN ATOMIC
 SELECT pgwake.begin_own_transaction() AS begin_own_transaction;
 SELECT pgwake.refuse('it is declared in code, and only that code can make its task'::text) AS refuse
    FROM pgwake.schedule
   WHERE ((schedule.name = run_schedule_now._name) AND (schedule.payload IS NULL));
 SELECT COALESCE(e.ids, ARRAY[s.last_task]) AS "coalesce",
         CASE
             WHEN (e.ids IS NULL) THEN '{kept}'::text[]
             ELSE e.duplicates
         END AS duplicates
    FROM ( SELECT schedule.name,
             schedule.rule,
             schedule.cron,
             schedule.missed,
             schedule.skip_while_unfinished,
             schedule.paused,
             schedule.handled_until,
             schedule.next_tick,
             schedule.ticked_at,
             schedule.last_task,
             schedule.skipped,
             schedule.last_error,
             schedule.queue,
             schedule.payload,
             schedule.options
            FROM pgwake.schedule
           WHERE ((schedule.name = run_schedule_now._name) AND (schedule.payload IS NOT NULL))
          FOR UPDATE OF schedule) s,
     LATERAL pgwake.enqueue_scheduled(run_schedule_now._name, s.queue, s.payload, pgwake.tick_options(run_schedule_now._name, s.options, pgwake.clock())) e(ids, duplicates);
END;

CREATE FUNCTION pgwake.running_tasks(_queues text[], _now timestamp with time zone) RETURNS TABLE(id bigint, queue text, keyed boolean, tenant text, started_at timestamp with time zone)
    LANGUAGE sql STABLE
    AS $$
    SELECT DISTINCT id, queue, key IS NOT NULL, tenant, started_at FROM (
        SELECT * FROM leases_in_reach(_queues, _now)
        UNION ALL SELECT * FROM work WHERE queue = ANY (_queues) AND scan_at <> due_at AND scan_at < 'infinity'
        UNION ALL SELECT * FROM work WHERE id = ANY (ARRAY(
            SELECT unnest(leases) FROM turn
            WHERE lane = ANY (ARRAY(SELECT lane_of(unnest(_queues), false) | tenant_bit())) AND priority = watch_priority()
            UNION ALL SELECT unnest(members) FROM key_lease WHERE queue = ANY (_queues)))) leased
    WHERE lease_until > _now
$$;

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
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    -- The gap is a little under the shortest step, so that a caller who comes every second misses no interval.
    IF NOT take_step('sample', '9 seconds') THEN
        RETURN;
    END IF;
    -- Counting the running tasks would otherwise look up every claim of a whole lease time.
    PERFORM delete_idle_turns(known_queues(), 10000, _of_busy_lanes => true);
    WITH busy AS MATERIALIZED (
        SELECT name, backlog, backlog_age, running FROM queue_overview(NULL, true, '{old, new}') WHERE backlog + running > 0
    )
    INSERT INTO rollup AS r (step, queue, at, job, delete_at, backlog, backlog_age, running)
    SELECT step, q.name, interval_start(_now, step), '', rollup_end(_now, step, span), q.backlog, q.backlog_age, q.running
    FROM rollup_steps(),
         (TABLE busy UNION ALL SELECT '', coalesce(sum(backlog), 0), coalesce(max(backlog_age), 0), coalesce(sum(running), 0) FROM busy) q
    WHERE NOT is_by_job
    ON CONFLICT (step, queue, at, job) DO UPDATE
    SET backlog = greatest(r.backlog, excluded.backlog), backlog_age = greatest(r.backlog_age, excluded.backlog_age),
        running = greatest(r.running, excluded.running);
    PERFORM delete_old_rollups();
END $$;

CREATE FUNCTION pgwake.sample_pages(_table regclass, _count integer) RETURNS TABLE(stretch bigint, first_row tid, last_row tid, weight bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT n, ('(' || page || ',0)')::tid, ('(' || page || ',65535)')::tid, length
    FROM (SELECT pages, least(_count, pages) AS stretches FROM page_count(_table) pages) t, generate_series(0, stretches - 1) n,
         LATERAL (SELECT (n + 1) * pages / stretches - n * pages / stretches AS length) l,
         LATERAL (SELECT n * pages / stretches + abs(hashint8(n)::bigint) % length AS page) p OFFSET 0
$$;

CREATE FUNCTION pgwake.schema_version(OUT version integer, OUT oldest_client integer) RETURNS record
    LANGUAGE sql STABLE
    AS $$SELECT 3, 3$$;

CREATE FUNCTION pgwake.search(_filter pgwake.task_filter, _limit integer, _bound integer, INOUT as_of timestamp with time zone, INOUT last_task bigint, INOUT next_xact bigint, INOUT after_queue bytea, INOUT after_source integer, INOUT after_priority smallint, INOUT after_at timestamp with time zone, INOUT after_id bigint, OUT ids bigint[], OUT running bigint[], OUT examined integer, OUT has_more boolean) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _from_queue text COLLATE "C" := coalesce(convert_from(after_queue, getdatabaseencoding()), '');
    _queues text[] := CASE WHEN _filter.queue IS NOT NULL THEN ARRAY[_filter.queue]
                           WHEN _filter.states = '{dead}' THEN '{""}' ELSE known_queues() END;
    _now timestamptz := statement_clock();
    _since timestamptz := CASE WHEN NOT _filter.states && '{ready, running}' AND _filter.key IS NULL THEN _now ELSE '-infinity' END;
    _until timestamptz;
    _range record;
    -- Unlike a loop over a query, one over a cursor examines no row before it is needed.
    _rows NO SCROLL CURSOR FOR
        SELECT at, at_id, e.* FROM (
            SELECT * FROM unfinished_rows(_range.queue, _range.source = 1, _filter.key,
                                          _range.priority, greatest(_range.at, _since), _range.id, _until)
            WHERE _range.source < 2
            UNION ALL
            SELECT * FROM finished_rows(_filter, _range.queue, ('{dead, cancelled, done}'::text[])[_range.source - 1], _range.at, _range.id)
            WHERE _range.source >= 2 OFFSET 0) r,
        LATERAL (SELECT id, state, written_by, matches(t, _filter),
                        CASE WHEN _filter.payload_part IS NULL THEN 0 ELSE octet_length(payload) END AS bytes
                 FROM stored_task t WHERE place = r.place AND is_finished = (_range.source >= 2) OFFSET 0) e;
    _bytes_read bigint := 0;
BEGIN
    SELECT '{}', '{}', 0, false INTO ids, running, examined, has_more;
    SELECT coalesce(as_of, _now), coalesce(last_task, (SELECT max(id) FROM work), 0),
           coalesce(next_xact, pg_snapshot_xmax(pg_current_snapshot())::text::bigint) INTO as_of, last_task, next_xact;
    <<ranges>> FOR _range IN
        SELECT queue, name, source, priority, CASE WHEN resumes THEN after_at END AS at, CASE WHEN resumes THEN after_id ELSE 0 END AS id
        FROM unnest(_queues) queue, convert_to(queue, getdatabaseencoding()) name, search_ranges(_filter, queue),
             LATERAL (SELECT (name, source, priority) = (after_queue, after_source, after_priority) AS resumes) r
        WHERE queue >= _from_queue AND (name = after_queue AND (source, after_priority) < (after_source, priority)) IS NOT TRUE
    LOOP
        -- Ready tasks lie in the future only if the clock was set back. As in a claim, the first rows there show whether it was.
        _until := CASE WHEN _range.source >= 2 OR 'scheduled' = ANY (_filter.states) OR _range.at > _now OR EXISTS (
            SELECT FROM (SELECT place FROM unfinished_rows(_range.queue, _range.source = 1, NULL, _range.priority, _now, 0, 'infinity')
                         LIMIT 100) future
            WHERE (SELECT state_of(work) FROM work WHERE ctid = place) <> 'scheduled') THEN 'infinity' ELSE _now END;
        FOR _row IN _rows LOOP
            -- A full page goes on to the next row, so that the last page is known to be the last.
            -- Large payloads end a call sooner, or reading them would outlast its timeout.
            has_more := examined = _bound OR cardinality(ids) = _limit OR _bytes_read > 33554432;
            EXIT ranges WHEN has_more;
            IF _row.matches AND (CASE WHEN _range.source < 2 THEN _row.id <= last_task
                                      ELSE _row.at <= as_of OR age(_row.written_by) > age(next_xact::text::xid8::xid) END) THEN
                ids := ids || _row.id;
                running := running || CASE WHEN _row.state = 'running' THEN ARRAY[_row.id] END;
            END IF;
            _bytes_read := _bytes_read + _row.bytes;
            examined := examined + 1;
            after_queue := _range.name;
            after_source := _range.source;
            after_priority := _range.priority;
            after_at := _row.at;
            after_id := _row.at_id;
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION pgwake.search_ranges(_filter pgwake.task_filter, _queue text) RETURNS TABLE(source integer, priority smallint)
    LANGUAGE sql STABLE
    AS $$
    SELECT keyed::integer, p.priority FROM (VALUES (false), (true)) kinds (keyed), used_priorities(_queue, keyed) p
    WHERE _filter.states && '{running, ready, scheduled}' AND _filter.key IS NULL
    UNION ALL
    SELECT 1, 0::smallint WHERE _filter.states && '{running, ready, scheduled}' AND _filter.key IS NOT NULL
    UNION ALL
    SELECT f.source, 0::smallint FROM (VALUES (2, 'dead'), (3, 'cancelled'), (4, 'done')) f (source, state)
    WHERE f.state = ANY (_filter.states)
      AND (_queue = '' OR (SELECT true FROM finished WHERE queue = _queue AND state = f.state ORDER BY finished_at LIMIT 1))
    ORDER BY 1, 2 DESC
$$;

CREATE FUNCTION pgwake.served_queues(_now timestamp with time zone) RETURNS TABLE(queue text, keyed boolean)
    LANGUAGE sql STABLE
    AS $$
    SELECT unnest(plain_queues), false FROM workers WHERE alive UNION ALL SELECT unnest(keyed_queues), true FROM workers WHERE alive
    UNION ALL SELECT queue, keyed FROM recent_claims(_now)
$$;

CREATE FUNCTION pgwake.settle_batch_part(_id bigint, _token bigint, _culprit bigint, _action text, _delay double precision, _error text, _result bytea) RETURNS text
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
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

CREATE FUNCTION pgwake.settle_claims(_ids bigint[], _tokens bigint[], _actions text[], _delays double precision[], _errors text[], _results bytea[], _waits boolean) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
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

CREATE FUNCTION pgwake.settle_lapsed(_ids bigint[]) RETURNS text[]
    LANGUAGE sql STRICT
    RETURN (SELECT pgwake.settle_claims(array_agg(work.id), array_agg(work.token), array_agg('lapse'::text), NULL::double precision[], NULL::text[], NULL::bytea[], _waits => false) AS settle_claims FROM pgwake.work WHERE (work.id = ANY (settle_lapsed._ids)));

CREATE FUNCTION pgwake.settle_many(_ids bigint[], _tokens bigint[], _actions text[], _delays double precision[], _errors text[], _results bytea[], _places tid[], OUT rest bigint[], OUT outcomes text[]) RETURNS record
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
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

CREATE FUNCTION pgwake.settle_or_refuse(_id bigint, _token bigint, _action text, _delay double precision, _error text) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    _outcome text := (settle_claims(ARRAY[_id], ARRAY[_token], ARRAY[_action], ARRAY[_delay], ARRAY[_error], NULL, _waits => true))[1];
BEGIN
    IF _outcome NOT IN ('retry', 'dead', 'replaced') THEN
        PERFORM refuse_lost_claim(_id);
    END IF;
    RETURN _outcome;
END $$;

CREATE FUNCTION pgwake.spend_inputs(_session bigint, _after bigint, _until bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _run run := (lock_run(_session))._run;
BEGIN
    UPDATE run_input SET spent_at = statement_clock()
    WHERE run = _run.id AND number > _after AND number <= _until AND state = 'done'
      AND (list = _session OR is_on_list(_session, digest, occurrence));
    RETURN 0;
END $$;

CREATE FUNCTION pgwake.start_scan(_range pgwake.scan_range, _now timestamp with time zone) RETURNS pgwake.scan_range
    LANGUAGE plpgsql
    AS $$
BEGIN
    SELECT priority, scan_at, id - 1 INTO _range.top, _range.top_at, _range.top_id FROM work
    WHERE lane = _range.lane AND priority > gap_floor(_range, 32768) AND is_in_sight(work, _now)
    ORDER BY priority DESC, scan_at, id LIMIT 1;
    RETURN CASE WHEN FOUND THEN _range ELSE resumed_at(_range, cardinality(_range.resume)) END;
END $$;

CREATE FUNCTION pgwake.storable(_utf8 bytea) RETURNS text
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    RETURN convert_from(_utf8, 'UTF8');
EXCEPTION WHEN untranslatable_character THEN
    RETURN encode(_utf8, 'escape');
END $$;

CREATE FUNCTION pgwake.store_heartbeat(_id bigint, _name text, _version text, _label text, _plain_queues text[], _keyed_queues text[], _threads integer, _busy_threads integer, _listening boolean, _uptime double precision) RETURNS integer
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    INSERT INTO heartbeat
    VALUES (_id, clock() - seconds(_uptime), clock(), _threads, _busy_threads, _listening,
            _name, _version, _label, _plain_queues, _keyed_queues)
    ON CONFLICT (id) DO UPDATE
    SET seen_at = excluded.seen_at, threads = _threads, busy_threads = _busy_threads, listening = _listening,
        plain_queues = _plain_queues, keyed_queues = _keyed_queues;
    DELETE FROM heartbeat WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM heartbeat WHERE seen_at <= statement_clock() - interval '1 hour' FOR UPDATE SKIP LOCKED));
    SELECT 1 + count(*) FROM workers WHERE id <> _id AND alive AND busy_threads < threads AND wake_mode = 'listening'
      AND plain_queues = _plain_queues AND keyed_queues = _keyed_queues
$$;

CREATE FUNCTION pgwake.store_schedule(_name text, _rule pgwake.tick_rule, _cron text, _missed text, _skip boolean, _queue text, _payload bytea, _options jsonb) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now constant timestamptz := clock();
    _old schedule;
    _next timestamptz;
BEGIN
    BEGIN
        _next := tick_after(_rule, _now);
    EXCEPTION WHEN invalid_parameter_value THEN
        PERFORM refuse(format('the database server does not know the time zone "%s"', _rule.zone));
    END;
    -- The update changes nothing. It locks the row, so that calls for one name take turns.
    INSERT INTO schedule AS s (name, rule, cron, missed, skip_while_unfinished, handled_until, payload)
    VALUES (_name, _rule, _cron, _missed, _skip, _now, _payload) ON CONFLICT (name) DO UPDATE SET paused = s.paused RETURNING * INTO _old;
    PERFORM refuse(CASE
        WHEN _payload IS NULL AND _old.payload IS NOT NULL THEN 'a stored schedule has that name; remove it, or use another name'
        WHEN _payload IS NOT NULL AND _old.payload IS NULL
            THEN 'a schedule of that name is declared in code; take it out of the code and remove it first'
        WHEN _payload IS NOT NULL AND _next IS NULL THEN 'all of its ticks are in the past' END);
    -- A row that an upgrade brought may have no rule. The only evidence is then whether its last tick fits this one.
    IF (CASE WHEN _old.rule IS NULL
                 THEN tick_after(_rule, _old.handled_until - interval '1 microsecond') IS DISTINCT FROM _old.handled_until
            ELSE (_old.cron, (_old.rule).zone, (_old.rule).every) IS DISTINCT FROM (_cron, _rule.zone, _rule.every) END) THEN
        _old.handled_until := greatest(_old.handled_until, _now);
    END IF;
    UPDATE schedule
    SET rule = _rule, cron = _cron, missed = _missed, skip_while_unfinished = _skip, handled_until = _old.handled_until,
        next_tick = tick_after(_rule, _old.handled_until), queue = coalesce(_queue, queue), payload = _payload, options = _options,
        last_error = NULL
    WHERE name = _name;
    PERFORM notify('maintenance') WHERE _payload IS NOT NULL;
END $$;

CREATE FUNCTION pgwake.store_spawn(_id bigint, _token bigint, _name text, _occurrence integer, _noun text, _child bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
DECLARE
    _ignored text := begin_own_transaction();
    _now timestamptz := clock();
BEGIN
    PERFORM lock_claim(_id, _token);
    INSERT INTO step (task_id, name, occurrence, kind, started_at, finished_at, child, value)
    VALUES (_id, _name, _occurrence, 'spawn', _now, _now, _child, convert_to(_noun || ' ' || _child, 'UTF8'));
    UPDATE work SET needs_finish = true, trail = jsonb_build_object('parent', _id) WHERE id = _child;
    PERFORM advance_tasks(ARRAY[_id]);
    RETURN _child;
END $$;

CREATE FUNCTION pgwake.store_step_in(_id bigint, _token bigint, _name text, _occurrence integer, _value bytea, _seconds double precision) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
BEGIN
    PERFORM lock_claim(_id, _token);
    PERFORM store_steps(ARRAY[_id], ARRAY[_token], ARRAY[_name], ARRAY[_occurrence], ARRAY[_value], ARRAY[_seconds]);
END $$;

CREATE FUNCTION pgwake.store_steps(_ids bigint[], _tokens bigint[], _names text[], _occurrences integer[], _values bytea[], _seconds double precision[]) RETURNS text[]
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock();
    _outcomes text[];
    _advanced bigint[];
BEGIN
    WITH given AS MATERIALIZED (
        SELECT *, (SELECT attempt > 1 OR (trail ? 'steps') IS NOT TRUE FROM work WHERE id = g.id AND token = g.token
                   FOR UPDATE SKIP LOCKED) AS must_advance
        FROM (SELECT unnest(_ids) AS id, unnest(_tokens) AS token, unnest(_names) AS name, unnest(_occurrences) AS occurrence,
                     unnest(_values) AS value, unnest(_seconds) AS span) g
    ), stored AS (
        INSERT INTO step (task_id, name, occurrence, kind, started_at, finished_at, value)
        SELECT id, name, occurrence, 'run', _now - seconds(span), _now, value FROM given WHERE must_advance IS NOT NULL
        ON CONFLICT DO NOTHING
    )
    SELECT array_agg(CASE WHEN must_advance IS NOT NULL THEN 'done'
                          ELSE coalesce((SELECT 'locked' FROM work WHERE id = given.id AND token = given.token), 'lost') END),
           array_agg(id) FILTER (WHERE must_advance)
    INTO _outcomes, _advanced FROM given;
    IF _advanced IS NOT NULL THEN
        PERFORM advance_tasks(_advanced);
    END IF;
    RETURN _outcomes;
END $$;

CREATE FUNCTION pgwake.stuck_followers() RETURNS bigint[]
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE followed (id) AS (
            (SELECT group_id FROM group_follower WHERE group_id > 0 ORDER BY group_id LIMIT 1)
            UNION ALL
            SELECT (SELECT group_id FROM group_follower WHERE group_id > followed.id ORDER BY group_id LIMIT 1)
            FROM followed WHERE id IS NOT NULL
        ), stuck (task_id, member_of) AS (
            SELECT f.* FROM followed, LATERAL (
                SELECT task_id, member_of FROM group_follower WHERE group_id = followed.id AND require_success OFFSET 0) f
            WHERE (SELECT sum(dead) > 0 AND max(finished_at) IS NOT NULL FROM group_counter WHERE group_id = followed.id)
            UNION
            SELECT f.* FROM stuck, LATERAL (SELECT task_id, member_of FROM group_follower WHERE group_id = stuck.member_of OFFSET 0) f
        )
        SELECT task_id FROM stuck);
END $$;

CREATE FUNCTION pgwake.survey_queues(_queues text[], _keyed boolean[]) RETURNS TABLE(ready integer, next_in double precision, contended boolean, limited boolean)
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET jit TO 'off'
    AS $$
    SELECT p.ready, p.next_in, p.contended, p.limited FROM unnest(_queues, _keyed) WITH ORDINALITY q (name, keyed, n),
           poll(q.name, q.keyed, 0, 0, 0, 'any', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL) p ORDER BY q.n
$$;

CREATE FUNCTION pgwake.suspended_for(_id bigint) RETURNS text
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
BEGIN
    RETURN (SELECT CASE kind WHEN 'wait' THEN 'promise' WHEN 'join' THEN 'child' ELSE kind END FROM step
            WHERE task_id = _id AND finished_at IS NULL AND deadline = (SELECT due_at FROM work WHERE id = _id AND token IS NULL) LIMIT 1);
END $$;

CREATE FUNCTION pgwake.suspended_until(_id bigint, _token bigint, _now timestamp with time zone) RETURNS timestamp with time zone
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN (SELECT min(CASE WHEN finished_at IS NOT NULL OR (SELECT answers(p, s) FROM promise p WHERE name = s.promise) THEN _now
                            ELSE greatest(deadline, _now) END)
            FROM step s WHERE task_id = _id AND token = _token);
END $$;

CREATE FUNCTION pgwake.sweep_runs() RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _limit constant integer := 10000;
    _id bigint;
    _tasks bigint[];
BEGIN
    SELECT id INTO _id FROM run_session WHERE has_ended LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        DELETE FROM run_line
        WHERE session = _id AND position < (SELECT min(position) + _limit FROM run_line WHERE session = _id);
        DELETE FROM run_session WHERE id = _id AND NOT EXISTS (SELECT FROM run_line WHERE session = _id);
        RETURN true;
    END IF;
    SELECT id INTO _id FROM run WHERE name IS NULL LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM run_output WHERE ctid = ANY (ARRAY(SELECT ctid FROM run_output WHERE run = _id LIMIT 100));
    IF NOT FOUND THEN
        DELETE FROM run_file WHERE ctid = ANY (ARRAY(SELECT ctid FROM run_file WHERE run = _id LIMIT _limit));
    END IF;
    IF FOUND THEN
        RETURN true;
    END IF;
    WITH deleted AS (
        DELETE FROM run_input WHERE run = _id AND number < (SELECT min(number) + _limit FROM run_input WHERE run = _id)
        RETURNING task_id
    )
    SELECT array_agg(task_id) FILTER (WHERE task_id IS NOT NULL) INTO _tasks FROM deleted;
    PERFORM cancel(id) FROM unnest(_tasks) id WHERE task_state(id) = 'running';
    PERFORM delete_input_tasks(_tasks);
    DELETE FROM run WHERE id = _id AND NOT EXISTS (SELECT FROM run_input WHERE run = _id);
    RETURN true;
END $$;

CREATE FUNCTION pgwake.take_dedup_key(_id bigint, _queue text, _tenant text, _job text, _options jsonb, _batch bigint[] DEFAULT NULL::bigint[]) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _key text := _options ->> 'dedup_key';
    _scope text := dedup_scope(_tenant, _job);
    _replaces boolean := _batch IS NOT NULL AND is_replacement(_options);
    _heeds_window boolean := _batch IS NOT NULL AND NOT _replaces;
    _now timestamptz := clock();
    -- No window is stored as -infinity, since the present would become a window when the clock is set back.
    _window_end timestamptz := coalesce(_now + bounded((_options ->> 'dedup_window')::float8), '-infinity');
    _taken dedup;
BEGIN
    -- Another transaction may free or take the key between any two statements. The loop then tries again.
    LOOP
        SELECT * INTO _taken FROM dedup
        WHERE queue = _queue AND dedup_key = _key AND scope IN ('', _scope) AND (scope <> '' OR (_heeds_window AND window_end > _now));
        -- The dead rows are locked before the key, as a retry does.
        IF _replaces THEN
            PERFORM cancel_dead_versions(_queue, _tenant, _job, _key);
        END IF;
        IF _taken.id IS NULL THEN
            INSERT INTO dedup (queue, dedup_key, scope, id, window_end) VALUES (_queue, _key, _scope, _id, _window_end)
            ON CONFLICT DO NOTHING;
            EXIT WHEN FOUND;
            CONTINUE;
        ELSIF _taken.forget_at IS NULL THEN
            -- A task that has expired will never run, so it must not swallow the new one. One that is dying cannot be
            -- removed here, and only loses its key.
            CONTINUE WHEN (SELECT remove_tasks(ARRAY[id], '{scheduled, ready}', 'expired', _waits => true) > 0
                           FROM work WHERE id = _taken.id AND is_overdue(work, _now) IS TRUE);
            -- If a holder could end before it is replaced, its key would be taken out of order, and batches would deadlock.
            IF _replaces THEN
                PERFORM FROM work WHERE id = _taken.id FOR UPDATE;
            ELSE
                PERFORM FROM work WHERE id = _taken.id AND is_overdue(work, _now) IS NOT TRUE;
            END IF;
            IF FOUND OR _taken.id = ANY (_batch) THEN
                RETURN _taken.id;
            END IF;
        ELSIF _heeds_window AND _taken.window_end > _now THEN
            RETURN _taken.id;
        END IF;
        -- The holder has ended, is dying, or was deleted by hand. A retry may have brought it back since.
        UPDATE dedup d SET id = _id, forget_at = NULL, window_end = greatest(window_end, CASE WHEN id <> _id THEN _window_end END)
        WHERE queue = _queue AND dedup_key = _key AND scope = _scope AND id = _taken.id AND forget_at IS NOT DISTINCT FROM _taken.forget_at
          AND (forget_at IS NOT NULL OR NOT EXISTS (SELECT FROM work WHERE id = _taken.id AND is_overdue(work, _now) IS NOT TRUE));
        EXIT WHEN FOUND;
    END LOOP;
    RETURN _id;
END $$;

CREATE TABLE pgwake.dedup (
    id bigint NOT NULL,
    window_end timestamp with time zone NOT NULL,
    forget_at timestamp with time zone,
    queue text NOT NULL COLLATE pg_catalog."C",
    dedup_key text NOT NULL COLLATE pg_catalog."C",
    scope text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='10000');

CREATE FUNCTION pgwake.take_input_keys(_queue text) RETURNS TABLE(digest uuid, task bigint, is_finished boolean)
    LANGUAGE sql
    BEGIN ATOMIC
 DELETE FROM pgwake.dedup
   WHERE ((dedup.queue = take_input_keys._queue) AND (dedup.dedup_key ~ '^[0-9a-f]{32}$'::text))
   RETURNING (dedup.dedup_key)::uuid AS dedup_key,
     dedup.id,
     (dedup.forget_at IS NOT NULL);
END;

CREATE FUNCTION pgwake.take_step(_name text, _gap interval, _now timestamp with time zone DEFAULT pgwake.clock()) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    -- A time in the future means that the clock was set back.
    INSERT INTO metric_step SELECT _name, _now
    WHERE CASE WHEN NOT EXISTS (SELECT FROM metric_step WHERE name = _name AND ran_at > _now - _gap AND ran_at <= _now + '1 minute')
               THEN pg_try_advisory_xact_lock(lock_id('metrics', '')) END
    ON CONFLICT (name) DO UPDATE SET ran_at = _now;
    RETURN FOUND;
END $$;

CREATE FUNCTION pgwake.take_turns(_range pgwake.scan_range, _now timestamp with time zone, _count integer, OUT turns pgwake.taken_turn[], OUT rows integer) RETURNS record
    LANGUAGE plpgsql
    AS $$
BEGIN
    WITH first AS MATERIALIZED (
        SELECT tenant, at, id FROM turn
        WHERE lane = _range.lane AND priority = _range.top AND (at, id) > (_range.top_at, _range.top_id) AND at <= _now
        ORDER BY at, id LIMIT _count
    ), taken AS (
        DELETE FROM turn WHERE ctid = ANY (ARRAY(
            SELECT own.ctid FROM (SELECT tenant, min(at) AS at FROM first GROUP BY tenant) f, LATERAL (
                (SELECT ctid FROM turn WHERE ~lane = ~_range.lane AND tenant = f.tenant AND is_blocked AND priority = _range.top
                   AND at >= f.at ORDER BY at)
                UNION ALL
                (SELECT ctid FROM turn WHERE ~lane = ~_range.lane AND tenant = f.tenant AND NOT is_blocked AND priority = _range.top
                   AND at BETWEEN f.at AND _now ORDER BY at LIMIT 10000)) own))
        RETURNING *
    )
    SELECT array_agg(t ORDER BY (t).at, (t).id), (SELECT count(*) FROM first) INTO turns, rows
    FROM (SELECT ROW(tenant, min(at), min(id), max(served), min(covers_from), min(covers_id), greatest(_now, max(covers_until)),
                     bool_or(is_blocked))::taken_turn AS t
          FROM taken GROUP BY tenant) tenants;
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
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
BEGIN
    RETURN QUERY
    WITH task AS (
        SELECT w.n, t.*, t.key IS NOT NULL AS keyed, r.reason, r.waits_for
        FROM unnest(_ids) WITH ORDINALITY w (id, n)
        CROSS JOIN LATERAL (SELECT * FROM tasks v WHERE v.id = w.id OFFSET 0) t
        LEFT JOIN LATERAL (SELECT * FROM wait_reason(t.id, statement_clock()) WHERE t.state IN ('ready', 'scheduled') OFFSET 0) r ON true
    ), scope AS MATERIALIZED (
        -- These reasons are costly to find, and the same for all of a tenant's tasks in a queue.
        SELECT s.*, CASE WHEN EXISTS (SELECT FROM held_back(s.queue, ARRAY[NULL, coalesce(s.tenant, '')])) THEN 'limit'
                         WHEN (s.queue, s.keyed) IN (SELECT * FROM served_queues(statement_clock())) THEN 'backlog'
                         ELSE 'no_worker' END AS reason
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
        FROM (SELECT * FROM failure s WHERE _with_history AND s.task_id = t.id AND s.attempt IS NOT NULL ORDER BY s.id) f) a
    ORDER BY t.n;
END $$;

CREATE FUNCTION pgwake.task_held_back(_id bigint) RETURNS SETOF pgwake.hindrance
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    BEGIN ATOMIC
 SELECT h.cause,
     h.per_tenant,
     h.seconds
    FROM pgwake.work,
     LATERAL pgwake.held_back(work.queue, ARRAY[COALESCE(work.tenant, ''::text), NULL::text]) h(cause, per_tenant, seconds)
   WHERE ((work.id = task_held_back._id) AND (pgwake.state_of(work.*) = 'ready'::text));
END;

CREATE FUNCTION pgwake.task_problem(_payload bytea, o pgwake.task_options) RETURNS text
    LANGUAGE sql STABLE
    RETURN COALESCE(pgwake.name_problem('queue'::text, (o).queue), pgwake.name_problem('key'::text, (o).key), pgwake.name_problem('dedup_key'::text, (o).dedup_key), pgwake.name_problem('job'::text, (o).job), pgwake.name_problem('tenant'::text, (o).tenant), pgwake.headers_problem((o).headers), CASE WHEN (_payload IS NULL) THEN 'payload must not be NULL'::text WHEN (octet_length(_payload) > 67108864) THEN 'payload must be at most 67108864 bytes long'::text WHEN (((o).priority < '-32768'::integer) OR ((o).priority > 32767)) THEN 'priority must be between -32768 and 32767'::text WHEN ((o).max_attempts < 1) THEN 'max_attempts must be at least 1'::text WHEN (((o).delay + (o).run_at) IS NOT NULL) THEN 'give delay or run_at, not both'::text WHEN ((o).run_at > ('253402128000'::bigint)::double precision) THEN 'run_at must be before the year 10000'::text WHEN (((o).dedup_window IS NOT NULL) AND ((o).dedup_key IS NULL)) THEN 'dedup_window needs a dedup_key'::text WHEN ((o).keep <= (0)::double precision) THEN 'keep must be longer than zero'::text WHEN ((o).keep > ('3155760000'::bigint)::double precision) THEN 'keep must be at most 100 years'::text WHEN (((o).expires_in + (o).expires_at) IS NOT NULL) THEN 'give expires_in or expires_at, not both'::text WHEN ((o).expires_at > ('253402128000'::bigint)::double precision) THEN 'expires_at must be before the year 10000'::text WHEN ((o).on_duplicate <> ALL (ARRAY['keep'::text, 'replace'::text])) THEN 'on_duplicate must be ''keep'' or ''replace'''::text WHEN (((o).max_delay IS NOT NULL) AND ((o).on_duplicate IS DISTINCT FROM 'replace'::text)) THEN 'max_delay needs on_duplicate => ''replace'''::text WHEN ((o).max_delay < (0)::double precision) THEN 'max_delay must not be negative'::text WHEN ((o).require_success AND ((o).after_group IS NULL)) THEN 'require_success needs an after_group'::text WHEN (((o).on_duplicate = 'replace'::text) AND ((o).dedup_key IS NULL)) THEN 'on_duplicate => ''replace'' needs a dedup_key'::text WHEN (((o).on_duplicate = 'replace'::text) AND (num_nonnulls((o).key, (o).dedup_window, (o).group_id, (o).after_group) > 0)) THEN 'on_duplicate => ''replace'' cannot be combined with key, dedup_window, group_id or after_group'::text ELSE NULL::text END);

CREATE FUNCTION pgwake.task_state(_id bigint) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $$
BEGIN
    RETURN (SELECT state FROM tasks WHERE id = _id);
END $$;

CREATE FUNCTION pgwake.tenant_bit() RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN 2;

CREATE FUNCTION pgwake.tenant_lanes(_queues text[]) RETURNS TABLE(lane bigint)
    LANGUAGE sql IMMUTABLE
    BEGIN ATOMIC
 SELECT (pgwake.lane_of(name.name, kinds.keyed) | (pgwake.tenant_bit())::bigint)
    FROM unnest(tenant_lanes._queues) name(name),
     ( VALUES (false), (true)) kinds(keyed)
  OFFSET 0;
END;

CREATE FUNCTION pgwake.tenant_rows(_queue text, _lane bigint, _priority integer, _tenant text, _now timestamp with time zone, _from timestamp with time zone DEFAULT '-infinity'::timestamp with time zone, _from_id bigint DEFAULT 0, _until timestamp with time zone DEFAULT NULL::timestamp with time zone, _poison_policy text DEFAULT 'any'::text) RETURNS TABLE(place tid, id bigint, scan_at timestamp with time zone, key text, token bigint, is_claimable boolean)
    LANGUAGE sql STABLE
    AS $$
    (SELECT ctid, id, scan_at, key, token, is_claimable(work, _now, _poison_policy) FROM work
     WHERE _tenant <> '' AND ~lane = ~_lane AND hashtextextended(tenant, priority) = hashtextextended(_tenant, _priority)
       AND (priority = _priority AND tenant = _tenant) IS TRUE AND tenant IS NOT NULL AND queue = _queue
       AND (scan_at, id) >= (_from, _from_id) AND scan_at <= coalesce(_until, _now) ORDER BY scan_at, id)
    UNION ALL
    (SELECT ctid, id, scan_at, key, token, is_claimable(work, _now, _poison_policy) FROM work
     WHERE _tenant = '' AND lane = _lane & ~tenant_bit() AND priority = _priority AND queue = _queue
       AND (scan_at, id) >= (_from, _from_id) AND scan_at <= coalesce(_until, _now) ORDER BY scan_at, id)
$$;

CREATE FUNCTION pgwake.tenant_settings(_queue text, _from text, _limit integer) RETURNS TABLE(tenant text, weight integer, concurrency integer, rate_count integer, rate_period double precision, paused boolean, held_for double precision)
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT tenant, weight, concurrency, rate_count, rate_period, paused,
           nullif(greatest(date_part('epoch', held_until - statement_clock()), 0), 0)
    FROM limit_override o WHERE queue = _queue AND per_tenant = true AND tenant >= _from COLLATE "C" AND tenant <> ''
      AND (has_settings(o) OR held_until > statement_clock()) ORDER BY tenant LIMIT _limit
$$;

CREATE FUNCTION pgwake.tick_stored_schedules(_queues text[]) RETURNS timestamp with time zone
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '50ms'
    AS $$
DECLARE
    _now constant timestamptz := clock();
    -- Each schedule takes a subtransaction, and more than 64 of those slow down every other session.
    _most_schedules constant integer := 25;
    _most_ticks constant integer := 100;
    _s schedule;
    _tick timestamptz;
    _next timestamptz;
BEGIN
    -- State from the future means that the clock was set back.
    UPDATE schedule SET handled_until = resumes_after(rule, handled_until, _now), next_tick = _now WHERE name = ANY (ARRAY(
        SELECT name FROM schedule
        WHERE queue = ANY (_queues) AND payload IS NOT NULL AND NOT paused AND handled_until > _now + interval '1 minute'
        FOR UPDATE SKIP LOCKED));
    FOR _s IN
        SELECT due.* FROM unnest(_queues) q, LATERAL (
            SELECT * FROM schedule WHERE queue = q AND payload IS NOT NULL AND NOT paused AND next_tick <= _now
            ORDER BY next_tick LIMIT _most_schedules FOR UPDATE SKIP LOCKED) due
        ORDER BY next_tick LIMIT _most_schedules
    LOOP
        BEGIN
            _tick := next_tick(_s.rule, _s.missed, _s.handled_until, _now);
            FOR _ticks IN 1.._most_ticks LOOP
                EXIT WHEN (_tick <= _now) IS NOT TRUE;
                _tick := handle_tick(_s.name, _s.rule, _tick, _s.queue, _s.payload, tick_options(_s.name, _s.options, _tick));
            END LOOP;
            UPDATE schedule SET next_tick = _tick, last_error = NULL WHERE name = _s.name;
        EXCEPTION WHEN OTHERS THEN
            -- One schedule's trouble must not stop the others.
            UPDATE schedule SET last_error = SQLERRM, next_tick = _now + interval '1 second' WHERE name = _s.name;
        END;
    END LOOP;
    _next := (SELECT min((SELECT min(next_tick) FROM schedule WHERE queue = q AND payload IS NOT NULL AND NOT paused))
              FROM unnest(_queues) q);
    -- A tick that is due although the loop found none is locked by another transaction, which may yet roll back.
    RETURN CASE WHEN _next <= _now AND NOT FOUND THEN _now + interval '250 milliseconds' ELSE _next END;
END $$;

CREATE FUNCTION pgwake.time_out_waits(_queue text) RETURNS integer
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _now timestamptz := clock();
    _ids bigint[] := lock_tasks(ARRAY(
        SELECT id FROM work WHERE lane = ANY (ARRAY(SELECT lane FROM lanes(_queue, false))) AND queue = _queue AND trail ? 'steps'
          AND NOT EXISTS (SELECT FROM tasks
                          WHERE queue = _queue AND key IS NULL AND state = 'ready' AND NOT has_expired(expires_at, _now))), true);
BEGIN
    _ids := ARRAY(SELECT id FROM unnest(_ids) id WHERE suspended_for(id) = 'promise');
    PERFORM move_deadline(id, _now) FROM unnest(_ids) id;
    PERFORM requeue_tasks(_ids, array_fill(_now, ARRAY[cardinality(_ids)]));
    RETURN cardinality(_ids);
END $$;

CREATE FUNCTION pgwake.time_series(_queue text, _seconds double precision, _now timestamp with time zone DEFAULT pgwake.statement_clock()) RETURNS TABLE(at timestamp with time zone, step integer, done bigint, failed bigint, dead bigint, expired bigint, backlog bigint, backlog_age double precision, running bigint)
    LANGUAGE sql STABLE
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
    SELECT at, _step, sum(done), sum(failed), sum(dead), sum(expired), max(backlog), max(backlog_age), max(running)
    FROM (SELECT min(step) FROM rollup_steps() WHERE NOT is_by_job AND span >= seconds(_seconds)) s (_step),
         interval_start(_now - seconds(_seconds), _step) since, LATERAL (
        SELECT at, done, failed, dead, expired, backlog, backlog_age, running FROM rollup
        WHERE step = _step AND queue = _queue AND at >= since
        UNION ALL SELECT interval_start(at, _step), done, failed, dead, expired, NULL, NULL, NULL
        FROM metric_log WHERE _queue IN ('', queue) AND at >= since
        -- A sample that has no row for the queue found it idle.
        UNION ALL SELECT at, 0, 0, 0, 0, 0, 0, 0 FROM rollup WHERE step = _step AND queue = '' AND at >= since AND backlog IS NOT NULL
        UNION ALL SELECT at, 0, 0, 0, 0, NULL, NULL, NULL FROM generate_series(since, _now, seconds(_step)) at) points
    WHERE at <= _now GROUP BY at, _step ORDER BY at
$$;

CREATE FUNCTION pgwake.try_cancel(_id bigint) RETURNS text
    LANGUAGE sql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    AS $$
    SELECT begin_own_transaction();
    SELECT CASE WHEN remove_tasks(ARRAY[_id], '{scheduled, ready, running}', 'cancelled', _waits => false) > 0 THEN 'done'
                ELSE locked_or_lost(_id) END
$$;

CREATE FUNCTION pgwake.try_lock_keys(_queue text, _keys text[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
DECLARE
    _locked text[];
    _rowless text[];
BEGIN
    SELECT array_agg(k.key) FILTER (WHERE got.key IS NOT NULL),
           -- NOT EXISTS would let the planner read the whole table into a hash.
           array_agg(k.key) FILTER (WHERE got.key IS NULL AND (SELECT true FROM key_lease WHERE queue = _queue AND key = k.key) IS NULL
               AND (SELECT true FROM work WHERE ctid = (SELECT ctid FROM work WHERE queue = _queue AND key = k.key
                                                        ORDER BY order_at, order_id LIMIT 1) FOR UPDATE SKIP LOCKED))
    INTO _locked, _rowless
    FROM unnest(_keys) k (key) LEFT JOIN LATERAL (
        SELECT key FROM key_lease WHERE queue = _queue AND key = k.key FOR UPDATE SKIP LOCKED) got ON true;
    RETURN coalesce(_locked || insert_key_rows(_queue, _rowless), '{}');
END $$;

CREATE FUNCTION pgwake.try_lock_successor(_successor bigint) RETURNS boolean
    LANGUAGE sql STRICT
    RETURN COALESCE((SELECT true FROM pgwake.work WHERE (work.id = try_lock_successor._successor) FOR UPDATE OF work SKIP LOCKED), (NOT pgwake.is_replaced(_successor)));

CREATE FUNCTION pgwake.try_take_slot(_id bigint, _now timestamp with time zone) RETURNS boolean
    LANGUAGE sql
    AS $$
    UPDATE work SET slot = 'lost' WHERE id = (SELECT id FROM work WHERE id = _id AND lease_until <= _now FOR UPDATE SKIP LOCKED)
    RETURNING true
$$;

CREATE FUNCTION pgwake.turn_length(_range pgwake.scan_range, _now timestamp with time zone) RETURNS double precision
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (SELECT greatest(round(least(2 * avg(length), 1 + avg(length) * 0.1 / date_part('epoch', _now - min(at)))), 1)
            FROM (SELECT length, at FROM turn
                  WHERE lane = _range.lane AND priority = _range.top AND at >= _range.top_at AND at < _now ORDER BY at LIMIT 100) first);
END $$;

CREATE FUNCTION pgwake.unblock_turns(_queue text, _tenant text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO turn (lane, priority, tenant, at, covers_from, covers_id)
    SELECT l.lane, priority, tenant, clock(), covers_from, covers_id
    FROM tenant_lanes(ARRAY[_queue]) l, LATERAL (
        SELECT * FROM turn WHERE ~lane = ~l.lane AND tenant = _tenant AND is_blocked
        UNION ALL SELECT * FROM turn WHERE ~lane = ~l.lane AND tenant >= '' AND is_blocked AND _tenant IS NULL
        OFFSET 0) blocked;
    RETURN notify_consumers(_queue);
END $$;

CREATE FUNCTION pgwake.unfinished_rows(_queue text, _keyed boolean, _key text, _priority smallint, _after timestamp with time zone, _after_id bigint, _until timestamp with time zone) RETURNS TABLE(at timestamp with time zone, at_id bigint, place tid)
    LANGUAGE sql STABLE
    AS $$
    WITH unmoved AS NOT MATERIALIZED (
        SELECT scan_at, id, ctid, lane FROM work WHERE queue = _queue AND priority = _priority
          AND (scan_at, id) > (_after, _after_id) AND scan_at <= _until AND scan_at IN (due_at, 'infinity'))
    (SELECT scan_at, id, ctid FROM (
        (SELECT * FROM unmoved WHERE lane = lane_of(_queue, _keyed) ORDER BY 1, 2)
        UNION ALL (SELECT * FROM unmoved WHERE lane = lane_of(_queue, _keyed) | tenant_bit() ORDER BY 1, 2)
        UNION ALL (SELECT * FROM unmoved WHERE lane = lane_of(_queue, _keyed) | parked_bit() ORDER BY 1, 2)
        UNION ALL (SELECT * FROM unmoved WHERE lane = lane_of(_queue, _keyed) | tenant_bit() | parked_bit() ORDER BY 1, 2)
        UNION ALL (SELECT due_at, id, ctid, lane FROM work WHERE queue = _queue AND (key IS NOT NULL) = _keyed AND priority = _priority
                     AND (due_at, id) > (_after, _after_id) AND due_at <= _until AND scan_at <> due_at AND scan_at < 'infinity'
                     ORDER BY 1, 2)
        ) lanes WHERE _key IS NULL ORDER BY 1, 2)
    UNION ALL
    (SELECT order_at, order_id, ctid FROM work
     WHERE queue = _queue AND key = _key AND (order_at, order_id) > (_after, _after_id) ORDER BY 1, 2)
$$;

CREATE FUNCTION pgwake.unmark_shown(_session bigint, _after bigint, _until bigint, _shown_on bigint, _length bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _run run := (lock_run(_session))._run;
BEGIN
    UPDATE run_input SET shown_on = 0
    WHERE run = _run.id AND number > _after AND number <= _until AND shown_on = _shown_on AND shown_until > _length;
    RETURN 0;
END $$;

CREATE FUNCTION pgwake.used_priorities(_queue text, _keyed boolean, _lowest integer DEFAULT '-32768'::integer) RETURNS TABLE(priority smallint)
    LANGUAGE sql STABLE
    AS $$
    WITH RECURSIVE level (bound) AS (
        SELECT 32768
        UNION ALL
        SELECT (SELECT max(top.priority) FROM lanes(_queue, _keyed) l, LATERAL (
                    SELECT w.priority FROM work w WHERE w.lane = l.lane AND w.queue = _queue AND w.priority < bound
                    ORDER BY w.priority DESC, w.scan_at LIMIT 1) top)
        FROM level WHERE bound > _lowest
    )
    SELECT bound::smallint FROM level WHERE bound < 32768
$$;

CREATE FUNCTION pgwake.utc_offset(_time bigint) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN (date_part('timezone'::text, to_timestamp((_time)::double precision)))::bigint;

CREATE FUNCTION pgwake.wait_reason(_id bigint, _now timestamp with time zone) RETURNS TABLE(reason text, waits_for bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT reason, CASE reason WHEN 'group' THEN (options ->> 'after_group')::bigint WHEN 'key' THEN first END
    FROM work w,
    LATERAL (SELECT (SELECT id FROM key_front(w.queue, w.key, 1, _now) ORDER BY at, order_id LIMIT 1) AS first) front, LATERAL (
        SELECT CASE WHEN has_expired(start_by, _now) THEN 'expired'
                    WHEN scan_at = 'infinity' THEN CASE WHEN options ? 'after_group' THEN 'group' ELSE 'predecessor' END
                    WHEN state_of(w) = 'scheduled'
                        THEN coalesce(CASE WHEN trail ? 'steps' THEN suspended_for(id) END,
                                      CASE WHEN attempt > 0 THEN 'retry' ELSE 'delay' END)
                    WHEN EXISTS (SELECT FROM queue WHERE name = w.queue AND paused) THEN 'paused'
                    WHEN first <> _id THEN 'key' END AS reason OFFSET 0) why
    WHERE id = _id
$$;

CREATE FUNCTION pgwake.waiting_groups(_ids bigint[]) RETURNS SETOF bigint
    LANGUAGE sql STABLE
    AS $$
    SELECT id FROM unnest(_ids) id, LATERAL (
        SELECT FROM group_follower WHERE member_of = id AND task_id > 0 ORDER BY require_success LIMIT 1) f
$$;

CREATE FUNCTION pgwake.watch_leases(_lane bigint, _ids bigint[], _until timestamp with time zone) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
BEGIN
    INSERT INTO turn (lane, priority, at, is_timer, leases) VALUES (_lane, watch_priority(), _until, true, _ids);
END $$;

CREATE FUNCTION pgwake.watch_priority() RETURNS integer
    LANGUAGE sql IMMUTABLE
    RETURN '-32769'::integer;

CREATE FUNCTION pgwake.watches(_range pgwake.scan_range) RETURNS TABLE(place tid, at timestamp with time zone)
    LANGUAGE sql STABLE
    AS $$
    SELECT ctid, at FROM turn WHERE lane = _range.lane AND priority = watch_priority()
      AND at >= (SELECT coalesce(max(at), '-infinity') FROM unnest(_range.resume_at) at) ORDER BY at
$$;

CREATE FUNCTION pgwake.whole_lane(_lane bigint) RETURNS pgwake.scan_range
    LANGUAGE sql IMMUTABLE
    RETURN ROW(_lane, NULL::integer, NULL::timestamp with time zone, NULL::bigint, NULL::integer[], NULL::timestamp with time zone[], NULL::bigint[])::pgwake.scan_range;

CREATE FUNCTION pgwake.withdraw_inputs(_session bigint, _after bigint, _until bigint, _silent bigint[]) RETURNS bigint
    LANGUAGE plpgsql
    SET search_path TO 'pgwake', 'pg_temp'
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET enable_hashjoin TO 'off'
    SET enable_mergejoin TO 'off'
    SET jit TO 'off'
    SET row_security TO 'off'
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    _run run := (lock_run(_session))._run;
    _lists bigint[] := ARRAY(SELECT id FROM run_session
                             WHERE run = _run.id AND role = 'list' AND NOT has_ended AND lines > 0 AND id <> ALL (_silent));
    _numbers bigint[];
    _tasks bigint[];
    _running bigint[];
    _survivors bigint[];
BEGIN
    SELECT array_agg(i.number), array_agg(t.id), array_agg(t.id) FILTER (WHERE t.state = 'running')
    INTO _numbers, _tasks, _running
    FROM (SELECT number, state, task_id FROM run_input
          WHERE run = _run.id AND number > _after AND number <= _until AND task_id IS NOT NULL
            AND NOT EXISTS (SELECT FROM unnest(_lists) l WHERE is_on_list(l, digest, occurrence)) OFFSET 0) i,
         LATERAL (SELECT id, state, worker, started_at FROM tasks WHERE id = i.task_id OFFSET 0) t
    WHERE t.state IN ('scheduled', 'ready') OR (t.state = 'running' AND NOT EXISTS (
        SELECT FROM run_session s
        WHERE s.run = _run.id AND NOT s.has_ended AND s.holder = t.worker AND s.started_at <= t.started_at));
    PERFORM cancel(id) FROM unnest(_running) id;
    PERFORM delete_input_tasks(_tasks);
    -- A task that was claimed meanwhile is still there. A failed input had a waiting task only if an operator retried it.
    _survivors := ARRAY(SELECT id FROM tasks WHERE id = ANY (_tasks));
    UPDATE run_input
    SET task_id = NULL, state = CASE WHEN state = 'failed' THEN 'pending' ELSE state END
    WHERE run = _run.id AND number = ANY (_numbers) AND task_id <> ALL (_survivors);
    RETURN 0;
END $$;

CREATE VIEW pgwake.attempts AS
 SELECT failure.task_id,
    failure.attempt,
    failure.worker,
    failure.started_at,
    failure.ended_at,
    failure.error
   FROM pgwake.failure
  WHERE ((failure.attempt IS NOT NULL) AND (NOT (EXISTS ( SELECT
           FROM pgwake.finished
          WHERE ((finished.id = failure.task_id) AND (finished.delete_at <= pgwake.statement_clock()))))));

CREATE UNLOGGED TABLE pgwake.commit_notification (
    topic text NOT NULL
);

ALTER TABLE ONLY pgwake.commit_notification REPLICA IDENTITY FULL;

CREATE TABLE pgwake.dispatch (
    second bigint NOT NULL,
    tasks bigint NOT NULL,
    newest_due timestamp with time zone NOT NULL,
    backend integer NOT NULL,
    keyed boolean NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    reach pgwake.scan_position,
    lease_until timestamp with time zone
)
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000');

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
    id boolean DEFAULT true NOT NULL,
    version bigint NOT NULL
);

CREATE TABLE pgwake.group_result (
    group_id bigint NOT NULL,
    task_id bigint NOT NULL,
    result bytea NOT NULL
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
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='1000');
ALTER TABLE ONLY pgwake.limit_usage ALTER COLUMN holders SET STORAGE EXTERNAL;

CREATE TABLE pgwake.metric_step (
    name text NOT NULL COLLATE pg_catalog."C",
    ran_at timestamp with time zone NOT NULL
);

CREATE TABLE pgwake.repair_step (
    id bigint NOT NULL,
    tasks bigint NOT NULL,
    at timestamp with time zone NOT NULL
);

CREATE TABLE pgwake.run_file (
    run bigint NOT NULL,
    name bytea NOT NULL,
    editor bigint
);

CREATE TABLE pgwake.run_output (
    run bigint NOT NULL,
    id bigint NOT NULL,
    part integer NOT NULL,
    stdout bytea NOT NULL,
    stderr bytea NOT NULL
);

CREATE VIEW pgwake.schedules AS
 SELECT schedule.name,
    (schedule.payload IS NOT NULL) AS stored,
    schedule.queue,
    schedule.cron,
    (schedule.rule).zone AS zone,
    (schedule.rule).every AS every,
    schedule.missed,
    schedule.skip_while_unfinished,
    schedule.paused,
    schedule.ticked_at AS last_tick,
        CASE
            WHEN (NOT schedule.paused) THEN schedule.next_tick
            ELSE NULL::timestamp with time zone
        END AS next_tick,
    schedule.last_task,
    schedule.skipped,
    schedule.last_error,
    (schedule.options ->> 'key'::text) AS key,
    schedule.payload
   FROM pgwake.schedule;

CREATE TABLE pgwake.step_call (
    task_id bigint NOT NULL,
    token bigint NOT NULL,
    calls integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C"
);

CREATE VIEW pgwake.tasks AS
 SELECT t.id,
    t.queue,
    t.key,
    t.state,
    t.attempt,
    t.max_attempts,
    (t.priority)::integer AS priority,
    t.payload,
    COALESCE(t.final_error, ( SELECT f.error
           FROM pgwake.failure f
          WHERE (t.needs_finish AND (f.task_id = t.id))
          ORDER BY f.id DESC
         LIMIT 1)) AS last_error,
    t.result,
    ((t.options ->> 'dedup_key'::text) COLLATE "C") AS dedup_key,
    pgwake.seconds(((t.options -> 'keep'::text))::double precision) AS keep,
    t.created_at,
    t.due_at,
    t.finished_at,
    t.job,
    (t.options -> 'headers'::text) AS headers,
    t.tenant,
    t.start_by AS expires_at,
    t.group_id,
        CASE
            WHEN (t.state = 'running'::text) THEN t.worker
            ELSE NULL::text
        END AS worker,
        CASE
            WHEN (t.state = 'running'::text) THEN t.started_at
            ELSE NULL::timestamp with time zone
        END AS started_at,
    ((t.options -> 'after_group'::text))::bigint AS after_group,
    ((t.trail -> 'progress_count'::text))::bigint AS progress_count,
    (t.trail ->> 'progress_note'::text) AS progress_note,
        CASE
            WHEN (t.state = 'running'::text) THEN t.lease_until
            ELSE NULL::timestamp with time zone
        END AS lease_until
   FROM pgwake.stored_task t
  WHERE (NOT t.is_outdated);

CREATE TABLE pgwake.turn (
    lane bigint NOT NULL,
    at timestamp with time zone NOT NULL,
    id bigint DEFAULT nextval('pgwake.row_id'::regclass) NOT NULL,
    covers_from timestamp with time zone,
    covers_id bigint,
    covers_until timestamp with time zone,
    priority integer NOT NULL,
    served integer DEFAULT 0 NOT NULL,
    length integer DEFAULT 0 NOT NULL,
    is_timer boolean DEFAULT false NOT NULL,
    is_blocked boolean DEFAULT false NOT NULL,
    tenant text COLLATE pg_catalog."C",
    leases bigint[]
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='10000', autovacuum_vacuum_cost_delay='1', vacuum_index_cleanup='on');
ALTER TABLE ONLY pgwake.turn ALTER COLUMN leases SET STORAGE EXTERNAL;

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
        CASE
            WHEN (heartbeat.seen_at > (pgwake.statement_clock() - '00:01:00'::interval)) THEN heartbeat.busy_threads
            ELSE 0
        END AS busy_threads,
        CASE
            WHEN heartbeat.listening THEN 'listening'::text
            ELSE 'polling'::text
        END AS wake_mode,
    heartbeat.started_at,
    heartbeat.seen_at,
    (heartbeat.seen_at > (pgwake.statement_clock() - '00:01:00'::interval)) AS alive
   FROM pgwake.heartbeat
  WHERE (heartbeat.seen_at > (pgwake.statement_clock() - '01:00:00'::interval));

INSERT INTO pgwake.dedup VALUES (1, '2126-12-06 11:16:52.373115+00', '2126-12-06 11:16:52.373115+00', 'plain', 'done', '0:');
INSERT INTO pgwake.dedup VALUES (7, '2126-12-06 11:16:52.401286+00', '2126-12-06 11:16:52.401286+00', 'keyed', 'done', '0:');

INSERT INTO pgwake.dispatch VALUES (1798629412, 3, '2026-12-30 11:16:52.399922+00', 4147, false, 'plain', '(0,"2026-12-30 11:16:52.399922+00",4)', '2126-12-06 11:16:52.400196+00');
INSERT INTO pgwake.dispatch VALUES (1798629412, 3, '2026-12-30 11:16:52.42429+00', 4147, true, 'keyed', NULL, '2126-12-06 11:16:52.424717+00');
INSERT INTO pgwake.dispatch VALUES (1798629412, 1, '2026-12-30 11:16:52.426384+00', 4147, false, 'flows', '(0,"2026-12-30 11:16:52.426384+00",13)', '2126-12-06 11:16:52.426612+00');
INSERT INTO pgwake.dispatch VALUES (1798629412, 2, '2026-12-30 11:16:52.65469+00', 4192, false, 'run-batch', '(0,"2026-12-30 11:16:52.65469+00",18)', '2026-12-30 11:17:22.66565+00');

INSERT INTO pgwake.failure VALUES (2, 1, '2026-12-30 11:16:52.393336+00', '2026-12-30 11:16:52.395029+00', 1, 'host:1', 'it failed');
INSERT INTO pgwake.failure VALUES (8, 2, '2026-12-30 11:16:52.41803+00', '2026-12-30 11:16:52.419357+00', 1, 'host:1', 'it failed');
INSERT INTO pgwake.failure VALUES (18, 4, '2026-12-30 11:16:52.66565+00', '2026-12-30 11:16:52.709443+00', 1, 'host:4181', 'exit status 1');

INSERT INTO pgwake.finished VALUES (1, '2026-12-30 11:16:52.370317+00', '2026-12-30 11:16:52.386804+00', '2126-12-06 11:16:52.386804+00', 1, 10, 0, 'done', 'plain', NULL, '\x646f6e65', NULL, NULL, NULL, NULL, '{"keep": 3153600000, "dedup_key": "done", "dedup_window": 3153600000}', NULL, NULL, '\x726573756c74');
INSERT INTO pgwake.finished VALUES (2, '2026-12-30 11:16:52.391991+00', '2026-12-30 11:16:52.396267+00', NULL, 1, 10, 0, 'dead', 'plain', NULL, '\x64656164', NULL, NULL, NULL, NULL, NULL, NULL, 'it failed', NULL);
INSERT INTO pgwake.finished VALUES (3, '2026-12-30 11:16:52.397073+00', '2026-12-30 11:16:52.398191+00', '2126-12-06 11:16:52.398191+00', 0, 10, 0, 'cancelled', 'plain', NULL, '\x63616e63656c6c6564', NULL, NULL, NULL, NULL, '{"keep": 3153600000}', NULL, NULL, NULL);
INSERT INTO pgwake.finished VALUES (7, '2026-12-30 11:16:52.401119+00', '2026-12-30 11:16:52.413558+00', '2126-12-06 11:16:52.413558+00', 1, 10, 0, 'done', 'keyed', NULL, '\x646f6e65', 'done', NULL, NULL, NULL, '{"keep": 3153600000, "dedup_key": "done", "dedup_window": 3153600000}', NULL, NULL, '\x726573756c74');
INSERT INTO pgwake.finished VALUES (8, '2026-12-30 11:16:52.417533+00', '2026-12-30 11:16:52.419529+00', NULL, 1, 10, 0, 'dead', 'keyed', NULL, '\x64656164', 'dead', NULL, NULL, NULL, NULL, NULL, 'it failed', NULL);
INSERT INTO pgwake.finished VALUES (9, '2026-12-30 11:16:52.420005+00', '2026-12-30 11:16:52.421482+00', '2126-12-06 11:16:52.421482+00', 0, 10, 0, 'cancelled', 'keyed', NULL, '\x63616e63656c6c6564', 'cancelled', NULL, NULL, NULL, '{"keep": 3153600000}', NULL, NULL, NULL);
INSERT INTO pgwake.finished VALUES (18, '2026-12-30 11:16:52.65469+00', '2026-12-30 11:16:52.711517+00', NULL, 1, 1, 0, 'dead', 'run-batch', NULL, '\x626164', NULL, NULL, NULL, NULL, '{"headers": {"run": "1744541717742962607", "run-job": "2"}}', NULL, 'exit status 1', NULL);

INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 1);
INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 2);
INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 3);
INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 4);
INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 5);
INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 6);
INSERT INTO pgwake.group_counter VALUES (14, 0, 0, 0, 0, 0, 0, NULL, NULL, 7);
INSERT INTO pgwake.group_counter VALUES (14, 1, 0, 0, 0, 0, 0, NULL, NULL, 0);

INSERT INTO pgwake.group_follower VALUES (16, 14, NULL, true);

INSERT INTO pgwake.key_lease VALUES ('keyed', 'running', '{10}', NULL, NULL, NULL);

INSERT INTO pgwake.limit_override VALUES ('features', true, 'acme', 2, NULL, NULL, NULL, false, NULL);

INSERT INTO pgwake.metric_log VALUES ('2026-12-30 11:16:52.683238+00', 0.01096, 0.017588, 1, 0, 0, 0, 3, 3, 'run-batch', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-30 11:16:52.710683+00', 0.01096, 0.043793, 0, 1, 0, 0, 3, 4, 'run-batch', '');
INSERT INTO pgwake.metric_log VALUES ('2026-12-30 11:16:52.713482+00', NULL, NULL, 0, 0, 1, 0, NULL, NULL, 'run-batch', '');

INSERT INTO pgwake.metric_step VALUES ('fold', '2026-12-30 11:16:52.674602+00');

INSERT INTO pgwake.queue VALUES ('plain', true, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.queue VALUES ('features', false, NULL, 5, NULL, NULL, NULL, NULL, NULL);

INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:15:00+00', '2027-01-06 11:30:00+00', 1, 1, 1, 0, 0.009569000000000001, 0.009956, NULL, NULL, NULL, 900, 'plain', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:00:00+00', '2027-01-06 12:00:00+00', 1, 1, 1, 0, 0.001107, 0.013156, NULL, NULL, NULL, 3600, 'keyed', '', '{2,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}', '{0,1,0,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}');
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:16:00+00', '2026-12-30 17:17:00+00', 2, 2, 2, 0, 0.010676000000000001, 0.023112, NULL, NULL, NULL, 60, '', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:16:50+00', '2026-12-30 11:32:00+00', 2, 2, 2, 0, 0.010676000000000001, 0.023112, NULL, NULL, NULL, 10, '', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:16:50+00', '2026-12-30 11:32:00+00', 1, 1, 1, 0, 0.009569000000000001, 0.009956, NULL, NULL, NULL, 10, 'plain', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:15:00+00', '2027-01-06 11:30:00+00', 1, 1, 1, 0, 0.001107, 0.013156, NULL, NULL, NULL, 900, 'keyed', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2000-01-01 00:00:00+00', '2027-01-06 12:00:00+00', 1, 1, 1, 0, 0.009569000000000001, 0.009956, NULL, NULL, NULL, 0, 'plain', '', '{0,1,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}', '{0,1,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}');
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:16:50+00', '2026-12-30 11:32:00+00', 1, 1, 1, 0, 0.001107, 0.013156, NULL, NULL, NULL, 10, 'keyed', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:16:00+00', '2026-12-30 17:17:00+00', 1, 1, 1, 0, 0.009569000000000001, 0.009956, NULL, NULL, NULL, 60, 'plain', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:16:00+00', '2026-12-30 17:17:00+00', 1, 1, 1, 0, 0.001107, 0.013156, NULL, NULL, NULL, 60, 'keyed', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2000-01-01 00:00:00+00', '2027-01-06 12:00:00+00', 1, 1, 1, 0, 0.001107, 0.013156, NULL, NULL, NULL, 0, 'keyed', '', '{2,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}', '{0,1,0,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}');
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:15:00+00', '2027-01-06 11:30:00+00', 2, 2, 2, 0, 0.010676000000000001, 0.023112, NULL, NULL, NULL, 900, '', '', NULL, NULL);
INSERT INTO pgwake.rollup VALUES ('2026-12-30 11:00:00+00', '2027-01-06 12:00:00+00', 1, 1, 1, 0, 0.009569000000000001, 0.009956, NULL, NULL, NULL, 3600, 'plain', '', '{0,1,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}', '{0,1,1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}');

INSERT INTO pgwake.run VALUES (1744541717742962607, 'run-batch', '\x7368202d6320276563686f20222431223b20746573742022243122203d20676f6f642720736820277b7d27', true, 2, 7914767254678170595, true, 1, '2026-12-30 11:16:52.633679+00', '2026-12-30 11:16:52.716057+00');

INSERT INTO pgwake.run_input VALUES (1744541717742962607, 1, '1f29b481-58bd-bc23-3043-d941398c6e29', 7914767254678170595, NULL, NULL, '2026-12-30 11:16:52.680053+00', NULL, 6276226071159117948, 490, NULL, 0, 1, 'done', '\x676f6f64', NULL, '\x676f6f640a', NULL);
INSERT INTO pgwake.run_input VALUES (1744541717742962607, 2, 'd9ae3a95-d631-ac39-7943-4b8378d33281', 7914767254678170595, 18, NULL, '2026-12-30 11:16:52.705004+00', NULL, 6276226071159117948, 494, NULL, 0, 1, 'failed', '\x626164', '\x65786974207374617475732031', '\x6261640a', NULL);

INSERT INTO pgwake.run_line VALUES (7914767254678170595, 1, 1, '1f29b481-58bd-bc23-3043-d941398c6e29', 1, 'pending', false);
INSERT INTO pgwake.run_line VALUES (7914767254678170595, 2, 2, 'd9ae3a95-d631-ac39-7943-4b8378d33281', 1, 'pending', false);

INSERT INTO pgwake.run_session VALUES (7914767254678170595, 1744541717742962607, 'list', 'host:4181', -225208426, '00:00:30', '2026-12-30 11:16:52.633679+00', '2026-12-30 11:16:52.716057+00', 2, 0, true);

INSERT INTO pgwake.schedule VALUES ('nightly', '(,UTC,t,{0},{0},{3},"{268435455,268435455,268435455,268435455,268435455,268435455,268435455,536870911,536870911,536870911,536870911,536870911,536870911,536870911,1073741823,1073741823,1073741823,1073741823,1073741823,1073741823,1073741823,2147483647,2147483647,2147483647,2147483647,2147483647,2147483647,2147483647}","{1,2,3,4,5,6,7,8,9,10,11,12}",)', '0 3 * * *', 'latest', false, false, '2026-12-30 11:16:52.606772+00', '2026-12-31 03:00:00+00', NULL, NULL, 0, NULL, 'reports', '\x78', '{}');

INSERT INTO pgwake.step VALUES (13, '2026-12-30 11:16:52.427034+00', '2026-12-30 11:16:52.427034+00', NULL, NULL, NULL, 0, 'run', 'charge', NULL, '\x63685f3137');
INSERT INTO pgwake.step VALUES (13, '2026-12-30 11:16:52.428466+00', NULL, '2126-12-06 11:16:52.428466+00', 7, NULL, 0, 'wait', 'paid', 'payment/ch_17', NULL);

INSERT INTO pgwake.task_group VALUES (14, '2026-12-30 11:16:52.51977+00', '2026-12-30 11:16:52.586948+00', NULL, '7 days', NULL);

INSERT INTO pgwake.turn VALUES (4856090959420804074, '2026-12-30 11:16:52.543389+00', 3, '2026-12-30 11:16:52.536826+00', 15, NULL, 0, 0, 0, false, false, 'acme', NULL);

INSERT INTO pgwake.work VALUES (4, -7930943439143104584, '2026-12-30 11:16:52.399922+00', '2026-12-30 11:16:52.399922+00', '2026-12-30 11:16:52.399922+00', 1, 10, 0, false, false, true, 'plain', 7, '2126-12-06 11:16:52.400196+00', '2026-12-30 11:16:52.400196+00', 'host:1', NULL, '\x72756e6e696e67', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (5, -7930943439143104584, '2026-12-30 11:16:52.400571+00', '2026-12-30 11:16:52.400571+00', '2026-12-30 11:16:52.400571+00', 0, 10, 0, false, false, true, 'plain', NULL, NULL, NULL, NULL, NULL, '\x7265616479', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (6, -7930943439143104584, '2126-12-06 11:16:52.400785+00', '2126-12-06 11:16:52.400785+00', '2026-12-30 11:16:52.400785+00', 0, 10, 0, true, false, true, 'plain', NULL, NULL, NULL, NULL, NULL, '\x7363686564756c6564', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (10, 2713363413686165657, '2026-12-30 11:16:52.42429+00', '2026-12-30 11:16:52.42429+00', '2026-12-30 11:16:52.42429+00', 1, 10, 0, false, true, true, 'keyed', 7, '2126-12-06 11:16:52.424717+00', '2026-12-30 11:16:52.424717+00', 'host:1', NULL, '\x72756e6e696e67', 'running', '1970-01-01 00:00:00+00', 10, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (11, 2713363413686165657, '2026-12-30 11:16:52.425783+00', '2026-12-30 11:16:52.425783+00', '2026-12-30 11:16:52.425783+00', 0, 10, 0, false, true, true, 'keyed', NULL, NULL, NULL, NULL, NULL, '\x7265616479', 'ready', '1970-01-01 00:00:00+00', 11, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (12, 2713363413686165657, '2126-12-06 11:16:52.426105+00', '2126-12-06 11:16:52.426105+00', '2026-12-30 11:16:52.426105+00', 0, 10, 0, true, true, true, 'keyed', NULL, NULL, NULL, NULL, NULL, '\x7363686564756c6564', 'scheduled', '2126-12-06 11:16:52.426105+00', 12, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgwake.work VALUES (13, 1331169097176053872, '2126-12-06 11:16:52.428466+00', '2126-12-06 11:16:52.428466+00', '2026-12-30 11:16:52.426384+00', 0, 10, 0, true, true, true, 'flows', NULL, NULL, NULL, NULL, NULL, '\x6f72646572', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"steps": true}');
INSERT INTO pgwake.work VALUES (15, 4856090959420804074, '2026-12-30 11:16:52.536826+00', '2026-12-30 11:16:52.536826+00', '2026-12-30 11:16:52.536826+00', 0, 10, 0, false, false, true, 'features', NULL, NULL, NULL, NULL, 'resize', '\x6d656d626572', NULL, NULL, NULL, 'acme', NULL, 14, NULL, '{"headers": {"trace": "t1"}}', NULL);
INSERT INTO pgwake.work VALUES (16, 4856090959420804072, 'infinity', '2026-12-30 11:16:52.562867+00', '2026-12-30 11:16:52.562867+00', 0, 10, 0, false, true, true, 'features', NULL, NULL, NULL, NULL, NULL, '\x666f6c6c6f776572', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"after_group": 14}', NULL);

SELECT pg_catalog.setval('pgwake.row_id', 4, true);

SELECT pg_catalog.setval('pgwake.task_id', 18, true);

ALTER TABLE ONLY pgwake.dedup
    ADD CONSTRAINT dedup_pkey PRIMARY KEY (queue, dedup_key, scope);

ALTER TABLE ONLY pgwake.dispatch
    ADD CONSTRAINT dispatch_pkey PRIMARY KEY (second, queue, keyed, backend);

ALTER TABLE ONLY pgwake.failure
    ADD CONSTRAINT failure_pkey PRIMARY KEY (task_id, id);

ALTER TABLE ONLY pgwake.finished
    ADD CONSTRAINT finished_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.group_counter
    ADD CONSTRAINT group_counter_pkey PRIMARY KEY (group_id, slot);

ALTER TABLE ONLY pgwake.group_follower
    ADD CONSTRAINT group_follower_pkey PRIMARY KEY (task_id);

ALTER TABLE ONLY pgwake.group_former_follower
    ADD CONSTRAINT group_former_follower_pkey PRIMARY KEY (group_id, task_id);

ALTER TABLE ONLY pgwake.group_graph
    ADD CONSTRAINT group_graph_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.group_result
    ADD CONSTRAINT group_result_pkey PRIMARY KEY (group_id, task_id);

ALTER TABLE ONLY pgwake.heartbeat
    ADD CONSTRAINT heartbeat_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.key_lease
    ADD CONSTRAINT key_lease_pkey PRIMARY KEY (queue, key);

ALTER TABLE ONLY pgwake.limit_override
    ADD CONSTRAINT limit_override_pkey PRIMARY KEY (queue, per_tenant, tenant);

ALTER TABLE ONLY pgwake.limit_usage
    ADD CONSTRAINT limit_usage_pkey PRIMARY KEY (queue, per_tenant, tenant);

ALTER TABLE ONLY pgwake.metric_step
    ADD CONSTRAINT metric_step_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.promise
    ADD CONSTRAINT promise_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.queue
    ADD CONSTRAINT queue_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.repair_step
    ADD CONSTRAINT repair_step_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.rollup
    ADD CONSTRAINT rollup_pkey PRIMARY KEY (step, queue, at, job);

ALTER TABLE ONLY pgwake.run_file
    ADD CONSTRAINT run_file_pkey PRIMARY KEY (run, name);

ALTER TABLE ONLY pgwake.run_input
    ADD CONSTRAINT run_input_pkey PRIMARY KEY (run, number);

ALTER TABLE ONLY pgwake.run_line
    ADD CONSTRAINT run_line_pkey PRIMARY KEY (session, "position");

ALTER TABLE ONLY pgwake.run
    ADD CONSTRAINT run_name_key UNIQUE (name);

ALTER TABLE ONLY pgwake.run_output
    ADD CONSTRAINT run_output_pkey PRIMARY KEY (run, id, part);

ALTER TABLE ONLY pgwake.run
    ADD CONSTRAINT run_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.run_session
    ADD CONSTRAINT run_session_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.schedule
    ADD CONSTRAINT schedule_pkey PRIMARY KEY (name);

ALTER TABLE ONLY pgwake.step_call
    ADD CONSTRAINT step_call_pkey PRIMARY KEY (task_id, name);

ALTER TABLE ONLY pgwake.step
    ADD CONSTRAINT step_pkey PRIMARY KEY (task_id, name, occurrence);

ALTER TABLE ONLY pgwake.task_group
    ADD CONSTRAINT task_group_pkey PRIMARY KEY (id);

ALTER TABLE ONLY pgwake.work
    ADD CONSTRAINT work_pkey PRIMARY KEY (id);

CREATE INDEX dedup_outdated ON pgwake.dedup USING btree (forget_at) WHERE (forget_at IS NOT NULL);

CREATE INDEX finished_dead ON pgwake.finished USING btree (finished_at, id) WHERE ((state = 'dead'::text) AND (attempt >= 0));

CREATE INDEX finished_group ON pgwake.finished USING btree (group_id, state, id) WHERE (group_id IS NOT NULL);

CREATE INDEX finished_order ON pgwake.finished USING btree (queue, state, finished_at, id) WHERE (queue IS NOT NULL);

CREATE INDEX finished_outdated ON pgwake.finished USING btree (delete_at) WHERE (delete_at IS NOT NULL);

CREATE INDEX finished_version ON pgwake.finished USING btree (((options ->> 'dedup_key'::text)) COLLATE "C", COALESCE(tenant, ''::text)) WHERE ((state = 'dead'::text) AND ((options ->> 'dedup_key'::text) IS NOT NULL));

CREATE INDEX group_change_own ON pgwake.group_change USING btree (xact, group_id, may_add);

CREATE INDEX group_follower_edge ON pgwake.group_follower USING btree (group_id, member_of) WHERE (member_of IS NOT NULL);

CREATE INDEX group_follower_member ON pgwake.group_follower USING btree (member_of, require_success) WHERE ((member_of IS NOT NULL) AND (task_id > 0));

CREATE INDEX group_follower_order ON pgwake.group_follower USING btree (group_id, task_id) WHERE (group_id IS NOT NULL);

CREATE INDEX group_unfinished ON pgwake.group_counter USING btree (group_id) WHERE ((slot = 0) AND (finished_at IS NULL));

CREATE INDEX group_upkeep ON pgwake.group_counter USING btree (upkeep_at) WHERE (upkeep_at IS NOT NULL);

CREATE INDEX key_lease_revoked ON pgwake.key_lease USING btree (revoked_id) WHERE (revoked_id IS NOT NULL);

CREATE INDEX limit_override_hold ON pgwake.limit_override USING btree (held_until) WHERE (held_until IS NOT NULL);

CREATE INDEX limit_usage_outdated ON pgwake.limit_usage USING btree (forget_at);

CREATE INDEX promise_upkeep ON pgwake.promise USING btree (upkeep_at);

CREATE INDEX repair_step_outdated ON pgwake.repair_step USING btree (at);

CREATE INDEX rollup_outdated ON pgwake.rollup USING btree (delete_at);

CREATE UNIQUE INDEX run_input_digest ON pgwake.run_input USING btree (digest, ((run + 0)), occurrence);

CREATE UNIQUE INDEX run_line_digest ON pgwake.run_line USING btree (digest, ((session + 0)), occurrence);

CREATE INDEX schedule_due ON pgwake.schedule USING btree (queue, next_tick) WHERE ((payload IS NOT NULL) AND (NOT paused));

CREATE INDEX schedule_handled ON pgwake.schedule USING btree (queue, handled_until) WHERE ((payload IS NOT NULL) AND (NOT paused));

CREATE INDEX step_child ON pgwake.step USING btree (child) WHERE (child IS NOT NULL);

CREATE INDEX step_waiting ON pgwake.step USING btree (promise) WHERE ((promise IS NOT NULL) AND (finished_at IS NULL));

CREATE UNIQUE INDEX turn_due ON pgwake.turn USING btree (lane, priority DESC, at, id);

ALTER TABLE ONLY pgwake.turn REPLICA IDENTITY USING INDEX turn_due;

CREATE INDEX turn_tenant ON pgwake.turn USING btree (((~ lane)), tenant, is_blocked, priority, at) WHERE (tenant IS NOT NULL);

CREATE INDEX work_due ON pgwake.work USING btree (lane, priority DESC, scan_at, id) WHERE (lane IS NOT NULL);

CREATE INDEX work_expiry ON pgwake.work USING btree (start_by) WHERE (start_by IS NOT NULL);

CREATE INDEX work_group ON pgwake.work USING btree (group_id, id) WHERE (group_id IS NOT NULL);

CREATE INDEX work_key ON pgwake.work USING btree (queue, key, order_at, order_id) WHERE (key IS NOT NULL);

CREATE INDEX work_moved ON pgwake.work USING btree (queue, priority DESC, due_at, id) WHERE ((scan_at <> due_at) AND (scan_at < 'infinity'::timestamp with time zone));

CREATE INDEX work_tenant ON pgwake.work USING btree (((~ lane)), hashtextextended(tenant, (priority)::bigint), scan_at, id) WHERE (tenant IS NOT NULL);

CREATE CONSTRAINT TRIGGER apply_group_changes AFTER INSERT ON pgwake.group_change DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (((new.group_id IS NULL) OR pgwake.is_own_transaction())) EXECUTE FUNCTION pgwake.apply_group_changes();

CREATE CONSTRAINT TRIGGER defer_group_changes AFTER INSERT ON pgwake.group_change DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (((new.group_id IS NOT NULL) AND (NOT pgwake.is_own_transaction()))) EXECUTE FUNCTION pgwake.defer_group_changes();

CREATE CONSTRAINT TRIGGER deliver_on_commit AFTER INSERT ON pgwake.promise DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pgwake.deliver_on_commit();

CREATE CONSTRAINT TRIGGER notify_last AFTER INSERT ON pgwake.commit_notification DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pgwake.notify_last();

CREATE CONSTRAINT TRIGGER notify_on_commit AFTER INSERT ON pgwake.work DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (new.notifies) EXECUTE FUNCTION pgwake.notify_on_commit();

REVOKE ALL ON FUNCTION pgwake.apply_group_changes() FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.apply_group_changes() TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.close_group(id bigint) FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.close_group(id bigint) TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.create_group(_id bigint, _name text, _keep double precision, _is_closed boolean) FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.create_group(_id bigint, _name text, _keep double precision, _is_closed boolean) TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.defer_group_changes() FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.defer_group_changes() TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.deliver_on_commit() FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.deliver_on_commit() TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.enqueue_declared_tick(_name text, _rule pgwake.tick_rule, _tick timestamp with time zone, _queue text, _payload bytea, _options jsonb) FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.enqueue_declared_tick(_name text, _rule pgwake.tick_rule, _tick timestamp with time zone, _queue text, _payload bytea, _options jsonb) TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.enqueue_many(queue text, payloads bytea[], options jsonb[], autocommit boolean, OUT ids bigint[], OUT duplicates text[]) FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.enqueue_many(queue text, payloads bytea[], options jsonb[], autocommit boolean, OUT ids bigint[], OUT duplicates text[]) TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.next_declared_tick(_name text, _rule pgwake.tick_rule, _cron text, _missed text, _skip boolean, _declares boolean, OUT tick timestamp with time zone, OUT due_in double precision) FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.next_declared_tick(_name text, _rule pgwake.tick_rule, _cron text, _missed text, _skip boolean, _declares boolean, OUT tick timestamp with time zone, OUT due_in double precision) TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.next_group_id() FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.next_group_id() TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.notify_last() FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.notify_last() TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.notify_on_commit() FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.notify_on_commit() TO pg_write_all_data;

REVOKE ALL ON FUNCTION pgwake.resolve(name text, value bytea, autocommit boolean) FROM PUBLIC;
GRANT ALL ON FUNCTION pgwake.resolve(name text, value bytea, autocommit boolean) TO pg_write_all_data;

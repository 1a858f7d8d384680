-- Public: every schedule, stored or declared in code.
CREATE OR REPLACE VIEW schedules AS
SELECT name, true AS stored, queue, cron, (rule).zone, (rule).every, missed, skip_while_unfinished, paused,
       ticked_at AS last_tick, CASE WHEN NOT paused THEN next_tick END AS next_tick, last_task, skipped, last_error,
       key, payload
FROM stored_schedule
UNION ALL
SELECT name, false, queue, cron, zone, every, missed, skip_while_unfinished, paused,
       ticked_at, CASE WHEN NOT paused AND next_tick > last_tick THEN next_tick END, last_task, skipped, NULL,
       NULL, NULL
FROM schedule
WHERE NOT stored;

CREATE OR REPLACE FUNCTION is_unfinished(_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tasks WHERE id = _id AND finished_at IS NULL);
END $$;

-- Schedules declared in code. The client works out their ticks.

-- Records a schedule's rule, and that ticks up to _start are not to be enqueued. It returns false if
-- last_tick is no longer _seen, since another process has then acted on newer information.
CREATE OR REPLACE FUNCTION declare_schedule(
    _name text, _cron text, _zone text, _every interval, _missed text, _skip boolean, _next timestamptz,
    _seen timestamptz, _start timestamptz) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    INSERT INTO schedule AS s (name, last_tick, cron, zone, every, missed, skip_while_unfinished, next_tick)
    VALUES (_name, _start, _cron, _zone, _every, _missed, _skip, _next)
    ON CONFLICT (name) DO UPDATE
    SET last_tick = _start, cron = _cron, zone = _zone, every = _every, missed = _missed,
        skip_while_unfinished = _skip, next_tick = _next
    WHERE s.last_tick = _seen AND NOT s.stored;
    RETURN FOUND;
END $$;

-- Locks a schedule that has not had _tick. True tells the caller to enqueue its task.
CREATE OR REPLACE FUNCTION begin_tick(_name text, _tick timestamptz, _skip boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _schedule schedule;
BEGIN
    SELECT * INTO _schedule FROM schedule WHERE name = _name AND last_tick < _tick AND NOT stored FOR UPDATE;
    RETURN FOUND AND NOT _schedule.paused AND NOT (_skip AND is_unfinished(_schedule.last_task));
END $$;

-- Follows begin_tick in its statement. _task is NULL if the tick was left out.
CREATE OR REPLACE FUNCTION end_tick(
    _name text, _cron text, _zone text, _every interval, _missed text, _skip boolean, _next timestamptz,
    _tick timestamptz, _queue text, _task bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    UPDATE schedule
    SET last_tick = _tick, cron = _cron, zone = _zone, every = _every, missed = _missed,
        skip_while_unfinished = _skip, next_tick = _next, queue = _queue,
        ticked_at = CASE WHEN _task IS NULL THEN ticked_at ELSE _tick END,
        last_task = coalesce(_task, last_task),
        skipped = skipped + (_task IS NULL AND NOT paused)::integer
    WHERE name = _name AND last_tick < _tick AND NOT stored;
END $$;

-- For release 0.1.0: records _tick as a schedule's last, if it is newer. True tells the caller to enqueue it.
CREATE OR REPLACE FUNCTION tick(_name text, _tick timestamptz) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _enqueue boolean;
BEGIN
    UPDATE schedule SET last_tick = _tick, ticked_at = CASE WHEN paused THEN ticked_at ELSE _tick END
    WHERE name = _name AND last_tick < _tick
    RETURNING NOT paused INTO _enqueue;
    RETURN _enqueue IS TRUE;
END $$;

-- For release 0.1.0: a schedule's last tick, and the time. A new schedule starts now.
CREATE OR REPLACE FUNCTION last_tick(_name text, OUT tick timestamptz, OUT clock timestamptz)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    INSERT INTO schedule (name, last_tick) VALUES (_name, clock_timestamp()) ON CONFLICT DO NOTHING;
    SELECT s.last_tick, clock_timestamp() INTO tick, clock FROM schedule s WHERE s.name = _name;
END $$;

-- Stored schedules. The consumers of their queues tick them.

-- Enqueues a stored schedule's task for _tick, and returns its id.
CREATE OR REPLACE FUNCTION enqueue_tick(_name text, _tick timestamptz) RETURNS bigint
LANGUAGE plpgsql AS $$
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

-- Enqueues up to _most of the ticks that a locked schedule owes at _now, and returns how many it handled.
-- The choice of ticks mirrors Schedule::next.
CREATE OR REPLACE FUNCTION advance_schedule(_name text, _now timestamptz, _most integer) RETURNS integer
LANGUAGE plpgsql AS $$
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

-- Enqueues the ticks that are due in these queues. Returns when to call again, or NULL if no tick is ahead.
CREATE OR REPLACE FUNCTION tick_schedules(_queues text[]) RETURNS timestamptz
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '50ms' AS $$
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

-- Creates or replaces a stored schedule. Returns what is wrong with it, or NULL once it is stored.
CREATE OR REPLACE FUNCTION set_schedule(
    _name text, _rule tick_rule, _cron text, _missed text, _skip boolean,
    _queue text, _key text, _payload bytea, _option_names text[], _option_values text[]) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Enqueues a stored schedule's task now, with the results of enqueue_tasks. is_stored is NULL if there is
-- no such schedule.
CREATE OR REPLACE FUNCTION run_schedule(_name text, OUT is_stored boolean, OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Both kinds.

-- Returns whether the schedule exists. The ticks that fell in a pause are not made up.
CREATE OR REPLACE FUNCTION set_schedule_paused(_name text, _paused boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Returns whether the schedule existed.
CREATE OR REPLACE FUNCTION remove_schedule(_name text) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    DELETE FROM schedule WHERE name = _name;
    RETURN FOUND;
END $$;

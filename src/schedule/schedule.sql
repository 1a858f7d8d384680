-- Schedules. The consumers of its queue tick a stored schedule. One that is declared in code is ticked by the processes
-- that declare it, which ask here which tick is owed and then bring its task.

-- Public: every schedule, stored or declared in code.
CREATE OR REPLACE VIEW schedules AS
SELECT name, payload IS NOT NULL AS stored, queue, cron, (rule).zone, (rule).every, missed, skip_while_unfinished, paused,
       ticked_at AS last_tick, CASE WHEN NOT paused THEN next_tick END AS next_tick, last_task, skipped, last_error,
       options ->> 'key' AS key, payload
FROM schedule;

-- The tick that a rule is to have next, given that those up to _handled_until were enqueued or skipped. It is in the past
-- if it is owed, and NULL if the rule has ended.
CREATE FUNCTION next_tick(_rule tick_rule, _missed text, _handled_until timestamptz, _now timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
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

-- Where a schedule goes on from. A clock that was set back by over a minute is followed, since waiting for it to catch up
-- would leave out ticks. A smaller step is waited for, so that no tick comes twice.
CREATE FUNCTION resumes_after(_rule tick_rule, _handled_until timestamptz, _now timestamptz) RETURNS timestamptz
RETURN CASE WHEN _handled_until > _now + interval '1 minute' AND tick_after(_rule, _now) < _handled_until THEN _now ELSE _handled_until END;

-- Why another task of a schedule must not run now, or NULL. It locks the schedule.
CREATE FUNCTION overlap_problem(_name text) RETURNS text
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _last bigint := (SELECT last_task FROM schedule WHERE name = _name AND skip_while_unfinished FOR UPDATE);
BEGIN
    RETURN (SELECT format('its schedule allows one task at a time, and task %s is unfinished', id) FROM work WHERE id = _last);
END $$;

-- Enqueues a schedule's task, with the results of enqueue_many. It adds none, and returns NULL, if the schedule must wait
-- for its last task.
CREATE FUNCTION enqueue_scheduled(_name text, _queue text, _payload bytea, _options jsonb, OUT ids bigint[], OUT duplicates text[])
LANGUAGE plpgsql AS $$
BEGIN
    IF overlap_problem(_name) IS NULL THEN
        SELECT * INTO ids, duplicates FROM add_tasks(_queue, ARRAY[_payload], ARRAY[_options || jsonb_build_object('schedule', _name)]);
        UPDATE schedule SET last_task = ids[1], queue = _queue WHERE name = _name;
    END IF;
END $$;

-- Enqueues or skips one tick of a locked schedule, and returns the next.
CREATE FUNCTION handle_tick(_name text, _rule tick_rule, _tick timestamptz, _queue text,
                            _payload bytea, _options jsonb, OUT following timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    _is_skipped boolean := (enqueue_scheduled(_name, _queue, _payload, _options)).ids IS NULL;
BEGIN
    UPDATE schedule SET handled_until = _tick, next_tick = tick_after(_rule, _tick), skipped = skipped + _is_skipped::integer,
                        ticked_at = CASE WHEN _is_skipped THEN ticked_at ELSE _tick END, last_error = NULL
    WHERE name = _name RETURNING next_tick INTO following;
END $$;

-- A stored task's options, with the headers that name its schedule and its tick.
CREATE FUNCTION tick_options(_name text, _options jsonb, _tick timestamptz) RETURNS jsonb STABLE
RETURN _options || jsonb_build_object('headers', coalesce(_options -> 'headers', '{}') || jsonb_build_object(
    'pgwake-schedule', _name, 'pgwake-tick', to_char(_tick AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')));

-- Enqueues the ticks of stored schedules that are due in these queues. Returns when to call again, or NULL if no tick is ahead.
CREATE FUNCTION tick_stored_schedules(_queues text[]) RETURNS timestamptz
LANGUAGE plpgsql {entry} SET lock_timeout = '50ms' AS $$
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

-- Creates a schedule or replaces its rule and its task. Without a _payload it is declared in code. An unchanged rule keeps
-- the ticks that it owes, and a changed one has no ticks in the past.
CREATE FUNCTION store_schedule(
    _name text, _rule tick_rule, _cron text, _missed text, _skip boolean, _queue text, _payload bytea, _options jsonb) RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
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

-- Tells a process that declares a schedule which tick comes next, and in how many seconds. A tick that is owed is then
-- passed to enqueue_declared_tick. It has its owner's rights, because producers can read no table.
--
-- A process stores its rule once, with _declares. Otherwise two versions of a program would take turns at it during a
-- deployment, and each turn would drop the ticks that were owed.
CREATE FUNCTION next_declared_tick(
    _name text, _rule tick_rule, _cron text, _missed text, _skip boolean, _declares boolean, OUT tick timestamptz, OUT due_in float8)
LANGUAGE plpgsql SECURITY DEFINER {bounded_entry} AS $$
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

-- Enqueues a declared schedule's task, unless another process has handled _tick.
CREATE FUNCTION enqueue_declared_tick(_name text, _rule tick_rule, _tick timestamptz, _queue text, _payload bytea, _options jsonb)
RETURNS void
SECURITY DEFINER {entry}
BEGIN ATOMIC
    SELECT begin_own_transaction();
    SELECT handle_tick(_name, _rule, _tick, _queue, _payload, _options)
    FROM (SELECT FROM schedule WHERE name = _name AND payload IS NULL AND NOT paused AND handled_until < _tick FOR UPDATE) owed;
END;

-- Enqueues a stored schedule's task now, with the results of enqueue_many. There is no row if there is no such schedule.
CREATE FUNCTION run_schedule_now(_name text) RETURNS TABLE (ids bigint[], duplicates text[]) {entry}
BEGIN ATOMIC
    SELECT begin_own_transaction();
    SELECT refuse('it is declared in code, and only that code can make its task') FROM schedule WHERE name = _name AND payload IS NULL;
    SELECT coalesce(e.ids, ARRAY[s.last_task]), CASE WHEN e.ids IS NULL THEN '{kept}' ELSE e.duplicates END
    FROM (SELECT * FROM schedule WHERE name = _name AND payload IS NOT NULL FOR UPDATE) s,
         enqueue_scheduled(_name, s.queue, s.payload, tick_options(_name, s.options, clock())) e;
END;

-- Returns whether the schedule exists. The ticks that fell in a pause are not made up.
CREATE FUNCTION pause_schedule(_name text, _paused boolean) RETURNS boolean
LANGUAGE plpgsql {bounded_entry} AS $$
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

-- Returns true, or NULL if there was no such schedule.
CREATE FUNCTION delete_schedule(_name text) RETURNS boolean {bounded_entry}
BEGIN ATOMIC DELETE FROM schedule WHERE name = _name RETURNING true; END;

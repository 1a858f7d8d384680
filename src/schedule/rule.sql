-- When a rule ticks. The server works this out for every schedule, with its own time zone data.

-- The first wall-clock time from _from on that matches a cron rule.
CREATE FUNCTION cron_wall_time(_rule tick_rule, _from timestamp) RETURNS timestamp
LANGUAGE plpgsql IMMUTABLE AS $$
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

-- The first of a cron rule's times on _day that is not before _from.
CREATE FUNCTION cron_time_on(_rule tick_rule, _day date, _from timestamp) RETURNS timestamp
LANGUAGE plpgsql IMMUTABLE AS $$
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

-- The session's offset from UTC at a Unix time. Both are in seconds.
CREATE FUNCTION utc_offset(_time bigint) RETURNS bigint
LANGUAGE sql STABLE
RETURN date_part('timezone', to_timestamp(_time))::bigint;

-- The first Unix time between _from and _until at which the session's offset from UTC is not _offset.
CREATE FUNCTION next_clock_change(_offset bigint, _from bigint, _until bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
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

-- The first tick after _time, or NULL if the rule has ended.
--
-- The zone is made the session's, and the SET clause restores the caller's. AT TIME ZONE would read a
-- name such as CET as an abbreviation, which has no daylight saving.
CREATE FUNCTION tick_after(_rule tick_rule, _time timestamptz) RETURNS timestamptz
LANGUAGE plpgsql SET search_path FROM CURRENT SET timezone = 'UTC' AS $$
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

-- The last tick at or before _time, given that _tick is a tick before it.
CREATE FUNCTION latest_tick(_rule tick_rule, _tick timestamptz, _time timestamptz) RETURNS timestamptz
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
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

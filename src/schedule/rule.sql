-- When a rule ticks. The server works this out for every schedule, with its own time zone data.

-- The first wall-clock time from _at on that matches a cron rule.
CREATE FUNCTION cron_wall_time(_rule tick_rule, _at timestamp) RETURNS timestamp
LANGUAGE plpgsql STABLE AS $$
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

-- The session's offset from UTC at a Unix time. Both are in seconds.
CREATE FUNCTION utc_offset(_time bigint) RETURNS bigint STABLE
RETURN date_part('timezone', to_timestamp(_time))::bigint;

-- The first Unix time between _from and _until at which the session's offset from UTC is not _offset.
CREATE FUNCTION next_clock_change(_offset bigint, _from bigint, _until bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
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

-- The last tick at or before _time, given that _tick is a tick before it.
CREATE FUNCTION latest_tick(_rule tick_rule, _tick timestamptz, _time timestamptz) RETURNS timestamptz
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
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

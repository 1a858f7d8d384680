-- Records _tick as a schedule's last, if it is newer. True tells the caller to enqueue it.
CREATE OR REPLACE FUNCTION tick(_name text, _tick timestamptz) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    UPDATE schedule SET last_tick = _tick WHERE name = _name AND last_tick < _tick;
    RETURN FOUND;
END $$;

-- A schedule's last tick, and the time. A new schedule starts now.
CREATE OR REPLACE FUNCTION last_tick(_name text, OUT tick timestamptz, OUT clock timestamptz)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
BEGIN
    INSERT INTO schedule VALUES (_name, clock_timestamp()) ON CONFLICT DO NOTHING;
    SELECT s.last_tick, clock_timestamp() INTO tick, clock FROM schedule s WHERE s.name = _name;
END $$;

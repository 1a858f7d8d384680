-- How far runs have come.

-- Counts the inputs of a list. `recent` is how many ended after _since.
CREATE FUNCTION count_inputs(
    _run run, _list bigint, _since timestamptz, OUT total bigint, OUT done bigint, OUT failed bigint, OUT recent bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT count(*), count(*) FILTER (WHERE state = 'done'), count(*) FILTER (WHERE state = 'failed'),
           count(*) FILTER (WHERE state <> 'pending' AND finished_at > _since)
    INTO total, done, failed, recent
    FROM run_input
    WHERE run = _run.id AND (list = _list OR (_list <> _run.list AND is_on_list(_list, digest, occurrence)));
END $$;

-- Every run with the progress of its latest list, or one run by its name, or the run and the list of one session.
-- Sessions report twice a second, so a few seconds of silence mean that a process is not at work.
CREATE FUNCTION run_progress(_name text, _session bigint)
RETURNS TABLE (id bigint, list bigint, name text, command bytea, is_kept boolean, is_list_whole boolean, is_being_listed boolean,
               processes bigint, total bigint, done bigint, failed bigint, rate float8, idle_for float8)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET jit = off AS $$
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

-- The failed inputs of a list whose numbers are over _after.
CREATE FUNCTION failed_inputs(_run bigint, _list bigint, _after bigint, _limit integer) RETURNS SETOF run_input
LANGUAGE plpgsql STABLE {entry} AS $$
BEGIN
    RETURN QUERY SELECT * FROM run_input
    WHERE run = _run AND number > _after AND state = 'failed' AND (list = _list OR is_on_list(_list, digest, occurrence))
    ORDER BY number LIMIT _limit;
END $$;

-- Searching for tasks.
--
-- A search goes through the queues by name. In each it reads five sources in the order of their indexes:
--   0 plain tasks    1 keyed messages    2 dead    3 cancelled    4 done

-- What a search looks for. NULL matches anything.
CREATE TYPE task_filter AS (
    queue text COLLATE "C", states text[], job text COLLATE "C", tenant text COLLATE "C", key text COLLATE "C", group_id bigint,
    error_regex text, error_pattern text, since timestamptz, until timestamptz, newest_first boolean,
    payload_part bytea, headers jsonb, dedup_key text, is_unheld boolean);

-- Whether a task matches a filter. Searches and repairs both go by this. A task is held if it waits for a group, a
-- predecessor, a promise or a child, so that a new time would not start it sooner.
CREATE FUNCTION matches(t stored_task, f task_filter) RETURNS boolean
LANGUAGE sql STABLE AS $$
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

-- A queue's unfinished tasks of one kind and priority by due time, between two positions. Tasks that are held come last.
-- With a _key, it gives that key's messages in their order instead. Each lane is named, so that the planner merges them.
CREATE FUNCTION unfinished_rows(
    _queue text, _keyed boolean, _key text, _priority smallint, _after timestamptz, _after_id bigint, _until timestamptz)
RETURNS TABLE (at timestamptz, at_id bigint, place tid)
LANGUAGE sql STABLE AS $$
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

-- Finished tasks in one state and within a filter's times, after a position if there is one. The empty _queue stands for
-- the dead tasks of all queues.
CREATE FUNCTION finished_rows(f task_filter, _queue text, _state text, _at timestamptz, _id bigint)
RETURNS TABLE (at timestamptz, at_id bigint, place tid)
LANGUAGE sql STABLE AS $$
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

-- The ranges of a queue that can hold what a filter matches, in the order of a search.
CREATE FUNCTION search_ranges(_filter task_filter, _queue text) RETURNS TABLE (source integer, priority smallint)
LANGUAGE sql STABLE AS $$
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

-- Finds up to _limit tasks, and examines at most _bound to do so. It returns the position of the last that it
-- examined, from which the next call goes on; all NULL starts a search. The queue's name is bytes, because it may not be UTF-8.
-- `running` has those of the tasks that are running.
--
-- So that a search ends, it leaves out what is enqueued or finishes after its start. A time alone cannot say which those are,
-- since the clock may have been set back. So the start is also the last task and the next transaction of that moment.
CREATE FUNCTION search(
    _filter task_filter, _limit integer, _bound integer, INOUT as_of timestamptz, INOUT last_task bigint, INOUT next_xact bigint,
    INOUT after_queue bytea, INOUT after_source integer, INOUT after_priority smallint, INOUT after_at timestamptz, INOUT after_id bigint,
    OUT ids bigint[], OUT running bigint[], OUT examined integer, OUT has_more boolean)
LANGUAGE plpgsql {bounded_entry} AS $$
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

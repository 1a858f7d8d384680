-- Searching for tasks, and changing those that were found.
--
-- A search goes through the queues by name. In each it reads five sources in the order of their indexes:
--   0 plain tasks    1 keyed messages    2 dead    3 cancelled    4 done

-- The first line of an error with each number and id replaced by #, so that errors of one cause are equal.
CREATE OR REPLACE FUNCTION error_pattern(_error text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN regexp_replace(left(split_part(ltrim(coalesce(_error, ''), E' \r\n'), E'\n', 1), 200) COLLATE "C",
                      '\m[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4})+\M|[0-9]+', '#', 'g');

-- Public: dead tasks, grouped by queue and error.
CREATE OR REPLACE VIEW failures AS
SELECT queue, error_pattern(last_error) AS pattern, count(*) AS tasks,
       min(finished_at) AS first_at, max(finished_at) AS last_at, max(id) AS example_id
FROM finished WHERE state = 'dead' GROUP BY 1, 2;

-- A queue's unfinished tasks of one source and priority, after a position and up to the due time _until.
-- A task whose lease was renewed keeps its position. With a _key, the priority is 1 for messages that were
-- handed back and 0 for the rest, which gives the key's own order.
CREATE OR REPLACE FUNCTION unfinished_rows(
    _queue text, _source integer, _key text, _priority smallint, _after timestamptz, _after_id bigint, _until timestamptz)
RETURNS TABLE (
    id bigint, at timestamptz, state text, job text, tenant text, key text, group_id bigint, last_error text,
    happened_at timestamptz)
LANGUAGE sql STABLE AS $$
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

-- Finished tasks in one state, between two positions. The empty _queue stands for the dead tasks of all queues.
CREATE OR REPLACE FUNCTION finished_rows(
    _queue text, _state text, _newest_first boolean, _low timestamptz, _low_id bigint, _high timestamptz, _high_id bigint)
RETURNS TABLE (
    id bigint, at timestamptz, state text, job text, tenant text, key text, group_id bigint, last_error text,
    happened_at timestamptz)
LANGUAGE sql STABLE AS $$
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

-- Opens a cursor on one range of a search, after a position if there is one. Each row says whether it matches.
CREATE OR REPLACE FUNCTION open_range(
    _filter task_filter, _as_of timestamptz, _queue text, _source integer, _priority smallint, _at timestamptz, _id bigint)
RETURNS refcursor
LANGUAGE plpgsql AS $$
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

-- The ranges of a queue that can hold what a filter matches.
CREATE OR REPLACE FUNCTION search_ranges(_filter task_filter, _queue text) RETURNS TABLE (source integer, priority smallint)
LANGUAGE sql STABLE AS $$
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

-- Finds up to _limit tasks, and examines at most _bound to do so. It returns the position of the last that it
-- examined, from which the next call goes on; all NULL starts a search. Tasks that were created or finished
-- after as_of are left out, so that a search ends. The queue's name is bytes, because it may not be UTF-8.
CREATE OR REPLACE FUNCTION search(
    _filter task_filter, _limit integer, _bound integer, INOUT as_of timestamptz, INOUT after_queue bytea,
    INOUT after_source integer, INOUT after_priority smallint, INOUT after_at timestamptz, INOUT after_id bigint,
    OUT ids bigint[], OUT examined integer, OUT has_more boolean)
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Up to _limit running tasks of one queue or of all, the longest running first. It reads only the leases that
-- were renewed and the head of each queue, so it may miss a task that is younger than its first renewal.
CREATE OR REPLACE FUNCTION longest_running(_queue text, _limit integer) RETURNS bigint[]
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Groups the given dead tasks by queue and error. The example is the one that died last.
CREATE OR REPLACE FUNCTION group_failures(_ids bigint[])
RETURNS TABLE (
    queue text, pattern text, tasks bigint, first_at timestamptz, last_at timestamptz, jobs text[],
    example_id bigint, example_error text)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Cancels those of the given tasks that are in one of _states and not locked. Returns how many.
CREATE OR REPLACE FUNCTION cancel_tasks(_ids bigint[], _states text[]) RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

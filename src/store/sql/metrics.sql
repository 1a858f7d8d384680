-- Counts and histograms of attempts. Settling appends to metric_log, and maintenance folds the log into
-- totals. Readers add what is still in the log, so their figures never lag.

-- The times at which histogram buckets end. One more bucket takes the rest. metrics.rs has the same list.
CREATE OR REPLACE FUNCTION histogram_bounds() RETURNS interval[]
LANGUAGE sql IMMUTABLE
RETURN '{0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 21600, 86400}'::interval[];

CREATE OR REPLACE FUNCTION add_to_histogram(_histogram bigint[], _bucket smallint, _count integer) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    _histogram[_bucket + 1] := _histogram[_bucket + 1] + _count;
    RETURN _histogram;
END $$;

CREATE OR REPLACE AGGREGATE histogram(smallint, integer) (
    SFUNC = add_to_histogram, STYPE = bigint[], INITCOND = '{0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}');

CREATE OR REPLACE FUNCTION add_histograms(_sum bigint[], _other bigint[]) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(_sum) + unnest(_other));
END $$;

CREATE OR REPLACE AGGREGATE sum_histograms(bigint[]) (SFUNC = add_histograms, STYPE = bigint[]);

-- The start of the interval of _step seconds that holds _at, whatever the session's time zone.
CREATE OR REPLACE FUNCTION interval_start(_at timestamptz, _step integer) RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN date_bin(seconds(_step), _at, '2000-01-01 00:00+00');

-- The resolutions of the time series, each with the longest span that it serves.
CREATE OR REPLACE FUNCTION series_steps() RETURNS TABLE (step integer, span interval)
LANGUAGE sql IMMUTABLE AS $$
    VALUES (10, interval '15 minutes'), (60, '6 hours'), (900, '168 hours')
$$;

-- Whether the caller can maintain these tables. Metrics and heartbeats are skipped where it cannot,
-- because they must never stop a worker.
CREATE OR REPLACE FUNCTION can_write(VARIADIC _tables regclass[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN current_setting('transaction_read_only') = 'off' AND (
        SELECT bool_and(has_table_privilege(name, privilege))
        FROM unnest(_tables) name, unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege);
END $$;

-- Whether this transaction is to run a periodic step: it last ran _gap ago or more, and nobody else is running it.
CREATE OR REPLACE FUNCTION take_step(_name text, _gap interval) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    -- A time in the future means that the clock was set back.
    UPDATE metric_step SET ran_at = _now WHERE name = (
        SELECT name FROM metric_step WHERE name = _name AND (ran_at <= _now - _gap OR ran_at > _now + '1 minute')
        FOR UPDATE SKIP LOCKED);
    RETURN FOUND;
END $$;

-- Whether the caller may append to the log. Its attempts go uncounted if not.
CREATE OR REPLACE FUNCTION can_log() RETURNS boolean
LANGUAGE sql STABLE
RETURN has_table_privilege('metric_log'::regclass, 'INSERT');

-- True for one in a hundred of the statements that have appended to the log. They call fold_metrics with a long
-- gap, which keeps the log short when no broker does maintenance. At a stricter isolation level, folding could
-- make the caller's transaction fail.
CREATE OR REPLACE FUNCTION should_check_log() RETURNS boolean
LANGUAGE sql
RETURN random() < 0.01 AND current_setting('transaction_isolation') = 'read committed';

-- Counts attempts that ended as 'done' or 'failed', or tasks that ended as 'dead' or 'expired'. The arrays are
-- parallel. delete_acked has a copy of this for plain acks, which cannot afford a second statement.
--
-- A message's attempt started when its key was leased, so where _keys has a key, the time is read from its row.
CREATE OR REPLACE FUNCTION log_outcomes(
    _outcome text, _queues text[], _jobs text[], _keys text[], _due_ats timestamptz[], _started_ats timestamptz[],
    _ended_ats timestamptz[])
RETURNS void
LANGUAGE plpgsql AS $$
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

-- Adds entries of the log to the totals and the hours of their jobs.
CREATE OR REPLACE FUNCTION add_job_counts(_entries metric_log[]) RETURNS void
LANGUAGE plpgsql AS $$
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

-- Moves entries from the log to the totals, unless that was done in the last _gap, and deletes totals that
-- are too old. Returns whether more may be left.
CREATE OR REPLACE FUNCTION fold_metrics(_gap interval) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} AS $$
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

-- Stores every queue's backlog for the time series, unless that was done in the last 10 s.
CREATE OR REPLACE FUNCTION sample_backlogs() RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

-- Public: what happened in each hour, by queue and job.
CREATE OR REPLACE VIEW metrics AS
SELECT hour, queue, nullif(job, '') AS job, sum(done)::bigint AS done, sum(failed)::bigint AS failed,
       sum(dead)::bigint AS dead, sum(expired)::bigint AS expired,
       coalesce(sum(wait_seconds), 0) AS wait_seconds, coalesce(sum(run_seconds), 0) AS run_seconds,
       sum_histograms(wait_histogram) AS wait_histogram, sum_histograms(run_histogram) AS run_histogram
FROM (TABLE job_hour
      UNION ALL
      SELECT interval_start(at, 3600), sum(done), sum(failed), sum(dead), sum(expired), sum(wait_seconds), sum(run_seconds),
             queue, job, histogram(wait_bucket, done + failed), histogram(run_bucket, done + failed)
      FROM metric_log GROUP BY 1, queue, job) counts
GROUP BY hour, queue, counts.job;

-- The counts of each job of one queue, or of all queues if _queue is NULL. They cover the hours that reach
-- into the last _seconds, or with NULL all the time since the job was first counted.
CREATE OR REPLACE FUNCTION job_metrics(_queue text, _seconds float8)
RETURNS TABLE (
    queue text, job text, done bigint, failed bigint, dead bigint, expired bigint,
    wait_seconds float8, run_seconds float8, wait_histogram bigint[], run_histogram bigint[])
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET plan_cache_mode = force_custom_plan SET jit = off
SET lock_timeout = '2s' AS $$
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

-- A point for every interval of the last _seconds, for one queue, or for all if _queue is empty. The
-- backlog is NULL where no sample was taken.
CREATE OR REPLACE FUNCTION time_series(_queue text, _seconds float8)
RETURNS TABLE (
    at timestamptz, step integer, done bigint, failed bigint, dead bigint, expired bigint,
    backlog bigint, backlog_age float8, running bigint)
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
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

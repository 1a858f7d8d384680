-- The sums of the log, for each job and hour, for each job over all time, and as time series of whole queues.

-- The resolutions of `rollup`, each with how long its rows are kept. Step 0 is all time. The steps that are not by job
-- are the time series, in which the job is empty and the empty queue stands for all queues.
CREATE FUNCTION rollup_steps() RETURNS TABLE (step integer, span interval, is_by_job boolean)
LANGUAGE sql IMMUTABLE AS $$
    VALUES (10, interval '15 minutes', false), (60, '6 hours', false), (900, '168 hours', false), (3600, '168 hours', true),
           (0, '168 hours', true)
$$;

-- The start of the interval of _step seconds that holds _at, whatever the session's time zone.
CREATE FUNCTION interval_start(_at timestamptz, _step integer) RETURNS timestamptz IMMUTABLE
RETURN CASE WHEN _step = 0 THEN timestamptz '2000-01-01 00:00+00' ELSE date_bin(seconds(_step), _at, '2000-01-01 00:00+00') END;

-- When a row that counts _at is deleted. The row for all time lasts as long as the one for its job's last hour.
CREATE FUNCTION rollup_end(_at timestamptz, _step integer, _span interval) RETURNS timestamptz STABLE
RETURN interval_start(_at, coalesce(nullif(_step, 0), 3600)) + seconds(coalesce(nullif(_step, 0), 3600)) + _span;

-- Whether this transaction is to run a periodic step: it last ran _gap ago or more, and nobody else is running it.
CREATE FUNCTION take_step(_name text, _gap interval, _now timestamptz DEFAULT clock()) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    -- A time in the future means that the clock was set back.
    INSERT INTO metric_step SELECT _name, _now
    WHERE CASE WHEN NOT EXISTS (SELECT FROM metric_step WHERE name = _name AND ran_at > _now - _gap AND ran_at <= _now + '1 minute')
               THEN pg_try_advisory_xact_lock(lock_id('metrics', '')) END
    ON CONFLICT (name) DO UPDATE SET ran_at = _now;
    RETURN FOUND;
END $$;

-- Moves entries from the log to `rollup`, unless that was done in the last _gap, and deletes rows that are too old.
-- Returns whether more may be left.
CREATE FUNCTION fold_metrics(_gap interval) RETURNS boolean
LANGUAGE plpgsql {entry} AS $$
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

-- A queue's histograms are the sums over its jobs, and must never fall. So the times of an idle job move to the job '(other)',
-- which lasts as long as any job of its queue. The limit is more than one fold or one sample can add.
CREATE FUNCTION delete_old_rollups() RETURNS void
LANGUAGE sql AS $$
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

-- Stores every queue's backlog for the time series, unless that was done in the last 10 s.
CREATE FUNCTION sample_backlogs() RETURNS void
LANGUAGE plpgsql {bounded_entry} AS $$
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

-- The counts of each job for each hour and for all time, with what is still in the log.
CREATE VIEW job_counts AS
SELECT step, at, queue, job, done, failed, dead, expired, wait_seconds, run_seconds, wait_histogram, run_histogram
FROM rollup WHERE step IN (0, 3600)
UNION ALL
SELECT step, interval_start(at, step), queue, job, sum(done), sum(failed), sum(dead), sum(expired), sum(wait_seconds),
       sum(run_seconds), histogram(wait_bucket, done + failed), histogram(run_bucket, done + failed)
FROM metric_log, (VALUES (0), (3600)) steps (step) GROUP BY 1, 2, queue, job;

-- Public: what happened in each hour, by queue and job.
CREATE OR REPLACE VIEW metrics AS
SELECT at AS hour, queue, nullif(job, '') AS job, sum(done)::bigint AS done, sum(failed)::bigint AS failed,
       sum(dead)::bigint AS dead, sum(expired)::bigint AS expired,
       coalesce(sum(wait_seconds), 0) AS wait_seconds, coalesce(sum(run_seconds), 0) AS run_seconds,
       sum_histograms(wait_histogram) AS wait_histogram, sum_histograms(run_histogram) AS run_histogram
FROM job_counts WHERE step = 3600 GROUP BY at, queue, job_counts.job;

-- The counts of each job of one queue, or of all queues if _queue is NULL. They cover the hours that reach
-- into the last _seconds, or with NULL all the time since the job was first counted.
CREATE FUNCTION job_metrics(_queue text, _seconds float8) RETURNS SETOF metrics
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET plan_cache_mode = force_custom_plan SET jit = off
SET lock_timeout = '2s' AS $$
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

-- A point for every interval of the last _seconds, for one queue, or for all if _queue is empty. The
-- backlog is NULL where no sample was taken.
CREATE FUNCTION time_series(_queue text, _seconds float8, _now timestamptz DEFAULT statement_clock())
RETURNS TABLE (at timestamptz, step integer, done bigint, failed bigint, dead bigint,
               expired bigint, backlog bigint, backlog_age float8, running bigint)
LANGUAGE sql STABLE {bounded_entry} AS $$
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

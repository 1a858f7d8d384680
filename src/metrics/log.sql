-- Counts and histograms of attempts. Settling appends to metric_log, and upkeep folds the log into `rollup`. Readers add
-- what is still in the log, so their figures never lag.

-- The times at which histogram buckets end. One more bucket takes the rest. jobs.rs has the same list.
CREATE FUNCTION histogram_bounds() RETURNS interval[] IMMUTABLE
RETURN '{0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 21600, 86400}'::interval[];

CREATE FUNCTION add_to_histogram(_histogram bigint[], _bucket smallint, _count integer) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    _histogram[_bucket + 1] := _histogram[_bucket + 1] + _count;
    RETURN _histogram;
END $$;

CREATE AGGREGATE histogram(smallint, integer) (
    SFUNC = add_to_histogram, STYPE = bigint[], INITCOND = '{0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}');

CREATE FUNCTION add_histograms(_sum bigint[], _other bigint[]) RETURNS bigint[] IMMUTABLE STRICT
RETURN ARRAY(SELECT unnest(_sum) + unnest(_other));

CREATE AGGREGATE sum_histograms(bigint[]) (SFUNC = add_histograms, STYPE = bigint[]);

-- One in a hundred of the statements that append to the log also folds it if nobody has for long, as when no broker does
-- upkeep. At a stricter isolation level, folding could make the caller's transaction fail.
CREATE FUNCTION keep_log_short() RETURNS boolean
LANGUAGE sql AS $$
    SELECT CASE WHEN random() < 0.01 AND current_setting('transaction_isolation') = 'read committed' THEN fold_metrics('1 minute') END
$$;

-- Counts attempts that ended as 'done' or 'failed', or tasks that ended as 'dead' or 'expired'. The arrays are parallel.
CREATE FUNCTION log_outcomes(_outcome text, _queues text[], _jobs text[], _waits interval[], _runs interval[]) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _has_times boolean := _outcome IN ('done', 'failed');
BEGIN
    INSERT INTO metric_log
    SELECT clock(), date_part('epoch', sum(wait)), date_part('epoch', sum(run)),
           count(*) * (_outcome = 'done')::integer, count(*) * (_outcome = 'failed')::integer,
           count(*) * (_outcome = 'dead')::integer, count(*) * (_outcome = 'expired')::integer,
           width_bucket(wait, histogram_bounds()), width_bucket(run, histogram_bounds()), queue, coalesce(job, '')
    FROM (SELECT unnest(_queues) AS queue, unnest(_jobs) AS job, unnest(CASE WHEN _has_times THEN _waits END) AS wait,
                 unnest(CASE WHEN _has_times THEN _runs END) AS run) attempts
    WHERE _has_times OR _outcome IN ('dead', 'expired') GROUP BY 8, 9, queue, job;
    PERFORM keep_log_short();
END $$;

-- Counts claimed tasks for the rates, and records where their leases can be found.
CREATE FUNCTION count_claims(_queue text, _keyed boolean, _now timestamptz, _tasks integer, _newest_due timestamptz,
                             _reach scan_position, _lease_until timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO dispatch AS d (second, queue, keyed, backend, tasks, newest_due, reach, lease_until)
    VALUES (floor(date_part('epoch', _now)), _queue, _keyed, pg_backend_pid(), _tasks, _newest_due, _reach, _lease_until)
    ON CONFLICT (second, queue, keyed, backend) DO UPDATE
    SET tasks = d.tasks + excluded.tasks, newest_due = greatest(d.newest_due, excluded.newest_due),
        reach = greatest(d.reach, excluded.reach), lease_until = greatest(d.lease_until, excluded.lease_until);
END $$;

-- Deletes up to _limit counts that no rate reads, and returns whether more may be left. Those of a queue whose leases
-- may still be live leave one row behind, through which admin/running.sql finds their tasks.
CREATE FUNCTION delete_old_claim_counts(_limit integer, _now timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _deleted dispatch[];
BEGIN
    WITH deleted AS (
        DELETE FROM dispatch d WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dispatch WHERE second < date_part('epoch', _now)::bigint - 40
            ORDER BY second LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING d
    )
    SELECT array_agg(d) INTO _deleted FROM deleted;
    PERFORM count_claims(queue, false, to_timestamp(max(second)), 0, max(newest_due),
                         (array_agg(reach ORDER BY reach DESC))[1], max(lease_until))
    FROM unnest(_deleted) WHERE lease_until > _now AND (reach).id IS NOT NULL GROUP BY queue;
    -- The rows that were left behind would fill every later batch, so they alone do not ask for another.
    RETURN cardinality(_deleted) = _limit AND EXISTS (SELECT FROM unnest(_deleted) WHERE tasks > 0);
END $$;

-- The claims of the last 30 s. Producers count nothing: a task that became ready in that time is either
-- still waiting, or is among `recent`.
CREATE FUNCTION recent_claims(_now timestamptz)
RETURNS TABLE (queue text, keyed boolean, tasks bigint, recent bigint)
LANGUAGE sql STABLE AS $$
    SELECT queue, keyed, tasks, CASE WHEN newest_due > _now - interval '30 seconds' THEN tasks ELSE 0 END FROM dispatch
    WHERE second = ANY (ARRAY(SELECT floor(date_part('epoch', _now))::bigint - generate_series(0, 29)))
$$;

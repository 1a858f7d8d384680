-- Upkeep. Every broker that consumes a queue calls `maintain` from one thread. There is no leader, so each
-- step skips the rows that another broker has locked.

-- Deletes up to _limit rows of each kind that is no longer needed. Returns whether more may be left.
CREATE OR REPLACE FUNCTION delete_outdated(_queues text[], _limit integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _more boolean;
BEGIN
    WITH outcomes AS (
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM finished WHERE expires_at <= _now ORDER BY expires_at LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    ), dead_tasks AS (
        DELETE FROM finished WHERE ctid = ANY (ARRAY(
            SELECT old.ctid FROM queue q, LATERAL (
                SELECT ctid FROM finished WHERE queue = q.name AND state = 'dead' AND finished_at <= _now - q.keep_dead
                ORDER BY finished_at LIMIT _limit FOR UPDATE SKIP LOCKED) old
            WHERE q.name = ANY (_queues) AND q.keep_dead IS NOT NULL LIMIT _limit))
        RETURNING 1
    ), dedup_keys AS (
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dedup WHERE finished AND window_end <= _now
            ORDER BY window_end LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    ), claim_counts AS (
        DELETE FROM dispatch WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dispatch WHERE second < date_part('epoch', _now)::bigint - 40
            ORDER BY second LIMIT _limit FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT _limit IN ((SELECT count(*) FROM outcomes), (SELECT count(*) FROM dead_tasks),
                      (SELECT count(*) FROM dedup_keys), (SELECT count(*) FROM claim_counts))
    INTO _more;
    RETURN _more;
END $$;

-- One bounded round of upkeep for a consumer of _queues. Returns the seconds until the next round is
-- needed: 0 if work is left, and NULL if none is in sight.
CREATE OR REPLACE FUNCTION maintain(_queues text[]) RETURNS float8
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _limit constant integer := 1000;
    _more boolean := delete_outdated(_queues, _limit);
    _next timestamptz;
BEGIN
    _more := cancel_expired(_limit) OR _more;
    _more := fold_metrics('2 seconds') OR _more;
    -- Tasks that expire one after the other are cancelled together, a second at a time.
    _next := next_expiry() + interval '1 second';
    -- A role need not have the grants for the features that it does not use.
    IF has_table_privilege('limit_usage'::regclass, 'DELETE') THEN
        _more := forget_idle_scopes(_queues, _limit) OR _more;
    END IF;
    IF has_table_privilege('stored_schedule'::regclass, 'UPDATE') THEN
        _next := least(_next, tick_schedules(_queues));
    END IF;
    IF has_function_privilege('maintain_groups(integer)', 'EXECUTE') THEN
        _next := least(_next, maintain_groups(_limit));
    END IF;
    RETURN CASE WHEN _more THEN 0 ELSE float8larger(date_part('epoch', _next - clock_timestamp()), 0) END;
END $$;

-- Taking over from processes that have died. mark.rs says how a lease's token tells whether its holder has.

-- The processes of one host that hold leases. It reads every unfinished task, since leases are not indexed.
CREATE FUNCTION lease_holders(_host text) RETURNS TABLE (holder text, mark integer)
STABLE SET search_path FROM CURRENT SET jit = off
BEGIN ATOMIC
    SELECT DISTINCT worker, (token >> 32)::integer FROM work
    WHERE lease_until > statement_clock() AND starts_with(worker, _host || ':');
END;

-- Makes the leases of these processes run out now. The attempts stay spent, or a task that kills its process would
-- never be dead.
CREATE FUNCTION end_leases(_holders text[], _marks integer[]) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET jit = off SET lock_timeout = '2s' AS $$
DECLARE
    _now timestamptz := clock();
    _ended record;
BEGIN
    WITH ended AS (
        UPDATE work SET lease_until = _now, scan_at = least(scan_at, _now)
        WHERE lease_until > _now AND (worker, (token >> 32)::integer) IN (SELECT * FROM unnest(_holders, _marks))
        RETURNING id, queue, key, CASE WHEN slot = 'awaited' THEN unblock_turns(queue, coalesce(tenant, '')) END
    )
    SELECT array_agg(id) AS ids, count(notify(work_topic(queue, key IS NOT NULL))) AS notified INTO _ended FROM ended;
    PERFORM ask_for_turns(_ended.ids);
END $$;

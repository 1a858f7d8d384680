-- Extends leases to at least _seconds from now; NULL only checks. A renewed row moves to its lease's
-- end, so that claims need not step over it. The outcomes are done, lost, and locked for a lease
-- that is held but was not extended. A lease that ran out is lost once a limit has stopped counting it.
CREATE OR REPLACE FUNCTION renew(_ids bigint[], _tokens bigint[], _seconds float8[]) RETURNS text[]
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _renewed bigint[];
BEGIN
    WITH locked AS MATERIALIZED (
        SELECT w.ctid AS place, c.n, greatest(w.lease_until, clock_timestamp() + seconds(c.span)) AS until
        FROM unnest(_ids, _tokens, _seconds) WITH ORDINALITY c (id, token, span, n)
        CROSS JOIN LATERAL (
            SELECT ctid, lease_until FROM work WHERE id = c.id AND token = c.token AND NOT revoked
              AND token IS DISTINCT FROM slot_lost_token
            FOR UPDATE SKIP LOCKED) w
        WHERE c.span IS NOT NULL
    ), renewed AS (
        UPDATE work w SET lease_until = l.until, due_at = l.until, first_due_at = coalesce(w.first_due_at, w.due_at)
        FROM locked l WHERE w.ctid = l.place
        RETURNING l.n
    )
    SELECT array_agg(n) INTO _renewed FROM renewed;

    RETURN ARRAY(
        SELECT CASE WHEN c.n IN (SELECT unnest(_renewed)) THEN 'done'
                    ELSE coalesce((SELECT 'locked' FROM work WHERE id = c.id AND token = c.token AND NOT revoked
                                     AND token IS DISTINCT FROM slot_lost_token), 'lost')
               END
        FROM unnest(_ids, _tokens) WITH ORDINALITY c (id, token, n) ORDER BY c.n);
END $$;

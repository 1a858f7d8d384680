-- What a holder does while it keeps its lease. The arrays are parallel, and neither function waits for a lock.

-- Extends leases to at least _seconds from now; NULL only checks. The outcomes are done, lost, and locked for a lease
-- that is held but was not extended. A renewed task moves to its lease's end, so that claims need not step over it.
CREATE FUNCTION renew_leases(_ids bigint[], _tokens bigint[], _seconds float8[]) RETURNS text[]
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _locked bigint[] := lock_tasks(ARRAY(SELECT id FROM unnest(_ids, _seconds) c (id, span) WHERE span IS NOT NULL), false);
    _now timestamptz := clock();
    _outcomes text[];
BEGIN
    WITH lease AS MATERIALIZED (
        SELECT c.n, l.members, greatest(l.lease_until, _now + seconds(c.span)) AS until,
               CASE WHEN l.members IS NULL OR l.slot = 'lost' THEN 'lost'
                    WHEN c.span IS NOT NULL AND c.id IN (SELECT unnest(_locked)) THEN 'done' ELSE 'locked' END AS outcome
        FROM unnest(_ids, _tokens, _seconds) WITH ORDINALITY c (id, token, span, n) LEFT JOIN held_lease(c.id, c.token) l ON true
    ), renewed AS (
        UPDATE work w SET lease_until = m.until, scan_at = m.until
        FROM (SELECT (SELECT ctid FROM work WHERE id = member) AS place, until
              FROM lease, unnest(members) member WHERE outcome = 'done' OFFSET 0) m
        WHERE w.ctid = m.place
    )
    SELECT array_agg(outcome ORDER BY n) INTO _outcomes FROM lease;
    RETURN _outcomes;
END $$;

-- Stores what handlers report of their progress, for the claims that still hold their leases. A batch's progress goes
-- to its first message, with which the next attempt starts. Returns the ids that another transaction has locked.
CREATE FUNCTION record_progress(_ids bigint[], _tokens bigint[], _counts bigint[], _notes bytea[]) RETURNS bigint[]
LANGUAGE plpgsql {bounded_entry} AS $$
DECLARE
    _locked bigint[] := lock_tasks(_ids, false);
BEGIN
    UPDATE work w SET trail = coalesce(w.trail, '{}') || jsonb_build_object('progress_count', r.count, 'progress_note', storable(r.note))
    FROM (SELECT (SELECT ctid FROM work WHERE id = c.id AND token = c.token) AS place, count, note
          FROM unnest(_ids, _tokens, _counts, _notes) c (id, token, count, note)
          WHERE (c.id IN (SELECT unnest(_locked))) IS TRUE OFFSET 0) r
    WHERE w.ctid = r.place;
    RETURN ARRAY(SELECT c.id FROM unnest(_ids, _tokens) c (id, token), held_lease(c.id, c.token)
                 WHERE c.id NOT IN (SELECT unnest(_locked)));
END $$;

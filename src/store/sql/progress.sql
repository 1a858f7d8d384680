-- UTF-8 bytes as text, with octal escapes if the database's encoding lacks one of their characters.
CREATE OR REPLACE FUNCTION storable(_utf8 bytea) RETURNS text
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN convert_from(_utf8, 'UTF8');
EXCEPTION WHEN untranslatable_character THEN
    RETURN encode(_utf8, 'escape');
END $$;

-- Stores what handlers report of their progress, for the claims that still hold their leases. The arrays
-- are parallel. A batch's progress goes to its first message, with which the next attempt starts. Returns
-- the ids that were skipped because another transaction has them locked.
CREATE OR REPLACE FUNCTION store_progress(_ids bigint[], _tokens bigint[], _counts bigint[], _notes bytea[]) RETURNS bigint[]
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _skipped bigint[];
BEGIN
    WITH reported AS MATERIALIZED (
        SELECT r.id, r.token, r.count, storable(r.note) AS note, w.*
        FROM unnest(_ids, _tokens, _counts, _notes) r (id, token, count, note) LEFT JOIN LATERAL (
            SELECT ctid AS place, keyed, (SELECT ctid FROM message WHERE id = members[1]) AS message_place
            FROM work WHERE id = r.id AND token = r.token FOR UPDATE SKIP LOCKED) w ON true
    ), tasks AS (
        UPDATE work w SET progress_count = r.count, progress_note = r.note
        FROM reported r WHERE w.ctid = r.place AND NOT r.keyed
    ), messages AS (
        UPDATE message m SET progress_count = r.count, progress_note = r.note FROM reported r WHERE m.ctid = r.message_place
    )
    SELECT array_agg(id) INTO _skipped FROM reported r
    WHERE place IS NULL AND (SELECT true FROM work WHERE id = r.id AND token = r.token);
    RETURN coalesce(_skipped, '{}');
END $$;

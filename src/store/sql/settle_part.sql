-- Settles a batch whose holder handled the messages before _culprit. Those are done, and the action applies
-- to the culprit alone. The messages after it were never tried, so they get their attempt back.
CREATE OR REPLACE FUNCTION settle_part(
    _id bigint, _token bigint, _culprit bigint, _action text, _delay float8, _error text, _result bytea)
RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT {index_plans} SET lock_timeout = '2s' AS $$
DECLARE
    _members bigint[];
    _position integer;
BEGIN
    SELECT members INTO _members FROM work WHERE id = _id AND token = _token FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN coalesce((SELECT 'locked' FROM work WHERE id = _id AND token = _token), 'lost');
    END IF;
    -- A batch that was cancelled has no members, and settle_claims reports it as lost.
    _position := array_position(_members, _culprit);
    IF _position > 1 THEN
        PERFORM finish_tasks(_members[:_position - 1], 'done', NULL, array_fill(_result, ARRAY[_position - 1]));
    END IF;
    IF _position IS NOT NULL THEN
        PERFORM requeue_messages(_members[_position + 1:], clock_timestamp(), true);
        UPDATE work SET members = ARRAY[_culprit] WHERE id = _id;
    END IF;
    RETURN (settle_claims(ARRAY[_id], ARRAY[_token], ARRAY[_action], ARRAY[_delay], ARRAY[_error], ARRAY[NULL::bytea]))[1];
END $$;

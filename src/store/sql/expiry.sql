-- Expiry. Claims skip a task whose start_by has passed, and maintenance finishes it here.

-- Cancels up to _limit expired tasks and as many messages. Returns whether more may be left.
CREATE OR REPLACE FUNCTION cancel_expired(_limit integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ids bigint[];
    _lapsed bigint[];
    _key record;
    _messages integer := 0;
BEGIN
    SELECT array_agg(id), array_agg(id) FILTER (WHERE token IS NOT NULL) INTO _ids, _lapsed
    FROM (SELECT id, token FROM work WHERE start_by <= _now AND (lease_until IS NULL OR lease_until <= _now)
            AND (successor IS NULL OR try_lock_successor(successor))
          ORDER BY start_by LIMIT _limit FOR UPDATE SKIP LOCKED) expired;
    PERFORM record_failures(_lapsed, NULL) WHERE _lapsed IS NOT NULL;
    PERFORM finish_tasks(_ids, 'cancelled', 'expired', NULL) WHERE _ids IS NOT NULL;

    FOR _key IN
        SELECT queue, key, array_agg(id) AS ids
        FROM (SELECT queue, key, id FROM message
              WHERE start_by <= _now AND (attempt = 0 OR (message_lease(queue, key, id) > _now) IS NOT TRUE)
              ORDER BY start_by LIMIT _limit) expired
        GROUP BY queue, key
    LOOP
        CONTINUE WHEN NOT lock_key(_key.queue, _key.key, false);
        -- A claim that began before the expiry may have taken some of them since they were read.
        PERFORM remove_messages(_key.queue, _key.key, ARRAY(
            SELECT id FROM unnest(_key.ids) id WHERE (message_lease(_key.queue, _key.key, id) > _now) IS NOT TRUE),
            'cancelled', 'expired');
        _messages := _messages + cardinality(_key.ids);
    END LOOP;
    RETURN greatest(cardinality(_ids), _messages) = _limit;
END $$;

CREATE OR REPLACE FUNCTION next_expiry() RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := statement_timestamp();
BEGIN
    RETURN least((SELECT start_by FROM work WHERE start_by > _now ORDER BY start_by LIMIT 1),
                 (SELECT start_by FROM message WHERE start_by > _now ORDER BY start_by LIMIT 1));
END $$;

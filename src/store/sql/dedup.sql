-- Takes a dedup key for task _id. Returns the id of the task that then has the key.
CREATE OR REPLACE FUNCTION acquire_dedup_key(_queue text, _key text, _id bigint, _window interval) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _found dedup;
BEGIN
    LOOP
        INSERT INTO dedup (queue, dedup_key, id, window_end)
        VALUES (_queue, _key, _id, clock_timestamp() + coalesce(_window, '0'))
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN _id;
        END IF;
        -- The key may be freed before this reads it. The loop then tries again.
        SELECT * INTO _found FROM dedup WHERE queue = _queue AND dedup_key = _key;
        IF _found.finished AND _found.window_end <= clock_timestamp() THEN
            DELETE FROM dedup WHERE queue = _queue AND dedup_key = _key AND id = _found.id AND finished;
        ELSIF FOUND THEN
            RETURN _found.id;
        END IF;
    END LOOP;
END $$;

-- Takes a dedup key for a dead task that is to run again, unless an unfinished task has it. Returns the id
-- of the task that then has the key.
CREATE OR REPLACE FUNCTION reacquire_dedup_key(_queue text, _key text, _id bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dedup SET id = _id, finished = false WHERE queue = _queue AND dedup_key = _key AND finished;
    RETURN CASE WHEN FOUND THEN _id ELSE acquire_dedup_key(_queue, _key, _id, NULL) END;
END $$;

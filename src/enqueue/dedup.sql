-- Dedup keys. A key is taken while its task is unfinished, and until its window ends.

-- Tasks of different tenants or jobs never share a key. The length keeps two pairs of names from reading the same.
-- The empty scope holds a key for every tenant and job: an upgrade gives it to windows whose task is no longer stored.
CREATE FUNCTION dedup_scope(_tenant text, _job text) RETURNS text IMMUTABLE
RETURN coalesce(length(_tenant), 0)::text || ':' || coalesce(_tenant, '') || coalesce(_job, '');

CREATE FUNCTION is_replacement(_options jsonb) RETURNS boolean IMMUTABLE
RETURN (_options ->> 'on_duplicate' = 'replace') IS TRUE;

-- Takes the dedup key in _options for task _id. Returns the id of the task that then has the key, which for a replacement
-- is locked. _batch has the ids of the enqueue's tasks, which are not in `work` yet. It is NULL for a retry or a successor.
CREATE FUNCTION take_dedup_key(_id bigint, _queue text, _tenant text, _job text, _options jsonb, _batch bigint[] DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _key text := _options ->> 'dedup_key';
    _scope text := dedup_scope(_tenant, _job);
    _replaces boolean := _batch IS NOT NULL AND is_replacement(_options);
    _heeds_window boolean := _batch IS NOT NULL AND NOT _replaces;
    _now timestamptz := clock();
    -- No window is stored as -infinity, since the present would become a window when the clock is set back.
    _window_end timestamptz := coalesce(_now + bounded((_options ->> 'dedup_window')::float8), '-infinity');
    _taken dedup;
BEGIN
    -- Another transaction may free or take the key between any two statements. The loop then tries again.
    LOOP
        SELECT * INTO _taken FROM dedup
        WHERE queue = _queue AND dedup_key = _key AND scope IN ('', _scope) AND (scope <> '' OR (_heeds_window AND window_end > _now));
        -- The dead rows are locked before the key, as a retry does.
        IF _replaces THEN
            PERFORM cancel_dead_versions(_queue, _tenant, _job, _key);
        END IF;
        IF _taken.id IS NULL THEN
            INSERT INTO dedup (queue, dedup_key, scope, id, window_end) VALUES (_queue, _key, _scope, _id, _window_end)
            ON CONFLICT DO NOTHING;
            EXIT WHEN FOUND;
            CONTINUE;
        ELSIF _taken.forget_at IS NULL THEN
            -- A task that has expired will never run, so it must not swallow the new one. One that is dying cannot be
            -- removed here, and only loses its key.
            CONTINUE WHEN (SELECT remove_tasks(ARRAY[id], '{scheduled, ready}', 'expired', _waits => true) > 0
                           FROM work WHERE id = _taken.id AND is_overdue(work, _now) IS TRUE);
            -- If a holder could end before it is replaced, its key would be taken out of order, and batches would deadlock.
            IF _replaces THEN
                PERFORM FROM work WHERE id = _taken.id FOR UPDATE;
            ELSE
                PERFORM FROM work WHERE id = _taken.id AND is_overdue(work, _now) IS NOT TRUE;
            END IF;
            IF FOUND OR _taken.id = ANY (_batch) THEN
                RETURN _taken.id;
            END IF;
        ELSIF _heeds_window AND _taken.window_end > _now THEN
            RETURN _taken.id;
        END IF;
        -- The holder has ended, is dying, or was deleted by hand. A retry may have brought it back since.
        UPDATE dedup d SET id = _id, forget_at = NULL, window_end = greatest(window_end, CASE WHEN id <> _id THEN _window_end END)
        WHERE queue = _queue AND dedup_key = _key AND scope = _scope AND id = _taken.id AND forget_at IS NOT DISTINCT FROM _taken.forget_at
          AND (forget_at IS NOT NULL OR NOT EXISTS (SELECT FROM work WHERE id = _taken.id AND is_overdue(work, _now) IS NOT TRUE));
        EXIT WHEN FOUND;
    END LOOP;
    RETURN _id;
END $$;

-- The key of a row with the scope 'busy', which lasts for as long as a cancelled task's handler may be running. It is a
-- digest, because the row must outlast a purge of the task, and the dedup key may be private.
CREATE FUNCTION busy_key(_tenant text, _job text, _options jsonb) RETURNS text STABLE
RETURN encode(sha256(textsend(jsonb_build_array(_tenant, _job, _options -> 'dedup_key')::text)), 'hex');

CREATE TYPE dedup_holder AS (id bigint, queue text COLLATE "C", tenant text, job text, options jsonb, lease_until timestamptz);

-- Frees the dedup keys of tasks that have ended. A task that is cancelled has not done its work, so its window does not
-- hold its key.
CREATE FUNCTION free_dedup_keys(_holders dedup_holder[], _ending text) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    WITH held AS MATERIALIZED (
        SELECT h.id, d.* FROM unnest(_holders) h, LATERAL (
            SELECT ctid AS place, window_end > _now AND _ending IN ('done', 'dead') AS stays FROM dedup
            WHERE queue = h.queue AND dedup_key = h.options ->> 'dedup_key'
              AND scope = dedup_scope(h.tenant, h.job) AND id = h.id OFFSET 0) d
    ), freed AS (
        -- The ids are tested again, because an enqueue may be taking the key of a task that is dying.
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(SELECT place FROM held WHERE NOT stays)) AND (id IN (SELECT id FROM held)) IS TRUE
    ), windows AS (
        UPDATE dedup SET forget_at = window_end
        WHERE ctid = ANY (ARRAY(SELECT place FROM held WHERE stays)) AND (id IN (SELECT id FROM held)) IS TRUE
    )
    INSERT INTO dedup AS d (queue, dedup_key, scope, id, window_end, forget_at)
    SELECT queue, busy_key(tenant, job, options), 'busy', 0, '-infinity', lease_until FROM unnest(_holders)
    WHERE _ending = 'cancelled' AND lease_until > _now AND (id IN (SELECT id FROM held)) IS TRUE
    ON CONFLICT (queue, dedup_key, scope) DO UPDATE SET forget_at = greatest(d.forget_at, excluded.forget_at);
END $$;

-- The time before which a replacement must not start, because a cancelled version may still be running.
CREATE FUNCTION busy_until(_queue text, _tenant text, _job text, _options jsonb) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT forget_at FROM dedup WHERE queue = _queue AND dedup_key = busy_key(_tenant, _job, _options) AND scope = 'busy');
END $$;

-- Dedup keys. A key is taken while its task is unfinished, and until its window ends.

-- Tasks of different tenants or jobs never share a key. The length keeps two pairs of names from reading the same.
-- The empty scope holds a key for every tenant and job: an upgrade gives it to windows whose task is no longer stored.
CREATE FUNCTION dedup_scope(_tenant text, _job text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce(length(_tenant), 0)::text || ':' || coalesce(_tenant, '') || coalesce(_job, '');

CREATE FUNCTION is_replacement(_options jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (_options ->> 'on_duplicate' = 'replace') IS TRUE;

-- Takes the dedup key in _options for task _id. Returns the id of the task that then has the key.
CREATE FUNCTION take_dedup_key(_id bigint, _queue text, _tenant text, _job text, _options jsonb, _ignores_window boolean)
RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _key text := _options ->> 'dedup_key';
    _scope text := dedup_scope(_tenant, _job);
    -- No window is stored as -infinity, since the present would become a window when the clock is set back.
    _window_end timestamptz := coalesce(clock() + bounded((_options ->> 'dedup_window')::float8), '-infinity');
    _taken dedup;
BEGIN
    -- Another transaction may free or take the key between any two statements. The loop then tries again.
    LOOP
        SELECT * INTO _taken FROM dedup WHERE queue = _queue AND dedup_key = _key AND scope IN ('', _scope)
          AND (scope <> '' OR (window_end > clock() AND NOT _ignores_window));
        IF NOT FOUND THEN
            INSERT INTO dedup (queue, dedup_key, scope, id, window_end) VALUES (_queue, _key, _scope, _id, _window_end)
            ON CONFLICT DO NOTHING;
            EXIT WHEN FOUND;
        ELSIF _taken.forget_at IS NULL THEN
            -- A task that has expired will never run, so it must not swallow the new one.
            CONTINUE WHEN (SELECT remove_tasks(ARRAY[id], '{scheduled, ready}', 'expired', _waits => true) > 0
                           FROM work WHERE id = _taken.id AND has_expired(start_by, clock()) AND (lease_until > clock()) IS NOT TRUE);
            RETURN _taken.id;
        ELSIF _taken.window_end > clock() AND NOT _ignores_window THEN
            RETURN _taken.id;
        ELSE
            -- A retry of a dead version would write it over the new one. The dead row is locked first, as a retry does.
            IF is_replacement(_options) AND _taken.id <> _id THEN
                UPDATE finished SET state = 'cancelled', last_error = 'replaced', delete_at = clock() + kept_for(options)
                WHERE id = _taken.id AND state = 'dead' AND group_id IS NULL;
            END IF;
            UPDATE dedup SET id = _id, forget_at = NULL, window_end = CASE WHEN id = _id THEN window_end ELSE _window_end END
            WHERE queue = _queue AND dedup_key = _key AND scope = _scope AND id = _taken.id AND (forget_at IS NULL) IS FALSE;
            EXIT WHEN FOUND;
        END IF;
    END LOOP;
    RETURN _id;
END $$;

CREATE TYPE dedup_holder AS (
    id bigint, queue text COLLATE "C", dedup_key text COLLATE "C", scope text COLLATE "C", lease_until timestamptz, is_replacement boolean);

-- Frees the dedup keys of tasks that have ended. A task that is cancelled has not done its work, so its window
-- does not hold its key. The row stays for as long as a later task needs to know of this one.
CREATE FUNCTION free_dedup_keys(_holders dedup_holder[], _ending text) RETURNS void
LANGUAGE plpgsql STRICT AS $$
DECLARE
    _now timestamptz := clock();
BEGIN
    WITH freed AS MATERIALIZED (
        SELECT *, greatest(window_end, busy_until, CASE WHEN can_be_retried THEN 'infinity'::timestamptz END) AS forget_at
        FROM (SELECT d.ctid AS place, _ending = 'dead' AND w.is_replacement AS can_be_retried,
                     CASE WHEN _ending IN ('done', 'dead') THEN d.window_end ELSE '-infinity' END AS window_end,
                     greatest(d.busy_until, CASE WHEN _ending = 'cancelled' THEN w.lease_until END) AS busy_until
              FROM unnest(_holders) w, LATERAL (
                  SELECT ctid, window_end, busy_until FROM dedup
                  WHERE queue = w.queue AND dedup_key = w.dedup_key AND scope = w.scope AND id = w.id OFFSET 0) d) held
    ), forgotten AS (
        DELETE FROM dedup WHERE ctid = ANY (ARRAY(SELECT place FROM freed WHERE forget_at <= _now))
    )
    UPDATE dedup d SET window_end = f.window_end, busy_until = f.busy_until, forget_at = f.forget_at
    FROM freed f WHERE d.ctid = f.place AND f.forget_at > _now;
END $$;

-- Stands for the dedup key of a purged task for as long as its handler may be running, or a new version would run beside it.
CREATE FUNCTION erased_key(_key text, _scope text) RETURNS text
LANGUAGE sql STABLE
RETURN encode(sha256(textsend(length(_key)::text || ':' || _key || _scope)), 'hex');

-- The time before which a replacement must not start, because a cancelled version may still be running.
CREATE FUNCTION busy_until(_queue text, _tenant text, _job text, _options jsonb) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _key text := _options ->> 'dedup_key';
    _scope text := dedup_scope(_tenant, _job);
BEGIN
    RETURN (SELECT max(d.busy_until) FROM (VALUES (_key, _scope), (erased_key(_key, _scope), 'erased')) k (key, scope), LATERAL (
                SELECT busy_until FROM dedup WHERE queue = _queue AND dedup_key = k.key AND scope = k.scope OFFSET 0) d);
END $$;

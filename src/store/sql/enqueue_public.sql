-- The `enqueue` that users call from SQL. It checks what the library checks in Rust.

-- An interval as a fixed length of at most 100 years, so that no arithmetic on time overflows.
CREATE OR REPLACE FUNCTION bounded(_span interval) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN seconds(float8larger(float8smaller(date_part('epoch', _span), 3155760000), -3155760000));

-- What is wrong with a name, or NULL. A NULL name passes.
CREATE OR REPLACE FUNCTION name_problem(_field text, _name text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN octet_length(_name) NOT BETWEEN 1 AND 255 THEN _field || ' must be 1 to 255 bytes long'
            WHEN NOT is_readable(_name) THEN _field || ' must be valid UTF-8'
            -- This raises its own error for a character that workers could not be sent.
            WHEN convert_to(_name, 'UTF8') = '' THEN NULL END;

-- Headers as they are stored: names and values, alternating.
CREATE OR REPLACE FUNCTION header_pairs(_headers jsonb) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _pairs text[];
    _problem text;
BEGIN
    IF jsonb_typeof(_headers) <> 'object' OR jsonb_path_exists(_headers, 'strict $.* ? (@.type() != "string")', silent => true) THEN
        _problem := 'headers must be a JSON object whose values are strings';
    ELSE
        SELECT array_agg(part ORDER BY h.key COLLATE "C", n),
               CASE WHEN count(*) > 2 * 64 THEN 'a task must have at most 64 headers'
                    WHEN sum(octet_length(convert_to(part, 'UTF8'))) > 16384 THEN 'headers must have at most 16384 bytes in all'
                    ELSE min(name_problem('a header''s name', h.key)) END
        INTO _pairs, _problem
        FROM jsonb_each_text(_headers) h, unnest(ARRAY[h.key, h.value]) WITH ORDINALITY p (part, n);
    END IF;
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    RETURN _pairs;
END $$;

-- Public: enqueues one task and returns its id, or that of the task which has the dedup key.
CREATE OR REPLACE FUNCTION enqueue(
    queue text, payload bytea, key text DEFAULT NULL, delay interval DEFAULT NULL,
    run_at timestamptz DEFAULT NULL, priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL,
    dedup_key text DEFAULT NULL, dedup_window interval DEFAULT NULL, keep interval DEFAULT NULL,
    notify boolean DEFAULT true, job text DEFAULT NULL, headers jsonb DEFAULT NULL, tenant text DEFAULT NULL,
    on_duplicate text DEFAULT 'keep', max_delay interval DEFAULT NULL, expires_in interval DEFAULT NULL,
    expires_at timestamptz DEFAULT NULL, group_id bigint DEFAULT NULL, after_group bigint DEFAULT NULL,
    require_success boolean DEFAULT false)
RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _replaces boolean := coalesce(lower(trim(on_duplicate)) = 'replace', false);
    _problem text := coalesce(
        name_problem('queue', coalesce(queue, '')), name_problem('key', key), name_problem('dedup_key', dedup_key),
        name_problem('job', job), name_problem('tenant', tenant),
        CASE
            WHEN payload IS NULL THEN 'payload must not be NULL'
            WHEN octet_length(payload) > 67108864 THEN 'payload must be at most 67108864 bytes long'
            WHEN priority NOT BETWEEN -32768 AND 32767 THEN 'priority must be between -32768 and 32767'
            WHEN max_attempts < 1 THEN 'max_attempts must be at least 1'
            WHEN delay IS NOT NULL AND run_at IS NOT NULL THEN 'give delay or run_at, not both'
            WHEN run_at > '9999-12-30 00:00+00' THEN 'run_at must be before the year 10000'
            WHEN dedup_window IS NOT NULL AND dedup_key IS NULL THEN 'dedup_window needs a dedup_key'
            WHEN keep <= '0' THEN 'keep must be longer than zero'
            WHEN expires_in IS NOT NULL AND expires_at IS NOT NULL THEN 'give expires_in or expires_at, not both'
            WHEN expires_at > '9999-12-30 00:00+00' THEN 'expires_at must be before the year 10000'
            WHEN lower(trim(on_duplicate)) NOT IN ('keep', 'replace') THEN 'on_duplicate must be ''keep'' or ''replace'''
            WHEN max_delay IS NOT NULL AND NOT _replaces THEN 'max_delay needs on_duplicate => ''replace'''
            WHEN max_delay < '0' THEN 'max_delay must not be negative'
            WHEN require_success AND after_group IS NULL THEN 'require_success needs an after_group'
            WHEN _replaces AND dedup_key IS NULL THEN 'on_duplicate => ''replace'' needs a dedup_key'
            WHEN _replaces AND num_nonnulls(key, dedup_window, group_id, after_group) > 0
                THEN 'on_duplicate => ''replace'' cannot be combined with key, dedup_window, group_id or after_group'
        END);
BEGIN
    IF _problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgwake: ' || _problem;
    END IF;
    RETURN (add_tasks(ARRAY[ROW(
        nextval('task_id'), queue, key, payload, greatest(_now, _now + bounded(delay), run_at),
        coalesce(priority, 0), coalesce(max_attempts, 10), dedup_key, bounded(dedup_window), bounded(keep),
        notify IS NOT FALSE, job, CASE WHEN headers IS NOT NULL THEN header_pairs(headers) END, tenant,
        CASE WHEN expires_at IS NULL THEN _now + bounded(expires_in) ELSE greatest(expires_at, 'epoch') END,
        _replaces, bounded(max_delay), group_id, after_group, _now, require_success)::new_task], true)).ids[1];
END $$;

-- Public: the same, with the payload stored as UTF-8.
CREATE OR REPLACE FUNCTION enqueue(
    queue text, payload text, key text DEFAULT NULL, delay interval DEFAULT NULL,
    run_at timestamptz DEFAULT NULL, priority integer DEFAULT NULL, max_attempts integer DEFAULT NULL,
    dedup_key text DEFAULT NULL, dedup_window interval DEFAULT NULL, keep interval DEFAULT NULL,
    notify boolean DEFAULT true, job text DEFAULT NULL, headers jsonb DEFAULT NULL, tenant text DEFAULT NULL,
    on_duplicate text DEFAULT 'keep', max_delay interval DEFAULT NULL, expires_in interval DEFAULT NULL,
    expires_at timestamptz DEFAULT NULL, group_id bigint DEFAULT NULL, after_group bigint DEFAULT NULL,
    require_success boolean DEFAULT false)
RETURNS bigint
LANGUAGE sql
RETURN enqueue(queue, convert_to(payload, 'UTF8'), key, delay, run_at, priority, max_attempts, dedup_key, dedup_window,
               keep, notify, job, headers, tenant, on_duplicate, max_delay, expires_in, expires_at, group_id, after_group,
               require_success);

-- Creates or upgrades the pgwake schema. It is one statement, so it applies whole or not at all, and it is safe to run
-- again, or from many sessions at once.
DO $pgwake$
DECLARE
    _schema constant text := {schema};
    -- How long to wait for the running tasks of an older release's processes. NULL refuses to upgrade under them.
    _stop_old constant interval := make_interval(secs => {stop_old});
    _lock_wait constant interval := make_interval(secs => {lock_wait});
    -- These are put back at the end, since a migration tool may go on in the same transaction. An old server lacks the last.
    _callers constant jsonb := (SELECT jsonb_strip_nulls(jsonb_object_agg(name, current_setting(name, true))) FROM unnest(
        '{role, search_path, lock_timeout, check_function_bodies, work_mem, transaction_timeout}'::text[]) name);
    _drop_first constant text := 'pgwake: the upgrade replaces internal objects, so first drop what depends on them: ';
    _namespace regnamespace;
    _version integer := 0;
    _give_up_at timestamptz;
    _cut_off_at timestamptz;
    _users text;
    _dependents text;
    _blockers text[];
    _old_relations oid[];
    _names text[];
    _statement text;
    _now timestamptz;
BEGIN
    IF current_setting('server_version_num')::integer < 140000 THEN
        RAISE feature_not_supported USING MESSAGE = 'pgwake needs PostgreSQL 14 or later';
    END IF;
    -- Copying the tables may take longer than a limit that was meant for ordinary transactions.
    PERFORM set_config(name, '0', true) FROM pg_settings WHERE name IN ('transaction_timeout', 'lock_timeout');
    PERFORM pg_advisory_xact_lock(hashtextextended('pgwake migration ' || _schema, 0));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = _schema) THEN
        EXECUTE format('CREATE SCHEMA %I', _schema);
    ELSIF EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
                  WHERE n.nspname = _schema AND p.proname = 'schema_version') THEN
        EXECUTE format('SELECT version FROM %I.schema_version()', _schema) INTO _version;
    ELSIF EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace WHERE n.nspname = _schema) THEN
        -- Our functions have common names, so they might replace the user's.
        RAISE duplicate_function
            USING MESSAGE = format('schema %I holds other functions; give pgwake a schema of its own', _schema);
    END IF;

IF _version < {version} THEN
    _namespace := quote_ident(_schema);
    PERFORM set_config('search_path', format('%I, pg_temp', _schema), true);
    -- Compiling every function only to check it would take a quarter of an installation's time.
    PERFORM set_config('check_function_bodies', 'off', true);
    IF current_schema() IS DISTINCT FROM _schema THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for schema %I', _schema);
    END IF;

IF _version > 0 THEN
{before_upgrade}
END IF;

{definitions}

    -- A function that has its owner's rights is only for the roles that grant_role names, and those that may write anyway.
    EXECUTE (SELECT format('REVOKE EXECUTE ON FUNCTION %1$s FROM PUBLIC; GRANT EXECUTE ON FUNCTION %1$s TO pg_write_all_data',
                           string_agg(p.oid::regprocedure::text, ', '))
             -- Unlike pg_proc, pg_depend has an index by schema.
             FROM pg_depend d JOIN pg_proc p ON p.oid = d.objid
             WHERE refclassid = 'pg_namespace'::regclass AND refobjid = _namespace AND classid = 'pg_proc'::regclass AND prosecdef
               AND proowner = (SELECT relowner FROM pg_class WHERE oid = 'work'::regclass));

IF _version > 0 THEN
{after_upgrade}
END IF;
END IF;

    PERFORM set_config(key, value, true) FROM jsonb_each_text(_callers);
END
$pgwake$;

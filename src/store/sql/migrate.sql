-- Creates or upgrades the pgwake schema. It is one statement, so it applies whole or not at all, and
-- it is safe to run again, or from many sessions at once.
DO $pgwake$
DECLARE
    _schema constant text := {schema};
    _callers_path constant text := current_setting('search_path');
    _callers_lock_timeout constant text := current_setting('lock_timeout');
    _callers_checks constant text := current_setting('check_function_bodies');
    _callers_role constant text := current_setting('role');
    _give_up_at timestamptz;
    _blockers text[];
    _version integer := 0;
    _old_objects oid[];
    _object record;
BEGIN
    IF current_setting('server_version_num')::integer < 140000 THEN
        RAISE feature_not_supported USING MESSAGE = 'pgwake needs PostgreSQL 14 or later';
    END IF;
    -- Building an index may take longer than a limit that was meant for ordinary transactions.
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
    PERFORM set_config('search_path', format('%I, pg_temp', _schema), true);
    -- Compiling every function only to check it would take a quarter of an installation's time.
    PERFORM set_config('check_function_bodies', 'off', true);
    IF current_schema() IS DISTINCT FROM _schema THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for schema %I', _schema);
    END IF;
    -- Unlike pg_class and pg_proc, pg_depend has an index by schema.
    _old_objects := ARRAY(SELECT objid FROM pg_depend
                          WHERE refclassid = 'pg_namespace'::regclass AND refobjid = quote_ident(_schema)::regnamespace
                            AND classid IN ('pg_class'::regclass, 'pg_proc'::regclass));

IF _version > 0 THEN
{lock_tables}
END IF;

{changes}
{grants}
END IF;

    PERFORM set_config('role', _callers_role, true), set_config('search_path', _callers_path, true),
            set_config('lock_timeout', _callers_lock_timeout, true),
            set_config('check_function_bodies', _callers_checks, true);
END
$pgwake$;

-- Creates or upgrades the pgwake schema. It is one statement, so it applies whole or not at all, and
-- it is safe to run again, or from many sessions at once.
DO $pgwake$
DECLARE
    _schema constant text := {schema};
    _callers_path constant text := current_setting('search_path');
    _version integer := 0;
    _function record;
BEGIN
    IF current_setting('server_version_num')::integer < 140000 THEN
        RAISE feature_not_supported USING MESSAGE = 'pgwake needs PostgreSQL 14 or later';
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('pgwake migration ' || _schema, 0));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = _schema) THEN
        EXECUTE format('CREATE SCHEMA %I', _schema);
    ELSIF EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
                  WHERE n.nspname = _schema AND p.proname = 'schema_version') THEN
        EXECUTE format('SELECT version FROM %I.schema_version()', _schema) INTO _version;
    ELSIF EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace WHERE n.nspname = _schema) THEN
        -- Ours have common names, and would replace them or change their settings.
        RAISE duplicate_function
            USING MESSAGE = format('schema %I holds other functions; give pgwake a schema of its own', _schema);
    END IF;
    IF _version >= {version} THEN
        RETURN;
    END IF;
    PERFORM set_config('search_path', format('%I, pg_temp', _schema), true);
    IF current_schema() IS DISTINCT FROM _schema THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for schema %I', _schema);
    END IF;

{formats}
{functions}
-- The stored format, and the oldest format whose library can still work with it.
CREATE OR REPLACE FUNCTION schema_version(OUT version integer, OUT oldest_client integer)
LANGUAGE sql STABLE AS 'SELECT {version}, 1';

    PERFORM set_config('search_path', _callers_path, true);
END
$pgwake$;

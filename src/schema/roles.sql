-- Public: gives a role what one kind of client needs. An upgrade does it again for every role that had those rights.
--
-- A producer gets no table, and only the functions that have their owner's rights. A worker gets all but the settings
-- of whole queues and the making of schedules.
CREATE OR REPLACE FUNCTION grant_role(role text, kind text) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _kind text := lower(trim(kind));
    _schema regnamespace := quote_ident(current_schema());
    _grant text;
BEGIN
    PERFORM refuse(CASE WHEN (_kind IN ('producer', 'worker', 'operator')) IS NOT TRUE THEN 'kind must be producer, worker or operator'
                        WHEN role IS NULL THEN 'role must not be NULL' END);
    -- A grant by anyone but the owner would only warn, and change nothing.
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = 'work'::regclass), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'pgwake: only the role that owns the tables can grant their use';
    END IF;
    FOR _grant IN
        SELECT format('USAGE ON SCHEMA %s', _schema) WHERE NOT has_schema_privilege(role, _schema, 'USAGE')
        UNION ALL
        SELECT format('EXECUTE ON ALL FUNCTIONS IN SCHEMA %s', _schema)
        UNION ALL
        SELECT format(CASE WHEN relkind = 'S' THEN 'USAGE ON SEQUENCE %s'
                           WHEN relkind = 'v' OR (relname = 'queue' AND _kind = 'worker') THEN 'SELECT ON %s'
                           WHEN relname = 'schedule' AND _kind = 'worker' THEN 'SELECT, UPDATE ON %s'
                           ELSE 'SELECT, INSERT, UPDATE, DELETE ON %s' END, oid::regclass)
        FROM pg_class WHERE relnamespace = _schema AND relkind IN ('r', 'v', 'S') AND _kind <> 'producer' AND pg_has_role(relowner, 'USAGE')
    LOOP
        EXECUTE format('GRANT %s TO %I', _grant, role);
    END LOOP;
END $$;

-- The end of an upgrade: hands what was attached to the old objects on to the new ones, and drops the old ones.

-- A role's kind is read from its rights, so a right that was revoked stays revoked and one that was granted by hand counts.
PERFORM grant_role(name, kind) FROM (
    SELECT CASE WHEN grantee = 0 THEN 'public' ELSE pg_get_userbyid(grantee) END AS name,
           CASE WHEN bool_or(relname = 'old_queue' AND privilege_type = 'UPDATE') THEN 'operator'
                WHEN bool_or(relname = 'old_work' AND privilege_type = 'UPDATE') THEN 'worker'
                WHEN bool_or(relname = 'old_work' AND privilege_type = 'INSERT') THEN 'producer' END AS kind
    FROM pg_class, aclexplode(relacl) WHERE oid IN ('old_work'::regclass, 'old_queue'::regclass) AND grantee <> relowner
    GROUP BY grantee) roles
WHERE kind IS NOT NULL;
PERFORM set_config('role', _callers ->> 'role', true);

FOREACH _statement IN ARRAY ARRAY(
    -- A role that could read the tables, as for backups, still can.
    SELECT format('GRANT SELECT ON ALL TABLES IN SCHEMA %s TO %s', _namespace,
                  CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class, aclexplode(relacl) WHERE oid = 'old_work'::regclass AND privilege_type = 'SELECT' AND grantee <> relowner
    UNION ALL
    -- A publication that listed the old tables lists the new ones.
    SELECT format('ALTER PUBLICATION %I ADD TABLE %s', pubname, c.oid::regclass)
    FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = 'old_work'::regclass, pg_class c
    WHERE c.relnamespace = _namespace AND c.relkind = 'r' AND c.relpersistence = 'p' AND c.oid <> ALL (_old_relations)
      AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid)
    UNION ALL
    -- A user's view or SQL function that calls format 1's `enqueue` now calls the current one, which takes the same arguments.
    SELECT DISTINCT replace(
        CASE WHEN v.oid IS NULL THEN pg_get_functiondef(d.objid)
             ELSE format('CREATE OR REPLACE VIEW %s %s AS %s', v.oid::regclass,
                         'WITH (' || array_to_string(v.reloptions, ', ') || ')', pg_get_viewdef(v.oid)) END,
        f.proname || '(', 'enqueue(')
    FROM pg_proc f JOIN pg_depend d ON d.refclassid = 'pg_proc'::regclass AND d.refobjid = f.oid
    LEFT JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
    LEFT JOIN pg_class v ON v.oid = r.ev_class AND v.relkind = 'v'
    WHERE f.pronamespace = _namespace AND f.proname LIKE 'old\_function\_%' AND f.proargnames[:2] = '{queue, payload}'
      AND (v.oid IS NOT NULL OR (d.classid = 'pg_proc'::regclass AND (SELECT pronamespace FROM pg_proc WHERE oid = d.objid) <> _namespace))
    UNION ALL
    -- Nothing here cascades. If an object of the user's depends on an internal one, the upgrade fails and names it.
    SELECT format('DROP ROUTINE %s', string_agg(oid::regprocedure::text, ', ')) FROM pg_proc
    WHERE pronamespace = _namespace AND proname LIKE 'old\_function\_%'
    UNION ALL
    (SELECT format('DROP %s %s', CASE relkind WHEN 'r' THEN 'TABLE' ELSE 'TYPE' END, string_agg(oid::regclass::text, ', '))
     FROM pg_class WHERE oid = ANY (_old_relations) GROUP BY relkind ORDER BY relkind DESC))
LOOP
    BEGIN
        EXECUTE _statement;
    EXCEPTION WHEN dependent_objects_still_exist THEN
        GET STACKED DIAGNOSTICS _dependents = PG_EXCEPTION_DETAIL;
        RAISE dependent_objects_still_exist
            USING MESSAGE = _drop_first || replace(regexp_replace(_dependents, ' depends on .*', '', 'gn'), E'\n', ', ');
    END;
END LOOP;

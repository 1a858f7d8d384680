-- The end of a migration: roles that could use the old objects can use the new ones.

-- A new table gets the grants of `work`, a view those of `tasks`, and a sequence those of `task_id`. A role
-- that may only insert tasks gets nothing, or it could set limits and schedules.
FOR _object IN
    SELECT c.oid::regclass AS name, a.privilege_type AS privilege,
           CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS grantee
    FROM pg_class c
    JOIN pg_class model ON model.oid = CASE c.relkind WHEN 'r' THEN 'work' WHEN 'v' THEN 'tasks' WHEN 'S' THEN 'task_id' END::regclass,
    aclexplode(model.relacl) a
    WHERE _version > 0 AND c.relnamespace = model.relnamespace AND c.oid <> ALL (_old_objects)
      AND (a.privilege_type <> 'INSERT'
           OR a.grantee IN (SELECT grantee FROM aclexplode(model.relacl) WHERE privilege_type = 'UPDATE'))
LOOP
    EXECUTE format('GRANT %s ON %s TO %s', _object.privilege, _object.name, _object.grantee);
END LOOP;

-- A new function runs with its caller's rights, so it is as open as the old ones were. One that runs with
-- its owner's rights is only for the roles that may enqueue.
FOR _object IN
    SELECT p.oid::regprocedure AS name, ARRAY(
        SELECT CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_class c, aclexplode(c.relacl) a
        WHERE p.prosecdef AND c.oid = 'work'::regclass AND a.privilege_type = 'INSERT'
        UNION
        SELECT CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM pg_proc old, aclexplode(coalesce(old.proacl, acldefault('f', old.proowner))) a
        WHERE NOT p.prosecdef AND old.oid = ANY (_old_objects)) AS grantees
    FROM pg_proc p
    WHERE p.oid = ANY (ARRAY(SELECT objid FROM pg_depend
                             WHERE refclassid = 'pg_namespace'::regclass AND refobjid = quote_ident(_schema)::regnamespace
                               AND classid = 'pg_proc'::regclass))
      AND p.oid <> ALL (_old_objects) AND (_version > 0 OR p.prosecdef)
LOOP
    IF 'PUBLIC' <> ALL (_object.grantees) THEN
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', _object.name);
    END IF;
    IF _object.grantees <> '{}' THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', _object.name, array_to_string(_object.grantees, ', '));
    END IF;
END LOOP;

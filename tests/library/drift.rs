//! However a schema came to the current format, it has the same definitions.

use std::collections::BTreeMap;

use pgwake::Broker;

use crate::support::server::Server;

const DEFINITIONS: &str = "
    WITH relation AS (SELECT * FROM pg_class WHERE relnamespace = 'pgwake'::regnamespace)
    SELECT 'function ' || oid::regprocedure, CASE prokind WHEN 'a' THEN 'aggregate' ELSE pg_get_functiondef(oid) END
              FROM pg_proc WHERE pronamespace = 'pgwake'::regnamespace
    UNION ALL SELECT 'view ' || relname, pg_get_viewdef(oid) FROM relation WHERE relkind = 'v'
    UNION ALL SELECT 'index ' || relname, pg_get_indexdef(oid) FROM relation WHERE relkind = 'i'
    UNION ALL SELECT 'constraint ' || conname, pg_get_constraintdef(oid) FROM pg_constraint
              WHERE connamespace = 'pgwake'::regnamespace AND contype <> 'n'
    UNION ALL SELECT 'trigger ' || tgname, pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN relation r ON r.oid = tgrelid
              WHERE NOT tgisinternal
    UNION ALL SELECT 'columns of ' || relname, concat_ws(' ', relpersistence, ARRAY(SELECT unnest(reloptions) ORDER BY 1), ARRAY(
        SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, attcollation::regcollation,
                         pg_get_expr(adbin, adrelid))
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = relation.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
    FROM relation WHERE relkind IN ('r', 'c')";

/// Every object of the schema that results from restoring `dump` and migrating, by name.
fn definitions(database: &str, dump: &str) -> BTreeMap<String, String> {
    let server = Server::shared();
    server.client().batch_execute(&format!("CREATE DATABASE {database}")).unwrap();
    let broker = Broker::connect(&format!("{}?dbname={database}", server.url())).unwrap();
    broker.open_client().unwrap().batch_execute(dump).unwrap();
    broker.migrate_and_stop_old(std::time::Duration::ZERO).unwrap();
    broker.open_client().unwrap().query(DEFINITIONS, &[]).unwrap().iter().map(|row| (row.get(0), row.get(1))).collect()
}

#[test]
fn an_upgraded_schema_has_exactly_what_a_new_one_has() {
    let new = definitions("new", "");
    for kind in ["function", "view", "index", "constraint", "trigger", "columns"] {
        assert!(new.keys().any(|name| name.starts_with(kind)), "no {kind} was compared");
    }
    for (name, dump) in
        [("from_1", include_str!("../formats/format_1.sql")), ("from_2", include_str!("../formats/format_2.sql"))]
    {
        let upgraded = definitions(name, dump);
        assert_eq!(Vec::from_iter(upgraded.keys()), Vec::from_iter(new.keys()), "{name}");
        new.iter().for_each(|(object, definition)| assert_eq!(&upgraded[object], definition, "{object} {name}"));
    }
}

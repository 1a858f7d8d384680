//! Installing the schema, and what it must allow.

use std::thread;
use std::time::Duration;

use pgwake::{Broker, ErrorKind, NewTask, Task, Worker};

use crate::support::db::{Db, fetch};
use crate::support::proxy::Proxy;
use crate::support::server::Server;
use crate::support::tour::tour;
use crate::support::{LONG, eventually};

#[test]
fn many_processes_migrate_an_empty_database_at_once() {
    let db = Db::unmigrated(Server::shared());
    let brokers = [0; 8].map(|_| db.builder().connect().unwrap());
    thread::scope(|scope| brokers.iter().for_each(|broker| drop(scope.spawn(|| broker.migrate().unwrap()))));
    db.queue().enqueue("x").unwrap();
}

#[test]
fn migrating_a_current_schema_runs_no_ddl_and_takes_no_table_lock() {
    let db = Db::new();
    let mut client = db.client();
    let tables = ["work", "finished", "dedup", "queue", "schedule", "dispatch"].map(|table| format!("pgwake.{table}"));
    db.execute_in(&mut client, &format!("BEGIN; LOCK {}", tables.join(", ")));
    let proxy = Proxy::start(db.server.port());
    proxy.record();
    db.builder_at(&proxy.url()).connect().unwrap().migrate().unwrap();
    assert_eq!((proxy.count("schema_version()"), proxy.count("CREATE")), (1, 0));
}

#[test]
fn the_printed_migration_works_alone_twice_and_leaves_the_search_path() {
    let db = Db::unmigrated(Server::shared());
    let mut client = db.client();
    client.batch_execute("BEGIN; SET LOCAL search_path = elsewhere").unwrap();
    for _ in 0..2 {
        client.batch_execute(&db.broker.migration_sql()).unwrap();
    }
    assert_eq!(client.query_one("SHOW search_path", &[]).unwrap().get::<_, &str>(0), "elsewhere");
    client.batch_execute("COMMIT").unwrap();
    db.queue().enqueue("x").unwrap();
    fetch(&db.queue()).ack().unwrap();
}

#[test]
fn a_missing_schema_is_an_error_that_says_what_to_do() {
    let db = Db::unmigrated(Server::shared());
    let queue = db.queue();
    let errors = [
        queue.enqueue("x").unwrap_err(),
        queue.enqueue_in(&mut db.client(), "x").unwrap_err(),
        queue.fetch_blocking(Duration::MAX).unwrap_err(),
        Worker::builder(&queue).start(|_: &Task| Ok(())).unwrap_err(),
        db.broker.health().unwrap().schema_problem().unwrap().clone(),
    ];
    for error in errors {
        assert!(error.kind() == ErrorKind::Schema && error.to_string().contains("migrate"), "{error}");
    }
    db.broker.migrate().unwrap();
    assert!(db.broker.health().unwrap().schema_problem().is_none());
}

#[test]
fn a_schema_that_holds_the_users_functions_is_refused() {
    let db = Db::unmigrated(Server::shared());
    db.execute(&format!(
        "CREATE SCHEMA {}; CREATE FUNCTION pgwake.cancel(id bigint) RETURNS boolean RETURN true",
        db.schema
    ));
    let error = db.broker.migrate().unwrap_err();
    assert!(error.to_string().contains("a schema of its own"), "{error}");
    assert!(db.value::<bool>("SELECT pgwake.cancel(1)"));
}

#[test]
fn a_schema_may_have_any_name() {
    let name = r#"a"b'c\ $pgwake$ {version} pgwake.é"#;
    let broker = Db::unmigrated(Server::shared()).builder().schema(name).connect().unwrap();
    broker.migrate().unwrap();
    crate::support::db::await_listening(&broker);
    let queue = broker.queue("q").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| fetch(&queue).ack().unwrap());
        queue.enqueue(NewTask::new("x").delay(crate::support::ms(50))).unwrap();
    });
}

#[test]
fn a_failure_text_that_the_databases_encoding_lacks_is_stored_escaped() {
    let server = Server::shared();
    server.client().batch_execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0").unwrap();
    let broker = Broker::connect(&format!("{}?dbname=latin", server.url())).unwrap();
    broker.migrate().unwrap();
    let queue = broker.queue("q").unwrap();
    let id = queue.enqueue("x").unwrap().id();
    fetch(&queue).fail("“no”").unwrap();
    assert_eq!(broker.task(id).unwrap().unwrap().last_error(), Some(r"\u{201c}no\u{201d}"));
}

#[test]
fn the_functions_work_where_the_database_checks_their_assignments_strictly() {
    let server = Server::shared();
    server.client().batch_execute("CREATE DATABASE strict").unwrap();
    server
        .client()
        .batch_execute("ALTER DATABASE strict SET plpgsql.extra_errors = 'strict_multi_assignment'")
        .unwrap();
    let broker = Broker::builder(&format!("{}?dbname=strict", server.url())).grace(LONG).connect().unwrap();
    broker.migrate().unwrap();
    tour(&broker);
}

#[test]
fn a_newer_format_stops_consumers_and_lets_producers_work() {
    let db = Db::new();
    db.execute(
        "CREATE OR REPLACE FUNCTION pgwake.schema_version(OUT version integer, OUT oldest_client integer) \
         LANGUAGE sql AS 'SELECT 99, 99'",
    );
    let broker = db.builder().connect().unwrap();
    let (queue, group) = (broker.queue("q").unwrap(), broker.open_group().unwrap());
    queue.enqueue(NewTask::new("x").priority(1).group(group.id())).unwrap();
    group.close().unwrap();
    assert_eq!(queue.fetch_blocking(Duration::ZERO).unwrap_err().kind(), ErrorKind::Schema);
    assert_eq!(db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
}

#[test]
fn row_security_that_hides_tasks_is_an_error_and_not_an_empty_queue() {
    let db = Db::new();
    let role = format!("{}_worker", db.schema);
    db.queue().enqueue("x").unwrap();
    db.execute(&format!(
        "CREATE ROLE {role} LOGIN; SELECT pgwake.grant_role('{role}', 'worker'); \
         ALTER TABLE pgwake.work ENABLE ROW LEVEL SECURITY"
    ));
    let worker = db.builder_at(&format!("{}?user={role}", db.server.url())).connect().unwrap();
    let error = worker.queue("q").unwrap().fetch_blocking(Duration::ZERO).unwrap_err();
    assert!(error.to_string().contains("row-level security"), "{error}");
}

#[test]
fn a_migrated_subscriber_takes_over_from_a_publisher() {
    let server = Server::start(&["wal_level = logical"]);
    let open = |name: &str| {
        server.client().batch_execute(&format!("CREATE DATABASE {name}")).unwrap();
        let broker = Broker::builder(&format!("{}?dbname={name}", server.url())).grace(LONG).connect().unwrap();
        broker.migrate().unwrap();
        (broker.open_client().unwrap(), broker)
    };
    let ((mut old_client, old), (mut new_client, new)) = (open("publisher"), open("subscriber"));
    old_client.batch_execute("CREATE PUBLICATION everything FOR ALL TABLES").unwrap();
    // A subscription cannot make its own slot on the server that it runs on.
    old_client.batch_execute("SELECT pg_create_logical_replication_slot('cut_over', 'pgoutput')").unwrap();
    new_client
        .batch_execute(&format!(
            "CREATE SUBSCRIPTION cut_over CONNECTION '{}?dbname=publisher' PUBLICATION everything WITH (create_slot = false)",
            server.url()
        ))
        .unwrap();

    tour(&old);
    let chain = "SELECT pgwake.enqueue('chain', 'first', group_id => a, tenant => 't'), \
                        pgwake.enqueue('chain', 'second', group_id => b, after_group => a), \
                        pgwake.enqueue('chain', 'third', after_group => b), pgwake.close_group(a), pgwake.close_group(b) \
                 FROM (SELECT pgwake.open_group() AS a, pgwake.open_group() AS b OFFSET 0) groups";
    old_client.batch_execute(chain).unwrap();
    fetch(&old.queue("chain").unwrap()).ack().unwrap();

    let position = "SELECT pg_current_wal_lsn()::text, nextval('pgwake.task_id'), nextval('pgwake.row_id')";
    let position = old_client.query_one(position, &[]).unwrap();
    let synced = format!(
        "SELECT NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r')) \
            AND EXISTS (SELECT FROM pg_stat_subscription WHERE relid IS NULL AND received_lsn >= '{}') \
            AND (SELECT array_agg(state ORDER BY id) FROM pgwake.tasks WHERE queue = 'chain') = '{{ready, scheduled}}'",
        position.get::<_, &str>(0)
    );
    eventually("the subscriber has caught up", || new_client.query_one(&synced, &[]).unwrap().get(0));
    let (task_id, row_id): (i64, i64) = (position.get(1), position.get(2));
    new_client
        .batch_execute(&format!(
            "ALTER SUBSCRIPTION cut_over DISABLE; SELECT setval('pgwake.task_id', {task_id}), setval('pgwake.row_id', {row_id})"
        ))
        .unwrap();
    for payload in ["second", "third"] {
        let task = fetch(&new.queue("chain").unwrap());
        assert_eq!(task.payload(), payload.as_bytes());
        task.ack().unwrap();
    }
}

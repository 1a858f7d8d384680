//! Migrations, and the stored format.

use std::thread;
use std::time::Duration;

use pgwake::{Broker, ErrorKind, NewTask, Outcome, State, Task, Worker};

use crate::support::db::{Db, fetch};
use crate::support::proxy::Proxy;
use crate::support::server::Server;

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

/// The dumps are of released formats. They must never be edited or made anew.
#[test]
fn a_dump_of_format_1_opens_and_its_tasks_finish() {
    restore_and_finish("format_1", include_str!("../formats/format_1.sql"));
}

#[test]
fn a_dump_of_format_2_opens_with_its_group_limits_and_schedule() {
    let broker = restore_and_finish("format_2", include_str!("../formats/format_2.sql"));
    let queue = broker.queue("features").unwrap();
    assert_eq!(queue.limits().unwrap(), pgwake::Limits::new().concurrency(5));
    assert_eq!(Vec::from_iter(broker.schedules().unwrap().iter().map(|schedule| schedule.name())), ["nightly"]);
    let member = fetch(&queue);
    assert_eq!(
        (member.job_name(), member.tenant(), member.header("trace")),
        (Some("resize"), Some("acme"), Some("t1"))
    );
    assert!(queue.fetch_blocking(Duration::ZERO).unwrap().is_none());
    member.ack().unwrap();
    assert_eq!(fetch(&queue).payload(), b"follower");
}

/// Restores and migrates a dump, checks its task in each state, and runs them all.
fn restore_and_finish(database: &str, dump: &str) -> Broker {
    let server = Server::shared();
    server.client().batch_execute(&format!("CREATE DATABASE {database}")).unwrap();
    let broker = Broker::connect(&format!("{}?dbname={database}", server.url())).unwrap();
    let mut client = broker.open_client().unwrap();
    client.batch_execute(dump).unwrap();
    broker.migrate_and_stop_old(Duration::ZERO).unwrap();
    let (plain, keyed) = (broker.queue("plain").unwrap(), broker.keyed_queue("keyed").unwrap());

    // Each payload is the name of its task's state. The times are far off, so the states hold.
    for state in State::ALL {
        let pages = [plain.list(*state, 9, None).unwrap(), keyed.list(*state, 9, None).unwrap()];
        for page in pages {
            assert_eq!(Vec::from_iter(page.tasks().iter().map(|task| task.payload())), [state.as_str().as_bytes()]);
        }
    }
    let done = plain.list(State::Done, 1, None).unwrap().tasks()[0].id();
    assert_eq!(broker.wait(done, Duration::ZERO).unwrap(), Some(Outcome::Done(b"result".into())));
    assert!(!plain.enqueue(NewTask::new("again").dedup_key("done")).unwrap().is_new());
    assert!(plain.info().unwrap().is_paused());

    plain.resume().unwrap();
    assert_eq!((plain.retry_dead().unwrap(), keyed.retry_dead().unwrap()), (1, 1));
    let time_passes =
        "CREATE OR REPLACE FUNCTION pgwake.clock() RETURNS timestamptz RETURN clock_timestamp() + interval '101 years'";
    client.batch_execute(time_passes).unwrap();
    let last = [
        Worker::builder(&plain).run_until_empty(|_| Ok(())).unwrap(),
        Worker::builder(&keyed).run_until_empty(|_| Ok(())).unwrap(),
    ];
    assert_eq!(last.map(|snapshot| snapshot.count(pgwake::Ending::Done)), [4, 4]);
    client.batch_execute(&time_passes.replace("101", "0")).unwrap();
    broker
}

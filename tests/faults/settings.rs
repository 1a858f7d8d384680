//! Databases whose defaults are not ours.

use std::thread;

use crate::support::db::{Db, await_listening, fetch, is_empty};
use crate::support::proxy::{Fault, Proxy};
use crate::support::server::Server;
use crate::support::tour::tour;
use crate::support::{LONG, eventually, ms};

/// An unmigrated schema, and the query string of a role that has these defaults.
fn role_with(settings: &[&str]) -> (Db<'static>, String) {
    let db = Db::unmigrated(Server::shared());
    let role = format!("{}_role", db.schema);
    db.execute(&format!("CREATE ROLE {role} LOGIN; CREATE SCHEMA {} AUTHORIZATION {role}", db.schema));
    settings.iter().for_each(|setting| db.execute(&format!("ALTER ROLE {role} SET {setting}")));
    (db, format!("?user={role}"))
}

fn works_under_contention(isolation: &str) {
    let (db, role) = role_with(&[&format!("default_transaction_isolation = '{isolation}'")]);
    let proxy = Proxy::start(db.server.port());
    let builder = db.builder_at(&format!("{}{role}", proxy.url()));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| builder.clone().connect().unwrap().migrate().unwrap());
        }
    });
    tour(&builder.clone().connect().unwrap());

    proxy.record();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let broker = builder.clone().connect().unwrap();
                let (queue, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap().with_batch_count(1));
                for n in 0..15 {
                    queue.enqueue("a").unwrap();
                    fetch(&queue).ack_with([keyed.envelope((n % 2).to_string(), "b")]).unwrap();
                    fetch(&keyed).ack().unwrap();
                }
            });
        }
    });
    assert_eq!(db.count("tasks WHERE queue IN ('q', 'k')"), 0);
    assert_eq!(proxy.count("ROLLBACK"), 0, "a statement failed to serialize");
}

#[test]
fn a_default_of_repeatable_read_changes_nothing() {
    works_under_contention("repeatable read");
}

#[test]
fn a_default_of_serializable_changes_nothing() {
    works_under_contention("serializable");
}

#[test]
fn odd_paths_zones_and_formats_change_nothing() {
    let (db, role) = role_with(&[
        "search_path = decoys, pg_catalog",
        "timezone = 'Pacific/Chatham'",
        "datestyle = 'German, DMY'",
        "intervalstyle = sql_standard",
        "bytea_output = escape",
        "standard_conforming_strings = off",
        "extra_float_digits = -10",
        "client_encoding = LATIN1",
    ]);
    db.execute(
        "CREATE SCHEMA decoys; GRANT USAGE ON SCHEMA decoys TO PUBLIC; CREATE TABLE decoys.work (); \
         CREATE FUNCTION decoys.clock_timestamp() RETURNS timestamptz LANGUAGE sql RETURN 'epoch'::timestamptz",
    );
    let broker = db.builder_at(&format!("{}{role}", db.server.url())).connect().unwrap();
    broker.migrate().unwrap();
    tour(&broker);
    broker.queue("größe €").unwrap().enqueue("a").unwrap();
    assert_eq!(db.count("tasks WHERE queue = 'größe €'"), 1);
}

#[test]
fn a_short_statement_timeout_limits_no_wait_and_no_migration() {
    let (db, role) = role_with(&["statement_timeout = 500", "search_path = ''"]);
    let broker = db.builder_at(&format!("{}{role}", db.server.url())).connect().unwrap();
    let mut holder = db.client();
    let lock = format!("SELECT pg_advisory_lock(hashtextextended('pgwake migration {}', 0))", db.schema);
    holder.batch_execute(&lock).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| broker.migrate().unwrap());
        let sql = format!(
            "SELECT count(*) > 0 FROM pg_stat_activity WHERE usename = '{}_role' AND wait_event = 'advisory' \
             AND query_start < now() - interval '700 ms'",
            db.schema
        );
        eventually("the migration outlasts the timeout", || db.value(&sql));
        drop(holder);
    });
    assert!(broker.queue("q").unwrap().fetch_blocking(ms(700)).unwrap().is_none());
    tour(&broker);
}

#[test]
fn a_short_idle_session_timeout_costs_no_error_and_spares_the_listener() {
    let (db, role) = role_with(&["idle_session_timeout = 3000"]);
    let broker = db.builder_at(&format!("{}{role}", db.server.url())).connect().unwrap();
    broker.migrate().unwrap();
    await_listening(&broker);
    let queue = broker.queue("q").unwrap();
    let sessions = format!("FROM pg_stat_activity WHERE usename = '{}_role'", db.schema);
    // Each round takes half the timeout, so the listener must outlive it.
    let survivors = [(); 4].map(|()| {
        eventually("only the listener is left", || {
            db.value(&format!("SELECT count(*) = 1 AND bool_and(application_name LIKE '%listener') IS TRUE {sessions}"))
        });
        let pid: i32 = db.value(&format!("SELECT pid {sessions}"));
        queue.enqueue("a").unwrap();
        fetch(&queue).ack().unwrap();
        pid
    });
    assert_eq!(survivors, [survivors[0]; 4]);
}

#[test]
fn no_statement_crosses_the_idle_timeout_on_the_wire() {
    let (db, role) = role_with(&["idle_session_timeout = 6000"]);
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&format!("{}{role}", proxy.url())).connect().unwrap();
    broker.migrate().unwrap();
    let queue = broker.queue("q").unwrap();
    queue.enqueue("a").unwrap();
    // The server's goodbye is held back, as if it were still on its way.
    proxy.stall_open();
    let sql = format!("SELECT count(*) = 0 FROM pg_stat_activity WHERE usename = '{}_role'", db.schema);
    eventually("the server ends the session", || db.value(&sql));
    queue.enqueue("b").unwrap();
    assert_eq!(db.count("tasks"), 2);
}

/// The log writer is so slow here that a crash loses every commit which did not wait for its flush.
#[test]
fn what_was_confirmed_survives_a_crash_although_synchronous_commit_is_off() {
    let server = Server::start(&["synchronous_commit = off", "wal_writer_delay = 10s", "autovacuum = off"]);
    let db = Db::on(&server);
    let crash = || {
        server.crash();
        server.boot();
    };
    db.queue().enqueue("a").unwrap();
    crash();
    assert_eq!(db.count("tasks"), 1);
    fetch(&db.queue()).ack().unwrap();
    crash();
    assert!(is_empty(&db.queue()));
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn what_was_confirmed_survives_a_crash_after_a_reload_turned_synchronous_commit_off() {
    let server = Server::start(&["wal_writer_delay = 10s", "autovacuum = off"]);
    let db = Db::on(&server);
    let queue = db.builder().max_connections(1).connect().unwrap().queue("q").unwrap();
    queue.enqueue("before").unwrap();
    let mut client = server.client();
    for sql in ["ALTER SYSTEM SET synchronous_commit = off", "SELECT pg_reload_conf()"] {
        client.batch_execute(sql).unwrap();
    }
    eventually("it is reloaded", || {
        client.query_one("SHOW synchronous_commit", &[]).unwrap().get::<_, &str>(0) == "off"
    });
    queue.enqueue("after").unwrap();
    server.crash();
    server.boot();
    assert_eq!(db.count("tasks"), 2);
}

#[test]
fn a_client_that_vanishes_before_its_commit_does_not_keep_its_locks() {
    let (db, role) = role_with(&["default_transaction_isolation = serializable"]);
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&format!("{}{role}", proxy.url())).grace(ms(500)).connect().unwrap();
    broker.migrate().unwrap();
    db.queue().enqueue("a").unwrap();
    proxy.trap(".poll(", Fault::StallReply);
    let queue = broker.queue("q").unwrap();
    eventually("a claim is stalled", || queue.fetch_blocking(ms(0)).is_err() && proxy.traps_sprung());
    let task = db.queue().fetch_blocking(LONG).unwrap().expect("the task stayed locked");
    assert_eq!(task.attempt(), 1);
}

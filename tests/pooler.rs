//! The library behind real PgBouncer.

mod support;

use std::sync::Barrier;
use std::thread;

use log::Level;
use pgwake::postgres::{Client, NoTls};
use pgwake::{Backoff, Broker, WakeMode};

use support::alone::{alone_with, logged};
use support::db::{Db, await_listening, fetch};
use support::pgbouncer::PgBouncer;
use support::proxy::Proxy;
use support::server::Server;
use support::tour::tour;
use support::{eventually, ms};

fn await_deafness(broker: &Broker) {
    eventually("the reason names the cure", || {
        broker.polling_reason().expect("it claims to be listening").contains("set listener_url")
    });
    assert_eq!(broker.wake_mode(), WakeMode::Polling);
}

fn everything_works_in_transaction_mode(pool_size: usize) {
    let db = Db::unmigrated(Server::shared());
    let pooler = PgBouncer::start(db.server, "transaction", pool_size);
    let builder = db.builder_at(&pooler.url()).poll_backoff(Backoff::fixed(ms(10)));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| builder.clone().connect().unwrap().migrate().unwrap());
        }
    });
    let broker = builder.connect().unwrap();
    tour(&broker);
    await_deafness(&broker);
}

#[test]
fn everything_works_through_a_transaction_pooler() {
    everything_works_in_transaction_mode(5);
}

#[test]
fn migrate_refuses_under_an_old_worker_that_shares_its_server_connection() {
    let server = Server::shared();
    server.client().batch_execute("CREATE DATABASE shared_session").unwrap();
    let pooler = PgBouncer::start(server, "transaction", 1);
    let url = format!("{}?dbname=shared_session", pooler.url());
    let mut worker = Client::connect(&url, NoTls).unwrap();
    worker.batch_execute(include_str!("formats/format_2.sql")).unwrap();
    worker.batch_execute("RESET ALL").unwrap();
    let error = Broker::connect(&url).unwrap().migrate().unwrap_err();
    assert!(error.to_string().contains("worker host:1"), "{error}");
}

#[test]
fn everything_works_through_a_pool_of_one() {
    everything_works_in_transaction_mode(1);
}

#[test]
fn nothing_is_left_on_the_poolers_connection() {
    let db = Db::unmigrated(Server::shared());
    let pooler = PgBouncer::start(db.server, "transaction", 1);
    let mut other = Client::connect(&pooler.url(), NoTls).unwrap();
    let mut leftovers = || -> String {
        let sql = "SELECT concat((SELECT string_agg(name || setting, ',' ORDER BY name) FROM pg_settings \
                   WHERE name <> 'application_name'), \
                   (SELECT count(*) FROM pg_listening_channels()), \
                   (SELECT count(*) FROM pg_prepared_statements), \
                   (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))";
        other.batch_execute("DO 'BEGIN END'").unwrap();
        other.query_typed_one(sql, &[]).unwrap().get(0)
    };
    let before = leftovers();
    let broker = db.builder_at(&pooler.url()).poll_backoff(Backoff::fixed(ms(10))).connect().unwrap();
    broker.migrate().unwrap();
    tour(&broker);
    await_deafness(&broker);
    broker.close();
    eventually("the session is as it was", || leftovers() == before);
}

#[test]
fn session_mode_listens() {
    let db = Db::unmigrated(Server::shared());
    let pooler = PgBouncer::start(db.server, "session", 20);
    let broker = db.builder_at(&pooler.url()).connect().unwrap();
    broker.migrate().unwrap();
    await_listening(&broker);
    assert_eq!(broker.polling_reason(), None);
    tour(&broker);
}

#[test]
fn a_direct_listener_url_listens_beside_a_pool_of_one() {
    let db = Db::new();
    let pooler = PgBouncer::start(db.server, "transaction", 1);
    let broker = db.builder_at(&pooler.url()).listener_url(&db.server.url()).connect().unwrap();
    await_listening(&broker);
    tour(&broker);
}

#[test]
fn a_listener_url_to_another_database_fails_the_check() {
    let db = Db::new();
    db.execute("CREATE DATABASE elsewhere");
    let pooler = PgBouncer::start(db.server, "transaction", 2);
    let elsewhere = format!("{}?dbname=elsewhere", db.server.url());
    let builder = db.builder_at(&pooler.url()).listener_url(&elsewhere).poll_backoff(Backoff::fixed(ms(10)));
    let broker = builder.connect().unwrap();
    await_deafness(&broker);
    assert!(broker.polling_reason().unwrap().contains("another database"));
    tour(&broker);
}

#[test]
fn one_warning_names_the_cure_however_often_the_check_fails() {
    let mut pooler = None;
    alone_with(
        |_| pooler.insert(PgBouncer::start(Server::shared(), "transaction", 2)).port(),
        |port| {
            let proxy = Proxy::start(port);
            proxy.record();
            let broker = Broker::connect(&proxy.url()).unwrap();
            await_deafness(&broker);
            eventually("the check has failed twice", || proxy.count("UNLISTEN") >= 2);
            let warnings = logged(Level::Warn);
            assert!(matches!(&warnings[..], [only] if only.contains("listener_url")), "{warnings:?}");
        },
    );
}

/// Each round ends with nothing left to enqueue, so no later notification can cover for a lost one.
#[test]
fn no_wake_up_is_lost_when_many_transactions_commit_through_the_pooler() {
    const PRODUCERS: usize = 8;
    let db = Db::new();
    let pooler = PgBouncer::start(db.server, "transaction", 4);
    let broker = db.builder_at(&pooler.url()).listener_url(&db.server.url()).connect().unwrap();
    await_listening(&broker);
    let (queue, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap());
    let mut clients = Vec::from_iter((0..PRODUCERS).map(|_| broker.open_client().unwrap()));
    for _ in 0..50 {
        let start = Barrier::new(PRODUCERS);
        thread::scope(|scope| {
            scope.spawn(|| (0..PRODUCERS).for_each(|_| fetch(&queue).ack().unwrap()));
            scope.spawn(|| (0..PRODUCERS).for_each(|_| fetch(&keyed).ack().unwrap()));
            for (n, client) in clients.iter_mut().enumerate() {
                let (queue, keyed, start) = (&queue, &keyed, &start);
                scope.spawn(move || {
                    start.wait();
                    let mut transaction = client.transaction().unwrap();
                    queue.enqueue_in(&mut transaction, "task").unwrap();
                    keyed.enqueue_in(&mut transaction, n.to_string(), "message").unwrap();
                    transaction.commit().unwrap();
                });
            }
        });
    }
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn statements_are_prepared_only_on_a_direct_connection() {
    let db = Db::new();
    let pooler = PgBouncer::start(db.server, "transaction", 1);
    // The trigger runs in the broker's own session, which no other client can look into.
    db.execute(
        "CREATE FUNCTION pgwake.note_prepared() RETURNS trigger LANGUAGE plpgsql AS $$
         BEGIN NEW.job := EXISTS (SELECT FROM pg_prepared_statements); RETURN NEW; END $$;
         CREATE TRIGGER note_prepared BEFORE INSERT ON pgwake.work FOR EACH ROW EXECUTE FUNCTION pgwake.note_prepared()",
    );
    for (name, url) in [("direct", db.server.url()), ("pooled", pooler.url())] {
        let queue = db.builder_at(&url).max_connections(1).connect().unwrap().queue(name).unwrap();
        (0..20).for_each(|_| _ = queue.enqueue("x").unwrap());
    }
    let prepared: Vec<String> = db.value("SELECT array_agg(DISTINCT queue) FROM pgwake.tasks WHERE job = 'true'");
    assert_eq!(prepared, ["direct"]);
}

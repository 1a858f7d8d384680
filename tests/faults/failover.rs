//! Finding the host that can write.

use std::thread;
use std::time::Duration;

use pgwake::ErrorKind;

use crate::support::db::{Db, await_listening, fetch, is_empty};
use crate::support::proxy::Proxy;
use crate::support::server::Server;
use crate::support::{eventually, ms};

fn hosts(first: u16, second: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{first},127.0.0.1:{second}/postgres?connect_timeout=2")
}

fn set_read_only(db: &Db, value: &str) {
    db.server.configure(&[&format!("default_transaction_read_only = {value}")]);
    db.server.reload();
    eventually("the setting is in force", || db.value::<String>("SHOW transaction_read_only") == value);
}

#[test]
fn work_goes_on_at_a_promoted_standby() {
    let primary = Server::start(&[]);
    let db = Db::on(&primary);
    let standby = primary.standby();
    primary.configure(&["synchronous_standby_names = '*'"]);
    primary.reload();
    eventually("the standby is synchronous", || {
        db.value("SELECT count(*) = 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
    });

    let broker = db.builder_at(&hosts(standby.port(), primary.port())).connect().unwrap();
    let (queue, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap());
    await_listening(&broker);
    queue.enqueue("held").unwrap();
    let held = fetch(&queue);
    keyed.enqueue("key", "before").unwrap();

    thread::scope(|scope| {
        let sleeper = scope.spawn(|| fetch(&queue));
        primary.crash();
        scope.spawn(|| held.ack().unwrap());
        standby.promote();
        standby.client().batch_execute(&db.sql("SELECT pgwake.enqueue('q', 'after')")).unwrap();
        assert_eq!(sleeper.join().unwrap().payload(), b"after");
    });
    assert_eq!(fetch(&keyed).messages()[0].payload(), b"before");
    await_listening(&broker);
}

#[test]
fn a_first_host_that_stalls_is_passed_over_and_then_tried_last() {
    let db = Db::new();
    let stalled = Proxy::start(db.server.port());
    stalled.stall();
    let broker = db.builder_at(&hosts(stalled.port(), db.server.port())).connect_lazy().unwrap();
    broker.queue("q").unwrap().enqueue("a").unwrap();
    await_listening(&broker);
    assert_eq!((stalled.accepted(), db.count("tasks")), (1, 1));
}

#[test]
fn a_read_only_spell_is_waited_out() {
    let server = Server::start(&[]);
    let db = Db::on(&server);
    let queue = db.queue();
    let impatient = db.builder().timeout(ms(100)).connect().unwrap().queue("q").unwrap();
    queue.enqueue("held").unwrap();
    let held = fetch(&queue);

    set_read_only(&db, "on");
    assert_eq!(impatient.enqueue("refused").unwrap_err().kind(), ErrorKind::Unavailable);
    thread::scope(|scope| {
        scope.spawn(|| held.ack().unwrap());
        scope.spawn(|| queue.enqueue("patient").unwrap());
        assert!(impatient.info().unwrap_err().to_string().contains("read-only"));
        set_read_only(&db, "off");
    });
    assert_eq!(fetch(&queue).payload(), b"patient");
    assert_eq!(db.count("tasks"), 1);
}

/// The old primary's queue is empty, so nothing there makes a consumer write.
#[test]
fn consumers_leave_a_node_that_was_demoted_under_them() {
    let old = Server::start(&[]);
    let db = Db::on(&old);
    let new = old.standby();
    let builder = db.builder_at(&hosts(old.port(), new.port())).max_connections(1);
    let polling = builder.clone().listen(false).connect().unwrap().queue("polled").unwrap();
    assert!(is_empty(&polling));
    let listening = builder.listener_check(ms(100)).connect().unwrap();
    await_listening(&listening);
    let queue = listening.queue("heard").unwrap();
    assert!(is_empty(&queue));

    thread::scope(|scope| {
        let sleeper = scope.spawn(|| fetch(&queue));
        new.promote();
        set_read_only(&db, "on");
        let enqueue = db.sql("SELECT pgwake.enqueue('polled', 'a'), pgwake.enqueue('heard', 'b')");
        new.client().batch_execute(&enqueue).unwrap();
        assert_eq!(polling.fetch_blocking(Duration::ZERO).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(fetch(&polling).payload(), b"a");
        assert_eq!(sleeper.join().unwrap().payload(), b"b");
    });
}

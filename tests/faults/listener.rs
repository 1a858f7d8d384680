//! The listener's failures: work still gets done, and it comes back.

use log::Level;
use pgwake::{Backoff, Broker, WakeMode};

use crate::support::alone::{alone, logged};
use crate::support::db::{Db, await_listening, sleeper};
use crate::support::proxy::{Fault, Proxy};
use crate::support::{eventually, ms};

/// Separate links for statements and for the listener.
fn links(db: &Db) -> (Proxy, Proxy, pgwake::BrokerBuilder) {
    let (statements, listener) = (Proxy::start(db.server.port()), Proxy::start(db.server.port()));
    statements.record();
    let builder = db.builder_at(&statements.url()).listener_url(&listener.url());
    (statements, listener, builder)
}

fn await_reason(broker: &Broker, words: &str) {
    eventually(words, || broker.polling_reason().is_some_and(|reason| reason.contains(words)));
}

/// Shows that a fetch which found nothing polls again by itself.
fn polls(db: &Db, broker: &Broker) {
    let queue = broker.queue("q").unwrap().with_poll_backoff(Backoff::fixed(ms(50)));
    std::thread::scope(|scope| {
        let fetcher = scope.spawn(|| crate::support::db::fetch(&queue));
        std::thread::sleep(ms(100));
        db.queue().enqueue("polled").unwrap();
        fetcher.join().unwrap().ack().unwrap();
    });
}

#[test]
fn a_task_that_arrives_during_a_reconnect_is_found_when_listen_is_back() {
    let db = Db::new();
    let (statements, listener, builder) = links(&db);
    let broker = builder.connect().unwrap();
    await_listening(&broker);
    listener.refuse();
    await_reason(&broker, "the listener failed");
    let sleeper = sleeper(&statements, &broker.queue("q").unwrap());
    db.queue().enqueue("unheard").unwrap();
    listener.resume();
    assert_eq!(sleeper.join().unwrap().payload(), b"unheard");
}

#[test]
fn polling_covers_for_a_listener_whose_first_connection_fails() {
    let db = Db::new();
    let (_statements, listener, builder) = links(&db);
    listener.refuse();
    let broker = builder.connect().unwrap();
    await_reason(&broker, "cannot connect");
    polls(&db, &broker);
    eventually("it keeps trying", || listener.accepted() >= 3);
    listener.resume();
    await_listening(&broker);
}

#[test]
fn a_socket_that_passes_nothing_is_noticed_and_replaced() {
    let db = Db::new();
    let (statements, listener, builder) = links(&db);
    let broker = builder.listener_check(ms(200)).connect().unwrap();
    await_listening(&broker);
    let sleeper = sleeper(&statements, &broker.queue("q").unwrap().with_poll_backoff(Backoff::fixed(ms(200))));
    listener.stall();
    db.queue().enqueue("unheard").unwrap();
    assert_eq!(sleeper.join().unwrap().payload(), b"unheard");
    assert_eq!(broker.wake_mode(), WakeMode::Polling);
    listener.resume();
    await_listening(&broker);
    assert!(listener.accepted() >= 2);
}

#[test]
fn nothing_waits_for_a_listen_that_never_answers() {
    let db = Db::new();
    let (_statements, listener, builder) = links(&db);
    (0..100).for_each(|_| listener.trap("LISTEN", Fault::StallReply));
    let broker = builder.connect().unwrap();
    polls(&db, &broker);
    await_reason(&broker, "stopped answering");
    eventually("it tries again", || listener.accepted() >= 2);
    assert_eq!(broker.wake_mode(), WakeMode::Polling);
}

#[test]
fn each_change_of_mode_is_logged_once() {
    alone(|port| {
        let (statements, listener) = (Proxy::start(port), Proxy::start(port));
        let builder = Broker::builder(&statements.url()).listener_url(&listener.url());
        let broker = builder.connect_lazy().unwrap();
        for outages in 0..3 {
            await_listening(&broker);
            eventually("it says that it listens", || logged(Level::Info).len() > outages);
            assert_eq!((logged(Level::Info).len(), logged(Level::Warn).len()), (outages + 1, outages));
            let tries = listener.accepted();
            listener.refuse();
            eventually("it fails again and again", || listener.accepted() >= tries + 3);
            listener.resume();
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn no_thread_of_an_idle_worker_spins_while_it_cannot_listen() {
    alone(|port| {
        let broker = Broker::builder(&crate::support::server::url_at(port)).schema("no_spin").listen(false);
        let broker = broker.connect().unwrap();
        broker.migrate().unwrap();
        let _worker = pgwake::Worker::builder(&broker.queue("q").unwrap()).start(|_| Ok(())).unwrap();
        let mut client = broker.open_client().unwrap();
        eventually("it is listed", || !client.query("SELECT FROM no_spin.workers", &[]).unwrap().is_empty());
        // A thread that spins is always runnable, however busy the machine is.
        let is_asleep = |thread: std::io::Result<std::fs::DirEntry>| {
            let status = std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap_or_default();
            !status.starts_with("Name:\tpgwake-") || status.contains("State:\tS")
        };
        eventually("all of its threads sleep", || std::fs::read_dir("/proc/self/task").unwrap().all(is_asleep));
    });
}

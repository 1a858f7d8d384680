//! Links that stay open and pass nothing.

use std::thread;
use std::time::{Duration, Instant};

use pgwake::{Broker, ErrorKind, Task, Worker};

use crate::support::db::{Db, fetch};
use crate::support::proxy::{Fault, Proxy};
use crate::support::{LONG, NEVER, eventually, ms};

/// The stalls here never end, so any bound tells a kept deadline from a hang. This one is also
/// shorter than the time after which the library replaces a silent connection.
const ON_TIME: Duration = Duration::from_millis(4500);

#[track_caller]
fn on_time<T>(call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = call();
    assert!(start.elapsed() < ON_TIME, "it took {:?}", start.elapsed());
    value
}

/// A broker with short deadlines and an open connection.
fn hasty(db: &Db, proxy: &Proxy) -> Broker {
    let broker = db.builder_at(&proxy.url()).listen(false).timeout(ms(500)).grace(ms(500)).connect().unwrap();
    eventually("it connects", || broker.queue("q").unwrap().info().is_ok());
    broker
}

#[test]
fn every_call_keeps_its_deadline() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let broker = hasty(&db, &proxy);
    let (queue, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap());
    let id = db.queue().enqueue_many(["a"; 3]).unwrap()[0].id();
    let [acked, failed, extended] = [(); 3].map(|()| fetch(&queue));
    proxy.stall();

    type Call<'a> = Box<dyn FnOnce() -> pgwake::Result<()> + Send + 'a>;
    let calls: [Call<'_>; 14] = [
        Box::new(|| queue.fetch_blocking(ms(100)).map(drop)),
        Box::new(|| keyed.fetch_blocking(Duration::ZERO).map(drop)),
        Box::new(|| queue.enqueue("b").map(drop)),
        Box::new(|| keyed.enqueue("key", "b").map(drop)),
        Box::new(|| acked.ack()),
        Box::new(|| failed.fail("why").map(drop)),
        Box::new(|| extended.extend(NEVER)),
        Box::new(|| queue.describe().map(drop)),
        Box::new(|| queue.pause()),
        Box::new(|| broker.wait(id, ms(100)).map(drop)),
        Box::new(|| broker.cancel(id).map(drop)),
        Box::new(|| broker.migrate()),
        Box::new(|| broker.health().map(drop)),
        Box::new(|| broker.open_client().map(drop)),
    ];
    thread::scope(|scope| {
        for (index, call) in calls.into_iter().enumerate() {
            let thread = thread::Builder::new().name(format!("call {index}"));
            let check =
                || assert!(matches!(on_time(call).unwrap_err().kind(), ErrorKind::Timeout | ErrorKind::OutcomeUnknown));
            thread.spawn_scoped(scope, check).unwrap();
        }
    });
}

#[test]
fn connecting_does_not_wait_for_a_stalled_handshake() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    proxy.stall();
    let broker = on_time(|| db.builder_at(&proxy.url()).grace(ms(100)).connect()).unwrap();
    proxy.resume();
    assert!(broker.queue("q").unwrap().enqueue("a").unwrap().is_new());
}

#[test]
fn a_silent_connection_is_replaced_even_in_a_pool_of_one() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let queue = db.builder_at(&proxy.url()).listen(false).max_connections(1).connect().unwrap().queue("q").unwrap();
    queue.enqueue("a").unwrap();
    let task = fetch(&queue);
    proxy.stall_open();
    task.ack().unwrap();
    assert_eq!((db.count("tasks"), proxy.accepted()), (0, 2));
}

/// As when a firewall forgets its connections: all go silent together, and new ones work.
#[test]
fn one_stall_retires_the_connections_that_sat_idle_through_it() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let builder = db.builder_at(&proxy.url()).listen(false).max_connections(4).timeout(ms(12_000)).grace(ms(100));
    let queue = builder.connect().unwrap().queue("q").unwrap();
    proxy.delay(ms(20));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| eventually("the pool is full", || queue.info().is_ok() && proxy.accepted() == 4));
        }
    });
    eventually("all four are set up", || {
        proxy.record();
        proxy.await_quiet();
        proxy.count("") == 0
    });
    proxy.stall_open();
    assert_eq!(queue.info().unwrap().running(), 0);
    assert!(queue.enqueue("a").unwrap().is_new());
}

#[test]
fn a_claim_whose_reply_comes_late_is_given_back_unspent() {
    let db = Db::new();
    db.queue().enqueue("a").unwrap();
    db.keyed().enqueue("key", "a").unwrap();
    let proxy = Proxy::start(db.server.port());
    let (first, second) = (hasty(&db, &proxy), hasty(&db, &proxy));
    proxy.trap(".poll(", Fault::StallReply);
    proxy.trap(".poll(", Fault::StallReply);
    let plain = first.queue("q").unwrap().with_lease(NEVER).fetch_blocking(ms(1000)).unwrap_err();
    let keyed = second.keyed_queue("k").unwrap().with_lease(NEVER).fetch_blocking(ms(1000)).unwrap_err();
    assert_eq!([plain.kind(), keyed.kind()], [ErrorKind::Timeout; 2]);
    eventually("both are claimed", || db.count("tasks WHERE state = 'running'") == 2);
    proxy.resume();
    assert_eq!((fetch(&db.queue()).attempt(), fetch(&db.keyed()).attempt()), (1, 1));
}

#[test]
fn closing_ends_a_fetch_whose_query_is_stalled() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    proxy.trap(".poll(", Fault::StallReply);
    let fetcher = thread::spawn(move || queue.fetch_blocking(Duration::MAX).map(drop));
    eventually("its query is sent", || proxy.traps_sprung());
    proxy.stall();
    on_time(|| {
        broker.close();
        assert_eq!(fetcher.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
        drop(broker);
    });
}

#[test]
fn shutdown_returns_while_an_ack_is_stalled() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&proxy.url()).grace(ms(200)).connect().unwrap();
    db.queue().enqueue("a").unwrap();
    proxy.trap(".settle_many(", Fault::StallReply);
    let worker = Worker::builder(&broker.queue("q").unwrap()).start(|_: &Task| Ok(())).unwrap();
    eventually("the ack is sent", || proxy.traps_sprung());
    proxy.stall();
    assert_eq!(on_time(|| worker.shutdown(ms(100))).unwrap().unsettled(), 1);
    proxy.resume();
    assert_eq!(worker.shutdown(LONG).unwrap().unsettled(), 0);
}

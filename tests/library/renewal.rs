//! The thread that renews leases and notices cancellations.

use std::thread;
use std::time::{Duration, Instant};

use log::Level;
use pgwake::{Broker, Stop, Task};

use crate::support::alone::{alone, logged};
use crate::support::db::{Db, await_listening, fetch};
use crate::support::proxy::{Fault, Proxy};
use crate::support::{LONG, NEVER, eventually, ms};

/// Enqueues a task, and claims it with renewal.
fn hold(broker: &Broker, lease: Duration) -> Task {
    let queue = broker.queue("q").unwrap().with_lease(lease).with_renewal(true);
    queue.enqueue("x").unwrap();
    fetch(&queue)
}

/// Starts the thread on a lease that needs nothing, and returns once it is asleep.
fn hold_a_long_lease(proxy: &Proxy, broker: &Broker) -> Task {
    let task = hold(broker, NEVER);
    eventually("the lease is checked", || proxy.count(".renew_leases(") > 0);
    proxy.await_quiet();
    proxy.record();
    task
}

#[test]
fn a_short_lease_that_follows_a_long_one_is_kept_until_it_is_dropped() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let _long = hold_a_long_lease(&proxy, &broker);
    // Shorter than the 5 s for which the thread sleeps, unless the new lease wakes it.
    let short = hold(&broker, ms(3000));
    assert!(db.queue().fetch_blocking(ms(6000)).unwrap().is_none());
    assert_eq!(short.stop_requested(), None);
    drop(short);
    assert_eq!(fetch(&db.queue()).attempt(), 2);
}

#[test]
fn a_claim_causes_no_check_and_a_lost_lease_no_renewal() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let _long = [hold_a_long_lease(&proxy, &broker), hold(&broker, NEVER)];
    proxy.await_quiet();
    assert_eq!(proxy.count(".renew_leases("), 0);

    let short = hold(&broker, ms(6000));
    db.broker.cancel(short.id()).unwrap();
    assert_eq!(short.sleep(LONG), Err(Stop::LeaseLost));
    proxy.await_quiet();
    proxy.record();
    thread::sleep(ms(6000));
    assert!(proxy.count(".renew_leases(") <= 1, "only the cancel's notification may still cause a check");
}

#[test]
fn a_cancel_that_overtakes_the_claims_reply_still_reaches_the_holder() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let _long = hold_a_long_lease(&proxy, &broker);
    let id = db.queue().enqueue("x").unwrap().id();
    proxy.trap(".poll(", Fault::StallReply);
    let queue = broker.queue("q").unwrap().with_lease(NEVER).with_renewal(true);
    let fetching = thread::spawn(move || fetch(&queue));
    eventually("the server has made the claim", || db.count("tasks WHERE state = 'running'") == 2);
    db.broker.cancel(id).unwrap();
    eventually("the cancel is heard", || proxy.count(".renew_leases(") > 0);
    proxy.resume();
    assert_eq!(fetching.join().unwrap().sleep(LONG), Err(Stop::LeaseLost));
}

#[test]
fn a_cancel_that_could_not_be_checked_is_checked_again() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&proxy.url()).listener_url(&db.server.url()).listener_check(NEVER).connect().unwrap();
    await_listening(&broker);
    proxy.record();
    let task = hold_a_long_lease(&proxy, &broker);
    proxy.refuse();
    db.broker.cancel(task.id()).unwrap();
    // One check keeps trying for 2.5 s.
    thread::sleep(ms(3500));
    proxy.resume();
    assert_eq!(task.sleep(LONG), Err(Stop::LeaseLost));
}

#[test]
fn a_locked_lease_is_tried_again_within_each_pass() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let start = Instant::now();
    let _task = hold(&broker, ms(12_000));
    let mut client = db.client();
    db.execute_in(&mut client, "BEGIN; SELECT FROM pgwake.work FOR UPDATE");
    eventually("there are more tries than the first check and the passes, which come every 2 s", || {
        proxy.count(".renew_leases(") as u64 > 1 + start.elapsed().as_secs() / 2
    });
}

#[cfg(target_os = "linux")]
#[test]
fn one_thread_renews_all_leases_and_warns_once_of_an_outage() {
    alone(|port| {
        let proxy = Proxy::start(port);
        let broker = Broker::builder(&proxy.url()).schema("renewal").listen(false).connect().unwrap();
        broker.migrate().unwrap();
        let _tasks = [0; 3].map(|_| hold(&broker, ms(1500)));
        proxy.refuse();
        // On a busy machine, a renewal may have timed out before the outage.
        let warnings = || logged(Level::Warn).iter().filter(|line| line.contains("cannot renew")).count();
        let (tries, before) = (proxy.accepted(), warnings());
        eventually("it fails again and again", || proxy.accepted() >= tries + 7);
        assert!((1..=before + 1).contains(&warnings()), "{:?}", logged(Level::Warn));

        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let names = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("comm")).ok());
        assert_eq!(names.filter(|name| name.trim() == "pgwake-renewer").count(), 1);
    });
}

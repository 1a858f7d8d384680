//! Never more live leases than the limit, and a freed slot is used at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pgwake::{ErrorKind, Limits, Task, TenantLimits, Worker};

use super::{claim_many, fill, take_all, tenants};
use crate::support::db::{Db, fetch, is_empty, sleeper};
use crate::support::proxy::Fault;
use crate::support::server::Server;
use crate::support::{LONG, NEVER, eventually, ms};

fn limited(db: &Db, concurrency: u32, tasks: usize) -> pgwake::Queue {
    let queue = db.queue().with_lease(NEVER);
    queue.set_limits(Limits::new().concurrency(concurrency)).unwrap();
    fill(&queue, "-", tasks);
    queue
}

#[test]
fn workers_in_several_processes_fill_the_limit_and_never_pass_it() {
    let db = Db::new();
    let queue = limited(&db, 3, 60);
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let workers = [(); 3].map(|()| {
        let (running, most) = (running.clone(), most.clone());
        let handler = move |_: &Task| {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            eventually("the limit is filled", || most.load(SeqCst) >= 3);
            std::thread::sleep(ms(3));
            running.fetch_sub(1, SeqCst);
            Ok(())
        };
        Worker::builder(&db.builder().connect().unwrap().queue(queue.name()).unwrap())
            .threads(4)
            .start(handler)
            .unwrap()
    });
    eventually("all tasks are done", || db.count("tasks") == 0);
    drop(workers);
    assert_eq!(most.load(SeqCst), 3);
}

#[test]
fn a_claim_waits_for_a_rival_that_is_taking_the_last_slot() {
    let db = Db::new();
    let queue = limited(&db, 1, 2);
    let mut client = db.client();
    let mut rival = client.transaction().unwrap();
    db.execute_in(
        &mut rival,
        "SELECT pgwake.poll('q', false, 1, 0, 0, 'any', 7, 3600, NULL, 1, 1, false, NULL, NULL, NULL)",
    );
    let second = std::thread::spawn(move || is_empty(&queue));
    db.await_blocked_by(&mut rival);
    rival.commit().unwrap();
    assert!(second.join().unwrap());
}

#[test]
fn every_way_to_end_a_lease_wakes_a_waiter_in_another_process() {
    let db = Db::new();
    let queue = limited(&db, 1, 9);
    let (proxy, other) = db.behind_proxy();
    let other = other.queue("q").unwrap().with_lease(NEVER);
    let endings: [&dyn Fn(Task); 6] = [
        &|task| task.ack().unwrap(),
        &|task| task.ack_in(&mut db.client()).unwrap(),
        &|task| _ = task.fail_permanently("no").unwrap(),
        &|task| task.release(NEVER).unwrap(),
        &|task| assert!(db.broker.cancel(task.id()).unwrap()),
        &|task| _ = task.fail("no").unwrap(),
    ];
    for end in endings {
        let holder = fetch(&queue);
        let waiter = sleeper(&proxy, &other);
        assert!(!waiter.is_finished());
        end(holder);
        waiter.join().unwrap().release(Duration::ZERO).unwrap();
    }
}

#[test]
fn plain_tasks_and_keys_of_one_name_share_the_slots_and_wake_each_other() {
    let db = Db::new();
    let plain = limited(&db, 1, 1);
    let (proxy, other) = db.behind_proxy();
    let keyed = other.keyed_queue("q").unwrap().with_lease(NEVER);
    ["a", "a", "b"].iter().for_each(|key| _ = keyed.enqueue(*key, "x").unwrap());

    let task = fetch(&plain);
    let waiter = sleeper(&proxy, &keyed);
    task.release(Duration::ZERO).unwrap();
    let batch = waiter.join().unwrap();
    assert_eq!(batch.messages().len(), 2, "a batch takes one slot");
    assert!(is_empty(&keyed) && is_empty(&plain));

    let waiter = sleeper(&proxy, &other.queue("q").unwrap());
    batch.ack().unwrap();
    waiter.join().unwrap().ack().unwrap();
}

#[test]
fn the_slot_of_a_killed_holder_is_free_when_its_lease_ends() {
    let db = Db::new();
    let queue = limited(&db, 1, 2);
    drop(fetch(&queue.clone().with_lease(ms(300))));
    let lease_end: std::time::SystemTime = db.value("SELECT max(lease_until) FROM pgwake.work");
    let _next = fetch(&queue);
    assert!(db.value::<std::time::SystemTime>("SELECT max(started_at) FROM pgwake.tasks") >= lease_end);
    assert!(is_empty(&queue));
}

#[test]
fn a_stale_holder_that_settles_frees_no_slot() {
    let db = Db::new();
    let queue = limited(&db, 1, 3);
    let stale = fetch(&queue);
    db.expire_leases();
    let holder = fetch(&queue);
    assert_eq!(holder.id(), stale.id());
    assert_eq!(stale.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    assert!(is_empty(&queue));
    holder.ack().unwrap();
    assert_eq!(take_all(&queue).len(), 1);
}

#[test]
fn a_frozen_holder_cannot_renew_a_lease_whose_slot_was_given_away() {
    let db = Db::new();
    let queue = limited(&db, 1, 1);
    let frozen = fetch(&queue);
    db.expire_leases();
    frozen.extend(NEVER).expect("nobody has taken its slot yet");

    db.expire_leases();
    queue.enqueue(pgwake::NewTask::new("urgent").priority(1)).unwrap();
    let urgent = fetch(&queue);
    assert_eq!(urgent.payload(), b"urgent");
    assert_eq!(frozen.extend(NEVER).unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(db.count("tasks WHERE state = 'running'"), 1);
}

#[test]
fn a_renewal_that_has_not_committed_keeps_its_slot() {
    let db = Db::new();
    let queue = limited(&db, 1, 2);
    let _holder = fetch(&queue);
    db.expire_leases();
    let mut client = db.client();
    let mut renewal = client.transaction().unwrap();
    db.execute_in(
        &mut renewal,
        "SELECT pgwake.renew_leases(ARRAY[id], ARRAY[token], '{3600}') FROM pgwake.work WHERE token IS NOT NULL",
    );
    assert!(is_empty(&queue));
    renewal.commit().unwrap();
    assert!(is_empty(&queue));
}

#[test]
fn the_slots_of_a_worker_that_was_forced_to_stop_stay_taken_while_its_leases_stand() {
    let db = Db::new();
    let queue = limited(&db, 2, 5);
    let (finish, finished) = crossbeam_channel::bounded::<()>(0);
    let worker = Worker::builder(&queue).threads(4).start(move |_| Ok(_ = finished.recv())).unwrap();
    eventually("two handlers run", || worker.snapshot().running().len() == 2);
    drop(worker.shutdown(Duration::ZERO));
    assert!(is_empty(&queue));
    db.expire_leases();
    assert_eq!(take_all(&queue).len(), 2);
    drop(finish);
}

#[test]
fn a_claim_whose_reply_was_lost_still_holds_its_slot() {
    let db = Db::new();
    limited(&db, 2, 5);
    let (proxy, other) = db.behind_proxy();
    proxy.trap(".poll(", Fault::LoseReply);
    let other = other.queue("q").unwrap().with_lease(NEVER);
    let _held = fetch(&other);
    assert!(proxy.traps_sprung() && is_empty(&other));
    assert_eq!(db.count("tasks WHERE state = 'running'"), 2);
}

#[test]
fn a_limited_claim_survives_a_crash_of_the_server() {
    let server = Server::start(&["wal_writer_delay = 10s", "bgwriter_lru_maxpages = 0", "autovacuum = off"]);
    let db = Db::on(&server);
    let queue = limited(&db, 1, 2);
    let _holder = fetch(&queue);
    server.crash();
    server.boot();
    assert_eq!(db.count("tasks WHERE state = 'running'"), 1);
    assert_eq!(claim_many(&db, 1, 0), "");
}

#[test]
fn a_task_that_waits_for_its_retry_holds_no_slot() {
    let db = Db::new();
    let queue = limited(&db, 1, 2).with_retry_backoff(pgwake::Backoff::fixed(NEVER));
    fetch(&queue).fail("no").unwrap();
    assert_eq!(fetch(&queue).attempt(), 1);
}

#[test]
fn leases_from_before_a_limit_count_against_it_and_are_not_interrupted() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    fill(&queue, "-", 9);
    let [first, second, third] = [(); 3].map(|()| fetch(&queue));
    queue.set_limits(Limits::new().concurrency(2)).unwrap();
    first.extend(NEVER).unwrap();
    first.ack().unwrap();

    let (proxy, other) = db.behind_proxy();
    let waiter = sleeper(&proxy, &other.queue("q").unwrap());
    assert_eq!(db.count("tasks WHERE state = 'running'"), 2);
    second.ack().unwrap();
    let _fourth = waiter.join().unwrap();
    assert!(is_empty(&queue));
    third.ack().unwrap();
}

#[test]
fn raising_or_removing_a_limit_wakes_the_waiters() {
    let db = Db::new();
    let queue = limited(&db, 1, 3);
    let (proxy, other) = db.behind_proxy();
    let other = other.queue("q").unwrap().with_lease(NEVER);
    let mut held = vec![fetch(&queue)];
    for limits in [Limits::new().concurrency(2), Limits::new()] {
        let waiter = sleeper(&proxy, &other);
        queue.set_limits(limits).unwrap();
        held.push(waiter.join().unwrap());
    }
    assert_eq!(db.count("queue"), 0);
}

#[test]
fn a_limit_that_is_never_reached_keeps_prefetching_and_the_fast_ack() {
    let db = Db::new();
    let queue = limited(&db, 1000, 900);
    assert_eq!(claim_many(&db, 8, 292).len(), 300);
    assert_eq!(db.count("work WHERE needs_finish"), 0);
    assert_eq!(claim_many(&db, 8, 292).len(), 200, "only half of the limit is prefetched");
    assert_eq!(claim_many(&db, 8, 292).len(), 8);

    db.execute("DELETE FROM pgwake.work WHERE token IS NOT NULL");
    queue.set_limits(Limits::new().concurrency(1_000_000)).unwrap();
    (0..100).for_each(|_| {
        claim_many(&db, 3, 0);
        db.execute("DELETE FROM pgwake.work WHERE token IS NOT NULL");
    });
    assert!(db.value::<i32>("SELECT cardinality(holders) FROM pgwake.limit_usage") < 50, "old holders are forgotten");
}

#[test]
fn each_tenant_has_its_own_slots_and_overrides_replace_them() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    ["-", "a", "b", "c"].iter().for_each(|tenant| fill(&queue, tenant, 5));
    let before = [(); 4].map(|()| fetch(&queue));
    queue.set_limits(Limits::new().tenant_concurrency(2)).unwrap();
    queue.set_tenant_limits("b", TenantLimits::new().concurrency(4)).unwrap();
    queue.set_tenant_limits("c", TenantLimits::new().concurrency(1)).unwrap();
    assert_eq!(claim_many(&db, 20, 20), "ab-bb");

    let (proxy, other) = db.behind_proxy();
    let other = other.queue("q").unwrap().with_lease(NEVER);
    for task in before {
        let (waiter, tenant) = (sleeper(&proxy, &other), task.tenant().map(String::from));
        task.ack().unwrap();
        assert_eq!(waiter.join().unwrap().tenant(), tenant.as_deref());
    }
}

#[test]
fn an_override_alone_counts_its_tenants_older_leases() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    fill(&queue, "a", 4);
    let _before = fetch(&queue);
    queue.set_tenant_limits("a", TenantLimits::new().concurrency(2)).unwrap();
    fill(&queue, "b", 3);
    assert_eq!(tenants(&take_all(&queue)), "abbb");
}

#[test]
fn a_watch_is_told_of_work_only_when_a_slot_is_free() {
    let db = Db::new();
    let queue = limited(&db, 1, 2);
    let holder = fetch(&queue);
    let watch = queue.watch().unwrap();
    assert!(watch.ready().recv_timeout(ms(200)).is_err());
    holder.ack().unwrap();
    watch.ready().recv_timeout(LONG).unwrap();
}

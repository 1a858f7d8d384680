//! No window holds more starts than the rate, and waiting for a permit costs nothing.

use std::time::{Duration, Instant, SystemTime};

use pgwake::{Limits, TenantLimits};

use super::{claim_many, fill, rows_read_by_a_claim, take_all, tenants};
use crate::support::db::{Db, fetch, fetchers, is_empty, sleeper};
use crate::support::{NEVER, ms};

const DAY: Duration = Duration::from_secs(86_400);

/// Moves every recorded start back by an SQL interval.
fn pass(db: &Db, time: &str) {
    db.execute(&format!(
        "UPDATE pgwake.limit_usage
         SET slices = ARRAY(SELECT ROW(last_start - interval '{time}', starts)::pgwake.rate_slice FROM unnest(slices))"
    ));
}

#[test]
fn no_window_holds_more_starts_than_the_limit() {
    for (count, period) in [(5, ms(100)), (2, ms(10))] {
        let db = Db::new();
        let queue = db.queue().with_lease(NEVER);
        queue.set_limits(Limits::new().rate(count as u32, period)).unwrap();
        fill(&queue, "-", 36);
        let brokers = [(); 3].map(|()| db.builder().connect().unwrap());
        let threads = Vec::from_iter(brokers.iter().flat_map(|broker| fetchers(&broker.queue("q").unwrap(), 12)));
        threads.into_iter().for_each(|thread| drop(thread.join().unwrap()));

        let starts: Vec<SystemTime> = db.value("SELECT array_agg(started_at ORDER BY started_at) FROM pgwake.work");
        for window in starts.windows(count + 1) {
            assert!(window[count].duration_since(window[0]).unwrap() > period, "{window:?}");
        }
    }
}

#[test]
fn permits_come_back_as_their_starts_leave_the_window() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.set_limits(Limits::new().rate(5, DAY)).unwrap();
    fill(&queue, "-", 50);
    assert_eq!(claim_many(&db, 2, 30).len(), 2, "a small rate is not prefetched");
    pass(&db, "12 hours");
    assert_eq!(claim_many(&db, 30, 0).len(), 3);
    pass(&db, "11 hours 50 minutes");
    assert_eq!(claim_many(&db, 30, 0).len(), 0, "a token bucket would have refilled by now");
    pass(&db, "11 minutes");
    assert_eq!(claim_many(&db, 30, 0).len(), 2);
    pass(&db, "12 hours");
    assert_eq!(claim_many(&db, 30, 0).len(), 3);
    assert_eq!(db.value::<i32>("SELECT cardinality(slices) FROM pgwake.limit_usage"), 2);
}

#[test]
fn retries_count_and_a_batch_counts_once() {
    let db = Db::new();
    let (queue, keyed) = (db.queue(), db.keyed());
    queue.set_limits(Limits::new().rate(2, DAY)).unwrap();
    fill(&queue, "-", 1);
    (0..2).for_each(|_| _ = fetch(&queue).fail("no").unwrap());
    assert!(queue.fetch_blocking(ms(50)).unwrap().is_none());

    keyed.set_limits(Limits::new().rate(2, DAY)).unwrap();
    ["a", "a", "a", "b", "c"].iter().for_each(|key| _ = keyed.enqueue(*key, "x").unwrap());
    assert_eq!(Vec::from_iter(take_all(&keyed).iter().map(|batch| batch.messages().len())), [3, 1]);
}

#[test]
fn a_blocked_waiter_sleeps_until_the_next_permit_and_rewrites_nothing() {
    let db = Db::new();
    let (proxy, other) = db.behind_proxy();
    let queue = other.queue("q").unwrap().with_lease(NEVER);
    queue.set_limits(Limits::new().rate(1, DAY)).unwrap();
    fill(&queue, "-", 2);
    let _first = fetch(&queue);

    let versions = "SELECT string_agg(xmin || '/' || xmax, ' ') FROM (SELECT xmin::text, xmax::text FROM pgwake.work
                    UNION ALL SELECT xmin::text, xmax::text FROM pgwake.limit_usage) v";
    let before: String = db.value(versions);
    assert!(queue.fetch_blocking(ms(100)).unwrap().is_none());
    assert_eq!(db.value::<String>(versions), before);

    pass(&db, "24 hours");
    let polls = proxy.count(".poll(");
    assert_eq!(fetch(&queue).attempt(), 1);
    assert!(proxy.count(".poll(") - polls <= 4, "one poll learns the time, and one claims");
}

#[test]
fn a_tenant_that_has_spent_its_rate_delays_nobody_and_its_backlog_is_not_read() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.set_tenant_limits("big", TenantLimits::new().rate(1, DAY)).unwrap();
    fill(&queue, "big", 5000);
    ["a", "z"].iter().for_each(|tenant| fill(&queue, tenant, 3));
    assert_eq!(claim_many(&db, 3, 0), "bigaz");
    assert!(rows_read_by_a_claim(&db) < 200);
    assert_eq!(tenants(&take_all(&queue)), "azaz");
    assert!(rows_read_by_a_claim(&db) < 200);
}

#[test]
fn a_waiter_wakes_for_a_tenants_next_permit() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.set_limits(Limits::new().tenant_rate(1, ms(200))).unwrap();
    ["a", "b"].iter().for_each(|tenant| fill(&queue, tenant, 2));
    let start = Instant::now();
    let _tasks = [(); 4].map(|()| fetch(&queue));
    assert!(start.elapsed() >= ms(200));
}

#[test]
fn a_handler_can_hold_its_tenant_or_its_queue_in_every_process() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    let (proxy, other) = db.behind_proxy();
    let other = other.queue("q").unwrap().with_lease(NEVER);
    ["a", "b"].iter().for_each(|tenant| fill(&queue, tenant, 3));

    let task = fetch(&queue);
    task.hold_tenant(NEVER).unwrap();
    task.hold_tenant(ms(1)).unwrap();
    assert_eq!(tenants(&take_all(&other)), "bbb", "the shorter hold did not replace the longer");
    let waiter = sleeper(&proxy, &other);
    queue.resume_tenant("a").unwrap();
    let task = waiter.join().unwrap();

    let start = Instant::now();
    task.hold_queue(ms(300)).unwrap();
    let _last = fetch(&queue);
    assert!(start.elapsed() >= ms(300));

    fill(&queue, "-", 2);
    fetch(&queue).hold_tenant(NEVER).unwrap();
    assert!(is_empty(&other), "tasks without a tenant are held together");
}

#[test]
fn a_queues_hold_can_be_ended_early() {
    let db = Db::new();
    let (proxy, other) = db.behind_proxy();
    db.queue().hold(Duration::MAX).unwrap();
    fill(&db.queue(), "-", 1);
    let waiter = sleeper(&proxy, &other.queue("q").unwrap());
    assert!(!waiter.is_finished());
    db.queue().end_hold().unwrap();
    waiter.join().unwrap().ack().unwrap();
    assert_eq!(db.count("limit_override"), 0);
}

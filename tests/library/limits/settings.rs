//! Setting limits, and seeing what they hold back.

use std::time::Duration;

use pgwake::{ErrorKind, HeldBack, Limits, TenantLimits};

use super::{fill, take_all, task_of};
use crate::support::db::{Db, fetch};
use crate::support::{NEVER, ms};

fn name(held_back: pgwake::Result<Option<HeldBack>>) -> &'static str {
    held_back.unwrap().map_or("none", |held_back| held_back.as_str())
}

#[test]
fn limits_are_read_back_as_they_were_set_and_outlast_other_settings() {
    let db = Db::new();
    let queue = db.queue();
    assert_eq!(queue.limits().unwrap(), Limits::new());
    let limits = Limits::new().concurrency(5).rate(20, ms(1100)).tenant_concurrency(2).tenant_rate(7, NEVER);
    queue.set_limits(limits).unwrap();
    queue.pause().and(queue.resume()).and(queue.set_keep_dead(None)).unwrap();
    assert_eq!(queue.limits().unwrap(), limits);

    let overrides = TenantLimits::new().weight(3).rate(1, ms(10));
    queue.set_tenant_limits("b'; --", overrides).unwrap();
    queue.pause_tenant("a").and(queue.hold_tenant("c", NEVER)).and(queue.hold(NEVER)).unwrap();
    let [paused, limited, held] = &queue.configured_tenants(9, None).unwrap()[..] else { panic!() };
    assert!(paused.is_paused() && limited.limits() == overrides && held.held_for() > Some(NEVER / 2));
    assert_eq!(queue.configured_tenants(1, Some("a")).unwrap(), [queue.tenant_settings("b'; --").unwrap()]);
    assert_eq!(queue.tenant_settings("b").unwrap().limits(), TenantLimits::new());

    queue.set_tenant_limits("b'; --", TenantLimits::new()).unwrap();
    queue.resume_tenant("a").and(queue.resume_tenant("c")).and(queue.end_hold()).unwrap();
    assert_eq!(db.count("limit_override"), 0);
}

#[test]
fn a_bad_limit_is_refused_by_name_and_changes_nothing() {
    let db = Db::new();
    let queue = db.queue();
    let good = Limits::new().concurrency(1);
    let refusals = [
        (queue.set_limits(good.concurrency(0)), ": concurrency must"),
        (queue.set_limits(good.tenant_concurrency(u32::MAX)), ": tenant_concurrency must"),
        (queue.set_limits(good.rate(0, NEVER)), ": rate must"),
        (queue.set_limits(good.rate(1, Duration::ZERO)), "period of rate"),
        (queue.set_limits(good.tenant_rate(1, Duration::MAX)), "period of tenant_rate"),
        (queue.set_tenant_limits("a", TenantLimits::new().weight(0)), ": weight must"),
        (queue.set_tenant_limits("", TenantLimits::new()), ": tenant must"),
        (queue.pause_tenant("a\0"), ": tenant must"),
    ];
    for (result, cause) in refusals {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
    assert_eq!([db.count("queue"), db.count("limit_override")], [0, 0]);
}

#[test]
fn the_queue_and_its_tasks_say_which_limit_holds_them_back() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    let roomy = Limits::new().concurrency(9).rate(9, NEVER).tenant_concurrency(9).tenant_rate(9, NEVER);
    queue.set_limits(roomy.concurrency(1)).unwrap();
    queue.enqueue(task_of("a")).unwrap();
    let running = fetch(&queue);
    assert_eq!([name(queue.held_back()), name(db.broker.held_back(running.id()))], ["none"; 2], "nothing waits");

    let id = queue.enqueue(task_of("a")).unwrap().id();
    let reasons = || [name(queue.held_back()), name(db.broker.held_back(id))];
    let cases = [
        (roomy.concurrency(1), "concurrency"),
        (roomy.rate(1, NEVER), "rate"),
        (roomy.tenant_concurrency(1), "tenant_concurrency"),
        (roomy.tenant_rate(1, NEVER), "tenant_rate"),
        (roomy, "none"),
    ];
    for (limits, reason) in cases {
        queue.set_limits(limits).unwrap();
        assert_eq!(reasons(), [reason; 2]);
    }
    queue.hold(NEVER).unwrap();
    assert_eq!(reasons(), ["hold"; 2]);
    assert!(queue.held_back().unwrap().unwrap().remaining() > Some(NEVER / 2));
    queue.end_hold().and(queue.pause_tenant("a")).unwrap();
    assert_eq!(reasons(), ["tenant_paused"; 2]);
}

#[test]
fn the_busiest_tenants_are_listed_with_what_holds_them_back() {
    let db = Db::new();
    let (queue, keyed) = (db.queue().with_lease(NEVER), db.broker.keyed_queue("q").unwrap());
    queue.set_limits(Limits::new().tenant_concurrency(2)).unwrap();
    [("a", 1), ("b", 6), ("c", 3), ("-", 9)].iter().for_each(|&(tenant, count)| fill(&queue, tenant, count));
    let _running = take_all(&queue);
    (0..4).for_each(|_| _ = keyed.enqueue("key", task_of("d")).unwrap());
    let busiest = |count| {
        let describe = |t: &pgwake::TenantLoad| {
            format!("{} {} {} {}", t.name(), t.backlog(), t.running(), name(Ok(t.held_back())))
        };
        Vec::from_iter(queue.busiest_tenants(count).unwrap().iter().map(describe))
    };
    assert_eq!(busiest(3), ["b 4 2 tenant_concurrency", "d 4 0 none", "c 1 2 tenant_concurrency"]);

    fill(&queue, "early", 10_500);
    fill(&queue, "late", 30_000);
    let [late, early] = &queue.busiest_tenants(2).unwrap()[..] else { panic!() };
    assert_eq!([late.name(), early.name()], ["late", "early"]);
    assert!((20_000..40_000).contains(&late.backlog()), "{late:?}");
}

//! A step back of the server's clock.

use pgwake::NewTask;

use crate::keyed::show;
use crate::support::db::{Db, fetch, is_empty};
use crate::support::{LONG, NEVER};

/// Tenants' tasks are found by another scan than plain ones, so each test runs with and without one.
fn task(payload: &str, has_tenant: bool) -> NewTask {
    has_tenant.then_some("acme").into_iter().fold(NewTask::new(payload), NewTask::tenant)
}

#[test]
fn a_keys_messages_keep_their_order() {
    for has_tenant in [false, true] {
        let db = Db::new();
        let keyed = db.keyed().with_batch_count(1);
        for payload in ["1", "2", "3"] {
            keyed.enqueue("a", task(payload, has_tenant)).unwrap();
            db.move_clock("-1 hour");
        }
        for expected in ["a:1", "a:2", "a:3"] {
            let batch = fetch(&keyed);
            assert_eq!(show(&batch), expected);
            batch.ack().unwrap();
            db.move_clock("-1 hour");
        }
    }
}

#[test]
fn ready_tasks_stay_ready_and_timers_still_wait() {
    for has_tenant in [false, true] {
        let db = Db::new();
        let (queue, keyed) = (db.queue(), db.keyed());
        queue.enqueue_many([task("timer", has_tenant).delay(NEVER), task("ready", has_tenant)]).unwrap();
        keyed.enqueue("a", task("ready", has_tenant)).unwrap();
        db.move_clock("-1 hour");
        assert_eq!(db.count("tasks WHERE state = 'ready'"), 2);
        // A fetch that only polls once must not answer that there is no work.
        assert!(!is_empty(&queue) && !is_empty(&keyed));
        assert!(is_empty(&queue));
    }
}

#[test]
fn timers_that_were_set_after_the_step_do_not_hide_a_ready_task() {
    for has_tenant in [false, true] {
        let db = Db::new();
        db.queue().enqueue(task("ready", has_tenant)).unwrap();
        db.move_clock("-2 hours");
        db.queue().enqueue_many((0..10).map(|_| task("timer", has_tenant).delay(LONG * 10))).unwrap();
        assert_eq!(fetch(&db.queue()).payload(), b"ready");
    }
}

#[test]
fn a_finished_task_does_not_keep_its_dedup_key() {
    let db = Db::new();
    let task = || NewTask::new("x").dedup_key("d");
    db.queue().enqueue(task()).unwrap();
    db.move_clock("-1 hour");
    fetch(&db.queue()).ack().unwrap();
    assert!(db.queue().enqueue(task()).unwrap().is_new());
}

#[test]
fn a_tenants_timer_that_had_come_due_waits_again_and_holds_up_nothing() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER * 9);
    for has_tenant in [false, true] {
        queue.enqueue_many([(); 2].map(|()| task("timer", has_tenant).delay(NEVER))).unwrap();
    }
    db.move_clock("2 hours");
    drop((fetch(&queue), fetch(&queue)));
    db.move_clock("-2 hours");
    assert!(is_empty(&queue));
    queue.enqueue_many([task("ready", false), task("ready", true)]).unwrap();
    assert!(!is_empty(&queue) && !is_empty(&queue) && is_empty(&queue));
}

#[test]
fn a_timer_whose_turn_in_its_key_has_come_stays_ready() {
    for step in ["-30 minutes", "-3 hours"] {
        let db = Db::new();
        let keyed = db.keyed().with_batch_count(1).with_lease(NEVER * 9);
        keyed.enqueue_many([("a", NewTask::new("first")), ("a", NewTask::new("timer").delay(NEVER))]).unwrap();
        let first = fetch(&keyed);
        db.move_clock("2 hours");
        assert!(is_empty(&keyed));
        first.ack().unwrap();
        db.move_clock(step);
        assert!(!is_empty(&keyed), "{step}");
    }
}

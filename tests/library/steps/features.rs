//! A suspended task among limits, tenants, groups, expiry, reschedules and replacements.

use std::time::Duration;

use pgwake::{ErrorKind, Limits, NewGroup, NewTask, OnDuplicate, Reschedule, State};

use super::{DAY, claim, key_of, kind_of, state, step, suspend, upkeep};
use crate::support::db::{Db, is_empty};

#[test]
fn a_suspended_task_frees_its_slot_and_waits_for_one_when_it_wakes() {
    for limits in [Limits::new().concurrency(1), Limits::new().tenant_concurrency(1)] {
        let db = Db::new();
        db.queue().set_limits(limits).unwrap();
        db.queue().enqueue_many(["first", "second"].map(|payload| NewTask::new(payload).tenant("t"))).unwrap();
        let first = claim(&db);
        assert!(is_empty(&db.queue()));
        suspend(first.step_wait_bytes("a", "p", DAY), first);
        let second = claim(&db);
        db.broker.resolve("p", "yes").unwrap();
        assert!(is_empty(&db.queue()));
        suspend(second.step_sleep("a", DAY), second);
        claim(&db).ack().unwrap();
        db.move_clock("25 hours");
        claim(&db).step_sleep("a", DAY).unwrap();
    }
}

#[test]
fn a_follower_waits_for_a_suspended_member_and_can_suspend_too() {
    let db = Db::new();
    db.broker
        .enqueue_group(
            NewGroup::new().members([db.queue().envelope("member")]).follower(db.queue().envelope("follower")),
        )
        .unwrap();
    for payload in ["member", "follower"] {
        let task = claim(&db);
        suspend(task.step_wait_bytes("a", payload, DAY), task);
        assert!(is_empty(&db.queue()));
        db.broker.resolve(payload, "").unwrap();
        let task = claim(&db);
        assert_eq!(
            (task.payload(), task.step_wait_bytes("a", payload, DAY).unwrap()),
            (payload.as_bytes(), Some(Vec::new()))
        );
        task.ack().unwrap();
    }
    assert_eq!(db.count("step"), 0);
}

#[test]
fn an_expiry_ends_a_suspended_task() {
    let db = Db::new();
    let id = db.queue().enqueue(NewTask::new("x").expires_in(DAY)).unwrap().id();
    let task = claim(&db);
    suspend(task.step_wait_bytes("a", "p", 3 * DAY), task);
    db.move_clock("25 hours");
    db.broker.resolve("p", "late").unwrap();
    assert!(is_empty(&db.queue()));
    upkeep(&db);
    crate::support::eventually("it is cancelled", || state(&db, id) == Some(State::Cancelled));
}

#[test]
fn a_reschedule_moves_a_sleep_and_is_refused_for_a_wait() {
    let db = Db::new();
    let id = db.queue().enqueue("x").unwrap().id();
    let task = claim(&db);
    suspend(task.step_sleep("nap", DAY), task);
    assert!(db.broker.reschedule(id, Reschedule::now()).unwrap());
    let task = claim(&db);
    task.step_sleep("nap", DAY).unwrap();
    suspend(task.step_wait_bytes("paid", "p", DAY), task);
    assert_eq!(kind_of(db.broker.reschedule(id, Reschedule::now())), ErrorKind::InvalidInput);
    assert_eq!(db.value::<String>(&format!("SELECT pgwake.reschedule_task({id}, NULL, NULL, 5::smallint)")), "done");
    assert_eq!((db.queue().make_due().unwrap(), state(&db, id)), (0, Some(State::Scheduled)));
}

#[test]
fn a_replacement_starts_from_the_top_with_new_keys() {
    let db = Db::new();
    let replace = || db.queue().enqueue(NewTask::new("x").dedup_key("k").on_duplicate(OnDuplicate::Replace)).unwrap();
    let mut keys = std::collections::HashSet::new();
    replace();
    // The task is replaced while it is suspended, and then while it is suspending.
    for value in 0..4 {
        let task = claim(&db);
        assert!(step(&task, "a", value) == value && keys.insert(key_of(&task, "b")));
        assert_eq!(kind_of(task.step_sleep("nap", DAY)), ErrorKind::Suspended);
        (value == 2).then(replace);
        task.release(Duration::ZERO).unwrap();
        (value != 2).then(replace);
    }
}

//! Waiting for, listing, cancelling and retrying groups.

use std::thread;
use std::time::Duration;

use pgwake::{GroupId, GroupState};

use super::*;
use crate::support::{NEVER, eventually};

#[test]
fn a_waiter_is_woken_when_the_group_finishes() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let group = broker.group(fan_in(&db, 1).id());
    let waiter = thread::spawn({
        let group = group.clone();
        move || group.wait(NEVER).unwrap().unwrap()
    });
    eventually("it has read the group", || proxy.count("read_groups") > 0);
    proxy.await_quiet();
    assert_eq!(group.wait(Duration::ZERO).unwrap(), None);
    fetch(&db.queue()).ack().unwrap();
    eventually("it wakes", || waiter.is_finished());
    assert!(waiter.join().unwrap().has_succeeded());
}

#[test]
fn a_group_left_open_is_listed_with_its_age() {
    let db = Db::new();
    let open = db.broker.open_group_with(NewGroup::new().name("forgotten")).unwrap();
    db.execute("UPDATE pgwake.task_group SET created_at = created_at - interval '2 hours'");
    let (finished, closed) = (fan_in(&db, 0), fan_in(&db, 2));
    let ids =
        |groups: pgwake::Result<Vec<GroupInfo>>| Vec::<GroupId>::from_iter(groups.unwrap().iter().map(GroupInfo::id));
    assert_eq!(ids(db.broker.groups(2, None)), [closed.id(), finished.id()]);
    assert_eq!(ids(db.broker.groups(2, Some(finished.id()))), [open.id()]);
    assert_eq!(ids(db.broker.unfinished_groups(9, None)), [closed.id(), open.id()]);
    let info = info(&open);
    assert_eq!((info.name(), info.state()), (Some("forgotten"), GroupState::Open));
    assert!(info.age() >= 2 * NEVER);
    assert_eq!((closed.unfinished(9, None).unwrap().len(), closed.followers(9, None).unwrap().len()), (2, 1));
}

#[test]
fn a_cancel_ends_every_member_and_releases_only_the_followers_that_accept_failure() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    db.queue().enqueue_many((0..1100).map(|_| member(&group))).unwrap();
    db.keyed().enqueue_many([("a", member(&group)), ("b", member(&group)), ("b", "bystander".into())]).unwrap();
    next(&db).enqueue_many([follower(&group).require_success(false), follower(&group)]).unwrap();
    let (task, batch) = (fetch(&db.queue()), fetch(&db.keyed()));
    assert_eq!([group.cancel().unwrap(), group.cancel().unwrap()], [1102, 0]);
    assert_eq!([task.ack(), batch.ack()].map(|ack| ack.unwrap_err().kind()), [ErrorKind::LeaseLost; 2]);
    let info = info(&group);
    assert_eq!((info.state(), info.cancelled(), info.is_cancelled()), (GroupState::Finished, 1102, true));
    assert_refused(db.queue().enqueue(member(&group)), "was cancelled");
    assert_released_once(&db);
    assert_eq!(fetch(&db.keyed()).messages()[0].payload(), b"bystander");
}

#[test]
fn a_cancelled_group_has_not_succeeded_even_if_it_has_no_members() {
    let db = Db::new();
    let (empty, finished) = (db.broker.open_group().unwrap(), fan_in(&db, 0));
    assert_eq!([empty.cancel().unwrap(), finished.cancel().unwrap()], [0, 0]);
    assert_eq!([info(&empty).has_succeeded(), info(&finished).has_succeeded()], [false, true]);
}

#[test]
fn retrying_the_dead_members_releases_the_followers_that_waited_and_repeats_no_other() {
    let db = Db::new();
    let group = fan_in(&db, 2);
    next(&db).enqueue(follower(&group).require_success(false)).unwrap();
    db.queue().enqueue("bystander").unwrap();
    (0..3).for_each(|_| _ = fetch(&db.queue()).fail_permanently("no").unwrap());
    assert_released_once(&db);
    assert_eq!(group.retry_dead().unwrap(), 2);
    assert_eq!((info(&group).state(), info(&group).dead(), info(&group).unfinished()), (GroupState::Closed, 0, 2));
    fetch(&db.queue()).ack().unwrap();
    assert!(is_empty(&next(&db)));
    fetch(&db.queue()).ack().unwrap();
    assert!(info(&group).has_succeeded());
    assert_released_once(&db);
}

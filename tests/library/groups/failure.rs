//! A group that has failed, and what waits for it.

use pgwake::{GroupState, Worker};

use super::*;
use crate::support::{LONG, NEVER};

/// A group in `q`, a second whose one member follows the first, and a follower of the second. Both wait in `next`.
fn chain(db: &Db) -> [Group; 2] {
    let first = db.broker.enqueue_group(NewGroup::new().members([db.queue().envelope("member")])).unwrap();
    let second = NewGroup::new().members([next(db).envelope(follower(&first))]).follower(next(db).envelope("last"));
    [first, db.broker.enqueue_group(second).unwrap()]
}

#[test]
fn waits_end_when_only_followers_of_a_failed_group_are_left_and_a_retry_releases_those() {
    let db = Db::new();
    let [first, second] = chain(&db);
    let worker = Worker::builder(&next(&db)).start(|_: &Task| Ok(())).unwrap();
    assert!(!worker.wait_until_empty(std::time::Duration::ZERO).unwrap() && !info(&second).has_failed());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| second.wait(LONG).unwrap().unwrap());
        fetch(&db.queue()).fail_permanently("no").unwrap();
        let stuck = waiter.join().unwrap();
        assert!(stuck.has_failed() && stuck.state() == GroupState::Closed, "{stuck:?}");
    });
    assert!(db.broker.groups(9, None).unwrap().iter().all(GroupInfo::has_failed));
    assert_refused(worker.wait_until_empty(LONG), "followers of a failed group");
    assert!(next(&db).has_unfinished().unwrap());

    assert_eq!(first.retry_dead().unwrap(), 1);
    assert!(!info(&first).has_failed() && !info(&second).has_failed());
    fetch(&db.queue()).ack().unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap() && info(&second).has_succeeded());
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_group_that_has_other_work_left_has_not_failed_yet() {
    let db = Db::new();
    let (first, second) = (fan_in(&db, 1), db.broker.open_group().unwrap());
    fetch(&db.queue()).fail_permanently("no").unwrap();
    db.queue().enqueue(follower(&first).group(second.id())).unwrap();
    assert!(!info(&second).has_failed(), "it is open");
    db.queue().enqueue(member(&second)).unwrap();
    second.close().unwrap();
    assert!(!info(&second).has_failed());
    fetch(&db.queue()).ack().unwrap();
    assert!(info(&second).has_failed());
}

#[test]
fn cancelling_a_failed_group_cancels_its_followers_and_forbids_a_retry() {
    let db = Db::new();
    let [first, second] = chain(&db);
    let task = fetch(&db.queue());
    let id = task.id();
    task.fail_permanently("no").unwrap();
    first.cancel().unwrap();
    assert_eq!((db.count("tasks WHERE state = 'cancelled'"), info(&second).state()), (2, GroupState::Finished));
    assert_refused(first.retry_dead(), "was cancelled");
    assert_refused(db.broker.retry(id), "was cancelled");
    assert_eq!(db.count("tasks WHERE state = 'dead'"), 1);
}

#[test]
fn a_retry_that_must_leave_a_member_dead_says_why() {
    let db = Db::new();
    let members = [NewTask::new("late").expires_in(NEVER), "fine".into()].map(|task| db.queue().envelope(task));
    let group = db.broker.enqueue_group(NewGroup::new().members(members)).unwrap();
    (0..2).for_each(|_| _ = fetch(&db.queue()).fail_permanently("no").unwrap());
    db.move_clock("2 hours");
    assert_refused(group.retry_dead(), "1 were retried, but one stays dead: task 2: it has expired");
    assert_eq!([info(&group).dead(), info(&group).unfinished()], [1, 1]);
}

//! Groups: fan-out and fan-in.

mod control;
mod failure;
mod followers;
mod members;
mod races;
mod results;

use pgwake::postgres::Client;
use pgwake::{ErrorKind, Group, GroupInfo, NewGroup, NewTask, Queue, Task};

use crate::support::db::{Db, fetch, is_empty};

fn member(group: &Group) -> NewTask {
    NewTask::new("member").group(group.id())
}

fn follower(group: &Group) -> NewTask {
    NewTask::new("follower").after_group(group.id())
}

/// The queue in which these tests put followers.
fn next(db: &Db) -> Queue {
    db.broker.queue("next").unwrap()
}

/// A closed group with this many members in `q`, and one follower in `next`.
fn fan_in(db: &Db, members: usize) -> Group {
    let members = (0..members).map(|_| db.queue().envelope("member"));
    db.broker.enqueue_group(NewGroup::new().members(members).follower(next(db).envelope("follower"))).unwrap()
}

fn info(group: &Group) -> GroupInfo {
    group.info().unwrap().unwrap()
}

/// Asserts that exactly one follower is ready right now, and acks it.
#[track_caller]
fn assert_released_once(db: &Db) {
    assert_eq!(db.count("tasks WHERE queue = 'next' AND state = 'ready'"), 1);
    fetch(&next(db)).ack().unwrap();
    assert!(is_empty(&next(db)));
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: pgwake::Result<T>, reason: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(reason), "{error:?}");
}

/// A connection with an open transaction at this isolation level.
fn begin(db: &Db, level: &str) -> Client {
    let mut client = db.client();
    client.batch_execute(&format!("BEGIN ISOLATION LEVEL {level}; SELECT 1")).unwrap();
    client
}

/// An open transaction that has acked the task.
fn acking(db: &Db, task: &Task) -> Client {
    let mut client = begin(db, "READ COMMITTED");
    task.ack_in(&mut client).unwrap();
    client
}

/// Commits, and returns the SQLSTATE if that fails.
fn commit(mut client: Client) -> Result<(), String> {
    client.batch_execute("COMMIT").map_err(|error| error.code().unwrap().code().into())
}

//! Durable steps.

mod children;
mod features;
mod model;
mod promises;
mod storing;
mod waiting;

use std::time::Duration;

use pgwake::{ErrorKind, State, Task, TaskId};

use crate::support::db::Db;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A step whose value is `value` unless it is stored.
#[track_caller]
fn step(task: &Task, name: &str, value: u32) -> u32 {
    task.step(name, |_| anyhow::Ok(value)).unwrap()
}

/// The key of the next step called `name`, which then fails.
fn key_of(task: &Task, name: &str) -> String {
    let mut seen = String::new();
    let _ = task.step_bytes(name, |key| (seen = key.into(), Err("it fails")).1);
    assert!(!seen.is_empty(), "the step did not run");
    seen
}

#[track_caller]
fn kind_of<T: std::fmt::Debug>(result: pgwake::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// Checks that a step has asked to suspend, and settles its claim.
#[track_caller]
fn suspend<T: std::fmt::Debug>(result: pgwake::Result<T>, task: Task) {
    assert_eq!(kind_of(result), ErrorKind::Suspended);
    task.release(Duration::ZERO).unwrap();
}

fn state(db: &Db, id: TaskId) -> Option<State> {
    db.broker.task(id).unwrap().map(|task| task.state())
}

/// Claims a task that must be ready now.
#[track_caller]
fn claim(db: &Db) -> Task {
    db.queue().with_lease(1000 * DAY).fetch_blocking(Duration::ZERO).unwrap().expect("no task is ready")
}

fn upkeep(db: &Db) {
    assert_eq!(db.value::<Option<String>>("SELECT problem FROM pgwake.do_upkeep('{q}')"), None);
}

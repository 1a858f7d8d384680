//! Who has a dedup key after a cancel or a retry.

use pgwake::{ErrorKind, NewTask, State};

use crate::support::NEVER;
use crate::support::db::{Db, fetch};

#[test]
fn a_cancel_frees_the_key_within_its_window() {
    let db = Db::new();
    let task = || NewTask::new("x").dedup_key("d").dedup_window(NEVER);
    assert!(db.broker.cancel(db.queue().enqueue(task()).unwrap().id()).unwrap());
    assert!(db.broker.cancel(db.keyed().enqueue("a", task()).unwrap().id()).unwrap());
    assert!(db.queue().enqueue(task()).unwrap().is_new() && db.keyed().enqueue("a", task()).unwrap().is_new());
}

#[test]
fn a_dead_task_is_not_retried_beside_another_with_its_key() {
    let db = Db::new();
    let queue = db.queue();
    let die = || {
        let id = queue.enqueue(NewTask::new("x").dedup_key("d")).unwrap().id();
        fetch(&queue).fail_permanently("no").unwrap();
        id
    };
    let dead = [die(), die()];
    let holder = queue.enqueue(NewTask::new("x").dedup_key("d")).unwrap().id();
    let error = db.broker.retry(dead[0]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains(&format!("task {holder}")),
        "{error}"
    );
    assert_eq!(queue.retry_dead().unwrap(), 0);

    fetch(&queue).ack().unwrap();
    assert_eq!(queue.retry_dead().unwrap(), 1, "two dead tasks with one key do not both come back");
    assert_eq!(dead.map(|id| db.broker.task(id).unwrap().unwrap().state()), [State::Ready, State::Dead]);
}

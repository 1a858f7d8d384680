//! Who has a dedup key, and for how long.

use pgwake::{ErrorKind, NewTask, OnDuplicate, State};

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

#[test]
fn an_expired_task_that_is_still_stored_does_not_swallow_a_new_one() {
    let db = Db::new();
    let task = |payload| NewTask::new(payload).dedup_key("d").dedup_window(NEVER * 9).expires_in(NEVER);
    db.queue().enqueue(task("old")).and(db.keyed().enqueue("a", task("old"))).unwrap();
    db.move_clock("2 hours");
    assert_eq!(db.count("work"), 2, "nobody has done the upkeep");
    assert!(
        db.queue().enqueue(task("new")).unwrap().is_new() && db.keyed().enqueue("a", task("new")).unwrap().is_new()
    );
    assert_eq!([fetch(&db.queue()).payload(), fetch(&db.keyed()).messages()[0].payload()], [b"new"; 2]);
    assert_eq!(db.count("tasks WHERE last_error = 'expired'"), 2);
}

#[test]
fn tenants_and_jobs_do_not_share_keys() {
    for action in [OnDuplicate::Keep, OnDuplicate::Replace] {
        let db = Db::new();
        let task = || NewTask::new("x").dedup_key("7").on_duplicate(action);
        let tasks = [
            task(),
            task().tenant("ab"),
            task().job_name("ab"),
            task().tenant("a").job_name("b"),
            task().tenant("ab").job_name("ab"),
        ];
        let first = db.queue().enqueue_many(tasks.clone()).unwrap();
        assert!(first.iter().all(|sent| sent.is_new()));
        for (task, first) in tasks.into_iter().zip(first) {
            assert_eq!(db.queue().enqueue(task).unwrap().id(), first.id());
        }
    }
}

#[test]
fn a_purge_erases_a_finished_tasks_windowed_key() {
    let db = Db::new();
    let task = |key| NewTask::new("x").dedup_key(key).dedup_window(NEVER).keep(NEVER);
    db.queue().enqueue_many(["ann@example.com", "bob@example.com"].map(task)).unwrap();
    fetch(&db.queue()).ack().unwrap();
    fetch(&db.queue()).fail_permanently("no").unwrap();
    assert_eq!([State::Done, State::Dead].map(|state| db.queue().purge(state).unwrap()), [1, 1]);
    assert_eq!(db.count("dedup"), 0);
}

fn version(payload: &str) -> NewTask {
    NewTask::new(payload).dedup_key("d").on_duplicate(OnDuplicate::Replace).max_attempts(1)
}

#[test]
fn no_retry_writes_an_old_version_over_a_newer_one() {
    for is_replaced_while_running in [true, false] {
        let db = Db::new();
        let queue = db.queue();
        let old = queue.enqueue(version("old")).unwrap().id();
        let running = fetch(&queue);
        if is_replaced_while_running {
            queue.enqueue(version("new")).and(running.fail("no")).unwrap();
        } else {
            running.fail("no").and(queue.enqueue(version("new"))).unwrap();
        }
        fetch(&queue).ack().unwrap();
        assert_eq!(db.broker.task(old).unwrap().unwrap().state(), State::Cancelled);
        assert!(!db.broker.retry(old).unwrap());
    }
}

#[test]
fn a_replacement_supersedes_every_dead_task_that_has_its_key() {
    let kept = || NewTask::new("kept").dedup_key("d");
    for (old, is_holder_waiting) in [(version("old"), false), (version("old"), true), (kept(), false), (kept(), true)] {
        let db = Db::new();
        let (queue, group) = (db.queue(), db.broker.open_group().unwrap());
        let die = |task| {
            let id = queue.enqueue(task).unwrap().id();
            fetch(&queue).fail_permanently("no").unwrap();
            id
        };
        let others = [kept().tenant("t"), kept().job_name("j"), kept().dedup_key("e")].map(die);
        let dead = [old, kept(), kept().group(group.id())].map(die);
        let follower = db.keyed().enqueue("a", NewTask::new("x").after_group(group.id())).unwrap().id();
        group.close().unwrap();
        queue.enqueue_many(is_holder_waiting.then(kept)).and(queue.enqueue(version("new"))).unwrap();
        fetch(&queue).ack().unwrap();

        let state = |id| db.broker.task(id).unwrap().unwrap().state();
        assert_eq!((dead.map(state), others.map(state)), ([State::Cancelled; 3], [State::Dead; 3]));
        let info = group.info().unwrap().unwrap();
        assert_eq!((info.dead(), info.cancelled(), state(follower)), (0, 1, State::Cancelled));
    }
}

#[test]
fn a_replacement_does_not_run_beside_a_cancelled_version() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    let old = queue.enqueue(version("old")).unwrap().id();
    let _running = fetch(&queue);
    db.broker.cancel(old).unwrap();
    for payload in ["new", "newer"] {
        queue.enqueue(version(payload)).unwrap();
        assert!(crate::support::db::is_empty(&queue));
    }
    db.move_clock("2 hours");
    assert_eq!(fetch(&queue).payload(), b"newer");
}

#[test]
fn a_follower_is_not_replaced() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    db.queue().enqueue(NewTask::new("follower").dedup_key("d").after_group(group.id())).unwrap();
    assert!(db.queue().enqueue(version("new")).unwrap_err().to_string().contains("group follower"));
    group.close().unwrap();
    assert_eq!(fetch(&db.queue()).payload(), b"follower");
}

#[test]
fn a_replacement_leaves_the_keys_window_open() {
    let db = Db::new();
    let (queue, task) = (db.queue(), NewTask::new("x").dedup_key("k"));
    for version in [task.clone().dedup_window(NEVER), task.clone().on_duplicate(pgwake::OnDuplicate::Replace)] {
        assert!(queue.enqueue(version).unwrap().is_new());
        fetch(&queue).ack().unwrap();
    }
    assert!(!queue.enqueue(task).unwrap().is_new());
}

//! `drain_inline` succeeds only if it has left no task.

use pgwake::{Limits, NewTask, Queue, Task};

use crate::support::db::{Db, fetch};
use crate::support::{NEVER, ms};

fn drain(queue: &Queue) -> Result<usize, String> {
    queue.drain_inline(&|_: &Task| Ok(())).map(|runs| runs.len()).map_err(|error| error.to_string())
}

#[test]
fn a_drain_waits_for_a_rate_limit() {
    let db = Db::new();
    for limits in [Limits::new().rate(2, ms(150)), Limits::new().tenant_rate(1, ms(100))] {
        db.queue().set_limits(limits).unwrap();
        db.queue().enqueue_many(["a", "b", "a", "a", "b"].map(|tenant| NewTask::new("x").tenant(tenant))).unwrap();
        assert_eq!((drain(&db.queue()), db.count("tasks")), (Ok(5), 0));
    }
}

#[test]
fn a_drain_names_what_keeps_a_task_from_running() {
    let db = Db::new();
    let refusal = |name: &str, obstruct: &dyn Fn(&Queue)| {
        let queue = db.broker.queue(name).unwrap();
        queue.enqueue_many(["x"; 2]).unwrap();
        obstruct(&queue);
        let error = drain(&queue).unwrap_err();
        assert!(error.split_once("because").unwrap().1.contains(name), "{error}");
    };
    refusal("paused", &|queue| queue.pause().unwrap());
    refusal("rate limit", &|queue| queue.set_limits(Limits::new().rate(1, NEVER)).unwrap());
    refusal("running elsewhere", &|queue| drop(fetch(queue)));
    refusal("group", &|queue| {
        _ = queue.enqueue(NewTask::new("x").after_group(db.broker.open_group().unwrap().id())).unwrap()
    });
}

#[test]
fn a_drain_ignores_the_keyed_queue_of_the_same_name() {
    let db = Db::new();
    db.broker.keyed_queue("q").unwrap().enqueue_many([("key", "x"); 25]).unwrap();
    db.queue().enqueue("x").unwrap();
    assert_eq!(drain(&db.queue()), Ok(1));
}

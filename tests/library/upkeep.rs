//! The steps of the upkeep are independent of each other.

use pgwake::{NewTask, Schedule, Task, Worker};

use crate::support::db::Db;
use crate::support::{LONG, NEVER, eventually};

#[test]
fn a_step_that_fails_is_named_and_stops_neither_schedules_nor_heartbeats() {
    let db = Db::new();
    db.execute("ALTER TABLE pgwake.repair_step RENAME TO lost");
    assert!(db.value::<String>("SELECT problem FROM pgwake.do_upkeep('{q}')").starts_with("clean-up: "));
    db.broker
        .set_schedule("hourly", Schedule::every(NEVER), db.queue().envelope(NewTask::new("tick").keep(NEVER * 9)))
        .unwrap();
    db.move_clock("1 hour");
    let worker = Worker::builder(&db.queue()).start(|_: &Task| Ok(())).unwrap();
    eventually("the schedule ticks", || db.count("tasks WHERE state = 'done'") > 0);
    eventually("the worker is listed", || db.count("heartbeat") == 1);
    worker.shutdown(LONG).unwrap();
}

//! Sleeps and waits.

use std::time::Duration;

use pgwake::{Ending, ErrorKind, Failure, NewTask, Outcome, State, Task, WaitReason, Worker};

use super::{DAY, claim, kind_of, state, step, suspend};
use crate::support::db::{Db, is_empty};
use crate::support::{LONG, eventually, ms};

#[test]
fn a_sleep_spends_no_attempt_and_keeps_its_first_deadline() {
    let db = Db::new();
    let id = db.queue().enqueue(NewTask::new("x").max_attempts(2)).unwrap().id();
    // The first holder crashes before it can suspend.
    assert_eq!(kind_of(claim(&db).step_sleep("nap", 3 * DAY)), ErrorKind::Suspended);
    db.move_clock("2 days");
    db.expire_leases();
    let task = claim(&db);
    suspend(task.step_sleep("nap", 3 * DAY), task);
    let info = db.broker.task(id).unwrap().unwrap();
    assert_eq!((info.wait_reason(), info.attempt()), (Some(WaitReason::Sleep), 1));
    assert_eq!(info.due_at(), db.broker.steps(id).unwrap()[0].deadline());
    assert!(is_empty(&db.queue()));

    db.move_clock("25 hours");
    let task = claim(&db);
    task.step_sleep("nap", 3 * DAY).unwrap();
    task.step_sleep("no time", Duration::ZERO).unwrap();
    assert_eq!(task.attempt(), 1);
    task.ack().unwrap();
}

#[test]
fn a_suspended_task_is_suspended_however_its_claim_is_settled() {
    let db = Db::new();
    let endings: [&dyn Fn(Task); 7] = [
        &|task| assert_eq!(kind_of(task.ack()), ErrorKind::Suspended),
        &|task| assert_eq!(kind_of(task.ack_with([db.queue().envelope("next")])), ErrorKind::Suspended),
        &|task| assert_eq!(kind_of(db.queue().ack_many([task]).remove(0)), ErrorKind::Suspended),
        &|task| _ = task.fail("oops").unwrap(),
        &|task| _ = task.fail_permanently("oops").unwrap(),
        &|task| {
            assert_eq!(kind_of(task.ack_in(&mut db.client())), ErrorKind::Suspended);
            let receipt = task.begin_external_ack().unwrap();
            db.client().execute(&db.sql("SELECT pgwake.ack($1, $2)"), &[&receipt.id(), &receipt.token()]).unwrap_err();
            task.release(9 * DAY).unwrap();
        },
        &|task| {
            assert_eq!(
                kind_of(task.step("later", |_| -> anyhow::Result<()> { panic!("it ran") })),
                ErrorKind::Suspended
            );
            task.release(Duration::ZERO).unwrap();
        },
    ];
    for end in endings {
        let id = db.queue().enqueue(NewTask::new("x").max_attempts(1)).unwrap().id();
        let task = claim(&db);
        let _ = task.step_sleep("nap", DAY);
        end(task);
        let info = db.broker.task(id).unwrap().unwrap();
        assert_eq!((info.wait_reason(), info.attempt(), info.last_error()), (Some(WaitReason::Sleep), 0, None));
    }
    assert_eq!(db.count("tasks"), 7);
}

#[test]
fn a_handler_that_swallows_the_suspension_is_not_acked() {
    let db = Db::new();
    let id = db.queue().enqueue("x").unwrap().id();
    let careless = |task: &Task| task.step_sleep("nap", DAY).or(Ok(()));
    assert_eq!(db.queue().run_inline(&careless).unwrap()[0].ending(), Ending::Snoozed);
    assert_eq!(state(&db, id), Some(State::Scheduled));
}

#[test]
fn a_wait_that_timed_out_stays_timed_out() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let task = claim(&db);
    suspend(task.step_wait_bytes("paid", "p", DAY), task);
    db.move_clock("25 hours");
    assert!(db.broker.resolve("p", "late").unwrap());
    for _ in 0..2 {
        let task = claim(&db);
        assert_eq!(task.step_wait_bytes("paid", "p", 9 * DAY).unwrap(), None);
        task.release(Duration::ZERO).unwrap();
    }
}

#[test]
fn a_worker_with_one_thread_carries_many_waiting_tasks() {
    let db = Db::new();
    let tasks = db.queue().enqueue_many((0..20).map(|_| NewTask::new("x").keep(DAY))).unwrap();
    let worker = Worker::builder(&db.queue()).threads(1).start(|task: &Task| {
        task.step_sleep("nap", ms(20))?;
        Ok(task.set_result(task.step_wait_bytes("go", "go", DAY)?.unwrap())?)
    });
    eventually("all wait", || db.count("step WHERE promise = 'go'") == 20);
    db.execute("SELECT pgwake.resolve('go', 'now')");
    for task in tasks {
        assert_eq!(db.broker.wait(task.id(), LONG).unwrap(), Some(Outcome::Done(b"now".into())));
    }
    worker.unwrap().shutdown(LONG).unwrap();
}

#[test]
fn drain_inline_skips_sleeps_and_times_waits_out_last() {
    let db = Db::new();
    let id = db.queue().enqueue(NewTask::new("waiter").keep(DAY)).unwrap().id();
    db.queue().enqueue("resolver").unwrap();
    let broker = db.broker.clone();
    let handler = move |task: &Task| -> Result<(), Failure> {
        if task.payload() == b"resolver" {
            task.step_sleep("nap", 2 * DAY)?;
            broker.resolve("comes", "5")?;
            return Ok(());
        }
        let waits: [Option<u32>; 2] = [task.step_wait("a", "comes", 3 * DAY)?, task.step_wait("b", "never", DAY)?];
        Ok(task.set_result(format!("{} {waits:?}", step(task, "c", 1)))?)
    };
    db.queue().drain_inline(&handler).unwrap();
    assert_eq!(db.broker.wait(id, LONG).unwrap(), Some(Outcome::Done(b"1 [Some(5), None]".into())));
}

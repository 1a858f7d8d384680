//! Steps that run a closure.

use std::time::Duration;

use anyhow::Context;
use pgwake::{BulkHandler, Ending, ErrorKind, Failed, Failure, MAX_STEP_BYTES, MAX_STEPS, NewTask, State, Stop, Task};

use super::{DAY, claim, key_of, kind_of, state, step, upkeep};
use crate::support::db::{Db, fetch};
use crate::support::proxy::Fault;

#[test]
fn a_later_attempt_gets_the_stored_values_and_the_same_keys() {
    let db = Db::new();
    db.queue().enqueue_many(["one", "other"]).unwrap();
    let (task, other) = (claim(&db), claim(&db));
    assert_eq!([step(&task, "a", 1), step(&task, "a", 2), step(&task, "b", 3)], [1, 2, 3]);
    let keys = [key_of(&task, "a"), key_of(&task, "c"), key_of(&task, "c"), key_of(&other, "c")];
    assert_eq!(std::collections::HashSet::from(keys.clone()).len(), 4);
    task.fail("it failed").unwrap();

    let task = fetch(&db.queue());
    assert_eq!([step(&task, "b", 0), step(&task, "a", 0), step(&task, "a", 0)], [3, 1, 2]);
    assert_eq!([key_of(&task, "a"), key_of(&task, "c"), key_of(&task, "c")], keys[..3]);
    task.ack().unwrap();
    assert_eq!(db.count("step"), 0);
}

#[test]
fn steps_go_with_their_task_however_it_ends() {
    let db = Db::new();
    db.queue()
        .enqueue_many([NewTask::new("acked"), NewTask::new("kept").keep(DAY), "dead".into(), "cancelled".into()])
        .unwrap();
    let [acked, kept, dead, cancelled] = [0; 4].map(|_| claim(&db));
    [&acked, &kept, &dead, &cancelled].into_iter().for_each(|task| _ = step(task, "a", 1));
    assert!(db.queue().ack_many([acked, kept]).iter().all(Result::is_ok));
    dead.fail_permanently("no").unwrap();
    db.broker.cancel(cancelled.id()).unwrap();
    assert_eq!(db.count("step"), 3);
    db.queue().purge(State::Dead).unwrap();
    db.move_clock("2 days");
    upkeep(&db);
    crate::support::eventually("the steps are deleted", || db.count("step") == 0);
}

#[test]
fn a_holder_that_lost_its_lease_stores_nothing_and_is_told_to_stop() {
    let db = Db::new();
    db.execute("CREATE TABLE pgwake.effect ()");
    db.queue().enqueue("x").unwrap();
    let [plain, transactional, sleeping, spawning] = [0; 4].map(|_| (claim(&db), db.expire_leases()).0);
    let _holder = claim(&db);
    assert_eq!(kind_of(plain.step("a", |_| anyhow::Ok(1))), ErrorKind::LeaseLost);
    assert_eq!(plain.stop_requested(), Some(Stop::LeaseLost));
    assert_eq!(kind_of(plain.step("b", |_| -> anyhow::Result<()> { panic!("it ran") })), ErrorKind::LeaseLost);
    let write = transactional.step_transaction(&mut db.client(), "a", |transaction| {
        Ok(transaction.execute(&db.sql("INSERT INTO pgwake.effect DEFAULT VALUES"), &[])?)
    });
    assert_eq!(kind_of(write), ErrorKind::LeaseLost);
    assert_eq!(kind_of(sleeping.step_sleep("a", DAY)), ErrorKind::LeaseLost);
    assert_eq!(kind_of(spawning.step_spawn("a", db.queue().envelope("child"))), ErrorKind::LeaseLost);
    assert_eq!([db.count("step"), db.count("effect"), db.count("work")], [0, 0, 1]);
}

#[test]
fn a_transactional_step_commits_its_writes_and_tasks_once_or_not_at_all() {
    let db = Db::new();
    db.execute("CREATE TABLE pgwake.effect ()");
    db.queue().enqueue("x").unwrap();
    let (mails, mut client) = (db.broker.queue("mails").unwrap(), db.client());
    for (ending, effects) in [("error", 0), ("swallowed error", 0), ("ok", 1), ("ok", 1), ("error", 1)] {
        let task = claim(&db);
        let result = task.step_transaction(&mut client, "write", |transaction| {
            db.execute_in(transaction, "INSERT INTO pgwake.effect DEFAULT VALUES");
            mails.enqueue_in(transaction, "mail")?;
            match ending {
                "error" => return Err("it fails".into()),
                "swallowed error" => drop(transaction.batch_execute("SELECT 1 / 0")),
                _ => {}
            }
            Ok(7)
        });
        assert_eq!(result.ok(), (effects == 1).then_some(7));
        assert_eq!([db.count("effect"), db.count("work WHERE queue = 'mails'"), db.count("step")], [effects; 3]);
        task.release(Duration::ZERO).unwrap();
    }
}

#[test]
fn attempts_count_failures_in_a_row_and_a_retry_goes_on_from_the_failed_step() {
    let db = Db::new();
    let id = db.queue().enqueue(NewTask::new("x").max_attempts(2)).unwrap().id();
    for reached in 1..=5 {
        let task = fetch(&db.queue());
        assert_eq!(task.attempt(), reached.min(2));
        (0..reached).for_each(|value| _ = step(&task, "a", value));
        assert_eq!((task.attempt(), task.fail("a hiccup").unwrap()), (1, Failed::Retry));
    }
    let task = fetch(&db.queue());
    assert_eq!((step(&task, "a", 9), task.fail("no progress").unwrap()), (0, Failed::Dead));

    assert!(db.broker.retry(id).unwrap());
    let task = claim(&db);
    assert!(!db.broker.retry_with(id, pgwake::Correction::new().forget_steps()).unwrap());
    let key = key_of(&task, "b");
    assert_eq!((step(&task, "a", 9), task.fail_permanently("no").unwrap()), (0, Failed::Dead));
    assert!(db.broker.retry_with(id, pgwake::Correction::new().forget_steps()).unwrap());
    let task = claim(&db);
    assert_eq!((step(&task, "a", 9), key_of(&task, "b")), (9, key));
}

#[test]
fn a_step_that_has_changed_its_type_or_kind_is_named() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let task = claim(&db);
    let _ = [step(&task, "count", 1), step(&task, "pause", 1)];
    task.release(Duration::ZERO).unwrap();
    let task = claim(&db);
    let error = task.step("count", |_| anyhow::Ok(String::new())).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Payload && error.to_string().starts_with("step \"count\": its stored value"),
        "{error}"
    );
    let error = task.step_sleep("pause", DAY).unwrap_err();
    assert!(error.to_string().starts_with("step \"pause\": it is stored as a run"), "{error}");
}

#[test]
fn a_closures_failure_keeps_its_meaning_under_context() {
    let through = |failure: Failure| {
        Failure::from(Task::detached("").step_bytes("a", |_| Err(failure)).context("ordering").unwrap_err())
    };
    assert_eq!(through(Failure::permanent("stolen")), Failure::permanent("ordering: step \"a\": stolen"));
    assert_eq!(through(Failure::retry_after("busy", DAY)).retry_delay(), Some(DAY));
    assert_eq!(through(Failure::snooze(DAY)), Failure::snooze(DAY));
    assert_eq!(through("down".into()), "ordering: step \"a\": down".into());
}

#[test]
fn what_a_later_attempt_would_get_wrong_is_refused() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let task = claim(&db);
    let inside = task.step("outer", |_| {
        let refused = [
            task.step_sleep("inner", DAY),
            task.set_result("r"),
            task.follow_up(db.queue().envelope("y")),
            task.ack_in(&mut db.client()),
        ];
        anyhow::Ok(refused.map(|result| result.unwrap_err().to_string().contains("later attempts skip it")))
    });
    assert_eq!(inside.unwrap(), [true; 4]);
    task.set_result("outside").unwrap();
    task.release(Duration::ZERO).unwrap();

    let bulk = BulkHandler::new(5, DAY, |tasks: &[Task], _| tasks[0].step_sleep("a", DAY).map_err(Failure::permanent));
    let runs = db.queue().run_inline(&bulk).unwrap();
    assert!(runs[0].error().unwrap().contains("a BulkHandler cannot use steps"), "{runs:?}");
}

#[test]
fn the_number_and_size_of_steps_are_bounded() {
    let task = Task::detached("");
    assert_eq!([kind_of(task.step_sleep("", DAY)), kind_of(task.step_sleep("a\0", DAY))], [ErrorKind::InvalidInput; 2]);
    (0..MAX_STEPS).for_each(|_| task.step_sleep("a", DAY).unwrap());
    assert!(task.step_sleep("a", DAY).unwrap_err().to_string().contains("at most 10000 steps"));
    let task = Task::detached("");
    task.step_bytes("a", |_| anyhow::Ok(vec![0; MAX_STEP_BYTES])).unwrap();
    assert!(task.step_bytes("b", |_| anyhow::Ok(vec![0])).unwrap_err().to_string().contains("64 MiB"));
}

#[test]
fn a_detached_task_runs_its_steps_in_memory() {
    let task = Task::detached_builder("").promise("paid", "true").build();
    assert_eq!(step(&task, "a", 1), 1);
    task.step_sleep("nap", DAY).unwrap();
    assert_eq!(["paid", "other"].map(|promise| task.step_wait("wait", promise, DAY).unwrap()), [Some(true), None]);

    let stopping = Task::detached_builder("").stop(Stop::Shutdown).build();
    let error = stopping.step("a", |_| -> anyhow::Result<()> { panic!("it ran") }).unwrap_err();
    assert_eq!(Failure::from(error).snoozed_for(), Some(Duration::ZERO));
}

#[test]
fn a_lost_request_or_reply_stores_each_step_once() {
    for fault in [Fault::LoseRequest, Fault::LoseReply] {
        let db = Db::new();
        let (proxy, broker) = db.behind_proxy();
        let (queue, children) = (broker.queue("q").unwrap(), broker.queue("children").unwrap());
        let id = queue.enqueue("x").unwrap().id();
        let handler = move |task: &Task| -> Result<(), Failure> {
            task.step("a", |_| anyhow::Ok(1))?;
            task.step_spawn("b", children.envelope("child"))?;
            Ok(task.step_sleep("c", DAY)?)
        };
        [".store_steps(", ".store_spawn(", ".await_step("].into_iter().for_each(|text| proxy.trap(text, fault));
        assert_eq!(queue.run_inline(&handler).unwrap()[0].ending(), Ending::Snoozed);
        assert!(proxy.traps_sprung());
        assert_eq!((db.count("step"), db.count("work"), state(&db, id)), (3, 2, Some(State::Scheduled)));
    }
}

#[test]
fn a_step_waits_for_a_locked_task_without_holding_up_the_others() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    queue.enqueue_many(["locked", "free"]).unwrap();
    let (locked, free, mut client) = (fetch(&queue), fetch(&queue), db.client());
    let mut transaction = client.transaction().unwrap();
    db.broker.cancel_in(&mut transaction, locked.id()).unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| step(&locked, "a", 1));
        crate::support::eventually("the step is tried again", || proxy.count(".store_steps(") > 1);
        assert_eq!((step(&free, "a", 2), db.count("step")), (2, 1));
        transaction.rollback().unwrap();
        assert_eq!(waiting.join().unwrap(), 1);
    });
}

#[test]
fn a_step_that_a_loop_has_retried_does_not_succeed_twice() {
    let (db, mut calls) = (Db::new(), 0);
    db.queue().enqueue("x").unwrap();
    for _ in 0..2 {
        let task = crate::support::db::fetch(&db.queue());
        let mut charge = |_: &str| {
            calls += 1;
            if calls == 1 { Err("it fails") } else { Ok(calls) }
        };
        assert_eq!((0..3).find_map(|_| task.step("charge", &mut charge).ok()), Some(2));
        task.release(std::time::Duration::ZERO).unwrap();
    }
    assert_eq!(calls, 2);
}

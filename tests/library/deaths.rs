//! Every death is heard: by the log, by the event hook, and by the task that `on_dead` names.

use std::sync::Arc;

use parking_lot::Mutex;
use pgwake::{Batch, Ending, ErrorKind, Event, NewTask, OnDuplicate, State, Task, Worker};

use crate::support::alone::{alone, logged};
use crate::support::db::{Db, await_listening, fetch, is_empty};
use crate::support::{LONG, NEVER, eventually};

const LAPSED: &str = "the lease ran out: its holder crashed, stalled or dropped it";

/// A task with one attempt, whose death enqueues to `undo`.
fn mortal(db: &Db) -> NewTask {
    let undo = NewTask::new(b"\x00\xffundo").job_name("refund").header("h", "v");
    NewTask::new("x").max_attempts(1).on_dead(db.broker.queue("undo").unwrap().envelope(undo))
}

#[test]
fn on_dead_enqueues_one_task_that_knows_what_died_and_why_however_it_came() {
    let db = Db::new();
    let (queue, keyed, undo) = (db.queue(), db.keyed(), db.broker.queue("undo").unwrap());
    let deaths: [(&dyn Fn(), &str); 3] = [
        (&|| drop((fetch(&queue).fail("no"), fetch(&keyed).fail("no"))), "no"),
        (&|| drop((fetch(&queue).fail_permanently("never"), fetch(&keyed).fail_permanently("never"))), "never"),
        (
            &|| {
                drop((fetch(&queue), fetch(&keyed)));
                db.expire_leases();
                assert!(is_empty(&queue) && is_empty(&keyed));
            },
            LAPSED,
        ),
    ];
    for (die, error) in deaths {
        let ids = [queue.enqueue(mortal(&db)), keyed.enqueue("a", mortal(&db))].map(|sent| sent.unwrap().id());
        assert!(is_empty(&undo));
        die();
        for id in ids {
            let task = fetch(&undo);
            assert_eq!((task.dead_task(), task.dead_error()), (Some(id), Some(error)));
            assert_eq!(
                (task.payload(), task.job_name(), task.header("h")),
                (&b"\x00\xffundo"[..], Some("refund"), Some("v"))
            );
            task.ack().unwrap();
        }
        assert!(is_empty(&undo));
    }
}

#[test]
fn no_other_ending_is_a_death() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(mortal(&db).max_attempts(2)).unwrap();
    fetch(&queue).fail("not the last attempt").unwrap();
    fetch(&queue).ack().unwrap();
    let replacing = |task: NewTask| task.dedup_key("d").on_duplicate(OnDuplicate::Replace);
    queue.enqueue(replacing(mortal(&db))).unwrap();
    let replaced = fetch(&queue);
    queue.enqueue(replacing("newer".into())).unwrap();
    replaced.fail("replaced meanwhile").unwrap();
    db.broker.cancel(queue.enqueue(mortal(&db)).unwrap().id()).unwrap();
    queue.enqueue(mortal(&db)).unwrap();
    assert_eq!(queue.purge(State::Ready).unwrap(), 2);
    assert_eq!(db.count("work"), 0);
}

#[test]
fn the_task_of_a_death_can_be_a_message_and_have_one_of_its_own() {
    let db = Db::new();
    let id =
        db.queue().enqueue(NewTask::new("x").on_dead(db.keyed().envelope("a", mortal(&db).tenant("t")))).unwrap().id();
    fetch(&db.queue()).fail_permanently("first").unwrap();
    let batch = fetch(&db.keyed());
    let second = batch.messages()[0].id();
    assert_eq!((batch.key(), batch.dead_task()), ("a", Some(id)));
    batch.fail("second").unwrap();
    let last = fetch(&db.broker.queue("undo").unwrap());
    assert_eq!((last.dead_task(), last.dead_error()), (Some(second), Some("second")));
}

#[test]
fn a_task_that_a_death_might_fail_to_enqueue_is_refused_beforehand() {
    let db = Db::new();
    let (queue, group) = (db.queue(), db.broker.open_group().unwrap().id());
    let foreign = db.builder().connect_lazy().unwrap().queue("q").unwrap();
    for (next, problem) in [
        (queue.envelope(NewTask::new("x").dedup_key("d")), "on_dead: it cannot have a dedup key"),
        (queue.envelope(NewTask::new("x").after_group(group)), "or a group"),
        (queue.envelope(NewTask::new("x").max_attempts(0)), "on_dead: max_attempts"),
        (queue.envelope(vec![0; (1 << 20) + 1]), "1 MiB"),
        (foreign.envelope("x"), "another broker"),
    ] {
        let error = queue.enqueue(NewTask::new("x").on_dead(next)).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(problem), "{error}");
    }
    for next in [r#"{"queue": null, "payload": ""}"#, r#"{"queue": "q", "payload": "zz"}"#, r#""queue""#] {
        let sql =
            format!(r#"SELECT pgwake.enqueue_many('q', ARRAY['x'::bytea], ARRAY['{{"on_dead": {next}}}'::jsonb])"#);
        assert_eq!(db.client().batch_execute(&db.sql(&sql)).unwrap_err().code().unwrap().code(), "22023", "{next}");
    }
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_worker_reports_and_counts_a_last_lease_that_ran_out() {
    let db = Db::new();
    let task = || NewTask::new("x").max_attempts(1).job_name("resize").tenant("acme");
    let ids = [db.queue().enqueue(task()), db.keyed().enqueue("a", task())].map(|sent| sent.unwrap().id());
    drop((fetch(&db.queue()), fetch(&db.keyed())));
    db.expire_leases();
    let events = Arc::new(Mutex::new(Vec::new()));
    let hook = || {
        let events = events.clone();
        move |event: Event<'_>| {
            if let Event::Ended { id, job_name, tenant, attempt, ending, error, .. } = event {
                events.lock().push(format!("{id} {job_name:?} {tenant:?} {attempt} {ending:?} {error:?}"));
            }
        }
    };
    let plain = Worker::builder(&db.queue()).on_event(hook()).start(|_: &Task| Ok(())).unwrap();
    assert!(plain.wait_until_empty(LONG).unwrap());
    assert_eq!(plain.shutdown(LONG).unwrap().count(Ending::Dead), 1);
    let keyed = Worker::builder(&db.keyed()).on_event(hook()).start(|_: &Batch| Ok(())).unwrap();
    assert!(keyed.wait_until_empty(LONG).unwrap());
    assert_eq!(keyed.shutdown(LONG).unwrap().count(Ending::Dead), 1);
    assert_eq!(*events.lock(), ids.map(|id| format!(r#"{id} Some("resize") Some("acme") 1 Dead Some({LAPSED:?})"#)));
}

#[test]
fn a_last_lease_that_ran_out_is_logged_once_even_after_the_tasks_expiry() {
    alone(|_| {
        let db = Db::new();
        let (queue, task) = (db.queue().with_lease(NEVER), mortal(&db).job_name("resize").tenant("acme"));
        let ids = queue.enqueue_many([task.clone(), task.expires_in(NEVER)]).unwrap();
        drop((fetch(&queue), fetch(&queue)));
        db.move_clock("2 hours");
        assert!(is_empty(&queue));
        // A notification that is sent before the broker listens is lost, and the next round is 30 s away.
        await_listening(&db.broker);
        db.execute(&format!("NOTIFY {}, 'maintenance'", db.schema));
        eventually("both deaths are logged", || logged(log::Level::Error).len() == 2);
        let mut lines = logged(log::Level::Error);
        lines.sort();
        let line =
            |id| format!(r#"task {id} of queue "q" (job "resize", tenant "acme", attempt 1) is dead: {LAPSED:?}"#);
        assert_eq!(lines, [line(ids[0].id()), line(ids[1].id())]);
        assert_eq!([db.count("tasks WHERE state = 'dead'"), db.count("tasks WHERE queue = 'undo'")], [2, 2]);
    });
}

#[test]
fn a_worker_reports_and_counts_a_last_lease_that_ran_out_after_the_tasks_expiry() {
    let db = Db::new();
    let (restarted, task) = (db.builder().connect().unwrap(), mortal(&db).expires_in(NEVER).dedup_key("d"));
    let id = db.queue().enqueue(task).unwrap().id();
    db.execute("SELECT pgwake.claim('q', lease => '2 hours')");
    db.move_clock("2 hours");

    // Neither another queue's consumer nor a producer that needs the dedup key takes the death from the queue's worker.
    db.execute("SELECT pgwake.do_upkeep('{other}')");
    assert!(db.queue().enqueue(NewTask::new("new").dedup_key("d")).unwrap().is_new());
    let (sender, events) = crossbeam_channel::unbounded();
    let hook = move |event: Event<'_>| {
        if let Event::Ended { id, ending: Ending::Dead, error, .. } = event {
            sender.send((id, error.map(String::from))).unwrap();
        }
    };
    let worker = Worker::builder(&restarted.queue("q").unwrap()).on_event(hook).start(|_: &Task| Ok(())).unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap());
    let counts = worker.shutdown(LONG).unwrap();
    assert_eq!([Ending::Dead, Ending::Done].map(|ending| counts.count(ending)), [1, 1]);
    assert_eq!(Vec::from_iter(events.try_iter()), [(id, Some(LAPSED.into()))]);
    assert_eq!(fetch(&db.broker.queue("undo").unwrap()).dead_task(), Some(id));
}

#[test]
fn in_a_queue_without_consumers_a_lapsed_last_attempt_waits_like_any_ready_task_until_its_expiry() {
    let db = Db::new();
    let tasks = db.queue().enqueue_many([mortal(&db), mortal(&db).expires_in(NEVER)]).unwrap();
    db.execute("SELECT pgwake.claim('q', 2)");
    db.move_clock("2 hours");
    db.execute("SELECT pgwake.do_upkeep('{other}')");
    let states = tasks.iter().map(|sent| db.broker.task(sent.id()).unwrap().unwrap().state());
    assert_eq!(Vec::from_iter(states), [State::Ready, State::Dead]);
    assert_eq!(db.count("tasks WHERE queue = 'undo'"), 1);
}

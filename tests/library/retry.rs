//! What holds for a task that comes back, by a retry or a reschedule.

use pgwake::{ErrorKind, Limits, NewTask, Reschedule, Schedule, State, TaskId};

use crate::keyed::show;
use crate::support::NEVER;
use crate::support::db::{Db, fetch, is_empty};

#[track_caller]
fn assert_stays_dead(db: &Db, id: TaskId, reason: &str) {
    let error = db.broker.retry(id).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(reason), "{error}");
    assert_eq!(db.queue().retry_dead().unwrap(), 0);
    let task = db.broker.task(id).unwrap().unwrap();
    assert_eq!((task.state(), task.last_error()), (State::Dead, Some("no")));
}

#[test]
fn a_task_that_has_expired_stays_dead_with_its_error() {
    let db = Db::new();
    let id = db.queue().enqueue(NewTask::new("x").expires_in(NEVER)).unwrap().id();
    fetch(&db.queue()).fail_permanently("no").unwrap();
    for _ in 0..2 {
        db.move_clock("2 hours");
        db.execute("SELECT pgwake.do_upkeep('{q}')");
        assert_stays_dead(&db, id, "it has expired");
    }
}

#[test]
fn a_schedule_that_allows_one_task_at_a_time_counts_a_retried_one() {
    let db = Db::new();
    let schedule = Schedule::every(NEVER * 1000).skip_while_unfinished(true);
    db.broker.set_schedule("s", schedule, db.queue().envelope("tick")).unwrap();
    let run = || db.broker.run_schedule("s").unwrap().unwrap().is_new();
    assert!(run());
    let first = fetch(&db.queue());
    let id = first.id();
    first.fail_permanently("no").unwrap();
    assert!(run());
    assert_stays_dead(&db, id, "one task at a time");
    fetch(&db.queue()).ack().unwrap();
    assert!(db.broker.retry(id).unwrap() && !run());
}

#[test]
fn a_retried_task_waits_for_its_limit_and_a_retried_message_for_its_key() {
    let db = Db::new();
    let (queue, keyed) = (db.queue(), db.keyed().with_batch_count(1));
    queue.set_limits(Limits::new().tenant_concurrency(1)).unwrap();
    let task = || NewTask::new("x").tenant("acme");
    let dead = [queue.enqueue_many([task(), task()]), keyed.enqueue_many([("a", task()), ("a", task())])];
    fetch(&queue).fail_permanently("no").and(fetch(&keyed).fail_permanently("no")).unwrap();
    let (running, batch) = (fetch(&queue), fetch(&keyed));
    dead.into_iter().for_each(|sent| assert!(db.broker.retry(sent.unwrap()[0].id()).unwrap()));
    assert!(is_empty(&queue) && is_empty(&keyed));
    running.ack().and(batch.ack()).unwrap();
    assert!(!is_empty(&queue) && !is_empty(&keyed));
}

#[test]
fn retried_messages_keep_their_order_in_whatever_order_they_are_retried() {
    let db = Db::new();
    let sent = db.keyed().enqueue_many(["1", "2", "3", "4"].map(|payload| ("a", payload))).unwrap();
    (0..3).for_each(|_| _ = fetch(&db.keyed().with_batch_count(1)).fail_permanently("no").unwrap());
    [1, 2, 0].into_iter().for_each(|index| assert!(db.broker.retry(sent[index].id()).unwrap()));
    assert_eq!(show(&fetch(&db.keyed())), "a:1,2,3,4");
}

#[test]
fn the_old_holder_cannot_undo_the_reschedule_of_a_lapsed_task() {
    let db = Db::new();
    let ids = [db.queue().enqueue("x"), db.keyed().enqueue("a", "x")].map(|sent| sent.unwrap().id());
    let (task, batch) = (fetch(&db.queue()), fetch(&db.keyed()));
    db.expire_leases();
    ids.into_iter().for_each(|id| assert!(db.broker.reschedule(id, Reschedule::new().delay(NEVER)).unwrap()));
    assert_eq!(
        [task.extend(NEVER), batch.extend(NEVER)].map(|late| late.unwrap_err().kind()),
        [ErrorKind::LeaseLost; 2]
    );
    assert_eq!(db.count("tasks WHERE state = 'scheduled' AND due_at > now() + '59 min'"), 2);
}

#[test]
fn what_is_ready_keeps_its_place_when_it_is_rescheduled_to_now() {
    let db = Db::new();
    let ids = ["1", "2"].map(|payload| [db.queue().enqueue(payload), db.keyed().enqueue("a", payload)]);
    ids[0]
        .iter()
        .for_each(|sent| assert!(db.broker.reschedule(sent.as_ref().unwrap().id(), Reschedule::now()).unwrap()));
    assert_eq!((fetch(&db.queue()).payload(), &*show(&fetch(&db.keyed()))), (&b"1"[..], "a:1,2"));
}

#[test]
fn a_message_that_waits_behind_a_cancelled_batch_keeps_its_place_through_a_step_back_and_a_reschedule() {
    let db = Db::new();
    let keyed = db.keyed().with_lease(NEVER);
    let cancelled = keyed.enqueue("a", "0").unwrap().id();
    let _running = fetch(&keyed);
    db.broker.cancel(cancelled).unwrap();
    let sent = keyed.enqueue_many([("a", "1"), ("a", "2")]).unwrap();
    assert!(crate::support::db::is_empty(&keyed));
    db.move_clock("-10 minutes");
    assert!(db.broker.reschedule(sent[0].id(), Reschedule::now()).unwrap());
    db.move_clock("2 hours");
    assert_eq!(show(&fetch(&keyed)), "a:1,2");
}

#[test]
fn each_failure_writes_its_error_once() {
    let db = Db::new();
    let (queue, mut rng) = (db.queue(), fastrand::Rng::with_seed(1));
    queue.enqueue("x").unwrap();
    for _ in 0..10 {
        fetch(&queue).fail(String::from_iter((0..16 << 10).map(|_| rng.alphanumeric()))).unwrap();
    }
    // The sizes include dead rows, so they count every copy that was written. The dead task has one more of the last.
    let written: i64 = db.value(
        "SELECT sum(pg_relation_size(reltoastrelid))::bigint FROM pg_class
         WHERE oid IN ('pgwake.work'::regclass, 'pgwake.failure'::regclass, 'pgwake.finished'::regclass)",
    );
    assert!((10 << 14..15 << 14).contains(&written), "{written} bytes");
}

//! Tasks that must start by a time, or not at all.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use pgwake::{NewTask, Outcome, State, Task, TaskId, Worker};

use crate::support::db::{Db, fetch, is_empty};
use crate::support::{LONG, NEVER, eventually, ms};

fn expired(payload: &str) -> NewTask {
    NewTask::new(payload).expires_at(SystemTime::UNIX_EPOCH)
}

fn await_expiry(db: &Db, id: TaskId) {
    eventually("it is cancelled", || db.broker.task(id).unwrap().unwrap().state() == State::Cancelled);
    assert_eq!(db.broker.task(id).unwrap().unwrap().last_error(), Some("expired"));
}

#[test]
fn an_expired_task_never_starts_and_ends_as_cancelled() {
    let db = Db::new();
    let queue = db.queue();
    let id = queue.enqueue(expired("late").keep(NEVER).dedup_key("d")).unwrap().id();
    queue.enqueue(NewTask::new("live").expires_in(NEVER)).unwrap();
    assert_eq!(fetch(&queue).payload(), b"live");
    assert!(is_empty(&queue));
    assert_eq!(db.broker.wait(id, LONG).unwrap(), Some(Outcome::Cancelled));
    await_expiry(&db, id);
    assert!(queue.enqueue(NewTask::new("again").dedup_key("d")).unwrap().is_new());
}

#[test]
fn a_running_task_may_finish_after_its_expiry_but_is_not_retried() {
    let db = Db::new();
    let queue = db.queue();
    let ids = queue.enqueue_many(["acks", "fails", "lapses"].map(|name| NewTask::new(name).expires_in(NEVER))).unwrap();
    let [acks, fails, _lapses] = [0; 3].map(|_| fetch(&queue));
    db.execute("UPDATE pgwake.work SET start_by = now(); SELECT pgwake.do_upkeep('{q}')");
    assert_eq!(db.count("tasks WHERE state = 'running'"), 3);
    acks.ack().unwrap();
    fails.fail("no").unwrap();
    db.expire_leases();
    assert!(queue.fetch_blocking(ms(20)).unwrap().is_none());
    db.execute("SELECT pgwake.do_upkeep('{q}')");
    ids[1..].iter().for_each(|task| await_expiry(&db, task.id()));
    assert_eq!(db.count("attempts"), 2);
}

#[test]
fn an_expired_message_is_skipped_and_frees_its_key() {
    let db = Db::new();
    let queue = db.keyed();
    let late = queue.enqueue("a", expired("late")).unwrap().id();
    queue.enqueue("a", "live").unwrap();
    let batch = fetch(&queue);
    assert_eq!(Vec::from_iter(batch.messages().iter().map(|message| message.payload())), [b"live"]);
    batch.ack().unwrap();
    await_expiry(&db, late);

    // A message that waits for its retry holds up its key only until it expires.
    let waiting = queue.enqueue("b", NewTask::new("waits").expires_in(NEVER)).unwrap().id();
    fetch(&queue.clone().with_retry_backoff(pgwake::Backoff::fixed(NEVER))).fail("no").unwrap();
    queue.enqueue("b", "next").unwrap();
    assert!(is_empty(&queue));
    db.execute("UPDATE pgwake.work SET start_by = now() WHERE start_by IS NOT NULL; SELECT pgwake.do_upkeep('{k}')");
    assert_eq!(fetch(&queue).messages()[0].payload(), b"next");
    await_expiry(&db, waiting);
}

#[test]
fn a_task_that_could_expire_in_a_buffer_is_not_prefetched() {
    let db = Db::new();
    db.queue().enqueue_many([NewTask::new("now"), NewTask::new("soon").expires_in(LONG)]).unwrap();
    let claim = "SELECT cardinality(ids) FROM pgwake.poll('q', false, 1, 9, 99, 'any', 7, 60, NULL, 9, 9, false, NULL, NULL, NULL)";
    assert_eq!(db.value::<i32>(claim), 1);
}

#[test]
fn a_task_that_expires_while_its_bulk_fills_never_starts() {
    let db = Db::new();
    let (queue, (ran, runs)) = (db.queue(), pgwake::crossbeam_channel::unbounded());
    let bulk = pgwake::BulkHandler::new(2, 100 * LONG, move |tasks: &[Task], _| {
        Ok(tasks.iter().try_for_each(|task| ran.send(task.payload().to_vec()))?)
    });
    let worker = Worker::pool().threads(1).queue(&queue, bulk).start().unwrap();
    queue.enqueue(NewTask::new("brief").expires_in(crate::support::ms(3000))).unwrap();
    crate::support::eventually("it is in the buffer", || worker.snapshot().prefetched() == 1);
    crate::support::eventually("it has expired", || db.count("work WHERE start_by > now()") == 0);
    queue.enqueue("live").unwrap();
    assert_eq!(runs.recv_timeout(LONG).unwrap(), b"live");
}

#[test]
fn a_worker_runs_until_empty_past_expired_tasks() {
    let db = Db::new();
    db.queue().enqueue_many((0..2500).map(|_| expired("late")).chain([NewTask::new("live")])).unwrap();
    let ran = Arc::new(Mutex::new(Vec::new()));
    let handler = {
        let ran = ran.clone();
        move |task: &Task| {
            ran.lock().push(task.payload().to_vec());
            Ok(())
        }
    };
    Worker::builder(&db.queue()).run_until_empty(handler).unwrap();
    assert_eq!(*ran.lock(), [b"live"]);
    assert_eq!(db.count("tasks WHERE state = 'cancelled' AND last_error = 'expired'"), 2500);
}

#[test]
fn sql_sets_the_expiry_either_way() {
    let db = Db::new();
    db.execute(
        "SELECT pgwake.enqueue('q', 'x', expires_in => '1h'), pgwake.enqueue('q', 'x', expires_at => now() + '1h')",
    );
    assert_eq!(db.count("tasks WHERE expires_at BETWEEN now() + '59 min' AND now() + '61 min'"), 2);
}

#[test]
fn upkeep_comes_back_soon_for_an_expired_task_that_was_locked() {
    let db = Db::new();
    db.queue().enqueue(expired("late")).unwrap();
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    db.execute_in(&mut transaction, "SELECT FROM pgwake.work FOR UPDATE");
    assert!(db.value::<bool>("SELECT (needed_in <= 1) IS TRUE FROM pgwake.do_upkeep('{q}')"));
}

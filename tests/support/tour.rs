//! A pass through all that a broker does, to be repeated on each sort of connection and database.

use std::time::{Duration, SystemTime};

use pgwake::{Backoff, Broker, Failed, NewTask, Outcome, Schedule, State, Task, Worker};

use super::db::{fetch, is_empty};
use super::{LONG, NEVER, ms};

/// Needs a migrated schema, and a broker that listens or polls quickly.
pub fn tour(broker: &Broker) {
    assert!(broker.health().unwrap().schema_problem().is_none());
    let queue = broker.queue("tour").unwrap().with_retry_backoff(Backoff::fixed(ms(1)));
    let keyed = broker.keyed_queue("tour keyed").unwrap();

    let sent = queue.enqueue(NewTask::new("a").dedup_key("a").keep(NEVER).max_attempts(2)).unwrap();
    assert!(!queue.enqueue(NewTask::new("a").dedup_key("a")).unwrap().is_new());
    assert_eq!(queue.describe().unwrap().backlog(), 1);
    assert_eq!(fetch(&queue).fail("once").unwrap(), Failed::Retry);
    fetch(&queue).release(Duration::ZERO).unwrap();
    assert_eq!(fetch(&queue).fail("twice").unwrap(), Failed::Dead);
    assert_eq!(queue.list(State::Dead, 10, None).unwrap().tasks().len(), 1);
    assert_eq!(queue.retry_dead().unwrap(), 1);

    queue.pause().unwrap();
    assert!(is_empty(&queue));
    queue.resume().unwrap();
    let task = fetch(&queue);
    task.extend(NEVER).unwrap();
    task.set_result("result").unwrap();
    task.ack_with([keyed.envelope("key", "b")]).unwrap();
    assert_eq!(broker.wait(sent.id(), LONG).unwrap(), Some(Outcome::Done(b"result".into())));

    let (batch, mut client) = (fetch(&keyed), broker.open_client().unwrap());
    let mut transaction = client.transaction().unwrap();
    batch.ack_in(&mut transaction).unwrap();
    let at = SystemTime::UNIX_EPOCH + Duration::from_secs(4_000_000_000);
    let later = queue.enqueue_in(&mut transaction, NewTask::new("c").run_at(at)).unwrap().id();
    transaction.commit().unwrap();
    assert_eq!(broker.task(later).unwrap().unwrap().due_at(), Some(at));
    assert!(broker.cancel(later).unwrap());
    assert_eq!(queue.purge(State::Cancelled).unwrap(), 1);

    queue.enqueue_many(["d"; 200]).unwrap();
    let last = Worker::builder(&queue).threads(4).start(|_: &Task| Ok(())).unwrap();
    assert!(last.wait_until_empty(LONG).unwrap());
    assert_eq!(last.shutdown(LONG).unwrap().count(pgwake::Ending::Done), 200);

    let group = pgwake::NewGroup::new().members([queue.envelope("member")]).follower(queue.envelope("follower"));
    let group = broker.enqueue_group(group).unwrap();
    fetch(&queue).ack().unwrap();
    assert!(group.wait(LONG).unwrap().unwrap().has_succeeded());
    fetch(&queue).ack().unwrap();

    let promise = queue.enqueue("flow").unwrap().id().to_string();
    let task = fetch(&queue);
    task.step_bytes("run", |_| anyhow::Ok(b"first".into())).unwrap();
    task.step_wait_bytes("wait", &promise, NEVER).unwrap_err();
    task.release(Duration::ZERO).unwrap();
    assert!(broker.resolve(&promise, "resolved").unwrap());
    let task = fetch(&queue);
    assert_eq!(task.step_bytes("run", |_| anyhow::Ok(b"second".into())).unwrap(), b"first");
    task.ack().unwrap();

    let ticks = queue.clone();
    let _periodic = broker.schedule("tour", Schedule::every(ms(200)), move |_| Ok(ticks.envelope("tick"))).unwrap();
    assert_eq!(fetch(&queue).payload(), b"tick");
    assert!(broker.queues().unwrap().iter().any(|info| info.name() == "tour"));
}

//! Changing a waiting task's time or priority.

use pgwake::{Backoff, ErrorKind, NewTask, OnDuplicate, Reschedule};

use crate::support::NEVER;
use crate::support::db::{Db, fetch, is_empty, sleeper};

#[test]
fn running_a_task_now_keeps_its_id_and_wakes_a_waiter() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let task = db.queue().enqueue(NewTask::new("x").delay(NEVER)).unwrap().id();
    let message = db.keyed().enqueue("a", NewTask::new("x").delay(NEVER)).unwrap().id();
    let plain = sleeper(&proxy, &broker.queue("q").unwrap());
    let keyed = sleeper(&proxy, &broker.keyed_queue("k").unwrap());
    assert!([task, message].into_iter().all(|id| db.broker.reschedule(id, Reschedule::now()).unwrap()));
    assert_eq!((plain.join().unwrap().id(), keyed.join().unwrap().messages()[0].id()), (task, message));
}

#[test]
fn a_task_can_be_put_off_or_given_another_priority() {
    let db = Db::new();
    let queue = db.queue();
    let ids = queue.enqueue_many(["put off", "second", "promoted"]).unwrap();
    assert!(db.broker.reschedule(ids[0].id(), Reschedule::new().delay(NEVER)).unwrap());
    assert!(db.broker.reschedule(ids[2].id(), Reschedule::new().priority(5)).unwrap());
    assert_eq!([0; 2].map(|_| fetch(&queue).id()), [ids[2].id(), ids[1].id()]);
    assert!(is_empty(&queue));
}

#[test]
fn a_messages_retry_can_be_brought_forward_and_it_stays_first_in_its_key() {
    let db = Db::new();
    let queue = db.keyed().with_retry_backoff(Backoff::fixed(NEVER));
    let first = queue.enqueue("a", "first").unwrap().id();
    fetch(&queue).fail("no").unwrap();
    queue.enqueue("a", "second").unwrap();
    assert!(is_empty(&queue));
    assert!(db.broker.reschedule(first, Reschedule::now()).unwrap());
    assert_eq!(fetch(&queue).messages()[0].id(), first);
}

#[test]
fn only_a_waiting_task_changes() {
    let db = Db::new();
    let edit = || NewTask::new("x").dedup_key("d").on_duplicate(OnDuplicate::Replace);
    let task = db.queue().enqueue(edit()).unwrap().id();
    let message = db.keyed().enqueue("a", "x").unwrap().id();
    let _running = (fetch(&db.queue()), fetch(&db.keyed()));
    assert!([task, message, 999.into()].into_iter().all(|id| !db.broker.reschedule(id, Reschedule::now()).unwrap()));
    assert_eq!(db.broker.reschedule(task, Reschedule::new()).unwrap_err().kind(), ErrorKind::InvalidInput);

    let successor = db.queue().enqueue(edit()).unwrap().id();
    assert!(db.broker.reschedule(successor, Reschedule::now()).unwrap());
    assert!(is_empty(&db.queue()), "a successor still waits for the running task");
}

#[test]
fn an_ack_that_cannot_see_a_messages_new_time_fails_to_serialize() {
    let db = Db::new();
    let queue = db.keyed();
    queue.enqueue("a", "now").unwrap();
    let later = queue.enqueue("a", NewTask::new("later").delay(NEVER)).unwrap().id();
    let batch = fetch(&queue);
    let mut client = db.client();
    client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
    assert!(db.broker.reschedule(later, Reschedule::now()).unwrap());
    assert_eq!(batch.ack_in(&mut client).unwrap_err().sqlstate(), Some("40001"));
}

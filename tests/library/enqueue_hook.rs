//! The hook that adds headers to whatever a broker enqueues.

use pgwake::{ErrorKind, NewGroup, NewTask, Schedule};

use crate::support::NEVER;
use crate::support::db::{Db, fetch};

#[test]
fn every_way_to_enqueue_gets_the_headers_of_the_calling_thread() {
    let (db, caller) = (Db::new(), std::thread::current().id());
    let trace = move |task: &pgwake::Envelope| {
        (std::thread::current().id() == caller).then(|| ("trace", task.queue().to_owned()))
    };
    let broker = db.builder().on_enqueue(trace).on_enqueue(|_| [("trace", "late"), ("app", "shop")]).connect().unwrap();
    let (queue, keyed, mut client) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap(), db.client());
    queue.enqueue_many(["a", "b"]).unwrap();
    let task = fetch(&queue);
    assert_eq!(Vec::from_iter(task.headers()), [("app", "shop"), ("trace", "q")]);
    task.ack_with([keyed.envelope("key", "follow-up")]).unwrap();
    keyed.enqueue_in(&mut client, "key", "in a transaction").unwrap();
    broker
        .enqueue_group(NewGroup::new().members([queue.envelope("member")]).follower(queue.envelope("follower")))
        .unwrap();
    let other = queue.envelope("through another driver").statement().unwrap();
    client.query_one(&other.sql, &[&other.queue, &other.payload, &other.options]).unwrap();
    assert_eq!([db.count("tasks"), db.count("tasks WHERE headers ->> 'trace' = queue AND headers ? 'app'")], [6, 6]);
}

#[test]
fn a_tasks_own_header_wins_and_a_stored_schedule_keeps_only_those() {
    let db = Db::new();
    let broker = db.builder().on_enqueue(|_| [("trace", "hook"), ("app", "hook")]).connect().unwrap();
    let envelope = broker.queue("q").unwrap().envelope(NewTask::new("x").header("app", "own"));
    assert_eq!(Vec::from_iter(envelope.headers()), [("app", "own"), ("trace", "hook")]);
    broker.set_schedule("hourly", Schedule::every(NEVER), envelope).unwrap();
    broker.run_schedule("hourly").unwrap();
    assert_eq!(db.count("tasks WHERE headers ->> 'app' = 'own' AND NOT headers ? 'trace'"), 1);
}

#[test]
fn a_bad_header_is_refused_like_one_of_the_tasks_own() {
    let db = Db::new();
    let queue = db.builder().on_enqueue(|_| Some(("trace", "\0"))).connect().unwrap().queue("q").unwrap();
    assert_eq!(queue.enqueue("x").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(queue.envelope("x").statement().unwrap_err().kind(), ErrorKind::InvalidInput);
}

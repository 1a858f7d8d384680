//! Settling that must not report a false success or a false loss.

use std::time::Duration;

use pgwake::{BulkHandler, Ending, ErrorKind, Task, Worker, with_causes};

use crate::support::db::{Db, fetch};
use crate::support::{LONG, NEVER, eventually};

#[test]
fn a_stale_release_or_failure_is_refused_after_an_external_ack_was_begun() {
    let db = Db::new();
    let endings: [fn(Task) -> pgwake::Result<()>; 3] = [
        |task| task.release(Duration::ZERO),
        |task| task.fail("no").map(drop),
        |task| task.fail_permanently("no").map(drop),
    ];
    for end in endings {
        db.queue().enqueue("x").unwrap();
        let stale = fetch(&db.queue());
        stale.begin_external_ack().unwrap();
        db.expire_leases();
        let current = fetch(&db.queue());
        assert_eq!(end(stale).unwrap_err().kind(), ErrorKind::LeaseLost);
        current.ack().unwrap();
    }
}

#[test]
fn a_follow_up_from_another_broker_is_refused_at_once() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let (task, other) = (fetch(&db.queue()), db.builder().connect_lazy().unwrap());
    let error = task.follow_up(other.queue("q").unwrap().envelope("next")).unwrap_err();
    assert!(error.to_string().contains("another broker"), "{error}");
    task.ack().unwrap();
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_failure_stores_the_causes_or_says_how_to() {
    let db = Db::new();
    let error = db.client().batch_execute("SELECT 1 / 0").unwrap_err();
    let stored = |why: &dyn std::fmt::Display| {
        let id = db.queue().enqueue("x").unwrap().id();
        fetch(&db.queue()).fail_permanently(why).unwrap();
        db.broker.task(id).unwrap().unwrap().last_error().unwrap().to_owned()
    };
    assert_eq!(stored(&with_causes(&error)), "db error: ERROR: division by zero");
    assert!(stored(&error).contains("with_causes"));
}

#[test]
fn an_ack_that_the_server_refuses_holds_up_no_other() {
    let db = Db::new();
    db.execute(
        "CREATE FUNCTION pgwake.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE check_violation; END $$;
         CREATE TRIGGER refuse BEFORE DELETE ON pgwake.work FOR EACH ROW WHEN (OLD.payload = 'refused')
         EXECUTE FUNCTION pgwake.refuse()",
    );
    let queue = db.queue().with_lease(NEVER);
    queue.enqueue_many((0..20).map(|n| if n == 7 { "refused" } else { "fine" })).unwrap();
    // The acks of one bulk are sent in one statement.
    let handler = BulkHandler::new(20, NEVER, |_: &[Task], _| Ok(()));
    let worker = Worker::pool().queue(&queue, handler).start().unwrap();
    eventually("its neighbours are acked", || worker.snapshot().count(Ending::Done) == 19);
    queue.enqueue_many(["later"; 20]).unwrap();
    eventually("later tasks are acked", || worker.snapshot().count(Ending::Done) == 39);
    assert_eq!(worker.snapshot().unsettled(), 1);

    db.execute(
        "CREATE OR REPLACE FUNCTION pgwake.refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END'",
    );
    assert!(worker.wait_until_empty(LONG).unwrap());
    assert_eq!(worker.snapshot().count(Ending::Done), 40);
}

#[test]
fn ack_transaction_takes_a_client_behind_a_guard() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let client = std::sync::Mutex::new(db.client());
    let acked: anyhow::Result<u64> = fetch(&db.queue())
        .ack_transaction(&mut client.lock().unwrap(), |transaction| Ok(transaction.execute("SELECT", &[])?));
    assert_eq!((acked.unwrap(), db.count("tasks")), (1, 0));
}

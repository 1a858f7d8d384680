//! Results, cancellation and pauses, with their races forced.

use std::thread;
use std::time::Duration;

use pgwake::{ErrorKind, NewTask, Outcome, Stop, Task, Worker};

use crate::keyed::show;
use crate::support::db::{Db, await_listening, fetch, is_empty, sleeper};
use crate::support::proxy::Fault;
use crate::support::{LONG, NEVER, eventually, ms};

fn kept(payload: &str) -> NewTask {
    NewTask::new(payload).keep(NEVER)
}

#[test]
fn a_waiter_is_woken_with_each_outcome_and_gets_it_again_after_the_fact() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    type End = fn(&Db, Task);
    let endings: [(End, Outcome); 3] = [
        (|_, task| task.set_result("reply").and(task.ack()).unwrap(), Outcome::Done(b"reply".into())),
        (|_, task| _ = task.fail_permanently("why").unwrap(), Outcome::Dead("why".into())),
        (|db, task| assert!(db.broker.cancel(task.id()).unwrap()), Outcome::Cancelled),
    ];
    for (end, outcome) in endings {
        let id = db.queue().enqueue(kept("request")).unwrap().id();
        assert_eq!(broker.wait(id, ms(1)).unwrap(), None);
        // The task ends after the waiter has polled, and before it has the answer.
        proxy.trap(".outcome(", Fault::StallReply);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| broker.wait(id, NEVER).unwrap());
            eventually("it has polled", || proxy.traps_sprung());
            proxy.await_quiet();
            end(&db, fetch(&db.queue()));
            proxy.resume();
            eventually("it wakes", || waiter.is_finished());
            assert_eq!(waiter.join().unwrap().as_ref(), Some(&outcome));
        });
        assert_eq!(db.broker.wait(id, Duration::ZERO).unwrap(), Some(outcome));
    }
}

#[test]
fn a_worker_answers_a_keyed_request() {
    let db = Db::new();
    let _worker = Worker::builder(&db.keyed()).start(|batch| Ok(batch.set_result(batch.key())?)).unwrap();
    let id = db.keyed().enqueue("key", kept("x")).unwrap().id();
    assert_eq!(db.broker.wait(id, LONG).unwrap(), Some(Outcome::Done(b"key".into())));
}

#[test]
fn waiting_for_an_outcome_that_is_not_kept_is_refused_before_and_after_the_task_ends() {
    let db = Db::new();
    let is_refused = |id| {
        let waited = db.broker.wait(id, NEVER);
        waited.is_err_and(|error| error.kind() == ErrorKind::InvalidInput && error.to_string().contains("keep"))
    };
    assert!(is_refused(404.into()));
    let brief = db.queue().enqueue(NewTask::new("x").keep(ms(1))).unwrap().id();
    fetch(&db.queue()).ack().unwrap();
    eventually("it expires", || is_refused(brief));
    let unkept = db.queue().enqueue("x").unwrap().id();
    assert!(is_refused(unkept));
    fetch(&db.queue()).ack().unwrap();
    assert!(is_refused(unkept));
}

#[test]
fn a_cancelled_task_or_timer_never_runs_and_frees_what_it_had() {
    let db = Db::new();
    let task = || NewTask::new("x").dedup_key("d");
    let ids = [db.queue().enqueue(task()).unwrap().id(), db.keyed().enqueue("a", task().delay(NEVER)).unwrap().id()];
    assert_eq!(ids.map(|id| db.broker.cancel(id).unwrap()), [true; 2]);
    assert_eq!(ids.map(|id| db.broker.cancel(id).unwrap()), [false; 2]);
    assert_eq!(["work", "dedup", "tasks WHERE state = 'cancelled'"].map(|rows| db.count(rows)), [0, 0, 2]);
}

#[test]
fn a_running_handler_is_asked_to_stop_with_or_without_a_listener() {
    for listen in [true, false] {
        let db = Db::new();
        let broker = db.builder().listen(listen).connect().unwrap();
        if listen {
            await_listening(&broker);
        }
        let queue = broker.queue("q").unwrap().with_lease(NEVER).with_renewal(true);
        let id = queue.enqueue("x").unwrap().id();
        let task = fetch(&queue);
        assert_eq!(task.sleep(ms(700)), Ok(()));
        assert!(db.broker.cancel(id).unwrap());
        assert_eq!(task.sleep(LONG), Err(Stop::LeaseLost));
        assert_eq!(task.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    }
}

#[test]
fn cancelling_one_message_of_a_batch_refunds_the_others_once_the_holder_lets_go() {
    let db = Db::new();
    let queue = db.keyed().with_lease(NEVER).with_renewal(true);
    let sent = queue.enqueue_many([("a", "1"), ("a", "2"), ("a", "3")]).unwrap();
    let batch = fetch(&queue);
    assert!(db.broker.cancel(sent[1].id()).unwrap());
    assert_eq!(batch.sleep(LONG), Err(Stop::LeaseLost));
    assert!(is_empty(&queue), "the key still has its holder");
    assert_eq!(batch.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    let again = fetch(&queue);
    assert_eq!((show(&again).as_str(), again.attempt()), ("a:1,3", 1));
}

#[test]
fn a_hand_off_cancels_a_timer_or_rolls_back_with_it() {
    let db = Db::new();
    let (queue, mut client) = (db.keyed(), db.client());
    let timer = queue.enqueue("a", NewTask::new("timeout").delay(NEVER)).unwrap().id();
    queue.enqueue("a", "paid").unwrap();
    let batch = fetch(&queue);
    for (end, rows) in [("ROLLBACK", 2), ("COMMIT", 0)] {
        client.batch_execute("BEGIN").unwrap();
        batch.ack_in(&mut client).unwrap();
        assert!(db.broker.cancel_in(&mut client, timer).unwrap());
        client.batch_execute(end).unwrap();
        assert_eq!(db.count("work"), rows);
    }
    assert_eq!(db.count("key_lease"), 0);
}

#[test]
fn an_uncommitted_cancel_keeps_claims_away_and_its_end_decides() {
    for end in ["COMMIT", "ROLLBACK"] {
        let db = Db::new();
        let (plain, keyed, mut client) = (db.queue(), db.keyed(), db.client());
        let ids = [plain.enqueue("x").unwrap().id(), keyed.enqueue("a", "x").unwrap().id()];
        client.batch_execute("BEGIN").unwrap();
        assert_eq!(ids.map(|id| db.broker.cancel_in(&mut client, id).unwrap()), [true; 2]);
        assert!(is_empty(&plain) && is_empty(&keyed));
        client.batch_execute(end).unwrap();
        assert_eq!([is_empty(&plain), is_empty(&keyed)], [end == "COMMIT"; 2]);
    }
}

#[test]
fn of_a_cancel_and_a_settlement_the_first_to_lock_wins() {
    let db = Db::new();
    let (queue, mut first, mut second) = (db.queue(), db.client(), db.client());
    let (proxy, broker) = db.behind_proxy();

    // The ack is first, so the cancel finds nothing.
    let id = queue.enqueue("x").unwrap().id();
    first.batch_execute("BEGIN").unwrap();
    fetch(&queue).ack_in(&mut first).unwrap();
    thread::scope(|scope| {
        let cancels = [scope.spawn(|| db.broker.cancel_in(&mut second, id)), scope.spawn(|| broker.cancel(id))];
        db.await_blocked_by(&mut first);
        eventually("it has tried", || proxy.count(".try_cancel(") > 1);
        first.batch_execute("COMMIT").unwrap();
        assert_eq!(cancels.map(|cancel| cancel.join().unwrap().unwrap()), [false; 2]);
    });

    // The cancel is first, so neither an ack nor a retry goes through.
    let settlements: [fn(Task) -> pgwake::Result<()>; 2] = [Task::ack, |task| task.fail("again").map(drop)];
    for settle in settlements {
        let id = queue.enqueue("x").unwrap().id();
        let task = fetch(&broker.queue("q").unwrap());
        first.batch_execute("BEGIN").unwrap();
        assert!(db.broker.cancel_in(&mut first, id).unwrap());
        proxy.record();
        let settling = thread::spawn(move || settle(task));
        eventually("it has tried", || proxy.count(".settle_many(") > 1);
        first.batch_execute("COMMIT").unwrap();
        assert_eq!(settling.join().unwrap().unwrap_err().kind(), ErrorKind::LeaseLost);
    }
    assert_eq!((db.count("tasks"), db.count("tasks WHERE state = 'cancelled'")), (2, 2));
}

#[test]
fn an_ack_or_a_claim_that_races_a_renewal_leaves_one_truth() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let mut client = db.client();
    let renew = |task: &Task| {
        let held = format!("FROM pgwake.work WHERE id = {}", task.id());
        format!("BEGIN; SELECT pgwake.renew_leases(ARRAY[id], ARRAY[token], '{{3600}}') {held}")
    };
    db.queue().enqueue("x").unwrap();
    let task = fetch(&broker.queue("q").unwrap());
    db.expire_leases();
    db.execute_in(&mut client, &renew(&task));
    assert!(is_empty(&db.queue()), "the renewal was first");
    let acking = thread::spawn(|| task.ack());
    eventually("it has tried", || proxy.count(".settle_many(") > 0);
    client.batch_execute("COMMIT").unwrap();
    acking.join().unwrap().unwrap();
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_pause_stops_claims_everywhere_and_nothing_else() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = db.keyed();
    queue.enqueue("a", "running").unwrap();
    let running = fetch(&queue);
    queue.pause().unwrap();
    queue.enqueue("b", "waiting").unwrap();
    running.ack().unwrap();
    let waiter = sleeper(&proxy, &broker.keyed_queue("k").unwrap());
    assert!(is_empty(&queue) && queue.info().unwrap().is_paused());
    queue.resume().unwrap();
    assert_eq!(show(&waiter.join().unwrap()), "b:waiting");
    assert_eq!(db.count("queue"), 0);
}

#[test]
fn a_pause_returns_only_after_the_claims_in_flight() {
    let db = Db::new();
    let (queue, mut client) = (db.queue(), db.client());
    queue.enqueue_many(["x"; 2]).unwrap();
    db.execute_in(
        &mut client,
        "BEGIN; SELECT pgwake.poll('q', false, 1, 0, 0, 'any', 7, 60, NULL, 9, 9, false, NULL, NULL, NULL)",
    );
    thread::scope(|scope| {
        let pausing = scope.spawn(|| queue.pause().unwrap());
        db.await_blocked_by(&mut client);
        assert!(!pausing.is_finished());
        client.batch_execute("COMMIT").unwrap();
    });
    assert!(is_empty(&queue));
}

#[cfg(feature = "json")]
#[test]
fn a_json_payload_that_does_not_parse_is_retried_and_says_why() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Email {
        to: String,
    }
    let db = Db::new();
    db.queue()
        .enqueue_many([NewTask::json(&Email { to: "ann".into() }).unwrap(), NewTask::new("{}").max_attempts(2)])
        .unwrap();
    Worker::builder(&db.queue())
        .run_until_empty(|task: &Task| if task.json::<Email>()?.to == "ann" { Ok(()) } else { Err("garbled".into()) })
        .unwrap();
    assert_eq!(
        (db.count("tasks"), db.count("tasks WHERE attempt = 2 AND last_error LIKE '%missing field `to`%'")),
        (1, 1)
    );
}

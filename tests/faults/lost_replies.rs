//! The link breaks just before or just after a commit.

use std::thread;
use std::time::Duration;

use pgwake::{Backoff, Broker, Claim, Ending, ErrorKind, Failed, Kind, NewTask, Queue, State, Worker};

use crate::support::db::{Db, fetch};
use crate::support::proxy::{Fault, Proxy};
use crate::support::{LONG, NEVER, eventually, ms};

struct Case {
    db: Db<'static>,
    proxy: Proxy,
    broker: Broker,
    fault: Fault,
}

impl Case {
    fn new(fault: Fault) -> Self {
        let db = Db::new();
        let proxy = Proxy::start(db.server.port());
        let broker = db.builder_at(&proxy.url()).connect().unwrap();
        Self { db, proxy, broker, fault }
    }

    /// Makes `call` meet the fault at the statement that contains `text`.
    fn breaking<T>(&self, text: &str, call: impl FnOnce() -> T) -> T {
        self.proxy.trap(text, self.fault);
        let value = call();
        assert!(self.proxy.traps_sprung(), "no statement had {text}");
        value
    }

    /// Makes `end` meet the fault. It fetches first, since a slow claim is given back with the same statement.
    fn settling<K: Kind, T>(&self, queue: &Queue<K>, end: impl FnOnce(Claim<K>) -> T) -> T {
        let claim = fetch(queue);
        self.breaking(".settle_many(", || end(claim))
    }
}

/// Runs a generic check with both faults on both kinds of queue. It is given a way to enqueue there.
macro_rules! everywhere {
    ($check:ident) => {
        for fault in [Fault::LoseRequest, Fault::LoseReply] {
            let case = Case::new(fault);
            let (queue, keyed) = (case.broker.queue("q").unwrap(), case.broker.keyed_queue("k").unwrap());
            $check(&case, &queue, &|task| queue.enqueue(task));
            case.db.execute("DELETE FROM pgwake.work; DELETE FROM pgwake.finished");
            $check(&case, &keyed, &|task| keyed.enqueue("key", task));
        }
    };
}

type Enqueue<'a> = &'a dyn Fn(NewTask) -> pgwake::Result<pgwake::Enqueued>;

#[test]
fn an_ack_is_retried() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        for task in [NewTask::new("a"), NewTask::new("kept").keep(NEVER)] {
            enqueue(task).unwrap();
            case.settling(queue, Claim::ack).unwrap();
        }
        assert_eq!((case.db.count("tasks"), case.db.count("tasks WHERE state = 'done'")), (1, 1));
    }
    everywhere!(check);
}

#[test]
fn a_failure_or_release_is_retried_and_counts_once() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        let queue = &queue.clone().with_retry_backoff(Backoff::fixed(ms(1)));
        enqueue(NewTask::new("a").max_attempts(2)).unwrap();
        case.settling(queue, |claim| claim.release(Duration::ZERO)).unwrap();
        assert_eq!(case.settling(queue, |claim| claim.fail("first")).unwrap(), Failed::Retry);
        assert_eq!(case.settling(queue, |claim| claim.fail("second")).unwrap(), Failed::Dead);
        assert_eq!(case.db.count("tasks WHERE state = 'dead' AND attempt = 2 AND last_error = 'second'"), 1);
    }
    everywhere!(check);
}

#[test]
fn a_hand_off_is_retried_and_enqueues_once() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        enqueue(NewTask::new("a")).unwrap();
        let next = case.broker.queue("next").unwrap().envelope("b");
        case.breaking(".ack_claim(", || fetch(queue).ack_with([next])).unwrap();
        assert_eq!((case.db.count("tasks"), case.db.count("tasks WHERE queue = 'next'")), (1, 1));
    }
    everywhere!(check);
}

#[test]
fn a_workers_ack_is_retried() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        enqueue(NewTask::new("a")).unwrap();
        let worker = case.breaking(".settle_many(", || {
            let worker = Worker::builder(queue).start(|_: &Claim<K>| Ok(())).unwrap();
            assert!(worker.wait_until_empty(LONG).unwrap());
            worker
        });
        let last = worker.shutdown(LONG).unwrap();
        assert_eq!((last.count(Ending::Done), last.count(Ending::Lost)), (1, 0));
    }
    everywhere!(check);
}

#[test]
fn an_enqueue_says_that_its_outcome_is_unknown_and_a_dedup_key_settles_it() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        let committed = case.fault == Fault::LoseReply;
        let once = NewTask::new("once").dedup_key(queue.name()).dedup_window(NEVER);
        for task in [NewTask::new("a"), once.clone()] {
            let error = case.breaking(".enqueue_", || enqueue(task)).unwrap_err();
            assert_eq!((error.kind(), error.is_transient()), (ErrorKind::OutcomeUnknown, false));
        }
        assert_eq!(case.db.count("tasks"), 2 * i64::from(committed));
        assert_eq!(enqueue(once).unwrap().is_new(), !committed);
        assert_eq!(case.db.count("tasks WHERE payload = 'once'"), 1);
    }
    everywhere!(check);
}

#[test]
fn a_claim_whose_reply_is_lost_comes_again_with_its_lease() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        enqueue(NewTask::new("a")).unwrap();
        let claim = case.breaking(".poll(", || fetch(&queue.clone().with_lease(ms(300))));
        assert_eq!(claim.attempt(), 1 + u32::from(case.fault == Fault::LoseReply));
        claim.ack().unwrap();
    }
    everywhere!(check);
}

#[test]
fn a_purge_is_finished_and_counts_exactly() {
    fn check<K: Kind>(case: &Case, queue: &Queue<K>, enqueue: Enqueue<'_>) {
        enqueue(NewTask::new("a")).unwrap();
        let count = case.breaking(".repair_tasks(", || queue.purge(State::Ready)).unwrap();
        assert_eq!((count, case.db.count("tasks")), (1, 0));
    }
    everywhere!(check);
}

/// Where the database's defaults need an explicit transaction, only its COMMIT is in doubt.
#[test]
fn an_enqueue_that_broke_before_its_commit_is_retried() {
    let Case { db, proxy, .. } = Case::new(Fault::LoseReply);
    let url = format!("{}?options=-c%20synchronous_commit%3Doff", proxy.url());
    // A listener's probe has a COMMIT too, which could spring the trap.
    let queue = db.builder_at(&url).listen(false).connect().unwrap().queue("q").unwrap();
    proxy.trap(".enqueue_", Fault::LoseReply);
    queue.enqueue("a").unwrap();
    assert_eq!((proxy.traps_sprung(), db.count("tasks")), (true, 1));
    proxy.trap("COMMIT\0", Fault::LoseReply);
    assert_eq!(queue.enqueue("b").unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(db.count("tasks"), 2);
}

#[test]
fn a_retried_ack_does_not_take_anothers_progress_for_its_own() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let broker = db.builder_at(&proxy.url()).listen(false).max_connections(1).connect().unwrap();
    db.keyed().enqueue_many([("key", "a"), ("key", "b")]).unwrap();
    proxy.record();
    let batch = fetch(&broker.keyed_queue("k").unwrap());
    assert_eq!(batch.messages().len(), 2);
    // The first round of upkeep would otherwise be what stalls on the only connection.
    eventually("upkeep has run", || proxy.count(".do_upkeep(") > 0);
    proxy.await_quiet();
    proxy.stall();
    let acker = thread::spawn(|| batch.ack());
    eventually("the ack is sent", || proxy.count(".settle_many(") > 0);
    proxy.refuse();

    db.expire_leases();
    let first = fetch(&db.keyed());
    assert_eq!(first.messages().len(), 1);
    first.ack().unwrap();
    proxy.resume();
    assert_eq!(acker.join().unwrap().unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(fetch(&db.keyed()).messages()[0].payload(), b"b");
}

#[test]
fn an_enqueue_on_the_callers_connection_is_not_called_safe_to_repeat() {
    let case = Case::new(Fault::LoseReply);
    let (queue, mut client) = (case.broker.queue("q").unwrap(), case.broker.open_client().unwrap());
    let error = case.breaking(".enqueue_", || queue.enqueue_in(&mut client, "a")).unwrap_err();
    assert_eq!((error.kind(), case.db.count("tasks")), (ErrorKind::OutcomeUnknown, 1));
}

#[test]
fn an_ack_that_a_stopping_worker_cannot_send_is_unconfirmed_and_not_lost() {
    let case = Case::new(Fault::LoseRequest);
    let broker = case.db.builder_at(&case.proxy.url()).timeout(ms(50)).connect().unwrap();
    case.db.queue().enqueue("a").unwrap();
    let worker = Worker::builder(&broker.queue("q").unwrap()).threads(1).start(|task| task.sleep(NEVER).or(Ok(())));
    let worker = worker.unwrap();
    eventually("the handler runs", || worker.snapshot().busy() == 1);
    case.proxy.refuse();
    let last = worker.shutdown(LONG).unwrap();
    assert_eq!([Ending::Unconfirmed, Ending::Lost, Ending::Done].map(|ending| last.count(ending)), [1, 0, 0]);
}

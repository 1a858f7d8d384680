//! Bad and extreme input.

use std::time::{Duration, SystemTime};

use pgwake::{Backoff, Broker, ErrorKind, MAX_PAYLOAD_BYTES, NewTask, Pollers, Schedule, State, Stop, Worker};

use crate::support::db::{Db, fetch};

#[track_caller]
fn refused<T: std::fmt::Debug>(result: pgwake::Result<T>, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn bad_tasks_are_refused_by_field_and_limit_before_anything_is_written() {
    let db = Db::new();
    let (queue, task, long) = (db.queue(), || NewTask::new("x"), "é".repeat(128));
    refused(db.broker.queue(""), &["name", "255"]);
    refused(db.broker.keyed_queue(&long), &["name", "255", "256"]);
    refused(db.broker.queue("a\0b"), &["NUL"]);
    refused(db.broker.signal(&"c".repeat(64)), &["channel", "63"]);
    refused(db.keyed().enqueue(&long, "x"), &["key", "255"]);
    refused(queue.enqueue(vec![0; MAX_PAYLOAD_BYTES + 1]), &["payload", "64 MiB"]);
    refused(queue.enqueue(task().dedup_key("")), &["dedup_key", "255"]);
    refused(queue.enqueue(task().dedup_window(Duration::MAX)), &["dedup_window"]);
    refused(queue.enqueue(task().keep(Duration::ZERO)), &["keep", "1ms"]);
    refused(queue.enqueue(task().run_at(SystemTime::now() + Duration::from_secs(1 << 40))), &["run_at"]);
    refused(queue.enqueue_many([task(), task().max_attempts(0)]), &["index 1", "max_attempts"]);
    refused(queue.enqueue_many(std::iter::repeat("")), &["1000000 tasks"]);
    refused(queue.enqueue_many(std::iter::repeat_with(|| vec![0; 60 << 20])), &["256 MiB"]);
    assert_eq!(db.count("tasks"), 0);
    assert!(queue.enqueue_many([""; 0]).unwrap().is_empty());
}

#[test]
fn bad_options_are_refused_by_name() {
    let db = Db::new();
    let (queue, nan) = (db.queue(), Backoff::default().multiplier(f64::NAN));
    queue.enqueue("x").unwrap();
    refused(queue.clone().with_lease(Duration::ZERO).fetch_blocking(Duration::ZERO), &["lease", "1ms"]);
    refused(queue.clone().with_poll_backoff(nan).fetch_blocking(Duration::ZERO), &["multiplier", "poll_backoff"]);
    refused(queue.clone().with_retry_backoff(nan).watch(), &["retry_backoff"]);
    refused(db.keyed().with_batch_count(0).fetch_blocking(Duration::ZERO), &["batch_count"]);
    refused(Worker::builder(&queue).threads(0).start(|_| Ok(())), &["threads"]);
    refused(Worker::builder(&queue).pollers(Pollers::fixed(0)).start(|_| Ok(())), &["pollers"]);
    refused(queue.list(State::Ready, 0, None), &["size"]);
    refused(db.broker.schedule("s", Schedule::every(Duration::ZERO), move |_| Ok(queue.envelope("x"))), &["interval"]);
    refused(db.builder().poll_backoff(Backoff::default().multiplier(0.5)).connect(), &["multiplier"]);
    refused(db.builder().max_connections(0).connect(), &["max_connections"]);
    refused(db.builder().schema("").connect(), &["schema", "63"]);
    refused(db.builder().listener_url("http://x").connect(), &["listener_url"]);
    refused(Broker::connect("not a url"), &["connection string"]);
    assert_eq!(db.count("tasks WHERE attempt = 0"), 1);
}

#[test]
fn sql_refuses_the_same() {
    let db = Db::new();
    for (arguments, word) in [
        ("'', 'x'", "queue"),
        ("NULL, 'x'", "queue"),
        ("'q', NULL", "payload"),
        ("'q', 'x', key => repeat('k', 256)", "key"),
        ("'q', 'x', priority => 40000", "priority"),
        ("'q', 'x', max_attempts => 0", "max_attempts"),
        ("'q', 'x', run_at => 'infinity'", "run_at"),
        ("'q', 'x', run_at => now(), delay => '1s'", "not both"),
    ] {
        let error = db.client().batch_execute(&db.sql(&format!("SELECT pgwake.enqueue({arguments})"))).unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains(word), "{arguments}");
    }
    db.execute(
        "SELECT pgwake.enqueue('q', 'x', delay => '1000000 years'), pgwake.enqueue('q', 'x', delay => '-1 day')",
    );
}

#[test]
fn a_follow_up_that_no_ack_would_carry_is_refused() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue_many(["x"; 4]).unwrap();
    let [with_result, with_follow_up, acked, foreign] = [0; 4].map(|_| fetch(&queue));
    with_result.set_result("r").unwrap();
    refused(with_result.begin_external_ack(), &["leave out"]);
    with_follow_up.follow_up(queue.envelope("next")).unwrap();
    refused(with_follow_up.begin_external_ack(), &["leave out"]);
    acked.ack_in(&mut db.client()).unwrap();
    refused(acked.ack_with([queue.envelope("next")]), &["already be acked"]);
    let elsewhere =
        db.builder_at(&format!("{}?dbname=other", db.server.url())).connect_lazy().unwrap().queue("q").unwrap();
    refused(foreign.ack_with([elsewhere.envelope("next")]), &["another broker"]);
    assert_eq!(db.count("tasks"), 3);
}

#[test]
fn a_detached_batch_has_what_its_builder_was_given() {
    let builder = pgwake::Batch::detached_builder("key", ["a", "b"]).attempt(3).job_name("job").tenant("acme");
    let batch = builder.header("trace", "17").stop(Stop::Timeout).build();
    let last = &batch.messages()[1];
    assert_eq!((last.attempt(), last.job_name(), last.tenant()), (3, Some("job"), Some("acme")));
    assert_eq!((last.header("trace"), batch.stop_requested()), (Some("17"), Some(Stop::Timeout)));
}

#[test]
fn names_hold_any_text() {
    let db = Db::new();
    for name in ["'); DROP TABLE work; --", " \"q\" \\ \n", "NULL", "{a,b}", &"界".repeat(85)] {
        let queue = db.broker.keyed_queue(name).unwrap();
        queue.enqueue(name, NewTask::new(name).dedup_key(name)).unwrap();
        assert!(db.broker.queues().unwrap().iter().any(|queue| queue.name() == name && queue.stats().backlog() == 1));
        let batch = fetch(&queue);
        assert_eq!(batch.key(), name);
        batch.ack().unwrap();
    }
}

#[test]
fn no_duration_overflows() {
    const MAX: Duration = Duration::MAX;
    let db = Db::new();
    let builder = db.builder().timeout(MAX).grace(MAX).idle_timeout(MAX).safety_poll(MAX).listener_check(MAX);
    let broker = builder.poll_backoff(Backoff::fixed(MAX)).connect().unwrap();
    let queue = broker.queue("q").unwrap().with_lease(MAX).with_retry_backoff(Backoff::fixed(MAX)).with_renewal(true);
    let task = || NewTask::new("x").keep(MAX).max_attempts(u32::MAX);
    queue.enqueue_many([task().delay(MAX), task(), task(), task().dedup_key("d").dedup_window(MAX)]).unwrap();
    let [a, b, c] = [0; 3].map(|_| queue.fetch_blocking(MAX).unwrap().unwrap());
    a.extend(MAX).unwrap();
    a.release(MAX).unwrap();
    b.fail("x").unwrap();
    let id = c.id();
    c.ack().unwrap();
    assert!(broker.wait(id, MAX).unwrap().is_some());
    queue.set_keep_dead(Some(MAX)).unwrap();
    let worker = Worker::builder(&queue).timeout(MAX).start(|_| Ok(())).unwrap();
    assert!(queue.fetch_blocking(crate::support::ms(1100)).unwrap().is_none());
    worker.shutdown(MAX).unwrap();
    assert_eq!(db.count("tasks WHERE state = 'scheduled'"), 3);
}

#[test]
fn handles_can_be_cloned_and_sent_and_show_no_payload() {
    fn is_a_handle<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    is_a_handle::<(Broker, pgwake::Queue, pgwake::KeyedQueue, pgwake::Signal, Worker, pgwake::Watch, pgwake::Periodic)>(
    );
    is_a_handle::<pgwake::Error>();
    let shown = format!("{:?} {:?}", NewTask::new("private"), pgwake::Batch::detached("k", ["private"]).messages());
    assert_eq!(shown.matches("<7 bytes>").count(), 2);
}

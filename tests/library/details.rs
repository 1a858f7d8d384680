//! What a task carries beside its payload: job name, headers, progress and the history of its attempts.

use std::time::Instant;

use pgwake::{ErrorKind, MAX_HEADER_BYTES, MAX_HEADERS, NewTask};

use crate::support::db::{Db, fetch};
use crate::support::eventually;

const ODD: &str = r#"a "b", {c} \ NULL é"#;

#[test]
fn the_job_name_tenant_and_headers_survive_a_retry_and_a_death() {
    let db = Db::new();
    let new = || NewTask::new("x").job_name("mail").tenant("acme").header(ODD, ODD).header("empty", "").max_attempts(2);
    let ids = [db.queue().enqueue(new()).unwrap().id(), db.keyed().enqueue("a", new()).unwrap().id()];
    for round in 0..3 {
        let (task, batch) = (fetch(&db.queue()), fetch(&db.keyed()));
        let expected = (Some("mail"), Some("acme"), vec![(ODD, ODD), ("empty", "")]);
        assert_eq!((task.job_name(), task.tenant(), Vec::from_iter(task.headers())), expected);
        assert_eq!((batch.job_name(), batch.tenant(), Vec::from_iter(batch.headers())), expected);
        task.fail("no").and(batch.fail("no")).unwrap();
        assert!(ids.into_iter().all(|id| db.broker.retry(id).unwrap() == (round == 1)));
    }
    assert_eq!(db.count("tasks WHERE job = 'mail' AND tenant = 'acme' AND headers ->> 'empty' = ''"), 2);
}

#[test]
fn sql_sets_them_and_refuses_bad_headers() {
    let db = Db::new();
    db.execute(r#"SELECT pgwake.enqueue('q', 'x', job => 'mail', headers => '{"b": "2", "a": "1"}')"#);
    let task = fetch(&db.queue());
    assert_eq!((task.job_name(), task.header("a"), task.header("b")), (Some("mail"), Some("1"), Some("2")));
    for (headers, cause) in [
        ("'[1]'", "JSON object"),
        (r#"'{"a": 1}'"#, "strings"),
        (r#"'{"": "x"}'"#, "name must be"),
        ("jsonb_build_object('a', repeat('x', 16384))", "16384 bytes"),
        ("(SELECT jsonb_object_agg(n, 'x'::text) FROM generate_series(0, 64) n)", "64 headers"),
    ] {
        let error =
            db.client().batch_execute(&db.sql(&format!("SELECT pgwake.enqueue('q', 'x', headers => {headers})")));
        assert!(pgwake::with_causes(&error.unwrap_err()).contains(cause), "{headers}");
    }
}

#[test]
fn headers_past_their_limits_are_refused_and_their_values_are_never_shown() {
    let db = Db::new();
    let many = |count| (0..count).fold(NewTask::new("x"), |task, n: usize| task.header(n.to_string(), "secret"));
    let large = |bytes| NewTask::new("x").header("a", "x".repeat(bytes - 1));
    db.queue().enqueue_many([many(MAX_HEADERS), large(MAX_HEADER_BYTES)]).unwrap();
    for task in [many(MAX_HEADERS + 1), large(MAX_HEADER_BYTES + 1), NewTask::new("x").header("a", "secret\0")] {
        assert!(!format!("{task:?}").contains("secret"));
        let error = db.queue().enqueue(task).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && !error.to_string().contains("secret"), "{error}");
    }
}

#[test]
fn progress_is_written_at_most_once_a_second() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    db.queue().enqueue("x").unwrap();
    let (task, start, mut count) = (fetch(&broker.queue("q").unwrap()), Instant::now(), 0);
    eventually("progress is stored twice", || {
        count += 1;
        task.report_progress(count, "importing");
        proxy.count(".record_progress(") >= 2
    });
    eventually("the last report is stored", || {
        db.count(&format!("tasks WHERE progress_count = {count} AND progress_note = 'importing'")) == 1
    });
    assert!(proxy.count(".record_progress(") as u64 <= start.elapsed().as_secs() + 1);
}

#[test]
fn the_next_attempt_reads_the_last_report_of_a_failed_one() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    db.keyed().enqueue("a", "x").unwrap();
    let (task, batch) = (fetch(&db.queue()), fetch(&db.keyed()));
    assert_eq!(task.last_progress(), None);
    task.report_progress(7, "rows");
    batch.report_progress(8, "rows");
    task.fail("no").and(batch.fail("no")).unwrap();
    let (task, batch) = (fetch(&db.queue()), fetch(&db.keyed()));
    let last = [task.last_progress(), batch.last_progress()].map(|last| (last.unwrap().count(), last.unwrap().note()));
    assert_eq!(last, [(7, "rows"), (8, "rows")]);
}

#[test]
fn the_history_has_each_failed_or_lapsed_attempt_up_to_a_bound() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(NewTask::new("x").max_attempts(99)).unwrap();
    fetch(&queue).release(std::time::Duration::ZERO).unwrap();
    assert_eq!(db.count("attempts"), 0);
    drop(fetch(&queue));
    db.expire_leases();
    (2..=25).for_each(|attempt| _ = fetch(&queue).fail(format!("error {attempt}")).unwrap());

    let kept: Vec<i32> = db.value("SELECT array_agg(attempt ORDER BY attempt) FROM pgwake.attempts");
    assert_eq!(kept, Vec::from_iter([1].into_iter().chain(7..=25)));
    let ours = format!("worker LIKE '%:{}' AND started_at <= ended_at", std::process::id());
    assert_eq!(
        db.count(&format!("attempts WHERE {ours} AND (error = 'error ' || attempt OR error LIKE '%lease%')")),
        20
    );
    fetch(&queue).ack().unwrap();
    assert_eq!(db.count("attempts"), 0);
}

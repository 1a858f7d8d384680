//! Enqueues that replace the task which has their dedup key.

use std::thread;
use std::time::Duration;

use pgwake::{Enqueued, ErrorKind, NewTask, OnDuplicate, State};

use crate::support::db::{Db, fetch, is_empty, sleeper};
use crate::support::{NEVER, ms};

fn edit(payload: &str) -> NewTask {
    NewTask::new(payload).dedup_key("doc").on_duplicate(OnDuplicate::Replace)
}

fn state(db: &Db, task: Enqueued) -> (State, Option<String>) {
    let task = db.broker.task(task.id()).unwrap().unwrap();
    (task.state(), task.last_error().map(String::from))
}

#[test]
fn a_waiting_task_takes_the_new_payload_options_and_time_and_wakes_a_waiter() {
    let db = Db::new();
    let first = db.queue().enqueue(edit("v1").job_name("index").delay(NEVER).header("old", "x")).unwrap();
    let (proxy, broker) = db.behind_proxy();
    let waiter = sleeper(&proxy, &broker.queue("q").unwrap());
    let second = db.queue().enqueue(edit("v2").max_attempts(3).job_name("index").header("new", "y")).unwrap();
    assert_eq!((second.id(), second.is_new(), second.has_replaced()), (first.id(), false, true));

    let task = waiter.join().unwrap();
    assert_eq!((task.payload(), task.max_attempts(), task.job_name()), (&b"v2"[..], 3, Some("index")));
    assert_eq!(Vec::from_iter(task.headers()), [("new", "y")]);
}

#[test]
fn each_edit_puts_the_task_off_until_max_delay() {
    let db = Db::new();
    db.queue().enqueue(edit("v1")).unwrap();
    db.queue().enqueue(edit("v2").delay(NEVER)).unwrap();
    assert!(is_empty(&db.queue()));
    db.queue().enqueue(edit("v3").delay(NEVER).max_delay(Duration::from_secs(60))).unwrap();
    assert!(db.value::<bool>("SELECT due_at = created_at + '60s' FROM pgwake.tasks"));
}

#[test]
fn a_running_task_gets_one_successor_which_starts_after_its_ack() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(edit("v1")).unwrap();
    let running = fetch(&queue);
    let [second, third] = ["v2", "v3"].map(|payload| queue.enqueue(edit(payload)).unwrap());
    assert!(second.is_new() && third.has_replaced() && third.id() == second.id());
    assert_eq!((state(&db, second).0, db.count("tasks")), (State::Scheduled, 2));

    let (proxy, broker) = db.behind_proxy();
    let waiter = sleeper(&proxy, &broker.queue("q").unwrap());
    assert!(!waiter.is_finished());
    running.ack().unwrap();
    let successor = waiter.join().unwrap();
    assert_eq!(successor.payload(), b"v3");
    assert_eq!(queue.enqueue(NewTask::new("x").dedup_key("doc")).unwrap().id(), second.id(), "it inherits the key");
    successor.ack().unwrap();
    assert_eq!((db.count("tasks"), db.count("dedup")), (0, 0));
}

#[test]
fn a_replaced_task_is_not_tried_again_however_its_attempt_ends() {
    for ending in ["fail", "release", "lapse"] {
        let db = Db::new();
        let queue = db.queue();
        let first = queue.enqueue(edit("v1")).unwrap();
        let running = fetch(&queue);
        queue.enqueue(edit("v2")).unwrap();
        match ending {
            "fail" => _ = running.fail("no").unwrap(),
            "release" => running.release(Duration::ZERO).unwrap(),
            _ => db.expire_leases(),
        }
        let successor = fetch(&queue);
        assert_eq!(successor.payload(), b"v2", "{ending}");
        assert_eq!(state(&db, first), (State::Cancelled, Some("replaced".into())), "{ending}");
        assert!(is_empty(&queue));
    }
}

#[test]
fn a_task_whose_successor_was_cancelled_is_retried() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(edit("v1")).unwrap();
    let running = fetch(&queue);
    assert!(db.broker.cancel(queue.enqueue(edit("v2")).unwrap().id()).unwrap());
    running.fail("no").unwrap();
    assert_eq!(fetch(&queue).payload(), b"v1");
}

#[test]
fn the_successor_of_a_cancelled_task_waits_for_the_end_of_its_lease() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    let first = queue.enqueue(edit("v1")).unwrap();
    let _running = fetch(&queue);
    queue.enqueue(edit("v2")).unwrap();
    assert!(db.broker.cancel(first.id()).unwrap());
    assert_eq!(db.count("tasks WHERE due_at BETWEEN now() + '59 min' AND now() + '1 hour'"), 1);
}

#[test]
fn a_holder_whose_lease_ran_out_cannot_ack_the_new_payload() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(edit("v1")).unwrap();
    let stale = fetch(&queue);
    db.expire_leases();
    assert!(queue.enqueue(edit("v2")).unwrap().has_replaced());
    assert_eq!(stale.ack().unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(fetch(&queue).payload(), b"v2");
}

#[test]
fn a_replacement_that_races_a_claim_or_an_ack_still_runs() {
    let claim = "SELECT pgwake.poll('q', false, 1, 0, 0, 'any', 7, 60, NULL, 9, 9, false, NULL, NULL, NULL)";
    for acks in [false, true] {
        let db = Db::new();
        let first = db.queue().enqueue(edit("v1")).unwrap().id();
        let ack = format!("SELECT pgwake.ack({first}, 7)");
        let mut rival = db.client();
        db.execute_in(
            &mut rival,
            &if acks { format!("{claim}; COMMIT; BEGIN; {ack}") } else { format!("BEGIN; {claim}") },
        );
        thread::scope(|scope| {
            let replacing = scope.spawn(|| db.queue().enqueue_in(&mut db.client(), edit("v2")).unwrap());
            db.await_blocked_by(&mut rival);
            rival.batch_execute("COMMIT").unwrap();
            assert!(replacing.join().unwrap().is_new());
        });
        if !acks {
            assert!(is_empty(&db.queue()));
            db.execute(&ack);
        }
        assert_eq!(fetch(&db.queue()).payload(), b"v2");
    }
}

#[test]
fn an_uncommitted_replacement_keeps_the_old_payload_from_running() {
    let db = Db::new();
    db.queue().enqueue(edit("v1")).unwrap();
    let mut client = db.client();
    db.execute_in(
        &mut client,
        "BEGIN; SELECT pgwake.enqueue('q', 'v2', dedup_key => 'doc', on_duplicate => 'replace')",
    );
    assert!(db.queue().fetch_blocking(ms(20)).unwrap().is_none());
    client.batch_execute("COMMIT").unwrap();
    assert_eq!(fetch(&db.queue()).payload(), b"v2");
}

#[test]
fn the_last_of_one_batch_wins() {
    let db = Db::new();
    let added = db.queue().enqueue_many(["v1", "v2", "v3"].map(edit)).unwrap();
    assert!(added.iter().all(|task| task.id() == added[0].id()));
    assert_eq!((fetch(&db.queue()).payload(), db.count("tasks")), (&b"v3"[..], 1));
}

#[test]
fn a_finished_tasks_window_does_not_swallow_a_replacement() {
    let db = Db::new();
    db.queue().enqueue(NewTask::new("v1").dedup_key("doc").dedup_window(NEVER)).unwrap();
    fetch(&db.queue()).ack().unwrap();
    assert!(db.queue().enqueue(edit("v2")).unwrap().is_new());
    assert_eq!(fetch(&db.queue()).payload(), b"v2");
}

#[test]
fn what_cannot_be_combined_with_it_is_refused_by_name() {
    let db = Db::new();
    let refused = [
        (db.queue().enqueue(NewTask::new("x").on_duplicate(OnDuplicate::Replace)), "dedup_key"),
        (db.queue().enqueue(NewTask::new("x").dedup_key("d").max_delay(NEVER)), "max_delay"),
        (db.queue().enqueue(edit("x").dedup_window(NEVER)), "dedup_window"),
        (db.queue().enqueue(edit("x").group(1.into())), "group"),
        (db.keyed().enqueue("a", edit("x")), "keyed"),
    ];
    for (result, name) in refused {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(name), "{error}");
    }
    for (options, name) in [
        ("on_duplicate => 'merge'", "'keep' or 'replace'"),
        ("on_duplicate => 'replace'", "dedup_key"),
        ("on_duplicate => 'replace', dedup_key => 'd', key => 'a'", "cannot be combined"),
    ] {
        let error = db.client().batch_execute(&db.sql(&format!("SELECT pgwake.enqueue('q', 'x', {options})")));
        assert!(pgwake::with_causes(&error.unwrap_err()).contains(name), "{options}");
    }
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn an_open_cancel_of_a_successor_holds_up_only_its_predecessor() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(edit("v1")).unwrap();
    let running = fetch(&queue);
    let successor = queue.enqueue(edit("v2")).unwrap().id();
    let mut open = db.client();
    db.execute_in(&mut open, &format!("BEGIN; SELECT pgwake.cancel({successor})"));

    let settle = "SELECT (pgwake.settle_many(ARRAY[id], ARRAY[token], NULL, NULL, NULL, NULL, NULL)).outcomes FROM pgwake.work WHERE token IS NOT NULL";
    assert_eq!(db.value::<Vec<String>>(settle), ["locked"]);
    db.expire_leases();
    queue.enqueue("other").unwrap();
    assert_eq!(fetch(&queue).payload(), b"other");
    open.batch_execute("ROLLBACK").unwrap();
    running.ack().unwrap();
    assert_eq!(fetch(&queue).id(), successor);
}

#[test]
fn a_replacement_that_races_the_retry_of_a_dead_holder_replaces_it() {
    let db = Db::new();
    let dead = db.queue().enqueue(NewTask::new("v1").dedup_key("doc").dedup_window(NEVER)).unwrap().id();
    fetch(&db.queue()).fail_permanently("no").unwrap();
    let mut retry = db.client();
    db.execute_in(&mut retry, &format!("BEGIN; SELECT pgwake.revive_tasks('{{{dead}}}')"));
    thread::scope(|scope| {
        let replacing = scope.spawn(|| db.queue().enqueue_in(&mut db.client(), edit("v2")).unwrap());
        db.await_blocked_by(&mut retry);
        retry.batch_execute("COMMIT").unwrap();
        assert_eq!(replacing.join().unwrap().id(), dead);
    });
    assert_eq!((fetch(&db.queue()).payload(), db.count("tasks")), (&b"v2"[..], 1));
}

#[test]
fn a_successor_that_is_replaced_takes_the_new_delay() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(edit("1")).unwrap();
    let running = fetch(&queue);
    queue.enqueue(edit("2")).unwrap();
    let successor = queue.enqueue(edit("3").delay(NEVER)).unwrap();
    running.ack().unwrap();
    assert_eq!(state(&db, successor).0, State::Scheduled);
}

#[test]
fn a_failure_says_that_its_task_was_replaced_unless_the_successor_has_expired() {
    for (expiry, expected) in [(NEVER, pgwake::Failed::Replaced), (ms(1), pgwake::Failed::Retry)] {
        let db = Db::new();
        let queue = db.queue();
        queue.enqueue(edit("1")).unwrap();
        let running = fetch(&queue);
        queue.enqueue(edit("2").expires_in(expiry)).unwrap();
        db.move_clock("1 second");
        assert_eq!(running.fail("no").unwrap(), expected);
    }
}

#[test]
fn a_new_version_waits_for_a_cancelled_one_that_was_purged_while_it_may_still_run() {
    let db = Db::new();
    let queue = db.queue();
    let first = queue.enqueue(edit("1")).unwrap().id();
    let _running = fetch(&queue);
    db.broker.cancel(first).unwrap();
    assert_eq!(queue.purge(State::Cancelled).unwrap(), 1);
    assert_eq!(db.count("dedup WHERE dedup_key = 'doc'"), 0);
    assert_eq!(state(&db, queue.enqueue(edit("2")).unwrap()).0, State::Scheduled);
}

#[test]
fn two_batches_do_not_deadlock_when_a_holder_ends_while_the_first_waits_for_it() {
    let db = Db::new();
    let edits = |keys: &str| Vec::from_iter(keys.chars().map(|key| edit("x").dedup_key(key)));
    let begin = || {
        let mut client = db.client();
        client.batch_execute("BEGIN").unwrap();
        client
    };
    db.queue().enqueue_many(edits("a")).unwrap();
    let (mut acking, mut stalling) = (begin(), begin());
    fetch(&db.queue()).ack_in(&mut acking).unwrap();
    db.queue().enqueue_many_in(&mut stalling, edits("c")).unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(|| db.queue().enqueue_many_in(&mut db.client(), edits("abc")));
        db.await_blocked_by(&mut acking);
        acking.batch_execute("COMMIT").unwrap();
        // The first batch now has the key b, and must have a as well before the second comes for both.
        db.await_blocked_by(&mut stalling);
        let mut client = db.client();
        let pid: i32 = client.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
        let (queue, tasks) = (db.queue(), edits("ab"));
        let second = scope.spawn(move || queue.enqueue_many_in(&mut client, tasks));
        let waits = format!("SELECT pg_blocking_pids({pid}) <> '{{}}'");
        crate::support::eventually("the second batch waits", || db.value(&waits));
        stalling.batch_execute("ROLLBACK").unwrap();
        assert!(first.join().unwrap().unwrap().iter().all(|sent| sent.is_new()));
        assert!(second.join().unwrap().unwrap().iter().all(|sent| sent.has_replaced()));
    });
}

#[test]
fn a_task_dies_only_together_with_its_expired_successor() {
    let db = Db::new();
    let queue = db.queue();
    let old = queue.enqueue(edit("1")).unwrap();
    let running = fetch(&queue);
    let successor = queue.enqueue(edit("2").expires_in(NEVER)).unwrap();
    db.move_clock("2 hours");
    running.fail_permanently("no").unwrap();
    db.move_clock("-2 hours");
    assert_eq!([old, successor].map(|sent| state(&db, sent).0), [State::Dead, State::Cancelled]);
}

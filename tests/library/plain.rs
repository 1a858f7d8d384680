//! Enqueueing, claiming and settling independent tasks.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use pgwake::{Backoff, ErrorKind, Failed, NewTask, State};

use crate::support::db::{Db, fetch, is_empty};
use crate::support::{NEVER, eventually, ms};

#[test]
fn a_task_is_held_until_it_is_acked_and_then_leaves_the_view() {
    let db = Db::new();
    let queue = db.queue();
    let sent = queue.enqueue("hello").unwrap();
    assert!(sent.is_new());
    assert_eq!(db.count("tasks WHERE state = 'ready' AND queue = 'q' AND key IS NULL AND payload = 'hello'"), 1);

    let task = fetch(&queue);
    assert_eq!((task.id(), task.payload(), task.attempt()), (sent.id(), &b"hello"[..], 1));
    assert_eq!(db.count("tasks WHERE state = 'running' AND attempt = 1"), 1);
    assert!(is_empty(&queue));
    task.ack().unwrap();
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn strings_and_bytes_of_any_ownership_are_payloads() {
    let db = Db::new();
    let queue = db.queue();
    let (text, bytes) = (String::from("a"), vec![b'a']);
    let tasks: [NewTask; 8] = [
        "a".into(),
        (&text).into(),
        text.into(),
        b"a".into(),
        (*b"a").into(),
        bytes[..].into(),
        (&bytes).into(),
        bytes.into(),
    ];
    queue.enqueue_many(tasks).unwrap();
    assert_eq!(db.count("tasks WHERE payload = 'a'"), 8);
}

#[test]
fn payloads_are_any_bytes_from_none_to_many_mebibytes() {
    let db = Db::new();
    let queue = db.queue();
    let mut large = vec![0; 17 << 20];
    fastrand::Rng::with_seed(1).fill(&mut large);
    let payloads = [Vec::new(), (0..=255).collect(), large];
    queue.enqueue_many(&payloads).unwrap();
    for payload in &payloads {
        assert!(fetch(&queue).payload() == payload);
    }
}

#[test]
fn higher_priorities_run_first_and_equal_ones_in_order() {
    let db = Db::new();
    let queue = db.queue();
    let tasks = [("c", 0), ("e", i16::MIN), ("a", i16::MAX), ("d", 0), ("b", 5)];
    queue.enqueue_many(tasks.map(|(name, priority)| NewTask::new(name).priority(priority))).unwrap();
    // A future task of a high priority must not hide the due ones below it.
    queue.enqueue(NewTask::new("later").priority(9).delay(NEVER)).unwrap();
    assert_eq!([0; 5].map(|_| fetch(&queue).payload()[0]), *b"abcde");
    assert!(is_empty(&queue));
}

#[test]
fn a_resumed_scan_passes_over_no_higher_priority_and_no_late_commit() {
    let db = Db::new();
    let (queue, mut client) = (db.queue(), db.client());
    let mut late = client.transaction().unwrap();
    queue.enqueue_in(&mut late, "late").unwrap();
    queue.enqueue_many(["a", "b", "c"]).unwrap();
    queue.enqueue(NewTask::new("low").priority(-1)).unwrap();
    assert_eq!(fetch(&queue).payload(), b"a");
    queue.enqueue(NewTask::new("urgent").priority(1)).unwrap();
    assert_eq!(fetch(&queue).payload(), b"urgent");
    assert_eq!(fetch(&queue).payload(), b"b");
    late.commit().unwrap();

    let mut rest = [0; 3].map(|_| queue.fetch_blocking(Duration::ZERO).unwrap().unwrap().payload().to_vec());
    rest[..2].sort();
    assert_eq!(rest, [&b"c"[..], b"late", b"low"]);
}

#[test]
fn a_commit_that_is_very_late_says_from_which_second_to_scan_again() {
    use fallible_iterator::FallibleIterator;

    let db = Db::new();
    let (mut listener, mut client) = (db.client(), db.client());
    listener.batch_execute(&format!("LISTEN {}", db.schema)).unwrap();
    let mut late = client.transaction().unwrap();
    db.queue().enqueue_in(&mut late, "late").unwrap();
    std::thread::sleep(ms(600));
    late.commit().unwrap();
    let second: i64 = db.value("SELECT floor(extract(epoch FROM due_at))::bigint FROM pgwake.tasks");
    let mut notifications = listener.notifications();
    let payloads = notifications.timeout_iter(crate::support::LONG).take(2).map(|sent| Ok(sent.payload().to_owned()));
    assert_eq!(payloads.collect::<Vec<_>>().unwrap(), [format!("late:{second}:plain:q"), "plain:q".into()]);
}

#[test]
fn a_task_is_not_due_before_its_delay_or_time() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(NewTask::new("delay").delay(NEVER)).unwrap();
    queue.enqueue(NewTask::new("at").run_at(SystemTime::now() + NEVER)).unwrap();
    queue.enqueue(NewTask::new("past").run_at(SystemTime::UNIX_EPOCH - NEVER)).unwrap();
    assert_eq!(fetch(&queue).payload(), b"past");
    assert!(is_empty(&queue));
    assert_eq!(db.count("tasks WHERE state = 'scheduled' AND due_at > now() + '59 minutes'"), 2);
}

#[test]
fn a_failed_task_retries_later_each_time_and_then_stays_dead_with_its_error() {
    let db = Db::new();
    let queue = db.queue().with_retry_backoff(Backoff::exponential(NEVER, NEVER * 100).jitter(0.0));
    let id = queue.enqueue(NewTask::new("x").max_attempts(3)).unwrap().id();
    for hours in [1, 2] {
        assert_eq!(fetch(&queue).fail("not yet").unwrap(), Failed::Retry);
        assert_eq!(
            db.value::<f64>("SELECT round(date_part('epoch', due_at - now()) / 3600) FROM pgwake.tasks"),
            f64::from(hours)
        );
        db.execute("UPDATE pgwake.work SET due_at = now(), scan_at = now()");
    }
    assert_eq!(fetch(&queue).fail(format!("nul\0{}", "é".repeat(20_000))).unwrap(), Failed::Dead);

    let dead = db.broker.task(id).unwrap().unwrap();
    assert_eq!((dead.state(), dead.attempt(), dead.payload()), (State::Dead, 3, &b"x"[..]));
    assert!(dead.last_error().unwrap().starts_with("nul\u{FFFD}é"));
    assert!(is_empty(&queue));
}

#[test]
fn a_permanent_failure_is_dead_at_once() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    assert_eq!(fetch(&db.queue()).fail_permanently("no").unwrap(), Failed::Dead);
    assert_eq!(db.count("tasks WHERE state = 'dead' AND last_error = 'no'"), 1);
}

#[test]
fn a_release_refunds_the_attempt_and_keeps_the_place() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue_many([NewTask::new("a").max_attempts(1), NewTask::new("b")]).unwrap();
    fetch(&queue).release(Duration::ZERO).unwrap();
    let again = fetch(&db.builder().connect().unwrap().queue("q").unwrap());
    assert_eq!((again.payload(), again.attempt()), (&b"a"[..], 1));
    again.release(NEVER).unwrap();
    assert_eq!(db.count("tasks WHERE state = 'scheduled' AND attempt = 0"), 1);
}

#[test]
fn an_overtaken_holder_can_do_nothing() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue("x").unwrap();
    let [a, b, c, d, e, last] = [0; 6].map(|_| {
        db.expire_leases();
        fetch(&queue)
    });
    let mut client = db.client();
    let refusals = [a.ack(), b.fail("x").map(drop), c.release(Duration::ZERO), d.extend(NEVER), e.ack_in(&mut client)];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind()), [ErrorKind::LeaseLost; 5]);
    assert_eq!(db.count("tasks WHERE state = 'running' AND attempt = 6"), 1);
    last.ack().unwrap();
}

#[test]
fn a_late_ack_that_nobody_overtook_is_accepted() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let task = fetch(&db.queue());
    db.expire_leases();
    task.ack().unwrap();
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn a_task_that_is_always_dropped_ends_up_dead() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue(NewTask::new("poison").max_attempts(2)).unwrap();
    for attempt in [1, 2] {
        assert_eq!(fetch(&queue).attempt(), attempt);
        db.expire_leases();
    }
    queue.enqueue("next").unwrap();
    assert_eq!(queue.fetch_blocking(Duration::ZERO).unwrap().unwrap().payload(), b"next");
    assert_eq!(db.count("tasks WHERE state = 'dead' AND last_error LIKE 'the lease ran out%'"), 1);
}

#[test]
fn an_extension_lengthens_and_never_shortens() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let task = fetch(&db.queue());
    task.extend(NEVER).unwrap();
    task.extend(ms(1)).unwrap();
    assert_eq!(db.count("work WHERE lease_until > now() + '59 minutes'"), 1);
    task.release(Duration::ZERO).unwrap();
    assert!(!is_empty(&db.queue()));
}

#[test]
fn an_enqueue_and_an_ack_follow_the_callers_transaction() {
    let db = Db::new();
    let (queue, mut client) = (db.queue(), db.client());
    let mut transaction = client.transaction().unwrap();
    queue.enqueue_in(&mut transaction, "never").unwrap();
    transaction.rollback().unwrap();
    let mut transaction = client.transaction().unwrap();
    queue.enqueue_many_in(&mut transaction, ["x"]).unwrap();
    assert!(is_empty(&queue));
    transaction.commit().unwrap();

    let task = fetch(&queue);
    let mut transaction = client.transaction().unwrap();
    task.ack_in(&mut transaction).unwrap();
    transaction.rollback().unwrap();
    assert_eq!(db.count("tasks WHERE state = 'running'"), 1);
    let mut transaction = client.transaction().unwrap();
    task.ack_in(&mut transaction).unwrap();
    transaction.commit().unwrap();
    assert_eq!(db.count("tasks"), 0);
}

#[test]
fn an_ack_does_not_stand_in_for_one_whose_transaction_did_not_commit() {
    let db = Db::new();
    let (queue, mut client) = (db.queue(), db.client());
    for way in ["rolled back", "aborted", "never sent", "committed"] {
        for is_shared in [false, true] {
            let id = queue.enqueue(NewTask::new(way).max_attempts(1)).unwrap().id();
            let (task, mut transaction) = (fetch(&queue), client.transaction().unwrap());
            match way {
                "aborted" => {
                    transaction.batch_execute("SELECT 1 / 0").unwrap_err();
                    task.ack_in(&mut transaction).unwrap_err();
                }
                "never sent" => _ = task.begin_external_ack().unwrap(),
                _ => task.ack_in(&mut transaction).unwrap(),
            }
            if way == "committed" { transaction.commit() } else { transaction.rollback() }.unwrap();
            let acked = if is_shared { queue.ack_many([task]).remove(0) } else { task.ack() };
            let refusal = acked.err().map(|error| error.to_string().contains("did not commit"));
            let state = db.broker.task(id).unwrap().map(|task| task.state());
            assert_eq!((refusal, state), (way != "committed").then_some((true, State::Dead)).unzip(), "{way}");
        }
    }
}

#[test]
fn a_prepared_transaction_can_enqueue_without_notifying() {
    let db = Db::new();
    let (queue, mut client) = (db.queue(), db.client());
    client.batch_execute("BEGIN").unwrap();
    queue.enqueue_in(&mut client, NewTask::new("a").notify(false)).unwrap();
    db.execute_in(&mut client, "SELECT pgwake.enqueue('q', 'b', notify => false); PREPARE TRANSACTION 'quiet'");
    client.batch_execute("COMMIT PREPARED 'quiet'").unwrap();
    assert_eq!([0; 2].map(|_| fetch(&queue).payload()[0]), *b"ab");
}

#[test]
fn plain_sql_enqueues_with_named_options_and_acks() {
    let db = Db::new();
    let queue = db.queue();
    let id: i64 =
        db.value("SELECT pgwake.enqueue('q', 'é', priority => 3, max_attempts => 2, dedup_key => 'd', keep => '1h')");
    assert_eq!(db.value::<i64>("SELECT pgwake.enqueue('q', 'again', dedup_key => 'd')"), id);
    db.execute(r"SELECT pgwake.enqueue('q', '\x00ff'::bytea), pgwake.enqueue('q', 'later', delay => '1 day')");
    db.execute("SELECT pgwake.enqueue('q', 'later', run_at => now() + '1 day')");

    let task = fetch(&queue);
    assert_eq!((task.id().get(), task.payload()), (id, "é".as_bytes()));
    assert_eq!(fetch(&queue).payload(), [0, 255]);
    assert!(is_empty(&queue));
    let receipt = task.begin_external_ack().unwrap();
    let ack = db.sql(&format!(r"SELECT pgwake.ack({}, {}, result => '\r')", receipt.id(), receipt.token()));
    db.execute(&ack);
    assert_eq!(db.count(r"tasks WHERE state = 'done' AND result = '\x5c72' AND max_attempts = 2 AND priority = 3"), 1);
    assert_eq!(db.client().batch_execute(&ack).unwrap_err().code().unwrap().code(), "PW001");
}

#[test]
fn a_dedup_key_is_taken_until_its_task_finishes() {
    let db = Db::new();
    let queue = db.queue();
    let task = || NewTask::new("x").dedup_key("d");
    let sent = queue.enqueue_many([task(), NewTask::new("other"), task()]).unwrap();
    assert_eq!(sent.iter().map(|sent| sent.is_new()).collect::<Vec<_>>(), [true, true, false]);
    assert_eq!(sent[2].id(), sent[0].id());
    assert!(db.broker.queue("another").unwrap().enqueue(task()).unwrap().is_new());

    let held = fetch(&queue);
    assert!(!queue.enqueue(task()).unwrap().is_new());
    held.ack().unwrap();
    assert!(queue.enqueue(task()).unwrap().is_new());
}

#[test]
fn a_dedup_key_that_is_enqueued_while_it_runs_and_retries_loses_nothing() {
    let db = Db::new();
    let queue = db.queue();
    let (mut reported, mut new, mut acked) = (HashSet::new(), Vec::new(), Vec::new());
    thread::scope(|scope| {
        let produce = || Vec::from_iter((0..100).map(|_| queue.enqueue(NewTask::new("x").dedup_key("d")).unwrap()));
        let producers = [0; 3].map(|_| scope.spawn(produce));
        while !producers.iter().all(|producer| producer.is_finished()) || db.count("tasks") > 0 {
            match queue.fetch_blocking(ms(10)).unwrap() {
                Some(task) if task.attempt() == 1 => _ = task.fail("once").unwrap(),
                Some(task) => acked.push((task.id(), task.ack().unwrap()).0),
                None => {}
            }
        }
        for sent in producers.into_iter().flat_map(|producer| producer.join().unwrap()) {
            reported.insert(sent.id());
            new.extend(sent.is_new().then_some(sent.id()));
        }
    });
    new.sort();
    acked.sort();
    assert_eq!(new, acked);
    assert_eq!(reported, HashSet::from_iter(new));
}

#[test]
fn a_dedup_key_in_an_open_transaction_holds_up_only_its_own_caller() {
    let db = Db::new();
    let queue = db.builder().max_connections(1).connect().unwrap().queue("q").unwrap();
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    let first = queue.enqueue_in(&mut transaction, NewTask::new("x").dedup_key("d")).unwrap();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| queue.enqueue(NewTask::new("x").dedup_key("d")).unwrap());
        db.await_blocked_by(&mut transaction);
        queue.enqueue("free").unwrap();
        transaction.commit().unwrap();
        assert_eq!(blocked.join().unwrap().id(), first.id());
    });
}

#[test]
fn threads_of_several_brokers_get_each_task_once() {
    let db = Db::new();
    let sent = db.queue().enqueue_many((0..2000).map(|n| n.to_string())).unwrap();
    let queues = [0; 3].map(|_| db.builder().connect().unwrap().queue("q").unwrap());
    let drain = |queue: &pgwake::Queue| {
        Vec::from_iter(
            std::iter::from_fn(|| queue.fetch_blocking(Duration::ZERO).unwrap())
                .map(|task| (task.id(), task.ack().unwrap()).0),
        )
    };
    let mut got: Vec<_> = thread::scope(|scope| {
        let threads = Vec::from_iter(queues.iter().cycle().take(12).map(|queue| scope.spawn(move || drain(queue))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    got.sort();
    assert!(got.into_iter().eq(sent.iter().map(|sent| sent.id())));
}

#[test]
fn concurrent_calls_share_statements_and_a_bad_row_fails_alone() {
    let db = Db::new();
    db.execute("ALTER TABLE pgwake.work ADD CHECK (payload <> '13')");
    let (proxy, _) = db.behind_proxy();
    let queue = db.builder_at(&proxy.url()).max_connections(1).connect().unwrap().queue("q").unwrap();
    let in_parallel = |call: &(dyn Fn(usize) -> bool + Sync)| {
        thread::scope(|scope| {
            std::array::from_fn::<_, 32, _>(|n| scope.spawn(move || call(n))).map(|thread| thread.join().unwrap())
        })
    };
    proxy.delay(ms(100));
    assert_eq!(in_parallel(&|n| queue.enqueue(format!("task {n}")).is_ok()), [true; 32]);
    assert_eq!(in_parallel(&|_| fetch(&queue).ack().is_ok()), [true; 32]);
    for function in [".enqueue_", ".poll(", ".settle_many("] {
        assert!(proxy.count(function) <= 16, "{} statements of {function}", proxy.count(function));
    }
    proxy.delay(ms(10));
    assert_eq!(in_parallel(&|n| queue.enqueue(n.to_string()).is_ok()), std::array::from_fn(|n| n != 13));
    assert_eq!(db.count("tasks"), 31);
}

#[test]
fn a_closed_broker_ends_its_waits_and_still_settles() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    queue.enqueue("x").unwrap();
    let held = fetch(&queue);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| queue.fetch_blocking(Duration::MAX));
        eventually("it polls", || proxy.count(".poll(") >= 2);
        broker.close();
        assert_eq!(blocked.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
    });
    assert_eq!(queue.enqueue("y").unwrap_err().kind(), ErrorKind::Closed);
    held.extend(NEVER).unwrap();
    held.ack().unwrap();
    eventually("its connections close", || proxy.open_connections() == 0);
}

#[test]
fn an_empty_fetch_lasts_its_timeout_and_a_zero_one_polls_once() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    assert!(is_empty(&queue));
    assert_eq!(proxy.count(".poll("), 1);
    let start = Instant::now();
    assert!(queue.fetch_blocking(ms(200)).unwrap().is_none());
    assert!(start.elapsed() >= ms(200));
}

#[test]
fn a_stale_ack_is_not_accepted_under_the_token_of_another_in_its_statement() {
    let db = Db::new();
    let ids = db.queue().enqueue_many(["a", "b"]).unwrap();
    db.execute("UPDATE pgwake.work SET token = 7, lease_until = 'infinity'");
    let acks = format!(
        "SELECT concat(rest, outcomes) FROM pgwake.settle_many('{{{},{}}}', '{{6,7}}', NULL, NULL, NULL, NULL, ARRAY(SELECT ctid FROM pgwake.work))",
        ids[0].id(),
        ids[1].id()
    );
    assert_eq!(db.value::<String>(&acks), "{1}{lost}");
    assert_eq!(db.count("tasks WHERE payload = 'a'"), 1);
}

#[test]
fn a_task_whose_lease_ran_out_comes_before_those_that_are_claimed_ahead() {
    let db = Db::new();
    let queue = db.queue();
    let ids = Vec::from_iter(queue.enqueue_many(["x"; 3]).unwrap().iter().map(|sent| sent.id().get()));
    drop(fetch(&queue));
    db.expire_leases();
    let claim = "SELECT coalesce(start_order, ids) FROM pgwake.poll('q', false, 1, 2, 99, 'any', 7, 60, NULL, 9, 9, false, NULL, NULL, NULL)";
    assert_eq!(db.value::<Vec<i64>>(claim), ids);
}

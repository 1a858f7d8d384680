//! Who wakes, and when. Every fallback poll here is too slow to explain a wake-up, unless the test is about it.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use pgwake::crossbeam_channel::{bounded, select};
use pgwake::{Backoff, ErrorKind, NewTask, WakeMode};

use crate::support::db::{Db, await_asleep, await_listening, fetch, fetchers, is_empty, sleeper, sleepers};
use crate::support::proxy::Fault;
use crate::support::{LONG, NEVER, eventually, ms};

#[test]
fn every_way_of_making_work_wakes_a_sleeper() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (queue, remote) = (db.queue().with_lease(NEVER), broker.queue("q").unwrap());
    let wakes = |cause: &mut dyn FnMut()| {
        let waiter = sleeper(&proxy, &remote);
        cause();
        waiter.join().unwrap().ack().unwrap();
    };
    wakes(&mut || _ = queue.enqueue("x").unwrap());
    wakes(&mut || _ = queue.enqueue_in(&mut db.client(), "x").unwrap());
    wakes(&mut || db.execute("SELECT pgwake.enqueue('q', 'x')"));
    wakes(&mut || _ = queue.enqueue(NewTask::new("x").delay(ms(200))).unwrap());

    let hold = || (queue.enqueue("x").unwrap(), Some(fetch(&queue))).1;
    let mut held = hold();
    wakes(&mut || _ = held.take().unwrap().fail("again").unwrap());
    let mut held = hold();
    wakes(&mut || held.take().unwrap().release(ms(200)).unwrap());
    let dead = hold().unwrap();
    let id = dead.id();
    dead.fail_permanently("no").unwrap();
    wakes(&mut || assert!(db.broker.retry(id).unwrap()));
    queue.pause().unwrap();
    queue.enqueue("x").unwrap();
    wakes(&mut || queue.resume().unwrap());
}

#[test]
fn a_lease_or_a_delay_that_ends_while_all_sleep_wakes_one_at_that_moment() {
    let db = Db::new();
    await_listening(&db.broker);
    let (queue, start) = (db.queue().with_lease(ms(300)), Instant::now());
    queue.enqueue(NewTask::new("x").delay(ms(200))).unwrap();
    drop(fetch(&queue));
    assert!(start.elapsed() >= ms(200));
    assert_eq!(fetch(&queue).attempt(), 2);
    assert!(start.elapsed() >= ms(500));
}

#[test]
fn one_statement_with_many_tasks_wakes_every_waiter() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let waiters = sleepers(&proxy, &broker.queue("q").unwrap().with_lease(NEVER), 40);
    db.execute("SELECT pgwake.enqueue('q', n::text) FROM generate_series(1, 100) n");
    waiters.into_iter().for_each(|waiter| drop(waiter.join().unwrap()));
    assert_eq!(db.count("tasks WHERE state = 'running'"), 40);
}

#[test]
fn a_task_that_comes_between_the_poll_and_the_sleep_is_not_missed() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (queue, marker) = (broker.queue("q").unwrap(), broker.queue("marker").unwrap());
    let witness = sleeper(&proxy, &marker);
    proxy.trap(".poll(", Fault::StallReply);
    let waiter = thread::spawn(move || fetch(&queue));
    eventually("the empty poll is answered", || proxy.traps_sprung());
    proxy.await_quiet();
    db.queue().enqueue("x").unwrap();
    // Notifications come in order, so once the witness wakes, the first has been delivered.
    db.broker.queue("marker").unwrap().enqueue("x").unwrap();
    drop(witness.join().unwrap());
    proxy.resume();
    assert_eq!(waiter.join().unwrap().payload(), b"x");
}

#[test]
fn a_task_whose_claimer_rolls_back_is_picked_up_without_a_notification() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let (proxy, broker) = db.behind_proxy();
    let mut client = db.client();
    db.execute_in(&mut client, "BEGIN; SELECT FROM pgwake.work FOR UPDATE");
    let waiter = sleeper(&proxy, &broker.queue("q").unwrap());
    client.batch_execute("ROLLBACK").unwrap();
    assert_eq!(waiter.join().unwrap().attempt(), 1);
}

#[test]
fn a_zero_timeout_outlasts_a_brief_lock_but_not_a_long_one() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    db.queue().enqueue("x").unwrap();
    let mut client = db.client();
    db.execute_in(&mut client, "BEGIN; SELECT FROM pgwake.work FOR UPDATE");
    assert!(is_empty(&queue));
    assert!((2..=16).contains(&proxy.count(".poll(")), "{} claims", proxy.count(".poll("));

    // The first poll meets the lock, which is gone by the time that its reply arrives.
    proxy.trap(".poll(", Fault::StallReply);
    let waiter = thread::spawn(move || queue.fetch_blocking(Duration::ZERO).unwrap());
    eventually("the first poll is sent", || proxy.traps_sprung());
    proxy.await_quiet();
    client.batch_execute("ROLLBACK").unwrap();
    proxy.resume();
    assert!(waiter.join().unwrap().is_some());
}

#[test]
fn sleepers_cost_nothing_and_other_queues_do_not_wake_them() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (queue, other) = (broker.queue("q").unwrap(), broker.queue("other").unwrap());
    let [first, witness] = [&queue, &other].map(|queue| (sleeper(&proxy, queue), await_asleep(&proxy, queue)).0);
    proxy.record();
    let waiters = fetchers(&queue, 29);
    db.broker.keyed_queue("q").unwrap().enqueue("key", "x").unwrap();
    db.broker.queue("other").unwrap().enqueue("x").unwrap();
    drop(witness.join().unwrap());
    proxy.await_quiet();
    assert_eq!(proxy.count(".poll("), 1);
    assert_eq!(db.value::<i64>("SELECT count(*) FROM pg_locks WHERE relation = 'pgwake.work'::regclass"), 0);

    db.queue().enqueue_many(["x"; 30]).unwrap();
    waiters.into_iter().chain([first]).for_each(|waiter| drop(waiter.join().unwrap()));
}

#[test]
fn one_task_costs_one_claim_and_goes_to_the_newest_waiter() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    // While the first poll is held up, the second waiter polls too, which shows that it has joined.
    proxy.trap(".poll(", Fault::StallReply);
    let [oldest, newest] = [1, 2].map(|polls| {
        let queue = queue.clone();
        let waiter = thread::spawn(move || fetch(&queue));
        eventually("it polls", || proxy.count(".poll(") >= polls);
        waiter
    });
    eventually("both polls have ended at the server", || {
        db.value("SELECT count(*) = 0 FROM pg_locks WHERE relation = 'pgwake.work'::regclass")
    });
    proxy.resume();
    await_asleep(&proxy, &queue);
    proxy.record();
    db.queue().enqueue("first").unwrap();
    assert_eq!(newest.join().unwrap().payload(), b"first");
    proxy.await_quiet();
    assert_eq!(proxy.count(".poll("), 1);
    db.queue().enqueue("second").unwrap();
    assert_eq!(oldest.join().unwrap().payload(), b"second");
}

#[test]
fn without_a_listener_polls_find_the_work_on_the_queues_own_backoff() {
    let db = Db::new();
    let (proxy, _) = db.behind_proxy();
    let broker = db.builder_at(&proxy.url()).listen(false).connect().unwrap();
    assert_eq!(broker.wake_mode(), WakeMode::Polling);
    assert_eq!(broker.polling_reason().unwrap(), "listening is turned off");
    let queue = broker.queue("q").unwrap().with_poll_backoff(Backoff::exponential(ms(5), ms(40)).jitter(0.0));

    // Each may poll as it comes. However many wait, the polls then come after 5, 10 and 20 ms, and every 40 ms.
    let (start, waiters) = (Instant::now(), fetchers(&queue, 10));
    eventually("it polls again and again", || proxy.count(".poll(") >= 60);
    let claims = proxy.count(".poll(") as u128;
    assert!(claims <= 10 + 3 + start.elapsed().as_millis() / 40, "{claims} claims in {:?}", start.elapsed());
    db.queue().enqueue_many(["x"; 10]).unwrap();
    waiters.into_iter().for_each(|waiter| drop(waiter.join().unwrap()));
    assert_eq!(proxy.count("LISTEN"), 0);
}

#[test]
fn the_safety_poll_finds_work_that_sent_no_notification() {
    let db = Db::new();
    let (proxy, _) = db.behind_proxy();
    let broker = db.builder_at(&proxy.url()).safety_poll(ms(300)).connect().unwrap();
    await_listening(&broker);
    let waiter = sleeper(&proxy, &broker.queue("q").unwrap());
    db.queue().enqueue(NewTask::new("x").notify(false)).unwrap();
    drop(waiter.join().unwrap());
}

#[test]
fn an_enqueue_that_relies_on_anothers_notification_is_not_missed() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (mut notifier, mut quiet) = (db.client(), db.client());
    // The library's own transactions trust their trigger, so running it early holds one just before its commit.
    let enqueue = "BEGIN; SET CONSTRAINTS ALL IMMEDIATE; SELECT pgwake.enqueue_many('q', '{x}', autocommit => true)";
    let lock = "SELECT pg_advisory_xact_lock(lock_id('notifier', 'plain:q') # (floor(date_part('epoch', now()) * 50)::bigint + n))";
    notifier
        .batch_execute(&format!("BEGIN; SET LOCAL search_path = {}; {lock} FROM generate_series(0, 1000) n", db.schema))
        .unwrap();
    db.execute_in(&mut quiet, enqueue);
    db.execute_in(&mut notifier, "SELECT pgwake.enqueue('q', 'x'); COMMIT");

    let queue = broker.queue("q").unwrap().with_lease(NEVER);
    let _first = fetch(&queue);
    let waiter = sleeper(&proxy, &queue);
    let mut listener = db.client();
    listener.batch_execute(&format!("LISTEN {}", db.schema)).unwrap();
    quiet.batch_execute("COMMIT").unwrap();
    drop(waiter.join().unwrap());
    listener.batch_execute("SELECT 1").unwrap();
    assert!(listener.notifications().is_empty(), "the second enqueue was meant to stay quiet");
}

#[test]
fn bursts_of_commits_lose_no_wake_up() {
    const PRODUCERS: usize = 8;
    let db = Db::new();
    await_listening(&db.broker);
    let (queue, round) = (db.queue().with_lease(NEVER), Barrier::new(PRODUCERS + 1));
    thread::scope(|scope| {
        for seed in 0..PRODUCERS {
            let (db, queue, round, mut rng) = (&db, &queue, &round, fastrand::Rng::with_seed(seed as u64));
            scope.spawn(move || {
                let mut client = db.client();
                for _ in 0..150 {
                    round.wait();
                    thread::sleep(Duration::from_micros(rng.u64(..2000)));
                    queue.enqueue_in(&mut client, "x").unwrap();
                }
            });
        }
        // Each round ends in silence, so no later notification can cover for a lost one.
        let found = (0..150).map(|_| {
            let start = (round.wait(), Instant::now()).1;
            let tasks =
                (0..PRODUCERS).filter_map(|_| queue.fetch_blocking(LONG).unwrap()).map(|task| task.ack().unwrap());
            tasks.count() == PRODUCERS && start.elapsed() < LONG
        });
        assert_eq!(found.filter(|&all| all).count(), 150);
    });
}

#[test]
fn a_signal_wakes_on_a_plain_notify_and_needs_no_migration() {
    let db = Db::unmigrated(crate::support::server::Server::shared());
    db.execute(&format!("CREATE SCHEMA {}; CREATE TABLE pgwake.outbox (n int)", db.schema));
    let channel = format!("Out \"box\" {}", db.schema);
    let signal = db.broker.signal(&channel).unwrap();
    await_listening(&db.broker);
    let take = db.sql("DELETE FROM pgwake.outbox WHERE ctid = (SELECT ctid FROM pgwake.outbox LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING n");
    let (polled, polls) = bounded(100);
    let start = Instant::now();
    let mut rows = thread::scope(|scope| {
        let waiters = [0; 3].map(|_| {
            scope.spawn(|| {
                let mut client = db.client();
                let poll = || client.query_opt(&take, &[]).inspect(|_| polled.send(()).unwrap());
                signal.wait_for(LONG, poll).unwrap().unwrap().get::<_, i32>(0)
            })
        });
        polls.recv().unwrap();
        db.execute(&format!("INSERT INTO pgwake.outbox VALUES (1), (2), (3); SELECT pg_notify('{channel}', 'any')"));
        waiters.map(|waiter| waiter.join().unwrap())
    });
    rows.sort();
    assert!(rows == [1, 2, 3] && start.elapsed() < LONG);
}

#[test]
fn a_signal_polls_without_a_listener_and_reports_its_closures_error() {
    let db = Db::new();
    let broker = db.builder().listen(false).connect().unwrap();
    let signal = broker.signal("outbox").unwrap().with_poll_backoff(Backoff::fixed(ms(5)));
    let mut polls = 0;
    let fifth = signal.wait_for(Duration::MAX, || Ok::<_, &str>((polls += 1, (polls == 5).then_some("row")).1));
    assert_eq!(fifth.unwrap(), Some("row"));
    assert_eq!(signal.wait_for(Duration::ZERO, || Ok::<_, &str>((polls += 1, None::<()>).1)).unwrap(), None);
    assert_eq!(polls, 6);

    let error = signal.wait_for(NEVER, || Err::<Option<()>, _>(std::io::Error::other("mine"))).unwrap_err();
    assert_eq!((error.kind(), signal.channel()), (ErrorKind::Callback, "outbox"));
    assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>());
}

#[test]
fn a_flood_of_notifications_is_drained_and_merged_while_nobody_waits() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    assert!(is_empty(&queue));
    let witness = sleeper(&proxy, &broker.queue("marker").unwrap());
    let flood = format!("FOR n IN 1..20000 LOOP PERFORM pg_notify('{}', 'plain:q'); COMMIT; END LOOP", db.schema);
    db.execute(&format!("DO $$ BEGIN {flood}; END $$"));
    db.broker.queue("marker").unwrap().enqueue("x").unwrap();
    drop(witness.join().unwrap());
    proxy.record();
    assert!(queue.fetch_blocking(ms(200)).unwrap().is_none());
    assert_eq!(proxy.count(".poll("), 1);
}

#[test]
fn one_select_waits_on_several_queues_and_claims_nothing_by_itself() {
    let db = Db::new();
    let (plain, keyed) = (db.queue(), db.keyed());
    let (watch_plain, watch_keyed) = (plain.watch().unwrap(), keyed.watch().unwrap());
    let (quit, quitting) = bounded(1);
    let next = || {
        select! {
            recv(watch_plain.ready()) -> _ => "plain",
            recv(watch_keyed.ready()) -> _ => "keyed",
            recv(quitting) -> _ => "quit",
            default(LONG) => "nothing",
        }
    };
    quit.send(()).unwrap();
    assert_eq!(next(), "quit");
    keyed.enqueue("a", NewTask::new("x").delay(ms(100))).unwrap();
    assert_eq!(next(), "keyed");
    assert_eq!(db.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
    assert_eq!(next(), "keyed", "it stays ready until the work is taken");
    fetch(&keyed).ack().unwrap();
    plain.enqueue("x").unwrap();
    assert!([next(), next()].contains(&"plain"));

    db.broker.close();
    eventually("the channel disconnects", || {
        watch_keyed.ready().try_recv().is_err_and(|error| error.is_disconnected())
    });
}

//! Workers: endings, renewal, stopping, prefetch and scaling.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use pgwake::crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use pgwake::{Batch, Ending, ErrorKind, Event, Failure, NewTask, Pollers, Stop, Task, WakeMode, Worker};

use crate::support::db::{Db, await_listening, fetch};
use crate::support::proxy::Fault;
use crate::support::{LONG, NEVER, eventually, ms};

/// Handlers block on the receiver until the sender is dropped.
fn gate() -> (Sender<()>, Receiver<()>) {
    bounded(0)
}

#[test]
fn each_ending_of_a_handler_settles_its_task_alone() {
    let db = Db::new();
    let queue = db.queue();
    let names = ["ok", "error", "permanent", "panic", "snooze"];
    queue.enqueue_many(names.map(|name| NewTask::new(name).max_attempts(2))).unwrap();
    let (snoozes, errors) = (AtomicUsize::new(0), Arc::new(Mutex::new(Vec::new())));
    let seen = errors.clone();
    let builder = Worker::builder(&queue).threads(1).on_event(move |event| {
        if let Event::Ended { ending: Ending::Retry, error, .. } = event {
            seen.lock().push(error.unwrap().to_owned());
        }
    });
    let last = builder.run_until_empty(move |task: &Task| match task.payload() {
        b"error" => Err(anyhow::anyhow!("cause").context("effect"))?,
        b"permanent" => Err(Failure::permanent("never")),
        b"panic" => panic!("boom"),
        b"snooze" if snoozes.fetch_add(1, SeqCst) < 3 => Err(Failure::snooze(ms(1))),
        _ => Ok(()),
    });

    let last = last.unwrap();
    assert_eq!(
        [Ending::Done, Ending::Retry, Ending::Dead, Ending::Snoozed, Ending::Lost].map(|e| last.count(e)),
        [2, 2, 3, 3, 0]
    );
    assert_eq!(*errors.lock(), ["effect: cause", "the handler panicked: boom"]);
    let dead = "SELECT array_agg(attempt || ' ' || last_error ORDER BY id) FROM pgwake.tasks WHERE state = 'dead'";
    assert_eq!(db.value::<Vec<String>>(dead), ["2 effect: cause", "1 never", "2 the handler panicked: boom"]);
}

#[test]
fn a_keyed_worker_keeps_each_keys_order_and_hands_off() {
    let db = Db::new();
    let (keyed, plain) = (db.keyed().with_batch_count(3), db.queue());
    keyed.enqueue_many((0..400).map(|n| ((n % 20).to_string(), [(n / 20) as u8]))).unwrap();
    let seen = Arc::new(Mutex::new(vec![Vec::new(); 20]));
    let log = seen.clone();
    let last = Worker::builder(&keyed).threads(6).run_until_empty(move |batch: &Batch| {
        for message in batch.messages() {
            log.lock()[batch.key().parse::<usize>()?].push(message.payload()[0]);
            batch.follow_up(plain.envelope("next"))?;
        }
        Ok(())
    });
    assert_eq!(last.unwrap().count(Ending::Done), 20 * 7);
    assert!(seen.lock().iter().all(|order| order.iter().copied().eq(0..20)));
    assert_eq!((db.count("tasks"), db.count("tasks WHERE payload = 'next'")), (400, 400));
}

#[test]
fn a_handler_may_ack_in_its_own_transaction() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let (broker, keyed) = (db.broker.clone(), db.keyed());
    let last = Worker::builder(&db.queue()).run_until_empty(move |task: &Task| {
        task.follow_up(keyed.envelope("a", "once"))?;
        task.ack_in(&mut broker.open_client()?)?;
        assert!(task.follow_up(keyed.envelope("a", "too late")).is_err());
        Ok(())
    });
    assert_eq!((last.unwrap().count(Ending::Done), db.count("tasks")), (1, 1));
}

#[test]
fn a_handler_whose_own_ack_did_not_commit_fails_although_it_returns_ok() {
    let db = Db::new();
    let ways = ["rolled back", "aborted", "never sent", "committed"];
    db.queue().enqueue_many(ways.map(|way| NewTask::new(way).max_attempts(1))).unwrap();
    let (broker, (ended, endings)) = (db.broker.clone(), unbounded());
    let worker = Worker::builder(&db.queue()).threads(1).on_event(move |event| {
        if let Event::Ended { ending, error, .. } = event {
            ended.send((ending, error.map(|error| error.contains("did not commit")))).unwrap();
        }
    });
    let last = worker.run_until_empty(move |task| {
        let mut client = broker.open_client()?;
        let mut transaction = client.transaction()?;
        match task.payload() {
            b"rolled back" => task.ack_in(&mut transaction)?,
            b"aborted" => {
                assert!(transaction.batch_execute("SELECT 1 / 0").is_err() && task.ack_in(&mut transaction).is_err())
            }
            b"never sent" => _ = task.begin_external_ack()?,
            _ => return Ok(task.ack_in(&mut transaction).map(|()| transaction.commit())??),
        }
        Ok(transaction.rollback()?)
    });
    last.unwrap();
    let failed = (Ending::Dead, Some(true));
    assert_eq!(Vec::from_iter(endings.try_iter()), [failed, failed, failed, (Ending::Done, None)]);
    assert_eq!(db.count("tasks WHERE state = 'dead' AND payload <> 'committed'"), 3);
}

#[test]
fn long_handlers_run_once_on_two_connections_although_one_sits_in_its_transaction() {
    let db = Db::new();
    let (proxy, _) = db.behind_proxy();
    let queue =
        db.builder_at(&proxy.url()).max_connections(2).connect().unwrap().queue("q").unwrap().with_lease(ms(4000));
    queue.enqueue_many(std::iter::once("locker").chain(["x"; 31])).unwrap();
    let (broker, (ran, attempts)) = (db.broker.clone(), unbounded());
    let last = Worker::builder(&queue).threads(64).run_until_empty(move |task: &Task| {
        ran.send(task.attempt())?;
        if task.payload() != b"locker" {
            return Ok(task.sleep(ms(20_000))?);
        }
        let mut client = broker.open_client()?;
        let mut transaction = client.transaction()?;
        task.ack_in(&mut transaction)?;
        std::thread::sleep(ms(10_000));
        Ok(transaction.commit()?)
    });
    let last = last.unwrap();
    assert_eq!([Ending::Done, Ending::Retry, Ending::Lost].map(|ending| last.count(ending)), [32, 0, 0]);
    assert_eq!(Vec::from_iter(attempts.try_iter()), [1; 32]);
}

#[test]
fn all_leases_are_renewed_in_one_statement() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap().with_lease(ms(3000));
    queue.enqueue_many(["x"; 20]).unwrap();
    let worker = Worker::builder(&queue).threads(20).start(|task: &Task| Ok(task.sleep(NEVER)?)).unwrap();
    eventually("the leases are renewed", || db.count("work WHERE scan_at = lease_until") > 0);
    assert_eq!(db.count("work WHERE scan_at = lease_until"), 20);
    assert!(proxy.count(".renew_leases(") < 10);
    drop(worker);
}

#[test]
fn a_handler_is_told_of_its_timeout_and_one_that_hangs_loses_its_task() {
    let db = Db::new();
    let queue = db.queue().with_lease(ms(1500));
    queue.enqueue("x").unwrap();
    let ((hold, held), (told, reasons)) = (gate(), unbounded());
    let worker = Worker::builder(&queue).threads(1).timeout(ms(50)).start(move |task: &Task| {
        told.send(task.sleep(NEVER).unwrap_err())?;
        held.recv().unwrap_or_default();
        Ok(())
    });
    assert_eq!(reasons.recv_timeout(LONG), Ok(Stop::Timeout));
    let taken_over = fetch(&db.queue());
    drop(hold);
    assert_eq!(worker.unwrap().shutdown(LONG).unwrap().count(Ending::Lost), 1);
    taken_over.ack().unwrap();
}

#[test]
fn a_shutdown_stops_claiming_refunds_those_who_stop_and_reports_those_who_do_not() {
    let db = Db::new();
    let queue = db.queue();
    let sent = queue.enqueue_many(["stubborn", "polite", "unclaimed"]).unwrap();
    let (hold, held) = gate();
    let worker = Worker::builder(&queue).threads(2).start(move |task: &Task| match task.payload() {
        b"stubborn" => held.recv().or(Ok(())),
        _ => Ok(task.sleep(NEVER).map_err(anyhow::Error::from)?),
    });
    let worker = worker.unwrap();
    eventually("both handlers run", || worker.snapshot().busy() == 2);
    assert_eq!(db.count("tasks WHERE state = 'running'"), 2, "nothing is claimed that cannot start");

    worker.shutdown(Duration::ZERO).unwrap();
    eventually("the polite one is back", || worker.snapshot().count(Ending::Snoozed) == 1);
    assert_eq!(worker.shutdown(ms(10)).unwrap().running(), [sent[0].id()]);
    assert_eq!(db.count("tasks WHERE state = 'ready' AND attempt = 0"), 2);
    drop(hold);
    let last = worker.shutdown(LONG).unwrap();
    assert_eq!((last.busy(), last.pollers(), last.unsettled(), last.count(Ending::Done)), (0, 0, 0, 1));
    assert!(worker.wait(Duration::ZERO).unwrap());
}

#[test]
fn closing_the_broker_stops_a_worker_whose_handlers_are_all_busy() {
    let db = Db::new();
    db.queue().enqueue("x").unwrap();
    let worker = Worker::builder(&db.queue()).threads(1).start(|task: &Task| Ok(task.sleep(NEVER)?)).unwrap();
    eventually("the handler runs", || worker.snapshot().busy() == 1);
    db.broker.close();
    assert!(worker.wait(LONG).unwrap());
    assert_eq!(worker.shutdown(LONG).unwrap().count(Ending::Snoozed), 1);
}

#[test]
fn a_batch_that_a_closed_broker_cuts_short_is_an_error() {
    let db = Db::new();
    db.queue().enqueue_many([NewTask::new("now"), NewTask::new("later").delay(NEVER)]).unwrap();
    let broker = db.broker.clone();
    let ran = Worker::builder(&db.queue()).run_until_empty(move |_| {
        broker.close();
        Ok(())
    });
    assert_eq!(ran.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn when_fast_tasks_give_way_to_slow_ones_the_prefetched_are_given_back_unspent() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.enqueue_many([vec!["fast"; 3000], vec!["slow"; 3000]].concat()).unwrap();
    let handler = |task: &Task| if task.payload() == b"slow" { Ok(task.sleep(NEVER)?) } else { Ok(()) };
    let worker = Worker::builder(&queue).threads(4).start(handler).unwrap();
    eventually("only the started ones are held", || {
        db.count("tasks WHERE state = 'running' AND payload = 'slow'") == 4 && {
            let snapshot = worker.snapshot();
            snapshot.count(Ending::GivenBack) > 0 && snapshot.prefetched() + snapshot.unsettled() == 0
        }
    });
    assert_eq!(db.count("tasks WHERE state = 'ready' AND attempt > 0"), 0);
}

#[test]
fn a_task_on_its_last_attempt_is_never_claimed_ahead() {
    let db = Db::new();
    let queue = db.queue();
    queue.enqueue_many(["fast"; 1000]).unwrap();
    queue.enqueue_many((0..100).map(|_| NewTask::new("once").max_attempts(1))).unwrap();
    let (started, starts) = unbounded();
    let handler = move |task: &Task| {
        if task.payload() == b"once" {
            started.send(())?;
            task.sleep(NEVER)?;
        }
        Ok(())
    };
    let (claims, claimed) = unbounded();
    let builder = Worker::builder(&queue).threads(2).on_event(move |event| {
        if let Event::Claimed { count, .. } = event {
            claims.send(count).unwrap();
        }
    });
    let worker = builder.start(handler).unwrap();
    (0..2).for_each(|_| starts.recv_timeout(LONG).unwrap());
    let last = worker.shutdown(LONG).unwrap();
    let given_back = last.count(Ending::GivenBack) as usize;
    assert_eq!(claimed.try_iter().sum::<usize>(), last.count(Ending::Done) as usize + 2 + given_back);
    assert_eq!(
        db.count("work WHERE payload = 'once' AND xmin <> (SELECT xmin FROM pgwake.work ORDER BY id DESC LIMIT 1)"),
        2
    );
}

#[test]
fn tasks_that_keep_losing_their_holders_run_one_at_a_time() {
    let db = Db::new();
    let (plain, keyed) = (db.queue(), db.keyed());
    plain.enqueue_many(["x"; 6]).unwrap();
    keyed.enqueue_many((0..6).map(|key| (key.to_string(), "x"))).unwrap();
    for _ in 0..2 {
        drop([0; 6].map(|_| (fetch(&plain), fetch(&keyed))));
        db.expire_leases();
    }
    let running = Arc::new(Mutex::new(()));
    let alone =
        move || running.try_lock().map(|_only| std::thread::sleep(ms(20))).ok_or(Failure::permanent("not alone"));
    let also_alone = alone.clone();
    let last = [
        Worker::builder(&plain).threads(6).pollers(Pollers::fixed(3)).run_until_empty(move |_| alone()),
        Worker::builder(&keyed).threads(6).pollers(Pollers::fixed(3)).run_until_empty(move |_| also_alone()),
    ];
    assert_eq!(last.map(|snapshot| snapshot.unwrap().count(Ending::Done)), [6, 6]);
}

#[test]
fn an_outage_never_ends_a_worker_but_a_dropped_schema_does() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let (trouble, troubles) = unbounded();
    let builder = Worker::builder(&broker.queue("q").unwrap()).on_event(move |event| {
        if let Event::Error(error) = event {
            trouble.send(error.kind()).unwrap();
        }
    });
    let worker = builder.start(|_| Ok(())).unwrap();
    assert_eq!(worker.snapshot().wake_mode(), WakeMode::Listening);
    proxy.refuse();
    db.queue().enqueue("x").unwrap();
    assert_eq!(troubles.recv_timeout(LONG), Ok(ErrorKind::Unavailable));
    assert!(!worker.wait(Duration::ZERO).unwrap());
    proxy.resume();
    assert!(worker.wait_until_empty(LONG).unwrap());

    // A claim that the drop interrupts would fail on whatever object it missed first, so the poller is held.
    await_listening(&broker);
    proxy.trap(".poll(", Fault::StallReply);
    db.execute(&format!("NOTIFY {}, 'plain:q'", db.schema));
    eventually("the poller claims", || proxy.traps_sprung());
    proxy.await_quiet();
    db.execute(&format!("DROP SCHEMA {0} CASCADE; NOTIFY {0}, 'plain:q'", db.schema));
    proxy.resume();
    assert_eq!(worker.wait(LONG).unwrap_err().kind(), ErrorKind::Schema);
    assert_eq!(worker.shutdown(LONG).unwrap_err().kind(), ErrorKind::Schema);
}

#[test]
fn pollers_grow_in_a_burst_and_shrink_in_silence_without_a_statement() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    proxy.delay(ms(30));
    let most = Arc::new(AtomicUsize::new(0));
    let peak = most.clone();
    let builder = Worker::builder(&broker.queue("q").unwrap()).threads(4).on_event(move |event| {
        if let Event::Scaled { pollers, .. } = event {
            peak.fetch_max(pollers, SeqCst);
        }
    });
    let worker = builder.start(|_| Ok(())).unwrap();
    // Pollers rightly stay few while handlers wait for a processor, so the burst lasts until the link is the bottleneck.
    let start = std::time::Instant::now();
    while most.load(SeqCst) < 2 {
        assert!(start.elapsed() < LONG * 4, "the pollers never grew");
        if db.count("work") < 5000 {
            db.queue().enqueue_many(vec!["x"; 10_000]).unwrap();
        }
        std::thread::sleep(ms(100));
    }
    assert!(worker.wait_until_empty(LONG * 4).unwrap());
    assert!(worker.snapshot().min_poll_latency().unwrap() >= ms(30));
    proxy.await_quiet();
    proxy.record();
    eventually("the pollers are back at the minimum", || worker.snapshot().pollers() == 1);
    assert_eq!(proxy.count(".queue_stats("), 0);
}

#[test]
fn an_overloaded_server_halves_the_pollers_and_gets_no_hot_loop() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    db.execute(
        "CREATE FUNCTION pgwake.overload() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE out_of_memory; END $$;
         CREATE TRIGGER overload BEFORE UPDATE ON pgwake.work EXECUTE FUNCTION pgwake.overload();
         SELECT pgwake.enqueue('q', 'x')",
    );
    let (scaled, targets) = unbounded();
    let builder = Worker::builder(&broker.queue("q").unwrap()).pollers(Pollers::between(1, 8).initial(8)).on_event(
        move |event| {
            if let Event::Scaled { pollers, .. } = event {
                scaled.send(pollers).unwrap();
            }
        },
    );
    let worker = builder.start(|_| Ok(())).unwrap();
    assert_eq!(targets.recv_timeout(LONG), Ok(4));
    eventually("one poller is left", || worker.snapshot().pollers() == 1);
    assert!(proxy.count(".poll(") < 60, "{} claims", proxy.count(".poll("));
    db.execute("DROP TRIGGER overload ON pgwake.work");
    assert!(worker.wait_until_empty(LONG).unwrap());
}

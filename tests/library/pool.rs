//! One worker for many queues: sharing its threads, adding and removing queues, and several brokers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pgwake::crossbeam_channel::{Sender, unbounded};
use pgwake::{Backoff, Batch, Ending, ErrorKind, Event, Failure, NewTask, Obstacle, Queue, QueueOptions, Task, Worker};

use crate::support::db::{Db, await_listening};
use crate::support::proxy::Fault;
use crate::support::{LONG, NEVER, eventually, ms};

fn queues<const N: usize>(db: &Db, names: [&str; N]) -> [Queue; N] {
    names.map(|name| db.broker.queue(name).unwrap())
}

fn done(_: &Task) -> Result<(), Failure> {
    Ok(())
}

fn blocks(task: &Task) -> Result<(), Failure> {
    Ok(task.sleep(NEVER)?)
}

fn sends(name: &'static str, ran: &Sender<&'static str>) -> impl Fn(&Task) -> Result<(), Failure> + use<> {
    let ran = ran.clone();
    move |_| Ok(ran.send(name)?)
}

fn busy(worker: &Worker) -> Vec<usize> {
    worker.snapshot().queues().iter().map(|queue| queue.busy()).collect()
}

#[test]
fn one_pool_serves_both_kinds_and_two_brokers_and_names_each_queue() {
    let (db, other) = (Db::new(), Db::new());
    let (plain, keyed, remote) = (db.queue(), db.keyed(), other.broker.queue("remote").unwrap());
    plain.enqueue_many(["x"; 30]).unwrap();
    let (ended, endings) = unbounded();
    let (to_keyed, to_remote) = (keyed.clone(), remote.clone());
    let last = Worker::pool()
        .threads(3)
        .queue(&remote, done)
        .queue(&keyed, move |_: &Batch| Ok(to_remote.enqueue("x").map(drop)?))
        .queue(&plain, move |task: &Task| Ok(task.follow_up(to_keyed.envelope(task.id().to_string(), "x"))?))
        .on_event(move |event| {
            // On a busy machine, a prefetched claim may also end by being given back.
            if let Event::Ended { queue, ending: Ending::Done, .. } = event {
                ended.send(queue.to_owned()).unwrap();
            }
        })
        .run_until_empty()
        .unwrap();
    let counts = Vec::from_iter(last.queues().iter().map(|q| (q.name(), q.is_keyed(), q.count(Ending::Done))));
    assert_eq!(counts, [("remote", false, 30), ("k", true, 30), ("q", false, 30)]);
    assert_eq!(endings.try_iter().filter(|queue| queue == "k").count(), 30);
    assert_eq!((last.count(Ending::Done), db.count("tasks"), other.count("tasks")), (90, 0, 0));
}

#[test]
fn weights_divide_the_threads_among_slow_tasks() {
    let db = Db::new();
    let [heavy, light] = queues(&db, ["heavy", "light"]);
    for queue in [&heavy, &light] {
        queue.enqueue_many(["x"; 20]).unwrap();
    }
    let pool = Worker::pool().threads(8).queue(&light, blocks);
    let worker = pool.queue_with(&heavy, QueueOptions::new().weight(3), blocks).start().unwrap();
    eventually("all threads are busy", || worker.snapshot().busy() == 8);
    let busy = busy(&worker);
    assert!(busy[0] >= 1 && busy[1] > busy[0], "{busy:?}");
}

#[test]
fn weights_divide_one_threads_time_and_the_light_queue_does_not_starve() {
    let db = Db::new();
    let [heavy, light] = queues(&db, ["heavy", "light"]);
    for queue in [&heavy, &light] {
        queue.enqueue_many(vec!["x"; 30_000]).unwrap();
    }
    let (ran, order) = unbounded();
    let pool = Worker::pool().threads(1).queue(&light, sends("light", &ran));
    let _worker = pool.queue_with(&heavy, QueueOptions::new().weight(3), sends("heavy", &ran)).start().unwrap();
    let light_runs = (0..24_000).filter(|_| order.recv_timeout(LONG).unwrap() == "light").count();
    assert!((4000..=8000).contains(&light_runs), "{light_runs} of 24,000");
}

#[test]
fn fast_tasks_that_are_claimed_ahead_do_not_starve_slow_ones() {
    let db = Db::new();
    let [fast, slow] = queues(&db, ["fast", "slow"]);
    fast.enqueue_many(["x"; 5000]).unwrap();
    // Each fast task is released again, so that queue never runs out of work.
    let again = |_: &Task| Err(Failure::snooze(Duration::ZERO));
    let worker = Worker::pool().threads(2).queue(&fast, again).queue(&slow, blocks).start().unwrap();
    eventually("the fast tasks are claimed ahead", || worker.snapshot().count(Ending::Snoozed) > 300);
    slow.enqueue(NewTask::new("x").max_attempts(1)).unwrap();
    eventually("the slow task starts", || busy(&worker)[1] == 1);
}

#[test]
fn a_higher_rank_is_emptied_first() {
    let db = Db::new();
    let [low, high] = queues(&db, ["low", "high"]);
    for queue in [&low, &high] {
        queue.enqueue_many(["x"; 200]).unwrap();
    }
    let (ran, order) = unbounded();
    let pool = Worker::pool().threads(1).pollers(pgwake::Pollers::fixed(1)).queue(&low, sends("low", &ran));
    pool.queue_with(&high, QueueOptions::new().rank(1), sends("high", &ran)).run_until_empty().unwrap();
    assert_eq!(Vec::from_iter(order.try_iter()), [["high"; 200], ["low"; 200]].concat());
}

#[test]
fn a_cap_holds_and_leaves_the_other_threads_to_other_queues() {
    let db = Db::new();
    let [capped, other] = queues(&db, ["capped", "other"]);
    capped.enqueue_many(["x"; 10]).unwrap();
    let options = QueueOptions::new().max_threads(2).rank(1);
    let worker = Worker::pool().threads(6).queue_with(&capped, options, blocks).queue(&other, blocks).start().unwrap();
    eventually("the cap is reached", || busy(&worker) == [2, 0]);
    other.enqueue_many(["x"; 10]).unwrap();
    eventually("no thread idles", || busy(&worker) == [2, 4]);
    assert_eq!(db.count("tasks WHERE state = 'running'"), 6);
}

#[test]
fn a_cap_holds_for_tasks_that_are_claimed_ahead() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 1000]).unwrap();
    let only = Mutex::new(());
    let alone = move |_: &Task| only.try_lock().map(|_held| std::thread::yield_now()).ok_or(Failure::permanent("two"));
    let pool = Worker::pool().threads(8).queue_with(&db.queue(), QueueOptions::new().max_threads(1), alone);
    assert_eq!(pool.run_until_empty().unwrap().count(Ending::Done), 1000);
}

#[test]
fn each_queue_has_its_own_timeout() {
    let db = Db::new();
    let [own, inherited] = queues(&db, ["own", "inherited"]);
    for queue in [&own, &inherited] {
        queue.enqueue(NewTask::new("x").max_attempts(1)).unwrap();
    }
    let pool = Worker::pool().threads(2).timeout(ms(20)).queue(&inherited, blocks);
    let worker = pool.queue_with(&own, QueueOptions::new().timeout(NEVER), blocks).start().unwrap();
    eventually("one times out", || worker.snapshot().count(Ending::Dead) == 1 && busy(&worker) == [0, 1]);
    assert_eq!(db.value::<String>("SELECT queue FROM pgwake.tasks WHERE state = 'dead'"), "inherited");
}

#[test]
fn queues_are_added_and_removed_while_the_pool_runs() {
    let db = Db::new();
    let (queue, worker) = (db.queue(), Worker::pool().threads(2).start().unwrap());
    let ((started, starts), (release, released)) = (unbounded(), unbounded::<()>());
    let handler = move |task: &Task| {
        started.send(())?;
        released.recv().unwrap_or_default();
        task.stop_requested().map_or(Ok(()), |stop| Err(stop.into()))
    };
    worker.add_queue(&queue, QueueOptions::new().max_threads(1), handler).unwrap();
    let twice = worker.add_queue(&queue, QueueOptions::new(), done).unwrap_err();
    assert!(twice.to_string().contains("already serves"), "{twice}");
    queue.enqueue_many(["running", "waiting"]).unwrap();
    starts.recv_timeout(LONG).unwrap();

    assert_eq!([worker.remove_queue(&queue), worker.remove_queue(&queue)], [true, false]);
    drop(release);
    eventually("the queue and its poller are gone", || {
        let snapshot = worker.snapshot();
        snapshot.queues().is_empty() && snapshot.pollers() == 0
    });
    assert_eq!((worker.snapshot().count(Ending::Done), db.count("tasks WHERE attempt = 0")), (1, 1));
    assert!(starts.recv_timeout(LONG).unwrap_err().is_disconnected(), "the handler is dropped");

    worker.add_queue(&queue, QueueOptions::new(), done).unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap());
    worker.shutdown(LONG).unwrap();
    assert_eq!(
        worker.add_queue(&db.keyed(), QueueOptions::new(), |_: &Batch| Ok(())).unwrap_err().kind(),
        ErrorKind::Closed
    );
}

#[test]
fn a_stalled_broker_does_not_hold_up_another() {
    let (healthy, stalled) = (Db::new(), Db::new());
    let (proxy, broker) = stalled.behind_proxy();
    let (errors, (ran, order)) = (Arc::new(AtomicUsize::new(0)), unbounded());
    let seen = errors.clone();
    proxy.trap(".poll(", Fault::StallReply);
    let worker = Worker::pool()
        .threads(1)
        .queue_with(&broker.queue("q").unwrap(), QueueOptions::new().rank(1), sends("stalled", &ran))
        .queue(&healthy.queue(), sends("healthy", &ran))
        .on_event(move |event| _ = seen.fetch_add(usize::from(matches!(event, Event::Error(_))), SeqCst))
        .start()
        .unwrap();
    eventually("a claim that reserves the only thread is stalled", || proxy.traps_sprung());
    healthy.queue().enqueue("x").unwrap();
    assert_eq!(order.recv_timeout(LONG), Ok("healthy"));
    assert_eq!(errors.load(SeqCst), 0, "the task did not wait for the stalled claim to time out");

    proxy.refuse();
    stalled.queue().enqueue("x").unwrap();
    healthy.queue().enqueue_many(["x"; 50]).unwrap();
    eventually("the healthy broker's tasks are acked", || worker.snapshot().count(Ending::Done) == 51);
    proxy.resume();
    assert!(worker.wait_until_empty(LONG).unwrap());
}

#[test]
fn closing_one_broker_ends_only_its_queues() {
    let (open, closed) = (Db::new(), Db::new());
    closed.queue().enqueue("x").unwrap();
    let worker = Worker::pool().threads(1).queue(&closed.queue(), blocks).queue(&open.queue(), done).start().unwrap();
    eventually("the handler runs", || worker.snapshot().busy() == 1);
    closed.broker.close();
    open.queue().enqueue("x").unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap());
    assert_eq!(closed.count("tasks WHERE state = 'ready' AND attempt = 0"), 1);
    open.broker.close();
    assert!(worker.wait(LONG).unwrap());
}

#[test]
fn a_queue_whose_claims_fail_is_retried_and_does_not_hold_up_the_others() {
    let db = Db::new();
    let [broken, fine] = queues(&db, ["broken", "fine"]);
    let (trouble, troubles) = unbounded();
    let pool = Worker::pool().threads(2).queue_with(&broken, QueueOptions::new().rank(1), done).queue(&fine, done);
    let worker = pool
        .on_event(move |event| {
            if let Event::Error(error) = event {
                trouble.send(error.clone()).unwrap();
            }
        })
        .start()
        .unwrap();
    fine.enqueue("x").unwrap();
    eventually("the worker has run", || worker.snapshot().count(Ending::Done) == 1);

    for (round, code) in (2..).zip(["XX000", "P0001", "22021"]) {
        db.execute(&format!(
            "CREATE OR REPLACE FUNCTION pgwake.fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE SQLSTATE '{code}'; END $$;
             CREATE OR REPLACE TRIGGER fail BEFORE UPDATE ON pgwake.work FOR EACH ROW WHEN (OLD.queue = 'broken')
             EXECUTE FUNCTION pgwake.fail();
             SELECT pgwake.enqueue('broken', 'x')"
        ));
        let error =
            std::iter::repeat_with(|| troubles.recv_timeout(LONG).unwrap()).find(|e| e.sqlstate() == Some(code));
        assert!(error.unwrap().to_string().contains("queue \"broken\""));
        fine.enqueue("x").unwrap();
        eventually("the other queue is served", || worker.snapshot().count(Ending::Done) == round);
    }
    db.execute("DROP TRIGGER fail ON pgwake.work");
    assert!(worker.wait_until_empty(LONG).unwrap());
}

#[test]
fn work_of_the_other_kind_is_not_an_empty_queue() {
    let db = Db::new();
    let (plain, keyed) = (db.queue(), db.broker.keyed_queue("q").unwrap());
    keyed.enqueue("key", "x").unwrap();
    plain.enqueue("x").unwrap();
    let error = Worker::builder(&plain).run_until_empty(done).unwrap_err();
    assert!(error.to_string().contains("messages with keys"), "{error}");
    assert_eq!(db.count("tasks"), 1, "its own task was run first");

    plain.enqueue("x").unwrap();
    let both = Worker::pool().queue(&plain, done).queue(&keyed, |_: &Batch| Ok(())).run_until_empty();
    assert_eq!(both.unwrap().count(Ending::Done), 2);
}

#[test]
fn a_worker_says_once_that_its_queue_is_paused_or_has_the_other_kind() {
    let db = Db::new();
    let queue = db.queue();
    queue.pause().unwrap();
    queue.enqueue("x").unwrap();
    db.broker.keyed_queue("q").unwrap().enqueue("key", "x").unwrap();
    let (blocked, obstacles) = unbounded();
    let builder = Worker::builder(&queue).on_event(move |event| {
        if let Event::Blocked { queue: "q", obstacle, .. } = event {
            blocked.send(obstacle).unwrap();
        }
    });
    let worker = builder.start(done).unwrap();
    assert_eq!([0; 2].map(|_| obstacles.recv_timeout(LONG).unwrap()), [Obstacle::Paused, Obstacle::KeyedMessages]);
    assert!(!worker.wait_until_empty(ms(100)).unwrap());
    assert!(obstacles.is_empty());
}

#[test]
fn many_idle_queues_share_their_polls_and_any_of_them_is_woken() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let all = Vec::from_iter((0..200).map(|n| broker.queue(&n.to_string()).unwrap()));
    let worker = all.iter().fold(Worker::pool().threads(2), |pool, queue| pool.queue(queue, done)).start().unwrap();
    await_listening(&broker);
    db.broker.queue("7").unwrap().enqueue("x").unwrap();
    db.broker.queue("199").unwrap().enqueue(NewTask::new("x").delay(ms(200))).unwrap();
    eventually("both are run", || worker.snapshot().count(Ending::Done) == 2);
    assert!(proxy.count(".poll(") + proxy.count(".survey_queues(") < 30, "{} claims", proxy.count(".poll("));
}

#[test]
fn a_drain_of_many_queues_does_not_ask_for_statistics_after_each_claim() {
    let db = Db::new();
    db.execute("SELECT pgwake.enqueue_many(n::text, '{x}') FROM generate_series(1, 200) n");
    // Only an old backlog makes the scaler ask for statistics.
    db.move_clock("1 minute");
    let ((proxy, broker), start) = (db.behind_proxy(), Instant::now());
    let pool = Worker::pool().threads(1).pollers(pgwake::Pollers::fixed(1));
    let worker =
        (1..=200).fold(pool, |pool, n| pool.queue(&broker.queue(&n.to_string()).unwrap(), done)).start().unwrap();
    eventually("the drain has begun", || worker.snapshot().count(Ending::Done) > 0);
    assert!(worker.wait_until_empty(LONG * 4).unwrap());
    assert_eq!(worker.snapshot().count(Ending::Done), 200);

    let stats = proxy.count(".queue_stats(") as u64;
    assert!((1..=1 + start.elapsed().as_secs()).contains(&stats), "{stats} requests for statistics");
}

#[test]
fn without_a_listener_the_shared_poll_finds_each_queues_work() {
    let db = Db::new();
    let broker = db.builder().listen(false).poll_backoff(Backoff::fixed(ms(20))).connect().unwrap();
    let (plain, keyed) = (broker.queue("q").unwrap(), broker.keyed_queue("k").unwrap());
    let worker = Worker::pool().queue(&plain, done).queue(&keyed, |_: &Batch| Ok(())).start().unwrap();
    for round in 1..=3 {
        db.queue().enqueue("x").unwrap();
        db.keyed().enqueue("key", "x").unwrap();
        eventually("both are run", || worker.snapshot().count(Ending::Done) == 2 * round);
    }
}

#[test]
fn bad_options_are_refused_by_name() {
    let db = Db::new();
    let options = QueueOptions::new();
    for (bad, word) in [
        (options.weight(0), "weight"),
        (options.max_threads(0), "max_threads"),
        (options.timeout(Duration::ZERO), "timeout"),
    ] {
        let error = Worker::pool().queue_with(&db.queue(), bad, done).start().unwrap_err().to_string();
        assert!(error.contains(word) && error.contains("\"q\""), "{error}");
    }
    let twice = Worker::pool().queue(&db.queue(), done).queue(&db.queue(), done).start();
    assert_eq!(twice.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn the_number_of_threads_can_be_changed_and_a_worker_without_any_holds_no_task() {
    let db = Db::new();
    let (queue, (release, released)) = (db.queue(), unbounded::<()>());
    queue.enqueue_many(["x"; 500]).unwrap();
    let worker = Worker::pool().queue(&queue, move |_: &Task| Ok(_ = released.recv())).start_idle().unwrap();
    assert!(!worker.wait_until_empty(Duration::ZERO).unwrap());
    assert_eq!(db.count("tasks WHERE attempt = 0"), 500);

    worker.set_threads(3).unwrap();
    eventually("three handlers run", || worker.snapshot().busy() == 3);
    // Quick tasks make the worker claim ahead, so that it has claims to give back.
    (0..200).for_each(|_| release.send(()).unwrap());
    eventually("the quick tasks are done", || {
        worker.snapshot().count(Ending::Done) == 200 && worker.snapshot().busy() == 3
    });
    worker.set_threads(0).unwrap();
    drop(release);
    eventually("the rest is ready", || db.count("tasks WHERE state = 'ready'") == 297);
    assert_eq!(worker.set_threads(10_001).unwrap_err().kind(), ErrorKind::InvalidInput);
    worker.set_threads(1).unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap());
}

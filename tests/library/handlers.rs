//! What handlers can do: bulks, partial batches, per-thread state, transactions, hooks and overruns.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pgwake::crossbeam_channel::unbounded;
use pgwake::postgres::Client;
use pgwake::{Batch, BulkHandler, Ending, ErrorKind, Event, Failed, Failure, NewTask, PerThread, Task, Worker};

use crate::support::db::{Db, fetch};
use crate::support::proxy::Fault;
use crate::support::{LONG, NEVER, eventually, ms};

fn rows(db: &Db) -> Vec<String> {
    db.value(
        "SELECT coalesce(array_agg(concat_ws(' ', convert_from(payload, 'UTF8'), state, attempt) ORDER BY id), '{}')
         FROM pgwake.tasks",
    )
}

#[test]
fn a_full_bulk_starts_at_once_and_each_task_has_its_own_outcome() {
    let db = Db::new();
    let queue = db.queue();
    let (called, sizes) = unbounded();
    let bulk = BulkHandler::new(4, NEVER, move |tasks: &[Task], failures| {
        called.send(tasks.len())?;
        for task in tasks {
            match task.payload() {
                b"dead" => failures.add(task, Failure::permanent("no")),
                b"later" => failures.add(task, Failure::retry_after("429", NEVER)),
                b"snooze" => failures.add(task, Failure::snooze(NEVER)),
                _ => {}
            }
        }
        Ok(())
    });
    let other = db.broker.queue("other").unwrap();
    let worker = Worker::pool().threads(1).queue(&queue, bulk).queue(&other, |_: &Task| Ok(())).start().unwrap();
    queue.enqueue_many(["ok", "dead", "later"]).unwrap();
    eventually("three are claimed", || worker.snapshot().prefetched() == 3);
    other.enqueue("x").unwrap();
    eventually("a bulk that is filling leaves the thread to others", || worker.snapshot().count(Ending::Done) == 1);
    assert!(sizes.is_empty());

    queue.enqueue("snooze").unwrap();
    assert_eq!(sizes.recv_timeout(LONG), Ok(4));
    worker.shutdown(LONG).unwrap();
    assert_eq!(rows(&db), ["dead dead 1", "later scheduled 1", "snooze scheduled 0"]);
}

#[test]
fn a_bulk_that_does_not_fill_starts_after_its_wait() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 250]).unwrap();
    let ((called, sizes), start) = (unbounded(), Instant::now());
    let bulk = BulkHandler::new(100, ms(300), move |tasks: &[Task], _| Ok(called.send(tasks.len())?));
    let last = Worker::pool().threads(3).queue(&db.queue(), bulk).run_until_empty().unwrap();
    let mut sizes = Vec::from_iter(sizes.try_iter());
    sizes.sort();
    assert_eq!((sizes, last.count(Ending::Done)), (vec![50, 100, 100], 250));
    assert!(start.elapsed() >= ms(300));
}

#[test]
fn a_bulk_that_panics_or_fails_for_good_blames_only_the_faulty_task() {
    for fault in ["panic", "permanent"] {
        let db = Db::new();
        db.queue().enqueue_many(["a", fault, "b"].map(|name| NewTask::new(name).max_attempts(1))).unwrap();
        let keyed = db.keyed();
        let bulk = BulkHandler::new(3, NEVER, move |tasks: &[Task], _| {
            tasks.iter().try_for_each(|task| match task.payload() {
                b"panic" => panic!("boom"),
                b"permanent" => Err(Failure::permanent("no")),
                name => Ok(task.follow_up(keyed.envelope("key", name))?),
            })
        });
        Worker::pool().threads(1).queue(&db.queue(), bulk).run_until_empty().unwrap();
        assert_eq!(rows(&db), [&format!("{fault} dead 1"), "a ready 0", "b ready 0"]);
    }
}

#[test]
fn a_bulk_size_out_of_range_is_refused() {
    let db = Db::new();
    let started = Worker::pool().queue(&db.queue(), BulkHandler::new(0, NEVER, |_: &[Task], _| Ok(()))).start();
    assert!(started.unwrap_err().to_string().contains("size"));
}

#[test]
fn two_bad_messages_among_500_cost_few_calls_and_none_is_handled_twice() {
    let db = Db::new();
    let (keyed, plain) = (db.keyed(), db.queue());
    keyed.enqueue_many((0..500).map(|n| ("key", NewTask::new(n.to_string()).max_attempts(2)))).unwrap();
    let (calls, handled) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(Vec::new())));
    let (counter, log) = (calls.clone(), handled.clone());
    let last = Worker::builder(&keyed).run_until_empty(move |batch: &Batch| {
        counter.fetch_add(1, SeqCst);
        batch.try_each(|message| {
            batch.follow_up(plain.envelope("next"))?;
            match std::str::from_utf8(message.payload())?.parse::<u32>()? {
                130 => Err(Failure::permanent("bad")),
                260 => panic!("boom"),
                n => {
                    log.lock().push(n);
                    Ok(())
                }
            }
        })
    });
    assert_eq!([Ending::Dead, Ending::Retry].map(|ending| last.as_ref().unwrap().count(ending)), [2, 1]);
    assert!(handled.lock().iter().copied().eq((0..500).filter(|n| ![130, 260].contains(n))));
    assert_eq!(calls.load(SeqCst), 8);
    assert_eq!(rows(&db)[..2], ["130 dead 1", "260 dead 2"]);
    assert_eq!(db.count("tasks WHERE payload = 'next'"), 498);
}

#[test]
fn a_partial_failure_by_hand_takes_effect_once_although_its_reply_is_lost() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let keyed = broker.keyed_queue("k").unwrap().with_retry_backoff(pgwake::Backoff::fixed(NEVER));
    keyed.enqueue_many(["a", "b", "c"].map(|name| ("key", name))).unwrap();
    let batch = fetch(&keyed);
    batch.follow_up(broker.queue("q").unwrap().envelope("next")).unwrap();
    batch.mark_handled(&batch.messages()[0]);
    proxy.trap(".settle_batch_part(", Fault::LoseReply);
    assert_eq!(batch.fail("no").unwrap(), Failed::Retry);
    assert!(proxy.traps_sprung());
    let attempts: Vec<i32> = db.value("SELECT array_agg(attempt ORDER BY id) FROM pgwake.tasks WHERE key = 'key'");
    assert_eq!((attempts, db.count("tasks WHERE payload = 'next'")), (vec![1, 0], 1));
    assert!(keyed.fetch_blocking(Duration::ZERO).unwrap().is_none(), "nothing overtakes the retry");
}

#[test]
fn fetching_and_acking_many_take_one_statement_each() {
    let db = Db::new();
    let (proxy, broker) = db.behind_proxy();
    let queue = broker.queue("q").unwrap();
    let sent = db.queue().enqueue_many(["x"; 60]).unwrap();
    let tasks = queue.fetch_many(50, LONG).unwrap();
    assert!(db.broker.cancel(sent[7].id()).unwrap());
    tasks[9].follow_up(broker.keyed_queue("k").unwrap().envelope("key", "x")).unwrap();
    let failed = queue.ack_many(tasks).into_iter().enumerate().filter_map(|(n, acked)| Some((n, acked.err()?.kind())));
    assert_eq!(Vec::from_iter(failed), [(7, ErrorKind::LeaseLost)]);
    assert_eq!([proxy.count(".poll("), proxy.count(".settle_many(")], [1, 1]);
    assert_eq!((queue.fetch_many(50, LONG).unwrap().len(), db.count("tasks WHERE queue = 'k'")), (10, 1));
    assert!(queue.fetch_many(50, Duration::ZERO).unwrap().is_empty());
    assert_eq!(queue.fetch_many(0, LONG).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_threads_client_is_reused_and_remade_after_a_panic_or_a_closed_connection() {
    let db = Db::new();
    let names = ["refused", "ok", "ok", "panic", "ok", "kill", "ok"];
    db.queue().enqueue_many(names.map(|name| NewTask::new(name).max_attempts(1))).unwrap();
    let (broker, tries, (used, backends)) = (db.broker.clone(), AtomicUsize::new(0), unbounded());
    let clients = PerThread::new(move || match tries.fetch_add(1, SeqCst) {
        0 => Err(anyhow::anyhow!("no connection")),
        _ => Ok(broker.open_client()?),
    });
    let handler = clients.handler(move |task: &Task, client: &mut Client| {
        used.send(client.query_one("SELECT pg_backend_pid()", &[])?.get::<_, i32>(0))?;
        match task.payload() {
            b"panic" => panic!("boom"),
            b"kill" => Ok(client.batch_execute("SELECT pg_terminate_backend(pg_backend_pid())")?),
            _ => Ok(()),
        }
    });
    Worker::builder(&db.queue()).threads(1).run_until_empty(handler).unwrap();
    assert_eq!(rows(&db), ["refused dead 1", "panic dead 1", "kill dead 1"]);
    let backends = Vec::from_iter(backends.try_iter());
    assert_eq!(Vec::from_iter(backends.chunk_by(PartialEq::eq).map(<[i32]>::len)), [3, 2, 1]);
    let alive = format!("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = {}", backends[5]);
    eventually("the thread's end closes its client", || db.value(&alive));
}

#[test]
fn a_value_that_counts_as_broken_is_made_anew() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 5]).unwrap();
    let (most, (seen, uses)) = (2, unbounded());
    let counters = PerThread::new(|| Ok::<_, Failure>(0)).discard_if(move |uses| *uses == most);
    let handler = counters.handler(move |_: &Task, uses| {
        *uses += 1;
        Ok(seen.send(*uses)?)
    });
    db.queue().run_inline(&handler).unwrap();
    assert_eq!(Vec::from_iter(uses.try_iter()), [1, 2, 1, 2, 1]);
}

#[test]
fn a_client_that_was_lent_outside_a_worker_does_not_outlive_its_use() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 3]).unwrap();
    let (broker, queue, made) = (db.broker.clone(), db.queue(), Arc::new(AtomicUsize::new(0)));
    let count = made.clone();
    let clients = PerThread::new(move || (count.fetch_add(1, SeqCst), broker.open_client()).1);
    let handler = clients.handler(|_: &Task, client| Ok(client.batch_execute("SELECT 1")?));
    // The process would abort if the end of this thread had to drop a client.
    let thread = std::thread::spawn(move || (queue.run_inline(&handler).unwrap().len(), handler(&Task::detached(""))));
    assert_eq!((thread.join().unwrap(), made.load(SeqCst)), ((3, Ok(())), 2));
}

#[test]
fn a_transaction_commits_with_its_ack_and_a_rollback_is_never_followed_by_one() {
    let db = Db::new();
    db.execute("CREATE TABLE pgwake.written (name text UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let names = ["ok", "swallowed", "bad commit", "second try", "late error"];
    db.queue().enqueue_many(names.map(|name| NewTask::new(name).max_attempts(1))).unwrap();
    let (broker, keyed, insert) = (db.broker.clone(), db.keyed(), db.sql("INSERT INTO pgwake.written VALUES ($1)"));
    let handler = PerThread::new(move || broker.open_client()).handler(move |task: &Task, client| {
        let name = std::str::from_utf8(task.payload())?;
        let mut write = |rows: usize, result: Result<(), Failure>| {
            task.ack_transaction(client, |transaction| {
                (0..rows).try_for_each(|_| transaction.execute(&insert, &[&name]).map(drop))?;
                task.follow_up(keyed.envelope("key", name))?;
                result
            })
        };
        match name {
            "ok" => write(1, Ok(())),
            "swallowed" => write(1, Err("no".into())).or(Ok(())),
            "bad commit" => write(2, Ok(())).or(Ok(())),
            "second try" => write(2, Ok(())).or_else(|_| write(1, Ok(()))),
            _ => write(1, Ok(())).and(Err("too late".into())),
        }
    });
    let last = Worker::builder(&db.queue()).threads(1).run_until_empty(handler).unwrap();
    assert_eq!([Ending::Done, Ending::Dead, Ending::Lost].map(|ending| last.count(ending)), [3, 2, 0]);
    assert_eq!(
        rows(&db),
        ["swallowed dead 1", "bad commit dead 1", "ok ready 0", "second try ready 0", "late error ready 0"]
    );
    assert_eq!(db.count("written"), 3);
}

#[test]
fn retry_after_keeps_the_id_and_spends_the_attempt() {
    let db = Db::new();
    let id = db.queue().enqueue(NewTask::new("x").max_attempts(2)).unwrap().id();
    let throttled = |_: &Task| Err(Failure::retry_after("429", NEVER));
    assert_eq!(db.queue().run_inline(&throttled).unwrap().len(), 1);
    assert_eq!(db.count("tasks WHERE attempt = 1 AND last_error = '429' AND due_at > now() + '59 min'"), 1);
    let runs = db.queue().drain_inline(&throttled).unwrap();
    assert_eq!(Vec::from_iter(runs.iter().map(|run| (run.id(), run.ending()))), [(id, Ending::Dead)]);
}

#[test]
fn hooks_nest_around_the_handler_and_see_its_headers_on_every_attempt() {
    let db = Db::new();
    db.queue().enqueue(NewTask::new("x").header("trace", "17")).unwrap();
    let (log, lines) = unbounded();
    let hook = |name: &'static str| {
        let log = log.clone();
        move |call: pgwake::HandlerCall<'_>| {
            log.send(format!("{name} {} {:?}", call.queue(), call.messages()[0].header("trace")))?;
            call.run().inspect_err(|failure| log.send(format!("{name} saw {:?}", failure.message())).unwrap())
        }
    };
    let builder = Worker::builder(&db.queue()).around(hook("outer")).around(hook("inner"));
    builder.run_until_empty(|task| if task.attempt() == 1 { panic!("boom") } else { Ok(()) }).unwrap();
    let (outer, inner) = (r#"outer q Some("17")"#, r#"inner q Some("17")"#);
    let saw = |name| format!(r#"{name} saw Some("the handler panicked: boom")"#);
    assert_eq!(Vec::from_iter(lines.try_iter()), [outer, inner, &saw("inner"), &saw("outer"), outer, inner]);
}

#[test]
fn an_overrun_is_failed_and_its_thread_replaced_up_to_the_cap() {
    let db = Db::new();
    let queue = db.queue().with_lease(NEVER);
    queue.enqueue_many(["first", "second"].map(|name| NewTask::new(name).max_attempts(1))).unwrap();
    let ((release, released), (overran, overruns)) = (unbounded::<()>(), unbounded());
    let builder =
        Worker::builder(&queue).threads(1).timeout(ms(10)).abandon_overruns(ms(10), 1).on_event(move |event| {
            if let Event::Overran { replaced, .. } = event {
                overran.send(replaced).unwrap();
            }
        });
    let worker = builder.start(move |_| released.recv().or(Ok(()))).unwrap();
    assert_eq!([0; 2].map(|_| overruns.recv_timeout(LONG).unwrap()), [true, false]);
    // The worker now expects work, and has no thread with which to find out that there is none.
    assert!(db.broker.cancel(queue.enqueue("cancelled").unwrap().id()).unwrap());
    assert!(worker.wait_until_empty(LONG).unwrap());
    assert_eq!(db.count("tasks WHERE state = 'dead' AND last_error LIKE '%after its timeout%'"), 2);
    assert_eq!((worker.snapshot().stuck(), worker.snapshot().busy()), (2, 0));

    drop(release);
    eventually("both threads return", || worker.snapshot().stuck() == 0);
    assert_eq!(worker.snapshot().count(Ending::Done), 0, "their late results are ignored");
    queue.enqueue("third").unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap());
}

#[test]
fn retries_are_claimed_ahead() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 2000]).unwrap();
    db.execute("UPDATE pgwake.work SET attempt = 3");
    let (claimed, counts) = unbounded();
    let builder = Worker::builder(&db.queue()).threads(1).on_event(move |event| {
        if let Event::Claimed { count, .. } = event {
            claimed.send(count).unwrap();
        }
    });
    assert_eq!(builder.run_until_empty(|_| Ok(())).unwrap().count(Ending::Done), 2000);
    assert!(counts.try_iter().max().unwrap() > 10);
}

#[test]
fn a_client_inside_a_struct_is_replaced_once_its_connection_is_dead() {
    struct Service(Client);
    let db = Db::new();
    db.queue().enqueue_many(["hang up", "x", "x", "x"].map(|name| NewTask::new(name).max_attempts(1))).unwrap();
    let broker = db.broker.clone();
    let handler = PerThread::new(move || broker.open_client().map(Service)).handler(|task: &Task, service| {
        let sql = if task.payload() == b"x" { "SELECT 1" } else { "SELECT pg_terminate_backend(pg_backend_pid())" };
        Ok(service.0.batch_execute(sql)?)
    });
    let endings = Vec::from_iter(db.queue().run_inline(&handler).unwrap().iter().map(|run| run.ending()));
    assert_eq!(endings, [Ending::Dead, Ending::Dead, Ending::Done, Ending::Done]);
}

#[test]
fn a_worker_for_one_queue_takes_a_bulk_handler_or_a_router() {
    let db = Db::new();
    db.queue().enqueue_many(["x"; 6]).unwrap();
    let (seen, sizes) = unbounded();
    let bulk = BulkHandler::new(3, NEVER, move |tasks: &[Task], _| Ok(seen.send(tasks.len())?));
    Worker::builder(&db.queue()).threads(1).handler(bulk).run_until_empty().unwrap();
    assert_eq!(Vec::from_iter(sizes.try_iter()), [3, 3]);

    db.keyed().enqueue("key", NewTask::new("x").job_name("known")).unwrap();
    let router = pgwake::Router::new().raw("known", |_, _| Ok(()));
    assert_eq!(Worker::builder(&db.keyed()).handler(router).run_until_empty().unwrap().count(Ending::Done), 1);
}

#[test]
fn events_and_log_lines_name_the_job_the_tenant_and_the_attempt() {
    crate::support::alone::alone(|port| {
        let broker = pgwake::Broker::builder(&crate::support::server::url_at(port)).schema("named_events");
        let broker = broker.connect().unwrap();
        broker.migrate().unwrap();
        let queue = broker.keyed_queue("k").unwrap().with_retry_backoff(pgwake::Backoff::fixed(ms(1)));
        let message = |job| ("key", NewTask::new("x").job_name(job).tenant("acme").max_attempts(2));
        let id = queue.enqueue_many(["good", "bad"].map(message)).unwrap()[1].id();
        let (ended, endings) = unbounded();
        let worker = Worker::builder(&queue).on_event(move |event| {
            if let Event::Ended { job_name, tenant, attempt, ending, .. } = event {
                ended.send(format!("{} {} {attempt} {ending:?}", job_name.unwrap(), tenant.unwrap())).unwrap();
            }
        });
        let router = pgwake::Router::new().raw("good", |_, _| Ok(())).raw("bad", |_, _| Err("no".into()));
        worker.threads(1).handler(router).run_until_empty().unwrap();
        assert_eq!(Vec::from_iter(endings.try_iter()), ["bad acme 1 Retry", "bad acme 2 Dead"]);
        let line = format!(r#"task {id} of queue "k" (job "bad", tenant "acme", attempt 2) is dead: "no""#);
        assert!(crate::support::alone::whole_log().contains(&line));
    });
}

//! What wake-ups cost and save.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use pgwake::crossbeam_channel::unbounded;
use pgwake::{Backoff, Batch, Broker, Ending, NewTask, Task, Worker};

use crate::common::{self, broker, fill, report};
use crate::support::db::await_listening;
use crate::support::{LONG, eventually, ms};

/// A workflow that passes between a keyed and a plain queue 20 times.
pub fn hops() {
    let server = &common::server();
    let setups = [("listening", true), ("polling", false)].map(|(schema, listen)| {
        broker(&server.url(), schema);
        let builder =
            Broker::builder(&server.url()).schema(schema).listen(listen).poll_backoff(Backoff::fixed(ms(100)));
        let broker = builder.connect().unwrap();
        let (orders, steps) = (broker.keyed_queue("orders").unwrap(), broker.queue("steps").unwrap());
        let ((finish, finished), to_orders, to_steps) = (unbounded(), orders.clone(), steps.clone());
        let workers = [
            Worker::builder(&steps)
                .start(move |task: &Task| Ok(task.follow_up(to_orders.envelope("order", [task.payload()[0] + 1]))?)),
            Worker::builder(&orders).start(move |batch: &Batch| match batch.messages()[0].payload()[0] {
                20.. => Ok(finish.send(())?),
                hop => Ok(batch.follow_up(to_steps.envelope([hop + 1]))?),
            }),
        ];
        (orders, finished, workers.map(Result::unwrap))
    });
    let times: [f64; 2] = common::medians(7, |index| {
        thread::sleep(ms(200));
        let (orders, finished, _) = &setups[index];
        common::seconds(|| orders.enqueue("order", [0]).map(|_| finished.recv().unwrap()).unwrap()) * 1e3
    });
    report("20 hops, listening", times[0], times[0], "ms");
    report("20 hops, polling every 100 ms", times[1], times[0], "ms");
}

pub fn reply() {
    let server = &common::server();
    let (client, (began, beginnings)) = (broker(&server.url(), "s"), unbounded());
    let queue = client.queue("q").unwrap();
    let handler = move |task: &Task| Ok(began.send(Instant::now()).map(|()| task.set_result("reply"))??);
    let _worker = Worker::builder(&broker(&server.url(), "s").queue("q").unwrap()).start(handler).unwrap();
    await_listening(&client);
    let times: [f64; 2] = common::medians(300, |with_reply| {
        thread::sleep(ms(10));
        let sent = Instant::now();
        let id = queue.enqueue(NewTask::new("request").keep(LONG)).unwrap().id();
        let replied = (with_reply == 1).then(|| client.wait(id, LONG).unwrap()).map(|_| Instant::now());
        (replied.unwrap_or(sent).max(beginnings.recv().unwrap()) - sent).as_secs_f64() * 1e3
    });
    report("one way", times[0], times[0], "ms");
    report("request and reply", times[1], times[0], "ms");
}

/// 32 connections that enqueue in transactions of their own, on a disk that takes 1 ms longer to flush.
pub fn notify() {
    let server = &common::server();
    server.configure(&["commit_delay = 1000", "commit_siblings = 0"]);
    server.reload();
    let queue = broker(&server.url(), "s").queue("q").unwrap();
    let mut clients = Vec::from_iter((0..32).map(|_| server.client()));
    let mut listener = server.client();
    listener.batch_execute("LISTEN s").unwrap();
    let ways = ["no notification", "pgwake's notifications", "NOTIFY in every transaction"];
    let rates: [f64; 3] = common::medians(3, |way| {
        let (count, start) = (AtomicU64::new(0), Instant::now());
        let produce = |client: &mut pgwake::postgres::Client| {
            while start.elapsed() < Duration::from_secs(2) {
                let mut transaction = client.transaction().unwrap();
                queue.enqueue_in(&mut transaction, NewTask::new("x").notify(way == 1)).unwrap();
                if way == 2 {
                    transaction.batch_execute("NOTIFY s").unwrap();
                }
                transaction.commit().unwrap();
                count.fetch_add(1, Relaxed);
            }
        };
        thread::scope(|scope| clients.iter_mut().for_each(|client| drop(scope.spawn(|| produce(client)))));
        listener.batch_execute("SELECT 1").unwrap();
        count.into_inner() as f64 / start.elapsed().as_secs_f64()
    });
    ways.iter().zip(rates).for_each(|(way, rate)| report(way, rate, rates[0], "commits/s"));
}

/// Brokers share nothing, so each stands for a process.
pub fn processes() {
    let server = &common::server();
    let (queue, mut client) = (broker(&server.url(), "s").queue("q").unwrap(), server.client());
    let mut claims_during = |work: &dyn Fn()| {
        let before = common::statements(&mut client, "postgres", ".claim_v2(");
        work();
        common::statements(&mut client, "postgres", ".claim_v2(") - before
    };
    let start = |count: usize, pause: Duration| {
        Vec::from_iter((0..count).map(|_| {
            let broker = broker(&server.url(), "s");
            await_listening(&broker);
            Worker::builder(&broker.queue("q").unwrap()).threads(2).start(move |task| Ok(task.sleep(pause)?)).unwrap()
        }))
    };
    let done = |workers: &[Worker]| workers.iter().map(|worker| worker.snapshot().count(Ending::Done)).sum::<u64>();

    let idle = start(50, Duration::ZERO);
    let one_by_one = || (0..40).for_each(|_| queue.enqueue("x").map(|_| thread::sleep(ms(100))).unwrap());
    // A new connection is slow in its first claims, so this round is not counted.
    one_by_one();
    report("50 idle workers, one task", claims_during(&one_by_one) / 40.0, 50.0, "claims");
    assert_eq!(done(&idle), 80);
    drop(idle);

    fill(&queue, 100_000, |_| "x".into());
    let busy = start(4, ms(2));
    eventually("they are under way", || done(&busy) > 2000);
    let per_task: [f64; 2] = common::medians(3, |notify| {
        let before = done(&busy);
        let stream = || {
            (0..500).for_each(|_| {
                queue.enqueue(NewTask::new("x").notify(notify == 1)).map(|_| thread::sleep(ms(1))).unwrap()
            })
        };
        claims_during(&stream) * 1000.0 / (done(&busy) - before) as f64
    });
    report("4 busy workers, silent enqueues", per_task[0], per_task[0], "claims/1000");
    report("4 busy workers, notifying enqueues", per_task[1], per_task[0], "claims/1000");
}

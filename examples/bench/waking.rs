//! What wake-ups cost and save.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use pgwake::crossbeam_channel::unbounded;
use pgwake::{Backoff, Batch, Broker, NewTask, Task, Worker};

use crate::common::{self, broker, report};
use crate::support::db::await_listening;
use crate::support::{LONG, ms};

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

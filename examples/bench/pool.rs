//! A pool of many queues beside a worker of one: drain, typed jobs, idle load, pickup and weights.

use std::time::{Duration, Instant};

use pgwake::crossbeam_channel::{Receiver, unbounded};
use pgwake::{Broker, Ending, Job, NewTask, PoolBuilder, Queue, QueueOptions, Router, Task, WakeMode, Worker};

use crate::common::{self, broker, fill, table};
use crate::support::server::Server;
use crate::support::{eventually, ms};

const THREADS: usize = 24;
const BACKLOG: usize = 100_000;

#[derive(serde::Serialize, serde::Deserialize)]
struct Small {
    id: usize,
}

impl Job for Small {
    const NAME: &'static str = "small";
}

pub fn run() {
    common::run_parts(&[("drain", drains), ("queues", many_queues), ("weights", weights), ("idle", idle_queues)]);
}

fn queues(broker: &Broker, count: usize) -> Vec<Queue> {
    (0..count).map(|n| broker.queue(&format!("q{n}")).unwrap()).collect()
}

fn drains(server: &Server) {
    let broker = broker(&server.url(), "drain");
    let rates: [f64; 3] = common::medians(5, |case| {
        let (queues, typed) = (queues(&broker, if case == 1 { 10 } else { 1 }), case == 2);
        let task = |id| if typed { NewTask::job(&Small { id }) } else { NewTask::json(&Small { id }) }.unwrap();
        server.client().batch_execute("TRUNCATE drain.work").unwrap();
        queues.iter().for_each(|queue| fill(queue, BACKLOG / queues.len(), task));
        let add = |pool: PoolBuilder, queue| match typed {
            true => pool.queue(queue, Router::new().job(|_: Small, _| Ok(()))),
            false => pool.queue(queue, |_: &Task| Ok(())),
        };
        let pool = queues.iter().fold(Worker::pool().threads(THREADS), add);
        BACKLOG as f64 / common::seconds(|| drop(pool.run_until_empty().unwrap()))
    });
    table(["one queue", "ten queues in one pool", "one queue of typed jobs"], rates, "tasks/s");
}

/// Each queue has ten tasks in both cases, so that the claims are of the same size and only their number differs.
fn many_queues(server: &Server) {
    let counts = [1000, 10_000].map(common::scaled);
    let rates: [f64; 2] = common::medians(3, |case| {
        let broker = broker(&server.url(), "many");
        let (queues, tasks) = (queues(&broker, counts[case]), 10 * counts[case]);
        let sql =
            "SELECT many.enqueue_many('q' || n, array_fill('x'::bytea, '{10}')) FROM generate_series(0, $1 - 1) n";
        server.client().execute(sql, &[&i32::try_from(counts[case]).unwrap()]).unwrap();
        server.client().batch_execute("CHECKPOINT").unwrap();
        let pool =
            queues.iter().fold(Worker::pool().threads(THREADS), |pool, queue| pool.queue(queue, |_: &Task| Ok(())));
        let seconds = common::seconds(|| assert_eq!(pool.run_until_empty().unwrap().count(Ending::Done), tasks as u64));
        broker.close();
        common::drop_schema(&mut server.client(), "many");
        tasks as f64 / seconds
    });
    table([&format!("{} queues", counts[0]), &format!("{} queues", counts[1])], rates, "tasks/s");
}

fn weights(server: &Server) {
    let broker = broker(&server.url(), "weights");
    for (case, work, backlog) in [("empty", Duration::ZERO, BACKLOG), ("5 ms", ms(5), 6000)] {
        server.client().batch_execute("TRUNCATE weights.work").unwrap();
        let queues = queues(&broker, 2);
        queues.iter().for_each(|queue| fill(queue, backlog, |_| "x".into()));
        let handler = move |_: &Task| {
            std::thread::sleep(work);
            Ok(())
        };
        let pool = Worker::pool().threads(8).queue(&queues[0], handler);
        let worker = pool.queue_with(&queues[1], QueueOptions::new().weight(3), handler).start().unwrap();
        // Both queues still have a backlog at this point.
        eventually("half is done", || worker.snapshot().count(Ending::Done) >= backlog as u64);
        let last = worker.shutdown(Duration::from_secs(10)).unwrap();
        println!("weights of 1 and 3, with {case} tasks");
        table(["weight 1", "weight 3"], [0, 1].map(|n| last.queues()[n].count(Ending::Done) as f64), "tasks");
    }
}

/// Starts a pool whose handlers report when they begin.
fn idle_pool(broker: &Broker, count: usize) -> (Worker, Receiver<Instant>) {
    let (began, beginnings) = unbounded();
    let handler = move |_: &Task| Ok(began.send(Instant::now())?);
    let add = |pool: PoolBuilder, queue| pool.queue(queue, handler.clone());
    let worker = queues(broker, count).iter().fold(Worker::pool().threads(THREADS), add).start().unwrap();
    eventually("the pool listens", || worker.snapshot().wake_mode() == WakeMode::Listening);
    (worker, beginnings)
}

fn idle_queues(server: &Server) {
    let idle = common::scaled_seconds(60);
    // The pool has a database to itself, so that only its statements and connections are counted.
    let mut client = server.client();
    client.batch_execute("CREATE DATABASE idle").unwrap();
    let url = format!("{}?dbname=idle", server.url());
    broker(&url, "many").close();
    let (_many, many_began) = idle_pool(&Broker::builder(&url).schema("many").connect().unwrap(), 1000);
    std::thread::sleep(Duration::from_secs(5));
    let before = common::statements(&mut client, "idle", "");
    std::thread::sleep(idle);
    let rate = (common::statements(&mut client, "idle", "") - before) / idle.as_secs_f64();
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = 'idle' AND backend_type = 'client backend'";
    let connections: i64 = client.query_one(sql, &[]).unwrap().get(0);
    println!("1,000 idle queues for {idle:?}: {connections} connections, {rate:.3} statements/s");

    println!("median pickup from another broker");
    let (_one, one_began) = idle_pool(&broker(&url, "one"), 1);
    let cases = [(queues(&broker(&url, "one"), 1), one_began), (queues(&broker(&url, "many"), 1000), many_began)];
    let pickups: [f64; 2] = common::medians(501, |case| {
        let (queues, began) = &cases[case];
        std::thread::sleep(ms(5));
        let start = Instant::now();
        queues[fastrand::usize(..queues.len())].enqueue("x").unwrap();
        (began.recv().unwrap() - start).as_secs_f64() * 1e3
    });
    table(["one queue", "1,000 queues in one pool"], pickups, "ms");
}

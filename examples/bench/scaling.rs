//! Several servers, and many worker processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use pgwake::crossbeam_channel::{Receiver, unbounded};
use pgwake::{Broker, Task, Worker};

use crate::common::{self, broker, report, table};
use crate::shards::Shards;
use crate::support::pgbouncer::PgBouncer;
use crate::support::server::Server;
use crate::support::{LONG, eventually, ms};

/// Producers on one server and on two, and then on two of which one has crashed. One pool serves the queues.
///
/// A server's flush takes 20 ms, and its producers share one connection. Their batches are too large to share a
/// statement, so each needs a flush, and flushes bound each server's rate.
pub fn shards() {
    let servers = [0; 3].map(|_| Server::start(&["commit_delay = 20000", "commit_siblings = 0"]));
    servers.iter().for_each(|server| broker(&server.url(), "pgwake").close());
    let connect = |server: &Server, connections| {
        Broker::builder(&server.url()).max_connections(connections).timeout(ms(500)).connect().unwrap()
    };
    let (producers, consumers) = (servers.each_ref().map(|s| connect(s, 1)), servers.each_ref().map(|s| connect(s, 8)));
    let handled = Arc::new([0; 3].map(AtomicU64::new));
    let mut pool = Worker::pool().threads(8);
    for (index, broker) in consumers.iter().enumerate() {
        let handled = handled.clone();
        pool = pool.queue(&broker.queue("q").unwrap(), move |_: &Task| {
            handled[index].fetch_add(1, Relaxed);
            Ok(())
        });
    }
    let _worker = pool.start().unwrap();

    let one = Shards::new([("a", &producers[0])], "q").unwrap();
    let two = Shards::new([("b", &producers[1]), ("c", &producers[2])], "q").unwrap();
    let rates: [f64; 2] = common::medians(5, |case| produce([&one, &two][case]));
    table(["enqueues on one server", "on two"], rates, "tasks/s");

    let handled_on_b = || {
        let before = handled[1].load(Relaxed);
        let seconds = common::seconds(|| _ = produce(&two));
        (handled[1].load(Relaxed) - before) as f64 / seconds
    };
    let together = common::median([0; 3].map(|_| handled_on_b()));
    servers[2].crash();
    let alone = common::median([0; 3].map(|_| handled_on_b()));
    table(["tasks run from one of two servers", "while the other is down"], [together, alone], "tasks/s");
}

/// Enqueues for 32 tenants, each from its own thread, and returns the confirmed tasks a second.
fn produce(shards: &Shards) -> f64 {
    let (confirmed, start, time) = (AtomicU64::new(0), Instant::now(), Duration::from_secs(3));
    thread::scope(|scope| {
        for tenant in 0..32 {
            let (queue, confirmed) = (shards.queue_for(&format!("tenant {tenant}")), &confirmed);
            scope.spawn(move || {
                while start.elapsed() < time {
                    let sent = queue.enqueue_many(["x"; 101]).map_or(0, |sent| sent.len() as u64);
                    confirmed.fetch_add(if start.elapsed() < time { sent } else { 0 }, Relaxed);
                }
            });
        }
    });
    confirmed.into_inner() as f64 / time.as_secs_f64()
}

/// Worker processes of one schema. Each prints a line when a handler starts, and ends when its input closes.
struct Fleet {
    children: Vec<Child>,
    starts: Receiver<Instant>,
    producer: pgwake::Queue,
}

impl Fleet {
    fn start(server: &Server, pooler: &PgBouncer, schema: &str, count: usize) -> Self {
        broker(&server.url(), schema).close();
        let (started, starts) = unbounded();
        let spawn = |_| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["processes", "--child", &pooler.url(), &server.url(), schema]);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let (lines, started) = (BufReader::new(child.stdout.take().unwrap()).lines(), started.clone());
            thread::spawn(move || lines.map(|_| Instant::now()).try_for_each(|at| started.send(at)));
            child
        };
        let children = (0..count).map(spawn).collect();
        let listening = format!("SELECT count(*) = {count} FROM {schema}.workers WHERE wake_mode = 'listening'");
        eventually("all workers listen", || server.client().query_one(&listening, &[]).unwrap().get(0));
        let producer = Broker::builder(&pooler.url()).schema(schema).connect().unwrap().queue("q").unwrap();
        Self { children, starts, producer }
    }

    /// The milliseconds from just before an enqueue to its handler. It then waits for the polls that the task causes.
    fn pickup(&self) -> f64 {
        let start = Instant::now();
        self.producer.enqueue("x").unwrap();
        let millis = (self.starts.recv_timeout(LONG).unwrap() - start).as_secs_f64() * 1e3;
        thread::sleep(ms(100));
        millis
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| child.stdin = None);
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}

fn child(url: &str, listener_url: &str, schema: &str) {
    let broker = Broker::builder(url).listener_url(listener_url).schema(schema).connect().unwrap();
    let handler = |_: &Task| {
        println!();
        Ok(())
    };
    let _worker = Worker::builder(&broker.queue("q").unwrap()).threads(2).start(handler).unwrap();
    std::io::stdin().lines().for_each(drop);
}

/// A lone worker process and 100 on one queue, behind PgBouncer in transaction mode, with direct listeners.
pub fn processes() {
    const WORKERS: usize = 100;
    if let [flag, url, listener_url, schema] = &common::arguments()[..]
        && flag == "--child"
    {
        return child(url, listener_url, schema);
    }
    let server = &common::server();
    let (pooler, mut client) = (PgBouncer::start(server, "transaction", 10), server.client());
    let pickups = |fleet: &Fleet, count: usize| common::median((0..count).map(|_| fleet.pickup()));

    let lone = Fleet::start(server, &pooler, "lone", 1);
    pickups(&lone, 20);
    let alone = pickups(&lone, 100);
    report("pickup by a lone worker", alone, alone, "ms");
    report(
        "the same beside 99 connections that only listen",
        beside_listeners(server, || pickups(&lone, 100)),
        alone,
        "ms",
    );
    drop(lone);

    let many = Fleet::start(server, &pooler, "many", WORKERS);
    // A worker learns from its heartbeat how many others there are, and an idle one sends that every 15 s.
    thread::sleep(Duration::from_secs(16));
    let (idle, before) = (Duration::from_secs(30), common::statements(&mut client, "postgres", ""));
    thread::sleep(idle);
    let rate = (common::statements(&mut client, "postgres", "") - before) / idle.as_secs_f64();
    let sql = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'";
    let connections: i64 = client.query_one(sql, &[]).unwrap().get(0);
    println!("  {WORKERS} idle workers: {connections} server connections, {rate:.1} statements/s");

    for (case, tasks) in [("the first 20 tasks", 20), ("the next 200", 200)] {
        let counts = |client: &mut _| [".poll(", "pg_notify"].map(|text| common::statements(client, "postgres", text));
        let (before, pickup, after) = (counts(&mut client), pickups(&many, tasks), counts(&mut client));
        let [claims, notices] = [0, 1].map(|index| (after[index] - before[index]) / tasks as f64);
        report(&format!("pickup among {WORKERS} workers, {case}"), pickup, alone, "ms");
        println!("    each caused {claims:.1} claims and {notices:.1} other notifications");
    }
}

/// Measures while 99 connections receive the lone worker's notifications and do nothing about them.
fn beside_listeners(server: &Server, measure: impl FnOnce() -> f64) -> f64 {
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..99 {
            let (mut client, stopped) = (server.client(), &stopped);
            client.batch_execute("LISTEN lone").unwrap();
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    client.notifications().timeout_iter(ms(500)).next().unwrap();
                }
            });
        }
        let figure = measure();
        stopped.store(true, Relaxed);
        figure
    })
}

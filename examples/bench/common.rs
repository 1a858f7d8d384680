//! What the benchmarks share: a server, interleaved rounds, and a table of ratios.
//!
//! ```text
//! let server = common::server();
//! let queues = ["a", "b"].map(|schema| common::broker(&server.url(), schema).queue("q").unwrap());
//! let times: [f64; 2] = common::medians(5, |case| common::seconds(|| work(&queues[case])));
//! common::table(["the baseline", "the feature"], times, "s");
//! ```

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pgwake::postgres::Client;
use pgwake::postgres::error::SqlState;
use pgwake::{Broker, NewTask, Queue};

use crate::support::server::Server;

pub const MIB: f64 = 1024.0 * 1024.0;

/// The arguments after the benchmark's name.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(2).collect()
}

/// The share of its full size at which a benchmark runs: the argument that is a number, or else 1.
pub fn scale() -> f64 {
    arguments().iter().find_map(|argument| argument.parse().ok()).unwrap_or(1.0)
}

pub fn scaled(count: usize) -> usize {
    (count as f64 * scale()).ceil() as usize
}

pub fn scaled_seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds).mul_f64(scale())
}

/// A piece of a benchmark that can run by itself, and its name.
pub type Part = (&'static str, fn(&Server));

/// Runs the parts that the arguments name, or all of them, each on a new server.
pub fn run_parts(parts: &[Part]) {
    let named = Vec::from_iter(arguments().into_iter().filter(|argument| argument.parse::<f64>().is_err()));
    let known = Vec::from_iter(parts.iter().map(|part| part.0));
    named.iter().for_each(|name| assert!(known.contains(&name.as_str()), "{name:?} is none of {known:?}"));
    for (name, part) in parts.iter().filter(|(name, _)| named.is_empty() || named.iter().any(|named| named == name)) {
        println!("{name}");
        part(&server());
    }
}

/// The `pgwake` command: the first argument, or else the one that was built with the same profile as this program.
pub fn pgwake_binary() -> PathBuf {
    let beside_us = || std::env::current_exe().unwrap().parent().unwrap().with_file_name("pgwake");
    let path = arguments().first().map_or_else(beside_us, PathBuf::from);
    assert!(path.is_file(), "{path:?} is missing; run `cargo build --release --all-features`");
    path
}

/// A throwaway server with default durability and autovacuum, which counts its statements.
pub fn server() -> Server {
    let server = Server::start(&["shared_preload_libraries = pg_stat_statements", "max_connections = 400"]);
    server.client().batch_execute("CREATE EXTENSION pg_stat_statements").unwrap();
    server
}

/// A broker with the default options, on a migrated schema.
pub fn broker(url: &str, schema: &str) -> Broker {
    let broker = Broker::builder(url).schema(schema).connect().unwrap();
    broker.migrate().unwrap();
    broker
}

/// Drops a schema, and tries again if that deadlocks with the upkeep of a broker that is still open.
pub fn drop_schema(client: &mut Client, schema: &str) {
    while let Err(error) = client.batch_execute(&format!("DROP SCHEMA {schema} CASCADE")) {
        assert_eq!(error.code(), Some(&SqlState::T_R_DEADLOCK_DETECTED), "{error}");
    }
}

/// Enqueues `count` tasks in large batches. `task` is given the numbers from zero.
pub fn fill(queue: &Queue, count: usize, task: impl Fn(usize) -> NewTask) {
    for first in (0..count).step_by(50_000) {
        queue.enqueue_many((first..count.min(first + 50_000)).map(&task)).unwrap();
    }
}

/// Runs `measure` while eight threads call `enqueue` up to `rate` times a second, with the numbers from zero. Also
/// returns the rate reached.
pub fn with_producers<T>(rate: f64, enqueue: impl Fn(usize) + Sync, measure: impl FnOnce() -> T) -> (f64, T) {
    let (sent, stopped, start) = (AtomicUsize::new(0), AtomicBool::new(false), Instant::now());
    let produce = || {
        while !stopped.load(Relaxed) {
            let number = sent.fetch_add(1, Relaxed);
            std::thread::sleep(Duration::from_secs_f64(number as f64 / rate).saturating_sub(start.elapsed()));
            enqueue(number);
        }
    };
    let figure = std::thread::scope(|scope| {
        (0..8).for_each(|_| drop(scope.spawn(produce)));
        // The scope waits for the producers, so they must stop even if the measurement panics.
        let figure = std::panic::catch_unwind(std::panic::AssertUnwindSafe(measure));
        stopped.store(true, Relaxed);
        figure.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    (sent.into_inner() as f64 / start.elapsed().as_secs_f64(), figure)
}

/// The size of a schema's tables and indexes.
pub fn schema_bytes(client: &mut Client, schema: &str) -> f64 {
    let sql = "SELECT sum(pg_total_relation_size(oid))::float8 FROM pg_class
               WHERE relnamespace = $1::text::regnamespace AND relkind = 'r'";
    client.query_one(sql, &[&schema]).unwrap().get(0)
}

/// How many statements that contain `text` the server has run in `database`.
pub fn statements(client: &mut Client, database: &str, text: &str) -> f64 {
    let sql = "SELECT coalesce(sum(calls), 0)::float8 FROM pg_stat_statements JOIN pg_database d ON d.oid = dbid
               WHERE datname = $1 AND toplevel AND strpos(query, $2) > 0 AND strpos(query, 'pg_stat_') = 0";
    client.query_one(sql, &[&database, &text]).unwrap().get(0)
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Measures the contenders in turn, `rounds` times, so that changes in the machine's speed affect all alike.
pub fn medians<const N: usize>(rounds: usize, mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let rounds = Vec::from_iter((0..rounds).map(|_| std::array::from_fn::<_, N, _>(&mut measure)));
    std::array::from_fn(|contender| median(rounds.iter().map(|round| round[contender])))
}

/// Prints each case's figure, and its ratio to the first.
pub fn table<const N: usize>(cases: [&str; N], figures: [f64; N], unit: &str) {
    cases.iter().zip(figures).for_each(|(case, figure)| report(case, figure, figures[0], unit));
}

/// Prints one figure, and its ratio to the baseline.
pub fn report(case: &str, figure: f64, baseline: f64, unit: &str) {
    println!("  {case:<52} {figure:>10.2} {unit:<12} {:>6.2}x", figure / baseline);
}

/// The processor time that this process has used.
pub fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

/// A running process's peak resident memory. Linux only.
pub fn peak_mib(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

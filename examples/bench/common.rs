//! What the benchmarks share: a server, interleaved rounds, and a table of ratios.
//!
//! ```text
//! let server = common::server();
//! let queues = ["a", "b"].map(|schema| common::broker(&server.url(), schema).queue("q").unwrap());
//! let times: [f64; 2] = common::medians(5, |case| common::seconds(|| work(&queues[case])));
//! common::table(["the baseline", "the feature"], times, "s");
//! ```

use std::path::PathBuf;
use std::time::{Duration, Instant};

use pgwake::postgres::Client;
use pgwake::{Broker, NewTask, Queue};

use crate::support::server::Server;

/// The arguments after the benchmark's name.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(2).collect()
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

/// Enqueues `count` tasks in large batches. `task` is given the numbers from zero.
pub fn fill(queue: &Queue, count: usize, task: impl Fn(usize) -> NewTask) {
    for first in (0..count).step_by(50_000) {
        queue.enqueue_many((first..count.min(first + 50_000)).map(&task)).unwrap();
    }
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

/// This process's peak resident memory. Linux only.
pub fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

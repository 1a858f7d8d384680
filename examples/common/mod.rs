//! What the benchmarks share: a server that counts statements, and ways to report figures.

#![allow(dead_code, reason = "each example uses a part")]

#[path = "../../tests/support/mod.rs"]
pub mod support;

use std::time::{Duration, Instant};

use pgwake::Broker;
use pgwake::postgres::Client;
use support::server::Server;

/// A throwaway server with default durability and autovacuum.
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

/// Measures the contenders in turn, `rounds` times, so that the machine's moods hit all alike.
pub fn medians<const N: usize>(rounds: usize, mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let rounds = Vec::from_iter((0..rounds).map(|_| std::array::from_fn::<_, N, _>(&mut measure)));
    std::array::from_fn(|contender| median(rounds.iter().map(|round| round[contender])))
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

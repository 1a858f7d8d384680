//! The benchmarks: `cargo run --release --all-features --example bench -- NAME [ARGUMENT...]`.
//!
//! Each starts a server of its own, and prints its figures beside a baseline from the same run. Without a
//! name, the program lists them. To add one, write a module on the helpers in `common.rs` and add it to `BENCHMARKS`.

#[path = "../../tests/support/mod.rs"]
mod support;

#[path = "../shards/shards.rs"]
#[expect(dead_code, reason = "the example uses the rest")]
mod shards;

mod buffers;
mod burst;
mod charts;
mod cli;
mod common;
#[cfg(feature = "web")]
mod dashboard;
mod drain;
mod groups;
mod idle;
mod limits;
mod link;
#[cfg(feature = "local")]
mod local;
mod lookup;
mod operator;
mod peers;
mod pollers;
#[cfg(feature = "json")]
mod pool;
mod runner;
mod scaling;
mod shapes;
mod steady;
mod steps;
mod waiting;
mod waking;

use std::process::{Command, ExitCode};

/// What `all` does with a benchmark.
#[derive(Clone, Copy)]
enum InAll {
    /// It runs the benchmark and shows the output.
    Run,
    /// It leaves the benchmark out, because that is very slow or measures nothing by itself.
    Skip,
}

/// A subcommand's name, its function, its part in `all`, and what it measures.
type Benchmark = (&'static str, fn(), InAll, &'static str);

#[rustfmt::skip]
const BENCHMARKS: &[Benchmark] = &[
    ("backlog", drain::backlog, InAll::Run, "time and memory of a drain as the tables grow"),
    ("buffers", buffers::run, InAll::Run, "buffers for a claim after two minutes of an open snapshot; SCALE"),
    ("cli", cli::run, InAll::Run, "`pgwake work` beside xargs; the argument is the pgwake binary"),
    ("groups", groups::run, InAll::Run, "a group beside plain tasks, and a replacing enqueue beside a deduplicating one"),
    ("hops", waking::hops, InAll::Run, "a workflow of 20 hops, listening and polling"),
    ("idle", idle::run, InAll::Run, "an idle worker's statements and writes in two minutes; SCALE"),
    ("keys", lookup::keys, InAll::Run, "a keyed fetch as keys and messages grow"),
    ("limits", limits::run, InAll::Run, "what limits and tenants cost; any of drain, tenants, mix, blocked, buffers, newcomer, slots and rate; SCALE"),
    ("listing", lookup::listing, InAll::Run, "one page of a listing as the queue grows"),
    #[cfg(feature = "local")]
    ("local", local::run, InAll::Run, "the start of a local server, and of an isolated broker for a test"),
    ("memory", drain::memory, InAll::Run, "a worker's memory after four million tasks and after 50,000; SCALE"),
    ("notify", waking::notify, InAll::Run, "what notifications cost transactional enqueues"),
    ("operator", operator::questions, InAll::Run, "overview and searches in 200 queues; the argument is the number of tasks"),
    ("payloads", drain::payloads, InAll::Run, "a worker's memory with large payloads"),
    ("pollers", pollers::run, InAll::Run, "the scaler beside fixed numbers of pollers"),
    #[cfg(feature = "json")]
    ("pool", pool::run, InAll::Run, "a pool of many queues beside one queue; any of drain, queues, weights and idle; SCALE"),
    ("processes", scaling::processes, InAll::Run, "100 worker processes behind PgBouncer beside a lone one"),
    ("recording", operator::recording, InAll::Run, "what recording metrics costs a drain; the argument is the number of tasks"),
    ("reply", waking::reply, InAll::Run, "request and reply beside a one-way task"),
    ("shapes", shapes::drains, InAll::Run, "drains of keys, priorities, outcomes and retries beside plain tasks; SCALE"),
    ("shards", scaling::shards, InAll::Run, "enqueues on two servers with slow flushes beside one, and the loss of one"),
    ("pickups", shapes::pickups, InAll::Run, "pickup beside running tasks, dead rows and an old snapshot"),
    ("loaded", shapes::under_load, InAll::Run, "pickup within one process, and at half of the top steady rate"),
    ("run", runner::speed, InAll::Run, "`pgwake run` beside xargs and GNU parallel; the argument is the pgwake binary"),
    ("run-memory", runner::memory, InAll::Run, "the memory of `pgwake run` with 100,000 inputs and with a million"),
    ("run-start", runner::start, InAll::Run, "how soon `pgwake run` starts its first job"),
    ("steps", steps::run, InAll::Run, "a step beside an enqueue, a resolve beside a pickup, and a million suspended tasks"),
    ("waiting", waiting::run, InAll::Run, "pickup and idle load of four ways to wait; the argument is the idle seconds"),

    #[cfg(feature = "web")]
    ("dashboard", dashboard::run, InAll::Skip, "each page on 10,000 tasks and on 5,000,000, or as many as the argument"),
    ("peers", peers::run, InAll::Skip, "pgwake beside other queues; any of pickup, drain, single, bulk, together, snapshot and idle; SCALE"),
    ("burst", burst::run, InAll::Skip, "disk for a task in 40 s at the top rate, and what is left five minutes later; SCALE"),
    ("steady", steady::with_vacuum, InAll::Skip, "ten minutes of steady load"),
    ("snapshot", steady::with_old_snapshot, InAll::Skip, "the same while a transaction holds an old snapshot"),
    ("link", link::run, InAll::Skip, "a proxy with 5 ms of delay before the loopback port in the argument"),
    ("charts", charts::draw, InAll::Skip, "redraws the chart from its CSV file"),
    ("all", all, InAll::Skip, "runs the first group"),
];

fn main() -> ExitCode {
    let name = std::env::args().nth(1).unwrap_or_default();
    let Some((_, run, ..)) = BENCHMARKS.iter().find(|benchmark| benchmark.0 == name) else {
        eprintln!("usage: bench NAME [ARGUMENT...]\n");
        BENCHMARKS.iter().for_each(|(name, .., about)| eprintln!("  {name:<12} {about}"));
        eprintln!("\nSCALE is a number such as 0.1, which runs a benchmark at that share of its size.");
        return ExitCode::from(2);
    };
    run();
    ExitCode::SUCCESS
}

/// Runs each benchmark in a process of its own, so that none inherits another's threads or memory.
fn all() {
    let mut failed = Vec::new();
    for &(name, ..) in BENCHMARKS.iter().filter(|benchmark| matches!(benchmark.2, InAll::Run)) {
        println!("{name}");
        let succeeded = Command::new(std::env::current_exe().unwrap()).arg(name).status().unwrap().success();
        failed.extend((!succeeded).then_some(name));
    }
    assert!(failed.is_empty(), "these benchmarks failed: {failed:?}");
}

//! pgwake beside the strongest other queues on PostgreSQL, which take turns at the same workloads.
//!
//! Their adapters are in `examples/peers`, and `./dev bench peers` builds them. If `PEERS_BASELINE` names another
//! build of `peer_adapter`, the drain also compares that with this one.

mod adapter;

use std::thread::sleep;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use self::adapter::Peer::{Awa, Baseline, Graphile, Pgqueuer, Pgwake, River, RiverTuned};
use self::adapter::{Installation, PATIENCE, Peer};
use crate::common::{self, median, scaled};
use crate::support::ms;
use crate::support::server::Server;

const ROUNDS: usize = 3;
const HANDLERS: usize = 24;
const PRODUCERS: usize = 8;
const BACKLOG: usize = 50_000;
const BATCH: usize = 1000;

/// This makes a payload of 256 bytes while its id has five digits.
const PADDING: usize = 235;

pub fn run() {
    common::run_parts(&[
        ("pickup", pickup),
        ("drain", drain),
        ("single", single),
        ("bulk", bulk),
        ("together", together),
        ("snapshot", snapshot),
        ("idle", idle),
    ]);
}

/// Measures the peers in turn, each time in a new database, and prints the medians of each figure.
fn compare<const N: usize>(
    server: &Server,
    peers: &[Peer],
    rounds: usize,
    units: [&str; N],
    measure: impl Fn(&mut Installation) -> [f64; N],
) {
    let round = |_| Vec::from_iter(peers.iter().map(|&peer| measure(&mut Installation::new(server, peer))));
    let rounds = Vec::from_iter((0..rounds).map(round));
    for (figure, unit) in units.into_iter().enumerate() {
        let medians = (0..peers.len()).map(|peer| median(rounds.iter().map(|round| round[peer][figure])));
        report(peers, &Vec::from_iter(medians), unit);
    }
}

/// Prints each peer's figure, and the ratio of pgwake's to it. pgwake is the first.
fn report(peers: &[Peer], figures: &[f64], unit: &str) {
    println!("  {:<44} {:>10.2} {unit}", peers[0].name(), figures[0]);
    for (peer, figure) in peers.iter().zip(figures).skip(1) {
        println!("  {:<44} {figure:>10.2} {unit:<24} pgwake has {:.2}x", peer.name(), figures[0] / figure);
    }
}

fn now() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_secs_f64()
}

fn sorted(mut numbers: Vec<f64>) -> Vec<f64> {
    numbers.sort_by(f64::total_cmp);
    numbers
}

/// The time from just before an enqueue to the start of its handler, in an idle worker of another process.
fn pickup(server: &Server) {
    const WARM_UP: usize = 20;
    compare(server, &[Pgwake, RiverTuned], ROUNDS, ["ms, median", "ms, 99th percentile"], |queue| {
        let (worker, mut producer) = (queue.start("work", &[4, 0, 1]), queue.start("paced", &[]));
        worker.next_number();
        producer.next_number();
        sleep(ms(1000));
        let began = Vec::from_iter((0..WARM_UP + scaled(300)).map(|_| {
            sleep(ms(10));
            producer.send_line();
            worker.next_number()
        }));
        let times = began.iter().zip(producer.finish()).map(|(began, sent)| (began - sent) * 1e3);
        let times = sorted(times.skip(WARM_UP).collect());
        [50, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1])
    });
}

/// The time runs from before the worker connects until the database shows every task finished.
fn drain(server: &Server) {
    let (mut peers, tasks) = (vec![Pgwake, Graphile], scaled(BACKLOG));
    peers.extend(std::env::var_os("PEERS_BASELINE").map(|_| Baseline));
    compare(server, &peers, ROUNDS, ["tasks/s", "MiB at the peak"], |queue| {
        queue.start("bulk", &[tasks, BATCH]).finish();
        assert_eq!(queue.unfinished(), tasks);
        queue.client.batch_execute("ANALYZE").unwrap();
        let worker = queue.start("work", &[HANDLERS, 0, tasks]);
        // Asking the database would compete with the worker, so that waits until the last handler has begun.
        let (start, last_handler) = (worker.next_number(), worker.next_number());
        while !queue.is_drained() {
            assert!(now() < last_handler + PATIENCE.as_secs_f64(), "some tasks were never finished");
            sleep(ms(10));
        }
        [tasks as f64 / (now() - start), worker.peak_mib()]
    });
}

/// Enqueues one task a call. Returns the times before the calls in their order, and the time after the last.
fn produce(queue: &Installation, seconds: u64, padding: usize, gap_micros: usize) -> (Vec<f64>, f64) {
    let millis = common::scaled_seconds(seconds).as_millis().try_into().unwrap();
    let mut times = sorted(queue.start("single", &[PRODUCERS, millis, padding, gap_micros]).finish());
    let end = times.pop().unwrap();
    (times, end)
}

fn single(server: &Server) {
    compare(server, &[Pgwake, River], ROUNDS, ["enqueues/s"], |queue| {
        let (sent, end) = produce(queue, 3, 0, 0);
        assert_eq!(queue.unfinished(), sent.len());
        [sent.len() as f64 / (end - sent[0])]
    });
}

fn bulk(server: &Server) {
    let tasks = scaled(BACKLOG);
    compare(server, &[Pgwake, Awa], ROUNDS, ["enqueues/s"], |queue| {
        let seconds = queue.start("bulk", &[tasks, BATCH]).finish()[0];
        assert_eq!(queue.unfinished(), tasks);
        [tasks as f64 / seconds]
    });
}

const ALL: [Peer; 5] = [Pgwake, RiverTuned, Graphile, Awa, Pgqueuer];
const FLOW_UNITS: [&str; 3] = ["enqueues/s", "handled/s", "ms of lag, median"];

/// Producers and a worker run together, with payloads of 256 bytes and handlers of 1 ms.
///
/// The figures cover the second half of the time. The lag is from the nth enqueue to the start of the nth handler.
fn flow(queue: &Installation, seconds: u64, gap_micros: usize) -> [f64; 3] {
    const EVERY: usize = 10;
    let mut worker = queue.start("work", &[HANDLERS, 1, EVERY]);
    worker.next_number();
    sleep(ms(500));
    let (sent, end) = produce(queue, seconds, PADDING, gap_micros);
    let (began, half) = (sorted(worker.numbers_so_far()), sent[0].midpoint(end));
    let is_late = |time: &f64| (half..end).contains(time);
    let rate = |times: &[f64]| times.iter().copied().filter(is_late).count() as f64 / (end - half);
    let pairs = began.iter().zip(sent.iter().skip(EVERY - 1).step_by(EVERY));
    let lags = pairs.filter(|(began, _)| is_late(began)).map(|(began, sent)| (began - sent) * 1e3);
    [rate(&sent), rate(&began) * EVERY as f64, median(lags)]
}

fn together(server: &Server) {
    compare(server, &ALL, ROUNDS, FLOW_UNITS, |queue| flow(queue, 4, 0));
}

/// The producers offer 800 tasks a second, while an open snapshot keeps vacuum from removing any.
fn snapshot(server: &Server) {
    compare(server, &ALL, 1, FLOW_UNITS, |queue| {
        queue.client.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").unwrap();
        flow(queue, 30, 1_000_000 / 800)
    });
}

/// The workers run side by side, because their statements are counted and not timed.
fn idle(server: &Server) {
    let (peers, mut client) = ([Pgwake, Pgqueuer], server.client());
    let queues = peers.map(|peer| Installation::new(server, peer));
    let mut workers = queues.each_ref().map(|queue| queue.start("work", &[HANDLERS, 0, 1]));
    workers.iter().for_each(|worker| _ = worker.next_number());
    sleep(common::scaled_seconds(12));
    client.batch_execute("SELECT pg_stat_statements_reset()").unwrap();
    let seconds = common::seconds(|| sleep(common::scaled_seconds(60)));
    workers.iter_mut().for_each(|worker| assert!(worker.numbers_so_far().is_empty()));

    let rates = queues.each_ref().map(|queue| common::statements(&mut client, &queue.database, "") / seconds);
    report(&peers, &rates, "statements/s");
    // One of the connections is this program's.
    let sql =
        "SELECT count(*)::float8 - 1 FROM pg_stat_activity WHERE datname = $1 AND backend_type = 'client backend'";
    let connections = queues.each_ref().map(|queue| client.query_one(sql, &[&queue.database]).unwrap().get(0));
    report(&peers, &connections, "connections");
}

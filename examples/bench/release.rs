//! Today's code beside release 0.1.0, through the two builds of the example `peer_adapter`.
//!
//! The arguments are the paths of the old and the new build. `./dev bench release` builds both where this expects them.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use pgwake::postgres::{Client, NoTls};

use crate::common;
use crate::support::ms;
use crate::support::server::Server;

const ROUNDS: usize = 9;
const BACKLOG: usize = 50_000;
const PICKUPS: usize = 500;

/// The first pickups open connections and fill caches, so they are not counted.
const WARM_UP: usize = 20;

/// One build, and a new database that it has migrated.
struct Contender<'a> {
    adapter: &'a Path,
    url: String,
}

/// A running adapter. Dropping it kills the process.
struct Running(Child, Lines<BufReader<ChildStdout>>);

impl<'a> Contender<'a> {
    fn new(server: &Server, adapter: &'a Path, database: &str) -> Self {
        let mut admin = server.client();
        admin.batch_execute(&format!("DROP DATABASE IF EXISTS {database} (FORCE)")).unwrap();
        admin.batch_execute(&format!("CREATE DATABASE {database}")).unwrap();
        let contender = Self { adapter, url: format!("{}?dbname={database}", server.url()) };
        contender.start("setup", &[]).number();
        contender
    }

    fn start(&self, action: &str, numbers: &[usize]) -> Running {
        let mut command = Command::new(self.adapter);
        command.args([action, &self.url]).args(numbers.iter().map(usize::to_string));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("{:?}: {error}; run ./dev bench release", self.adapter));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Running(child, lines)
    }

    fn client(&self) -> Client {
        Client::connect(&self.url, NoTls).unwrap()
    }
}

impl Running {
    fn number(&mut self) -> f64 {
        self.1.next().expect("the adapter failed").unwrap().parse().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

pub fn run() {
    let examples = std::env::current_exe().unwrap().with_file_name("");
    let adapters = match &common::arguments()[..] {
        [old, new] => [old, new].map(PathBuf::from),
        _ => [examples.join("../../release-0.1.0/peer_adapter"), examples.join("peer_adapter")],
    };
    let server = Server::start(&[]);

    // The order alternates, so that neither build always inherits the other's unwritten pages.
    let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
        let mut rates = [[0.0; 3]; 2];
        for build in [round % 2, 1 - round % 2] {
            rates[build] = throughput(&server, &adapters[build]);
        }
        rates
    }));
    for (index, workload) in
        ["enqueue in batches of 1,000", "drain with 24 handlers", "enqueue from 8 threads"].iter().enumerate()
    {
        let medians = [0, 1].map(|build| common::median(rounds.iter().map(|round| round[build][index])));
        common::table([&format!("{workload}, 0.1.0"), &format!("{workload}, now")], medians, "tasks/s");
        let mut ratios = Vec::from_iter(rounds.iter().map(|round| round[1][index] / round[0][index]));
        ratios.sort_by(f64::total_cmp);
        println!("    the ratio in each round: {ratios:.2?}");
    }
    common::table(["pickup, 0.1.0", "pickup, now"], pickup(&server, &adapters), "ms");
}

/// Returns the tasks a second of a bulk enqueue, of the drain of those tasks, and of single enqueues.
fn throughput(server: &Server, adapter: &Path) -> [f64; 3] {
    let contender = Contender::new(server, adapter, "throughput");
    let mut client = contender.client();
    client.batch_execute("CHECKPOINT").unwrap();
    let bulk = BACKLOG as f64 / contender.start("bulk", &[BACKLOG, 1000]).number();

    client.batch_execute("ANALYZE").unwrap();
    let mut worker = contender.start("work", &[24, 0, BACKLOG]);
    let (start, end) = (worker.number(), worker.number());
    drop(worker);

    client.batch_execute("TRUNCATE pgwake.work").unwrap();
    let seconds = contender.start("single", &[8, 1]).number();
    let count: i64 = client.query_one("SELECT count(*) FROM pgwake.tasks", &[]).unwrap().get(0);
    [bulk, BACKLOG as f64 / (end - start), count as f64 / seconds]
}

/// Returns each build's median milliseconds from an enqueue to its handler. The builds take turns, task by task.
fn pickup(server: &Server, adapters: &[PathBuf; 2]) -> [f64; 2] {
    let mut pairs = [0, 1].map(|build| {
        let contender = Contender::new(server, &adapters[build], &format!("pickup_{build}"));
        let (mut worker, mut producer) = (contender.start("work", &[4, 0, 1]), contender.start("paced", &[]));
        let _ready = (worker.number(), producer.number());
        (worker, producer, Vec::new())
    });
    for _ in 0..WARM_UP + PICKUPS {
        for (worker, producer, handled) in &mut pairs {
            std::thread::sleep(ms(10));
            producer.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
            handled.push(worker.number());
        }
    }
    pairs.map(|(_worker, mut producer, handled)| {
        producer.0.stdin = None;
        let times = Vec::from_iter(handled.iter().map(|handled| (handled - producer.number()) * 1e3));
        common::median(times.into_iter().skip(WARM_UP))
    })
}

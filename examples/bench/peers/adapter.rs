//! Runs one queue through its adapter, which is a program that takes `ACTION URL NUMBERS...`.
//!
//! An adapter prints one number a line. Times are seconds on `CLOCK_MONOTONIC`, which all processes share.
//!
//! | Action | Does | Prints |
//! |---|---|---|
//! | `setup` | installs the schema | nothing |
//! | `work HANDLERS MILLIS EVERY` | runs a worker whose handlers take MILLIS, until it is killed | the time at its start, and at that of every EVERY-th handler |
//! | `paced` | enqueues a task for each line of input | the time when it is ready; at the end, that before each enqueue |
//! | `single PRODUCERS MILLIS PADDING GAP` | for MILLIS, enqueues one task a call, one every GAP microseconds at most | at the end, the time before each enqueue, and then that after the last |
//! | `bulk TOTAL SIZE` | enqueues in batches | the seconds taken |
//!
//! A payload is `{"id":123}`, or `{"id":123,"pad":"xx"}` with as many `x` as PADDING.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pgwake::crossbeam_channel::{Receiver, unbounded};
use pgwake::postgres::{Client, NoTls};

use crate::common;
use crate::support::server::Server;

/// How long an adapter may take to print its next number, or a worker to finish its last tasks.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Pgwake,
    /// Another build of `peer_adapter`, which `PEERS_BASELINE` names.
    Baseline,
    Awa,
    Graphile,
    Pgqueuer,
    River,
    RiverTuned,
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pgwake => "pgwake",
            Self::Baseline => "the other build of pgwake",
            Self::Awa => "awa",
            Self::Graphile => "graphile_worker with a local queue of 500",
            Self::Pgqueuer => "pgqueuer",
            Self::River => "riverqueue",
            Self::RiverTuned => "riverqueue with a cooldown of 1 ms",
        }
    }

    fn command(self) -> Command {
        let variable = |name| PathBuf::from(std::env::var_os(name).expect("run this as `./dev bench peers`"));
        let built = |name| variable("PEERS_TARGET_DIR").join("release").join(name);
        let mut command = Command::new(match self {
            Self::Pgwake => std::env::current_exe().unwrap().with_file_name("peer_adapter"),
            Self::Baseline => variable("PEERS_BASELINE"),
            Self::Awa => built("awa"),
            Self::Graphile => built("graphile"),
            Self::Pgqueuer => variable("PYTHON"),
            Self::River | Self::RiverTuned => built("river"),
        });
        if self == Self::Pgqueuer {
            command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/peers/pgqueuer_adapter.py"));
        } else if self == Self::RiverTuned {
            command.env("RIVER_COOLDOWN_MS", "1");
        }
        command
    }

    /// A FROM clause with a row for each task that is not finished.
    fn unfinished(self) -> &'static str {
        match self {
            Self::Pgwake | Self::Baseline => "pgwake.tasks WHERE state <> 'done'",
            // The view awa.jobs omits most running jobs. A job's ready entry lasts as long as the record of its
            // completion, so the difference between their counts is exact.
            Self::Awa => {
                "generate_series(1, (SELECT count(*) FROM awa.ready_entries)
                     - (SELECT coalesce(sum(completed_count), 0) FROM awa.receipt_completion_batches)
                     - (SELECT count(*) FROM awa.done_entries WHERE state = 'completed'))"
            }
            Self::Graphile => "graphile_worker._private_jobs",
            Self::Pgqueuer => "pgqueuer",
            Self::River | Self::RiverTuned => "river_job WHERE state <> 'completed'",
        }
    }
}

/// One peer in a database of its own, which is dropped with this value.
pub struct Installation<'a> {
    server: &'a Server,
    peer: Peer,
    pub database: String,
    url: String,
    pub client: Client,
}

impl<'a> Installation<'a> {
    pub fn new(server: &'a Server, peer: Peer) -> Self {
        let database = format!("peer_{}", fastrand::u64(..));
        server.client().batch_execute(&format!("CREATE DATABASE {database}")).unwrap();
        let url = format!("postgres://postgres@127.0.0.1:{}/{database}", server.port());
        let installation = Self { server, peer, database, client: Client::connect(&url, NoTls).unwrap(), url };
        installation.start("setup", &[]).finish();
        installation
    }

    pub fn start(&self, action: &str, numbers: &[usize]) -> Process {
        let mut command = self.peer.command();
        command.args([action, &self.url]).args(numbers.iter().map(usize::to_string));
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = started.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let (lines, (sender, numbers)) = (BufReader::new(child.stdout.take().unwrap()).lines(), unbounded());
        std::thread::spawn(move || lines.map(|line| line.unwrap().parse().unwrap()).try_for_each(|n| sender.send(n)));
        Process { name: format!("`{action}` of {}", self.peer.name()), child, numbers }
    }

    pub fn unfinished(&mut self) -> usize {
        let count = self.client.query_one(&format!("SELECT count(*) FROM {}", self.peer.unfinished()), &[]);
        count.unwrap().get::<_, i64>(0).try_into().unwrap()
    }

    pub fn is_drained(&mut self) -> bool {
        self.client
            .query_one(&format!("SELECT NOT EXISTS (SELECT FROM {})", self.peer.unfinished()), &[])
            .unwrap()
            .get(0)
    }
}

impl Drop for Installation<'_> {
    fn drop(&mut self) {
        // This also forces a checkpoint, so one peer's pages are not written during the next one's turn.
        self.server.client().batch_execute(&format!("DROP DATABASE {} WITH (FORCE)", self.database)).unwrap();
    }
}

/// A running adapter, which is killed when this value is dropped.
pub struct Process {
    name: String,
    child: Child,
    numbers: Receiver<f64>,
}

impl Process {
    pub fn next_number(&self) -> f64 {
        self.numbers.recv_timeout(PATIENCE).unwrap_or_else(|error| panic!("{} printed no number: {error}", self.name))
    }

    /// What it has printed so far. It must still be running.
    pub fn numbers_so_far(&mut self) -> Vec<f64> {
        assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.name);
        self.numbers.try_iter().collect()
    }

    pub fn send_line(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    pub fn peak_mib(&self) -> f64 {
        common::peak_mib(self.child.id())
    }

    /// Closes its input, waits for it to succeed, and returns the rest of its numbers.
    pub fn finish(mut self) -> Vec<f64> {
        self.child.stdin = None;
        let numbers = Vec::from_iter(std::iter::from_fn(|| {
            let number = self.numbers.recv_timeout(PATIENCE);
            assert!(!number.is_err_and(|error| error.is_timeout()), "{} does not end", self.name);
            number.ok()
        }));
        assert!(self.child.wait().unwrap().success(), "{} failed", self.name);
        numbers
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

//! What the processes of a run have in common.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use pgwake::{Backoff, Broker, ErrorKind, KeyedQueue, Queue};

use crate::ledger::{Fact, Ledger, nanos, now};
use crate::plan::{GRACE, LEASE, Number, Plan, TIMEOUT, Topology};
use crate::support::ms;
use crate::{features, flows, operator, producer, sql_consumer, worker};

/// What the scheduler of a busy machine may add to a deadline. A stalled link lasts longer than a
/// call's timeout, its grace and this together.
pub const SLACK: Duration = Duration::from_secs(2);

const VARIABLE: &str = "CHAOS_PARTICIPANT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Producer,
    /// Uses `Worker`.
    Worker,
    /// Calls `fetch_blocking` and `ack` itself.
    Fetcher,
    /// Uses the public SQL functions on connections of its own.
    SqlConsumer,
    Operator,
    /// Enqueues the tasks that use limits, groups, replacement and expiry.
    Features,
}

/// Each participant's role, and whether its process may be killed. A producer's index is the source in its task numbers.
pub const PARTICIPANTS: [(Role, bool); 9] = [
    (Role::Producer, false),
    (Role::Producer, true),
    (Role::Worker, false),
    (Role::Worker, true),
    (Role::Worker, true),
    (Role::Fetcher, true),
    (Role::Operator, false),
    (Role::Features, false),
    (Role::SqlConsumer, true),
];

/// What a participant is told when it starts.
#[derive(Clone)]
pub struct Config {
    pub plan: Plan,
    pub participant: usize,
    pub began: u64,
    /// The URL for the broker, which leads through the participant's proxy if it has one.
    pub url: String,
    pub direct_url: String,
    pub directory: PathBuf,
}

impl Config {
    pub fn pass_to(&self, command: &mut Command) {
        let Self { plan, participant, began, url, direct_url, directory } = self;
        let Plan { seed, tasks, faults, plant_bugs, topology } = *plan;
        let (bugs, topology, directory) = (u8::from(plant_bugs), topology as u8, directory.display());
        let numbers = format!("{seed} {tasks} {faults} {bugs} {topology} {participant} {began}");
        command.env(VARIABLE, format!("{numbers}|{url}|{direct_url}|{directory}"));
    }

    fn parse(text: &str) -> Result<Self> {
        let [numbers, url, direct_url, directory] = Vec::from_iter(text.splitn(4, '|'))[..] else {
            bail!("the configuration is malformed")
        };
        let numbers: Vec<u64> = numbers.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        let [seed, tasks, faults, bugs, topology, participant, began] = numbers[..] else {
            bail!("the configuration is malformed")
        };
        let topology = [Topology::Single, Topology::Synchronous, Topology::Asynchronous][topology as usize];
        Ok(Self {
            plan: Plan { seed, tasks, faults, plant_bugs: bugs == 1, topology },
            participant: participant.try_into()?,
            began,
            url: url.into(),
            direct_url: direct_url.into(),
            directory: directory.into(),
        })
    }

    /// A file that exists once this participant has no more to enqueue.
    pub fn done_marker(&self) -> PathBuf {
        self.directory.join(format!("{}.done", self.participant))
    }
}

pub struct Process {
    pub config: Config,
    pub ledger: Ledger,
    pub broker: Broker,
    pub plain: Queue,
    pub keyed: KeyedQueue,
    pub limited: Queue,
    pub rated: Queue,
    pub flows: Queue,
}

/// In a process that a run started, this performs its role until the run ends, and never returns.
pub fn run_if_participant() {
    let Ok(config) = std::env::var(VARIABLE) else { return };
    // A panic on any thread, the library's included, must fail the run.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
    std::thread::spawn(move || run_role(&config).unwrap());
    drop(std::io::read_to_string(std::io::stdin()));
    std::process::exit(0);
}

fn run_role(config: &str) -> Result<()> {
    let config = Config::parse(config)?;
    let builder = Broker::builder(&config.url).timeout(TIMEOUT).grace(GRACE).max_connections(4);
    let broker = builder.listener_check(ms(1000)).connect()?;
    let retry = Backoff::fixed(ms(20));
    let process = Arc::new(Process {
        ledger: Ledger::open(&config.directory, config.participant)?,
        plain: broker.queue("plain")?.with_lease(LEASE).with_retry_backoff(retry),
        keyed: broker.keyed_queue("keyed")?.with_lease(LEASE).with_retry_backoff(retry),
        limited: broker.queue("limited")?.with_lease(LEASE).with_retry_backoff(retry),
        rated: broker.queue("rated")?.with_lease(LEASE).with_retry_backoff(retry),
        flows: broker.queue("flows")?.with_lease(LEASE).with_retry_backoff(retry),
        broker,
        config,
    });
    match PARTICIPANTS[process.config.participant].0 {
        Role::Producer => producer::produce(&process)?,
        Role::Operator => operator::operate(&process),
        Role::Features => std::thread::scope(|scope| {
            scope.spawn(|| flows::enqueue(&process));
            features::enqueue(&process);
        }),
        Role::Worker => worker::work(&process)?,
        Role::Fetcher => worker::fetch(&process),
        Role::SqlConsumer => sql_consumer::consume(&process),
    }
    std::fs::write(process.config.done_marker(), "")?;
    loop {
        std::thread::park();
    }
}

pub fn is_unknown_group(error: &pgwake::Error) -> bool {
    error.sqlstate() == Some("PW002")
}

impl Process {
    /// Makes a call whose timeout is [`TIMEOUT`]. It notes an overrun, and panics on an error that no fault explains.
    pub fn call<T>(&self, call: impl FnOnce() -> pgwake::Result<T>) -> pgwake::Result<T> {
        let began = now();
        let result = call();
        if now() - began > nanos(TIMEOUT + GRACE + SLACK) {
            self.ledger.note(Fact::Overran, Number(0), began);
        }
        if let Err(error) = &result {
            let is_explained = matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::LeaseLost);
            let lost_a_group = is_unknown_group(error) && self.config.plan.topology == Topology::Asynchronous;
            assert!(is_explained || lost_a_group || error.is_transient(), "{error:?}");
        }
        result
    }
}

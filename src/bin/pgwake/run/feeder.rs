//! Enqueues a run's inputs while its jobs run.
//!
//! One thread reads, and another enqueues whatever has been read. A slow source therefore has each input started at
//! once, and a fast one gets large statements.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};
use pgwake::postgres::types::Type;
use pgwake::{Broker, Enqueued, ErrorKind, NewTask, Queue};

use super::identity;
use super::input::Source;
use crate::exit;
use crate::work::control::Phase;
use crate::work::runner::Runner;
use crate::work::sql::Sql;
use crate::work::tally::IdSet;

/// The reader waits while this much is waiting to be enqueued. Each connection's thread keeps the memory of its
/// largest statement, so larger chunks make a long run grow.
const CHUNK_INPUTS: usize = 500;
const CHUNK_BYTES: usize = 2 << 20;

/// The database allows this many attempts beyond `--max-attempts`, which the runner applies itself. A crashed machine
/// then does not make its jobs fail, and the worker may prefetch, which it never does for a last attempt.
const SPARE_ATTEMPTS: u32 = 100;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A task that is done is no longer stored.
const STORED: &str = "SELECT id FROM {schema}.tasks WHERE id = ANY ($1)";

type ThreadBody = dyn FnOnce(&Feeder, &Runner) -> Result<()> + Send;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// All inputs, repeats included.
    pub inputs: u64,
    /// Inputs that equal an earlier one of this process.
    pub repeated: u64,
    /// Inputs whose job another process has done.
    pub skipped: u64,
    pub has_input_ended: bool,
}

#[derive(Default)]
pub struct Feeder {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Vec<Vec<u8>>,
    waiting_bytes: usize,
    is_all_read: bool,
    counts: Counts,
}

impl Feeder {
    /// An error in either thread stops the runner. The threads are not joined, since a read may block for ever.
    /// `broker` should give up soon, so that an outage is reported promptly.
    pub fn start(
        source: Source,
        runner: &Arc<Runner>,
        broker: &Broker,
        schema: &str,
        queue: &str,
        max_attempts: u32,
    ) -> Result<Arc<Self>> {
        let feeder = Arc::new(Self::default());
        let spawn = |name: &str, work: Box<ThreadBody>| {
            let (feeder, runner) = (feeder.clone(), runner.clone());
            let thread = move || work(&feeder, &runner).unwrap_or_else(|error| runner.control.fail(error));
            std::thread::Builder::new().name(name.into()).spawn(thread).context("cannot start a thread")
        };
        let mut sender = Sender {
            queue: broker.queue(queue)?,
            sql: Sql::new(broker, schema),
            max_attempts: max_attempts + SPARE_ATTEMPTS,
            seen: IdSet::default(),
        };
        spawn("reader", Box::new(move |feeder, runner| feeder.read(source, runner)))?;
        spawn("feeder", Box::new(move |feeder, runner| feeder.enqueue(&mut sender, runner)))?;
        Ok(feeder)
    }

    pub fn counts(&self) -> Counts {
        self.state.lock().counts
    }

    /// Waits up to `time` for the last input to be enqueued, and returns whether it is.
    pub fn finishes_within(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.counts.has_input_ended, time);
        state.counts.has_input_ended
    }

    fn read(&self, source: Source, runner: &Runner) -> Result<()> {
        let mut inputs = source.read()?;
        while let Some(input) = inputs.next()? {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| {
                state.waiting.len() >= CHUNK_INPUTS || state.waiting_bytes >= CHUNK_BYTES
            });
            state.waiting_bytes += input.len();
            state.waiting.push(input);
            if state.waiting.len() == 1 {
                self.changed.notify_all();
            }
        }
        inputs.remarks().iter().for_each(|remark| runner.printer.say(remark));
        self.state.lock().is_all_read = true;
        self.changed.notify_all();
        Ok(())
    }

    fn enqueue(&self, sender: &mut Sender, runner: &Runner) -> Result<()> {
        let mut counts = Counts::default();
        while !counts.has_input_ended {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.waiting.is_empty() && !state.is_all_read);
            let (chunk, is_last) = (std::mem::take(&mut state.waiting), state.is_all_read);
            state.waiting_bytes = 0;
            drop(state);
            self.changed.notify_all();
            if sender.send(chunk, runner, &mut counts)?.is_none() {
                break;
            }
            counts.has_input_ended = is_last;
            self.state.lock().counts = counts;
        }
        self.changed.notify_all();
        Ok(())
    }
}

struct Sender {
    queue: Queue,
    sql: Sql,
    max_attempts: u32,
    /// The task of every input so far. Equal inputs get the same task.
    seen: IdSet,
}

impl Sender {
    /// Returns `None` if the runner stops first.
    fn send(&mut self, inputs: Vec<Vec<u8>>, runner: &Runner, counts: &mut Counts) -> Result<Option<()>> {
        let task = |input: Vec<u8>| {
            let key = format!("{:032x}", identity::digest([&input[..]]));
            NewTask::from(input).dedup_key(key).dedup_window(Duration::MAX).max_attempts(self.max_attempts)
        };
        let tasks = Vec::from_iter(inputs.into_iter().map(task));
        let Some(sent) = outlast_outages(runner, || Ok(self.queue.enqueue_many(tasks.clone())?))? else {
            return Ok(None);
        };

        let distinct = Vec::from_iter(sent.iter().filter(|task| self.seen.insert(task.id())));
        let known = Vec::from_iter(distinct.iter().copied().filter(|task| !task.is_new()).map(Enqueued::id));
        counts.inputs += sent.len() as u64;
        counts.repeated += (sent.len() - distinct.len()) as u64;
        if known.is_empty() {
            return Ok(Some(()));
        }
        let ids = Vec::from_iter(known.iter().map(|id| id.get()));
        let Some(rows) = outlast_outages(runner, || self.sql.query(STORED, &[(&ids, Type::INT8_ARRAY)]))? else {
            return Ok(None);
        };
        let mut stored = IdSet::default();
        rows.iter().try_for_each(|row| row.try_get::<_, i64>(0).map(|id| _ = stored.insert(id.into())))?;
        // The worker may have done a task that was left from earlier before its input was read again.
        counts.skipped +=
            known.iter().filter(|&&id| !stored.contains(id) && !runner.tally.has_started(id)).count() as u64;
        Ok(Some(()))
    }
}

/// Repeats an idempotent call until the database answers, or the runner stops.
fn outlast_outages<T>(runner: &Runner, mut call: impl FnMut() -> Result<T>) -> Result<Option<T>> {
    let mut pause = Duration::ZERO;
    while !runner.control.stops_within(pause) {
        match call() {
            Err(error) if is_outage(&error) => {
                // A run that is stopping may have stopped its private server, which is no outage to report.
                if std::mem::replace(&mut pause, RETRY_PAUSE).is_zero() && runner.control.phase() == Phase::Running {
                    runner.printer.say(format_args!("inputs are waiting for the database: {}", exit::describe(&error)));
                }
            }
            result => return result.map(Some),
        }
    }
    Ok(None)
}

fn is_outage(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<pgwake::Error>() {
        Some(error) => error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown,
        // Classes 08, 53 and 57 are a lost connection, a lack of resources and a shutdown.
        None => error.downcast_ref::<pgwake::postgres::Error>().is_some_and(|error| {
            error.code().is_none_or(|state| ["08", "53", "57"].iter().any(|class| state.code().starts_with(class)))
        }),
    }
}

//! Lists a run's inputs while its jobs run.
//!
//! One thread reads, and another lists whatever has been read. A slow source therefore has each input started at
//! once, and a fast one gets large statements.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};
use pgwake::runs::{InputState, Listed, NewInput, Run};

use super::input::Source;
use super::number_set::NumberSet;
use super::{identity, outage};
use crate::jobs::control::Phase;
use crate::jobs::runner::Runner;
use crate::jobs::template::row::Columns;

/// How long a job waits to learn that its input is on this process's list. The reply that says so may come just
/// after the job's task, or another process with the same list may be a little ahead.
const LISTING_LAG: Duration = Duration::from_secs(1);

/// The inputs of one statement.
#[derive(Default)]
pub struct Chunk {
    pub inputs: Vec<Vec<u8>>,
    bytes: usize,
}

impl Chunk {
    pub fn push(&mut self, input: Vec<u8>) {
        self.bytes += input.len();
        self.inputs.push(input);
    }

    /// Each connection's thread keeps the memory of its largest statement, so larger chunks make a long run grow.
    pub fn is_full(&self) -> bool {
        self.inputs.len() >= 500 || self.bytes >= 2 << 20
    }

    pub fn list(&self, run: &Run, columns: Columns, is_last: bool) -> Result<Vec<Listed>> {
        // A new run has nothing to compare the files with, and looking at them may be slow.
        let stamp = |input| run.is_resumed().then(|| identity::stamp(input, columns)).flatten();
        let inputs = Vec::from_iter(self.inputs.iter().map(|bytes| NewInput { bytes, stamp: stamp(bytes) }));
        Ok(run.list(&inputs, is_last)?)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub inputs: u64,
    /// Inputs that were done when they were listed.
    pub skipped: u64,
    /// Inputs that run again because their files have changed.
    pub changed: u64,
    pub has_input_ended: bool,
}

#[derive(Default)]
pub struct Feeder {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Chunk,
    is_all_read: bool,
    listed: NumberSet,
    counts: Counts,
}

impl Feeder {
    /// An error in either thread stops the runner. The threads are not joined, since a read may block for ever.
    pub fn start(source: Source, run: &Run, runner: &Arc<Runner>) -> Result<Arc<Self>> {
        let (feeder, run) = (Arc::new(Self::default()), run.clone());
        let (reader, lister) = (feeder.clone(), feeder.clone());
        spawn("reader", runner, move |runner| reader.read(source, runner))?;
        spawn("feeder", runner, move |runner| lister.list(&run, runner))?;
        Ok(feeder)
    }

    pub fn counts(&self) -> Counts {
        self.state.lock().counts
    }

    /// Waits up to `time` for the last input to be listed, and returns whether it is.
    pub fn finishes_within(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.counts.has_input_ended, time);
        state.counts.has_input_ended
    }

    /// Whether the input with this number is known to be on the list.
    pub fn has_listed(&self, number: u64) -> bool {
        let mut state = self.state.lock();
        let is_open = |state: &mut State| !state.listed.contains(number) && !state.counts.has_input_ended;
        self.changed.wait_while_for(&mut state, is_open, LISTING_LAG);
        state.listed.contains(number)
    }

    fn read(&self, source: Source, runner: &Runner) -> Result<()> {
        let mut inputs = source.read()?;
        while let Some(input) = inputs.next()? {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.waiting.is_full());
            state.waiting.push(input);
            if state.waiting.inputs.len() == 1 {
                self.changed.notify_all();
            }
        }
        inputs.remarks().iter().for_each(|remark| runner.printer.say(remark));
        self.state.lock().is_all_read = true;
        self.changed.notify_all();
        Ok(())
    }

    fn list(&self, run: &Run, runner: &Runner) -> Result<()> {
        let mut state = self.state.lock();
        while !state.counts.has_input_ended {
            self.changed.wait_while(&mut state, |state| state.waiting.inputs.is_empty() && !state.is_all_read);
            let (chunk, is_last) = (std::mem::take(&mut state.waiting), state.is_all_read);
            drop(state);
            self.changed.notify_all();
            if runner.control.phase() != Phase::Running {
                break;
            }
            let Some(listed) =
                outage::outlast(runner, Phase::Draining, || chunk.list(run, runner.template.columns, is_last))?
            else {
                break;
            };
            state = self.state.lock();
            for Listed { number, state: input_state, is_changed, .. } in listed {
                state.listed.insert(number);
                state.counts.inputs += 1;
                state.counts.skipped += u64::from(input_state == InputState::Done);
                state.counts.changed += u64::from(is_changed);
            }
            state.counts.has_input_ended = is_last;
            self.changed.notify_all();
        }
        Ok(())
    }
}

/// Starts a thread whose error stops the runner. Once the run has been left, the thread's calls may fail harmlessly.
pub fn spawn(
    name: &str,
    runner: &Arc<Runner>,
    body: impl FnOnce(&Runner) -> Result<()> + Send + 'static,
) -> Result<()> {
    let runner = runner.clone();
    let thread = move || {
        if let Err(error) = body(&runner)
            && (runner.control.phase() == Phase::Running || !error.is::<pgwake::Error>())
        {
            runner.control.fail(error);
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(thread).map(drop).context("cannot start a thread")
}

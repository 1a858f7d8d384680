//! Whether the worker is running, draining or halting, and the signals that move it along.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::printer::Printer;
use crate::time;

/// The phases only ever advance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// No job starts, and those that have may finish.
    Draining,
    /// The grace has run out: jobs are asked to end.
    Overdue,
    /// Jobs are killed.
    Halted,
}

pub struct Control {
    grace: Duration,
    state: Mutex<State>,
    stopping: Condvar,
}

#[derive(Default)]
struct State {
    grace_ends: Option<Instant>,
    halted: bool,
    error: Option<anyhow::Error>,
}

impl Control {
    pub fn new(grace: Duration) -> Self {
        Self { grace, state: Mutex::default(), stopping: Condvar::new() }
    }

    pub fn phase(&self) -> Phase {
        match *self.state.lock() {
            State { halted: true, .. } => Phase::Halted,
            State { grace_ends: None, .. } => Phase::Running,
            State { grace_ends: Some(end), .. } if Instant::now() < end => Phase::Draining,
            State { .. } => Phase::Overdue,
        }
    }

    /// Starts the grace period, unless it has started.
    pub fn drain(&self) {
        self.state.lock().grace_ends.get_or_insert_with(|| Instant::now() + self.grace);
        self.stopping.notify_all();
    }

    pub fn halt(&self) {
        self.state.lock().halted = true;
        self.drain();
    }

    /// Drains, and makes the first such error the command's own.
    pub fn fail(&self, error: anyhow::Error) {
        self.state.lock().error.get_or_insert(error);
        self.drain();
    }

    pub fn take_error(&self) -> Option<anyhow::Error> {
        self.state.lock().error.take()
    }

    pub fn await_stop(&self) {
        self.stopping.wait_while(&mut self.state.lock(), |state| state.grace_ends.is_none());
    }

    /// The first SIGINT or SIGTERM drains, and the second halts.
    pub fn obey_signals(self: &Arc<Self>, printer: Printer) -> Result<()> {
        let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot handle signals")?;
        let control = self.clone();
        let obey = move || {
            for (earlier, _) in signals.forever().enumerate() {
                if earlier == 0 {
                    control.drain();
                    let grace = time::brief(control.grace);
                    printer.say(format_args!("stopping: running jobs have {grace}; signal again to stop at once"));
                } else {
                    control.halt();
                }
            }
        };
        std::thread::Builder::new().name("signals".into()).spawn(obey).context("cannot handle signals")?;
        Ok(())
    }
}

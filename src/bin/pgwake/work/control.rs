//! Whether the worker is running, draining or halting.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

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
    pub grace: Duration,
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
}

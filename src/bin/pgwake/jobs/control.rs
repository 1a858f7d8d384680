//! Whether the worker is running, draining or halting.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// The phases only ever advance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Running,
    /// No job starts, and the running ones may finish.
    Draining,
    /// The grace period is over, so jobs are sent SIGTERM.
    Overdue,
    /// Jobs are killed.
    Halted,
}

pub struct Control {
    pub grace: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_stopping: bool,
    grace_ends: Option<Instant>,
    is_halted: bool,
    has_ended: bool,
    error: Option<anyhow::Error>,
}

impl Control {
    pub fn new(grace: Duration) -> Self {
        Self { grace, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn phase(&self) -> Phase {
        match *self.state.lock() {
            State { is_halted: true, .. } => Phase::Halted,
            State { is_stopping: false, .. } => Phase::Running,
            State { grace_ends: Some(end), .. } if Instant::now() >= end => Phase::Overdue,
            State { .. } => Phase::Draining,
        }
    }

    /// Starts no more jobs, and sets no time limit for the running ones.
    pub fn stop_starting(&self) {
        self.state.lock().is_stopping = true;
        self.changed.notify_all();
    }

    /// Starts no more jobs, and gives the running ones at most `grace`.
    pub fn drain_within(&self, grace: Duration) {
        let (end, mut state) = (Instant::now() + grace, self.state.lock());
        state.grace_ends = Some(state.grace_ends.map_or(end, |earlier| earlier.min(end)));
        state.is_stopping = true;
        self.changed.notify_all();
    }

    /// Starts the grace period, unless it has started.
    pub fn drain(&self) {
        self.drain_within(self.grace);
    }

    pub fn halt(&self) {
        self.state.lock().is_halted = true;
        self.drain();
    }

    /// Drains. The first such error becomes the error of the whole command.
    pub fn fail(&self, error: anyhow::Error) {
        self.state.lock().error.get_or_insert(error);
        self.drain();
    }

    /// Notes that the worker has ended.
    pub fn end(&self) {
        self.state.lock().has_ended = true;
    }

    /// Calls `action` unless the worker has ended. It holds the lock, so that the summary cannot come first.
    pub fn unless_ended(&self, action: impl FnOnce()) {
        let state = self.state.lock();
        if !state.has_ended {
            action();
        }
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().error.is_some()
    }

    pub fn take_error(&self) -> Option<anyhow::Error> {
        self.state.lock().error.take()
    }

    pub fn await_stop(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| !state.is_stopping);
    }

    /// Waits up to `time` for the worker to begin stopping, and returns whether it has.
    pub fn stops_within(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.is_stopping, time);
        state.is_stopping
    }
}

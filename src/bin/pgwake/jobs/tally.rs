//! What this process has done, beyond what the worker's snapshot counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::control::Phase;

#[derive(Default)]
pub struct Tally {
    failed: AtomicU64,
    interrupted: AtomicU64,
}

impl Tally {
    /// Counts a task that has failed for good, and returns how many have.
    pub fn failed(&self) -> u64 {
        self.failed.fetch_add(1, Relaxed) + 1
    }

    pub fn failures(&self) -> u64 {
        self.failed.load(Relaxed)
    }

    /// Counts a job whose task is given back for good. While the worker is running, it may take the task again.
    pub fn interrupted(&self, phase: Phase) {
        self.interrupted.fetch_add((phase != Phase::Running).into(), Relaxed);
    }

    pub fn interruptions(&self) -> u64 {
        self.interrupted.load(Relaxed)
    }
}

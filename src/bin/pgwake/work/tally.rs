//! What this process has done, beyond what the worker's snapshot counts.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pgwake::TaskId;

use super::control::Phase;

/// A set of task ids. The ids of one batch are mostly consecutive, so a million take about half a megabyte.
#[derive(Default)]
pub struct IdSet(BTreeMap<i64, u64>);

impl IdSet {
    /// Returns whether `id` is new to the set.
    pub fn insert(&mut self, id: TaskId) -> bool {
        let (word, bit) = (self.0.entry(id.get() >> 6).or_default(), 1 << (id.get() & 63));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    pub fn contains(&self, id: TaskId) -> bool {
        self.0.get(&(id.get() >> 6)).is_some_and(|word| word >> (id.get() & 63) & 1 == 1)
    }
}

pub struct Tally {
    /// `None` for a worker that may run for ever, whose set would grow without bound.
    started: Option<Mutex<IdSet>>,
    failed: AtomicU64,
    interrupted: AtomicU64,
}

impl Tally {
    pub fn new(remembers_ids: bool) -> Self {
        Self { started: remembers_ids.then(Mutex::default), failed: 0.into(), interrupted: 0.into() }
    }

    pub fn started(&self, id: TaskId) {
        self.started.as_ref().map(|ids| ids.lock().insert(id));
    }

    pub fn has_started(&self, id: TaskId) -> bool {
        self.started.as_ref().is_some_and(|ids| ids.lock().contains(id))
    }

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

//! The numbers that `{%}` stands for. No two jobs that are running in this process have the same one.

use std::collections::BTreeSet;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Slots(Mutex<State>);

#[derive(Default)]
struct State {
    /// The highest number that has been given out.
    highest: usize,
    free: BTreeSet<usize>,
}

/// One job's slot, which is free again when this is dropped.
pub struct Slot<'a> {
    slots: &'a Slots,
    pub number: usize,
}

impl Slots {
    /// Takes the lowest free number, from 1. It is therefore never more than the number of jobs that are running,
    /// and `-j 4` uses only four GPUs even after `-j` was higher.
    pub fn take(&self) -> Slot<'_> {
        let mut state = self.0.lock();
        let number = state.free.pop_first().unwrap_or(state.highest + 1);
        state.highest = state.highest.max(number);
        Slot { slots: self, number }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.slots.0.lock().free.insert(self.number);
    }
}

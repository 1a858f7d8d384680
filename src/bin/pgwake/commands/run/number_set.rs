//! A set of job numbers.

use std::collections::BTreeMap;

/// The numbers of a run are mostly consecutive, so a million take about half a megabyte.
#[derive(Default)]
pub struct NumberSet(BTreeMap<u64, u64>);

impl NumberSet {
    /// Returns whether `number` is new to the set.
    pub fn insert(&mut self, number: u64) -> bool {
        let (word, bit) = (self.0.entry(number >> 6).or_default(), 1 << (number & 63));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    pub fn contains(&self, number: u64) -> bool {
        self.0.get(&(number >> 6)).is_some_and(|word| word >> (number & 63) & 1 == 1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

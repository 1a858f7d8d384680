//! Random numbers for lease tokens and jitter, taken from the standard library's hash keys.

use std::hash::{BuildHasher, RandomState};

/// Returns bits that differ from call to call and from process to process. They are not fit for secrets.
pub(crate) fn random_bits() -> u64 {
    RandomState::new().hash_one(())
}

/// A random number from 0 to 1.
pub(crate) fn noise() -> f64 {
    random_bits() as f64 / u64::MAX as f64
}

//! How much a worker claims, and how often it tries. These are state machines with no I/O and no clock.

mod herd;
mod prefetch;
mod refused;
mod scaler;

pub(crate) use herd::Herd;
pub(crate) use prefetch::{MAX_CLAIM, Prefetch, Room, STALE};
pub(crate) use refused::Refused;
pub use scaler::{Pollers, Scaler};

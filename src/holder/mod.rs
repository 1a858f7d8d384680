//! Finds out whether a process that holds leases has died, and then ends those leases at once.

mod mark;
mod takeover;

pub(crate) use mark::new_token;
#[cfg(feature = "web")]
pub(crate) use mark::{Liveness, Mark};

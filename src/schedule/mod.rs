//! Periodic tasks.

mod periodic;
mod rule;

pub use periodic::Periodic;
pub use rule::Schedule;

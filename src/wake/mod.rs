//! Sleeping until there is work. Nothing here knows what the work is.

mod hub;
mod listener;
mod monitor;
mod registry;
mod roster;
mod signal;
mod waiters;

pub(crate) use hub::{Hub, HubOptions};
pub(crate) use registry::Topic;
pub use registry::WakeMode;
pub(crate) use roster::{Entry, Outlook};
pub use signal::Signal;
pub(crate) use waiters::Waiters;

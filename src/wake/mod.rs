//! Sleeping until there is work. Nothing here knows what the work is.

mod listener;
mod monitor;
mod notifier;
mod registry;
mod signal;
mod wait_queue;
mod waiters;

pub(crate) use notifier::{Notifier, NotifierOptions};
pub(crate) use registry::Topic;
pub use registry::WakeMode;
pub use signal::Signal;
pub(crate) use wait_queue::{PollHint, WaitMode};
pub(crate) use waiters::Waiters;

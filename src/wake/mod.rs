//! Lets threads sleep until there may be work. This module does not know what the work is.

mod listener;
mod monitor;
mod notifier;
mod poll_hint;
mod poll_schedule;
mod registry;
mod signal;
mod subscription;
mod wait_queue;
mod waiters;

pub(crate) use notifier::{Notifier, NotifierOptions};
pub(crate) use poll_hint::PollHint;
pub(crate) use poll_schedule::PollSchedule;
pub(crate) use registry::Topic;
pub use registry::WakeMode;
pub use signal::Signal;
pub(crate) use subscription::{Notice, Subscription};
pub(crate) use wait_queue::WaitMode;
pub(crate) use waiters::Waiters;

//! How a task enters a queue.

mod api;
mod options;
mod other_driver;
mod statement;

pub(crate) use options::options_of;
pub use other_driver::EnqueueStatement;
pub(crate) use statement::{Locks, enqueue_call, enqueued};

//! How a task enters a queue.

mod api;
mod options;
mod statement;

pub(crate) use options::options_of;
pub(crate) use statement::{Locks, enqueue_call, enqueued};

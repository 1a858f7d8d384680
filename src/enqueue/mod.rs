//! How a task enters a queue.

mod api;
mod statement;

pub(crate) use statement::Enqueuer;
pub(crate) use statement::{Locks, enqueue_call, enqueued};

//! How a task enters a queue.

mod api;
mod new_groups;
mod statement;

pub(crate) use new_groups::record_arguments;
pub(crate) use statement::{Locks, enqueue_call, enqueued};

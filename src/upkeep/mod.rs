//! The background work that consumers do for their queues, in place of a daemon.

mod heartbeat;
mod statement;
mod thread;

pub(crate) use heartbeat::WorkerStatus;
pub(crate) use thread::Consumer;

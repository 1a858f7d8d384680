//! A pool of handler threads that serves any number of queues.
//!
//! Three kinds of thread drive one [`WorkerState`](state::WorkerState):
//!
//! - Each broker has one or more fetchers, which claim tasks into their queues' buffers.
//! - Executors take tasks from the buffers of all queues, and run the handlers.
//! - Each broker has a completer, which writes the results in batches.
//!
//! The state is behind one lock, which is never held during I/O or user code.

mod builder;
mod decision;
mod event;
mod handle;
mod handler;
mod options;
mod policy;
mod pool;
mod runner;
mod snapshot;
mod state;
mod threads;

pub use builder::WorkerBuilder;
pub(crate) use decision::{Decision, ending_of, error_of};
pub use event::{Ending, Event, Obstacle};
pub use handle::Worker;
#[cfg(feature = "json")]
pub use handler::Job;
#[cfg(feature = "anyhow")]
pub use handler::Permanent;
pub use handler::{AnyHandler, BulkFailures, BulkHandler, Failure, Handler, HandlerCall, PerThread, Router};
pub(crate) use handler::{catch_panic, keep_values};
pub use options::QueueOptions;
pub use policy::{Pollers, Scaler};
pub use pool::PoolBuilder;
pub use snapshot::{QueueSnapshot, Snapshot};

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
mod bulk;
mod completer;
mod decision;
mod empty;
mod event;
mod executor;
mod failure;
mod fetcher;
mod handle;
mod handler;
mod herd;
mod inline;
#[cfg(feature = "json")]
mod job;
mod listing;
mod options;
mod per_thread;
mod pool;
mod prefetch;
mod refused;
mod router;
mod runner;
mod scaler;
mod shared;
mod snapshot;
mod state;
mod watchdog;

pub use builder::WorkerBuilder;
pub use bulk::{BulkFailures, BulkHandler};
pub use event::{Ending, Event, Obstacle};
pub use failure::Failure;
#[cfg(feature = "anyhow")]
pub use failure::Permanent;
pub use handle::Worker;
pub use handler::{Handler, HandlerCall};
pub use inline::InlineRun;
#[cfg(feature = "json")]
pub use job::Job;
pub use options::QueueOptions;
pub use per_thread::PerThread;
pub use pool::PoolBuilder;
pub use router::Router;
pub use scaler::{Pollers, Scaler};
pub use snapshot::{QueueSnapshot, Snapshot};

//! The code that users give to a worker, and how it reports a failure.

mod any;
mod bulk;
mod call;
mod failure;
#[cfg(feature = "json")]
mod job;
mod per_thread;
mod router;

pub use any::AnyHandler;
pub(crate) use any::Form;
pub use bulk::{BulkFailures, BulkHandler};
pub(crate) use call::{AroundHook, catch_panic};
pub use call::{Handler, HandlerCall};
pub use failure::Failure;
#[cfg(feature = "anyhow")]
pub use failure::Permanent;
pub(crate) use failure::Reason;
#[cfg(feature = "json")]
pub use job::Job;
pub use per_thread::PerThread;
pub(crate) use per_thread::keep_values;
pub use router::Router;

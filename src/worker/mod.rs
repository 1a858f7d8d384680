//! Handler threads, fed by pollers that scale themselves.
//!
//! Pollers claim into a buffer, handlers run from it, and a clerk settles what they finish. They meet
//! on the floor, under one lock that is never held across I/O or user code.

mod builder;
mod clerk;
mod event;
mod failure;
mod floor;
mod handle;
mod handler;
mod poller;
mod prefetch;
mod scaler;

pub use builder::WorkerBuilder;
pub use event::{Ending, Event, Snapshot};
pub use failure::Failure;
pub use handle::Worker;
pub use scaler::{Pollers, Scaler};

//! Handler threads, fed by pollers that scale themselves.
//!
//! Pollers claim into a buffer, handlers run from it, and a completer settles what they finish. They meet
//! on the state, under one lock that is never held across I/O or user code.

mod builder;
mod completer;
mod event;
mod executor;
mod failure;
mod fetcher;
mod handle;
mod prefetch;
mod scaler;
mod state;

pub use builder::WorkerBuilder;
pub use event::{Ending, Event, Snapshot};
pub use failure::Failure;
pub use handle::Worker;
pub use scaler::{Pollers, Scaler};

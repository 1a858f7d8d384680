//! The public handles of both kinds of queue. They share one fetch and one lease.

mod admin;
mod claim;
mod context;
mod detached;
mod details;
mod enqueue;
mod fetch;
mod handle;
mod hold;
#[cfg(feature = "json")]
mod json;
mod kind;
mod lease;
mod many;
mod partial;
mod poll_info;
mod renewer;
mod settle;
mod stats;
mod stats_cache;
mod transaction;
mod watch;

pub use admin::Page;
pub use claim::{Batch, Claim, Task};
pub(crate) use context::Context;
pub(crate) use fetch::Fetch;
pub use handle::{KeyedQueue, Queue};
pub use kind::{Keyed, Kind, Plain};
pub(crate) use lease::Lease;
pub use lease::Stop;
pub use poll_info::PollInfo;
pub(crate) use transaction::{ACK_AFTER_ROLLBACK, AckTransaction};
pub use watch::Watch;

//! How a consumer takes tasks from a queue, and waits while there are none.

mod contents;
mod fetch;
mod many;
mod permit_backoff;
mod reply;
mod scan_cursor;
mod statement;
mod stats_cache;
mod watch;

pub(crate) use fetch::Fetch;
pub(crate) use reply::Claimed;
pub(crate) use statement::{ClaimOptions, Claimer, Demand, PoisonPolicy};
pub(crate) use stats_cache::StatsCache;
pub use watch::Watch;

//! How a consumer takes tasks from a queue, and waits while there are none.

mod contents;
mod fetch;
mod many;
mod permit_backoff;
mod reply;
mod scan_cursor;
mod server_clock;
mod source;
mod statement;
mod stats_cache;
mod watch;

pub(crate) use fetch::Fetch;
pub(crate) use statement::stats_from;
pub(crate) use statement::{Demand, PoisonPolicy};
pub(crate) use stats_cache::stats_interval;
pub use watch::Watch;

//! A worker's threads, and what they share.

mod completer;
mod empty;
mod executor;
mod fetcher;
mod listing;
mod shared;
mod spare;
mod watchdog;

pub(crate) use completer::Completer;
pub(crate) use executor::Executor;
pub(crate) use fetcher::Fetcher;
pub(crate) use shared::{Settings, Shared};
pub(crate) use watchdog::Watchdog;

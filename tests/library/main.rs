//! The library's behaviour, against real PostgreSQL.

#[path = "../support/mod.rs"]
mod support;

mod bursts;
mod control;
mod debounce;
mod dedup;
mod details;
mod drift;
mod examples;
mod expiry;
mod input;
mod keyed;
#[cfg(feature = "local")]
mod local;
mod model;
mod periodic;
mod plain;
mod pool;
mod renewal;
mod repair;
mod reschedule;
mod schema;
mod settling;
mod stats;
mod stored_schedules;
mod waking;
mod worker;

//! The library's behaviour, against real PostgreSQL.

#[path = "../support/mod.rs"]
mod support;

mod control;
mod examples;
mod input;
mod keyed;
#[cfg(feature = "local")]
mod local;
mod model;
mod periodic;
mod plain;
mod renewal;
mod repair;
mod schema;
mod settling;
mod stats;
mod waking;
mod worker;

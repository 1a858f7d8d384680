//! The library's behaviour, against real PostgreSQL.

#[path = "../support/mod.rs"]
mod support;

mod bursts;
mod clock;
mod control;
mod deaths;
mod debounce;
mod dedup;
mod details;
#[cfg(feature = "diesel")]
mod diesel;
mod drift;
mod enqueue_hook;
mod erase;
mod estimates;
mod examples;
mod expiry;
mod groups;
mod handlers;
mod heartbeats;
mod herd;
mod inline;
mod input;
mod keyed;
mod layers;
mod limits;
#[cfg(feature = "local")]
mod local;
mod metrics;
mod model;
mod periodic;
mod plain;
mod pool;
mod renewal;
mod repair;
mod reschedule;
mod retry;
#[cfg(feature = "json")]
mod router;
mod schema;
mod search;
mod settling;
mod sql_consumer;
mod stats;
#[cfg(feature = "json")]
mod steps;
mod stored_schedules;
mod task_details;
mod upgrade;
mod upkeep;
mod waking;
mod worker;

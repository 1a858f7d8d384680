//! The library on the connections and databases that production has.

#[path = "../support/mod.rs"]
mod support;

mod bulk;
mod connections;
mod deadlines;
mod failover;
mod grants;
mod held_tasks;
mod listener;
mod lost_replies;
mod settings;
mod stalls;
mod strings;
#[cfg(feature = "tls")]
mod tls;

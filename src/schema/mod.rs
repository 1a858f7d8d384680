//! Installs and upgrades the database's schema.

mod api;
mod health;
mod migrate;
mod script;

pub use health::Health;

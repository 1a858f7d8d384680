//! Installs and upgrades the database's schema.

mod api;
mod health;
mod migrate;
mod upgrade;

pub use health::Health;

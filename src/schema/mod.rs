//! Installs and upgrades the database's schema.

mod migrate;
mod upgrade;

pub(crate) use migrate::FORMAT;

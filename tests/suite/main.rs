//! The library's behaviour, against real PostgreSQL.

#[path = "../support/mod.rs"]
mod support;

mod keyed;
mod plain;

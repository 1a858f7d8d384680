//! The subcommands, each with its arguments. `main.rs` says which module has which.

pub mod admin;
pub mod bulk;
pub mod doctor;
pub mod enqueue;
pub mod group;
pub mod limit;
pub mod list;
pub mod reschedule;
pub mod run;
pub mod schedule;
pub mod show;
pub mod stats;
pub mod steps;
pub mod wait;
pub mod web;
pub mod work;
pub mod workers;

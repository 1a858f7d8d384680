//! The real binary against a real server. Processes are observed through `/proc`, so these need Linux.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod children;
mod deaths;
mod doctor;
mod enqueue;
mod group;
mod harness;
mod inputs;
mod job_options;
mod limit;
mod observing;
mod psql;
mod repair;
mod run;
mod run_local;
mod run_output;
mod run_record;
mod run_sharing;
mod runs;
mod schedule;
mod signals;
mod steps;
mod throttle;
mod usage;
mod walk_through;
mod work;

//! Runs a command for each task, for `pgwake work` and `pgwake run`.
//!
//! A `plan` sets up the `runner`, which all jobs share, and `pool` starts its worker. For each `job`, `handler` fills in
//! the `template` and starts a `process`, and `attempt` follows that to its end and passes on its `streams`.

mod attempt;
pub mod control;
pub mod dry_run;
pub mod environment;
pub mod handler;
pub mod job;
pub mod options;
pub mod plan;
mod pool;
pub mod process;
pub mod progress;
mod report;
pub mod runner;
mod slots;
pub mod streams;
mod tally;
pub mod template;
mod throttle;

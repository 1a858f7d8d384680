//! The options that `work` and `run` share.

pub mod count;
pub mod throttle;

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use self::throttle::ThrottleOptions;
use crate::time;

#[derive(clap::Args)]
pub struct JobOptions {
    #[command(flatten)]
    pub throttle: ThrottleOptions,
    /// End a job, and fail its attempt, after this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    pub timeout: Option<Duration>,
    /// Wait this long before each retry [default: doubling from 1s to 1h]
    #[arg(long, value_name = "DURATION", value_parser = time::duration)]
    pub retry_delay: Option<Duration>,
    /// Don't retry a job that exits with one of these statuses
    #[arg(long, value_name = "STATUS,...", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..))]
    pub no_retry_on: Vec<u8>,
    /// soon,fail=N starts no more jobs once N have failed for good; now,fail=N also ends the running ones
    #[arg(long, value_name = "WHEN,fail=N", value_parser = halt)]
    pub halt: Option<Halt>,
    /// Start at most this many jobs in any period, such as 10/1s, over all workers; it stays with the queue
    #[arg(long, value_name = "N/DURATION", value_parser = pgwake::parse::rate)]
    pub rate: Option<(u32, Duration)>,
    /// How long running jobs may go on after SIGINT or SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time::duration)]
    pub grace: Duration,
    /// How soon other workers may take over this one's jobs if it is killed [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    pub lease: Option<Duration>,
    /// Tells this worker apart in `pgwake workers`
    #[arg(long, value_name = "TEXT", value_parser = crate::input::parse::name)]
    pub label: Option<String>,
    /// Print the commands, and run none
    #[arg(long)]
    pub dry_run: bool,
    /// Start each line of output with the job's input and a tab
    #[arg(long)]
    pub tag: bool,
    /// Print each job's output in one piece when it ends (the default of run)
    #[arg(long)]
    pub group: bool,
    /// Print each line of output as soon as it is complete (the default of work)
    #[arg(long, conflicts_with_all = ["group", "keep_order"])]
    pub line_buffer: bool,
    /// Print each job's output in one piece, in the order of the inputs; under work, --log-dir keeps it safe
    /// from a kill
    #[arg(short, long)]
    pub keep_order: bool,
    /// Also write each attempt's output to files in this directory
    #[arg(long, value_name = "DIRECTORY")]
    pub log_dir: Option<PathBuf>,
    /// Append a line of JSON to this file for each attempt
    #[arg(long, value_name = "FILE")]
    pub joblog: Option<PathBuf>,
    /// The program and its arguments, in which {} stands for the input; no shell is involved
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

/// When to stop because of failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Halt {
    pub failures: NonZero<u64>,
    pub ends_running_jobs: bool,
}

/// Parses GNU parallel's `soon,fail=N` or `now,fail=N`. A bare number is refused, since there `2` means `now,fail=1`.
fn halt(text: &str) -> Result<Halt, &'static str> {
    let now = text.trim().strip_prefix("now,fail=");
    let number = now.or(text.trim().strip_prefix("soon,fail="));
    let failures = number.and_then(|number| number.parse().ok());
    let failures =
        failures.ok_or("write soon,fail=N to stop after N failures, or now,fail=N to end running jobs too")?;
    Ok(Halt { failures, ends_running_jobs: now.is_some() })
}

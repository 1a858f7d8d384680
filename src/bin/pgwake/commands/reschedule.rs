//! `pgwake reschedule`: changes when waiting tasks run.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use pgwake::{Reschedule, TaskId};
use serde_json::json;

use crate::database::Database;
use crate::exit::Exit;
use crate::output::Format;
use crate::time;

#[derive(clap::Args)]
pub struct Args {
    /// The tasks
    #[arg(value_name = "ID", required = true)]
    ids: Vec<TaskId>,
    /// Make them due this long from now
    #[arg(long, value_name = "DURATION", value_parser = time::duration, conflicts_with = "at")]
    delay: Option<Duration>,
    /// Make them due at this time
    #[arg(long, value_name = "TIME", value_parser = time::moment)]
    at: Option<SystemTime>,
    /// Give them this priority; higher runs first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i16>,
}

/// With no option, the tasks are due now. One that is not waiting is an error, but the others still change.
pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let change = match (args.delay, args.at, args.priority) {
        (Some(delay), ..) => Reschedule::new().delay(delay),
        (_, Some(time), _) => Reschedule::new().run_at(time),
        (.., Some(_)) => Reschedule::new(),
        _ => Reschedule::now(),
    };
    let change = args.priority.map_or(change, |priority| change.priority(priority));
    let (broker, mut exit) = (database.open()?, Exit::Success);
    for &id in &args.ids {
        let changed = broker.reschedule(id, change)?;
        let message = match changed {
            true => format!("rescheduled task {id}"),
            false => format!("task {id} is running, finished or unknown"),
        };
        format.confirm(message, &json!({ "id": id.get(), "rescheduled": changed }))?;
        exit = if changed { exit } else { Exit::Error };
    }
    Ok(exit)
}

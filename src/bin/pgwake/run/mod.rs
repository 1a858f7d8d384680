//! `pgwake run`: enqueues inputs and works on them in one step.
//!
//! A run is a queue. Each input is a task whose dedup key is the input's digest and never expires, so enqueueing the
//! same inputs again adds only those that are new. That is all that resuming and joining a run take.

mod feeder;
mod identity;
mod input;
mod recovery;
mod summary;

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use pgwake::Worker;

use self::feeder::Feeder;
use self::input::Source;
use self::recovery::Recovery;
use crate::database::{self, Database};
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::work::dry_run;
use crate::work::options::JobOptions;
use crate::work::runner::{Mode, Plan};
use crate::work::template::Template;
use crate::work::template::row::Columns;
use crate::{local, text, time};

/// On a private server a dead process's leases are released at once, so they can be long. Jobs then survive Ctrl-Z
/// and a laptop's sleep.
const PRIVATE_LEASE: Duration = Duration::from_secs(24 * 3600);

/// How soon an error that ends the worker is noticed while input is still arriving.
const WORKER_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "\
Placeholders: {} the input, {.} without its extension, {/} its base name, {//} its directory, {/.} its base name \
without the extension. Without any, the input is the last argument.

Run the same command again to resume. If no database is named, the run is kept in .pgwake under the current directory.

Example:
  find . -name '*.wav' | pgwake run -j 8 -- ffmpeg -i {} {.}.mp3")]
pub struct Args {
    /// Read the inputs from this file, one a line [default: standard input]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Split the input at NUL, and take the bytes as they are
    #[arg(short = '0', long)]
    null: bool,
    /// Attempts before a job has failed for good
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_attempts: u32,
    /// Identify the run by this name, not by its command and directory
    #[arg(long, value_parser = identity::parse_name)]
    name: Option<String>,
    /// Also run the jobs that failed earlier
    #[arg(long)]
    retry_failed: bool,
    /// Forget what was done earlier, and start over
    #[arg(long, conflicts_with = "retry_failed")]
    fresh: bool,
    #[command(flatten)]
    options: JobOptions,
}

pub fn run(args: Args, mut database: Database, format: Format) -> Result<Exit> {
    let Args { file, null, max_attempts, name, retry_failed, fresh, mut options } = args;
    let template = Template::appending(&options.command, Columns::One)?;
    if !local::is_database_named(&database) {
        database.local = Some(local::DEFAULT_DIRECTORY.into());
    }
    let source = Source::open(file.as_deref(), null)?;
    if options.dry_run {
        return print_commands(source, &template, format);
    }

    let server = local::start(&mut database)?;
    let queue = identity::queue_name(name.as_deref(), &options.command, local::directory(&database))?;
    // Signals are not handled yet, so Ctrl-C ends these steps at once. Each of them can safely be repeated.
    let broker = database.open()?;
    database::check(&broker)?;
    let mut recovery = Recovery::new(&broker, &database.schema, &queue, server.is_some());
    recovery.release_leases_of_dead_processes(true)?;
    if fresh {
        recovery.forget_run()?;
    } else if retry_failed {
        output::say(format_args!("retrying {} that failed", text::jobs(broker.queue(&queue)?.retry_dead()?)));
    }

    if let (None, Some(rate)) = (options.rate, broker.queue(&queue)?.limits()?.max_rate()) {
        let (jobs, period) = (text::jobs(rate.count().into()), time::brief(rate.period()));
        output::say(format_args!("this run is limited to {jobs} in {period}; --rate changes that"));
    }

    options.lease = options.lease.or(server.is_some().then_some(PRIVATE_LEASE));
    let threads =
        options.throttle.jobs().unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let mode = Mode::Run { max_attempts };
    let plan = Plan { mode, queues: vec![queue.clone()], keyed: false, threads, until_empty: true, template, options };
    plan.carry_out(&database, format, |runner| {
        let worker = runner.start_worker()?;
        let feeder = Feeder::start(source, runner, &broker, &database.schema, &queue, max_attempts)?;
        recovery.keep_releasing(runner, &worker, threads)?;
        runner.show_progress(&worker)?;
        let (last, is_complete) = runner.supervise(&worker, || await_completion(&feeder, &worker))?;
        summary::report(runner, &queue, &last, feeder.counts(), is_complete?)
    })
}

/// Returns `true` once the input has ended and no task is unfinished, or `false` if the worker stops first.
fn await_completion(feeder: &Feeder, worker: &Worker) -> Result<bool> {
    while !feeder.finishes_within(WORKER_CHECK_INTERVAL) {
        if worker.wait(Duration::ZERO)? {
            return Ok(false);
        }
    }
    Ok(worker.wait_until_empty(Duration::MAX)?)
}

fn print_commands(source: Source, template: &Template, format: Format) -> Result<Exit> {
    let (mut inputs, mut seen) = (source.read()?, HashSet::new());
    while let Some(input) = inputs.next()?.filter(|_| !output::is_closed()) {
        if seen.insert(identity::digest([&input[..]])) {
            dry_run::print(template, &input, seen.len() as u64, format)?;
        }
    }
    inputs.remarks().iter().for_each(output::say);
    Ok(Exit::Success)
}

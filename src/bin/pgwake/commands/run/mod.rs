//! `pgwake run`: lists inputs and works on them in one step.
//!
//! The library's `runs` module keeps the record of what is done. Here, `feeder` adds the inputs to it, `handler` runs
//! their jobs, `delivery` prints their output, and `summary` decides the exit status.

mod delivery;
mod destination;
mod feeder;
mod handler;
mod identity;
mod input;
pub mod inspect;
mod number_set;
mod outage;
mod summary;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use pgwake::runs::{InputState, Role, Run, RunOptions};
use pgwake::{Broker, ErrorKind, Task, Worker};

use self::delivery::Delivery;
use self::feeder::{Chunk, Feeder};
use self::handler::Handler;
use self::input::{InputOptions, Source};
use crate::database::{self, Database, local};
use crate::exit::Exit;
use crate::jobs::control::Phase;
use crate::jobs::dry_run;
use crate::jobs::options::JobOptions;
use crate::jobs::plan::{DEFAULT_LEASE, Plan};
use crate::jobs::runner::Mode;
use crate::jobs::template::Template;
use crate::jobs::template::row::Columns;
use crate::output::{self, Format, text};
use crate::time;

/// On Linux a dead process's leases are ended at once, so on a private server they can be long. Jobs then survive
/// Ctrl-Z and a laptop's sleep.
const PRIVATE_LEASE: Duration = if cfg!(target_os = "linux") { Duration::from_secs(24 * 3600) } else { DEFAULT_LEASE };

/// Opening a run that has very many jobs left can take longer than this, which would look like a hang.
const SLOW_OPENING: Duration = Duration::from_secs(3);

/// How soon the end of the worker or of the list is noticed.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// While its input is still arriving, an idle run looks this often for jobs that died with another process. A look
/// reads all inputs, so in a large run the pause grows to `PAUSE_FACTOR` times its duration.
const REQUEUE_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_FACTOR: u32 = 20;

#[derive(clap::Args)]
#[command(after_help = "\
Placeholders: {} the input, {.} without its extension, {/} its base name, {//} its directory, {/.} its base name \
without the extension, {#} the job's number, {%} its slot. {1} or {COLUMN} is one value of a table's row or of the lists \
after :::, with the same forms, such as {1.}. Without any, the input is the last argument.

Repeat the command to resume a run that was interrupted or had failures. If no database is named, the run is kept in .pgwake under the current directory.

Examples:
  find . -name '*.wav' | pgwake run -j 8 -- ffmpeg -i {} {.}.mp3
  pgwake run --csv --header --file people.csv -- ./greet {name} {email}
  pgwake run -- ./train --lr {1} --batch {2} ::: 0.1 0.01 ::: 16 32")]
pub struct Args {
    /// Attempts before a job has failed for good
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_attempts: u32,
    /// Name the run, and remember its inputs as done even after it has succeeded
    #[arg(long, value_parser = identity::parse_name)]
    name: Option<String>,
    /// Read no input, and help with what is left of the named run
    #[arg(long, requires = "name", conflicts_with_all = ["file", "null", "fresh", "retry_failed", "keep_order", "dry_run"])]
    join: bool,
    /// Also run the jobs that failed earlier
    #[arg(long)]
    retry_failed: bool,
    /// Forget what was done earlier, and start over
    #[arg(long, conflicts_with = "retry_failed")]
    fresh: bool,
    #[command(flatten)]
    options: JobOptions,
    #[command(flatten)]
    input: InputOptions,
}

pub fn run(mut args: Args, mut database: Database, format: Format) -> Result<Exit> {
    let (template, source) = args.input.open(&mut args.options.command, args.join)?;
    if !local::is_database_named(&database) {
        database.local = Some(local::DEFAULT_DIRECTORY.into());
    }
    let source = match source {
        Some(source) if args.options.dry_run => return preview(&args, source, &template, database, format),
        source => source,
    };

    if args.join {
        local::require_existing(&database)?;
    }
    let server = local::start(&mut database)?;
    args.options.lease = args.options.lease.or(server.is_some().then_some(PRIVATE_LEASE));
    // Signals are not handled yet, so Ctrl-C ends these steps at once. Each of them can safely be repeated.
    let broker = database.open()?;
    database::check(&broker)?;
    let wanted = args.run_options(&database, template.columns, if args.join { Role::Join } else { Role::List })?;
    let queue = wanted.name.clone();
    if args.fresh {
        broker.forget_run(&queue, wanted.is_server_private)?;
    }
    let is_missing =
        || format!("no run is named {:?}; start it with its inputs first", args.name.as_deref().unwrap_or_default());
    let run = open(&broker, wanted)?.with_context(is_missing)?;
    let delivery = Delivery::new(&run, format)?;
    if let (None, Some(rate)) = (args.options.rate, broker.queue(&queue)?.limits()?.max_rate()) {
        let (jobs, period) = (text::jobs(rate.count().into()), time::brief(rate.period()));
        output::say(format_args!("this run is limited to {jobs} in {period}; --rate changes that"));
    }

    let threads =
        args.options.throttle.jobs().unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let (queues, options) = (vec![queue.clone()], args.options);
    let plan = Plan { mode: Mode::Run, queues, keyed: false, threads, until_empty: true, template, options };
    let exit = plan.carry_out(&database, format, |runner| {
        let feeder = source.map(|source| Feeder::start(source, &run, runner)).transpose()?;
        feeder.iter().try_for_each(|_| delivery.follow_list(runner))?;
        let served = runner.configure(runner.broker.queue(&queue)?);
        let handler = Arc::new(Handler { run: run.clone(), runner: runner.clone(), queue, delivery, feeder });
        let shared = handler.clone();
        let worker = runner.start_pool(run.pool(&served, move |task: &Task| shared.handle(task)))?;
        runner.show_progress(&worker)?;
        let (last, is_complete) = runner.supervise(&worker, || await_completion(&handler, &worker))?;
        summary::conclude(&handler, &last, is_complete?)
    });
    run.leave();
    exit
}

impl Args {
    fn run_options(&self, database: &Database, columns: Columns, role: Role) -> Result<RunOptions> {
        let (command, private) = (&self.options.command, local::directory(database));
        let mut options = RunOptions::new(identity::queue_name(self.name.as_deref(), command, columns, private)?, role);
        options.command = Some(identity::command_text(command, columns));
        options.is_kept = self.name.is_some();
        options.retries_failed = self.retry_failed;
        options.max_attempts = self.max_attempts;
        options.timeout = self.options.lease.unwrap_or(DEFAULT_LEASE);
        options.is_server_private = private.is_some();
        Ok(options)
    }
}

fn open(broker: &Broker, options: RunOptions) -> Result<Option<Run>> {
    let joins = options.role == Role::Join;
    let opened = std::thread::scope(|scope| {
        let (_opening, has_opened) = crossbeam_channel::bounded::<()>(0);
        let explain = move || {
            if has_opened.recv_timeout(SLOW_OPENING).is_err_and(|error| error.is_timeout()) {
                output::say("clearing away the jobs that an earlier process left waiting");
            }
        };
        // Without this thread, only the message is missing.
        drop(std::thread::Builder::new().spawn_scoped(scope, explain));
        Run::open(broker, options)
    });
    opened.map_err(|error| match error.kind() {
        ErrorKind::InvalidInput if joins => {
            anyhow!("{error}, which `pgwake runs` shows; repeat it whole, with any ::: lists and table options")
        }
        ErrorKind::InvalidInput => {
            anyhow!("{error}, which `pgwake runs` shows; use another --name, or start over with --fresh")
        }
        _ => error.into(),
    })
}

/// Returns `true` once the list has ended and none of its jobs is waiting or running, or `false` if the worker stops first.
fn await_completion(handler: &Handler, worker: &Worker) -> Result<bool> {
    let Handler { run, runner, delivery, feeder, .. } = handler;
    let mut next_look = Instant::now();
    while !worker.wait(Duration::ZERO)? {
        let is_listed = match feeder {
            Some(feeder) => feeder.finishes_within(CHECK_INTERVAL),
            None => worker.wait(CHECK_INTERVAL).map(|_| false)?,
        };
        // The queue may still hold the jobs of other processes' lists.
        if is_listed && feeder.as_ref().is_some_and(|feeder| delivery.has_passed(feeder.counts().inputs)) {
            return Ok(true);
        }
        if !(is_listed || Instant::now() >= next_look) || !worker.wait_until_empty(CHECK_INTERVAL * 5)? {
            continue;
        }
        let began = Instant::now();
        let is_over = outage::outlast(runner, Phase::Draining, || {
            let has_list_ended = if feeder.is_some() { is_listed } else { !run.progress()?.is_being_listed };
            Ok(run.requeue()? == 0 && has_list_ended)
        });
        if is_over? == Some(true) {
            return Ok(true);
        }
        next_look = Instant::now() + REQUEUE_INTERVAL.max(began.elapsed() * PAUSE_FACTOR);
    }
    Ok(false)
}

/// `--dry-run`: prints the commands of exactly the jobs that would run.
fn preview(args: &Args, source: Source, template: &Template, mut database: Database, format: Format) -> Result<Exit> {
    // A private server that does not exist remembers nothing, and a dry run must not create it.
    let may_remember = !args.fresh && local::directory(&database).is_none_or(pgwake::LocalServer::exists);
    let _server = if may_remember { local::start(&mut database)? } else { None };
    let run = if may_remember {
        open(&database.open()?, args.run_options(&database, template.columns, Role::Preview)?)?
    } else {
        None
    };

    let (mut inputs, mut count, mut has_ended) = (source.read()?, 0, false);
    while !has_ended && !output::is_closed() {
        let mut chunk = Chunk::default();
        while !has_ended && !chunk.is_full() {
            has_ended = inputs.next()?.map(|input| chunk.push(input)).is_none();
        }
        let listed =
            run.as_ref().map(|run| chunk.list(run, template.columns, has_ended)).transpose()?.unwrap_or_default();
        for (index, input) in chunk.inputs.iter().enumerate() {
            count += 1;
            let (number, state) = listed.get(index).map_or((count, InputState::Pending), |it| (it.number, it.state));
            if state == InputState::Pending {
                dry_run::print(template, input, number, format)?;
            }
        }
    }
    inputs.remarks().iter().for_each(output::say);
    Ok(Exit::Success)
}

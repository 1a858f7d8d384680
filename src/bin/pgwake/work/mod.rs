//! `pgwake work`: a worker whose handler runs a command.

mod capture;
mod child;
mod control;
mod job;
mod printer;
mod report;
mod signals;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgwake::{Batch, Kind, Queue, Snapshot, Task, Worker, WorkerBuilder};

use self::control::Control;
use self::job::{Job, Runner};
use self::printer::Printer;
use crate::database::Database;
use crate::exit::{Exit, Usage};
use crate::output::{self, Format};
use crate::{parse, text, time};

/// How long the last endings may take to reach the server. The leases see to any that don't.
const SETTLE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "\
The command gets the payload on standard input, and PGWAKE_TASK_ID, PGWAKE_ATTEMPT, PGWAKE_QUEUE and PGWAKE_KEY in \
its environment. Exit status 0 means done; anything else fails the attempt.")]
pub struct Args {
    /// The queue's name
    #[arg(value_parser = parse::name)]
    queue: String,
    /// How many jobs to run at a time
    #[arg(short, long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    jobs: u16,
    /// Run the messages that were enqueued with --key: each key's one at a time, in order
    #[arg(long)]
    keyed: bool,
    /// End a job, and fail its attempt, after this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
    timeout: Option<Duration>,
    /// How long running jobs may go on after SIGINT or SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time::duration)]
    grace: Duration,
    /// How soon this worker's tasks return if it is killed
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time::positive_duration)]
    lease: Duration,
    /// Exit once the queue has no unfinished task
    #[arg(long)]
    until_empty: bool,
    /// The program and its arguments, in which {} stands for the payload; no shell is involved
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: Args, database: &Database, format: Format) -> Result<Exit> {
    let is_fixed = args.command.first().is_some_and(|program| text::placeholder(program.as_bytes()).is_none());
    ensure!(is_fixed, Usage("{} can stand in the command's arguments, but not in its name"));

    let began = Instant::now();
    let control = Arc::new(Control::new(args.grace));
    let bar = if args.until_empty { output::progress_bar(report::BAR)? } else { indicatif::ProgressBar::hidden() };
    let printer = Printer::start(bar.clone(), control.clone())?;
    printer.take_log(if args.until_empty { log::LevelFilter::Warn } else { log::LevelFilter::Info });
    signals::obey(control.clone(), printer.clone())?;

    let work = || -> Result<Exit> {
        let broker = database.builder().connect()?;
        let queue = broker.queue(&args.queue)?;
        let runner = Arc::new(Runner { args, format, broker, control: control.clone(), printer: printer.clone() });
        let worker = start(&runner)?;
        report::show_progress(&bar, &worker, &queue)?;
        let (last, emptied) = supervise(&worker, &runner)?;
        bar.finish_and_clear();
        runner.summarize(&last, emptied.then(|| queue.info()).transpose()?, began.elapsed())
    };
    let exit = work();
    bar.finish_and_clear();
    printer.flush(&control);
    control.take_error().map_or(exit, Err)
}

fn start(runner: &Arc<Runner>) -> pgwake::Result<Worker> {
    fn builder<K: Kind>(queue: Queue<K>, runner: Arc<Runner>) -> WorkerBuilder<K> {
        let Args { jobs, lease, .. } = runner.args;
        Worker::builder(&queue.with_lease(lease)).threads(jobs.into()).on_event(move |event| runner.report(event))
    }

    let (Runner { broker, args, .. }, handler) = (&**runner, runner.clone());
    if args.keyed {
        builder(broker.keyed_queue(&args.queue)?.with_batch_count(1), runner.clone()).start(move |batch: &Batch| {
            let job = |message| Job::of_message(batch, message);
            batch.messages().iter().try_for_each(|message| handler.run(&job(message)))
        })
    } else {
        builder(broker.queue(&args.queue)?, runner.clone()).start(move |task: &Task| handler.run(&Job::of_task(task)))
    }
}

/// Waits for a reason to stop, and then for the jobs. Also returns whether the reason was an empty queue.
fn supervise(worker: &Worker, runner: &Runner) -> Result<(Snapshot, bool)> {
    let Runner { control, args, .. } = runner;
    let emptied = std::thread::scope(|scope| {
        let stopper = std::thread::Builder::new().spawn_scoped(scope, || {
            control.await_stop();
            drop(worker.shutdown(Duration::ZERO));
        });
        // An error that ends the worker comes again from the last shutdown.
        let wait = if args.until_empty { Worker::wait_until_empty } else { Worker::wait };
        let emptied = stopper.map(|_| wait(worker, Duration::MAX).unwrap_or(false) && args.until_empty);
        control.drain();
        emptied
    });
    // The jobs end themselves when the grace is over.
    while worker.snapshot().busy() > 0 {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok((worker.shutdown(SETTLE)?, emptied?))
}

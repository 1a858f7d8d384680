//! `pgwake work`: a worker whose handler runs a command.

use std::time::Duration;

use anyhow::Result;
use pgwake::{QueueInfo, Worker};

use crate::database::{Database, known};
use crate::exit::Exit;
use crate::input::parse;
use crate::jobs::options::JobOptions;
use crate::jobs::plan::Plan;
use crate::jobs::runner::{Mode, Runner};
use crate::jobs::template::Template;
use crate::jobs::template::row::Columns;
use crate::jobs::{dry_run, progress};
use crate::output::{Format, text};

#[derive(clap::Args)]
#[command(after_help = "\
The command gets the payload on standard input, and PGWAKE_TASK_ID, PGWAKE_ATTEMPT, PGWAKE_QUEUE, PGWAKE_KEY, \
PGWAKE_JOB, PGWAKE_TENANT, PGWAKE_AFTER_GROUP, PGWAKE_DEAD_TASK, PGWAKE_DEAD_ERROR and PGWAKE_HEADER_* in its \
environment. Exit status 0 means done; anything else fails the attempt.")]
pub struct Args {
    /// The queues, which share the jobs evenly
    #[arg(value_name = "QUEUE", required = true, value_parser = parse::name)]
    queues: Vec<String>,
    /// Run the messages that were enqueued with --key: each key's one at a time, in order
    #[arg(long)]
    keyed: bool,
    /// Exit once no task is unfinished
    #[arg(long)]
    until_empty: bool,
    #[command(flatten)]
    pub options: JobOptions,
}

pub fn run(args: Args, database: &Database, format: Format) -> Result<Exit> {
    let Args { mut queues, keyed, until_empty, options } = args;
    queues.sort_unstable();
    queues.dedup();
    let template = Template::new(&options.command, Columns::One)?;
    if options.dry_run {
        let broker = database.open()?;
        queues.iter().try_for_each(|queue| dry_run::print_ready(&broker, queue, keyed, &template, format))?;
        return Ok(Exit::Success);
    }
    let threads = options.throttle.jobs().unwrap_or(1);
    let plan = Plan { mode: Mode::Work, queues, keyed, threads, until_empty, template, options };
    plan.carry_out(database, format, |runner| {
        let worker = runner.start_worker()?;
        runner.show_progress(&worker)?;
        let (last, emptied) = runner.supervise(&worker, || match until_empty {
            true => await_empty(runner, &worker),
            false => Ok(worker.wait(Duration::MAX).map(|_| None)?),
        })?;
        if matches!(emptied, Ok(Some(_))) && last.count(pgwake::Ending::Done) == 0 {
            runner.queues.iter().try_for_each(|queue| known::remark(&runner.broker, queue))?;
        }
        runner.summarize(&last, &[], "")?;
        Ok(match emptied? {
            Some(queues) => judge(runner, &queues)?,
            None if runner.has_halted() => judge(runner, &runner.describe_queues()?)?,
            None if until_empty => Exit::Unfinished,
            None => Exit::Success,
        })
    })
}

/// Waits until no task is left that this worker could run, and describes the queues then. Returns `None` if the
/// worker stops first.
fn await_empty(runner: &Runner, worker: &Worker) -> Result<Option<Vec<QueueInfo>>> {
    // The worker answers with this error when it can run none of the work that is left, which `judge` reports.
    let is_out_of_work = |timeout| match worker.wait_until_empty(timeout) {
        Err(error) if error.kind() == pgwake::ErrorKind::InvalidInput => {
            worker.wait(Duration::ZERO).map(|stopping| !stopping)
        }
        emptied => emptied,
    };
    while is_out_of_work(Duration::MAX)? {
        let queues = runner.describe_queues()?;
        // Unfinished tasks are of the other kind or follow a failed group, unless they have only just arrived.
        if queues.iter().all(|queue| progress::unfinished(queue) == 0) || is_out_of_work(Duration::ZERO)? {
            return Ok(Some(queues));
        }
    }
    Ok(None)
}

/// A batch has succeeded if none of its tasks is unfinished or dead, whichever worker ran them.
fn judge(runner: &Runner, queues: &[QueueInfo]) -> Result<Exit> {
    let mut exit = Exit::Success;
    for queue in queues.iter().filter(|queue| queue.dead() > 0) {
        let (name, dead) = (queue.name(), text::tasks(queue.dead()));
        let (list, retry) = (runner.hints.list_dead(name), runner.hints.retry(name));
        runner.printer.say(format_args!("queue {name:?} has {dead} dead; see `{list}` and `{retry}`"));
        exit = Exit::Dead;
    }
    for queue in queues.iter().filter(|queue| progress::unfinished(queue) > 0) {
        let (name, left) = (queue.name(), text::tasks(progress::unfinished(queue)));
        // The worker has run out of work, so tasks of its own kind can only be followers that wait for a retry.
        if !runner.has_halted() && has_own_kind(runner, name)? {
            runner.printer.say(format_args!("queue {name:?} has {left} left, behind a failed group"));
            exit = Exit::Dead;
            continue;
        }
        let reason = match (runner.has_halted(), runner.keyed) {
            (true, _) => "",
            (false, true) => ", for a worker without --keyed",
            (false, false) => ", for a worker with --keyed",
        };
        runner.printer.say(format_args!("queue {name:?} has {left} left{reason}"));
        exit = Exit::Unfinished;
    }
    Ok(exit)
}

fn has_own_kind(runner: &Runner, queue: &str) -> pgwake::Result<bool> {
    match runner.keyed {
        true => runner.broker.keyed_queue(queue)?.has_unfinished(),
        false => runner.broker.queue(queue)?.has_unfinished(),
    }
}

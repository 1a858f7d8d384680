//! Runs the command for one task, and decides what becomes of the task.

use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use pgwake::{Failure, Kind, MAX_PAYLOAD_BYTES, TaskId};
use rustix::io::Errno;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::attempt::{Attempt, End};
use super::control::Phase;
use super::job::Job;
use super::process::child::Child;
use super::process::groups::Suspensions;
use super::process::launch;
use super::runner::{Mode, Runner};
use super::streams::capture::{Spool, Stream};
use super::streams::logs::OutputFiles;
use super::streams::relay::{CANNOT_SPOOL, Relay};
use super::template::{self, CommandLine};
use crate::output::text;
use crate::time;

/// How long a thread pauses when the machine has no process, memory or descriptor to spare.
const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

/// A service manager signals the jobs and the worker one after another. A job that dies of such a signal is not
/// blamed if the worker begins to stop within this time.
const SHUTDOWN_LAG: Duration = Duration::from_millis(200);

/// What the job log records of an attempt, as far as it got.
#[derive(Default)]
struct Trace {
    status: Option<ExitStatus>,
    files: Option<OutputFiles>,
}

/// Gives the task back with no attempt spent.
pub fn give_back() -> Failure {
    Failure::snooze(Duration::ZERO)
}

impl Runner {
    /// The worker's handler.
    pub fn run<K: Kind>(&self, job: &Job<'_, K>) -> Result<(), Failure> {
        if self.control.phase() != Phase::Running {
            return Err(give_back());
        }
        let (started_at, began, mut trace) = (SystemTime::now(), Instant::now(), Trace::default());
        let slot = self.slots.take();
        let values = template::Job { input: job.payload, number: job.number, slot: slot.number };
        let line = self
            .template
            .fill(values)
            .map_err(|error| self.count_failure(job, Failure::permanent(error.to_string())))?;
        let outcome = self.attempt(job, &line, &mut trace).unwrap_or_else(|trouble| {
            self.control.fail(trouble);
            Err(give_back())
        });
        let outcome = outcome.map_err(|failure| self.count_failure(job, failure));
        if let Some(log) = &self.job_log {
            let path = |stream| trace.files.as_ref().map(|files| files.path(stream).to_string_lossy());
            let error = outcome.as_ref().err().map(Failure::message);
            let mut record = json!({
                "id": job.id.get(),
                "queue": job.queue,
                "attempt": job.claim.attempt(),
                "command": line.to_json(),
                "started_at": time::utc(started_at),
                "seconds": began.elapsed().as_secs_f64(),
                "outcome": error.map_or("done", |message| message.map_or("returned", |_| "failed")),
                "exit_status": trace.status.and_then(|status| status.code()),
                "signal": trace.status.and_then(|status| status.signal()),
                "error": error.flatten(),
                "stdout": path(Stream::Out),
                "stderr": path(Stream::Error),
            });
            text::insert_bytes(&mut record, "input", Some(job.payload));
            log.append(&record).unwrap_or_else(|trouble| self.control.fail(trouble));
        }
        outcome
    }

    /// The outer error is the worker's own trouble, which stops it and costs the task nothing.
    fn attempt<K: Kind>(&self, job: &Job<'_, K>, line: &CommandLine, trace: &mut Trace) -> Result<Result<(), Failure>> {
        let directory = self.options.log_dir.as_deref();
        let files =
            directory.map(|directory| OutputFiles::create(directory, job.id, job.claim.attempt())).transpose()?;
        let started = match self.spawn(job, line) {
            Ok(started) => started,
            Err(error) => return self.explain_spawn_error(error).map(Err),
        };
        let tag = self.options.tag.then(|| self.template.columns.label(job.payload));
        let mut relay = Relay::new(files, tag.as_deref(), self.is_grouped);
        relay.quotes_output = self.mode == Mode::Work;
        relay.is_muted = job.transcript.is_some_and(|transcript| !transcript.is_printed_live);
        let mut result = if self.mode == Mode::Work { Spool::new() } else { Spool::Unwanted };
        let end = Attempt::new(self, job, started).follow(&mut relay, &mut result);
        trace.files = relay.files.take();
        let status = match end? {
            End::Exited(status) => *trace.status.insert(status),
            End::Interrupted => return Ok(Err(give_back())),
            End::TimedOut(limit) => return Ok(Err(relay.explain(&format!("timed out after {limit:?}")).into())),
            End::WantedTerminal => {
                let cause = "it tried to use the terminal, which jobs cannot; turn off its prompts";
                return Ok(Err(relay.explain(cause).into()));
            }
        };
        Ok(if status.success() {
            match result.finish().context(CANNOT_SPOOL)? {
                Some(_) if self.mode != Mode::Work => Ok(()),
                Some(result) => job.claim.set_result(result).map_err(Failure::from),
                None => {
                    let limit = MAX_PAYLOAD_BYTES >> 20;
                    Err(Failure::permanent(format!("the output is over the limit of {limit} MiB for a result")))
                }
            }
        } else if was_told_to_stop(status) && self.control.stops_within(SHUTDOWN_LAG) {
            Err(give_back())
        } else if self.options.no_retry_on.iter().any(|&code| status.code() == Some(code.into())) {
            Err(Failure::permanent(relay.explain(&describe(status))))
        } else {
            Err(relay.explain(&describe(status)).into())
        })
    }

    fn spawn<'a, K: Kind>(&'a self, job: &Job<'a, K>, line: &CommandLine) -> io::Result<(Child<'a>, Suspensions)> {
        let (program, arguments) = line.words.split_first().ok_or(ErrorKind::NotFound)?;
        let spawn = |command: &mut Command| {
            self.environment.apply(command.args(arguments).envs(line.variables.clone()), job);
            Child::spawn(&self.groups, command, (self.mode == Mode::Work).then_some(job.payload))
        };
        spawn(&mut Command::new(program)).or_else(|error| {
            let script = (Errno::from_io_error(&error) == Some(Errno::NOEXEC)).then(|| launch::script_path(program));
            spawn(Command::new("/bin/sh").arg("--").arg(script.flatten().ok_or(error)?))
        })
    }

    /// The task is at fault only if no argument can hold its payload.
    fn explain_spawn_error(&self, error: io::Error) -> Result<Failure> {
        let program = self.options.command.first().cloned().unwrap_or_default();
        let (input, cure) = match self.mode {
            Mode::Work => ("payload", "; read it from standard input"),
            Mode::Run => ("input", ""),
        };
        match (error.kind(), Errno::from_io_error(&error)) {
            (ErrorKind::ArgumentListTooLong, _) => {
                Ok(Failure::permanent(format!("the {input} is too long for an argument{cure}")))
            }
            (ErrorKind::InvalidInput, None) => {
                Ok(Failure::permanent(format!("the {input} holds NUL, which an argument cannot{cure}")))
            }
            (_, Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::TXTBSY)) => {
                self.printer.say(format_args!("cannot run {program:?} just now: {error}"));
                // The thread stays busy meanwhile, or the worker would claim the whole queue in vain.
                self.control.stops_within(SHORTAGE_PAUSE);
                Ok(give_back())
            }
            (kind, _) => {
                let hint = launch::missing_interpreter(&program).filter(|_| kind == ErrorKind::NotFound);
                Err(anyhow!(
                    "cannot run {program:?}: {error}{}",
                    hint.map(|hint| format!("; {hint}")).unwrap_or_default()
                ))
            }
        }
    }

    /// Applies `--halt`, and makes a last failure permanent. It runs before the thread takes another task, so that no
    /// job starts after the failure that halts the worker.
    fn count_failure<K: Kind>(&self, job: &Job<'_, K>, failure: Failure) -> Failure {
        let Some(why) = failure.message().map(str::to_owned) else {
            self.tally.interrupted(self.control.phase());
            return failure;
        };
        if !failure.is_permanent() && self.has_attempts_left(job) {
            return failure;
        }
        if let Some(halt) = self.options.halt
            && self.tally.failed() == halt.failures.get()
        {
            match halt.ends_running_jobs {
                true => self.control.drain_within(Duration::ZERO),
                false => self.control.stop_starting(),
            }
            self.printer.say(format_args!("halting: {} failed", text::jobs(halt.failures.get())));
        }
        Failure::permanent(why)
    }

    /// A step that the job stored has set its count of attempts back, which only the database knows.
    fn has_attempts_left<K: Kind>(&self, job: &Job<'_, K>) -> bool {
        let (attempt, last) = (job.claim.attempt(), job.claim.max_attempts());
        let stored = || self.broker.task(job.id).ok().flatten();
        attempt < last
            || (attempt > 1 && job.step_token.is_some() && stored().is_some_and(|task| task.attempt() < last))
    }

    /// `wait` refuses a task whose outcome is not kept. After any other error, the outcome is assumed to be kept.
    pub fn is_kept(&self, id: TaskId) -> bool {
        !self.broker.wait(id, Duration::ZERO).is_err_and(|error| error.kind() == pgwake::ErrorKind::InvalidInput)
    }
}

/// Whether the job died of a signal that stops a service. A shell reports that as 128 plus the signal's number.
fn was_told_to_stop(status: ExitStatus) -> bool {
    matches!(status.signal().or(status.code().map(|code| code - 128)), Some(SIGHUP | SIGINT | SIGTERM))
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exit status {code}"),
        (None, Some(signal)) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("killed by {name}"),
            None => format!("killed by signal {signal}"),
        },
        (None, None) => status.to_string(),
    }
}

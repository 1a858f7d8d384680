//! One run of the command, from its start to the task's fate.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pgwake::{Batch, Broker, Claim, Failure, Keyed, Kind, Message, Plain, Stop, Task, TaskId};
use rustix::io::Errno;
use rustix::process::Signal;

use super::Args;
use super::capture::{Lines, Spool, Tail};
use super::child::Child;
use super::control::{Control, Phase};
use super::printer::{Printer, Stream};
use crate::output::Format;
use crate::text;

/// How often a running job is checked for a timeout, a lost lease or a shutdown.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A process closes its pipes just before it exits, so the first pause after that is this short.
const EXIT_LAG: Duration = Duration::from_micros(50);

/// From SIGTERM to SIGKILL.
const CLEAN_UP: Duration = Duration::from_secs(2);

/// How long a task is put off when this machine has no process, memory or descriptor to spare.
const SHORTAGE: Duration = Duration::from_secs(1);

/// What all jobs share.
pub struct Runner {
    pub args: Args,
    pub format: Format,
    pub broker: Broker,
    pub control: Arc<Control>,
    pub printer: Printer,
}

/// A task or a keyed message.
pub struct Job<'a, K: Kind> {
    claim: &'a Claim<K>,
    id: TaskId,
    key: &'a str,
    payload: &'a [u8],
}

impl<'a> Job<'a, Plain> {
    pub fn of_task(task: &'a Task) -> Self {
        Self { claim: task, id: task.id(), key: "", payload: task.payload() }
    }
}

impl<'a> Job<'a, Keyed> {
    pub fn of_message(batch: &'a Batch, message: &'a Message) -> Self {
        Self { claim: batch, id: message.id(), key: batch.key(), payload: message.payload() }
    }
}

/// Why we end a job.
#[derive(Clone, Copy)]
enum Reason {
    Shutdown,
    LeaseLost,
    Timeout(Duration),
}

impl Runner {
    pub fn run<K: Kind>(&self, job: &Job<'_, K>) -> Result<(), Failure> {
        if self.control.phase() != Phase::Running {
            return Err(Failure::snooze(Duration::ZERO));
        }
        let child = Child::spawn(&mut self.command(job), job.payload).map_err(|error| self.cannot_start(error))?;
        let mut run = Run { runner: self, job, child, began: Instant::now(), ending: None, is_output_lost: false };
        let (mut spool, mut tail) = (Spool::new(), Tail::default());
        run.follow(&mut spool, &mut tail).map_err(|error| format!("cannot follow the command: {error}"))?;
        let cause = match run.ending {
            Some((Reason::Shutdown, _)) => return Err(Failure::snooze(Duration::ZERO)),
            Some((Reason::LeaseLost, _)) => Stop::LeaseLost.to_string(),
            Some((Reason::Timeout(limit), _)) => format!("timed out after {limit:?}"),
            None if run.is_output_lost => return Err(Failure::snooze(Duration::ZERO)),
            None => match run.child.reap()? {
                status if status.success() => return Ok(job.claim.set_result(spool.finish()?)?),
                status => describe(status),
            },
        };
        Err(tail.explain(&cause).into())
    }

    fn command<K: Kind>(&self, job: &Job<'_, K>) -> Command {
        let mut words =
            self.args.command.iter().map(|word| OsString::from_vec(text::fill(word.as_bytes(), job.payload)));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).envs([
            ("PGWAKE_TASK_ID", job.id.to_string().as_str()),
            ("PGWAKE_ATTEMPT", job.claim.attempt().to_string().as_str()),
            ("PGWAKE_QUEUE", &self.args.queue),
            ("PGWAKE_KEY", job.key),
        ]);
        command
    }

    /// Only a payload that no argument can hold is the task's fault.
    fn cannot_start(&self, error: io::Error) -> Failure {
        let program = self.args.command.first().cloned().unwrap_or_default();
        match (error.kind(), Errno::from_io_error(&error)) {
            (ErrorKind::ArgumentListTooLong, _) => {
                Failure::permanent("the payload is too long for an argument; read it from standard input")
            }
            (ErrorKind::InvalidInput, None) => {
                Failure::permanent("the payload holds NUL, which an argument cannot; read it from standard input")
            }
            (_, Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::TXTBSY)) => {
                self.printer.say(format_args!("cannot run {program:?} just now: {error}"));
                // Holding the seat keeps this worker from claiming the whole queue in vain.
                std::thread::sleep(SHORTAGE);
                Failure::snooze(Duration::ZERO)
            }
            _ => {
                self.control.fail(anyhow::Error::new(error).context(format!("cannot run {program:?}")));
                Failure::snooze(Duration::ZERO)
            }
        }
    }

    /// A wait refuses a task whose outcome is not kept. In doubt, it is kept.
    fn is_kept(&self, id: TaskId) -> bool {
        !self.broker.wait(id, Duration::ZERO).is_err_and(|error| error.kind() == pgwake::ErrorKind::InvalidInput)
    }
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

/// A job that has started. Dropping it kills what is left of its process group.
struct Run<'a, K: Kind> {
    runner: &'a Runner,
    job: &'a Job<'a, K>,
    child: Child<'a>,
    began: Instant,
    /// Why and when its group was sent SIGTERM.
    ending: Option<(Reason, Instant)>,
    is_output_lost: bool,
}

impl<K: Kind> Run<'_, K> {
    /// Relays the output until the child has exited, or must be killed.
    fn follow(&mut self, spool: &mut Spool, tail: &mut Tail) -> io::Result<()> {
        let (mut out, mut errors, mut lag) = (Lines::default(), Lines::default(), EXIT_LAG);
        loop {
            // A job that we are ending has time for all of its processes to clean up. Otherwise what
            // is in the pipes at the exit is the last: a grandchild may hold them open for ever.
            let is_over = match self.child.has_exited()? {
                true if self.ending.is_none() || self.child.is_silent() => true,
                _ => self.must_die(),
            };
            let pause = match (is_over, self.child.is_silent()) {
                (true, _) => Duration::ZERO,
                (false, true) => {
                    lag = CHECK_INTERVAL.min(lag * 2);
                    lag / 2
                }
                (false, false) => CHECK_INTERVAL,
            };
            for (stream, bytes) in self.child.exchange(pause)? {
                let lines = match stream {
                    Stream::Out => {
                        spool.push(&bytes, || self.runner.is_kept(self.job.id));
                        out.push(&bytes)
                    }
                    Stream::Error => {
                        tail.push(&bytes);
                        errors.push(&bytes)
                    }
                };
                self.print(stream, lines);
            }
            if is_over {
                self.print(Stream::Out, out.finish());
                self.print(Stream::Error, errors.finish());
                return Ok(());
            }
        }
    }

    /// Sends SIGTERM when there is first a reason to. Returns whether the time for SIGKILL has come.
    fn must_die(&mut self) -> bool {
        let phase = self.runner.control.phase();
        if self.ending.is_none()
            && let Some(reason) = self.reason_to_end(phase)
        {
            self.child.signal_group(Signal::TERM);
            self.ending = Some((reason, Instant::now()));
        }
        phase == Phase::Halted || self.ending.is_some_and(|(_, since)| since.elapsed() >= CLEAN_UP)
    }

    fn reason_to_end(&self, phase: Phase) -> Option<Reason> {
        if self.job.claim.stop_requested() == Some(Stop::LeaseLost) {
            Some(Reason::LeaseLost)
        } else if phase >= Phase::Overdue {
            Some(Reason::Shutdown)
        } else {
            self.runner.args.timeout.filter(|&limit| self.began.elapsed() >= limit).map(Reason::Timeout)
        }
    }

    /// Waits until `lines` are written, which holds back a child that is faster than our reader.
    fn print(&mut self, stream: Stream, lines: Vec<u8>) {
        if lines.is_empty() || self.is_output_lost {
            return;
        }
        let stream = if self.runner.format == Format::Json { Stream::Error } else { stream };
        let written = self.runner.printer.print(stream, lines);
        self.is_output_lost = loop {
            match written.recv_timeout(CHECK_INTERVAL) {
                Err(error) if error.is_timeout() && !self.must_die() => {}
                reply => break reply != Ok(true),
            }
        };
    }
}

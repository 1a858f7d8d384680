//! Follows a job from its start to its exit: relays its output, and ends it when there is a reason to.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pgwake::{Kind, Stop};
use rustix::process::Signal;

use super::control::Phase;
use super::job::Job;
use super::process::child::{Child, Status};
use super::process::groups::Suspensions;
use super::runner::Runner;
use super::streams::capture::{Spool, Stream};
use super::streams::printer::Part;
use super::streams::relay::{CANNOT_SPOOL, Relay};
use crate::output::Format;

/// How often a running job is checked for a timeout, a lost lease or a shutdown.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A process closes its pipes just before it exits, so the first wait after that is short. Later ones double.
const FIRST_EXIT_WAIT: Duration = Duration::from_millis(if cfg!(target_os = "linux") { 4 } else { 1 });

/// How long a job has between SIGTERM and SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(2);

/// How a job ended.
#[derive(Clone, Copy)]
pub enum End {
    Exited(ExitStatus),
    /// The worker ended it, through no fault of the job's: it is stopping, lost the lease, or cannot print.
    Interrupted,
    TimedOut(Duration),
    WantedTerminal,
}

/// A job that has started. Dropping it kills what is left of its process group.
pub struct Attempt<'a, K: Kind> {
    runner: &'a Runner,
    job: &'a Job<'a, K>,
    child: Child<'a>,
    began: Instant,
    /// The worker's suspensions when the job started, and when it was last continued.
    at_start: Suspensions,
    at_continue: Suspensions,
    /// Why the job is being ended, and when it will be killed.
    ending: Option<(End, Instant)>,
    is_output_lost: bool,
}

impl<'a, K: Kind> Attempt<'a, K> {
    pub fn new(runner: &'a Runner, job: &'a Job<'a, K>, (child, at_start): (Child<'a>, Suspensions)) -> Self {
        let began = Instant::now();
        Self { runner, job, child, began, at_start, at_continue: at_start, ending: None, is_output_lost: false }
    }

    /// An error is the worker's own trouble, such as a full disk.
    pub fn follow(mut self, relay: &mut Relay, result: &mut Spool) -> Result<End> {
        self.relay_until_exit(relay, result)?;
        let mut rest = relay.finish()?;
        rest.iter_mut().for_each(|(stream, _)| *stream = self.destination(*stream));
        // An interrupted job will run again, so printing its grouped output would repeat it.
        let is_discarded = self.runner.is_grouped && matches!(self.ending, Some((End::Interrupted, _)));
        match &self.runner.order {
            _ if rest.is_empty() || is_discarded => {}
            Some(order) => order.hold(self.job.id, rest).context(CANNOT_SPOOL)?,
            None => self.print(rest),
        }
        Ok(match self.ending {
            Some((end, _)) => end,
            None if self.is_output_lost => End::Interrupted,
            None => End::Exited(self.child.reap().context("cannot wait for a job")?),
        })
    }

    fn relay_until_exit(&mut self, relay: &mut Relay, result: &mut Spool) -> Result<()> {
        let mut exit_wait = FIRST_EXIT_WAIT / 2;
        loop {
            // When the worker ends a job, all of its processes get time to clean up. When a job exits by itself,
            // its pipes are read one last time, because a grandchild may hold them open for ever.
            let is_over = match self.child.status().context("cannot wait for a job")? {
                Status::Exited if self.ending.is_none() || self.child.is_silent() => true,
                status => self.must_be_killed(status),
            };
            let wait = match (is_over, self.child.is_silent()) {
                (true, true) => return Ok(()),
                (true, false) => Duration::ZERO,
                (false, true) => {
                    exit_wait = CHECK_INTERVAL.min(exit_wait * 2);
                    exit_wait
                }
                (false, false) => CHECK_INTERVAL,
            };
            for (stream, bytes) in self.child.exchange(wait).context("cannot read a job's output")? {
                if let Some(transcript) = self.job.transcript {
                    transcript.push(stream, &bytes).context(CANNOT_SPOOL)?;
                }
                if stream == Stream::Out {
                    result.push(&bytes, || self.runner.is_kept(self.job.id)).context(CANNOT_SPOOL)?;
                }
                if let lines @ [_, ..] = &relay.push(stream, &bytes)?[..] {
                    self.print(vec![(self.destination(stream), Box::new(std::io::Cursor::new(lines.to_vec())))]);
                }
            }
            if is_over {
                return Ok(());
            }
        }
    }

    /// Sends SIGTERM when there is first a reason to. Returns whether the time for SIGKILL has come.
    fn must_be_killed(&mut self, status: Status) -> bool {
        let suspensions = self.runner.groups.prevent_suspension();
        if *suspensions != self.at_continue {
            let seen = *suspensions;
            drop(suspensions);
            return self.continue_after(seen);
        }
        let phase = self.runner.control.phase();
        if self.ending.is_none()
            && let Some(end) = self.reason_to_end(phase, status)
        {
            self.child.signal_group(Signal::TERM);
            // A stopped process acts on SIGTERM only once it is continued.
            self.child.signal_group(Signal::CONT);
            self.ending = Some((end, Instant::now() + KILL_DELAY));
        }
        phase == Phase::Halted || self.ending.is_some_and(|(_, kill_at)| Instant::now() >= kill_at)
    }

    /// Continues a job that was stopped with the worker. If its task may have gone to another worker meanwhile, the
    /// job must not take another step, and this returns `true`.
    fn continue_after(&mut self, seen: Suspensions) -> bool {
        let is_lost = || self.job.claim.stop_requested() == Some(Stop::LeaseLost);
        if is_lost() && (self.job.claim.extend(self.runner.lease).is_err() || is_lost()) {
            self.child.signal_group(Signal::KILL);
            self.ending.get_or_insert((End::Interrupted, Instant::now()));
            return true;
        }
        let suspensions = self.runner.groups.prevent_suspension();
        if *suspensions == seen {
            self.child.signal_group(Signal::CONT);
            self.at_continue = seen;
        }
        false
    }

    fn reason_to_end(&self, phase: Phase, status: Status) -> Option<End> {
        let ran_for = self.began.elapsed().saturating_sub(self.at_continue.time - self.at_start.time);
        if phase >= Phase::Overdue || self.job.claim.stop_requested() == Some(Stop::LeaseLost) {
            Some(End::Interrupted)
        } else if status == Status::WantsTerminal {
            Some(End::WantedTerminal)
        } else {
            self.runner.options.timeout.filter(|&limit| status != Status::Exited && ran_for >= limit).map(End::TimedOut)
        }
    }

    /// With `--json`, standard output is reserved for the events.
    fn destination(&self, stream: Stream) -> Stream {
        if self.runner.format == Format::Json { Stream::Error } else { stream }
    }

    /// Waits until `parts` are written, which slows a job down to the pace of the worker's reader.
    fn print(&mut self, parts: Vec<Part>) {
        if self.is_output_lost {
            return;
        }
        let written = self.runner.printer.print_parts(parts);
        self.is_output_lost = loop {
            match written.recv_timeout(CHECK_INTERVAL) {
                Err(error) if error.is_timeout() => {
                    if self.must_be_killed(self.child.status().unwrap_or(Status::Running)) {
                        break true;
                    }
                }
                reply => break reply != Ok(true),
            }
        };
    }
}

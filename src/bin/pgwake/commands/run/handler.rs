//! Runs the job of one input, and then stores, prints and records what came of it.

use std::io::{self, Read, Seek};
use std::sync::Arc;

use anyhow::Result;
use pgwake::runs::{EndedJob, InputState, Run};
use pgwake::{Failure, Task};

use super::delivery::{self, Delivery, Ended};
use super::feeder::Feeder;
use super::{identity, outage};
use crate::jobs::control::Phase;
use crate::jobs::handler::give_back;
use crate::jobs::job::Job;
use crate::jobs::runner::Runner;
use crate::jobs::streams::capture::{Stream, Transcript};
use crate::jobs::template::row::Columns;
use crate::output::text;

pub struct Handler {
    pub run: Run,
    pub runner: Arc<Runner>,
    pub queue: String,
    pub delivery: Arc<Delivery>,
    /// A process that has only joined the run has none.
    pub feeder: Option<Arc<Feeder>>,
}

impl Handler {
    pub fn handle(&self, task: &Task) -> Result<(), Failure> {
        let Self { run, runner, delivery, .. } = self;
        let Some(number) = run.number_of(task) else {
            runner.printer.say(format_args!("task {} is not run, since it is no input of this run", task.id()));
            return Err(Failure::permanent("it is no input of the run whose queue it is in"));
        };
        // The output of another list's job is left to the process that has that list.
        let prints = !runner.options.keep_order && self.feeder.as_ref().is_none_or(|feeder| feeder.has_listed(number));
        if prints && self.feeder.is_some() {
            delivery.catch_up(runner);
        }
        let transcript = Transcript::new(prints && !runner.is_grouped);
        // Only the rows of a table can share a file, so other inputs are spared this look.
        let columns = runner.template.columns;
        let before = (columns != Columns::One).then(|| identity::stamp(task.payload(), columns).unwrap_or_default());
        let outcome = runner.run(&Job { number, transcript: Some(&transcript), ..Job::of_task(&self.queue, task) });

        let failure = outcome.as_ref().err();
        let handled = match failure.map(|failure| (failure.message(), failure.is_permanent())) {
            // An interrupted job will run again, so printing its output would repeat it.
            Some((None, _)) => return outcome,
            Some((_, false)) => self.show_failed_attempt(task, transcript),
            _ => self.record(task, number, failure.and_then(Failure::message), transcript, prints, before),
        };
        if let Some((failure, why)) = failure.zip(failure.and_then(Failure::message)) {
            let verdict = if failure.is_permanent() { "failed" } else { "will be retried" };
            runner.printer.say(format_args!("{} {verdict}: {}", text::excerpt(task.payload()), text::cause(why)));
        }
        match handled {
            Ok(true) => outcome,
            Ok(false) => Err(give_back()),
            Err(trouble) => {
                runner.control.fail(trouble);
                Err(give_back())
            }
        }
    }

    /// The output of an attempt that will be repeated goes to standard error, where it cannot spoil the results.
    fn show_failed_attempt(&self, task: &Task, transcript: Transcript) -> Result<bool> {
        if !transcript.is_printed_live {
            delivery::print(
                &self.runner,
                task.payload(),
                transcript.into_streams().map(|it| (Stream::Error, it)).into(),
            )?;
        }
        Ok(true)
    }

    /// Returns `false` if the runner had to stop before the output could be stored.
    fn record(
        &self,
        task: &Task,
        number: u64,
        error: Option<&str>,
        transcript: Transcript,
        prints: bool,
        stamp_before: Option<Vec<u8>>,
    ) -> Result<bool> {
        let (stamp, is_printed_live) =
            (identity::stamp(task.payload(), self.runner.template.columns), transcript.is_printed_live);
        let written = stamp_before
            .zip(stamp.as_ref())
            .map(|(before, after)| identity::written(&before, after))
            .unwrap_or_default();
        let [mut stdout, mut stderr] = transcript.into_streams();
        let stored = outage::outlast(&self.runner, Phase::Overdue, || {
            stdout.rewind().and(stderr.rewind())?;
            // Nobody asks again for the standard error of a success once it has been printed.
            let stderr: &mut dyn Read = if prints && error.is_none() { &mut io::empty() } else { &mut stderr };
            Ok(self.run.store_output(&mut stdout, stderr)?)
        });
        let Some(output) = stored? else { return Ok(false) };

        let state = if error.is_some() { InputState::Failed } else { InputState::Done };
        let streams = if is_printed_live { Vec::new() } else { vec![(Stream::Out, stdout), (Stream::Error, stderr)] };
        let shown = match prints {
            true => self.delivery.print_once(&self.runner, Ended { number, state, input: task.payload() }, streams)?,
            false => None,
        };
        self.run.record(EndedJob {
            number,
            task: task.id(),
            error: error.map(Into::into),
            stamp,
            written,
            output,
            shown,
        });
        Ok(true)
    }
}

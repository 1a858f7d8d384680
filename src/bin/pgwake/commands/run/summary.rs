//! The end of a run: its last output, what was done, what failed, and what to do next.

use anyhow::{Context, Result};
use pgwake::Snapshot;
use pgwake::runs::RunInfo;

use super::delivery::AtGap;
use super::feeder::Counts;
use super::handler::Handler;
use super::outage;
use crate::exit::Exit;
use crate::jobs::control::Phase;
use crate::jobs::runner::Runner;
use crate::output::text::{self, count};
use crate::output::{self};

/// How many failed inputs the summary names.
const NAMED_FAILURES: u16 = 10;

/// `is_complete` is whether no job of the list was left to wait for when the worker stopped.
pub fn conclude(handler: &Handler, last: &Snapshot, is_complete: bool) -> Result<Exit> {
    let Handler { run, runner, delivery, feeder, .. } = handler;
    // After a signal the database may be down, and waiting for it would delay the exit.
    let is_interrupted = !is_complete && !runner.has_halted();
    let mut lost_outputs = Some(0);
    if feeder.is_some() && (!is_interrupted || runner.options.keep_order) {
        let at_gap = if is_complete { AtGap::Skip } else { AtGap::Stop };
        let last_phase = if is_interrupted { Phase::Draining } else { Phase::Overdue };
        lost_outputs = outage::outlast(runner, last_phase, || delivery.finish(runner, at_gap))?;
    }

    let counts = feeder.as_ref().map(|feeder| feeder.counts());
    let Counts { inputs, skipped, changed, has_input_ended } = counts.unwrap_or_default();
    let remarks = match skipped {
        0 if inputs == 0 && has_input_ended => "; the input was empty".into(),
        0 => String::new(),
        _ => format!("; skipped {} already done", count(skipped)),
    };
    runner.summarize(last, &[("inputs", inputs), ("skipped", skipped)], &remarks)?;
    if changed > 0 {
        runner.printer.say(format_args!("this run repeats {} whose files have changed", text::jobs(changed)));
    }
    if let Some(lost @ 1..) = lost_outputs {
        runner
            .printer
            .say(format_args!("the output of {} is left out, as an older pgwake did not store it", text::jobs(lost)));
    }
    runner.printer.flush(&runner.control);
    if output::is_closed() {
        return Ok(Exit::Unfinished);
    }

    let progress = if is_interrupted { None } else { outage::outlast(runner, Phase::Overdue, || Ok(run.progress()?))? };
    let Some(progress) = progress else { return Ok(unfinished(runner)) };
    report_failures(runner, &progress)?;
    if is_complete && progress.left() > 0 {
        let left = text::jobs(progress.left());
        runner
            .printer
            .say(format_args!("{left} did not end here: other commands cancelled, deleted or took their tasks"));
    }
    if progress.left() > 0 || !counts.map_or(progress.is_list_whole, |counts| counts.has_input_ended) {
        return Ok(unfinished(runner));
    }
    if progress.failed > 0 {
        return Ok(Exit::Dead);
    }
    if delivery.has_printed_a_failure() {
        runner.printer.say("every job is done, but the output above includes that of a failure which was then retried");
        return Ok(unfinished(runner));
    }
    // In either case output may be missing, which only a run that is remembered can print again.
    if runner.control.has_failed() || runner.control.phase() >= Phase::Overdue {
        return Ok(unfinished(runner));
    }
    run.succeed().context("every job is done, but the run could not be ended")?;
    Ok(Exit::Success)
}

fn unfinished(runner: &Runner) -> Exit {
    runner.printer.say("the run is not finished; repeat the command to resume it");
    Exit::Unfinished
}

fn report_failures(runner: &Runner, progress: &RunInfo) -> Result<()> {
    if progress.failed == 0 {
        return Ok(());
    }
    runner.printer.say(format_args!("{} of this run failed:", text::jobs(progress.failed)));
    for job in progress.failures(0, NAMED_FAILURES)? {
        let cause = text::cause(job.error().unwrap_or_default());
        runner.printer.say(format_args!("  {}: {cause}", text::excerpt(job.input())));
    }
    let hint = |action| runner.hints.of_run(action, progress.short_name());
    if progress.failed > NAMED_FAILURES.into() {
        runner.printer.say(format_args!("  `{}` lists them all", hint("failed")));
    }
    runner.printer.say(format_args!("`{}` prints their output", hint("output")));
    runner.printer.say("to retry what failed, repeat the command with --retry-failed");
    Ok(())
}

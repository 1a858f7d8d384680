//! The summary of a run: what was done, what failed, and what to do next.

use anyhow::Result;
use pgwake::{Snapshot, State};

use super::feeder::Counts;
use crate::exit::Exit;
use crate::output;
use crate::text::{self, count};
use crate::work::progress;
use crate::work::runner::Runner;

/// How many failed inputs the summary names.
const NAMED_FAILURES: usize = 10;

/// `is_complete` is whether the run was seen to have no unfinished task after its input had ended.
pub fn report(runner: &Runner, queue: &str, last: &Snapshot, counts: Counts, is_complete: bool) -> Result<Exit> {
    let Counts { inputs, repeated, skipped, has_input_ended } = counts;
    let remarks = [
        (skipped > 0).then(|| format!("; skipped {} already done", count(skipped))),
        (repeated == 1).then(|| "; 1 duplicate input was merged".into()),
        (repeated > 1).then(|| format!("; {} duplicate inputs were merged", count(repeated))),
        (inputs == 0 && has_input_ended).then(|| "; the input was empty".into()),
    ];
    let remarks = String::from_iter(remarks.into_iter().flatten());
    runner.summarize(last, &[("inputs", inputs), ("skipped", skipped), ("duplicates", repeated)], &remarks)?;
    if output::is_closed() {
        return Ok(Exit::Unfinished);
    }
    // After a signal the database may be down, and asking it would delay the exit.
    if !is_complete && !runner.has_halted() {
        runner.printer.say("the run is not finished; repeat the command to resume it");
        return Ok(Exit::Unfinished);
    }

    let queue = runner.broker.queue(queue)?;
    let info = queue.info()?;
    if info.dead() > 0 {
        runner.printer.say(format_args!("{} of this run failed:", text::jobs(info.dead())));
        for task in queue.list(State::Dead, NAMED_FAILURES, None)?.tasks() {
            let cause = text::cause(task.last_error().unwrap_or_default());
            runner.printer.say(format_args!("  {}: {cause}", text::excerpt(task.payload())));
        }
        if info.dead() > NAMED_FAILURES as u64 {
            runner.printer.say(format_args!("  `{}` lists them all", runner.hints.list_dead(queue.name())));
        }
        runner.printer.say("to retry what failed, repeat the command with --retry-failed");
    }
    Ok(if !is_complete && (!has_input_ended || progress::unfinished(&info) > 0) {
        runner.printer.say("the run is not finished; repeat the command to resume it");
        Exit::Unfinished
    } else if info.dead() > 0 {
        Exit::Dead
    } else {
        Exit::Success
    })
}

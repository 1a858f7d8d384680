//! What a worker tells of its work: each ending, its progress, and a summary.

use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use pgwake::{Ending, Event, Queue, QueueInfo, Snapshot, Worker};
use serde_json::{Value, json};

use super::job::Runner;
use super::printer::Stream;
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::text::{self, count};
use crate::time;

pub const BAR: &str = "[{bar:24}] {elapsed} {wide_msg}";

const REFRESH: Duration = Duration::from_millis(500);

/// Keeps a bar that is visible up to date, until it is finished.
pub fn show_progress(bar: &ProgressBar, worker: &Worker, queue: &Queue) -> Result<()> {
    if bar.is_hidden() {
        return Ok(());
    }
    let (bar, worker, queue) = (bar.clone(), worker.clone(), queue.clone());
    let refresh = move || {
        // The worker itself reports an outage.
        for info in std::iter::repeat_with(|| queue.info().ok()).take_while(|_| !bar.is_finished()) {
            info.inspect(|info| draw(&bar, &worker.snapshot(), info));
            std::thread::sleep(REFRESH);
        }
    };
    std::thread::Builder::new().name("progress".into()).spawn(refresh).context("cannot start a thread")?;
    Ok(())
}

/// The bar is this worker's finished tasks against what is left for all workers.
fn draw(bar: &ProgressBar, here: &Snapshot, queue: &QueueInfo) {
    let (done, dead) = (here.count(Ending::Done), here.count(Ending::Dead));
    let left = queue.stats().backlog() + queue.running() + queue.scheduled();
    bar.update(|state| {
        state.set_len(done + dead + left);
        state.set_pos(done + dead);
    });
    let paused = if queue.is_paused() { ", paused" } else { "" };
    let [done, dead, left] = [done, dead, left].map(count);
    bar.set_message(format!("{done} done, {dead} dead, {} running, {left} left{paused}", here.busy()));
}

impl Runner {
    /// People learn of failures from the library's log; programs get every ending.
    pub fn report(&self, event: Event<'_>) {
        let (Format::Json, Event::Ended { id, ending, ran_for, error, .. }) = (self.format, event) else { return };
        let outcome = match ending {
            Ending::Done => "done",
            Ending::Retry => "failed",
            Ending::Dead => "dead",
            Ending::Snoozed => "returned",
            Ending::Lost => "lost",
            Ending::Unconfirmed => "unconfirmed",
            _ => return,
        };
        let seconds = ran_for.as_secs_f64();
        self.emit(&json!({ "event": "task", "id": id.get(), "outcome": outcome, "seconds": seconds, "error": error }));
    }

    /// No event is dropped: a reader that is far behind holds up the worker.
    fn emit(&self, object: &Value) {
        if self.printer.is_clogged() {
            self.printer.flush(&self.control);
        }
        self.printer.print(Stream::Out, text::json_line(object).into());
    }

    /// `emptied` is the queue, if the worker stopped because it had no unfinished task.
    pub fn summarize(&self, last: &Snapshot, emptied: Option<QueueInfo>, time: Duration) -> Result<Exit> {
        let [done, failed, dead, returned, lost] =
            [Ending::Done, Ending::Retry, Ending::Dead, Ending::Snoozed, Ending::Lost].map(|ending| last.count(ending));
        if self.format == Format::Json {
            self.emit(&json!({
                "event": "summary",
                "done": done,
                "failed": failed,
                "dead": dead,
                "returned": returned,
                "lost": lost,
                "seconds": time.as_secs_f64(),
            }));
        } else if !output::is_closed() {
            let others =
                [(failed, "failed and to be retried"), (dead, "dead"), (returned, "given back"), (lost, "lost")];
            let others = others.iter().filter(|(number, _)| *number > 0);
            let others = String::from_iter(others.map(|&(number, what)| format!(", {} {what}", count(number))));
            self.printer.say(format_args!("{} done{others} in {}", count(done), time::brief(time)));
        }
        let unconfirmed = last.unsettled() as u64 + last.count(Ending::Unconfirmed);
        anyhow::ensure!(
            unconfirmed == 0,
            "the server did not confirm the ending of {}, which may run again",
            text::tasks(unconfirmed)
        );
        Ok(match emptied {
            Some(queue) => self.judge(&queue),
            None if self.args.until_empty => Exit::Unfinished,
            None => Exit::Success,
        })
    }

    /// A batch has succeeded if none of its tasks is dead, whichever worker ran them.
    fn judge(&self, queue: &QueueInfo) -> Exit {
        let name = queue.name();
        if let waiting @ 1.. = queue.stats().backlog() {
            let (waiting, flag) = (text::tasks(waiting), if self.args.keyed { "without" } else { "with" });
            self.printer.say(format_args!("queue {name:?} has {waiting} left: new, or for a worker {flag} --keyed"));
        }
        if queue.dead() == 0 {
            return Exit::Success;
        }
        let dead = text::tasks(queue.dead());
        self.printer
            .say(format_args!("queue {name:?} has {dead} dead; see `pgwake list --state dead` and `pgwake retry`"));
        Exit::Dead
    }
}

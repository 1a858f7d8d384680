//! Reports the outcome of each task, and a summary.

use anyhow::{Result, ensure};
use pgwake::{Ending, Event, Obstacle, Snapshot};
use serde_json::{Value, json};

use super::runner::{Mode, Runner};
use super::streams::capture::Stream;
use crate::output::text::{self, count};
use crate::output::{self, Format};
use crate::time;

impl Runner {
    /// Prints each task's outcome under `--json`. Without it, only failures are reported, as messages.
    pub fn report(&self, event: Event<'_>) {
        if let Event::Blocked { queue, obstacle, .. } = event {
            // The library has just logged the obstacle, in words that name no command.
            return self.printer.say(match obstacle {
                Obstacle::Paused => format!("the queue is paused; `{}` resumes it", self.hints.resume(queue)),
                Obstacle::FailedGroup => {
                    "`pgwake group list --all` shows the group, and `pgwake group retry ID` retries it".into()
                }
                _ => format!("they need a worker {} --keyed", if self.keyed { "without" } else { "with" }),
            });
        }
        let (Format::Json, Event::Ended { queue, id, ending, ran_for, error, .. }) = (self.format, event) else {
            return;
        };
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
        let mut object =
            json!({ "event": "task", "id": id.get(), "outcome": outcome, "seconds": seconds, "error": error });
        if self.queues.len() > 1 {
            object["queue"] = queue.into();
        }
        self.emit(&object);
    }

    /// No event is dropped: a reader that is far behind holds up the worker.
    fn emit(&self, object: &Value) {
        if self.printer.is_clogged() {
            self.printer.flush(&self.control);
        }
        self.printer.print(Stream::Out, text::json_line(object).into());
    }

    /// Prints the summary, to which a command may add `fields` in JSON and `remarks` in text.
    pub fn summarize(&self, last: &Snapshot, fields: &[(&str, u64)], remarks: &str) -> Result<()> {
        let [done, retries, dead, returned, lost] =
            [Ending::Done, Ending::Retry, Ending::Dead, Ending::Snoozed, Ending::Lost].map(|ending| last.count(ending));
        let time = self.began.elapsed();
        if self.format == Format::Json {
            let mut summary = json!({
                "event": "summary",
                "done": done,
                "failed": retries,
                "dead": dead,
                "returned": returned,
                "lost": lost,
                "seconds": time.as_secs_f64(),
            });
            fields.iter().for_each(|&(name, number)| summary[name] = number.into());
            self.emit(&summary);
        } else if !output::is_closed() {
            let given_back = self.tally.interruptions().min(returned);
            let words = if self.mode == Mode::Work { ["dead", "given back"] } else { ["failed", "interrupted"] };
            let others = [(dead, words[0]), (given_back, words[1]), (lost, "lost")];
            let others = others.iter().filter(|(number, _)| *number > 0);
            let others = String::from_iter(others.map(|&(number, what)| format!(", {} {what}", count(number))));
            let retries = match retries {
                0 => String::new(),
                1 => ", with 1 retry".into(),
                _ => format!(", with {} retries", count(retries)),
            };
            self.printer.say(format_args!("{} done{others} in {}{retries}{remarks}", count(done), time::brief(time)));
        }
        let unconfirmed = last.unsettled() as u64 + last.count(Ending::Unconfirmed);
        ensure!(
            unconfirmed == 0,
            "the server did not confirm the ending of {}, which may run again",
            text::tasks(unconfirmed)
        );
        Ok(())
    }
}

//! `--dry-run`.

use anyhow::Result;
use pgwake::{Broker, State};
use serde_json::json;

use super::template::{Job, Template};
use crate::output::{self, Format, text};

/// Prints the command that would run for `input`.
pub fn print(template: &Template, input: &[u8], number: u64, format: Format) -> Result<()> {
    let line = template.fill(Job { input, number, slot: 1 })?;
    if format == Format::Json {
        let mut object = json!({ "command": line.to_json() });
        text::insert_bytes(&mut object, "input", Some(input));
        output::json(&object)
    } else if std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        output::write(text::line(line.for_shell()) + "\n")
    } else {
        output::write([&line.for_shell()[..], b"\n"].concat())
    }
}

/// Prints the command of each task of one kind that is ready in `queue`, and claims none.
pub fn print_ready(broker: &Broker, queue: &str, keyed: bool, template: &Template, format: Format) -> Result<()> {
    let (queue, mut after) = (broker.queue(queue)?, None);
    loop {
        let page = queue.list(State::Ready, 1000, after)?;
        for task in page.tasks().iter().filter(|task| task.key().is_some() == keyed) {
            // A listing holds only the start of a large payload.
            let whole = if task.payload().len() < task.payload_size() { broker.task(task.id())? } else { None };
            print(template, whole.as_ref().unwrap_or(task).payload(), task.id().get().unsigned_abs(), format)?;
        }
        after = page.next_cursor();
        if after.is_none() || output::is_closed() {
            return Ok(());
        }
    }
}

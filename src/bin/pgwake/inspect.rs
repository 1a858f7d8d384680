//! `pgwake list` and `pgwake show`.

use anyhow::{Context, Result};
use console::Alignment::{Left, Right};
use console::{style, truncate_str};
use pgwake::{Broker, State, TaskId, TaskInfo};
use serde_json::{Value, json};

use crate::database::Database;
use crate::exit::Exit;
use crate::output::{self, Format};
use crate::table::Table;
use crate::{parse, text, time};

const PAGE: usize = 1000;

/// Where a listing cuts payloads and results.
const PREVIEW_BYTES: usize = 4 << 10;

/// The widest cell of stored text.
const CELL: usize = 48;

#[derive(clap::Args)]
pub struct ListArgs {
    /// The queue's name
    #[arg(value_parser = parse::name)]
    queue: String,
    /// Only tasks in these states, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_parser = parse::state(State::ALL.iter().copied()))]
    state: Vec<State>,
    /// At most this many tasks [default: all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
}

pub fn list(args: &ListArgs, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    let queue = broker.queue(&args.queue)?;
    let mut table = Table::new([
        ("ID", Right),
        ("STATE", Left),
        ("ATTEMPTS", Right),
        ("KEY", Left),
        ("PAYLOAD", Left),
        ("LAST ERROR", Left),
    ]);
    let (mut left, mut rows) = (args.limit.unwrap_or(usize::MAX), Vec::new());
    for &state in State::ALL.iter().filter(|state| args.state.is_empty() || args.state.contains(state)) {
        let mut after = None;
        while left > 0 && !output::is_closed() {
            let page = queue.list(state, left.min(PAGE), after)?;
            left = left.saturating_sub(page.tasks().len());
            match format {
                Format::Json => page.tasks().iter().try_for_each(|task| print_whole(task, &broker))?,
                Format::Text => rows.extend(page.tasks().iter().map(row)),
            }
            if rows.len() >= PAGE {
                output::write(table.render(&std::mem::take(&mut rows)))?;
            }
            after = page.next_cursor();
            if after.is_none() {
                break;
            }
        }
    }
    if format == Format::Text {
        output::write(table.render(&rows))?;
    }
    Ok(Exit::Success)
}

/// A program gets all of a payload, so a task that the listing may have cut is read again.
fn print_whole(task: &TaskInfo, broker: &Broker) -> Result<()> {
    if task.payload().len() == task.payload_size() && task.result().is_none_or(|result| result.len() < PREVIEW_BYTES) {
        return output::json(&object(task));
    }
    let whole = broker.task(task.id())?.filter(|whole| whole.state() == task.state());
    whole.map_or(Ok(()), |whole| output::json(&object(&whole)))
}

fn row(task: &TaskInfo) -> [String; 6] {
    let cell = |bytes: &[u8]| truncate_str(&text::line(bytes), CELL, "...").into_owned();
    [
        task.id().to_string(),
        task.state().to_string(),
        format!("{}/{}", task.attempt(), task.max_attempts()),
        cell(task.key().unwrap_or("-").as_bytes()),
        cell(task.payload()),
        cell(task.last_error().unwrap_or("-").as_bytes()),
    ]
}

pub fn show(id: TaskId, database: &Database, format: Format) -> Result<Exit> {
    let task = database.open()?.task(id)?;
    let task =
        task.with_context(|| format!("there is no task {id}: the id is wrong, or it is done and was not kept"))?;
    match format {
        Format::Json => output::json(&object(&task))?,
        Format::Text => output::write(sheet(&task))?,
    }
    Ok(Exit::Success)
}

fn sheet(task: &TaskInfo) -> String {
    const LABEL: usize = 12;
    let fields = [
        ("id", Some(task.id().to_string())),
        ("queue", Some(text::line(task.queue()))),
        ("key", task.key().map(text::line)),
        ("state", Some(task.state().to_string())),
        ("attempts", Some(format!("{}/{}", task.attempt(), task.max_attempts()))),
        ("priority", Some(task.priority().to_string())),
        ("created", Some(time::local(task.created_at()))),
        ("due", task.due_at().map(time::local)),
        ("finished", task.finished_at().map(time::local)),
        ("payload", Some(text::lines(task.payload()))),
        ("result", task.result().map(text::lines)),
        ("last error", task.last_error().map(text::lines)),
    ];
    // Further lines are indented, so that stored text cannot pass for a field.
    let indent = format!("\n{:LABEL$}", "");
    let line = |(label, value): (&str, Option<String>)| {
        Some(format!("{:LABEL$}{}\n", style(label).bold(), value?.trim_end_matches('\n').replace('\n', &indent)))
    };
    fields.into_iter().filter_map(line).collect()
}

fn object(task: &TaskInfo) -> Value {
    let mut object = json!({
        "id": task.id().get(),
        "queue": task.queue(),
        "key": task.key(),
        "state": task.state().as_str(),
        "attempt": task.attempt(),
        "max_attempts": task.max_attempts(),
        "priority": task.priority(),
        "last_error": task.last_error(),
        "created_at": time::utc(task.created_at()),
        "due_at": task.due_at().and_then(time::utc),
        "finished_at": task.finished_at().and_then(time::utc),
    });
    text::insert_bytes(&mut object, "payload", Some(task.payload()));
    text::insert_bytes(&mut object, "result", task.result());
    object
}

//! `pgwake list`.

use anyhow::{Context, Result};
use console::Alignment::{Left, Right};
use console::truncate_str;
use pgwake::{Broker, Cursor, FailureGroup, Filter, State, TaskInfo};
use serde_json::json;

use super::show;
use crate::database::{Database, known};
use crate::exit::Exit;
use crate::input::filter::FilterArgs;
use crate::input::parse;
use crate::output::table::Table;
use crate::output::{self, Format, text};
use crate::time;

const PAGE: usize = 1000;

/// The library cuts payloads and results in a listing to this size.
const PREVIEW_BYTES: usize = 4 << 10;

/// The widest cell of stored text.
const CELL: usize = 48;

#[derive(clap::Args)]
pub struct Args {
    /// The queue's name [default: all queues]
    #[arg(value_name = "QUEUE", value_parser = parse::name, conflicts_with = "queue")]
    name: Option<String>,
    /// Only tasks in these states, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_parser = parse::state(State::ALL.iter().copied()))]
    state: Vec<State>,
    /// At most this many tasks [default: all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Go on from where an earlier listing with --limit ended
    #[arg(long, value_name = "CURSOR", value_parser = Position::parse)]
    after: Option<Position>,
    /// List the finished tasks of each state from the latest back; unfinished ones still come first
    #[arg(long)]
    newest_first: bool,
    /// Group the dead tasks by their errors; --limit then limits the groups
    #[arg(long, conflicts_with_all = ["state", "after", "newest_first"])]
    by_error: bool,
    /// List the tasks that have been running longest, quickly however long the queues are [default limit: 20]
    #[arg(long, conflicts_with_all = ["state", "after", "newest_first", "by_error", "filter"])]
    longest_running: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

/// A listing makes one search for each state, so its position is a state and that search's cursor.
#[derive(Clone)]
struct Position {
    state: State,
    cursor: Option<Cursor>,
}

impl Position {
    fn parse(text: &str) -> Result<Self> {
        let (state, cursor) = text.trim().split_once(':').context("that is not a cursor from an earlier listing")?;
        Ok(Self { state: state.parse()?, cursor: (!cursor.is_empty()).then(|| cursor.parse()).transpose()? })
    }

    fn text(&self) -> String {
        format!("{}:{}", self.state, self.cursor.as_ref().map(Cursor::to_string).unwrap_or_default())
    }
}

pub fn run(args: &Args, database: &Database, format: Format) -> Result<Exit> {
    let (broker, filter) = (database.open()?, args.filter.build(args.name.as_ref())?);
    args.name.as_ref().or(args.filter.queue.as_ref()).map_or(Ok(()), |queue| known::require(&broker, queue))?;
    if args.by_error {
        print_failures(&broker, &filter, args.limit.unwrap_or(usize::MAX), format)?;
    } else if args.longest_running {
        let tasks = broker.longest_running(args.name.as_deref(), args.limit.unwrap_or(20))?;
        match format {
            Format::Json => print_objects(&tasks, None, &broker)?,
            Format::Text => output::write(args.table().render(&Vec::from_iter(tasks.iter().map(row))))?,
        }
    } else {
        args.print_tasks(&broker, if args.newest_first { filter.newest_first() } else { filter }, format)?;
    }
    Ok(Exit::Success)
}

impl Args {
    fn print_tasks(&self, broker: &Broker, filter: Filter, format: Format) -> Result<()> {
        let states = State::ALL.iter().filter(|state| self.state.is_empty() || self.state.contains(state));
        let mut starts = states.map(|&state| Position { state, cursor: None });
        let mut next = match &self.after {
            Some(after) => {
                starts
                    .find(|start| start.state == after.state)
                    .context("the cursor is from a listing of other states")?;
                Some(after.clone())
            }
            None => starts.next(),
        };
        let (mut table, mut rows, mut left) = (self.table(), Vec::new(), self.limit.unwrap_or(usize::MAX));
        while let Some(Position { state, cursor }) = next.take_if(|_| left > 0 && !output::is_closed()) {
            let page = broker.search(&filter.clone().state(state), left.min(PAGE), cursor)?;
            left = left.saturating_sub(page.tasks().len());
            next = page.next_cursor().map(|cursor| Position { state, cursor: Some(cursor) }).or_else(|| starts.next());
            match format {
                Format::Json => print_objects(page.tasks(), next.as_ref().filter(|_| left == 0), broker)?,
                Format::Text => rows.extend(page.tasks().iter().map(row)),
            }
            // A long search shows what it has so far.
            if rows.len() >= PAGE || (page.stopped_at_bound() && !rows.is_empty()) {
                output::write(table.render(&std::mem::take(&mut rows)))?;
            }
        }
        if format == Format::Text {
            output::write(table.render(&rows))?;
            if let Some(next) = next.filter(|_| !output::is_closed()) {
                output::say(format!("there may be more; go on with --after {}", next.text()));
            }
        }
        Ok(())
    }

    fn table(&self) -> Table<9> {
        let table = Table::new([
            ("ID", Right),
            ("QUEUE", Left),
            ("STATE", Left),
            ("ATTEMPTS", Right),
            ("WORKER", Left),
            ("RUNNING FOR", Right),
            ("KEY", Left),
            ("PAYLOAD", Left),
            ("LAST ERROR", Left),
        ]);
        let table = if self.name.is_some() || self.filter.queue.is_some() { table.without("QUEUE") } else { table };
        if self.longest_running || self.state == [State::Running] {
            table
        } else {
            table.without("WORKER").without("RUNNING FOR")
        }
    }
}

/// A program gets all of a payload, so a task that the listing may have cut is read again.
fn print_objects(tasks: &[TaskInfo], next: Option<&Position>, broker: &Broker) -> Result<()> {
    for (index, task) in tasks.iter().enumerate() {
        let is_cut = task.payload().len() < task.payload_size()
            || task.result().is_some_and(|result| result.len() >= PREVIEW_BYTES);
        let mut object = match is_cut {
            false => show::object(task),
            true => match broker.task(task.id())? {
                Some(whole) if whole.state() == task.state() => show::object(&whole),
                _ => continue,
            },
        };
        object["next_cursor"] = next.filter(|_| index + 1 == tasks.len()).map(Position::text).into();
        output::json(&object)?;
    }
    Ok(())
}

fn cell(bytes: impl AsRef<[u8]>) -> String {
    truncate_str(&text::line(bytes), CELL, "...").into_owned()
}

fn row(task: &TaskInfo) -> [String; 9] {
    [
        task.id().to_string(),
        cell(task.queue()),
        task.state().to_string(),
        format!("{}/{}", task.attempt(), task.max_attempts()),
        cell(task.worker().unwrap_or("-")),
        task.started_at().map_or_else(|| "-".into(), |time| time::brief(time.elapsed().unwrap_or_default())),
        cell(task.key().unwrap_or("-")),
        cell(task.payload()),
        cell(task.last_error().unwrap_or("-")),
    ]
}

fn print_failures(broker: &Broker, filter: &Filter, limit: usize, format: Format) -> Result<()> {
    let failures = broker.failures(filter, usize::MAX, None)?;
    let mut groups = failures.groups().iter().take(limit);
    if format == Format::Json {
        return groups.try_for_each(|group| {
            output::json(&json!({
                "queue": group.queue(),
                "pattern": group.pattern(),
                "count": group.count(),
                "jobs": group.jobs(),
                "first_at": time::utc(group.first_at()),
                "last_at": time::utc(group.last_at()),
                "example_id": group.example_id().get(),
                "example_error": group.example_error(),
            }))
        });
    }
    let row = |group: &FailureGroup| {
        [
            text::count(group.count()),
            cell(group.queue()),
            time::local(group.first_at()),
            time::local(group.last_at()),
            group.example_id().to_string(),
            text::line(group.pattern()),
        ]
    };
    let columns =
        [("DEAD", Right), ("QUEUE", Left), ("FIRST", Left), ("LAST", Left), ("EXAMPLE", Right), ("PATTERN", Left)];
    output::write(Table::new(columns).render(&Vec::from_iter(groups.map(row))))
}

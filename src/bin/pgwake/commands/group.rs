//! `pgwake group`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use console::Alignment::{Left, Right};
use console::{style, truncate_str};
use pgwake::{Broker, Group, GroupId, GroupInfo, GroupState, NewGroup, TaskInfo};
use serde_json::{Value, json};

use crate::database::{self, Database};
use crate::exit::Exit;
use crate::input::parse;
use crate::output::table::Table;
use crate::output::{self, Format, text};
use crate::time;

/// The groups or tasks that one statement reads.
const PAGE: usize = 1000;

/// The widest cell of stored text.
const CELL: usize = 48;

/// How far a statement in flight may overrun `--timeout`.
const OVERRUN: Duration = Duration::from_secs(5);

/// How often `wait` reads the counts for its progress bar.
const REFRESH: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Open a group and print its id, for enqueue's --group and --after-group
    Open {
        /// A label for listings
        #[arg(long, value_parser = parse::name)]
        name: Option<String>,
        /// Keep the group for this long after it has finished [default: 7d]
        #[arg(long, value_name = "DURATION", value_parser = time::positive_duration)]
        keep: Option<Duration>,
    },
    /// Say that a group has all its members, so that it can finish
    Close(Id),
    /// Show a group's state and counts
    Show(Id),
    /// Wait until a group has succeeded or failed
    #[command(
        after_help = "Exit status: 0 every member is done, 1 error or unknown id, 3 a member is dead or waits for a group that has one, \
        4 the group or a member was cancelled, expired or purged, 5 timed out."
    )]
    Wait {
        #[command(flatten)]
        group: Id,
        /// Give up after this long; 0 checks once [default: never]
        #[arg(long, value_name = "DURATION", value_parser = time::duration)]
        timeout: Option<Duration>,
    },
    /// Close a group and cancel its unfinished members, and the followers that need its success
    Cancel(Id),
    /// Make a group's dead members ready again
    Retry(Id),
    /// List a group's dead, cancelled and expired members
    Failures(Id),
    /// Print the results of a group's done members, in the order of their ids
    Results(Id),
    /// List the unfinished groups, the newest first
    List {
        /// List the finished ones too
        #[arg(long)]
        all: bool,
    },
}

#[derive(clap::Args)]
pub struct Id {
    /// The id that `group open` printed
    id: GroupId,
}

pub fn run(command: Command, database: &Database, format: Format) -> Result<Exit> {
    match command {
        Command::Open { name, keep } => {
            let group = keep.into_iter().fold(name.into_iter().fold(NewGroup::new(), NewGroup::name), NewGroup::keep);
            let id = database.open()?.open_group_with(group)?.id();
            match format {
                Format::Text => output::write(format!("{id}\n"))?,
                Format::Json => output::json(&json!({ "id": id.get() }))?,
            }
        }
        Command::Close(Id { id }) => {
            database.open()?.group(id).close()?;
            format.confirm(format_args!("closed group {id}"), &json!({ "id": id.get(), "closed": true }))?;
        }
        Command::Show(Id { id }) => {
            let info = read(&database.open()?.group(id))?;
            match format {
                Format::Text => output::write(sheet(&info))?,
                Format::Json => output::json(&object(&info))?,
            }
        }
        Command::Wait { group: Id { id }, timeout } => return wait(id, timeout, database, format),
        Command::Cancel(Id { id }) => {
            let group = database.open()?.group(id);
            let followers = group.info()?.filter(|info| !info.has_succeeded()).map_or(0, |info| info.followers());
            confirm_count("cancelled", id, group.cancel()?, format)?;
            if followers > 0 {
                let fate = "followers are cancelled, except those enqueued with --even-if-failed, which are released";
                output::say(format!("it had {} following it; {fate}", text::tasks(followers)));
            }
        }
        Command::Retry(Id { id }) => confirm_count("retried", id, database.open()?.group(id).retry_dead()?, format)?,
        Command::Failures(Id { id }) => failures(&database.open()?.group(id), format)?,
        Command::Results(Id { id }) => {
            for (member, result) in database.open()?.group(id).results()? {
                match format {
                    Format::Text => output::write(result)?,
                    Format::Json => {
                        let mut object = json!({ "id": member.get() });
                        text::insert_bytes(&mut object, "result", Some(&result));
                        output::json(&object)?;
                    }
                }
            }
        }
        Command::List { all } => list(&database.open()?, all, format)?,
    }
    Ok(Exit::Success)
}

fn read(group: &Group) -> Result<GroupInfo> {
    let id = group.id();
    group.info()?.with_context(|| format!("there is no group {id}: the id is wrong, or it finished and was cleaned up"))
}

fn confirm_count(participle: &str, id: GroupId, count: u64, format: Format) -> Result<()> {
    let message = format!("{participle} {} of group {id}", text::tasks(count));
    format.confirm(message, &json!({ "id": id.get(), "count": count }))
}

fn wait(id: GroupId, timeout: Option<Duration>, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.one_shot().grace(OVERRUN).connect_lazy()?;
    // The wait retries through an outage, so it would hide a wrong address.
    database::check(&broker)?;
    let (group, start) = (broker.group(id), Instant::now());
    let bar = output::progress_bar("[{bar:30}] {human_pos}/{human_len} members finished")?;
    let mut info = read(&group)?;
    while !info.has_succeeded() && !info.has_failed() {
        bar.set_length(info.members());
        bar.set_position(info.members() - info.unfinished());
        let left = timeout.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
        if left.is_zero() {
            break;
        }
        let finished = group.wait(if bar.is_hidden() { left } else { left.min(REFRESH) })?;
        info = finished.map_or_else(|| read(&group), Ok)?;
    }
    drop(bar);
    format.confirm(format_args!("group {id} is {}: {}", state(&info), counts(&info)), &object(&info))?;
    Ok(match info.state() {
        GroupState::Finished if info.has_succeeded() => Exit::Success,
        GroupState::Finished if info.dead() > 0 && !info.is_cancelled() => Exit::Dead,
        GroupState::Finished => Exit::Cancelled,
        _ if info.has_failed() => Exit::Dead,
        _ => Exit::Unfinished,
    })
}

/// A group that has ended without success must not read as merely finished or closed.
fn state(info: &GroupInfo) -> String {
    match (info.is_cancelled(), info.has_failed()) {
        (true, _) => format!("{} (cancelled)", info.state()),
        (false, true) => format!("{} (failed)", info.state()),
        (false, false) => info.state().to_string(),
    }
}

fn list(broker: &Broker, all: bool, format: Format) -> Result<()> {
    let mut table = Table::new([
        ("ID", Right),
        ("STATE", Left),
        ("AGE", Right),
        ("MEMBERS", Right),
        ("UNFINISHED", Right),
        ("FAILED", Right),
        ("FOLLOWERS", Right),
        ("NAME", Left),
    ]);
    let row = |info: &GroupInfo| {
        [
            info.id().to_string(),
            state(info),
            time::brief(info.age()),
            text::count(info.members()),
            text::count(info.unfinished()),
            text::count(info.failed()),
            text::count(info.followers()),
            cell(info.name().unwrap_or("-")),
        ]
    };
    let read_page = |last: Option<&GroupInfo>| match all {
        true => broker.groups(PAGE, last.map(GroupInfo::id)),
        false => broker.unfinished_groups(PAGE, last.map(GroupInfo::id)),
    };
    print_pages(read_page, |page| table.render(&Vec::from_iter(page.iter().map(row))), object, format)
}

fn failures(group: &Group, format: Format) -> Result<()> {
    read(group)?;
    let mut table = Table::new([("ID", Right), ("QUEUE", Left), ("STATE", Left), ("PAYLOAD", Left), ("ERROR", Left)]);
    let row = |task: &TaskInfo| {
        let error = task.last_error().unwrap_or("-");
        [task.id().to_string(), cell(task.queue()), task.state().to_string(), cell(task.payload()), cell(error)]
    };
    let object = |task: &TaskInfo| {
        let (id, state) = (task.id().get(), task.state().as_str());
        json!({ "id": id, "queue": task.queue(), "key": task.key(), "state": state, "last_error": task.last_error() })
    };
    let read_page = |last: Option<&TaskInfo>| group.failures(PAGE, last.map(TaskInfo::id));
    print_pages(read_page, |page| table.render(&Vec::from_iter(page.iter().map(row))), object, format)
}

/// Prints a listing to its end. `read_page` is given the last entry of the page before.
fn print_pages<T>(
    read_page: impl Fn(Option<&T>) -> pgwake::Result<Vec<T>>,
    mut render: impl FnMut(&[T]) -> String,
    object: impl Fn(&T) -> Value,
    format: Format,
) -> Result<()> {
    let mut page = Vec::new();
    loop {
        page = read_page(page.last())?;
        match format {
            Format::Text => output::write(render(&page))?,
            Format::Json => page.iter().try_for_each(|entry| output::json(&object(entry)))?,
        }
        if page.is_empty() || output::is_closed() {
            return Ok(());
        }
    }
}

fn cell(stored: impl AsRef<[u8]>) -> String {
    truncate_str(&text::line(stored), CELL, "...").into_owned()
}

/// Such as "7 of 10 done, 1 dead, 2 unfinished".
fn counts(info: &GroupInfo) -> String {
    let others = [
        (info.dead(), "dead"),
        (info.cancelled(), "cancelled"),
        (info.expired(), "expired"),
        (info.purged(), "purged"),
        (info.unfinished(), "unfinished"),
    ];
    let others = others.into_iter().filter(|&(count, _)| count > 0);
    let others = String::from_iter(others.map(|(count, word)| format!(", {} {word}", text::count(count))));
    format!("{} of {} done{others}", text::count(info.done()), text::count(info.members()))
}

fn sheet(info: &GroupInfo) -> String {
    let fields = [
        ("id", Some(info.id().to_string())),
        ("name", info.name().map(text::line)),
        ("state", Some(state(info))),
        ("members", Some(counts(info))),
        ("followers", Some(format!("{} waiting", text::count(info.followers())))),
        ("opened", Some(format!("{} ({} ago)", time::local(info.created_at()), time::brief(info.age())))),
        ("closed", info.closed_at().map(time::local)),
        ("finished", info.finished_at().map(time::local)),
    ];
    fields.into_iter().filter_map(|(label, value)| Some(format!("{:12}{}\n", style(label).bold(), value?))).collect()
}

fn object(info: &GroupInfo) -> Value {
    json!({
        "id": info.id().get(),
        "name": info.name(),
        "state": info.state().as_str(),
        "succeeded": (info.state() == GroupState::Finished).then_some(info.has_succeeded()),
        "has_failed": info.has_failed(),
        "is_cancelled": info.is_cancelled(),
        "members": info.members(),
        "unfinished": info.unfinished(),
        "done": info.done(),
        "dead": info.dead(),
        "cancelled": info.cancelled(),
        "expired": info.expired(),
        "purged": info.purged(),
        "followers": info.followers(),
        "age_seconds": info.age().as_secs_f64(),
        "created_at": time::utc(info.created_at()),
        "closed_at": info.closed_at().and_then(time::utc),
        "finished_at": info.finished_at().and_then(time::utc),
    })
}

//! `pgwake schedule`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use console::Alignment::Left;
use jiff::SignedDuration;
use pgwake::{Broker, MissedTicks, Schedule, ScheduleInfo, TaskId};
use serde_json::{Value, json};

use crate::database::Database;
use crate::exit::{Exit, Usage};
use crate::input::parse;
use crate::input::task_options::TaskOptions;
use crate::output::table::Table;
use crate::output::{self, Format, text};
use crate::time;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a schedule, or replace the one of that name; any worker of the queue ticks it
    Set(Box<SetArgs>),
    /// List the schedules, also those declared in code, with their last and next ticks
    List,
    /// Stop a schedule from ticking
    Pause(Name),
    /// End a pause; the ticks that fell in it are not made up
    Resume(Name),
    /// Enqueue a stored schedule's task now, and print its id
    Run(Name),
    /// Remove a schedule, and leave the tasks that it has enqueued
    Remove(Name),
}

#[derive(clap::Args)]
pub struct Name {
    /// The schedule's name
    #[arg(value_parser = parse::name)]
    name: String,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rule").required(true))]
pub struct SetArgs {
    /// The schedule's name
    #[arg(value_parser = parse::name)]
    name: String,
    /// The queue's name
    #[arg(value_parser = parse::name)]
    queue: String,
    /// The payload of each tick's task
    payload: OsString,
    /// Tick by a cron expression, such as '30 6 * * MON-FRI'
    #[arg(long, value_name = "EXPRESSION", group = "rule")]
    cron: Option<String>,
    /// The time zone of --cron, such as Europe/Berlin [default: UTC]
    #[arg(long, conflicts_with = "every")]
    zone: Option<String>,
    /// Tick at each multiple of this interval, so 1h means on the hour
    #[arg(long, value_name = "DURATION", value_parser = time::positive_duration, group = "rule")]
    every: Option<Duration>,
    /// Leave out a tick while the last task is unfinished
    #[arg(long)]
    skip_while_unfinished: bool,
    /// After an outage of over a minute, enqueue the latest tick, all of them, or skip them
    #[arg(long, value_name = "latest|all|skip", default_value_t)]
    missed: MissedTicks,
    #[command(flatten)]
    options: TaskOptions,
}

pub fn run(command: &Command, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    let change = |name: &str, participle: &str, call: fn(&Broker, &str) -> pgwake::Result<bool>| {
        ensure!(call(&broker, name)?, unknown(name));
        format.confirm(format_args!("{participle} schedule {name:?}"), &json!({ "name": name, participle: true }))
    };
    match command {
        Command::Set(args) => set(args, &broker, format),
        Command::List => list(&broker, format),
        Command::Pause(Name { name }) => change(name, "paused", Broker::pause_schedule),
        Command::Resume(Name { name }) => change(name, "resumed", Broker::resume_schedule),
        Command::Remove(Name { name }) => change(name, "removed", Broker::remove_schedule),
        Command::Run(Name { name }) => run_now(name, &broker, format),
    }?;
    Ok(Exit::Success)
}

fn unknown(name: &str) -> anyhow::Error {
    anyhow!("there is no schedule {name:?}; `pgwake schedule list` shows the names")
}

fn set(args: &SetArgs, broker: &Broker, format: Format) -> Result<()> {
    let schedule = match (&args.cron, args.every) {
        (Some(expression), _) => Schedule::cron(expression, args.zone.as_deref().unwrap_or("UTC"))?,
        (None, every) => Schedule::every(every.ok_or(Usage("give --cron or --every"))?),
    };
    let schedule = schedule.missed_ticks(args.missed).skip_while_unfinished(args.skip_while_unfinished);
    let task = args.options.task(args.payload.as_bytes().into())?;
    let task = match &args.options.key {
        Some(key) => broker.keyed_queue(&args.queue)?.envelope(key, task),
        None => broker.queue(&args.queue)?.envelope(task),
    };
    let stored = broker.set_schedule(&args.name, schedule, task)?;
    let outlook = match stored.next_tick() {
        Some(tick) => format!("its next tick is at {}, if a worker of {:?} is running", time::local(tick), args.queue),
        None => "it is paused".into(),
    };
    format.confirm(format_args!("stored schedule {:?}; {outlook}", args.name), &to_json(&stored))
}

fn run_now(name: &str, broker: &Broker, format: Format) -> Result<()> {
    let task = broker.run_schedule(name)?.ok_or_else(|| unknown(name))?;
    if format == Format::Json {
        return output::json(&json!({ "name": name, "id": task.id().get(), "new": task.is_new() }));
    }
    if !task.is_new() {
        output::say(format_args!("no task was added, because task {} stands in its place", task.id()));
    }
    output::write(format!("{}\n", task.id()))
}

fn list(broker: &Broker, format: Format) -> Result<()> {
    let schedules = broker.schedules()?;
    if format == Format::Json {
        return schedules.iter().try_for_each(|schedule| output::json(&to_json(schedule)));
    }
    if schedules.is_empty() {
        output::say("there are no schedules");
        return Ok(());
    }
    let titles = ["NAME", "SOURCE", "QUEUE", "RULE", "LAST TICK", "NEXT TICK", "NOTE"];
    let rows = Vec::from_iter(schedules.iter().map(to_row));
    output::write(Table::new(titles.map(|title| (title, Left))).render(&rows))
}

fn to_row(schedule: &ScheduleInfo) -> [String; 7] {
    let moment = |tick: Option<SystemTime>| tick.map_or_else(|| "-".into(), time::local);
    let interval = schedule.interval().and_then(|interval| SignedDuration::try_from(interval).ok());
    let rule = match (schedule.cron(), interval) {
        (Some(expression), _) => format!("{expression} ({})", schedule.time_zone().unwrap_or_default()),
        (None, Some(interval)) => format!("every {interval:#}"),
        (None, None) => "-".into(),
    };
    let source = if schedule.is_stored() { "stored" } else { "code" };
    let (name, queue) = (schedule.name(), schedule.queue().unwrap_or("-"));
    [name, source, queue, &rule, &moment(schedule.last_tick()), &moment(schedule.next_tick()), &note(schedule)]
        .map(text::line)
}

/// Why the schedule is not ticking, or has not always.
fn note(schedule: &ScheduleInfo) -> String {
    /// Far more than a tick is ever late, or than this machine's clock is likely to be off.
    const OVERDUE: Duration = Duration::from_secs(60);

    let overdue = schedule.next_tick().is_some_and(|tick| tick.elapsed().is_ok_and(|late| late > OVERDUE));
    match schedule.last_error() {
        _ if schedule.is_paused() => "paused".into(),
        Some(error) => format!("failing: {error}"),
        None if overdue && schedule.is_stored() => "overdue: no worker is consuming its queue".into(),
        None if overdue => "overdue: no process is ticking it".into(),
        None if schedule.skipped() > 0 => format!("{} skipped while unfinished", text::count(schedule.skipped())),
        None => String::new(),
    }
}

fn to_json(schedule: &ScheduleInfo) -> Value {
    json!({
        "name": schedule.name(),
        "stored": schedule.is_stored(),
        "queue": schedule.queue(),
        "key": schedule.key(),
        "cron": schedule.cron(),
        "zone": schedule.time_zone(),
        "every_seconds": schedule.interval().map(|interval| interval.as_secs_f64()),
        "missed": schedule.missed_ticks().as_str(),
        "skip_while_unfinished": schedule.skips_while_unfinished(),
        "paused": schedule.is_paused(),
        "last_tick": schedule.last_tick().and_then(time::utc),
        "next_tick": schedule.next_tick().and_then(time::utc),
        "last_task": schedule.last_task().map(TaskId::get),
        "skipped": schedule.skipped(),
        "last_error": schedule.last_error(),
    })
}

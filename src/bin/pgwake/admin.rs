//! The commands that change the schema, a queue, or tasks by id.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use pgwake::{Broker, State, TaskId};
use serde_json::json;

use crate::database::{self, Database};
use crate::exit::{Exit, Usage};
use crate::output::{self, Format};
use crate::{parse, text};

pub fn migrate(database: &Database, format: Format) -> Result<Exit> {
    database.open()?.migrate()?;
    let schema = &database.schema;
    format.confirm(format_args!("schema {schema:?} is up to date"), &json!({ "schema": schema }))?;
    Ok(Exit::Success)
}

pub fn print_migration(database: &Database, format: Format) -> Result<Exit> {
    let sql = database.open()?.migration_sql();
    match format {
        Format::Text => output::write(sql)?,
        Format::Json => output::json(&json!({ "schema": database.schema, "sql": sql }))?,
    }
    Ok(Exit::Success)
}

/// Something to do to tasks by id.
pub struct Action {
    call: fn(&Broker, TaskId) -> pgwake::Result<bool>,
    participle: &'static str,
    refusal: &'static str,
}

pub const RETRY: Action = Action { call: Broker::retry, participle: "retried", refusal: "is unknown or not dead" };

pub const CANCEL: Action =
    Action { call: Broker::cancel, participle: "cancelled", refusal: "is unknown or has finished" };

impl Action {
    /// A task that it does not apply to is an error, but does not keep it from the others.
    pub fn apply(&self, ids: &[TaskId], database: &Database, format: Format) -> Result<Exit> {
        let Self { call, participle, refusal } = *self;
        let (broker, mut exit) = (database.open()?, Exit::Success);
        for &id in ids {
            let applied = call(&broker, id)?;
            let message = if applied { format!("{participle} task {id}") } else { format!("task {id} {refusal}") };
            format.confirm(message, &json!({ "id": id.get(), participle: applied }))?;
            exit = if applied { exit } else { Exit::Error };
        }
        Ok(exit)
    }
}

pub fn retry_queue(queue: &str, database: &Database, format: Format) -> Result<Exit> {
    let count = database.open()?.queue(queue)?.retry_dead()?;
    let message = format!("retried {} of queue {queue:?}", text::tasks(count));
    format.confirm(message, &json!({ "queue": queue, "count": count }))?;
    Ok(Exit::Success)
}

pub fn pause(queue: &str, database: &Database, format: Format) -> Result<Exit> {
    database.open()?.queue(queue)?.pause()?;
    format.confirm(format_args!("paused queue {queue:?}"), &json!({ "queue": queue, "paused": true }))?;
    Ok(Exit::Success)
}

pub fn resume(queue: &str, database: &Database, format: Format) -> Result<Exit> {
    database.open()?.queue(queue)?.resume()?;
    format.confirm(format_args!("resumed queue {queue:?}"), &json!({ "queue": queue, "paused": false }))?;
    Ok(Exit::Success)
}

/// Scheduled tasks go before ready ones, so that none escapes by coming due in between.
const PURGEABLE: [State; 5] = [State::Scheduled, State::Ready, State::Dead, State::Cancelled, State::Done];

#[derive(clap::Args)]
pub struct PurgeArgs {
    /// The queue's name
    #[arg(value_parser = parse::name)]
    queue: String,
    /// Only tasks in these states, separated by commas [default: all of them]
    #[arg(long, value_delimiter = ',', value_parser = parse::state(PURGEABLE))]
    state: Vec<State>,
    /// Don't ask first
    #[arg(short, long)]
    yes: bool,
}

pub fn purge(args: &PurgeArgs, database: &Database, format: Format) -> Result<Exit> {
    let name = &args.queue;
    let states = Vec::from_iter(PURGEABLE.into_iter().filter(|s| args.state.is_empty() || args.state.contains(s)));
    let broker = database.open()?;
    if !args.yes {
        ensure!(io::stdin().is_terminal(), Usage("purge asks first, and there is no terminal to ask on; add --yes"));
        database::check(&broker)?;
        let states = Vec::from_iter(states.iter().map(|state| state.as_str())).join(", ");
        ensure!(agrees(&format!("Delete the {states} tasks of queue {name:?} for good?"))?, "nothing was deleted");
    }
    let queue = broker.queue(name)?;
    let count = states.into_iter().map(|state| queue.purge(state)).sum::<pgwake::Result<u64>>()?;
    let message = format!("deleted {} of queue {name:?}", text::tasks(count));
    format.confirm(message, &json!({ "queue": name, "count": count }))?;
    Ok(Exit::Success)
}

fn agrees(question: &str) -> Result<bool> {
    output::write_error(format!("{question} [y/N] "));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"))
}

//! The commands that change the schema, a queue, or tasks by id.

use std::time::Duration;

use anyhow::Result;
use pgwake::{Broker, ErrorKind, TaskId};
use serde_json::json;

use crate::database::{Database, known};
use crate::exit::Exit;
use crate::output::{self, Format, text};

/// How long `--stop-old` waits for running tasks, unless it is told.
const WAIT_FOR_TASKS: Duration = Duration::from_secs(60);

/// How long an upgrade waits for the transactions that hold its tables.
const WAIT_FOR_LOCKS: Duration = Duration::from_secs(30);

pub fn migrate(database: &Database, stops_old: bool, wait: Option<Duration>, format: Format) -> Result<Exit> {
    // The short timeout of a one-shot command still applies to reaching the server.
    let was_current = database.open()?.health()?.schema_problem().is_none();
    let broker = database.one_shot().timeout(WAIT_FOR_LOCKS).connect_lazy()?;
    match stops_old {
        true => broker.migrate_and_stop_old(wait.unwrap_or(WAIT_FOR_TASKS))?,
        false => broker.migrate()?,
    }
    let schema = &database.schema;
    let state = if was_current { "is up to date" } else { "has been migrated, and is up to date" };
    format.confirm(format_args!("schema {schema:?} {state}"), &json!({ "schema": schema }))?;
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
pub struct Action<'a> {
    pub call: &'a dyn Fn(&Broker, TaskId) -> pgwake::Result<bool>,
    pub participle: &'static str,
    pub refusal: &'static str,
    /// Whether the task's group can no longer succeed afterwards.
    pub fails_group: bool,
}

pub const CANCEL: Action<'_> =
    Action { call: &Broker::cancel, participle: "cancelled", refusal: "is unknown or has finished", fails_group: true };

pub const DELETE: Action<'_> =
    Action { call: &Broker::delete, participle: "deleted", refusal: "is not stored", fails_group: true };

impl Action<'_> {
    /// A task that it does not apply to is an error, but does not keep it from the others.
    pub fn apply(&self, ids: &[TaskId], database: &Database, format: Format) -> Result<Exit> {
        let Self { call, participle, refusal, fails_group } = *self;
        let (broker, mut exit) = (database.open()?, Exit::Success);
        for &id in ids {
            let followers = if fails_group { broker.followers_at_stake(&[id])? } else { 0 };
            let (applied, message) = match call(&broker, id) {
                Ok(true) => (true, format!("{participle} task {id}")),
                Ok(false) => (false, format!("task {id} {refusal}")),
                Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Conflict) => {
                    (false, error.to_string())
                }
                Err(error) => return Err(error.into()),
            };
            format.confirm(message, &json!({ "id": id.get(), participle: applied }))?;
            if applied && followers > 0 {
                output::say(format!(
                    "its group can no longer succeed, which cancels {} following it",
                    text::tasks(followers)
                ));
            }
            exit = if applied { exit } else { Exit::Error };
        }
        Ok(exit)
    }
}

pub fn pause(queue: &str, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    known::remark(&broker, queue)?;
    broker.queue(queue)?.pause()?;
    format.confirm(format_args!("paused queue {queue:?}"), &json!({ "queue": queue, "paused": true }))?;
    Ok(Exit::Success)
}

pub fn resume(queue: &str, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    known::require(&broker, queue)?;
    let handle = broker.queue(queue)?;
    handle.resume()?;
    format.confirm(format_args!("resumed queue {queue:?}"), &json!({ "queue": queue, "paused": false }))?;
    if handle.info()?.is_on_hold() {
        output::say("it is also on hold, so nothing starts until that ends or `pgwake limit --resume` ends it");
    }
    Ok(Exit::Success)
}

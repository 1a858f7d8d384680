//! `pgwake wait`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail};
use pgwake::{ErrorKind, Outcome, TaskId};
use serde_json::json;

use crate::database::{self, Database};
use crate::exit::Exit;
use crate::output::{self, Format, text};
use crate::time;

/// How far a statement in flight may overrun `--timeout`.
const OVERRUN: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 done, 1 error or unknown id, 3 dead, 4 cancelled, 5 timed out.")]
pub struct Args {
    /// The id that enqueue printed
    id: TaskId,
    /// Give up after this long; 0 checks once [default: never]
    #[arg(long, value_name = "DURATION", value_parser = time::duration)]
    timeout: Option<Duration>,
}

pub fn run(&Args { id, timeout }: &Args, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.one_shot().grace(OVERRUN).connect_lazy()?;
    // The wait itself rides out outages, and so would hide a wrong address.
    database::check(&broker)?;
    let outcome = match broker.wait(id, timeout.unwrap_or(Duration::MAX)) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            bail!("there is no task {id} whose outcome is kept: the id is wrong, it has expired, or it had no --keep")
        }
        outcome => outcome?,
    };
    let (exit, name, result, error) = match outcome {
        Some(Outcome::Done(result)) => (Exit::Success, "done", Some(result), None),
        Some(Outcome::Dead(error)) => (Exit::Dead, "dead", None, Some(error)),
        Some(Outcome::Cancelled) => (Exit::Cancelled, "cancelled", None, None),
        None => (Exit::Unfinished, "unfinished", None, None),
        Some(_) => bail!("task {id} ended in a way that this command does not know"),
    };
    match (format, result) {
        (Format::Json, result) => {
            let mut object = json!({ "id": id.get(), "outcome": name, "error": error });
            text::insert_bytes(&mut object, "result", result.as_deref());
            output::json(&object)?;
        }
        (Format::Text, Some(result)) if io::stdout().is_terminal() => output::write(text::lines(result))?,
        (Format::Text, Some(result)) => output::write(result)?,
        (Format::Text, None) => {
            output::say(format_args!("task {id} is {name}{}", error.map(|why| format!(": {why}")).unwrap_or_default()));
        }
    }
    Ok(exit)
}

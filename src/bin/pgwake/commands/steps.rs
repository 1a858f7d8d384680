//! `pgwake step` and `pgwake resolve`, and the steps in `pgwake show`.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use pgwake::{Broker, MAX_STEP_BYTES, StepInfo, StepKind, TaskId};
use serde_json::{Value, json};

use crate::database::Database;
use crate::exit::{Exit, Usage};
use crate::input::parse;
use crate::jobs::environment::{STEP_SCHEMA, STEP_TOKEN, STEP_URL};
use crate::output::{self, Format, text};
use crate::time;

#[derive(clap::Args)]
pub struct StepArgs {
    /// The step's name, which may repeat in a loop
    #[arg(value_parser = parse::name)]
    name: String,
    /// The command. It gets PGWAKE_STEP_KEY, which is the same in every attempt
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct ResolveArgs {
    /// The promise's name
    #[arg(value_parser = parse::name)]
    name: String,
    /// Its value, which step_wait reads as JSON
    #[arg(default_value = "null", allow_negative_numbers = true)]
    value: OsString,
}

pub fn resolve(ResolveArgs { name, value }: &ResolveArgs, database: &Database, format: Format) -> Result<Exit> {
    let won = database.open()?.resolve(name, value.as_bytes())?;
    let message = if won { format!("resolved {name:?}") } else { format!("{name:?} has a value already, which stays") };
    format.confirm(message, &json!({ "promise": name, "resolved": won }))?;
    Ok(if won { Exit::Success } else { Exit::Error })
}

pub fn step(StepArgs { name, command }: &StepArgs) -> Result<Exit> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let (Ok(task), Ok(token)) = (variable("PGWAKE_TASK_ID").parse::<TaskId>(), variable(STEP_TOKEN).parse()) else {
        bail!(Usage(
            "a step must be in a job of `pgwake run` or of `pgwake work` without --keyed, and not inside another step"
        ));
    };
    // The library's own timeouts outlast a short outage, which would otherwise make the command run again.
    let broker = Broker::builder(&variable(STEP_URL)).schema(&variable(STEP_SCHEMA)).connect_lazy()?;
    let mut status = None;
    let stored = broker.delegated_step(task, token, name, |key| {
        let (ended, printed) = run_command(command, key)?;
        status = Some(ended);
        anyhow::ensure!(ended.success(), "{ended}");
        Ok(printed)
    });
    match status {
        None => output::write(stored?)?,
        Some(status) if status.success() => drop(stored?),
        // A script must see the command's own status, as it would without the step. A shell adds 128 to a signal's number.
        Some(status) => std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)),
    }
    Ok(Exit::Success)
}

/// Passes the command's output on as it comes, and returns it too. Past the limit, one byte more is enough for a refusal.
fn run_command(words: &[OsString], key: &str) -> Result<(ExitStatus, Vec<u8>)> {
    let (program, arguments) = words.split_first().context("the command is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).env("PGWAKE_STEP_KEY", key).env_remove(STEP_TOKEN).stdout(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
    let mut stdout = child.stdout.take().context("the command has no output")?;
    let mut printed = Printed(Vec::new());
    let copied = io::copy(stdout.by_ref(), &mut printed);
    drop(stdout);
    let status = child.wait()?;
    copied.context("cannot pass on the command's output")?;
    Ok((status, printed.0))
}

struct Printed(Vec<u8>);

impl Write for Printed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        output::write(bytes).map_err(io::Error::other)?;
        self.0.extend(bytes.iter().take(MAX_STEP_BYTES + 1 - self.0.len()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One step for `show`.
pub fn describe(step: &StepInfo) -> String {
    let repeat = if step.occurrence() > 0 { format!(" #{}", step.occurrence() + 1) } else { String::new() };
    let until = step.deadline().map(|deadline| format!(" until {}", time::local(deadline))).unwrap_or_default();
    let promise = text::line(step.promise().unwrap_or_default());
    let state = match (step.finished_at(), step.kind()) {
        (None, StepKind::Sleep) => format!("sleeps{until}"),
        (None, StepKind::Wait) => format!("waits for promise {promise}{until}; see `pgwake resolve`"),
        (None, _) => "waits for its child".into(),
        (Some(end), kind) => {
            let ending = if kind == StepKind::Wait && step.value().is_none() { "timed out" } else { "finished" };
            let span = end.duration_since(step.started_at()).unwrap_or_default();
            format!("{ending} {} after {}", time::local(end), time::brief(span))
        }
    };
    let value = step.value().filter(|value| !value.is_empty()).map(|value| {
        let cut = if value.len() < step.value_size() { "…" } else { "" };
        format!("  {}{cut}\n", text::lines(value).trim_end().replace('\n', "\n  "))
    });
    format!("{}{repeat}: {state}\n{}", text::line(step.name()), value.unwrap_or_default())
}

/// One step for `show --json`.
pub fn object(step: &StepInfo) -> Value {
    let mut object = json!({
        "name": step.name(),
        "occurrence": step.occurrence(),
        "kind": step.kind().as_str(),
        "started_at": time::utc(step.started_at()),
        "finished_at": step.finished_at().and_then(time::utc),
        "deadline": step.deadline().and_then(time::utc),
        "promise": step.promise(),
        "value_size": step.value_size(),
    });
    text::insert_bytes(&mut object, "value", step.value());
    object
}

//! `pgwake show`, and a task as JSON.

use anyhow::{Context, Result};
use console::style;
use pgwake::{Attempt, GroupId, HeldBack, TaskId, TaskInfo, WaitReason};
use serde_json::{Map, Value, json};

use super::limit;
use crate::database::Database;
use crate::exit::Exit;
use crate::output::{self, Format, text};
use crate::time;

pub fn run(id: TaskId, database: &Database, format: Format) -> Result<Exit> {
    let broker = database.open()?;
    let task = broker.task(id)?;
    let task =
        task.with_context(|| format!("there is no task {id}: the id is wrong, or it is done and was not kept"))?;
    let (held_back, is_holder_dead) = (broker.held_back(id)?, broker.is_holder_dead(&task)?);
    let steps = broker.steps(id)?;
    match format {
        Format::Json => {
            let mut object = object(&task);
            object["attempts"] = task.attempts().iter().map(attempt_object).collect();
            object["held_back"] = held_back.map(|held_back| held_back.as_str()).into();
            object["steps"] = steps.iter().map(super::steps::object).collect();
            output::json(&object)?;
        }
        Format::Text => output::write(sheet(&task, held_back, is_holder_dead, &steps))?,
    }
    Ok(Exit::Success)
}

fn sheet(task: &TaskInfo, held_back: Option<HeldBack>, is_holder_dead: bool, steps: &[pgwake::StepInfo]) -> String {
    const LABEL: usize = 12;
    let headers = task.headers().map(|(name, value)| format!("{}: {}\n", text::line(name), text::line(value)));
    let progress =
        |progress: &pgwake::Progress| format!("{} {}", text::count(progress.count()), text::line(progress.note()));
    let fields = [
        ("id", Some(task.id().to_string())),
        ("queue", Some(text::line(task.queue()))),
        ("job", task.job_name().map(text::line)),
        ("key", task.key().map(text::line)),
        ("tenant", task.tenant().map(text::line)),
        ("dedup key", task.dedup_key().map(text::line)),
        ("group", task.group().map(|id| id.to_string())),
        ("after group", task.after_group().map(|id| id.to_string())),
        ("state", Some(task.state().to_string())),
        ("reason", task.wait_reason().map(|reason| reason.to_string())),
        ("held by", held_back.map(limit::reason)),
        ("worker", task.worker().map(|name| text::line(name) + if is_holder_dead { " (dead)" } else { "" })),
        ("progress", task.progress().map(progress)),
        ("attempts", Some(format!("{}/{}", task.attempt(), task.max_attempts()))),
        ("priority", Some(task.priority().to_string())),
        ("created", Some(time::local(task.created_at()))),
        ("due", task.due_at().map(time::local)),
        ("started", task.started_at().map(time::local)),
        ("lease ends", task.lease_until().map(time::local)),
        ("expires", task.expires_at().map(time::local)),
        ("finished", task.finished_at().map(time::local)),
        ("steps", (!steps.is_empty()).then(|| steps.iter().map(super::steps::describe).collect())),
        ("history", (!task.attempts().is_empty()).then(|| task.attempts().iter().map(attempt_text).collect())),
        ("headers", Some(String::from_iter(headers)).filter(|headers| !headers.is_empty())),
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

fn attempt_text(attempt: &Attempt) -> String {
    let duration = attempt.duration().map(|span| format!(" after {}", time::brief(span))).unwrap_or_default();
    let worker = attempt.worker().map(|name| format!(" on {}", text::line(name))).unwrap_or_default();
    let error = text::lines(attempt.error().trim_end()).replace('\n', "\n  ");
    format!("attempt {} ended {}{duration}{worker}\n  {error}\n", attempt.number(), time::local(attempt.ended_at()))
}

fn attempt_object(attempt: &Attempt) -> Value {
    json!({
        "attempt": attempt.number(),
        "worker": attempt.worker(),
        "started_at": attempt.started_at().and_then(time::utc),
        "ended_at": time::utc(attempt.ended_at()),
        "seconds": attempt.duration().map(|span| span.as_secs_f64()),
        "error": attempt.error(),
    })
}

/// The fields that `list` and `show` share.
pub fn object(task: &TaskInfo) -> Value {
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
        "job": task.job_name(),
        "headers": Map::from_iter(task.headers().map(|(name, value)| (name.into(), value.into()))),
        "tenant": task.tenant(),
        "dedup_key": task.dedup_key(),
        "expires_at": task.expires_at().and_then(time::utc),
        "group_id": task.group().map(GroupId::get),
        "after_group": task.after_group().map(GroupId::get),
        "worker": task.worker(),
        "started_at": task.started_at().and_then(time::utc),
        "lease_until": task.lease_until().and_then(time::utc),
        "progress_count": task.progress().map(|progress| progress.count()),
        "progress_note": task.progress().map(|progress| progress.note()),
        "wait_reason": task.wait_reason().map(WaitReason::as_str),
    });
    text::insert_bytes(&mut object, "payload", Some(task.payload()));
    text::insert_bytes(&mut object, "result", task.result());
    object
}

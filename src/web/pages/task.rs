//! One task in full.

use maud::{Markup, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::http::Response;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::status::Status;
use crate::web::view::{Page, Section, payload, widgets};
use crate::{State, TaskId, TaskInfo, WaitReason};

/// Each refresh reads the whole payload and result, so a task with more than this is not refreshed.
const MAX_REFRESHED_BYTES: usize = 1 << 20;

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let task = task_info(context)?;
    let (id, state) = (task.id(), task.state());
    let url = |route| Url::to(route).with("id", id);
    let contents = |part: &str, title: &str, bytes: &[u8]| {
        let link =
            html! { (format::bytes(bytes.len())) " · " a href=(url("payload").with("part", part)) { "Download" } };
        widgets::card(part, title, link, payload::full(bytes))
    };
    let body = html! {
        #title .heading {
            div { p .note { (task.job_name().unwrap_or("Task")) } h1 { "#" (id.get()) " " (widgets::state(state)) } }
            .buttons {
                @if state == State::Dead {
                    (widgets::post_button(context, url("retry"), "Retry", "primary"))
                    (widgets::confirm_button(context, url("correct"), "Correct", ""))
                }
                @if matches!(task.wait_reason(), Some(WaitReason::Delay | WaitReason::Retry | WaitReason::Sleep)) {
                    (widgets::post_button(context, url("run"), "Run now", "primary"))
                }
                @if task.finished_at().is_none() { (widgets::confirm_button(context, url("cancel"), "Cancel", "danger")) }
                @if state != State::Running && !context.shared.is_read_only {
                    a .button.danger href=(url("delete").with("back", Url::to("tasks").with("queue", task.queue()))) { "Delete…" }
                }
            }
        }
        @if let Some(reason) = why_not_running(context, &task)? { #status .banner { span { strong { "Not running: " } (reason) "." } } }
        @if context.broker.is_holder_dead(&task)? {
            #holder .banner.warning { "The worker that holds this task is dead. The attempt fails when its lease ends." }
        }
        #columns .columns {
            div {
                (contents("payload", "Payload", task.payload()))
                @if let Some(result) = task.result() { (contents("result", "Result", result)) }
                (super::steps::card(context, &task)?)
                (attempts(&task))
            }
            div {
                (widgets::card("details", "Details", "", details(&task)))
                @if task.headers().next().is_some() {
                    (widgets::card("headers", "Headers", "", html! { dl .facts { @for (name, value) in task.headers() { (widgets::fact(name, html! { code { (value) } })) } } }))
                }
            }
        }
    };
    let page = Page::new(format!("Task {id}"), Section::Tasks, body);
    let size = task.payload_size() + task.result().map_or(0, <[u8]>::len);
    Ok(if size > MAX_REFRESHED_BYTES { page.without_refresh() } else { page })
}

/// The payload or the result as a file, which no browser will display or run.
pub(in crate::web) fn download(context: &Context<'_>) -> Result<Response, Problem> {
    let task = task_info(context)?;
    let (part, bytes) = match context.params.get("part") {
        Some("result") => ("result", task.result().ok_or_else(|| Problem::not_found("The task has no result."))?),
        _ => ("payload", task.payload()),
    };
    let disposition = format!("attachment; filename=\"task-{}-{part}\"", task.id());
    Ok(Response::new(Status::Ok, "application/octet-stream", bytes).header("Content-Disposition", disposition))
}

pub(in crate::web) fn task_info(context: &Context<'_>) -> Result<TaskInfo, Problem> {
    let id: TaskId = context.params.require("id")?.trim().trim_start_matches('#').parse()?;
    context.broker.task(id)?.ok_or_else(|| {
        let detail = format!("Task {id} is done or was purged, or never existed. A task that is done is deleted, unless it was enqueued with a time to keep it.");
        Problem::new(Status::NotFound, "This task is done, or not stored", detail)
    })
}

fn why_not_running(context: &Context<'_>, task: &TaskInfo) -> Result<Option<Markup>, Problem> {
    let Some(reason) = task.wait_reason() else { return Ok(None) };
    let may_be_limited = matches!(reason, WaitReason::Limit | WaitReason::Backlog | WaitReason::NoWorker);
    let rule = if may_be_limited { context.broker.held_back(task.id())? } else { None };
    Ok(Some(html! {
        @match (reason, rule) {
            (_, Some(rule)) => { "it is held back by " (widgets::held_back(rule)) },
            (WaitReason::Group(id), _) => { "it waits for " (widgets::group_link(id)) " to finish" },
            (WaitReason::Key(id), _) => { "it is behind " (widgets::task_link(id)) ", which has the same key" },
            (WaitReason::Delay | WaitReason::Retry | WaitReason::Sleep, _) => {
                (reason.to_string())
                @if let Some(due) = task.due_at() { ". It is due " (widgets::time(due)) }
            },
            _ => (reason.to_string()),
        }
    }))
}

fn details(task: &TaskInfo) -> Markup {
    let same = |field: &str, value: &str| {
        html! { a href=(Url::to("tasks").with("queue", task.queue()).with(field, value)) { (value) } }
    };
    let progress = task.progress().map(|progress| html! { (format::number(progress.count())) " " (progress.note()) });
    let facts = [
        ("Queue", Some(widgets::queue_link(task.queue()))),
        ("Job", task.job_name().map(|job| same("job", job))),
        ("Tenant", task.tenant().map(|tenant| same("tenant", tenant))),
        ("Key", task.key().map(|key| same("key", key))),
        ("Member of", task.group().map(widgets::group_link)),
        ("Follows", task.after_group().map(widgets::group_link)),
        ("Dedup key", task.dedup_key().map(|key| same("dedup_key", key))),
        ("Priority", Some(html! { (task.priority()) })),
        ("Attempts", Some(html! { (task.attempt()) " of " (task.max_attempts()) })),
        ("Worker", task.worker().map(|worker| html! { a href=(Url::to("workers")) { (worker) } })),
        ("Progress", progress),
        ("Enqueued", Some(widgets::full_time(task.created_at()))),
        ("Due", task.due_at().filter(|_| task.state() != State::Running).map(widgets::full_time)),
        ("Started", task.started_at().map(widgets::full_time)),
        ("Lease ends", task.lease_until().map(widgets::full_time)),
        ("Expires", task.expires_at().map(widgets::full_time)),
        ("Finished", task.finished_at().map(widgets::full_time)),
    ];
    html! { dl .facts { @for (label, value) in facts { @if let Some(value) = value { (widgets::fact(label, value)) } } } }
}

fn attempts(task: &TaskInfo) -> Markup {
    // A cancel or an expiry sets the last error without being an attempt.
    let other_error =
        task.last_error().filter(|&error| task.attempts().last().is_none_or(|last| last.error() != error));
    let list = html! {
        @for attempt in task.attempts().iter().rev() {
            article .attempt id=(widgets::row_id((attempt.number(), attempt.ended_at()))) {
                p {
                    strong { "Attempt " (attempt.number()) }
                    span .note {
                        (format::utc(attempt.ended_at()))
                        @if let Some(time) = attempt.duration() { " · after " (format::duration(time)) }
                        @if let Some(worker) = attempt.worker() { " · on " (worker) }
                    }
                }
                (payload::text_block(attempt.error(), "failure"))
            }
        }
    };
    html! {
        @if let Some(error) = other_error { (widgets::card("last-error", "Last error", "", payload::text_block(error, ""))) }
        @if !task.attempts().is_empty() { (widgets::card("attempts", "Failed attempts", "the latest first", list)) }
    }
}

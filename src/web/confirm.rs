//! The pages that show what an action will change, and ask before it does.

use std::time::{Duration, Instant};

use maud::{Markup, html};

use super::bulk::Verb;
use super::context::Context;
use super::params::Url;
use super::problem::Problem;
use super::view::{Page, Section, widgets};
use super::{filter, format, pages, selection};
use crate::{BulkAction, BulkOperation};

/// How long one request counts. The page then shows its progress, and asks for more.
const COUNT_TIME: Duration = Duration::from_secs(1);

/// Each byte of a payload may take six in a form, and a request's body is limited to 64 KiB.
const MAX_EDITED_BYTES: usize = 10 << 10;

pub(super) fn matching(context: &Context<'_>, verb: Verb) -> Result<Page, Problem> {
    filter::refuse_unknown_fields(context.params)?;
    let (counts, target) = (&context.shared.counts, filter::url(verb.route(), context.params));
    let fresh = context.broker.bulk(verb.action(), &filter::parse(context.params)?).dry_run();
    let (mut found, start) = (counts.take(&target, context.params).unwrap_or(fresh), Instant::now());
    let mut has_more = found.step()?;
    while has_more && start.elapsed() < COUNT_TIME {
        has_more = found.step()?;
    }
    let (count, running) = (found.count(), found.left_running().to_vec());
    let consequence = match verb {
        Verb::Retry => "Dead tasks become ready again, with all their attempts.",
        Verb::RunNow => "Tasks that wait for a delay or a retry become ready now.",
        Verb::Cancel => "Waiting tasks will never run, and running ones are asked to stop. This cannot be undone.",
        Verb::Purge => "The tasks are deleted for good. Running tasks are left alone.",
    };
    let details = html! {
        p { (consequence) }
        dl .facts {
            @if context.params.get("queue").is_none() { (widgets::fact("Queue", html! { strong { "Every queue" } })) }
            @for (_, label, value) in filter::conditions(context.params) { (widgets::fact(label, value)) }
        }
        @if !running.is_empty() { p { "These are running, and will be left: " (format::ids(&running)) "." } }
        (refusals(&found))
    };
    if has_more {
        let next = with_ticket(context, target, found).with("back", &context.here);
        let progress = widgets::going_on(&format!("Found {} so far.", format::plural(count, "task")), next);
        return Ok(tell(context, "Counting…", html! { (details) (progress) }));
    } else if count == 0 {
        return Ok(tell(
            context,
            if found.skipped() > 0 { "No task can be retried" } else { "No tasks match" },
            details,
        ));
    }
    let details = html! {
        (details)
        @if verb.is_destructive() { (followers(found.followers_at_stake()?)) }
        p .note { "Only the tasks that were counted just now will be changed." }
    };
    let question = format!("{} {}", verb.label(), format::plural(count, "task"));
    let target = with_ticket(context, target, found);
    Ok(ask(context, &question, details, target, verb.is_destructive()))
}

fn refusals(found: &BulkOperation) -> Markup {
    html! {
        @if found.skipped() > 0 {
            p { (format::plural(found.skipped(), "task")) " may not be retried, and will stay dead:" }
            ul { @for refusal in found.refusals() { li { (refusal) } } }
        }
    }
}

fn followers(count: u64) -> Markup {
    html! {
        @if count == 0 { p { "No followers depend on these tasks." } }
        @else { p { "Their groups can then no longer succeed, which cancels " strong { (format::plural(count, "follower")) } "." } }
    }
}

pub(super) fn cancel_tasks(context: &Context<'_>) -> Result<Page, Problem> {
    selection(context, "cancel", "Cancel", "A waiting task will never run, and a running one is asked to stop.")
}

pub(super) fn delete_tasks(context: &Context<'_>) -> Result<Page, Problem> {
    selection(
        context,
        "delete",
        "Delete",
        "A task is deleted with its dedup key, errors and result, unless it is running.",
    )
}

fn selection(context: &Context<'_>, route: &'static str, label: &str, consequence: &str) -> Result<Page, Problem> {
    let ids = selection::task_ids(context.params)?;
    let details = html! {
        p { (consequence) " This cannot be undone." }
        p .ids { @for &id in &ids { (widgets::task_link(id)) " " } }
        (followers(context.broker.followers_at_stake(&ids)?))
    };
    // The versions go in the form's body, because 200 of them would be too long for a URL.
    let fields = html! {
        @for &id in &ids {
            input type="hidden" name="version" value=(selection::version(id, context.broker.task(id)?.as_ref()));
        }
    };
    let target = ids.iter().fold(Url::to(route), |url, id| url.and("id", id));
    let question = format!("{label} {}", format::plural(ids.len() as u64, "task"));
    Ok(ask(context, &question, html! { (details) (fields) }, target, true))
}

pub(super) fn correct(context: &Context<'_>) -> Result<Page, Problem> {
    let task = pages::task_info(context)?;
    // A text area would change any other payload, even if nothing were typed into it.
    let is_editable = |text: &&str| {
        text.len() <= MAX_EDITED_BYTES && text.chars().all(|c| !c.is_control() || matches!(c, '\n' | '\t'))
    };
    let target = Url::to("correct").with("id", task.id()).with("version", selection::version(task.id(), Some(&task)));
    let title = format!("Correct and retry task {}", task.id());
    let body = html! {
        form .card.dialog.correction method="post" action=(context.form_target(target)) {
            h1 { (title) }
            p { "It keeps its id, its options and its failed attempts. The old payload is not kept." }
            @match std::str::from_utf8(task.payload()).ok().filter(is_editable) {
                // HTML drops one line break straight after the tag.
                Some(text) => label { "Payload" textarea name="payload" rows="10" spellcheck="false" { "\n" (text) } },
                None => p .note { "Only plain text of up to 10 KiB can be edited here. Use " code { "pgwake retry --payload" } "." },
            }
            label { "Move to another queue" input name="to" placeholder=(task.queue()) spellcheck="false" autocapitalize="off"; }
            .buttons {
                button .primary name="csrf" value=(context.shared.secrets.form_token()) { "Retry" }
                a .button href=(context.here) { "Go back" }
            }
        }
    };
    Ok(Page::new(title, Section::Tasks, body).without_refresh())
}

pub(super) fn remove_schedule(context: &Context<'_>) -> Result<Page, Problem> {
    let name = context.params.require("name")?;
    let details = html! {
        p { strong { (name) } " stops ticking, and the tasks that it has enqueued stay. It comes back if a running process declares it." }
    };
    Ok(ask(context, "Remove 1 schedule", details, Url::to("remove-schedule").with("name", name), true))
}

pub(super) fn close_group(context: &Context<'_>) -> Result<Page, Problem> {
    let group = pages::group_info(context)?;
    let details = html! {
        p { "Its producer can add no more members. It has " (format::plural(group.unfinished(), "unfinished member"))
            " and " (format::plural(group.followers(), "follower")) "." }
        p {
            "Once every member has ended, the followers that were enqueued to run even if it fails are released. The others "
            @if group.failed() > group.dead() { "are cancelled, because a member was cancelled, expired or purged." }
            @else if group.dead() > 0 { "wait until its " (format::plural(group.dead(), "dead member")) " are retried and done." }
            @else { "are released if every member is done." }
        }
    };
    Ok(ask(
        context,
        &format!("Close group {}", group.id()),
        details,
        Url::to("close-group").with("id", group.id()),
        true,
    ))
}

pub(super) fn cancel_group(context: &Context<'_>) -> Result<Page, Problem> {
    let group = pages::group_info(context)?;
    let details = html! {
        p { "The group finishes without success. It has " (format::plural(group.followers(), "follower")) ". Followers are cancelled, "
            "except those that were enqueued to run even if it fails, which are released. This cannot be undone." }
    };
    let found = context.broker.group(group.id()).dry_run(BulkAction::Cancel)?;
    let question = format!("Cancel group {} and {}", group.id(), format::plural(found.count(), "task"));
    Ok(ask(
        context,
        &question,
        details,
        with_ticket(context, Url::to("cancel-group").with("id", group.id()), found),
        true,
    ))
}

pub(super) fn retry_group(context: &Context<'_>) -> Result<Page, Problem> {
    let id = pages::group_info(context)?.id();
    let found = context.broker.group(id).dry_run(BulkAction::Retry)?;
    let details = html! { p { "Dead members become ready again, with all their attempts." } (refusals(&found)) };
    if found.count() == 0 {
        return Ok(tell(context, "No task can be retried", details));
    }
    let question = format!("Retry {}", format::plural(found.count(), "member"));
    Ok(ask(context, &question, details, with_ticket(context, Url::to("retry-group").with("id", id), found), false))
}

/// Binds the action at `target` to the tasks that a dry run has counted.
fn with_ticket(context: &Context<'_>, target: Url, found: BulkOperation) -> Url {
    let ticket = context.shared.counts.issue(&target, found);
    target.with("ticket", ticket)
}

fn tell(context: &Context<'_>, title: &str, details: Markup) -> Page {
    let body = html! { .card.dialog { h1 { (title) } (details) a .button href=(context.here) { "Go back" } } };
    Page::new(title, Section::Tasks, body).without_refresh()
}

fn ask(context: &Context<'_>, question: &str, details: Markup, target: Url, is_destructive: bool) -> Page {
    let body = html! {
        form .card.dialog method="post" action=(context.form_target(target)) {
            h1 { (question) "?" }
            (details)
            .buttons {
                button class=(if is_destructive { "danger solid" } else { "primary" }) name="csrf" value=(context.shared.secrets.form_token()) { (question) }
                a .button href=(context.here) { "Go back" }
            }
        }
    };
    Page::new(format!("{question}?"), Section::None, body).without_refresh()
}

//! The pages that show what an action will change, and ask before it does.

use maud::{Markup, html};

use super::app::Context;
use super::bulk::{Operation, Verb};
use super::params::Url;
use super::problem::Problem;
use super::view::{Page, Section, format, widgets};
use super::{actions, filter, pages};

pub(super) fn matching(context: &Context<'_>, verb: Verb) -> Result<Page, Problem> {
    filter::refuse_unknown_fields(context.params)?;
    let target = filter::pin_times(filter::url(verb.route(), context.params))?;
    let (count, is_complete) = Operation::new(context.broker, verb, target.params())?.count_matches()?;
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
        @if !is_complete {
            p .note { "Counting stopped after 2 s, so there may be many more. The action covers them all, and you can stop it." }
        }
    };
    if count == 0 && is_complete {
        let body =
            html! { .card.dialog { h1 { "No tasks match" } (details) a .button href=(context.here) { "Go back" } } };
        return Ok(Page::new("No tasks match", Section::Tasks, body).without_refresh());
    }
    let at_least = if is_complete { "" } else { "at least " };
    let question = format!("{} {at_least}{}", verb.label(), format::plural(count, "task"));
    Ok(ask(context, &question, details, target, verb.is_destructive()))
}

pub(super) fn cancel_tasks(context: &Context<'_>) -> Result<Page, Problem> {
    let ids = actions::task_ids(context.params)?;
    let details = html! {
        p { "A waiting task will never run, and a running one is asked to stop. This cannot be undone." }
        p .ids { @for &id in &ids { (widgets::task_link(id)) " " } }
    };
    let target = ids.iter().fold(Url::to("cancel"), |url, id| url.and("id", id));
    Ok(ask(context, &format!("Cancel {}", format::plural(ids.len() as u64, "task")), details, target, true))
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
        p { "Its producer can add no more members. Once its " (format::plural(group.unfinished(), "unfinished member"))
            " have ended, " (format::plural(group.followers(), "follower")) " will be released." }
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
        p { "The group finishes without success. Its followers are released, except those that require success. This cannot be undone." }
    };
    let question = format!("Cancel group {} and {}", group.id(), format::plural(group.unfinished(), "task"));
    Ok(ask(context, &question, details, Url::to("cancel-group").with("id", group.id()), true))
}

fn ask(context: &Context<'_>, question: &str, details: Markup, target: Url, is_destructive: bool) -> Page {
    let body = html! {
        .card.dialog {
            h1 { (question) "?" }
            (details)
            .buttons {
                (widgets::post_button(context, target, question, if is_destructive { "danger solid" } else { "primary" }))
                a .button href=(context.here) { "Go back" }
            }
        }
    };
    Page::new(format!("{question}?"), Section::None, body).without_refresh()
}

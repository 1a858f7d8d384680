//! The steps on a task's page, and resolving the promise that it waits for.

use maud::{Markup, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{payload, widgets};
use crate::{StepInfo, StepKind, TaskInfo};

/// More would make the page slow. `pgwake show` lists them all.
const MAX_SHOWN: usize = 100;

pub(super) fn card(context: &Context<'_>, task: &TaskInfo) -> Result<Markup, Problem> {
    let steps = context.broker.steps(task.id())?;
    let shown = &steps[steps.len().saturating_sub(MAX_SHOWN)..];
    let aside = match shown.len() < steps.len() {
        true => format!("the last {MAX_SHOWN} of {}", format::number(steps.len() as u64)),
        false => String::new(),
    };
    let may_resolve = task.finished_at().is_none() && !context.shared.is_read_only;
    let list = html! {
        @for step in shown {
            article .attempt id=(widgets::row_id((step.name(), step.occurrence()))) {
                p {
                    strong { (step.name()) @if step.occurrence() > 0 { " #" (step.occurrence() + 1) } }
                    span .note { (state(step)) }
                }
                @if let Some(value) = step.value() { p { code { (payload::preview(value, step.value_size())) } } }
                @if let Some(promise) = step.promise().filter(|_| may_resolve && step.finished_at().is_none()) {
                    (resolve_form(context, promise))
                }
            }
        }
    };
    Ok(html! { @if !steps.is_empty() { (widgets::card("steps", "Steps", aside, list)) } })
}

fn state(step: &StepInfo) -> Markup {
    html! {
        @if let Some(end) = step.finished_at() {
            @if step.kind() == StepKind::Wait && step.value().is_none() { "timed out · " }
            (format::utc(end)) " · after " (format::duration(end.duration_since(step.started_at()).unwrap_or_default()))
        } @else {
            @match (step.promise(), step.kind()) {
                (Some(promise), _) => { "waits for " code { (promise) } },
                (None, StepKind::Sleep) => "sleeps",
                (None, _) => "waits for its child",
            }
            @if let Some(deadline) = step.deadline() { " until " (widgets::full_time(deadline)) }
        }
    }
}

fn resolve_form(context: &Context<'_>, promise: &str) -> Markup {
    let action = context.form_target(Url::to("resolve").with("promise", promise));
    html! {
        form .settings method="post" action=(action) autocomplete="off" {
            .fields {
                label { "Value" input name="value" placeholder="null"; }
                .buttons { button .primary name="csrf" value=(context.shared.secrets.form_token()) { "Resolve" } }
            }
        }
    }
}

pub(in crate::web) fn resolve(context: &Context<'_>) -> Result<String, Problem> {
    let promise = context.params.require("promise")?;
    let value = context.params.get("value").filter(|value| !value.is_empty()).unwrap_or("null");
    Ok(match context.broker.resolve(promise, value)? {
        true => format!("Resolved {promise}."),
        false => format!("Changed nothing, because {promise} has a value already."),
    })
}

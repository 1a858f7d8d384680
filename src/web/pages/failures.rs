//! Dead tasks, grouped by their errors.

use std::time::{Duration, Instant};

use maud::{Markup, html};

use crate::web::bulk::Verb;
use crate::web::context::Context;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, widgets};
use crate::web::{filter, format};
use crate::{FailureGroup, State};

/// The dead tasks that one step examines.
const STEP: usize = 1000;

/// How long one request takes further steps. The page then shows its progress, and asks for more.
const REQUEST_TIME: Duration = Duration::from_millis(25);

const MAX_GROUPS: usize = 100;

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let (params, filter, start) = (context.params, filter::parse(context.params)?, Instant::now());
    let earlier = context.shared.failures.take(&context.here, params);
    let is_long = earlier.is_some();
    let mut report = earlier.map_or_else(|| context.broker.failures(&filter, STEP, None), Ok)?;
    while let Some(next) = report.next_cursor().filter(|_| start.elapsed() < REQUEST_TIME) {
        report.extend(context.broker.failures(&filter, STEP, Some(next))?);
    }
    let (groups, goes_on) = (report.groups(), report.next_cursor().is_some());
    let tasks = format::plural(groups.iter().map(FailureGroup::count).sum(), "task");
    let title = format!(
        "{} in {tasks}{}",
        format::plural(groups.len() as u64, "distinct error"),
        if goes_on { " so far" } else { "" }
    );
    let retry_all = filter::url(Verb::Retry.route(), params).with("state", State::Dead);
    let retry_all = html! { @if !groups.is_empty() { (widgets::confirm_button(context, retry_all, "Retry all", "")) } };
    let table = html! {
        @if groups.is_empty() && goes_on {
            (widgets::empty("None so far", "Older dead tasks are still to be examined."))
        } @else if groups.is_empty() {
            (widgets::empty("No dead tasks here", "A task that runs out of attempts appears here, with others that had the same error."))
        } @else {
            table .failures {
                thead { tr {
                    th { "Error" } th .number { "Tasks" } th .number { "First" } th .number { "Latest" } th { span .hidden { "Actions" } }
                } }
                tbody { @for group in groups.iter().take(MAX_GROUPS) { (row(context, group)) } }
            }
            @if groups.len() > MAX_GROUPS { p .note.padded { "These are the " (MAX_GROUPS) " most frequent. Filter to see the others." } }
        }
    };
    let progress = format!("Examined the latest {} so far.", format::plural(report.examined(), "dead task"));
    let body = html! {
        #title .heading { h1 { "Failures" } }
        (filter::form("failures", params))
        (widgets::card("results", &title, retry_all, table))
        @if goes_on {
            @let ticket = context.shared.failures.issue(&context.here, report);
            .floating { (widgets::going_on(&progress, context.here.clone().with("ticket", ticket))) }
        }
    };
    // A refresh would start a long count again.
    let page = Page::new("Failures", Section::Failures, body);
    Ok(if goes_on || is_long { page.without_refresh() } else { page })
}

fn row(context: &Context<'_>, group: &FailureGroup) -> Markup {
    let url = |route| {
        filter::url(route, context.params)
            .with("queue", group.queue())
            .with("state", State::Dead)
            .with("pattern", group.pattern())
    };
    html! {
        tr id=(widgets::row_id((group.queue(), group.pattern()))) {
            td .wide {
                a .quiet href=(url("tasks")) { code .pattern { @if group.pattern().is_empty() { "(no error text)" } @else { (group.pattern()) } } }
                .note { (format::excerpt(group.example_error())) }
                .note {
                    (widgets::queue_link(group.queue()))
                    @if !group.jobs().is_empty() { " · " (group.jobs().join(", ")) }
                    " · latest " (widgets::task_link(group.example_id()))
                }
            }
            td .number data-label="Tasks" { strong { (format::number(group.count())) } }
            td .number data-label="First" { (widgets::time(group.first_at())) }
            td .number data-label="Latest" { (widgets::time(group.last_at())) }
            td .actions {
                (widgets::confirm_button(context, url(Verb::Retry.route()), "Retry", ""))
                (widgets::confirm_button(context, url(Verb::Purge.route()), "Purge", "danger"))
            }
        }
    }
}

//! Dead tasks, grouped by their errors.

use maud::{Markup, html};

use crate::web::app::Context;
use crate::web::bulk::Verb;
use crate::web::filter;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, format, widgets};
use crate::{FailureGroup, State};

/// The dead tasks that one page examines.
const WINDOW: usize = 2000;

const MAX_GROUPS: usize = 100;

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let params = context.params;
    let report = context.broker.failures(&filter::parse(params)?, WINDOW, params.parsed("after")?)?;
    let (groups, first_page) = (report.groups(), filter::url("failures", params));
    let is_partial = report.next_cursor().is_some() || params.get("after").is_some();
    let which = if params.get("after").is_some() { "" } else { "the latest " };
    let scope = html! { @if is_partial { "among " (which) (format::plural(report.examined(), "dead task")) } };
    let table = html! {
        @if groups.is_empty() {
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
    let body = html! {
        #title .heading { h1 { "Failures" } }
        (filter::form("failures", params))
        (widgets::card("results", &format::plural(groups.len() as u64, "distinct error"), scope, table))
        nav #pages .pages aria-label="Pages" {
            @if params.get("after").is_some() { a .button href=(first_page) { "Latest" } }
            @if let Some(next) = report.next_cursor() { a .button href=(first_page.clone().with("after", next)) rel="next" { "Older dead tasks" } }
        }
    };
    Ok(Page::new("Failures", Section::Failures, body))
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

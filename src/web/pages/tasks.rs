//! The tasks that a filter matches, a page at a time.

use maud::{Markup, html};

use crate::web::app::Context;
use crate::web::bulk::Verb;
use crate::web::filter;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, format, task_table, widgets};
use crate::{MAX_SEARCH_TASKS, State};

const PAGE_SIZE: usize = 50;

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let params = context.params;
    let (states, after) = (filter::states(params)?, params.parsed("after")?);
    let found = context.broker.search(&filter::parse(params)?.newest_first(), PAGE_SIZE, after)?;
    let first_page = filter::url("tasks", params);
    let next_page = found.next_cursor().map(|cursor| first_page.clone().with("after", cursor));
    let body = html! {
        #title .heading {
            h1 { "Tasks" }
            nav .segments aria-label="State" {
                a href=(first_page.clone().without("state")) aria-current=[states.is_empty().then_some("true")] { "all" }
                @for state in State::ALL {
                    a href=(first_page.clone().with("state", state)) aria-current=[states.contains(state).then_some("true")] { (state.as_str()) }
                }
            }
        }
        (filter::form("tasks", params))
        @if let Some(next) = next_page.as_ref().filter(|_| found.stopped_at_bound()) {
            #bound .banner {
                span { "The search stopped after examining " (format::plural(MAX_SEARCH_TASKS as u64, "task")) ". More may match." }
                .buttons {
                    @if states == [State::Running] { a .button href=(Url::to("workers")) { "Running longest" } }
                    a .button href=(next) { "Search further" }
                }
            }
        }
        section #results .card {
            header {
                h2 { (format::plural(found.tasks().len() as u64, "task")) @if next_page.is_some() || params.get("after").is_some() { " on this page" } }
                @if !found.tasks().is_empty() || next_page.is_some() { (bulk_buttons(context, &states)) }
            }
            (task_table::selectable(context, found.tasks()))
            @if found.tasks().is_empty() {
                (widgets::empty("No tasks here", "A task that is done is deleted, unless it was enqueued with a time to keep it."))
            }
        }
        nav #pages .pages aria-label="Pages" {
            @if params.get("after").is_some() { a .button href=(first_page) { "First page" } }
            @if let Some(next) = &next_page { a .button href=(next) rel="next" { "Next page" } }
        }
    };
    Ok(Page::new("Tasks", Section::Tasks, body))
}

fn bulk_buttons(context: &Context<'_>, states: &[State]) -> Markup {
    html! {
        .buttons {
            @for verb in Verb::ALL.into_iter().filter(|verb| verb.applies_to(states)) {
                @let class = if verb.is_destructive() { "danger" } else { "" };
                (widgets::confirm_button(context, filter::url(verb.route(), context.params), &format!("{} all", verb.label()), class))
            }
        }
    }
}

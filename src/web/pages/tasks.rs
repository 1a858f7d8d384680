//! The tasks that a filter matches, a page at a time.

use maud::{Markup, html};

use crate::State;
use crate::web::bulk::Verb;
use crate::web::context::{Context, Search};
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, task_table, widgets};
use crate::web::{filter, format};

const PAGE_SIZE: usize = 50;

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let params = context.params;
    let (states, first_page, searches) =
        (filter::states(params)?, filter::url("tasks", params), &context.shared.searches);
    let fresh = Search { tasks: Vec::new(), examined: 0, next: params.parsed("after")? };
    let Search { mut tasks, examined: earlier, next } = searches.take(&context.here, params).unwrap_or(fresh);
    let found = context.broker.search(&filter::parse(params)?.newest_first(), PAGE_SIZE - tasks.len(), next)?;
    tasks.extend_from_slice(found.tasks());
    let (examined, next, goes_on) = (earlier + found.examined(), found.next_cursor(), found.stopped_at_bound());
    let progress = goes_on.then(|| {
        let ticket = searches.issue(&context.here, Search { tasks: tasks.clone(), examined, next: next.clone() });
        let progress = format!("Examined {} so far. More may match.", format::plural(examined, "task"));
        widgets::going_on(&progress, context.here.clone().with("ticket", ticket))
    });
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
        section #results .card {
            header {
                h2 {
                    (format::plural(tasks.len() as u64, "task"))
                    @if goes_on { " so far" } @else if next.is_some() || params.get("after").is_some() { " on this page" }
                }
                @if !tasks.is_empty() || goes_on { (bulk_buttons(context, &states)) }
            }
            (task_table::selectable(context, &tasks))
            @if tasks.is_empty() && !goes_on {
                (widgets::empty("No tasks here", "A task that is done is deleted, unless it was enqueued with a time to keep it."))
            }
        }
        @if let Some(progress) = progress { .floating { (progress) } }
        (widgets::pager(context, first_page, "after", next.filter(|_| !goes_on)))
    };
    // A refresh would start a long search again.
    let page = Page::new("Tasks", Section::Tasks, body);
    Ok(if goes_on || earlier > 0 { page.without_refresh() } else { page })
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

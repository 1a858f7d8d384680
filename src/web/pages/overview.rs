//! The totals, the charts and every queue.

use std::cmp::Reverse;

use maud::{Markup, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, charts, widgets};
use crate::{QueueInfo, State, WorkerInfo};

/// Beyond this many rows, the search box and the sort order find the rest.
const MAX_ROWS: usize = 250;

/// A column's name in the URL, its heading, and the figure that it sorts by.
type Column = (&'static str, &'static str, fn(&QueueInfo) -> u64);

const COLUMNS: [Column; 6] = [
    ("ready", "Ready", |queue| queue.stats().backlog()),
    ("age", "Oldest", |queue| queue.stats().backlog_age().as_secs()),
    ("running", "Running", QueueInfo::running),
    ("rate", "Started/s", |queue| (queue.stats().dispatch_rate() * 100.0) as u64),
    ("scheduled", "Scheduled", QueueInfo::scheduled),
    ("dead", "Dead", QueueInfo::dead),
];

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let (queues, mut workers) = (context.broker.overview()?, context.broker.workers()?);
    workers.retain(WorkerInfo::is_alive);
    let search = html! {
        form action=(Url::to("")) role="search" autocomplete="off" {
            @for name in ["range", "sort"] {
                @if let Some(value) = context.params.get(name) { input type="hidden" name=(name) value=(value); }
            }
            input type="search" name="find" value=[context.params.get("find")] placeholder="Find a queue" aria-label="Find a queue" data-search;
        }
    };
    let body = html! {
        h1 .hidden { "Overview" }
        (tiles(&queues, &workers, &Url::to("tasks")))
        (charts::section(context, None)?)
        (widgets::card("queues", "Queues", search, table(context, &queues)))
        @if let Some(warning) = context.broker.bloat_warning()? {
            #bloat .banner.warning.floating role="alert" { "Vacuum is held up: " (warning) "." }
        }
    };
    Ok(Page::new("Overview", Section::Overview, body))
}

/// The totals of some queues and their live workers. `tasks` is the list of those queues' tasks.
pub(super) fn tiles(queues: &[QueueInfo], workers: &[WorkerInfo], tasks: &Url) -> Markup {
    let total = |read: fn(&QueueInfo) -> u64| queues.iter().map(read).sum::<u64>();
    let count = |read| widgets::count(total(read), queues.iter().all(QueueInfo::is_exact));
    let list = |state: State| tasks.clone().with("state", state);
    let oldest = queues.iter().map(|queue| queue.stats().backlog_age()).max().filter(|age| !age.is_zero());
    let oldest = oldest.map_or("nothing waits".into(), |age| format!("oldest {}", format::duration(age)));
    let rate = queues.iter().fold(0.0, |sum, queue| sum + queue.stats().dispatch_rate());
    let threads = |read: fn(&WorkerInfo) -> usize| workers.iter().map(read).sum::<usize>();
    let busy = match threads(WorkerInfo::threads) {
        0 => "none is running".into(),
        all => format!("{} of {all} threads busy", threads(WorkerInfo::busy_threads)),
    };
    let failures = Url::to("failures").with_params(tasks.params());
    html! {
        #tiles .tiles {
            (widgets::tile("Ready", count(|queue| queue.stats().backlog()), oldest, list(State::Ready), "ready"))
            (widgets::tile("Running", widgets::count(total(QueueInfo::running), true), format!("{} started/s", format::compact(rate)), list(State::Running), "running"))
            (widgets::tile("Scheduled", count(QueueInfo::scheduled), "delays and retries", list(State::Scheduled), "scheduled"))
            (widgets::tile("Dead", count(QueueInfo::dead), "grouped by error", failures, "dead"))
            (widgets::tile("Workers", widgets::count(workers.len() as u64, true), busy, Url::to("workers"), "done"))
        }
    }
}

fn table(context: &Context<'_>, queues: &[QueueInfo]) -> Markup {
    if queues.is_empty() {
        return widgets::empty(
            "No queues yet",
            html! { "A queue appears with its first task: " code { "pgwake enqueue emails hello" } },
        );
    }
    let wanted = context.params.get("find").unwrap_or_default().trim().to_lowercase();
    let mut rows = Vec::from_iter(queues.iter().filter(|queue| queue.name().to_lowercase().contains(&wanted)));
    if rows.is_empty() {
        return widgets::empty(
            "No queue has that in its name",
            html! { a href=(context.here.clone().without("find")) { "Show all queues" } },
        );
    }
    let sort = context.params.get("sort");
    if let Some((.., figure)) = COLUMNS.into_iter().find(|(name, ..)| Some(*name) == sort) {
        rows.sort_by_key(|queue| Reverse(figure(queue)));
    }
    html! {
        table {
            thead { tr {
                th { a href=(context.here.clone().without("sort")) { "Queue" } }
                @for (name, heading, _) in COLUMNS {
                    th .number aria-sort=[(Some(name) == sort).then_some("descending")] { a href=(context.here.clone().with("sort", name)) { (heading) } }
                }
                th { span .hidden { "Actions" } }
            } }
            tbody { @for queue in rows.iter().take(MAX_ROWS) { (row(context, queue)) } }
        }
        @if rows.len() > MAX_ROWS {
            p .note.padded { "These are " (MAX_ROWS) " of " (format::plural(rows.len() as u64, "queue")) ". Search or sort to see the others." }
        }
    }
}

fn row(context: &Context<'_>, queue: &QueueInfo) -> Markup {
    let (name, stats) = (queue.name(), queue.stats());
    let count = |label: &str, count: u64, state: State| {
        html! {
            td .number data-label=(label) {
                a .quiet.error[state == State::Dead] href=(Url::to("tasks").with("queue", name).with("state", state)) { (widgets::count(count, queue.is_exact() || state == State::Running)) }
            }
        }
    };
    html! {
        tr id=(widgets::row_id(name)) {
            td .wide {
                (widgets::queue_link(name))
                @if queue.is_paused() { " " (widgets::badge("warning", "paused")) }
                @if queue.is_on_hold() { " " (widgets::badge("warning", "on hold")) }
                @if queue.is_unserved() && !queue.is_paused() { " " (widgets::badge("dead", "no worker")) }
            }
            (count("Ready", stats.backlog(), State::Ready))
            td .number data-label="Oldest" { @if stats.backlog_age().is_zero() { (widgets::nothing()) } @else { (format::duration(stats.backlog_age())) } }
            (count("Running", queue.running(), State::Running))
            td .number data-label="Started/s" { span .zero[stats.dispatch_rate() == 0.0] { (format::compact(stats.dispatch_rate())) } }
            (count("Scheduled", queue.scheduled(), State::Scheduled))
            (count("Dead", queue.dead(), State::Dead))
            td .actions { (pause_button(context, name, None, queue.is_paused())) }
        }
    }
}

/// Pauses or resumes a queue, or one of its tenants.
pub(super) fn pause_button(context: &Context<'_>, queue: &str, tenant: Option<&str>, is_paused: bool) -> Markup {
    let (route, label) = if is_paused { ("resume", "Resume") } else { ("pause", "Pause") };
    widgets::post_button(context, Url::to(route).with("queue", queue).with_some("tenant", tenant), label, "")
}

//! The workers of all processes, and the tasks that they have held for longest.

use maud::{Markup, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, task_table, widgets};
use crate::{WakeMode, WorkerInfo};

const MAX_WORKERS: usize = 500;
const MAX_QUEUES: usize = 8;
const MAX_TASKS: usize = 20;

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let mut workers = context.broker.workers()?;
    workers.sort_by_key(|worker| !worker.is_alive());
    let alive = workers.iter().filter(|worker| worker.is_alive()).count();
    let table = html! {
        @if workers.is_empty() {
            (widgets::empty("No workers", html! { "A worker appears when it starts: " code { "pgwake work emails -- ./send" } }))
        } @else {
            table {
                thead { tr {
                    th { "Process" } th { "Queues" } th { "Busy threads" } th { "Woken by" } th .number { "Started" } th .number { "Last seen" }
                } }
                tbody { @for worker in workers.iter().take(MAX_WORKERS) { (row(worker)) } }
            }
            @if workers.len() > MAX_WORKERS { p .note.padded { "These are the first " (MAX_WORKERS) ". " code { "pgwake workers" } " lists them all." } }
        }
    };
    let running = context.broker.longest_running(None, MAX_TASKS)?;
    let body = html! {
        #title .heading { h1 { "Workers" } }
        (widgets::card("workers", &format::plural(alive as u64, "live worker"), "as of their last heartbeats", table))
        @if !running.is_empty() { (widgets::card("running", "Running longest", "", task_table::plain(&running))) }
    };
    Ok(Page::new("Workers", Section::Workers, body))
}

fn row(worker: &WorkerInfo) -> Markup {
    html! {
        tr id=(widgets::row_id((worker.name(), worker.started_at()))) {
            td .wide {
                strong { (worker.name()) }
                @if !worker.is_alive() { " " (widgets::badge("dead", "dead")) }
                .note { @if let Some(label) = worker.label() { (label) " · " } "pgwake " (worker.version()) }
            }
            td .wide {
                @for (index, queue) in worker.queues().iter().take(MAX_QUEUES).enumerate() { @if index > 0 { ", " } (widgets::queue_link(queue)) }
                @if worker.queues().len() > MAX_QUEUES { span .note { " and " (worker.queues().len() - MAX_QUEUES) " more" } }
            }
            td .nowrap data-label="Busy threads" {
                @if worker.is_alive() {
                    progress .running value=(worker.busy_threads()) max=(worker.threads()) aria-hidden="true" {}
                    (worker.busy_threads()) span .zero { " / " (worker.threads()) }
                } @else {
                    (widgets::nothing())
                }
            }
            td data-label="Woken by" { @if worker.wake_mode() == WakeMode::Listening { "notifications" } @else { (widgets::badge("warning", "polling")) } }
            td .number data-label="Started" { (widgets::time(worker.started_at())) }
            td .number data-label="Last seen" { (widgets::time(worker.seen_at())) }
        }
    }
}

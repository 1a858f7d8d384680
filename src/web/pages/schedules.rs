//! Stored schedules, and those that are declared in code.

use std::time::Duration;

use maud::{Markup, html};

use crate::ScheduleInfo;
use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, widgets};

const PAGE_SIZE: usize = 200;

/// A tick that is this late is not being taken by any process.
const OVERDUE_AFTER: Duration = Duration::from_secs(60);

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let schedules = context.broker.schedules()?;
    let skipped = context.params.parsed::<usize>("skip")?.unwrap_or(0).min(schedules.len());
    let table = html! {
        @if schedules.is_empty() {
            (widgets::empty("No schedules", html! { "Store one with " code { "pgwake schedule set nightly reports usage --every 1d" } }))
        } @else {
            table {
                thead { tr {
                    th { "Name" } th { "Rule" } th { "Queue" } th .number { "Last tick" } th .number { "Next tick" } th { span .hidden { "Actions" } }
                } }
                tbody { @for schedule in schedules.iter().skip(skipped).take(PAGE_SIZE) { (row(context, schedule)) } }
            }
        }
    };
    let body = html! {
        #title .heading { h1 { "Schedules" } }
        (widgets::card("schedules", &format::plural(schedules.len() as u64, "schedule"), "", table))
        (widgets::pager(context, Url::to("schedules"), "skip", Some(skipped + PAGE_SIZE).filter(|&next| next < schedules.len())))
    };
    Ok(Page::new("Schedules", Section::Schedules, body))
}

fn row(context: &Context<'_>, schedule: &ScheduleInfo) -> Markup {
    let url = |route| Url::to(route).with("name", schedule.name());
    let is_overdue = schedule.next_tick().is_some_and(|tick| tick.elapsed().is_ok_and(|late| late > OVERDUE_AFTER));
    let (toggle, label) =
        if schedule.is_paused() { ("resume-schedule", "Resume") } else { ("pause-schedule", "Pause") };
    html! {
        tr id=(widgets::row_id(schedule.name())) {
            td .wide {
                strong { (schedule.name()) }
                @if schedule.is_paused() { " " (widgets::badge("warning", "paused")) }
                @if is_overdue { " " (widgets::badge("dead", "overdue")) }
                .note {
                    @if schedule.is_stored() { "stored" } @else { "declared in code" }
                    @if let Some(id) = schedule.last_task() { " · last task " (widgets::task_link(id)) }
                    @if schedule.skipped() > 0 { " · skipped " (format::plural(schedule.skipped(), "tick")) }
                }
                @if let Some(error) = schedule.last_error() { .error { (format::excerpt(error)) } }
                @else if is_overdue {
                    .error { @if schedule.is_stored() { "No consumer of its queue is running, and only those take its ticks." } @else { "No running process declares it." } }
                }
            }
            td data-label="Rule" {
                @if let Some(cron) = schedule.cron() { code { (cron) } .note { (schedule.time_zone().unwrap_or_default()) } }
                @else if let Some(interval) = schedule.interval() { "every " (format::exact_duration(interval)) }
                @else { (widgets::nothing()) }
            }
            td data-label="Queue" { (schedule.queue().map_or_else(widgets::nothing, widgets::queue_link)) }
            td .number data-label="Last tick" { (schedule.last_tick().map_or_else(widgets::nothing, widgets::time)) }
            td .number data-label="Next tick" {
                @match schedule.next_tick() {
                    Some(tick) => { (widgets::time(tick)) .note { (format::in_zone(tick, schedule.time_zone().unwrap_or("UTC"))) } },
                    None => (widgets::nothing()),
                }
            }
            td .actions {
                @if schedule.is_stored() { (widgets::post_button(context, url("run-schedule"), "Run now", "")) }
                (widgets::post_button(context, url(toggle), label, ""))
                (widgets::confirm_button(context, url("remove-schedule"), "Remove", "danger"))
            }
        }
    }
}

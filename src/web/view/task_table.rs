//! A table of tasks, with the buttons that act on the selected ones.

use maud::{Markup, html};

use super::{payload, widgets};
use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::{State, TaskInfo};

/// The form is a GET, which leads to the confirmation of a cancel. The other buttons post it, and carry the form
/// token themselves, so that it never appears in a URL.
pub(in crate::web) fn selectable(context: &Context<'_>, tasks: &[TaskInfo]) -> Markup {
    if context.shared.is_read_only {
        return plain(tasks);
    }
    let token = context.shared.secrets.form_token();
    html! {
        // A browser would otherwise restore ticks by their position, onto other tasks.
        form #selection action=(Url::to("cancel")) autocomplete="off" {
            // Enter on a checkbox presses the form's first button. Outside a dialog, this one does nothing.
            input type="submit" formmethod="dialog" hidden;
            input type="hidden" name="back" value=(context.here);
            (table(tasks, true))
            .selected {
                strong #selected-count data-keep { "Selected" }
                button formmethod="post" formaction=(context.form_target(Url::to("retry"))) name="csrf" value=(token) { "Retry" }
                button formmethod="post" formaction=(context.form_target(Url::to("run"))) name="csrf" value=(token) { "Run now" }
                button .danger { "Cancel…" }
                button .danger formaction=(Url::to("delete")) { "Delete…" }
            }
        }
    }
}

pub fn plain(tasks: &[TaskInfo]) -> Markup {
    table(tasks, false)
}

fn table(tasks: &[TaskInfo], is_selectable: bool) -> Markup {
    html! {
        table .tasks {
            thead { tr {
                @if is_selectable { th .check { input #select-all type="checkbox" aria-label="Select all on this page"; label for="select-all" { "Select all" } } }
                th .task { "Task" } th .state { "State" } th .queue { "Queue" } th { "Details" }
                th .number.attempts { "Attempts" } th .number.when { "When" }
            } }
            tbody {
                @for task in tasks {
                    tr id={ "task-" (task.id().get()) } {
                        @if is_selectable {
                            td .check { input type="checkbox" name="id" value=(task.id().get()) autocomplete="off" aria-label={ "Select task " (task.id().get()) }; }
                        }
                        td .task { (widgets::task_link(task.id())) .note.clip { (task.job_name().unwrap_or_default()) } }
                        td .state { (widgets::state(task.state())) }
                        td .queue {
                            .clip { (widgets::queue_link(task.queue())) }
                            .note.clip { (Vec::from_iter(task.tenant().into_iter().chain(task.key())).join(" · ")) }
                        }
                        td .wide { (details(task)) }
                        td .number data-label="Attempts" { (task.attempt()) span .zero { " / " (task.max_attempts()) } }
                        td .number { (when(task)) }
                    }
                }
            }
        }
    }
}

fn details(task: &TaskInfo) -> Markup {
    html! {
        code .clip { (payload::preview(task.payload(), task.payload_size())) }
        @if task.state() == State::Running {
            .note.clip {
                "on " (task.worker().unwrap_or("an unnamed worker"))
                @if let Some(progress) = task.progress() { " · " (format::number(progress.count())) " " (format::excerpt(progress.note())) }
            }
        } @else if let Some(error) = task.last_error() {
            .error.clip { (format::excerpt(error)) }
        } @else if let Some(reason) = task.wait_reason() {
            .note.clip { (reason.to_string()) }
        }
    }
}

fn when(task: &TaskInfo) -> Markup {
    let (event, time) = match task.state() {
        State::Running => ("started", task.started_at()),
        State::Ready | State::Scheduled => ("due", task.due_at()),
        _ => ("ended", task.finished_at()),
    };
    let (event, time) = time.map_or(("added", task.created_at()), |time| (event, time));
    html! { span .note { (event) " " } (widgets::time(time)) }
}

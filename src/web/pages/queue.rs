//! One queue, with its jobs, limits and tenants.

use std::time::Duration;

use maud::{Markup, html};

use super::overview::{pause_button, tiles};
use super::tenant;
use crate::web::bulk::Verb;
use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, charts, widgets};
use crate::{Histogram, HoldCause, JobMetrics, Limits};

const DAY: Duration = Duration::from_secs(86_400);

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let queue = context.broker.queue(context.params.require("name")?)?;
    let (name, info, held_back) = (queue.name(), queue.overview()?, queue.held_back()?);
    let mut workers = context.broker.workers()?;
    let is_known = context.broker.knows_queue(name)?;
    workers.retain(|worker| worker.is_alive() && worker.queues().iter().any(|served| served == name));
    let tasks = Url::to("tasks").with("queue", name);
    let body = html! {
        #title .heading {
            div { p .note { "Queue" } h1 { (name) } }
            .buttons {
                a .button href=(tasks) { "Tasks" }
                (pause_button(context, name, None, info.is_paused()))
                (widgets::confirm_button(context, Url::to(Verb::Purge.route()).with("queue", name), "Purge", "danger"))
            }
        }
        @if !is_known {
            #status .banner.warning { "Nothing is known of this queue: no task, setting, worker or schedule has its name. Check the spelling." }
        } @else if info.is_paused() {
            #status .banner.warning { "This queue is paused. Tasks can be added, but none will start." }
        } @else if info.is_unserved() && !info.is_on_hold() {
            #status .banner.warning { "Tasks are waiting, and no worker is known to serve them. A worker takes either plain tasks or keyed messages." }
        } @else if let Some(rule) = held_back {
            #status .banner {
                span { "Ready tasks are held back by " (widgets::held_back(rule)) "." }
                @if rule.cause() == HoldCause::Hold && !rule.is_per_tenant() {
                    (widgets::post_button(context, Url::to("end-hold").with("queue", name), "End the hold", ""))
                }
            }
        } @else if info.is_on_hold() {
            #status .banner {
                span { "This queue is on hold." }
                (widgets::post_button(context, Url::to("end-hold").with("queue", name), "End the hold", ""))
            }
        } @else {
            // The line is always there, so that no button moves when a warning comes or goes.
            #status .banner.quiet { "No pause, hold or limit keeps ready tasks back." }
        }
        (tiles(std::slice::from_ref(&info), &workers, &tasks))
        (charts::section(context, Some(name))?)
        (widgets::card("jobs", "Jobs", "in the last 24 hours", jobs(&context.broker.metrics(Some(name), DAY)?, &tasks)))
        (widgets::card("limits", "Limits", "over all workers; empty means none", limits(context, name, queue.limits()?)))
        (tenant::list(context, &queue)?)
    };
    Ok(Page::new(name, Section::Overview, body))
}

fn jobs(jobs: &[JobMetrics], tasks: &Url) -> Markup {
    if jobs.is_empty() {
        return widgets::empty("Nothing has finished", "Counts and timings appear here when tasks end.");
    }
    let quantile = |label: &str, histogram: &Histogram, fraction: f64| {
        html! { td .number data-label=(label) { @match histogram.quantile(fraction) { Some(time) => span title="Estimated from a histogram" { "~" (format::duration(time)) }, None => (widgets::nothing()) } } }
    };
    html! {
        table {
            thead { tr {
                th { "Job" }
                @for heading in ["Done", "Failed", "Dead", "Expired", "Wait p50", "Wait p95", "Run p50", "Run p95"] { th .number { (heading) } }
            } }
            tbody {
                @for job in jobs {
                    @let counts = job.counts();
                    tr id=(widgets::row_id(("job", job.job_name()))) {
                        td .wide { @match job.job_name() {
                            Some(name) => a .name href=(tasks.clone().with("job", name)) { (name) },
                            None => span .note { "no job name" },
                        } }
                        @for (label, count) in [("Done", counts.done()), ("Failed", counts.failed()), ("Dead", counts.dead()), ("Expired", counts.expired())] {
                            td .number data-label=(label) { (widgets::count(count, true)) }
                        }
                        (quantile("Wait p50", job.wait_time(), 0.5)) (quantile("Wait p95", job.wait_time(), 0.95))
                        (quantile("Run p50", job.run_time(), 0.5)) (quantile("Run p95", job.run_time(), 0.95))
                    }
                }
            }
        }
    }
}

fn limits(context: &Context<'_>, queue: &str, limits: Limits) -> Markup {
    let fields = [
        ("concurrency", "Concurrency", "none", limits.max_concurrency().map(|count| count.to_string())),
        ("rate", "Rate, such as 20/1s", "none", limits.max_rate().map(|rate| rate.to_string())),
        (
            "tenant_concurrency",
            "Concurrency per tenant",
            "none",
            limits.max_tenant_concurrency().map(|count| count.to_string()),
        ),
        ("tenant_rate", "Rate per tenant", "none", limits.max_tenant_rate().map(|rate| rate.to_string())),
    ];
    widgets::settings_form(context, Url::to("set-limits").with("queue", queue), &fields)
}

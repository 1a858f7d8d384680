//! The runs of `pgwake run`, and the failed jobs of one of them.

use maud::{Markup, html};

use crate::runs::{JobResult, RunInfo};
use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, payload, widgets};

const MAX_RUNS: usize = 200;
const MAX_FAILURES: u16 = 10;

pub(super) fn list(context: &Context<'_>) -> Result<Page, Problem> {
    let runs = context.broker.runs()?;
    let content = html! {
        @if runs.is_empty() {
            (widgets::empty("No runs", html! {
                "A run is listed until it succeeds, or for good if it has a name: " code { "ls | pgwake run --name logs -- gzip" }
            }))
        } @else {
            (table(&runs[..runs.len().min(MAX_RUNS)]))
            @if runs.len() > MAX_RUNS { p .note.padded { "These are the latest " (MAX_RUNS) ". " code { "pgwake runs" } " lists them all." } }
        }
    };
    let body = html! {
        #title .heading { h1 { "Runs" } }
        (widgets::card("runs", &format::plural(runs.len() as u64, "run"), "the latest first", content))
    };
    Ok(Page::new("Runs", Section::Runs, body))
}

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let is_gone = || Problem::not_found("This run has succeeded or was forgotten, or it never existed.");
    let run = context.broker.run(context.params.require("name")?)?.ok_or_else(is_gone)?;
    let after = context.params.parsed("after")?;
    let mut failures = run.failures(after.unwrap_or(0), MAX_FAILURES + 1)?;
    let has_more = failures.len() > MAX_FAILURES.into();
    failures.truncate(MAX_FAILURES.into());
    let body = html! {
        #title .heading {
            div { p .note { "Run" } h1 { (run.short_name()) } }
            .buttons { a .button href=(Url::to("queue").with("name", &run.name)) { "Queue" } }
        }
        (widgets::card("progress", "Progress", "of its latest list", table(std::slice::from_ref(&run))))
        @for job in &failures { (failure(job)?) }
        (widgets::pager(context, Url::to("run").with("name", &run.name), "after", failures.last().filter(|_| has_more).map(JobResult::number)))
    };
    Ok(Page::new(run.short_name(), Section::Runs, body))
}

fn table(runs: &[RunInfo]) -> Markup {
    html! {
        table {
            thead { tr {
                th { "Run" } th { "Progress" }
                @for heading in ["Done", "Failed", "Total", "Rate", "Time left", "Active"] { th .number { (heading) } }
            } }
            tbody { @for run in runs { (row(run)) } }
        }
    }
}

fn row(run: &RunInfo) -> Markup {
    let class = match run.state() {
        "failed" => "dead",
        "stopped" => "warning",
        state => state,
    };
    let rate = |rate: f64| match rate < 1.0 {
        true => format!("{}/min", format::compact(rate * 60.0)),
        false => format!("{}/s", format::compact(rate)),
    };
    let optional = |text: Option<String>| text.map_or_else(widgets::nothing, |text| html! { (text) });
    html! {
        tr id=(widgets::row_id(&run.name)) {
            td .wide {
                a .name href=(Url::to("run").with("name", &run.name)) { (run.short_name()) } " " (widgets::badge(class, run.state()))
                @if let Some(command) = &run.command { .note { (format::excerpt(&String::from_utf8_lossy(command))) } }
            }
            td .nowrap data-label="Progress" { progress class=(if run.failed > 0 { "dead" } else { "done" }) value=(run.done + run.failed) max=(run.total.max(1)) aria-hidden="true" {} }
            td .number data-label="Done" { (widgets::count(run.done, true)) }
            td .number.error data-label="Failed" { (widgets::count(run.failed, true)) }
            td .number data-label="Total" { (widgets::count(run.total, true)) @if !run.is_list_whole { "+" } }
            td .number data-label="Rate" { (optional(run.rate.map(rate))) }
            td .number data-label="Time left" { (optional(run.time_left().map(format::duration))) }
            td .number data-label="Active" { @if run.processes > 0 { "now" } @else { (format::duration(run.idle_for)) " ago" } }
        }
    }
}

fn failure(job: &JobResult) -> Result<Markup, Problem> {
    let (mut end, is_cut) = (job.output_end()?, job.output().size_hint().0 > 1);
    // A character that the cut has split would make text look binary.
    for bytes in [&mut end.stdout, &mut end.stderr].into_iter().filter(|_| is_cut) {
        bytes.drain(..bytes.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count());
    }
    let body = html! {
        (payload::text_block(job.error().unwrap_or_default(), "error"))
        @for (name, bytes) in [("Standard output", &end.stdout), ("Standard error", &end.stderr)] {
            @if !bytes.is_empty() { p .note.padded { (name) } (payload::end(bytes)) }
        }
        @if is_cut { p .note.padded { "This is the end of its output. " code { "pgwake runs output" } " prints it all." } }
    };
    let input = payload::preview(job.input(), job.input().len());
    Ok(widgets::card(&format!("job-{}", job.number()), &format!("Job {} failed", job.number()), input, body))
}

//! The list of groups, and the page of one of them.

use maud::{Markup, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, task_table, widgets};
use crate::{GroupInfo, GroupState, TaskInfo};

const PAGE_SIZE: usize = 50;
const MAX_TASKS: usize = 20;
const MAX_FORMER_FOLLOWERS: usize = 200;

pub(super) fn list(context: &Context<'_>) -> Result<Page, Problem> {
    let (before, is_unfinished) = (context.params.parsed("before")?, context.params.get("show") == Some("unfinished"));
    let mut groups = match is_unfinished {
        true => context.broker.unfinished_groups(PAGE_SIZE + 1, before)?,
        false => context.broker.groups(PAGE_SIZE + 1, before)?,
    };
    let has_more = groups.len() > PAGE_SIZE;
    groups.truncate(PAGE_SIZE);
    let table = html! {
        @if groups.is_empty() {
            (widgets::empty("No groups", html! { "A group is a set of tasks that others can wait for: " code { "pgwake group open" } }))
        } @else {
            table {
                thead { tr {
                    th { "Group" } th { "Progress" }
                    @for heading in ["Unfinished", "Done", "Failed", "Waiting followers", "Opened"] { th .number { (heading) } }
                } }
                tbody { @for group in &groups { (row(group)) } }
            }
        }
    };
    let body = html! {
        #title .heading {
            h1 { "Groups" }
            nav .segments aria-label="State" {
                a href=(Url::to("groups")) aria-current=[(!is_unfinished).then_some("true")] { "all" }
                a href=(Url::to("groups").with("show", "unfinished")) aria-current=[is_unfinished.then_some("true")] { "unfinished" }
            }
        }
        (widgets::card("groups", &format::plural(groups.len() as u64, "group"), "the latest first", table))
        (widgets::pager(context, context.here.clone().without("before").without("seen"), "before", groups.last().filter(|_| has_more).map(GroupInfo::id)))
    };
    Ok(Page::new("Groups", Section::Groups, body))
}

fn row(group: &GroupInfo) -> Markup {
    html! {
        tr id={ "group-" (group.id().get()) } {
            td .wide { a .name href=(Url::to("group").with("id", group.id())) { (title(group)) } " " (state(group)) }
            td .wide.nowrap { (progress(group)) }
            @for (label, count) in [("Unfinished", group.unfinished()), ("Done", group.done()), ("Failed", group.failed()), ("Waiting followers", group.followers())] {
                td .number.error[label == "Failed"] data-label=(label) { (widgets::count(count, true)) }
            }
            td .number data-label="Opened" { (widgets::time(group.created_at())) }
        }
    }
}

pub(in crate::web) fn group_info(context: &Context<'_>) -> Result<GroupInfo, Problem> {
    let group = context.broker.group(context.params.require_parsed("id")?);
    group.info()?.ok_or_else(|| Problem::not_found(format!("Group {} was cleaned up, or never existed.", group.id())))
}

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let info = group_info(context)?;
    let group = context.broker.group(info.id());
    let url = |route| Url::to(route).with("id", info.id());
    let mut failures = group.failures(PAGE_SIZE + 1, context.params.parsed("after")?)?;
    let has_more = failures.len() > PAGE_SIZE;
    failures.truncate(PAGE_SIZE);
    let former = group.former_followers(MAX_FORMER_FOLLOWERS, None)?;
    let tasks = |id: &str, title: &str, tasks: Vec<TaskInfo>| {
        let note = html! { @if tasks.len() == MAX_TASKS { "the first " (MAX_TASKS) } };
        html! { @if !tasks.is_empty() { (widgets::card(id, title, note, task_table::plain(&tasks))) } }
    };
    let body = html! {
        #title .heading {
            div { p .note { "Group " (info.id().get()) } h1 { (title(&info)) " " (state(&info)) } }
            .buttons {
                a .button href=(Url::to("tasks").with("group", info.id())) { "Tasks" }
                @if info.dead() > 0 { (widgets::confirm_button(context, url("retry-group"), &format!("Retry {} dead", format::number(info.dead())), "")) }
                @if info.state() == GroupState::Open { (widgets::confirm_button(context, url("close-group"), "Close", "")) }
                @if info.state() != GroupState::Finished || !(info.has_succeeded() || info.is_cancelled()) { (widgets::confirm_button(context, url("cancel-group"), "Cancel", "danger")) }
            }
        }
        (widgets::card("details", &format::plural(info.members(), "member"), progress(&info), details(&info)))
        @if !failures.is_empty() { (widgets::card("failed", "Failed members", "", task_table::plain(&failures))) }
        (widgets::pager(context, url("group"), "after", failures.last().filter(|_| has_more).map(TaskInfo::id)))
        (tasks("unfinished", "Unfinished members", group.unfinished(MAX_TASKS, None)?))
        (tasks("followers", "Waiting followers", group.followers(MAX_TASKS, None)?))
        @if !former.is_empty() {
            @let note = html! { @if former.len() == MAX_FORMER_FOLLOWERS { "the first " (MAX_FORMER_FOLLOWERS) } };
            (widgets::card("former", "Released or cancelled followers", note, html! { p .padded { @for &id in &former { (widgets::task_link(id)) " " } } }))
        }
    };
    Ok(Page::new(title(&info), Section::Groups, body))
}

fn details(group: &GroupInfo) -> Markup {
    let counts = [
        ("Unfinished", group.unfinished()),
        ("Done", group.done()),
        ("Dead", group.dead()),
        ("Cancelled", group.cancelled()),
        ("Expired", group.expired()),
        ("Purged", group.purged()),
        ("Waiting followers", group.followers()),
    ];
    let times =
        [("Opened", Some(group.created_at())), ("Closed", group.closed_at()), ("Finished", group.finished_at())];
    html! {
        dl .facts.across {
            @for (label, count) in counts { (widgets::fact(label, widgets::count(count, true))) }
            @for (label, time) in times { (widgets::fact(label, time.map_or_else(widgets::nothing, widgets::time))) }
        }
    }
}

fn title(group: &GroupInfo) -> String {
    group.name().map_or_else(|| format!("Group {}", group.id()), String::from)
}

fn state(group: &GroupInfo) -> Markup {
    match group.state() {
        _ if group.is_cancelled() => widgets::badge("cancelled", "cancelled"),
        GroupState::Finished if group.has_succeeded() => widgets::badge("done", "succeeded"),
        GroupState::Finished => widgets::badge("dead", "finished with failures"),
        GroupState::Closed => widgets::badge("running", "closed"),
        GroupState::Open => widgets::badge("ready", "open"),
    }
}

fn progress(group: &GroupInfo) -> Markup {
    let ended = group.done() + group.failed();
    html! {
        progress class=(if group.failed() > 0 || group.is_cancelled() { "dead" } else { "done" }) value=(ended) max=(group.members().max(1)) aria-hidden="true" {}
        span .note { (format::number(ended)) " of " (format::number(group.members())) }
    }
}

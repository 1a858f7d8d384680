//! A queue's list of tenants, and the page of one of them.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::overview::pause_button;
use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::web::problem::Problem;
use crate::web::view::{Page, Section, widgets};
use crate::{Queue, TenantLoad, TenantSettings};

const MAX_BUSIEST: usize = 25;
const MAX_CONFIGURED: usize = 100;

/// The busiest tenants, and those that have settings of their own.
pub(super) fn list(context: &Context<'_>, queue: &Queue) -> Result<Markup, Problem> {
    let busiest = queue.busiest_tenants(MAX_BUSIEST)?;
    let configured = queue.configured_tenants(MAX_CONFIGURED, None)?;
    let is_cut = configured.len() == MAX_CONFIGURED;
    // The rows go by name, so that a button does not move while someone reaches for it.
    let mut rows = BTreeMap::<&str, (Option<&TenantLoad>, Option<TenantSettings>)>::new();
    configured.iter().for_each(|settings| rows.entry(settings.name()).or_default().1 = Some(settings.clone()));
    for load in busiest.iter().filter(|load| !load.name().is_empty()) {
        let row = rows.entry(load.name()).or_default();
        row.0 = Some(load);
        if is_cut && row.1.is_none() {
            row.1 = Some(queue.tenant_settings(load.name())?);
        }
    }
    let open = html! {
        form action=(Url::to("tenant")) {
            input type="hidden" name="queue" value=(queue.name());
            input name="name" placeholder="Open a tenant" aria-label="Open a tenant by its name" required data-search;
        }
    };
    let body = html! {
        @if rows.is_empty() {
            (widgets::empty("No tenants", "Tenants with waiting tasks or their own limits appear here."))
        } @else {
            table {
                thead { tr {
                    th { "Tenant" }
                    @for heading in ["Ready", "Running", "Weight", "Concurrency", "Rate"] { th .number { (heading) } }
                    th { span .hidden { "Actions" } }
                } }
                tbody { @for (name, (load, settings)) in &rows { (row(context, queue.name(), name, *load, settings.as_ref())) } }
            }
            @if is_cut || busiest.len() == MAX_BUSIEST {
                p .note.padded { "These are the " (MAX_BUSIEST) " busiest tenants, and the first " (MAX_CONFIGURED) " that have settings." }
            }
        }
    };
    Ok(widgets::card("tenants", "Tenants", open, body))
}

fn row(
    context: &Context<'_>,
    queue: &str,
    name: &str,
    load: Option<&TenantLoad>,
    settings: Option<&TenantSettings>,
) -> Markup {
    let limits = settings.map(TenantSettings::limits).unwrap_or_default();
    let is_paused = settings.is_some_and(TenantSettings::is_paused);
    let cell = |label: &str, text: Option<String>| {
        html! { td .number data-label=(label) { @match text { Some(text) => (text), None => (widgets::nothing()) } } }
    };
    html! {
        tr id=(widgets::row_id(("tenant", name))) {
            td .wide {
                a .name href=(Url::to("tenant").with("queue", queue).with("name", name)) { (name) } " "
                @if is_paused { (widgets::badge("warning", "paused")) }
                @else if settings.is_some_and(|settings| settings.held_for().is_some()) { (widgets::badge("warning", "on hold")) }
                @else if let Some(rule) = load.and_then(TenantLoad::held_back) { span .note { "held back by " (widgets::held_back(rule)) } }
            }
            td .number data-label="Ready" { (load.map_or_else(widgets::nothing, |load| widgets::count(load.backlog(), load.is_exact()))) }
            (cell("Running", load.map(|load| format::number(load.running()))))
            (cell("Weight", Some(limits.starts_per_turn().to_string())))
            (cell("Concurrency", limits.max_concurrency().map(|count| count.to_string())))
            (cell("Rate", limits.max_rate().map(|rate| rate.to_string())))
            td .actions { (pause_button(context, queue, Some(name), is_paused)) }
        }
    }
}

pub(super) fn page(context: &Context<'_>) -> Result<Page, Problem> {
    let queue = context.broker.queue(context.params.require("queue")?)?;
    let settings = queue.tenant_settings(context.params.require("name")?)?;
    let (name, limits) = (settings.name(), settings.limits());
    let url = |route| Url::to(route).with("queue", queue.name()).with("tenant", name);
    let fields = [
        (
            "weight",
            "Weight",
            "1",
            Some(limits.starts_per_turn()).filter(|&weight| weight != 1).map(|weight| weight.to_string()),
        ),
        ("concurrency", "Concurrency", "as the queue says", limits.max_concurrency().map(|count| count.to_string())),
        ("rate", "Rate, such as 20/1s", "as the queue says", limits.max_rate().map(|rate| rate.to_string())),
    ];
    let form = widgets::settings_form(context, url("set-tenant-limits"), &fields);
    let body = html! {
        #title .heading {
            div { p .note { "Tenant of " (widgets::queue_link(queue.name())) } h1 { (name) } }
            .buttons {
                a .button href=(url("tasks")) { "Tasks" }
                (pause_button(context, queue.name(), Some(name), settings.is_paused() || settings.held_for().is_some()))
            }
        }
        @if settings.is_paused() {
            #status .banner.warning { "This tenant is paused. Tasks can be added, but none will start." }
        } @else if let Some(time) = settings.held_for() {
            #status .banner.warning { "This tenant is on hold for " (format::duration(time)) "." }
        } @else {
            #status .banner.quiet { "This tenant is neither paused nor on hold." }
        }
        (widgets::card("limits", "Limits", "in place of the queue's limits per tenant", form))
    };
    Ok(Page::new(name, Section::Overview, body))
}

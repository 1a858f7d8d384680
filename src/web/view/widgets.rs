//! Small components.

use std::fmt::Display;
use std::time::SystemTime;

use maud::{Markup, Render, html};

use crate::web::context::Context;
use crate::web::format;
use crate::web::params::Url;
use crate::{GroupId, HeldBack, State, TaskId};

/// A button that makes a change and comes back to this page. It is left out when the dashboard is read-only.
///
/// Names travel in the URL and not in hidden inputs, because a browser rewrites the line ends in those.
pub(in crate::web) fn post_button(context: &Context<'_>, action: Url, label: &str, class: &str) -> Markup {
    html! {
        @if !context.shared.is_read_only {
            form .action method="post" action=(context.form_target(action)) {
                button class=(class) name="csrf" value=(context.shared.secrets.form_token()) { (label) }
            }
        }
    }
}

/// A button that leads to an action's confirmation. It is left out when the dashboard is read-only.
pub(in crate::web) fn confirm_button(context: &Context<'_>, action: Url, label: &str, class: &str) -> Markup {
    html! {
        @if !context.shared.is_read_only {
            a class={ "button " (class) } href=(action.with("back", &context.here)) { (label) "…" }
        }
    }
}

/// A form of settings. Each field is a name, a label, an example and the current value.
pub(in crate::web) fn settings_form(
    context: &Context<'_>,
    action: Url,
    fields: &[(&str, &str, &str, Option<String>)],
) -> Markup {
    html! {
        form #settings .settings method="post" action=(context.form_target(action)) autocomplete="off" {
            .fields {
                @for (name, label, hint, value) in fields {
                    label { (label) input name=(name) value=[value.as_deref()] placeholder=(hint) disabled[context.shared.is_read_only]; }
                    input type="hidden" name={ "was_" (name) } value=(value.as_deref().unwrap_or_default());
                }
                @if !context.shared.is_read_only {
                    .buttons { button .primary name="csrf" value=(context.shared.secrets.form_token()) { "Save" } }
                }
            }
        }
    }
}

/// The progress of something that takes many requests. The script follows the link by itself, until Stop is pressed.
pub(in crate::web) fn going_on(progress: &str, next: Url) -> Markup {
    html! {
        #progress .banner role="status" {
            span { (progress) }
            .buttons { button #stop type="button" { "Stop" } a #go-on .button href=(next) { "Go on" } }
        }
    }
}

/// The links around a page of a list whose position is in the field `field`. `first` is the first page.
///
/// A position leads only forwards, so the URL carries those of the pages before it, in the field `seen`.
pub(in crate::web) fn pager(context: &Context<'_>, first: Url, field: &str, next: Option<impl Display>) -> Markup {
    const MAX_SEEN: usize = 20;
    let (current, seen) = (context.params.get(field), Vec::from_iter(context.params.all("seen")));
    let link = |position: Option<String>, seen: &[&str]| {
        let kept = seen.iter().skip(seen.len().saturating_sub(MAX_SEEN));
        kept.fold(first.clone().with_some(field, position), |url, earlier| url.and("seen", earlier))
    };
    html! {
        nav #pages .pages aria-label="Pages" {
            @if current.is_some() { a .button href=(first) { "First page" } }
            @if let Some((&previous, earlier)) = seen.split_last() {
                a .button href=(link((!previous.is_empty()).then(|| previous.into()), earlier)) rel="prev" { "Previous page" }
            }
            @if let Some(next) = next {
                a .button href=(link(Some(next.to_string()), &[&seen[..], &[current.unwrap_or_default()]].concat())) rel="next" { "Next page" }
            }
        }
    }
}

/// A card with a heading. Its id keeps it in place when a refresh adds or removes its neighbours.
pub fn card(id: &str, title: &str, aside: impl Render, body: Markup) -> Markup {
    html! { section .card id=(id) { header { h2 { (title) } .aside { (aside) } } (body) } }
}

pub fn empty(title: &str, advice: impl Render) -> Markup {
    html! { .empty { strong { (title) } p { (advice) } } }
}

/// A headline figure, which links to what it counts.
pub(in crate::web) fn tile(label: &str, value: impl Render, note: impl Render, target: Url, class: &str) -> Markup {
    html! { a class={ "tile " (class) } href=(target) { span .label { (label) } span .value { (value) } span .note { (note) } } }
}

pub fn fact(label: &str, value: impl Render) -> Markup {
    html! { div { dt { (label) } dd { (value) } } }
}

pub fn badge(class: &str, text: impl Render) -> Markup {
    html! { span class={ "badge " (class) } { (text) } }
}

pub fn state(state: State) -> Markup {
    badge(state.as_str(), state.as_str())
}

/// A count, with zero played down. Estimates are marked, and rounded so that they do not look exact.
pub fn count(count: u64, is_exact: bool) -> Markup {
    html! {
        @if count == 0 {
            span .zero { "0" }
        } @else if is_exact {
            (format::number(count))
        } @else {
            span title="Estimated from a sample" { "~" (format::compact(count as f64)) }
        }
    }
}

pub fn nothing() -> Markup {
    html! { span .zero { "–" } }
}

pub fn time(time: SystemTime) -> Markup {
    html! { span .time title=(format::utc(time)) { (format::relative(time)) } }
}

pub fn full_time(time: SystemTime) -> Markup {
    html! { (format::utc(time)) " " span .note.time { (format::relative(time)) } }
}

pub fn held_back(rule: HeldBack) -> String {
    match rule.remaining() {
        Some(left) => format!("{rule}, for {}", format::duration(left)),
        None => rule.to_string(),
    }
}

pub fn task_link(id: TaskId) -> Markup {
    html! { a .id href=(Url::to("task").with("id", id)) { "#" (id.get()) } }
}

pub fn queue_link(name: &str) -> Markup {
    html! { a .name href=(Url::to("queue").with("name", name)) { (name) } }
}

pub fn group_link(id: GroupId) -> Markup {
    html! { a href=(Url::to("group").with("id", id)) { "group " (id.get()) } }
}

/// An element's id that is made from any text, so that a refresh can find a row again.
pub fn row_id(name: impl std::hash::Hash) -> String {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    format!("row-{:x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(name))
}

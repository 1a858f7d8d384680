//! A task filter as URLs and forms carry it.

use std::time::SystemTime;

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use maud::{Markup, html};

use super::params::{Params, Url};
use super::problem::Problem;
use crate::{Filter, State};

/// Each field's name, and how a sentence names it.
const FIELDS: [(&str, &str); 13] = [
    ("queue", "Queue"),
    ("state", "State"),
    ("job", "Job"),
    ("tenant", "Tenant"),
    ("key", "Key"),
    ("group", "Group"),
    ("payload", "Payload contains"),
    ("header", "Header"),
    ("dedup_key", "Dedup key"),
    ("error", "Error contains"),
    ("pattern", "Error pattern"),
    ("since", "Since"),
    ("until", "Until"),
];

/// The conditions that are set, with their labels. Only a pattern may be empty: it is that of an empty error.
pub(super) fn conditions(params: &Params) -> impl Iterator<Item = (&'static str, &'static str, &str)> {
    let values =
        FIELDS.into_iter().flat_map(move |(name, label)| params.all(name).map(move |value| (name, label, value)));
    values.filter(|(name, _, value)| *name == "pattern" || !value.is_empty())
}

/// A link to `route` with the same filter.
pub(super) fn url(route: &'static str, params: &Params) -> Url {
    conditions(params).fold(Url::to(route), |url, (name, _, value)| url.and(name, value))
}

pub(super) fn states(params: &Params) -> Result<Vec<State>, Problem> {
    Ok(params.all("state").filter(|state| !state.is_empty()).map(str::parse::<State>).collect::<Result<_, _>>()?)
}

pub(super) fn parse(params: &Params) -> Result<Filter, Problem> {
    conditions(params).try_fold(Filter::new(), |filter, (name, _, value)| {
        Ok(match name {
            "queue" => filter.queue(value),
            "state" => filter.state(value.parse()?),
            "job" => filter.job_name(value),
            "tenant" => filter.tenant(value),
            "key" => filter.key(value),
            "group" => filter.group(value.parse()?),
            "payload" => filter.payload_contains(value),
            "header" => {
                let misspelt = || Problem::bad_request("write a header as a name and a value, such as order=4711");
                let (name, value) = value.split_once('=').ok_or_else(misspelt)?;
                filter.header(name, value)
            }
            "dedup_key" => filter.dedup_key(value),
            "error" => filter.error_contains(value),
            "pattern" => filter.error_pattern(value),
            "since" => filter.since(parse_time(value)?),
            _ => filter.until(parse_time(value)?),
        })
    })
}

/// Refuses a misspelt field, because ignoring it would apply an action to more tasks than were meant.
pub(super) fn refuse_unknown_fields(params: &Params) -> Result<(), Problem> {
    let is_known = |name: &str| {
        matches!(name, "back" | "csrf" | "once" | "ticket") || FIELDS.iter().any(|(field, _)| *field == name)
    };
    match params.iter().find(|(name, _)| !is_known(name)) {
        Some((name, _)) => Err(Problem::bad_request(format!("{name:?} is not a field of a filter"))),
        None => Ok(()),
    }
}

/// Reads a duration as that long ago, and a time with no offset as UTC.
fn parse_time(text: &str) -> Result<SystemTime, Problem> {
    let text = text.trim();
    // A bare number could be a year as well as seconds.
    let span = crate::parse::duration(text.trim_end_matches("ago")).ok().filter(|_| text.parse::<f64>().is_err());
    let ago = || SystemTime::now().checked_sub(span?);
    let in_utc = || {
        let civil: civil::DateTime = text.trim_end_matches("UTC").trim_end().parse().ok()?;
        TimeZone::UTC.to_ambiguous_timestamp(civil).unambiguous().ok()
    };
    let absolute = || SystemTime::try_from(text.parse::<Timestamp>().ok().or_else(in_utc)?).ok();
    absolute().or_else(ago).ok_or_else(|| {
        Problem::bad_request(format!("{text:?} is not a time; write one such as 2h (ago) or 2031-05-17 09:00 (UTC)"))
    })
}

/// The form that edits the filter of the page at `route`.
pub(super) fn form(route: &'static str, params: &Params) -> Markup {
    let input = |name: &str, label: &str, hint: &str| {
        html! {
            label { (label) input name=(name) value=[params.get(name)] placeholder=(hint) spellcheck="false" autocapitalize="off" data-search[name == "queue"]; }
        }
    };
    let has_more = ["tenant", "key", "group", "header", "dedup_key", "since", "until"]
        .iter()
        .any(|name| params.get(name).is_some());
    html! {
        form #filter .filter action=(Url::to(route)) role="search" autocomplete="off" {
            @for (name, _, value) in conditions(params).filter(|(name, ..)| matches!(*name, "state" | "pattern")) {
                input type="hidden" name=(name) value=(value);
            }
            .fields {
                (input("queue", "Queue", "any")) (input("job", "Job", "any")) (input("payload", "Payload contains", "exact text")) (input("error", "Error contains", "any text"))
                .buttons {
                    button .primary { "Filter" }
                    @if conditions(params).any(|(name, ..)| name != "state") {
                        a .button href=(Url::to(route).with_some("state", params.get("state"))) { "Clear" }
                    }
                }
            }
            details open[has_more] {
                summary { "More filters" }
                .fields {
                    (input("tenant", "Tenant", "any")) (input("key", "Key", "any")) (input("group", "Group", "id"))
                    (input("header", "Header", "name=value")) (input("dedup_key", "Dedup key", "any"))
                    (input("since", "Since", "2h, or a UTC time")) (input("until", "Until", "2031-05-17 09:00"))
                }
            }
            @if let Some(pattern) = params.all("pattern").next() {
                p .pattern { "Error pattern " code { (pattern) } " " a href=(url(route, params).without("pattern")) { "Remove" } }
            }
        }
    }
}

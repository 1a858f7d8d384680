//! Saving the forms of limits. Only what the user changed is saved, and only if nobody else has changed it since the form
//! was shown.

use std::time::Duration;

use super::context::Context;
use super::params::Params;
use super::problem::Problem;
use super::status::Status;
use crate::{Limits, Rate, TenantLimits, parse};

pub(super) fn save_for_queue(context: &Context<'_>) -> Result<String, Problem> {
    let (params, queue) = (context.params, context.queue()?);
    let (old, mut new) = (queue.limits()?, Limits::new());
    new = count(params, "concurrency", old.max_concurrency())?.map_or(new, |count| new.concurrency(count));
    new = rate(params, "rate", old.max_rate())?.map_or(new, |(count, period)| new.rate(count, period));
    new = count(params, "tenant_concurrency", old.max_tenant_concurrency())?
        .map_or(new, |count| new.tenant_concurrency(count));
    new = rate(params, "tenant_rate", old.max_tenant_rate())?
        .map_or(new, |(count, period)| new.tenant_rate(count, period));
    queue.swap_limits(old, new)?;
    Ok("Saved the limits.".into())
}

pub(super) fn save_for_tenant(context: &Context<'_>) -> Result<String, Problem> {
    let (params, queue, tenant) = (context.params, context.queue()?, context.params.require("tenant")?);
    let (old, mut new) = (queue.tenant_settings(tenant)?.limits(), TenantLimits::new());
    let weight = Some(old.starts_per_turn()).filter(|&weight| weight != 1);
    new = count(params, "weight", weight)?.map_or(new, |weight| new.weight(weight));
    new = count(params, "concurrency", old.max_concurrency())?.map_or(new, |count| new.concurrency(count));
    new = rate(params, "rate", old.max_rate())?.map_or(new, |(count, period)| new.rate(count, period));
    queue.swap_tenant_limits(tenant, old, new)?;
    Ok("Saved the tenant's limits.".into())
}

fn count(params: &Params, name: &str, stored: Option<u32>) -> Result<Option<u32>, Problem> {
    field(params, name, stored.map(|count| (count, count.to_string())), parse::count)
}

fn rate(params: &Params, name: &str, stored: Option<Rate>) -> Result<Option<(u32, Duration)>, Problem> {
    field(params, name, stored.map(|rate| ((rate.count(), rate.period()), rate.to_string())), parse::rate)
}

/// A setting's new value. `stored` is its value and its text, and the form sends the text that it showed as `was_NAME`.
/// An empty field removes the setting.
fn field<T: PartialEq>(
    params: &Params,
    name: &str,
    stored: Option<(T, String)>,
    parse: fn(&str) -> crate::Result<T>,
) -> Result<Option<T>, Problem> {
    let (stored, text) = stored.unzip();
    let (given, shown) = (params.all(name).next().map(str::trim), params.all(&format!("was_{name}")).next());
    let new = match given.filter(|_| given != shown) {
        None => return Ok(stored),
        Some("") => None,
        Some(text) => Some(parse(text).map_err(|error| Problem::bad_request(format!("{name} {text:?}: {error}")))?),
    };
    if new != stored && shown.is_some_and(|shown| shown != text.as_deref().unwrap_or_default()) {
        let now = text.as_deref().unwrap_or("none");
        let detail = format!("Someone else has changed {name} to {now} since this form was shown. Reload the page.");
        return Err(Problem::new(Status::Conflict, "Nothing was changed", detail));
    }
    Ok(new)
}

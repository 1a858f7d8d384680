//! Saving the forms of limits. Only what the user changed is saved, so a stale form undoes nobody else's change.

use std::time::Duration;

use super::actions::queue;
use super::app::Context;
use super::params::Params;
use super::problem::Problem;
use crate::{Limits, Rate, TenantLimits, parse};

pub(super) fn save_for_queue(context: &Context<'_>) -> Result<String, Problem> {
    let (params, queue) = (context.params, queue(context)?);
    let removes = removes_a_setting(params);
    let (old, mut new) = (if removes { queue.limits()? } else { Limits::new() }, Limits::new());
    let concurrency = field(params, "concurrency", old.max_concurrency(), parse::count)?;
    let rate = field(params, "rate", pair(old.max_rate()), parse::rate)?;
    let tenant_concurrency = field(params, "tenant_concurrency", old.max_tenant_concurrency(), parse::count)?;
    let tenant_rate = field(params, "tenant_rate", pair(old.max_tenant_rate()), parse::rate)?;
    new = concurrency.map_or(new, |count| new.concurrency(count));
    new = rate.map_or(new, |(count, period)| new.rate(count, period));
    new = tenant_concurrency.map_or(new, |count| new.tenant_concurrency(count));
    new = tenant_rate.map_or(new, |(count, period)| new.tenant_rate(count, period));
    if removes { queue.set_limits(new) } else { queue.change_limits(new) }?;
    Ok("Saved the limits.".into())
}

pub(super) fn save_for_tenant(context: &Context<'_>) -> Result<String, Problem> {
    let (params, queue, tenant) = (context.params, queue(context)?, context.params.require("tenant")?);
    let (removes, mut new) = (removes_a_setting(params), TenantLimits::new());
    let old = if removes { queue.tenant_settings(tenant)?.limits() } else { new };
    let weight = field(params, "weight", Some(old.starts_per_turn()).filter(|&weight| weight != 1), parse::count)?;
    let concurrency = field(params, "concurrency", old.max_concurrency(), parse::count)?;
    let rate = field(params, "rate", pair(old.max_rate()), parse::rate)?;
    new = weight.map_or(new, |weight| new.weight(weight));
    new = concurrency.map_or(new, |count| new.concurrency(count));
    new = rate.map_or(new, |(count, period)| new.rate(count, period));
    if removes { queue.set_tenant_limits(tenant, new) } else { queue.change_tenant_limits(tenant, new) }?;
    Ok("Saved the tenant's limits.".into())
}

/// Whether a field was emptied. Only replacing all limits removes one, so the others must then be read first.
fn removes_a_setting(params: &Params) -> bool {
    params.iter().any(|(name, value)| {
        !name.starts_with("was_") && value.trim().is_empty() && params.all(&format!("was_{name}")).next() != Some("")
    })
}

fn pair(rate: Option<Rate>) -> Option<(u32, Duration)> {
    rate.map(|rate| (rate.count(), rate.period()))
}

/// A setting's new value. The form sends what it showed as `was_NAME`, and an empty field removes the setting.
fn field<T>(
    params: &Params,
    name: &str,
    stored: Option<T>,
    parse: fn(&str) -> crate::Result<T>,
) -> Result<Option<T>, Problem> {
    let (given, shown) = (params.all(name).next().map(str::trim), params.all(&format!("was_{name}")).next());
    match given {
        None => Ok(stored),
        given if given == shown => Ok(stored),
        Some("") => Ok(None),
        Some(text) => parse(text).map(Some).map_err(|error| Problem::bad_request(format!("{name} {text:?}: {error}"))),
    }
}

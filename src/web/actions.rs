//! The changes that the dashboard can make. Each is a POST, and returns a sentence that says what happened.

use std::time::Duration;

use super::app::Context;
use super::bulk::{Operation, Verb};
use super::params::{Params, parse_duration};
use super::problem::Problem;
use super::view::{Page, format};
use super::{confirm, filter};
use crate::{Broker, Group, Limits, Queue, Reschedule, TaskId, TenantLimits};

/// Each task is one statement, so a longer list belongs in a filter.
const MAX_IDS: usize = 200;

type Run = fn(&Context<'_>) -> Result<String, Problem>;
type Confirm = fn(&Context<'_>) -> Result<Page, Problem>;

pub(super) struct Action {
    route: &'static str,
    pub run: Run,
    /// The page that a GET of the same URL shows, which asks before it posts.
    pub confirm: Option<Confirm>,
}

const fn direct(route: &'static str, run: Run) -> Action {
    Action { route, run, confirm: None }
}

const fn confirmed(route: &'static str, run: Run, confirm: Confirm) -> Action {
    Action { route, run, confirm: Some(confirm) }
}

#[rustfmt::skip]
static ACTIONS: &[Action] = &[
    direct("retry", |context| each_task(context, Verb::Retry, Broker::retry)),
    direct("run", |context| each_task(context, Verb::RunNow, |broker, id| broker.reschedule(id, Reschedule::now()))),
    direct("resolve", super::pages::resolve),
    confirmed("cancel", |context| each_task(context, Verb::Cancel, Broker::cancel), confirm::cancel_tasks),

    confirmed("retry-matching", |context| matching(context, Verb::Retry), |context| confirm::matching(context, Verb::Retry)),
    confirmed("run-matching", |context| matching(context, Verb::RunNow), |context| confirm::matching(context, Verb::RunNow)),
    confirmed("cancel-matching", |context| matching(context, Verb::Cancel), |context| confirm::matching(context, Verb::Cancel)),
    confirmed("purge-matching", |context| matching(context, Verb::Purge), |context| confirm::matching(context, Verb::Purge)),
    direct("stop-matching", stop_matching),

    direct("pause", pause),
    direct("resume", resume),
    direct("end-hold", end_hold),
    direct("set-limits", set_limits),
    direct("set-tenant-limits", set_tenant_limits),

    direct("pause-schedule", |context| schedule(context, "Paused", Broker::pause_schedule)),
    direct("resume-schedule", |context| schedule(context, "Resumed", Broker::resume_schedule)),
    direct("run-schedule", run_schedule),
    confirmed("remove-schedule", |context| schedule(context, "Removed", Broker::remove_schedule), confirm::remove_schedule),

    direct("retry-group", retry_group),
    confirmed("close-group", close_group, confirm::close_group),
    confirmed("cancel-group", cancel_group, confirm::cancel_group),
];

pub(super) fn find(route: &str) -> Option<&'static Action> {
    ACTIONS.iter().find(|action| action.route == route)
}

pub(super) fn task_ids(params: &Params) -> Result<Vec<TaskId>, Problem> {
    let ids: Vec<TaskId> = params.all("id").map(str::parse::<TaskId>).collect::<Result<_, _>>()?;
    if !(1..=MAX_IDS).contains(&ids.len()) {
        return Err(Problem::bad_request(format!("Select between 1 and {MAX_IDS} tasks.")));
    }
    Ok(ids)
}

fn each_task(
    context: &Context<'_>,
    verb: Verb,
    change: fn(&Broker, TaskId) -> crate::Result<bool>,
) -> Result<String, Problem> {
    let ids = task_ids(context.params)?;
    let summary = |changed| format!("{} {}", verb.past(), format::plural(changed, "task"));
    let mut changed = 0;
    for &id in &ids {
        changed += u64::from(change(context.broker, id).map_err(|error| match changed {
            0 => error,
            _ => error.context(format_args!("{}, and then failed", summary(changed))),
        })?);
    }
    Ok(match ids.len() as u64 - changed {
        0 => format!("{}.", summary(changed)),
        others => format!("{}. Skipped {others} in another state.", summary(changed)),
    })
}

fn matching(context: &Context<'_>, verb: Verb) -> Result<String, Problem> {
    filter::refuse_unknown_fields(context.params)?;
    // The confirmation always sets `until`, so this is a script that lost its variables.
    if filter::conditions(context.params).next().is_none() {
        return Err(Problem::bad_request("Give at least one condition, such as until=0s for every task."));
    }
    context.app.bulk.run(verb, Operation::new(context.broker, verb, context.params)?)
}

fn stop_matching(context: &Context<'_>) -> Result<String, Problem> {
    context.app.bulk.stop();
    Ok("The action stops after its current step.".into())
}

fn queue(context: &Context<'_>) -> Result<Queue, Problem> {
    Ok(context.broker.queue(context.params.require("queue")?)?)
}

fn pause(context: &Context<'_>) -> Result<String, Problem> {
    let (queue, tenant) = (queue(context)?, context.params.get("tenant"));
    tenant.map_or_else(|| queue.pause(), |tenant| queue.pause_tenant(tenant))?;
    Ok(format!("Paused {}.", tenant.unwrap_or(queue.name())))
}

fn resume(context: &Context<'_>) -> Result<String, Problem> {
    let (queue, tenant) = (queue(context)?, context.params.get("tenant"));
    tenant.map_or_else(|| queue.resume(), |tenant| queue.resume_tenant(tenant))?;
    Ok(format!("Resumed {}.", tenant.unwrap_or(queue.name())))
}

fn end_hold(context: &Context<'_>) -> Result<String, Problem> {
    queue(context)?.end_hold()?;
    Ok("Ended the hold.".into())
}

fn set_limits(context: &Context<'_>) -> Result<String, Problem> {
    let (params, mut limits) = (context.params, Limits::new());
    limits = params.parsed("concurrency")?.map_or(limits, |count| limits.concurrency(count));
    limits = rate(params, "rate")?.map_or(limits, |(count, period)| limits.rate(count, period));
    limits = params.parsed("tenant_concurrency")?.map_or(limits, |count| limits.tenant_concurrency(count));
    limits = rate(params, "tenant_rate")?.map_or(limits, |(count, period)| limits.tenant_rate(count, period));
    queue(context)?.set_limits(limits)?;
    Ok("Saved the limits.".into())
}

fn set_tenant_limits(context: &Context<'_>) -> Result<String, Problem> {
    let (params, mut limits) = (context.params, TenantLimits::new());
    limits = params.parsed("weight")?.map_or(limits, |weight| limits.weight(weight));
    limits = params.parsed("concurrency")?.map_or(limits, |count| limits.concurrency(count));
    limits = rate(params, "rate")?.map_or(limits, |(count, period)| limits.rate(count, period));
    queue(context)?.set_tenant_limits(params.require("tenant")?, limits)?;
    Ok("Saved the tenant's limits.".into())
}

/// Reads a rate such as `20/1s`, or `20/s`.
fn rate(params: &Params, name: &str) -> Result<Option<(u32, Duration)>, Problem> {
    let Some(text) = params.parsed::<String>(name)? else { return Ok(None) };
    let parsed = text.split_once('/').and_then(|(count, period)| {
        let period = parse_duration(period).or_else(|| parse_duration(&format!("1{}", period.trim())))?;
        Some((count.trim().parse().ok()?, period))
    });
    parsed.map(Some).ok_or_else(|| Problem::bad_request(format!("{name}: write a rate such as 20/1s, not {text:?}")))
}

fn schedule(
    context: &Context<'_>,
    past: &str,
    change: fn(&Broker, &str) -> crate::Result<bool>,
) -> Result<String, Problem> {
    let name = context.params.require("name")?;
    change(context.broker, name)?.then(|| format!("{past} {name}.")).ok_or_else(|| no_schedule(name))
}

fn run_schedule(context: &Context<'_>) -> Result<String, Problem> {
    let name = context.params.require("name")?;
    let task = context.broker.run_schedule(name)?.ok_or_else(|| no_schedule(name))?;
    Ok(match task.is_new() {
        true => format!("Enqueued task {}.", task.id()),
        false => format!("Enqueued nothing, because task {} is unfinished.", task.id()),
    })
}

fn no_schedule(name: &str) -> Problem {
    Problem::not_found(format!("There is no schedule named {name:?}."))
}

fn group(context: &Context<'_>) -> Result<Group, Problem> {
    Ok(context.broker.group(context.params.require_parsed("id")?))
}

fn retry_group(context: &Context<'_>) -> Result<String, Problem> {
    Ok(format!("Retried {}.", format::plural(group(context)?.retry_dead()?, "task")))
}

fn close_group(context: &Context<'_>) -> Result<String, Problem> {
    group(context)?.close()?;
    Ok("Closed the group.".into())
}

fn cancel_group(context: &Context<'_>) -> Result<String, Problem> {
    Ok(format!("Cancelled {}.", format::plural(group(context)?.cancel()?, "task")))
}

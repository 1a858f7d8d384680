//! The changes that the dashboard can make. Each is a POST, and returns a sentence that says what happened.

use super::app::Context;
use super::bulk::Verb;
use super::http::Status;
use super::params::Params;
use super::problem::Problem;
use super::view::{Page, format};
use super::{confirm, filter, limits};
use crate::{Broker, Correction, ErrorKind, Group, Queue, Reschedule, TaskId, WaitReason};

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
    direct("run", |context| each_task(context, Verb::RunNow, run_now)),
    direct("resolve", super::pages::resolve),
    confirmed("cancel", |context| each_task(context, Verb::Cancel, Broker::cancel), confirm::cancel_tasks),
    confirmed("delete", |context| each_task(context, Verb::Purge, Broker::delete), confirm::delete_tasks),
    confirmed("correct", correct, confirm::correct),

    confirmed("retry-matching", |context| matching(context, Verb::Retry), |context| confirm::matching(context, Verb::Retry)),
    confirmed("run-matching", |context| matching(context, Verb::RunNow), |context| confirm::matching(context, Verb::RunNow)),
    confirmed("cancel-matching", |context| matching(context, Verb::Cancel), |context| confirm::matching(context, Verb::Cancel)),
    confirmed("purge-matching", |context| matching(context, Verb::Purge), |context| confirm::matching(context, Verb::Purge)),
    direct("stop-matching", stop_matching),

    direct("pause", pause),
    direct("resume", resume),
    direct("end-hold", end_hold),
    direct("set-limits", limits::save_for_queue),
    direct("set-tenant-limits", limits::save_for_tenant),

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

/// Goes on past a task that is in another state, locked or refused, and says why it was skipped.
fn each_task(
    context: &Context<'_>,
    verb: Verb,
    change: fn(&Broker, TaskId) -> crate::Result<bool>,
) -> Result<String, Problem> {
    let past = if verb == Verb::Purge { "Deleted" } else { verb.past() };
    let summary = |changed| format!("{past} {}", format::plural(changed, "task"));
    let (mut changed, mut unsuited, mut refusals) = (0, Vec::new(), Vec::new());
    // Retried messages keep their order in their key only if the oldest goes first.
    let mut ids = task_ids(context.params)?;
    ids.sort_unstable();
    for id in ids {
        match change(context.broker, id) {
            Ok(true) => changed += 1,
            Ok(false) => unsuited.push(id),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Conflict) => refusals.push(error),
            Err(error) if changed == 0 => return Err(error.into()),
            Err(error) => return Err(error.context(format_args!("{}, and then failed", summary(changed))).into()),
        }
    }
    let mut notice = format!("{}.", summary(changed));
    if !unsuited.is_empty() {
        let why = match verb {
            Verb::Retry => "not dead",
            Verb::RunNow => "not waiting for a delay or a retry",
            Verb::Cancel => "already finished",
            Verb::Purge => "not stored",
        };
        notice += &format!(" Skipped {} {why}: {}.", unsuited.len(), format::ids(&unsuited));
    }
    if !refusals.is_empty() {
        let reasons = Vec::from_iter(refusals.iter().map(ToString::to_string)).join("; ");
        notice += &format!(" Skipped {} with an obstacle: {reasons}.", refusals.len());
    }
    Ok(notice)
}

/// A task that is due already, or waits for a group or another task, would not start sooner with a new time.
fn run_now(broker: &Broker, id: TaskId) -> crate::Result<bool> {
    let reason = broker.task(id)?.and_then(|task| task.wait_reason());
    Ok(matches!(reason, Some(WaitReason::Delay | WaitReason::Retry | WaitReason::Sleep))
        && broker.reschedule(id, Reschedule::now())?)
}

fn correct(context: &Context<'_>) -> Result<String, Problem> {
    let (params, id) = (context.params, context.params.require_parsed("id")?);
    let mut correction = params.get("to").into_iter().fold(Correction::new(), Correction::queue);
    if let Some(text) = params.all("payload").next() {
        // A browser sends each line end as CR LF. The form offers no payload that has a CR of its own.
        correction = correction.payload(text.replace("\r\n", "\n"));
    }
    match context.broker.retry_with(id, correction)? {
        true => Ok(format!("Corrected and retried task {id}.")),
        false => Err(Problem::new(Status::Conflict, "Nothing was changed", format!("Task {id} is not dead."))),
    }
}

/// A confirmation's ticket stands for the tasks that it counted. A script has none, and gets what matches now.
fn matching(context: &Context<'_>, verb: Verb) -> Result<String, Problem> {
    let (app, params) = (context.app, context.params);
    filter::refuse_unknown_fields(params)?;
    app.bulk.check_idle()?;
    if params.all("ticket").next().is_some() {
        let detail = "This confirmation was used already or is no longer known. Go back, and count the tasks again.";
        let counted = app.counts.take(filter::url(verb.route(), params), params);
        let counted =
            counted.ok_or_else(|| Problem::new(Status::Conflict, "That confirmation is out of date", detail))?;
        return app.bulk.run(verb, counted.confirm());
    }
    // A script that has lost its variables must not act on every task.
    if filter::conditions(params).next().is_none() {
        return Err(Problem::bad_request("Give at least one condition, such as until=0s for every task."));
    }
    app.bulk.run(verb, context.broker.bulk(verb.action(), &filter::parse(params)?))
}

fn stop_matching(context: &Context<'_>) -> Result<String, Problem> {
    context.app.bulk.stop();
    Ok("The action stops after its current step.".into())
}

pub(super) fn queue(context: &Context<'_>) -> Result<Queue, Problem> {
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

//! The changes that the dashboard can make. Each is a POST, and returns a sentence that says what happened.

use super::bulk::Verb;
use super::context::Context;
use super::params::Url;
use super::problem::Problem;
use super::selection::{is_as_seen, task_ids};
use super::status::Status;
use super::view::Page;
use super::{confirm, filter, format, limits};
use crate::{Broker, BulkOperation, Correction, ErrorKind, Group, Reschedule, TaskId, WaitReason};

type Run = fn(&Context<'_>) -> Result<String, Problem>;
type Change = fn(&Broker, TaskId) -> crate::Result<bool>;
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

    confirmed("retry-group", retry_group, confirm::retry_group),
    confirmed("close-group", close_group, confirm::close_group),
    confirmed("cancel-group", cancel_group, confirm::cancel_group),
];

pub(super) fn find(route: &str) -> Option<&'static Action> {
    ACTIONS.iter().find(|action| action.route == route)
}

/// Applies `change` to a task, or returns `None` if the task is no longer what was confirmed.
fn change_confirmed(context: &Context<'_>, verb: Verb, id: TaskId, change: Change) -> crate::Result<Option<bool>> {
    if context.params.get("version").is_none() {
        return change(context.broker, id).map(Some);
    }
    match context.broker.task(id)? {
        task if !is_as_seen(context.params, id, task.as_ref()) => Ok(None),
        Some(task) if task.finished_at().is_some() && verb == Verb::Purge => {
            Ok(context.broker.delete_unchanged(&task)?.then_some(true))
        }
        Some(task) if task.finished_at().is_some() => Ok(Some(false)),
        _ => change(context.broker, id).map(Some),
    }
}

/// Goes on past a task that is in another state, locked or refused, and says why it was skipped.
fn each_task(context: &Context<'_>, verb: Verb, change: Change) -> Result<String, Problem> {
    let past = if verb == Verb::Purge { "Deleted" } else { verb.past() };
    let summary = |changed| format!("{past} {}", format::plural(changed, "task"));
    let (mut changed, mut stale, mut unsuited, mut refusals) = (0, Vec::new(), Vec::new(), Vec::new());
    // Retried messages keep their order in their key only if the oldest goes first.
    let mut ids = task_ids(context.params)?;
    ids.sort_unstable();
    for id in ids {
        match change_confirmed(context, verb, id, change) {
            Ok(Some(true)) => changed += 1,
            Ok(Some(false)) => unsuited.push(id),
            Ok(None) => stale.push(id),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Conflict) => refusals.push(error),
            Err(error) if changed == 0 => return Err(error.into()),
            Err(error) => return Err(error.context(format_args!("{}, and then failed", summary(changed))).into()),
        }
    }
    let mut notice = format!("{}.", summary(changed));
    if !stale.is_empty() {
        notice += &format!(" Skipped {} that changed after the question: {}.", stale.len(), format::ids(&stale));
    }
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
    let remark = match params.get("to") {
        Some(queue) if !context.broker.knows_queue(queue)? => format!(" Nothing was known of queue {queue:?} so far."),
        _ => String::new(),
    };
    let seen = context.broker.task(id)?.filter(|task| is_as_seen(params, id, Some(task)));
    match seen.map_or(Ok(false), |seen| context.broker.retry_with(id, correction.if_unchanged(&seen)))? {
        true => Ok(format!("Corrected and retried task {id}.{remark}")),
        false => Err(Problem::new(
            Status::Conflict,
            "Nothing was changed",
            format!("Task {id} is not dead, or was retried after this form was shown."),
        )),
    }
}

/// The action on the tasks that a confirmation counted, for which its ticket stands. A script has none.
fn confirmed_count(context: &Context<'_>, purpose: Url) -> Result<Option<BulkOperation>, Problem> {
    context.shared.bulk.check_idle()?;
    if context.params.all("ticket").next().is_none() {
        return Ok(None);
    }
    let detail = "This confirmation was used already or is no longer known. Go back, and count the tasks again.";
    let is_unknown = || Problem::new(Status::Conflict, "That confirmation is out of date", detail);
    Ok(Some(context.shared.counts.take(purpose, context.params).ok_or_else(is_unknown)?.confirm()))
}

fn matching(context: &Context<'_>, verb: Verb) -> Result<String, Problem> {
    let (shared, params) = (context.shared, context.params);
    filter::refuse_unknown_fields(params)?;
    if let Some(confirmed) = confirmed_count(context, filter::url(verb.route(), params))? {
        return shared.bulk.run(verb, confirmed);
    }
    // A script that has lost its variables must not act on every task.
    if filter::conditions(params).next().is_none() {
        return Err(Problem::bad_request("Give at least one condition, such as until=0s for every task."));
    }
    shared.bulk.run(verb, context.broker.bulk(verb.action(), &filter::parse(params)?))
}

fn stop_matching(context: &Context<'_>) -> Result<String, Problem> {
    context.shared.bulk.stop();
    Ok("The action stops after its current step.".into())
}

fn pause(context: &Context<'_>) -> Result<String, Problem> {
    let (queue, tenant) = (context.queue()?, context.params.get("tenant"));
    tenant.map_or_else(|| queue.pause(), |tenant| queue.pause_tenant(tenant))?;
    Ok(format!("Paused {}.", tenant.unwrap_or(queue.name())))
}

fn resume(context: &Context<'_>) -> Result<String, Problem> {
    let (queue, tenant) = (context.queue()?, context.params.get("tenant"));
    tenant.map_or_else(|| queue.resume(), |tenant| queue.resume_tenant(tenant))?;
    Ok(format!("Resumed {}.", tenant.unwrap_or(queue.name())))
}

fn end_hold(context: &Context<'_>) -> Result<String, Problem> {
    context.queue()?.end_hold()?;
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
    let group = group(context)?;
    match confirmed_count(context, Url::to("retry-group").with("id", group.id()))? {
        Some(confirmed) => context.shared.bulk.run(Verb::Retry, confirmed),
        None => Ok(format!("Retried {}.", format::plural(group.retry_dead()?, "task"))),
    }
}

fn close_group(context: &Context<'_>) -> Result<String, Problem> {
    group(context)?.close()?;
    Ok("Closed the group.".into())
}

fn cancel_group(context: &Context<'_>) -> Result<String, Problem> {
    let group = group(context)?;
    let Some(confirmed) = confirmed_count(context, Url::to("cancel-group").with("id", group.id()))? else {
        return Ok(format!("Cancelled {}.", format::plural(group.cancel()?, "task")));
    };
    let notice = context.shared.bulk.run(Verb::Cancel, confirmed)?;
    match group
        .info()?
        .map(|info| info.unfinished())
        .filter(|&left| left > 0 && context.shared.bulk.check_idle().is_ok())
    {
        Some(left) => {
            Ok(format!("{notice} The group still has {}; cancel it again.", format::plural(left, "unfinished member")))
        }
        None => Ok(notice),
    }
}

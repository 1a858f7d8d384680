//! `pgwake retry`, `cancel` and `purge`, by id or on everything that a filter matches.

use std::ffi::OsString;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use pgwake::{Broker, BulkAction, BulkOperation, Correction, Filter, State, TaskId};
use serde_json::json;

use super::admin;
use crate::database::{Database, known};
use crate::exit::{Exit, Usage};
use crate::input::filter::FilterArgs;
use crate::input::parse;
use crate::output::{self, Format, text};

#[derive(clap::Args)]
pub struct RetryArgs {
    /// The tasks; without ids, every dead task that the filter matches
    #[arg(value_name = "ID", required_unless_present_any = ["filter", "all"], conflicts_with_all = ["filter", "all", "dry_run"])]
    ids: Vec<TaskId>,
    /// Forget the tasks' steps, so that all of them run again
    #[arg(long, conflicts_with_all = ["filter", "all", "dry_run"])]
    from_top: bool,
    /// Replace the payload of each task that is named by id
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "ids", conflicts_with_all = ["filter", "all", "dry_run"])]
    payload: Option<OsString>,
    /// Move each task that is named by id to this queue
    #[arg(long, value_name = "QUEUE", value_parser = parse::name, requires = "ids", conflicts_with_all = ["filter", "all", "dry_run"])]
    to: Option<String>,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub struct CancelArgs {
    /// The tasks; without ids, every unfinished task that the filter matches
    #[arg(
        value_name = "ID",
        required_unless_present_any = ["filter", "all", "state"],
        conflicts_with_all = ["filter", "all", "state", "dry_run"]
    )]
    ids: Vec<TaskId>,
    /// Only tasks in these states, separated by commas [default: all of them]
    #[arg(long, value_delimiter = ',', value_parser = parse::state(BulkAction::Cancel.states().iter().copied()))]
    state: Vec<State>,
    /// Don't ask before cancelling what a filter matches
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub struct PurgeArgs {
    /// The queue's name
    #[arg(value_name = "QUEUE", value_parser = parse::name, required_unless_present_any = ["filter", "all"], conflicts_with = "queue")]
    name: Option<String>,
    /// Only tasks in these states, separated by commas [default: all of them]
    #[arg(long, value_delimiter = ',', value_parser = parse::state(BulkAction::Purge.states().iter().copied()))]
    state: Vec<State>,
    /// Don't ask first
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
struct Selection {
    /// Act on every queue, with no need for a filter
    #[arg(long, conflicts_with = "queue")]
    all: bool,
    /// Count the tasks, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn retry(args: &RetryArgs, database: &Database, format: Format) -> Result<Exit> {
    // A worker may take each message as soon as it is retried, so a key keeps its order only if the oldest goes first.
    let mut ids = args.ids.clone();
    ids.sort_unstable();
    if !ids.is_empty() {
        let payload = args.payload.iter().map(|text| text.as_encoded_bytes());
        let correction = args.to.iter().fold(payload.fold(Correction::new(), Correction::payload), Correction::queue);
        let correction = if args.from_top { correction.forget_steps() } else { correction };
        if let Some(queue) = &args.to {
            known::remark(&database.open()?, queue)?;
        }
        let call = |broker: &Broker, id| broker.retry_with(id, correction.clone());
        let retry =
            admin::Action { call: &call, participle: "retried", refusal: "is unknown or not dead", fails_group: false };
        return retry.apply(&ids, database, format);
    }
    let selection = &args.selection;
    let request = Request { action: BulkAction::Retry, verb: "retry", participle: "retried", selection, name: None };
    request.run(&[], false, database, format)
}

pub fn cancel(args: &CancelArgs, database: &Database, format: Format) -> Result<Exit> {
    if !args.ids.is_empty() {
        return admin::CANCEL.apply(&args.ids, database, format);
    }
    let selection = &args.selection;
    let request =
        Request { action: BulkAction::Cancel, verb: "cancel", participle: "cancelled", selection, name: None };
    request.run(&args.state, !args.yes, database, format)
}

pub fn purge(args: &PurgeArgs, database: &Database, format: Format) -> Result<Exit> {
    let (selection, name) = (&args.selection, args.name.as_ref());
    let request = Request { action: BulkAction::Purge, verb: "delete", participle: "deleted", selection, name };
    request.run(&args.state, !args.yes, database, format)
}

/// One command's bulk operation, with the words for it.
struct Request<'a> {
    action: BulkAction,
    verb: &'static str,
    participle: &'static str,
    selection: &'a Selection,
    /// The queue, if it was given as a positional argument.
    name: Option<&'a String>,
}

impl Request<'_> {
    fn run(&self, states: &[State], asks: bool, database: &Database, format: Format) -> Result<Exit> {
        let Self { action, verb, participle, selection, name } = *self;
        let queue = name.or(selection.filter.queue.as_ref());
        let scope = queue.map_or_else(|| "of all queues".into(), |name| format!("of queue {name:?}"));
        let filter = states.iter().copied().fold(selection.filter.build(name)?, Filter::state);
        let broker = database.open()?;
        queue.map_or(Ok(()), |queue| known::require(&broker, queue))?;
        if selection.dry_run {
            let mut found = broker.bulk(action, &filter).dry_run();
            let count = finish(&mut found, "found")?;
            let message = format!("would {verb} {} {scope}", text::tasks(count));
            format.confirm(message, &json!({ "queue": queue, "count": count }))?;
            if found.skipped() > 0 {
                output::say(format!("would skip {}{}", text::tasks(found.skipped()), reasons(&found)));
            }
            return self.warn_of_followers(&found).map(|()| Exit::Success);
        }
        let mut bulk = broker.bulk(action, &filter);
        if asks {
            bulk = self.ask(bulk, states, &scope)?;
        }
        let count = finish(&mut bulk, participle)
            .with_context(|| format!("stopped after it had {participle} {}", text::tasks(bulk.count())))?;
        let message = format!("{participle} {} {scope}", text::tasks(count));
        format.confirm(message, &json!({ "queue": queue, "count": count }))?;
        if bulk.skipped() > 0 {
            let skipped = format!("skipped {}{}", text::tasks(bulk.skipped()), reasons(&bulk));
            ensure!(action != BulkAction::Retry, skipped);
            output::say(skipped);
        }
        if !bulk.left_running().is_empty() {
            let ids = Vec::from_iter(bulk.left_running().iter().map(TaskId::to_string)).join(" ");
            output::say(format!("left these running tasks; cancel them to delete them: {ids}"));
        }
        Ok(Exit::Success)
    }

    fn warn_of_followers(&self, found: &BulkOperation) -> Result<()> {
        let followers = if self.action == BulkAction::Retry { 0 } else { found.followers_at_stake()? };
        if followers > 0 {
            output::say(format!(
                "their groups can then no longer succeed, which cancels {} following them",
                text::tasks(followers)
            ));
        }
        Ok(())
    }

    /// Shows how many tasks match, and fails unless the user agrees to go on. Returns the action on those tasks.
    fn ask(&self, bulk: BulkOperation, states: &[State], scope: &str) -> Result<BulkOperation> {
        ensure!(io::stdin().is_terminal(), Usage("this asks first, and there is no terminal to ask on; add --yes"));
        let mut found = bulk.dry_run();
        output::say(format!("found {}", text::tasks(finish(&mut found, "found")?)));
        self.warn_of_followers(&found)?;
        let states = if states.is_empty() { self.action.states() } else { states };
        let states = Vec::from_iter(states.iter().map(|state| state.as_str())).join(", ");
        let matching = if self.selection.filter.is_narrower_than_a_queue() { "matching " } else { "" };
        output::write_error(match self.action {
            BulkAction::Purge => format!("Delete the {matching}{states} tasks {scope} for good? [y/N] "),
            _ => format!("Cancel the {matching}{states} tasks {scope}? [y/N] "),
        });
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"), "nothing was {}", self.participle);
        Ok(found.confirm())
    }
}

/// Why tasks are skipped, to follow their count.
fn reasons(bulk: &BulkOperation) -> String {
    match bulk.refusals() {
        [] => " that were locked or had changed".into(),
        all if all.len() as u64 == bulk.skipped() => format!(": {}", all.join("; ")),
        some => format!(", among them {}", some.join("; ")),
    }
}

/// Takes all the steps, and shows the count so far on a terminal.
fn finish(bulk: &mut BulkOperation, participle: &str) -> Result<u64> {
    let progress = output::progress_bar(&format!("{participle} {{human_pos}} tasks"))?;
    while bulk.step()? {
        progress.set_position(bulk.count());
    }
    Ok(bulk.count())
}

//! Applies an action to everything that a filter matches, on a thread that can outlast the request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::filter;
use super::http::Status;
use super::params::{Params, Url};
use super::problem::Problem;
use super::view::format;
use crate::thread::spawn;
use crate::{Broker, BulkAction, BulkOperation, Cursor, Filter, Reschedule, Result, State, WaitReason};

/// How long a request counts, or waits for an action to end, before it answers with what it has.
const REQUEST_TIME: Duration = Duration::from_secs(2);

/// How long the result of an action that outlasted its request stays on the pages.
const RESULT_TIME: Duration = Duration::from_secs(120);

/// The tasks that "run now" reads in one step. It changes them one by one.
const RUN_NOW_STEP: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Retry,
    RunNow,
    Cancel,
    Purge,
}

impl Verb {
    pub const ALL: [Self; 4] = [Self::Retry, Self::RunNow, Self::Cancel, Self::Purge];

    pub fn route(self) -> &'static str {
        match self {
            Self::Retry => "retry-matching",
            Self::RunNow => "run-matching",
            Self::Cancel => "cancel-matching",
            Self::Purge => "purge-matching",
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Retry => "Retry",
            Self::RunNow => "Run",
            Self::Cancel => "Cancel",
            Self::Purge => "Purge",
        }
    }

    pub fn past(self) -> &'static str {
        match self {
            Self::Retry => "Retried",
            Self::RunNow => "Brought forward",
            Self::Cancel => "Cancelled",
            Self::Purge => "Purged",
        }
    }

    pub fn is_destructive(self) -> bool {
        matches!(self, Self::Cancel | Self::Purge)
    }

    /// The states of the tasks that it changes.
    pub fn states(self) -> &'static [State] {
        self.action().map_or(&[State::Scheduled], BulkAction::states)
    }

    /// Whether it can change a task in one of `states`. No states stand for all.
    pub fn applies_to(self, states: &[State]) -> bool {
        states.is_empty() || states.iter().any(|state| self.states().contains(state))
    }

    fn action(self) -> Option<BulkAction> {
        match self {
            Self::Retry => Some(BulkAction::Retry),
            Self::RunNow => None,
            Self::Cancel => Some(BulkAction::Cancel),
            Self::Purge => Some(BulkAction::Purge),
        }
    }
}

/// The library's bulk operations, and "run now" in the same shape.
pub(super) enum Operation {
    Library(BulkOperation),
    RunNow { broker: Broker, filter: Filter, after: Option<Cursor>, is_dry_run: bool, count: u64 },
}

impl Operation {
    pub fn new(broker: &Broker, verb: Verb, params: &Params) -> Result<Self, Problem> {
        if let Some(action) = verb.action() {
            return Ok(Self::Library(broker.bulk(action, &filter::parse(params)?)));
        }
        if !verb.applies_to(&filter::states(params)?) {
            return Err(Problem::bad_request("only scheduled tasks can be run now"));
        }
        let filter = filter::parse(Url::to("").with_params(params).with("state", State::Scheduled).params())?;
        Ok(Self::RunNow { broker: broker.clone(), filter, after: None, is_dry_run: false, count: 0 })
    }

    /// Counts the matching tasks for a bounded time. Returns the count, and whether it is complete.
    pub fn count_matches(self) -> Result<(u64, bool)> {
        let mut dry_run = match self {
            Self::Library(operation) => Self::Library(operation.dry_run()),
            Self::RunNow { broker, filter, after, count, .. } => {
                Self::RunNow { broker, filter, after, count, is_dry_run: true }
            }
        };
        let start = Instant::now();
        while dry_run.step()? {
            if start.elapsed() > REQUEST_TIME {
                return Ok((dry_run.count(), false));
            }
        }
        Ok((dry_run.count(), true))
    }

    /// Returns whether more steps are left.
    fn step(&mut self) -> Result<bool> {
        match self {
            Self::Library(operation) => operation.step(),
            Self::RunNow { broker, filter, after, is_dry_run, count } => {
                let page = broker.search(filter, RUN_NOW_STEP, after.clone())?;
                // A task that waits for another task or for a group does not start sooner with a new time.
                let waits_for_time = |reason| matches!(reason, Some(WaitReason::Delay | WaitReason::Retry));
                for task in page.tasks().iter().filter(|task| waits_for_time(task.wait_reason())) {
                    *count += u64::from(*is_dry_run || broker.reschedule(task.id(), Reschedule::now())?);
                }
                *after = page.next_cursor();
                Ok(after.is_some())
            }
        }
    }

    fn count(&self) -> u64 {
        match self {
            Self::Library(operation) => operation.count(),
            Self::RunNow { count, .. } => *count,
        }
    }

    fn skipped(&self) -> u64 {
        if let Self::Library(operation) = self { operation.skipped() } else { 0 }
    }
}

/// Runs one operation at a time, and remembers the last.
#[derive(Default)]
pub(super) struct BulkRunner(Mutex<Option<Arc<Run>>>);

struct Run {
    verb: Verb,
    count: AtomicU64,
    should_stop: AtomicBool,
    /// Set when the request has answered without the result, so that the pages must show it.
    is_detached: AtomicBool,
    result: Mutex<Option<(Instant, Result<String>)>>,
}

/// What the pages say about an action that outlasted its request.
pub(super) struct Report {
    pub text: String,
    pub is_running: bool,
}

impl BulkRunner {
    /// Returns a sentence with the result if the operation ends soon, and otherwise leaves it running.
    pub fn run(&self, verb: Verb, operation: Operation) -> Result<String, Problem> {
        let mut last = self.0.lock();
        if last.as_ref().is_some_and(|run| run.result.lock().is_none()) {
            let detail = "Another bulk action is still running. Wait for it, or stop it.";
            return Err(Problem::new(Status::Conflict, "Nothing was changed", detail));
        }
        let run = Arc::new(Run {
            verb,
            count: 0.into(),
            should_stop: false.into(),
            is_detached: false.into(),
            result: Mutex::default(),
        });
        let (shared, (sender, ended)) = (run.clone(), crossbeam_channel::bounded(1));
        spawn("web-bulk", move || {
            let result = shared.complete(operation);
            *shared.result.lock() = Some((Instant::now(), result.clone()));
            drop(sender.send(result));
        })?;
        *last = Some(run.clone());
        drop(last);
        match ended.recv_timeout(REQUEST_TIME) {
            Ok(result) => Ok(result?),
            Err(_) => {
                run.is_detached.store(true, Relaxed);
                Ok("The action goes on in the background.".into())
            }
        }
    }

    pub fn stop(&self) {
        self.0.lock().iter().for_each(|run| run.should_stop.store(true, Relaxed));
    }

    pub fn report(&self) -> Option<Report> {
        let run = self.0.lock().clone().filter(|run| run.is_detached.load(Relaxed))?;
        let result = run.result.lock().clone();
        match result {
            None => Some(Report { text: format!("{} so far…", run.summary()), is_running: true }),
            Some((at, _)) if at.elapsed() > RESULT_TIME => None,
            Some((_, result)) => {
                Some(Report { text: result.unwrap_or_else(|error| error.to_string()), is_running: false })
            }
        }
    }
}

impl Run {
    fn complete(&self, mut operation: Operation) -> Result<String> {
        loop {
            let stepped = operation.step();
            self.count.store(operation.count(), Relaxed);
            let has_more = stepped.map_err(|error| match operation.count() {
                0 => error,
                _ => error.context(format_args!("{}, and then failed", self.summary())),
            })?;
            if has_more && self.should_stop.load(Relaxed) {
                return Ok(format!("{}, and then stopped.", self.summary()));
            }
            match (has_more, operation.skipped()) {
                (true, _) => {}
                (false, 0) => return Ok(format!("{}.", self.summary())),
                (false, skipped) => {
                    let skipped = format::number(skipped);
                    return Ok(format!(
                        "{}. Skipped {skipped} that had changed or whose dedup key is taken.",
                        self.summary()
                    ));
                }
            }
        }
    }

    fn summary(&self) -> String {
        format!("{} {}", self.verb.past(), format::plural(self.count.load(Relaxed), "task"))
    }
}

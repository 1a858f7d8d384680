//! Applies an action to everything that a filter matches, on a thread that can outlast the request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::format;
use super::problem::Problem;
use super::status::Status;
use crate::thread::spawn;
use crate::{BulkAction, BulkOperation, Result, State};

/// How long a request waits for an action to end, before it answers with what it has.
const REQUEST_TIME: Duration = Duration::from_secs(2);

/// How long the result of an action that outlasted its request stays on the pages.
const RESULT_TIME: Duration = Duration::from_secs(120);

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

    /// Whether it can change a task in one of `states`. No states stand for all.
    pub fn applies_to(self, states: &[State]) -> bool {
        states.is_empty() || states.iter().any(|state| self.action().states().contains(state))
    }

    pub fn action(self) -> BulkAction {
        match self {
            Self::Retry => BulkAction::Retry,
            Self::RunNow => BulkAction::RunNow,
            Self::Cancel => BulkAction::Cancel,
            Self::Purge => BulkAction::Purge,
        }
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
    pub fn run(&self, verb: Verb, operation: BulkOperation) -> Result<String, Problem> {
        let mut last = self.0.lock();
        check_ended(last.as_deref())?;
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

    /// Fails while an operation runs. Asking first keeps a confirmation usable for a second try.
    pub fn check_idle(&self) -> Result<(), Problem> {
        check_ended(self.0.lock().as_deref())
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

fn check_ended(run: Option<&Run>) -> Result<(), Problem> {
    if run.is_some_and(|run| run.result.lock().is_none()) {
        let detail = "Another bulk action is still running. Wait for it, or stop it.";
        return Err(Problem::new(Status::Conflict, "Nothing was changed", detail));
    }
    Ok(())
}

impl Run {
    fn complete(&self, mut operation: BulkOperation) -> Result<String> {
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
            if !has_more {
                return Ok(format!("{}.{}", self.summary(), Self::leftovers(&operation)));
            }
        }
    }

    fn leftovers(operation: &BulkOperation) -> String {
        let count = format::number(operation.skipped());
        let skipped = match operation.refusals() {
            [] if operation.skipped() == 0 => String::new(),
            [] => format!(" Skipped {count} that had changed or were locked."),
            refusals => format!(" Skipped {count}: {}.", refusals.join("; ")),
        };
        match operation.left_running() {
            [] => skipped,
            ids => {
                format!("{skipped} Left {}: {}.", format::plural(ids.len() as u64, "running task"), format::ids(ids))
            }
        }
    }

    fn summary(&self) -> String {
        format!("{} {}", self.verb.past(), format::plural(self.count.load(Relaxed), "task"))
    }
}

//! Retrying, cancelling or purging everything that a filter matches.

use std::fmt;
use std::sync::Arc;

use super::cursor::Cursor;
use super::filter::{Filter, MAX_SEARCH_TASKS};
use crate::broker::Broker;
use crate::enqueue::Locks;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::task::State;

/// The number of tasks in each transaction.
const STEP: usize = 500;

/// What a [`BulkOperation`] operation does to each task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BulkAction {
    /// Makes dead tasks ready again, as [`Broker::retry`] does.
    Retry,
    /// Cancels unfinished tasks, as [`Broker::cancel`] does.
    Cancel,
    /// Deletes tasks that are not running.
    Purge,
}

impl BulkAction {
    /// The states of the tasks that it applies to. An operation ignores the other tasks that its filter matches.
    pub const fn states(self) -> &'static [State] {
        match self {
            Self::Retry => &[State::Dead],
            Self::Cancel => &[State::Running, State::Ready, State::Scheduled],
            Self::Purge => &[State::Ready, State::Scheduled, State::Dead, State::Cancelled, State::Done],
        }
    }

    fn refusal(self) -> Error {
        Error::invalid(match self {
            Self::Retry => "only dead tasks can be retried",
            Self::Cancel => "finished tasks cannot be cancelled",
            Self::Purge => "running tasks cannot be purged; cancel them",
        })
    }
}

/// An action on every task that a filter matches, made by [`Broker::bulk`].
///
/// It goes in steps of up to 500 tasks, each a transaction with a timeout of its own. Tasks that are added
/// after the first step are left alone. The count is exact, also when a reply is lost.
#[must_use = "it does nothing until it is run"]
pub struct BulkOperation {
    store: Arc<Store>,
    action: BulkAction,
    filter: Filter,
    is_dry_run: bool,
    after: Option<Cursor>,
    is_finished: bool,
    count: u64,
    skipped: u64,
}

impl BulkOperation {
    pub(crate) fn new(store: Arc<Store>, action: BulkAction, filter: Filter) -> Self {
        Self { store, action, filter, is_dry_run: false, after: None, is_finished: false, count: 0, skipped: 0 }
    }

    /// Only counts the tasks, and changes none. A step then examines [`MAX_SEARCH_TASKS`] tasks.
    pub fn dry_run(self) -> Self {
        Self { is_dry_run: true, ..self }
    }

    /// Takes all remaining steps, and returns the [count](Self::count). After an error, it can be called again.
    ///
    /// # Errors
    ///
    /// A filter that is invalid, or that allows none of the action's [states](BulkAction::states).
    pub fn run(&mut self) -> Result<u64> {
        while self.step()? {}
        Ok(self.count)
    }

    /// Takes one step, and returns whether more are left. Use it to show progress, or to stop at a time limit.
    pub fn step(&mut self) -> Result<bool> {
        if self.is_finished {
            return Ok(false);
        }
        let states = Vec::from_iter(self.action.states().iter().copied().filter(|&state| self.filter.allows(state)));
        if states.is_empty() {
            return Err(self.action.refusal());
        }
        // The oldest go first, so that retried messages keep their order in their key.
        let filter = Filter { states, newest_first: false, ..self.filter.clone() };
        let size = if self.is_dry_run { MAX_SEARCH_TASKS } else { STEP };
        let deadline = self.store.default_deadline();
        let found = self.store.find(deadline, &filter, size, MAX_SEARCH_TASKS, self.after.clone())?;
        let matched = found.ids.len() as u64;
        let changed = match self.is_dry_run || matched == 0 {
            true => matched,
            false => self.store.apply(deadline, self.action, found.ids, filter.state_names(), Locks::Refuse)?,
        };
        self.count += changed;
        self.skipped += matched.saturating_sub(changed);
        self.is_finished = found.next.is_none();
        self.after = found.next;
        Ok(!self.is_finished)
    }

    /// The tasks that it has changed so far, or in a dry run has found.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The tasks that matched but were not changed. Another transaction had them locked or had changed
    /// them, or they are dead and an unfinished task has their dedup key.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }
}

impl fmt::Debug for BulkOperation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("BulkOperation");
        fields.field("action", &self.action).field("filter", &self.filter).field("count", &self.count);
        fields.finish_non_exhaustive()
    }
}

impl Broker {
    /// Prepares to retry, cancel or purge every task that matches `filter`.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # use pgwake::{BulkAction, Filter};
    /// # let broker = pgwake::Broker::connect("")?;
    /// let timeouts = Filter::new().queue("emails").error_contains("timed out");
    /// println!("{} to retry", broker.bulk(BulkAction::Retry, &timeouts).dry_run().run()?);
    /// broker.bulk(BulkAction::Retry, &timeouts).run()?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn bulk(&self, action: BulkAction, filter: &Filter) -> BulkOperation {
        BulkOperation::new(self.store().clone(), action, filter.clone())
    }
}

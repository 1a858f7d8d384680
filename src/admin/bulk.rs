//! Retrying, cancelling or purging everything that a filter matches.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;

use super::bulk_action::BulkAction;
use super::bulk_statement::Obstacle;
use super::cursor::Cursor;
use super::filter::{Filter, MAX_SEARCH_TASKS};
use crate::broker::Broker;
use crate::db::Deadline;
use crate::enqueue::Locks;
use crate::error::Result;
use crate::store::Store;
use crate::task::{State, TaskId};

/// The number of tasks in each transaction.
const STEP: usize = 500;

/// The most refusals whose reasons are kept.
const MAX_REFUSALS: usize = 20;

/// What must be done once, before the first task is changed.
type Prelude = Box<dyn Fn(&Store) -> Result<()> + Send + Sync>;

/// An action on every task that a filter matches, made by [`Broker::bulk`].
///
/// It goes in steps of up to 500 tasks, each a transaction with a timeout of its own. Tasks that are added
/// after the first step are left alone. The count is exact, also when a reply is lost.
#[must_use = "it does nothing until it is run"]
pub struct BulkOperation {
    store: Arc<Store>,
    action: BulkAction,
    filter: Filter,
    mode: Mode,
    /// The tasks that were found and have not been acted on, oldest first.
    pending: VecDeque<i64>,
    left_running: Vec<TaskId>,
    after: Option<Cursor>,
    is_search_over: bool,
    count: u64,
    skipped: u64,
    refusals: Vec<String>,
    /// The dedup keys and schedules that the retries of a dry run will take, each with its task.
    taken: HashMap<i64, i64>,
    prelude: Option<Prelude>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Each step finds tasks and changes them.
    Direct,
    DryRun,
    /// Each step changes tasks that a dry run found.
    Confirmed,
}

impl BulkOperation {
    pub(crate) fn new(store: Arc<Store>, action: BulkAction, filter: Filter) -> Self {
        Self {
            store,
            action,
            filter,
            mode: Mode::Direct,
            pending: VecDeque::new(),
            left_running: Vec::new(),
            after: None,
            is_search_over: false,
            count: 0,
            skipped: 0,
            refusals: Vec::new(),
            taken: HashMap::new(),
            prelude: None,
        }
    }

    /// A dry run that has ended, and found these tasks.
    pub(crate) fn counted(
        store: Arc<Store>,
        action: BulkAction,
        ids: &[i64],
        prelude: Option<Prelude>,
    ) -> Result<Self> {
        let mut operation =
            Self { is_search_over: true, prelude, ..Self::new(store.clone(), action, Filter::new()).dry_run() };
        ids.chunks(MAX_SEARCH_TASKS)
            .try_for_each(|ids| operation.add_counted(store.default_deadline(), ids.to_vec()))?;
        Ok(operation)
    }

    /// Only counts the tasks, and changes none. A step then examines [`MAX_SEARCH_TASKS`] tasks. A task whose retry
    /// would be refused is [skipped](Self::skipped), and not counted.
    pub fn dry_run(self) -> Self {
        Self { mode: Mode::DryRun, ..self }
    }

    /// Turns a dry run into the action on exactly the tasks that it has counted, which it remembers in 8 bytes each.
    ///
    /// Use it after asking someone, since other tasks may have come to match the filter meanwhile. A task that
    /// no longer matches is [skipped](Self::skipped).
    pub fn confirm(self) -> Self {
        match self.mode {
            Mode::DryRun => Self { mode: Mode::Confirmed, is_search_over: true, count: 0, ..self },
            Mode::Direct | Mode::Confirmed => self,
        }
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
        let states = Vec::from_iter(self.action.states().iter().copied().filter(|&state| self.filter.allows(state)));
        if states.is_empty() {
            return Err(self.action.refusal());
        }
        // The oldest go first, so that retried messages keep their order in their key. A task that waits for another
        // or for a group would not start sooner with a new time.
        let is_unheld = self.action == BulkAction::RunNow;
        let filter = Filter { states, newest_first: false, is_unheld, ..self.filter.clone() };
        let (store, is_dry_run) = (self.store.clone(), self.mode == Mode::DryRun);
        if !is_dry_run && let Some(prelude) = &self.prelude {
            prelude(&store)?;
            self.prelude = None;
        }
        let deadline = store.default_deadline();
        if !self.is_search_over && (is_dry_run || self.pending.is_empty()) {
            self.find(deadline, filter.clone())?;
        }
        if !is_dry_run && !self.pending.is_empty() {
            self.change(deadline, filter)?;
        }
        Ok(!self.is_search_over || (!is_dry_run && !self.pending.is_empty()))
    }

    fn find(&mut self, deadline: Deadline<'_>, mut filter: Filter) -> Result<()> {
        let is_purge = self.action == BulkAction::Purge;
        if is_purge && self.filter.allows(State::Running) {
            filter.states.push(State::Running);
        }
        let size = if self.mode == Mode::DryRun { MAX_SEARCH_TASKS } else { STEP };
        let mut found = self.store.find(deadline, &filter, size, MAX_SEARCH_TASKS, self.after.clone())?;
        if is_purge {
            found.running.sort_unstable();
            found.ids.retain(|id| found.running.binary_search(id).is_err());
            self.left_running.extend(found.running.into_iter().map(TaskId::from));
        }
        match self.mode {
            Mode::DryRun => self.add_counted(deadline, found.ids)?,
            Mode::Direct | Mode::Confirmed => self.pending.extend(found.ids),
        }
        self.is_search_over = found.next.is_none();
        self.after = found.next;
        Ok(())
    }

    fn add_counted(&mut self, deadline: Deadline<'_>, mut ids: Vec<i64>) -> Result<()> {
        if self.action == BulkAction::Retry && !ids.is_empty() {
            let obstacles = self.store.foresee_retries(deadline, ids.clone())?;
            let refused = HashSet::<i64>::from_iter(obstacles.into_iter().filter_map(|next| self.foresee(next)));
            ids.retain(|id| !refused.contains(id));
            self.skipped += refused.len() as u64;
        }
        self.count += ids.len() as u64;
        self.pending.extend(ids);
        Ok(())
    }

    /// Returns the task's id if its retry would be refused, after the retries of those that were counted before it.
    fn foresee(&mut self, Obstacle { id, refusal, needs }: Obstacle) -> Option<i64> {
        let rival = needs.iter().find_map(|need| self.taken.get(need));
        let rivalry =
            rival.map(|rival| format!("task {rival} has the same dedup key or schedule, and is retried first"));
        let Some(refusal) = refusal.or(rivalry) else {
            self.taken.extend(needs.into_iter().map(|need| (need, id)));
            return None;
        };
        self.note_refusals([format!("task {id}: {refusal}")]);
        Some(id)
    }

    fn note_refusals(&mut self, refusals: impl IntoIterator<Item = String>) {
        self.refusals.extend(refusals);
        self.refusals.truncate(MAX_REFUSALS);
    }

    fn change(&mut self, deadline: Deadline<'_>, filter: Filter) -> Result<()> {
        let size = self.pending.len().min(STEP);
        let ids = Vec::from_iter(self.pending.range(..size).copied());
        let applied = self.store.apply(deadline, self.action, ids, filter, Locks::Refuse)?;
        self.pending.drain(..size);
        self.count += applied.changed;
        self.skipped += ((size - applied.running.len()) as u64).saturating_sub(applied.changed);
        self.left_running.extend(applied.running.into_iter().map(TaskId::from));
        self.note_refusals(applied.refusals);
        Ok(())
    }

    /// The tasks that it has changed so far, or in a dry run has found.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The tasks that matched but were not changed, other than those [left running](Self::left_running). Another
    /// transaction had them locked or had changed them, or their retry was [refused](Self::refusals).
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// A sentence for each of the first 20 tasks that may not be [retried](Broker::retry), with its id and the reason.
    pub fn refusals(&self) -> &[String] {
        &self.refusals
    }

    /// As [`Broker::followers_at_stake`], for the tasks that a dry run has counted.
    pub fn followers_at_stake(&self) -> Result<u64> {
        self.store.followers_at_stake(&Vec::from_iter(self.pending.iter().copied()))
    }

    /// The tasks that a purge has left because they are running. It looks for them if its filter names no state.
    pub fn left_running(&self) -> &[TaskId] {
        &self.left_running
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
    /// let mut retry = broker.bulk(BulkAction::Retry, &timeouts).dry_run();
    /// println!("{} to retry", retry.run()?);
    /// retry.confirm().run()?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn bulk(&self, action: BulkAction, filter: &Filter) -> BulkOperation {
        BulkOperation::new(self.store().clone(), action, filter.clone())
    }

    /// How many followers are cancelled if these tasks are cancelled or deleted, because they need the tasks' groups to succeed.
    ///
    /// It changes nothing. Use it to warn someone before they confirm.
    pub fn followers_at_stake(&self, ids: &[TaskId]) -> Result<u64> {
        let followers = self.store().followers_at_stake(&Vec::from_iter(ids.iter().map(|id| id.get())));
        followers.map_err(|error| error.context("counting followers"))
    }
}

//! Inspecting and repairing a queue. These methods go by the queue's name, so they cover both its plain
//! tasks and its keyed messages.

use std::time::Duration;

use super::bulk::BulkOperation;
use super::bulk_action::BulkAction;
use super::cursor::Cursor;
use super::filter::{Filter, MAX_SEARCH_TASKS};
use super::page::Page;
use super::queue_info::QueueInfo;
use crate::bounds::check_count;
use crate::broker::{Kind, Queue};
use crate::error::{Error, ErrorKind, Result};
use crate::task::State;

impl<K: Kind> Queue<K> {
    /// The queue's statistics, its counts of tasks, and whether it is paused.
    pub fn info(&self) -> Result<QueueInfo> {
        self.count(false)
    }

    /// As [`info`](Self::info), but a long queue is estimated as in [`Broker::overview`](crate::Broker::overview),
    /// which is several times faster in a large table.
    pub fn overview(&self) -> Result<QueueInfo> {
        self.count(true)
    }

    fn count(&self, prefers_sample: bool) -> Result<QueueInfo> {
        let mut queues = self
            .store()
            .overview(self.store().default_deadline(), Some(vec![self.name().into()]), prefers_sample)
            .map_err(self.doing("describing"))?;
        queues.pop().ok_or_else(|| Error::new(ErrorKind::Database, "the server returned no row"))
    }

    /// Stops all processes from claiming. Enqueues go on, and tasks that were claimed finish.
    pub fn pause(&self) -> Result<()> {
        self.store().set_paused(self.name(), true).map_err(self.doing("pausing"))
    }

    /// Ends a pause, and wakes the waiters.
    pub fn resume(&self) -> Result<()> {
        self.store().set_paused(self.name(), false).map_err(self.doing("resuming"))
    }

    /// Up to `size` of the tasks in `state`, from the start or from where an earlier page ended. It goes by the
    /// queue's name, so it lists both plain tasks and keyed messages.
    ///
    /// It is a [search](crate::Broker::search) for this queue and state that goes on until its page is full.
    /// So a page of running tasks may read all of the queue's unfinished ones.
    ///
    /// # Errors
    ///
    /// A `size` that is not between 1 and 10,000.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let emails = pgwake::Broker::connect("")?.queue("emails")?;
    /// let mut after = None;
    /// loop {
    ///     let page = emails.list(pgwake::State::Dead, 100, after)?;
    ///     for task in page.tasks() {
    ///         println!("{}: {:?}", task.id(), task.last_error());
    ///     }
    ///     after = page.next_cursor();
    ///     if after.is_none() {
    ///         break;
    ///     }
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn list(&self, state: State, size: usize, after: Option<Cursor>) -> Result<Page> {
        let filter = Filter::new().queue(self.name()).state(state);
        let listed = check_count("size", size, MAX_SEARCH_TASKS)
            .and_then(|()| self.store().search_until_full(&filter, size, after));
        listed.map_err(self.doing("listing"))
    }

    /// Makes every dead task ready again, with all its attempts. Returns how many. It goes by the queue's name, so it
    /// retries both plain tasks and keyed messages.
    ///
    /// It is a [`BulkOperation`], so it goes in steps. A task stays dead if an unfinished one has its dedup key.
    pub fn retry_dead(&self) -> Result<u64> {
        self.run_bulk(BulkAction::Retry, State::Dead).map_err(self.doing("retrying the dead of"))
    }

    /// Deletes the tasks that are in `state`, and returns how many. It goes by the queue's name, so **a plain handle
    /// also deletes the keyed messages of that name**, and a keyed one the plain tasks.
    ///
    /// It goes in steps, as [`retry_dead`](Self::retry_dead) does, and passes over tasks that are added
    /// or locked meanwhile.
    ///
    /// # Errors
    ///
    /// [`State::Running`] is refused: [cancel](crate::Broker::cancel) those.
    pub fn purge(&self, state: State) -> Result<u64> {
        self.run_bulk(BulkAction::Purge, state).map_err(self.doing("purging"))
    }

    fn run_bulk(&self, action: BulkAction, state: State) -> Result<u64> {
        BulkOperation::new(self.store().clone(), action, Filter::new().queue(self.name()).state(state)).run()
    }

    /// Sets, for all processes, how long dead tasks stay. The default, `None`, is until they are purged.
    ///
    /// The queue's consumers delete them as they go.
    pub fn set_keep_dead(&self, time: Option<Duration>) -> Result<()> {
        self.store().set_keep_dead(self.name(), time).map_err(self.doing("configuring"))
    }
}

//! Reading and changing one task, by its id.

use super::correction::Correction;
use super::reschedule::Reschedule;
use super::task_info::TaskInfo;
use crate::broker::Broker;
use crate::db::Executor;
use crate::error::Result;
use crate::task::TaskId;

impl Broker {
    /// Reads one task or keyed message.
    pub fn task(&self, id: TaskId) -> Result<Option<TaskInfo>> {
        self.store().task(id).map_err(|error| error.context(format_args!("reading task {id}")))
    }

    /// Cancels a task or keyed message. Returns `false` if it had finished or is unknown.
    ///
    /// A waiting task never runs. A running one can no longer be acked, and if its lease is being
    /// renewed, its holder is [asked to stop](crate::Claim::stop_requested) within a second. The other
    /// messages of a running batch come again, without having spent an attempt.
    ///
    /// A cancelled task stays stored for its [`keep`](crate::NewTask::keep), or else for an hour.
    pub fn cancel(&self, id: TaskId) -> Result<bool> {
        self.store().cancel(id).map_err(|error| error.context(format_args!("cancelling task {id}")))
    }

    /// Cancels as part of your transaction. In a hand-off, ack first.
    pub fn cancel_in<D>(&self, client: &mut impl Executor<D>, id: TaskId) -> Result<bool> {
        self.store().cancel_in(client, id).map_err(|error| error.context(format_args!("cancelling task {id}")))
    }

    /// Makes a dead task ready again, with all its attempts. Returns `false` if it is not dead.
    ///
    /// A keyed message goes before the waiting messages of its key.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it has expired, its group was cancelled, an unfinished task
    /// has its dedup key, or its schedule allows one task at a time and has one. It then stays dead.
    pub fn retry(&self, id: TaskId) -> Result<bool> {
        self.retry_with(id, Correction::new())
    }

    /// Changes a waiting task's due time or priority, and wakes a waiter. The task keeps its id. Returns
    /// `false` if it is running, finished or unknown.
    ///
    /// A keyed message that has not run yet takes the place in its key that its new time gives it. A task
    /// that waits for a group goes on waiting for it.
    pub fn reschedule(&self, id: TaskId, change: Reschedule) -> Result<bool> {
        self.store().reschedule(id, change).map_err(|error| error.context(format_args!("rescheduling task {id}")))
    }
}

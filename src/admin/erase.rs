//! Deleting one task for good.

use postgres::types::Type;

use crate::broker::Broker;
use crate::db::{Retry, column};
use crate::error::{Error, Result};
use crate::task::TaskId;

impl Broker {
    /// Deletes a task with its dedup key, errors and result. Returns `false` if nothing of it is stored.
    ///
    /// To its group, deleting a member that is not done is a failure, so the followers that need success are cancelled.
    ///
    /// Its steps, its result in its group and the copy of its error in a task that its death enqueued go too, and
    /// so do its input and output in a run, where it then counts as never run. What stays is its queue's and job's counts,
    /// its tenant's starts until a rate limit's period has passed, a run's hash of its input,
    /// and its outcome in a parent that has joined it.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the task is running: [cancel](Self::cancel) it first.
    pub fn delete(&self, id: TaskId) -> Result<bool> {
        let store = self.store();
        let deleted = store.call(store.default_deadline(), Retry::Never, move |schema, connection| {
            let row = schema.query_one(connection, "SELECT pgwake.erase_task($1)", &[(&id.get(), Type::INT8)])?;
            match column(&row, 0)? {
                "done" => Ok(true),
                "lost" => Ok(false),
                "running" => Err(Error::invalid("it is running; cancel it first")),
                "locked" => Err(Error::locked()),
                other => Err(Error::unexpected(other)),
            }
        });
        store.wrote(deleted).map_err(|error| error.context(format_args!("deleting task {id}")))
    }
}

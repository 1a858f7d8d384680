//! Changes that the dashboard makes only if a task is still as its user saw it.

use std::time::{Duration, SystemTime};

use super::bulk_action::BulkAction;
use super::correction::Correction;
use super::filter::Filter;
use super::task_info::TaskInfo;
use crate::broker::Broker;
use crate::enqueue::Locks;
use crate::error::Result;

impl Broker {
    /// Deletes a finished task, unless it has been retried since `seen` was read. Use it after asking someone. Returns
    /// `false` if the task was not finished, has changed, or is locked.
    pub(crate) fn delete_unchanged(&self, seen: &TaskInfo) -> Result<bool> {
        let (store, Some(at)) = (self.store(), seen.finished_at()) else { return Ok(false) };
        let same = Filter::new().state(seen.state()).since(at).until(at + Duration::from_micros(1));
        let applied =
            store.apply(store.default_deadline(), BulkAction::Purge, vec![seen.id().get()], same, Locks::Refuse);
        Ok(applied.map_err(|error| error.context(format_args!("deleting task {}", seen.id())))?.changed > 0)
    }
}

impl Correction {
    /// Changes nothing if the task has been retried since `seen` was read, which may have corrected it.
    pub(crate) fn if_unchanged(mut self, seen: &TaskInfo) -> Self {
        self.died_at = seen.finished_at().or(Some(SystemTime::UNIX_EPOCH));
        self
    }
}

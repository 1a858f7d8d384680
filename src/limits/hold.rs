//! Lets a handler hold back the work that is like its own.

use std::time::Duration;

use crate::broker::Kind;
use crate::error::Result;
use crate::lease::Claim;
use crate::task::Message;

impl<K: Kind> Claim<K> {
    /// [Holds](crate::Queue::hold) this claim's queue for `time`, in all processes. The claim itself must
    /// still be settled. A detached claim has no queue, so for it this does nothing.
    pub fn hold_queue(&self, time: Duration) -> Result<()> {
        self.queue.as_ref().map_or(Ok(()), |queue| queue.hold(time))
    }

    /// As [`hold_queue`](Self::hold_queue), but holds only the tasks of this claim's tenant. If it has none,
    /// that means the tasks that have none either.
    pub fn hold_tenant(&self, time: Duration) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        let tenant = self.messages.first().and_then(Message::tenant).unwrap_or_default();
        queue.store().hold_scope(queue.name(), Some(tenant), time).map_err(queue.doing("holding a tenant of"))
    }
}

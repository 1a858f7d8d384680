//! The task that is enqueued when another dies.

use super::outgoing::{Envelope, NewTask};
use crate::error::{Error, Result};

/// The task is stored among the options of the one that it stands by for, and those are read at every claim.
const MAX_PAYLOAD_BYTES: usize = 1 << 20;

impl NewTask {
    /// Enqueues `task` in the transaction in which this one dies, whether its last attempt failed, it failed for
    /// good, or its last lease ran out. A task that is cancelled, replaced, expired or purged does not die.
    ///
    /// The handler of `task` reads [what died](crate::Claim::dead_task) and [why](crate::Claim::dead_error). A task
    /// that is retried and dies again enqueues it again. Its delay and its expiry count from the death.
    ///
    /// A death must never be refused, so `task` cannot have a dedup key or a group. Its payload is at most 1 MiB.
    ///
    /// A last lease that ran out becomes a death at the next claim from its queue, so that waits while the queue is
    /// paused or has no consumer.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # use pgwake::NewTask;
    /// # let broker = pgwake::Broker::connect("")?;
    /// let (orders, refunds) = (broker.queue("orders")?, broker.queue("refunds")?);
    /// orders.enqueue(NewTask::new("ship order 17").on_dead(refunds.envelope("refund order 17")))?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn on_dead(self, task: Envelope) -> Self {
        self.with(|options| options.on_dead = Some(Box::new(task)))
    }
}

impl Envelope {
    /// The task that this one's death enqueues.
    pub(crate) fn on_dead(&self) -> Option<&Self> {
        self.task.options().on_dead.as_deref()
    }

    pub(super) fn check_on_dead(&self) -> Result<()> {
        let Some(next) = self.on_dead() else { return Ok(()) };
        let options = next.task.options();
        let checked = if next.dedup_key().is_some() || options.group.or(options.after_group).is_some() {
            Err(Error::invalid("it cannot have a dedup key or a group"))
        } else if next.payload().len() > MAX_PAYLOAD_BYTES {
            Err(Error::invalid(format!("payload must be at most {MAX_PAYLOAD_BYTES} bytes (1 MiB)")))
        } else {
            next.check()
        };
        checked.map_err(|error| error.context("the task of on_dead"))
    }
}

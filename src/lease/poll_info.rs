//! What a fetch learned about its queue.

use std::time::Duration;

use crate::broker::Stats;

/// How a task came to be fetched. A [`Scaler`](crate::Scaler) turns these into a number of pollers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollInfo {
    pub(crate) sync_match: bool,
    pub(crate) waited: Duration,
    pub(crate) queue_time: Duration,
    pub(crate) stats: Option<Stats>,
}

impl PollInfo {
    /// Whether the task became ready while the fetch was already waiting. If not, it came from the backlog.
    pub fn sync_match(&self) -> bool {
        self.sync_match
    }

    /// How long the fetch took, asleep and in statements.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// How long the task had been ready, by the database's clock.
    pub fn queue_time(&self) -> Duration {
        self.queue_time
    }

    /// The queue's statistics, if this process has seen any in the last 3 s.
    ///
    /// They ride along on a claim about once a second, and less often while counting is slow.
    /// [`Queue::describe`](crate::Queue::describe) asks the server for them.
    pub fn stats(&self) -> Option<Stats> {
        self.stats
    }
}

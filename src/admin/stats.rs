//! The methods that return a queue's statistics.

use std::time::Instant;

use super::queue_info::QueueInfo;
use crate::broker::{Broker, Kind, Queue, Stats};
use crate::error::Result;

impl<K: Kind> Queue<K> {
    /// The queue's backlog and rates, over all processes. The cost is bounded however large it is.
    ///
    /// At most ten statements a second are sent, and concurrent callers share them. The answer reflects
    /// this broker's own writes, and is at most 100 ms older than the call.
    pub fn describe(&self) -> Result<Stats> {
        let (store, deadline) = (self.store(), self.store().default_deadline());
        let query = || store.describe(deadline, self.name(), K::KEYED);
        self.source().stats.refresh(deadline.deadline, || store.writes(), query).map_err(self.doing("describing"))
    }

    /// The statistics that this process saw in the last 3 s, or else those of [`describe`](Self::describe).
    pub(crate) fn recent_stats(&self) -> Result<Stats> {
        self.source().stats.recent(Instant::now()).map_or_else(|| self.describe(), Ok)
    }
}

impl Broker {
    /// Whether the queue has tasks or settings, ended a task in the last day, or is named by a worker or a schedule.
    ///
    /// Queues need no creating, so this is how a tool tells a mistyped name from a queue that is empty.
    pub fn knows_queue(&self, queue: &str) -> Result<bool> {
        Ok(self.store().has_record_of(queue).map_err(|error| error.context("listing queues"))?
            || self.workers()?.iter().any(|worker| worker.queues().iter().any(|served| served == queue))
            || self.schedules()?.iter().any(|schedule| schedule.queue() == Some(queue)))
    }

    /// Every queue that has tasks or settings, or finished a task in the last day, by name.
    ///
    /// Counts are exact up to 10,000, so it reads up to that many tasks of each queue and state.
    pub fn queues(&self) -> Result<Vec<QueueInfo>> {
        self.store().all_queues().map_err(|error| error.context("listing queues"))
    }

    /// The same queues as [`queues`](Self::queues), in one statement whose cost does not grow with their lengths.
    ///
    /// The queues share one sample of the tables, so counts become [estimates](QueueInfo::is_exact) sooner.
    /// Use it for anything that refreshes itself.
    pub fn overview(&self) -> Result<Vec<QueueInfo>> {
        self.store()
            .overview(self.store().default_deadline(), None, true)
            .map_err(|error| error.context("listing queues"))
    }
}

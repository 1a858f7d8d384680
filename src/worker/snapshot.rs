//! A worker's state at one moment.

use std::sync::Arc;
use std::time::Duration;

use super::event::{Counts, Ending};
use crate::task::TaskId;
use crate::wake::WakeMode;

/// A worker at one moment. [`Worker::shutdown`](crate::Worker::shutdown) returns the last.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(super) pollers: usize,
    pub(super) running: Vec<TaskId>,
    pub(super) prefetched: usize,
    pub(super) unsettled: usize,
    pub(super) stuck: usize,
    pub(super) queues: Vec<QueueSnapshot>,
    pub(super) counts: Counts,
    pub(super) wake_mode: WakeMode,
    pub(super) min_poll_latency: Option<Duration>,
}

impl Snapshot {
    /// The number of pollers, each of which can have one claim in flight.
    pub fn pollers(&self) -> usize {
        self.pollers
    }

    /// The number of handlers that are running.
    pub fn busy(&self) -> usize {
        self.running.len()
    }

    /// What they are running: each task, or the first of each batch or bulk.
    pub fn running(&self) -> &[TaskId] {
        &self.running
    }

    /// Tasks or batches that are claimed and have not started.
    pub fn prefetched(&self) -> usize {
        self.prefetched
    }

    /// Those whose ending the server has not yet confirmed. If the process ends now, they may run again.
    pub fn unsettled(&self) -> usize {
        self.unsettled
    }

    /// How many tasks or batches have had this ending since the start.
    pub fn count(&self, ending: Ending) -> u64 {
        self.counts.get(ending)
    }

    /// The number of threads whose handlers [overran](crate::PoolBuilder::abandon_overruns) and have not returned.
    pub fn stuck(&self) -> usize {
        self.stuck
    }

    /// Each queue, in the order in which they were added. A removed queue stays until its last task is settled.
    pub fn queues(&self) -> &[QueueSnapshot] {
        &self.queues
    }

    /// The broker's wake mode. With several brokers, it is `Listening` only if all of them are.
    pub fn wake_mode(&self) -> WakeMode {
        self.wake_mode
    }

    /// See [`Scaler::min_poll_latency`](crate::Scaler::min_poll_latency).
    pub fn min_poll_latency(&self) -> Option<Duration> {
        self.min_poll_latency
    }
}

/// One queue of a worker at one moment.
#[derive(Clone, Debug)]
pub struct QueueSnapshot {
    pub(super) name: Arc<str>,
    pub(super) keyed: bool,
    pub(super) busy: usize,
    pub(super) prefetched: usize,
    pub(super) counts: Counts,
}

impl QueueSnapshot {
    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is a [`KeyedQueue`](crate::KeyedQueue).
    pub fn is_keyed(&self) -> bool {
        self.keyed
    }

    /// The number of threads that are running its handler.
    pub fn busy(&self) -> usize {
        self.busy
    }

    /// Its tasks or batches that are claimed and have not started.
    pub fn prefetched(&self) -> usize {
        self.prefetched
    }

    /// How many of its tasks or batches have had this ending since the queue was added.
    pub fn count(&self, ending: Ending) -> u64 {
        self.counts.get(ending)
    }
}

//! What a worker tells of itself.

use std::time::Duration;

use crate::error::Error;
use crate::queue::PollInfo;
use crate::task::TaskId;
use crate::wake::WakeMode;

/// What became of a task or batch that a worker claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ending {
    /// It was acked.
    Done,
    /// It failed, and will be tried again.
    Retry,
    /// It failed, and is dead.
    Dead,
    /// Its handler put it off.
    Snoozed,
    /// It was given back before it started.
    GivenBack,
    /// It was cancelled or claimed again.
    Lost,
    /// The server could not be told before the worker ended, so it may run again.
    Unconfirmed,
}

/// Something that happened in a worker, for [`on_event`](crate::WorkerBuilder::on_event).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A poll claimed work.
    #[non_exhaustive]
    Claimed {
        /// How many tasks or batches.
        count: usize,
        /// The first one's poll data.
        info: PollInfo,
    },
    /// A task or batch was settled.
    #[non_exhaustive]
    Ended {
        /// The task, or the batch's first message.
        id: TaskId,
        /// What became of it.
        ending: Ending,
        /// How long its handler ran.
        ran_for: Duration,
        /// Why it failed, if it did.
        error: Option<&'a str>,
    },
    /// The scaler chose another number of pollers.
    #[non_exhaustive]
    Scaled {
        /// The new number.
        pollers: usize,
    },
    /// A statement failed. The worker carries on if the error is transient.
    Error(&'a Error),
}

/// How many claims have had each [`Ending`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Counts([u64; Ending::Unconfirmed as usize + 1]);

impl Counts {
    pub fn add(&mut self, ending: Ending) {
        self.0[ending as usize] += 1;
    }
}

impl std::fmt::Debug for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        use Ending::{Dead, Done, GivenBack, Lost, Retry, Snoozed, Unconfirmed};
        f.debug_map()
            .entries([Done, Retry, Dead, Snoozed, GivenBack, Lost, Unconfirmed].into_iter().zip(self.0))
            .finish()
    }
}

/// A worker at one moment. [`Worker::shutdown`](crate::Worker::shutdown) returns the last.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(super) pollers: usize,
    pub(super) running: Vec<TaskId>,
    pub(super) prefetched: usize,
    pub(super) unsettled: usize,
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

    /// What they are running: each task, or each batch's first message.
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
        self.counts.0[ending as usize]
    }

    /// The broker's wake mode.
    pub fn wake_mode(&self) -> WakeMode {
        self.wake_mode
    }

    /// See [`Scaler::min_poll_latency`](crate::Scaler::min_poll_latency).
    pub fn min_poll_latency(&self) -> Option<Duration> {
        self.min_poll_latency
    }
}

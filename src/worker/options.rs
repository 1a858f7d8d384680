//! How a pool treats one of its queues.

use std::time::Duration;

use crate::bounds::{check_count, check_span};
use crate::error::Result;

pub(super) const MAX_THREADS: usize = 10_000;
const MAX_WEIGHT: usize = 1_000_000;

/// One queue's share of a [pool](crate::Worker::pool), and the timeout of its handler.
///
/// The lease and the retry backoff come from the queue's handle: see [`Queue::with_lease`](crate::Queue::with_lease)
/// and [`Queue::with_retry_backoff`](crate::Queue::with_retry_backoff).
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use pgwake::QueueOptions;
///
/// let reports = QueueOptions::new().max_threads(2).timeout(Duration::from_secs(600));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct QueueOptions {
    pub(super) weight: usize,
    pub(super) rank: i16,
    pub(super) max_threads: usize,
    pub(super) timeout: Option<Duration>,
    pub(super) prefetches_last_attempts: bool,
}

impl QueueOptions {
    /// A weight of 1, a rank of 0, no cap, and the pool's timeout.
    pub const fn new() -> Self {
        Self { weight: 1, rank: 0, max_threads: MAX_THREADS, timeout: None, prefetches_last_attempts: false }
    }

    /// The queue's share of the threads' time while other queues of its rank have work too. From 1 to
    /// 1,000,000; the default is 1.
    ///
    /// A task that takes less than a millisecond counts as one millisecond. A queue saves up no share while
    /// it is empty.
    pub const fn weight(self, weight: usize) -> Self {
        Self { weight, ..self }
    }

    /// A free thread goes to the highest rank that has work, so lower ranks can starve. The default is 0.
    pub const fn rank(self, rank: i16) -> Self {
        Self { rank, ..self }
    }

    /// The most threads of this pool that run the queue's handler at once. The default is all of them.
    pub const fn max_threads(self, max_threads: usize) -> Self {
        Self { max_threads, ..self }
    }

    /// How long the queue's handler may run, in place of [the pool's timeout](crate::PoolBuilder::timeout).
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Also claims last attempts ahead. A crash then kills tasks that never started, so someone must revive them.
    #[cfg(feature = "web")]
    pub(crate) const fn prefetch_last_attempts(self) -> Self {
        Self { prefetches_last_attempts: true, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_count("weight", self.weight, MAX_WEIGHT)?;
        check_count("max_threads", self.max_threads, MAX_THREADS)?;
        self.timeout.map_or(Ok(()), |timeout| check_span("timeout", timeout))
    }
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self::new()
    }
}

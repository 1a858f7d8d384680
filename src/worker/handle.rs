//! The handle of a running worker.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::Snapshot;
use super::state::Shared;
use crate::backoff::Backoff;
use crate::error::Result;
use crate::queue::Kind;
use crate::time::after;

/// No notification says that a queue is empty, so `wait_until_empty` asks whenever the worker is idle.
const EMPTY_CHECK: Backoff = Backoff::exponential(Duration::from_millis(5), Duration::from_millis(500));

/// Threads that run a handler on a queue's tasks, with renewal, retries, prefetch and scaling built in.
///
/// It claims ahead only what its handlers should start within 50 ms, and at most 2,000 tasks and 8 MiB.
/// What has not started after 100 ms is given back. A newly arrived high priority can be overtaken by
/// that much. Only tasks on a first attempt that is not their last are claimed ahead.
///
/// A database outage never ends it. Dropping the last clone begins a shutdown, and does not wait for it.
///
/// # Example
///
/// ```no_run
/// use std::time::Duration;
/// use pgwake::{Task, Worker};
/// # let emails = pgwake::Broker::connect("")?.queue("emails")?;
///
/// let worker = Worker::builder(&emails).threads(8).start(|task: &Task| {
///     println!("mailing {}", std::str::from_utf8(task.payload())?);
///     Ok(())
/// })?;
/// // ... until it is time to go:
/// let last = worker.shutdown(Duration::from_secs(30))?;
/// println!("{} tasks were still running", last.busy());
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "the worker stops when this is dropped"]
pub struct Worker(Arc<Owner>);

struct Owner(Arc<dyn Running>);

/// A worker of either kind.
trait Running: Send + Sync {
    fn stop(&self);
    fn snapshot(&self) -> Snapshot;
    fn wait(&self, deadline: Instant) -> Result<bool>;
    fn wait_until_empty(&self, deadline: Instant) -> Result<bool>;
    fn shutdown(&self, deadline: Instant) -> Result<Snapshot>;
}

impl Worker {
    pub(super) fn new<K: Kind>(shared: Arc<Shared<K>>) -> Self {
        Self(Arc::new(Owner(shared)))
    }

    /// Its pollers, busy handlers, counts and wake mode. It does no I/O.
    pub fn snapshot(&self) -> Snapshot {
        self.0.0.snapshot()
    }

    /// Blocks until the worker is stopping, or for `timeout`. Returns whether it is.
    ///
    /// It stops on [`shutdown`](Self::shutdown) from another thread, or when the broker is closed.
    ///
    /// # Errors
    ///
    /// The error that ended it: one that waiting cannot cure, such as a missing schema or grant.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.0.0.wait(after(Instant::now(), timeout))
    }

    /// Blocks until the queue has no unfinished task, or for `timeout`. Returns whether it is empty.
    ///
    /// Tasks that are delayed, waiting for a retry, or running elsewhere all count as unfinished. The
    /// worker goes on running. If it stops first, the answer is `false`.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait).
    pub fn wait_until_empty(&self, timeout: Duration) -> Result<bool> {
        self.0.0.wait_until_empty(after(Instant::now(), timeout))
    }

    /// Stops claiming, gives back what has not started, [asks](crate::Stop::Shutdown) running handlers
    /// to stop, and waits up to `grace` for them.
    ///
    /// The snapshot tells what was left. Handlers that are still [running](Snapshot::running) keep their
    /// leases and settle if the process lives long enough. Calling this again waits again.
    ///
    /// # Errors
    ///
    /// The error that had ended the worker, if one had.
    pub fn shutdown(&self, grace: Duration) -> Result<Snapshot> {
        self.0.0.shutdown(after(Instant::now(), grace))
    }
}

impl<K: Kind> Running for Shared<K> {
    fn stop(&self) {
        self.stop();
    }

    fn snapshot(&self) -> Snapshot {
        let wake_mode = self.queue.context().wake_mode();
        let state = self.state.lock();
        Snapshot {
            pollers: state.pollers,
            running: state.running.iter().flatten().map(|lease| lease.first).collect(),
            prefetched: state.buffer.len(),
            unsettled: state.unsettled,
            counts: state.counts,
            wake_mode,
            min_poll_latency: state.scaler.min_poll_latency(),
        }
    }

    fn wait(&self, deadline: Instant) -> Result<bool> {
        let mut state = self.state.lock();
        self.state_changed.wait_while_until(&mut state, |state| !state.stopping, deadline);
        state.fatal.clone().map_or(Ok(state.stopping), Err)
    }

    fn wait_until_empty(&self, deadline: Instant) -> Result<bool> {
        let store = self.queue.store();
        let (mut checks, mut counts) = (0_u32, None);
        loop {
            let mut state = self.state.lock();
            self.state_changed.wait_while_until(&mut state, |state| !state.stopping && !state.is_quiet(), deadline);
            let worth_asking = !state.stopping && state.is_quiet();
            checks = if counts.replace(state.counts) == Some(state.counts) { checks.saturating_add(1) } else { 0 };
            drop(state);
            if worth_asking {
                let limit = store.deadline_at(Instant::now());
                match store.is_empty(limit, self.queue.name(), K::KEYED) {
                    Ok(true) => return Ok(true),
                    Ok(false) => {}
                    Err(error) => self.on_error(&error),
                }
            }
            if self.wait(deadline.min(Instant::now() + EMPTY_CHECK.delay(checks)))? || Instant::now() >= deadline {
                return Ok(false);
            }
        }
    }

    fn shutdown(&self, deadline: Instant) -> Result<Snapshot> {
        self.stop();
        let mut state = self.state.lock();
        self.state_changed.wait_while_until(&mut state, |state| state.busy > 0, deadline);
        let limit = self.queue.store().deadline_at(deadline);
        self.state_changed.wait_while_until(
            &mut state,
            |state| state.pollers > 0 || state.unsettled > 0,
            after(deadline, limit.grace),
        );
        state.fatal.clone().map_or(Ok(()), Err)?;
        drop(state);
        Ok(self.snapshot())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.snapshot()).finish()
    }
}

//! The handle of a running worker.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handler::AnyHandler;
use super::options::{MAX_THREADS, QueueOptions};
use super::runner::NewQueue;
use super::snapshot::Snapshot;
use super::state::WorkerState;
use super::threads::Shared;
use crate::bounds::check_count;
use crate::broker::{Kind, Queue};
use crate::error::Result;
use crate::time::after;
use crate::wake::WakeMode;

/// Threads that run handlers on the tasks of one or more queues, with lease renewal, retries, prefetch and
/// scaling built in. Make one with [`Worker::pool`], or with [`Worker::builder`] for a single queue.
///
/// It claims ahead only what its handlers should start within 50 ms, and at most 2,000 tasks and 8 MiB.
/// What has not started after 100 ms is given back. A newly arrived high priority can be overtaken by
/// that much. A task is not claimed ahead for its last attempt, or once a retry's lease has run out, because a crash
/// would cost it an attempt that it never started.
///
/// A database outage never ends it. Dropping the last clone begins a shutdown, and does not wait for it.
///
/// While the server takes no acks or renewals, as on a full disk, it claims nothing. It reports work that it cannot
/// take, such as that of a paused queue, with a warning and [`Event::Blocked`](crate::Event::Blocked).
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

/// Stops the worker when the last clone of its handle is dropped.
struct Owner(Arc<Shared>);

impl Worker {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Owner(shared)))
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Starts serving another queue from the same threads.
    ///
    /// # Errors
    ///
    /// A bad option, a queue that the worker already serves, a missing schema, or
    /// [`Closed`](crate::ErrorKind::Closed) if the worker is shutting down.
    pub fn add_queue<K: Kind>(
        &self,
        queue: &Queue<K>,
        options: QueueOptions,
        handler: impl AnyHandler<K>,
    ) -> Result<()> {
        self.shared().add_queues(vec![NewQueue::new(queue, options, handler)?])
    }

    /// Stops serving a queue, and returns whether the worker served it.
    ///
    /// Its tasks that have not started are given back. Its running handlers finish undisturbed, and this
    /// call does not wait for them.
    pub fn remove_queue<K: Kind>(&self, queue: &Queue<K>) -> bool {
        self.shared().update(|state| {
            let id = state.find_queue(queue.context(), queue.name(), K::KEYED);
            id.map(|id| state.remove_queue(id, Instant::now())).is_some()
        })
    }

    /// Changes how many handlers may run at a time, up to 10,000. With 0, the worker claims nothing.
    ///
    /// Running handlers finish undisturbed, and tasks that were claimed ahead and now have no thread are given back.
    /// Threads that are no longer needed sleep until they are needed again.
    ///
    /// # Errors
    ///
    /// Too high a number, or the system cannot start another thread. The old number then still holds.
    pub fn set_threads(&self, threads: usize) -> Result<()> {
        check_count("threads", threads.max(1), MAX_THREADS)?;
        self.shared().set_threads(threads)
    }

    /// Its pollers, busy handlers, counts and wake mode, in all and for each queue. It does no I/O.
    pub fn snapshot(&self) -> Snapshot {
        let contexts = self.shared().read(WorkerState::contexts);
        let listening = contexts.iter().all(|context| context.wake_mode() == WakeMode::Listening);
        self.shared().read(|state| state.snapshot(if listening { WakeMode::Listening } else { WakeMode::Polling }))
    }

    /// Blocks until the worker is stopping, or for `timeout`. Returns whether it is.
    ///
    /// It stops on [`shutdown`](Self::shutdown) from another thread, or when its last broker is closed.
    ///
    /// # Errors
    ///
    /// The error that ended it: one that needs a person, such as a missing schema or grant.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        let stopping = self.shared().wait_until(after(Instant::now(), timeout), WorkerState::is_stopping);
        self.shared().read(WorkerState::fatal_error).map(|()| stopping)
    }

    /// Blocks until its queues have no unfinished task, or for `timeout`. Returns whether they are empty.
    ///
    /// Tasks that are delayed, paused, waiting for a retry, or running elsewhere all count as unfinished. The
    /// worker goes on running. If it stops first, the answer is `false`.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait), or [`InvalidInput`](crate::ErrorKind::InvalidInput) if all that is left in
    /// a queue is work of the other kind, such as keyed messages for a worker of the plain queue, or followers that
    /// wait for the retry of a [failed group](crate::GroupInfo::has_failed).
    pub fn wait_until_empty(&self, timeout: Duration) -> Result<bool> {
        self.shared().wait_until_empty(after(Instant::now(), timeout))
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
        let (shared, deadline) = (self.shared(), after(Instant::now(), grace));
        shared.update(WorkerState::stop);
        shared.wait_until(deadline, |state| !state.is_running_handlers());
        let contexts = shared.read(WorkerState::contexts);
        let statement_grace = contexts.iter().map(|context| context.store.deadline_at(deadline).grace).max();
        let latest = after(deadline, statement_grace.unwrap_or_default());
        shared.wait_until(latest, |state| !state.is_talking_to_server());
        // A worker whose handlers still hold tasks stays listed, and leaves when its last thread ends.
        if !shared.read(|state| state.is_running_handlers()) {
            shared.unlist(latest);
        }
        shared.read(WorkerState::fatal_error).map(|()| self.snapshot())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.update(WorkerState::stop);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.snapshot()).finish()
    }
}

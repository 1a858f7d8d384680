//! A worker for a single queue, which is the simplest case of a pool.

use std::fmt;
use std::time::Duration;

use super::event::Event;
use super::handle::Worker;
use super::handler::{AnyHandler, Failure, HandlerCall};
use super::policy::Pollers;
use super::pool::PoolBuilder;
use super::snapshot::Snapshot;
use crate::broker::{Kind, Plain, Queue};
use crate::error::Result;
use crate::lease::Claim;

/// The options of a [`Worker`] for one queue. They are checked when it starts.
#[must_use]
pub struct WorkerBuilder<K: Kind = Plain> {
    queue: Queue<K>,
    pool: PoolBuilder,
}

impl Worker {
    /// Starts on a worker for one queue of either kind. It takes the handle's lease and backoffs.
    ///
    /// For several queues, use a [`pool`](Self::pool).
    pub fn builder<K: Kind>(queue: &Queue<K>) -> WorkerBuilder<K> {
        WorkerBuilder { queue: queue.clone(), pool: Self::pool() }
    }
}

impl<K: Kind> WorkerBuilder<K> {
    /// The number of handler threads, up to 10,000. The default is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { pool: self.pool.threads(threads), ..self }
    }

    /// The bounds within which the pollers scale. The default is from 1 to 8.
    pub fn pollers(self, pollers: Pollers) -> Self {
        Self { pool: self.pool.pollers(pollers), ..self }
    }

    /// Tells this worker apart in the list of workers. See [`PoolBuilder::label`].
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { pool: self.pool.label(label), ..self }
    }

    /// How long a handler may run. The default is no limit. See [`PoolBuilder::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { pool: self.pool.timeout(timeout), ..self }
    }

    /// Gives up on handlers that ignore their timeout. See [`PoolBuilder::abandon_overruns`].
    pub fn abandon_overruns(self, grace: Duration, max_abandoned: usize) -> Self {
        Self { pool: self.pool.abandon_overruns(grace, max_abandoned), ..self }
    }

    /// Calls `hook` for each [`Event`], on the worker's own threads. It should be quick.
    pub fn on_event(self, hook: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { pool: self.pool.on_event(hook), ..self }
    }

    /// Wraps each call of the handler. See [`PoolBuilder::around`].
    pub fn around(self, hook: impl Fn(HandlerCall<'_>) -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        Self { pool: self.pool.around(hook), ..self }
    }

    /// Serves the queue with a handler that is no closure, such as a [`Router`](crate::Router) or a
    /// [`BulkHandler`](crate::BulkHandler). Then call `start` or `run_until_empty`, with no argument.
    ///
    /// # Example
    ///
    /// ```no_run
    /// use pgwake::{Router, Worker};
    /// # let emails = pgwake::Broker::connect("")?.queue("emails")?;
    ///
    /// let jobs = Router::new().raw("ping", |_, task| Ok(task.set_result("pong")?));
    /// let worker = Worker::builder(&emails).threads(8).handler(jobs).start()?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn handler(self, handler: impl AnyHandler<K>) -> PoolBuilder {
        self.pool.queue(&self.queue, handler)
    }

    /// Starts the threads. `Ok` from `handler` acks its task. A [`Failure`] or a panic fails that task alone.
    ///
    /// It takes a closure, so that the closure need not name its argument's type. For any other handler, use
    /// [`handler`](Self::handler).
    ///
    /// # Errors
    ///
    /// A bad option, or an error that waiting cannot cure, such as a missing schema. A database that is
    /// down is no error. Later errors come from [`Worker::wait`] and [`Worker::shutdown`].
    pub fn start(self, handler: impl Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync + 'static) -> Result<Worker> {
        self.handler(handler).start()
    }

    /// Starts the worker, [waits until the queue is empty](Worker::wait_until_empty), and shuts it down. This
    /// suits batch jobs and tests.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start) and [`Worker::wait_until_empty`], or [`Closed`](crate::ErrorKind::Closed) if
    /// the broker was closed before the queue was empty.
    pub fn run_until_empty(
        self,
        handler: impl Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Result<Snapshot> {
        self.handler(handler).run_until_empty()
    }
}

impl<K: Kind> fmt::Debug for WorkerBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerBuilder").field("queue", &self.queue).field("pool", &self.pool).finish()
    }
}

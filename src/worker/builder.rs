//! A worker's options, and its start.

use std::fmt;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::{Event, Snapshot};
use super::executor::Handler;
use super::failure::Failure;
use super::handle::Worker;
use super::scaler::{Pollers, Scaler};
use super::state::{Hook, Shared, WorkerState};
use crate::bounds::{check_count, check_span};
use crate::error::{Error, Result};
use crate::queue::{Claim, Kind, Plain, Queue};
use crate::thread::spawn;

/// The options of a [`Worker`]. They are checked when it starts.
#[must_use]
pub struct WorkerBuilder<K: Kind = Plain> {
    queue: Queue<K>,
    threads: usize,
    pollers: Pollers,
    timeout: Option<Duration>,
    hook: Option<Hook>,
}

impl Worker {
    /// Starts on a worker for a queue of either kind. It takes the handle's lease and backoffs.
    pub fn builder<K: Kind>(queue: &Queue<K>) -> WorkerBuilder<K> {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        WorkerBuilder {
            queue: queue.clone().with_renewal(true),
            threads,
            pollers: Pollers::default(),
            timeout: None,
            hook: None,
        }
    }
}

impl<K: Kind> WorkerBuilder<K> {
    /// The number of handler threads, up to 10,000. The default is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The bounds within which the pollers scale. The default is from 1 to 8.
    pub fn pollers(self, pollers: Pollers) -> Self {
        Self { pollers, ..self }
    }

    /// How long a handler may run. The default is no limit.
    ///
    /// A thread cannot be killed. So the handler is [asked to stop](Claim::stop_requested), and its lease
    /// is no longer renewed: if it hangs, the task goes to another when the lease ends.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Calls `hook` for each [`Event`], on the worker's own threads. It should be quick.
    pub fn on_event(self, hook: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Arc::new(hook)), ..self }
    }

    /// Starts the threads. `Ok` from `handler` acks; a [`Failure`] or a panic fails that task alone.
    ///
    /// # Errors
    ///
    /// A bad option, or an error that waiting cannot cure, such as a missing schema. A database that is
    /// down is no error. Later errors come from [`Worker::wait`] and [`Worker::shutdown`].
    pub fn start(self, handler: impl Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync + 'static) -> Result<Worker> {
        let queue = self.queue.clone();
        self.open(Arc::new(handler)).map_err(queue.doing("starting a worker on"))
    }

    /// Starts the worker, [waits until the queue is empty](Worker::wait_until_empty), and shuts it down.
    /// For batch jobs and tests.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start) and [`Worker::wait`], or [`Closed`](crate::ErrorKind::Closed) if the
    /// broker was closed before the queue was empty.
    pub fn run_until_empty(
        self,
        handler: impl Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Result<Snapshot> {
        let worker = self.start(handler)?;
        let emptied = worker.wait_until_empty(Duration::MAX)?;
        let last = worker.shutdown(Duration::ZERO)?;
        if emptied { Ok(last) } else { Err(Error::closed()) }
    }

    fn open(self, handler: Arc<Handler<K>>) -> Result<Worker> {
        let Self { queue, threads, pollers, timeout, hook } = self;
        queue.check_options()?;
        check_count("threads", threads, 10_000)?;
        timeout.map_or(Ok(()), |timeout| check_span("timeout", timeout))?;
        let state = WorkerState::new(threads, Scaler::new(pollers)?);
        if let Err(error) = queue.store().check_schema(queue.store().deadline_at(Instant::now()))
            && !error.is_transient()
        {
            return Err(error);
        }

        let shared = Shared::new(queue, hook, state);
        // From here on, an error drops the worker, which stops the threads that have started.
        let worker = Worker::new(shared.clone());
        let completer = shared.clone();
        spawn("completer", move || completer.completer())?;
        for slot in 0..threads {
            let (shared, handler) = (shared.clone(), handler.clone());
            spawn("handler", move || shared.handle(slot, &*handler, timeout))?;
        }
        shared.spawn_pollers()?;
        Ok(worker)
    }
}

impl<K: Kind> fmt::Debug for WorkerBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkerBuilder")
            .field("queue", &self.queue)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}

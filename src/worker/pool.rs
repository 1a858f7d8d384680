//! A pool's options, and its start.

use std::fmt;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::Event;
use super::handle::Worker;
use super::handler::{AnyHandler, Failure, HandlerCall};
use super::options::{MAX_THREADS, QueueOptions};
use super::policy::{Pollers, Scaler};
use super::runner::NewQueue;
use super::snapshot::Snapshot;
use super::state::{Added, WorkerState};
use super::threads::{Completer, Executor, Fetcher, Settings, Shared, Watchdog};
use crate::bounds::{MAX_NAME_BYTES, check_count, check_name, check_span};
use crate::broker::{Context, Kind, Queue};
use crate::error::{Error, Result};
use crate::random::noise;

/// The queues and options of a [`Worker`]. They are checked when it starts.
#[must_use]
pub struct PoolBuilder {
    queues: Vec<Result<NewQueue>>,
    threads: usize,
    pollers: Pollers,
    settings: Settings,
    watchdog: Option<Watchdog>,
}

impl Worker {
    /// Starts on a worker whose threads serve any number of queues, of either kind and of any broker.
    ///
    /// Its threads, connections and idle statements do not grow with the number of queues.
    ///
    /// # Example
    ///
    /// ```no_run
    /// use pgwake::{Batch, QueueOptions, Task, Worker};
    /// # let broker = pgwake::Broker::connect("")?;
    /// let (emails, orders) = (broker.queue("emails")?, broker.keyed_queue("orders")?);
    /// let worker = Worker::pool()
    ///     .threads(16)
    ///     .queue(&emails, |task: &Task| Ok(println!("{:?}", task.payload())))
    ///     .queue_with(&orders, QueueOptions::new().weight(3), |batch: &Batch| Ok(println!("{}", batch.key())))
    ///     .start()?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn pool() -> PoolBuilder {
        PoolBuilder {
            queues: Vec::new(),
            threads: std::thread::available_parallelism().map_or(1, NonZero::get),
            pollers: Pollers::default(),
            settings: Settings::default(),
            watchdog: None,
        }
    }
}

impl PoolBuilder {
    /// Serves `queue` with `handler`. The worker uses the handle's lease and backoffs.
    pub fn queue<K: Kind>(self, queue: &Queue<K>, handler: impl AnyHandler<K>) -> Self {
        self.queue_with(queue, QueueOptions::new(), handler)
    }

    /// Serves `queue` with `handler`, and gives it a weight, a rank, a cap or a timeout.
    pub fn queue_with<K: Kind>(mut self, queue: &Queue<K>, options: QueueOptions, handler: impl AnyHandler<K>) -> Self {
        self.queues.push(NewQueue::new(queue, options, handler));
        self
    }

    /// The number of handler threads, up to 10,000. The default is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Tells this worker apart in the [list of workers](crate::Broker::workers), such as by the application's
    /// release. It has 1 to 255 bytes, and the default is none.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.settings.label = Some(label.into());
        self
    }

    /// The bounds within which each broker's pollers scale. The default is from 1 to 8.
    pub fn pollers(self, pollers: Pollers) -> Self {
        Self { pollers, ..self }
    }

    /// How long a handler may run, unless its queue has [its own timeout](QueueOptions::timeout). The default
    /// is no limit.
    ///
    /// A thread cannot be killed. So the handler is [asked to stop](crate::Claim::stop_requested), and its lease
    /// is no longer renewed. If it hangs, its task goes to another thread when the lease ends, and its own
    /// thread stays occupied unless you [abandon overruns](Self::abandon_overruns).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Fails the attempt of a handler that is still running `grace` after its timeout, and starts a new thread
    /// in its place. It is off by default.
    ///
    /// The old thread runs on until its handler returns, perhaps beside the task's next attempt, and its
    /// result is ignored. While `max_abandoned` such threads exist, further overruns are failed but their
    /// threads are not replaced. Each overrun is logged, and reported as [`Event::Overran`].
    pub fn abandon_overruns(self, grace: Duration, max_abandoned: usize) -> Self {
        Self { watchdog: Some(Watchdog { grace, max_abandoned }), ..self }
    }

    /// Calls `hook` for each [`Event`], on the worker's own threads. It should be quick.
    pub fn on_event(mut self, hook: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.settings.on_event = Some(Box::new(hook));
        self
    }

    /// Calls `hook` in place of each handler, on the handler's thread. The hook [runs](HandlerCall::run) the
    /// handler, and what the hook returns settles the task. Use it for tracing spans, metrics or error reports.
    ///
    /// A later hook runs inside an earlier one.
    ///
    /// # Example
    ///
    /// ```
    /// let pool = pgwake::Worker::pool().around(|call| {
    ///     let (queue, began) = (call.queue(), std::time::Instant::now());
    ///     let result = call.run();
    ///     println!("{queue}: {result:?} after {:?}", began.elapsed());
    ///     result
    /// });
    /// ```
    pub fn around(mut self, hook: impl Fn(HandlerCall<'_>) -> Result<(), Failure> + Send + Sync + 'static) -> Self {
        self.settings.around = Some(match self.settings.around.take() {
            None => Box::new(hook),
            Some(outer) => Box::new(move |call| {
                let HandlerCall { queue, messages, handler } = call;
                let mut inner = || hook(HandlerCall { queue, messages, handler: &mut *handler });
                outer(HandlerCall { queue, messages, handler: &mut inner })
            }),
        });
        self
    }

    /// Lets settlements gather for `interval`, and calls `hook` before each statement that sends them. So what
    /// handlers have buffered can be stored first. An error of the hook counts as one of that statement.
    #[cfg(feature = "web")]
    pub(crate) fn before_settling(
        mut self,
        interval: Duration,
        hook: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.settings.settle_interval = interval;
        self.settings.before_settling = Some(Box::new(hook));
        self
    }

    /// Starts the threads. `Ok` from a handler acks its task. A [`Failure`] or a panic fails that task alone.
    ///
    /// # Errors
    ///
    /// A bad option, a queue that was given twice, or an error that waiting cannot cure, such as a missing
    /// schema. A database that is down is no error. Later errors come from [`Worker::wait`] and
    /// [`Worker::shutdown`].
    pub fn start(self) -> Result<Worker> {
        let threads = self.threads;
        self.start_with(threads)
    }

    /// As [`start`](Self::start), but it claims and runs nothing until [`Worker::set_threads`] gives it threads.
    pub fn start_idle(self) -> Result<Worker> {
        self.start_with(0)
    }

    fn start_with(self, initial_threads: usize) -> Result<Worker> {
        let Self { queues, threads, pollers, settings, watchdog } = self;
        let queues = queues.into_iter().collect::<Result<Vec<_>>>()?;
        let starting = match queues.as_slice() {
            [only] => format!("starting a worker on queue {:?}", only.queue.name),
            _ => "starting a worker".into(),
        };
        let start = || {
            check_count("threads", threads, MAX_THREADS)?;
            settings.timeout.map_or(Ok(()), |timeout| check_span("timeout", timeout))?;
            settings.label.iter().try_for_each(|label| check_name("label", label, MAX_NAME_BYTES))?;
            let shared = Shared::new(settings, WorkerState::new(Scaler::new(pollers)?));
            // From here on, an error drops the worker, which stops the threads that have started.
            let worker = Worker::new(shared.clone());
            shared.set_threads(initial_threads)?;
            watchdog.map_or(Ok(()), |watchdog| watchdog.spawn(&shared))?;
            shared.add_queues(queues).map(|()| worker)
        };
        start().map_err(|error: Error| error.context(starting))
    }

    /// Starts the worker, [waits until its queues are empty](Worker::wait_until_empty), and shuts it down. This
    /// suits batch jobs and tests.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start) and [`Worker::wait_until_empty`], or [`Closed`](crate::ErrorKind::Closed) if
    /// a broker was closed before its queues were empty.
    pub fn run_until_empty(self) -> Result<Snapshot> {
        let queue_count = self.queues.len();
        let worker = self.start()?;
        let emptied = worker.wait_until_empty(Duration::MAX)?;
        let last = worker.shutdown(Duration::ZERO)?;
        if emptied && last.queues().len() == queue_count { Ok(last) } else { Err(Error::closed()) }
    }
}

impl Shared {
    pub fn set_threads(self: &Arc<Self>, threads: usize) -> Result<()> {
        self.update(|state| state.set_threads(threads, Instant::now(), |id| Executor::spawn(self, id)))
    }

    /// Starts serving queues. All are added before any fetcher starts, so that the first claims respect their ranks.
    pub fn add_queues(self: &Arc<Self>, queues: Vec<NewQueue>) -> Result<()> {
        let mut contexts = self.read(WorkerState::contexts);
        for context in queues.iter().map(|new| &new.queue.context) {
            context.store.check_open()?;
            if !contexts.iter().any(|known| Arc::ptr_eq(known, context)) {
                check_schema(context)?;
                contexts.push(context.clone());
            }
        }
        let mut new_brokers = Vec::new();
        for mut new in queues {
            let runner = new.runner.clone();
            let (name, options) = (new.queue.name.clone(), &mut new.queue.options);
            options.timeout = options.timeout.or(self.settings.timeout);
            let added = self.update(|state| state.add_queue(new, Instant::now()));
            let Added { id, queue, new_broker } =
                added.map_err(|error| error.context(format_args!("adding queue {name:?}")))?;
            new_brokers.extend(new_broker);
            let reporter = queue.context.maintenance().report_deaths(&name, self.death_reporter(id, name.clone()));
            runner.register_consumer();
            // The subscription keeps the worker and its reporter alive, until the queue is removed or the worker stops.
            let (shared, topic) = (self.clone(), queue.store().schema.work_topic(&name, queue.keyed));
            let subscription = (queue.context.notifier).subscribe(topic, move |notice| {
                let _kept = &reporter;
                shared.update(|state| state.on_notice(id, notice, Instant::now(), noise()))
            });
            self.update(|state| state.keep_subscription(id, subscription));
            queue.context.notifier.start();
        }
        let started = new_brokers
            .into_iter()
            .try_for_each(|broker| Completer::spawn(self, broker).and_then(|()| Fetcher::spawn_missing(self, broker)));
        // A broker without its threads would leave its queues unserved without anyone noticing.
        started.inspect_err(|error| self.update(|state| state.fail(error.clone())))
    }
}

/// Fails only if the server answers, and has no schema that this library can use.
fn check_schema(context: &Context) -> Result<()> {
    let checked = context.store.check_schema(context.store.deadline_at(Instant::now()));
    checked.or_else(|error| if error.is_transient() { Ok(()) } else { Err(error) })
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queues = Vec::from_iter(self.queues.iter().flatten().map(|new| &new.queue.name));
        f.debug_struct("PoolBuilder").field("queues", &queues).field("threads", &self.threads).finish_non_exhaustive()
    }
}

//! The handle to one schema in one database.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use postgres::GenericClient;

use super::context::Context;
use super::queue::{KeyedQueue, Queue};
use crate::admin::{Health, Outcome, QueueInfo, Reschedule, TaskInfo};
use crate::bounds::{MAX_IDENTIFIER_BYTES, check_name};
use crate::db::Deadline;
use crate::error::Result;
use crate::schedule::{Periodic, Schedule};
use crate::store::Store;
use crate::task::{Envelope, TaskId};
use crate::time::after;
use crate::wake::{PollHint, Signal, Topic, WaitMode, WakeMode};

/// The connections and the listener that a process's queues share. Clones are cheap and share them too.
///
/// Its threads and connections end when it, and every handle and task that came from it, are dropped.
///
/// Calls retry transient errors for as long as their timeout allows. Those that take none use
/// [the broker's](crate::BrokerBuilder::timeout). So any call that reaches the server can fail with a
/// [transient](crate::Error::is_transient) error that lasted, or with
/// [`Schema`](crate::ErrorKind::Schema), [`Database`](crate::ErrorKind::Database) or
/// [`Closed`](crate::ErrorKind::Closed), and any that writes with
/// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown). The `Errors` sections name only the others.
///
/// # Example
///
/// ```no_run
/// let broker = pgwake::Broker::connect("postgres://localhost/app")?;
/// broker.migrate()?;
/// broker.queue("emails")?.enqueue("ann@example.com")?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone)]
pub struct Broker(Arc<Context>);

impl Broker {
    pub(crate) fn new(context: Context) -> Self {
        Self(Arc::new(context))
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.0.store
    }

    pub(crate) fn try_server(&self) -> Result<()> {
        match self.store().reach(self.store().deadline_at(Instant::now())) {
            Err(error) if error.is_transient() => log::warn!("the database is not reachable yet: {error}"),
            result => result?,
        }
        Ok(())
    }

    /// Installs or upgrades the schema. Any number of processes may call it at once, and on a current
    /// schema it only reads the version.
    ///
    /// An upgrade needs the tables to itself. While another transaction uses them, it tries again and again
    /// without holding up the queues, for as long as the broker's [timeout](crate::BrokerBuilder::timeout).
    /// The new indexes of large tables are built beforehand, while the queues run. That may take up to an hour.
    ///
    /// # Errors
    ///
    /// [`Database`](crate::ErrorKind::Database) with SQLSTATE 55006, naming the backend whose transaction
    /// outlasted the timeout. The schema then still has its old format.
    pub fn migrate(&self) -> Result<()> {
        self.store().migrate().map_err(|error| error.context(format_args!("migrating {:?}", self.store().schema.name)))
    }

    /// The SQL that [`migrate`](Self::migrate) runs, for your own migration tool. It is one statement,
    /// so an upgrade by it stops the queues while it builds indexes.
    pub fn migration_sql(&self) -> String {
        self.store().migration_sql()
    }

    /// A queue of independent tasks. Queues need no creating.
    ///
    /// # Errors
    ///
    /// A name that is empty, longer than 255 bytes, or contains NUL.
    pub fn queue(&self, name: &str) -> Result<Queue> {
        Queue::new(self.0.clone(), name)
    }

    /// A queue whose messages are handled in order for each key.
    ///
    /// # Errors
    ///
    /// A name that is empty, longer than 255 bytes, or contains NUL.
    pub fn keyed_queue(&self, name: &str) -> Result<KeyedQueue> {
        Queue::new(self.0.clone(), name)
    }

    /// Waits on a channel of your own. The name is taken exactly, whereas `NOTIFY Outbox` means `outbox`.
    ///
    /// # Errors
    ///
    /// A name that is empty, longer than the server's limit of 63 bytes, or contains NUL.
    pub fn signal(&self, channel: &str) -> Result<Signal> {
        check_name("channel", channel, MAX_IDENTIFIER_BYTES)?;
        Ok(Signal::new(self.0.notifier.clone(), Topic { channel: channel.into(), payload: None }, self.0.poll_backoff))
    }

    /// Enqueues what `make` returns at each tick of `schedule`, until the handle is dropped.
    ///
    /// Any number of processes may declare the same `name`; each tick is enqueued once. `make` is given
    /// the tick's time, and may be called in several processes for one tick. See [`Schedule`].
    ///
    /// # Errors
    ///
    /// A bad name or interval, or a missing schema. Later errors, those of `make` too, are logged and retried.
    pub fn schedule<F>(&self, name: &str, schedule: Schedule, make: F) -> Result<Periodic>
    where
        F: Fn(SystemTime) -> Result<Envelope, Box<dyn std::error::Error + Send + Sync>> + Send + 'static,
    {
        Periodic::start(self.0.store.clone(), name, schedule, make)
    }

    /// Whether waiting threads are woken by notifications right now.
    ///
    /// The listener starts at the first wait or the first call of this, and until its first health check has passed,
    /// which takes a few round trips, the answer is `Polling`.
    pub fn wake_mode(&self) -> WakeMode {
        self.0.wake_mode()
    }

    /// Why the mode is [`WakeMode::Polling`], with the cure if there is one. `None` while listening.
    pub fn polling_reason(&self) -> Option<String> {
        self.0.notifier.polling_reason()
    }

    /// Asks the server for its version, and checks the schema.
    pub fn health(&self) -> Result<Health> {
        self.store().health()
    }

    /// Opens a connection for your own transactions, with the broker's connection string and TLS.
    ///
    /// It is yours alone, and does not count towards the broker's maximum.
    pub fn open_client(&self) -> Result<postgres::Client> {
        self.store().check_open()?;
        Ok(self.store().pool.dialer().dial_within(" client", self.store().default_deadline())?.client)
    }

    /// Blocks until a task is done, dead or cancelled, or returns `None` after `timeout`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an unfinished task that was enqueued without
    /// [`keep`](crate::NewTask::keep).
    ///
    /// # Example
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use pgwake::{NewTask, Outcome};
    /// # let broker = pgwake::Broker::connect("")?;
    /// let request = broker.queue("thumbnails")?.enqueue(NewTask::new("cat.png").keep(Duration::from_secs(60)))?;
    /// if let Some(Outcome::Done(thumbnail)) = broker.wait(request.id(), Duration::from_secs(10))? {
    ///     println!("{} bytes", thumbnail.len());
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn wait(&self, id: TaskId, timeout: Duration) -> Result<Option<Outcome>> {
        let deadline = after(Instant::now(), timeout);
        let waiters = self.0.notifier.private(self.store().schema.outcome_topic(id), self.0.poll_backoff);
        self.0.notifier.start();
        let call_deadline = Deadline { interrupt: Some(waiters.closed()), ..self.store().deadline_at(deadline) };
        let waited: Result<_> = waiters
            .wait(deadline, WaitMode::Poll, || Ok((self.store().outcome(call_deadline, id)?, PollHint::default())));
        waited.map_err(|error| error.context(format_args!("waiting for task {id}")))
    }

    /// Cancels a task or keyed message. Returns `false` if it had finished or is unknown.
    ///
    /// A waiting task never runs. A running one can no longer be acked, and if its lease is being
    /// renewed, its holder is [asked to stop](crate::Claim::stop_requested) within a second. The other
    /// messages of a running batch come again, without having spent an attempt.
    pub fn cancel(&self, id: TaskId) -> Result<bool> {
        self.store().cancel(id).map_err(|error| error.context(format_args!("cancelling task {id}")))
    }

    /// Cancels as part of your transaction. In a hand-off, ack first.
    pub fn cancel_in(&self, client: &mut impl GenericClient, id: TaskId) -> Result<bool> {
        self.store().cancel_in(client, id).map_err(|error| error.context(format_args!("cancelling task {id}")))
    }

    /// Makes a dead task ready again, with all its attempts. Returns `false` if it is not dead.
    ///
    /// A keyed message goes to the end of its key.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if an unfinished task has taken its dedup key since.
    pub fn retry(&self, id: TaskId) -> Result<bool> {
        self.store().retry_dead(id).map_err(|error| error.context(format_args!("retrying task {id}")))
    }

    /// Changes a waiting task's due time or priority, and wakes a waiter. The task keeps its id. Returns
    /// `false` if it is running, finished or unknown.
    ///
    /// A keyed message that has not run yet takes the place in its key that its new time gives it. A task
    /// that waits for a group goes on waiting for it.
    pub fn reschedule(&self, id: TaskId, change: Reschedule) -> Result<bool> {
        self.store().reschedule(id, change).map_err(|error| error.context(format_args!("rescheduling task {id}")))
    }

    /// Reads one task or keyed message.
    pub fn task(&self, id: TaskId) -> Result<Option<TaskInfo>> {
        self.store().task(id).map_err(|error| error.context(format_args!("reading task {id}")))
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
        self.store().overview(None, true).map_err(|error| error.context("listing queues"))
    }

    /// Ends blocked fetches and waits with [`Closed`](crate::ErrorKind::Closed), stops workers and
    /// schedules, and refuses new calls. Tasks that are held can still be settled and extended.
    pub fn close(&self) {
        self.store().close();
        self.0.notifier.close();
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("schema", &self.store().schema.name).finish_non_exhaustive()
    }
}

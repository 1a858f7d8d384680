//! The handle to one schema in one database.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::context::Context;
use super::queue::{KeyedQueue, Queue};
use crate::bounds::{MAX_IDENTIFIER_BYTES, check_name};
use crate::error::Result;
use crate::store::Store;
use crate::wake::{Signal, Topic, WakeMode};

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

    /// Opens a connection for your own transactions, with the broker's connection string and TLS.
    ///
    /// It is yours alone, and does not count towards the broker's maximum.
    pub fn open_client(&self) -> Result<postgres::Client> {
        self.store().check_open()?;
        Ok(self.store().pool.dialer().dial_within(" client", self.store().default_deadline())?.client)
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

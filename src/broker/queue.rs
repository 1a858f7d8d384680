//! A queue's handle and its options.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::context::Context;
use super::kind::{Keyed, Kind, Plain};
use crate::backoff::Backoff;
use crate::bounds::{MAX_NAME_BYTES, MAX_PAYLOAD_BYTES, check_count, check_name, check_span};
use crate::error::{Error, Result};
use crate::parts::Parts;
use crate::store::Store;
use crate::wake::{Topic, Waiters};

/// A named queue. `Queue` holds independent tasks, and [`KeyedQueue`] messages in order for each key.
///
/// Clones are cheap. The `with_` options belong to the handle, not to the stored queue, and are
/// checked when it fetches. For the errors that any call can return, see [`Broker`](crate::Broker).
///
/// # Example
///
/// ```no_run
/// # use std::time::Duration;
/// # let broker = pgwake::Broker::connect("")?;
/// let emails = broker.queue("emails")?.with_lease(Duration::from_secs(60));
/// emails.enqueue("ann@example.com")?;
/// if let Some(task) = emails.fetch_blocking(Duration::from_secs(30))? {
///     task.ack()?;
/// }
/// # Ok::<(), pgwake::Error>(())
/// ```
pub struct Queue<K: Kind = Plain>(Arc<Handle>, PhantomData<K>);

/// A queue in which each key has one holder at a time, who gets its due messages as a [`Batch`](crate::Batch).
///
/// A key's messages are ordered by when they came due on the database's clock, and then by id. So of
/// two undelayed messages, one whose enqueue was committed before the other's began comes first, and
/// so does the earlier within one transaction. Messages whose transactions overlap may come in
/// either order. A message that is waiting for its retry stays ahead of all others.
///
/// A keyed and a plain queue of the same name never fetch each other's work, but they are paused,
/// listed, purged and deduplicated as one.
///
/// # Example
///
/// ```no_run
/// # use std::time::Duration;
/// # let broker = pgwake::Broker::connect("")?;
/// let orders = broker.keyed_queue("orders")?;
/// orders.enqueue("order-17", "paid")?;
/// if let Some(batch) = orders.fetch_blocking(Duration::from_secs(30))? {
///     for message in batch.messages() {
///         println!("{}: {:?}", batch.key(), message.payload());
///     }
///     batch.ack()?;
/// }
/// # Ok::<(), pgwake::Error>(())
/// ```
pub type KeyedQueue = Queue<Keyed>;

struct Handle {
    context: Arc<Context>,
    name: Arc<str>,
    options: Options,
    parts: Parts,
    waiters: OnceLock<Arc<Waiters>>,
}

/// What all claims of one handle have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ClaimOptions {
    pub lease: Duration,
    pub batch_count: usize,
    pub batch_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub claim: ClaimOptions,
    pub poll_backoff: Backoff,
    pub retry_backoff: Backoff,
    pub renewal: bool,
}

impl<K: Kind> Queue<K> {
    pub(crate) fn new(context: Arc<Context>, name: &str) -> Result<Self> {
        check_name("the queue's name", name, MAX_NAME_BYTES)?;
        let options = Options {
            claim: ClaimOptions { lease: Duration::from_secs(30), batch_count: 100, batch_bytes: 1 << 20 },
            poll_backoff: context.poll_backoff,
            retry_backoff: Backoff::exponential(Duration::from_secs(1), Duration::from_secs(3600)).jitter(0.25),
            renewal: false,
        };
        Ok(Self::assemble(context, name.into(), options))
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How long a claim lasts unless it is extended. At least 1 ms; the default is 30 s.
    ///
    /// It is also how long a crashed holder's task takes to come back.
    #[must_use]
    pub fn with_lease(self, lease: Duration) -> Self {
        self.with(|options| options.claim.lease = lease)
    }

    /// Whether a background thread renews the leases of fetched tasks until they are settled or dropped.
    /// The default is `false`. A [`Worker`](crate::Worker) always renews.
    #[must_use]
    pub fn with_renewal(self, renewal: bool) -> Self {
        self.with(|options| options.renewal = renewal)
    }

    /// How to poll while not listening. The default is the broker's.
    #[must_use]
    pub fn with_poll_backoff(self, backoff: Backoff) -> Self {
        self.with(|options| options.poll_backoff = backoff)
    }

    /// How long a failed task waits for its next attempt. The default doubles from 1 s to an hour, with
    /// a jitter of 0.25.
    #[must_use]
    pub fn with_retry_backoff(self, backoff: Backoff) -> Self {
        self.with(|options| options.retry_backoff = backoff)
    }

    fn with(self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = self.0.options;
        change(&mut options);
        Self::assemble(self.0.context.clone(), self.0.name.clone(), options)
    }

    fn assemble(context: Arc<Context>, name: Arc<str>, options: Options) -> Self {
        Self(
            Arc::new(Handle { context, name, options, parts: Parts::default(), waiters: OnceLock::new() }),
            PhantomData,
        )
    }

    pub(crate) fn check_options(&self) -> Result<()> {
        let Options { claim, poll_backoff, retry_backoff, .. } = self.options();
        check_span("lease", claim.lease)?;
        check_count("batch_count", claim.batch_count, 1000)?;
        check_count("batch_bytes", claim.batch_bytes, MAX_PAYLOAD_BYTES)?;
        poll_backoff.check("poll_backoff")?;
        retry_backoff.check("retry_backoff")
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn shared_context(&self) -> Arc<Context> {
        self.0.context.clone()
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.0.context.store
    }

    pub(crate) fn shared_name(&self) -> Arc<str> {
        self.0.name.clone()
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// What other folders keep for as long as this handle and its clones live.
    pub(crate) fn parts(&self) -> &Parts {
        &self.0.parts
    }

    /// The waiters that all callers of `fetch_blocking` on this queue share.
    pub(crate) fn waiters(&self) -> &Waiters {
        self.0.waiters.get_or_init(|| self.context().notifier.shared(self.topic(), self.options().poll_backoff))
    }

    /// Creates waiters for one watch, which closes them when it ends.
    pub(crate) fn private_waiters(&self) -> Arc<Waiters> {
        self.context().notifier.start();
        self.context().notifier.private(self.topic(), self.options().poll_backoff)
    }

    fn topic(&self) -> Topic {
        self.store().schema.work_topic(self.name(), K::KEYED)
    }

    /// Returns a closure for `map_err` that adds what was being done to this queue.
    pub(crate) fn doing(&self, verb: &'static str) -> impl Fn(Error) -> Error {
        move |error| error.context(format_args!("{verb} queue {:?}", self.name()))
    }
}

impl Queue<Keyed> {
    /// The most messages in a batch, up to 1,000. The default is 100.
    #[must_use]
    pub fn with_batch_count(self, count: usize) -> Self {
        self.with(|options| options.claim.batch_count = count)
    }

    /// The most payload bytes in a batch, up to 64 MiB. The default is 1 MiB. A larger message comes alone.
    #[must_use]
    pub fn with_batch_bytes(self, bytes: usize) -> Self {
        self.with(|options| options.claim.batch_bytes = bytes)
    }
}

impl<K: Kind> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<K: Kind> fmt::Debug for Queue<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(if K::KEYED { "KeyedQueue" } else { "Queue" })
            .field("name", &self.name())
            .field("lease", &self.options().claim.lease)
            .finish_non_exhaustive()
    }
}

//! The same wait, for the user's own tables.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::registry::Topic;
use super::roster::{Entry, Outlook};
use super::waiters::Waiters;
use crate::backoff::Backoff;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::after;

/// Sleeps until a plain `NOTIFY` says that your own table may have work. It needs no migration.
///
/// Made by [`Broker::signal`](crate::Broker::signal). Like a queue, it polls with backoff while it
/// cannot listen, and makes a slow safety poll while it can.
///
/// # Example
///
/// ```no_run
/// # use std::time::Duration;
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let broker = pgwake::Broker::connect("postgres://localhost/app")?;
/// let mut client = broker.open_client()?;
/// let outbox = broker.signal("outbox")?;
/// let row = outbox.wait_for(Duration::from_secs(30), || {
///     client.query_opt(
///         "DELETE FROM outbox WHERE id = (SELECT id FROM outbox LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING body",
///         &[],
///     )
/// })?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Signal {
    hub: Arc<Hub>,
    topic: Topic,
    backoff: Backoff,
    waiters: Arc<Waiters>,
}

impl Signal {
    pub(crate) fn new(hub: Arc<Hub>, topic: Topic, backoff: Backoff) -> Self {
        Self { waiters: hub.shared(topic.clone(), backoff), hub, topic, backoff }
    }

    /// The channel's name.
    pub fn channel(&self) -> &str {
        &self.topic.channel
    }

    /// How to poll while not listening. The default is the broker's.
    #[must_use]
    pub fn with_poll_backoff(self, backoff: Backoff) -> Self {
        Self::new(self.hub, self.topic, backoff)
    }

    /// Calls `look` whenever there may be work, until it returns `Some` or `timeout` passes.
    ///
    /// A notification wakes one waiting thread, and each that finds work wakes another, so all threads
    /// that wait on a channel must be looking for the same work. A zero timeout looks once, and no
    /// call returns `None` unless some thread has looked since it began. `look` runs on this thread, and
    /// its time is yours: the timeout does not interrupt it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Callback`] as soon as `look` fails, [`ErrorKind::Closed`] once the broker is
    /// closed, and [`ErrorKind::InvalidInput`] for a bad backoff.
    pub fn wait_for<T, E>(&self, timeout: Duration, mut look: impl FnMut() -> Result<Option<T>, E>) -> Result<Option<T>>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.backoff.check("poll_backoff")?;
        self.hub.start();
        let entry = if timeout.is_zero() { Entry::Look } else { Entry::Verify };
        self.waiters.wait(after(Instant::now(), timeout), entry, || {
            let found = look().map_err(|error| {
                Error::caused_by(ErrorKind::Callback, error).context(format_args!("looking for {:?}", self.channel()))
            })?;
            let outlook = Outlook { more: usize::from(found.is_some()), ..Outlook::default() };
            Ok((found, outlook))
        })
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal").field("channel", &self.channel()).finish_non_exhaustive()
    }
}

//! Waiting for work in the user's own tables.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::notifier::Notifier;
use super::poll_hint::PollHint;
use super::registry::Topic;
use super::wait_queue::WaitMode;
use super::waiters::Waiters;
use crate::backoff::Backoff;
use crate::error::{Error, ErrorKind, Result};
use crate::time::after;

/// Sleeps until a plain `NOTIFY` says that your own table may have work. It needs no migration.
///
/// Made by [`Broker::signal`](crate::Broker::signal). Like a queue, it polls with backoff while it
/// cannot listen, and makes a slow safety poll while it can.
///
/// A trigger can send the notification:
///
/// ```sql
/// CREATE FUNCTION notify_outbox() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY outbox; RETURN NULL; END $$;
/// CREATE TRIGGER notify AFTER INSERT ON outbox EXECUTE FUNCTION notify_outbox();
/// ```
///
/// A row that becomes ready without one is found within about two timeouts, or by the safety poll.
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
    notifier: Arc<Notifier>,
    topic: Topic,
    backoff: Backoff,
    waiters: Arc<Waiters>,
}

impl Signal {
    pub(crate) fn new(notifier: Arc<Notifier>, topic: Topic, backoff: Backoff) -> Self {
        Self { waiters: notifier.shared(topic.clone(), backoff), notifier, topic, backoff }
    }

    /// The channel's name.
    pub fn channel(&self) -> &str {
        &self.topic.channel
    }

    /// How to poll while not listening. The default is the broker's.
    #[must_use]
    pub fn with_poll_backoff(self, backoff: Backoff) -> Self {
        Self::new(self.notifier, self.topic, backoff)
    }

    /// Calls `poll` whenever there may be work, until it returns `Some` or `timeout` passes.
    ///
    /// A notification wakes one waiting thread, and each that finds work wakes another, so all threads
    /// that wait on a channel must be polling for the same work. A zero timeout polls once, and no
    /// call returns `None` unless some thread has polled since it began. `poll` runs on this thread, and
    /// its time is yours: the timeout does not interrupt it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Callback`] as soon as `poll` fails, [`ErrorKind::Closed`] once the broker is
    /// closed, and [`ErrorKind::InvalidInput`] for a bad backoff.
    pub fn wait_for<T, E>(&self, timeout: Duration, mut poll: impl FnMut() -> Result<Option<T>, E>) -> Result<Option<T>>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.backoff.check("poll_backoff")?;
        self.notifier.start();
        let entry = if timeout.is_zero() { WaitMode::Poll } else { WaitMode::Verify };
        self.waiters.wait(after(Instant::now(), timeout), entry, || {
            let found = poll().map_err(|error| {
                Error::caused_by(ErrorKind::Callback, error).context(format_args!("polling for {:?}", self.channel()))
            })?;
            let hint = if found.is_some() { PollHint::Ready(1) } else { PollHint::Idle };
            Ok((found, hint))
        })
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal").field("channel", &self.channel()).finish_non_exhaustive()
    }
}

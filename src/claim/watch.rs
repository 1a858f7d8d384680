//! Readiness as a channel, for `select!`.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::fetch::Fetch;
use super::statement::Demand;
use crate::backoff::Backoff;
use crate::broker::{Kind, Queue};
use crate::db::Deadline;
use crate::error::{ErrorKind, Result};
use crate::lease::Claim;
use crate::thread::spawn;
use crate::time::{CENTURY, after};
use crate::wake::{WaitMode, Waiters};

/// Spaces out hints that led to no claim, as when the ready task is locked or the server is down.
const FRUITLESS: Backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_secs(1));

/// Tells a channel when a queue has work, without claiming any. Made by [`Queue::watch`].
///
/// Dropping the last clone ends its thread.
#[derive(Clone)]
#[must_use]
pub struct Watch {
    ready: Receiver<()>,
    _closer: Arc<Closer>,
}

struct Closer(Arc<Waiters>);

impl<K: Kind> Queue<K> {
    /// A channel that is ready while this queue has work, so that one thread can wait on several
    /// queues and on channels of its own.
    ///
    /// A message is a hint: follow it with `fetch_blocking(Duration::ZERO)`, which may find that another
    /// consumer was quicker. An error also sends a hint, and that fetch reports it.
    ///
    /// # Errors
    ///
    /// A bad option of this handle.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// use pgwake::crossbeam_channel::{never, select};
    /// # let broker = pgwake::Broker::connect("")?;
    /// # let quit = never::<()>();
    /// let emails = broker.queue("emails")?;
    /// let watch = emails.watch()?;
    /// loop {
    ///     select! {
    ///         recv(watch.ready()) -> _ => if let Some(task) = emails.fetch_blocking(Duration::ZERO)? {
    ///             task.ack()?;
    ///         },
    ///         recv(quit) -> _ => break,
    ///     }
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn watch(&self) -> Result<Watch> {
        self.check_options().map_err(self.doing("watching"))?;
        let (sender, ready) = crossbeam_channel::bounded(0);
        let (queue, waiters) = (self.clone(), self.private_waiters());
        let closer = Arc::new(Closer(waiters.clone()));
        spawn("watch", move || queue.send_hints(&waiters, &sender))?;
        Ok(Watch { ready, _closer: closer })
    }

    fn send_hints(&self, waiters: &Waiters, hints: &Sender<()>) {
        let (claims, mut fruitless) = (&self.source().claims, 0_u32);
        loop {
            let never = after(Instant::now(), CENTURY);
            let waited: Result<_> = waiters.wait(never, WaitMode::Resume, || {
                let limit = Deadline { interrupt: Some(waiters.closed()), ..self.store().default_deadline() };
                let (_, hint) = Fetch::new(self).poll::<Claim<K>>(limit, Demand::default(), never)?;
                Ok((hint.is_ready().then_some(()), hint))
            });
            let claims_before = claims.load(Relaxed);
            if waited.is_err_and(|error| error.kind() == ErrorKind::Closed) || hints.send(()).is_err() {
                return;
            }
            // Without a pause, the watch would poll before its receiver has claimed, and report the same task again.
            // The pause grows while the receiver claims nothing.
            std::thread::sleep(FRUITLESS.delay(fruitless));
            fruitless = if claims.load(Relaxed) == claims_before { fruitless.saturating_add(1) } else { 0 };
        }
    }
}

impl Watch {
    /// The channel. It disconnects when the broker closes.
    pub fn ready(&self) -> &Receiver<()> {
        &self.ready
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

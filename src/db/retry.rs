//! How long a call waits, and when it tries again.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::error::{Error, ErrorKind, Result};
use crate::time::after;

/// A statement that takes this long is presumed stalled: its connection is replaced, and it is sent
/// again if that is safe. Each further try gets twice as long, so that a slow one still finishes.
pub(crate) const STALL: Duration = Duration::from_secs(5);

/// The longest that a waiting caller goes without checking for an interrupt and for stalled connections.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(50);

const RETRY: Backoff = Backoff::exponential(Duration::from_millis(10), Duration::from_secs(1)).jitter(0.5);

/// Whether a statement may be sent again after its reply was lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Retry {
    /// It may, and a lost reply is an ordinary transient error. This is for reads and claims.
    Harmless,
    /// It may, but if no try succeeds, the outcome is unknown.
    Idempotent,
    /// It may not, because it could take effect twice.
    Never,
}

/// When a call must give up.
#[derive(Clone, Copy)]
pub(crate) struct Deadline<'a> {
    /// No new try starts after this.
    pub deadline: Instant,
    /// A try that has started may take this much longer.
    pub grace: Duration,
    /// Once set, the call gives up at once.
    pub interrupt: Option<&'a AtomicBool>,
}

impl Deadline<'_> {
    /// Fails with `Closed` once the interrupt flag is set.
    pub fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.is_some_and(|flag| flag.load(Relaxed)) { Err(Error::closed()) } else { Ok(()) }
    }

    /// Calls `attempt` until it succeeds, fails for good, or time is up. It is given the moment at
    /// which to stop waiting, and whether an earlier try may have taken effect.
    pub fn retry<T>(&self, retry: Retry, mut attempt: impl FnMut(Instant, bool) -> Result<T>) -> Result<T> {
        let end = after(self.deadline, self.grace);
        let (mut stall, mut in_doubt, mut step) = (STALL, false, 0);
        loop {
            let stalled_at = after(Instant::now(), stall);
            let until = if retry == Retry::Never || stalled_at >= self.deadline { end } else { stalled_at };
            let error = match attempt(until, in_doubt) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            in_doubt |= error.is_in_doubt();
            if error.kind() == ErrorKind::Timeout && error.is_in_doubt() {
                stall = stall.saturating_mul(2);
            }
            let is_final = !error.is_transient() || (in_doubt && retry == Retry::Never);
            if is_final || Instant::now() >= self.deadline {
                return Err(if in_doubt && retry != Retry::Harmless { error.outcome_unknown() } else { error });
            }
            self.sleep_until(self.deadline.min(Instant::now() + RETRY.delay(step)))?;
            step = step.saturating_add(1);
        }
    }

    fn sleep_until(&self, moment: Instant) -> Result<()> {
        while let Some(left) = moment.checked_duration_since(Instant::now()) {
            self.check_interrupt()?;
            std::thread::sleep(left.min(CHECK_INTERVAL));
        }
        Ok(())
    }
}

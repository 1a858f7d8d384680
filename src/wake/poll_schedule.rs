//! When one queue should next be polled: a state machine with no I/O and no clock.

use std::time::{Duration, Instant};

use super::poll_hint::PollHint;
use crate::backoff::Backoff;
use crate::time::after;

/// The delays after polls that met a lock. It is usually released by a commit within a millisecond or
/// two, but it can belong to a long transaction.
const CONTENDED_RETRY: Backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_secs(1));

/// Turns notifications and the hints of past polls into the time of the next poll.
///
/// Each `noise` argument is a random number from 0 to 1, for jitter.
#[derive(Clone, Debug)]
pub(crate) struct PollSchedule {
    backoff: Backoff,
    safety_poll: Duration,
    listening: bool,
    /// Work may have appeared since the last poll began.
    stale: bool,
    /// When past polls said that there would be work.
    due: Option<Instant>,
    /// When to poll even though nothing suggests work, in case a notification was lost.
    fallback_at: Instant,
    fallback_step: u32,
    /// How many polls in a row have met a lock.
    contended_step: u32,
}

impl PollSchedule {
    pub fn new(backoff: Backoff, safety_poll: Duration, now: Instant) -> Self {
        Self {
            backoff,
            safety_poll,
            listening: false,
            stale: true,
            due: None,
            fallback_at: after(now, backoff.delay_with(0, 0.0)),
            fallback_step: 0,
            contended_step: 0,
        }
    }

    /// Whether a poll should start now.
    pub fn is_stale(&self) -> bool {
        self.stale
    }

    /// Whether the last poll met a lock, so that it does not show the queue to be empty.
    pub fn is_contended(&self) -> bool {
        self.contended_step > 0
    }

    pub fn is_listening(&self) -> bool {
        self.listening
    }

    /// When [`advance`](Self::advance) will next call for a poll.
    pub fn timer(&self) -> Instant {
        self.due.map_or(self.fallback_at, |due| due.min(self.fallback_at))
    }

    /// A notification came.
    pub fn notify(&mut self) {
        (self.stale, self.contended_step) = (true, 0);
    }

    /// Either change calls for a poll, because notifications may have been missed before it.
    pub fn set_listening(&mut self, listening: bool) {
        if self.listening != listening {
            (self.listening, self.fallback_step) = (listening, 0);
            self.notify();
        }
    }

    /// Calls for a poll if the timer has run out.
    pub fn advance(&mut self, now: Instant, noise: f64) {
        if now >= self.timer() {
            if now >= self.fallback_at {
                self.fallback_step = self.fallback_step.saturating_add(1);
            }
            self.reset_timer(now, noise);
            self.stale = true;
        }
    }

    /// A poll begins. It will see all work that was notified so far.
    pub fn begin(&mut self, now: Instant, noise: f64) {
        self.stale = false;
        self.reset_timer(now, noise);
    }

    /// A poll that was called for did not finish, so another must take its place.
    pub fn abandon(&mut self) {
        self.stale = true;
    }

    /// A poll ended. `found` is whether it took any work.
    pub fn record(&mut self, found: bool, hint: PollHint, now: Instant, noise: f64) {
        if found {
            (self.fallback_step, self.contended_step) = (0, 0);
            self.fallback_at = after(now, self.fallback_interval(noise));
        }
        let contended_step = std::mem::take(&mut self.contended_step);
        let delay = match hint {
            PollHint::Ready(_) => {
                self.stale = true;
                None
            }
            PollHint::Rescan => {
                // A partial poll does not show that the lock is gone, so the retries keep slowing down.
                (self.stale, self.contended_step) = (true, contended_step);
                None
            }
            PollHint::Contended(next_due) => {
                self.contended_step = contended_step.saturating_add(1);
                let retry = CONTENDED_RETRY.delay_with(contended_step, noise);
                Some(next_due.map_or(retry, |next_due| next_due.min(retry)))
            }
            PollHint::At(next_due) => Some(next_due),
            PollHint::Limited(next_permit) => next_permit,
            PollHint::Idle => None,
        };
        self.due = delay.map(|delay| after(now, delay)).into_iter().chain(self.due).min();
    }

    /// Forgets when work is due, because the coming poll will report that again.
    fn reset_timer(&mut self, now: Instant, noise: f64) {
        (self.due, self.fallback_at) = (None, after(now, self.fallback_interval(noise)));
    }

    fn fallback_interval(&self, noise: f64) -> Duration {
        if self.listening { self.safety_poll } else { self.backoff.delay_with(self.fallback_step, noise) }
    }

    /// Everything that can change, for tests that explore all states.
    #[cfg(test)]
    pub fn fingerprint(&self) -> impl std::hash::Hash {
        (self.stale, self.due, self.fallback_at, self.fallback_step, self.contended_step)
    }
}

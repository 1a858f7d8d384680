//! When one queue should next be polled: a state machine with no I/O and no clock.

use std::time::{Duration, Instant};

use super::poll_hint::PollHint;
use crate::backoff::Backoff;
use crate::time::after;

/// The delays after polls that met a lock. It is usually released by a commit within a millisecond or
/// two, but it can belong to a long transaction.
const CONTENDED_RETRY: Backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_secs(1));

/// The delays after polls that failed.
const ERROR_RETRY: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(2)).jitter(0.5);

/// Turns notifications and the hints of past polls into the time of the next poll.
///
/// Each `noise` argument is a random number from 0 to 1, for jitter.
#[derive(Clone, Debug)]
pub(crate) struct PollSchedule {
    backoff: Backoff,
    safety_poll: Duration,
    listening: bool,
    /// A notification, a hint or a due time says that there is work which no poll has seen.
    expects_work: bool,
    /// Nothing says that there is work, but a notification may have been missed.
    fallback_due: bool,
    /// When past polls said that there would be work.
    due: Option<Instant>,
    /// When to poll even though nothing suggests work, in case a notification was lost.
    fallback_at: Instant,
    fallback_step: u32,
    /// How many polls in a row have met a lock.
    contended_step: u32,
    /// How many polls in a row have failed, and when the next may start.
    failures: u32,
    retry_at: Option<Instant>,
}

impl PollSchedule {
    pub fn new(backoff: Backoff, safety_poll: Duration, now: Instant) -> Self {
        Self {
            backoff,
            safety_poll,
            listening: false,
            expects_work: false,
            fallback_due: true,
            due: None,
            fallback_at: after(now, backoff.delay_with(0, 0.0)),
            fallback_step: 0,
            contended_step: 0,
            failures: 0,
            retry_at: None,
        }
    }

    /// Whether a poll should start now.
    pub fn is_stale(&self) -> bool {
        self.expects_work() || self.is_fallback_due()
    }

    /// Whether a poll should start now, and will probably find work.
    pub fn expects_work(&self) -> bool {
        self.expects_work && !self.is_backing_off()
    }

    /// Whether a poll should start now, if only in case a notification was missed.
    pub fn is_fallback_due(&self) -> bool {
        self.fallback_due && !self.is_backing_off()
    }

    /// Whether polls are held back because the last one failed.
    pub fn is_backing_off(&self) -> bool {
        self.retry_at.is_some()
    }

    pub fn failures(&self) -> u32 {
        self.failures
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
        self.retry_at.unwrap_or(self.due.map_or(self.fallback_at, |due| due.min(self.fallback_at)))
    }

    /// A notification came.
    pub fn notify(&mut self) {
        (self.expects_work, self.contended_step) = (true, 0);
    }

    /// Calls for a poll at `moment`, unless one comes sooner.
    pub fn poll_by(&mut self, moment: Instant) {
        self.due = Some(self.due.map_or(moment, |due| due.min(moment)));
    }

    /// Another process's poll has found no work before `due`, which replaces the time of the planned poll.
    pub fn skip_to(&mut self, due: Option<Instant>) {
        self.due = due;
    }

    /// Either change calls for a poll, because notifications may have been missed before it.
    pub fn set_listening(&mut self, listening: bool) {
        if self.listening != listening {
            (self.listening, self.fallback_step, self.fallback_due) = (listening, 0, true);
        }
    }

    /// Calls for a poll if the timer has run out.
    pub fn advance(&mut self, now: Instant, noise: f64) {
        self.retry_at.take_if(|at| now >= *at);
        if now >= self.timer() {
            self.expects_work |= self.due.is_some_and(|due| now >= due);
            if now >= self.fallback_at {
                (self.fallback_due, self.fallback_step) = (true, self.fallback_step.saturating_add(1));
            }
            self.reset_timer(now, noise);
        }
    }

    /// A poll begins. It will see all work that was notified so far.
    pub fn begin(&mut self, now: Instant, noise: f64) {
        (self.expects_work, self.fallback_due) = (false, false);
        self.reset_timer(now, noise);
    }

    /// A fallback poll begins that covers several queues. It counts as a step of this queue's backoff even if
    /// another queue's timer called for it, or the queues would take turns at calling for the next one early.
    pub fn begin_fallback(&mut self, now: Instant, noise: f64) {
        self.fallback_step = self.fallback_step.saturating_add(u32::from(!self.fallback_due));
        self.begin(now, noise);
    }

    /// A poll failed. Returns when the next may start.
    pub fn fail(&mut self, now: Instant, noise: f64) -> Instant {
        let retry_at = after(now, ERROR_RETRY.delay_with(self.failures, noise));
        (self.fallback_due, self.failures) = (true, self.failures.saturating_add(1));
        *self.retry_at.insert(retry_at)
    }

    /// Calls for a poll in place of one that was not made or did not finish.
    pub fn abandon(&mut self) {
        self.expects_work = true;
    }

    /// A poll ended. `found` is whether it took any work.
    pub fn record(&mut self, found: bool, hint: PollHint, now: Instant, noise: f64) {
        (self.failures, self.retry_at) = (0, None);
        if found {
            (self.fallback_step, self.contended_step) = (0, 0);
            self.fallback_at = after(now, self.fallback_interval(noise));
        }
        let contended_step = std::mem::take(&mut self.contended_step);
        let delay = match hint {
            PollHint::Ready(_) => {
                self.expects_work = true;
                None
            }
            PollHint::Rescan => {
                // A partial poll does not show that the lock is gone, so the retries keep slowing down.
                (self.expects_work, self.contended_step) = (true, contended_step);
                None
            }
            PollHint::Contended(next_due) => {
                self.contended_step = contended_step.saturating_add(1);
                let retry = CONTENDED_RETRY.delay_with(contended_step, noise);
                Some(next_due.map_or(retry, |next_due| next_due.min(retry)))
            }
            PollHint::At(next_due) | PollHint::RescanIn(next_due) => Some(next_due),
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
        (self.expects_work, self.fallback_due, self.due, self.fallback_at, self.fallback_step, self.contended_step)
    }
}

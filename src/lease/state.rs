//! The local state of one lease. The holder shares it with the threads that renew it or ask it to stop.

use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::place::Place;
use super::receipt::Receipt;
use crate::task::TaskId;
use crate::time::after;

/// Why a handler is asked to stop. If several reasons apply, `LeaseLost` wins over `Timeout`, and `Timeout`
/// over `Shutdown`.
///
/// It is an error, so that `task.sleep(time)?` ends a handler. On shutdown that gives the task back
/// without spending an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stop {
    /// The worker is shutting down. A task that finishes within the grace period still counts.
    Shutdown,
    /// The worker's [timeout](crate::WorkerBuilder::timeout) has passed.
    Timeout,
    /// The task was cancelled, or its lease has run out and another may have it.
    LeaseLost,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shutdown => "the worker is shutting down",
            Self::Timeout => "the handler's timeout has passed",
            Self::LeaseLost => "the task was cancelled, or its lease was lost",
        })
    }
}

impl std::error::Error for Stop {}

fn most_severe<const N: usize>(reasons: [Option<Stop>; N]) -> Option<Stop> {
    reasons.into_iter().flatten().max_by_key(|&reason| reason as u8)
}

pub(crate) struct Lease {
    pub receipt: Receipt,
    /// The task, or the batch's first message.
    pub first: TaskId,
    pub last: TaskId,
    pub place: Option<Place>,
    /// The length of the claim and of each renewal.
    pub term: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// When the lease ends by the local clock. It is counted from when the statement was sent, so it is never
    /// later than the server's end.
    valid_until: Instant,
    timeout_at: Option<Instant>,
    stop: Option<Stop>,
    /// The holder may have acked in its own transaction. The library does not learn whether that committed.
    maybe_acked: bool,
    /// Whether a shutdown ended a call of `sleep` early.
    interrupted: bool,
}

impl Lease {
    pub fn new(receipt: Receipt, first: TaskId, term: Duration, sent: Instant) -> Self {
        let state = State {
            valid_until: after(sent, term),
            timeout_at: None,
            stop: None,
            maybe_acked: false,
            interrupted: false,
        };
        Self { receipt, first, last: first, place: None, term, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Sets the id of a batch's last message.
    pub fn through(self, last: TaskId) -> Self {
        Self { last, ..self }
    }

    pub fn at(self, place: Option<Place>) -> Self {
        Self { place, ..self }
    }

    pub fn mark_maybe_acked(&self) {
        self.state.lock().maybe_acked = true;
    }

    pub fn is_maybe_acked(&self) -> bool {
        self.state.lock().maybe_acked
    }

    pub fn was_interrupted(&self) -> bool {
        self.state.lock().interrupted
    }

    pub fn set_timeout(&self, at: Option<Instant>) {
        self.state.lock().timeout_at = at;
    }

    pub fn timeout_at(&self) -> Option<Instant> {
        self.state.lock().timeout_at
    }

    pub fn request_stop(&self, reason: Stop) {
        let mut state = self.state.lock();
        state.stop = most_severe([state.stop, Some(reason)]);
        self.changed.notify_all();
    }

    /// Records that a renewal which was sent at `sent` succeeded.
    pub fn extended(&self, sent: Instant, span: Duration) {
        let mut state = self.state.lock();
        state.valid_until = state.valid_until.max(after(sent, span));
    }

    /// A handler past its timeout gets no renewal, so that one which hangs cannot keep its task for ever.
    pub fn may_renew(&self, now: Instant) -> bool {
        self.timeout_at().is_none_or(|at| now < at)
    }

    /// Whether the lease may be renewed, and a third of its term is used up.
    pub fn needs_renewal(&self, now: Instant) -> bool {
        self.may_renew(now) && self.state.lock().valid_until <= after(now, self.term / 3 * 2)
    }

    pub fn is_lost(&self) -> bool {
        self.state.lock().stop == Some(Stop::LeaseLost)
    }

    pub fn stop_requested(&self, now: Instant) -> Option<Stop> {
        self.state.lock().stop_at(now)
    }

    pub fn sleep(&self, time: Duration) -> Result<(), Stop> {
        let end = after(Instant::now(), time);
        let mut state = self.state.lock();
        loop {
            let now = Instant::now();
            if let Some(reason) = state.stop_at(now) {
                state.interrupted = reason == Stop::Shutdown;
                return Err(reason);
            }
            if now >= end {
                return Ok(());
            }
            let wake_at = end.min(state.valid_until).min(state.timeout_at.unwrap_or(end));
            self.changed.wait_until(&mut state, wake_at);
        }
    }
}

impl State {
    fn stop_at(&self, now: Instant) -> Option<Stop> {
        let timed_out = self.timeout_at.filter(|&at| now >= at).map(|_| Stop::Timeout);
        most_severe([self.stop, timed_out, (now >= self.valid_until).then_some(Stop::LeaseLost)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(n: u64) -> Duration {
        Duration::from_secs(n)
    }

    fn lease(now: Instant) -> Lease {
        Lease::new(Receipt { id: 1, token: 2 }, 1.into(), secs(30), now)
    }

    #[test]
    fn renewal_starts_after_a_third_and_ends_with_the_timeout() {
        let now = Instant::now();
        let lease = lease(now);
        assert_eq!([9, 10].map(|at| lease.needs_renewal(now + secs(at))), [false, true]);
        lease.set_timeout(Some(now + secs(20)));
        assert_eq!([19, 20].map(|at| lease.needs_renewal(now + secs(at))), [true, false]);
    }

    #[test]
    fn an_extension_never_shortens() {
        let now = Instant::now();
        let lease = lease(now);
        lease.extended(now, secs(1));
        assert_eq!([29, 30].map(|at| lease.stop_requested(now + secs(at))), [None, Some(Stop::LeaseLost)]);
        lease.extended(now + secs(10), secs(30));
        assert_eq!(lease.stop_requested(now + secs(39)), None);
    }

    #[test]
    fn the_most_severe_reason_to_stop_wins() {
        let now = Instant::now();
        let lease = lease(now);
        lease.set_timeout(Some(now + secs(5)));
        lease.request_stop(Stop::Shutdown);
        assert_eq!([4, 5].map(|at| lease.stop_requested(now + secs(at))), [Some(Stop::Shutdown), Some(Stop::Timeout)]);
        assert!(!lease.is_lost());
        assert!(!lease.was_interrupted());
        assert_eq!((lease.sleep(Duration::MAX), lease.was_interrupted()), (Err(Stop::Shutdown), true));
        lease.request_stop(Stop::LeaseLost);
        lease.request_stop(Stop::Shutdown);
        assert!(lease.is_lost());
        assert_eq!(lease.sleep(Duration::MAX), Err(Stop::LeaseLost));
    }

    #[test]
    fn a_sleep_lasts_its_time_or_ends_with_the_lease() {
        let (start, short) = (Instant::now(), Duration::from_millis(20));
        assert_eq!(lease(start).sleep(short), Ok(()));
        assert!(start.elapsed() >= short);
        let brief = Lease::new(Receipt { id: 1, token: 2 }, 1.into(), short, Instant::now());
        assert_eq!(brief.sleep(Duration::MAX), Err(Stop::LeaseLost));
    }

    #[test]
    fn a_reason_to_stop_names_its_cause() {
        for (reason, word) in
            [(Stop::Shutdown, "shutting down"), (Stop::Timeout, "timeout"), (Stop::LeaseLost, "lease")]
        {
            assert!(reason.to_string().contains(word));
        }
    }
}

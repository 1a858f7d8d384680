//! Thins out the processes that wait for the same rate. It has no I/O and no clock.
//!
//! The server tells every waiter when the next permit comes, so all would claim for each one. A process that
//! keeps coming for a permit and finding it gone therefore comes later, by a random time that doubles. One
//! that gets permits, or that waits alone, always comes on time, so the rate is still used.

use std::time::{Duration, Instant};

use crate::time::after;

/// After this many losses in a row, a process uses all of the slack that the server allows.
const MAX_LOSSES: u32 = 5;

#[derive(Default)]
pub(super) struct PermitBackoff {
    /// When the permit that this process is waiting for comes.
    permit_at: Option<Instant>,
    losses: u32,
}

/// A spent rate, as a poll reported it.
#[derive(Clone, Copy)]
pub(super) struct NextPermit {
    pub wait: Duration,
    /// How much later a process may come without delaying any other work.
    pub slack: Duration,
}

impl PermitBackoff {
    /// Takes note of a poll, and returns how much later than the next permit to poll again. `noise` is a random
    /// number from 0 to 1.
    pub fn record(&mut self, now: Instant, claimed: bool, next: Option<NextPermit>, noise: f64) -> Duration {
        let came_for_permit = self.permit_at.is_some_and(|at| at <= now);
        self.permit_at = next.map(|next| after(now, next.wait));
        let Some(next) = next.filter(|_| !claimed) else {
            self.losses = 0;
            return Duration::ZERO;
        };
        self.losses = MAX_LOSSES.min(self.losses + u32::from(came_for_permit));
        // Another thread of this process may have taken one permit, so only a second missed permit shows that
        // other processes are waiting too.
        if self.losses < 2 {
            return Duration::ZERO;
        }
        next.slack.mul_f64(noise) / (1 << (MAX_LOSSES - self.losses))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEXT: Option<NextPermit> =
        Some(NextPermit { wait: Duration::from_millis(100), slack: Duration::from_secs(8) });

    #[test]
    fn a_process_that_keeps_losing_comes_ever_later_until_it_wins() {
        let (start, mut backoff) = (Instant::now(), PermitBackoff::default());
        let mut poll = |at, claimed| backoff.record(start + Duration::from_secs(at), claimed, NEXT, 1.0).as_secs();
        assert_eq!([0, 10, 20, 30, 40, 50, 60].map(|at| poll(at, false)), [0, 0, 1, 2, 4, 8, 8]);
        assert_eq!([poll(70, true), poll(80, false)], [0, 0]);
    }

    #[test]
    fn polls_before_the_permit_is_due_are_not_losses() {
        let (start, mut backoff) = (Instant::now(), PermitBackoff::default());
        for at in 0..50 {
            assert_eq!(backoff.record(start + Duration::from_millis(at), false, NEXT, 1.0), Duration::ZERO);
        }
    }
}

//! Keeps one task from costing a claim in each of many idle workers. It has no I/O and no clock.
//!
//! A notification reaches every worker of a queue. One that keeps finding the work taken goes on standby, and then
//! waits a random time before it polls. The first standby that finds the queue empty tells the others, which adopt
//! its result and skip their polls. A worker that gets work leaves standby, so pickup stays immediate for as long as
//! that worker has a free thread.

use std::time::{Duration, Instant};

use crate::wake::PollHint;

/// With up to this many workers, the polls that are wasted cost less than telling each other would.
const FEW_WORKERS: u32 = 8;

/// A worker goes on standby after this many losses in a row.
const LOSSES: u32 = 2;

/// The mean time between two standbys' polls. It is about how long a poll and its report take.
const SPACING: Duration = Duration::from_millis(6);
const MAX_DELAY: Duration = Duration::from_secs(1);

/// A report that follows a notification within this time may be from a poll that came too early to see the work, so it
/// is ignored. A standby waits at least this long, so that its own report counts.
const REPORT_TIME: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub(crate) struct Herd {
    /// The notifications in a row that brought this worker nothing.
    losses: u32,
    notified_at: Option<Instant>,
    /// A notification has come since the last poll began.
    is_notified: bool,
    /// The last poll began after a notification.
    was_notified: bool,
    /// The last poll found work that a limit holds back.
    is_limited: bool,
    /// This worker has decided to tell the others that the queue is empty, and no poll has ended since.
    has_reported: bool,
}

impl Herd {
    /// Takes note of a notification, and returns how long to wait before polling. It is `None` if an earlier
    /// notification's poll is still to come, and will do for both. `noise` is a random number from 0 to 1.
    pub fn notified(&mut self, workers: u32, now: Instant, noise: f64) -> Option<Duration> {
        self.notified_at = Some(now);
        let delay = self.delay(workers, noise);
        let is_first = !std::mem::replace(&mut self.is_notified, true);
        (is_first || delay.is_zero()).then_some(delay)
    }

    pub fn poll_began(&mut self) {
        self.was_notified = std::mem::take(&mut self.is_notified);
    }

    /// Takes note of a poll's result, and returns whether to tell the others that the queue is empty.
    pub fn poll_ended(&mut self, found: bool, hint: PollHint, workers: u32) -> bool {
        let was_on_standby = self.is_on_standby(workers);
        self.is_limited = matches!(hint, PollHint::Limited(_));
        self.losses = self.losses.saturating_add((self.was_notified && !found).into());
        let is_empty = !found && !self.is_notified && matches!(hint, PollHint::Idle | PollHint::At(_));
        // A slow report of an empty queue can arrive after the notification of a new task, and make the other workers
        // skip that task. So the worker that reports must itself poll at the next notification.
        self.has_reported = was_on_standby && is_empty && workers > FEW_WORKERS;
        self.has_reported
    }

    /// A worker has reported the queue empty. Returns whether to adopt that in place of polling.
    pub fn other_reported(&mut self, workers: u32, now: Instant) -> bool {
        let adopts = self.is_on_standby(workers) && self.notified_at.is_none_or(|at| now >= at + REPORT_TIME);
        if adopts && std::mem::take(&mut self.is_notified) {
            self.losses = self.losses.saturating_add(1);
        }
        adopts
    }

    /// How much later than a notification or a due time to poll. It grows with the number of rivals, which is taken to
    /// be at most the square of the losses, because a worker that has few idle rivals soon wins.
    pub fn delay(&self, workers: u32, noise: f64) -> Duration {
        if !self.is_on_standby(workers) {
            return Duration::ZERO;
        }
        let least = if self.is_limited { Duration::ZERO } else { REPORT_TIME };
        least + (SPACING * workers.min(self.losses.saturating_pow(2))).min(MAX_DELAY - least).mul_f64(noise)
    }

    /// Ends the standby, because the worker has got work, or has settled a task and so may have freed a slot.
    /// Returns whether a notification is waiting for its poll, which should now start at once.
    pub fn leave_standby(&mut self) -> bool {
        std::mem::take(&mut self.losses) >= LOSSES && self.is_notified
    }

    /// Under a limit, even a few workers are worth thinning out, because their claims run one at a time.
    fn is_on_standby(&self, workers: u32) -> bool {
        self.losses >= LOSSES && !self.has_reported && workers > if self.is_limited { 1 } else { FEW_WORKERS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers a notification with a poll. Returns the random part of the delay at its longest, in spacings, and whether it reports.
    fn race(herd: &mut Herd, workers: u32, found: bool, hint: PollHint) -> (u128, bool) {
        let least = herd.delay(workers, 0.0);
        let delay = herd.notified(workers, Instant::now(), 1.0).unwrap() - least;
        herd.poll_began();
        let reports = herd.poll_ended(found, hint, workers);
        assert!(!(found && herd.leave_standby()), "no notification is waiting");
        (delay.as_millis() / SPACING.as_millis(), reports)
    }

    fn standby() -> Herd {
        Herd { losses: 50, ..Herd::default() }
    }

    #[test]
    fn a_loser_among_many_waits_and_reports_and_then_answers_at_once() {
        let mut herd = Herd::default();
        let rounds = [0; 5].map(|_| race(&mut herd, 100, false, PollHint::Idle));
        assert_eq!(rounds, [(0, false), (0, false), (4, true), (0, false), (16, true)]);
    }

    #[test]
    fn a_few_workers_never_wait_unless_a_limit_holds_them_back() {
        assert_eq!(race(&mut standby(), FEW_WORKERS, false, PollHint::Idle), (0, false));
        for (workers, delay) in [(1, 0), (4, 4)] {
            let mut herd = standby();
            let rounds = [0; 2].map(|_| race(&mut herd, workers, false, PollHint::Limited(None)));
            assert_eq!(rounds, [(0, false), (delay, false)]);
        }
    }

    #[test]
    fn a_winner_leaves_standby_and_adopts_no_report() {
        let mut herd = standby();
        assert!(herd.other_reported(100, Instant::now()));
        assert_eq!([0; 2].map(|_| race(&mut herd, 100, true, PollHint::Idle)), [(100, false), (0, false)]);
        assert!(!herd.other_reported(100, Instant::now() + REPORT_TIME));
    }

    #[test]
    fn a_report_that_closely_follows_a_notification_is_ignored() {
        let (mut herd, now) = (standby(), Instant::now());
        let earliest = herd.notified(100, now, 0.0).unwrap();
        assert_eq!([earliest / 2, earliest].map(|after| herd.other_reported(100, now + after)), [false, true]);
    }

    #[test]
    fn a_poll_that_may_have_missed_work_is_not_reported() {
        for hint in [PollHint::Contended(None), PollHint::RescanIn(SPACING)] {
            assert!(!race(&mut standby(), 100, false, hint).1);
        }
        let mut herd = standby();
        herd.poll_began();
        assert!(herd.notified(100, Instant::now(), 1.0).is_some());
        assert!(!herd.poll_ended(false, PollHint::Idle, 100));
        assert_eq!(herd.notified(100, Instant::now(), 1.0), None, "the first notification's poll is still to come");
        assert!(herd.leave_standby());
    }
}

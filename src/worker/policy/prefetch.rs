//! How much to claim from one queue: a state machine with no I/O and no clock.

use std::time::Duration;

use crate::claim::Demand;
use crate::time::from_seconds;

/// A worker claims ahead what its handlers should start within this time...
const HORIZON: Duration = Duration::from_millis(50);

/// ...and gives back what they have not started after this.
pub(crate) const STALE: Duration = Duration::from_millis(100);

const MAX_AHEAD: usize = 2000;
const MAX_AHEAD_BYTES: usize = 8 << 20;

/// Larger claims are hardly cheaper for each task, and keep handlers waiting longer.
pub(crate) const MAX_CLAIM: usize = 1000;

/// The weight of each new sample in the running means.
const WEIGHT: f64 = 1.0 / 32.0;

/// The part of the pool that a queue's next claim can use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    /// The threads that can be expected to run the queue's tasks.
    pub threads: usize,
    /// The threads that have no task, and for which none has been requested.
    pub idle: usize,
    /// The tasks that are buffered or requested, beyond those for which there is a thread.
    pub waiting: usize,
    /// The payload bytes that are buffered or requested.
    pub bytes: usize,
}

/// Estimates from a queue's past tasks how many can be claimed ahead.
#[derive(Debug, Default)]
pub(crate) struct Prefetch {
    mean_seconds: f64,
    mean_bytes: f64,
    /// The number of tasks that have finished since claims were last given back. No more than this is claimed
    /// ahead, so the amount starts small and doubles with each round.
    window: usize,
    /// The next tasks cannot be claimed ahead, so asking is useless until a thread is idle.
    blocked: bool,
}

impl Prefetch {
    /// What one of `pollers` should ask for, if asking is worth a statement.
    pub fn demand(&self, room: Room, pollers: usize) -> Option<Demand> {
        let ahead = self.ahead(room.threads);
        let share = (room.threads + ahead).div_ceil(pollers).min(MAX_CLAIM);
        let count = (room.idle + ahead.saturating_sub(room.waiting)).min(share);
        let now = room.idle.min(count);
        if now == 0 && (self.blocked || count == 0 || count < share.min(ahead) / 2) {
            return None;
        }
        let free_bytes = MAX_AHEAD_BYTES.saturating_sub(room.bytes).min(MAX_AHEAD_BYTES / pollers);
        Some(Demand {
            now,
            ahead: count - now,
            ahead_bytes: if count > now { free_bytes } else { 0 },
            ..Demand::default()
        })
    }

    pub fn mean_time(&self) -> Duration {
        from_seconds(self.mean_seconds)
    }

    /// Whether a task takes longer than the horizon, or nothing is known yet.
    pub fn is_slow(&self) -> bool {
        self.window == 0 || self.mean_seconds > HORIZON.as_secs_f64()
    }

    fn ahead(&self, threads: usize) -> usize {
        // A mean of zero gives infinity, which the cast saturates.
        let by_time = (HORIZON.as_secs_f64() * threads as f64 / self.mean_seconds) as usize;
        let by_bytes = (MAX_AHEAD_BYTES as f64 / self.mean_bytes) as usize;
        by_time.min(by_bytes).min(self.window).min(MAX_AHEAD)
    }

    /// The poll that asked for `demand` brought `count` claims. `more` is whether it left work behind.
    pub fn received(&mut self, demand: Demand, count: usize, bytes: usize, more: bool, threads: usize) {
        self.blocked = more && count <= demand.now && demand.ahead > 0;
        if self.blocked {
            // A claim locks as many rows as it asks for, even those that it may not take ahead. A large window would
            // keep hiding those rows from other workers.
            self.window = self.window.min(threads);
        }
        if count > 0 {
            self.mean_bytes = bytes as f64 / count as f64;
        }
    }

    pub fn finished(&mut self, ran_for: Duration) {
        self.window = self.window.saturating_add(1);
        self.mean_seconds += (ran_for.as_secs_f64() - self.mean_seconds) * WEIGHT.max(1.0 / self.window as f64);
    }

    pub fn gave_back(&mut self) {
        self.window = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Room = Room { threads: 8, idle: 8, waiting: 0, bytes: 0 };

    /// All eight threads are busy, and this many tasks wait for them.
    const fn busy(waiting: usize) -> Room {
        Room { idle: 0, waiting, ..IDLE }
    }

    /// The estimates after `count` tasks of this size and duration.
    fn after(count: usize, bytes: usize, ran_for: Duration) -> Prefetch {
        let mut prefetch = Prefetch::default();
        for _ in 0..count {
            prefetch.received(Demand { now: 1, ..Demand::default() }, 1, bytes, true, 8);
            prefetch.finished(ran_for);
        }
        prefetch
    }

    fn counts(prefetch: &Prefetch, room: Room) -> Option<(usize, usize)> {
        prefetch.demand(room, 1).map(|demand| (demand.now, demand.ahead))
    }

    #[test]
    fn unknown_or_slow_tasks_are_claimed_only_for_idle_handlers() {
        for prefetch in [Prefetch::default(), after(99, 10, Duration::from_secs(1))] {
            assert_eq!([counts(&prefetch, IDLE), counts(&prefetch, busy(0))], [Some((8, 0)), None]);
            assert!(prefetch.is_slow());
        }
    }

    #[test]
    fn the_amount_ahead_follows_time_window_count_and_bytes() {
        assert_eq!(counts(&after(999, 10, Duration::from_micros(9999)), IDLE), Some((8, 40)));
        assert_eq!(counts(&after(5, 10, Duration::ZERO), IDLE), Some((8, 5)));
        assert_eq!(counts(&after(999, 1 << 20, Duration::ZERO), IDLE), Some((8, 8)));
        let fast = after(9999, 10, Duration::ZERO);
        assert_eq!(
            [IDLE, busy(992), busy(1992)].map(|room| counts(&fast, room)),
            [Some((8, 992)), Some((0, 1000)), None]
        );
    }

    #[test]
    fn a_poll_waits_until_there_is_room_for_half_of_what_may_go_ahead() {
        let prefetch = after(999, 10, Duration::from_micros(9999));
        assert_eq!([21, 20].map(|waiting| counts(&prefetch, busy(waiting))), [None, Some((0, 20))]);
    }

    #[test]
    fn the_mean_time_is_exact_at_first_and_then_follows_slowly() {
        let ahead_after = |earlier, ran_for| {
            let mut prefetch = after(earlier, 10, Duration::ZERO);
            prefetch.finished(Duration::from_millis(ran_for));
            prefetch.ahead(8)
        };
        // Both make a mean of 90 ms, in which eight handlers start four tasks.
        assert_eq!([ahead_after(9, 900), ahead_after(999, 2880)], [4, 4]);
    }

    #[test]
    fn the_mean_size_is_that_of_the_last_poll_that_brought_any() {
        let mut prefetch = after(999, 10, Duration::ZERO);
        for (count, bytes) in [(4, 4 << 20), (0, 0)] {
            prefetch.received(prefetch.demand(IDLE, 1).unwrap(), count, bytes, false, 8);
            assert_eq!(prefetch.ahead(8), 8);
        }
    }

    #[test]
    fn a_poll_for_idle_handlers_alone_reserves_no_bytes() {
        assert_eq!(Prefetch::default().demand(IDLE, 1), Some(Demand { now: 8, ..Demand::default() }));
    }

    #[test]
    fn pollers_share_the_count_and_the_bytes() {
        let prefetch = after(92, 10, Duration::ZERO);
        let first = prefetch.demand(IDLE, 2).unwrap();
        assert_eq!((first.now, first.ahead, first.ahead_bytes), (8, 42, MAX_AHEAD_BYTES / 2));
        let second = prefetch.demand(Room { bytes: MAX_AHEAD_BYTES - 7, ..busy(42) }, 2).unwrap();
        assert_eq!((second.ahead, second.ahead_bytes), (50, 7));
    }

    #[test]
    fn tasks_that_cannot_go_ahead_are_not_asked_for_until_a_handler_is_idle() {
        let mut prefetch = after(99, 10, Duration::ZERO);
        prefetch.received(prefetch.demand(IDLE, 1).unwrap(), 8, 0, true, 8);
        assert_eq!(counts(&prefetch, busy(0)), None);
        prefetch.finished(Duration::ZERO);
        assert_eq!(counts(&prefetch, Room { idle: 1, ..IDLE }), Some((1, 9)));
    }

    #[test]
    fn giving_back_starts_the_window_from_nothing() {
        let mut prefetch = after(3, 10, Duration::ZERO);
        assert_eq!(counts(&prefetch, busy(0)), Some((0, 3)));
        prefetch.gave_back();
        assert_eq!(counts(&prefetch, busy(0)), None);
    }
}

//! How much to claim: a state machine with no I/O and no clock.

use std::time::Duration;

use crate::store::Demand;

/// A worker claims ahead what its handlers should start within this time...
const HORIZON: Duration = Duration::from_millis(50);

/// ...and gives back what they have not started after this.
pub(super) const STALE: Duration = Duration::from_millis(100);

const MAX_AHEAD: usize = 2000;
const MAX_AHEAD_BYTES: usize = 8 << 20;

/// Larger claims are hardly cheaper for each task, and keep handlers waiting longer.
const MAX_CLAIM: usize = 1000;

/// The weight of each new sample in the running means.
const WEIGHT: f64 = 1.0 / 32.0;

#[derive(Debug)]
pub(super) struct Prefetch {
    threads: usize,
    /// Claims that are running, buffered, or asked for by a poll in flight.
    committed: usize,
    /// Of those that are buffered or asked for.
    committed_bytes: usize,
    mean_seconds: f64,
    mean_bytes: f64,
    /// Handlers finished since the last misjudgement. No more than this is claimed ahead, so window
    /// doubles with each round.
    window: usize,
    /// The next tasks cannot be claimed ahead, so asking is useless until a handler is idle.
    blocked: bool,
}

impl Prefetch {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            committed: 0,
            committed_bytes: 0,
            mean_seconds: 0.0,
            mean_bytes: 0.0,
            window: 0,
            blocked: false,
        }
    }

    /// What one of `pollers` should ask for, if asking is worth a statement.
    pub fn demand(&self, pollers: usize) -> Option<Demand> {
        let ahead = self.ahead();
        let share = (self.threads + ahead).div_ceil(pollers).min(MAX_CLAIM);
        let count = (self.threads + ahead).saturating_sub(self.committed).min(share);
        let now = self.threads.saturating_sub(self.committed).min(count);
        if now == 0 && (self.blocked || count == 0 || count < share.min(ahead) / 2) {
            return None;
        }
        let free_bytes = MAX_AHEAD_BYTES.saturating_sub(self.committed_bytes).min(MAX_AHEAD_BYTES / pollers);
        Some(Demand {
            now,
            ahead: count - now,
            ahead_bytes: if count > now { free_bytes } else { 0 },
            ..Demand::default()
        })
    }

    fn ahead(&self) -> usize {
        // A mean of zero gives infinity, which the cast saturates.
        let by_time = (HORIZON.as_secs_f64() * self.threads as f64 / self.mean_seconds) as usize;
        let by_bytes = (MAX_AHEAD_BYTES as f64 / self.mean_bytes) as usize;
        by_time.min(by_bytes).min(self.window).min(MAX_AHEAD)
    }

    pub fn asked(&mut self, demand: Demand) {
        self.committed += demand.now + demand.ahead;
        self.committed_bytes += demand.ahead_bytes;
    }

    /// The poll that asked for `demand` claimed `count` claims. `more` is whether it left work behind.
    pub fn received(&mut self, demand: Demand, count: usize, bytes: usize, more: bool) {
        self.committed = self.committed + count - (demand.now + demand.ahead);
        self.committed_bytes = self.committed_bytes + bytes - demand.ahead_bytes;
        self.blocked = more && count <= demand.now && demand.ahead > 0;
        if self.blocked {
            // A poll locks all that it asks for, so it should not keep asking for much in vain.
            self.window = self.window.min(self.threads);
        }
        if count > 0 {
            self.mean_bytes = bytes as f64 / count as f64;
        }
    }

    pub fn started(&mut self, bytes: usize) {
        self.committed_bytes -= bytes;
    }

    pub fn finished(&mut self, ran_for: Duration) {
        self.committed -= 1;
        self.window = self.window.saturating_add(1);
        self.mean_seconds += (ran_for.as_secs_f64() - self.mean_seconds) * WEIGHT.max(1.0 / self.window as f64);
    }

    pub fn gave_back(&mut self, bytes: usize) {
        self.committed -= 1;
        self.committed_bytes -= bytes;
        self.window = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight idle handlers that have run `count` tasks of this size and duration.
    fn after(count: usize, bytes: usize, ran_for: Duration) -> Prefetch {
        let (mut prefetch, one) = (Prefetch::new(8), Demand { now: 1, ..Demand::default() });
        for _ in 0..count {
            prefetch.asked(one);
            prefetch.received(one, 1, bytes, true);
            prefetch.started(bytes);
            prefetch.finished(ran_for);
        }
        prefetch
    }

    fn counts(demand: Option<Demand>) -> Option<(usize, usize)> {
        demand.map(|demand| (demand.now, demand.ahead))
    }

    /// Makes one poll, which gets all that it asks for.
    fn fill(prefetch: &mut Prefetch, pollers: usize) -> Option<(usize, usize)> {
        let demand = prefetch.demand(pollers)?;
        prefetch.asked(demand);
        prefetch.received(demand, demand.now + demand.ahead, 0, true);
        counts(Some(demand))
    }

    #[test]
    fn unknown_or_slow_tasks_are_claimed_only_for_idle_handlers() {
        for mut prefetch in [Prefetch::new(8), after(99, 10, Duration::from_secs(1))] {
            assert_eq!([fill(&mut prefetch, 1), fill(&mut prefetch, 1)], [Some((8, 0)), None]);
        }
    }

    #[test]
    fn the_amount_ahead_follows_time_trust_count_and_bytes() {
        assert_eq!(counts(after(999, 10, Duration::from_micros(9999)).demand(1)), Some((8, 40)));
        assert_eq!(counts(after(5, 10, Duration::ZERO).demand(1)), Some((8, 5)));
        assert_eq!(counts(after(999, 1 << 20, Duration::ZERO).demand(1)), Some((8, 8)));
        let mut fast = after(9999, 10, Duration::ZERO);
        assert_eq!([0; 3].map(|_| fill(&mut fast, 1)), [Some((8, 992)), Some((0, 1000)), None]);
    }

    #[test]
    fn a_look_waits_until_there_is_room_for_half_of_what_may_go_ahead() {
        let mut prefetch = after(999, 10, Duration::from_micros(9999));
        assert_eq!(fill(&mut prefetch, 1), Some((8, 40)));
        (0..19).for_each(|_| prefetch.finished(Duration::from_micros(9999)));
        assert_eq!(prefetch.demand(1), None);
        prefetch.finished(Duration::from_micros(9999));
        assert_eq!(counts(prefetch.demand(1)), Some((0, 20)));
    }

    #[test]
    fn the_mean_time_is_exact_at_first_and_then_follows_slowly() {
        let ahead_after = |earlier, ran_for| {
            let mut prefetch = after(earlier, 10, Duration::ZERO);
            fill(&mut prefetch, 1);
            prefetch.finished(Duration::from_millis(ran_for));
            prefetch.ahead()
        };
        // Both make a mean of 90 ms, in which eight handlers start four tasks.
        assert_eq!([ahead_after(9, 900), ahead_after(999, 2880)], [4, 4]);
    }

    #[test]
    fn the_mean_size_is_that_of_the_last_look_that_brought_any() {
        let mut prefetch = after(999, 10, Duration::ZERO);
        for (count, bytes) in [(4, 4 << 20), (0, 0)] {
            let demand = prefetch.demand(1).unwrap();
            prefetch.asked(demand);
            prefetch.received(demand, count, bytes, false);
            assert_eq!(prefetch.ahead(), 8);
        }
        prefetch.gave_back(1 << 20);
        assert_eq!(prefetch.committed_bytes, 3 << 20);
    }

    #[test]
    fn a_look_for_idle_handlers_alone_reserves_no_bytes() {
        assert_eq!(Prefetch::new(8).demand(1), Some(Demand { now: 8, ..Demand::default() }));
    }

    #[test]
    fn pollers_share_the_count_and_the_bytes() {
        let mut prefetch = after(92, 10, Duration::ZERO);
        let first = prefetch.demand(2).unwrap();
        assert_eq!((first.now, first.ahead, first.ahead_bytes), (8, 42, MAX_AHEAD_BYTES / 2));
        prefetch.asked(first);
        prefetch.received(first, 50, MAX_AHEAD_BYTES - 7, true);
        prefetch.mean_bytes = 1.0;
        assert_eq!(prefetch.demand(2).map(|demand| (demand.ahead, demand.ahead_bytes)), Some((50, 7)));
    }

    #[test]
    fn tasks_that_cannot_go_ahead_are_not_asked_for_until_a_handler_is_idle() {
        let mut prefetch = after(99, 10, Duration::ZERO);
        let demand = prefetch.demand(1).unwrap();
        prefetch.asked(demand);
        prefetch.received(demand, 8, 0, true);
        assert_eq!(prefetch.demand(1), None);
        prefetch.finished(Duration::ZERO);
        assert_eq!(counts(prefetch.demand(1)), Some((1, 9)));
    }

    #[test]
    fn giving_back_starts_trust_from_nothing() {
        let mut prefetch = after(3, 10, Duration::ZERO);
        assert_eq!(fill(&mut prefetch, 1), Some((8, 3)));
        (0..3).for_each(|_| prefetch.gave_back(0));
        assert_eq!(prefetch.demand(1), None);
        prefetch.finished(Duration::from_secs(9));
        assert_eq!(counts(prefetch.demand(1)), Some((1, 0)));
    }
}

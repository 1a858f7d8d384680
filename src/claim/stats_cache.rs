//! Caches a queue's statistics, so that many callers cause few statements.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::broker::Stats;
use crate::error::{Error, ErrorKind, Result};

/// Statistics up to this age are recent enough for scaling decisions.
const RECENT: Duration = Duration::from_secs(3);

/// The least time between two statements that ask for statistics.
const SPACING: Duration = Duration::from_millis(100);

/// The wait before statistics that nobody asked for are taken again, when the last took `cost`. Counting a long queue on a
/// busy server is slow, and at a fixed interval it would take the time that the claims need to shorten that queue.
pub(crate) fn stats_interval(cost: Duration) -> Duration {
    cost.saturating_mul(20).clamp(Duration::from_secs(1), Duration::from_secs(30))
}

#[derive(Default)]
pub(crate) struct StatsCache {
    /// The latest statistics from any statement, claims included.
    seen: Mutex<Option<(Stats, Instant)>>,
    /// This lock is held during a query, so that concurrent callers share its answer.
    asked: Mutex<Option<Answer>>,
}

#[derive(Clone, Copy)]
struct Answer {
    stats: Stats,
    asked_at: Instant,
    /// The broker's count of writes at that time.
    writes: u64,
}

impl StatsCache {
    pub fn note(&self, stats: Stats, at: Instant) {
        *self.seen.lock() = Some((stats, at));
    }

    pub fn recent(&self, now: Instant) -> Option<Stats> {
        self.seen.lock().filter(|&(_, at)| now < at + RECENT).map(|(stats, _)| stats)
    }

    /// Returns the last answer if it is fresh and the count of `writes` is unchanged. Otherwise it runs `query`.
    pub fn refresh(
        &self,
        deadline: Instant,
        writes: impl Fn() -> u64,
        query: impl FnOnce() -> Result<Stats>,
    ) -> Result<Stats> {
        let called = Instant::now();
        let timeout = || Error::new(ErrorKind::Timeout, "the server did not answer in time");
        let mut asked = self.asked.try_lock_until(deadline).ok_or_else(timeout)?;
        if let Some(last) = *asked {
            let next_at = last.asked_at + SPACING;
            if last.asked_at >= called || (called < next_at && last.writes == writes()) {
                return Ok(last.stats);
            }
            std::thread::sleep(next_at.min(deadline).saturating_duration_since(Instant::now()));
        }
        let (asked_at, writes) = (Instant::now(), writes());
        let stats = query()?;
        *asked = Some(Answer { stats, asked_at, writes });
        self.note(stats, asked_at);
        Ok(stats)
    }
}

//! A queue's statistics, shared among those who ask.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::handle::Queue;
use super::kind::Kind;
use crate::error::{Error, ErrorKind, Result};
use crate::info::Stats;

/// How long statistics are good enough to scale by.
const RECENT: Duration = Duration::from_secs(3);

/// The least time between two statements that ask for them.
const SPACING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct StatsCache {
    seen: Mutex<Option<(Stats, Instant)>>,
    /// Held while asking, so that concurrent callers share the answer.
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
}

impl<K: Kind> Queue<K> {
    /// The queue's backlog and rates, over all processes. The cost is bounded however large it is.
    ///
    /// At most ten statements a second are sent, and concurrent callers share them. The answer reflects
    /// this broker's own writes, and is at most 100 ms older than the call.
    pub fn describe(&self) -> Result<Stats> {
        let (called, store, cache) = (Instant::now(), self.store(), &self.source().stats);
        let limit = store.default_deadline();
        let asked = cache.asked.try_lock_until(limit.deadline);
        let timeout = || Error::new(ErrorKind::Timeout, "the server did not answer in time");
        let mut asked = asked.ok_or_else(timeout).map_err(self.doing("describing"))?;
        if let Some(last) = *asked {
            let next_at = last.asked_at + SPACING;
            if last.asked_at >= called || (called < next_at && last.writes == store.writes()) {
                return Ok(last.stats);
            }
            std::thread::sleep(next_at.min(limit.deadline).saturating_duration_since(Instant::now()));
        }
        let (asked_at, writes) = (Instant::now(), store.writes());
        let stats = store.describe(limit, self.name(), K::KEYED).map_err(self.doing("describing"))?;
        *asked = Some(Answer { stats, asked_at, writes });
        cache.note(stats, asked_at);
        Ok(stats)
    }

    /// The statistics that this process saw in the last 3 s, or else those of [`describe`](Self::describe).
    pub fn recent_stats(&self) -> Result<Stats> {
        self.source().stats.recent(Instant::now()).map_or_else(|| self.describe(), Ok)
    }
}

//! The state that all handles of one queue share when they claim.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::statement::Claimer;
use super::stats_cache::StatsCache;
use crate::broker::{ClaimOptions, Context, Kind, Queue};
use crate::upkeep::Consumer;

type Sources = Mutex<HashMap<QueueKey, Vec<Weak<Source>>>>;

/// A queue's name, and whether it is keyed.
type QueueKey = (Arc<str>, bool);

/// What handles with the same queue and claim options share, however they were made.
pub(crate) struct Source {
    pub claimer: Claimer,
    pub stats: StatsCache,
    /// Counts this broker's successful claims from the queue, with any options.
    pub claims: Arc<AtomicU64>,
    /// Set at the first poll, because a handle that only reads statistics does no upkeep.
    pub consumer: OnceLock<Arc<Consumer>>,
    options: ClaimOptions,
}

impl<K: Kind> Queue<K> {
    pub(crate) fn source(&self) -> &Arc<Source> {
        self.parts().get_or_init(|| self.context().source(&self.shared_name(), K::KEYED, self.options().claim))
    }
}

impl Context {
    fn source(&self, name: &Arc<str>, keyed: bool, options: ClaimOptions) -> Arc<Source> {
        let mut sources = self.parts.get_or_init(Sources::default).lock();
        // The map is pruned only when it would have to grow, which keeps the cost constant on average.
        if sources.len() == sources.capacity() {
            sources.retain(|_, of_queue| of_queue.iter().any(|source| source.strong_count() > 0));
            let live = sources.len();
            sources.reserve(live);
        }
        let of_queue = sources.entry((name.clone(), keyed)).or_default();
        of_queue.retain(|source| source.strong_count() > 0);
        let mut claims = Arc::default();
        for source in of_queue.iter().filter_map(Weak::upgrade) {
            if source.options == options {
                return source;
            }
            claims = source.claims.clone();
        }
        let claimer = Claimer::new(self.store.schema.clone(), &self.notifier, name.clone(), keyed, options);
        let source =
            Arc::new(Source { claimer, stats: StatsCache::default(), claims, consumer: OnceLock::new(), options });
        of_queue.push(Arc::downgrade(&source));
        source
    }
}

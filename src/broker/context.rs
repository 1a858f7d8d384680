//! What all handles of one broker share.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::backoff::Backoff;
use crate::claim::{ClaimOptions, Claimer, StatsCache};
use crate::lease::Renewer;
use crate::store::Store;
use crate::upkeep::{Consumer, Maintenance};
use crate::wake::{Notifier, WakeMode};

pub(crate) struct Context {
    pub store: Arc<Store>,
    pub notifier: Arc<Notifier>,
    pub poll_backoff: Backoff,
    pub(crate) renewer: Renewer,
    pub maintenance: Maintenance,
    sources: Mutex<HashMap<QueueKey, Vec<Weak<Source>>>>,
}

/// A queue's name, and whether it is keyed.
type QueueKey = (Arc<str>, bool);

/// What handles with the same queue and claim options share, however they were made.
pub(super) struct Source {
    pub claimer: Claimer,
    pub stats: StatsCache,
    /// Counts this broker's successful claims from the queue, with any options.
    pub claims: Arc<AtomicU64>,
    /// Set at the first poll, because a handle that only reads statistics does no upkeep.
    pub consumer: OnceLock<Arc<Consumer>>,
    options: ClaimOptions,
}

impl Context {
    pub fn new(store: Store, notifier: Notifier, poll_backoff: Backoff) -> Self {
        let (store, notifier) = (Arc::new(store), Arc::new(notifier));
        Self {
            renewer: Renewer::new(store.clone(), &notifier),
            maintenance: Maintenance::new(store.clone(), &notifier),
            store,
            notifier,
            poll_backoff,
            sources: Mutex::default(),
        }
    }

    pub fn wake_mode(&self) -> WakeMode {
        self.notifier.polling_reason().map_or(WakeMode::Listening, |_| WakeMode::Polling)
    }

    pub(crate) fn source(&self, name: &Arc<str>, keyed: bool, options: ClaimOptions) -> Arc<Source> {
        let mut sources = self.sources.lock();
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

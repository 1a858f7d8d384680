//! What all handles of one broker share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::renewer::Renewer;
use super::stats::StatsCache;
use crate::backoff::Backoff;
use crate::store::{ClaimOptions, Claimer, Store};
use crate::wake::{Notifier, WakeMode};

pub(crate) struct Context {
    pub store: Arc<Store>,
    pub notifier: Arc<Notifier>,
    pub poll_backoff: Backoff,
    pub(super) renewer: Renewer,
    sources: Mutex<HashMap<SourceKey, Weak<Source>>>,
}

/// A queue's name, whether it is keyed, and the terms of its claims.
type SourceKey = (Arc<str>, bool, ClaimOptions);

/// What handles of the same queue share, however they were made.
pub(super) struct Source {
    pub claimer: Claimer,
    pub stats: StatsCache,
}

impl Context {
    pub fn new(store: Store, notifier: Notifier, poll_backoff: Backoff) -> Self {
        let (store, notifier) = (Arc::new(store), Arc::new(notifier));
        Self {
            renewer: Renewer::new(store.clone(), &notifier),
            store,
            notifier,
            poll_backoff,
            sources: Mutex::default(),
        }
    }

    pub fn wake_mode(&self) -> WakeMode {
        self.notifier.polling_reason().map_or(WakeMode::Listening, |_| WakeMode::Polling)
    }

    pub(super) fn source(&self, name: &Arc<str>, keyed: bool, terms: ClaimOptions) -> Arc<Source> {
        let mut sources = self.sources.lock();
        let key = (name.clone(), keyed, terms);
        if let Some(source) = sources.get(&key).and_then(Weak::upgrade) {
            return source;
        }
        // Pruned only when it would have to grow, which keeps the cost constant on average.
        if sources.len() == sources.capacity() {
            sources.retain(|_, source| source.strong_count() > 0);
        }
        let claimer = Claimer::new(self.store.schema.clone(), name.clone(), keyed, terms);
        let source = Arc::new(Source { claimer, stats: StatsCache::default() });
        sources.insert(key, Arc::downgrade(&source));
        source
    }
}

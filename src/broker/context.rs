//! What all handles of one broker share.

use std::sync::Arc;

use crate::backoff::Backoff;
use crate::parts::Parts;
use crate::store::Store;
use crate::wake::{Notifier, WakeMode};

pub(crate) struct Context {
    pub store: Arc<Store>,
    pub notifier: Arc<Notifier>,
    pub poll_backoff: Backoff,
    /// What other folders keep for as long as the broker lives, such as their background threads.
    pub parts: Parts,
}

impl Context {
    pub fn new(store: Store, notifier: Notifier, poll_backoff: Backoff) -> Self {
        Self { store: Arc::new(store), notifier: Arc::new(notifier), poll_backoff, parts: Parts::default() }
    }

    pub fn wake_mode(&self) -> WakeMode {
        self.notifier.polling_reason().map_or(WakeMode::Listening, |_| WakeMode::Polling)
    }
}

//! A worker's entry in the list that [`Broker::workers`](crate::Broker::workers) reads.

use std::sync::Arc;
use std::time::Instant;

use super::shared::Shared;
use crate::broker::Context;
use crate::time::{CENTURY, after};
use crate::upkeep::WorkerStatus;
use crate::worker::state::{BrokerId, WorkerState};

/// While it exists, one broker sends the worker's heartbeats.
pub(super) struct Listing {
    shared: Arc<Shared>,
    context: Arc<Context>,
}

impl Listing {
    /// Returns `None` if the worker no longer has queues of that broker.
    pub fn new(shared: &Arc<Shared>, broker: BrokerId) -> Option<Self> {
        let context = shared.read(|state| Some(state.queues_of(broker).first()?.context.clone()))?;
        let (worker, notifier) = (Arc::downgrade(shared), Arc::downgrade(&context.notifier));
        context.store.list_worker(shared.listing_key(), move || {
            let is_listening = notifier.upgrade()?.polling_reason().is_none();
            Some(worker.upgrade()?.status(broker, is_listening))
        });
        context.maintenance().note_activity();
        Some(Self { shared: shared.clone(), context })
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.context.store.unlist_worker(self.shared.listing_key(), after(Instant::now(), CENTURY));
    }
}

impl Shared {
    /// Takes the worker off every list now, because the process may exit before its threads have ended.
    pub fn unlist(&self, latest: Instant) {
        for context in self.read(WorkerState::contexts) {
            context.store.unlist_worker(self.listing_key(), latest);
        }
    }

    /// The worker's address, which no other can have while a listing keeps it alive.
    fn listing_key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn status(&self, broker: BrokerId, is_listening: bool) -> WorkerStatus {
        let (queues, (busy_threads, threads)) = self.read(|state| (state.queues_of(broker), state.thread_use()));
        let names =
            |keyed| queues.iter().filter(|queue| queue.keyed == keyed).map(|queue| queue.name.to_string()).collect();
        WorkerStatus {
            label: self.settings.label.clone(),
            plain_queues: names(false),
            keyed_queues: names(true),
            threads,
            busy_threads,
            is_listening,
        }
    }
}

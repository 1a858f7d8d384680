//! The completer settles what handlers have finished, so that they need not wait for the server, and gives
//! back what they could not start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::{Ending, Event};
use super::prefetch::STALE;
use super::state::{PendingSettlement, Shared};
use crate::queue::Kind;
use crate::store::{Action, SettleResult, Settlement};

const MAX_STATEMENT_BYTES: usize = 4 << 20;

/// How soon a settlement whose row was locked is tried again.
const LOCKED_PAUSE: Duration = Duration::from_millis(20);

type SettleBatch = Vec<(Settlement, PendingSettlement)>;

impl<K: Kind> Shared<K> {
    pub fn completer(&self) {
        let mut retries = SettleBatch::new();
        while let Some(batch) = self.collect(retries) {
            retries = self.settle(batch);
        }
    }

    /// Waits for something to settle. `None` means that the worker has ended.
    fn collect(&self, mut batch: SettleBatch) -> Option<SettleBatch> {
        let retry_at = (!batch.is_empty()).then(|| Instant::now() + LOCKED_PAUSE);
        let mut state = self.state.lock();
        loop {
            let idle = state.running.len() - state.busy;
            let stale_at = state.buffer.get(idle).map(|&(_, claimed)| claimed + STALE);
            let now = Instant::now();
            if stale_at.is_some_and(|at| now >= at) {
                state.give_back_buffer(idle);
            }
            if !state.outbox.is_empty() || retry_at.is_some_and(|at| now >= at) {
                break;
            }
            match stale_at.into_iter().chain(retry_at).min() {
                _ if state.has_ended() => return None,
                Some(moment) => drop(self.settle_ready.wait_until(&mut state, moment)),
                None => self.settle_ready.wait(&mut state),
            }
        }
        let mut bytes = 0;
        while bytes < MAX_STATEMENT_BYTES
            && let Some(item) = state.outbox.pop_front()
        {
            bytes += item.0.bytes();
            batch.push(item);
        }
        Some(batch)
    }

    /// Returns what must be tried again.
    fn settle(&self, batch: SettleBatch) -> SettleBatch {
        let (settlements, pendings): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let (settlements, store) = (Arc::new(settlements), self.queue.store());
        let results =
            store.settle_all(store.default_deadline(), &settlements).inspect_err(|error| self.on_error(error));
        let stopping = results.is_err() && self.state.lock().stopping;
        let mut results = results.unwrap_or_default().into_iter();

        let (mut retries, mut ended) = (SettleBatch::new(), Vec::with_capacity(pendings.len()));
        for (settlement, pending) in settlements.iter().zip(pendings) {
            // A worker that is stopping does not retry after an error. The leases run out instead.
            match results.next().or(stopping.then_some(SettleResult::Unknown)) {
                None | Some(SettleResult::Locked) => retries.push((settlement.clone(), pending)),
                Some(result) => ended.push((self.report(settlement, &pending, result), settlement.bytes(), pending)),
            }
        }

        let mut state = self.state.lock();
        for (ending, bytes, pending) in &ended {
            state.count(pending, *ending);
            state.unsettled -= 1;
            state.unsettled_bytes -= bytes;
        }
        self.offer_capacity(&state);
        self.state_changed.notify_all();
        retries
    }

    /// Tells the log and the hook what became of a claim.
    pub fn report(&self, settlement: &Settlement, pending: &PendingSettlement, verdict: SettleResult) -> Ending {
        let ending = match (verdict, &settlement.action, pending.ran_for) {
            (SettleResult::Lost, ..) => Ending::Lost,
            (SettleResult::Locked | SettleResult::Unknown, ..) => Ending::Unconfirmed,
            (SettleResult::Done, ..) => Ending::Done,
            (SettleResult::Dead, ..) => Ending::Dead,
            (SettleResult::Retry, _, None) => Ending::GivenBack,
            (SettleResult::Retry, Action::Release { .. }, _) => Ending::Snoozed,
            (SettleResult::Retry, ..) => Ending::Retry,
        };
        let (id, queue, error) = (pending.lease.first, self.queue.name(), settlement.error());
        match (ending, error.unwrap_or_default()) {
            (Ending::Dead, why) => log::error!("task {id} of queue {queue:?} is dead: {why:?}"),
            (Ending::Retry, why) => log::warn!("task {id} of queue {queue:?} failed, and will be retried: {why:?}"),
            (Ending::Lost, _) => log::warn!("task {id} of queue {queue:?} was cancelled, or its lease was lost"),
            (Ending::Unconfirmed, _) => {
                log::warn!("task {id} of queue {queue:?} could not be settled, and may run again")
            }
            _ => {}
        }
        self.emit(Event::Ended { id, ending, ran_for: pending.ran_for.unwrap_or_default(), error });
        ending
    }
}

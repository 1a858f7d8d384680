//! The transitions of the completers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{BrokerId, QueueId, Waker, WorkerState};
use crate::settle::Settlement;
use crate::worker::event::Ending;
use crate::worker::runner::{AnyClaim, ClaimRecord, ServedQueue};

const MAX_STATEMENT_BYTES: usize = 4 << 20;

/// A claim whose settlement the server has not yet confirmed.
pub(in crate::worker) struct Unsettled {
    pub queue: Arc<ServedQueue>,
    pub record: ClaimRecord,
    /// `None` if its handler never started.
    pub ran_for: Option<Duration>,
    queue_id: QueueId,
    /// The size of its settlement.
    bytes: usize,
}

pub(in crate::worker) type SettleBatch = Vec<(Settlement, Unsettled)>;

/// What a completer should do next.
pub(in crate::worker) enum CompleterStep {
    Settle(SettleBatch),
    /// Sleep until woken, or until this moment.
    Sleep(Option<Instant>),
    Exit,
}

impl WorkerState {
    /// Also gives back the claims that have waited too long for a thread.
    pub fn next_for_completer(&mut self, id: BrokerId, waker: &Waker, now: Instant) -> CompleterStep {
        let stale_at = self.give_back_stale(id, now);
        let is_holding = self.holding_queues().any(|(_, queue)| queue.broker == id && queue.is_holding());
        let Some(broker) = self.brokers.get_mut(&id) else { return CompleterStep::Exit };
        broker.sleeping_completer = None;
        if !broker.outbox.is_empty() {
            let mut bytes = 0;
            let fitting = broker.outbox.iter().take_while(|(_, unsettled)| {
                let fits = bytes < MAX_STATEMENT_BYTES;
                bytes += unsettled.bytes;
                fits
            });
            let count = fitting.count();
            CompleterStep::Settle(broker.outbox.drain(..count).collect())
        } else if self.stopping && !is_holding && broker.fetchers + broker.unsettled == 0 {
            CompleterStep::Exit
        } else {
            broker.sleeping_completer = Some(waker.clone());
            CompleterStep::Sleep(stale_at)
        }
    }

    /// Stops claiming from a broker that does not take its settlements.
    pub fn pause_claims(&mut self, id: BrokerId) {
        if let Some(broker) = self.brokers.get_mut(&id) {
            broker.cannot_settle = true;
        }
    }

    pub fn resume_claims(&mut self, id: BrokerId, now: Instant) {
        if self.brokers.get_mut(&id).is_some_and(|broker| std::mem::take(&mut broker.cannot_settle)) {
            self.offer_capacity(now);
        }
    }

    pub fn settled(&mut self, id: BrokerId, ended: &[(Unsettled, Ending)], now: Instant) {
        if let Some(broker) = self.brokers.get_mut(&id) {
            broker.unsettled -= ended.len();
            broker.unsettled_bytes -= ended.iter().map(|(unsettled, _)| unsettled.bytes).sum::<usize>();
        }
        for (Unsettled { queue_id, record, .. }, ending) in ended {
            self.count_ending(*queue_id, record, *ending);
            if let Some(queue) = self.queues.get_mut(queue_id) {
                queue.unsettled -= 1;
                let polls_now = queue.herd.leave_standby();
                if polls_now {
                    queue.schedule.notify();
                }
                if queue.removed || polls_now {
                    self.refresh(*queue_id);
                }
            }
        }
        self.effects.wake_owner = true;
        self.offer_capacity(now);
    }

    pub fn count(&mut self, id: QueueId, ending: Ending) {
        self.counts.add(ending);
        if let Some(queue) = self.queues.get_mut(&id) {
            queue.counts.add(ending);
        }
    }

    pub(super) fn count_ending(&mut self, id: QueueId, record: &ClaimRecord, ending: Ending) {
        self.count(id, ending);
        // Another task that may crash the process is allowed only after this one's ack has committed, or the
        // crash could lose that ack.
        self.has_poison_candidate &= !record.poison_candidate;
    }

    pub(super) fn push_settlement(
        &mut self,
        id: QueueId,
        settlement: Settlement,
        record: ClaimRecord,
        ran_for: Option<Duration>,
    ) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let Some(broker) = self.brokers.get_mut(&queue.broker) else { return };
        queue.unsettled += 1;
        broker.unsettled += 1;
        let bytes = settlement.bytes();
        broker.unsettled_bytes += bytes;
        broker
            .outbox
            .push_back((settlement, Unsettled { queue: queue.served.clone(), record, ran_for, queue_id: id, bytes }));
        broker.wake_completer(&mut self.effects);
    }

    /// Gives back a queue's buffered claims, except for the first `keep`.
    pub(super) fn give_back_buffer(&mut self, id: QueueId, keep: usize) {
        let claims = self.queues.get_mut(&id).map(|queue| queue.split_buffer(keep)).unwrap_or_default();
        self.give_back(id, claims);
    }

    /// Releases claims that never started, which refunds their attempts.
    pub(super) fn give_back(&mut self, id: QueueId, claims: impl IntoIterator<Item = (ClaimRecord, AnyClaim)>) {
        for (record, claim) in claims {
            self.effects.garbage.push(claim);
            self.push_settlement(id, Settlement::give_back(record.lease.receipt, record.lease.last), record, None);
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.prefetch.gave_back();
            }
        }
        self.refresh(id);
    }

    /// Lets the completer set its timer, if some of the queue's claims have to wait for a thread.
    pub(super) fn watch_buffer(&mut self, id: QueueId) {
        let idle = self.threads.saturating_sub(self.busy);
        if let Some(queue) =
            self.queues.get(&id).filter(|queue| self.holding.len() > 1 || queue.stale_claims(idle).is_some())
            && let Some(broker) = self.brokers.get_mut(&queue.broker)
        {
            broker.wake_completer(&mut self.effects);
        }
    }

    /// Returns when the broker's next buffered claim will have waited too long.
    fn give_back_stale(&mut self, broker: BrokerId, now: Instant) -> Option<Instant> {
        let (mut idle, mut stale, mut next) = (self.threads.saturating_sub(self.busy), Vec::new(), None);
        for (id, queue) in self.holding_queues() {
            match queue.stale_claims(idle).filter(|_| queue.broker == broker) {
                Some((keep, at)) if at <= now => stale.push((id, keep)),
                Some((_, at)) => next = Some(next.map_or(at, |next: Instant| next.min(at))),
                None => {}
            }
            idle -= idle.min(queue.calls_with_room());
        }
        stale.into_iter().for_each(|(id, keep)| self.give_back_buffer(id, keep));
        next
    }
}

//! The handler threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::failure::{Failure, Reason};
use super::state::{PendingSettlement, Shared, WorkerState};
use crate::bounds::storable;
use crate::error::ErrorKind;
use crate::queue::{Claim, Kind};
use crate::store::{Action, SettleResult, Settlement};
use crate::task::Envelope;
use crate::time::after;

pub(super) type Handler<K> = dyn Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync;

impl<K: Kind> Shared<K> {
    /// The life of handler thread number `slot`.
    pub fn handle(&self, slot: usize, handler: &Handler<K>, timeout: Option<Duration>) {
        let mut state = self.state.lock();
        while let Some(claim) = self.take(&mut state, slot) {
            let (ran_for, left_to_settle) = MutexGuard::unlocked(&mut state, || self.run(claim, handler, timeout));
            state.running[slot] = None;
            state.busy -= 1;
            state.prefetch.finished(ran_for);
            if let Some((settlement, pending)) = left_to_settle {
                state.push(settlement, pending);
            }
            self.settle_ready.notify_one();
            self.offer_capacity(&state);
            if state.busy == 0 {
                self.state_changed.notify_all();
            }
        }
    }

    /// Waits for a claim. `None` means that the worker is stopping.
    fn take(&self, state: &mut MutexGuard<'_, WorkerState<K>>, slot: usize) -> Option<Claim<K>> {
        loop {
            match state.buffer.pop_front() {
                Some((claim, _)) if claim.lease().is_lost() => {
                    state.give_back(&claim);
                    self.settle_ready.notify_one();
                }
                Some((claim, _)) => {
                    state.prefetch.started(claim.bytes());
                    state.running[slot] = Some(claim.lease().clone());
                    state.busy += 1;
                    if !state.buffer.is_empty() {
                        self.work_ready.notify_one();
                    }
                    return Some(claim);
                }
                None if state.stopping => return None,
                None => self.work_ready.wait(state),
            }
        }
    }

    /// Returns the time taken, and what the completer should settle.
    fn run(
        &self,
        claim: Claim<K>,
        handler: &Handler<K>,
        timeout: Option<Duration>,
    ) -> (Duration, Option<(Settlement, PendingSettlement)>) {
        let began = Instant::now();
        if let Some(timeout) = timeout {
            claim.lease().set_timeout(after(began, timeout));
        }
        let handled = catch_unwind(AssertUnwindSafe(|| handler(&claim)))
            .unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)));
        let pending = PendingSettlement::of(&claim, Some(began.elapsed()));

        let action = match handled {
            Ok(()) => match claim.take_ack() {
                (ack, follow_ups) if follow_ups.is_empty() => return (began.elapsed(), Some((ack, pending))),
                (ack, follow_ups) => match self.hand_off(ack, &follow_ups, &pending) {
                    Ok(()) => return (began.elapsed(), None),
                    Err(why) => claim.failure(why),
                },
            },
            // The shutdown comes back wrapped in the handler's own error type.
            Err(Failure(Reason::Retry(_))) if claim.lease().was_interrupted() => {
                Action::Release { delay: Duration::ZERO }
            }
            Err(Failure(Reason::Retry(why))) => claim.failure(why),
            Err(Failure(Reason::Permanent(why))) => Action::DeadLetter { error: storable(why) },
            Err(Failure(Reason::Snooze(delay))) => Action::Release { delay },
        };
        (began.elapsed(), Some((claim.lease().settlement(action), pending)))
    }

    /// Follow-ups can wait on a dedup key or be refused, so they go apart from other acks, on this
    /// thread. An error is the task's failure.
    fn hand_off(&self, ack: Settlement, follow_ups: &[Envelope], pending: &PendingSettlement) -> Result<(), String> {
        let verdict = loop {
            match self.queue.store().hand_off(&ack, follow_ups.to_vec()) {
                Ok(verdict) => break verdict,
                Err(error) if error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown => {
                    self.on_error(&error);
                    if self.state.lock().stopping {
                        break SettleResult::Unknown;
                    }
                }
                Err(error) => return Err(format!("enqueueing its follow-ups: {error}")),
            }
        };
        let ending = self.report(&ack, pending, verdict);
        self.state.lock().count(pending, ending);
        Ok(())
    }
}

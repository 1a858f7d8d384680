//! The handler threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::failure::{Failure, Reason};
use super::floor::{Docket, Floor, Shop};
use crate::error::ErrorKind;
use crate::limits::{after, storable};
use crate::queue::{Claim, Kind};
use crate::store::{Action, Settlement, Verdict};
use crate::task::Envelope;

pub(super) type Handler<K> = dyn Fn(&Claim<K>) -> Result<(), Failure> + Send + Sync;

impl<K: Kind> Shop<K> {
    /// The life of handler thread number `seat`.
    pub fn handle(&self, seat: usize, handler: &Handler<K>, timeout: Option<Duration>) {
        let mut floor = self.floor.lock();
        while let Some(claim) = self.take(&mut floor, seat) {
            let (ran_for, left_to_settle) = MutexGuard::unlocked(&mut floor, || self.run(claim, handler, timeout));
            floor.running[seat] = None;
            floor.busy -= 1;
            floor.prefetch.finished(ran_for);
            if let Some((settlement, docket)) = left_to_settle {
                floor.post(settlement, docket);
            }
            self.mail.notify_one();
            self.offer_room(&floor);
            if floor.busy == 0 {
                self.quieter.notify_all();
            }
        }
    }

    /// Waits for a claim. `None` means that the worker is stopping.
    fn take(&self, floor: &mut MutexGuard<'_, Floor<K>>, seat: usize) -> Option<Claim<K>> {
        loop {
            match floor.buffer.pop_front() {
                Some((claim, _)) if claim.lease().is_lost() => {
                    floor.give_back(&claim);
                    self.mail.notify_one();
                }
                Some((claim, _)) => {
                    floor.prefetch.started(claim.bytes());
                    floor.running[seat] = Some(claim.lease().clone());
                    floor.busy += 1;
                    if !floor.buffer.is_empty() {
                        self.stocked.notify_one();
                    }
                    return Some(claim);
                }
                None if floor.stopping => return None,
                None => self.stocked.wait(floor),
            }
        }
    }

    /// Returns the time taken, and what the clerk should settle.
    fn run(
        &self,
        claim: Claim<K>,
        handler: &Handler<K>,
        timeout: Option<Duration>,
    ) -> (Duration, Option<(Settlement, Docket)>) {
        let began = Instant::now();
        if let Some(timeout) = timeout {
            claim.lease().set_timeout(after(began, timeout));
        }
        let handled = catch_unwind(AssertUnwindSafe(|| handler(&claim)))
            .unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)));
        let docket = Docket::of(&claim, Some(began.elapsed()));

        let action = match handled {
            Ok(()) => match claim.take_ack() {
                (ack, follow_ups) if follow_ups.is_empty() => return (began.elapsed(), Some((ack, docket))),
                (ack, follow_ups) => match self.hand_off(ack, &follow_ups, &docket) {
                    Ok(()) => return (began.elapsed(), None),
                    Err(why) => claim.failure(why),
                },
            },
            // The shutdown comes back wrapped in the handler's own error type.
            Err(Failure(Reason::Retry(_))) if claim.lease().was_interrupted() => {
                Action::Release { delay: Duration::ZERO }
            }
            Err(Failure(Reason::Retry(why))) => claim.failure(why),
            Err(Failure(Reason::Permanent(why))) => Action::Bury { error: storable(why) },
            Err(Failure(Reason::Snooze(delay))) => Action::Release { delay },
        };
        (began.elapsed(), Some((claim.lease().settlement(action), docket)))
    }

    /// Follow-ups can wait on a dedup key or be refused, so they go apart from other acks, on this
    /// thread. An error is the task's failure.
    fn hand_off(&self, mut ack: Settlement, follow_ups: &[Envelope], docket: &Docket) -> Result<(), String> {
        let verdict = loop {
            match self.queue.store().hand_off(ack.clone(), follow_ups.to_vec()) {
                Ok(verdict) => break verdict,
                Err(error) if error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown => {
                    ack.in_doubt |= !error.is_transient();
                    self.trouble(&error);
                    if self.floor.lock().stopping {
                        break Verdict::Unknown;
                    }
                }
                Err(error) => return Err(format!("enqueueing its follow-ups: {error}")),
            }
        };
        let ending = self.report(&ack, docket, verdict);
        self.floor.lock().count(docket, ending);
        Ok(())
    }
}

//! The clerk settles what handlers have finished, so that they need not wait for the server, and gives
//! back what they could not start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::{Ending, Event};
use super::floor::{Docket, Shop};
use super::prefetch::STALE;
use crate::error::ErrorKind;
use crate::queue::Kind;
use crate::store::{Action, Settlement, Verdict};

const MAX_STATEMENT_BYTES: usize = 4 << 20;

/// How soon a settlement whose row was locked is tried again.
const LOCKED_PAUSE: Duration = Duration::from_millis(20);

type Mail = Vec<(Settlement, Docket)>;

impl<K: Kind> Shop<K> {
    pub fn clerk(&self) {
        let mut held_over = Mail::new();
        while let Some(mail) = self.collect(held_over) {
            held_over = self.settle(mail);
        }
    }

    /// Waits for something to settle. `None` means that the worker has ended.
    fn collect(&self, mut mail: Mail) -> Option<Mail> {
        let retry_at = (!mail.is_empty()).then(|| Instant::now() + LOCKED_PAUSE);
        let mut floor = self.floor.lock();
        loop {
            let idle = floor.running.len() - floor.busy;
            let stale_at = floor.buffer.get(idle).map(|&(_, claimed)| claimed + STALE);
            let now = Instant::now();
            if stale_at.is_some_and(|at| now >= at) {
                floor.give_back_buffer(idle);
            }
            if !floor.outbox.is_empty() || retry_at.is_some_and(|at| now >= at) {
                break;
            }
            match stale_at.into_iter().chain(retry_at).min() {
                _ if floor.has_ended() => return None,
                Some(moment) => drop(self.mail.wait_until(&mut floor, moment)),
                None => self.mail.wait(&mut floor),
            }
        }
        let mut bytes = 0;
        while bytes < MAX_STATEMENT_BYTES
            && let Some(item) = floor.outbox.pop_front()
        {
            bytes += item.0.bytes();
            mail.push(item);
        }
        Some(mail)
    }

    /// Returns what must be tried again.
    fn settle(&self, mail: Mail) -> Mail {
        let (settlements, dockets): (Vec<_>, Vec<_>) = mail.into_iter().unzip();
        let (settlements, store) = (Arc::new(settlements), self.queue.store());
        let mut in_doubt = false;
        let verdicts = store.settle_all(store.limit(), &settlements).unwrap_or_else(|error| {
            in_doubt = error.kind() == ErrorKind::OutcomeUnknown;
            self.trouble(&error);
            // A worker that is stopping leaves the rest to the leases.
            vec![if self.floor.lock().stopping { Verdict::Unknown } else { Verdict::Locked }; settlements.len()]
        });

        let (mut held_over, mut ended) = (Mail::new(), Vec::with_capacity(dockets.len()));
        for ((settlement, docket), verdict) in settlements.iter().zip(dockets).zip(verdicts) {
            if verdict == Verdict::Locked {
                held_over
                    .push((Settlement { in_doubt: in_doubt || settlement.in_doubt, ..settlement.clone() }, docket));
            } else {
                ended.push((self.report(settlement, &docket, verdict), settlement.bytes(), docket));
            }
        }

        let mut floor = self.floor.lock();
        for (ending, bytes, docket) in &ended {
            floor.count(docket, *ending);
            floor.unsettled -= 1;
            floor.unsettled_bytes -= bytes;
        }
        self.offer_room(&floor);
        self.quieter.notify_all();
        held_over
    }

    /// Tells the log and the hook what became of a claim.
    pub fn report(&self, settlement: &Settlement, docket: &Docket, verdict: Verdict) -> Ending {
        let ending = match (verdict, &settlement.action, docket.ran_for) {
            (Verdict::Lost, ..) => Ending::Lost,
            (Verdict::Locked | Verdict::Unknown, ..) => Ending::Unconfirmed,
            (Verdict::Done, ..) => Ending::Done,
            (Verdict::Dead, ..) => Ending::Dead,
            (Verdict::Retry, _, None) => Ending::GivenBack,
            (Verdict::Retry, Action::Release { .. }, _) => Ending::Snoozed,
            (Verdict::Retry, ..) => Ending::Retry,
        };
        let (id, queue, error) = (docket.lease.first, self.queue.name(), settlement.error());
        match (ending, error.unwrap_or_default()) {
            (Ending::Dead, why) => log::error!("task {id} of queue {queue:?} is dead: {why:?}"),
            (Ending::Retry, why) => log::warn!("task {id} of queue {queue:?} failed, and will be retried: {why:?}"),
            (Ending::Lost, _) => log::warn!("task {id} of queue {queue:?} was cancelled, or its lease was lost"),
            (Ending::Unconfirmed, _) => {
                log::warn!("task {id} of queue {queue:?} could not be settled, and may run again")
            }
            _ => {}
        }
        self.emit(Event::Ended { id, ending, ran_for: docket.ran_for.unwrap_or_default(), error });
        ending
    }
}

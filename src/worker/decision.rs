//! From a handler's result to the statement that settles its claim.

use std::time::Duration;

use super::event::Ending;
use super::handler::{Failure, Reason};
use crate::bounds::storable;
use crate::broker::{Kind, Queue};
use crate::error::Result;
use crate::lease::Subject;
use crate::lease::{AckTransaction, Claim};
use crate::settle::{ACK_AFTER_ROLLBACK, Action, PartialSettlement, SettleResult, Settlement};
use crate::store::Store;
use crate::task::Envelope;

/// How one claim is to be settled.
pub(crate) struct Decision {
    /// The task, the batch's first message, or the message at fault.
    pub subject: Subject,
    pub request: Request,
}

pub(crate) enum Request {
    /// It can share a statement with others.
    Shared(Settlement),
    /// An ack with follow-ups.
    HandOff(Settlement, Vec<Envelope>),
    Partial(Box<PartialSettlement>),
    /// The handler has committed this ack itself.
    Committed(Settlement),
}

impl Decision {
    pub fn new<K: Kind>(claim: &Claim<K>, result: Result<(), Failure>) -> Self {
        let subject = Subject::of(claim, claim.lease().first);
        let failure = match (claim.ack_transaction_state(), result) {
            (Some(AckTransaction::Committed), result) => {
                if let Some(why) = result.as_ref().err().and_then(Failure::message) {
                    let task = subject.in_queue(claim.queue.as_ref().map_or("", Queue::name));
                    log::warn!("{task} is done, although its handler failed after committing the ack: {why:?}");
                }
                return Self { subject, request: Request::Committed(claim.take_ack().0) };
            }
            // The database knows until when the task is suspended.
            _ if claim.journal.is_suspended() => Failure::snooze(Duration::ZERO),
            (Some(AckTransaction::Failed), Ok(())) => Failure::from(ACK_AFTER_ROLLBACK),
            (None, Ok(())) if claim.has_tried_own_ack() => {
                return Self { subject, request: Request::Shared(claim.failure_unless_acked()) };
            }
            (None, Ok(())) => {
                let request = match claim.take_ack() {
                    (ack, follow_ups) if follow_ups.is_empty() => Request::Shared(ack),
                    (ack, follow_ups) => Request::HandOff(ack, follow_ups),
                };
                return Self { subject, request };
            }
            (_, Err(failure)) => failure,
        };
        let action = match failure.0 {
            // A shutdown ended the handler's sleep, and came back wrapped in the handler's own error type.
            Reason::Retry(_) if claim.lease().was_interrupted() => Action::Release { delay: Duration::ZERO },
            Reason::Retry(why) => claim.failure(why),
            Reason::RetryAfter(why, retry_in) => Action::Fail { error: storable(why), retry_in },
            Reason::Permanent(why) => Action::DeadLetter { error: storable(why) },
            Reason::Snooze(delay) => Action::Release { delay },
        };
        match claim.partial_settlement(&action) {
            Some(part) => {
                Self { subject: Subject::of(claim, part.settlement.last), request: Request::Partial(Box::new(part)) }
            }
            None => Self { subject, request: Request::Shared(claim.lease().settlement(action)) },
        }
    }
}

impl Request {
    pub fn settlement(&self) -> &Settlement {
        match self {
            Self::Shared(settlement) | Self::HandOff(settlement, _) | Self::Committed(settlement) => settlement,
            Self::Partial(part) => &part.settlement,
        }
    }

    /// Settles the claim from this thread.
    pub fn send(&self, store: &Store) -> Result<SettleResult> {
        match self {
            Self::Shared(settlement) => store.settle(store.default_deadline(), settlement.clone()),
            Self::HandOff(ack, follow_ups) => store.hand_off(store.default_deadline(), ack, follow_ups.clone()),
            Self::Partial(part) => store.settle_part(part),
            Self::Committed(_) => Ok(SettleResult::Done),
        }
    }
}

/// The failure to report with `ending`. A settlement that found its task acked by the handler has stored none.
pub(crate) fn error_of(settlement: &Settlement, ending: Ending) -> Option<&str> {
    settlement.error().filter(|_| !settlement.is_unless_acked() || matches!(ending, Ending::Retry | Ending::Dead))
}

/// What `result` means for a claim. `started` is whether its handler was called.
pub(crate) fn ending_of(settlement: &Settlement, result: SettleResult, started: bool) -> Ending {
    match (result, &settlement.action) {
        (SettleResult::Lost | SettleResult::Replaced, _) => Ending::Lost,
        (SettleResult::Locked | SettleResult::Unknown, _) => Ending::Unconfirmed,
        (SettleResult::Done, _) => Ending::Done,
        (SettleResult::Dead, _) => Ending::Dead,
        (SettleResult::Retry, _) if !started => Ending::GivenBack,
        (SettleResult::Retry, Action::Release { .. }) => Ending::Snoozed,
        (SettleResult::Retry, _) => Ending::Retry,
    }
}

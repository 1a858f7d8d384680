//! A request to end a claim, and what can come of it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::lease::{Lease, Place, Receipt};
use crate::task::{State, TaskId};
use crate::time::to_seconds;

#[derive(Clone)]
pub(crate) enum Action {
    Ack {
        result: Option<Vec<u8>>,
    },
    Fail {
        error: String,
        retry_in: Duration,
    },
    /// Fails for good.
    DeadLetter {
        error: String,
    },
    Release {
        delay: Duration,
    },
    /// Releases a claim that never started, which also refunds its tenant's turn.
    GiveBack,
}

/// A request to end one claim.
///
/// The store notes on it when a reply is lost. After any error the caller may therefore send the same
/// settlement again, or a clone made after the error, and gets the result of whichever try committed.
pub(crate) struct Settlement {
    pub receipt: Receipt,
    /// The task, or the batch's last message. Another holder may have finished only the earlier messages.
    pub last: TaskId,
    pub action: Action,
    /// Where the claim left the task, if an ack need only delete it.
    pub place: Option<Place>,
    /// Whether this action may already have committed, in which case a missing claim is not a lost lease.
    in_doubt: AtomicBool,
    /// Whether the holder may have acked in its own transaction, in which case the result is `Done`.
    unless_acked: bool,
}

/// What became of a settlement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SettleResult {
    Done,
    Retry,
    Dead,
    /// The task has ended, because its successor runs instead.
    Replaced,
    /// The claim had been settled, cancelled or taken over.
    Lost,
    /// Another transaction has the row locked, so nothing was done.
    Locked,
    /// The server could not be asked, so the result is not known.
    Unknown,
}

impl SettleResult {
    pub(crate) fn parse(word: &str) -> Result<Self> {
        match word {
            "done" => Ok(Self::Done),
            "retry" => Ok(Self::Retry),
            "dead" => Ok(Self::Dead),
            "replaced" => Ok(Self::Replaced),
            "lost" => Ok(Self::Lost),
            "locked" => Ok(Self::Locked),
            _ => Err(Error::unexpected(word)),
        }
    }

    /// Turns `Locked` into a transient error, so that the call is retried.
    pub(crate) fn fail_if_locked(self) -> Result<Self> {
        if self == Self::Locked { Err(Error::locked()) } else { Ok(self) }
    }
}

impl Settlement {
    pub fn new(receipt: Receipt, last: TaskId, action: Action) -> Self {
        Self { receipt, last, action, place: None, in_doubt: false.into(), unless_acked: false }
    }

    pub fn give_back(receipt: Receipt, last: TaskId) -> Self {
        Self::new(receipt, last, Action::GiveBack)
    }

    /// Makes this a failure that applies only if the holder's own ack did not commit. An ack in its place would
    /// finish a task whose writes were rolled back.
    pub fn unless_acked(self) -> Self {
        Self { unless_acked: true, ..self }
    }

    pub fn is_unless_acked(&self) -> bool {
        self.unless_acked
    }

    /// Whether this holder may itself have ended the claim, so that a missing claim need not be a lost lease.
    pub(super) fn may_have_ended(&self) -> bool {
        self.unless_acked || self.is_in_doubt()
    }

    pub fn mark_in_doubt(&self) {
        self.in_doubt.store(true, Relaxed);
    }

    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt.load(Relaxed)
    }

    /// About how many bytes it adds to a statement.
    pub fn bytes(&self) -> usize {
        64 + self.result().map_or(0, <[u8]>::len) + self.error().map_or(0, str::len)
    }

    pub(super) fn verb(&self) -> Option<&'static str> {
        match self.action {
            Action::Ack { .. } => None,
            Action::Fail { .. } => Some("fail"),
            Action::DeadLetter { .. } => Some("bury"),
            Action::Release { .. } => Some("release"),
            Action::GiveBack => Some("give back"),
        }
    }

    pub(super) fn place_to_delete(&self) -> Option<Place> {
        self.place.filter(|_| matches!(self.action, Action::Ack { .. }))
    }

    pub(crate) fn delay(&self) -> Option<f64> {
        match self.action {
            Action::Fail { retry_in: delay, .. } | Action::Release { delay } => Some(to_seconds(delay)),
            _ => None,
        }
    }

    pub fn error(&self) -> Option<&str> {
        match &self.action {
            Action::Fail { error, .. } | Action::DeadLetter { error } => Some(error),
            _ => None,
        }
    }

    pub(crate) fn result(&self) -> Option<&[u8]> {
        match &self.action {
            Action::Ack { result } => result.as_deref(),
            _ => None,
        }
    }

    /// Infers what an earlier try did from the task's present state. `None` means that the task is no longer stored.
    pub(super) fn infer_result(&self, state: Option<State>) -> SettleResult {
        match (&self.action, state) {
            (_, None | Some(State::Done)) if self.unless_acked => SettleResult::Done,
            _ if self.unless_acked && !self.is_in_doubt() => SettleResult::Lost,
            (Action::Ack { .. }, None | Some(State::Done)) => SettleResult::Done,
            (Action::Ack { .. }, _) | (_, Some(State::Cancelled)) => SettleResult::Lost,
            (Action::Fail { .. } | Action::DeadLetter { .. }, Some(State::Dead)) => SettleResult::Dead,
            _ => SettleResult::Retry,
        }
    }
}

impl Clone for Settlement {
    fn clone(&self) -> Self {
        Self { action: self.action.clone(), in_doubt: self.is_in_doubt().into(), ..*self }
    }
}

impl Lease {
    pub fn settlement(&self, action: Action) -> Settlement {
        let mut settlement = Settlement::new(self.receipt, self.last, action);
        settlement.place = self.place;
        // The holder's own transaction can only have acked, so any other action that finds the claim gone is stale.
        if matches!(settlement.action, Action::Ack { .. }) && self.is_maybe_acked() {
            settlement.mark_in_doubt();
        }
        settlement
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    fn lease(now: Instant) -> Lease {
        Lease::new(Receipt { id: 1, token: 2 }, 1.into(), Duration::from_secs(30), now)
    }

    #[test]
    fn a_batchs_settlement_names_its_last_message() {
        assert_eq!(lease(Instant::now()).through(9.into()).settlement(Action::Ack { result: None }).last, 9.into());
    }

    #[test]
    fn only_an_ack_is_in_doubt_after_an_ack_in_the_holders_transaction() {
        let lease = lease(Instant::now());
        assert!(!lease.settlement(Action::Ack { result: None }).is_in_doubt());
        lease.mark_maybe_acked();
        assert!(lease.settlement(Action::Ack { result: None }).is_in_doubt());
        assert!(!lease.settlement(Action::Release { delay: Duration::ZERO }).is_in_doubt());
    }
}

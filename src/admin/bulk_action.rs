//! What a bulk operation can do to a task.

use crate::error::Error;
use crate::task::State;

/// What a [`BulkOperation`](crate::BulkOperation) does to each task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BulkAction {
    /// Makes dead tasks ready again, as [`Broker::retry`](crate::Broker::retry) does.
    Retry,
    /// Cancels unfinished tasks, as [`Broker::cancel`](crate::Broker::cancel) does.
    Cancel,
    /// Deletes tasks that are not running, as [`Broker::delete`](crate::Broker::delete) does.
    Purge,
    /// Makes tasks that wait for a delay or a retry due now, as [`Broker::reschedule`](crate::Broker::reschedule) does.
    RunNow,
}

impl BulkAction {
    /// The states of the tasks that it applies to. An operation ignores the other tasks that its filter matches.
    pub const fn states(self) -> &'static [State] {
        match self {
            Self::Retry => &[State::Dead],
            Self::RunNow => &[State::Scheduled],
            Self::Cancel => &[State::Running, State::Ready, State::Scheduled],
            Self::Purge => &[State::Ready, State::Scheduled, State::Dead, State::Cancelled, State::Done],
        }
    }

    pub(super) fn refusal(self) -> Error {
        Error::invalid(match self {
            Self::Retry => "only dead tasks can be retried",
            Self::RunNow => "only scheduled tasks can be run now",
            Self::Cancel => "finished tasks cannot be cancelled",
            Self::Purge => "running tasks cannot be purged; cancel them",
        })
    }
}

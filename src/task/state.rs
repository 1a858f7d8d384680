//! The states of a task.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// What follows from a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failed {
    /// The task will be tried again.
    Retry,
    /// The task is dead, and stays with its error until it is retried or purged.
    Dead,
    /// The task is cancelled, because an enqueue has [replaced](crate::OnDuplicate::Replace) it and that version runs instead.
    Replaced,
}

/// Where a task is in its life. It parses from, and displays as, its name in the `tasks` view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Waiting for its delay or its retry.
    Scheduled,
    /// Due, and held by nobody.
    Ready,
    /// Held under a lease.
    Running,
    /// Out of attempts, or failed for good.
    Dead,
    /// Cancelled. It stays visible as long as its outcome is kept, or else for an hour.
    Cancelled,
    /// Acked, and its outcome is kept.
    Done,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] = &[Self::Running, Self::Ready, Self::Scheduled, Self::Dead, Self::Cancelled, Self::Done];

    /// The state's name in the `tasks` view.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Ready => "ready",
            Self::Running => "running",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
            Self::Done => "done",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|state| state.as_str().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|state| state.as_str()).collect();
            Error::invalid(format!("{text:?} is not a state; the states are {}", names.join(", ")))
        })
    }
}

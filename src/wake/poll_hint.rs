//! The answer to "claim again, and when?".

use std::time::Duration;

/// What a poll learned about the work that it did not take. A `PollSchedule` times the next poll from it.
///
/// Times are relative to the moment when the reply arrived, because the database's clock is not ours.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum PollHint {
    /// At least this many more claims would succeed now. The number is never zero.
    Ready(usize),
    /// The poll did not cover the whole queue, so another should follow at once.
    Rescan,
    /// The same, but rescans are being spaced out, so the next poll should follow after this time.
    RescanIn(Duration),
    /// A due row was locked, or an enqueue was committing, so work may appear without a notification.
    /// The time is when other work comes due, which a long lock must not delay.
    Contended(Option<Duration>),
    /// There is no work until a delay or a lease ends, after this time.
    At(Duration),
    /// There is no work until a notification says so.
    #[default]
    Idle,
    /// A concurrency or rate limit holds work back, until a notification comes or this time has passed.
    Limited(Option<Duration>),
}

impl PollHint {
    /// The hint of a poll that left `ready` claims behind, and saw the next work due after `next_due`.
    pub fn new(ready: usize, contended: bool, next_due: Option<Duration>) -> Self {
        match (ready, contended) {
            (1.., _) => Self::Ready(ready),
            (0, true) => Self::Contended(next_due),
            (0, false) => next_due.map_or(Self::Idle, Self::At),
        }
    }

    /// The hint of a poll that did not cover the whole queue, if the next poll is to come within `time`.
    #[must_use]
    pub fn rescan_within(self, time: Duration) -> Self {
        let earlier = |other: Option<Duration>| Some(other.map_or(time, |other| other.min(time)));
        match self {
            Self::Ready(_) | Self::Rescan => self,
            Self::Contended(next_due) => Self::Contended(earlier(next_due)),
            Self::Limited(next_permit) => Self::Limited(earlier(next_permit)),
            Self::At(next_due) | Self::RescanIn(next_due) => Self::RescanIn(next_due.min(time)),
            Self::Idle => Self::RescanIn(time),
        }
    }

    /// Whether the poll saw work that could be claimed now.
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Ready(_))
    }

    /// How many polls should start at once.
    pub fn polls_wanted(self) -> usize {
        match self {
            Self::Ready(count) => count,
            Self::Rescan => 1,
            _ => 0,
        }
    }
}

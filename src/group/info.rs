//! What the database reports about a group.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::task::GroupId;

/// Where a group is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GroupState {
    /// It takes new members, and cannot finish.
    Open,
    /// It is closed, and has unfinished members.
    Closed,
    /// It is closed, and all its members have finished.
    Finished,
}

impl GroupState {
    /// The name that the view `groups` and the command use.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Closed => "closed",
            Self::Finished => "finished",
        }
    }
}

impl fmt::Display for GroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A group as it was when it was read. Its counts are exact.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupInfo {
    pub(crate) id: GroupId,
    pub(crate) name: Option<String>,
    pub(crate) has_succeeded: bool,
    pub(crate) is_cancelled: bool,
    /// Some member still follows another group.
    pub(crate) has_waiting_members: bool,
    /// It is closed, and all its unfinished members wait for the retry of another group.
    pub(crate) is_stuck: bool,
    pub(crate) unfinished: u64,
    pub(crate) done: u64,
    pub(crate) dead: u64,
    pub(crate) cancelled: u64,
    pub(crate) expired: u64,
    pub(crate) purged: u64,
    pub(crate) followers: u64,
    pub(crate) age: Duration,
    pub(crate) created_at: SystemTime,
    pub(crate) closed_at: Option<SystemTime>,
    pub(crate) finished_at: Option<SystemTime>,
}

impl GroupInfo {
    /// The group's id.
    pub fn id(&self) -> GroupId {
        self.id
    }

    /// Its [name](crate::NewGroup::name), if it was given one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Whether it is open, closed or finished.
    pub fn state(&self) -> GroupState {
        match (self.closed_at, self.finished_at) {
            (_, Some(_)) => GroupState::Finished,
            (Some(_), None) => GroupState::Closed,
            (None, None) => GroupState::Open,
        }
    }

    /// Whether it has finished with every member done, and was not cancelled.
    pub fn has_succeeded(&self) -> bool {
        self.has_succeeded
    }

    /// Whether it has ended without success. Either it has finished, or all its unfinished members wait for an earlier
    /// group that has dead members. [Retrying](crate::Group::retry_dead) dead members can still make it succeed.
    pub fn has_failed(&self) -> bool {
        self.is_stuck || (self.finished_at.is_some() && !self.has_succeeded)
    }

    /// Whether the group as a whole was [cancelled](crate::Group::cancel).
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    /// All its members so far, finished or not.
    pub fn members(&self) -> u64 {
        self.unfinished + self.done + self.failed()
    }

    /// Members that are waiting or running.
    pub fn unfinished(&self) -> u64 {
        self.unfinished
    }

    /// Members that were acked.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// Members that finished in any other way: dead, cancelled, expired or purged.
    pub fn failed(&self) -> u64 {
        self.dead + self.cancelled + self.expired + self.purged
    }

    /// Members that died and have not been retried.
    pub fn dead(&self) -> u64 {
        self.dead
    }

    /// Members that were cancelled.
    pub fn cancelled(&self) -> u64 {
        self.cancelled
    }

    /// Members that [expired](crate::NewTask::expires_in).
    pub fn expired(&self) -> u64 {
        self.expired
    }

    /// Members that were purged while they were unfinished or dead.
    pub fn purged(&self) -> u64 {
        self.purged
    }

    /// Tasks that still wait for the group.
    pub fn followers(&self) -> u64 {
        self.followers
    }

    /// How long ago it was opened, by the database's clock.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// When it was opened.
    pub fn created_at(&self) -> SystemTime {
        self.created_at
    }

    /// When it was closed, if it has been.
    pub fn closed_at(&self) -> Option<SystemTime> {
        self.closed_at
    }

    /// When it finished, if it has.
    pub fn finished_at(&self) -> Option<SystemTime> {
        self.finished_at
    }
}

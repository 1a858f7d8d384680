//! A task's failed attempts, and the reason why it is waiting.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::task::{GroupId, TaskId};

/// An attempt that failed, or whose lease ran out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub(crate) number: u32,
    pub(crate) worker: Option<String>,
    pub(crate) started_at: Option<SystemTime>,
    pub(crate) ended_at: SystemTime,
    pub(crate) error: String,
}

impl Attempt {
    /// Which attempt it was, from 1. The numbers start again when a dead task is retried.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The process that held the task, as `host:pid`.
    pub fn worker(&self) -> Option<&str> {
        self.worker.as_deref()
    }

    /// When the task was claimed, unless that was before the schema's upgrade.
    pub fn started_at(&self) -> Option<SystemTime> {
        self.started_at
    }

    /// When the attempt failed, or its lease ran out.
    pub fn ended_at(&self) -> SystemTime {
        self.ended_at
    }

    /// The time from the claim to the end.
    pub fn duration(&self) -> Option<Duration> {
        Some(self.ended_at.duration_since(self.started_at?).unwrap_or_default())
    }

    /// The error, of up to 16 KiB.
    pub fn error(&self) -> &str {
        &self.error
    }
}

/// Why a ready or scheduled task is not running. `Display` gives a phrase for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitReason {
    /// Its delay has not ended.
    Delay,
    /// It failed, and waits for its next attempt.
    Retry,
    /// It waits for a group to finish.
    Group(GroupId),
    /// It is suspended until a step's sleep ends.
    Sleep,
    /// It is suspended until a promise is resolved or the wait times out. [`Broker::steps`](crate::Broker::steps) names it.
    Promise,
    /// It is suspended until a task or group that it started has ended.
    Child,
    /// It replaces a task that is still running.
    Predecessor,
    /// It is behind this message, which is the first of its key.
    Key(TaskId),
    /// Its queue is paused.
    Paused,
    /// A limit, a hold or its tenant's pause keeps it back. [`Broker::held_back`](crate::Broker::held_back) says which.
    Limit,
    /// Its expiry has passed, so it will be cancelled.
    Expired,
    /// No live [`Worker`](crate::Worker) serves its queue and kind, and nothing has been claimed there for 30 s.
    NoWorker,
    /// It is ready, and its queue has a live worker or had a claim in the last 30 s.
    Backlog,
}

impl WaitReason {
    /// The reason that SQL calls `name`. `waits_for` is the id of the group or the message that it concerns.
    pub(crate) fn from_columns(name: &str, waits_for: Option<i64>) -> Option<Self> {
        let id = waits_for.unwrap_or_default();
        let with_id = [Self::Group(id.into()), Self::Key(id.into())];
        let others = [Self::Delay, Self::Retry, Self::Predecessor, Self::Paused, Self::Limit, Self::Expired];
        let rest = [Self::NoWorker, Self::Backlog, Self::Sleep, Self::Promise, Self::Child];
        with_id.into_iter().chain(others).chain(rest).find(|reason| reason.as_str() == name)
    }

    /// A short name for programs, such as `no_worker`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Delay => "delay",
            Self::Retry => "retry",
            Self::Group(_) => "group",
            Self::Sleep => "sleep",
            Self::Promise => "promise",
            Self::Child => "child",
            Self::Predecessor => "predecessor",
            Self::Key(_) => "key",
            Self::Paused => "paused",
            Self::Limit => "limit",
            Self::Expired => "expired",
            Self::NoWorker => "no_worker",
            Self::Backlog => "backlog",
        }
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delay => f.write_str("its delay has not ended"),
            Self::Retry => f.write_str("it failed, and waits for its next attempt"),
            Self::Group(id) => write!(f, "it waits for group {id} to finish"),
            Self::Sleep => f.write_str("it sleeps at a step"),
            Self::Promise => f.write_str("it waits for a promise"),
            Self::Child => f.write_str("it waits for a task or group that it started"),
            Self::Predecessor => f.write_str("it replaces a task that is still running"),
            Self::Key(id) => write!(f, "it is behind message {id} of the same key"),
            Self::Paused => f.write_str("its queue is paused"),
            Self::Limit => f.write_str("a limit, a hold or its tenant's pause keeps it back"),
            Self::Expired => f.write_str("it has expired, and will be cancelled"),
            Self::NoWorker => f.write_str("no worker is known to serve its queue"),
            Self::Backlog => {
                f.write_str("it waits to be claimed; its queue has a live worker, or had a claim in the last 30 s")
            }
        }
    }
}

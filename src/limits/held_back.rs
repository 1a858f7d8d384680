//! Why ready work does not start.

use std::fmt;
use std::time::Duration;

use crate::broker::{Broker, Kind, Queue};
use crate::error::Result;
use crate::task::TaskId;

/// The kind of rule that holds work back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HoldCause {
    /// Every slot of a concurrency limit is taken.
    Concurrency,
    /// A rate is spent.
    Rate,
    /// Somebody asked for a [hold](Queue::hold).
    Hold,
    /// The tenant is [paused](Queue::pause_tenant).
    Paused,
}

/// The rule that keeps ready work from starting now.
///
/// It displays as a phrase, such as "the tenant's rate limit".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldBack {
    pub(crate) cause: HoldCause,
    pub(crate) per_tenant: bool,
    pub(crate) remaining: Option<Duration>,
}

impl HeldBack {
    /// The kind of rule.
    pub fn cause(&self) -> HoldCause {
        self.cause
    }

    /// Whether the rule is that of one tenant, rather than of the whole queue.
    pub fn is_per_tenant(&self) -> bool {
        self.per_tenant
    }

    /// The time until a hold ends or a rate has its next permit.
    pub fn remaining(&self) -> Option<Duration> {
        self.remaining
    }

    /// A name for programs: `concurrency`, `rate`, `hold`, `tenant_concurrency`, `tenant_rate`, `tenant_hold`
    /// or `tenant_paused`.
    pub fn as_str(&self) -> &'static str {
        match (self.cause, self.per_tenant) {
            (HoldCause::Concurrency, false) => "concurrency",
            (HoldCause::Concurrency, true) => "tenant_concurrency",
            (HoldCause::Rate, false) => "rate",
            (HoldCause::Rate, true) => "tenant_rate",
            (HoldCause::Hold, false) => "hold",
            (HoldCause::Hold, true) => "tenant_hold",
            (HoldCause::Paused, _) => "tenant_paused",
        }
    }
}

impl fmt::Display for HeldBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule = match self.cause {
            HoldCause::Concurrency => "concurrency limit",
            HoldCause::Rate => "rate limit",
            HoldCause::Hold => "hold",
            HoldCause::Paused => "pause",
        };
        write!(f, "the {}'s {rule}", if self.per_tenant { "tenant" } else { "queue" })
    }
}

impl<K: Kind> Queue<K> {
    /// The limit or hold that keeps the queue's ready tasks from starting now, if any does.
    ///
    /// A rule of the whole queue comes first. Otherwise it is the rule of one of the first 100 tenants that
    /// have ready tasks, and other tenants may still be running.
    /// The queue's own pause is not reported here, but by [`info`](Self::info).
    pub fn held_back(&self) -> Result<Option<HeldBack>> {
        self.store().queue_held_back(self.name()).map_err(self.doing("describing"))
    }
}

impl Broker {
    /// The limit, hold or tenant's pause that keeps a task from starting now. It is `None` if there is none,
    /// or if the task is not [ready](crate::State::Ready).
    pub fn held_back(&self, id: TaskId) -> Result<Option<HeldBack>> {
        self.store().task_held_back(id).map_err(|error| error.context(format_args!("describing task {id}")))
    }
}

//! What is known about a schedule.

use std::time::{Duration, SystemTime};

use super::rule::{MissedTicks, RuleText};
use crate::task::TaskId;

/// One schedule, from [`Broker::schedules`](crate::Broker::schedules).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduleInfo {
    pub(crate) name: String,
    pub(crate) stored: bool,
    pub(crate) queue: Option<String>,
    pub(crate) key: Option<String>,
    pub(crate) rule: RuleText,
    pub(crate) missed: MissedTicks,
    pub(crate) skip_while_unfinished: bool,
    pub(crate) paused: bool,
    pub(crate) last_tick: Option<SystemTime>,
    pub(crate) next_tick: Option<SystemTime>,
    pub(crate) last_task: Option<TaskId>,
    pub(crate) skipped: u64,
    pub(crate) last_error: Option<String>,
}

impl ScheduleInfo {
    /// The schedule's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is stored in the database, as opposed to declared in code.
    pub fn is_stored(&self) -> bool {
        self.stored
    }

    /// The queue of its tasks. For a schedule declared in code, it is known from the first tick on.
    pub fn queue(&self) -> Option<&str> {
        self.queue.as_deref()
    }

    /// The key of its messages, if it is stored and its queue is keyed.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Its cron expression, if it has one.
    pub fn cron(&self) -> Option<&str> {
        self.rule.cron.as_deref()
    }

    /// The time zone of its cron expression.
    pub fn time_zone(&self) -> Option<&str> {
        self.rule.zone.as_deref()
    }

    /// Its interval, if it has one. An upgraded schedule may show no rule until it is declared again.
    pub fn interval(&self) -> Option<Duration> {
        self.rule.every
    }

    /// What it does about missed ticks.
    pub fn missed_ticks(&self) -> MissedTicks {
        self.missed
    }

    /// Whether it leaves out a tick while its last task is unfinished.
    pub fn skips_while_unfinished(&self) -> bool {
        self.skip_while_unfinished
    }

    /// Whether it is paused.
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// The last tick that enqueued a task.
    pub fn last_tick(&self) -> Option<SystemTime> {
        self.last_tick
    }

    /// The next tick, unless it is paused or has ended. A past time means that nothing is ticking it.
    pub fn next_tick(&self) -> Option<SystemTime> {
        self.next_tick
    }

    /// The task that it enqueued last.
    pub fn last_task(&self) -> Option<TaskId> {
        self.last_task
    }

    /// How many ticks it has left out because its last task was unfinished.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// Why the tick that a stored schedule owes could not be enqueued. It is tried again every second.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }
}

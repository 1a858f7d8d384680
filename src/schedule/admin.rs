//! The broker's calls that store, list and control schedules.

use super::info::ScheduleInfo;
use super::rule::Schedule;
use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::broker::Broker;
use crate::error::Result;
use crate::task::{Enqueued, Envelope};

impl Broker {
    /// Stores a schedule that enqueues `task` at each tick, or replaces the stored one of that name.
    ///
    /// Any process that consumes the task's queue ticks it, and each tick is enqueued once. A changed rule
    /// starts with its next tick. An unchanged one keeps the ticks that it owes, so a program may call
    /// this at every start. A paused schedule stays paused.
    ///
    /// Each task gets the headers `pgwake-schedule`, with the name, and `pgwake-tick`, with the tick's time in RFC
    /// 3339. They count towards its limit of headers.
    ///
    /// # Errors
    ///
    /// A bad name, interval or task, a task with a group or a fixed time such as [`run_at`](crate::NewTask::run_at),
    /// a rule with no ticks left, a time zone that the server lacks, or a name that is declared in code.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # let broker = pgwake::Broker::connect("")?;
    /// let hourly = pgwake::Schedule::every(Duration::from_secs(3600));
    /// broker.set_schedule("usage report", hourly, broker.queue("reports")?.envelope("usage"))?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn set_schedule(&self, name: &str, schedule: Schedule, task: Envelope) -> Result<ScheduleInfo> {
        with_name("storing", name, || {
            schedule.check()?;
            self.store().set_schedule(name, schedule, task)
        })
    }

    /// Every schedule, stored or declared in code, by name.
    pub fn schedules(&self) -> Result<Vec<ScheduleInfo>> {
        self.store().schedules().map_err(|error| error.context("listing schedules"))
    }

    /// Stops a schedule of either kind from ticking, in every process. Returns `false` if it is unknown.
    pub fn pause_schedule(&self, name: &str) -> Result<bool> {
        with_name("pausing", name, || self.store().set_schedule_paused(name, true))
    }

    /// Ends a pause. The ticks that fell in it are not made up. Returns `false` if the schedule is unknown.
    pub fn resume_schedule(&self, name: &str) -> Result<bool> {
        with_name("resuming", name, || self.store().set_schedule_paused(name, false))
    }

    /// Enqueues a stored schedule's task now, even if it is paused. Returns `None` if it is unknown.
    ///
    /// Its ticks stay as they are. If it [skips while unfinished](Schedule::skip_while_unfinished) and
    /// its last task is unfinished, that task is returned and nothing [is new](Enqueued::is_new).
    ///
    /// # Errors
    ///
    /// A schedule that is declared in code, since only that code can make its task.
    pub fn run_schedule(&self, name: &str) -> Result<Option<Enqueued>> {
        with_name("running", name, || self.store().run_schedule(name))
    }

    /// Removes a schedule, and leaves the tasks that it has enqueued. Returns `false` if it is unknown.
    ///
    /// One that a running process still declares comes back.
    pub fn remove_schedule(&self, name: &str) -> Result<bool> {
        with_name("removing", name, || self.store().remove_schedule(name))
    }
}

/// Checks the name, and says in any error what was being done.
pub(super) fn with_name<T>(doing: &str, name: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    check_name("the schedule's name", name, MAX_NAME_BYTES)?;
    call().map_err(|error| error.context(format_args!("{doing} schedule {name:?}")))
}

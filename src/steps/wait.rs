//! Steps that suspend their task until a time or a promise.

use std::time::Duration;

use super::call::Call;
use super::info::StepKind;
use super::promise::check_promise_name;
use crate::error::{Error, Result};
use crate::lease::Task;

impl Task {
    /// Sleeps for `time` without holding a thread, a lease or a limit's slot, and without spending an attempt.
    ///
    /// Only the first call fixes the end. A [detached](Self::detached) task does not sleep.
    ///
    /// # Errors
    ///
    /// [`Suspended`](crate::ErrorKind::Suspended) until the time has passed: return it with `?`. The handler then runs
    /// again from the top. From then on the task is suspended however this attempt is settled, so it cannot be acked.
    /// The other errors are those of [`step_bytes`](Self::step_bytes).
    pub fn step_sleep(&self, name: &str, time: Duration) -> Result<()> {
        self.call_step(name, StepKind::Sleep, |call, finished| match finished {
            Some(_) => Ok(()),
            None => self.await_step(call, StepKind::Sleep, None, time).map(drop),
        })
    }

    /// Waits until `promise` is [resolved](crate::Broker::resolve), and returns its value, or `None` after `timeout`. With
    /// the `json` feature, `step_wait` also parses the value.
    ///
    /// It suspends the task as [`step_sleep`](Self::step_sleep) does. Only the first call fixes the promise and the
    /// deadline, and a wait that has timed out stays so.
    ///
    /// # Errors
    ///
    /// As for `step_sleep`, or a bad name of a promise.
    pub fn step_wait_bytes(&self, name: &str, promise: impl AsRef<str>, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.call_step(name, StepKind::Wait, |call, finished| match finished {
            Some(step) => Ok(step.value),
            None => {
                check_promise_name(promise.as_ref())?;
                self.await_step(call, StepKind::Wait, Some(promise.as_ref().into()), timeout)
            }
        })
    }

    /// Returns the step's value if its wait is over, and otherwise suspends the claim.
    pub(super) fn await_step(
        &self,
        call: Call,
        kind: StepKind,
        promise: Option<String>,
        time: Duration,
    ) -> Result<Option<Vec<u8>>> {
        let Some(queue) = &self.queue else {
            return Ok(promise.and_then(|name| self.journal.lock().promises.get(&name).cloned()));
        };
        let awaited = queue.store().await_step(call, kind, promise, time)?;
        let mut entries = self.journal.lock();
        entries.has_advanced |= awaited.has_advanced;
        entries.bytes += awaited.value.as_ref().map_or(0, Vec::len);
        if awaited.is_finished {
            return Ok(awaited.value);
        }
        entries.is_suspended = true;
        // Only upkeep delivers a promise that commits while the task is suspending, so its next round should come soon.
        queue.context().maintenance().note_activity();
        Err(Error::suspended())
    }
}

//! Changing when a waiting task runs.

use std::time::{Duration, SystemTime};

use crate::bounds::check_time;
use crate::error::{Error, Result};

/// A new due time, a new priority or both, for [`Broker::reschedule`](crate::Broker::reschedule).
///
/// # Example
///
/// ```no_run
/// # use pgwake::Reschedule;
/// # let (broker, id) = (pgwake::Broker::connect("")?, pgwake::TaskId::from(1));
/// broker.reschedule(id, Reschedule::now().priority(10))?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Reschedule {
    pub(crate) delay: Option<Duration>,
    pub(crate) run_at: Option<SystemTime>,
    pub(crate) priority: Option<i16>,
}

impl Reschedule {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the task due now.
    pub fn now() -> Self {
        Self::new().delay(Duration::ZERO)
    }

    /// Makes the task due this long from now, by the database's clock. Replaces `run_at`.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay: Some(delay), run_at: None, ..self }
    }

    /// Makes the task due at this time, by the database's clock; a past time means now. Replaces `delay`.
    pub fn run_at(self, time: impl Into<SystemTime>) -> Self {
        Self { run_at: Some(time.into().max(SystemTime::UNIX_EPOCH)), delay: None, ..self }
    }

    /// Gives the task this priority.
    pub fn priority(self, priority: i16) -> Self {
        Self { priority: Some(priority), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if *self == Self::new() {
            return Err(Error::invalid("give a delay, a time or a priority"));
        }
        self.run_at.map_or(Ok(()), |time| check_time("run_at", time))
    }
}

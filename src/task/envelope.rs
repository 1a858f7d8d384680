//! A task that is addressed to a queue, and what its enqueue reports.

use std::time::{Duration, SystemTime};

use super::id::TaskId;
use super::message::DEFAULT_MAX_ATTEMPTS;
use super::outgoing::{Envelope, OnDuplicate};
use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::error::{Error, Result};

impl Envelope {
    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// The key, if the queue is keyed.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The task's payload.
    pub fn payload(&self) -> &[u8] {
        &self.task.payload.0
    }

    /// The task's [job name](crate::NewTask::job_name).
    pub fn job_name(&self) -> Option<&str> {
        self.task.options().job.as_deref()
    }

    /// The value of one [header](crate::NewTask::header).
    pub fn header(&self, name: &str) -> Option<&str> {
        self.task.options().headers.get(name)
    }

    /// The headers' names and values, ordered by name.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.task.options().headers.iter()
    }

    /// The task's [tenant](crate::NewTask::tenant).
    pub fn tenant(&self) -> Option<&str> {
        self.task.options().tenant.as_deref()
    }

    /// The task's [delay](crate::NewTask::delay), if it was given one.
    pub fn delay(&self) -> Option<Duration> {
        self.task.delay
    }

    /// The task's [due time](crate::NewTask::run_at), if it was given one.
    pub fn run_at(&self) -> Option<SystemTime> {
        self.task.run_at
    }

    /// The task's priority.
    pub fn priority(&self) -> i16 {
        self.task.priority.unwrap_or(0)
    }

    /// How often the task may be claimed.
    pub fn max_attempts(&self) -> u32 {
        self.task.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS)
    }

    /// The task's [dedup key](crate::NewTask::dedup_key).
    pub fn dedup_key(&self) -> Option<&str> {
        self.task.dedup_key.as_deref()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.key.is_some() && self.task.options().on_duplicate == OnDuplicate::Replace {
            return Err(Error::invalid("on_duplicate Replace cannot be used in a keyed queue"));
        }
        if let Some(own) = self.task.options().only_queue.filter(|&own| own != self.queue()) {
            let job = self.job_name().unwrap_or_default();
            return Err(Error::invalid(format!("job {job:?} belongs in queue {own:?}, not in {:?}", self.queue())));
        }
        self.key().map_or(Ok(()), |key| check_name("key", key, MAX_NAME_BYTES))?;
        self.task.check()?;
        self.check_on_dead()
    }

    /// About how much of a statement it fills.
    pub(crate) fn bytes(&self) -> usize {
        let names = [Some(self.queue()), self.key(), self.dedup_key(), self.job_name(), self.tenant()];
        self.payload().len()
            + names.into_iter().flatten().map(str::len).sum::<usize>()
            + self.task.options().headers.bytes()
            + self.on_dead().map_or(0, |next| 2 * next.bytes())
    }
}

/// What an enqueue did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Enqueued {
    pub(crate) id: TaskId,
    pub(crate) duplicate: Option<OnDuplicate>,
}

impl Enqueued {
    /// The new task's id, or that of the task which has the dedup key.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// `false` if the dedup key was taken, so that the task was dropped or replaced another.
    pub fn is_new(&self) -> bool {
        self.duplicate.is_none()
    }

    /// Whether a task that was already waiting took this one's payload and options.
    pub fn has_replaced(&self) -> bool {
        self.duplicate == Some(OnDuplicate::Replace)
    }
}

//! A task or keyed message as a claim delivers it.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::Payload;
use super::headers::Headers;
use super::id::{GroupId, TaskId};

/// The database applies this default; it is repeated here for tasks that have not been there.
pub(super) const DEFAULT_MAX_ATTEMPTS: u32 = 10;

/// One message of a [`Batch`](crate::Batch).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(crate) id: TaskId,
    pub(crate) attempt: u32,
    pub(crate) max_attempts: u32,
    pub(crate) created_at: SystemTime,
    pub(crate) payload: Payload,
    /// A message that has none of them stays small, and a worker keeps them for its reports without a copy.
    pub(crate) details: Option<Arc<Details>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Details {
    pub job: Option<String>,
    pub headers: Headers,
    pub tenant: Option<String>,
    /// The expiry on the local clock. It is counted from when the claim was sent, so it is never late.
    pub expires_at: Option<Instant>,
    pub group: Option<GroupId>,
    pub after_group: Option<GroupId>,
    pub progress: Option<Progress>,
    pub dead_task: Option<TaskId>,
    pub dead_error: Option<String>,
    /// Whether earlier attempts stored steps.
    pub has_steps: bool,
    /// The id that was drawn for the enqueue which replaced the payload, if one did.
    pub origin: Option<i64>,
}

impl Details {
    /// The details as a message holds them: `None` if they are all empty.
    pub fn boxed(self) -> Option<Arc<Self>> {
        (self != Self::default()).then(|| Arc::new(self))
    }
}

impl Message {
    /// A message that has no option set and was enqueued just now.
    pub(crate) fn new(id: TaskId, attempt: u32, payload: Payload) -> Self {
        Self { id, attempt, max_attempts: DEFAULT_MAX_ATTEMPTS, created_at: SystemTime::now(), payload, details: None }
    }

    /// The id that its enqueue returned.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The number of its last attempt.
    pub fn max_attempts(&self) -> u32 {
        self.max_attempts
    }

    /// When it was enqueued, by the database's clock.
    pub fn created_at(&self) -> SystemTime {
        self.created_at
    }

    /// The bytes that were enqueued.
    pub fn payload(&self) -> &[u8] {
        &self.payload.0
    }

    /// Its [job name](crate::NewTask::job_name).
    pub fn job_name(&self) -> Option<&str> {
        self.details.as_ref()?.job.as_deref()
    }

    /// The value of one [header](crate::NewTask::header).
    pub fn header(&self, name: &str) -> Option<&str> {
        self.details.as_ref()?.headers.get(name)
    }

    /// The headers' names and values, ordered by name.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.details.iter().flat_map(|details| details.headers.iter())
    }

    /// Its [tenant](crate::NewTask::tenant).
    pub fn tenant(&self) -> Option<&str> {
        self.details.as_ref()?.tenant.as_deref()
    }

    /// The group that it is a member of.
    pub fn group(&self) -> Option<GroupId> {
        self.details.as_ref()?.group
    }

    /// The group that it waited for.
    pub fn after_group(&self) -> Option<GroupId> {
        self.details.as_ref()?.after_group
    }

    /// The task whose [death](crate::NewTask::on_dead) enqueued it.
    pub fn dead_task(&self) -> Option<TaskId> {
        self.details.as_ref()?.dead_task
    }

    /// The error of which that task died.
    pub fn dead_error(&self) -> Option<&str> {
        self.details.as_ref()?.dead_error.as_deref()
    }

    /// The progress that an earlier attempt last [reported](crate::Claim::report_progress).
    pub fn last_progress(&self) -> Option<&Progress> {
        self.details.as_ref()?.progress.as_ref()
    }
}

/// How far a handler has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Progress {
    pub(crate) count: u64,
    pub(crate) note: String,
}

impl Progress {
    /// Reads the stored columns. A count of NULL means that nothing was reported.
    pub(crate) fn from_columns(count: Option<i64>, note: Option<String>) -> Option<Self> {
        Some(Self { count: count?.unsigned_abs(), note: note.unwrap_or_default() })
    }

    /// The handler's count, such as the rows that it has imported.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The handler's note, which may be empty.
    pub fn note(&self) -> &str {
        &self.note
    }
}

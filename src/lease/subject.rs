//! The task that an event or a log line is about.

use std::fmt;
use std::sync::Arc;

use super::claim::Claim;
use crate::broker::Kind;
use crate::task::{Details, TaskId};

/// What a worker remembers of a task for its reports, after the handler has consumed the claim.
#[derive(Clone)]
pub(crate) struct Subject {
    pub id: TaskId,
    pub attempt: u32,
    pub details: Option<Arc<Details>>,
}

impl Subject {
    /// The task, or the message of a batch, that has this `id`.
    pub fn of<K: Kind>(claim: &Claim<K>, id: TaskId) -> Self {
        let message = claim.all_messages().iter().find(|message| message.id == id);
        Self { id, attempt: claim.attempt(), details: message.and_then(|message| message.details.clone()) }
    }

    pub fn job_name(&self) -> Option<&str> {
        self.details.as_ref()?.job.as_deref()
    }

    pub fn tenant(&self) -> Option<&str> {
        self.details.as_ref()?.tenant.as_deref()
    }

    /// Displays as `task 17 of queue "emails" (job "welcome", tenant "acme", attempt 2)`.
    pub fn in_queue<'a>(&'a self, queue: &'a str) -> impl fmt::Display {
        InQueue(self, queue)
    }
}

struct InQueue<'a>(&'a Subject, &'a str);

impl fmt::Display for InQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(subject, queue) = self;
        write!(f, "task {} of queue {queue:?} (", subject.id)?;
        subject.job_name().map_or(Ok(()), |job| write!(f, "job {job:?}, "))?;
        subject.tenant().map_or(Ok(()), |tenant| write!(f, "tenant {tenant:?}, "))?;
        write!(f, "attempt {})", subject.attempt)
    }
}

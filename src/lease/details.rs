//! What a claim says of its task beyond the payload. For a batch, it is that of the first message.

use std::time::SystemTime;

use super::claim::Claim;
use crate::broker::Kind;
use crate::task::{GroupId, Message, Progress, TaskId};

impl<K: Kind> Claim<K> {
    fn first(&self) -> Option<&Message> {
        self.messages.first()
    }

    /// The number of the task's last attempt.
    pub fn max_attempts(&self) -> u32 {
        self.first().map_or(1, Message::max_attempts)
    }

    /// When the task was enqueued, by the database's clock.
    pub fn created_at(&self) -> SystemTime {
        self.first().map_or(SystemTime::UNIX_EPOCH, Message::created_at)
    }

    /// The task's [job name](crate::NewTask::job_name). For a batch, this and the other details are those of
    /// its first message.
    pub fn job_name(&self) -> Option<&str> {
        self.first()?.job_name()
    }

    /// The value of one [header](crate::NewTask::header).
    pub fn header(&self, name: &str) -> Option<&str> {
        self.first()?.header(name)
    }

    /// The headers' names and values, ordered by name.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.first().into_iter().flat_map(Message::headers)
    }

    /// The task's [tenant](crate::NewTask::tenant).
    pub fn tenant(&self) -> Option<&str> {
        self.first()?.tenant()
    }

    /// The group that the task is a member of.
    pub fn group(&self) -> Option<GroupId> {
        self.first()?.group()
    }

    /// The group that the task waited for.
    pub fn after_group(&self) -> Option<GroupId> {
        self.first()?.after_group()
    }

    /// The task whose [death](crate::NewTask::on_dead) enqueued this one. [`Broker::task`](crate::Broker::task) reads
    /// it for as long as it is stored.
    pub fn dead_task(&self) -> Option<TaskId> {
        self.first()?.dead_task()
    }

    /// The error of which [that task](Self::dead_task) died.
    pub fn dead_error(&self) -> Option<&str> {
        self.first()?.dead_error()
    }

    /// The progress that an earlier attempt last reported, from which this one can resume.
    pub fn last_progress(&self) -> Option<&Progress> {
        self.first()?.last_progress()
    }

    /// Reports how far the handler has come, for operators and for the task's next attempt.
    ///
    /// It does no I/O, so call it as often as you like. The latest report is stored once a second, and
    /// when the attempt fails or is released; a crash can lose the last second's. A note is cut at 16 KiB.
    pub fn report_progress(&self, count: u64, note: impl Into<String>) {
        if let Some(queue) = &self.queue {
            queue.store().progress().report(self.lease.receipt, count, note.into());
        }
    }
}

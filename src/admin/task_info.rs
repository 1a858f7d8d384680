//! What the database reports about one task.

use std::time::SystemTime;

use super::attempt::{Attempt, WaitReason};
use crate::task::{GroupId, Headers, Payload, Progress, State, TaskId};

/// A stored task or keyed message, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskInfo {
    pub(crate) id: TaskId,
    pub(crate) queue: String,
    pub(crate) key: Option<String>,
    pub(crate) state: State,
    pub(crate) attempt: u32,
    pub(crate) max_attempts: u32,
    pub(crate) priority: i16,
    pub(crate) payload: Payload,
    pub(crate) payload_size: usize,
    pub(crate) last_error: Option<String>,
    pub(crate) result: Option<Payload>,
    pub(crate) created_at: SystemTime,
    pub(crate) due_at: Option<SystemTime>,
    pub(crate) finished_at: Option<SystemTime>,
    pub(crate) job: Option<String>,
    pub(crate) headers: Headers,
    pub(crate) tenant: Option<String>,
    pub(crate) dedup_key: Option<String>,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) group: Option<GroupId>,
    pub(crate) after_group: Option<GroupId>,
    pub(crate) worker: Option<String>,
    pub(crate) started_at: Option<SystemTime>,
    pub(crate) lease_until: Option<SystemTime>,
    pub(crate) progress: Option<Progress>,
    pub(crate) wait_reason: Option<WaitReason>,
    pub(crate) attempts: Vec<Attempt>,
}

impl TaskInfo {
    /// The task's id.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Its queue's name.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Its key, if it is a keyed message.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Where it is in its life.
    pub fn state(&self) -> State {
        self.state
    }

    /// The attempts that it has spent, the running one included.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The attempts that it may spend.
    pub fn max_attempts(&self) -> u32 {
        self.max_attempts
    }

    /// Its priority.
    pub fn priority(&self) -> i16 {
        self.priority
    }

    /// Its payload. In a [listing](crate::Queue::list), only the first 4 KiB.
    pub fn payload(&self) -> &[u8] {
        &self.payload.0
    }

    /// The size of the whole payload, in bytes.
    pub fn payload_size(&self) -> usize {
        self.payload_size
    }

    /// Why it last failed.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// The result that it was acked with. In a listing, only the first 4 KiB.
    pub fn result(&self) -> Option<&[u8]> {
        self.result.as_ref().map(|result| &*result.0)
    }

    /// When it was enqueued.
    pub fn created_at(&self) -> SystemTime {
        self.created_at
    }

    /// When it became due or will, if it is unfinished.
    pub fn due_at(&self) -> Option<SystemTime> {
        self.due_at
    }

    /// When it finished, if it has.
    pub fn finished_at(&self) -> Option<SystemTime> {
        self.finished_at
    }

    /// Its job name.
    pub fn job_name(&self) -> Option<&str> {
        self.job.as_deref()
    }

    /// Its headers' names and values, ordered by name.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter()
    }

    /// Its tenant.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// Its dedup key.
    pub fn dedup_key(&self) -> Option<&str> {
        self.dedup_key.as_deref()
    }

    /// When it is cancelled unless it has started.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
    }

    /// The group that it is a member of.
    pub fn group(&self) -> Option<GroupId> {
        self.group
    }

    /// The group that it waits for, or waited for.
    pub fn after_group(&self) -> Option<GroupId> {
        self.after_group
    }

    /// The process that holds it, as `host:pid`, if it is running.
    pub fn worker(&self) -> Option<&str> {
        self.worker.as_deref()
    }

    /// When it was claimed, if it is running.
    pub fn started_at(&self) -> Option<SystemTime> {
        self.started_at
    }

    /// When its lease ends unless it is renewed, if it is running.
    pub fn lease_until(&self) -> Option<SystemTime> {
        self.lease_until
    }

    /// What its handler last reported.
    pub fn progress(&self) -> Option<&Progress> {
        self.progress.as_ref()
    }

    /// Why it is not running, if it is ready or scheduled.
    pub fn wait_reason(&self) -> Option<WaitReason> {
        self.wait_reason
    }

    /// Its first failed attempt and the latest 19, oldest first. In a listing, this is empty.
    pub fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }
}

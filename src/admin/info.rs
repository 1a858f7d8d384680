//! What the database reports about tasks, queues and itself.

use std::time::{Duration, SystemTime};

use super::attempt::{Attempt, WaitReason};
use crate::task::{GroupId, Headers, Payload, Progress, State, TaskId};

/// A queue's load, over all processes and SQL producers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub(crate) backlog: u64,
    pub(crate) backlog_age: Duration,
    pub(crate) add_rate: f64,
    pub(crate) dispatch_rate: f64,
}

impl Stats {
    /// Tasks or messages that are ready. Exact up to 10,000, and an estimate beyond.
    ///
    /// Messages that are behind a retry of their key are left out, because no worker could take them.
    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    /// How long the oldest of them has been ready; zero if there is none.
    pub fn backlog_age(&self) -> Duration {
        self.backlog_age
    }

    /// Tasks that became ready per second, over the last 30 s. An estimate.
    ///
    /// A delayed task counts when it comes due, and so does each retry.
    pub fn add_rate(&self) -> f64 {
        self.add_rate
    }

    /// Tasks claimed per second, over the last 30 s. An estimate.
    pub fn dispatch_rate(&self) -> f64 {
        self.dispatch_rate
    }
}

/// Everything about one queue name, plain tasks and keyed messages together.
///
/// The counts of long queues are [estimates](Self::is_exact).
#[derive(Clone, Debug, PartialEq)]
pub struct QueueInfo {
    pub(crate) name: String,
    pub(crate) stats: Stats,
    pub(crate) running: u64,
    pub(crate) scheduled: u64,
    pub(crate) dead: u64,
    pub(crate) paused: bool,
    pub(crate) is_exact: bool,
}

impl QueueInfo {
    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its backlog and rates.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Tasks held under a lease.
    pub fn running(&self) -> u64 {
        self.running
    }

    /// Tasks waiting for a delay, a retry or a group, and messages behind a retry of their key.
    pub fn scheduled(&self) -> u64 {
        self.scheduled
    }

    /// Dead tasks.
    pub fn dead(&self) -> u64 {
        self.dead
    }

    /// Whether the queue is paused.
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Whether every task was counted. If not, the larger counts come from a sample.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }
}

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

    /// The process that holds it, as `host:pid`, if it is running. Release 0.1.0 does not give its name.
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

/// How a task ended, as [`Broker::wait`](crate::Broker::wait) reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It was acked, with this result; empty if it had none.
    Done(Vec<u8>),
    /// It is dead, with this last error.
    Dead(String),
    /// It was cancelled.
    Cancelled,
    /// No such task is stored: the id is wrong, or the outcome has expired or was not kept.
    Unknown,
}

/// What [`Broker::health`](crate::Broker::health) found.
#[derive(Clone, Debug)]
pub struct Health {
    pub(crate) server_version: String,
    pub(crate) encrypted: bool,
    pub(crate) local: bool,
    pub(crate) round_trip: Duration,
    pub(crate) schema: crate::Result<()>,
}

impl Health {
    /// The server's version, as it reports it.
    pub fn server_version(&self) -> &str {
        &self.server_version
    }

    /// Whether the connection uses TLS.
    ///
    /// With a [connector](crate::BrokerBuilder::connector), this is what the server says of its end.
    pub fn is_encrypted(&self) -> bool {
        self.encrypted
    }

    /// Whether the connection is a Unix socket or goes to a loopback address.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// The time that one trivial statement took.
    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    /// Why this library cannot use the schema, with the cure; `None` if it can.
    pub fn schema_problem(&self) -> Option<&crate::Error> {
        self.schema.as_ref().err()
    }
}

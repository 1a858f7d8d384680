//! What the database reports about tasks, queues and itself.

use std::time::{Duration, SystemTime};

use crate::task::{Payload, State, TaskId};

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
/// Counts are exact up to 10,000, and estimates beyond.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueInfo {
    pub(crate) name: String,
    pub(crate) stats: Stats,
    pub(crate) running: u64,
    pub(crate) scheduled: u64,
    pub(crate) dead: u64,
    pub(crate) paused: bool,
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

    /// Tasks waiting for a delay or a retry.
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

    /// When it became due or will, if it is unfinished. Unspecified while it is running.
    pub fn due_at(&self) -> Option<SystemTime> {
        self.due_at
    }

    /// When it finished, if it has.
    pub fn finished_at(&self) -> Option<SystemTime> {
        self.finished_at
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

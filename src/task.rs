//! Tasks on their way in, and the names of what becomes of them.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::bounds::{MAX_NAME_BYTES, check_name, check_size, check_span};
use crate::error::{Error, Result};

/// Names a task or a keyed message. Ids are unique within a schema and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(i64);

impl TaskId {
    /// The id as SQL has it.
    pub const fn get(self) -> i64 {
        self.0
    }
}

impl From<i64> for TaskId {
    fn from(id: i64) -> Self {
        Self(id)
    }
}

impl From<TaskId> for i64 {
    fn from(id: TaskId) -> Self {
        id.0
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for TaskId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse().map(Self).map_err(|_| Error::invalid(format!("{text:?} is not a task id")))
    }
}

/// Users' bytes. `Debug` shows only their number, since they may be large or private.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Payload(pub Vec<u8>);

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

/// A payload and its options, ready to be enqueued. Strings and bytes convert into one.
///
/// Options are checked when the task is enqueued. Durations beyond 100 years count as 100 years.
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use pgwake::NewTask;
///
/// let reminder = NewTask::new("user 17").delay(Duration::from_secs(3600)).dedup_key("remind-17");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct NewTask {
    pub(crate) payload: Payload,
    pub(crate) delay: Option<Duration>,
    pub(crate) run_at: Option<SystemTime>,
    pub(crate) priority: Option<i16>,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) dedup_key: Option<String>,
    pub(crate) dedup_window: Option<Duration>,
    pub(crate) keep: Option<Duration>,
    pub(crate) silent: bool,
}

impl NewTask {
    /// A task with this payload, of at most [`MAX_PAYLOAD_BYTES`](crate::MAX_PAYLOAD_BYTES).
    pub fn new(payload: impl AsRef<[u8]>) -> Self {
        payload.as_ref().to_vec().into()
    }

    /// Makes the task due this long after it is enqueued, by the database's clock. Replaces `run_at`.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay: Some(delay), run_at: None, ..self }
    }

    /// Makes the task due at this time, by the database's clock; a past time means now. Replaces `delay`.
    pub fn run_at(self, time: impl Into<SystemTime>) -> Self {
        Self { run_at: Some(time.into().max(SystemTime::UNIX_EPOCH)), delay: None, ..self }
    }

    /// Higher runs first. The default is 0.
    ///
    /// Use a few levels rather than a timestamp: a poll may step through every priority that has tasks.
    /// In a keyed queue it ranks the key among other keys, and never reorders the key's messages.
    pub fn priority(self, priority: i16) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// How often the task may be claimed before it is dead. At least 1; the default is 10.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }

    /// Skips this task if an unfinished one in the same queue has the same dedup key.
    pub fn dedup_key(self, key: impl Into<String>) -> Self {
        Self { dedup_key: Some(key.into()), ..self }
    }

    /// Keeps the dedup key taken for at least this long after the enqueue, even if the task finishes sooner.
    pub fn dedup_window(self, window: Duration) -> Self {
        Self { dedup_window: Some(window), ..self }
    }

    /// Keeps the outcome for this long after the task finishes, for [`Broker::wait`](crate::Broker::wait).
    pub fn keep(self, time: Duration) -> Self {
        Self { keep: Some(time), ..self }
    }

    /// Whether the commit wakes sleeping consumers. The default is `true`.
    ///
    /// A transaction that will be prepared cannot notify. Without a notification, the task waits for
    /// the next wake-up or the [safety poll](crate::BrokerBuilder::safety_poll).
    pub fn notify(self, notify: bool) -> Self {
        Self { silent: !notify, ..self }
    }

    fn check(&self) -> Result<()> {
        /// 9999-12-30, the last day that every time zone can write with four digits.
        const LATEST: Duration = Duration::from_secs(253_402_128_000);

        check_size("payload", &self.payload.0)?;
        self.keep.map_or(Ok(()), |keep| check_span("keep", keep))?;
        if let Some(attempts) = self.max_attempts.filter(|&attempts| attempts == 0) {
            return Err(Error::invalid(format!("max_attempts must be at least 1, not {attempts}")));
        }
        if self.run_at.is_some_and(|time| time > SystemTime::UNIX_EPOCH + LATEST) {
            return Err(Error::invalid("run_at must be before the year 10000"));
        }
        match (&self.dedup_key, self.dedup_window) {
            (Some(key), _) => check_name("dedup_key", key, MAX_NAME_BYTES),
            (None, Some(_)) => Err(Error::invalid("dedup_window needs a dedup_key")),
            (None, None) => Ok(()),
        }
    }
}

impl From<Vec<u8>> for NewTask {
    fn from(payload: Vec<u8>) -> Self {
        Self { payload: Payload(payload), ..Self::default() }
    }
}

impl From<String> for NewTask {
    fn from(payload: String) -> Self {
        payload.into_bytes().into()
    }
}

impl<const N: usize> From<[u8; N]> for NewTask {
    fn from(payload: [u8; N]) -> Self {
        Self::new(payload)
    }
}

impl From<Cow<'_, str>> for NewTask {
    fn from(payload: Cow<'_, str>) -> Self {
        payload.into_owned().into()
    }
}

impl<T: AsRef<[u8]> + ?Sized> From<&T> for NewTask {
    fn from(payload: &T) -> Self {
        Self::new(payload)
    }
}

/// A task addressed to a queue: a follow-up, or the tick of a schedule.
///
/// Made by [`Queue::envelope`](crate::Queue::envelope) on either kind of queue. Only that queue's broker takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Envelope {
    /// Its address tells the broker: two databases may have schemas of one name.
    pub(crate) schema: Arc<str>,
    pub(crate) queue: Arc<str>,
    pub(crate) key: Option<String>,
    pub(crate) task: NewTask,
}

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

    pub(crate) fn check(&self) -> Result<()> {
        self.key().map_or(Ok(()), |key| check_name("key", key, MAX_NAME_BYTES))?;
        self.task.check()
    }

    /// About how much of a statement it fills.
    pub(crate) fn bytes(&self) -> usize {
        let names = [Some(self.queue()), self.key(), self.task.dedup_key.as_deref()];
        self.payload().len() + names.into_iter().flatten().map(str::len).sum::<usize>()
    }
}

/// One message of a [`Batch`](crate::Batch).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(crate) id: TaskId,
    pub(crate) attempt: u32,
    pub(crate) payload: Payload,
}

impl Message {
    /// The id that its enqueue returned.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The bytes that were enqueued.
    pub fn payload(&self) -> &[u8] {
        &self.payload.0
    }
}

/// What an enqueue did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Enqueued {
    pub(crate) id: TaskId,
    pub(crate) is_new: bool,
}

impl Enqueued {
    /// The new task's id, or that of the task which has the dedup key.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// `false` if the dedup key was taken, and nothing was added.
    pub fn is_new(&self) -> bool {
        self.is_new
    }
}

/// What follows from a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failed {
    /// The task will be tried again.
    Retry,
    /// The task is dead, and stays with its error until it is retried or purged.
    Dead,
}

/// Where a task is in its life. It parses from, and displays as, its name in the `tasks` view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Waiting for its delay or its retry.
    Scheduled,
    /// Due, and held by nobody.
    Ready,
    /// Held under a lease.
    Running,
    /// Out of attempts, or failed for good.
    Dead,
    /// Cancelled. It stays visible as long as its outcome is kept, or else for an hour.
    Cancelled,
    /// Acked, and its outcome is kept.
    Done,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] = &[Self::Running, Self::Ready, Self::Scheduled, Self::Dead, Self::Cancelled, Self::Done];

    /// The state's name in the `tasks` view.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Ready => "ready",
            Self::Running => "running",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
            Self::Done => "done",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|state| state.as_str().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|state| state.as_str()).collect();
            Error::invalid(format!("{text:?} is not a state; the states are {}", names.join(", ")))
        })
    }
}

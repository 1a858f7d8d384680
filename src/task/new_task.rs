//! A task that has not been enqueued yet, and its basic options.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use super::Payload;
use super::outgoing::NewTask;
use crate::bounds::{MAX_NAME_BYTES, check_name, check_size, check_span, check_time};
use crate::error::{Error, Result};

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

    /// Skips this task if an unfinished one has the same queue, tenant, job name and dedup key, or else
    /// [replaces](Self::on_duplicate) that one.
    pub fn dedup_key(self, key: impl Into<String>) -> Self {
        Self { dedup_key: Some(key.into()), ..self }
    }

    /// Keeps the dedup key taken for at least this long after the enqueue, even if the task finishes sooner.
    /// Cancelling the task frees the key at once.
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

    pub(super) fn check(&self) -> Result<()> {
        check_size("payload", &self.payload.0)?;
        self.keep.map_or(Ok(()), |keep| check_span("keep", keep))?;
        if let Some(attempts) = self.max_attempts.filter(|&attempts| attempts == 0) {
            return Err(Error::invalid(format!("max_attempts must be at least 1, not {attempts}")));
        }
        self.run_at.map_or(Ok(()), |time| check_time("run_at", time))?;
        self.check_options()?;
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

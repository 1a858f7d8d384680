//! Tasks and batches that belong to no database, for testing handlers.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::broker::{Keyed, Kind, Plain};
use crate::lease::{Claim, Lease, Receipt, Stop};
use crate::task::{Details, Envelope, Message, Payload};

impl Claim<Plain> {
    /// A task with no database behind it, for testing a handler. Settling it succeeds and does nothing.
    ///
    /// For the queues that a handler sends follow-ups to, use
    /// [`connect_lazy`](crate::BrokerBuilder::connect_lazy).
    ///
    /// # Example
    ///
    /// ```
    /// use pgwake::{Failure, Task};
    ///
    /// fn shout(task: &Task) -> Result<(), Failure> {
    ///     task.set_result(std::str::from_utf8(task.payload())?.to_uppercase())?;
    ///     Ok(())
    /// }
    ///
    /// let task = Task::detached("hello");
    /// shout(&task).unwrap();
    /// assert_eq!(task.result().unwrap(), b"HELLO");
    /// assert!(shout(&Task::detached([0xff])).is_err());
    /// ```
    pub fn detached(payload: impl AsRef<[u8]>) -> Self {
        Self::without_queue("", [payload])
    }

    /// Starts on a [detached](Self::detached) task that has a job name, headers or a later attempt.
    pub fn detached_builder(payload: impl AsRef<[u8]>) -> DetachedBuilder<Plain> {
        DetachedBuilder(Self::detached(payload))
    }
}

impl Claim<Keyed> {
    /// A batch with no database behind it, for testing a handler. Settling it succeeds and does nothing.
    pub fn detached(key: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        Self::without_queue(key, payloads)
    }

    /// Starts on a detached batch that has a job name, headers or a later attempt.
    pub fn detached_builder(key: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> DetachedBuilder<Keyed> {
        DetachedBuilder(Self::detached(key, payloads))
    }
}

impl<K: Kind> Claim<K> {
    fn without_queue(key: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let message = |(payload, id): (_, i64)| Message::new(id.into(), 1, Payload(Vec::from(AsRef::as_ref(&payload))));
        Self {
            queue: None,
            lease: Arc::new(Lease::new(Receipt { id: 0, token: 0 }, 1.into(), Duration::MAX, Instant::now())),
            key: key.into(),
            messages: payloads.into_iter().zip(1..).map(message).collect(),
            info: Default::default(),
            poison_candidate: false,
            staged: Default::default(),
            journal: Default::default(),
        }
    }

    /// The result that has been [set](Self::set_result).
    pub fn result(&self) -> Option<Vec<u8>> {
        self.staged.lock().result.clone()
    }

    /// The [follow-ups](Self::follow_up) that have been added.
    pub fn follow_ups(&self) -> Vec<Envelope> {
        self.staged.lock().follow_ups.clone()
    }
}

/// The options of a task or batch for a handler's test. In a batch, each message gets them.
///
/// # Example
///
/// ```
/// use pgwake::{Stop, Task};
///
/// let task = Task::detached_builder("cat.png").job_name("resize").attempt(3).stop(Stop::Shutdown).build();
/// assert_eq!((task.attempt(), task.stop_requested()), (3, Some(Stop::Shutdown)));
/// ```
#[must_use]
pub struct DetachedBuilder<K: Kind = Plain>(Claim<K>);

impl<K: Kind> DetachedBuilder<K> {
    /// Sets the [`attempt`](Claim::attempt). The default is 1.
    pub fn attempt(mut self, attempt: u32) -> Self {
        self.0.messages.iter_mut().for_each(|message| message.attempt = attempt);
        self
    }

    /// Sets the [`job_name`](Claim::job_name).
    pub fn job_name(self, name: &str) -> Self {
        self.change(|details| details.job = Some(name.into()))
    }

    /// Sets the [`tenant`](Claim::tenant).
    pub fn tenant(self, name: &str) -> Self {
        self.change(|details| details.tenant = Some(name.into()))
    }

    /// Adds a [`header`](Claim::header).
    pub fn header(self, name: &str, value: &str) -> Self {
        self.change(|details| details.headers.insert(name.into(), value.into()))
    }

    /// [Asks](Claim::stop_requested) the handler to stop.
    pub fn stop(self, reason: Stop) -> Self {
        self.0.lease.request_stop(reason);
        self
    }

    /// Makes the task or batch.
    pub fn build(self) -> Claim<K> {
        self.0
    }

    fn change(mut self, change: impl Fn(&mut Details)) -> Self {
        for message in &mut self.0.messages {
            change(Arc::make_mut(message.details.get_or_insert_default()));
        }
        self
    }
}

impl DetachedBuilder<Plain> {
    /// [Resolves](crate::Broker::resolve) a promise for the task's steps. A wait for any other promise times out at once.
    pub fn promise(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.0.journal.lock().promises.insert(name.into(), value.as_ref().into());
        self
    }
}

impl<K: Kind> fmt::Debug for DetachedBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DetachedBuilder").field(&self.0).finish()
    }
}

//! Tasks and batches that belong to no database, for testing handlers.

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
}

impl Claim<Keyed> {
    /// A batch with no database behind it, for testing a handler. Settling it succeeds and does nothing.
    pub fn detached(key: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        Self::without_queue(key, payloads)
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
        }
    }

    /// Sets the [`attempt`](Self::attempt) of a detached task or batch. A fetched one is left as it is.
    pub fn with_attempt(mut self, attempt: u32) -> Self {
        if self.queue.is_none() {
            self.messages.iter_mut().for_each(|message| message.attempt = attempt);
        }
        self
    }

    /// Sets the [`job_name`](Self::job_name) of a detached task, or of each message of a detached batch. A fetched
    /// one is left as it is.
    pub fn with_job_name(self, name: &str) -> Self {
        self.with_details(|details| details.job = Some(name.into()))
    }

    /// Sets a [`header`](Self::header) of a detached task, or of each message of a detached batch. A fetched one is
    /// left as it is.
    pub fn with_header(self, name: &str, value: &str) -> Self {
        self.with_details(|details| details.headers.insert(name.into(), value.into()))
    }

    fn with_details(mut self, change: impl Fn(&mut Details)) -> Self {
        if self.queue.is_none() {
            self.messages.iter_mut().for_each(|message| change(message.details.get_or_insert_default()));
        }
        self
    }

    /// [Asks](Self::stop_requested) the holder of a detached task or batch to stop. A fetched one is left as it is.
    pub fn request_stop(&self, reason: Stop) {
        if self.queue.is_none() {
            self.lease.request_stop(reason);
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

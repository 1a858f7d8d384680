//! Enqueueing, for both kinds of queue.

use crate::broker::{Keyed, Kind, Plain, Queue};
use crate::db::Executor;
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Enqueued, Envelope, NewTask};

impl Queue<Plain> {
    /// Adds a task. `Ok` means that it is committed and flushed.
    ///
    /// Calls from several threads share statements. One that fails before it is sent is retried.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad option or an oversized payload, and
    /// [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if the reply was lost. With a
    /// [dedup window](NewTask::dedup_window), it is then safe to call again.
    pub fn enqueue(&self, task: impl Into<NewTask>) -> Result<Enqueued> {
        only(self.enqueue_many([task])?)
    }

    /// Adds all of the tasks or none, in one statement, and returns their ids in order.
    ///
    /// # Errors
    ///
    /// As for [`enqueue`](Self::enqueue), and past [`MAX_ENQUEUE_TASKS`](crate::MAX_ENQUEUE_TASKS) or
    /// [`MAX_ENQUEUE_BYTES`](crate::MAX_ENQUEUE_BYTES).
    pub fn enqueue_many(&self, tasks: impl IntoIterator<Item = impl Into<NewTask>>) -> Result<Vec<Enqueued>> {
        self.send(tasks.into_iter().map(|task| self.envelope(task)))
    }

    /// Adds a task as part of your transaction: it exists, and wakes a consumer, only if that commits.
    ///
    /// # Errors
    ///
    /// A bad option or an oversized payload, or your connection's error. Nothing is retried.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let broker = pgwake::Broker::connect("")?;
    /// # let (emails, mut client) = (broker.queue("emails")?, broker.open_client()?);
    /// let mut transaction = client.transaction()?;
    /// transaction.execute("INSERT INTO users (email) VALUES ($1)", &[&"ann@example.com"])?;
    /// emails.enqueue_in(&mut transaction, "ann@example.com")?;
    /// transaction.commit()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn enqueue_in<D>(&self, client: &mut impl Executor<D>, task: impl Into<NewTask>) -> Result<Enqueued> {
        only(self.enqueue_many_in(client, [task])?)
    }

    /// Adds many tasks as part of your transaction, in one statement.
    pub fn enqueue_many_in<D>(
        &self,
        client: &mut impl Executor<D>,
        tasks: impl IntoIterator<Item = impl Into<NewTask>>,
    ) -> Result<Vec<Enqueued>> {
        self.send_in(client, tasks.into_iter().map(|task| self.envelope(task)))
    }

    /// Addresses a task to this queue, as a [follow-up](crate::Claim::ack_with) or a schedule's tick.
    pub fn envelope(&self, task: impl Into<NewTask>) -> Envelope {
        self.address(None, task.into())
    }
}

impl Queue<Keyed> {
    /// Adds a message to a key, of 1 to 255 bytes. It never waits for the key's holder.
    ///
    /// A delayed message is a timer: it holds back no other. Otherwise this is like the plain `enqueue`.
    pub fn enqueue(&self, key: impl Into<String>, message: impl Into<NewTask>) -> Result<Enqueued> {
        only(self.enqueue_many([(key, message)])?)
    }

    /// Adds all of the pairs of key and message or none, in one statement, and returns their ids in order.
    pub fn enqueue_many(
        &self,
        messages: impl IntoIterator<Item = (impl Into<String>, impl Into<NewTask>)>,
    ) -> Result<Vec<Enqueued>> {
        self.send(messages.into_iter().map(|(key, message)| self.envelope(key, message)))
    }

    /// Adds a message as part of your transaction.
    pub fn enqueue_in<D>(
        &self,
        client: &mut impl Executor<D>,
        key: impl Into<String>,
        message: impl Into<NewTask>,
    ) -> Result<Enqueued> {
        only(self.enqueue_many_in(client, [(key, message)])?)
    }

    /// Adds many messages as part of your transaction, in one statement.
    pub fn enqueue_many_in<D>(
        &self,
        client: &mut impl Executor<D>,
        messages: impl IntoIterator<Item = (impl Into<String>, impl Into<NewTask>)>,
    ) -> Result<Vec<Enqueued>> {
        self.send_in(client, messages.into_iter().map(|(key, message)| self.envelope(key, message)))
    }

    /// Addresses a message to a key of this queue, as a [follow-up](crate::Claim::ack_with) or a schedule's tick.
    pub fn envelope(&self, key: impl Into<String>, message: impl Into<NewTask>) -> Envelope {
        self.address(Some(key.into()), message.into())
    }
}

impl<K: Kind> Queue<K> {
    fn address(&self, key: Option<String>, task: NewTask) -> Envelope {
        let envelope = Envelope { schema: self.store().schema.name.clone(), queue: self.shared_name(), key, task };
        self.store().enqueue_hooks.iter().fold(envelope, Envelope::with_hook_headers)
    }

    fn send(&self, tasks: impl Iterator<Item = Envelope>) -> Result<Vec<Enqueued>> {
        self.store().enqueue(self.store().default_deadline(), tasks).map_err(self.doing("enqueueing to"))
    }

    fn send_in<D>(
        &self,
        client: &mut impl Executor<D>,
        tasks: impl Iterator<Item = Envelope>,
    ) -> Result<Vec<Enqueued>> {
        self.store().enqueue_in(client, tasks).map_err(self.doing("enqueueing to"))
    }
}

fn only(mut sent: Vec<Enqueued>) -> Result<Enqueued> {
    sent.pop().ok_or_else(|| Error::new(ErrorKind::Database, "the server returned no id"))
}

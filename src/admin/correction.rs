//! Retrying a dead task with a corrected payload, or in another queue.

use std::time::SystemTime;

use postgres::types::Type;

use crate::bounds::{MAX_NAME_BYTES, check_name, check_size};
use crate::broker::Broker;
use crate::db::{Param, Retry, column};
use crate::error::Result;
use crate::task::{Payload, TaskId};

/// What [`Broker::retry_with`] changes in a dead task.
///
/// # Example
///
/// ```no_run
/// # let (broker, id) = (pgwake::Broker::connect("")?, pgwake::TaskId::from(1));
/// broker.retry_with(id, pgwake::Correction::new().payload("ada@example.com").queue("slow emails"))?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Correction {
    payload: Option<Payload>,
    queue: Option<String>,
    forgets_steps: bool,
    /// If this is set, the task is retried only if it died at this time.
    pub(super) died_at: Option<SystemTime>,
}

impl Correction {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the payload. The old one is not kept.
    pub fn payload(self, payload: impl Into<Vec<u8>>) -> Self {
        Self { payload: Some(Payload(payload.into())), ..self }
    }

    /// Moves the task to this queue. A keyed message keeps its key.
    pub fn queue(self, name: impl Into<String>) -> Self {
        Self { queue: Some(name.into()), ..self }
    }

    /// Deletes the task's steps, so that all of them run again. They get the same keys as before, so an outside service
    /// that honours those does not repeat its work.
    pub fn forget_steps(self) -> Self {
        Self { forgets_steps: true, ..self }
    }

    fn check(&self) -> Result<()> {
        self.payload.iter().try_for_each(|payload| check_size("payload", &payload.0))?;
        self.queue.iter().try_for_each(|name| check_name("queue", name, MAX_NAME_BYTES))
    }
}

impl Broker {
    /// Corrects a dead task and [retries](Self::retry) it, both or neither. It keeps its id, its options and its
    /// failed attempts. Returns `false` if it is not dead.
    ///
    /// # Errors
    ///
    /// A bad queue name, a payload that is too large, a change to a job of `pgwake run`, or any reason for which
    /// [`retry`](Self::retry) refuses.
    pub fn retry_with(&self, id: TaskId, correction: Correction) -> Result<bool> {
        let store = self.store();
        let retried = correction.check().and_then(|()| {
            store.call(store.default_deadline(), Retry::Never, move |schema, connection| {
                let payload = correction.payload.as_ref().map(|payload| &payload.0[..]);
                let params: [Param<'_>; 5] = [
                    (&id.get(), Type::INT8),
                    (&payload, Type::BYTEA),
                    (&correction.queue, Type::TEXT),
                    (&correction.forgets_steps, Type::BOOL),
                    (&correction.died_at, Type::TIMESTAMPTZ),
                ];
                column(&schema.query_one(connection, "SELECT pgwake.retry_task($1, $2, $3, $4, $5)", &params)?, 0)
            })
        });
        store.wrote(retried).map_err(|error| error.context(format_args!("retrying task {id}")))
    }
}

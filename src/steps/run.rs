//! Steps that run a closure and store its value.

use std::error::Error as StdError;
use std::time::{Duration, Instant};

use super::info::StepKind;
use crate::db::{Executor, Transactional};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::lease::Task;
use crate::worker::Failure;

impl Task {
    /// Runs `body` and stores its value, unless an earlier attempt did: then it only returns that value. With the
    /// `json` feature, `step` does the same for any serde type.
    ///
    /// `Ok` means that the value is committed and flushed. A crash before that runs `body` again, so it gets a key that is
    /// the same in every attempt, for an outside service's idempotency. The key is at most 64 letters, digits and hyphens.
    ///
    /// A name may repeat, as in a loop: its calls are told apart by their order. A failure is not stored. To act on one,
    /// return it from `body` as a value.
    ///
    /// Each call has a key of its own, so to retry under one key, loop inside `body`. If the handler goes on after a
    /// failure and stores a later step of the same name, the failed call fails in every attempt. `body` cannot set a
    /// result or add a follow-up, since later attempts skip it.
    ///
    /// # Errors
    ///
    /// - [`Callback`](crate::ErrorKind::Callback) if `body` fails. With `?`, a permanent [`Failure`] stays permanent.
    /// - [`LeaseLost`](crate::ErrorKind::LeaseLost) if the task was cancelled or claimed again. Nothing is stored.
    /// - [`Suspended`](crate::ErrorKind::Suspended) after a step that waits, and when the worker is shutting down.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) in a [`BulkHandler`](crate::BulkHandler), inside another
    ///   step, and past [`MAX_STEPS`](crate::MAX_STEPS) or [`MAX_STEP_BYTES`](crate::MAX_STEP_BYTES).
    ///
    /// # Example
    ///
    /// ```
    /// let task = pgwake::Task::detached("Cargo.toml");
    /// let manifest = task.step_bytes("read", |_key| std::fs::read("Cargo.toml"))?;
    /// assert!(manifest.starts_with(b"[package]"));
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn step_bytes<E: Into<Failure>>(
        &self,
        name: &str,
        body: impl FnOnce(&str) -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>> {
        self.call_step(name, StepKind::Run, |call, finished| {
            if let Some(step) = finished {
                return Ok(step.value.unwrap_or_default());
            }
            let (value, ran_for) = self.run_closure(|| body(&self.key_of(&call)).map_err(Into::into))?;
            self.check_fits(&value)?;
            self.store().map_or(Ok(()), |store| store.store_step(call, value.clone(), ran_for))?;
            self.count_stored(&value);
            Ok(value)
        })
    }

    /// As [`step_bytes`](Self::step_bytes), but `body` runs in a transaction on `client`, which also stores the step. So
    /// its writes, and the tasks that it [enqueues](crate::Queue::enqueue_in) there, take effect exactly once.
    ///
    /// `client` is a `postgres::Client`, or with the feature `diesel` a `PgConnection` that is not in a transaction. It must
    /// be connected to the queue's database.
    ///
    /// # Errors
    ///
    /// As for `step_bytes`, or your connection's error. The transaction is then rolled back. Only a connection that breaks
    /// during the commit leaves open whether it committed, and in either case the writes and the step agree. Under
    /// REPEATABLE READ or SERIALIZABLE, a renewal of the lease during `body` is a [`Conflict`](crate::ErrorKind::Conflict).
    pub fn step_transaction_bytes<C, D>(
        &self,
        client: &mut C,
        name: &str,
        body: impl FnOnce(&mut C::Transaction<'_>) -> Result<Vec<u8>, Failure>,
    ) -> Result<Vec<u8>>
    where
        C: Transactional<D, Error: StdError + Send + Sync + 'static>,
    {
        self.call_step(name, StepKind::Run, |call, finished| {
            if let Some(step) = finished {
                return Ok(step.value.unwrap_or_default());
            }
            let committed = client.transact(|transaction| -> Result<_, BoxError> {
                let (value, ran_for) = self.run_closure(|| body(transaction))?;
                self.check_fits(&value)?;
                match self.store() {
                    Some(store) => store.store_step_in(transaction, &call, &value, ran_for)?,
                    // Committing a transaction that a swallowed error has aborted would roll it back and report success.
                    None => drop(transaction.query_row("SELECT 1", &[])?),
                }
                Ok(value)
            });
            committed.map_err(classify).inspect(|value| self.count_stored(value))
        })
    }

    /// Runs a step's closure, and returns its value and how long it took.
    fn run_closure(&self, body: impl FnOnce() -> Result<Vec<u8>, Failure>) -> Result<(Vec<u8>, Duration)> {
        /// Marks the thread as outside the closure again, also after a panic.
        struct Inside<'a>(&'a Task);

        impl Drop for Inside<'_> {
            fn drop(&mut self) {
                self.0.journal.lock().running.retain(|&thread| thread != std::thread::current().id());
            }
        }

        self.journal.lock().running.push(std::thread::current().id());
        let (_inside, began) = (Inside(self), Instant::now());
        Ok((body().map_err(Failure::into_error)?, began.elapsed()))
    }
}

/// The error of a step's transaction: the library's own, or the driver's at the beginning or the commit.
fn classify(error: BoxError) -> Error {
    match error
        .downcast::<Error>()
        .map_err(|error| error.downcast::<postgres::Error>().map(|error| Error::from_driver(*error)))
    {
        Ok(own) => *own,
        Err(Ok(driver)) if driver.is_in_doubt() => driver.outcome_unknown(),
        Err(Ok(driver)) => driver,
        Err(Err(other)) => Error::caused_by(ErrorKind::Database, other),
    }
}

//! Handlers that take many tasks at once.

use std::collections::HashMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::time::Duration;

use super::failure::Failure;
use crate::broker::{Kind, Plain};
use crate::lease::{AckTransaction, Claim};
use crate::task::TaskId;

pub(crate) const MAX_BULK_SIZE: usize = 10_000;

type BulkFn<K> = dyn Fn(&[Claim<K>], &mut BulkFailures) -> Result<(), Failure> + Send + Sync;

/// A handler that takes many tasks in one call, such as one that writes them all with a single statement.
///
/// The handler [adds](BulkFailures::add) a failure for each task that it could not handle. `Ok` acks the other
/// tasks, and an error fails them. A panic or a permanent error does not say which task is faulty, so the
/// handler is then called again with each task alone.
///
/// It is no [`Handler`](crate::Handler), because a handler that wrapped it would give it one task at a time. To add
/// a span or a timer to its calls, use [`around`](crate::PoolBuilder::around).
///
/// # Example
///
/// ```no_run
/// use std::time::Duration;
/// use pgwake::{BulkHandler, Failure, Task, Worker};
/// # let clicks = pgwake::Broker::connect("")?.queue("clicks")?;
///
/// let count = BulkHandler::new(500, Duration::from_millis(200), |tasks: &[Task], failures| {
///     for task in tasks {
///         match std::str::from_utf8(task.payload()) {
///             Ok(url) => println!("{url}"),
///             Err(error) => failures.add(task, Failure::permanent(error)),
///         }
///     }
///     Ok(())
/// });
/// let worker = Worker::pool().queue(&clicks, count).start()?;
/// # Ok::<(), pgwake::Error>(())
/// ```
pub struct BulkHandler<K: Kind = Plain> {
    pub(crate) size: usize,
    pub(crate) max_wait: Duration,
    handler: Box<BulkFn<K>>,
}

/// The tasks of a [`BulkHandler`] that failed, each with its own reason.
#[derive(Debug, Default)]
pub struct BulkFailures(HashMap<TaskId, Failure>);

impl<K: Kind> BulkHandler<K> {
    /// Calls `handler` once `size` tasks are claimed, or the first of them has waited for `max_wait`.
    ///
    /// `size` is from 1 to 10,000. A bulk is also full when its payloads reach 16 MiB. No thread is occupied
    /// while a bulk fills.
    pub fn new(
        size: usize,
        max_wait: Duration,
        handler: impl Fn(&[Claim<K>], &mut BulkFailures) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        Self { size, max_wait, handler: Box::new(handler) }
    }

    /// Calls the handler as a worker does, and returns each task's result in order. It settles nothing, and is meant
    /// for tests with [detached](crate::Task::detached) tasks.
    pub fn handle_many(&self, tasks: &[Claim<K>]) -> Vec<Result<(), Failure>> {
        let mut failures = BulkFailures::default();
        let whole = self.handle_all(tasks, &mut failures);
        tasks.iter().map(|task| failures.result_for(task, &whole)).collect()
    }

    pub(super) fn handle_one(&self, claim: &Claim<K>) -> Result<(), Failure> {
        self.handle_many(slice::from_ref(claim)).pop().unwrap_or(Ok(()))
    }

    /// Runs the handler. The returned result applies to each task that has no entry in `failures`.
    pub(crate) fn handle_all(&self, claims: &[Claim<K>], failures: &mut BulkFailures) -> Result<(), Failure> {
        claims.iter().for_each(|claim| claim.journal.mark_in_bulk());
        let called = catch_unwind(AssertUnwindSafe(|| (self.handler)(claims, failures)));
        let failure = match called {
            Ok(Err(failure)) if failure.is_permanent() => failure,
            Ok(result) => return result,
            Err(panic) => Failure::from_panic(&*panic),
        };
        if claims.len() == 1 {
            return Err(failure);
        }
        for claim in claims {
            let is_acked = claim.ack_transaction_state() == Some(AckTransaction::Committed);
            if !is_acked && !failures.0.contains_key(&claim.lease().first) {
                claim.discard_staged();
                if let Err(failure) = self.handle_one(claim) {
                    failures.add(claim, failure);
                }
            }
        }
        Ok(())
    }
}

impl BulkFailures {
    /// Fails, or snoozes, one task of the bulk. A later call for the same task replaces this one.
    pub fn add<K: Kind>(&mut self, task: &Claim<K>, failure: impl Into<Failure>) {
        self.0.insert(task.lease().first, failure.into());
    }

    /// The task's own failure, or else the result of the whole call.
    pub(crate) fn result_for<K: Kind>(&mut self, task: &Claim<K>, whole: &Result<(), Failure>) -> Result<(), Failure> {
        self.0.remove(&task.lease().first).map_or_else(|| whole.clone(), Err)
    }
}

impl<K: Kind> fmt::Debug for BulkHandler<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BulkHandler")
            .field("size", &self.size)
            .field("max_wait", &self.max_wait)
            .finish_non_exhaustive()
    }
}

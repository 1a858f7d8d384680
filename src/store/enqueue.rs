//! The statement that adds tasks.

use std::sync::Arc;

use postgres::GenericClient;
use postgres::types::Type;

use super::{Schema, Store, sparse, split_replies};
use crate::bounds::{MAX_ENQUEUE_BYTES, MAX_ENQUEUE_TASKS};
use crate::db::{Connection, Params, Retry, Statement, column};
use crate::error::{Error, Result};
use crate::task::{Enqueued, Envelope};
use crate::time::to_seconds;

/// A call with more tasks than this gets its own statement, so that small calls need not wait for it.
const SHARED_TASKS: usize = 100;

/// Whether a statement waits for other transactions' locks. A statement on a pooled connection must not,
/// because it would keep that connection from other callers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Locks {
    Wait,
    Refuse,
}

/// Adds the parameters that enqueue `tasks`, and returns the SQL expression that does it.
pub(super) fn enqueue_call<'a>(params: &mut Params<'a>, tasks: &[&'a Envelope], locks: Locks) -> String {
    let mut queues = Vec::from_iter(tasks.iter().map(|envelope| envelope.queue()));
    if queues.windows(2).all(|pair| pair[0] == pair[1]) {
        queues.truncate(1);
    }
    let attempts = |envelope: &Envelope| envelope.task.max_attempts.map(|n| i32::try_from(n).unwrap_or(i32::MAX));
    let arguments = [
        params.add(queues, Type::TEXT_ARRAY),
        params.add(sparse(tasks, Envelope::key), Type::TEXT_ARRAY),
        params.add(Vec::from_iter(tasks.iter().map(|envelope| envelope.payload())), Type::BYTEA_ARRAY),
        params.add(sparse(tasks, |envelope| envelope.task.delay.map(to_seconds)), Type::FLOAT8_ARRAY),
        params.add(sparse(tasks, |envelope| envelope.task.run_at), Type::TIMESTAMPTZ_ARRAY),
        params.add(sparse(tasks, |envelope| envelope.task.priority), Type::INT2_ARRAY),
        params.add(sparse(tasks, attempts), Type::INT4_ARRAY),
        params.add(sparse(tasks, |envelope| envelope.task.dedup_key.as_deref()), Type::TEXT_ARRAY),
        params.add(sparse(tasks, |envelope| envelope.task.dedup_window.map(to_seconds)), Type::FLOAT8_ARRAY),
        params.add(sparse(tasks, |envelope| envelope.task.keep.map(to_seconds)), Type::FLOAT8_ARRAY),
        params.add(notify_flags(tasks), Type::BOOL_ARRAY),
        params.add(locks == Locks::Wait, Type::BOOL),
    ];
    format!("pgwake.enqueue_all({})", arguments.join(", "))
}

/// Says which inserts send a notification. Trailing `false` values are left out.
///
/// One notification covers consecutive tasks of the same queue. A task with a dedup key may not be
/// inserted, so its notification does not count for the tasks after it.
fn notify_flags(tasks: &[&Envelope]) -> Vec<bool> {
    let (mut flags, mut notified) = (Vec::new(), None);
    for (index, envelope) in tasks.iter().enumerate() {
        let queue = Some((envelope.queue(), envelope.key.is_some()));
        if !envelope.task.silent && notified != queue {
            flags.resize(index, false);
            flags.push(true);
            notified = queue.filter(|_| envelope.task.dedup_key.is_none());
        }
    }
    flags
}

/// Decodes the returned ids. A negated id is that of an existing task which holds the dedup key.
fn enqueued(row: &postgres::Row) -> Result<Vec<Enqueued>> {
    let ids: Vec<i64> = column(row, 0)?;
    Ok(ids.into_iter().map(|id| Enqueued { id: id.saturating_abs().into(), is_new: id > 0 }).collect())
}

pub(super) struct Enqueuer(pub Schema);

impl Statement for Enqueuer {
    type Request = Vec<Envelope>;
    type Reply = Vec<Enqueued>;

    const CALLERS_RETURN: bool = true;

    fn run(&self, connection: &mut Connection, requests: &[&Vec<Envelope>]) -> Result<Vec<Vec<Enqueued>>> {
        let tasks: Vec<_> = requests.iter().copied().flatten().collect();
        let mut params = Params::default();
        let sql = format!("SELECT {}", enqueue_call(&mut params, &tasks, Locks::Refuse));
        let row = self.0.query_one(connection, &sql, &params.list())?;
        Ok(split_replies(requests, enqueued(&row)?))
    }

    fn bytes(request: &Vec<Envelope>) -> usize {
        request.iter().map(Envelope::bytes).sum()
    }
}

impl Store {
    /// Checks a task's options, and that its envelope was made by this broker.
    pub fn check_envelope(&self, task: &Envelope) -> Result<()> {
        task.check()?;
        if !Arc::ptr_eq(&task.schema, &self.schema.name) {
            return Err(Error::invalid(format!("the queue {:?} belongs to another broker", task.queue)));
        }
        Ok(())
    }

    /// Collects tasks for one statement. It fails at the first task that is invalid or past a bound.
    pub fn check_batch(&self, tasks: impl IntoIterator<Item = Envelope>) -> Result<Vec<Envelope>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for task in tasks {
            self.check_envelope(&task).map_err(|error| match batch.len() {
                0 => error,
                index => error.context(format_args!("at index {index}")),
            })?;
            bytes += task.bytes();
            let problem = if batch.len() == MAX_ENQUEUE_TASKS {
                format!("a batch must have at most {MAX_ENQUEUE_TASKS} tasks")
            } else if bytes > MAX_ENQUEUE_BYTES {
                format!("a batch must have at most {MAX_ENQUEUE_BYTES} bytes (256 MiB)")
            } else {
                batch.push(task);
                continue;
            };
            return Err(Error::invalid(problem));
        }
        Ok(batch)
    }

    pub fn enqueue(&self, tasks: impl IntoIterator<Item = Envelope>) -> Result<Vec<Enqueued>> {
        self.check_open()?;
        let tasks = self.check_batch(tasks)?;
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        // A dedup key can wait for another transaction, which must not hold up other callers.
        let alone = tasks.len() > SHARED_TASKS || tasks.iter().any(|envelope| envelope.task.dedup_key.is_some());
        self.wrote(match alone {
            true => self.enqueues.call_alone(&self.pool, self.default_deadline(), Retry::Never, tasks),
            false => self.enqueues.call(&self.pool, self.default_deadline(), Retry::Never, tasks),
        })
    }

    pub fn enqueue_in(
        &self,
        client: &mut impl GenericClient,
        tasks: impl IntoIterator<Item = Envelope>,
    ) -> Result<Vec<Enqueued>> {
        let tasks = self.check_batch(tasks)?;
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        let mut params = Params::default();
        let sql = format!("SELECT {}", enqueue_call(&mut params, &Vec::from_iter(&tasks), Locks::Wait));
        enqueued(&self.wrote(self.schema.query_in(client, &sql, &params.list()))?)
    }
}

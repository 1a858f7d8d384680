//! Adding tasks: shared, apart, in the caller's transaction, and as a schedule's tick.

use std::sync::Arc;
use std::time::SystemTime;

use postgres::GenericClient;
use postgres::types::Type;

use super::{Schema, Store, sparse, split_replies};
use crate::bounds::{MAX_ENQUEUE_BYTES, MAX_ENQUEUE_TASKS};
use crate::db::{Batcher, Connection, Deadline, Param, Retry, Statement, Urgency, column};
use crate::error::{Error, Result};
use crate::task::{Enqueued, Envelope};
use crate::time::to_seconds;

/// A call with more tasks than this goes apart, so that single ones need not wait for it.
const SHARED_TASKS: usize = 100;

/// Its parameters are those of [`with_params`]. A statement's own follow, from `$13`.
pub(super) const ENQUEUE_ALL: &str = "pgwake.enqueue_all($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)";

/// Whether a statement waits for other transactions' locks. Ours must not: they hold a shared connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Locks {
    Wait,
    Refuse,
}

/// Calls `run` with the parameters of [`ENQUEUE_ALL`] and then `extra`.
pub(super) fn with_params<T>(
    tasks: &[&Envelope],
    locks: Locks,
    extra: &[Param<'_>],
    run: impl FnOnce(&[Param<'_>]) -> T,
) -> T {
    let mut queues = Vec::from_iter(tasks.iter().map(|envelope| envelope.queue()));
    if queues.windows(2).all(|pair| pair[0] == pair[1]) {
        queues.truncate(1);
    }
    let attempts = |envelope: &Envelope| envelope.task.max_attempts.map(|n| i32::try_from(n).unwrap_or(i32::MAX));
    run(&[
        &[
            (&queues as _, Type::TEXT_ARRAY),
            (&sparse(tasks, Envelope::key) as _, Type::TEXT_ARRAY),
            (&tasks.iter().map(|envelope| envelope.payload()).collect::<Vec<_>>() as _, Type::BYTEA_ARRAY),
            (&sparse(tasks, |envelope| envelope.task.delay.map(to_seconds)) as _, Type::FLOAT8_ARRAY),
            (&sparse(tasks, |envelope| envelope.task.run_at) as _, Type::TIMESTAMPTZ_ARRAY),
            (&sparse(tasks, |envelope| envelope.task.priority) as _, Type::INT2_ARRAY),
            (&sparse(tasks, attempts) as _, Type::INT4_ARRAY),
            (&sparse(tasks, |envelope| envelope.task.dedup_key.as_deref()) as _, Type::TEXT_ARRAY),
            (&sparse(tasks, |envelope| envelope.task.dedup_window.map(to_seconds)) as _, Type::FLOAT8_ARRAY),
            (&sparse(tasks, |envelope| envelope.task.keep.map(to_seconds)) as _, Type::FLOAT8_ARRAY),
            (&rings(tasks) as _, Type::BOOL_ARRAY),
            (&(locks == Locks::Wait) as _, Type::BOOL),
        ],
        extra,
    ]
    .concat())
}

/// Which inserts ring the doorbell, without the trailing ones that don't. One is enough for a run of
/// tasks to the same queue, unless it has a dedup key and so may not be inserted.
fn rings(tasks: &[&Envelope]) -> Vec<bool> {
    let (mut rings, mut rung) = (Vec::new(), None);
    for (index, envelope) in tasks.iter().enumerate() {
        let queue = Some((envelope.queue(), envelope.key.is_some()));
        if !envelope.task.silent && rung != queue {
            rings.resize(index, false);
            rings.push(true);
            rung = queue.filter(|_| envelope.task.dedup_key.is_none());
        }
    }
    rings
}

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
        let sql = format!("SELECT {ENQUEUE_ALL}");
        let row = with_params(&tasks, Locks::Refuse, &[], |params| self.0.query_one(connection, &sql, params))?;
        Ok(split_replies(requests, enqueued(&row)?))
    }

    fn bytes(request: &Vec<Envelope>) -> usize {
        request.iter().map(Envelope::bytes).sum()
    }
}

impl Store {
    /// Collects tasks for one statement. It stops at the first that is bad or past a limit.
    pub fn check_batch(&self, tasks: impl IntoIterator<Item = Envelope>) -> Result<Vec<Envelope>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for task in tasks {
            task.check().map_err(|error| match batch.len() {
                0 => error,
                index => error.context(format_args!("at index {index}")),
            })?;
            bytes += task.bytes();
            let problem = if !Arc::ptr_eq(&task.schema, &self.schema.name) {
                format!("the queue {:?} belongs to another broker", task.queue)
            } else if batch.len() == MAX_ENQUEUE_TASKS {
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
        let batcher = match tasks.len() > SHARED_TASKS || tasks.iter().any(|envelope| envelope.task.dedup_key.is_some())
        {
            true => &Batcher::new(Enqueuer(self.schema.clone()), Urgency::Normal),
            false => &self.enqueues,
        };
        self.wrote(batcher.call(&self.pool, self.default_deadline(), Retry::Never, tasks))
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
        let (tasks, sql) = (Vec::from_iter(&tasks), format!("SELECT {ENQUEUE_ALL}"));
        enqueued(
            &self.wrote(with_params(&tasks, Locks::Wait, &[], |params| self.schema.query_in(client, &sql, params)))?,
        )
    }

    /// A schedule's last tick, and the database's time.
    pub fn last_tick(&self, limit: Deadline<'_>, name: &str) -> Result<(SystemTime, SystemTime)> {
        let name = name.to_owned();
        self.call(limit, Retry::Harmless, move |schema, connection| {
            let row = schema.query_one(connection, "SELECT * FROM pgwake.last_tick($1)", &[(&name, Type::TEXT)])?;
            Ok((column(&row, 0)?, column(&row, 1)?))
        })
    }

    /// Enqueues `task`, unless the schedule has already had this tick.
    pub fn tick(&self, limit: Deadline<'_>, name: &str, tick: SystemTime, task: Envelope) -> Result<()> {
        let (name, tasks) = (name.to_owned(), self.check_batch([task])?);
        self.wrote(self.call(limit, Retry::Harmless, move |schema, connection| {
            let sql = format!("SELECT CASE WHEN pgwake.tick($13, $14) THEN {ENQUEUE_ALL} END");
            let extra: [Param<'_>; 2] = [(&name, Type::TEXT), (&tick, Type::TIMESTAMPTZ)];
            with_params(&Vec::from_iter(&tasks), Locks::Refuse, &extra, |params| schema.query(connection, &sql, params))
                .map(drop)
        }))
    }
}

//! The statement that adds tasks.

use std::sync::Arc;

use postgres::types::Type;

use super::options::options_of;
use crate::bounds::{MAX_ENQUEUE_BYTES, MAX_ENQUEUE_TASKS};
use crate::db::{Batcher, Connection, Deadline, Executor, Params, Reply, Retry, Statement, Urgency};
use crate::error::{Error, Result};
use crate::store::{Schema, Store, split_replies};
use crate::task::{Enqueued, Envelope, NewTask, OnDuplicate};

/// A call with more tasks than this gets its own statement, so that small calls need not wait for it.
const SHARED_TASKS: usize = 100;

/// Whether a statement waits for other transactions' locks. A statement on a pooled connection must not,
/// because it would keep that connection from other callers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Locks {
    Wait,
    Refuse,
}

/// Adds the parameters that enqueue `tasks`, and returns the SQL call that does it.
///
/// The call is part of the public SQL interface, so a producer goes on working when the schema is upgraded.
pub(crate) fn enqueue_call<'a>(params: &mut Params<'a>, tasks: &[&'a Envelope], locks: Locks) -> String {
    let queue = tasks.first().map_or("", |envelope| envelope.queue());
    let mut options = Vec::from_iter(tasks.iter().map(|envelope| options_of(envelope, queue)));
    if options.windows(2).all(|pair| pair[0] == pair[1]) {
        options.truncate(1);
    }
    let options =
        options.iter().any(|one| !one.is_empty()).then(|| Vec::from_iter(options.iter().map(ToString::to_string)));
    format!(
        "pgwake.enqueue_many({}, {}, {}::pg_catalog.jsonb[], {})",
        params.add(queue, Type::TEXT),
        params.add(Vec::from_iter(tasks.iter().map(|envelope| envelope.payload())), Type::BYTEA_ARRAY),
        params.add(options, Type::TEXT_ARRAY),
        locks == Locks::Refuse,
    )
}

/// Reads the columns `ids` and `duplicates` of `enqueue_many`.
pub(crate) fn enqueued(row: &Reply) -> Result<Vec<Enqueued>> {
    let mut duplicates = row.get::<Option<Vec<Option<&str>>>>(1)?.unwrap_or_default().into_iter();
    let action = |word| if word == "replaced" { OnDuplicate::Replace } else { OnDuplicate::Keep };
    let enqueued = |id: i64| Enqueued { id: id.into(), duplicate: duplicates.next().flatten().map(action) };
    Ok(row.get::<Vec<i64>>(0)?.into_iter().map(enqueued).collect())
}

struct Enqueuer(Schema);

impl Statement for Enqueuer {
    type Request = Vec<Envelope>;
    type Reply = Vec<Enqueued>;

    const CALLERS_RETURN: bool = true;

    fn run(&self, connection: &mut Connection, requests: &[&Vec<Envelope>]) -> Result<Vec<Vec<Enqueued>>> {
        let tasks: Vec<_> = requests.iter().copied().flatten().collect();
        let mut params = Params::default();
        let sql = format!("SELECT * FROM {}", enqueue_call(&mut params, &tasks, Locks::Refuse));
        let row = self.0.query_public(connection, &sql, &params.list())?;
        Ok(split_replies(requests, enqueued(&row.into())?))
    }

    fn bytes(request: &Vec<Envelope>) -> usize {
        request.iter().map(Envelope::bytes).sum()
    }
}

impl Store {
    fn enqueues(&self) -> &Arc<Batcher<Enqueuer>> {
        self.parts.get_or_init(|| Batcher::new(Enqueuer(self.schema.clone()), Urgency::Normal))
    }

    /// Checks a task's options, and that its envelope was made by this broker.
    pub fn check_envelope(&self, task: &Envelope) -> Result<()> {
        task.check()?;
        let mut chain = std::iter::successors(Some(task), |task| task.on_dead());
        match chain.find(|task| !Arc::ptr_eq(&task.schema, &self.schema.name)) {
            Some(task) => Err(Error::invalid(format!("the queue {:?} belongs to another broker", task.queue))),
            None => Ok(()),
        }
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

    pub fn enqueue(&self, deadline: Deadline<'_>, tasks: impl IntoIterator<Item = Envelope>) -> Result<Vec<Enqueued>> {
        self.check_open()?;
        let tasks = self.check_batch(tasks)?;
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        // A dedup key or a group can wait for another transaction, which must not hold up other callers.
        let may_wait =
            |task: &NewTask| task.dedup_key.is_some() || task.options().group.or(task.options().after_group).is_some();
        let alone = tasks.len() > SHARED_TASKS || tasks.iter().any(|envelope| may_wait(&envelope.task));
        self.wrote(match alone {
            true => self.enqueues().call_alone(&self.pool, deadline, Retry::Never, tasks),
            false => self.enqueues().call(&self.pool, deadline, Retry::Never, tasks),
        })
    }

    pub fn enqueue_in<D>(
        &self,
        client: &mut impl Executor<D>,
        tasks: impl IntoIterator<Item = Envelope>,
    ) -> Result<Vec<Enqueued>> {
        let tasks = self.check_batch(tasks)?;
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        let mut params = Params::default();
        let sql = format!("SELECT * FROM {}", enqueue_call(&mut params, &Vec::from_iter(&tasks), Locks::Wait));
        enqueued(&self.wrote(self.schema.query_in(client, &sql, &params.list()))?)
    }
}

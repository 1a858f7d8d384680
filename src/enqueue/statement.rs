//! The statement that adds tasks.

use std::sync::Arc;

use postgres::GenericClient;
use postgres::types::{ToSql, Type};

use super::new_groups::new_group_arguments;
use crate::bounds::{MAX_ENQUEUE_BYTES, MAX_ENQUEUE_TASKS};
use crate::db::{Batcher, Connection, Deadline, Params, Retry, Statement, Urgency, column};
use crate::error::{Error, Result};
use crate::store::{Schema, Store, sparse, split_replies};
use crate::task::{Enqueued, Envelope, Expiry, NewTask, OnDuplicate};
use crate::time::to_seconds;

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
pub(crate) fn enqueue_call<'a>(params: &mut Params<'a>, tasks: &[&'a Envelope], locks: Locks) -> String {
    let mut queues = Vec::from_iter(tasks.iter().map(|envelope| envelope.queue()));
    if queues.windows(2).all(|pair| pair[0] == pair[1]) {
        queues.truncate(1);
    }
    let payloads = params.add(Vec::from_iter(tasks.iter().map(|envelope| envelope.payload())), Type::BYTEA_ARRAY);
    let wait = locks == Locks::Wait;
    let jobs = named_option(params, tasks, "_jobs", Type::TEXT_ARRAY, Envelope::job_name);
    let options = option_arguments(params, tasks);
    match queues[..] {
        [queue] if options.is_empty() && tasks.iter().all(|envelope| !envelope.task.silent) => {
            format!("pgwake.enqueue_plain({}, {payloads}, {wait}{jobs})", params.add(queue, Type::TEXT))
        }
        _ => {
            let (queues, notify) =
                (params.add(queues, Type::TEXT_ARRAY), params.add(notify_flags(tasks), Type::BOOL_ARRAY));
            format!("pgwake.enqueue_tasks({queues}, {payloads}, {wait}, {notify}{jobs}{options})")
        }
    }
}

/// The named arguments of `enqueue_tasks` for the options that any of the tasks has.
fn option_arguments<'a>(params: &mut Params<'a>, tasks: &[&'a Envelope]) -> String {
    let attempts = |e: &Envelope| e.task.max_attempts.map(|n| i32::try_from(n).unwrap_or(i32::MAX));
    let replaces = |e: &Envelope| (e.task.options().on_duplicate == OnDuplicate::Replace).then_some(true);
    let expires_in = |e: &Envelope| match e.task.options().expiry? {
        Expiry::In(time) => Some(to_seconds(time)),
        Expiry::At(_) => None,
    };
    let expires_at = |e: &Envelope| match e.task.options().expiry? {
        Expiry::In(_) => None,
        Expiry::At(time) => Some(time),
    };
    [
        named_option(params, tasks, "_keys", Type::TEXT_ARRAY, Envelope::key),
        named_option(params, tasks, "_delays", Type::FLOAT8_ARRAY, |e| e.delay().map(to_seconds)),
        named_option(params, tasks, "_run_ats", Type::TIMESTAMPTZ_ARRAY, Envelope::run_at),
        named_option(params, tasks, "_priorities", Type::INT2_ARRAY, |e| e.task.priority),
        named_option(params, tasks, "_max_attempts", Type::INT4_ARRAY, attempts),
        named_option(params, tasks, "_dedup_keys", Type::TEXT_ARRAY, Envelope::dedup_key),
        named_option(params, tasks, "_dedup_windows", Type::FLOAT8_ARRAY, |e| e.task.dedup_window.map(to_seconds)),
        named_option(params, tasks, "_keeps", Type::FLOAT8_ARRAY, |e| e.task.keep.map(to_seconds)),
        named_option(params, tasks, "_headers", Type::TEXT_ARRAY, |e| e.task.options().headers.to_array_literal()),
        named_option(params, tasks, "_tenants", Type::TEXT_ARRAY, Envelope::tenant),
        named_option(params, tasks, "_expires_in", Type::FLOAT8_ARRAY, expires_in),
        named_option(params, tasks, "_expires_at", Type::TIMESTAMPTZ_ARRAY, expires_at),
        named_option(params, tasks, "_replaces", Type::BOOL_ARRAY, replaces),
        named_option(params, tasks, "_max_delays", Type::FLOAT8_ARRAY, |e| e.task.options().max_delay.map(to_seconds)),
        named_option(params, tasks, "_group_ids", Type::INT8_ARRAY, |e| e.task.options().group.map(i64::from)),
        named_option(params, tasks, "_after_groups", Type::INT8_ARRAY, |e| e.task.options().after_group.map(i64::from)),
        named_option(params, tasks, "_require_success", Type::BOOL_ARRAY, |e| {
            e.task.options().require_success.then_some(true)
        }),
        new_group_arguments(params, tasks),
    ]
    .concat()
}

/// One option of all the tasks as `, name => $n`. It is empty if no task has the option.
fn named_option<'a, T: ToSql + Sync + 'a>(
    params: &mut Params<'a>,
    tasks: &[&'a Envelope],
    name: &str,
    sql_type: Type,
    option: impl Fn(&'a Envelope) -> Option<T>,
) -> String {
    sparse(tasks, option).map_or_else(String::new, |values| format!(", {name} => {}", params.add(values, sql_type)))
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

pub(crate) fn enqueued(row: &postgres::Row) -> Result<Vec<Enqueued>> {
    let mut duplicates = column::<Option<Vec<Option<&str>>>>(row, "duplicates")?.unwrap_or_default().into_iter();
    let action = |word| if word == "replaced" { OnDuplicate::Replace } else { OnDuplicate::Keep };
    let enqueued = |id: i64| Enqueued { id: id.into(), duplicate: duplicates.next().flatten().map(action) };
    Ok(column::<Vec<i64>>(row, "ids")?.into_iter().map(enqueued).collect())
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
        let row = self.0.query_one(connection, &sql, &params.list())?;
        Ok(split_replies(requests, enqueued(&row)?))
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
        let sql = format!("SELECT * FROM {}", enqueue_call(&mut params, &Vec::from_iter(&tasks), Locks::Wait));
        enqueued(&self.wrote(self.schema.query_in(client, &sql, &params.list()))?)
    }
}

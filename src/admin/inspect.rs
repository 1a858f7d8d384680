//! Reading: statistics, tasks, listings and outcomes.

use postgres::Row;
use postgres::types::{FromSqlOwned, Type};

use super::attempt::{Attempt, WaitReason};
use super::outcome::Outcome;
use super::queue_info::QueueInfo;
use super::task_info::TaskInfo;
use crate::broker::Stats;
use crate::claim::stats_from;
use crate::db::{Connection, Deadline, Param, Retry, column};
use crate::error::{Error, Result};
use crate::store::{Schema, Store};
use crate::task::{Headers, Payload, Progress, State, TaskId};

/// A listing returns at most this much of each payload and result.
const PREVIEW_BYTES: i32 = 4 << 10;

/// The queues that one statement counts exactly. More could keep it running for seconds.
const QUEUES_AT_ONCE: usize = 25;

fn attempts_from(row: &Row) -> Result<Vec<Attempt>> {
    let numbers: Vec<i32> = list(row, "failed_attempts")?;
    let (workers, starts) = (list(row, "failed_workers")?, list(row, "failed_starts")?);
    let (ends, errors) = (list(row, "failed_ends")?, list::<Option<String>>(row, "failed_errors")?);
    let attempts = numbers.into_iter().zip(workers).zip(starts).zip(ends).zip(errors);
    Ok(Vec::from_iter(attempts.map(|((((number, worker), started_at), ended_at), error)| Attempt {
        number: number.unsigned_abs(),
        worker,
        started_at,
        ended_at,
        error: error.unwrap_or_default(),
    })))
}

/// Reads an array, for which NULL means empty.
fn list<T: FromSqlOwned>(row: &Row, name: &str) -> Result<Vec<T>> {
    column::<Option<Vec<T>>>(row, name).map(Option::unwrap_or_default)
}

fn task_from(row: &Row) -> Result<TaskInfo> {
    let count = |name| column(row, name).map(i32::unsigned_abs);
    let group = |name| column::<Option<i64>>(row, name).map(|id| id.map(Into::into));
    let (reason, waits_for) = (column::<Option<&str>>(row, "reason")?, column(row, "waits_for")?);
    Ok(TaskInfo {
        id: column::<i64>(row, "id")?.into(),
        queue: column(row, "queue")?,
        key: column(row, "key")?,
        state: column::<&str>(row, "state")?.parse()?,
        attempt: count("attempt")?,
        max_attempts: count("max_attempts")?,
        priority: column(row, "priority")?,
        payload: Payload(column(row, "payload")?),
        payload_size: count("payload_size")? as usize,
        last_error: column(row, "last_error")?,
        result: column::<Option<_>>(row, "result")?.map(Payload),
        created_at: column(row, "created_at")?,
        due_at: column(row, "due_at")?,
        finished_at: column(row, "finished_at")?,
        job: column(row, "job")?,
        headers: Headers::from_pairs(list(row, "headers")?),
        tenant: column(row, "tenant")?,
        dedup_key: column(row, "dedup_key")?,
        expires_at: column(row, "expires_at")?,
        group: group("group_id")?,
        after_group: group("after_group")?,
        worker: column(row, "worker")?,
        started_at: column(row, "started_at")?,
        lease_until: column(row, "lease_until")?,
        progress: Progress::from_columns(column(row, "progress_count")?, column(row, "progress_note")?),
        wait_reason: reason.and_then(|name| WaitReason::from_columns(name, waits_for)),
        attempts: attempts_from(row)?,
    })
}

fn queue_from(row: &Row) -> Result<QueueInfo> {
    let count = |name| column(row, name).map(i64::unsigned_abs);
    Ok(QueueInfo {
        name: column(row, "name")?,
        stats: stats_from(row)?,
        running: count("running")?,
        scheduled: count("scheduled")?,
        dead: count("dead")?,
        paused: column(row, "paused")?,
        is_exact: column(row, "is_exact")?,
        is_held: column(row, "is_held")?,
        is_unserved: column(row, "is_unserved")?,
    })
}

impl Schema {
    /// Reads those of the tasks that are stored, as a listing shows them.
    pub(crate) fn previews(&self, connection: &mut Connection, ids: &[i64]) -> Result<Vec<TaskInfo>> {
        let sql = "SELECT * FROM pgwake.task_details($1, $2, false)";
        let rows = self.query(connection, sql, &[(&ids, Type::INT8_ARRAY), (&PREVIEW_BYTES, Type::INT4)])?;
        rows.iter().map(task_from).collect()
    }
}

impl Store {
    pub fn describe(&self, deadline: Deadline<'_>, queue: &str, keyed: bool) -> Result<Stats> {
        let queue = queue.to_owned();
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.queue_stats($1, $2)";
            stats_from(&schema.query_one(connection, sql, &[(&queue, Type::TEXT), (&keyed, Type::BOOL)])?)
        })
    }

    /// Counts the named queues, or all. It is exact up to 10,000 tasks, unless it `prefers_sample`.
    pub fn overview(
        &self,
        deadline: Deadline<'_>,
        names: Option<Vec<String>>,
        prefers_sample: bool,
    ) -> Result<Vec<QueueInfo>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.queue_overview($1, $2)";
            schema
                .query(connection, sql, &[(&names, Type::TEXT_ARRAY), (&prefers_sample, Type::BOOL)])?
                .iter()
                .map(queue_from)
                .collect()
        })
    }

    pub fn all_queues(&self) -> Result<Vec<QueueInfo>> {
        let deadline = self.default_deadline();
        let mut queues = self.overview(deadline, None, true)?;
        for estimated in Vec::from_iter(queues.iter_mut().filter(|queue| !queue.is_exact)).chunks_mut(QUEUES_AT_ONCE) {
            for counted in
                self.overview(deadline, Some(estimated.iter().map(|queue| queue.name.clone()).collect()), false)?
            {
                if let Some(queue) = estimated.iter_mut().find(|queue| queue.name == counted.name) {
                    **queue = counted;
                }
            }
        }
        Ok(queues)
    }

    /// Whether the overview would list this queue. It counts no task.
    pub fn has_record_of(&self, queue: &str) -> Result<bool> {
        let queue = queue.to_owned();
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT $1 = ANY (pgwake.known_queues())";
            column(&schema.query_one(connection, sql, &[(&queue, Type::TEXT)])?, 0)
        })
    }

    pub fn task(&self, id: TaskId) -> Result<Option<TaskInfo>> {
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.task_details(ARRAY[$1], 2147483646, true)";
            schema.query(connection, sql, &[(&id.get(), Type::INT8)])?.first().map(task_from).transpose()
        })
    }

    /// Reads tasks for a listing. It leaves out those that have left `states` since their ids were found.
    pub(crate) fn previews(
        &self,
        deadline: Deadline<'_>,
        ids: Vec<i64>,
        states: Vec<&'static str>,
    ) -> Result<Vec<TaskInfo>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.task_details($1, $2, false) WHERE state = ANY ($3)";
            let params: [Param<'_>; 3] =
                [(&ids, Type::INT8_ARRAY), (&PREVIEW_BYTES, Type::INT4), (&states, Type::TEXT_ARRAY)];
            schema.query(connection, sql, &params)?.iter().map(task_from).collect()
        })
    }

    /// Reads a task's outcome, which is `None` while the task is unfinished.
    pub fn outcome(&self, deadline: Deadline<'_>, id: TaskId) -> Result<Option<Outcome>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let rows = schema.query(
                connection,
                "SELECT state, kept, last_error, result FROM pgwake.outcome(ARRAY[$1])",
                &[(&id.get(), Type::INT8)],
            )?;
            let Some(row) = rows.first() else {
                return Err(Error::invalid(
                    "it is not stored: the id is wrong, or its outcome has expired or had no keep option",
                ));
            };
            match column::<&str>(row, 0)?.parse()? {
                State::Done => Ok(Some(Outcome::Done(column::<Option<_>>(row, 3)?.unwrap_or_default()))),
                State::Dead => Ok(Some(Outcome::Dead(column::<Option<_>>(row, 2)?.unwrap_or_default()))),
                State::Cancelled => Ok(Some(Outcome::Cancelled)),
                _ if column(row, 1)? => Ok(None),
                _ => Err(Error::invalid("its outcome will not be kept; enqueue it with the keep option")),
            }
        })
    }
}

//! Reading: statistics, tasks, listings and outcomes.

use std::collections::HashMap;
use std::time::SystemTime;

use postgres::Row;
use postgres::types::Type;

use super::{Schema, Store};
use crate::db::{Connection, Deadline, Retry, column};
use crate::error::{Error, ErrorKind, Result};
use crate::info::{Outcome, QueueInfo, Stats, TaskInfo};
use crate::task::{Payload, State, TaskId};
use crate::time::from_seconds;

/// A listing returns at most this much of each payload and result.
const PREVIEW_BYTES: i32 = 4 << 10;

/// A position in a [listing](crate::Queue::list).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    as_of: SystemTime,
    keyed: bool,
    priority: Option<i16>,
    at: SystemTime,
    id: i64,
}

pub(super) fn stats_from(figures: Vec<f64>) -> Stats {
    let figure = |index: usize| figures.get(index).copied().unwrap_or_default();
    Stats {
        backlog: figure(0) as u64,
        backlog_age: from_seconds(figure(1)),
        add_rate: figure(2),
        dispatch_rate: figure(3),
    }
}

fn state_from(name: &str) -> Result<State> {
    let problem = || format!("the task is in the state {name:?}, which this program does not know; upgrade pgwake");
    name.parse().map_err(|_| Error::new(ErrorKind::Schema, problem()))
}

fn task_from(row: &Row) -> Result<TaskInfo> {
    let count = |index| column(row, index).map(i32::unsigned_abs);
    Ok(TaskInfo {
        id: column::<i64>(row, 0)?.into(),
        queue: column(row, 1)?,
        key: column(row, 2)?,
        state: state_from(column(row, 3)?)?,
        attempt: count(4)?,
        max_attempts: count(5)?,
        priority: column(row, 6)?,
        payload: Payload(column(row, 7)?),
        payload_size: count(8)? as usize,
        last_error: column(row, 9)?,
        result: column::<Option<_>>(row, 10)?.map(Payload),
        created_at: column(row, 11)?,
        due_at: column(row, 12)?,
        finished_at: column(row, 13)?,
    })
}

impl Schema {
    /// Reads those of the tasks that are stored, with at most `bytes` of each payload and result.
    fn inspect(&self, connection: &mut Connection, ids: &[i64], bytes: i32) -> Result<Vec<Row>> {
        let sql = "SELECT * FROM pgwake.inspect($1, $2)";
        self.query(connection, sql, &[(&ids, Type::INT8_ARRAY), (&bytes, Type::INT4)])
    }

    /// The names of the stored tasks' states. They are not parsed, because a newer schema may have more states.
    pub(super) fn states(&self, connection: &mut Connection, ids: &[TaskId]) -> Result<HashMap<TaskId, String>> {
        let rows = self.inspect(connection, &Vec::from_iter(ids.iter().map(|id| id.get())), 0)?;
        rows.iter().map(|row| Ok((column::<i64>(row, 0)?.into(), column(row, 3)?))).collect()
    }

    /// The ids of one page, and where the next starts unless this is the last.
    pub(super) fn page(
        &self,
        connection: &mut Connection,
        queue: &str,
        state: State,
        size: usize,
        after: Option<&Cursor>,
    ) -> Result<(Vec<i64>, Option<Cursor>)> {
        let row = self.query_one(
            connection,
            "SELECT * FROM pgwake.page($1, $2, $3, $4, $5, $6, $7, $8)",
            &[
                (&queue, Type::TEXT),
                (&state.as_str(), Type::TEXT),
                (&i32::try_from(size).unwrap_or(i32::MAX), Type::INT4),
                (&after.map(|cursor| cursor.as_of), Type::TIMESTAMPTZ),
                (&after.map(|cursor| cursor.keyed), Type::BOOL),
                (&after.and_then(|cursor| cursor.priority), Type::INT2),
                (&after.map(|cursor| cursor.at), Type::TIMESTAMPTZ),
                (&after.map(|cursor| cursor.id), Type::INT8),
            ],
        )?;
        let ids: Vec<i64> = column(&row, 5)?;
        if ids.len() < size {
            return Ok((ids, None));
        }
        let (as_of, keyed, priority) = (column(&row, 0)?, column(&row, 1)?, column(&row, 2)?);
        Ok((ids, Some(Cursor { as_of, keyed, priority, at: column(&row, 3)?, id: column(&row, 4)? })))
    }
}

impl Store {
    pub fn describe(&self, deadline: Deadline<'_>, queue: &str, keyed: bool) -> Result<Stats> {
        let queue = queue.to_owned();
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT pgwake.describe($1, $2)";
            column(&schema.query_one(connection, sql, &[(&queue, Type::TEXT), (&keyed, Type::BOOL)])?, 0)
                .map(stats_from)
        })
    }

    pub fn overview(&self, queue: &str) -> Result<QueueInfo> {
        let name = queue.to_owned();
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let row = schema.query_one(connection, "SELECT * FROM pgwake.overview($1)", &[(&name, Type::TEXT)])?;
            let count = |index| column(&row, index).map(i64::unsigned_abs);
            Ok(QueueInfo {
                name: name.clone(),
                stats: stats_from(column(&row, 0)?),
                running: count(1)?,
                scheduled: count(2)?,
                dead: count(3)?,
                paused: column(&row, 4)?,
            })
        })
    }

    pub fn queue_names(&self) -> Result<Vec<String>> {
        self.call(self.default_deadline(), Retry::Harmless, |schema, connection| {
            schema
                .query(connection, "SELECT * FROM pgwake.queue_names()", &[])?
                .iter()
                .map(|row| column(row, 0))
                .collect()
        })
    }

    pub fn task(&self, id: TaskId) -> Result<Option<TaskInfo>> {
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            schema.inspect(connection, &[id.get()], i32::MAX - 1)?.first().map(task_from).transpose()
        })
    }

    pub fn list(
        &self,
        queue: &str,
        state: State,
        size: usize,
        after: Option<Cursor>,
    ) -> Result<(Vec<TaskInfo>, Option<Cursor>)> {
        let queue = queue.to_owned();
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let (ids, next) = schema.page(connection, &queue, state, size, after.as_ref())?;
            let mut rows = schema.inspect(connection, &ids, PREVIEW_BYTES)?;
            // A task may have changed its state between the two statements.
            rows.retain(|row| column::<&str>(row, 3).is_ok_and(|name| name == state.as_str()));
            Ok((rows.iter().map(task_from).collect::<Result<_>>()?, next))
        })
    }

    /// Reads a task's outcome, which is `None` while the task is unfinished.
    pub fn outcome(&self, deadline: Deadline<'_>, id: TaskId) -> Result<Option<Outcome>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let rows = schema.query(connection, "SELECT * FROM pgwake.outcome($1)", &[(&id.get(), Type::INT8)])?;
            let Some(row) = rows.first() else { return Ok(Some(Outcome::Unknown)) };
            match state_from(column(row, 0)?)? {
                State::Done => Ok(Some(Outcome::Done(column::<Option<_>>(row, 3)?.unwrap_or_default()))),
                State::Dead => Ok(Some(Outcome::Dead(column::<Option<_>>(row, 2)?.unwrap_or_default()))),
                State::Cancelled => Ok(Some(Outcome::Cancelled)),
                _ if column(row, 1)? => Ok(None),
                _ => Err(Error::invalid("its outcome will not be kept; enqueue it with the keep option")),
            }
        })
    }
}

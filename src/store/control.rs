//! The statements that cancel, pause, retry dead tasks and purge.

use std::time::Duration;

use postgres::GenericClient;
use postgres::types::Type;

use super::{Schema, SettleResult, Store};
use crate::db::{Connection, Retry, column};
use crate::error::{Error, Result};
use crate::task::{State, TaskId};
use crate::time::to_seconds;

/// The number of tasks in each transaction of a bulk operation.
const STEP: usize = 500;

impl Schema {
    fn retry_dead(&self, connection: &mut Connection, ids: &[i64]) -> Result<i64> {
        column(
            &self.query_one(connection, "SELECT * FROM pgwake.retry_dead($1)", &[(&ids, Type::INT8_ARRAY)])?,
            "retried",
        )
    }
}

impl Store {
    pub fn cancel(&self, id: TaskId) -> Result<bool> {
        self.wrote(self.call_with_doubt(
            self.default_deadline(),
            Retry::Idempotent,
            move |schema, connection, in_doubt| {
                let row =
                    schema.query_one(connection, "SELECT pgwake.cancel_one($1, false)", &[(&id.get(), Type::INT8)])?;
                match SettleResult::parse(column(&row, 0)?).fail_if_locked()? {
                    SettleResult::Unknown => Err(Error::unknown_reply()),
                    // The task may have finished because the earlier try cancelled it.
                    SettleResult::Lost if in_doubt => Ok(schema
                        .states(connection, &[id])?
                        .get(&id)
                        .is_some_and(|state| state == State::Cancelled.as_str())),
                    result => Ok(result == SettleResult::Done),
                }
            },
        ))
    }

    pub fn cancel_in(&self, client: &mut impl GenericClient, id: TaskId) -> Result<bool> {
        column(&self.wrote(self.schema.query_in(client, "SELECT pgwake.cancel($1)", &[(&id.get(), Type::INT8)]))?, 0)
    }

    pub fn set_paused(&self, queue: &str, paused: bool) -> Result<()> {
        let queue = queue.to_owned();
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            schema
                .query(connection, "SELECT pgwake.set_paused($1, $2)", &[(&queue, Type::TEXT), (&paused, Type::BOOL)])
                .map(drop)
        })
    }

    pub fn set_keep_dead(&self, queue: &str, time: Option<Duration>) -> Result<()> {
        let (queue, seconds) = (queue.to_owned(), time.map(to_seconds));
        self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let sql = "SELECT pgwake.set_keep_dead($1, $2)";
            schema.query(connection, sql, &[(&queue, Type::TEXT), (&seconds, Type::FLOAT8)]).map(drop)
        })
    }

    pub fn retry_dead(&self, id: TaskId) -> Result<bool> {
        self.wrote(self.call(self.default_deadline(), Retry::Never, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.retry_dead($1)";
            let row = schema.query_one(connection, sql, &[(&vec![id.get()], Type::INT8_ARRAY)])?;
            match column::<Option<i64>>(&row, "blocked_by")? {
                Some(holder) => {
                    Err(Error::invalid(format!("its dedup key now belongs to task {holder}, which is unfinished")))
                }
                None => Ok(column::<i64>(&row, "retried")? > 0),
            }
        }))
    }

    pub fn retry_all_dead(&self, queue: &str) -> Result<u64> {
        self.in_steps(queue, State::Dead, |schema, connection, ids, _| schema.retry_dead(connection, ids))
    }

    pub fn purge(&self, queue: &str, state: State) -> Result<u64> {
        self.in_steps(queue, state, |schema, connection, ids, state| {
            let sql = "SELECT pgwake.purge($1, $2)";
            column(&schema.query_one(connection, sql, &[(&ids, Type::INT8_ARRAY), (&state.as_str(), Type::TEXT)])?, 0)
        })
    }

    /// Applies `step` to each page of the tasks that were in `state` at the start, and sums its counts.
    fn in_steps(
        &self,
        queue: &str,
        state: State,
        step: fn(&Schema, &mut Connection, &[i64], State) -> Result<i64>,
    ) -> Result<u64> {
        let (mut total, mut after) = (0, None);
        loop {
            let queue = queue.to_owned();
            let (count, next) =
                self.wrote(self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
                    let (ids, next) = schema.page(connection, &queue, state, STEP, after.as_ref())?;
                    Ok((step(schema, connection, &ids, state)?, next))
                }))?;
            total += count.unsigned_abs();
            if next.is_none() {
                return Ok(total);
            }
            after = next;
        }
    }
}

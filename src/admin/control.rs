//! The statements that cancel or retry one task, and change a queue's settings.

use std::time::Duration;

use postgres::GenericClient;
use postgres::types::Type;

use crate::db::{Retry, column};
use crate::error::{Error, Result};
use crate::settle::SettleResult;
use crate::store::Store;
use crate::task::{State, TaskId};
use crate::time::to_seconds;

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
}

//! The statements that cancel one task, and change a queue's settings.

use std::time::Duration;

use postgres::types::Type;

use crate::db::{Deadline, Executor, JsonObject, Retry, column};
use crate::error::Result;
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
                let row = schema.query_one(connection, "SELECT pgwake.try_cancel($1)", &[(&id.get(), Type::INT8)])?;
                match SettleResult::parse(column(&row, 0)?)?.fail_if_locked()? {
                    // The task may have finished because the earlier try cancelled it.
                    SettleResult::Lost if in_doubt => {
                        Ok(schema.states(connection, &[id])?.get(&id) == Some(&State::Cancelled))
                    }
                    result => Ok(result == SettleResult::Done),
                }
            },
        ))
    }

    pub fn cancel_in<D>(&self, client: &mut impl Executor<D>, id: TaskId) -> Result<bool> {
        self.wrote(self.schema.query_in(client, "SELECT pgwake.cancel($1)", &[(&id.get(), Type::INT8)]))?.get(0)
    }

    pub fn set_paused(&self, queue: &str, paused: bool) -> Result<()> {
        self.change_queue(self.default_deadline(), queue, JsonObject::default().setting("paused", Some(paused)))
    }

    pub fn set_keep_dead(&self, queue: &str, time: Option<Duration>) -> Result<()> {
        self.change_queue(
            self.default_deadline(),
            queue,
            JsonObject::default().setting("keep_dead", time.map(to_seconds)),
        )
    }

    /// Sets those of a queue's settings that `change` names.
    pub fn change_queue(&self, deadline: Deadline<'_>, queue: &str, change: JsonObject) -> Result<()> {
        let (queue, change) = (queue.to_owned(), change.to_string());
        self.call(deadline, Retry::Idempotent, move |schema, connection| {
            let sql = "SELECT pgwake.change_queue($1, $2::pg_catalog.jsonb)";
            schema.query(connection, sql, &[(&queue, Type::TEXT), (&change, Type::TEXT)]).map(drop)
        })
    }
}

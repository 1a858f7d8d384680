//! The statement that reschedules a task.

use postgres::types::Type;

use super::reschedule::Reschedule;
use crate::db::{Param, Retry, column};
use crate::error::Result;
use crate::settle::SettleResult;
use crate::store::Store;
use crate::task::TaskId;
use crate::time::to_seconds;

impl Store {
    /// It is never sent twice, because the task may have started after the first try made it due.
    pub fn reschedule(&self, id: TaskId, change: Reschedule) -> Result<bool> {
        change.check()?;
        self.wrote(self.call(self.default_deadline(), Retry::Never, move |schema, connection| {
            let params: [Param<'_>; 4] = [
                (&id.get(), Type::INT8),
                (&change.delay.map(to_seconds), Type::FLOAT8),
                (&change.run_at, Type::TIMESTAMPTZ),
                (&change.priority, Type::INT2),
            ];
            let row = schema.query_one(connection, "SELECT pgwake.reschedule_task($1, $2, $3, $4)", &params)?;
            Ok(SettleResult::parse(column(&row, 0)?)?.fail_if_locked()? == SettleResult::Done)
        }))
    }
}

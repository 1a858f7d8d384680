//! Whether a queue has unfinished work, and which of it is oldest.

use std::ops::RangeInclusive;

use postgres::types::Type;

use crate::broker::{Kind, Queue};
use crate::db::{Param, Retry, column};
use crate::error::Result;
use crate::task::TaskId;

impl<K: Kind> Queue<K> {
    /// Whether any task of this handle's kind is scheduled, ready or running.
    pub fn has_unfinished(&self) -> Result<bool> {
        let contents = self.store().queue_contents(self.store().default_deadline(), &[(self.name().into(), K::KEYED)]);
        Ok(contents
            .map_err(self.doing("reading"))?
            .iter()
            .any(|contents| contents.has_own_kind || contents.has_stuck_followers))
    }

    /// The lowest of `ids` that belongs to an unfinished task of this queue and kind. A task that was enqueued for
    /// later counts only once it is due. Use it to deliver results in order.
    pub fn first_unfinished(&self, ids: RangeInclusive<TaskId>) -> Result<Option<TaskId>> {
        let (name, first, last) = (self.name().to_owned(), ids.start().get(), ids.end().get());
        let found = self.store().call(self.store().default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT pg_catalog.min(id) FROM pgwake.tasks \
                       WHERE id BETWEEN $1 AND $2 AND queue = $3 AND (key IS NOT NULL) = $4 AND finished_at IS NULL \
                       AND (attempt > 0 OR state <> 'scheduled')";
            let params: [Param<'_>; 4] =
                [(&first, Type::INT8), (&last, Type::INT8), (&name, Type::TEXT), (&K::KEYED, Type::BOOL)];
            column::<Option<i64>>(&schema.query_one(connection, sql, &params)?, 0)
        });
        Ok(found.map_err(self.doing("reading"))?.map(TaskId::from))
    }
}

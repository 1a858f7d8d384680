//! One step of a bulk operation, whose count stays exact when a reply is lost.

use postgres::types::Type;

use super::bulk::BulkAction;
use super::filter::Filter;
use crate::db::{Deadline, Param, Retry, column};
use crate::enqueue::Locks;
use crate::error::Result;
use crate::random::random_bits;
use crate::store::Store;

impl Store {
    /// Those of the tasks that are running.
    pub(super) fn running_among(&self, deadline: Deadline<'_>, ids: Vec<i64>) -> Result<Vec<i64>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT id FROM pgwake.states_of($1) WHERE state = 'running'";
            schema.query(connection, sql, &[(&ids, Type::INT8_ARRAY)])?.iter().map(|row| column(row, 0)).collect()
        })
    }

    /// Those of the tasks whose queue, payload and headers still match `filter`, in the same order.
    pub(super) fn still_matching(&self, deadline: Deadline<'_>, ids: Vec<i64>, filter: Filter) -> Result<Vec<i64>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let headers = Vec::from_iter(filter.headers.iter().flat_map(|(name, value)| [name, value]));
            let params: [Param<'_>; 4] = [
                (&ids, Type::INT8_ARRAY),
                (&filter.queue, Type::TEXT),
                (&filter.payload_part, Type::BYTEA),
                (&headers, Type::TEXT_ARRAY),
            ];
            column(&schema.query_one(connection, "SELECT pgwake.still_matching($1, $2, $3, $4)", &params)?, 0)
        })
    }

    /// Applies `action` to those of the tasks that are still in one of `states`, and returns how many.
    pub fn apply(
        &self,
        deadline: Deadline<'_>,
        action: BulkAction,
        ids: Vec<i64>,
        states: Vec<&'static str>,
        locks: Locks,
    ) -> Result<u64> {
        let action = match action {
            BulkAction::Retry => "retry",
            BulkAction::RunNow => "run",
            BulkAction::Cancel => "cancel",
            BulkAction::Purge => "purge",
        };
        // The server records the step under this number, so a second try learns what the first one did.
        let step = random_bits().cast_signed();
        self.wrote(self.call(deadline, Retry::Idempotent, move |schema, connection| {
            let params: [Param<'_>; 5] = [
                (&step, Type::INT8),
                (&action, Type::TEXT),
                (&ids, Type::INT8_ARRAY),
                (&states, Type::TEXT_ARRAY),
                (&(locks == Locks::Wait), Type::BOOL),
            ];
            let row = schema.query_one(connection, "SELECT pgwake.repair_tasks($1, $2, $3, $4, $5)", &params)?;
            column(&row, 0).map(i64::unsigned_abs)
        }))
    }
}

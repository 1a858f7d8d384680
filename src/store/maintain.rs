//! The statement that does one round of upkeep.

use std::time::Duration;

use postgres::types::Type;

use super::Store;
use crate::db::{Deadline, Retry, column};
use crate::error::Result;
use crate::time::from_seconds;

impl Store {
    /// Does one bounded round for a consumer of `queues`. Returns how soon the next is needed, if that is known.
    pub fn maintain(&self, deadline: Deadline<'_>, queues: Vec<String>) -> Result<Option<Duration>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT pgwake.maintain($1) FROM pgwake.sample_backlogs()";
            let row = schema.query_one(connection, sql, &[(&queues, Type::TEXT_ARRAY)])?;
            Ok(column::<Option<f64>>(&row, 0)?.map(from_seconds))
        })
    }
}

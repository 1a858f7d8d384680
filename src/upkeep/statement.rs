//! The statement that does one round of upkeep.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use postgres::types::Type;

use super::heartbeat::heartbeat_call;
use crate::db::{Deadline, Params, Retry, column};
use crate::error::Result;
use crate::store::Store;
use crate::time::from_seconds;

impl Store {
    /// Does one bounded round for a consumer of `queues`. Returns how soon the next is needed, if that is known.
    ///
    /// The same statement stores the workers' heartbeats and, with `samples`, a sample of the backlogs.
    pub fn maintain(&self, deadline: Deadline<'_>, queues: Vec<String>, samples: bool) -> Result<Option<Duration>> {
        let (heartbeats, _sending) = self.heartbeats().take_due();
        let (needed_in, similar_workers) = self.call(deadline, Retry::Harmless, move |schema, connection| {
            let mut params = Params::default();
            let (names, heartbeats) = (params.add(&queues, Type::TEXT_ARRAY), heartbeat_call(&mut params, &heartbeats));
            let sample = if samples { " FROM pgwake.sample_backlogs()" } else { "" };
            let sql = format!("SELECT pgwake.maintain({names}), {heartbeats}{sample}");
            let row = match schema.query_one(connection, &sql, &params.list()) {
                // Upkeep must go on even if, say, the database's encoding cannot store a worker's label.
                Err(error) if !error.is_transient() => {
                    log::debug!("the upkeep is tried again without heartbeats and samples: {error}");
                    schema.query_one(
                        connection,
                        "SELECT pgwake.maintain($1), NULL::integer",
                        &[(&queues, Type::TEXT_ARRAY)],
                    )?
                }
                row => row?,
            };
            Ok((column::<Option<f64>>(&row, 0)?.map(from_seconds), column::<Option<i32>>(&row, 1)?))
        })?;
        similar_workers.inspect(|count| self.heartbeats().similar_workers.store(count.unsigned_abs(), Relaxed));
        Ok(needed_in.into_iter().chain(self.heartbeats().is_settling().then_some(Duration::from_secs(1))).min())
    }
}

//! Tasks that died because their last lease ran out. Their holder is gone, so whoever finds them reports them.

use std::sync::Arc;

use postgres::Row;

use super::subject::Subject;
use crate::db::column;
use crate::error::{Error, Result};
use crate::task::Details;

/// The error that the SQL function `record_failures` stores for such an attempt.
pub(crate) const LAPSED: &str = "the lease ran out: its holder crashed, stalled or dropped it";

/// Reads the column `deaths`, which the SQL function `deaths_among` fills, and logs each. Each comes with its queue.
pub(crate) fn log_deaths(row: &Row) -> Result<Vec<(String, Subject)>> {
    let values = column::<Option<Vec<Option<&str>>>>(row, "deaths")?.unwrap_or_default();
    let death = |values: &[Option<&str>]| {
        let &[Some(id), Some(attempt), Some(queue), job, tenant] = values else {
            return Err(Error::unexpected(&format!("{values:?}")));
        };
        let details = Details { job: job.map(String::from), tenant: tenant.map(String::from), ..Details::default() };
        let subject = Subject {
            id: id.parse().map_err(|_| Error::unexpected(id))?,
            attempt: attempt.parse().map_err(|_| Error::unexpected(attempt))?,
            details: Some(Arc::new(details)),
        };
        log::error!("{} is dead: {LAPSED:?}", subject.in_queue(queue));
        Ok((queue.to_owned(), subject))
    };
    values.chunks(5).map(death).collect()
}

//! The statements that read metrics and time series.

use std::time::Duration;

use postgres::Row;
use postgres::types::Type;

use super::jobs::{Histogram, JobMetrics, TaskCounts};
use super::series::{Series, SeriesPoint};
use crate::db::{Retry, column};
use crate::error::Result;
use crate::store::Store;
use crate::time::{from_seconds, to_seconds};

fn counts_from(row: &Row) -> Result<TaskCounts> {
    let count = |name| column(row, name).map(i64::unsigned_abs);
    Ok(TaskCounts { done: count("done")?, failed: count("failed")?, dead: count("dead")?, expired: count("expired")? })
}

fn job_from(row: &Row) -> Result<JobMetrics> {
    let histogram = |counts, sum| -> Result<_> {
        let counts = column::<Vec<i64>>(row, counts)?.into_iter().map(i64::unsigned_abs).collect();
        // A sum over many tasks may well exceed the century at which other durations are cut.
        Ok(Histogram { counts, sum: Duration::try_from_secs_f64(column(row, sum)?).unwrap_or_default() })
    };
    Ok(JobMetrics {
        queue: column(row, "queue")?,
        job: column(row, "job")?,
        counts: counts_from(row)?,
        wait_time: histogram("wait_histogram", "wait_seconds")?,
        run_time: histogram("run_histogram", "run_seconds")?,
    })
}

fn point_from(row: &Row) -> Result<SeriesPoint> {
    Ok(SeriesPoint {
        at: column(row, "at")?,
        counts: counts_from(row)?,
        backlog: column::<Option<_>>(row, "backlog")?.map(i64::unsigned_abs),
        backlog_age: column::<Option<_>>(row, "backlog_age")?.map(from_seconds),
        running: column::<Option<_>>(row, "running")?.map(i64::unsigned_abs),
    })
}

impl Store {
    /// Without a `span`, it reads the totals.
    pub fn job_metrics(&self, queue: Option<&str>, span: Option<Duration>) -> Result<Vec<JobMetrics>> {
        let (queue, seconds) = (queue.map(str::to_owned), span.map(to_seconds));
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.job_metrics($1, $2)";
            let rows = schema.query(connection, sql, &[(&queue, Type::TEXT), (&seconds, Type::FLOAT8)])?;
            rows.iter().map(job_from).collect()
        })
    }

    pub fn series(&self, queue: Option<&str>, span: Duration) -> Result<Series> {
        let (queue, seconds) = (queue.unwrap_or_default().to_owned(), to_seconds(span));
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.time_series($1, $2)";
            let rows = schema.query(connection, sql, &[(&queue, Type::TEXT), (&seconds, Type::FLOAT8)])?;
            let step = rows.first().map_or(Ok(0), |row| column::<i32>(row, "step"))?;
            Ok(Series { step: from_seconds(step.into()), points: rows.iter().map(point_from).collect::<Result<_>>()? })
        })
    }

    pub fn sample_backlogs(&self) -> Result<()> {
        self.call(self.default_deadline(), Retry::Harmless, |schema, connection| {
            schema.query(connection, "SELECT pgwake.sample_backlogs()", &[]).map(drop)
        })
    }
}

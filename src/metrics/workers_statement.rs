//! The statement that lists the workers.

use postgres::Row;

use super::workers::WorkerInfo;
use crate::db::{Retry, column};
use crate::error::Result;
use crate::store::Store;
use crate::wake::WakeMode;

fn worker_from(row: &Row) -> Result<WorkerInfo> {
    let count = |name| column::<i32>(row, name).map(|count| count.unsigned_abs() as usize);
    let mut queues: Vec<String> = column(row, "plain_queues")?;
    queues.extend(column::<Vec<String>>(row, "keyed_queues")?);
    queues.sort();
    queues.dedup();
    Ok(WorkerInfo {
        name: column(row, "name")?,
        host: column(row, "host")?,
        pid: column::<Option<i64>>(row, "pid")?.and_then(|pid| pid.try_into().ok()).unwrap_or_default(),
        version: column(row, "version")?,
        label: column(row, "label")?,
        queues,
        threads: count("threads")?,
        busy_threads: count("busy_threads")?,
        wake_mode: match column(row, "wake_mode")? {
            "listening" => WakeMode::Listening,
            _ => WakeMode::Polling,
        },
        started_at: column(row, "started_at")?,
        seen_at: column(row, "seen_at")?,
        is_alive: column(row, "alive")?,
    })
}

impl Store {
    pub fn workers(&self) -> Result<Vec<WorkerInfo>> {
        self.call(self.default_deadline(), Retry::Harmless, |schema, connection| {
            let sql = "SELECT * FROM pgwake.workers ORDER BY host, pid, started_at, id";
            schema.query(connection, sql, &[])?.iter().map(worker_from).collect()
        })
    }
}

//! How far runs have come, and which of their jobs failed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use postgres::types::Type;

use super::calls::{argument, int8, query};
use super::output::JobResult;
use super::session::Run;
use crate::broker::Broker;
use crate::db::column;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::time::from_seconds;

/// A run, and the progress of one list of it.
#[derive(Clone)]
#[non_exhaustive]
pub struct RunInfo {
    /// The name of its queue.
    pub name: String,
    /// What its jobs do, unless an older release began it.
    pub command: Option<Vec<u8>>,
    /// Whether it is remembered after it has succeeded.
    pub is_kept: bool,
    /// The inputs that have been listed.
    pub total: u64,
    /// Those whose jobs have succeeded.
    pub done: u64,
    /// Those whose jobs have failed for good.
    pub failed: u64,
    /// Whether the run's latest list has been read to its end.
    pub is_list_whole: bool,
    /// Whether a process is still reading that list.
    pub is_being_listed: bool,
    /// The processes that were heard from in the last 5 s.
    pub processes: u64,
    /// The jobs that ended in a second, over the last five minutes. It is `None` while no process is at work.
    pub rate: Option<f64>,
    /// The time since a process was last at work.
    pub idle_for: Duration,
    store: Arc<Store>,
    id: i64,
    list: i64,
}

impl RunInfo {
    /// The name that users know it by, without the `run-` that the command gives its queues.
    pub fn short_name(&self) -> &str {
        self.name.strip_prefix("run-").unwrap_or(&self.name)
    }

    /// The inputs that are neither done nor failed.
    pub fn left(&self) -> u64 {
        self.total - self.done - self.failed
    }

    /// How long those will take at the current rate, if they are all known.
    pub fn time_left(&self) -> Option<Duration> {
        let rate = self.rate.filter(|_| self.is_list_whole && self.left() > 0)?;
        Duration::try_from_secs_f64(self.left() as f64 / rate).ok()
    }

    /// One word for where it stands: `running`, `stopped`, `failed` or `done`.
    pub fn state(&self) -> &'static str {
        match self {
            Self { processes: 1.., .. } => "running",
            _ if self.left() > 0 || !self.is_list_whole => "stopped",
            Self { failed: 1.., .. } => "failed",
            _ => "done",
        }
    }

    /// Reads up to `count` of the failed jobs whose numbers are over `after`, by number.
    pub fn failures(&self, after: u64, count: u16) -> Result<Vec<JobResult>> {
        let after = int8(i64::try_from(after).unwrap_or(i64::MAX));
        let arguments = vec![int8(self.id), int8(self.list), after, argument(i32::from(count), Type::INT4)];
        let rows = query(&self.store, "SELECT * FROM pgwake.failed_inputs($1, $2, $3, $4)", arguments)?;
        rows.iter().map(|row| JobResult::new(&self.store, row)).collect()
    }
}

#[doc(hidden)]
impl Broker {
    /// The runs that are remembered, the latest first, each with its latest list. It reads all their inputs.
    pub fn runs(&self) -> Result<Vec<RunInfo>> {
        progress(self.store(), None, None).map_err(|error| error.context("listing runs"))
    }

    /// One of those runs.
    pub fn run(&self, name: &str) -> Result<Option<RunInfo>> {
        let name = self.queue(name)?.name().into();
        Ok(progress(self.store(), Some(name), None).map_err(|error| error.context("reading a run"))?.pop())
    }
}

impl Run {
    /// The progress of this process's list, or of the latest list if it has only joined.
    pub fn progress(&self) -> Result<RunInfo> {
        progress(self.0.store(), None, Some(self.0.id))?.pop().ok_or_else(|| Error::invalid("the run was forgotten"))
    }
}

fn progress(store: &Arc<Store>, name: Option<String>, session: Option<i64>) -> Result<Vec<RunInfo>> {
    let arguments = vec![argument(name, Type::TEXT), argument(session, Type::INT8)];
    let info = |row| {
        let count = |name| column::<i64>(row, name).map(i64::unsigned_abs);
        Ok(RunInfo {
            name: column(row, "name")?,
            command: column(row, "command")?,
            is_kept: column(row, "is_kept")?,
            total: count("total")?,
            done: count("done")?,
            failed: count("failed")?,
            is_list_whole: column(row, "is_list_whole")?,
            is_being_listed: column(row, "is_being_listed")?,
            processes: count("processes")?,
            rate: (count("processes")? > 0).then_some(column(row, "rate")?),
            idle_for: from_seconds(column(row, "idle_for")?),
            store: store.clone(),
            id: column(row, "id")?,
            list: column(row, "list")?,
        })
    };
    query(store, "SELECT * FROM pgwake.run_progress($1, $2)", arguments)?.iter().map(info).collect()
}

/// Leaves out the command, which may hold a password.
impl fmt::Debug for RunInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("RunInfo");
        out.field("name", &self.name).field("total", &self.total).field("done", &self.done);
        out.field("failed", &self.failed).finish_non_exhaustive()
    }
}

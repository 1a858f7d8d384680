//! Serves a run's queue, and records how its jobs end.

use std::time::Duration;

use postgres::types::Type;

use super::calls::{argument, int8, query};
use super::ended::{EndedJob, Shown};
use super::session::{Run, Session};
use crate::broker::{Plain, Queue};
use crate::error::Result;
use crate::lease::Task;
use crate::worker::{Handler, PoolBuilder, QueueOptions, Worker};

/// The least time between two statements that record jobs. With a commit for every job of a millisecond, a server on
/// the same machine would take as much processor time as the jobs do. A crash repeats the jobs of about this time.
const RECORD_INTERVAL: Duration = Duration::from_millis(25);

/// Each job brings up to 64 KiB of output.
const JOBS_PER_STATEMENT: usize = 250;

impl Run {
    /// Starts on a worker that serves `queue`, which must be the run's. It stores what `handler` has
    /// [recorded](Self::record) before it settles the task, so a crash may repeat a job and cannot lose one.
    ///
    /// Unlike other workers, it claims last attempts ahead, since an input gets a new task if its holder dies. With
    /// one thread it claims nothing ahead, so that the jobs start in the order of the list.
    pub fn pool(&self, queue: &Queue, handler: impl Handler<Plain>) -> PoolBuilder {
        let session = self.0.clone();
        let pool = Worker::pool().before_settling(RECORD_INTERVAL, move || session.store_ended_jobs());
        pool.queue_with(queue, QueueOptions::new().prefetch_last_attempts(), handler)
    }

    /// The number of the input that `task` is for, or `None` if this run did not enqueue the task.
    pub fn number_of(&self, task: &Task) -> Option<u64> {
        task.header("run").filter(|run| run.parse() == Ok(self.0.run)).and(task.header("run-job"))?.parse().ok()
    }

    /// Notes how a job ended. It does no I/O; call it in the handler of the run's [worker](Self::pool).
    pub fn record(&self, job: EndedJob) {
        self.0.ended_jobs.lock().push(job);
    }

    /// Notes that the stored output of these inputs has been printed.
    pub fn mark_shown(&self, numbers: &[u64], shown: Shown) -> Result<()> {
        let numbers = argument(Vec::from_iter(numbers.iter().map(|number| number.cast_signed())), Type::INT8_ARRAY);
        let arguments = vec![int8(self.0.id), numbers, int8(shown.place), int8(shown.length.cast_signed())];
        query(self.0.store(), "SELECT pgwake.mark_shown($1, $2, $3, $4)", arguments).map(drop)
    }

    /// Notes that a file holds only what was printed to it up to the length in `left`.
    pub fn mark_truncated(&self, left: Shown) -> Result<()> {
        let others = [int8(left.place), int8(left.length.cast_signed())];
        self.0.in_steps("SELECT pgwake.unmark_shown($1, $2, $3, $4, $5)", &others).map(drop)
    }
}

impl Session {
    fn store_ended_jobs(&self) -> Result<()> {
        // The lock is not held during a statement, since handlers would then wait for the server.
        let mut jobs = std::mem::take(&mut *self.ended_jobs.lock());
        while !jobs.is_empty() {
            let count = jobs.len().min(JOBS_PER_STATEMENT);
            if let Err(error) = self.store_jobs(&jobs[..count]) {
                self.ended_jobs.lock().splice(..0, jobs);
                return Err(error.context("recording jobs"));
            }
            jobs.drain(..count);
        }
        Ok(())
    }

    fn store_jobs(&self, jobs: &[EndedJob]) -> Result<()> {
        let numbers =
            |of: fn(&EndedJob) -> Option<i64>| argument(Vec::from_iter(jobs.iter().map(of)), Type::INT8_ARRAY);
        let bytes = |of: fn(&EndedJob) -> Option<&[u8]>| {
            argument(Vec::from_iter(jobs.iter().map(|job| of(job).map(<[u8]>::to_vec))), Type::BYTEA_ARRAY)
        };
        let (files, editors): (Vec<_>, Vec<_>) = jobs
            .iter()
            .flat_map(|job| {
                job.written.iter().map(|(name, existed)| (name.clone(), existed.then_some(job.number.cast_signed())))
            })
            .unzip();
        let arguments = vec![
            int8(self.run),
            numbers(|job| Some(job.number.cast_signed())),
            numbers(|job| Some(job.task.get())),
            bytes(|job| job.error.as_ref().map(String::as_bytes)),
            bytes(|job| job.stamp.as_deref()),
            bytes(|job| Some(&job.output.first.stdout[..]).filter(|bytes| !bytes.is_empty())),
            bytes(|job| Some(&job.output.first.stderr[..]).filter(|bytes| !bytes.is_empty())),
            numbers(|job| job.output.id),
            argument(Vec::from_iter(jobs.iter().map(|job| job.output.parts)), Type::INT4_ARRAY),
            numbers(|job| job.shown.map(|shown| shown.place)),
            numbers(|job| job.shown.map(|shown| shown.length.cast_signed())),
            argument(files, Type::BYTEA_ARRAY),
            argument(editors, Type::INT8_ARRAY),
        ];
        let sql = "SELECT pgwake.record_jobs($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)";
        query(self.store(), sql, arguments).map(drop)
    }
}

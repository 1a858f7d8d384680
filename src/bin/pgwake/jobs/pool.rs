//! Starts the runner's worker, and sees it to its end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pgwake::{Backoff, Batch, Kind, PoolBuilder, Queue, Snapshot, Task, Worker};

use super::job::Job;
use super::runner::Runner;
use super::throttle;

/// How long the last outcomes may take to reach the server. A task whose outcome does not runs again.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

impl Runner {
    pub fn start_worker(self: &Arc<Self>) -> Result<Worker> {
        let mut pool = Worker::pool();
        for name in self.queues.clone() {
            let runner = self.clone();
            pool = if self.keyed {
                let queue = self.configure(self.broker.keyed_queue(&name)?.with_batch_count(1));
                pool.queue(&queue, move |batch: &Batch| {
                    batch.messages().iter().try_for_each(|message| runner.run(&Job::of_message(&name, batch, message)))
                })
            } else {
                let queue = self.configure(self.broker.queue(&name)?);
                pool.queue(&queue, move |task: &Task| runner.run(&Job::of_task(&name, task)))
            };
        }
        self.start_pool(pool)
    }

    /// Starts a pool that has its queues and their handlers.
    pub fn start_pool(self: &Arc<Self>, pool: PoolBuilder) -> Result<Worker> {
        self.apply_rate()?;
        let reporter = self.clone();
        let pool = pool.on_event(move |event| reporter.report(event));
        let worker = self.options.label.iter().fold(pool, PoolBuilder::label).start_idle()?;
        throttle::start(self, &worker, self.threads).map(|()| worker)
    }

    /// Stores `--rate` with each queue, so that it holds for all workers together. Other limits stay as they are.
    fn apply_rate(&self) -> pgwake::Result<()> {
        let Some((count, period)) = self.options.rate else { return Ok(()) };
        self.queues
            .iter()
            .try_for_each(|name| self.broker.queue(name)?.change_limits(pgwake::Limits::new().rate(count, period)))
    }

    pub fn configure<K: Kind>(&self, queue: Queue<K>) -> Queue<K> {
        let backoff = self.options.retry_delay.map(|delay| Backoff::fixed(delay.max(Duration::from_millis(1))));
        backoff.into_iter().fold(queue.with_lease(self.lease), Queue::with_retry_backoff)
    }

    /// Runs `wait`, which must return once the worker is stopping. Then waits for the running jobs and their outcomes.
    pub fn supervise<T>(&self, worker: &Worker, wait: impl FnOnce() -> T) -> Result<(Snapshot, T)> {
        let waited = std::thread::scope(|scope| {
            let stopper = std::thread::Builder::new().spawn_scoped(scope, || {
                self.control.await_stop();
                drop(worker.shutdown(Duration::ZERO));
            });
            let waited = stopper.map(|_| wait());
            // An error that has ended the worker starts the grace period, and the last shutdown returns it.
            match worker.wait(Duration::ZERO) {
                Ok(_) => self.control.stop_starting(),
                Err(_) => self.control.drain(),
            }
            waited
        });
        // Each job's thread ends the job when the grace period is over.
        while worker.snapshot().busy() > 0 {
            std::thread::sleep(Duration::from_millis(5));
        }
        let last = worker.shutdown(SETTLE_TIMEOUT);
        self.control.end();
        self.bar.finish_and_clear();
        self.order.iter().for_each(|order| order.print_before(i64::MAX, &self.printer));
        Ok((last?, waited?))
    }
}

//! The progress bar.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use pgwake::{Ending, QueueInfo, Snapshot, Worker};

use super::runner::{Mode, Runner};
use crate::output::text::count;
use crate::time;

pub const BAR: &str = "[{bar:24}] {elapsed} {wide_msg}";

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// The number of a queue's tasks, of either kind, that are ready, running or scheduled.
pub fn unfinished(queue: &QueueInfo) -> u64 {
    queue.stats().backlog() + queue.running() + queue.scheduled()
}

impl Runner {
    pub fn describe_queues(&self) -> pgwake::Result<Vec<QueueInfo>> {
        self.queues.iter().map(|name| self.broker.queue(name)?.info()).collect()
    }

    /// Starts a thread that keeps the bar up to date, if it is visible.
    pub fn show_progress(self: &Arc<Self>, worker: &Worker) -> Result<()> {
        if self.bar.is_hidden() {
            return Ok(());
        }
        let (runner, worker) = (self.clone(), worker.clone());
        let refresh = move || {
            while !runner.bar.is_finished() {
                // The worker itself reports an outage.
                if let Ok(queues) = runner.describe_queues() {
                    runner.draw(&worker.snapshot(), &queues);
                }
                std::thread::sleep(REFRESH_INTERVAL);
            }
        };
        std::thread::Builder::new().name("progress".into()).spawn(refresh).context("cannot start a thread")?;
        Ok(())
    }

    /// The bar compares the tasks that this worker has finished with those that are left for all workers.
    fn draw(&self, here: &Snapshot, queues: &[QueueInfo]) {
        let (done, dead, left) =
            (here.count(Ending::Done), here.count(Ending::Dead), queues.iter().map(unfinished).sum());
        self.bar.update(|state| {
            state.set_len(done + dead + left);
            state.set_pos(done + dead);
        });
        // Other workers are assumed to be as fast as this one, for each job that they run.
        let running: u64 = queues.iter().map(QueueInfo::running).sum();
        let held = (here.busy() + here.prefetched() + here.unsettled()).max(1);
        let rate = (done + dead) as f64 / self.began.elapsed().as_secs_f64() * (running as f64 / held as f64).max(1.0);
        let outlook = match Duration::try_from_secs_f64(left as f64 / rate) {
            _ if queues.iter().any(QueueInfo::is_paused) => ", paused".into(),
            Ok(time) if left > 0 => format!(", ETA {}", time::brief(time)),
            _ => String::new(),
        };
        let [done, dead, left] = [done, dead, left].map(count);
        let failed = if self.mode == Mode::Work { "dead" } else { "failed" };
        self.bar.set_message(format!("{done} done, {dead} {failed}, {} running, {left} left{outlook}", here.busy()));
    }
}

//! Threads that wait a while for their next job before they end.
//!
//! The scaler adds and retires fetchers throughout a long drain. glibc gives each new thread another of its arenas, and
//! each arena keeps the most memory that it ever held. A new thread for each fetcher would make a worker's memory grow
//! until all arenas had been filled.

use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use crate::error::Result;
use crate::thread::spawn;

/// Longer than the scaler rests between its trials.
const LINGER: Duration = Duration::from_secs(60);

type Job = Box<dyn FnOnce() + Send>;

/// Dropping it ends the threads that are waiting.
pub(super) struct SpareThreads {
    sender: Sender<Job>,
    jobs: Receiver<Job>,
}

impl SpareThreads {
    pub fn new() -> Self {
        // With no capacity, a job can be sent only to a thread that is waiting for one.
        let (sender, jobs) = crossbeam_channel::bounded(0);
        Self { sender, jobs }
    }

    /// Runs `job` on a waiting thread, or else on a new one.
    pub fn run(&self, role: &str, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let Err(unsent) = self.sender.try_send(Box::new(job)) else { return Ok(()) };
        let (first, jobs) = (unsent.into_inner(), self.jobs.clone());
        let serve = move || {
            first();
            while let Ok(job) = jobs.recv_timeout(LINGER) {
                job();
            }
        };
        spawn(role, serve).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_thread_that_has_finished_takes_a_later_job() {
        let (spare, mut seen) = (SpareThreads::new(), HashSet::new());
        let (sender, threads) = crossbeam_channel::unbounded();
        let is_reused = (0..100).any(|_| {
            let sender = sender.clone();
            spare.run("test", move || sender.send(std::thread::current().id()).unwrap()).unwrap();
            !seen.insert(threads.recv().unwrap())
        });
        assert!(is_reused);
    }
}

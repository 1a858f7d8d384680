//! The watchdog fails the attempts of handlers that ignore their timeout, and replaces their threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::executor::Executor;
use super::shared::Shared;
use crate::error::Result;
use crate::thread::spawn;
use crate::worker::event::Event;
use crate::worker::state::WorkerState;

/// How often the running handlers are checked, and so how late an overrun may be noticed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Watchdog {
    pub grace: Duration,
    pub max_abandoned: usize,
}

impl Watchdog {
    pub fn spawn(self, shared: &Arc<Shared>) -> Result<()> {
        let shared = shared.clone();
        spawn("watchdog", move || self.run(&shared)).map(drop)
    }

    fn run(self, shared: &Arc<Shared>) {
        let has_ended = |state: &WorkerState| state.is_stopping() && !state.is_running_handlers();
        while !shared.wait_until(Instant::now() + CHECK_INTERVAL, has_ended) {
            let overruns = shared.update(|state| {
                let now = Instant::now();
                let overruns = state.fail_overruns(self.grace, now);
                state.replace_overruns(self.max_abandoned, now, |id| Executor::spawn(shared, id).is_ok());
                Vec::from_iter(overruns.into_iter().map(|overrun| (state.is_replaced(overrun.executor), overrun)))
            });
            for (replaced, overrun) in overruns {
                let (queue, subject) = (&*overrun.queue.name, &overrun.subject);
                let thread = if replaced { "was replaced" } else { "was not replaced, because too many are stuck" };
                log::error!("the handler of {} ignored its timeout, and its thread {thread}", subject.in_queue(queue));
                let (id, job_name, tenant, attempt) =
                    (subject.id, subject.job_name(), subject.tenant(), subject.attempt);
                shared.emit(Event::Overran { queue, id, job_name, tenant, attempt, replaced });
            }
        }
    }
}

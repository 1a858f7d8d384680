//! Finding out whether a worker's queues are empty, and what keeps it from their work.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::backoff::Backoff;
use crate::db::Deadline;
use crate::error::{Error, Result};
use crate::worker::event::{Event, Obstacle};
use crate::worker::runner::ServedQueue;
use crate::worker::state::WorkerState;

/// No notification says that a queue is empty, so the server is asked whenever the worker is idle.
const EMPTY_CHECK: Backoff = Backoff::exponential(Duration::from_millis(5), Duration::from_millis(500));

/// What is left in one broker's queues.
#[derive(Default)]
pub(super) struct Leftovers {
    /// Some queue has unfinished work of the kind that the worker serves.
    unfinished: bool,
    obstacles: Vec<(Arc<str>, Obstacle)>,
}

impl Leftovers {
    /// `queues` all belong to one broker.
    pub fn of(queues: &[Arc<ServedQueue>], deadline: Deadline<'_>) -> Result<Self> {
        let Some(first) = queues.first() else { return Ok(Self::default()) };
        let keys = Vec::from_iter(queues.iter().map(|queue| (queue.name.clone(), queue.keyed)));
        let served: HashSet<_> = keys.iter().cloned().collect();
        let mut leftovers = Self::default();
        for (queue, contents) in queues.iter().zip(first.store().queue_contents(deadline, &keys)?) {
            leftovers.unfinished |= contents.has_own_kind;
            if contents.paused && contents.has_own_kind {
                leftovers.obstacles.push((queue.name.clone(), Obstacle::Paused));
            }
            if contents.has_stuck_followers && !contents.has_own_kind {
                leftovers.obstacles.push((queue.name.clone(), Obstacle::FailedGroup));
            }
            if contents.has_other_kind && !served.contains(&(queue.name.clone(), !queue.keyed)) {
                let obstacle = if queue.keyed { Obstacle::PlainTasks } else { Obstacle::KeyedMessages };
                leftovers.obstacles.push((queue.name.clone(), obstacle));
            }
        }
        Ok(leftovers)
    }
}

impl Shared {
    pub fn wait_until_empty(&self, deadline: Instant) -> Result<bool> {
        let (mut checks, mut last_counts, mut is_caught_up) = (0_u32, None, false);
        loop {
            self.wait_until(deadline, |state| state.is_stopping() || state.is_quiet());
            let (is_quiet, expects_work, counts) =
                self.read(|state| (!state.is_stopping() && state.is_quiet(), state.expects_work(), state.counts()));
            checks = if last_counts.replace(counts) == Some(counts) { checks.saturating_add(1) } else { 0 };
            // The question reads every queue, so it is not asked in the pauses between the claims of a drain. A claim
            // that is expected may never come, as when every thread is stuck.
            let worth_asking = is_quiet && (!expects_work || checks >= 3);
            // A schedule's tick that came due while no worker ran is no task until the upkeep has enqueued it.
            if worth_asking && !is_caught_up {
                is_caught_up = self.read(WorkerState::contexts).iter().all(|context| context.maintenance().catch_up());
            }
            if worth_asking && is_caught_up && self.is_empty()? {
                return Ok(true);
            }
            let stopping =
                self.wait_until(deadline.min(Instant::now() + EMPTY_CHECK.delay(checks)), WorkerState::is_stopping);
            self.read(WorkerState::fatal_error)?;
            if stopping || Instant::now() >= deadline {
                return Ok(false);
            }
        }
    }

    /// Reports each obstacle once, and again only if it has been away in between.
    pub(super) fn report_obstacles(&self, queues: &[Arc<ServedQueue>], leftovers: &Leftovers) {
        let found: HashSet<_> = leftovers.obstacles.iter().cloned().collect();
        for queue in queues {
            let present =
                Vec::from_iter(Obstacle::ALL.into_iter().filter(|&it| found.contains(&(queue.name.clone(), it))));
            let known = std::mem::replace(&mut *queue.obstacles.lock(), present.clone());
            for obstacle in present.into_iter().filter(|obstacle| !known.contains(obstacle)) {
                log::warn!("queue {:?} {obstacle}", queue.name);
                self.emit(Event::Blocked { queue: &queue.name, obstacle });
            }
        }
    }

    fn is_empty(&self) -> Result<bool> {
        let (brokers, counts) = self.read(|state| (state.served_queues(), state.counts()));
        let mut blocked = None;
        for (broker, queues) in &brokers {
            let Some(store) = queues.first().map(|queue| queue.store()) else { continue };
            let leftovers = match Leftovers::of(queues, store.deadline_at(Instant::now())) {
                Ok(leftovers) => leftovers,
                Err(error) => {
                    self.on_error(*broker, &error);
                    return Ok(false);
                }
            };
            self.report_obstacles(queues, &leftovers);
            if leftovers.unfinished {
                return Ok(false);
            }
            blocked = blocked.or(leftovers.obstacles.into_iter().next());
        }
        // Brokers are asked in turn, so a handler may meanwhile have enqueued to one that had answered.
        if !self.read(|state| state.is_quiet() && state.counts() == counts) {
            return Ok(false);
        }
        blocked.map_or(Ok(true), |(queue, obstacle)| {
            Err(Error::invalid(format!("queue {queue:?} is not empty: it {obstacle}")))
        })
    }
}

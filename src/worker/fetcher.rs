//! The pollers: each waits until the handlers have capacity, and then for work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::event::Event;
use super::state::{Shared, WorkerState};
use crate::backoff::Backoff;
use crate::db::{Deadline, STALL};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::{Fetch, Kind, PollInfo};
use crate::store::{Demand, PoisonPolicy};
use crate::thread::spawn;
use crate::time::{CENTURY, after};
use crate::wake::{PollHint, WaitMode};

/// An empty poll lasts this long. It sends no statement, and only lets surplus pollers retire.
const POLL: Duration = Duration::from_secs(2);

/// How soon a poller that is waiting for capacity notices that the broker was closed.
const CLOSE_CHECK: Duration = Duration::from_millis(250);

/// Claiming pauses while this much is waiting to be settled.
const MAX_UNSETTLED: usize = 2000;
const MAX_UNSETTLED_BYTES: usize = 16 << 20;

const AFTER_ERROR: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(2)).jitter(0.5);

/// Why a poll ended without a poll, or with a failed one.
enum PollError {
    /// Other pollers took the capacity while this one slept.
    NoCapacity,
    Failed(Error),
}

impl From<Error> for PollError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What a poll claimed: the first claim's poll data and their number, or nothing that could go ahead.
type PollOutcome = Option<(PollInfo, usize)>;

impl<K: Kind> WorkerState<K> {
    pub fn demand(&self) -> Option<Demand> {
        let clogged = self.unsettled >= MAX_UNSETTLED || self.unsettled_bytes >= MAX_UNSETTLED_BYTES;
        self.prefetch.demand(self.scaler.target()).filter(|_| !clogged && !self.stopping)
    }
}

impl<K: Kind> Shared<K> {
    /// Starts pollers until there are as many as the scaler wants.
    pub fn spawn_pollers(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        while state.pollers < state.scaler.target() && !state.stopping {
            let shared = self.clone();
            spawn("poller", move || shared.run_fetcher())?;
            state.pollers += 1;
        }
        Ok(())
    }

    /// Wakes a poller that is waiting for capacity, if there is some.
    pub fn offer_capacity(&self, state: &WorkerState<K>) {
        if state.pollers_waiting_for_capacity > 0 && state.demand().is_some() {
            self.capacity_freed.notify_one();
        }
    }

    fn run_fetcher(self: Arc<Self>) {
        let mut failures = 0_u32;
        while self.wait_for_capacity() {
            // A claim that is slow rather than stalled gets more time on each try.
            let time_limit = STALL.saturating_mul(1 << failures.min(4));
            let mut fetch = Fetch::new(&self.queue);
            let polled =
                self.waiters.wait(Instant::now() + POLL, WaitMode::Resume, || self.poll(&mut fetch, time_limit));
            self.rescale(&polled);
            match polled {
                Err(PollError::Failed(error)) => {
                    self.on_error(&error);
                    let mut state = self.state.lock();
                    self.state_changed.wait_while_for(&mut state, |state| !state.stopping, AFTER_ERROR.delay(failures));
                    failures = failures.saturating_add(1);
                }
                _ => failures = 0,
            }
        }
    }

    /// Returns `false`, having signed off, if this poller should end instead.
    fn wait_for_capacity(&self) -> bool {
        let mut state = self.state.lock();
        while !state.stopping && state.pollers <= state.scaler.target() {
            if state.demand().is_some() {
                return true;
            }
            state.scaler.on_handlers_busy(Instant::now());
            state.pollers_waiting_for_capacity += 1;
            self.capacity_freed.wait_for(&mut state, CLOSE_CHECK);
            state.pollers_waiting_for_capacity -= 1;
            if self.queue.store().check_open().is_err() {
                MutexGuard::unlocked(&mut state, || self.stop());
            }
        }
        state.pollers -= 1;
        self.offer_capacity(&state);
        self.settle_ready.notify_one();
        self.state_changed.notify_all();
        false
    }

    fn poll(
        &self,
        fetch: &mut Fetch<'_, K>,
        time_limit: Duration,
    ) -> Result<(Option<PollOutcome>, PollHint), PollError> {
        let mut state = self.state.lock();
        let mut demand = state.demand().ok_or(PollError::NoCapacity)?;
        demand.poison_policy = if std::mem::replace(&mut state.has_poison_candidate, true) {
            PoisonPolicy::None
        } else {
            PoisonPolicy::One
        };
        state.prefetch.asked(demand);
        self.offer_capacity(&state);
        drop(state);

        // One try, so that the scaler hears of each failure. A shutdown does not interrupt it, but
        // waits to give back what it brings.
        let now = Instant::now();
        let polled =
            fetch.poll(Deadline { deadline: now, grace: time_limit, interrupt: None }, demand, after(now, CENTURY));
        let (claims, hint, failure) = match polled {
            Ok((claims, hint)) => (claims, hint, None),
            Err(error) => (Vec::new(), PollHint::default(), Some(error)),
        };
        let claimed = claims.first().map(|first| (first.poll_info(), claims.len()));
        if let Some((info, count)) = claimed {
            self.emit(Event::Claimed { count, info });
        }

        let mut state = self.state.lock();
        state.prefetch.received(demand, claims.len(), claims.iter().map(|claim| claim.bytes()).sum(), hint.is_ready());
        if demand.poison_policy == PoisonPolicy::One {
            state.has_poison_candidate = claims.iter().any(|claim| claim.is_poison_candidate());
        }
        let now = Instant::now();
        state.buffer.extend(claims.into_iter().map(|claim| (claim, now)));
        if state.stopping {
            state.give_back_buffer(0);
        }
        if state.busy + state.buffer.len() > state.running.len() {
            // The completer watches that these don't go stale.
            self.settle_ready.notify_one();
        }
        if failure.is_none() && std::mem::take(&mut state.failing) {
            log::info!("the worker of queue {:?} has reached the database again", self.queue.name());
        }
        self.offer_capacity(&state);
        drop(state);
        if claimed.is_some() {
            self.work_ready.notify_one();
        }
        failure.map_or(Ok(((claimed.is_some() || hint.is_ready()).then_some(claimed), hint)), |error| Err(error.into()))
    }

    fn rescale(self: &Arc<Self>, polled: &Result<Option<PollOutcome>, PollError>) {
        // Statistics normally come with the claims. Only a backlog without them is worth asking about.
        let asked = match polled {
            Ok(Some(Some((info, _)))) if !info.sync_match() && info.stats().is_none() && info.queue_time() > POLL => {
                self.queue.recent_stats().ok()
            }
            _ => None,
        };
        let mut state = self.state.lock();
        let (scaler, now) = (&mut state.scaler, Instant::now());
        let before = scaler.target();
        asked.into_iter().for_each(|stats| scaler.on_stats(now, stats));
        match polled {
            Ok(Some(Some((info, count)))) => scaler.on_fetch(now, info, *count),
            Ok(None) => scaler.on_empty(now),
            Err(PollError::Failed(error)) if matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::Timeout) => {
                scaler.on_overload(now)
            }
            Err(PollError::Failed(_)) => scaler.on_empty(now),
            Ok(Some(None)) | Err(PollError::NoCapacity) => {}
        }
        let pollers = scaler.target();
        drop(state);
        if pollers != before {
            self.emit(Event::Scaled { pollers });
            self.spawn_pollers().unwrap_or_else(|error| self.on_error(&error));
        }
    }
}

//! The transitions of the executors, and of the watchdog that replaces them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{BrokerId, QueueId, WorkerState};
use crate::error::Result;
use crate::lease::Stop;
use crate::lease::Subject;
use crate::settle::Settlement;
use crate::task::TaskId;
use crate::time::after;
use crate::worker::event::Ending;
use crate::worker::runner::{AnyClaim, ClaimRecord, Runner, ServedQueue};

/// While a queue's buffer is longer than this, only every eighth finished task leads to a check for room. One
/// task more or less cannot change the answer by much, and the check costs more than a fast task.
const LONG_BUFFER: usize = 64;

/// Names one executor thread. A replacement takes over the slot with the next generation.
#[derive(Clone, Copy)]
pub(in crate::worker) struct ExecutorId {
    slot: usize,
    generation: u64,
}

/// What one executor is doing.
#[derive(Default)]
pub(super) struct Slot {
    generation: u64,
    /// The queue whose handler is running, and when it began.
    call: Option<(QueueId, Instant)>,
    /// The claims of that call. The watchdog takes them away when it fails them.
    claims: Vec<ClaimRecord>,
    /// The handler has returned, so the watchdog must leave its claims alone.
    returned: bool,
}

/// The handler call that an executor should make.
pub(in crate::worker) struct Assignment {
    pub broker: BrokerId,
    pub queue: Arc<ServedQueue>,
    pub runner: Arc<dyn Runner>,
}

/// What an executor leaves behind for one claim.
pub(in crate::worker) enum Outcome {
    ToSettle(Settlement),
    Settled(Ending),
}

/// A handler call that the watchdog has failed.
pub(in crate::worker) struct Overrun {
    pub queue: Arc<ServedQueue>,
    pub subject: Subject,
    pub executor: ExecutorId,
}

impl Slot {
    pub fn queue(&self) -> Option<QueueId> {
        self.call.map(|(queue, _)| queue)
    }

    pub fn first_task(&self) -> Option<TaskId> {
        self.claims.first().map(|record| record.lease.first)
    }

    pub fn has_overrun(&self) -> bool {
        self.call.is_some() && self.claims.is_empty()
    }

    pub fn request_stop(&self, reason: Stop) {
        self.claims.iter().for_each(|record| record.lease.request_stop(reason));
    }
}

impl WorkerState {
    /// Sets how many handlers may run at a time. `spawn` starts each executor that is missing for that.
    pub fn set_threads(
        &mut self,
        threads: usize,
        now: Instant,
        spawn: impl Fn(ExecutorId) -> Result<()>,
    ) -> Result<()> {
        while self.slots.len() < threads && !self.stopping {
            spawn(ExecutorId { slot: self.slots.len(), generation: 0 })?;
            self.slots.push(Slot::default());
        }
        self.threads = threads;
        for queue in self.queues.values_mut() {
            queue.max_threads = queue.served.options.max_threads.min(threads);
        }
        // Claims that now have no thread must be given back, and those that now have one must start.
        Vec::from_iter(self.holding.iter().copied()).into_iter().for_each(|id| self.watch_buffer(id));
        self.effects.wake_executor = true;
        self.offer_capacity(now);
        Ok(())
    }

    /// Starts the next handler call, and moves its claims to `claims`. If there is none, the error says when a
    /// bulk will have waited long enough.
    pub fn start_call(
        &mut self,
        executor: ExecutorId,
        claims: &mut Vec<AnyClaim>,
        now: Instant,
    ) -> Result<Assignment, Option<Instant>> {
        loop {
            let id = match self.next_call(now) {
                Some((id, ready_at)) if ready_at <= now => id,
                next => return Err(next.map(|(_, ready_at)| ready_at)),
            };
            let (Some(queue), Some(slot)) = (self.queues.get_mut(&id), self.slots.get_mut(executor.slot)) else {
                return Err(None);
            };
            let Some(runner) = queue.runner.clone() else { return Err(None) };
            let (mut lost, mut bytes) = (Vec::new(), 0);
            while let Some((record, claim)) = queue.pop_claim(&slot.claims, bytes) {
                if !record.may_start(now) {
                    lost.push((record, claim));
                    continue;
                }
                if let Some(timeout) = queue.served.options.timeout {
                    record.lease.set_timeout(Some(after(now, timeout)));
                }
                bytes += record.bytes;
                slot.claims.push(record);
                claims.push(claim);
            }
            if !claims.is_empty() {
                (slot.call, slot.returned) = (Some((id, now)), false);
                queue.call_started(now);
                self.busy += 1;
            }
            let assignment = Assignment { broker: queue.broker, queue: queue.served.clone(), runner };
            if !lost.is_empty() {
                self.give_back(id, lost);
                self.offer_capacity(now);
            }
            if !claims.is_empty() {
                self.effects.wake_executor |= self.next_call(now).is_some();
                return Ok(assignment);
            }
        }
    }

    /// Protects the executor's claims from the watchdog. Returns `false` if it has already failed them.
    pub fn handler_returned(&mut self, executor: ExecutorId) -> bool {
        self.slot_of(executor).is_some_and(|slot| {
            slot.returned = true;
            !slot.has_overrun()
        })
    }

    pub fn end_timeout(&self, executor: ExecutorId) {
        let slot = self.slots.get(executor.slot).filter(|slot| slot.generation == executor.generation);
        slot.iter().flat_map(|slot| &slot.claims).for_each(|record| record.lease.set_timeout(None));
    }

    /// Ends the executor's call, with an outcome for each of its claims. Returns `false` if the executor has
    /// been replaced, and should end.
    pub fn finish_call(
        &mut self,
        executor: ExecutorId,
        outcomes: &mut Vec<Outcome>,
        ran_for: Duration,
        now: Instant,
    ) -> bool {
        let Some(slot) = self.slot_of(executor) else {
            self.abandoned -= 1;
            return false;
        };
        let Some((id, _)) = slot.call.take() else { return true };
        let mut claims = std::mem::take(&mut slot.claims);
        for (record, outcome) in claims.drain(..).zip(outcomes.drain(..)) {
            match outcome {
                Outcome::ToSettle(settlement) => self.push_settlement(id, settlement, record, Some(ran_for)),
                Outcome::Settled(ending) => {
                    self.count_ending(id, &record, ending);
                    self.effects.wake_owner = true;
                }
            }
        }
        if let Some(slot) = self.slot_of(executor) {
            // The allocation is kept for the next call.
            slot.claims = claims;
        }
        self.free_thread(id, ran_for, now);
        true
    }

    /// Fails the calls that are still running `grace` after their timeout.
    pub fn fail_overruns(&mut self, grace: Duration, now: Instant) -> Vec<Overrun> {
        let mut overruns = Vec::new();
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let (Some((id, began)), Some(first)) = (slot.call, slot.claims.first()) else { continue };
            let overdue = !slot.returned && first.lease.timeout_at().is_some_and(|at| now >= after(at, grace));
            let Some(queue) = self.queues.get(&id).filter(|_| overdue).map(|queue| queue.served.clone()) else {
                continue;
            };
            let executor = ExecutorId { slot: index, generation: slot.generation };
            overruns.push(Overrun { queue: queue.clone(), subject: first.subject.clone(), executor });
            let ran_for = now.saturating_duration_since(began);
            for record in std::mem::take(&mut slot.claims) {
                record.lease.request_stop(Stop::LeaseLost);
                let why = format!("the handler was still running {grace:?} after its timeout, so it was abandoned");
                let settlement = record.lease.settlement(queue.failure(record.subject.attempt, why));
                self.push_settlement(id, settlement, record, Some(ran_for));
            }
        }
        overruns
    }

    /// Hands the slot of each overrun call to a new executor, until `max_abandoned` threads are abandoned.
    /// `spawn` starts that executor, and returns whether it could.
    pub fn replace_overruns(&mut self, max_abandoned: usize, now: Instant, mut spawn: impl FnMut(ExecutorId) -> bool) {
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if let Some((id, began)) = slot.call.filter(|_| slot.has_overrun() && self.abandoned < max_abandoned)
                && spawn(ExecutorId { slot: index, generation: slot.generation + 1 })
            {
                (slot.call, slot.generation) = (None, slot.generation + 1);
                self.abandoned += 1;
                self.free_thread(id, now.saturating_duration_since(began), now);
            }
        }
    }

    pub fn is_replaced(&self, executor: ExecutorId) -> bool {
        self.slots.get(executor.slot).is_none_or(|slot| slot.generation != executor.generation)
    }

    fn slot_of(&mut self, executor: ExecutorId) -> Option<&mut Slot> {
        self.slots.get_mut(executor.slot).filter(|slot| slot.generation == executor.generation)
    }

    /// The queue whose buffered claims should start next, and from when they may.
    fn next_call(&self, now: Instant) -> Option<(QueueId, Instant)> {
        if self.busy >= self.threads {
            return None;
        }
        let below_cap = self.holding_queues().filter(|(_, queue)| queue.running() < queue.max_threads);
        let ready = below_cap.filter_map(|(id, queue)| Some((id, queue.served.options.rank, queue.ready_at()?)));
        ready.min_by_key(|&(_, rank, at)| (at.max(now), Reverse(rank), at)).map(|(id, _, at)| (id, at))
    }

    fn free_thread(&mut self, id: QueueId, ran_for: Duration, now: Instant) {
        self.busy -= 1;
        self.effects.wake_owner |= self.busy == 0 || self.stopping;
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.call_finished(ran_for, now);
        let buffered = queue.buffered();
        if let Some(broker) = self.brokers.get_mut(&queue.broker).filter(|_| self.stopping) {
            broker.wake_completer(&mut self.effects);
        }
        if buffered == 0 {
            self.refresh(id);
        }
        if buffered < LONG_BUFFER || buffered % 8 == 0 {
            self.offer_capacity(now);
        }
    }
}

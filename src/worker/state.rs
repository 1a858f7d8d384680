//! The state that a worker's threads share.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::event::{Counts, Ending, Event};
use super::prefetch::Prefetch;
use super::scaler::Scaler;
use crate::error::{Error, ErrorKind};
use crate::queue::{Claim, Kind, Lease, Queue, Stop};
use crate::store::Settlement;
use crate::wake::Waiters;

pub(super) type Hook = Arc<dyn Fn(Event<'_>) + Send + Sync>;

pub(super) struct Shared<K: Kind> {
    pub queue: Queue<K>,
    pub waiters: Arc<Waiters>,
    pub hook: Option<Hook>,
    pub state: Mutex<WorkerState<K>>,
    /// Handlers wait on this for the buffer.
    pub work_ready: Condvar,
    /// Pollers wait on this for handlers to catch up.
    pub capacity_freed: Condvar,
    /// The completer waits on this for the outbox.
    pub settle_ready: Condvar,
    /// The worker's owner waits on this for it to go quiet or to stop.
    pub state_changed: Condvar,
}

pub(super) struct WorkerState<K: Kind> {
    /// Claims that have not started, and when each came.
    pub buffer: VecDeque<(Claim<K>, Instant)>,
    /// What each handler thread is running.
    pub running: Vec<Option<Arc<Lease>>>,
    pub busy: usize,
    pub outbox: VecDeque<(Settlement, PendingSettlement)>,
    /// What is in the outbox, or on its way from there to the server.
    pub unsettled: usize,
    pub unsettled_bytes: usize,
    pub prefetch: Prefetch,
    pub scaler: Scaler,
    pub pollers: usize,
    pub pollers_waiting_for_capacity: usize,
    /// A poison_candidate is claimed, or a poll in flight may claim one.
    pub has_poison_candidate: bool,
    pub counts: Counts,
    pub stopping: bool,
    pub fatal: Option<Error>,
    /// Whether the last statement failed, so that an outage is logged once.
    pub failing: bool,
}

/// What stays known of a claim until it is settled.
pub(super) struct PendingSettlement {
    /// Keeps it renewed.
    pub lease: Arc<Lease>,
    pub poison_candidate: bool,
    /// `None` if it never started.
    pub ran_for: Option<Duration>,
}

impl PendingSettlement {
    pub fn of<K: Kind>(claim: &Claim<K>, ran_for: Option<Duration>) -> Self {
        Self { lease: claim.lease().clone(), poison_candidate: claim.is_poison_candidate(), ran_for }
    }
}

impl<K: Kind> WorkerState<K> {
    pub fn new(threads: usize, scaler: Scaler) -> Self {
        Self {
            buffer: VecDeque::new(),
            running: vec![None; threads],
            busy: 0,
            outbox: VecDeque::new(),
            unsettled: 0,
            unsettled_bytes: 0,
            prefetch: Prefetch::new(threads),
            scaler,
            pollers: 0,
            pollers_waiting_for_capacity: 0,
            has_poison_candidate: false,
            counts: Counts::default(),
            stopping: false,
            fatal: None,
            failing: false,
        }
    }

    pub fn push(&mut self, settlement: Settlement, pending: PendingSettlement) {
        self.unsettled += 1;
        self.unsettled_bytes += settlement.bytes();
        self.outbox.push_back((settlement, pending));
    }

    pub fn give_back(&mut self, claim: &Claim<K>) {
        self.prefetch.gave_back(claim.bytes());
        self.push(Settlement::give_back(claim.lease().receipt, claim.lease().last), PendingSettlement::of(claim, None));
    }

    /// Gives back the buffer, except for its first `keep` claims.
    pub fn give_back_buffer(&mut self, keep: usize) {
        for (claim, _) in self.buffer.split_off(keep.min(self.buffer.len())) {
            self.give_back(&claim);
        }
    }

    pub fn count(&mut self, pending: &PendingSettlement, ending: Ending) {
        self.counts.add(ending);
        // Not before now: the next poison_candidate might end the process before this one's ack is in.
        self.has_poison_candidate &= !pending.poison_candidate;
    }

    pub fn is_quiet(&self) -> bool {
        self.busy == 0 && self.buffer.is_empty() && self.unsettled == 0
    }

    pub fn has_ended(&self) -> bool {
        self.stopping && self.pollers == 0 && self.is_quiet()
    }
}

impl<K: Kind> Shared<K> {
    pub fn new(queue: Queue<K>, hook: Option<Hook>, state: WorkerState<K>) -> Arc<Self> {
        let (work_ready, capacity_freed, settle_ready, state_changed) = Default::default();
        Arc::new(Self {
            waiters: queue.private_waiters(),
            queue,
            hook,
            state: Mutex::new(state),
            work_ready,
            capacity_freed,
            settle_ready,
            state_changed,
        })
    }

    /// Stops claiming, gives back what has not started, and asks what has to stop.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.stopping = true;
        state.give_back_buffer(0);
        state.running.iter().flatten().for_each(|lease| lease.request_stop(Stop::Shutdown));
        drop(state);
        self.waiters.close();
        for condition in [&self.work_ready, &self.capacity_freed, &self.settle_ready, &self.state_changed] {
            condition.notify_all();
        }
    }

    /// Reports a failed statement. One that waiting cannot cure ends the worker.
    pub fn on_error(&self, error: &Error) {
        if error.kind() == ErrorKind::Closed {
            return self.stop();
        }
        self.emit(Event::Error(error));
        if error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown {
            if !std::mem::replace(&mut self.state.lock().failing, true) {
                log::warn!("the worker of queue {:?} is waiting for the database: {error}", self.queue.name());
            }
        } else {
            log::error!("the worker of queue {:?} stops: {error}", self.queue.name());
            self.state.lock().fatal.get_or_insert_with(|| error.clone());
            self.stop();
        }
    }

    pub fn emit(&self, event: Event<'_>) {
        if let Some(hook) = &self.hook {
            // The panic has been printed, and must not take a thread of the worker along.
            drop(catch_unwind(AssertUnwindSafe(|| hook(event))));
        }
    }
}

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

pub(super) struct Shop<K: Kind> {
    pub queue: Queue<K>,
    pub waiters: Arc<Waiters>,
    pub hook: Option<Hook>,
    pub floor: Mutex<Floor<K>>,
    /// Handlers wait on this for the buffer.
    pub stocked: Condvar,
    /// Pollers wait on this for handlers to catch up.
    pub room: Condvar,
    /// The clerk waits on this for the outbox.
    pub mail: Condvar,
    /// The worker's owner waits on this for it to go quiet or to stop.
    pub quieter: Condvar,
}

pub(super) struct Floor<K: Kind> {
    /// Claims that have not started, and when each came.
    pub buffer: VecDeque<(Claim<K>, Instant)>,
    /// What each handler thread is running.
    pub running: Vec<Option<Arc<Lease>>>,
    pub busy: usize,
    pub outbox: VecDeque<(Settlement, Docket)>,
    /// What is in the outbox, or on its way from there to the server.
    pub unsettled: usize,
    pub unsettled_bytes: usize,
    pub prefetch: Prefetch,
    pub scaler: Scaler,
    pub pollers: usize,
    pub pollers_waiting_for_room: usize,
    /// A suspect is claimed, or a look in flight may claim one.
    pub has_suspect: bool,
    pub counts: Counts,
    pub stopping: bool,
    pub fatal: Option<Error>,
    /// Whether the last statement failed, so that an outage is logged once.
    pub failing: bool,
}

/// What stays known of a claim until it is settled.
pub(super) struct Docket {
    /// Keeps it renewed.
    pub lease: Arc<Lease>,
    pub suspect: bool,
    /// `None` if it never started.
    pub ran_for: Option<Duration>,
}

impl Docket {
    pub fn of<K: Kind>(claim: &Claim<K>, ran_for: Option<Duration>) -> Self {
        Self { lease: claim.lease().clone(), suspect: claim.is_suspect(), ran_for }
    }
}

impl<K: Kind> Floor<K> {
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
            pollers_waiting_for_room: 0,
            has_suspect: false,
            counts: Counts::default(),
            stopping: false,
            fatal: None,
            failing: false,
        }
    }

    pub fn post(&mut self, settlement: Settlement, docket: Docket) {
        self.unsettled += 1;
        self.unsettled_bytes += settlement.bytes();
        self.outbox.push_back((settlement, docket));
    }

    pub fn give_back(&mut self, claim: &Claim<K>) {
        self.prefetch.gave_back(claim.bytes());
        self.post(Settlement::give_back(claim.lease().receipt, claim.lease().last), Docket::of(claim, None));
    }

    /// Gives back the buffer, except for its first `keep` claims.
    pub fn give_back_buffer(&mut self, keep: usize) {
        for (claim, _) in self.buffer.split_off(keep.min(self.buffer.len())) {
            self.give_back(&claim);
        }
    }

    pub fn count(&mut self, docket: &Docket, ending: Ending) {
        self.counts.add(ending);
        // Not before now: the next suspect might end the process before this one's ack is in.
        self.has_suspect &= !docket.suspect;
    }

    pub fn is_quiet(&self) -> bool {
        self.busy == 0 && self.buffer.is_empty() && self.unsettled == 0
    }

    pub fn has_ended(&self) -> bool {
        self.stopping && self.pollers == 0 && self.is_quiet()
    }
}

impl<K: Kind> Shop<K> {
    pub fn new(queue: Queue<K>, hook: Option<Hook>, floor: Floor<K>) -> Arc<Self> {
        let (stocked, room, mail, quieter) = Default::default();
        Arc::new(Self {
            waiters: queue.private_waiters(),
            queue,
            hook,
            floor: Mutex::new(floor),
            stocked,
            room,
            mail,
            quieter,
        })
    }

    /// Stops claiming, gives back what has not started, and asks what has to stop.
    pub fn stop(&self) {
        let mut floor = self.floor.lock();
        floor.stopping = true;
        floor.give_back_buffer(0);
        floor.running.iter().flatten().for_each(|lease| lease.request_stop(Stop::Shutdown));
        drop(floor);
        self.waiters.close();
        for condition in [&self.stocked, &self.room, &self.mail, &self.quieter] {
            condition.notify_all();
        }
    }

    /// Reports a failed statement. One that waiting cannot cure ends the worker.
    pub fn trouble(&self, error: &Error) {
        if error.kind() == ErrorKind::Closed {
            return self.stop();
        }
        self.emit(Event::Error(error));
        if error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown {
            if !std::mem::replace(&mut self.floor.lock().failing, true) {
                log::warn!("the worker of queue {:?} is waiting for the database: {error}", self.queue.name());
            }
        } else {
            log::error!("the worker of queue {:?} stops: {error}", self.queue.name());
            self.floor.lock().fatal.get_or_insert_with(|| error.clone());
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

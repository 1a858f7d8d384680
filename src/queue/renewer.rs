//! The thread that renews a broker's leases, all in one statement, and notices cancellations.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::lease::{Lease, Stop};
use crate::backoff::Backoff;
use crate::db::{Limit, STALL, spawn};
use crate::error::Result;
use crate::limits::after;
use crate::store::{Store, Verdict};
use crate::wake::{Entry, Hub, Outlook, Waiters};

/// How often held tasks are checked for cancellation while notifications don't arrive.
const CANCEL_POLL: Duration = Duration::from_millis(500);

/// Passes in each term of the shortest lease. Renewal begins after a third, so it gets four chances.
const PASSES: u32 = 6;

/// The pause between passes, unless a lease needs a shorter one.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A key that gets many messages is locked much of the time, by the claims that take note of them.
const LOCKED_TRIES: usize = 20;
const LOCKED_PAUSE: Backoff = Backoff::fixed(Duration::from_millis(4)).jitter(1.0);

/// Dropping it ends the thread.
pub(super) struct Renewer(Arc<Shared>);

struct Shared {
    store: Arc<Store>,
    /// Woken when any running task is cancelled.
    waiters: Arc<Waiters>,
    state: Mutex<State>,
}

struct State {
    /// A lease leaves by being dropped, which takes no lock and no I/O.
    leases: Vec<Weak<Lease>>,
    pause: Duration,
    started: bool,
    dropped: bool,
}

impl Renewer {
    pub fn new(store: Arc<Store>, hub: &Hub) -> Self {
        let waiters = hub.private(store.schema.revoked_topic(), Backoff::fixed(CANCEL_POLL));
        let state = Mutex::new(State { leases: Vec::new(), pause: LONGEST_PAUSE, started: false, dropped: false });
        Self(Arc::new(Shared { store, waiters, state }))
    }

    pub fn adopt<'a>(&self, leases: impl Iterator<Item = &'a Arc<Lease>>) {
        let mut state = self.0.state.lock();
        let old_pause = state.pause;
        for lease in leases {
            if state.leases.len() == state.leases.capacity() {
                state.prune();
            }
            state.leases.push(Arc::downgrade(lease));
            state.pause = state.pause.min(lease.term / PASSES);
        }
        if !state.started && !state.leases.is_empty() {
            let shared = self.0.clone();
            let thread = spawn("renewer", move || shared.run());
            state.started = thread.inspect_err(|error| log::error!("leases are not being renewed: {error}")).is_ok();
        } else if state.pause < old_pause {
            self.0.waiters.notify();
        }
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.0.state.lock().dropped = true;
        self.0.waiters.close();
    }
}

impl State {
    /// Leaves room for as many again, which keeps the cost constant on average.
    fn prune(&mut self) {
        self.leases.retain(|lease| lease.strong_count() > 0);
        self.leases.reserve(self.leases.len());
    }

    /// The leases that are still held, and the pause that they need.
    fn live(&mut self) -> (Vec<Arc<Lease>>, Duration) {
        self.prune();
        let leases = Vec::from_iter(self.leases.iter().filter_map(Weak::upgrade));
        self.pause = leases.iter().map(|lease| lease.term / PASSES).fold(LONGEST_PAUSE, Duration::min);
        (leases, self.pause)
    }
}

impl Shared {
    fn run(&self) {
        let (mut heard, mut failing) = (0, false);
        loop {
            let pause = self.state.lock().pause;
            let next_pass = after(Instant::now(), pause);
            let waited: Result<Option<()>> = self.waiters.wait(next_pass, Entry::Resume, || {
                // A cancel can overtake the claim's reply, so each notification gets a second check.
                let fresh = std::mem::replace(&mut heard, self.waiters.notifications()) != heard;
                let failed = self.pass(true, &mut failing).is_err();
                let outlook = Outlook { next_in: (fresh || failed).then_some(CANCEL_POLL), ..Outlook::default() };
                Ok(((self.state.lock().pause < pause).then_some(()), outlook))
            });
            if self.state.lock().dropped {
                return;
            }
            if waited.is_err() {
                // The broker is closed, but its tasks may still be running.
                std::thread::sleep(pause.min(CANCEL_POLL));
            }
            drop(self.pass(false, &mut failing));
        }
    }

    /// Renews the leases that need it, and with `check_all`, asks whether the others are still held.
    fn pass(&self, check_all: bool, failing: &mut bool) -> Result<()> {
        let began = Instant::now();
        let (mut leases, pause) = self.state.lock().live();
        leases.retain(|lease| !lease.is_lost() && (check_all || lease.needs_renewal(began)));
        if leases.is_empty() {
            return Ok(());
        }
        // A stalled statement must leave time for another, on a new connection.
        let grace = STALL.min(pause * 2).max(CANCEL_POLL);
        let limit = Limit { deadline: began + pause / 2, grace, interrupt: None };

        for _ in 0..LOCKED_TRIES {
            leases = self.renew(limit, leases).inspect_err(|error| {
                if !std::mem::replace(failing, true) {
                    log::warn!("cannot renew leases, and will keep trying: {error}");
                }
            })?;
            *failing = false;
            if leases.is_empty() || Instant::now() >= limit.deadline {
                break;
            }
            std::thread::sleep(LOCKED_PAUSE.delay(0));
        }
        Ok(())
    }

    /// Returns the leases that need renewal but were locked.
    fn renew(&self, limit: Limit<'_>, leases: Vec<Arc<Lease>>) -> Result<Vec<Arc<Lease>>> {
        let sent = Instant::now();
        let asks =
            Vec::from_iter(leases.iter().map(|lease| (lease.receipt, lease.needs_renewal(sent).then_some(lease.term))));
        let mut locked = Vec::new();
        for (verdict, lease) in self.store.renew(limit, &asks)?.into_iter().zip(leases) {
            match verdict {
                Verdict::Done => lease.extended(sent, lease.term),
                Verdict::Lost => lease.request_stop(Stop::LeaseLost),
                _ => locked.extend(lease.needs_renewal(sent).then_some(lease)),
            }
        }
        Ok(locked)
    }
}

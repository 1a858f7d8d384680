//! The thread that renews a broker's leases, all in one statement, and notices cancellations.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::lease::{Lease, Stop};
use crate::backoff::Backoff;
use crate::db::{Deadline, STALL};
use crate::error::Result;
use crate::store::{RenewResult, Store};
use crate::thread::spawn;
use crate::time::after;
use crate::wake::{Notifier, PollHint, WaitMode, Waiters};

/// How often held tasks are checked for cancellation while notifications don't arrive.
const CANCEL_POLL: Duration = Duration::from_millis(500);

/// The number of passes during the shortest lease. Renewal begins after a third of a lease, so it gets four tries.
const PASSES: u32 = 6;

/// The pause between passes, unless a lease needs a shorter one.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Claims often lock the row of a key that gets many messages, so a locked lease is tried this many times in a pass.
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
    /// The references are weak, so that dropping a claim ends its renewal without a lock or any I/O.
    leases: Vec<Weak<Lease>>,
    pause: Duration,
    started: bool,
    dropped: bool,
}

impl Renewer {
    pub fn new(store: Arc<Store>, notifier: &Notifier) -> Self {
        let waiters = notifier.private(store.schema.revoked_topic(), Backoff::fixed(CANCEL_POLL));
        let state = Mutex::new(State { leases: Vec::new(), pause: LONGEST_PAUSE, started: false, dropped: false });
        Self(Arc::new(Shared { store, waiters, state }))
    }

    /// How many cancellations have been announced.
    pub fn cancellations(&self) -> u64 {
        self.0.waiters.notifications()
    }

    /// Starts renewing `leases`. `cancellations` is the count from before their claim was sent. If it has changed,
    /// one of them may have been cancelled before the claim's reply arrived, so they are checked at once.
    pub fn adopt<'a>(&self, leases: impl Iterator<Item = &'a Arc<Lease>>, cancellations: u64) {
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
        } else if state.pause < old_pause || self.cancellations() != cancellations {
            self.0.waiters.wake();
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
    /// Removes dropped leases, and reserves room for as many as remain so that pruning has a constant average cost.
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
        let mut failing = false;
        loop {
            let pause = self.state.lock().pause;
            let next_pass = after(Instant::now(), pause);
            let waited: Result<Option<()>> = self.waiters.wait(next_pass, WaitMode::Resume, || {
                let failed = self.pass(true, &mut failing).is_err();
                let hint = if failed { PollHint::At(CANCEL_POLL) } else { PollHint::Idle };
                Ok(((self.state.lock().pause < pause).then_some(()), hint))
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
        let deadline = Deadline { deadline: began + pause / 2, grace, interrupt: None };

        for _ in 0..LOCKED_TRIES {
            leases = self.renew(deadline, leases).inspect_err(|error| {
                if !std::mem::replace(failing, true) {
                    log::warn!("cannot renew leases, and will keep trying: {error}");
                }
            })?;
            *failing = false;
            if leases.is_empty() || Instant::now() >= deadline.deadline {
                break;
            }
            std::thread::sleep(LOCKED_PAUSE.delay(0));
        }
        Ok(())
    }

    /// Returns the leases that need renewal but were locked.
    fn renew(&self, deadline: Deadline<'_>, leases: Vec<Arc<Lease>>) -> Result<Vec<Arc<Lease>>> {
        let sent = Instant::now();
        let requests =
            Vec::from_iter(leases.iter().map(|lease| (lease.receipt, lease.needs_renewal(sent).then_some(lease.term))));
        let mut locked = Vec::new();
        for (result, lease) in self.store.renew(deadline, &requests)?.into_iter().zip(leases) {
            match result {
                RenewResult::Extended => lease.extended(sent, lease.term),
                RenewResult::Lost => lease.request_stop(Stop::LeaseLost),
                RenewResult::Locked => locked.push(lease),
                RenewResult::Held | RenewResult::Unknown => {}
            }
        }
        Ok(locked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Receipt;

    #[test]
    fn a_dropped_lease_is_forgotten_and_no_longer_sets_the_pause() {
        let lease =
            |seconds| Lease::new(Receipt { id: 1, token: 2 }, 1.into(), Duration::from_secs(seconds), Instant::now());
        let [short, long] = [6, 12].map(|seconds| Arc::new(lease(seconds)));
        let leases = vec![Arc::downgrade(&short), Arc::downgrade(&long)];
        let mut state = State { leases, pause: LONGEST_PAUSE, started: true, dropped: false };
        assert_eq!(state.live().1, Duration::from_secs(1));
        drop(short);
        assert_eq!((state.live().1, state.leases.len()), (Duration::from_secs(2), 1));
    }
}

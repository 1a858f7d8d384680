//! The thread that renews a broker's leases, all in one statement, and notices cancellations.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::renew::RenewResult;
use super::state::{Lease, Stop};
use crate::backoff::Backoff;
use crate::broker::Context;
use crate::db::{Deadline, STALL};
use crate::error::Result;
use crate::store::Store;
use crate::thread::spawn;
use crate::time::after;
use crate::wake::{Notice, Notifier, Subscription};

/// How often held tasks are checked for cancellation while notifications don't arrive.
const CANCEL_POLL: Duration = Duration::from_millis(500);

/// How often the renewer wakes during the shortest lease. It first renews after a third of the lease, so three
/// renewals in a row may fail before the lease runs out.
const PASSES: u32 = 6;

/// The pause between passes, unless a lease needs a shorter one.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Claims often lock the row of a key that gets many messages, which could make its holder miss every renewal.
/// So a locked lease is tried this many times in a pass.
const LOCKED_TRIES: usize = 20;
const LOCKED_PAUSE: Backoff = Backoff::fixed(Duration::from_millis(4)).jitter(1.0);

/// Says whether a lease is to be renewed at a given moment.
type Due = fn(&Lease, Instant) -> bool;

/// Dropping it ends the thread.
pub(crate) struct Renewer {
    shared: Arc<Shared>,
    /// Tells of each cancellation of a running task.
    _subscription: Arc<Subscription>,
}

struct Shared {
    store: Arc<Store>,
    safety_poll: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The references are weak, so that dropping a claim ends its renewal without a lock or any I/O.
    leases: Vec<Weak<Lease>>,
    /// The length of `leases` at which the dropped ones are removed.
    prune_at: usize,
    pause: Duration,
    /// When the last pass that succeeded began.
    renewed_at: Option<Instant>,
    cancellations: u64,
    /// A cancellation was announced or may have been missed, so all leases should be checked now.
    check_due: bool,
    listening: bool,
    started: bool,
    dropped: bool,
}

impl Context {
    pub fn renewer(&self) -> &Renewer {
        self.parts.get_or_init(|| Renewer::new(self.store.clone(), &self.notifier))
    }
}

impl Renewer {
    fn new(store: Arc<Store>, notifier: &Notifier) -> Self {
        let (topic, state) =
            (store.schema.revoked_topic(), Mutex::new(State { pause: LONGEST_PAUSE, ..State::default() }));
        let shared = Arc::new(Shared { store, safety_poll: notifier.safety_poll(), state, changed: Condvar::new() });
        let subscriber = shared.clone();
        Self { shared, _subscription: notifier.subscribe(topic, move |notice| subscriber.on_notice(notice)) }
    }

    /// How many cancellations have been announced.
    pub fn cancellations(&self) -> u64 {
        self.shared.state.lock().cancellations
    }

    /// Renews from this thread if the renewer has fallen behind, because its statements fail or stall, or because
    /// the process was suspended.
    pub fn catch_up(&self, deadline: Deadline<'_>) -> Result<()> {
        let (now, state) = (Instant::now(), self.shared.state.lock());
        // After a pass, each lease has two thirds of its term left, so none has run out within half a term.
        let is_behind = state.renewed_at.is_none_or(|at| now > after(at, state.pause * (PASSES / 2)));
        drop(state);
        if is_behind { self.shared.renew_now(deadline, Lease::needs_renewal) } else { Ok(()) }
    }

    /// Renews every lease from this thread, however long it has left by the local clock.
    pub fn renew_all(&self, deadline: Deadline<'_>) -> Result<()> {
        self.shared.renew_now(deadline, Lease::may_renew)
    }

    /// Starts renewing `leases`. `cancellations` is the count from before their claim was sent. If it has changed,
    /// one of them may have been cancelled before the claim's reply arrived, so they are checked at once.
    pub fn adopt<'a>(&self, leases: impl Iterator<Item = &'a Arc<Lease>>, cancellations: u64) {
        let mut state = self.shared.state.lock();
        let old_pause = state.pause;
        for lease in leases {
            if state.leases.len() >= state.prune_at {
                state.prune();
            }
            state.leases.push(Arc::downgrade(lease));
            state.pause = state.pause.min(lease.term / PASSES);
        }
        if !state.started && !state.leases.is_empty() {
            let shared = self.shared.clone();
            let thread = spawn("renewer", move || shared.run());
            state.started = thread.inspect_err(|error| log::error!("leases are not being renewed: {error}")).is_ok();
        }
        state.check_due |= state.cancellations != cancellations;
        if state.check_due || state.pause < old_pause {
            self.shared.changed.notify_one();
        }
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.shared.state.lock().dropped = true;
        self.shared.changed.notify_one();
    }
}

impl State {
    /// Removes dropped leases, and leaves room for half as many again, so that pruning has a constant average cost.
    /// More room would keep more memory, because a weak reference holds on to its lease's allocation.
    fn prune(&mut self) {
        self.leases.retain(|lease| lease.strong_count() > 0);
        self.prune_at = (self.leases.len() * 3 / 2).max(64);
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
    fn on_notice(&self, notice: Notice) {
        let mut state = self.state.lock();
        let listening = match notice {
            Notice::Listening(listening) => listening,
            Notice::Closed => false,
            _ => state.listening,
        };
        state.cancellations += u64::from(notice == Notice::Notified);
        state.check_due |= notice == Notice::Notified || listening != state.listening;
        state.listening = listening;
        self.changed.notify_one();
    }

    fn run(&self) {
        let (mut passed_at, mut checked_at) = (Instant::now(), Instant::now());
        let (mut failing, mut check_failed) = (false, false);
        while let Some(check_all) = self.wait(passed_at, checked_at, check_failed) {
            let failed = self.pass(check_all, &mut failing).is_err();
            passed_at = Instant::now();
            if check_all {
                (checked_at, check_failed) = (passed_at, failed);
            }
        }
    }

    /// Sleeps until the next pass, and returns whether that should check all leases for cancellation.
    /// `None` means that the renewer was dropped.
    fn wait(&self, passed_at: Instant, checked_at: Instant, check_failed: bool) -> Option<bool> {
        let mut state = self.state.lock();
        while !state.dropped {
            let check_every = if state.listening && !check_failed { self.safety_poll } else { CANCEL_POLL };
            let (pass_at, check_at, now) =
                (after(passed_at, state.pause), after(checked_at, check_every), Instant::now());
            let check_all = std::mem::take(&mut state.check_due) || now >= check_at;
            if check_all || now >= pass_at {
                return Some(check_all);
            }
            self.changed.wait_until(&mut state, pass_at.min(check_at));
        }
        None
    }

    /// Renews the leases that need it, and with `check_all`, asks whether the others are still held.
    fn pass(&self, check_all: bool, failing: &mut bool) -> Result<()> {
        let began = Instant::now();
        let (mut leases, pause) = self.state.lock().live();
        leases.retain(|lease| !lease.is_lost() && (check_all || lease.needs_renewal(began)));
        // A renewal that stalls is given up early, or the lease would run out before a new connection could be tried.
        let grace = STALL.min(pause * 2).max(CANCEL_POLL);
        let deadline = Deadline { deadline: began + pause / 2, grace, interrupt: None };

        for _ in 0..LOCKED_TRIES {
            leases = self.renew(deadline, leases, Lease::needs_renewal).inspect_err(|error| {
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
        self.state.lock().renewed_at = Some(began);
        Ok(())
    }

    /// Sends one statement for the leases that are `due`. It skips those that are locked, as a claim does too.
    fn renew_now(&self, deadline: Deadline<'_>, due: Due) -> Result<()> {
        let began = Instant::now();
        let (mut leases, _) = self.state.lock().live();
        leases.retain(|lease| !lease.is_lost() && due(lease, began));
        self.renew(deadline, leases, due)?;
        self.state.lock().renewed_at = Some(began);
        Ok(())
    }

    /// Renews the leases that are `due`, and checks the others. Returns those that are due but were locked.
    fn renew(&self, deadline: Deadline<'_>, leases: Vec<Arc<Lease>>, due: Due) -> Result<Vec<Arc<Lease>>> {
        if leases.is_empty() {
            return Ok(leases);
        }
        let sent = Instant::now();
        let requests =
            Vec::from_iter(leases.iter().map(|lease| (lease.receipt, due(lease, sent).then_some(lease.term))));
        let mut locked = Vec::new();
        for (result, lease) in self.store.renew(deadline, &requests)?.into_iter().zip(leases) {
            match result {
                RenewResult::Extended => lease.extended(sent, lease.term),
                RenewResult::Lost => lease.request_stop(Stop::LeaseLost),
                RenewResult::Locked => locked.push(lease),
                RenewResult::Held => {}
            }
        }
        Ok(locked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lease::Receipt;

    #[test]
    fn a_dropped_lease_is_forgotten_and_no_longer_sets_the_pause() {
        let lease =
            |seconds| Lease::new(Receipt { id: 1, token: 2 }, 1.into(), Duration::from_secs(seconds), Instant::now());
        let [short, long] = [6, 12].map(|seconds| Arc::new(lease(seconds)));
        let leases = vec![Arc::downgrade(&short), Arc::downgrade(&long)];
        let mut state = State { leases, ..State::default() };
        assert_eq!(state.live().1, Duration::from_secs(1));
        drop(short);
        assert_eq!((state.live().1, state.leases.len()), (Duration::from_secs(2), 1));
    }
}

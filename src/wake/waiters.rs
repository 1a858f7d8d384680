//! The wait loop: poll, and sleep on a channel until the wait queue says to poll again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::poll_hint::PollHint;
use super::poll_schedule::PollSchedule;
use super::registry::{Registry, Subscriber, Topic};
use super::subscription::Notice;
use super::wait_queue::{Id, Step, WaitMode, WaitQueue};
use crate::backoff::Backoff;
use crate::error::Error;
use crate::random::noise;
use crate::time::after;

/// How long a call keeps polling past its deadline while rows are locked. Another claim commits well
/// within this time, so a lock that outlasts it belongs to a long transaction, whose rows are not eligible.
const CONTENDED_OVERTIME: Duration = Duration::from_millis(100);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

/// The threads that wait on one topic with one backoff. It is subscribed for as long as it lives.
pub(crate) struct Waiters {
    registry: Arc<Registry>,
    topic: Topic,
    state: Mutex<State>,
    closed: AtomicBool,
}

struct State {
    wait_queue: WaitQueue,
    wakers: BTreeMap<Id, Sender<()>>,
}

/// A waiter's place. Dropping it leaves the wait queue, also on an error or a panic.
struct WaiterGuard<'a> {
    waiters: &'a Waiters,
    id: Id,
    waker: Option<Receiver<()>>,
}

impl Waiters {
    pub(super) fn new(registry: Arc<Registry>, topic: Topic, backoff: Backoff, safety_poll: Duration) -> Self {
        let state = State {
            wait_queue: WaitQueue::new(PollSchedule::new(backoff, safety_poll, Instant::now())),
            wakers: BTreeMap::new(),
        };
        Self { registry, topic, state: Mutex::new(state), closed: false.into() }
    }

    /// Calls `poll` whenever there may be work, until it finds some or `deadline` passes.
    pub fn wait<T, E: From<Error>>(
        &self,
        deadline: Instant,
        mode: WaitMode,
        poll: impl FnMut() -> Result<(Option<T>, PollHint), E>,
    ) -> Result<Option<T>, E> {
        self.wait_with_grace(deadline, Duration::ZERO, mode, poll)
    }

    /// As `wait`, but uses up to half of `grace` after the deadline to outlast a lock, so that a lost race
    /// is not reported as an empty queue.
    pub fn wait_with_grace<T, E: From<Error>>(
        &self,
        deadline: Instant,
        grace: Duration,
        mode: WaitMode,
        mut poll: impl FnMut() -> Result<(Option<T>, PollHint), E>,
    ) -> Result<Option<T>, E> {
        let mut guard =
            WaiterGuard { waiters: self, id: self.change(|state| state.wait_queue.join(mode)), waker: None };
        let (mut until, mut overtime_began) = (deadline, None);
        loop {
            let step = guard.next(mode, until);
            if self.closed.load(Relaxed) {
                return Err(Error::closed().into());
            }
            match (step, &guard.waker) {
                (Step::Sleep(timer), Some(waker)) => {
                    let _ = waker.recv_deadline(timer.map_or(until, |timer| timer.min(until)));
                    continue;
                }
                (Step::Poll, _) => {}
                _ => return Ok(None),
            }
            let (found, hint) = poll()?;
            let now = Instant::now();
            self.change(|state| state.wait_queue.polled(guard.id, found.is_some(), hint, now, noise()));
            match hint {
                _ if found.is_some() => return Ok(found),
                _ if now < deadline => {}
                PollHint::Ready(_) | PollHint::Rescan => {}
                PollHint::Contended(_) => {
                    let began = *overtime_began.get_or_insert(now);
                    let end = (began + CONTENDED_OVERTIME).min(after(deadline, grace / 2));
                    if now >= end {
                        return Ok(None);
                    }
                    // Each pause is as long as all the earlier ones together.
                    until = end.min(now + (now - began).max(SHORTEST_PAUSE));
                }
                _ => return Ok(None),
            }
        }
    }

    /// Wakes a waiter, as a notification does.
    pub fn wake(&self) {
        self.change(|state| state.wait_queue.notify());
    }

    /// Ends every wait, now and later, with an error.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.state.lock().wakers.clear();
    }

    /// Set by `close`. A poll that is waiting for the server should give up then.
    pub fn closed(&self) -> &AtomicBool {
        &self.closed
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state);
        let State { wait_queue, wakers } = &mut *state;
        for waker in wait_queue.wakes().filter_map(|id| wakers.get(&id)) {
            // A full channel already holds a wake-up.
            let _ = waker.try_send(());
        }
        value
    }
}

impl Subscriber for Waiters {
    fn tell(&self, notice: Notice) {
        match notice {
            Notice::Notified | Notice::CommittedLate(_) => self.wake(),
            Notice::Listening(listening) => self.change(|state| state.wait_queue.set_listening(listening)),
            Notice::FoundEmpty(_) => {}
            Notice::Closed => self.close(),
        }
    }
}

impl Drop for Waiters {
    fn drop(&mut self) {
        self.registry.prune(&self.topic);
    }
}

impl WaiterGuard<'_> {
    /// The waker is registered under the lock that decides on sleep, so no wake-up falls in between.
    fn next(&mut self, mode: WaitMode, deadline: Instant) -> Step {
        self.waiters.change(|state| {
            let now = Instant::now();
            let step = state.wait_queue.next(self.id, mode, now >= deadline, now, noise());
            if matches!(step, Step::Sleep(_)) && self.waker.is_none() {
                let (sender, receiver) = crossbeam_channel::bounded(1);
                state.wakers.insert(self.id, sender);
                self.waker = Some(receiver);
            }
            step
        })
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.waiters.change(|state| {
            state.wakers.remove(&self.id);
            state.wait_queue.leave(self.id);
        });
    }
}

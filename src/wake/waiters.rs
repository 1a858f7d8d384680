//! The wait loop: poll, and sleep on a channel until the wait_queue says to poll again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::registry::{Registry, Topic};
use super::wait_queue::{Id, PollHint, Step, WaitMode, WaitQueue};
use crate::backoff::Backoff;
use crate::error::Error;
use crate::random::noise;

/// The threads that wait on one topic with one backoff. It is subscribed for as long as it lives.
pub(crate) struct Waiters {
    registry: Arc<Registry>,
    topic: Topic,
    state: Mutex<State>,
    closed: AtomicBool,
    notifications: AtomicU64,
}

struct State {
    wait_queue: WaitQueue,
    wakers: BTreeMap<Id, Sender<()>>,
}

/// A waiter's place. Dropping it leaves the wait_queue, also on an error or a panic.
struct WaiterGuard<'a> {
    waiters: &'a Waiters,
    id: Id,
    waker: Option<Receiver<()>>,
}

impl Waiters {
    pub(super) fn new(registry: Arc<Registry>, topic: Topic, backoff: Backoff, safety_poll: Duration) -> Self {
        let state = State { wait_queue: WaitQueue::new(backoff, safety_poll, Instant::now()), wakers: BTreeMap::new() };
        Self { registry, topic, state: Mutex::new(state), closed: false.into(), notifications: 0.into() }
    }

    /// Calls `poll` whenever there may be work, until it finds some or `deadline` passes.
    pub fn wait<T, E: From<Error>>(
        &self,
        deadline: Instant,
        entry: WaitMode,
        mut poll: impl FnMut() -> Result<(Option<T>, PollHint), E>,
    ) -> Result<Option<T>, E> {
        let mut guard =
            WaiterGuard { waiters: self, id: self.change(|state| state.wait_queue.join(entry)), waker: None };
        loop {
            let step = guard.next(entry, deadline);
            if self.closed.load(Relaxed) {
                return Err(Error::closed().into());
            }
            match (step, &guard.waker) {
                (Step::Sleep(timer), Some(waker)) => {
                    let _ = waker.recv_deadline(timer.map_or(deadline, |timer| timer.min(deadline)));
                }
                (Step::Poll, _) => {
                    let (found, hint) = poll()?;
                    let now = Instant::now();
                    self.change(|state| state.wait_queue.polled(guard.id, found.is_some(), hint, now, noise()));
                    if found.is_some() || now >= deadline {
                        return Ok(found);
                    }
                }
                _ => return Ok(None),
            }
        }
    }

    pub(super) fn notify(&self) {
        self.notifications.fetch_add(1, Relaxed);
        self.wake();
    }

    /// Wakes a waiter, as a notification does.
    pub fn wake(&self) {
        self.change(|state| state.wait_queue.notify());
    }

    /// How many notifications have come.
    pub fn notifications(&self) -> u64 {
        self.notifications.load(Relaxed)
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

    pub(super) fn set_listening(&self, listening: bool) {
        self.change(|state| state.wait_queue.set_listening(listening));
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

impl Drop for Waiters {
    fn drop(&mut self) {
        self.registry.prune(&self.topic);
    }
}

impl WaiterGuard<'_> {
    /// The waker is hung under the same lock that decides on sleep, so no wake-up falls in between.
    fn next(&mut self, entry: WaitMode, deadline: Instant) -> Step {
        self.waiters.change(|state| {
            let now = Instant::now();
            let step = state.wait_queue.next(self.id, entry, now >= deadline, now, noise());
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

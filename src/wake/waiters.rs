//! The wait loop: look, and sleep on a channel until the roster says to look again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::registry::{Registry, Topic};
use super::roster::{Entry, Id, Outlook, Roster, Step};
use crate::backoff::{Backoff, noise};
use crate::error::Error;

/// The threads that wait on one topic with one backoff. It is subscribed for as long as it lives.
pub(crate) struct Waiters {
    registry: Arc<Registry>,
    topic: Topic,
    room: Mutex<Room>,
    closed: AtomicBool,
    notifications: AtomicU64,
}

struct Room {
    roster: Roster,
    bells: BTreeMap<Id, Sender<()>>,
}

/// A waiter's place. Dropping it leaves the roster, also on an error or a panic.
struct Seat<'a> {
    waiters: &'a Waiters,
    id: Id,
    bell: Option<Receiver<()>>,
}

impl Waiters {
    pub(super) fn new(registry: Arc<Registry>, topic: Topic, backoff: Backoff, safety_poll: Duration) -> Self {
        let room = Room { roster: Roster::new(backoff, safety_poll, Instant::now()), bells: BTreeMap::new() };
        Self { registry, topic, room: Mutex::new(room), closed: false.into(), notifications: 0.into() }
    }

    /// Calls `look` whenever there may be work, until it finds some or `deadline` passes.
    pub fn wait<T, E: From<Error>>(
        &self,
        deadline: Instant,
        entry: Entry,
        mut look: impl FnMut() -> Result<(Option<T>, Outlook), E>,
    ) -> Result<Option<T>, E> {
        let mut seat = Seat { waiters: self, id: self.change(|room| room.roster.join(entry)), bell: None };
        loop {
            let step = seat.next(entry, deadline);
            if self.closed.load(Relaxed) {
                return Err(Error::closed().into());
            }
            match (step, &seat.bell) {
                (Step::Sleep(timer), Some(bell)) => {
                    let _ = bell.recv_deadline(timer.map_or(deadline, |timer| timer.min(deadline)));
                }
                (Step::Look, _) => {
                    let (found, outlook) = look()?;
                    let now = Instant::now();
                    self.change(|room| room.roster.looked(seat.id, found.is_some(), outlook, now, noise()));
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
        self.change(|room| room.roster.notify());
    }

    /// How many notifications have come.
    pub fn notifications(&self) -> u64 {
        self.notifications.load(Relaxed)
    }

    /// Ends every wait, now and later, with an error.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.room.lock().bells.clear();
    }

    /// Set by `close`. A look that is waiting for the server should give up then.
    pub fn closed(&self) -> &AtomicBool {
        &self.closed
    }

    pub(super) fn set_listening(&self, listening: bool) {
        self.change(|room| room.roster.set_listening(listening));
    }

    fn change<T>(&self, change: impl FnOnce(&mut Room) -> T) -> T {
        let mut room = self.room.lock();
        let value = change(&mut room);
        let Room { roster, bells } = &mut *room;
        for bell in roster.nudges().filter_map(|id| bells.get(&id)) {
            // A full channel already holds a nudge.
            let _ = bell.try_send(());
        }
        value
    }
}

impl Drop for Waiters {
    fn drop(&mut self) {
        self.registry.prune(&self.topic);
    }
}

impl Seat<'_> {
    /// The bell is hung under the same lock that decides on sleep, so no nudge falls in between.
    fn next(&mut self, entry: Entry, deadline: Instant) -> Step {
        self.waiters.change(|room| {
            let now = Instant::now();
            let step = room.roster.next(self.id, entry, now >= deadline, now, noise());
            if matches!(step, Step::Sleep(_)) && self.bell.is_none() {
                let (sender, receiver) = crossbeam_channel::bounded(1);
                room.bells.insert(self.id, sender);
                self.bell = Some(receiver);
            }
            step
        })
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.waiters.change(|room| {
            room.bells.remove(&self.id);
            room.roster.leave(self.id);
        });
    }
}

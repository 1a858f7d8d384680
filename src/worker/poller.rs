//! The pollers: each waits until the handlers have room, and then for work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::event::Event;
use super::floor::{Floor, Shop};
use crate::backoff::Backoff;
use crate::db::{Limit, STALL, spawn};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{CENTURY, after};
use crate::queue::{Fetch, Kind, PollInfo};
use crate::store::{Suspects, Wish};
use crate::wake::{Entry, Outlook};

/// An empty poll lasts this long. It sends no statement, and only lets surplus pollers retire.
const POLL: Duration = Duration::from_secs(2);

/// How soon a poller that is waiting for room notices that the broker was closed.
const CLOSE_CHECK: Duration = Duration::from_millis(250);

/// Claiming pauses while this much is waiting to be settled.
const MAX_UNSETTLED: usize = 2000;
const MAX_UNSETTLED_BYTES: usize = 16 << 20;

const AFTER_ERROR: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(2)).jitter(0.5);

/// Why a poll ended without a look, or with a failed one.
enum Miss {
    /// Other pollers took the room while this one slept.
    NoRoom,
    Failed(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What a look brought: the first claim's poll data and their number, or nothing that could go ahead.
type Brought = Option<(PollInfo, usize)>;

impl<K: Kind> Floor<K> {
    pub fn wish(&self) -> Option<Wish> {
        let clogged = self.unsettled >= MAX_UNSETTLED || self.unsettled_bytes >= MAX_UNSETTLED_BYTES;
        self.prefetch.wish(self.scaler.target()).filter(|_| !clogged && !self.stopping)
    }
}

impl<K: Kind> Shop<K> {
    /// Starts pollers until there are as many as the scaler wants.
    pub fn hire_pollers(self: &Arc<Self>) -> Result<()> {
        let mut floor = self.floor.lock();
        while floor.pollers < floor.scaler.target() && !floor.stopping {
            let shop = self.clone();
            spawn("poller", move || shop.poll())?;
            floor.pollers += 1;
        }
        Ok(())
    }

    /// Wakes a poller that is waiting for room, if there is some.
    pub fn offer_room(&self, floor: &Floor<K>) {
        if floor.pollers_waiting_for_room > 0 && floor.wish().is_some() {
            self.room.notify_one();
        }
    }

    fn poll(self: Arc<Self>) {
        let mut failures = 0_u32;
        while self.wait_for_room() {
            // A claim that is slow rather than stalled gets more time on each try.
            let patience = STALL.saturating_mul(1 << failures.min(4));
            let mut fetch = Fetch::new(&self.queue);
            let polled = self.waiters.wait(Instant::now() + POLL, Entry::Resume, || self.look(&mut fetch, patience));
            self.rescale(&polled);
            match polled {
                Err(Miss::Failed(error)) => {
                    self.trouble(&error);
                    let mut floor = self.floor.lock();
                    self.quieter.wait_while_for(&mut floor, |floor| !floor.stopping, AFTER_ERROR.delay(failures));
                    failures = failures.saturating_add(1);
                }
                _ => failures = 0,
            }
        }
    }

    /// Returns `false`, having signed off, if this poller should end instead.
    fn wait_for_room(&self) -> bool {
        let mut floor = self.floor.lock();
        while !floor.stopping && floor.pollers <= floor.scaler.target() {
            if floor.wish().is_some() {
                return true;
            }
            floor.scaler.on_handlers_busy(Instant::now());
            floor.pollers_waiting_for_room += 1;
            self.room.wait_for(&mut floor, CLOSE_CHECK);
            floor.pollers_waiting_for_room -= 1;
            if self.queue.store().check_open().is_err() {
                MutexGuard::unlocked(&mut floor, || self.stop());
            }
        }
        floor.pollers -= 1;
        self.offer_room(&floor);
        self.mail.notify_one();
        self.quieter.notify_all();
        false
    }

    fn look(&self, fetch: &mut Fetch<'_, K>, patience: Duration) -> Result<(Option<Brought>, Outlook), Miss> {
        let mut floor = self.floor.lock();
        let mut wish = floor.wish().ok_or(Miss::NoRoom)?;
        wish.suspects = if std::mem::replace(&mut floor.has_suspect, true) { Suspects::None } else { Suspects::One };
        floor.prefetch.asked(wish);
        self.offer_room(&floor);
        drop(floor);

        // One try, so that the scaler hears of each failure. A shutdown does not interrupt it, but
        // waits to give back what it brings.
        let now = Instant::now();
        let looked = fetch.look(Limit { deadline: now, grace: patience, interrupt: None }, wish, after(now, CENTURY));
        let (claims, outlook, failure) = match looked {
            Ok((claims, outlook)) => (claims, outlook, None),
            Err(error) => (Vec::new(), Outlook::default(), Some(error)),
        };
        let brought = claims.first().map(|first| (first.poll_info(), claims.len()));
        if let Some((info, count)) = brought {
            self.emit(Event::Claimed { count, info });
        }

        let mut floor = self.floor.lock();
        floor.prefetch.received(wish, claims.len(), claims.iter().map(|claim| claim.bytes()).sum(), outlook.more > 0);
        if wish.suspects == Suspects::One {
            floor.has_suspect = claims.iter().any(|claim| claim.is_suspect());
        }
        let now = Instant::now();
        floor.buffer.extend(claims.into_iter().map(|claim| (claim, now)));
        if floor.stopping {
            floor.give_back_buffer(0);
        }
        if floor.busy + floor.buffer.len() > floor.running.len() {
            // The clerk watches that these don't go stale.
            self.mail.notify_one();
        }
        if failure.is_none() && std::mem::take(&mut floor.failing) {
            log::info!("the worker of queue {:?} has reached the database again", self.queue.name());
        }
        self.offer_room(&floor);
        drop(floor);
        if brought.is_some() {
            self.stocked.notify_one();
        }
        failure.map_or(Ok(((brought.is_some() || outlook.more > 0).then_some(brought), outlook)), |error| {
            Err(error.into())
        })
    }

    fn rescale(self: &Arc<Self>, polled: &Result<Option<Brought>, Miss>) {
        // Statistics normally come with the claims. Only a backlog without them is worth asking about.
        let asked = match polled {
            Ok(Some(Some((info, _)))) if !info.sync_match() && info.stats().is_none() && info.queue_time() > POLL => {
                self.queue.recent_stats().ok()
            }
            _ => None,
        };
        let mut floor = self.floor.lock();
        let (scaler, now) = (&mut floor.scaler, Instant::now());
        let before = scaler.target();
        asked.into_iter().for_each(|stats| scaler.on_stats(now, stats));
        match polled {
            Ok(Some(Some((info, count)))) => scaler.on_fetch(now, info, *count),
            Ok(None) => scaler.on_empty(now),
            Err(Miss::Failed(error)) if matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::Timeout) => {
                scaler.on_overload(now)
            }
            Err(Miss::Failed(_)) => scaler.on_empty(now),
            Ok(Some(None)) | Err(Miss::NoRoom) => {}
        }
        let pollers = scaler.target();
        drop(floor);
        if pollers != before {
            self.emit(Event::Scaled { pollers });
            self.hire_pollers().unwrap_or_else(|error| self.trouble(&error));
        }
    }
}

//! Which of a topic's waiting threads polls and which sleep: a state machine with no I/O and no clock.
//!
//! One invariant prevents lost wake-ups: while the schedule calls for a poll, no waiter sleeps unless
//! another has been woken.

use std::collections::BTreeSet;
use std::time::Instant;

use super::poll_hint::PollHint;
use super::poll_schedule::PollSchedule;

/// Waiters are numbered as they join.
pub(super) type Id = u64;

/// When a waiter polls without having been woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WaitMode {
    /// It polls on arrival.
    Poll,
    /// It polls on arrival unless other threads are already waiting. Before it times out, it polls if
    /// work may have been missed.
    Join,
    /// As `Join`, but it also polls before timing out if no poll has begun since it arrived. This is for
    /// work that can become ready with neither a notification nor a known due time.
    Verify,
    /// It continues an earlier wait, so it polls only when the schedule calls for that.
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Poll,
    /// Sleep until woken, or until this moment if the waiter holds the timer.
    Sleep(Option<Instant>),
    GiveUp,
}

#[derive(Clone, Debug)]
pub(super) struct WaitQueue {
    schedule: PollSchedule,
    asleep: BTreeSet<Id>,
    woken: BTreeSet<Id>,
    polling: BTreeSet<Id>,
    newest: Id,
    /// The newest waiter when the last poll began.
    newest_at_poll: Id,
    /// The last poll suggests that a new waiter would find work.
    poll_on_arrival: bool,
    /// The waiter that was last given the timer, and the time that it was told.
    armed: Option<(Id, Instant)>,
    wakes: Vec<Id>,
}

impl WaitQueue {
    pub fn new(schedule: PollSchedule) -> Self {
        Self {
            schedule,
            asleep: BTreeSet::new(),
            woken: BTreeSet::new(),
            polling: BTreeSet::new(),
            newest: 0,
            newest_at_poll: 0,
            poll_on_arrival: false,
            armed: None,
            wakes: Vec::new(),
        }
    }

    /// The sleepers whose threads must call `next` again.
    pub fn wakes(&mut self) -> impl Iterator<Item = Id> {
        self.wakes.drain(..)
    }

    pub fn join(&mut self, mode: WaitMode) -> Id {
        self.newest += 1;
        let alone = mode != WaitMode::Resume && self.asleep.is_empty();
        let must_poll = mode == WaitMode::Poll || alone || self.poll_on_arrival;
        if must_poll { &mut self.woken } else { &mut self.asleep }.insert(self.newest);
        self.restore();
        self.newest
    }

    /// A notification came.
    pub fn notify(&mut self) {
        self.schedule.notify();
        self.restore();
    }

    pub fn set_listening(&mut self, listening: bool) {
        self.schedule.set_listening(listening);
        self.restore();
    }

    /// What a waiter that is not polling should do now. `noise` is a random number from 0 to 1.
    pub fn next(&mut self, id: Id, mode: WaitMode, expired: bool, now: Instant, noise: f64) -> Step {
        self.schedule.advance(now, noise);
        self.restore();
        if self.woken.remove(&id) || (expired && self.may_have_missed_work(id, mode)) {
            self.asleep.remove(&id);
            self.polling.insert(id);
            self.newest_at_poll = self.newest;
            self.schedule.begin(now, noise);
            self.restore();
            Step::Poll
        } else if expired {
            Step::GiveUp
        } else if self.asleep.first() == Some(&id) {
            self.armed = Some((id, self.schedule.timer()));
            Step::Sleep(Some(self.schedule.timer()))
        } else {
            Step::Sleep(None)
        }
    }

    /// A poll ended. A waiter that found work has left.
    pub fn polled(&mut self, id: Id, found: bool, hint: PollHint, now: Instant, noise: f64) {
        self.polling.remove(&id);
        self.schedule.record(found, hint, now, noise);
        let wanted = hint.polls_wanted();
        if !found {
            // This thread is already awake, so it is the cheapest one to make a further poll.
            if wanted > 0 { &mut self.woken } else { &mut self.asleep }.insert(id);
        }
        let limited = matches!(hint, PollHint::Limited(_));
        self.poll_on_arrival = wanted > 0 || (found && !limited && !self.schedule.is_listening());
        (self.woken.len()..wanted.min(self.woken.len() + self.asleep.len())).for_each(|_| self.wake_newest());
        self.restore();
    }

    /// A waiter leaves, at any point. A wake-up that it had, or a poll that it did not finish, passes to another.
    pub fn leave(&mut self, id: Id) {
        self.asleep.remove(&id);
        if self.woken.remove(&id) | self.polling.remove(&id) {
            self.schedule.abandon();
        }
        self.restore();
    }

    /// Whether a waiter whose time is up must poll before it reports that there is no work.
    fn may_have_missed_work(&self, id: Id, mode: WaitMode) -> bool {
        let unchecked = id > self.newest_at_poll && (!self.schedule.is_listening() || mode == WaitMode::Verify);
        let inconclusive = self.schedule.is_stale() || self.schedule.is_contended() || !self.polling.is_empty();
        mode != WaitMode::Resume && (unchecked || inconclusive)
    }

    /// Waking the newest waiter lets surplus ones time out, so that their owner can retire them.
    fn wake_newest(&mut self) {
        if let Some(id) = self.asleep.pop_last() {
            self.woken.insert(id);
            self.wakes.push(id);
        }
    }

    /// Restores the module's invariant, and gives the timer to the oldest sleeper.
    fn restore(&mut self) {
        if self.schedule.is_stale() && self.woken.is_empty() {
            self.wake_newest();
        }
        let timer = self.schedule.timer();
        if let Some(&oldest) = self.asleep.first()
            && self.armed.is_none_or(|(holder, until)| holder != oldest || timer < until)
        {
            self.armed = Some((oldest, timer));
            self.wakes.push(oldest);
        }
    }
}

#[cfg(test)]
mod interleavings;
#[cfg(test)]
mod tests;

//! Who polls for work and who sleeps: the waiters of one topic, as a state machine with no I/O and no clock.
//!
//! The rule that loses no wake-up: while the wait_queue is stale, no waiter sleeps unless another has been
//! woken. Only the start of a poll makes it fresh.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::time::after;

/// For "poll again soon". What is in the way is usually a commit, and rarely a long transaction.
const SOON: Backoff = Backoff::exponential(Duration::from_millis(2), Duration::from_secs(1));

/// Waiters are numbered as they join.
pub(super) type Id = u64;

/// What a poll learned besides what it took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PollHint {
    /// How many more waiters would find work now.
    pub more: usize,
    /// When there will next be work, if nothing changes.
    pub next_in: Option<Duration>,
    /// Work may appear without a notification, because something was locked or committing.
    pub contended: bool,
}

/// How a waiter arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WaitMode {
    /// It polls at once.
    Poll,
    /// It polls, unless others are asleep. If it finds nothing, it vouches that there was nothing.
    Join,
    /// The same, but it never gives up unless a poll has begun since it came. For work that can become
    /// ready with neither a notification nor a known moment.
    Verify,
    /// It carries on an earlier wait, so it polls only when there is cause.
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Poll,
    /// Until signalled, or until this moment if the waiter holds the timer.
    Sleep(Option<Instant>),
    GiveUp,
}

#[derive(Clone, Debug)]
pub(super) struct WaitQueue {
    backoff: Backoff,
    safety_poll: Duration,
    listening: bool,
    asleep: BTreeSet<Id>,
    woken: BTreeSet<Id>,
    polling: BTreeSet<Id>,
    newest: Id,
    /// The newest waiter when the last poll began.
    newest_at_poll: Id,
    /// There may be work that no poll has begun after.
    stale: bool,
    /// The last poll suggests that a newcomer should poll too.
    promising: bool,
    /// When polls have said that there will be work.
    due: Option<Instant>,
    poll_at: Instant,
    poll_step: u32,
    soon_step: u32,
    /// Who was last given the timer, and for when.
    armed: Option<(Id, Instant)>,
    wakes: Vec<Id>,
}

impl WaitQueue {
    pub fn new(backoff: Backoff, safety_poll: Duration, now: Instant) -> Self {
        Self {
            backoff,
            safety_poll,
            listening: false,
            asleep: BTreeSet::new(),
            woken: BTreeSet::new(),
            polling: BTreeSet::new(),
            newest: 0,
            newest_at_poll: 0,
            stale: true,
            promising: false,
            due: None,
            poll_at: after(now, backoff.delay_with(0, 0.0)),
            poll_step: 0,
            soon_step: 0,
            armed: None,
            wakes: Vec::new(),
        }
    }

    /// The sleepers whose threads must call `next` again.
    pub fn wakes(&mut self) -> impl Iterator<Item = Id> {
        self.wakes.drain(..)
    }

    pub fn join(&mut self, entry: WaitMode) -> Id {
        self.newest += 1;
        let alone = entry != WaitMode::Resume && self.asleep.is_empty();
        let must_poll = entry == WaitMode::Poll || alone || self.promising;
        if must_poll { &mut self.woken } else { &mut self.asleep }.insert(self.newest);
        self.restore();
        self.newest
    }

    /// A notification came.
    pub fn notify(&mut self) {
        self.stale = true;
        self.soon_step = 0;
        self.restore();
    }

    /// Either change calls for a poll: notifications may have been missed before it.
    pub fn set_listening(&mut self, listening: bool) {
        if self.listening != listening {
            (self.listening, self.poll_step) = (listening, 0);
            self.notify();
        }
    }

    /// What a waiter that is not polling should do now. `noise` is a random number from 0 to 1.
    pub fn next(&mut self, id: Id, entry: WaitMode, expired: bool, now: Instant, noise: f64) -> Step {
        if now >= self.timer() {
            if now >= self.poll_at {
                self.poll_step = self.poll_step.saturating_add(1);
            }
            self.reset_timer(now, noise);
            self.stale = true;
            self.restore();
        }
        let unchecked = id > self.newest_at_poll && (!self.listening || entry == WaitMode::Verify);
        let may_have_missed_work = self.stale || !self.polling.is_empty() || unchecked;
        if self.woken.remove(&id) || (expired && entry != WaitMode::Resume && may_have_missed_work) {
            self.asleep.remove(&id);
            self.polling.insert(id);
            (self.stale, self.newest_at_poll) = (false, self.newest);
            self.reset_timer(now, noise);
            self.restore();
            Step::Poll
        } else if expired {
            Step::GiveUp
        } else if self.asleep.first() == Some(&id) {
            self.armed = Some((id, self.timer()));
            Step::Sleep(Some(self.timer()))
        } else {
            Step::Sleep(None)
        }
    }

    /// A poll ended. A waiter that found work has left.
    pub fn polled(&mut self, id: Id, found: bool, hint: PollHint, now: Instant, noise: f64) {
        self.polling.remove(&id);
        if found {
            (self.poll_step, self.soon_step) = (0, 0);
            self.poll_at = after(now, self.poll_interval(noise));
        } else {
            self.asleep.insert(id);
        }
        let soon = hint.contended.then(|| SOON.delay_with(self.soon_step, noise));
        self.soon_step = if hint.contended { self.soon_step.saturating_add(1) } else { 0 };
        let moments = [hint.next_in, soon].into_iter().flatten().map(|span| after(now, span));
        self.due = moments.chain(self.due).min();

        self.promising = hint.more > 0 || (found && !self.listening);
        self.stale |= hint.more > 0;
        (self.woken.len()..hint.more.min(self.woken.len() + self.asleep.len())).for_each(|_| self.wake_newest());
        self.restore();
    }

    /// A waiter goes, at any point. A wake-up that it had, or a poll that it left unfinished, passes to another.
    pub fn leave(&mut self, id: Id) {
        self.asleep.remove(&id);
        self.stale |= self.woken.remove(&id) | self.polling.remove(&id);
        self.restore();
    }

    fn timer(&self) -> Instant {
        self.due.map_or(self.poll_at, |due| due.min(self.poll_at))
    }

    /// The coming poll will say anew when work is due.
    fn reset_timer(&mut self, now: Instant, noise: f64) {
        (self.due, self.poll_at) = (None, after(now, self.poll_interval(noise)));
    }

    fn poll_interval(&self, noise: f64) -> Duration {
        if self.listening { self.safety_poll } else { self.backoff.delay_with(self.poll_step, noise) }
    }

    /// The newest, so that surplus waiters time out and can be retired.
    fn wake_newest(&mut self) {
        if let Some(id) = self.asleep.pop_last() {
            self.woken.insert(id);
            self.wakes.push(id);
        }
    }

    /// Restores the rule, and sees that the oldest sleeper holds the timer.
    fn restore(&mut self) {
        if self.stale && self.woken.is_empty() {
            self.wake_newest();
        }
        if let Some(&oldest) = self.asleep.first()
            && self.armed.is_none_or(|(holder, until)| holder != oldest || self.timer() < until)
        {
            self.armed = Some((oldest, self.timer()));
            self.wakes.push(oldest);
        }
    }
}

#[cfg(test)]
mod interleavings;
#[cfg(test)]
mod tests;

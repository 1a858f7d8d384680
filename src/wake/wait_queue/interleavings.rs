//! Every order in which a few waiters, producers, timers, timeouts and failures can act.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use std::time::Duration;

use super::*;
use crate::backoff::Backoff;

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Thread {
    Outside(WaitMode),
    Deciding(Id, WaitMode),
    Asleep(Id, WaitMode, Option<Instant>),
    /// The poll has begun, but has not read the queue.
    Polling(Id, WaitMode),
    Polled {
        id: Id,
        entry: WaitMode,
        found: bool,
        more: usize,
        delayed: bool,
    },
    Leaving(Id),
    Gone,
}

#[derive(Clone, Debug)]
struct World {
    wait_queue: WaitQueue,
    now: Instant,
    threads: Vec<Thread>,
    signalled: BTreeSet<Id>,
    uncommitted: usize,
    unnotified: usize,
    ready: usize,
    /// One task is stored for this moment.
    delayed: Option<Instant>,
}

impl World {
    fn successors(&self) -> Vec<Self> {
        let mut worlds = Vec::new();
        let mut branch = |act: &dyn Fn(&mut Self)| {
            let mut world = self.clone();
            act(&mut world);
            let wakes: Vec<_> = world.wait_queue.wakes().collect();
            // As in the real loop, only a waiter that is going to sleep has a waker.
            let sleeps =
                |id: &Id| world.threads.iter().any(|thread| matches!(thread, Thread::Asleep(i, ..) if i == id));
            world.signalled = world.signalled.iter().copied().chain(wakes).filter(sleeps).collect();
            worlds.push(world);
        };
        // One commit may hold any number of tasks.
        for count in 1..=self.uncommitted {
            branch(&|w| {
                (w.uncommitted, w.ready, w.unnotified) = (w.uncommitted - count, w.ready + count, w.unnotified + 1)
            });
        }
        if self.unnotified > 0 {
            branch(&|w| {
                w.unnotified -= 1;
                w.wait_queue.notify();
            });
        }
        if let Some(moment) = self.delayed {
            branch(&|w| (w.now, w.ready, w.delayed) = (moment, w.ready + 1, None));
        }
        for (index, &thread) in self.threads.iter().enumerate() {
            for unlucky in [false, true] {
                if self.can_act(thread, unlucky) {
                    branch(&|w| w.threads[index] = w.act(thread, unlucky));
                }
            }
        }
        worlds
    }

    /// An unlucky step is a timeout or a failed poll. No waiter may depend on another's.
    fn can_act(&self, thread: Thread, unlucky: bool) -> bool {
        match thread {
            Thread::Gone => false,
            Thread::Outside(_) | Thread::Leaving(_) => !unlucky,
            Thread::Asleep(id, _, timer) => {
                unlucky || self.signalled.contains(&id) || timer.is_some_and(|at| at <= self.now)
            }
            _ => true,
        }
    }

    fn act(&mut self, thread: Thread, unlucky: bool) -> Thread {
        match thread {
            Thread::Outside(entry) => Thread::Deciding(self.wait_queue.join(entry), entry),
            Thread::Deciding(id, entry) | Thread::Asleep(id, entry, _) => {
                self.signalled.remove(&id);
                match self.wait_queue.next(id, entry, unlucky, self.now, 0.0) {
                    Step::Poll => Thread::Polling(id, entry),
                    Step::Sleep(timer) => Thread::Asleep(id, entry, timer),
                    Step::GiveUp => Thread::Leaving(id),
                }
            }
            Thread::Polling(id, _) if unlucky => Thread::Leaving(id),
            Thread::Polling(id, entry) => {
                let found = self.ready > 0;
                self.ready -= usize::from(found);
                Thread::Polled { id, entry, found, more: self.ready, delayed: self.delayed.is_some() }
            }
            Thread::Polled { id, entry, found, more, delayed } => {
                let next_in = delayed.then(|| self.delayed.map_or(Duration::ZERO, |moment| moment - self.now));
                self.wait_queue.polled(id, found, PollHint::new(more, false, next_in), self.now, 0.0);
                if found || unlucky { Thread::Leaving(id) } else { Thread::Deciding(id, entry) }
            }
            Thread::Leaving(id) => {
                self.wait_queue.leave(id);
                Thread::Gone
            }
            Thread::Gone => Thread::Gone,
        }
    }

    /// Of everything that can change.
    fn fingerprint(&self) -> u64 {
        let Self { wait_queue: r, now, threads, signalled, uncommitted, unnotified, ready, delayed } = self;
        let waiters = (&r.asleep, &r.woken, &r.polling, r.newest, r.newest_at_poll, r.poll_on_arrival);
        let timer = (r.schedule.fingerprint(), r.armed);
        let world = (now, threads, signalled, uncommitted, unnotified, ready, delayed);
        BuildHasherDefault::<DefaultHasher>::default().hash_one((waiters, timer, world))
    }

    fn has_lost_a_wake_up(&self) -> bool {
        let moving = |&thread: &Thread| !matches!(thread, Thread::Outside(_)) && self.can_act(thread, false);
        let sleeping = |thread: &Thread| matches!(thread, Thread::Asleep(..));
        self.ready > 0 && self.unnotified == 0 && self.threads.iter().any(sleeping) && !self.threads.iter().any(moving)
    }
}

/// Returns the number of states.
fn explore(entries: &[WaitMode], tasks: usize, with_delay: bool) -> usize {
    let now = Instant::now();
    let never = Duration::from_secs(1_000_000);
    let mut wait_queue = WaitQueue::new(PollSchedule::new(Backoff::fixed(never), never, now));
    wait_queue.set_listening(true);
    let threads = entries.iter().copied().map(Thread::Outside).collect();
    let delayed = with_delay.then(|| now + Duration::from_secs(1));
    let mut open = vec![World {
        wait_queue,
        now,
        threads,
        signalled: BTreeSet::new(),
        uncommitted: tasks,
        unnotified: 0,
        ready: 0,
        delayed,
    }];
    let mut seen = HashSet::new();
    while let Some(world) = open.pop() {
        assert!(!world.has_lost_a_wake_up(), "{world:#?}");
        open.extend(world.successors().into_iter().filter(|next| seen.insert(next.fingerprint())));
    }
    seen.len()
}

#[test]
fn no_interleaving_loses_a_notification() {
    assert!(explore(&[WaitMode::Join, WaitMode::Join, WaitMode::Resume], 2, false) > 10_000);
}

#[test]
fn no_interleaving_loses_the_timer() {
    assert!(explore(&[WaitMode::Join, WaitMode::Resume], 1, true) > 1_000);
    assert!(explore(&[WaitMode::Join, WaitMode::Join, WaitMode::Poll], 0, true) > 1_000);
}

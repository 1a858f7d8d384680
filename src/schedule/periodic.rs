//! The thread that enqueues the ticks of a schedule that is declared in code.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::admin::with_name;
use super::rule::{Next, RuleText, Schedule};
use super::statement::Declaration;
use crate::backoff::Backoff;
use crate::broker::Broker;
use crate::db::Deadline;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::store::Store;
use crate::task::Envelope;
use crate::thread::spawn;

/// Long sleeps are cut short, since this machine's clock may drift from the database's, or be suspended.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

const RETRY: Backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(10));

/// A schedule that this process is ticking, from [`Broker::schedule`](crate::Broker::schedule).
///
/// Dropping the last clone stops that. Other processes that declared the schedule carry on.
#[derive(Clone)]
#[must_use = "the schedule stops when this is dropped"]
pub struct Periodic {
    name: Arc<str>,
    _stop: Sender<()>,
}

struct Ticker<F> {
    store: Arc<Store>,
    name: Arc<str>,
    schedule: Schedule,
    make: F,
    /// Whether the database has recorded this process's rule.
    declared: bool,
}

impl Periodic {
    pub(crate) fn start<F>(store: Arc<Store>, name: &str, schedule: Schedule, make: F) -> Result<Self>
    where
        F: Fn(SystemTime) -> Result<Envelope, BoxError> + Send + 'static,
    {
        let deadline = store.deadline_at(Instant::now());
        let mut ticker = Ticker { store, name: name.into(), schedule, make, declared: false };
        with_name("declaring", name, || {
            ticker.schedule.check()?;
            // After a transient error, the thread declares the schedule.
            ticker.declare(deadline).map(drop).or_else(|error| if error.is_transient() { Ok(()) } else { Err(error) })
        })?;
        let (sender, stop) = crossbeam_channel::bounded(0);
        let name = ticker.name.clone();
        spawn("schedule", move || ticker.run(&stop))?;
        Ok(Self { name, _stop: sender })
    }

    /// The schedule's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<F: Fn(SystemTime) -> Result<Envelope, BoxError>> Ticker<F> {
    fn run(&mut self, stop: &Receiver<()>) {
        let mut failures = 0_u32;
        loop {
            let sleep = match self.step() {
                Ok(sleep) => {
                    failures = 0;
                    sleep.min(LONGEST_SLEEP)
                }
                Err(error) if error.kind() == ErrorKind::Closed => return,
                Err(error) => {
                    if failures == 0 {
                        log::warn!("schedule {:?} cannot tick, and will keep trying: {error}", self.name);
                    }
                    failures = failures.saturating_add(1);
                    RETRY.delay(failures)
                }
            };
            if stop.recv_timeout(sleep) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    /// Enqueues a tick if one is due. Returns how long to sleep.
    fn step(&mut self) -> Result<Duration> {
        let deadline = self.store.default_deadline();
        let (state, now) = self.declare(deadline)?;
        match self.schedule.next(state.handled_until, now) {
            Next::Sleep(time) => return Ok(time),
            Next::Enqueue(tick) if !state.paused => {
                let task = catch_unwind(AssertUnwindSafe(|| (self.make)(tick)));
                let task = task.unwrap_or_else(|_| Err("its closure panicked".into()));
                let task = task.map_err(|error| Error::caused_by(ErrorKind::Callback, error))?;
                self.store.tick(self.store.default_deadline(), &self.name, &self.schedule, tick, task)?;
            }
            Next::Enqueue(_) | Next::Restart => {
                self.store.declare_schedule(deadline, &self.name, &self.schedule, Some(state.handled_until), now)?;
            }
        }
        Ok(Duration::ZERO)
    }

    /// Returns the schedule's state and the database's time, after recording the rule if that is needed.
    ///
    /// A process records its rule once. Otherwise two versions of a program would take turns at it
    /// during a deployment, and each turn would drop the ticks that were owed.
    fn declare(&mut self, deadline: Deadline<'_>) -> Result<(Declaration, SystemTime)> {
        loop {
            let (state, now) = self.store.declaration(deadline, &self.name)?;
            let (seen, start) = match state {
                None => (None, now),
                Some(state) if state.stored => {
                    return Err(Error::invalid("a stored schedule has that name; remove it, or use another name"));
                }
                Some(state) if self.declared || self.is_recorded(&state) => {
                    self.declared = true;
                    return Ok((state, now));
                }
                Some(state) if self.has_same_rule(&state) => (Some(state.handled_until), state.handled_until),
                // The ticks that a new rule would have had in the past were never owed.
                Some(state) => (Some(state.handled_until), state.handled_until.max(now)),
            };
            self.declared |= self.store.declare_schedule(deadline, &self.name, &self.schedule, seen, start)?;
        }
    }

    fn is_recorded(&self, state: &Declaration) -> bool {
        state.rule == self.schedule.text()
            && state.missed == self.schedule.missed
            && state.skip_while_unfinished == self.schedule.skip_while_unfinished
    }

    fn has_same_rule(&self, state: &Declaration) -> bool {
        if state.rule == RuleText::default() {
            // Release 0.1.0 recorded no rule, so the only evidence is whether its last tick fits this one.
            return self.schedule.latest(state.handled_until) == Some(state.handled_until);
        }
        state.rule == self.schedule.text()
    }
}

impl fmt::Debug for Periodic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Periodic").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Broker {
    /// Enqueues what `make` returns at each tick of `schedule`, until the handle is dropped.
    ///
    /// Any number of processes may declare the same `name`; each tick is enqueued once. `make` is given
    /// the tick's time, and may be called in several processes for one tick. See [`Schedule`].
    ///
    /// # Errors
    ///
    /// A bad name or interval, or a missing schema. Later errors, those of `make` too, are logged and retried.
    pub fn schedule<F>(&self, name: &str, schedule: Schedule, make: F) -> Result<Periodic>
    where
        F: Fn(SystemTime) -> Result<Envelope, Box<dyn std::error::Error + Send + Sync>> + Send + 'static,
    {
        Periodic::start(self.store().clone(), name, schedule, make)
    }
}

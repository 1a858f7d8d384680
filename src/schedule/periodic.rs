//! The thread that enqueues the ticks of a schedule that is declared in code.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::admin::with_name;
use super::rule::Schedule;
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
            ticker.next_tick(deadline).map(drop).or_else(|error| if error.is_transient() { Ok(()) } else { Err(error) })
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

    /// Enqueues a tick if one is owed. Returns how long to sleep.
    fn step(&mut self) -> Result<Duration> {
        let Some((tick, due_in)) = self.next_tick(self.store.default_deadline())? else { return Ok(LONGEST_SLEEP) };
        if due_in.is_zero() {
            let task = catch_unwind(AssertUnwindSafe(|| (self.make)(tick)));
            let task = task.unwrap_or_else(|_| Err("its closure panicked".into()));
            let task = task.map_err(|error| Error::caused_by(ErrorKind::Callback, error))?;
            self.store.tick(&self.name, &self.schedule, tick, task)?;
        }
        Ok(due_in)
    }

    fn next_tick(&mut self, deadline: Deadline<'_>) -> Result<Option<(SystemTime, Duration)>> {
        let next = self.store.next_declared_tick(deadline, &self.name, &self.schedule, !self.declared)?;
        self.declared = true;
        Ok(next)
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
    /// While two versions of a program declare different rules under one name, the ticks of both are enqueued.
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

//! The thread that enqueues a schedule's ticks.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::rule::{Next, Schedule};
use crate::backoff::Backoff;
use crate::bounds::{MAX_NAME_BYTES, check_name};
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
}

impl Periodic {
    pub(crate) fn start<F>(store: Arc<Store>, name: &str, schedule: Schedule, make: F) -> Result<Self>
    where
        F: Fn(SystemTime) -> Result<Envelope, BoxError> + Send + 'static,
    {
        check_name("the schedule's name", name, MAX_NAME_BYTES)?;
        schedule.check()?;
        if let Err(error) = store.last_tick(store.deadline_at(Instant::now()), name)
            && !error.is_transient()
        {
            return Err(error.context(format_args!("declaring schedule {name:?}")));
        }
        let (sender, stop) = crossbeam_channel::bounded(0);
        let ticker = Ticker { store, name: name.into(), schedule, make };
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
    fn run(&self, stop: &Receiver<()>) {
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
    fn step(&self) -> Result<Duration> {
        let (last, now) = self.store.last_tick(self.store.default_deadline(), &self.name)?;
        match self.schedule.next(last, now) {
            Next::Sleep(time) => Ok(time),
            Next::Enqueue(tick) => {
                let task = catch_unwind(AssertUnwindSafe(|| (self.make)(tick)));
                let task = task.unwrap_or_else(|_| Err("its closure panicked".into()));
                let task = task.map_err(|error| Error::caused_by(ErrorKind::Callback, error))?;
                self.store.tick(self.store.default_deadline(), &self.name, tick, task).map(|()| Duration::ZERO)
            }
        }
    }
}

impl fmt::Debug for Periodic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Periodic").field("name", &self.name).finish_non_exhaustive()
    }
}

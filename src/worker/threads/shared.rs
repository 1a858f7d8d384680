//! The lock around a worker's state, and what all of its threads do alike.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::spare::SpareThreads;
use crate::error::{Error, ErrorKind};
use crate::lease::{LAPSED, Subject};
use crate::worker::event::{Ending, Event};
use crate::worker::handler::AroundHook;
use crate::worker::state::{BrokerId, Effects, QueueId, WorkerState};

/// How long a worker that has run puts up with refused logins. When a password is rotated, the server often has the
/// new one before the worker's password file does.
const LOGIN_PATIENCE: Duration = Duration::from_secs(300);

/// The log target of failed attempts, so that a program which reports them itself can leave these out.
const FAILURES: &str = "pgwake::failures";

pub(super) type EventHook = dyn Fn(Event<'_>) + Send + Sync;

/// The options that apply to all queues of a worker.
#[derive(Default)]
pub(crate) struct Settings {
    pub label: Option<String>,
    pub timeout: Option<Duration>,
    pub on_event: Option<Box<EventHook>>,
    pub around: Option<Box<AroundHook>>,
    /// The least time between two statements of a completer.
    pub settle_interval: Duration,
    pub before_settling: Option<Box<dyn Fn() -> Result<(), Error> + Send + Sync>>,
}

pub(crate) struct Shared {
    pub settings: Settings,
    state: Mutex<WorkerState>,
    /// Executors wait on this for claims.
    work_ready: Condvar,
    /// The worker's owner waits on this for it to go quiet or to stop.
    state_changed: Condvar,
    pub(super) spare_fetchers: SpareThreads,
}

impl Shared {
    pub fn new(settings: Settings, state: WorkerState) -> Arc<Self> {
        Arc::new(Self {
            settings,
            state: Mutex::new(state),
            work_ready: Condvar::new(),
            state_changed: Condvar::new(),
            spare_fetchers: SpareThreads::new(),
        })
    }

    /// Makes a transition, and then wakes the threads that it names.
    pub fn update<T>(&self, transition: impl FnOnce(&mut WorkerState) -> T) -> T {
        let mut state = self.state.lock();
        let value = transition(&mut state);
        let effects = state.take_effects();
        drop(state);
        self.apply(effects);
        value
    }

    /// As `update`, but repeats the transition until it succeeds, and sleeps in between as an idle executor.
    /// Its error may name a moment at which to try again.
    pub fn update_or_wait_for_work<T>(
        &self,
        mut transition: impl FnMut(&mut WorkerState) -> Result<T, Option<Instant>>,
    ) -> T {
        let mut state = self.state.lock();
        loop {
            let (result, effects) = (transition(&mut state), state.take_effects());
            match result {
                Ok(value) => {
                    drop(state);
                    self.apply(effects);
                    return value;
                }
                // Work may arrive while the lock is released, so the transition is made again before sleeping.
                Err(_) if !effects.is_empty() => MutexGuard::unlocked(&mut state, || self.apply(effects)),
                Err(Some(moment)) => drop(self.work_ready.wait_until(&mut state, moment)),
                Err(None) => self.work_ready.wait(&mut state),
            }
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&WorkerState) -> T) -> T {
        read(&self.state.lock())
    }

    /// Blocks until `condition` holds or `deadline` passes. Returns whether it holds.
    pub fn wait_until(&self, deadline: Instant, condition: impl Fn(&WorkerState) -> bool) -> bool {
        let mut state = self.state.lock();
        self.state_changed.wait_while_until(&mut state, |state| !condition(state), deadline);
        condition(&state)
    }

    /// Reports a failed statement, and stops the worker if the error needs a person.
    pub fn on_error(&self, broker: BrokerId, error: &Error) {
        if error.kind() == ErrorKind::Closed {
            return self.update(|state| state.broker_closed(broker, Instant::now()));
        }
        self.emit(Event::Error(error));
        if self.must_stop(broker, error) {
            log::error!("the worker stops: {error}");
            self.update(|state| state.fail(error.clone()));
        } else if self.update(|state| state.begin_outage(broker)) {
            log::warn!("the worker is waiting for the database: {error}");
        }
    }

    fn must_stop(&self, broker: BrokerId, error: &Error) -> bool {
        if error.may_pass() {
            return false;
        } else if !self.read(|state| state.has_run(broker)) {
            return true;
        } else if !error.is_refused_login() {
            return needs_a_person(error);
        }
        let lasted = self.update(|state| state.login_refused(broker, Instant::now()));
        if lasted.is_none() {
            let minutes = LOGIN_PATIENCE.as_secs() / 60;
            log::warn!(
                "the worker keeps trying to log in for {minutes} minutes, in case its password is being changed: {error}"
            );
        }
        lasted.is_some_and(|time| time >= LOGIN_PATIENCE)
    }

    /// Tells the log and the event hook what became of a task that this worker held.
    pub fn report_ending(
        &self,
        queue: &str,
        subject: &Subject,
        ending: Ending,
        ran_for: Duration,
        error: Option<&str>,
    ) {
        let task = subject.in_queue(queue);
        match (ending, error.unwrap_or_default()) {
            (Ending::Dead, why) => log::error!(target: FAILURES, "{task} is dead: {why:?}"),
            (Ending::Retry, why) => log::warn!(target: FAILURES, "{task} failed, and will be retried: {why:?}"),
            (Ending::Lost, _) => log::warn!("{task} was cancelled or replaced, or its lease was lost"),
            (Ending::Unconfirmed, _) => log::warn!("{task} could not be settled, and may run again"),
            _ => {}
        }
        self.emit_ending(queue, subject, ending, ran_for, error);
    }

    /// Tells only the event hook. A death by a lapsed lease has been logged by the claim that found it.
    pub fn emit_ending(&self, queue: &str, subject: &Subject, ending: Ending, ran_for: Duration, error: Option<&str>) {
        let (id, job_name, tenant, attempt) = (subject.id, subject.job_name(), subject.tenant(), subject.attempt);
        self.emit(Event::Ended { queue, id, job_name, tenant, attempt, ending, ran_for, error });
    }

    /// Reports and counts the deaths that the broker's upkeep finds in a queue, as a fetcher does those of its claims.
    pub fn death_reporter(self: &Arc<Self>, id: QueueId, queue: Arc<str>) -> impl Fn(&Subject) + Send + Sync + 'static {
        let shared = self.clone();
        move |task| {
            shared.emit_ending(&queue, task, Ending::Dead, Duration::ZERO, Some(LAPSED));
            shared.update(|state| state.count(id, Ending::Dead));
        }
    }

    pub fn emit(&self, event: Event<'_>) {
        if let Some(hook) = &self.settings.on_event {
            // The panic has been printed, and must not end a thread of the worker.
            drop(catch_unwind(AssertUnwindSafe(|| hook(event))));
        }
    }

    fn apply(&self, effects: Effects) {
        for waker in &effects.wakers {
            // A full channel already holds a wake-up.
            let _ = waker.try_send(());
        }
        if effects.wake_all_executors {
            self.work_ready.notify_all();
        } else if effects.wake_executor {
            self.work_ready.notify_one();
        }
        if effects.wake_owner {
            self.state_changed.notify_all();
        }
    }
}

/// Whether an error is known not to pass by itself. Proxies and extensions report passing trouble with all
/// sorts of codes, so a worker that has run retries every error that is not listed here.
fn needs_a_person(error: &Error) -> bool {
    match (error.kind(), error.sqlstate()) {
        (ErrorKind::Schema | ErrorKind::InvalidInput, _) => true,
        // A missing or dropped database, a missing grant or object, or a missing feature.
        (_, Some(code)) => ["3D", "3F", "42", "0A", "57P04"].iter().any(|prefix| code.starts_with(prefix)),
        // The client itself refused to go on, as it does for a certificate that it does not trust.
        (kind, None) => kind == ErrorKind::Database,
    }
}

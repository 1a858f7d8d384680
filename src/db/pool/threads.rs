//! The connection threads. Each owns one connection, and runs jobs from a common queue.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backoff::Backoff;
use crate::db::connect::Dialer;
use crate::db::connection::Connection;
use crate::db::retry::STALL;
use crate::error::{Error, Result};
use crate::thread::spawn;
use crate::time::after;

/// Connections beyond the first close this soon, so that a burst leaves none behind.
const SURPLUS_IDLE: Duration = Duration::from_secs(10);

/// A connection costs milliseconds to open, so a job first waits this long for a busy one.
pub(super) const GROW_AFTER: Duration = Duration::from_millis(2);

/// When this many jobs in a row have found no free connection, another is opened without that wait.
const GROW_AFTER_JOBS: u32 = 8;

/// Connections tend to go silent together, as when a firewall forgets them. So when a statement has taken
/// this long, the idle connections are replaced. Otherwise each of them would stall another caller.
const RECYCLE_IDLE_AFTER: Duration = Duration::from_secs(2);

const REDIAL: Backoff = Backoff::exponential(Duration::from_millis(20), Duration::from_secs(1)).jitter(0.5);

/// Where a job joins the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Normal,
    /// The job goes to the front. This is for lease renewals and health checks, which are small and must not starve.
    Urgent,
}

pub(super) trait Job: Send + Sync {
    fn run(&self, connection: Result<&mut Connection>);

    /// Says, after `run`, whether the job should be queued again.
    fn has_more(&self) -> bool;
}

/// Dropping it closes the connections, each once its statement is done.
pub(crate) struct Pool(Arc<Shared>);

struct Shared {
    dialer: Arc<Dialer>,
    max: usize,
    idle_timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(Arc<dyn Job>, Instant)>,
    /// The threads that count towards the maximum, by number. A thread that is removed exits.
    threads: BTreeMap<u64, Slot>,
    /// The most recently used comes last and is reused first, which lets the others close.
    idle: Vec<(u64, Thread)>,
    threads_started: u64,
    dialing: bool,
    unserved_jobs: u32,
    /// Why the last connection failed, and when the next may be tried.
    outage: Option<(Error, Instant)>,
    failures: u32,
    /// When the latest statement that was given up on began.
    last_abandoned: Option<Instant>,
    winding_down: bool,
}

struct Slot {
    handle: JoinHandle<()>,
    busy_since: Option<Instant>,
}

impl Pool {
    pub fn new(dialer: Arc<Dialer>, max: usize, idle_timeout: Duration) -> Self {
        Self(Arc::new(Shared { dialer, max, idle_timeout, state: Mutex::default() }))
    }

    pub fn dialer(&self) -> &Arc<Dialer> {
        &self.0.dialer
    }

    pub(super) fn submit(&self, job: Arc<dyn Job>, urgency: Urgency) {
        let mut state = self.0.state.lock();
        match urgency {
            Urgency::Normal => state.jobs.push_back((job, Instant::now())),
            Urgency::Urgent => state.jobs.push_front((job, Instant::now())),
        }
        if let Some((_, thread)) = state.idle.pop() {
            state.unserved_jobs = 0;
            drop(state);
            thread.unpark();
        } else {
            state.unserved_jobs = state.unserved_jobs.saturating_add(1);
            let grow = state.threads.is_empty() || state.unserved_jobs >= GROW_AFTER_JOBS;
            drop(state);
            if grow {
                self.0.grow();
            }
        }
    }

    /// Removes a job whose caller has given up, so that its request is freed even during an outage.
    pub(super) fn withdraw(&self, job: &Arc<dyn Job>) {
        self.0.state.lock().jobs.retain(|(other, _)| !Arc::ptr_eq(other, job));
    }

    /// Replaces stalled connections, and opens another if jobs are waiting. Callers call this while they
    /// wait, so the pool needs no supervising thread.
    pub(super) fn replace_stalled(&self) {
        let now = Instant::now();
        let mut state = self.0.state.lock();
        if !state.jobs.iter().any(|(_, queued)| now >= *queued + GROW_AFTER) {
            return;
        }
        let is_stalled = |slot: &Slot| slot.busy_since.is_some_and(|since| now >= since + STALL);
        let stalled: Vec<u64> = state.threads.iter().filter(|(_, slot)| is_stalled(slot)).map(|(&id, _)| id).collect();
        for id in stalled {
            let Some(slot) = state.threads.remove(&id) else { continue };
            state.last_abandoned = state.last_abandoned.max(slot.busy_since);
            self.0.dialer.stuck.abandon(slot.handle);
        }
        drop(state);
        self.0.grow();
    }

    /// From now on, a connection closes as soon as it has nothing to do.
    pub fn wind_down(&self) {
        let mut state = self.0.state.lock();
        state.winding_down = true;
        state.idle.drain(..).for_each(|(_, thread)| thread.unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.wind_down();
    }
}

impl Shared {
    /// Starts a connection thread if one is needed and allowed. Only one thread connects at a time.
    fn grow(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.jobs.is_empty() || state.dialing || state.threads.len() >= self.max {
            return;
        }
        let error = match &state.outage {
            Some((error, retry_at)) if Instant::now() < *retry_at => error.clone(),
            _ => {
                state.threads_started += 1;
                let (shared, id) = (self.clone(), state.threads_started);
                match spawn("db", move || shared.serve(id)) {
                    Ok(handle) => {
                        state.threads.insert(id, Slot { handle, busy_since: None });
                        (state.dialing, state.unserved_jobs) = (true, 0);
                        return;
                    }
                    Err(error) => error,
                }
            }
        };
        drop(state);
        self.fail_jobs_if_unserved(&error);
    }

    fn fail_jobs_if_unserved(&self, error: &Error) {
        let mut state = self.state.lock();
        let jobs = if state.threads.is_empty() { std::mem::take(&mut state.jobs) } else { VecDeque::new() };
        drop(state);
        for (job, _) in jobs {
            job.run(Err(error.clone()));
            while job.has_more() {
                job.run(Err(error.clone()));
            }
        }
    }

    /// The main loop of a connection thread.
    fn serve(self: Arc<Self>, id: u64) {
        let dialed = self.dialer.dial("");
        let mut state = self.state.lock();
        state.dialing = false;
        let mut connection = match dialed {
            Ok(connection) => connection,
            Err(error) => {
                state.outage = Some((error.clone(), Instant::now() + REDIAL.delay(state.failures)));
                state.failures = state.failures.saturating_add(1);
                state.threads.remove(&id);
                drop(state);
                return self.fail_jobs_if_unserved(&error);
            }
        };
        (state.outage, state.failures) = (None, 0);
        drop(state);

        while let Some(job) = self.next_job(id, &mut connection) {
            let survived = catch_unwind(AssertUnwindSafe(|| job.run(Ok(&mut connection)))).is_ok();
            if job.has_more() {
                self.state.lock().jobs.push_back((job, Instant::now()));
            }
            if !survived {
                self.state.lock().threads.remove(&id);
            }
        }
        // Closing the connection can stall, so its replacement is started before it is dropped.
        self.grow();
    }

    /// Waits for a job. On `None`, the thread has left the pool.
    fn next_job(&self, id: u64, connection: &mut Connection) -> Option<Arc<dyn Job>> {
        let idle_since = Instant::now();
        loop {
            let mut guard = self.state.lock();
            let state = &mut *guard;
            state.idle.retain(|(idler, _)| *idler != id);
            let is_first = state.threads.len() == 1;
            state.threads.get_mut(&id)?.busy_since = None;

            let now = Instant::now();
            let mut busy = state.threads.values().filter_map(|slot| slot.busy_since).chain(state.last_abandoned);
            let unfit =
                connection.is_broken() || busy.any(|since| (idle_since..=now).contains(&(since + RECYCLE_IDLE_AFTER)));
            let idle_timeout = if is_first { self.idle_timeout } else { self.idle_timeout.min(SURPLUS_IDLE) };
            let close_at = after(idle_since, idle_timeout.min(connection.max_idle));
            if unfit || (state.jobs.is_empty() && (state.winding_down || now >= close_at)) {
                state.threads.remove(&id);
                // This thread may have been woken for a job, so it wakes another in its place.
                state.idle.pop().inspect(|(_, thread)| thread.unpark());
                return None;
            }
            if let Some((job, _)) = state.jobs.pop_front() {
                state.threads.entry(id).and_modify(|slot| slot.busy_since = Some(now));
                if !state.jobs.is_empty() {
                    state.idle.pop().inspect(|(_, thread)| thread.unpark());
                }
                return Some(job);
            }
            state.idle.push((id, std::thread::current()));
            drop(guard);
            connection.idle(|| std::thread::park_timeout(close_at - now));
        }
    }
}

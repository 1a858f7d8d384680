//! The thread that does a broker's upkeep: clean-up, expiry, stored schedules and progress reports.
//!
//! There is no daemon and no leader. The thread starts when the broker first polls a queue, so a process
//! that only enqueues has none.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use crate::broker::Context;
use crate::db::Deadline;
use crate::error::{ErrorKind, Result};
use crate::lease::Subject;
use crate::store::Store;
use crate::thread::spawn;
use crate::time::after;
use crate::wake::{Notice, Notifier, Subscription};

/// The time between rounds while tasks are being claimed, and between writes of progress.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);

/// The time between rounds otherwise. A round carries the heartbeat, so it is half of the silence that marks a worker dead.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);

/// How long a statement may go unanswered. A longer wait would cost a live worker its next heartbeat too.
const PATIENCE: Duration = Duration::from_secs(15);

/// A round reads a few pages for each queue. So a broker with thousands of queues spaces its busy rounds by this much
/// for each, or they would keep a core of the server busy.
const INTERVAL_PER_QUEUE: Duration = Duration::from_millis(1);

/// Dropping it ends the thread.
pub(crate) struct Maintenance {
    shared: Arc<Shared>,
    _subscription: Arc<Subscription>,
}

/// While one of these exists, the broker does the upkeep of its queue.
pub(crate) struct Consumer(());

/// Reports the death of a task of one queue.
type Reporter = dyn Fn(&Subject) + Send + Sync;

struct Shared {
    store: Arc<Store>,
    /// Signalled at the close, and when something has changed that upkeep must see at once, such as a stored schedule.
    waker: Sender<()>,
    wakes: Receiver<()>,
    closed: AtomicBool,
    consumers: Mutex<HashMap<Arc<str>, Weak<Consumer>>>,
    reporters: Mutex<Vec<(Arc<str>, Weak<Reporter>)>>,
    started: AtomicBool,
    /// Whether a task was claimed, or a queue was added, since the last round.
    busy: AtomicBool,
    /// Held during a round. A round skips the schedules that another has locked, so it could end before their ticks exist.
    in_round: Mutex<()>,
}

impl Context {
    pub fn maintenance(&self) -> &Maintenance {
        self.parts.get_or_init(|| Maintenance::new(self.store.clone(), &self.notifier))
    }
}

impl Maintenance {
    fn new(store: Arc<Store>, notifier: &Notifier) -> Self {
        let (topic, (waker, wakes)) = (store.schema.maintenance_topic(), crossbeam_channel::bounded(1));
        let (closed, consumers, reporters, started, busy, in_round) = Default::default();
        let shared = Arc::new(Shared { store, waker, wakes, closed, consumers, reporters, started, busy, in_round });
        let subscriber = shared.clone();
        Self { shared, _subscription: notifier.subscribe(topic, move |notice| subscriber.on_notice(notice)) }
    }

    /// Adds a queue to those that are maintained, and starts the thread if it is the first.
    pub fn consume(&self, queue: &Arc<str>) -> Arc<Consumer> {
        let mut consumers = self.shared.consumers.lock();
        if let Some(consumer) = consumers.get(queue).and_then(Weak::upgrade) {
            return consumer;
        }
        let consumer = Arc::new(Consumer(()));
        consumers.insert(queue.clone(), Arc::downgrade(&consumer));
        self.note_activity();
        if !self.shared.started.swap(true, Relaxed) {
            let shared = self.shared.clone();
            if let Err(error) = spawn("maintenance", move || shared.run()) {
                log::error!("finished tasks are not being cleaned up: {error}");
                self.shared.started.store(false, Relaxed);
            }
        }
        consumer
    }

    /// Has each death that upkeep finds in `queue` told to one of the queue's reporters, for as long as the result lives.
    pub fn report_deaths(
        &self,
        queue: &Arc<str>,
        reporter: impl Fn(&Subject) + Send + Sync + 'static,
    ) -> Arc<Reporter> {
        let (reporter, mut reporters) = (Arc::new(reporter) as Arc<Reporter>, self.shared.reporters.lock());
        reporters.retain(|(_, reporter)| reporter.strong_count() > 0);
        reporters.push((queue.clone(), Arc::downgrade(&reporter)));
        reporter
    }

    /// Does a round on the caller's thread, and returns whether nothing that is due is left, such as a schedule's tick.
    pub fn catch_up(&self) -> bool {
        let deadline = self.shared.store.deadline_at(Instant::now());
        let Some(_round) = self.shared.in_round.try_lock_for(deadline.grace) else { return false };
        // The thread reports an error that lasts, and waiting would not cure it.
        self.shared
            .round(deadline, false)
            .map_or_else(|error| !error.is_transient(), |next| next != Some(Duration::ZERO))
    }

    /// Brings the next round forward to within a second, unless the broker has thousands of queues.
    pub fn note_activity(&self) {
        self.shared.busy.store(true, Relaxed);
    }
}

impl Drop for Maintenance {
    fn drop(&mut self) {
        self.shared.on_notice(Notice::Closed);
    }
}

impl Shared {
    fn on_notice(&self, notice: Notice) {
        self.closed.fetch_or(notice == Notice::Closed, Relaxed);
        if matches!(notice, Notice::Notified | Notice::Closed) {
            // A full channel already holds a wake-up.
            let _ = self.waker.try_send(());
        }
    }

    fn run(&self) {
        let [mut next_round, mut next_tick, mut rests_until] = [Instant::now(); 3];
        let (mut was_notified, mut failing) = (false, false);
        // A sample costs more than the rest of a round, and would slow a consumer that is just getting started.
        let first_sample = Instant::now() + BUSY_INTERVAL;
        let mut has_taken_over = false;
        while !self.closed.load(Relaxed) {
            // A process that was restarted need not wait for its predecessor's leases. Finding those reads every
            // unfinished task, so it is done once. If the server refuses it, they run out as usual.
            if !has_taken_over {
                let ended = self.store.end_leases_of_dead_processes(self.deadline());
                has_taken_over = !ended.is_err_and(|error| error.kind() == ErrorKind::Unavailable);
            }
            let now = Instant::now();
            let is_tick = now >= next_tick;
            if is_tick {
                next_tick = now + BUSY_INTERVAL;
                // A report that could not be stored stays in the buffer for the next tick.
                drop(self.store.store_all_progress(self.deadline()));
            }
            if (is_tick && now >= rests_until && self.busy.swap(false, Relaxed)) || was_notified || now >= next_round {
                let _round = self.in_round.lock();
                let pause = match self.round(self.deadline(), now >= first_sample) {
                    Ok(needed_in) => {
                        failing = false;
                        needed_in.map_or(IDLE_INTERVAL, |time| time.min(IDLE_INTERVAL))
                    }
                    Err(error) => {
                        // An outage is reported by the calls that it holds up, and upkeep can wait for its end.
                        let is_news = !error.is_transient() && error.kind() != ErrorKind::Closed;
                        if is_news && !std::mem::replace(&mut failing, true) {
                            log::warn!("cannot do the upkeep of the queues, and will keep trying: {error}");
                        }
                        if error.is_transient() { BUSY_INTERVAL } else { IDLE_INTERVAL }
                    }
                };
                next_round = after(Instant::now(), pause);
                let queues = u32::try_from(self.consumers.lock().len()).unwrap_or(u32::MAX);
                // The wait for a tick makes up the last second.
                rests_until = after(now, (INTERVAL_PER_QUEUE * queues).saturating_sub(BUSY_INTERVAL));
            }
            was_notified = self.wakes.recv_deadline(next_round.min(next_tick)).is_ok();
        }
    }

    fn round(&self, deadline: Deadline<'_>, samples: bool) -> Result<Option<Duration>> {
        let mut consumers = self.consumers.lock();
        consumers.retain(|_, consumer| consumer.strong_count() > 0);
        let queues = Vec::from_iter(consumers.keys().map(|name| name.to_string()));
        drop(consumers);
        if queues.is_empty() {
            return Ok(None);
        }
        let round = self.store.maintain(deadline, queues, samples)?;
        for (queue, task) in &round.deaths {
            let reporter =
                self.reporters.lock().iter().filter(|(name, _)| **name == **queue).find_map(|(_, it)| it.upgrade());
            reporter.inspect(|report| report(task));
        }
        Ok(round.needed_in)
    }

    /// A statement gets one try, because the loop comes back to it. A stalled one is given up like any other.
    fn deadline(&self) -> Deadline<'_> {
        Deadline { deadline: Instant::now(), grace: PATIENCE, interrupt: Some(&self.closed) }
    }
}

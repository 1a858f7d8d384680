//! The state that a worker's threads share: a state machine with no I/O and no clock.
//!
//! Each thread reports what it did and asks what to do next. The submodules hold those transitions, one for
//! each kind of thread. A transition only records whom to wake, as [`Effects`], and its caller applies them
//! after releasing the lock.

mod choosing;
mod completing;
mod executing;
mod fetching;
mod line;
mod queue;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

pub(super) use self::completing::{CompleterStep, SettleBatch, Unsettled};
use self::executing::Slot;
pub(super) use self::executing::{Assignment, ExecutorId, Outcome};
pub(super) use self::fetching::{ClaimOrder, FetcherStep};
use self::fetching::{FIRST_OBSTACLE_CHECK, Reservation};
use self::line::Line;
use self::queue::QueueState;
use super::event::Counts;
use super::policy::Scaler;
use super::runner::{NewQueue, ServedQueue};
use super::snapshot::Snapshot;
use crate::broker::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::lease::Stop;
use crate::settle::Settlement;
use crate::wake::{Subscription, WakeMode};

/// Ids are never reused, so a late report about a removed queue or broker finds nothing and is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BrokerId(u64);

/// The channel on which one fetcher or completer sleeps.
pub(super) type Waker = Sender<()>;

/// What must be done once the lock is released.
#[derive(Default)]
pub(super) struct Effects {
    pub wakers: Vec<Waker>,
    /// Wake one executor. It wakes the next if there is still work.
    pub wake_executor: bool,
    /// Wake all executors, because the worker is stopping.
    pub wake_all_executors: bool,
    /// Wake the callers of `wait`, `wait_until_empty` and `shutdown`.
    pub wake_owner: bool,
    /// Values whose `Drop` runs user code or takes other locks.
    pub garbage: Vec<Box<dyn Send>>,
}

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
            && self.garbage.is_empty()
            && !(self.wake_executor || self.wake_all_executors || self.wake_owner)
    }
}

pub(super) struct WorkerState {
    queues: BTreeMap<QueueId, QueueState>,
    brokers: BTreeMap<BrokerId, BrokerState>,
    /// The queues that may have work to claim. With this and `holding`, idle queues cost nothing for each task.
    claimable: BTreeSet<QueueId>,
    /// The queues that have claims requested, buffered or running.
    holding: BTreeSet<QueueId>,
    /// One for each handler thread that has been started.
    slots: Vec<Slot>,
    /// How many of those threads may be in a handler at a time. For a while after it is lowered, more may be.
    threads: usize,
    busy: usize,
    /// Threads that were replaced because their handlers overran, and that have not returned.
    abandoned: usize,
    /// For each rank, the virtual time of the queue that was last chosen. A queue that was empty starts from there.
    virtual_clocks: BTreeMap<i16, f64>,
    /// A task that may crash the process is claimed, or a claim in flight may bring one.
    has_poison_candidate: bool,
    /// Each broker starts with a copy of this.
    initial_scaler: Scaler,
    next_id: u64,
    counts: Counts,
    stopping: bool,
    fatal: Option<Error>,
    effects: Effects,
}

/// The fetchers and the completer of one broker. They serve all of its queues.
struct BrokerState {
    context: Arc<Context>,
    queues: BTreeMap<(Arc<str>, bool), QueueId>,
    /// Counts removed queues too, until their last claims are settled.
    queue_count: usize,
    scaler: Scaler,
    fetchers: usize,
    /// The last one is woken first, so that surplus fetchers time out and can be retired.
    sleeping_fetchers: Vec<Waker>,
    /// Fetchers that have been woken, and have not yet asked what to do.
    woken_fetchers: Vec<Waker>,
    reservations: Vec<Reservation>,
    line: Line,
    /// When each open queue's timer runs out.
    timers: BTreeSet<(Instant, QueueId)>,
    /// Some idle queue is due for a fallback poll.
    survey_due: bool,
    /// The server is unreachable, so no queue is polled before this.
    paused_until: Option<Instant>,
    outbox: VecDeque<(Settlement, Unsettled)>,
    /// What is in the outbox, or on its way from there to the server.
    unsettled: usize,
    unsettled_bytes: usize,
    /// The completer's statements are failing, so nothing more is claimed.
    cannot_settle: bool,
    sleeping_completer: Option<Waker>,
    /// When the server first refused the login, if no claim has succeeded since.
    login_refused_at: Option<Instant>,
    /// Whether the last statement failed, so that an outage is logged only once.
    failing: bool,
    /// When to check next whether any queue has work that the worker cannot take.
    obstacle_check_at: Instant,
    /// Whether any statement has succeeded.
    has_run: bool,
}

/// The result of adding a queue.
pub(super) struct Added {
    pub id: QueueId,
    pub queue: Arc<ServedQueue>,
    /// Set if the queue is the first of its broker, whose threads must now be started.
    pub new_broker: Option<BrokerId>,
}

impl WorkerState {
    pub fn new(initial_scaler: Scaler) -> Self {
        Self {
            queues: BTreeMap::new(),
            brokers: BTreeMap::new(),
            claimable: BTreeSet::new(),
            holding: BTreeSet::new(),
            slots: Vec::new(),
            threads: 0,
            busy: 0,
            abandoned: 0,
            virtual_clocks: BTreeMap::new(),
            has_poison_candidate: false,
            initial_scaler,
            next_id: 0,
            counts: Counts::default(),
            stopping: false,
            fatal: None,
            effects: Effects::default(),
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    pub fn add_queue(&mut self, new: NewQueue, now: Instant) -> Result<Added> {
        let NewQueue { queue, runner } = new;
        let problem = match self.find_queue(&queue.context, &queue.name, queue.keyed) {
            _ if self.stopping => Some(Error::new(ErrorKind::Closed, "the worker is shutting down")),
            Some(_) => Some(Error::invalid("the worker already serves it")),
            None => None,
        };
        if let Some(problem) = problem {
            self.effects.garbage.push(Box::new((queue, runner)));
            return Err(problem);
        }
        let (id, queue) = (QueueId(self.new_id()), Arc::new(queue));
        let known_broker = self.find_broker(&queue.context);
        let broker_id = known_broker.unwrap_or_else(|| BrokerId(self.new_id()));
        let new_broker = || BrokerState::new(queue.context.clone(), self.initial_scaler.clone(), now);
        let broker = self.brokers.entry(broker_id).or_insert_with(new_broker);
        broker.queues.insert((queue.name.clone(), queue.keyed), id);
        broker.queue_count += 1;
        self.queues.insert(id, QueueState::new(queue.clone(), runner, broker_id, self.threads, now));
        self.refresh(id);
        Ok(Added { id, queue, new_broker: known_broker.is_none().then_some(broker_id) })
    }

    /// Keeps a queue's subscription until the queue is closed.
    pub fn keep_subscription(&mut self, id: QueueId, subscription: Arc<Subscription>) {
        match self.queues.get_mut(&id).filter(|queue| queue.is_open()) {
            Some(queue) => queue.subscription = Some(subscription),
            None => self.effects.garbage.push(Box::new(subscription)),
        }
    }

    pub fn find_queue(&self, context: &Context, name: &str, keyed: bool) -> Option<QueueId> {
        self.brokers.get(&self.find_broker(context)?)?.queues.get(&(name.into(), keyed)).copied()
    }

    /// Stops claiming from a queue. It is forgotten once its running handlers have been settled.
    pub fn remove_queue(&mut self, id: QueueId, now: Instant) {
        self.close_queue(id);
        if let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.removed) {
            queue.removed = true;
            if let Some(broker) = self.brokers.get_mut(&queue.broker) {
                broker.queues.remove(&(queue.served.name.clone(), queue.served.keyed));
            }
        }
        self.refresh(id);
        self.offer_capacity(now);
    }

    /// Removes the queues of a closed broker and asks their handlers to stop. If it was the only broker that
    /// had queues, the whole worker stops.
    pub fn broker_closed(&mut self, id: BrokerId, now: Instant) {
        let Some(broker) = self.brokers.get(&id).filter(|broker| !broker.queues.is_empty()) else { return };
        if self.brokers.iter().all(|(&other, broker)| other == id || broker.queues.is_empty()) {
            return self.stop();
        }
        let queues = BTreeSet::from_iter(broker.queues.values().copied());
        for slot in self.slots.iter().filter(|slot| slot.queue().is_some_and(|queue| queues.contains(&queue))) {
            slot.request_stop(Stop::Shutdown);
        }
        queues.into_iter().for_each(|queue| self.remove_queue(queue, now));
    }

    /// Stops claiming, gives back what has not started, and asks running handlers to stop.
    pub fn stop(&mut self) {
        if std::mem::replace(&mut self.stopping, true) {
            return;
        }
        for id in Vec::from_iter(self.queues.keys().copied()) {
            self.close_queue(id);
        }
        self.slots.iter().for_each(|slot| slot.request_stop(Stop::Shutdown));
        self.brokers.values_mut().for_each(|broker| broker.wake_all(&mut self.effects));
        (self.effects.wake_all_executors, self.effects.wake_owner) = (true, true);
    }

    /// Stops because of an error that needs a person.
    pub fn fail(&mut self, error: Error) {
        self.fatal.get_or_insert(error);
        self.stop();
    }

    /// Notes that a statement failed. Returns whether the one before it had succeeded.
    pub fn begin_outage(&mut self, broker: BrokerId) -> bool {
        self.brokers.get_mut(&broker).is_some_and(|broker| !std::mem::replace(&mut broker.failing, true))
    }

    /// Notes that a statement succeeded. Returns whether the one before it had failed.
    pub fn end_outage(&mut self, broker: BrokerId) -> bool {
        self.brokers.get_mut(&broker).is_some_and(|broker| {
            (broker.has_run, broker.login_refused_at) = (true, None);
            std::mem::take(&mut broker.failing)
        })
    }

    /// Notes that a login was refused. Returns for how long logins have been refused, or `None` if this is the first.
    pub fn login_refused(&mut self, broker: BrokerId, now: Instant) -> Option<Duration> {
        let since = &mut self.brokers.get_mut(&broker)?.login_refused_at;
        let lasted = since.map(|at| now.saturating_duration_since(at));
        since.get_or_insert(now);
        lasted
    }

    pub fn has_run(&self, broker: BrokerId) -> bool {
        self.brokers.get(&broker).is_none_or(|broker| broker.has_run)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    pub fn fatal_error(&self) -> Result<()> {
        self.fatal.clone().map_or(Ok(()), Err)
    }

    /// The threads that are running a handler, and all threads.
    pub fn thread_use(&self) -> (usize, usize) {
        (self.busy, self.threads)
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Whether any handler is running whose result is still wanted.
    pub fn is_running_handlers(&self) -> bool {
        self.busy > 0 && self.slots.iter().any(|slot| slot.first_task().is_some())
    }

    /// Whether the worker holds no claim.
    pub fn is_quiet(&self) -> bool {
        self.brokers.values().all(|broker| broker.unsettled == 0)
            && self.holding_queues().all(|(_, queue)| queue.buffered() == 0)
            && !self.is_running_handlers()
    }

    /// Whether some queue is about to be claimed from.
    pub fn expects_work(&self) -> bool {
        !self.claimable.is_empty()
    }

    /// Whether a statement that claims or settles may still be sent.
    pub fn is_talking_to_server(&self) -> bool {
        self.brokers.values().any(|broker| broker.fetchers > 0 || broker.unsettled > 0)
    }

    /// The queues that are being served, grouped by broker.
    pub fn served_queues(&self) -> Vec<(BrokerId, Vec<Arc<ServedQueue>>)> {
        self.brokers.keys().map(|&id| (id, self.queues_of(id))).filter(|(_, queues)| !queues.is_empty()).collect()
    }

    pub fn queues_of(&self, broker: BrokerId) -> Vec<Arc<ServedQueue>> {
        let ids = self.brokers.get(&broker).into_iter().flat_map(|broker| broker.queues.values());
        ids.filter_map(|id| self.queues.get(id)).map(|queue| queue.served.clone()).collect()
    }

    pub fn contexts(&self) -> Vec<Arc<Context>> {
        self.brokers.values().map(|broker| broker.context.clone()).collect()
    }

    pub fn snapshot(&self, wake_mode: WakeMode) -> Snapshot {
        Snapshot {
            pollers: self.brokers.values().map(|broker| broker.fetchers).sum(),
            running: self.slots.iter().filter_map(Slot::first_task).collect(),
            prefetched: self.holding_queues().map(|(_, queue)| queue.buffered()).sum(),
            unsettled: self.brokers.values().map(|broker| broker.unsettled).sum(),
            stuck: self.abandoned + self.slots.iter().filter(|slot| slot.has_overrun()).count(),
            counts: self.counts,
            wake_mode,
            min_poll_latency: self.brokers.values().filter_map(|broker| broker.scaler.min_poll_latency()).min(),
            queues: self.queues.values().map(QueueState::snapshot).collect(),
        }
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn find_broker(&self, context: &Context) -> Option<BrokerId> {
        self.brokers.iter().find(|(_, broker)| std::ptr::eq(&*broker.context, context)).map(|(&id, _)| id)
    }

    fn holding_queues(&self) -> impl Iterator<Item = (QueueId, &QueueState)> {
        self.holding.iter().filter_map(|&id| Some((id, self.queues.get(&id)?)))
    }

    /// Lets go of a queue's handler and subscription, and gives back its buffer.
    fn close_queue(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        self.effects.garbage.push(Box::new((queue.runner.take(), queue.subscription.take())));
        self.give_back_buffer(id, 0);
    }

    /// Brings the indexes up to date after a queue has changed.
    fn refresh(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let Some(broker) = self.brokers.get_mut(&queue.broker) else { return };
        for (set, member) in [(&mut self.claimable, queue.may_have_work()), (&mut self.holding, queue.is_holding())] {
            if member {
                set.insert(id)
            } else {
                set.remove(&id)
            };
        }
        let (place, timer) = (queue.place_in_line(id), queue.is_open().then(|| queue.schedule.timer()));
        broker.line.relocate(std::mem::replace(&mut queue.indexed_place, place), place);
        if timer != queue.indexed_timer {
            if let Some(old) = std::mem::replace(&mut queue.indexed_timer, timer) {
                broker.timers.remove(&(old, id));
            }
            broker.timers.extend(timer.map(|timer| (timer, id)));
        }
        if queue.is_open() {
            broker.survey_due |= queue.is_idle() && queue.schedule.is_fallback_due();
        } else if queue.removed && queue.is_drained() {
            let broker_id = queue.broker;
            broker.queue_count -= 1;
            if broker.queue_count == 0 {
                // Its threads end when they find that the broker is gone.
                broker.wake_all(&mut self.effects);
                self.effects.garbage.push(Box::new(self.brokers.remove(&broker_id)));
            }
            self.effects.garbage.push(Box::new(self.queues.remove(&id)));
            self.effects.wake_owner = true;
        }
    }
}

impl BrokerState {
    fn new(context: Arc<Context>, scaler: Scaler, now: Instant) -> Self {
        Self {
            context,
            queues: BTreeMap::new(),
            queue_count: 0,
            scaler,
            fetchers: 0,
            sleeping_fetchers: Vec::new(),
            woken_fetchers: Vec::new(),
            reservations: Vec::new(),
            line: Line::default(),
            timers: BTreeSet::new(),
            survey_due: false,
            paused_until: None,
            outbox: VecDeque::new(),
            unsettled: 0,
            unsettled_bytes: 0,
            cannot_settle: false,
            sleeping_completer: None,
            login_refused_at: None,
            failing: false,
            obstacle_check_at: now + FIRST_OBSTACLE_CHECK,
            has_run: false,
        }
    }

    fn has_free_fetcher(&self) -> bool {
        !self.sleeping_fetchers.is_empty() || !self.woken_fetchers.is_empty()
    }

    /// Wakes a fetcher, unless one is already on its way.
    fn wake_fetcher(&mut self, effects: &mut Effects) {
        if self.woken_fetchers.is_empty()
            && let Some(waker) = self.sleeping_fetchers.pop()
        {
            effects.wakers.push(waker.clone());
            self.woken_fetchers.push(waker);
        }
    }

    fn wake_completer(&mut self, effects: &mut Effects) {
        effects.wakers.extend(self.sleeping_completer.take());
    }

    fn wake_all(&mut self, effects: &mut Effects) {
        effects.wakers.append(&mut self.sleeping_fetchers);
        self.wake_completer(effects);
    }
}

//! The transitions of the fetchers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::choosing::Choice;
use super::{BrokerId, QueueId, Waker, WorkerState};
use crate::claim::{Demand, PoisonPolicy};
use crate::error::{Error, ErrorKind};
use crate::time::{CENTURY, after};
use crate::wake::{Notice, PollHint};
use crate::worker::event::Ending;
use crate::worker::policy::Scaler;
use crate::worker::runner::{Fetched, Runner, ServedQueue};

/// A claim in flight keeps other brokers' queues from the threads that it is meant for. It loses that right
/// after this time, or after four round trips on a slow link, so that a stalled broker holds up no other.
const RESERVATION: Duration = Duration::from_millis(200);
const RESERVATION_ROUND_TRIPS: u32 = 4;

/// When a worker checks for paused queues and for work of the other kind. The first check comes early
/// enough for whoever started the worker to see it, and the later ones add little to the idle load.
pub(super) const FIRST_OBSTACLE_CHECK: Duration = Duration::from_secs(1);
const OBSTACLE_CHECK_INTERVAL: Duration = Duration::from_secs(120);

/// What a fetcher should do next.
pub(in crate::worker) enum FetcherStep {
    Claim(ClaimOrder),
    /// Ask in one statement which of these idle queues have work.
    Survey {
        queues: Vec<(QueueId, Arc<ServedQueue>)>,
        failures: u32,
    },
    /// Ask whether these queues have work that the worker cannot take.
    CheckObstacles(Vec<Arc<ServedQueue>>),
    /// Sleep until woken, or until this moment.
    Sleep {
        until: Instant,
        handlers_busy: bool,
    },
    Exit,
}

pub(in crate::worker) struct ClaimOrder {
    pub id: QueueId,
    pub queue: Arc<ServedQueue>,
    pub runner: Arc<dyn Runner>,
    pub demand: Demand,
    /// How many statements in a row have failed for this queue.
    pub failures: u32,
    reservation: u64,
}

/// The share of the threads that is set aside for a claim in flight.
pub(super) struct Reservation {
    id: u64,
    queue: QueueId,
    demand: Demand,
    expires_at: Instant,
}

impl WorkerState {
    /// Applies what the listener says about a queue.
    pub fn on_notice(&mut self, id: QueueId, notice: Notice, now: Instant, noise: f64) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let (broker, workers, timer) = (queue.broker, queue.served.store().similar_workers(), queue.schedule.timer());
        match notice {
            Notice::Notified | Notice::CommittedLate(_) => match queue.herd.notified(workers, now, noise) {
                Some(Duration::ZERO) => queue.schedule.notify(),
                Some(delay) => queue.schedule.poll_by(now + delay),
                None => {}
            },
            Notice::FoundEmpty(next_due)
                if queue.polls == 0 && !queue.schedule.is_contended() && queue.herd.other_reported(workers, now) =>
            {
                queue.schedule.skip_to(next_due.map(|time| after(now + queue.herd.delay(workers, noise), time)));
            }
            Notice::FoundEmpty(_) => return,
            Notice::Listening(listening) => queue.schedule.set_listening(listening),
            Notice::Closed => return self.broker_closed(broker, now),
        }
        let is_timer_earlier = queue.schedule.timer() < timer;
        self.refresh(id);
        match self.brokers.get_mut(&broker) {
            Some(broker) if broker.survey_due || is_timer_earlier => broker.wake_fetcher(&mut self.effects),
            _ => self.offer_capacity(now),
        }
    }

    /// Counts one more fetcher for the broker, if its scaler wants one. The caller must then start it.
    pub fn add_fetcher(&mut self, broker: BrokerId) -> bool {
        let broker = self.brokers.get_mut(&broker).filter(|broker| broker.fetchers < broker.scaler.target());
        broker.filter(|_| !self.stopping).map(|broker| broker.fetchers += 1).is_some()
    }

    pub fn remove_fetcher(&mut self, broker: BrokerId) {
        if let Some(broker) = self.brokers.get_mut(&broker) {
            broker.fetchers -= 1;
            // The fetcher that ends may have been the one to know of the next timer.
            broker.wake_fetcher(&mut self.effects);
            broker.wake_completer(&mut self.effects);
        }
        self.effects.wake_owner = true;
    }

    /// Lets `report` tell the broker's scaler what happened. Returns the number of fetchers if that has changed.
    pub fn rescale(&mut self, broker: BrokerId, report: impl FnOnce(&mut Scaler)) -> Option<usize> {
        let scaler = &mut self.brokers.get_mut(&broker)?.scaler;
        let before = scaler.target();
        report(scaler);
        Some(scaler.target()).filter(|&target| target != before)
    }

    /// `noise` is a random number from 0 to 1, here and below.
    pub fn next_for_fetcher(&mut self, id: BrokerId, waker: &Waker, now: Instant, noise: f64) -> FetcherStep {
        let Some(broker) = self.brokers.get_mut(&id) else { return FetcherStep::Exit };
        broker.sleeping_fetchers.retain(|other| !other.same_channel(waker));
        broker.woken_fetchers.retain(|other| !other.same_channel(waker));
        let step = if self.stopping || broker.fetchers > broker.scaler.target() {
            self.remove_fetcher(id);
            FetcherStep::Exit
        } else {
            self.advance_timers(id, now, noise);
            self.expire_reservations(now);
            self.begin_survey(id, now, noise).unwrap_or_else(|| self.claim_or_sleep(id, waker, now, noise))
        };
        self.offer_capacity(now);
        step
    }

    /// Returns whether the fetcher should tell the other workers that the queue is empty.
    pub fn claim_succeeded(&mut self, order: &ClaimOrder, fetched: Fetched, now: Instant, noise: f64) -> bool {
        let Fetched { claims, deaths, hint, .. } = fetched;
        deaths.iter().for_each(|_| self.count(order.id, Ending::Dead));
        self.end_claim(order, claims.iter().any(|(record, _)| record.poison_candidate));
        let Some(queue) = self.queues.get_mut(&order.id) else { return false };
        let (found, workers) = (!claims.is_empty(), queue.served.store().similar_workers());
        let reports = queue.herd.poll_ended(found, hint, workers) && queue.is_open();
        let later = match hint {
            PollHint::At(time) if !found => PollHint::At(time.saturating_add(queue.herd.delay(workers, noise))),
            other => other,
        };
        queue.schedule.record(found, later, now, noise);
        if found && queue.herd.leave_standby() {
            queue.schedule.notify();
        }
        queue.backlogged = hint.is_ready() || (hint == PollHint::Rescan && found && queue.backlogged);
        if found && !queue.schedule.is_listening() && !matches!(hint, PollHint::Limited(_)) {
            // No notification will announce the next task, and a queue that just had work may soon have more.
            queue.schedule.notify();
        }
        let bytes = claims.iter().map(|(record, _)| record.bytes).sum();
        queue.prefetch.received(order.demand, claims.len(), bytes, hint.is_ready(), queue.max_threads);
        queue.push_claims(claims);
        if !queue.is_open() {
            self.give_back_buffer(order.id, 0);
        } else if found {
            self.effects.wake_executor = true;
            self.watch_buffer(order.id);
        }
        self.refresh(order.id);
        reports
    }

    pub fn claim_failed(&mut self, order: &ClaimOrder, error: &Error, now: Instant, noise: f64) {
        self.end_claim(order, false);
        if let Some(queue) = self.queues.get_mut(&order.id) {
            queue.schedule.abandon();
        }
        self.back_off(order.id, error, now, noise);
    }

    /// `hints` has an element for each of `queues`.
    pub fn survey_ended(&mut self, queues: &[QueueId], hints: Result<&[PollHint], &Error>, now: Instant, noise: f64) {
        for (index, &id) in queues.iter().enumerate() {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            queue.polls -= 1;
            match hints {
                Ok(hints) => {
                    queue.schedule.record(false, hints.get(index).copied().unwrap_or(PollHint::Rescan), now, noise);
                    self.refresh(id);
                }
                Err(error) => self.back_off(id, error, now, noise),
            }
        }
    }

    fn back_off(&mut self, id: QueueId, error: &Error, now: Instant, noise: f64) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.backlogged = false;
        let retry_at = queue.schedule.fail(now, noise);
        // Other errors may be caused by this queue alone, so they must not delay the other queues.
        if let Some(broker) = self.brokers.get_mut(&queue.broker).filter(|_| error.kind() == ErrorKind::Unavailable) {
            broker.paused_until = Some(retry_at);
        }
        self.refresh(id);
    }

    fn advance_timers(&mut self, id: BrokerId, now: Instant, noise: f64) {
        let Some(broker) = self.brokers.get(&id) else { return };
        for id in Vec::from_iter(broker.timers.iter().take_while(|&&(at, _)| at <= now).map(|&(_, id)| id)) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.schedule.advance(now, noise);
            }
            self.refresh(id);
        }
    }

    /// When one idle queue is due for its fallback poll, a single statement covers all of the broker's idle queues.
    fn begin_survey(&mut self, id: BrokerId, now: Instant, noise: f64) -> Option<FetcherStep> {
        let broker = self.brokers.get_mut(&id).filter(|broker| broker.survey_due && !broker.is_paused(now))?;
        broker.survey_due = false;
        let is_idle = |id: &QueueId| self.queues.get(id).is_some_and(|queue| queue.is_idle());
        let idle = Vec::from_iter(broker.queues.values().copied().filter(is_idle));
        let (mut queues, mut failures) = (Vec::new(), 0);
        for &id in &idle {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            if idle.len() > 1 {
                queue.schedule.begin_fallback(now, noise);
                queue.herd.poll_began();
                queue.polls += 1;
                failures = failures.max(queue.schedule.failures());
                queues.push((id, queue.served.clone()));
            } else if queue.schedule.is_fallback_due() {
                // For one queue, a claim costs no more than a survey, and saves a round trip if there is work.
                queue.schedule.abandon();
            }
            self.refresh(id);
        }
        (!queues.is_empty()).then_some(FetcherStep::Survey { queues, failures })
    }

    fn claim_or_sleep(&mut self, id: BrokerId, waker: &Waker, now: Instant, noise: f64) -> FetcherStep {
        let handlers_busy = match self.choose(Some(id), now) {
            Choice::Claim { broker, queue, demand } if broker == id => {
                match self.begin_claim(queue, demand, now, noise) {
                    Some(order) => return FetcherStep::Claim(order),
                    None => false,
                }
            }
            Choice::NoWork => false,
            // Another broker's queue comes first, or no queue has room.
            _ => self.candidates().any(|(_, queue, _)| queue.broker == id),
        };
        let shared_pool = self.brokers.len() > 1;
        let Some(broker) = self.brokers.get_mut(&id) else { return FetcherStep::Exit };
        if now >= broker.obstacle_check_at && !broker.failing {
            broker.obstacle_check_at = now + OBSTACLE_CHECK_INTERVAL;
            return FetcherStep::CheckObstacles(self.queues_of(id));
        }
        broker.sleeping_fetchers.push(waker.clone());
        let next_timer = broker.timers.first().map_or_else(|| after(now, CENTURY), |&(at, _)| at);
        let mut until = broker.paused_until.filter(|&until| now < until).unwrap_or(next_timer);
        if !broker.failing {
            until = until.min(broker.obstacle_check_at);
        }
        if handlers_busy {
            broker.scaler.on_handlers_busy(now);
        }
        if shared_pool && !self.claimable.is_empty() {
            // Nothing signals the expiry of another broker's reservation.
            until = until.min(now + RESERVATION / 2);
        }
        FetcherStep::Sleep { until, handlers_busy }
    }

    fn begin_claim(&mut self, id: QueueId, mut demand: Demand, now: Instant, noise: f64) -> Option<ClaimOrder> {
        let reservation = self.new_id();
        let queue = self.queues.get_mut(&id)?;
        let (runner, broker) = (queue.runner.clone()?, self.brokers.get_mut(&queue.broker)?);
        let poison_taken = std::mem::replace(&mut self.has_poison_candidate, true);
        demand.poison_policy = if poison_taken { PoisonPolicy::None } else { PoisonPolicy::One };
        let clock = self.virtual_clocks.entry(queue.served.options.rank).or_default();
        *clock = clock.max(queue.catch_up(*clock, now));
        queue.schedule.begin(now, noise);
        queue.herd.poll_began();
        queue.polls += 1;
        queue.requested += demand.now + demand.ahead;
        queue.requested_bytes += demand.ahead_bytes;

        let round_trips = broker.scaler.min_poll_latency().unwrap_or_default() * RESERVATION_ROUND_TRIPS;
        let expires_at = if broker.failing { now } else { now + RESERVATION.max(round_trips) };
        broker.reservations.push(Reservation { id: reservation, queue: id, demand, expires_at });
        let (served, failures) = (queue.served.clone(), queue.schedule.failures());
        self.refresh(id);
        Some(ClaimOrder { id, queue: served, runner, demand, failures, reservation })
    }

    fn end_claim(&mut self, order: &ClaimOrder, brought_poison_candidate: bool) {
        if order.demand.poison_policy == PoisonPolicy::One {
            self.has_poison_candidate = brought_poison_candidate;
        }
        self.release_reservations(|reservation| reservation.id == order.reservation);
        if let Some(queue) = self.queues.get_mut(&order.id) {
            queue.polls -= 1;
        }
    }

    fn expire_reservations(&mut self, now: Instant) {
        if self.brokers.len() > 1 {
            self.release_reservations(|reservation| now >= reservation.expires_at);
        }
    }

    fn release_reservations(&mut self, matches: impl Fn(&Reservation) -> bool) {
        for broker in self.brokers.values_mut() {
            for Reservation { queue, demand, .. } in
                broker.reservations.extract_if(.., |reservation| matches(reservation))
            {
                if let Some(queue) = self.queues.get_mut(&queue) {
                    queue.requested -= demand.now + demand.ahead;
                    queue.requested_bytes -= demand.ahead_bytes;
                }
            }
        }
    }
}

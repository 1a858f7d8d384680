//! One queue's buffer, poll schedule and use of the threads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::line::Place;
use super::{BrokerId, QueueId};
use crate::time::after;
use crate::wake::{PollSchedule, Subscription};
use crate::worker::event::Counts;
use crate::worker::policy::{Herd, Prefetch, STALE};
use crate::worker::runner::{AnyClaim, ClaimRecord, Runner, ServedQueue};
use crate::worker::snapshot::QueueSnapshot;

/// A handler call counts as at least this long. Shorter times are mostly noise from the scheduler, and
/// claiming a task costs something too.
const MIN_CHARGE: Duration = Duration::from_millis(1);

/// A bulk is full at this size, however few tasks it has.
const MAX_BULK_BYTES: usize = 16 << 20;

pub(super) struct QueueState {
    pub served: Arc<ServedQueue>,
    pub broker: BrokerId,
    /// `None` once the queue is closed, by its removal or by a shutdown.
    pub runner: Option<Arc<dyn Runner>>,
    pub subscription: Option<Arc<Subscription>>,
    pub removed: bool,
    pub schedule: PollSchedule,
    pub herd: Herd,
    /// The last claim left work behind, so several fetchers may claim at once.
    pub backlogged: bool,
    pub prefetch: Prefetch,
    pub max_threads: usize,
    /// The number of statements in flight for this queue.
    pub polls: usize,
    /// What those statements asked for, unless their reservations have expired.
    pub requested: usize,
    pub requested_bytes: usize,
    pub unsettled: usize,
    pub counts: Counts,
    /// What the broker's line and timers have for this queue, so that it can be found there again.
    pub indexed_place: Option<Place>,
    pub indexed_timer: Option<Instant>,
    /// Claims that have not started, oldest first.
    buffer: VecDeque<(ClaimRecord, AnyClaim)>,
    buffer_bytes: usize,
    /// The number of threads that are in the handler.
    running: usize,
    /// The thread seconds that the queue had used at `charged_at`, divided by its weight.
    virtual_time: f64,
    charged_at: Instant,
}

impl QueueState {
    pub fn new(
        served: Arc<ServedQueue>,
        runner: Arc<dyn Runner>,
        broker: BrokerId,
        threads: usize,
        now: Instant,
    ) -> Self {
        Self {
            schedule: PollSchedule::new(served.poll_backoff, served.context.notifier.safety_poll(), now),
            max_threads: served.options.max_threads.min(threads),
            served,
            broker,
            runner: Some(runner),
            subscription: None,
            removed: false,
            herd: Herd::default(),
            backlogged: false,
            prefetch: Prefetch::default(),
            polls: 0,
            requested: 0,
            requested_bytes: 0,
            unsettled: 0,
            counts: Counts::default(),
            indexed_place: None,
            indexed_timer: None,
            buffer: VecDeque::new(),
            buffer_bytes: 0,
            running: 0,
            virtual_time: 0.0,
            charged_at: now,
        }
    }

    pub fn is_open(&self) -> bool {
        self.runner.is_some()
    }

    pub fn may_have_work(&self) -> bool {
        self.is_open() && (self.backlogged || self.schedule.expects_work())
    }

    /// Whether nothing suggests that the queue has work, and no statement is finding out.
    pub fn is_idle(&self) -> bool {
        self.is_open() && !self.may_have_work() && self.polls == 0 && !self.schedule.is_backing_off()
    }

    pub fn is_holding(&self) -> bool {
        self.requested + self.buffer.len() + self.running > 0
    }

    pub fn place_in_line(&self, id: QueueId) -> Option<Place> {
        let options = &self.served.options;
        let waits = self.may_have_work() && !self.is_holding();
        waits.then(|| Place::new(id, options.rank, options.weight, self.virtual_time))
    }

    pub fn is_drained(&self) -> bool {
        !self.is_holding() && self.polls + self.unsettled == 0
    }

    pub fn is_bulk(&self) -> bool {
        self.served.bulk_size > 1
    }

    pub fn running(&self) -> usize {
        self.running
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The payload bytes that are buffered, or reserved by claims in flight.
    pub fn held_bytes(&self) -> usize {
        self.buffer_bytes + self.requested_bytes
    }

    /// The handler calls that are running, or that need nothing but a thread or the reply to a claim.
    pub fn calls(&self, now: Instant) -> usize {
        let size = self.served.bulk_size;
        let expected = if self.requested > 0 { (self.buffer.len() + self.requested).div_ceil(size) } else { 0 };
        let ready = (self.buffer.len() / size).max(self.buffer_bytes / MAX_BULK_BYTES).min(self.buffer.len());
        self.running + expected.max(ready).max(usize::from(self.ready_at().is_some_and(|at| at <= now)))
    }

    /// When the next handler call may start, if the buffer has a claim. Only a bulk that is filling has to wait.
    pub fn ready_at(&self) -> Option<Instant> {
        let (first, _) = self.buffer.front()?;
        let full = self.buffer.len() >= self.served.bulk_size || self.buffer_bytes >= MAX_BULK_BYTES;
        Some(if full { first.claimed_at } else { after(first.claimed_at, self.served.bulk_wait) })
    }

    /// How many buffered claims are not waiting behind others, and when the rest have waited too long.
    pub fn stale_claims(&self, idle_threads: usize) -> Option<(usize, Instant)> {
        // A bulk that is filling has reserved no thread, so it has to wait for one.
        let calls = idle_threads.min(self.max_threads.saturating_sub(self.running)) + usize::from(self.is_bulk());
        let keep = calls * self.served.bulk_size;
        self.buffer.get(keep).map(|(record, _)| (keep, record.claimed_at + STALE))
    }

    /// How many idle threads are about to take calls from the buffer.
    pub fn calls_with_room(&self) -> usize {
        (self.buffer.len() / self.served.bulk_size).min(self.max_threads.saturating_sub(self.running))
    }

    pub fn push_claims(&mut self, claims: Vec<(ClaimRecord, AnyClaim)>) {
        self.buffer_bytes += claims.iter().map(|(record, _)| record.bytes).sum::<usize>();
        self.buffer.extend(claims);
    }

    /// Takes the next claim for a handler call that already has the claims in `call`.
    pub fn pop_claim(&mut self, call: &[ClaimRecord], call_bytes: usize) -> Option<(ClaimRecord, AnyClaim)> {
        let (next, _) = self.buffer.front()?;
        // A task that may crash the process runs alone, so that it costs no other task an attempt.
        let alone = call.first().is_some_and(|first| first.poison_candidate || next.poison_candidate);
        if alone || call.len() >= self.served.bulk_size || call_bytes >= MAX_BULK_BYTES {
            return None;
        }
        self.buffer_bytes -= next.bytes;
        self.buffer.pop_front()
    }

    /// Removes all but the first `keep` claims from the buffer.
    pub fn split_buffer(&mut self, keep: usize) -> VecDeque<(ClaimRecord, AnyClaim)> {
        let rest = self.buffer.split_off(keep.min(self.buffer.len()));
        self.buffer_bytes -= rest.iter().map(|(record, _)| record.bytes).sum::<usize>();
        rest
    }

    pub fn call_started(&mut self, now: Instant) {
        self.charge(now);
        self.running += 1;
    }

    pub fn call_finished(&mut self, ran_for: Duration, now: Instant) {
        self.charge(now);
        self.running -= 1;
        self.virtual_time += MIN_CHARGE.saturating_sub(ran_for).as_secs_f64() / self.weight();
        self.prefetch.finished(ran_for);
    }

    /// The virtual time at which the queue will have finished the claims that it holds. `clock` is the
    /// least that a queue without a backlog can have used, so that it saves up no share while it is empty.
    pub fn virtual_finish(&self, clock: f64, now: Instant) -> f64 {
        let waiting = self.calls(now) - self.running;
        // On average, a running call is half done.
        let left =
            (waiting as f64 + self.running as f64 / 2.0) * self.prefetch.mean_time().max(MIN_CHARGE).as_secs_f64();
        self.caught_up(clock, now) + left / self.weight()
    }

    /// The queue was chosen for a claim. Returns its virtual time.
    pub fn catch_up(&mut self, clock: f64, now: Instant) -> f64 {
        (self.virtual_time, self.charged_at) = (self.caught_up(clock, now), self.charged_at.max(now));
        self.virtual_time
    }

    pub fn snapshot(&self) -> QueueSnapshot {
        QueueSnapshot {
            name: self.served.name.clone(),
            keyed: self.served.keyed,
            busy: self.running,
            prefetched: self.buffer.len(),
            counts: self.counts,
        }
    }

    fn weight(&self) -> f64 {
        self.served.options.weight as f64
    }

    fn used(&self, now: Instant) -> f64 {
        let elapsed = now.saturating_duration_since(self.charged_at).as_secs_f64();
        self.virtual_time + elapsed * self.running as f64 / self.weight()
    }

    fn caught_up(&self, clock: f64, now: Instant) -> f64 {
        if self.backlogged && self.is_holding() { self.used(now) } else { self.used(now).max(clock) }
    }

    fn charge(&mut self, now: Instant) {
        (self.virtual_time, self.charged_at) = (self.used(now), self.charged_at.max(now));
    }
}

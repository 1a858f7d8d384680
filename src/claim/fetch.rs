//! Fetching: the polls of one wait, turned into claims.

use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::reply::Claimed;
use super::statement::{ClaimRequest, ClaimResult, Demand};
use crate::broker::{Kind, Queue};
use crate::db::Deadline;
use crate::error::Result;
use crate::lease::{Claim, Lease, PollInfo, Subject};
use crate::time::after;
use crate::wake::{PollHint, WaitMode};

impl<K: Kind> Queue<K> {
    /// Claims a [`Task`](crate::Task) or a [`Batch`](crate::Batch), sleeping for up to `timeout` until there is one.
    ///
    /// A sleeping thread holds no connection, and any number of them put no more load on the server
    /// than one. A zero timeout polls once, and [`Duration::MAX`] waits for ever. `Ok(None)` means that
    /// no work was to be found, never that the server could not be reached.
    ///
    /// # Errors
    ///
    /// A bad option of this handle, a transient error that lasted to the deadline, or
    /// [`Closed`](crate::ErrorKind::Closed) once the broker is closed.
    pub fn fetch_blocking(&self, timeout: Duration) -> Result<Option<Claim<K>>> {
        self.fetch_up_to(1, timeout).map(|mut claims| claims.pop())
    }

    pub(super) fn fetch_up_to(&self, count: usize, timeout: Duration) -> Result<Vec<Claim<K>>> {
        self.check_options().map_err(self.doing("fetching from"))?;
        self.context().notifier.start();
        let mut fetch = Fetch::new(self);
        let (deadline, waiters) = (after(fetch.began, timeout), self.waiters());
        let limit = Deadline { interrupt: Some(waiters.closed()), ..self.store().deadline_at(deadline) };
        let mode = if timeout.is_zero() { WaitMode::Poll } else { WaitMode::Join };
        let fetched: Result<_> = waiters.wait_with_grace(deadline, limit.grace, mode, || {
            let (claims, hint) = fetch.poll(limit, Demand { now: count, ..Demand::default() }, deadline)?;
            Ok(((!claims.is_empty()).then_some(claims), hint))
        });
        fetched.map(Option::unwrap_or_default).map_err(self.doing("fetching from"))
    }

    /// Makes this broker do the queue's upkeep for as long as a handle like this one lives.
    pub(crate) fn register_consumer(&self) {
        self.source().consumer.get_or_init(|| self.context().maintenance().consume(&self.shared_name()));
    }
}

/// One wait for work, which may poll many times.
pub(crate) struct Fetch<'a, K: Kind> {
    queue: &'a Queue<K>,
    began: Instant,
    saw_empty: bool,
    /// The tasks that the last poll found with their last lease run out.
    pub deaths: Vec<Subject>,
}

impl<'a, K: Kind> Fetch<'a, K> {
    pub fn new(queue: &'a Queue<K>) -> Self {
        Self::resume(queue, Instant::now(), false)
    }

    /// Continues a wait that started at `began`. `saw_empty` is whether it has already found this queue empty.
    pub fn resume(queue: &'a Queue<K>, began: Instant, saw_empty: bool) -> Self {
        Self { queue, began, saw_empty, deaths: Vec::new() }
    }

    /// Sends one claim statement. `deadline` is when the caller stops waiting, so a rescan is not put off past it.
    /// `T` is a claim or a boxed one. A worker boxes its claims, and would otherwise copy each twice.
    pub fn poll<T: From<Claim<K>> + Borrow<Claim<K>>>(
        &mut self,
        limit: Deadline<'_>,
        demand: Demand,
        deadline: Instant,
    ) -> Result<(Vec<T>, PollHint)> {
        let (queue, source) = (self.queue, self.queue.source());
        let (slept, renewer) = (self.began.elapsed(), queue.context().renewer());
        let cancellations = renewer.cancellations();
        let result = self.claim(limit, demand, deadline)?;
        self.deaths = result.deaths;
        let maintenance = queue.context().maintenance();
        if !result.claims.is_empty() {
            maintenance.note_activity();
            source.claims.fetch_add(1, Relaxed);
        }
        queue.register_consumer();
        if let Some(stats) = result.stats {
            source.stats.note(stats, result.sent);
        }

        let now = Instant::now();
        let stats = source.stats.recent(now);
        let claims = Vec::from_iter(result.claims.into_iter().map(|claimed| {
            let info = PollInfo {
                // `ready_for` runs from the task's insert, which may be long before its commit. Without `saw_empty`,
                // the task of a slow transaction would pass for a backlog, and the scaler would add pollers.
                sync_match: self.saw_empty || claimed.ready_for <= slept,
                waited: now - self.began,
                queue_time: claimed.ready_for,
                stats,
            };
            T::from(Claim::new(queue.clone(), claimed, result.sent, info))
        }));
        if queue.options().renewal {
            renewer.adopt(claims.iter().map(|claim| claim.borrow().lease()), cancellations);
        }
        self.saw_empty |= claims.is_empty() && result.hint.polls_wanted() == 0;
        Ok((claims, result.hint))
    }

    /// Claims once the leases that this process holds are safe. If they had run out, the claim would take those tasks
    /// again, and count an attempt for each although its handler is alive or has succeeded.
    fn claim(&self, limit: Deadline<'_>, demand: Demand, deadline: Instant) -> Result<ClaimResult> {
        let (queue, renews) = (self.queue, self.queue.options().renewal);
        let (claimer, renewer) = (&queue.source().claimer, queue.context().renewer());
        if renews {
            renewer.catch_up(limit).map_err(|error| error.context("renewing the held leases first"))?;
        }
        loop {
            let result = claimer.claim(queue.store(), limit, ClaimRequest { demand, deadline, renews })?;
            if !result.clock_stepped {
                return Ok(result);
            }
            renewer
                .renew_all(limit)
                .map_err(|error| error.context("renewing leases after the server's clock stepped"))?;
            claimer.accept_clock();
        }
    }
}

impl<K: Kind> Claim<K> {
    fn new(queue: Queue<K>, claimed: Claimed, sent: Instant, info: PollInfo) -> Self {
        let Claimed { receipt, place, key, first, last, messages, poison_candidate, .. } = claimed;
        let lease = Arc::new(Lease::new(receipt, first, queue.options().claim.lease, sent).through(last).at(place));
        Self {
            queue: Some(queue),
            lease,
            key: key.unwrap_or_default(),
            messages,
            info,
            poison_candidate,
            staged: Mutex::default(),
            journal: Default::default(),
        }
    }
}

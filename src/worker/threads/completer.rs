//! A completer settles what handlers have finished on one broker, many claims in each statement, so that
//! handlers need not wait for the server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listing::Listing;
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::db::{Deadline, STALL};
use crate::error::{Error, ErrorKind, Result};
use crate::lease::Subject;
use crate::settle::{SettleResult, Settlement};
use crate::store::Store;
use crate::thread::spawn;
use crate::worker::decision::{ending_of, error_of};
use crate::worker::event::Ending;
use crate::worker::policy::Refused;
use crate::worker::runner::ServedQueue;
use crate::worker::state::{BrokerId, CompleterStep, SettleBatch, Unsettled, WorkerState};

/// The pauses before a settlement whose row was locked is tried again. The lock is usually a claim's, which is
/// about to commit, and under a concurrency limit the task's slot stays taken meanwhile.
const LOCKED_PAUSE: Backoff = Backoff::exponential(Duration::from_millis(1), Duration::from_millis(20));

/// The pauses after failed statements.
const ERROR_PAUSE: Backoff = Backoff::exponential(Duration::from_millis(20), Duration::from_secs(2)).jitter(0.5);

pub(crate) struct Completer {
    shared: Arc<Shared>,
    broker: BrokerId,
    /// Settlements that must be sent again, with the next statement or at `retry_at`.
    retries: SettleBatch,
    retry_at: Instant,
    /// How many statements in a row have left settlements to retry.
    retry_rounds: u32,
    failures: u32,
    refused: Refused<(Settlement, Unsettled)>,
}

impl Completer {
    pub fn spawn(shared: &Arc<Shared>, broker: BrokerId) -> Result<()> {
        let completer = Self {
            shared: shared.clone(),
            broker,
            retries: Vec::new(),
            retry_at: Instant::now(),
            retry_rounds: 0,
            failures: 0,
            refused: Refused::new(ERROR_PAUSE),
        };
        // The completer is a broker's last thread to end, so the worker is listed for as long as it runs.
        let listing = Listing::new(shared, broker);
        spawn("completer", move || {
            completer.run();
            drop(listing);
        })
        .map(drop)
    }

    fn run(mut self) {
        let (waker, wakes) = crossbeam_channel::bounded(1);
        loop {
            self.retry_refused();
            let retry_at = (!self.retries.is_empty()).then_some(self.retry_at);
            match self.shared.update(|state| state.next_for_completer(self.broker, &waker, Instant::now())) {
                CompleterStep::Settle(batch) => self.settle_with_retries(batch),
                CompleterStep::Sleep(_) if retry_at.is_some_and(|at| Instant::now() >= at) => {
                    self.settle_with_retries(Vec::new());
                }
                CompleterStep::Sleep(until) => match [until, retry_at, self.refused_at()].into_iter().flatten().min() {
                    Some(moment) => drop(wakes.recv_deadline(moment)),
                    None => drop(wakes.recv()),
                },
                CompleterStep::Exit => return,
            }
        }
    }

    /// When to send the next refused batch. A worker that is stopping does not wait for that.
    fn refused_at(&self) -> Option<Instant> {
        let at = self.refused.retry_at()?;
        Some(if self.shared.read(WorkerState::is_stopping) { Instant::now() } else { at })
    }

    fn retry_refused(&mut self) {
        if self.refused_at().is_some_and(|at| Instant::now() >= at)
            && let Some(batch) = self.refused.pop()
            && self.settle(batch)
        {
            self.refused.accepted();
        }
    }

    fn settle_with_retries(&mut self, mut batch: SettleBatch) {
        let (began, interval) = (Instant::now(), self.shared.settings.settle_interval);
        batch.append(&mut self.retries);
        self.settle(batch);
        if !interval.is_zero() {
            self.shared.wait_until(began + interval, WorkerState::is_stopping);
        }
    }

    /// Sends the settlements. If the first try meets trouble that may pass, such as a full disk, claiming stops until
    /// the server answers one. Otherwise the worker would pile up finished tasks that it cannot ack.
    fn send(
        &self,
        store: &Store,
        settlements: &Arc<Vec<Settlement>>,
        claims: &[Unsettled],
    ) -> Result<Vec<SettleResult>> {
        let deadline = store.default_deadline();
        let one_try = Deadline {
            deadline: Instant::now(),
            grace: STALL.min(store.timeout.saturating_add(deadline.grace)),
            ..deadline
        };
        let send = |deadline| {
            self.shared.settings.before_settling.as_ref().map_or(Ok(()), |hook| hook())?;
            store.settle_all(deadline, settlements)
        };
        send(one_try).or_else(|error| {
            // The handlers of these claims have returned, so their timeouts must not end the renewal of their leases.
            claims.iter().for_each(|claim| claim.record.lease.set_timeout(None));
            if !error.may_pass() {
                return Err(error);
            }
            self.shared.update(|state| state.pause_claims(self.broker));
            send(deadline)
        })
    }

    /// Sends one statement, and returns whether it succeeded.
    fn settle(&mut self, batch: SettleBatch) -> bool {
        let (settlements, claims): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let Some(queue) = claims.first().map(|first| first.queue.clone()) else { return true };
        let settlements = Arc::new(settlements);
        let results = self.send(queue.store(), &settlements, &claims);
        let succeeded = results.is_ok();
        self.failures = if succeeded { 0 } else { self.failures.saturating_add(1) };
        if !results.as_ref().is_err_and(Error::may_pass) {
            self.shared.update(|state| state.resume_claims(self.broker, Instant::now()));
        }
        let mut gives_up = false;
        if let Err(error) = &results {
            self.shared.on_error(self.broker, error);
            if error.kind() == ErrorKind::Database && !self.shared.read(WorkerState::is_stopping) {
                self.refused.push(settlements.iter().cloned().zip(claims).collect(), Instant::now());
                return false;
            }
            // A worker that is stopping does not retry after an error. The leases run out instead.
            let retry_at = Instant::now() + ERROR_PAUSE.delay(self.failures - 1);
            gives_up = self.shared.wait_until(retry_at, WorkerState::is_stopping);
        }

        let (mut results, mut ended) = (results.unwrap_or_default().into_iter(), Vec::with_capacity(claims.len()));
        for (settlement, claim) in settlements.iter().zip(claims) {
            match results.next().or(gives_up.then_some(SettleResult::Unknown)) {
                None | Some(SettleResult::Locked) => self.retries.push((settlement.clone(), claim)),
                Some(result) => {
                    let ending =
                        report(&self.shared, &claim.queue, &claim.record.subject, settlement, claim.ran_for, result);
                    ended.push((claim, ending));
                }
            }
        }
        self.retry_at = Instant::now() + LOCKED_PAUSE.delay(self.retry_rounds);
        self.retry_rounds = if self.retries.is_empty() { 0 } else { self.retry_rounds.saturating_add(1) };
        self.shared.update(|state| state.settled(self.broker, &ended, Instant::now()));
        succeeded
    }
}

/// Reports what `result` means for a claim. `ran_for` is `None` if its handler never started.
pub(super) fn report(
    shared: &Shared,
    queue: &ServedQueue,
    subject: &Subject,
    settlement: &Settlement,
    ran_for: Option<Duration>,
    result: SettleResult,
) -> Ending {
    let ending = ending_of(settlement, result, ran_for.is_some());
    shared.report_ending(&queue.name, subject, ending, ran_for.unwrap_or_default(), error_of(settlement, ending));
    ending
}

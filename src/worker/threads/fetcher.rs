//! A fetcher claims tasks from one broker's queues, with one statement in flight at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::empty::Leftovers;
use super::shared::Shared;
use crate::claim::{Demand, stats_interval};
use crate::db::{Deadline, STALL};
use crate::error::{Error, ErrorKind, Result};
use crate::lease::{LAPSED, PollInfo};
use crate::random::noise;
use crate::wake::PollHint;
use crate::worker::event::{Ending, Event};
use crate::worker::policy::Scaler;
use crate::worker::runner::ServedQueue;
use crate::worker::state::{BrokerId, ClaimOrder, FetcherStep, QueueId, Waker};

/// A fetcher that has found no work for this long tells the scaler, which lets surplus fetchers end.
const EMPTY_WAIT: Duration = Duration::from_secs(2);

/// The longest that a report to the other workers may keep a fetcher from its next claim.
const REPORT_TIMEOUT: Duration = Duration::from_millis(200);

pub(crate) struct Fetcher {
    shared: Arc<Shared>,
    broker: BrokerId,
    waker: Waker,
    wakes: Receiver<()>,
    /// When the present wait for work began.
    waiting_since: Instant,
    /// The queue that was last found empty during that wait.
    saw_empty: Option<QueueId>,
    next_stats_at: Instant,
}

impl Fetcher {
    /// Starts fetchers until the broker has as many as its scaler wants.
    pub fn spawn_missing(shared: &Arc<Shared>, broker: BrokerId) -> Result<()> {
        while shared.update(|state| state.add_fetcher(broker)) {
            let (waker, wakes) = crossbeam_channel::bounded(1);
            let now = Instant::now();
            let fetcher = Self {
                shared: shared.clone(),
                broker,
                waker,
                wakes,
                waiting_since: now,
                saw_empty: None,
                next_stats_at: now,
            };
            shared
                .spare_fetchers
                .run("poller", move || fetcher.run())
                .inspect_err(|_| shared.update(|state| state.remove_fetcher(broker)))?;
        }
        Ok(())
    }

    fn run(mut self) {
        loop {
            match self.shared.update(|state| state.next_for_fetcher(self.broker, &self.waker, Instant::now(), noise()))
            {
                FetcherStep::Claim(order) => self.claim(&order),
                FetcherStep::Survey { queues, failures } => self.survey(queues, failures),
                FetcherStep::CheckObstacles(queues) => self.check_obstacles(&queues),
                FetcherStep::Sleep { until, handlers_busy } => self.sleep(until, handlers_busy),
                FetcherStep::Exit => return,
            }
        }
    }

    fn sleep(&mut self, until: Instant, handlers_busy: bool) {
        let empty_at = self.waiting_since + EMPTY_WAIT;
        let _ = self.wakes.recv_deadline(until.min(empty_at));
        if handlers_busy {
            self.restart_wait();
        } else if Instant::now() >= empty_at {
            self.restart_wait();
            self.rescale(Scaler::on_empty);
        }
    }

    fn claim(&mut self, order: &ClaimOrder) {
        let saw_empty = self.saw_empty == Some(order.id);
        let mut demand = Demand { skips_stats: self.shared.settings.on_event.is_none(), ..order.demand };
        if order.queue.options.prefetches_last_attempts {
            // The server hands out a last attempt only to a caller that says it can start it at once. A single
            // thread claims nothing ahead, since a task that was given back could start after a later one.
            let ahead = if self.shared.read(|state| state.thread_use().1) > 1 { demand.ahead } else { 0 };
            demand = Demand { now: demand.now + ahead, ahead: 0, ahead_bytes: 0, ..demand };
        }
        let fetched = match order.runner.claim(one_try(order.failures), demand, self.waiting_since, saw_empty) {
            Ok(fetched) => fetched,
            Err(error) => {
                self.shared.update(|state| state.claim_failed(order, &error, Instant::now(), noise()));
                return self.on_error(&error.context(format_args!("claiming from queue {:?}", order.queue.name)));
            }
        };
        for dead in &fetched.deaths {
            self.shared.emit_ending(&order.queue.name, dead, Ending::Dead, Duration::ZERO, Some(LAPSED));
        }
        let (info, count, hint) = (fetched.info, fetched.claims.len(), fetched.hint);
        if let Some(info) = info {
            self.shared.emit(Event::Claimed { queue: &order.queue.name, count, info });
        }
        let (reports, recovered) = self.shared.update(|state| {
            (state.claim_succeeded(order, fetched, Instant::now(), noise()), state.end_outage(self.broker))
        });
        log_recovery(recovered);
        if reports {
            // If this fails, the other workers poll for themselves.
            let deadline = Deadline { grace: REPORT_TIMEOUT, ..one_try(0) };
            drop(order.queue.store().report_empty(deadline, &order.queue.name, order.queue.keyed, hint));
        }
        match info {
            Some(info) => self.on_claimed(order, &info, count, hint),
            None if hint.polls_wanted() == 0 => self.saw_empty = Some(order.id),
            None => {}
        }
    }

    fn on_claimed(&mut self, order: &ClaimOrder, info: &PollInfo, count: usize, hint: PollHint) {
        let limited = matches!(hint, PollHint::Limited(_));
        // Claims bring statistics only if there is an event hook. The scaler needs them only to grow faster, so they
        // are worth a statement of their own only when the backlog is old.
        let wants_stats = !limited && !info.sync_match() && info.stats().is_none() && info.queue_time() > EMPTY_WAIT;
        let mut stats = None;
        // Each queue caches its own, so a fetcher that goes through many would otherwise send a second statement for every claim.
        let asked_at = Instant::now();
        if wants_stats && asked_at >= self.next_stats_at {
            stats = order.runner.recent_stats().ok();
            self.next_stats_at = Instant::now() + stats_interval(asked_at.elapsed());
        }
        self.rescale(|scaler, now| {
            stats.into_iter().for_each(|stats| scaler.on_stats(now, stats));
            if limited {
                // More fetchers cannot get past a limit, just as they cannot help busy handlers.
                scaler.on_handlers_busy(now);
            }
            scaler.on_fetch(now, info, count);
        });
        self.restart_wait();
    }

    fn survey(&mut self, queues: Vec<(QueueId, Arc<ServedQueue>)>, failures: u32) {
        let (ids, queues): (Vec<_>, Vec<_>) = queues.into_iter().unzip();
        let hints = survey(&queues, one_try(failures));
        self.shared.update(|state| state.survey_ended(&ids, hints.as_deref(), Instant::now(), noise()));
        match hints {
            Ok(_) => log_recovery(self.shared.update(|state| state.end_outage(self.broker))),
            Err(error) => self.on_error(&error.context(format_args!("polling {} queues", queues.len()))),
        }
    }

    fn check_obstacles(&self, queues: &[Arc<ServedQueue>]) {
        // The check is only advice, and the next claim reports any trouble with the server.
        if let Ok(leftovers) = Leftovers::of(queues, one_try(0)) {
            self.shared.report_obstacles(queues, &leftovers);
        }
    }

    fn on_error(&mut self, error: &Error) {
        let overloaded = matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::Timeout);
        self.rescale(if overloaded { Scaler::on_overload } else { Scaler::on_empty });
        self.shared.on_error(self.broker, error);
        self.restart_wait();
    }

    fn rescale(&self, report: impl FnOnce(&mut Scaler, Instant)) {
        if let Some(pollers) =
            self.shared.update(|state| state.rescale(self.broker, |scaler| report(scaler, Instant::now())))
        {
            self.shared.emit(Event::Scaled { pollers });
            Self::spawn_missing(&self.shared, self.broker)
                .unwrap_or_else(|error| self.shared.on_error(self.broker, &error));
        }
    }

    fn restart_wait(&mut self) {
        (self.waiting_since, self.saw_empty) = (Instant::now(), None);
    }
}

/// Asks which of one broker's queues have work.
fn survey(queues: &[Arc<ServedQueue>], deadline: Deadline<'_>) -> Result<Vec<PollHint>> {
    let keys = Vec::from_iter(queues.iter().map(|queue| (queue.name.clone(), queue.keyed)));
    queues.first().map_or(Ok(Vec::new()), |first| first.store().survey(deadline, &keys))
}

/// A statement is tried only once, so that the scaler hears of each failure. One that is slow rather than
/// stalled gets more time after each failure. A shutdown does not interrupt it, but gives back what it brings.
fn one_try(failures: u32) -> Deadline<'static> {
    Deadline { deadline: Instant::now(), grace: STALL.saturating_mul(1 << failures.min(4)), interrupt: None }
}

fn log_recovery(recovered: bool) {
    if recovered {
        log::info!("the worker has reached the database again");
    }
}

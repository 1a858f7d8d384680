//! An executor is one handler thread. It runs the handlers of all queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completer::report;
use super::shared::Shared;
use crate::error::Result;
use crate::settle::{SettleResult, Settlement};
use crate::thread::spawn;
use crate::worker::decision::{Decision, Request};
use crate::worker::handler::keep_values;
use crate::worker::runner::AnyClaim;
use crate::worker::state::{Assignment, ExecutorId, Outcome, WorkerState};

/// A refused login fails at once, so without a pause it would be tried in a tight loop.
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Executor {
    shared: Arc<Shared>,
    id: ExecutorId,
}

impl Executor {
    pub fn spawn(shared: &Arc<Shared>, id: ExecutorId) -> Result<()> {
        let executor = Self { shared: shared.clone(), id };
        spawn("handler", move || keep_values(|| executor.run())).map(drop)
    }

    fn run(self) {
        // The vectors are reused, and finishing one call and starting the next take the lock only once.
        let (mut claims, mut decisions, mut outcomes) = (Vec::<AnyClaim>::new(), Vec::new(), Vec::new());
        let mut finished: Option<Duration> = None;
        loop {
            let next = self.shared.update_or_wait_for_work(|state: &mut WorkerState| {
                let now = Instant::now();
                let replaced =
                    finished.take().is_some_and(|ran_for| !state.finish_call(self.id, &mut outcomes, ran_for, now));
                if replaced || state.is_stopping() {
                    Ok(None)
                } else {
                    state.start_call(self.id, &mut claims, now).map(|assignment| Some((assignment, now)))
                }
            });
            let Some((assignment, began)) = next else { return };
            assignment.runner.run(&mut claims, self.shared.settings.around.as_deref(), &mut decisions);
            let ran_for = began.elapsed();
            // Reading the clock is a large part of the cost of a fast task, so it is read again only after a statement.
            let sends = decisions.iter().any(|decision| !matches!(decision.request, Request::Shared(_)));
            outcomes.clear();
            outcomes.extend(decisions.drain(..).map(|decision| self.outcome(&assignment, decision, ran_for)));
            finished = Some(if sends { began.elapsed() } else { ran_for });
        }
    }

    /// A statement that enqueues follow-ups, or settles part of a batch, can wait on a dedup key or be refused. So it is
    /// sent from this thread, where it cannot hold up the completer's other acks.
    fn outcome(&self, assignment: &Assignment, decision: Decision, ran_for: Duration) -> Outcome {
        let Decision { subject, request } = decision;
        if let Request::Shared(settlement) = request {
            return Outcome::ToSettle(settlement);
        }
        let settlement = request.settlement();
        if !self.shared.update(|state| state.handler_returned(self.id)) {
            // The watchdog has failed this attempt, so the outcome will be ignored.
            return Outcome::ToSettle(settlement.clone());
        }
        match self.send(assignment, &request) {
            Ok(result) => {
                Outcome::Settled(report(&self.shared, &assignment.queue, &subject, settlement, Some(ran_for), result))
            }
            Err(error) => {
                let failure = assignment.queue.failure(subject.attempt, format!("enqueueing its follow-ups: {error}"));
                Outcome::ToSettle(Settlement::new(settlement.receipt, settlement.last, failure))
            }
        }
    }

    fn send(&self, assignment: &Assignment, request: &Request) -> Result<SettleResult> {
        loop {
            match request.send(assignment.queue.store()) {
                Err(error) if error.may_pass() || error.is_refused_login() => {
                    self.shared.on_error(assignment.broker, &error);
                    // The handler has returned, so its timeout must not end the renewal of the lease.
                    self.shared.read(|state| state.end_timeout(self.id));
                    if self.shared.wait_until(Instant::now() + RETRY_PAUSE, WorkerState::is_stopping) {
                        return Ok(SettleResult::Unknown);
                    }
                }
                result => return result,
            }
        }
    }
}

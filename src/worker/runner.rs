//! The only part of a worker that knows a queue's kind. The rest sees a [`ServedQueue`] and a [`Runner`].

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::decision::Decision;
use super::event::Obstacle;
use super::handler::{AnyHandler, AroundHook, BulkFailures, Failure, Form, HandlerCall, catch_panic};
use super::options::QueueOptions;
use crate::backoff::Backoff;
use crate::bounds::storable;
use crate::broker::{Context, Kind, Queue, Stats};
use crate::claim::{Demand, Fetch};
use crate::db::Deadline;
use crate::error::Result;
use crate::lease::{Claim, Lease, PollInfo, Subject};
use crate::settle::Action;
use crate::store::Store;
use crate::time::{CENTURY, after};
use crate::wake::PollHint;

/// What a worker's threads may know about one of its queues without taking the worker's lock.
pub(super) struct ServedQueue {
    pub context: Arc<Context>,
    pub name: Arc<str>,
    pub keyed: bool,
    pub options: QueueOptions,
    pub poll_backoff: Backoff,
    pub retry_backoff: Backoff,
    /// The most claims in one handler call. It is 1 unless the handler is a `BulkHandler`.
    pub bulk_size: usize,
    pub bulk_wait: Duration,
    /// The obstacles that have been reported, so that each is reported only once.
    pub obstacles: Mutex<Vec<Obstacle>>,
}

/// A `Claim` of either kind.
pub(super) type AnyClaim = Box<dyn Any + Send>;

/// What the worker needs to know of a claim, from its arrival until it is settled.
pub(super) struct ClaimRecord {
    /// Holding the lease keeps it renewed.
    pub lease: Arc<Lease>,
    pub subject: Subject,
    pub bytes: usize,
    pub poison_candidate: bool,
    pub claimed_at: Instant,
    /// When its first task expires, after which it must not start.
    expires_at: Option<Instant>,
}

impl ClaimRecord {
    pub fn may_start(&self, now: Instant) -> bool {
        !self.lease.is_lost() && self.expires_at.is_none_or(|at| now < at)
    }
}

/// The reply to one claim statement.
#[derive(Default)]
pub(super) struct Fetched {
    pub claims: Vec<(ClaimRecord, AnyClaim)>,
    /// The tasks that the claim found with their last lease run out.
    pub deaths: Vec<Subject>,
    pub hint: PollHint,
    /// The poll data of the first claim.
    pub info: Option<PollInfo>,
}

/// Claims from one queue, and runs its handler.
pub(super) trait Runner: Send + Sync {
    /// Sends one claim statement, for a fetcher that has been waiting for work since `waiting_since`.
    fn claim(&self, deadline: Deadline<'_>, demand: Demand, waiting_since: Instant, saw_empty: bool)
    -> Result<Fetched>;

    /// Calls the handler. It empties `claims`, and adds a decision for each of them in the same order.
    fn run(&self, claims: &mut Vec<AnyClaim>, around: Option<&AroundHook>, decisions: &mut Vec<Decision>);

    fn recent_stats(&self) -> Result<Stats>;

    /// An idle queue is never claimed from, but still needs its upkeep.
    fn register_consumer(&self);
}

struct TypedRunner<K: Kind, H> {
    queue: Queue<K>,
    handler: H,
}

/// A queue whose options have been checked, ready to be added to a worker.
pub(super) struct NewQueue {
    pub queue: ServedQueue,
    pub runner: Arc<dyn Runner>,
}

impl NewQueue {
    pub fn new<K: Kind>(queue: &Queue<K>, options: QueueOptions, handler: impl AnyHandler<K>) -> Result<Self> {
        let (bulk_size, bulk_wait) = match handler.form() {
            Form::Single(_) => (1, Duration::ZERO),
            Form::Bulk(bulk) => (bulk.size, bulk.max_wait),
        };
        let checked = queue.check_options().and(options.check());
        checked.and(handler.form().check()).map_err(queue.doing("starting a worker on"))?;
        let served = ServedQueue {
            context: queue.shared_context(),
            name: queue.name().into(),
            keyed: K::KEYED,
            options,
            poll_backoff: queue.options().poll_backoff,
            retry_backoff: queue.options().retry_backoff,
            bulk_size,
            bulk_wait,
            obstacles: Mutex::default(),
        };
        Ok(Self { queue: served, runner: Arc::new(TypedRunner { queue: queue.clone().with_renewal(true), handler }) })
    }
}

impl ServedQueue {
    pub fn store(&self) -> &Store {
        &self.context.store
    }

    /// The action that fails attempt number `attempt`, with the queue's backoff.
    pub fn failure(&self, attempt: u32, why: String) -> Action {
        Action::Fail { error: storable(why), retry_in: self.retry_backoff.delay(attempt.saturating_sub(1)) }
    }
}

impl<K: Kind, H: AnyHandler<K>> Runner for TypedRunner<K, H> {
    fn claim(
        &self,
        deadline: Deadline<'_>,
        demand: Demand,
        waiting_since: Instant,
        saw_empty: bool,
    ) -> Result<Fetched> {
        let mut fetch = Fetch::resume(&self.queue, waiting_since, saw_empty);
        let (claims, hint) = fetch.poll::<Box<Claim<K>>>(deadline, demand, after(waiting_since, CENTURY))?;
        let (info, claimed_at) = (claims.first().map(|claim| claim.poll_info()), Instant::now());
        let erase = |claim: Box<Claim<K>>| {
            let record = ClaimRecord {
                lease: claim.lease().clone(),
                subject: Subject::of(&claim, claim.lease().first),
                bytes: claim.bytes(),
                poison_candidate: claim.is_poison_candidate(),
                claimed_at,
                expires_at: claim
                    .all_messages()
                    .iter()
                    .filter_map(|message| message.details.as_ref()?.expires_at)
                    .min(),
            };
            (record, claim as AnyClaim)
        };
        Ok(Fetched { claims: claims.into_iter().map(erase).collect(), deaths: fetch.deaths, hint, info })
    }

    fn run(&self, claims: &mut Vec<AnyClaim>, around: Option<&AroundHook>, decisions: &mut Vec<Decision>) {
        // Every claim was boxed by `claim` above, so the downcast always succeeds.
        let claims = claims.drain(..).filter_map(|claim| claim.downcast::<Claim<K>>().ok());
        let form = self.handler.form();
        if let Form::Bulk(bulk) = form {
            let (claims, mut failures) = (Vec::from_iter(claims.map(|claim| *claim)), BulkFailures::default());
            let whole = self.call(&claims, around, || bulk.handle_all(&claims, &mut failures));
            decisions.extend(claims.iter().map(|claim| Decision::new(claim, failures.result_for(claim, &whole))));
        } else {
            for claim in claims {
                let result = self.call(std::slice::from_ref(&claim), around, || form.handle_one(&claim));
                decisions.push(Decision::new(&claim, result));
            }
        }
    }

    fn recent_stats(&self) -> Result<Stats> {
        self.queue.recent_stats()
    }

    fn register_consumer(&self) {
        self.queue.register_consumer();
    }
}

impl<K: Kind, H> TypedRunner<K, H> {
    fn call(
        &self,
        claims: &[Claim<K>],
        around: Option<&AroundHook>,
        mut handler: impl FnMut() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let Some(around) = around else { return catch_panic(handler) };
        let messages = Vec::from_iter(claims.iter().flat_map(Claim::all_messages));
        catch_panic(|| around(HandlerCall { queue: self.queue.name(), messages: &messages, handler: &mut handler }))
    }
}

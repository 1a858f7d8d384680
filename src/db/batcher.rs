//! Shared statements. Requests of one kind that are waiting for a connection go into its next
//! statement together, and a lone request never waits for company.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::connection::Connection;
use super::pool::{GROW_AFTER, Job, Pool, Urgency};
use super::retry::{CHECK_INTERVAL, Deadline, Retry};
use crate::error::{Error, ErrorKind, Result};

/// Requests share a statement up to this many bytes.
const SHARED_BYTES: usize = 4 << 20;

/// A statement older than this no longer holds back the next, which gets another connection. So a
/// fast server sees few large statements, and a slow link or a stall keeps nobody waiting long.
const OVERDUE: Duration = GROW_AFTER;

/// How long a crowded batcher lets the callers whom it has just answered come back.
const RETURN: Duration = Duration::from_micros(150);

/// A statement that can serve many requests at once.
pub(crate) trait Statement: Send + Sync + 'static {
    type Request: Send + Sync + 'static;
    type Reply: Send + 'static;

    /// Whether a caller's next request tends to follow its reply at once.
    const CALLERS_RETURN: bool = false;

    /// Returns one reply for each request.
    fn run(&self, connection: &mut Connection, requests: &[&Self::Request]) -> Result<Vec<Self::Reply>>;

    /// About how much of a statement a request fills.
    fn bytes(_request: &Self::Request) -> usize {
        0
    }

    /// Deals with a reply whose caller has given up.
    fn undo(&self, _connection: &mut Connection, _reply: Self::Reply) {}
}

pub(crate) struct Batcher<S: Statement> {
    statement: S,
    urgency: Urgency,
    pending: Mutex<Pending<S>>,
}

struct Pending<S: Statement> {
    waiting: VecDeque<Arc<Call<S>>>,
    /// Whether the batcher is in the pool's queue.
    queued: bool,
    /// When each statement in flight began, oldest first.
    in_flight: Vec<Instant>,
}

struct Call<S: Statement> {
    request: Arc<S::Request>,
    stage: Mutex<Stage<S::Reply>>,
    answered: Condvar,
}

enum Stage<T> {
    Waiting,
    Sent,
    Answered(Result<T>),
    GivenUp,
}

impl<S: Statement> Batcher<S> {
    pub fn new(statement: S, urgency: Urgency) -> Arc<Self> {
        let pending = Mutex::new(Pending { waiting: VecDeque::new(), queued: false, in_flight: Vec::new() });
        Arc::new(Self { statement, urgency, pending })
    }

    /// Sends a request, with retries.
    pub fn call(
        self: &Arc<Self>,
        pool: &Pool,
        limit: Deadline<'_>,
        repeat: Retry,
        request: S::Request,
    ) -> Result<S::Reply> {
        let request = Arc::new(request);
        limit.retry(repeat, |until, _| self.try_once(pool, limit, until, request.clone()))
    }

    /// Sends a request once, and waits for the reply until `until`.
    pub fn try_once(
        self: &Arc<Self>,
        pool: &Pool,
        limit: Deadline<'_>,
        until: Instant,
        request: Arc<S::Request>,
    ) -> Result<S::Reply> {
        let call = Arc::new(Call { request, stage: Mutex::new(Stage::Waiting), answered: Condvar::new() });
        self.pending.lock().waiting.push_back(call.clone());
        let mut check_after = GROW_AFTER;
        loop {
            if self.claim_turn() {
                pool.submit(self.clone(), self.urgency);
            }
            let mut stage = call.stage.lock();
            let unanswered = |stage: &mut Stage<S::Reply>| !matches!(stage, Stage::Answered(_));
            call.answered.wait_while_until(&mut stage, unanswered, until.min(Instant::now() + check_after));
            if unanswered(&mut stage) && Instant::now() < until && limit.check_interrupt().is_ok() {
                drop(stage);
                pool.replace_stalled();
                check_after = CHECK_INTERVAL.min(check_after * 2);
                continue;
            }

            let last = std::mem::replace(&mut *stage, Stage::GivenUp);
            drop(stage);
            if let Stage::Answered(reply) = last {
                return reply;
            }
            self.pending.lock().waiting.retain(|other| !Arc::ptr_eq(other, &call));
            limit.check_interrupt()?;
            return Err(match last {
                Stage::Sent => Error::new(ErrorKind::Timeout, "the server did not answer in time").in_doubt(),
                _ => Error::new(ErrorKind::Timeout, "no connection to the server was ready in time"),
            });
        }
    }

    /// Whether the caller should put the batcher in the pool's queue.
    fn claim_turn(&self) -> bool {
        let mut pending = self.pending.lock();
        let held_back = pending.in_flight.last().is_some_and(|began| began.elapsed() < OVERDUE);
        let turn = !pending.queued && !pending.waiting.is_empty() && !held_back;
        pending.queued |= turn;
        turn
    }

    fn take_calls(&self, now: Instant) -> Vec<Arc<Call<S>>> {
        let mut pending = self.pending.lock();
        pending.queued = false;
        pending.in_flight.push(now);
        let mut bytes = 0;
        let fitting = pending.waiting.iter().take_while(|call| {
            bytes += S::bytes(&call.request);
            bytes <= SHARED_BYTES
        });
        let count = fitting.count().max(1).min(pending.waiting.len());
        pending.waiting.drain(..count).filter(|call| call.mark_sent()).collect()
    }

    /// Returns how many callers there were when the reply came: these, and those who were waiting.
    fn execute(&self, connection: &mut Connection, calls: &[Arc<Call<S>>]) -> usize {
        let requests: Vec<_> = calls.iter().map(|call| &*call.request).collect();
        let replies = self.statement.run(connection, &requests);
        let callers = calls.len() + self.pending.lock().waiting.len();
        match replies {
            Ok(replies) => {
                let unwanted = calls.iter().zip(replies).filter_map(|(call, reply)| call.answer(Ok(reply)));
                unwanted.collect::<Vec<_>>().into_iter().for_each(|reply| self.statement.undo(connection, reply));
            }
            // One request may be to blame, and it must not fail the others.
            Err(error) if calls.len() > 1 && error.kind() == ErrorKind::Database && !error.is_in_doubt() => {
                calls.chunks(1).for_each(|call| _ = self.execute(connection, call));
            }
            Err(error) => calls.iter().for_each(|call| drop(call.answer(Err(error.clone())))),
        }
        callers
    }

    /// Threads that call in a loop are back within microseconds. Without this they split into two
    /// groups that take turns, and each statement serves only half of them.
    fn let_callers_return(&self, callers: usize) {
        let end = Instant::now() + RETURN;
        while S::CALLERS_RETURN && callers > 1 && self.pending.lock().waiting.len() < callers && Instant::now() < end {
            std::thread::yield_now();
        }
    }
}

impl<S: Statement> Job for Batcher<S> {
    fn run(&self, connection: Result<&mut Connection>) {
        let began = Instant::now();
        let calls = self.take_calls(began);
        match connection {
            _ if calls.is_empty() => {}
            Ok(connection) => {
                let callers = self.execute(connection, &calls);
                self.let_callers_return(callers);
            }
            Err(error) => calls.iter().for_each(|call| drop(call.answer(Err(error.clone())))),
        }
        self.pending.lock().in_flight.retain(|other| *other != began);
    }

    fn has_more(&self) -> bool {
        self.claim_turn()
    }
}

impl<S: Statement> Call<S> {
    fn mark_sent(&self) -> bool {
        let mut stage = self.stage.lock();
        let wanted = matches!(*stage, Stage::Waiting);
        if wanted {
            *stage = Stage::Sent;
        }
        wanted
    }

    /// Returns the reply if the caller has given up.
    fn answer(&self, reply: Result<S::Reply>) -> Option<S::Reply> {
        let mut stage = self.stage.lock();
        if matches!(*stage, Stage::GivenUp) {
            return reply.ok();
        }
        *stage = Stage::Answered(reply);
        drop(stage);
        self.answered.notify_one();
        None
    }
}

/// A statement that is a closure, and is never shared.
struct Single<F, T>(F, PhantomData<fn() -> T>);

impl<F, T> Statement for Single<F, T>
where
    F: Fn(&mut Connection) -> Result<T> + Send + Sync + 'static,
    T: Send + 'static,
{
    type Request = ();
    type Reply = T;

    fn run(&self, connection: &mut Connection, requests: &[&()]) -> Result<Vec<T>> {
        requests.iter().map(|()| (self.0)(connection)).collect()
    }
}

impl Pool {
    /// Runs a closure on a connection thread, with retries.
    pub fn call<T: Send + 'static>(
        &self,
        limit: Deadline<'_>,
        repeat: Retry,
        urgency: Urgency,
        body: impl Fn(&mut Connection) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        Batcher::new(Single(body, PhantomData), urgency).call(self, limit, repeat, ())
    }
}

//! Batches requests above the pool. Requests of one kind that are waiting for a connection are sent in
//! one statement. A lone request is sent at once. Only enqueues that have just shared a statement make the next
//! one wait, for at most `REFILL_WAIT`, so that their callers can join it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::reply::ReplySlot;
use super::threads::{GROW_AFTER, Job, Pool, Urgency};
use crate::db::connection::Connection;
use crate::db::retry::{Deadline, Retry};
use crate::error::{Error, ErrorKind, Result};

/// Requests share a statement up to this many bytes.
const SHARED_BYTES: usize = 4 << 20;

/// A statement older than this no longer holds back the next, which gets another connection. So a
/// fast server sees few large statements, and a slow link or a stall keeps nobody waiting long.
const OVERDUE: Duration = GROW_AFTER;

/// After answering several callers, a batcher waits this long for their next requests.
const REFILL_WAIT: Duration = Duration::from_micros(150);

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

    /// Reverses the effect of a request whose caller gave up before the reply came.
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
    reply: ReplySlot<S::Reply>,
}

impl<S: Statement> Batcher<S> {
    pub fn new(statement: S, urgency: Urgency) -> Arc<Self> {
        let pending = Mutex::new(Pending { waiting: VecDeque::new(), queued: false, in_flight: Vec::new() });
        Arc::new(Self { statement, urgency, pending })
    }

    /// Sends a request in a statement that other callers may share, with retries.
    pub fn call(
        self: &Arc<Self>,
        pool: &Pool,
        deadline: Deadline<'_>,
        retry: Retry,
        request: S::Request,
    ) -> Result<S::Reply> {
        let request = Arc::new(request);
        deadline.retry(retry, |until, _| self.try_once(pool, deadline, until, request.clone()))
    }

    /// Sends a request in a statement of its own, with retries. It neither waits for other requests nor delays them.
    pub fn call_alone(
        self: &Arc<Self>,
        pool: &Pool,
        deadline: Deadline<'_>,
        retry: Retry,
        request: S::Request,
    ) -> Result<S::Reply> {
        let (runner, undoer) = (self.clone(), self.clone());
        let run = move |connection: &mut Connection, _| {
            let reply = runner.statement.run(connection, &[&request])?.pop();
            reply.ok_or_else(|| Error::new(ErrorKind::Database, "the server returned no reply"))
        };
        pool.run_with_undo(deadline, retry, self.urgency, run, move |connection, reply| {
            undoer.statement.undo(connection, reply);
        })
    }

    /// Sends a request once, and waits for the reply until `until`.
    pub fn try_once(
        self: &Arc<Self>,
        pool: &Pool,
        deadline: Deadline<'_>,
        until: Instant,
        request: Arc<S::Request>,
    ) -> Result<S::Reply> {
        let call = Arc::new(Call { request, reply: ReplySlot::new() });
        self.pending.lock().waiting.push_back(call.clone());
        let submit = || {
            if self.mark_queued() {
                pool.submit(self.clone(), self.urgency);
            }
        };
        submit();
        let reply = call.reply.wait(deadline, until, || {
            pool.replace_stalled();
            submit();
        });
        reply.inspect_err(|_| self.pending.lock().waiting.retain(|other| !Arc::ptr_eq(other, &call)))
    }

    /// Marks the batcher as queued if it needs a connection now. If this returns `true`, the caller must
    /// put it in the pool's queue.
    fn mark_queued(&self) -> bool {
        let mut pending = self.pending.lock();
        let held_back = pending.in_flight.last().is_some_and(|began| began.elapsed() < OVERDUE);
        let needs_connection = !pending.queued && !pending.waiting.is_empty() && !held_back;
        pending.queued |= needs_connection;
        needs_connection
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
        pending.waiting.drain(..count).filter(|call| call.reply.mark_sent()).collect()
    }

    /// Runs one statement for `calls`. Returns their number plus the number of calls that were waiting when it ended.
    fn execute(&self, connection: &mut Connection, calls: &[Arc<Call<S>>]) -> usize {
        let requests: Vec<_> = calls.iter().map(|call| &*call.request).collect();
        let replies = self.statement.run(connection, &requests);
        let callers = calls.len() + self.pending.lock().waiting.len();
        match replies {
            Ok(replies) => {
                let unwanted = calls.iter().zip(replies).filter_map(|(call, reply)| call.reply.answer(Ok(reply)));
                unwanted.collect::<Vec<_>>().into_iter().for_each(|reply| self.statement.undo(connection, reply));
            }
            // A single bad request may have caused the error, so each is sent again by itself.
            Err(error) if calls.len() > 1 && error.kind() == ErrorKind::Database && !error.is_in_doubt() => {
                calls.chunks(1).for_each(|call| _ = self.execute(connection, call));
            }
            Err(error) => calls.iter().for_each(|call| drop(call.reply.answer(Err(error.clone())))),
        }
        callers
    }

    /// Threads that call in a loop send their next request within microseconds. Without this wait they split into two
    /// groups that take turns, and each statement serves only half of them.
    fn wait_for_refill(&self, callers: usize) {
        let end = Instant::now() + REFILL_WAIT;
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
                self.wait_for_refill(callers);
            }
            Err(error) => calls.iter().for_each(|call| drop(call.reply.answer(Err(error.clone())))),
        }
        self.pending.lock().in_flight.retain(|other| *other != began);
    }

    fn has_more(&self) -> bool {
        self.mark_queued()
    }
}

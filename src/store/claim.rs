//! One poll at a queue, shared by the callers who are waiting for it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use postgres::types::{FromSql, Type};

use super::inspect::stats_from;
use super::scan_cursor::{Position, ScanCursor, ScanResult};
use super::settle::Settler;
use super::settlement::{Receipt, Settlement};
use super::{Schema, Store};
use crate::db::{Batcher, Connection, Deadline, Retry, Statement, Urgency, column};
use crate::error::Result;
use crate::info::Stats;
use crate::random::random_bits;
use crate::task::{Message, Payload, TaskId};
use crate::time::{from_seconds, to_seconds};
use crate::wake::PollHint;

/// What all claims of one handle have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ClaimOptions {
    pub lease: Duration,
    pub batch_count: usize,
    pub batch_bytes: usize,
}

/// What to do about tasks that may have killed their holders.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum PoisonPolicy {
    #[default]
    Any,
    One,
    None,
}

/// How much a caller wants. Nothing at all only asks whether there is work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Demand {
    /// Claims that it can start at once.
    pub now: usize,
    /// Further claims that it will start soon, up to `ahead_bytes` in all.
    pub ahead: usize,
    pub ahead_bytes: usize,
    pub poison_policy: PoisonPolicy,
}

pub(crate) struct ClaimRequest {
    pub demand: Demand,
    /// When the caller stops waiting. An empty poll before then may put off its rescan.
    pub deadline: Instant,
}

/// A task, or a batch.
pub(crate) struct Claimed {
    pub receipt: Receipt,
    pub key: Option<String>,
    pub first: TaskId,
    pub last: TaskId,
    /// One for a task.
    pub messages: Vec<Message>,
    pub ready_for: Duration,
    pub poison_candidate: bool,
}

pub(crate) struct ClaimResult {
    pub claims: Vec<Claimed>,
    pub hint: PollHint,
    pub stats: Option<Stats>,
    /// When the statement was sent. The leases last at least from then.
    pub sent: Instant,
}

#[derive(Clone)]
struct ClaimStatement {
    schema: Schema,
    queue: Arc<str>,
    keyed: bool,
    terms: ClaimOptions,
    scan: Arc<Mutex<ScanCursor>>,
}

/// Claims from one queue on one set of terms.
pub(crate) struct Claimer {
    batcher: Arc<Batcher<ClaimStatement>>,
}

impl Claimer {
    pub fn new(schema: Schema, queue: Arc<str>, keyed: bool, terms: ClaimOptions) -> Self {
        let statement =
            ClaimStatement { schema, queue, keyed, terms, scan: Arc::new(Mutex::new(ScanCursor::new(Instant::now()))) };
        Self { batcher: Batcher::new(statement, Urgency::Normal) }
    }

    /// Requests for a single claim share statements. Any other goes apart, so that a worker has as
    /// many claims in flight as it has pollers.
    pub fn claim(&self, store: &Store, limit: Deadline<'_>, request: ClaimRequest) -> Result<ClaimResult> {
        let result = match request.demand == (Demand { now: 1, ..Demand::default() }) {
            true => self.batcher.call(&store.pool, limit, Retry::Harmless, request),
            false => self.batcher.call_alone(&store.pool, limit, Retry::Harmless, request),
        }?;
        Ok(if result.claims.is_empty() { result } else { store.wrote(result) })
    }
}

impl Statement for ClaimStatement {
    type Request = ClaimRequest;
    type Reply = ClaimResult;

    fn run(&self, connection: &mut Connection, requests: &[&ClaimRequest]) -> Result<Vec<ClaimResult>> {
        let Some(first) = requests.first() else { return Ok(Vec::new()) };
        let demand = Demand { now: requests.iter().map(|request| request.demand.now).sum(), ..first.demand };
        let deadline = requests.iter().map(|request| request.deadline).fold(first.deadline, Instant::min);
        let ClaimResult { claims, hint, stats, sent } = self.poll(connection, demand, deadline)?;

        let mut claims = claims.into_iter();
        let split_replies = |request: &&ClaimRequest| {
            let claims: Vec<_> = claims.by_ref().take(request.demand.now + request.demand.ahead).collect();
            ClaimResult { claims, hint, stats, sent }
        };
        Ok(requests.iter().map(split_replies).collect())
    }

    /// If this fails too, the leases run out.
    fn undo(&self, connection: &mut Connection, result: ClaimResult) {
        let unspent =
            Vec::from_iter(result.claims.iter().map(|claim| Settlement::give_back(claim.receipt, claim.last)));
        if !unspent.is_empty() {
            drop(Settler(self.schema.clone()).run(connection, &[&unspent]));
        }
    }
}

impl ClaimStatement {
    fn poll(&self, connection: &mut Connection, demand: Demand, deadline: Instant) -> Result<ClaimResult> {
        let sent = Instant::now();
        let plan = self.scan.lock().plan(sent);
        // Random, so that a claim which a crash undid cannot be mistaken for a later one.
        let token = random_bits().cast_signed();
        let int = |n: usize| i32::try_from(n).unwrap_or(i32::MAX);
        let poison_policy = match demand.poison_policy {
            PoisonPolicy::Any => None,
            PoisonPolicy::One => Some(true),
            PoisonPolicy::None => Some(false),
        };
        let row = self.schema.query_one(
            connection,
            "SELECT * FROM pgwake.claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)",
            &[
                (&&*self.queue, Type::TEXT),
                (&self.keyed, Type::BOOL),
                (&int(demand.now), Type::INT4),
                (&int(demand.ahead), Type::INT4),
                (&i64::from(int(demand.ahead_bytes)), Type::INT8),
                (&poison_policy, Type::BOOL),
                (&token, Type::INT8),
                (&to_seconds(self.terms.lease), Type::FLOAT8),
                (&int(self.terms.batch_count), Type::INT4),
                (&i64::from(int(self.terms.batch_bytes)), Type::INT8),
                (&plan.stats, Type::BOOL),
                (&plan.tidy, Type::BOOL),
                (&plan.resume.map(|position| position.priority), Type::INT2),
                (&plan.resume.map(|position| position.due_at), Type::TIMESTAMPTZ),
                (&plan.resume.map(|position| position.id), Type::INT8),
            ],
        )?;

        let claims = claims_from(&row, token)?;
        let position = match claims.is_empty() {
            true => None,
            false => Some(Position {
                priority: column(&row, 0)?,
                due_at: column::<SystemTime>(&row, 1)?,
                id: column(&row, 2)?,
            }),
        };
        let ready = usize::try_from(column::<i32>(&row, 10)?).unwrap_or(0);
        let hint = PollHint::new(ready, column(&row, 12)?, column::<Option<f64>>(&row, 11)?.map(from_seconds));
        let stats = column::<Option<Vec<f64>>>(&row, 14)?.map(stats_from);
        let seen = ScanResult { position, hint, untidy: column(&row, 13)?, seek: from_seconds(column(&row, 15)?) };
        let hint = self.scan.lock().record(Instant::now(), deadline, plan, seen);
        Ok(ClaimResult { claims, hint, stats, sent })
    }
}

/// The arrays have an element for each task or message. A batch's messages are neighbours.
fn claims_from(row: &postgres::Row, token: i64) -> Result<Vec<Claimed>> {
    fn array<'a, T: FromSql<'a>>(row: &'a postgres::Row, index: usize) -> Result<std::vec::IntoIter<T>> {
        Ok(column::<Option<Vec<T>>>(row, index)?.unwrap_or_default().into_iter())
    }
    let rows = array::<i64>(row, 3)?.zip(array::<i32>(row, 4)?).zip(array::<f64>(row, 5)?).zip(array(row, 6)?);
    let (mut holders, mut keys) = (array::<i64>(row, 7)?, array::<&str>(row, 8)?);
    let poison_candidate: Option<i64> = column(row, 9)?;

    let mut claims: Vec<Claimed> = Vec::with_capacity(rows.len());
    for (((id, attempt), ready_for), payload) in rows {
        let (holder, key) = (holders.next().unwrap_or(id), keys.next());
        let message = Message { id: id.into(), attempt: attempt.unsigned_abs(), payload: Payload(payload) };
        match claims.last_mut() {
            Some(batch) if batch.receipt.id == holder => {
                batch.last = message.id;
                batch.messages.push(message);
            }
            _ => claims.push(Claimed {
                receipt: Receipt { id: holder, token },
                key: key.map(String::from),
                first: message.id,
                last: message.id,
                messages: vec![message],
                ready_for: from_seconds(ready_for),
                poison_candidate: poison_candidate == Some(holder),
            }),
        }
    }
    Ok(claims)
}

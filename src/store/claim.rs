//! One look at a queue, shared by the callers who are waiting for it.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use postgres::types::{FromSql, Type};

use super::inspect::stats_from;
use super::scan::{Place, Scan, Seen};
use super::settle::{Receipt, Settlement, Settler};
use super::{Schema, Store};
use crate::backoff::random_bits;
use crate::db::{Connection, Lane, Limit, Repeat, Statement, Urgency, column};
use crate::error::Result;
use crate::info::Stats;
use crate::limits::{from_seconds, to_seconds};
use crate::task::{Message, Payload, TaskId};
use crate::wake::Outlook;

/// What all claims of one handle have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Terms {
    pub lease: Duration,
    pub batch_count: usize,
    pub batch_bytes: usize,
}

/// What to do about tasks that may have killed their holders.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Suspects {
    #[default]
    Any,
    One,
    None,
}

/// How much a caller wants. Nothing at all only asks whether there is work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Wish {
    /// Claims that it can start at once.
    pub now: usize,
    /// Further claims that it will start soon, up to `ahead_bytes` in all.
    pub ahead: usize,
    pub ahead_bytes: usize,
    pub suspects: Suspects,
}

pub(crate) struct ClaimRequest {
    pub wish: Wish,
    /// When the caller stops waiting. An empty look before then may put off its rescan.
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
    pub suspect: bool,
}

pub(crate) struct Haul {
    pub claims: Vec<Claimed>,
    pub outlook: Outlook,
    pub stats: Option<Stats>,
    /// When the statement was sent. The leases last at least from then.
    pub sent: Instant,
}

#[derive(Clone)]
struct Look {
    schema: Schema,
    queue: Arc<str>,
    keyed: bool,
    terms: Terms,
    scan: Arc<Mutex<Scan>>,
}

/// Claims from one queue on one set of terms.
pub(crate) struct Claimer {
    look: Look,
    lane: Arc<Lane<Look>>,
}

impl Claimer {
    pub fn new(schema: Schema, queue: Arc<str>, keyed: bool, terms: Terms) -> Self {
        let look = Look { schema, queue, keyed, terms, scan: Arc::new(Mutex::new(Scan::new(Instant::now()))) };
        Self { lane: Lane::new(look.clone(), Urgency::Normal), look }
    }

    /// Requests for a single claim share statements. Any other goes apart, so that a worker has as
    /// many claims in flight as it has pollers.
    pub fn claim(&self, store: &Store, limit: Limit<'_>, request: ClaimRequest) -> Result<Haul> {
        let lane = match request.wish == (Wish { now: 1, ..Wish::default() }) {
            true => &self.lane,
            false => &Lane::new(self.look.clone(), Urgency::Normal),
        };
        let haul = lane.call(&store.pool, limit, Repeat::Freely, request)?;
        Ok(if haul.claims.is_empty() { haul } else { store.wrote(haul) })
    }
}

impl Statement for Look {
    type Request = ClaimRequest;
    type Reply = Haul;

    fn run(&self, connection: &mut Connection, requests: &[&ClaimRequest]) -> Result<Vec<Haul>> {
        let Some(first) = requests.first() else { return Ok(Vec::new()) };
        let wish = Wish { now: requests.iter().map(|request| request.wish.now).sum(), ..first.wish };
        let deadline = requests.iter().map(|request| request.deadline).fold(first.deadline, Instant::min);
        let Haul { claims, outlook, stats, sent } = self.look(connection, wish, deadline)?;

        let mut claims = claims.into_iter();
        let deal = |request: &&ClaimRequest| {
            let claims: Vec<_> = claims.by_ref().take(request.wish.now + request.wish.ahead).collect();
            Haul { claims, outlook, stats, sent }
        };
        Ok(requests.iter().map(deal).collect())
    }

    /// If this fails too, the leases run out.
    fn undo(&self, connection: &mut Connection, haul: Haul) {
        let unspent = Vec::from_iter(haul.claims.iter().map(|claim| Settlement::give_back(claim.receipt, claim.last)));
        if !unspent.is_empty() {
            drop(Settler(self.schema.clone()).run(connection, &[&unspent]));
        }
    }
}

impl Look {
    fn look(&self, connection: &mut Connection, wish: Wish, deadline: Instant) -> Result<Haul> {
        let sent = Instant::now();
        let plan = self.scan.lock().plan(sent);
        // Random, so that a claim which a crash undid cannot be mistaken for a later one.
        let token = random_bits().cast_signed();
        let int = |n: usize| i32::try_from(n).unwrap_or(i32::MAX);
        let suspects = match wish.suspects {
            Suspects::Any => None,
            Suspects::One => Some(true),
            Suspects::None => Some(false),
        };
        let row = self.schema.query_one(
            connection,
            "SELECT * FROM pgwake.claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)",
            &[
                (&&*self.queue, Type::TEXT),
                (&self.keyed, Type::BOOL),
                (&int(wish.now), Type::INT4),
                (&int(wish.ahead), Type::INT4),
                (&i64::from(int(wish.ahead_bytes)), Type::INT8),
                (&suspects, Type::BOOL),
                (&token, Type::INT8),
                (&to_seconds(self.terms.lease), Type::FLOAT8),
                (&int(self.terms.batch_count), Type::INT4),
                (&i64::from(int(self.terms.batch_bytes)), Type::INT8),
                (&plan.stats, Type::BOOL),
                (&plan.tidy, Type::BOOL),
                (&plan.resume.map(|place| place.priority), Type::INT2),
                (&plan.resume.map(|place| place.due_at), Type::TIMESTAMPTZ),
                (&plan.resume.map(|place| place.id), Type::INT8),
            ],
        )?;

        let claims = claims_from(&row, token)?;
        let place = match claims.is_empty() {
            true => None,
            false => {
                Some(Place { priority: column(&row, 0)?, due_at: column::<SystemTime>(&row, 1)?, id: column(&row, 2)? })
            }
        };
        let outlook = Outlook {
            more: usize::try_from(column::<i32>(&row, 10)?).unwrap_or(0),
            next_in: column::<Option<f64>>(&row, 11)?.map(from_seconds),
            unsure: column(&row, 12)?,
        };
        let stats = column::<Option<Vec<f64>>>(&row, 14)?.map(stats_from);
        let seen = Seen { place, outlook, untidy: column(&row, 13)?, seek: from_seconds(column(&row, 15)?) };
        let outlook = self.scan.lock().record(Instant::now(), deadline, plan, seen);
        Ok(Haul { claims, outlook, stats, sent })
    }
}

/// The arrays have an element for each task or message. A batch's messages are neighbours.
fn claims_from(row: &postgres::Row, token: i64) -> Result<Vec<Claimed>> {
    fn array<'a, T: FromSql<'a>>(row: &'a postgres::Row, index: usize) -> Result<std::vec::IntoIter<T>> {
        Ok(column::<Option<Vec<T>>>(row, index)?.unwrap_or_default().into_iter())
    }
    let rows = array::<i64>(row, 3)?.zip(array::<i32>(row, 4)?).zip(array::<f64>(row, 5)?).zip(array(row, 6)?);
    let (mut holders, mut keys) = (array::<i64>(row, 7)?, array::<&str>(row, 8)?);
    let suspect: Option<i64> = column(row, 9)?;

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
                suspect: suspect == Some(holder),
            }),
        }
    }
    Ok(claims)
}

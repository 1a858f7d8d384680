//! Ending and extending claims.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use postgres::types::Type;
use postgres::{GenericClient, Row};

use super::enqueue::{ENQUEUE_ALL, Locks, with_params};
use super::{Schema, Store, sparse, split_replies};
use crate::db::{Connection, Deadline, Param, Retry, Statement, Urgency, column};
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Envelope, State, TaskId};
use crate::time::to_seconds;

/// Names one claim, for the SQL function `ack(id, token)`.
///
/// With it, a claim can be acked in the transaction of any driver, such as Diesel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub(crate) id: i64,
    pub(crate) token: i64,
}

impl Receipt {
    /// The first argument. For a task it is the task's id; for a batch it names the key's lease.
    pub fn id(&self) -> i64 {
        self.id
    }

    /// The second argument. It changes each time the task or key is claimed.
    pub fn token(&self) -> i64 {
        self.token
    }
}

#[derive(Clone)]
pub(crate) enum Action {
    Ack {
        result: Option<Vec<u8>>,
    },
    Fail {
        error: String,
        retry_in: Duration,
    },
    /// Fails for good.
    DeadLetter {
        error: String,
    },
    Release {
        delay: Duration,
    },
}

#[derive(Clone)]
pub(crate) struct Settlement {
    pub receipt: Receipt,
    /// The task, or the batch's last message: another holder may have finished only the earlier ones.
    pub last: TaskId,
    pub action: Action,
    /// Whether the holder may already have settled it, so that finding it gone is no loss.
    pub in_doubt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SettleResult {
    Done,
    Retry,
    Dead,
    Lost,
    /// Another transaction has the row, and nothing was done.
    Locked,
    /// The server could not be asked.
    Unknown,
}

impl SettleResult {
    pub(super) fn parse(text: &str) -> Self {
        match text {
            "done" => Self::Done,
            "retry" => Self::Retry,
            "dead" => Self::Dead,
            "locked" => Self::Locked,
            _ => Self::Lost,
        }
    }

    /// Makes a lock the transient error that it is.
    pub fn unlocked(self) -> Result<Self> {
        match self {
            Self::Locked => Err(Error::new(ErrorKind::Conflict, "an open transaction has the task locked")),
            verdict => Ok(verdict),
        }
    }
}

impl Settlement {
    /// Gives a claim back unspent.
    pub fn give_back(receipt: Receipt, last: TaskId) -> Self {
        Self { receipt, last, action: Action::Release { delay: Duration::ZERO }, in_doubt: false }
    }

    fn verb(&self) -> Option<&'static str> {
        match self.action {
            Action::Ack { .. } => None,
            Action::Fail { .. } => Some("fail"),
            Action::DeadLetter { .. } => Some("bury"),
            Action::Release { .. } => Some("release"),
        }
    }

    fn delay(&self) -> Option<f64> {
        match self.action {
            Action::Fail { retry_in: delay, .. } | Action::Release { delay } => Some(to_seconds(delay)),
            _ => None,
        }
    }

    pub fn error(&self) -> Option<&str> {
        match &self.action {
            Action::Fail { error, .. } | Action::DeadLetter { error } => Some(error),
            _ => None,
        }
    }

    fn result(&self) -> Option<&[u8]> {
        match &self.action {
            Action::Ack { result } => result.as_deref(),
            _ => None,
        }
    }

    /// What an earlier try did, judged by the task's state now that the claim is gone.
    fn verdict_from(&self, state: Option<State>) -> SettleResult {
        match (&self.action, state) {
            (Action::Ack { .. }, None | Some(State::Done)) => SettleResult::Done,
            (Action::Ack { .. }, _) | (_, Some(State::Cancelled)) => SettleResult::Lost,
            (Action::Fail { .. } | Action::DeadLetter { .. }, Some(State::Dead)) => SettleResult::Dead,
            _ => SettleResult::Retry,
        }
    }
}

pub(super) struct Settler(pub Schema);

impl Settler {
    fn send<'a>(
        &self,
        connection: &mut Connection,
        all: &[&'a Settlement],
        escape: fn(&'a str) -> Cow<'a, str>,
    ) -> Result<Row> {
        self.0.query_one(
            connection,
            "SELECT pgwake.settle($1, $2, $3, $4, $5, $6)",
            &[
                (&all.iter().map(|settlement| settlement.receipt.id).collect::<Vec<_>>(), Type::INT8_ARRAY),
                (&all.iter().map(|settlement| settlement.receipt.token).collect::<Vec<_>>(), Type::INT8_ARRAY),
                (&sparse(all, Settlement::verb), Type::TEXT_ARRAY),
                (&sparse(all, Settlement::delay), Type::FLOAT8_ARRAY),
                (&sparse(all, |settlement| settlement.error().map(escape)), Type::TEXT_ARRAY),
                (&sparse(all, Settlement::result), Type::BYTEA_ARRAY),
            ],
        )
    }
}

impl Statement for Settler {
    type Request = Vec<Settlement>;
    type Reply = Vec<SettleResult>;

    fn run(&self, connection: &mut Connection, requests: &[&Vec<Settlement>]) -> Result<Vec<Vec<SettleResult>>> {
        let all: Vec<_> = requests.iter().copied().flatten().collect();
        let row = match self.send(connection, &all, Cow::Borrowed) {
            // The database's encoding lacks a character of some failure's text.
            Err(error) if error.sqlstate() == Some("22P05") => {
                self.send(connection, &all, |text| text.escape_default().collect())
            }
            row => row,
        }?;
        Ok(match column::<Option<Vec<&str>>>(&row, 0)? {
            Some(verdicts) => split_replies(requests, verdicts.into_iter().map(SettleResult::parse)),
            None => split_replies(requests, std::iter::repeat(SettleResult::Done)),
        })
    }

    fn bytes(request: &Vec<Settlement>) -> usize {
        request.iter().map(Settlement::bytes).sum()
    }
}

impl Settlement {
    /// About how much of a statement it fills.
    pub fn bytes(&self) -> usize {
        64 + self.result().map_or(0, <[u8]>::len) + self.error().map_or(0, str::len)
    }
}

impl Store {
    /// Settles many claims in a shared statement. Some verdicts may be `Locked`.
    pub fn settle_all(&self, limit: Deadline<'_>, settlements: &Arc<Vec<Settlement>>) -> Result<Vec<SettleResult>> {
        limit.retry(Retry::Idempotent, |until, in_doubt| self.try_settle(limit, until, in_doubt, settlements))
    }

    pub fn settle(&self, settlement: Settlement) -> Result<SettleResult> {
        let (limit, settlements) = (self.default_deadline(), Arc::new(vec![settlement]));
        limit.retry(Retry::Idempotent, |until, in_doubt| {
            self.try_settle(limit, until, in_doubt, &settlements)?.pop().unwrap_or(SettleResult::Lost).unlocked()
        })
    }

    fn try_settle(
        &self,
        limit: Deadline<'_>,
        until: std::time::Instant,
        in_doubt: bool,
        settlements: &Arc<Vec<Settlement>>,
    ) -> Result<Vec<SettleResult>> {
        let mut verdicts = self.wrote(self.settlements.try_once(&self.pool, limit, until, settlements.clone()))?;
        let doubtful = verdicts.iter_mut().zip(settlements.iter());
        let doubtful: Vec<_> = doubtful
            .filter(|(verdict, settlement)| **verdict == SettleResult::Lost && (in_doubt || settlement.in_doubt))
            .collect();
        if !doubtful.is_empty() {
            let (schema, ids) = (self.schema.clone(), Vec::from_iter(doubtful.iter().map(|(_, s)| s.last)));
            // The others are settled by now, so a failure here puts them in doubt.
            let states = self
                .pool
                .call(limit, Retry::Harmless, Urgency::Normal, move |connection| schema.states(connection, &ids));
            let states = states.map_err(Error::in_doubt)?;
            for (verdict, settlement) in doubtful {
                *verdict = settlement.verdict_from(states.get(&settlement.last).copied());
            }
        }
        Ok(verdicts)
    }

    /// Acks, and enqueues the follow-ups, in one statement. Trying again is safe: they are added only
    /// by the try that ends the claim.
    pub fn hand_off(&self, ack: Settlement, follow_ups: Vec<Envelope>) -> Result<SettleResult> {
        let (schema, follow_ups) = (self.schema.clone(), self.check_batch(follow_ups)?);
        let sent_before = AtomicBool::new(ack.in_doubt);
        self.wrote(self.pool.call(self.default_deadline(), Retry::Idempotent, Urgency::Normal, move |connection| {
            let in_doubt = sent_before.swap(true, Relaxed);
            let sql = format!(
                "SELECT verdict, CASE WHEN verdict = 'done' THEN {ENQUEUE_ALL} END \
                 FROM pgwake.settle_one($13, $14, 'ack', NULL, NULL, $15, false) verdict"
            );
            let reply =
                with_ack_params(&ack, &follow_ups, Locks::Refuse, |params| schema.query_one(connection, &sql, params));
            let verdict =
                reply.and_then(|row| SettleResult::parse(column(&row, 0)?).unlocked()).inspect_err(|error| {
                    sent_before.store(in_doubt || error.is_in_doubt(), Relaxed);
                })?;
            match verdict {
                SettleResult::Lost if in_doubt => {
                    Ok(ack.verdict_from(schema.states(connection, &[ack.last])?.remove(&ack.last)))
                }
                verdict => Ok(verdict),
            }
        }))
    }

    /// The same in the caller's transaction, which a lost claim aborts.
    pub fn ack_in(&self, client: &mut impl GenericClient, ack: &Settlement, follow_ups: Vec<Envelope>) -> Result<()> {
        let follow_ups = self.check_batch(follow_ups)?;
        let sql = format!(
            "SELECT CASE WHEN pg_catalog.cardinality($1) > 0 THEN {ENQUEUE_ALL} END FROM pgwake.ack($13, $14, $15)"
        );
        self.wrote(with_ack_params(ack, &follow_ups, Locks::Wait, |params| self.schema.query_in(client, &sql, params)))
            .map(drop)
    }

    /// Extends leases to at least their durations from now. `None` only checks that a lease is held,
    /// and its verdict is then `Locked`.
    pub fn renew(&self, limit: Deadline<'_>, leases: &[(Receipt, Option<Duration>)]) -> Result<Vec<SettleResult>> {
        let schema = self.schema.clone();
        let ids = Vec::from_iter(leases.iter().map(|(receipt, _)| receipt.id));
        let tokens = Vec::from_iter(leases.iter().map(|(receipt, _)| receipt.token));
        let spans = Vec::from_iter(leases.iter().map(|(_, span)| span.map(to_seconds)));
        self.pool.call(limit, Retry::Harmless, Urgency::Urgent, move |connection| {
            let params: [Param<'_>; 3] =
                [(&ids, Type::INT8_ARRAY), (&tokens, Type::INT8_ARRAY), (&spans, Type::FLOAT8_ARRAY)];
            let row = schema.query_one(connection, "SELECT pgwake.renew($1, $2, $3)", &params)?;
            Ok(column::<Vec<&str>>(&row, 0)?.into_iter().map(SettleResult::parse).collect())
        })
    }
}

fn with_ack_params<T>(
    ack: &Settlement,
    follow_ups: &[Envelope],
    locks: Locks,
    run: impl FnOnce(&[Param<'_>]) -> T,
) -> T {
    let extra: [Param<'_>; 3] =
        [(&ack.receipt.id, Type::INT8), (&ack.receipt.token, Type::INT8), (&ack.result(), Type::BYTEA)];
    with_params(&Vec::from_iter(follow_ups), locks, &extra, run)
}

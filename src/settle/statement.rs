//! The statements that end claims.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use postgres::Row;
use postgres::types::Type;

use super::settlement::{Action, SettleResult, Settlement};
use crate::db::{Batcher, Connection, Deadline, Executor, Params, Retry, Statement, Urgency, column};
use crate::enqueue::{Locks, enqueue_call};
use crate::error::{Error, ErrorKind, Result};
use crate::store::{Schema, Store, sparse, split_replies};
use crate::task::{Envelope, State, TaskId};

/// The shared statement that settles many claims.
pub(crate) struct Settler(pub Schema);

impl Settler {
    fn send<'a>(
        &self,
        connection: &mut Connection,
        all: &[&'a Settlement],
        escape: fn(&'a str) -> Cow<'a, str>,
    ) -> Result<Row> {
        self.0.query_one(
            connection,
            "SELECT * FROM pgwake.settle_many($1, $2, $3, $4, $5, $6, $7)",
            &[
                (&all.iter().map(|settlement| settlement.receipt.id).collect::<Vec<_>>(), Type::INT8_ARRAY),
                (&all.iter().map(|settlement| settlement.receipt.token).collect::<Vec<_>>(), Type::INT8_ARRAY),
                (&sparse(all, Settlement::verb), Type::TEXT_ARRAY),
                (&sparse(all, Settlement::delay), Type::FLOAT8_ARRAY),
                (&sparse(all, |settlement| settlement.error().map(escape)), Type::TEXT_ARRAY),
                (&sparse(all, Settlement::result), Type::BYTEA_ARRAY),
                (&sparse(all, Settlement::place_to_delete), Type::TID_ARRAY),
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
        let Some(outcomes) = column::<Option<Vec<&str>>>(&row, "outcomes")? else {
            return Ok(split_replies(requests, std::iter::repeat(SettleResult::Done)));
        };
        let rest = column::<Option<Vec<i64>>>(&row, "rest")?.unwrap_or_else(|| (1..).take(all.len()).collect());
        let mut rest = rest.into_iter().zip(outcomes).peekable();
        let result_at = |position| match rest.next_if(|&(next, _)| next == position) {
            Some((_, outcome)) => SettleResult::parse(outcome),
            None => Ok(SettleResult::Done),
        };
        let mut results = (1..).take(all.len()).map(result_at).collect::<Result<Vec<_>>>()?;
        self.0.resolve_doubts(connection, &all, &mut results)?;
        Ok(split_replies(requests, results))
    }

    fn bytes(request: &Vec<Settlement>) -> usize {
        request.iter().map(Settlement::bytes).sum()
    }
}

impl Schema {
    /// The states of those of the tasks that are stored.
    pub(crate) fn states(&self, connection: &mut Connection, ids: &[TaskId]) -> Result<HashMap<TaskId, State>> {
        let ids = Vec::from_iter(ids.iter().map(|id| id.get()));
        let rows = self.query(connection, "SELECT id, state FROM pgwake.outcome($1)", &[(&ids, Type::INT8_ARRAY)])?;
        rows.iter().map(|row| Ok((column::<i64>(row, 0)?.into(), column::<&str>(row, 1)?.parse()?))).collect()
    }

    /// Handles lost replies. A settlement that is in doubt may find its claim gone because its own earlier
    /// try committed, so its `Lost` is replaced by the result that the task's state implies.
    pub(super) fn resolve_doubts(
        &self,
        connection: &mut Connection,
        settlements: &[&Settlement],
        results: &mut [SettleResult],
    ) -> Result<()> {
        let mut doubtful = Vec::from_iter(settlements.iter().zip(results));
        doubtful.retain(|(settlement, result)| **result == SettleResult::Lost && settlement.may_have_ended());
        if doubtful.is_empty() {
            return Ok(());
        }
        let ids = Vec::from_iter(doubtful.iter().map(|(settlement, _)| settlement.last));
        // The other settlements have committed by now, so a failure here loses their reply.
        let states = self.states(connection, &ids).map_err(Error::in_doubt)?;
        for (settlement, result) in doubtful {
            *result = settlement.infer_result(states.get(&settlement.last).copied());
        }
        Ok(())
    }
}

impl Store {
    fn settlements(&self) -> &Arc<Batcher<Settler>> {
        self.parts.get_or_init(|| Batcher::new(Settler(self.schema.clone()), Urgency::Normal))
    }

    /// Settles many claims in a shared statement, and returns a result for each. After an error, or a result
    /// of `Locked`, the same settlements can simply be sent again.
    pub fn settle_all(&self, deadline: Deadline<'_>, settlements: &Arc<Vec<Settlement>>) -> Result<Vec<SettleResult>> {
        deadline.retry(Retry::Idempotent, |until, _| self.try_settle(deadline, until, settlements))
    }

    /// Settles one claim in a shared statement, and retries while its row is locked.
    pub fn settle(&self, deadline: Deadline<'_>, settlement: Settlement) -> Result<SettleResult> {
        let settlements = Arc::new(vec![settlement]);
        deadline.retry(Retry::Idempotent, |until, _| {
            self.try_settle(deadline, until, &settlements)?.pop().unwrap_or(SettleResult::Unknown).fail_if_locked()
        })
    }

    fn try_settle(
        &self,
        deadline: Deadline<'_>,
        until: Instant,
        settlements: &Arc<Vec<Settlement>>,
    ) -> Result<Vec<SettleResult>> {
        let unfinished = settlements.iter().filter(|settlement| !matches!(settlement.action, Action::Ack { .. }));
        // A lost report only makes the next attempt resume from an earlier one, so it must not stop the settlement.
        let one_try = Deadline { deadline: Instant::now(), ..deadline };
        drop(self.store_progress_of(one_try, unfinished.map(|settlement| settlement.receipt)));
        let results = self.wrote(self.settlements().try_once(&self.pool, deadline, until, settlements.clone()));
        results.inspect_err(|error| note_lost_reply(settlements, error))
    }

    /// Acks and enqueues the follow-ups in one statement. After an error the same ack can be sent again,
    /// because only the try that ends the claim adds the follow-ups.
    pub fn hand_off(
        &self,
        deadline: Deadline<'_>,
        ack: &Settlement,
        follow_ups: Vec<Envelope>,
    ) -> Result<SettleResult> {
        let (schema, sent, follow_ups) = (self.schema.clone(), ack.clone(), self.check_batch(follow_ups)?);
        let run = move |connection: &mut Connection, in_doubt| {
            if in_doubt {
                sent.mark_in_doubt();
            }
            let mut params = Params::default();
            let enqueue = enqueue_call(&mut params, &Vec::from_iter(&follow_ups), Locks::Refuse);
            let [id, token, result] = ack_params(&mut params, &sent);
            let sql = format!(
                "SELECT result, CASE WHEN result = 'done' THEN {enqueue} END \
                 FROM pgwake.ack_claim({id}, {token}, {result}, false) result"
            );
            let row = schema.query_one(connection, &sql, &params.list())?;
            let mut results = [SettleResult::parse(column(&row, 0)?)?.fail_if_locked()?];
            schema.resolve_doubts(connection, &[&sent], &mut results)?;
            Ok(results[0])
        };
        let result = self.wrote(self.pool.run(deadline, Retry::Idempotent, Urgency::Normal, run));
        result.inspect_err(|error| note_lost_reply(std::slice::from_ref(ack), error))
    }

    /// Acks and enqueues the follow-ups in the caller's transaction. A lost claim aborts that transaction.
    pub fn ack_in<D>(&self, client: &mut impl Executor<D>, ack: &Settlement, follow_ups: Vec<Envelope>) -> Result<()> {
        let follow_ups = self.check_batch(follow_ups)?;
        let mut params = Params::default();
        let enqueue = match follow_ups.is_empty() {
            true => "NULL".into(),
            false => enqueue_call(&mut params, &Vec::from_iter(&follow_ups), Locks::Wait),
        };
        let [id, token, result] = ack_params(&mut params, ack);
        let sql = format!("SELECT {enqueue} FROM pgwake.ack({id}, {token}, {result})");
        self.wrote(self.schema.query_in(client, &sql, &params.list())).map(drop)
    }
}

/// Marks the settlements as in doubt if `error` leaves open whether they committed.
pub(super) fn note_lost_reply(settlements: &[Settlement], error: &Error) {
    if error.is_in_doubt() || error.kind() == ErrorKind::OutcomeUnknown {
        settlements.iter().for_each(Settlement::mark_in_doubt);
    }
}

/// Adds an ack's id, token and result, and returns their placeholders.
fn ack_params<'a>(params: &mut Params<'a>, ack: &'a Settlement) -> [String; 3] {
    [
        params.add(ack.receipt.id, Type::INT8),
        params.add(ack.receipt.token, Type::INT8),
        params.add(ack.result(), Type::BYTEA),
    ]
}

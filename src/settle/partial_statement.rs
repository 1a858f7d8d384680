//! The statement that acks the first messages of a batch and fails or releases the next.

use std::borrow::Cow;

use postgres::types::Type;

use super::settlement::{SettleResult, Settlement};
use super::statement::note_lost_reply;
use crate::db::{Connection, Params, Retry, Urgency, column};
use crate::enqueue::{Locks, enqueue_call};
use crate::error::Result;
use crate::store::Store;
use crate::task::Envelope;

pub(crate) struct PartialSettlement {
    /// Its `last` is the message at fault, and its action applies to that message.
    pub settlement: Settlement,
    /// The result and follow-ups of the messages before it.
    pub result: Option<Vec<u8>>,
    pub follow_ups: Vec<Envelope>,
}

impl Store {
    /// Returns what became of the message at fault. After an error the same request can be sent again,
    /// because only the try that ends the claim has any effect.
    pub fn settle_part(&self, part: &PartialSettlement) -> Result<SettleResult> {
        let (schema, sent, result) = (self.schema.clone(), part.settlement.clone(), part.result.clone());
        let follow_ups = self.check_batch(part.follow_ups.clone())?;
        let run = move |connection: &mut Connection, in_doubt| {
            if in_doubt {
                sent.mark_in_doubt();
            }
            let mut send = |error: Option<Cow<'_, str>>| {
                let mut params = Params::default();
                let enqueue = match follow_ups.is_empty() {
                    true => "NULL".into(),
                    false => enqueue_call(&mut params, &Vec::from_iter(&follow_ups), Locks::Refuse),
                };
                let arguments = [
                    params.add(sent.receipt.id, Type::INT8),
                    params.add(sent.receipt.token, Type::INT8),
                    params.add(sent.last.get(), Type::INT8),
                    params.add(sent.verb(), Type::TEXT),
                    params.add(sent.delay(), Type::FLOAT8),
                    params.add(error.map(Cow::into_owned), Type::TEXT),
                    params.add(result.as_deref(), Type::BYTEA),
                ];
                let sql = format!(
                    "SELECT outcome, CASE WHEN outcome IN ('retry', 'dead') THEN {enqueue} END \
                     FROM pgwake.settle_batch_part({}) outcome",
                    arguments.join(", ")
                );
                schema.query_one(connection, &sql, &params.list())
            };
            let row = match send(sent.error().map(Cow::Borrowed)) {
                // The database's encoding lacks a character of the failure's text.
                Err(error) if error.sqlstate() == Some("22P05") => {
                    send(sent.error().map(|text| text.escape_default().collect()))
                }
                row => row,
            }?;
            let mut results = [SettleResult::parse(column(&row, 0)?)?.fail_if_locked()?];
            schema.resolve_doubts(connection, &[&sent], &mut results)?;
            Ok(results[0])
        };
        let result = self.wrote(self.pool.run(self.default_deadline(), Retry::Idempotent, Urgency::Normal, run));
        result.inspect_err(|error| note_lost_reply(std::slice::from_ref(&part.settlement), error))
    }
}

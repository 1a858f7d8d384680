//! Reads the tasks and batches out of a claim's reply.

use std::time::{Duration, Instant, SystemTime};
use std::vec::IntoIter;

use postgres::Row;
use postgres::types::{FromSql, Type};

use super::Receipt;
use crate::db::column;
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Details, GroupId, Headers, Message, Payload, Progress, TaskId};
use crate::time::{after, from_seconds};

/// A task, or a batch.
pub(crate) struct Claimed {
    pub receipt: Receipt,
    pub key: Option<String>,
    pub first: TaskId,
    pub last: TaskId,
    /// A task has exactly one.
    pub messages: Vec<Message>,
    pub ready_for: Duration,
    pub poison_candidate: bool,
}

/// The reply's arrays have an element for each task or message, and a batch's messages are neighbours.
pub(super) fn claims_from(row: &Row, token: i64, sent: Instant) -> Result<Vec<Claimed>> {
    let messages = messages_from(row, sent)?;
    let (mut holders, mut keys) = (array::<i64>(row, "holders")?, array::<&str>(row, "keys")?);
    let poison_id: Option<i64> = column(row, "poison_id")?;

    let mut claims: Vec<Claimed> = Vec::with_capacity(messages.len());
    for (message, ready_for) in messages.into_iter().zip(array(row, "ready_for")?) {
        let (holder, key) = (holders.next().unwrap_or(message.id.get()), keys.next());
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
                poison_candidate: poison_id == Some(holder),
            }),
        }
    }
    Ok(claims)
}

fn messages_from(row: &Row, sent: Instant) -> Result<Vec<Message>> {
    let (mut attempts, mut max_attempts) = (array::<i32>(row, "attempts")?, array::<i32>(row, "max_attempts")?);
    let (mut created_ats, mut payloads) = (array(row, "created_ats")?, array(row, "payloads")?);
    let (mut jobs, mut tenants) = (array(row, "jobs")?, array(row, "tenants")?);
    let (mut headers, mut expires_in) = (array(row, "headers")?, array(row, "expires_in")?);
    let (mut groups, mut after_groups) =
        (array::<Option<i64>>(row, "group_ids")?, array::<Option<i64>>(row, "after_groups")?);
    let (mut counts, mut notes) = (array(row, "progress_counts")?, array(row, "progress_notes")?);

    let message = |id: i64| {
        let details = Details {
            job: jobs.next().flatten(),
            headers: headers.next().flatten().map_or(Ok(Headers::new()), decode_headers)?,
            tenant: tenants.next().flatten(),
            expires_at: expires_in.next().flatten().map(|seconds| after(sent, from_seconds(seconds))),
            group: groups.next().flatten().map(GroupId::from),
            after_group: after_groups.next().flatten().map(GroupId::from),
            progress: Progress::from_columns(counts.next().flatten(), notes.next().flatten()),
        };
        Ok(Message {
            id: id.into(),
            attempt: attempts.next().unwrap_or_default().unsigned_abs(),
            max_attempts: max_attempts.next().unwrap_or_default().unsigned_abs(),
            created_at: created_ats.next().unwrap_or(SystemTime::UNIX_EPOCH),
            payload: Payload(payloads.next().unwrap_or_default()),
            details: details.boxed(),
        })
    };
    array(row, "ids")?.map(message).collect()
}

/// The elements of an array column, which is NULL when nothing was claimed.
fn array<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<IntoIter<T>> {
    Ok(column::<Option<Vec<T>>>(row, name)?.unwrap_or_default().into_iter())
}

fn decode_headers(binary: &[u8]) -> Result<Headers> {
    let parts = Vec::from_sql(&Type::TEXT_ARRAY, binary).map_err(|error| Error::caused_by(ErrorKind::Database, error));
    parts.map(Headers::from_pairs)
}

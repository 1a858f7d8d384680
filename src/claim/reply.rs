//! Reads the tasks and batches out of a claim's reply.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};
use std::vec::IntoIter;

use postgres::Row;
use postgres::types::{FromSql, Type};

use crate::db::column;
use crate::error::{Error, ErrorKind, Result};
use crate::lease::{Place, Receipt};
use crate::task::{Details, GroupId, Headers, Message, Payload, Progress, TaskId};
use crate::time::{after, from_seconds};

/// A task, or a batch.
pub(crate) struct Claimed {
    pub receipt: Receipt,
    pub place: Option<Place>,
    pub key: Option<String>,
    pub first: TaskId,
    pub last: TaskId,
    /// A task has exactly one.
    pub messages: Vec<Message>,
    pub ready_for: Duration,
    pub poison_candidate: bool,
}

/// The details that a reply leaves out for the usual task.
struct Unusual {
    id: i64,
    attempt: u32,
    max_attempts: u32,
    created_at: SystemTime,
    details: Details,
}

/// Reads the SQL type `claim_result`, whose comments say what its arrays hold.
pub(super) fn claims_from(row: &Row, token: i64, sent: Instant) -> Result<Vec<Claimed>> {
    let (poison_id, claimed_at): (Option<i64>, SystemTime) = (column(row, "poison_id")?, column(row, "claimed_at")?);
    let (mut holders, mut keys) = (array::<i64>(row, "holders")?, array::<&str>(row, "keys")?);
    let (mut payloads, mut places) = (array(row, "payloads")?, array(row, "places")?);
    let (mut jobs, mut tenants) = (array(row, "jobs")?, array(row, "tenants")?);
    let mut unusual = unusual_from(row, sent)?.into_iter().peekable();

    let mut claims: Vec<Claimed> = Vec::with_capacity(payloads.len());
    for (id, due_at) in array::<i64>(row, "ids")?.zip(array(row, "due_ats")?) {
        let Unusual { attempt, max_attempts, created_at, details, .. } = unusual
            .next_if(|task| task.id == id)
            .unwrap_or(Unusual { id, attempt: 1, max_attempts: 10, created_at: due_at, details: Details::default() });
        let details = Details { job: jobs.next().flatten(), tenant: tenants.next().flatten(), ..details }.boxed();
        let payload = Payload(payloads.next().unwrap_or_default());
        let message = Message { id: id.into(), attempt, max_attempts, created_at, payload, details };
        let (holder, key) = (holders.next().unwrap_or(id), keys.next());
        match claims.last_mut() {
            Some(batch) if batch.receipt.id == holder => {
                batch.last = message.id;
                batch.messages.push(message);
            }
            _ => claims.push(Claimed {
                receipt: Receipt { id: holder, token },
                place: places.next().flatten(),
                key: key.map(String::from),
                first: message.id,
                last: message.id,
                messages: vec![message],
                ready_for: claimed_at.duration_since(due_at).unwrap_or_default(),
                poison_candidate: poison_id == Some(holder),
            }),
        }
    }
    let order = HashMap::<i64, usize>::from_iter(array(row, "start_order")?.zip(0..));
    if !order.is_empty() {
        claims.sort_by_cached_key(|claim| order.get(&claim.receipt.id));
    }
    Ok(claims)
}

fn unusual_from(row: &Row, sent: Instant) -> Result<Vec<Unusual>> {
    let (mut attempts, mut max_attempts) = (array::<i32>(row, "attempts")?, array::<i32>(row, "max_attempts")?);
    let mut created_ats = array(row, "created_ats")?;
    let (mut headers, mut expires_in) = (array(row, "headers")?, array(row, "expires_in")?);
    let (mut groups, mut after_groups) =
        (array::<Option<i64>>(row, "group_ids")?, array::<Option<i64>>(row, "after_groups")?);
    let (mut counts, mut notes) = (array(row, "progress_counts")?, array(row, "progress_notes")?);
    let unusual = |id: i64| {
        let details = Details {
            headers: headers.next().flatten().map_or(Ok(Headers::new()), decode_headers)?,
            expires_at: expires_in.next().flatten().map(|seconds| after(sent, from_seconds(seconds))),
            group: groups.next().flatten().map(GroupId::from),
            after_group: after_groups.next().flatten().map(GroupId::from),
            progress: Progress::from_columns(counts.next().flatten(), notes.next().flatten()),
            ..Details::default()
        };
        Ok(Unusual {
            id,
            attempt: attempts.next().unwrap_or_default().unsigned_abs(),
            max_attempts: max_attempts.next().unwrap_or_default().unsigned_abs(),
            created_at: created_ats.next().unwrap_or(SystemTime::UNIX_EPOCH),
            details,
        })
    };
    array(row, "detailed_ids")?.map(unusual).collect()
}

/// The elements of an array column, which is NULL when nothing was claimed.
fn array<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<IntoIter<T>> {
    Ok(column::<Option<Vec<T>>>(row, name)?.unwrap_or_default().into_iter())
}

fn decode_headers(binary: &[u8]) -> Result<Headers> {
    let parts = Vec::from_sql(&Type::TEXT_ARRAY, binary).map_err(|error| Error::caused_by(ErrorKind::Database, error));
    parts.map(Headers::from_pairs)
}

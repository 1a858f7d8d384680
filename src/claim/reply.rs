//! Reads the tasks and batches out of a claim's reply.

use std::collections::HashMap;
use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime};
use std::vec::IntoIter;

use postgres::Row;
use postgres::types::FromSql;

use crate::db::column;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::lease::{Place, Receipt};
use crate::task::{Details, GroupId, Message, Payload, Progress, TaskId};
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

/// Reads the tasks out of the reply of the SQL function `poll`, whose comments say what its arrays hold.
pub(super) fn claims_from(row: &Row, token: i64, sent: Instant) -> Result<Vec<Claimed>> {
    let (poison_id, claimed_at): (Option<i64>, SystemTime) = (column(row, "poison_id")?, column(row, "claimed_at")?);
    let (mut payloads, mut places, mut keys) = (array(row, "payloads")?, array(row, "places")?, array(row, "keys")?);
    let (mut jobs, mut tenants) = (array(row, "jobs")?, array(row, "tenants")?);
    let mut max_attempts = array::<i32>(row, "max_attempts")?;
    let mut unusual = unusual_from(row, sent)?;

    let tasks = array::<i64>(row, "ids")?.zip(array::<SystemTime>(row, "due_ats")?).map(|(id, due_at)| {
        let Unusual { retries, age, details } = unusual.remove(&id).unwrap_or_default();
        let span = Duration::from_micros(age.unsigned_abs());
        let message = Message {
            id: id.into(),
            attempt: retries + 1,
            max_attempts: max_attempts.next().unwrap_or_default().unsigned_abs(),
            created_at: if age < 0 { due_at.checked_add(span) } else { due_at.checked_sub(span) }.unwrap_or(due_at),
            payload: Payload(payloads.next().unwrap_or_default()),
            details: Details { job: jobs.next().flatten(), tenant: tenants.next().flatten(), ..details }.boxed(),
        };
        Claimed {
            receipt: Receipt { id, token },
            place: places.next().flatten(),
            key: keys.next(),
            first: message.id,
            last: message.id,
            messages: vec![message],
            ready_for: claimed_at.duration_since(due_at).unwrap_or_default(),
            poison_candidate: poison_id == Some(id),
        }
    });
    let mut claims = Vec::from_iter(tasks);
    let order = HashMap::<i64, usize>::from_iter(array(row, "start_order")?.zip(0..));
    if !order.is_empty() {
        claims.sort_by_cached_key(|claim| order.get(&claim.receipt.id));
    }
    // A claim takes one batch of a key, so neighbours that have the same key are one batch.
    claims.dedup_by(|next, batch| {
        let joins = next.key.is_some() && next.key == batch.key;
        if joins {
            batch.last = next.last;
            batch.messages.append(&mut next.messages);
        }
        joins
    });
    Ok(claims)
}

/// What the reply says only of tasks that are not plain ones on their first attempt.
#[derive(Default)]
struct Unusual {
    retries: u32,
    /// The microseconds from the task's enqueue to its due time. They are exact, because the keys of steps depend on them.
    age: i64,
    details: Details,
}

/// Reads the names and values of the SQL function `details_of`.
fn unusual_from(row: &Row, sent: Instant) -> Result<HashMap<i64, Unusual>> {
    let (mut parts, mut tasks) = (array::<&str>(row, "details")?, Vec::new());
    while let Some((name, value)) = parts.next().zip(parts.next()) {
        if name == "id" {
            tasks.push((number(value)?, Unusual::default()));
        }
        let Some((_, Unusual { retries, age, details })) = tasks.last_mut() else { continue };
        match name {
            "attempt" => *retries = number::<u32>(value)?.saturating_sub(1),
            "age" => *age = (number::<f64>(value)? * 1e6).round() as i64,
            "steps" => details.has_steps = true,
            "origin" => details.origin = Some(number(value)?),
            "expires_in" => details.expires_at = Some(after(sent, from_seconds(number(value)?))),
            "group" => details.group = Some(GroupId::from(number::<i64>(value)?)),
            "after_group" => details.after_group = Some(GroupId::from(number::<i64>(value)?)),
            "dead_task" => details.dead_task = Some(TaskId::from(number::<i64>(value)?)),
            "dead_error" => details.dead_error = Some(value.into()),
            "progress_count" => details.progress = Progress::from_columns(Some(number(value)?), None),
            "progress_note" => details.progress.iter_mut().for_each(|progress| progress.note = value.into()),
            _ => name
                .strip_prefix("header ")
                .into_iter()
                .for_each(|name| details.headers.insert(name.into(), value.into())),
        }
    }
    Ok(HashMap::from_iter(tasks))
}

fn number<T: FromStr<Err: Into<BoxError>>>(text: &str) -> Result<T> {
    text.parse().map_err(|error| Error::caused_by(ErrorKind::Database, error))
}

/// The elements of an array column, which is NULL when nothing was claimed.
fn array<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<IntoIter<T>> {
    Ok(column::<Option<Vec<T>>>(row, name)?.unwrap_or_default().into_iter())
}

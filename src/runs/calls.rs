//! How the statements of a run are sent.

use std::sync::Arc;

use postgres::Row;
use postgres::types::{ToSql, Type};

use crate::db::{Deadline, Param, Retry, column};
use crate::error::Result;
use crate::store::Store;

/// How many inputs one statement goes through, so that none takes long or holds the run's lock for long.
const STEP: i64 = 2000;

/// A parameter that the statement owns, as one that runs on a connection's thread must.
pub(super) type Argument = (Arc<dyn ToSql + Send + Sync>, Type);

pub(super) fn argument(value: impl ToSql + Send + Sync + 'static, sql_type: Type) -> Argument {
    (Arc::new(value), sql_type)
}

pub(super) fn int8(value: i64) -> Argument {
    argument(value, Type::INT8)
}

/// Every statement of a run can be sent twice, so a lost reply is an ordinary transient error.
pub(super) fn query(store: &Store, sql: &'static str, arguments: Vec<Argument>) -> Result<Vec<Row>> {
    query_within(store, store.default_deadline(), sql, arguments)
}

pub(super) fn query_within(
    store: &Store,
    deadline: Deadline<'_>,
    sql: &'static str,
    arguments: Vec<Argument>,
) -> Result<Vec<Row>> {
    store.call(deadline, Retry::Harmless, move |schema, connection| {
        let params: Vec<Param<'_>> =
            arguments.iter().map(|(value, sql_type)| (&**value as _, sql_type.clone())).collect();
        schema.query(connection, sql, &params)
    })
}

/// The value of a statement that yields at most one row and one column.
pub(super) fn value<T: for<'a> postgres::types::FromSql<'a>>(rows: &[Row]) -> Result<Option<T>> {
    rows.first().map(|row| column(row, 0)).transpose()
}

/// Calls a function for each range of a run's numbers, and adds up its results. Its arguments are the session, the
/// two ends of the range, and `others`.
pub(super) fn in_steps(store: &Store, run: i64, session: i64, sql: &'static str, others: &[Argument]) -> Result<u64> {
    let last = value(&query(store, "SELECT last_number FROM pgwake.run WHERE id = $1", vec![int8(run)])?)?;
    let mut sum = 0;
    for after in (0_i64..last.unwrap_or(0)).step_by(STEP as usize) {
        let arguments = [&[int8(session), int8(after), int8(after + STEP)], others].concat();
        sum += value::<i64>(&query(store, sql, arguments)?)?.unwrap_or(0).unsigned_abs();
    }
    Ok(sum)
}

//! One step of a bulk operation, whose count stays exact when a reply is lost.
//!
//! A repeated step would find its tasks already changed and count none. So a step learns its transaction's
//! id and its count before it commits, and a later try asks the server what became of that transaction.

use parking_lot::Mutex;
use postgres::types::Type;

use super::bulk::BulkAction;
use crate::db::{Connection, Deadline, Param, Retry, column};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Store;

/// What the tries of one step share.
#[derive(Default)]
struct Tries {
    /// The number of the latest try. A stalled try that wakes up after a later one has begun does nothing.
    latest: u32,
    /// The last transaction that may have changed tasks, and how many it changed.
    transaction: Option<String>,
    count: i64,
}

impl Store {
    /// Applies `action` to those of the tasks that are still in one of `states`, and returns how many.
    pub fn apply(
        &self,
        deadline: Deadline<'_>,
        action: BulkAction,
        ids: Vec<i64>,
        states: Vec<&'static str>,
    ) -> Result<u64> {
        let sql = self.schema.qualify(match action {
            BulkAction::Retry => "SELECT retried FROM pgwake.retry_dead($1)",
            BulkAction::Cancel => "SELECT pgwake.cancel_tasks($1, $2)",
            // Scheduled tasks go before ready ones, so that none escapes by coming due in between.
            BulkAction::Purge => {
                "SELECT sum(pgwake.purge($1, state))::bigint FROM (SELECT unnest($2) AS state ORDER BY 1 DESC) states"
            }
        });
        let tries = Mutex::default();
        let count = self.call(deadline, Retry::Idempotent, move |_, connection| {
            try_step(connection, &tries, &sql, &[(&ids, Type::INT8_ARRAY), (&states, Type::TEXT_ARRAY)])
        });
        self.wrote(count).map(i64::unsigned_abs)
    }
}

fn try_step(connection: &mut Connection, tries: &Mutex<Tries>, sql: &str, params: &[Param<'_>]) -> Result<i64> {
    let (number, earlier) = {
        let mut tries = tries.lock();
        tries.latest += 1;
        (tries.latest, tries.transaction.clone())
    };
    if let Some(transaction) = earlier {
        let status = "SELECT pg_catalog.pg_xact_status($1::pg_catalog.xid8)";
        match column(&connection.query_one(status, &[(&transaction, Type::TEXT)])?, 0)? {
            "committed" => return Ok(tries.lock().count),
            "aborted" => {}
            _ => return Err(Error::new(ErrorKind::Conflict, "an earlier try's transaction is still open")),
        }
    }
    connection.explicit_transaction(|client| {
        let transaction = client.query_typed_one("SELECT pg_catalog.pg_current_xact_id()::text", &[])?.try_get(0)?;
        match &mut *tries.lock() {
            tries if tries.latest == number => tries.transaction = Some(transaction),
            _ => return Ok(0),
        }
        let count = client.query_typed_one(sql, params)?.try_get(0)?;
        tries.lock().count = count;
        Ok(count)
    })
}

//! Enqueueing through a driver that the library does not know.

use std::fmt;

use super::options::options_of;
use crate::db::quote_identifier;
use crate::error::Result;
use crate::task::Envelope;

/// The statement that enqueues one task with all of its options, and its three bind values.
///
/// It returns one row: `id`, a `bigint`, and `duplicate`, which is NULL for a new task and else `kept` or `replaced`.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct EnqueueStatement {
    /// The SQL, which is the same for every task of a broker.
    pub sql: String,
    /// `$1`, of type `text`.
    pub queue: String,
    /// `$2`, of type `bytea`.
    pub payload: Vec<u8>,
    /// `$3`, of type `text`.
    pub options: String,
}

impl Envelope {
    /// The statement with which any driver, such as sqlx, enqueues this task in its own transaction.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a bad option or an oversized payload.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let broker = pgwake::Broker::connect("")?;
    /// # let (emails, mut client) = (broker.queue("emails")?, broker.open_client()?);
    /// let enqueue = emails.envelope("ann@example.com").statement()?;
    /// let row = client.query_one(&enqueue.sql, &[&enqueue.queue, &enqueue.payload, &enqueue.options])?;
    /// let id: i64 = row.get("id");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn statement(self) -> Result<EnqueueStatement> {
        self.check().map_err(|error| error.context(format_args!("enqueueing to queue {:?}", self.queue())))?;
        Ok(EnqueueStatement {
            sql: format!(
                "SELECT ids[1] AS id, duplicates[1] AS duplicate FROM {}.enqueue_many($1::pg_catalog.text, \
                 ARRAY[$2::pg_catalog.bytea], ARRAY[$3::pg_catalog.text::pg_catalog.jsonb])",
                quote_identifier(&self.schema)
            ),
            queue: self.queue().into(),
            options: options_of(&self, self.queue()).to_string(),
            payload: self.task.payload.0,
        })
    }
}

/// Leaves out the payload and the options, since a header may be a credential.
impl fmt::Debug for EnqueueStatement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EnqueueStatement").field("sql", &self.sql).field("queue", &self.queue).finish_non_exhaustive()
    }
}

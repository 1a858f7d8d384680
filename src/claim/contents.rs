//! Whether queues have unfinished work, and skipping that work's delays.

use std::sync::Arc;

use postgres::types::Type;

use crate::db::{Deadline, Retry, column};
use crate::error::Result;
use crate::store::Store;

pub(crate) struct QueueContents {
    /// Whether there is unfinished work of the kind that was asked about, not counting stuck followers.
    pub has_own_kind: bool,
    pub has_other_kind: bool,
    pub paused: bool,
    /// Whether there are tasks that only a retry of a group's dead members can release.
    pub has_stuck_followers: bool,
}

impl Store {
    /// Answers for each name and kind. It takes one snapshot, so a hand-off between two queues cannot hide a task.
    pub fn queue_contents(&self, deadline: Deadline<'_>, queues: &[(Arc<str>, bool)]) -> Result<Vec<QueueContents>> {
        let (names, kinds): (Vec<_>, Vec<_>) = queues.iter().map(|(name, keyed)| (name.to_string(), *keyed)).unzip();
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.queue_contents($1, $2)";
            let rows = schema.query(connection, sql, &[(&names, Type::TEXT_ARRAY), (&kinds, Type::BOOL_ARRAY)])?;
            let contents = |row| {
                Ok(QueueContents {
                    has_own_kind: column(row, 0)?,
                    has_other_kind: column(row, 1)?,
                    paused: column(row, 2)?,
                    has_stuck_followers: column(row, 3)?,
                })
            };
            rows.iter().map(contents).collect()
        })
    }

    /// Makes all delayed work of one queue due now, and returns how much there was.
    pub fn make_due(&self, queue: &str, keyed: bool) -> Result<u64> {
        let queue = queue.to_owned();
        self.wrote(self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            let sql = "SELECT pg_catalog.count(pgwake.reschedule_task(id, 0, NULL, NULL)) FROM ( \
                           SELECT id FROM pgwake.tasks WHERE queue = $1 AND (key IS NOT NULL) = $2 AND state = 'scheduled' \
                           AND due_at > pgwake.clock() AND due_at < 'infinity' \
                           AND (pgwake.suspended_for(id) <> 'sleep') IS NOT TRUE ORDER BY due_at, id) delayed";
            let row = schema.query_one(connection, sql, &[(&queue, Type::TEXT), (&keyed, Type::BOOL)])?;
            column(&row, 0).map(i64::unsigned_abs)
        }))
    }
}

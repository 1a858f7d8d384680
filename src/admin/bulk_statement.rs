//! The statements of a bulk operation. The count of a step stays exact when a reply is lost.

use postgres::types::Type;

use super::bulk_action::BulkAction;
use super::filter::{Filter, MAX_SEARCH_TASKS};
use crate::db::{Deadline, Param, Params, Retry, column};
use crate::enqueue::Locks;
use crate::error::Result;
use crate::random::random_bits;
use crate::store::Store;

/// What one step did.
pub(crate) struct Applied {
    pub changed: u64,
    /// A sentence for each task whose retry was refused.
    pub refusals: Vec<String>,
    /// The tasks that a purge left because they are running.
    pub running: Vec<i64>,
}

/// What stands in the way of a dead task's retry.
pub(super) struct Obstacle {
    pub id: i64,
    pub refusal: Option<String>,
    /// Stands for its dedup key and its schedule, which only one task at a time can have.
    pub needs: Vec<i64>,
}

impl Store {
    /// Applies `action` to those of the tasks that still match `filter` once they are locked.
    pub fn apply(
        &self,
        deadline: Deadline<'_>,
        action: BulkAction,
        ids: Vec<i64>,
        filter: Filter,
        locks: Locks,
    ) -> Result<Applied> {
        let action = match action {
            BulkAction::Retry => "retry",
            BulkAction::RunNow => "run",
            BulkAction::Cancel => "cancel",
            BulkAction::Purge => "purge",
        };
        // The server records the step under this number, so a second try learns what the first one did.
        let step = random_bits().cast_signed();
        self.wrote(self.call(deadline, Retry::Idempotent, move |schema, connection| {
            let mut params = Params::default();
            let arguments = [
                params.add(step, Type::INT8),
                params.add(action, Type::TEXT),
                params.add(&ids, Type::INT8_ARRAY),
                filter.to_sql(&mut params),
                params.add(locks == Locks::Wait, Type::BOOL),
            ];
            let sql = format!("SELECT * FROM pgwake.repair_tasks({})", arguments.join(", "));
            let row = schema.query_one(connection, &sql, &params.list())?;
            Ok(Applied {
                changed: column::<i64>(&row, "changed")?.unsigned_abs(),
                refusals: column::<Option<_>>(&row, "refusals")?.unwrap_or_default(),
                running: column(&row, "running")?,
            })
        }))
    }

    pub(super) fn foresee_retries(&self, deadline: Deadline<'_>, ids: Vec<i64>) -> Result<Vec<Obstacle>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.foresee_retries($1) ORDER BY id";
            let obstacle = |row| Ok(Obstacle { id: column(row, 0)?, refusal: column(row, 1)?, needs: column(row, 2)? });
            schema.query(connection, sql, &[(&ids, Type::INT8_ARRAY)])?.iter().map(obstacle).collect()
        })
    }

    /// Each 10,000 tasks get a timeout of their own.
    pub(super) fn followers_at_stake(&self, ids: &[i64]) -> Result<u64> {
        let (mut known, mut total) = (Vec::<i64>::new(), 0);
        for ids in ids.chunks(MAX_SEARCH_TASKS).map(<[i64]>::to_vec) {
            let counted = known.clone();
            let (groups, followers) =
                self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
                    let params: [Param<'_>; 2] = [(&ids, Type::INT8_ARRAY), (&counted, Type::INT8_ARRAY)];
                    let row =
                        schema.query_one(connection, "SELECT * FROM pgwake.followers_at_stake($1, $2)", &params)?;
                    Ok((column::<Vec<i64>>(&row, "groups")?, column::<i64>(&row, "followers")?))
                })?;
            known.extend(groups);
            total += followers.unsigned_abs();
        }
        Ok(total)
    }
}

//! The statements that create, close, cancel and read groups.

use std::collections::BTreeMap;

use postgres::Row;
use postgres::types::Type;

use super::info::GroupInfo;
use crate::admin::{BulkAction, Filter, MAX_SEARCH_TASKS, TaskInfo};
use crate::db::{Connection, Deadline, Executor, Params, Retry, column};
use crate::enqueue::Locks;
use crate::error::{Error, Result};
use crate::store::{Schema, Store};
use crate::task::{GroupId, GroupRecord, TaskId};
use crate::time::{from_seconds, to_seconds};

/// The number of members in each transaction of a cancel or a retry.
const STEP: usize = 500;

/// The most results in one reply, which also ends at 64 MiB.
const RESULTS_PAGE: i32 = 10_000;

/// The columns that [`group_from`] reads.
const COLUMNS: &str = "id, pgwake.readable(name) AS name, succeeded IS TRUE AS succeeded, unfinished, done, dead, \
    cancelled, expired, purged, followers, pg_catalog.date_part('epoch', age) AS age, created_at, closed_at, \
    cancelled_at IS NOT NULL AS is_cancelled, finished_at, has_waiting_members, is_stuck";

/// The query for the groups whose ids the SQL array `ids` has, the newest first.
fn groups_query(ids: &str) -> String {
    format!("SELECT {COLUMNS} FROM (SELECT (info).*, * FROM pgwake.read_groups({ids})) found ORDER BY id DESC")
}

/// Which of a group's tasks to list.
#[derive(Clone, Copy)]
pub(crate) enum GroupTasks {
    Unfinished,
    Dead,
    Failed,
    Followers,
    FormerFollowers,
}

impl GroupTasks {
    fn as_str(self) -> &'static str {
        match self {
            Self::Unfinished => "unfinished",
            Self::Dead => "dead",
            Self::Failed => "failed",
            Self::Followers => "followers",
            Self::FormerFollowers => "former_followers",
        }
    }
}

fn group_from(row: &Row) -> Result<GroupInfo> {
    let count = |name| column(row, name).map(i64::unsigned_abs);
    Ok(GroupInfo {
        id: column::<i64>(row, "id")?.into(),
        name: column(row, "name")?,
        has_succeeded: column(row, "succeeded")?,
        is_cancelled: column(row, "is_cancelled")?,
        has_waiting_members: column(row, "has_waiting_members")?,
        is_stuck: column(row, "is_stuck")?,
        unfinished: count("unfinished")?,
        done: count("done")?,
        dead: count("dead")?,
        cancelled: count("cancelled")?,
        expired: count("expired")?,
        purged: count("purged")?,
        followers: count("followers")?,
        age: from_seconds(column(row, "age")?),
        created_at: column(row, "created_at")?,
        closed_at: column(row, "closed_at")?,
        finished_at: column(row, "finished_at")?,
    })
}

pub(crate) fn create_statement<'a>(params: &mut Params<'a>, record: &'a GroupRecord) -> String {
    let (id, name) = (params.add(record.id.get(), Type::INT8), params.add(&record.name, Type::TEXT));
    let keep = params.add(record.keep.map(to_seconds), Type::FLOAT8);
    format!("SELECT pgwake.create_group({id}, {name}, {keep}, {})", record.is_closed)
}

impl Schema {
    fn group_task_ids(
        &self,
        connection: &mut Connection,
        id: GroupId,
        kind: GroupTasks,
        size: usize,
        after: i64,
    ) -> Result<Vec<i64>> {
        let row = self.query_one(
            connection,
            "SELECT pgwake.group_tasks($1, $2, $3, $4)",
            &[
                (&id.get(), Type::INT8),
                (&kind.as_str(), Type::TEXT),
                (&after, Type::INT8),
                (&i32::try_from(size).unwrap_or(i32::MAX), Type::INT4),
            ],
        )?;
        column(&row, 0)
    }
}

impl Store {
    /// Draws an id for a group that a later statement creates.
    pub fn next_group_id(&self, deadline: Deadline<'_>) -> Result<GroupId> {
        self.call(deadline, Retry::Harmless, |schema, connection| {
            column::<i64>(&schema.query_public(connection, "SELECT pgwake.next_group_id()", &[])?, 0).map(GroupId::from)
        })
    }

    pub fn next_group_id_in<D>(&self, client: &mut impl Executor<D>) -> Result<GroupId> {
        self.schema.query_in(client, "SELECT pgwake.next_group_id()", &[])?.get::<i64>(0).map(GroupId::from)
    }

    pub fn create_empty_group(&self, deadline: Deadline<'_>, record: GroupRecord) -> Result<()> {
        self.call_with_doubt(deadline, Retry::Idempotent, move |schema, connection, in_doubt| {
            let mut params = Params::default();
            match schema.query_public(connection, &create_statement(&mut params, &record), &params.list()) {
                // Nobody else has this id, so a unique violation means that the earlier try committed.
                Err(error) if in_doubt && error.sqlstate() == Some("23505") => Ok(()),
                result => result.map(drop),
            }
        })
    }

    pub fn create_empty_group_in<D>(&self, client: &mut impl Executor<D>, record: &GroupRecord) -> Result<()> {
        let mut params = Params::default();
        self.schema.query_in(client, &create_statement(&mut params, record), &params.list()).map(drop)
    }

    pub fn close_group(&self, id: GroupId) -> Result<()> {
        self.wrote(self.call(self.default_deadline(), Retry::Idempotent, move |schema, connection| {
            schema
                .query_public(connection, "SELECT pgwake.close_group_or_give_up($1)", &[(&id.get(), Type::INT8)])
                .map(drop)
        }))
    }

    pub fn close_group_in<D>(&self, client: &mut impl Executor<D>, id: GroupId) -> Result<()> {
        self.wrote(self.schema.query_in(client, "SELECT pgwake.close_group($1)", &[(&id.get(), Type::INT8)])).map(drop)
    }

    pub fn mark_group_cancelled(&self, deadline: Deadline<'_>, id: GroupId) -> Result<()> {
        self.wrote(self.call(deadline, Retry::Idempotent, move |schema, connection| {
            schema.query(connection, "SELECT pgwake.mark_group_cancelled($1)", &[(&id.get(), Type::INT8)]).map(drop)
        }))
    }

    pub fn cancel_group(&self, id: GroupId) -> Result<u64> {
        let deadline = self.default_deadline();
        self.mark_group_cancelled(deadline, id)?;
        self.for_members(deadline, id, GroupTasks::Unfinished, BulkAction::Cancel)
    }

    pub fn retry_dead_members(&self, id: GroupId) -> Result<u64> {
        let deadline = self.default_deadline();
        if self.group(deadline, id)?.ok_or_else(Error::unknown_group)?.is_cancelled {
            return Err(Error::invalid("it was cancelled, so its members cannot be retried"));
        }
        self.for_members(deadline, id, GroupTasks::Dead, BulkAction::Retry)
    }

    /// Applies `action` to each page of the members, and returns to how many. The first page shares `deadline` with what
    /// came before it. Each later one gets a new timeout, or no large group could finish.
    fn for_members(
        &self,
        mut deadline: Deadline<'_>,
        id: GroupId,
        kind: GroupTasks,
        action: BulkAction,
    ) -> Result<u64> {
        let (mut total, mut after, mut refusal) = (0, 0, None);
        loop {
            let ids = self.call(deadline, Retry::Harmless, move |schema, connection| {
                schema.group_task_ids(connection, id, kind, STEP, after)
            })?;
            let Some(&last) = ids.last() else { break };
            let applied = self.apply(deadline, action, ids, Filter::new(), Locks::Wait)?;
            refusal = refusal.or(applied.refusals.into_iter().next());
            (total, after, deadline) = (total + applied.changed, last, self.default_deadline());
        }
        refusal.map_or(Ok(total), |why| Err(Error::invalid(format!("{total} were retried, but one stays dead: {why}"))))
    }

    /// The ids of all of a group's tasks of one kind. Each page gets a new timeout.
    pub fn all_group_task_ids(&self, id: GroupId, kind: GroupTasks) -> Result<Vec<i64>> {
        let mut all = Vec::new();
        loop {
            let after = all.last().copied().unwrap_or(0);
            let page = self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
                schema.group_task_ids(connection, id, kind, MAX_SEARCH_TASKS, after)
            })?;
            if page.is_empty() {
                return Ok(all);
            }
            all.extend(page);
        }
    }

    /// Reads a page at a time. Each gets a new timeout, or no large group could be read.
    pub fn group_results(&self, id: GroupId) -> Result<BTreeMap<TaskId, Vec<u8>>> {
        let mut results = BTreeMap::<TaskId, Vec<u8>>::new();
        loop {
            let after = results.last_key_value().map_or(0, |(id, _)| id.get());
            let page = self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
                let params =
                    [(&id.get() as _, Type::INT8), (&after as _, Type::INT8), (&RESULTS_PAGE as _, Type::INT4)];
                let rows = schema.query(connection, "SELECT * FROM pgwake.group_results($1, $2, $3)", &params)?;
                let result = |row| Ok((TaskId::from(column::<i64>(row, 0)?), column::<Vec<u8>>(row, 1)?));
                rows.iter().map(result).collect::<Result<Vec<_>>>()
            })?;
            if page.is_empty() {
                return Ok(results);
            }
            results.extend(page);
        }
    }

    pub fn group(&self, deadline: Deadline<'_>, id: GroupId) -> Result<Option<GroupInfo>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = groups_query("ARRAY[$1]");
            schema.query(connection, &sql, &[(&id.get(), Type::INT8)])?.first().map(group_from).transpose()
        })
    }

    pub fn list_groups(&self, size: usize, before: Option<GroupId>, only_unfinished: bool) -> Result<Vec<GroupInfo>> {
        let (before, size) = (before.map_or(i64::MAX, GroupId::get), i32::try_from(size).unwrap_or(i32::MAX));
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let sql = groups_query("pgwake.group_page($1, $2, $3)");
            let params = [(&before as _, Type::INT8), (&size as _, Type::INT4), (&only_unfinished as _, Type::BOOL)];
            schema.query(connection, &sql, &params)?.iter().map(group_from).collect()
        })
    }

    pub fn former_followers(&self, id: GroupId, size: usize, after: Option<TaskId>) -> Result<Vec<TaskId>> {
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let after = after.map_or(0, TaskId::get);
            let ids = schema.group_task_ids(connection, id, GroupTasks::FormerFollowers, size, after)?;
            Ok(ids.into_iter().map(TaskId::from).collect())
        })
    }

    pub fn group_tasks(
        &self,
        id: GroupId,
        kind: GroupTasks,
        size: usize,
        after: Option<TaskId>,
    ) -> Result<Vec<TaskInfo>> {
        self.call(self.default_deadline(), Retry::Harmless, move |schema, connection| {
            let ids = schema.group_task_ids(connection, id, kind, size, after.map_or(0, TaskId::get))?;
            schema.previews(connection, &ids)
        })
    }
}

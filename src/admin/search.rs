//! The statements that search for tasks by a filter, and group the dead ones.

use postgres::Row;
use postgres::types::Type;

use super::cursor::Cursor;
use super::failures::FailureGroup;
use super::filter::{Filter, MAX_SEARCH_TASKS};
use super::page::Page;
use super::task_info::TaskInfo;
use crate::db::{Deadline, JsonObject, Params, Retry, column};
use crate::error::Result;
use crate::store::Store;
use crate::task::State;

/// What one bounded step of a search found.
pub(crate) struct Found {
    pub ids: Vec<i64>,
    /// Those of `ids` that are running.
    pub running: Vec<i64>,
    pub examined: usize,
    pub next: Option<Cursor>,
}

fn cursor_from(row: &Row) -> Result<Cursor> {
    Ok(Cursor {
        as_of: column(row, "as_of")?,
        last_task: column(row, "last_task")?,
        next_xact: column(row, "next_xact")?,
        queue: column(row, "after_queue")?,
        source: column(row, "after_source")?,
        priority: column(row, "after_priority")?,
        at: column(row, "after_at")?,
        id: column(row, "after_id")?,
    })
}

fn group_from(row: &Row) -> Result<FailureGroup> {
    Ok(FailureGroup {
        queue: column(row, "queue")?,
        pattern: column(row, "pattern")?,
        count: column::<i64>(row, "tasks")?.unsigned_abs(),
        first_at: column(row, "first_at")?,
        last_at: column(row, "last_at")?,
        jobs: column(row, "jobs")?,
        example_id: column::<i64>(row, "example_id")?.into(),
        example_error: column::<Option<_>>(row, "example_error")?.unwrap_or_default(),
    })
}

/// A regular expression that finds `text` whatever its letters' case. The server's own `lower` knows only ASCII letters in
/// the C locale, which a private server has.
fn in_any_case(text: &str) -> String {
    let character = |c: char| match (c.to_lowercase().to_string(), c.to_uppercase().to_string()) {
        _ if c.is_ascii_punctuation() => format!("\\{c}"),
        (lower, upper) if lower == upper => lower,
        (lower, upper) => format!("(?:{c}|{lower}|{upper})"),
    };
    text.chars().map(character).collect()
}

impl Filter {
    /// Adds the conditions to a statement's parameters, and returns the `task_filter` that they make.
    pub(super) fn to_sql<'a>(&'a self, params: &mut Params<'a>) -> String {
        let headers = self.headers.iter().fold(JsonObject::default(), |all, (name, value)| all.text(name, Some(value)));
        let fields = [
            params.add(&self.queue, Type::TEXT),
            params.add(self.state_names(), Type::TEXT_ARRAY),
            params.add(&self.job, Type::TEXT),
            params.add(&self.tenant, Type::TEXT),
            params.add(&self.key, Type::TEXT),
            params.add(self.group.map(|group| group.get()), Type::INT8),
            params.add(self.error_text.as_deref().map(in_any_case), Type::TEXT),
            params.add(&self.error_pattern, Type::TEXT),
            params.add(self.since, Type::TIMESTAMPTZ),
            params.add(self.until, Type::TIMESTAMPTZ),
            params.add(self.newest_first, Type::BOOL),
            params.add(&self.payload_part, Type::BYTEA),
            params.add((!headers.is_empty()).then(|| headers.to_string()), Type::TEXT) + "::pg_catalog.jsonb",
            params.add(&self.dedup_key, Type::TEXT),
            params.add(self.is_unheld, Type::BOOL),
        ];
        format!("ROW({})", fields.join(", "))
    }
}

impl Store {
    /// Finds the ids of up to `size` tasks, and examines at most `bound` tasks to do so.
    pub fn find(
        &self,
        deadline: Deadline<'_>,
        filter: &Filter,
        size: usize,
        bound: usize,
        after: Option<Cursor>,
    ) -> Result<Found> {
        filter.check()?;
        let filter = filter.clone();
        let [size, bound] = [size, bound].map(|count| i32::try_from(count).unwrap_or(i32::MAX));
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let (after, mut params) = (after.as_ref(), Params::default());
            let arguments = [
                filter.to_sql(&mut params),
                params.add(size, Type::INT4),
                params.add(bound, Type::INT4),
                params.add(after.map(|cursor| cursor.as_of), Type::TIMESTAMPTZ),
                params.add(after.map(|cursor| cursor.last_task), Type::INT8),
                params.add(after.map(|cursor| cursor.next_xact), Type::INT8),
                params.add(after.map(|cursor| &cursor.queue), Type::BYTEA),
                params.add(after.map(|cursor| cursor.source), Type::INT4),
                params.add(after.map(|cursor| cursor.priority), Type::INT2),
                params.add(after.map(|cursor| cursor.at), Type::TIMESTAMPTZ),
                params.add(after.map(|cursor| cursor.id), Type::INT8),
            ];
            let sql = format!("SELECT * FROM pgwake.search({})", arguments.join(", "));
            let row = schema.query_one(connection, &sql, &params.list())?;
            Ok(Found {
                ids: column(&row, "ids")?,
                running: column(&row, "running")?,
                examined: column::<i32>(&row, "examined")?.unsigned_abs() as usize,
                next: column::<bool>(&row, "has_more")?.then(|| cursor_from(&row)).transpose()?,
            })
        })
    }

    pub fn search(&self, filter: &Filter, size: usize, after: Option<Cursor>) -> Result<Page> {
        let deadline = self.default_deadline();
        let Found { ids, next, examined, .. } = self.find(deadline, filter, size, MAX_SEARCH_TASKS, after)?;
        let stopped_at_bound = next.is_some() && ids.len() < size;
        Ok(Page { tasks: self.previews(deadline, ids, filter.state_names())?, next, stopped_at_bound, examined })
    }

    /// As [`search`](Self::search), but it goes on past the bound until the page is full.
    pub fn search_until_full(&self, filter: &Filter, size: usize, mut next: Option<Cursor>) -> Result<Page> {
        let (deadline, mut ids, mut examined) = (self.default_deadline(), Vec::new(), 0);
        loop {
            let found = self.find(deadline, filter, size - ids.len(), MAX_SEARCH_TASKS, next)?;
            ids.extend(found.ids);
            examined += found.examined;
            next = found.next;
            if next.is_none() || ids.len() >= size {
                return Ok(Page {
                    tasks: self.previews(deadline, ids, filter.state_names())?,
                    next,
                    stopped_at_bound: false,
                    examined,
                });
            }
        }
    }

    pub fn longest_running(&self, queue: Option<&str>, limit: usize) -> Result<Vec<TaskInfo>> {
        let (queue, limit) = (queue.map(str::to_owned), i32::try_from(limit).unwrap_or(i32::MAX));
        let deadline = self.default_deadline();
        let ids = self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT pgwake.longest_running($1, $2)";
            column(&schema.query_one(connection, sql, &[(&queue, Type::TEXT), (&limit, Type::INT4)])?, 0)
        })?;
        self.previews(deadline, ids, vec![State::Running.as_str()])
    }

    pub fn group_failures(&self, deadline: Deadline<'_>, ids: Vec<i64>) -> Result<Vec<FailureGroup>> {
        self.call(deadline, Retry::Harmless, move |schema, connection| {
            let sql = "SELECT * FROM pgwake.group_failures($1)";
            schema.query(connection, sql, &[(&ids, Type::INT8_ARRAY)])?.iter().map(group_from).collect()
        })
    }
}

//! Dead tasks, grouped by their errors.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::SystemTime;

use super::cursor::Cursor;
use super::filter::{Filter, MAX_SEARCH_TASKS};
use crate::bounds::check_count;
use crate::broker::Broker;
use crate::error::Result;
use crate::task::{State, TaskId};

/// The most job names that a group lists.
const MAX_JOBS: usize = 10;

/// The dead tasks of one queue whose last errors have the same pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailureGroup {
    pub(crate) queue: String,
    pub(crate) pattern: String,
    pub(crate) count: u64,
    pub(crate) first_at: SystemTime,
    pub(crate) last_at: SystemTime,
    pub(crate) jobs: Vec<String>,
    pub(crate) example_id: TaskId,
    pub(crate) example_error: String,
}

impl FailureGroup {
    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// The first 200 characters of the error's first line, with `#` for each number, id and email address.
    ///
    /// [`Filter::error_pattern`] selects the tasks that have it.
    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// The number of tasks.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// When the first of them died.
    pub fn first_at(&self) -> SystemTime {
        self.first_at
    }

    /// When the last of them died.
    pub fn last_at(&self) -> SystemTime {
        self.last_at
    }

    /// Up to ten of their job names, in order.
    pub fn jobs(&self) -> &[String] {
        &self.jobs
    }

    /// The task that died last.
    pub fn example_id(&self) -> TaskId {
        self.example_id
    }

    /// The first 1,000 characters of that task's error.
    pub fn example_error(&self) -> &str {
        &self.example_error
    }

    /// Adds tasks that died earlier.
    fn absorb(&mut self, older: Self) {
        self.count += older.count;
        self.first_at = self.first_at.min(older.first_at);
        self.jobs.extend(older.jobs);
        self.jobs.sort();
        self.jobs.dedup();
        self.jobs.truncate(MAX_JOBS);
    }
}

/// What [`Broker::failures`] found.
#[derive(Clone, Debug)]
pub struct FailureReport {
    groups: Vec<FailureGroup>,
    examined: u64,
    next: Option<Cursor>,
}

impl FailureReport {
    /// The groups, the largest first.
    pub fn groups(&self) -> &[FailureGroup] {
        &self.groups
    }

    /// The dead tasks that were examined, whether or not they matched.
    pub fn examined(&self) -> u64 {
        self.examined
    }

    /// Where the older dead tasks start, or `None` if all were examined.
    pub fn next_cursor(&self) -> Option<Cursor> {
        self.next.clone()
    }

    /// Adds the report that went on from this one's [cursor](Self::next_cursor).
    pub fn extend(&mut self, older: Self) {
        let mut groups = BTreeMap::new();
        for group in self.groups.drain(..).chain(older.groups) {
            match groups.entry((group.queue.clone(), group.pattern.clone())) {
                Entry::Vacant(entry) => _ = entry.insert(group),
                Entry::Occupied(entry) => entry.into_mut().absorb(group),
            }
        }
        self.groups.extend(groups.into_values());
        self.groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        self.examined += older.examined;
        self.next = older.next;
    }
}

impl Broker {
    /// Examines the latest `limit` dead tasks, and groups those that match `filter` by queue and error.
    ///
    /// The filter's states are ignored. The time that it takes grows with `limit`, and not with the number
    /// of tasks. `after` goes on with the tasks that died before those of an earlier call.
    ///
    /// # Errors
    ///
    /// A `limit` of 0, or a filter with an empty or overlong text.
    pub fn failures(&self, filter: &Filter, limit: usize, after: Option<Cursor>) -> Result<FailureReport> {
        let filter = Filter { states: vec![State::Dead], newest_first: true, ..filter.clone() };
        self.group_failures(&filter, limit, after).map_err(|error| error.context("grouping dead tasks"))
    }

    fn group_failures(&self, filter: &Filter, limit: usize, next: Option<Cursor>) -> Result<FailureReport> {
        check_count("limit", limit, usize::MAX)?;
        let (store, mut report) = (self.store(), FailureReport { groups: Vec::new(), examined: 0, next });
        let deadline = store.default_deadline();
        loop {
            let bound = MAX_SEARCH_TASKS.min(limit - report.examined as usize);
            let found = store.find(deadline, filter, MAX_SEARCH_TASKS, bound, report.next.take())?;
            let groups = store.group_failures(deadline, found.ids)?;
            report.extend(FailureReport { groups, examined: found.examined as u64, next: found.next });
            if report.next.is_none() || report.examined >= limit as u64 {
                return Ok(report);
            }
        }
    }
}

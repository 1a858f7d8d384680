//! The one filter for listing, retrying, cancelling and purging, and the search that applies it.

use std::time::SystemTime;

use super::cursor::Cursor;
use super::page::Page;
use super::task_info::TaskInfo;
use crate::bounds::{MAX_ERROR_BYTES, MAX_NAME_BYTES, check_count, check_name, check_time};
use crate::broker::Broker;
use crate::error::{Error, Result};
use crate::task::{GroupId, State};

/// The most tasks that one call of [`Broker::search`] examines.
pub const MAX_SEARCH_TASKS: usize = 10_000;

/// Selects the tasks and keyed messages that meet all of its conditions. With none, it matches everything.
///
/// # Example
///
/// ```
/// use pgwake::{Filter, State};
///
/// let timeouts = Filter::new().queue("emails").state(State::Dead).error_contains("timed out");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) queue: Option<String>,
    /// Empty means every state.
    pub(crate) states: Vec<State>,
    pub(crate) job: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) key: Option<String>,
    pub(crate) group: Option<GroupId>,
    pub(crate) error_text: Option<String>,
    pub(crate) error_pattern: Option<String>,
    pub(crate) since: Option<SystemTime>,
    pub(crate) until: Option<SystemTime>,
    pub(crate) newest_first: bool,
    pub(crate) payload_part: Option<Vec<u8>>,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) dedup_key: Option<String>,
    /// Leaves out the tasks that wait for something other than a time.
    pub(crate) is_unheld: bool,
}

impl Filter {
    /// A filter that matches every task.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only tasks of this queue.
    pub fn queue(self, name: impl Into<String>) -> Self {
        Self { queue: Some(name.into()), ..self }
    }

    /// Only tasks in this state. Call it again to allow further states.
    pub fn state(mut self, state: State) -> Self {
        if !self.states.contains(&state) {
            self.states.push(state);
        }
        self
    }

    /// Only tasks with this job name.
    pub fn job_name(self, name: impl Into<String>) -> Self {
        Self { job: Some(name.into()), ..self }
    }

    /// Only tasks of this tenant.
    pub fn tenant(self, name: impl Into<String>) -> Self {
        Self { tenant: Some(name.into()), ..self }
    }

    /// Only keyed messages with this key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Only members of this group.
    pub fn group(self, group: GroupId) -> Self {
        Self { group: Some(group), ..self }
    }

    /// Only tasks whose payload contains exactly these bytes.
    pub fn payload_contains(self, part: impl Into<Vec<u8>>) -> Self {
        Self { payload_part: Some(part.into()), ..self }
    }

    /// Only tasks that have this header with this value. Call it again to require further headers.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Only tasks with this dedup key.
    pub fn dedup_key(self, key: impl Into<String>) -> Self {
        Self { dedup_key: Some(key.into()), ..self }
    }

    /// Only tasks whose last error contains this text, in any letter case. No character is special.
    pub fn error_contains(self, text: impl Into<String>) -> Self {
        Self { error_text: Some(text.into()), ..self }
    }

    /// Only tasks whose last error has this [pattern](crate::FailureGroup::pattern).
    pub fn error_pattern(self, pattern: impl Into<String>) -> Self {
        Self { error_pattern: Some(pattern.into()), ..self }
    }

    /// Only tasks that finished at or after this time, and unfinished ones that were enqueued at or after it.
    pub fn since(self, time: impl Into<SystemTime>) -> Self {
        Self { since: Some(time.into().max(SystemTime::UNIX_EPOCH)), ..self }
    }

    /// Only tasks that finished before this time, and unfinished ones that were enqueued before it.
    pub fn until(self, time: impl Into<SystemTime>) -> Self {
        Self { until: Some(time.into().max(SystemTime::UNIX_EPOCH)), ..self }
    }

    /// Lists the finished tasks of each state from the latest back. Unfinished ones always come first, in the order of
    /// their queue.
    pub fn newest_first(self) -> Self {
        Self { newest_first: true, ..self }
    }

    pub(crate) fn allows(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    pub(crate) fn state_names(&self) -> Vec<&'static str> {
        State::ALL.iter().filter(|&&state| self.allows(state)).map(|state| state.as_str()).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (field, name) in [("queue", &self.queue), ("job", &self.job), ("tenant", &self.tenant), ("key", &self.key)]
        {
            name.iter().try_for_each(|name| check_name(field, name, MAX_NAME_BYTES))?;
        }
        self.dedup_key.iter().try_for_each(|key| check_name("dedup_key", key, MAX_NAME_BYTES))?;
        if self.payload_part.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("the text to find in payloads is empty, so it would match every task"));
        }
        for (name, value) in &self.headers {
            check_name("a header's name", name, MAX_NAME_BYTES)?;
            if value.contains('\0') {
                return Err(Error::invalid("a header's value must not contain NUL"));
            } else if self.headers.iter().any(|other| other.0 == *name && other.1 != *value) {
                return Err(Error::invalid(format!("header {name:?} is given two values, so no task could match")));
            }
        }
        // The empty pattern is that of a task with no error text, whereas the empty text would match any error.
        let pattern = self.error_pattern.iter().filter(|pattern| !pattern.is_empty());
        pattern.chain(&self.error_text).try_for_each(|text| check_name("the error text", text, MAX_ERROR_BYTES))?;
        self.since.iter().try_for_each(|&time| check_time("since", time))?;
        self.until.iter().try_for_each(|&time| check_time("until", time))?;
        match (self.since, self.until) {
            (Some(since), Some(until)) if since > until => Err(Error::invalid("since must not be later than until")),
            _ => Ok(()),
        }
    }
}

impl Broker {
    /// Up to `size` of the tasks that match `filter`, from the start or from where an earlier page ended.
    ///
    /// A call examines at most [`MAX_SEARCH_TASKS`] tasks, and 32 MiB of payloads. If that does not fill the page, it is
    /// short or empty, [says so](Page::stopped_at_bound), and has a cursor to go on from.
    ///
    /// Tasks come queue by queue: the unfinished ones in the queue's order, then the dead, cancelled and
    /// done ones by when they finished. A search for dead tasks alone goes by time across all queues. A
    /// task that does not change is found exactly once, and tasks that are added meanwhile are left out.
    ///
    /// # Errors
    ///
    /// A `size` that is not between 1 and 10,000, or a filter with an empty or overlong text.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let broker = pgwake::Broker::connect("")?;
    /// let filter = pgwake::Filter::new().tenant("acme");
    /// let mut after = None;
    /// loop {
    ///     let page = broker.search(&filter, 100, after)?;
    ///     page.tasks().iter().for_each(|task| println!("{} is {}", task.id(), task.state()));
    ///     after = page.next_cursor();
    ///     if after.is_none() {
    ///         break;
    ///     }
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn search(&self, filter: &Filter, size: usize, after: Option<Cursor>) -> Result<Page> {
        let page = check_count("size", size, MAX_SEARCH_TASKS).and_then(|()| self.store().search(filter, size, after));
        page.map_err(|error| error.context("searching for tasks"))
    }

    /// Up to `limit` running tasks of one queue or of all, the longest running first, to find what is stuck.
    ///
    /// A [search](Self::search) for running tasks must step over the ready ones. This does not, so it is quick.
    ///
    /// # Errors
    ///
    /// A `limit` that is not between 1 and 1,000, or a bad queue name.
    pub fn longest_running(&self, queue: Option<&str>, limit: usize) -> Result<Vec<TaskInfo>> {
        check_count("limit", limit, 1000)
            .and(queue.map_or(Ok(()), |name| check_name("queue", name, MAX_NAME_BYTES)))
            .and_then(|()| self.store().longest_running(queue, limit))
            .map_err(|error| error.context("listing running tasks"))
    }
}

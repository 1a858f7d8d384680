//! One page of tasks.

use super::cursor::Cursor;
use super::task_info::TaskInfo;

/// One page of a [listing](crate::Queue::list) or a [search](crate::Broker::search).
#[derive(Clone, Debug)]
pub struct Page {
    pub(crate) tasks: Vec<TaskInfo>,
    pub(crate) next: Option<Cursor>,
    pub(crate) stopped_at_bound: bool,
    pub(crate) examined: usize,
}

impl Page {
    /// The tasks on this page.
    pub fn tasks(&self) -> &[TaskInfo] {
        &self.tasks
    }

    /// The tasks that were examined for this page, whether or not they matched.
    pub fn examined(&self) -> u64 {
        self.examined as u64
    }

    /// Where the next page starts, or `None` if this is the last.
    pub fn next_cursor(&self) -> Option<Cursor> {
        self.next.clone()
    }

    /// Whether a search examined [`MAX_SEARCH_TASKS`](crate::MAX_SEARCH_TASKS) tasks without filling this page.
    /// More tasks may match, and the [cursor](Self::next_cursor) goes on from there.
    pub fn stopped_at_bound(&self) -> bool {
        self.stopped_at_bound
    }
}

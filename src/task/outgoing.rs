//! The data of a task on its way in. A task has options, which may hold another task, so these types are in one file.
//! Their methods are in the files that are named after them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Payload;
use super::headers::Headers;
use super::id::GroupId;

/// A payload and its options, ready to be enqueued. Strings and bytes convert into one.
///
/// Options are checked when the task is enqueued. Durations beyond 100 years count as 100 years.
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use pgwake::NewTask;
///
/// let reminder = NewTask::new("user 17").delay(Duration::from_secs(3600)).dedup_key("remind-17");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct NewTask {
    pub(crate) payload: Payload,
    pub(crate) delay: Option<Duration>,
    pub(crate) run_at: Option<SystemTime>,
    pub(crate) priority: Option<i16>,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) dedup_key: Option<String>,
    pub(crate) dedup_window: Option<Duration>,
    pub(crate) keep: Option<Duration>,
    pub(crate) silent: bool,
    /// Boxed, so that a task which has none of them stays small.
    pub(super) options: Option<Box<Options>>,
}

/// A task addressed to a queue: a follow-up, or the tick of a schedule.
///
/// Made by [`Queue::envelope`](crate::Queue::envelope) on either kind of queue. Only that queue's broker takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Envelope {
    /// Compared by pointer, to identify the broker that made this envelope. Schema names are not unique
    /// across databases.
    pub(crate) schema: Arc<str>,
    pub(crate) queue: Arc<str>,
    pub(crate) key: Option<String>,
    pub(crate) task: NewTask,
}

/// What an enqueue does when an unfinished task has its dedup key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnDuplicate {
    /// The old task stays, and the new one is dropped.
    #[default]
    Keep,
    /// A waiting task takes the new payload, options and due time, and keeps its id. A running task gets one
    /// successor, which starts after its attempt has ended. The last committed payload always runs.
    ///
    /// A running task that has a successor is not retried: if its attempt fails, it ends as cancelled, with the error
    /// `replaced`. So does a dead task that has the dedup key, or a retry could write it over the new one. If you
    /// cancel the running task, the successor waits for the end of its lease, since the handler may still be running.
    ///
    /// The new payload starts with no steps. A replacement in your own transaction locks the old task until you commit.
    Replace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    In(Duration),
    At(SystemTime),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Options {
    pub job: Option<String>,
    pub headers: Headers,
    /// The names of the headers that the broker's hook added.
    pub hook_headers: Vec<String>,
    /// The one queue that the task's job type allows.
    pub only_queue: Option<&'static str>,
    pub tenant: Option<String>,
    pub on_duplicate: OnDuplicate,
    pub max_delay: Option<Duration>,
    pub expiry: Option<Expiry>,
    pub group: Option<GroupId>,
    pub after_group: Option<GroupId>,
    pub require_success: Option<bool>,
    /// A group that is created by the statement which enqueues this task.
    pub new_group: Option<Box<GroupRecord>>,
    pub on_dead: Option<Box<Envelope>>,
}

/// What the database stores of a new group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GroupRecord {
    pub id: GroupId,
    pub name: Option<String>,
    pub keep: Option<Duration>,
    pub is_closed: bool,
}

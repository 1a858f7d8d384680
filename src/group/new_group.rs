//! A group that has not been stored yet, with its first tasks.

use std::time::Duration;

use crate::bounds::{MAX_ENQUEUE_TASKS, MAX_NAME_BYTES, check_name, check_span};
use crate::error::{Error, Result};
use crate::task::{Envelope, GroupId, GroupRecord};

/// A group's options, its members and its followers, to be stored together or not at all.
///
/// [`Broker::enqueue_group`](crate::Broker::enqueue_group) stores it closed, and
/// [`Broker::open_group_with`](crate::Broker::open_group_with) leaves it open for more members.
///
/// # Example
///
/// ```no_run
/// use pgwake::NewGroup;
/// # let broker = pgwake::Broker::connect("")?;
/// let (pages, books) = (broker.queue("pages")?, broker.queue("books")?);
/// let book = NewGroup::new()
///     .name("book 17")
///     .members((1..=10_000).map(|page| pages.envelope(format!("render page {page}"))))
///     .follower(books.envelope("bind book 17"));
/// broker.enqueue_group(book)?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NewGroup {
    name: Option<String>,
    keep: Option<Duration>,
    members: Vec<Envelope>,
    followers: Vec<Envelope>,
}

impl NewGroup {
    /// A group with no tasks.
    pub fn new() -> Self {
        Self::default()
    }

    /// A label for listings, of 1 to 255 bytes. It need not be unique.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long the group and its counts stay after it has finished. The default is 7 days.
    pub fn keep(self, time: Duration) -> Self {
        Self { keep: Some(time), ..self }
    }

    /// Adds members, from any queues of one broker.
    pub fn members(mut self, tasks: impl IntoIterator<Item = Envelope>) -> Self {
        // One task past the bound is enough for the enqueue to refuse an endless iterator.
        let room = (MAX_ENQUEUE_TASKS + 1).saturating_sub(self.members.len());
        self.members.extend(tasks.into_iter().take(room));
        self
    }

    /// Adds a task that waits for the group. It may be a [member](crate::NewTask::group) of another group.
    pub fn follower(mut self, task: Envelope) -> Self {
        self.followers.push(task);
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.name.as_ref().map_or(Ok(()), |name| check_name("name", name, MAX_NAME_BYTES))?;
        self.keep.map_or(Ok(()), |keep| check_span("keep", keep))?;
        if let Some(other) = self.members.iter().find_map(|member| member.task.options().group) {
            return Err(Error::invalid(format!("a task can be in only one group, and a member is in group {other}")));
        }
        if let Some(other) = self.followers.iter().find_map(|follower| follower.task.options().after_group) {
            return Err(Error::invalid(format!("a task can follow only one group, and a follower has group {other}")));
        }
        Ok(())
    }

    /// The group's tasks, of which the first carries the group's record. So any statement that enqueues
    /// them also creates the group. The record is returned too, for a group that has no task.
    pub(crate) fn into_tasks(self, id: GroupId, is_closed: bool) -> (GroupRecord, Vec<Envelope>) {
        let record = GroupRecord { id, name: self.name, keep: self.keep, is_closed };
        let members = self.members.into_iter().map(|member| Envelope { task: member.task.group(id), ..member });
        let followers = self.followers.into_iter().map(|task| Envelope { task: task.task.after_group(id), ..task });
        let mut tasks = Vec::from_iter(members.chain(followers));
        if let Some(first) = tasks.first_mut() {
            first.task = std::mem::take(&mut first.task).creating_group(record.clone());
        }
        (record, tasks)
    }
}

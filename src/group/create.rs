//! The calls that create and list groups.

use super::handle::Group;
use super::info::GroupInfo;
use super::new_group::NewGroup;
use crate::bounds::{MAX_PAGE_SIZE, check_count};
use crate::broker::{Broker, Kind};
use crate::db::Executor;
use crate::error::{Error, Result};
use crate::lease::Claim;
use crate::task::GroupId;

impl Broker {
    /// Opens a group. Add [members](crate::NewTask::group) and [followers](crate::NewTask::after_group) from
    /// any queues, processes and transactions, and then [close](Group::close) it.
    pub fn open_group(&self) -> Result<Group> {
        self.open_group_with(NewGroup::new())
    }

    /// Opens a group that has options or first tasks.
    ///
    /// # Errors
    ///
    /// As for [`enqueue_group`](Self::enqueue_group).
    pub fn open_group_with(&self, group: NewGroup) -> Result<Group> {
        self.create_group(group, false).map_err(|error| error.context("opening a group"))
    }

    /// Opens a group as part of your transaction. Others can use it once that has committed.
    pub fn open_group_in<D>(&self, client: &mut impl Executor<D>, group: NewGroup) -> Result<Group> {
        self.create_group_in(client, group, false).map_err(|error| error.context("opening a group"))
    }

    /// Stores a closed group with its members and followers, all or none. See [`NewGroup`] for an example.
    ///
    /// # Errors
    ///
    /// As for [`Queue::enqueue_many`](crate::Queue::enqueue_many). A member that is in another group is
    /// refused, and so is a follower that follows another.
    pub fn enqueue_group(&self, group: NewGroup) -> Result<Group> {
        self.create_group(group, true).map_err(|error| error.context("enqueueing a group"))
    }

    /// Stores a closed group with its members and followers as part of your transaction.
    pub fn enqueue_group_in<D>(&self, client: &mut impl Executor<D>, group: NewGroup) -> Result<Group> {
        self.create_group_in(client, group, true).map_err(|error| error.context("enqueueing a group"))
    }

    /// A handle to the group with this id. It does not ask the server whether the group exists.
    pub fn group(&self, id: GroupId) -> Group {
        Group::new(self.clone(), id)
    }

    /// Up to `size` groups, the newest first. For the next page, pass the last one's id as `before`.
    ///
    /// # Errors
    ///
    /// A `size` that is not between 1 and 10,000.
    pub fn groups(&self, size: usize, before: Option<GroupId>) -> Result<Vec<GroupInfo>> {
        self.list_groups(size, before, false)
    }

    /// Like [`groups`](Self::groups), but only those that are open or have unfinished members.
    pub fn unfinished_groups(&self, size: usize, before: Option<GroupId>) -> Result<Vec<GroupInfo>> {
        self.list_groups(size, before, true)
    }

    fn list_groups(&self, size: usize, before: Option<GroupId>, only_unfinished: bool) -> Result<Vec<GroupInfo>> {
        check_count("size", size, MAX_PAGE_SIZE)
            .and_then(|()| self.store().list_groups(size, before, only_unfinished))
            .map_err(|error| error.context("listing groups"))
    }

    fn create_group(&self, group: NewGroup, is_closed: bool) -> Result<Group> {
        group.check()?;
        let deadline = self.store().default_deadline();
        let id = self.store().next_group_id(deadline)?;
        match group.into_tasks(id, is_closed) {
            (record, tasks) if tasks.is_empty() => self.store().create_empty_group(deadline, record)?,
            (_, tasks) => drop(self.store().enqueue(deadline, tasks)?),
        }
        Ok(self.group(id))
    }

    fn create_group_in<D>(&self, client: &mut impl Executor<D>, group: NewGroup, is_closed: bool) -> Result<Group> {
        group.check()?;
        let id = self.store().next_group_id_in(client)?;
        match group.into_tasks(id, is_closed) {
            (record, tasks) if tasks.is_empty() => self.store().create_empty_group_in(client, &record)?,
            (_, tasks) => drop(self.store().enqueue_in(client, tasks)?),
        }
        Ok(self.group(id))
    }
}

impl<K: Kind> Claim<K> {
    /// Stages a closed group, with its members and followers, to be stored with the ack or not at all.
    /// Returns the id that the group will have.
    ///
    /// # Errors
    ///
    /// As for [`Broker::enqueue_group`] and [`follow_up`](Self::follow_up), and a group that has no task at all.
    ///
    /// # Example
    ///
    /// ```no_run
    /// use pgwake::{NewGroup, Worker};
    /// # let broker = pgwake::Broker::connect("")?;
    /// let (videos, chunks, joins) = (broker.queue("videos")?, broker.queue("chunks")?, broker.queue("joins")?);
    /// let worker = Worker::builder(&videos).start(move |video| {
    ///     let parts = (0..100).map(|part| chunks.envelope(format!("{} {part}", video.id())));
    ///     video.follow_up_group(NewGroup::new().members(parts).follower(joins.envelope(video.payload())))?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn follow_up_group(&self, group: NewGroup) -> Result<GroupId> {
        group.check()?;
        let id = match self.store() {
            Some(store) => {
                store.next_group_id(store.default_deadline()).map_err(|error| error.context("staging a group"))?
            }
            // A detached claim has no database, and its follow-ups are only inspected.
            None => GroupId::from(0),
        };
        let (_, tasks) = group.into_tasks(id, true);
        if tasks.is_empty() {
            return Err(Error::invalid("a follow-up group needs a member or a follower"));
        }
        self.follow_up_all(tasks)?;
        Ok(id)
    }
}

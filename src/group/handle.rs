//! The handle to one group.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use super::info::{GroupInfo, GroupState};
use super::statement::GroupTasks;
use crate::admin::{BulkAction, BulkOperation, TaskInfo};
use crate::bounds::{MAX_PAGE_SIZE, check_count};
use crate::broker::Broker;
use crate::db::Deadline;
use crate::db::Executor;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::task::{GroupId, TaskId};
use crate::time::after;
use crate::wake::{PollHint, WaitMode};

/// No notification says that a group has become stuck behind another, so a wait for one that may asks this often.
const STUCK_CHECK: Duration = Duration::from_secs(1);

/// A set of tasks that other tasks can wait for. It finishes once it is closed and every member is done,
/// dead, cancelled, expired or purged. The transaction that makes it succeed also releases its followers.
///
/// The handle is only an id and a broker. Dropping it neither closes nor cancels the group.
///
/// A group that is closed with no members succeeds at once. An open one is never deleted.
///
/// # Transactions
///
/// Changes are counted when their transaction commits, so an open one holds up no ack and no other producer. A refusal
/// can therefore come from your `COMMIT`: if the group finished or was cancelled meanwhile, or if another transaction
/// added the other half of a cycle. Under REPEATABLE READ or SERIALIZABLE, the commit can also fail with SQLSTATE
/// 40001; try the transaction again.
///
/// # Example
///
/// ```no_run
/// use pgwake::NewTask;
/// # let broker = pgwake::Broker::connect("")?;
/// let (imports, reports) = (broker.queue("imports")?, broker.queue("reports")?);
/// let group = broker.open_group()?;
/// for file in ["north.csv", "south.csv"] {
///     imports.enqueue(NewTask::new(file).group(group.id()))?;
/// }
/// reports.enqueue(NewTask::new("summary").after_group(group.id()))?;
/// group.close()?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    broker: Broker,
    id: GroupId,
}

impl Group {
    pub(super) fn new(broker: Broker, id: GroupId) -> Self {
        Self { broker, id }
    }

    /// The id, for [`NewTask::group`](crate::NewTask::group), for
    /// [`NewTask::after_group`](crate::NewTask::after_group) and for other processes.
    pub fn id(&self) -> GroupId {
        self.id
    }

    /// Says that the group has all its members, except those that running members add. Closing it again
    /// does nothing. It first waits for the open transactions that have added members.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such group, and
    /// [`Conflict`](crate::ErrorKind::Conflict) if such a transaction outlasts the broker's timeout.
    pub fn close(&self) -> Result<()> {
        self.store().close_group(self.id).map_err(self.doing("closing"))
    }

    /// Closes the group as part of your transaction.
    pub fn close_in<D>(&self, client: &mut impl Executor<D>) -> Result<()> {
        self.store().close_group_in(client, self.id).map_err(self.doing("closing"))
    }

    /// The group's state and counts, or `None` if the id is wrong or the group was cleaned up. The counts
    /// cost the same however many members there are.
    pub fn info(&self) -> Result<Option<GroupInfo>> {
        self.store().group(self.store().default_deadline(), self.id).map_err(self.doing("reading"))
    }

    /// Blocks until the group has succeeded or [failed](GroupInfo::has_failed), or returns `None` after `timeout`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such group.
    pub fn wait(&self, timeout: Duration) -> Result<Option<GroupInfo>> {
        let (context, deadline) = (self.broker.context(), after(Instant::now(), timeout));
        let waiters = context.notifier.private(self.store().schema.group_topic(self.id), context.poll_backoff);
        context.notifier.start();
        let call_deadline = Deadline { interrupt: Some(waiters.closed()), ..self.store().deadline_at(deadline) };
        let waited: Result<_> = waiters.wait(deadline, WaitMode::Poll, || {
            let info = self.store().group(call_deadline, self.id)?.ok_or_else(Error::unknown_group)?;
            let may_get_stuck = info.has_waiting_members || info.state() == GroupState::Open;
            let hint = if may_get_stuck { PollHint::At(STUCK_CHECK) } else { PollHint::default() };
            Ok(((info.has_succeeded() || info.has_failed()).then_some(info), hint))
        });
        waited.map_err(self.doing("waiting for"))
    }

    /// Closes the group to everyone and [cancels](Broker::cancel) its unfinished members. Returns how many.
    ///
    /// The group then finishes without success. Its followers are cancelled, except those that don't
    /// [require success](crate::NewTask::require_success). A group that has succeeded is left as it is.
    ///
    /// Members are cancelled 500 to a transaction. After an error, call this again to cancel the rest.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such group.
    pub fn cancel(&self) -> Result<u64> {
        self.store().cancel_group(self.id).map_err(self.doing("cancelling"))
    }

    /// Makes the dead members ready again, with all their attempts. Returns how many.
    ///
    /// A finished group becomes unfinished, and its waiting followers run once every member is done. Followers
    /// that were already released or cancelled do not run again.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such group, if it was cancelled, or if a member's
    /// [retry is refused](Broker::retry). The other members have then been retried.
    pub fn retry_dead(&self) -> Result<u64> {
        self.store().retry_dead_members(self.id).map_err(self.doing("retrying the dead members of"))
    }

    /// Counts the members that [`cancel`](Self::cancel) or [`retry_dead`](Self::retry_dead) would change. Once it is
    /// [confirmed](BulkOperation::confirm), the operation does the same, but to no member that it has not counted.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an action other than `Cancel` and `Retry`.
    pub fn dry_run(&self, action: BulkAction) -> Result<BulkOperation> {
        let id = self.id;
        let mark = move |store: &Store| store.mark_group_cancelled(store.default_deadline(), id);
        let (kind, prelude) = match action {
            BulkAction::Cancel => (GroupTasks::Unfinished, Some(Box::new(mark) as _)),
            BulkAction::Retry => (GroupTasks::Dead, None),
            _ => return Err(Error::invalid("a group can only be cancelled or retried")),
        };
        let ids = self.store().all_group_task_ids(id, kind);
        ids.and_then(|ids| BulkOperation::counted(self.broker.store().clone(), action, &ids, prelude))
            .map_err(self.doing("counting the members of"))
    }

    /// The whole [results](crate::Claim::set_result) of the members that are done and have one, by the members' ids.
    ///
    /// They are stored for as long as the group is [kept](crate::NewGroup::keep), with no need for
    /// [`NewTask::keep`](crate::NewTask::keep). Each 10,000 results or 64 MiB get a timeout of their own.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such group.
    pub fn results(&self) -> Result<BTreeMap<TaskId, Vec<u8>>> {
        self.store().group_results(self.id).map_err(self.doing("reading the results of"))
    }

    /// Up to `size` of the dead, cancelled and expired members that are still stored, in the order of their
    /// ids. For the next page, pass the last one's id as `after`. Payloads are cut at 4 KiB.
    ///
    /// # Errors
    ///
    /// A `size` that is not between 1 and 10,000.
    pub fn failures(&self, size: usize, after: Option<TaskId>) -> Result<Vec<TaskInfo>> {
        self.list(GroupTasks::Failed, size, after)
    }

    /// The members that are waiting or running, a page at a time as with [`failures`](Self::failures).
    pub fn unfinished(&self, size: usize, after: Option<TaskId>) -> Result<Vec<TaskInfo>> {
        self.list(GroupTasks::Unfinished, size, after)
    }

    /// The tasks that still wait for the group, a page at a time as with [`failures`](Self::failures).
    pub fn followers(&self, size: usize, after: Option<TaskId>) -> Result<Vec<TaskInfo>> {
        self.list(GroupTasks::Followers, size, after)
    }

    /// The followers that the group has released or cancelled, a page at a time. Those that are done may not be stored.
    pub fn former_followers(&self, size: usize, after: Option<TaskId>) -> Result<Vec<TaskId>> {
        check_count("size", size, MAX_PAGE_SIZE)
            .and_then(|()| self.store().former_followers(self.id, size, after))
            .map_err(self.doing("listing the followers of"))
    }

    fn list(&self, kind: GroupTasks, size: usize, after: Option<TaskId>) -> Result<Vec<TaskInfo>> {
        check_count("size", size, MAX_PAGE_SIZE)
            .and_then(|()| self.store().group_tasks(self.id, kind, size, after))
            .map_err(self.doing("listing the tasks of"))
    }

    fn store(&self) -> &Store {
        self.broker.store()
    }

    fn doing(&self, verb: &'static str) -> impl FnOnce(Error) -> Error {
        move |error| error.context(format_args!("{verb} group {}", self.id))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("id", &self.id).finish_non_exhaustive()
    }
}

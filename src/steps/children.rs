//! Steps that start a task or a group once, and steps that wait for it.

use std::time::Duration;

use super::call::{Call, MAX_STEP_BYTES};
use super::info::StepKind;
use super::promise::RESERVED_PREFIX;
use super::statement::Spawn;
use crate::admin::Outcome;
use crate::error::{Error, Result};
use crate::group::NewGroup;
use crate::lease::Task;
use crate::task::{Envelope, GroupId, TaskId};

/// How a group that a step started has finished, as [`Task::step_join_group`] reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupOutcome {
    has_succeeded: bool,
    results: Vec<(TaskId, Vec<u8>)>,
}

impl GroupOutcome {
    /// Whether every member was done, and the group was not cancelled.
    pub fn has_succeeded(&self) -> bool {
        self.has_succeeded
    }

    /// The ids and [results](crate::Claim::set_result) of the done members that set one, in the order in which they were added.
    pub fn results(&self) -> impl Iterator<Item = (TaskId, &[u8])> {
        self.results.iter().map(|(id, result)| (*id, &**result))
    }
}

impl Task {
    /// Enqueues `child` together with the step, so exactly once, and returns its id. The child lives on if this task ends first.
    ///
    /// A [detached](Self::detached) task adds it to its [follow-ups](Self::follow_ups).
    ///
    /// # Errors
    ///
    /// As for [`step_bytes`](Self::step_bytes) and [`Queue::enqueue`](crate::Queue::enqueue). A child cannot have a dedup
    /// key, which could make it someone else's task.
    pub fn step_spawn(&self, name: &str, child: Envelope) -> Result<TaskId> {
        self.call_step(name, StepKind::Spawn, |call, finished| {
            let id = match finished.and_then(|step| step.child) {
                Some(id) => id,
                None if child.dedup_key().is_some() => return Err(Error::invalid("a child cannot have a dedup key")),
                None => self.spawn(call, Spawn { tasks: vec![child], group: None })?,
            };
            self.journal.lock().child_tasks.push(id);
            Ok(id.into())
        })
    }

    /// As [`step_spawn`](Self::step_spawn), for a closed group with its members and followers.
    ///
    /// # Errors
    ///
    /// As for [`step_bytes`](Self::step_bytes) and [`Broker::enqueue_group`](crate::Broker::enqueue_group).
    pub fn step_spawn_group(&self, name: &str, group: NewGroup) -> Result<GroupId> {
        self.call_step(name, StepKind::Spawn, |call, finished| {
            let id = match finished.and_then(|step| step.child) {
                Some(id) => id,
                None => {
                    group.check()?;
                    let id = self.store().map(|store| store.next_group_id(store.default_deadline())).transpose()?;
                    let (record, tasks) = group.into_tasks(id.unwrap_or(0.into()), true);
                    self.spawn(call, Spawn { tasks, group: Some(record) })?
                }
            };
            self.journal.lock().child_groups.push(id);
            Ok(id.into())
        })
    }

    /// Waits until a task that [`step_spawn`](Self::step_spawn) started is done, dead or cancelled. It suspends this task as
    /// [`step_sleep`](Self::step_sleep) does. To bound the wait, give the child an [expiry](crate::NewTask::expires_in).
    ///
    /// The children of a detached task are done at once, with no result.
    ///
    /// It keeps the child's first ending, also if a dead child is retried later.
    ///
    /// # Errors
    ///
    /// As for `step_sleep`, or a task that this one did not start.
    pub fn step_join(&self, name: &str, child: TaskId) -> Result<Outcome> {
        let is_own = self.journal.lock().child_tasks.contains(&child.get());
        self.join(name, child.get(), is_own, |ending, details| match ending {
            None | Some("done") => Ok(Outcome::Done(details.into())),
            Some("dead") => Ok(Outcome::Dead(String::from_utf8_lossy(details).into())),
            Some("cancelled") => Ok(Outcome::Cancelled),
            Some(word) => Err(Error::unexpected(word)),
        })
    }

    /// As [`step_join`](Self::step_join), for a group that [`step_spawn_group`](Self::step_spawn_group) started.
    ///
    /// # Errors
    ///
    /// As for `step_join`, or results of more than [`MAX_STEP_BYTES`] in all.
    pub fn step_join_group(&self, name: &str, group: GroupId) -> Result<GroupOutcome> {
        let is_own = self.journal.lock().child_groups.contains(&group.get());
        self.join(name, group.get(), is_own, |ending, mut details| {
            let has_succeeded = match ending {
                None | Some("succeeded") => true,
                Some("failed") => false,
                Some("too large") => {
                    return Err(Error::invalid(format!(
                        "the results of group {group} have more than {MAX_STEP_BYTES} bytes (64 MiB)"
                    )));
                }
                Some(word) => return Err(Error::unexpected(word)),
            };
            Ok(GroupOutcome { has_succeeded, results: std::iter::from_fn(|| next_result(&mut details)).collect() })
        })
    }

    fn spawn(&self, call: Call, spawn: Spawn) -> Result<i64> {
        let Some(store) = self.store() else { return self.follow_up_all(spawn.tasks).map(|()| 0) };
        let id = store.store_spawn(call, Spawn { tasks: store.check_batch(spawn.tasks)?, ..spawn })?;
        self.count_stored(&[]);
        Ok(id)
    }

    /// Gives `read` the word for how the child ended, which a detached task lacks, and the details: see children.sql.
    fn join<T>(
        &self,
        name: &str,
        child: i64,
        is_own: bool,
        read: impl FnOnce(Option<&str>, &[u8]) -> Result<T>,
    ) -> Result<T> {
        self.call_step(name, StepKind::Join, |call, finished| {
            let value = match finished {
                Some(step) => step.value,
                None if is_own => self.await_step(
                    call,
                    StepKind::Join,
                    Some(format!("{RESERVED_PREFIX}child:{child}")),
                    Duration::MAX,
                )?,
                None => return Err(Error::invalid(format!("{child} was not started by an earlier step of this task"))),
            };
            let mut parts = value.iter().flat_map(|value| value.splitn(2, |&byte| byte == b'\n'));
            read(parts.next().map(String::from_utf8_lossy).as_deref(), parts.next().unwrap_or_default())
        })
    }
}

/// Takes one member's id and result off the front of `details`.
fn next_result(details: &mut &[u8]) -> Option<(TaskId, Vec<u8>)> {
    let (id, rest) = details.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (result, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    *details = rest;
    Some((i64::from_be_bytes(*id).into(), result.into()))
}

//! What a fetch returns: a task or a batch, held under a lease.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::journal::Journal;
use super::poll_info::PollInfo;
use super::receipt::Receipt;
use super::state::{Lease, Stop};
use crate::bounds::check_size;
use crate::broker::{Keyed, Kind, Plain, Queue};
use crate::error::{Error, Result};
use crate::task::{Envelope, Message, TaskId};

/// Work that is held under a lease: a [`Task`] or a [`Batch`].
///
/// Settle it with [`ack`](Self::ack), [`fail`](Self::fail) or [`release`](Self::release). Dropping it
/// does no I/O: its lease runs out, and it comes again, having spent an attempt.
#[must_use = "settle it with ack, fail or release, or it comes again when its lease ends"]
pub struct Claim<K: Kind> {
    /// This is `None` for a detached claim, which has no database.
    pub(crate) queue: Option<Queue<K>>,
    pub(crate) lease: Arc<Lease>,
    pub(crate) key: String,
    /// A task has exactly one message.
    pub(crate) messages: Vec<Message>,
    pub(crate) info: PollInfo,
    pub(crate) poison_candidate: bool,
    pub(crate) staged: Mutex<Staged>,
    pub(crate) journal: Journal,
}

/// One task of a [`Queue`], held under a lease. See [`Claim`] for all of its methods.
pub type Task = Claim<Plain>;

/// One key's due messages, held under the key's lease. See [`Claim`] for all of its methods.
///
/// It settles as a whole, unless its holder [marks messages as handled](Claim::mark_handled). When a batch of several
/// fails or its lease runs out, each message has spent an attempt. They then come again one at a time, so that only the
/// faulty one ends up dead. For the same reason, a message that is allowed just one attempt always comes alone.
pub type Batch = Claim<Keyed>;

/// What the ack will commit.
#[derive(Clone, Default)]
pub(crate) struct Staged {
    pub result: Option<Vec<u8>>,
    pub follow_ups: Vec<Envelope>,
    pub handled: Option<Handled>,
    pub transaction: Option<AckTransaction>,
    /// Whether `ack_in` has returned an error, which leaves the holder's transaction unable to commit.
    pub ack_in_failed: bool,
}

/// How far a holder has got through its batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handled {
    pub messages: usize,
    /// How many follow-ups had been added by then.
    pub follow_ups: usize,
}

/// How the last call of `ack_transaction` ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AckTransaction {
    Committed,
    /// It was rolled back, or its commit was not confirmed.
    Failed,
}

impl Staged {
    /// Whether the ack needs nothing but the receipt.
    pub fn is_empty(&self) -> bool {
        self.result.is_none() && self.follow_ups.is_empty() && self.transaction.is_none()
    }
}

impl Claim<Plain> {
    /// The id that its enqueue returned.
    pub fn id(&self) -> TaskId {
        self.lease.first
    }

    /// The bytes that were enqueued.
    pub fn payload(&self) -> &[u8] {
        self.messages.first().map_or(&[], Message::payload)
    }
}

impl Claim<Keyed> {
    /// The key, which nobody else holds.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The messages, in order. A fetched batch has at least one.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }
}

impl<K: Kind> Claim<K> {
    /// Which attempt this is, from 1. All messages of a batch are on the same one.
    ///
    /// Attempts count failures in a row, so this is 1 again once a [step](Task::step_bytes) has been stored.
    pub fn attempt(&self) -> u32 {
        self.messages.first().filter(|_| !self.journal.has_advanced()).map_or(1, Message::attempt)
    }

    /// How it came to be fetched.
    pub fn poll_info(&self) -> PollInfo {
        self.info
    }

    /// Declares that you will ack through another driver, and returns the arguments of the SQL function `ack`.
    ///
    /// From now on the task may be acked without this library seeing it. So it takes no result or follow-up,
    /// and an [`ack`](Self::ack) that finds it gone counts as a success. Failing or releasing a task that is
    /// gone is still a [`LeaseLost`](crate::ErrorKind::LeaseLost) error. If no such ack was committed, `ack` or a
    /// handler's `Ok` fails the attempt.
    ///
    /// # Errors
    ///
    /// A [result](Self::set_result) or a [follow-up](Self::follow_up) has been set, which that ack would
    /// leave out. Send those through SQL too.
    pub fn begin_external_ack(&self) -> Result<Receipt> {
        let staged = self.staged.lock();
        if staged.result.is_some() || !staged.follow_ups.is_empty() {
            return Err(Error::invalid("an ack through SQL would leave out the result or follow-ups that were set"));
        }
        self.lease.mark_maybe_acked();
        Ok(self.lease.receipt)
    }

    /// Why the holder should stop, if it should. It does no I/O.
    ///
    /// A cancellation is noticed only while the lease is [being renewed](Queue::with_renewal).
    pub fn stop_requested(&self) -> Option<Stop> {
        self.lease.stop_requested(Instant::now())
    }

    /// Sleeps for `time`.
    ///
    /// # Errors
    ///
    /// Ends early with the reason when the holder is [asked to stop](Self::stop_requested).
    pub fn sleep(&self, time: Duration) -> Result<(), Stop> {
        self.lease.sleep(time)
    }

    /// Sets the result that the ack will store, for tasks whose outcome is [kept](crate::NewTask::keep) and for
    /// [members of groups](crate::Group::results). In a batch, each such message gets it.
    ///
    /// # Errors
    ///
    /// A result over [`MAX_PAYLOAD_BYTES`](crate::MAX_PAYLOAD_BYTES), or a call after `ack_in` or
    /// `begin_external_ack`.
    pub fn set_result(&self, result: impl Into<Vec<u8>>) -> Result<()> {
        let result = result.into();
        check_size("result", &result).and_then(|()| self.check_unacked())?;
        self.staged.lock().result = Some(result);
        Ok(())
    }

    /// Adds a task that the ack will enqueue, in the same transaction. Any other ending discards it.
    ///
    /// This is the hand-off for a [`Worker`](crate::Worker)'s handler.
    ///
    /// # Errors
    ///
    /// A bad key or option, an oversized payload, an envelope from another broker, or a call after `ack_in` or
    /// `begin_external_ack`.
    pub fn follow_up(&self, task: Envelope) -> Result<()> {
        self.follow_up_all(vec![task])
    }

    /// Stages all of the tasks or none.
    pub(crate) fn follow_up_all(&self, tasks: Vec<Envelope>) -> Result<()> {
        let tasks = match self.store() {
            Some(store) => store.check_batch(tasks)?,
            None => tasks.iter().try_for_each(Envelope::check).map(|()| tasks)?,
        };
        self.check_unacked()?;
        self.staged.lock().follow_ups.extend(tasks);
        Ok(())
    }

    /// The database that the claim came from, or `None` if it is detached.
    pub(crate) fn store(&self) -> Option<&crate::store::Store> {
        self.queue.as_ref().map(|queue| &**queue.store())
    }

    pub(crate) fn check_unacked(&self) -> Result<()> {
        self.journal.check_outside_step()?;
        match self.lease.is_maybe_acked() {
            true => Err(Error::invalid("the task may already be acked, so it takes no result or follow-up")),
            false => Ok(()),
        }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }

    pub(crate) fn all_messages(&self) -> &[Message] {
        &self.messages
    }

    /// Forgets the result and the follow-ups, before a handler is run again on the same claim.
    pub(crate) fn discard_staged(&self) {
        let mut staged = self.staged.lock();
        *staged = Staged { transaction: staged.transaction, ..Staged::default() };
    }

    pub(crate) fn bytes(&self) -> usize {
        self.messages.iter().map(|message| message.payload().len()).sum()
    }

    /// Whether this work may have crashed the processes that held it before.
    pub(crate) fn is_poison_candidate(&self) -> bool {
        self.poison_candidate
    }
}

/// Leaves out the payloads, which may be large or private.
impl<K: Kind> fmt::Debug for Claim<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct(if K::KEYED { "Batch" } else { "Task" });
        if K::KEYED {
            out.field("key", &self.key).field("messages", &self.messages.len());
        } else {
            out.field("id", &self.lease.first);
        }
        out.field("attempt", &self.attempt()).finish_non_exhaustive()
    }
}

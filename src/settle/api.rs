//! Ending and extending a claim.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::settlement::{Action, SettleResult, Settlement};
use super::transaction::ACK_AFTER_ROLLBACK;
use crate::bounds::{MAX_ENQUEUE_TASKS, storable};
use crate::broker::Kind;
use crate::db::Deadline;
use crate::db::Executor;
use crate::error::{Error, ErrorKind, Result};
use crate::lease::{AckTransaction, Claim, Staged, Stop};
use crate::store::Store;
use crate::task::{Envelope, Failed};

impl<K: Kind> Claim<K> {
    /// Marks the work as done, with any [result](Self::set_result) and [follow-ups](Self::follow_up).
    /// `Ok` means that this is committed and flushed.
    ///
    /// An ack after the lease has ended is accepted if nobody has claimed the task since. If its reply
    /// is lost, it is retried safely.
    ///
    /// # Errors
    ///
    /// [`LeaseLost`](ErrorKind::LeaseLost) if the task was cancelled or claimed again. The same goes
    /// for every method that settles or extends.
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) after an [`ack_in`](Self::ack_in), an
    /// [`ack_transaction`](Self::ack_transaction) or a [`begin_external_ack`](Self::begin_external_ack) whose
    /// transaction did not commit. The attempt has then failed, since an ack would finish the task without its writes.
    pub fn ack(self) -> Result<()> {
        self.ack_by(Store::default_deadline)
    }

    /// Acks within the deadline that `deadline` gives, so that the acks of one call can share it.
    pub(crate) fn ack_by(self, deadline: impl Fn(&Store) -> Deadline<'static>) -> Result<()> {
        if self.journal.is_suspended() {
            return self.release(Duration::ZERO).and(Err(Error::suspended().context("acking")));
        }
        match self.ack_transaction_state() {
            Some(AckTransaction::Committed) => return Ok(()),
            Some(AckTransaction::Failed) => return Err(Error::invalid(ACK_AFTER_ROLLBACK)),
            None if self.has_tried_own_ack() => return self.confirm_own_ack(deadline),
            None => {}
        }
        let (ack, follow_ups) = self.take_ack();
        self.apply("acking", SettleResult::Done, |store| match follow_ups.is_empty() {
            true => store.settle(deadline(store), ack),
            false => store.hand_off(deadline(store), &ack, follow_ups),
        })
        .map(drop)
    }

    /// Acks and enqueues, to any queues of the same broker, together or not at all. It takes one round trip.
    ///
    /// # Errors
    ///
    /// [`LeaseLost`](ErrorKind::LeaseLost), a bad follow-up, or a call after `ack_in` or
    /// `begin_external_ack`. Nothing is written in any of these cases.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let broker = pgwake::Broker::connect("")?;
    /// # let (payments, orders) = (broker.queue("payments")?, broker.keyed_queue("orders")?);
    /// if let Some(payment) = payments.fetch_blocking(std::time::Duration::MAX)? {
    ///     payment.ack_with([orders.envelope("order-17", "paid")])?;
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn ack_with(self, follow_ups: impl IntoIterator<Item = Envelope>) -> Result<()> {
        self.check_unacked()?;
        self.staged.lock().follow_ups.extend(follow_ups.into_iter().take(MAX_ENQUEUE_TASKS + 1));
        self.ack()
    }

    /// Acks as part of your transaction, so that your writes, your enqueues and the ack commit together.
    ///
    /// It borrows the task, because your transaction may roll back and be tried again. Until that ends,
    /// nobody can take the task over. If the transaction did not commit, a later [`ack`](Self::ack) or a handler's
    /// `Ok` fails the attempt. [`ack_transaction`](Self::ack_transaction) does the whole transaction for you.
    ///
    /// # Errors
    ///
    /// [`LeaseLost`](ErrorKind::LeaseLost), which also aborts your transaction, so that it commits
    /// nothing. Under REPEATABLE READ or SERIALIZABLE, [`Conflict`](ErrorKind::Conflict) if the lease was
    /// renewed, or the key got new messages, since your snapshot: try the transaction again.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # let broker = pgwake::Broker::connect("")?;
    /// # let (signups, mut client) = (broker.queue("signups")?, broker.open_client()?);
    /// if let Some(task) = signups.fetch_blocking(std::time::Duration::MAX)? {
    ///     let mut transaction = client.transaction()?;
    ///     transaction.execute("UPDATE totals SET signups = signups + 1", &[])?;
    ///     task.ack_in(&mut transaction)?;
    ///     transaction.commit()?;
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn ack_in<D>(&self, client: &mut impl Executor<D>) -> Result<()> {
        self.send_ack_in(client).inspect_err(|_| self.staged.lock().ack_in_failed = true)?;
        self.lease.mark_maybe_acked();
        Ok(())
    }

    pub(super) fn send_ack_in<D>(&self, client: &mut impl Executor<D>) -> Result<()> {
        if self.journal.is_suspended() {
            return Err(Error::suspended().context("acking"));
        }
        self.journal.check_outside_step()?;
        let Staged { result, follow_ups, .. } = self.staged.lock().clone();
        let ack = self.lease.settlement(Action::Ack { result });
        self.apply("acking", SettleResult::Done, |store| {
            store.ack_in(client, &ack, follow_ups).map(|()| SettleResult::Done)
        })
        .map(drop)
    }

    /// Records a failure. The task is retried after [a delay](crate::Queue::with_retry_backoff), or is
    /// dead if this was its last attempt. The first 16 KiB of `why` are stored with it.
    ///
    /// Only the text that `why` displays is available here. To store the sources of an error too, such as the
    /// server's message in a `postgres` error, pass [`with_causes(&error)`](crate::with_causes).
    pub fn fail(self, why: impl Display) -> Result<Failed> {
        self.end_in_failure(self.failure(failure_text(why)), SettleResult::Retry)
    }

    /// Records a failure that retrying cannot cure, so the task is dead at once.
    ///
    /// `why` is stored as by [`fail`](Self::fail). In a batch of several messages the faulty one is not known, so
    /// they all come again at once, one at a time.
    pub fn fail_permanently(self, why: impl Display) -> Result<Failed> {
        self.end_in_failure(Action::DeadLetter { error: storable(failure_text(why)) }, SettleResult::Dead)
    }

    /// Gives the work back without spending an attempt, to be due after `delay`.
    ///
    /// With no delay, a task keeps its place in the queue.
    /// Nothing overtakes a batch's messages meanwhile.
    pub fn release(self, delay: Duration) -> Result<()> {
        self.apply("releasing", SettleResult::Retry, |store| self.send(store, Action::Release { delay })).map(drop)
    }

    /// Makes the lease last at least `time` from now. It never shortens it.
    pub fn extend(&self, time: Duration) -> Result<()> {
        let sent = Instant::now();
        self.apply("extending", SettleResult::Done, |store| {
            Ok(if store.extend(self.lease.receipt, time)? { SettleResult::Done } else { SettleResult::Lost })
        })?;
        self.lease.extended(sent, time);
        Ok(())
    }

    /// Takes the staged result and follow-ups, and returns the ack with those follow-ups.
    pub(crate) fn take_ack(&self) -> (Settlement, Vec<Envelope>) {
        let Staged { result, follow_ups, .. } = std::mem::take(&mut *self.staged.lock());
        (self.lease.settlement(Action::Ack { result }), follow_ups)
    }

    pub(crate) fn failure(&self, why: String) -> Action {
        let backoff = self.queue.as_ref().map(|queue| queue.options().retry_backoff).unwrap_or_default();
        Action::Fail { error: storable(why), retry_in: backoff.delay(self.attempt().saturating_sub(1)) }
    }

    fn end_in_failure(&self, action: Action, if_detached: SettleResult) -> Result<Failed> {
        let result = self.apply("failing", if_detached, |store| self.send(store, action))?;
        Ok(match result {
            SettleResult::Dead => Failed::Dead,
            SettleResult::Replaced => Failed::Replaced,
            _ => Failed::Retry,
        })
    }

    /// Fails or releases the claim, except for the messages that were marked as handled.
    fn send(&self, store: &Store, action: Action) -> Result<SettleResult> {
        let action = if self.journal.is_suspended() { Action::Release { delay: Duration::ZERO } } else { action };
        match self.partial_settlement(&action) {
            Some(part) => store.settle_part(&part),
            None => store.settle(store.default_deadline(), self.lease.settlement(action)),
        }
    }

    /// Runs `change` against the store, and turns a lost lease into an error.
    pub(crate) fn apply(
        &self,
        verb: &str,
        if_detached: SettleResult,
        change: impl FnOnce(&Store) -> Result<SettleResult>,
    ) -> Result<SettleResult> {
        let Some(queue) = &self.queue else { return Ok(if_detached) };
        let error = match change(queue.store()) {
            Ok(SettleResult::Lost) => Error::new(ErrorKind::LeaseLost, "it was settled, cancelled or claimed again"),
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        if error.kind() == ErrorKind::LeaseLost {
            self.lease.request_stop(Stop::LeaseLost);
        }
        Err(match K::KEYED {
            true => error.context(format_args!("{verb} key {:?} of queue {:?}", self.key, queue.name())),
            false => error.context(format_args!("{verb} task {} of queue {:?}", self.lease.first, queue.name())),
        })
    }
}

/// The text to store for a failure.
fn failure_text(why: impl Display) -> String {
    let text = format!("{why:#}");
    // The driver's error displays only "db error", which would leave an operator with no clue. The server's message is in
    // its source, which cannot be reached through `Display`.
    if text == "db error" {
        text + " (pass it through pgwake::with_causes to store the server's message)"
    } else {
        text
    }
}

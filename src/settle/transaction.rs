//! Acking in the holder's transaction, and keeping a task from being acked without that transaction's writes.

use super::settlement::{SettleResult, Settlement};
use crate::broker::Kind;
use crate::db::{Deadline, Transactional};
use crate::error::Error;
use crate::lease::{AckTransaction, Claim};
use crate::store::Store;

pub(crate) const ACK_AFTER_ROLLBACK: &str =
    "the transaction of ack_transaction failed, so the task cannot be acked without it";

const ACK_NOT_COMMITTED: &str = "the transaction that was to ack the task did not commit, so its writes are missing";

impl<K: Kind> Claim<K> {
    /// Runs `body` in a transaction on `client`, acks in that transaction, and commits. So your writes, any
    /// [result](Self::set_result) and [follow-ups](Self::follow_up), and the ack take effect together or not at all.
    ///
    /// `client` is a `postgres::Client`, or with the feature `diesel` a `PgConnection` that is not in a transaction.
    ///
    /// After an error you may call it again. Until such a call succeeds, the task cannot be acked: if a
    /// worker's handler ignores the error and returns `Ok`, the attempt fails.
    ///
    /// # Errors
    ///
    /// The error of `body`, of the driver, or of [`ack_in`](Self::ack_in). The transaction is then rolled back,
    /// and what `body` set on the task is discarded. Only a connection that breaks during the commit leaves
    /// open whether it committed, and in either case the writes and the ack agree.
    ///
    /// # Example
    ///
    /// ```no_run
    /// use pgwake::{Failure, Task, postgres::Client};
    ///
    /// fn count_signup(task: &Task, client: &mut Client) -> Result<(), Failure> {
    ///     task.ack_transaction(client, |transaction| {
    ///         transaction.execute("UPDATE totals SET signups = signups + 1", &[])?;
    ///         Ok(())
    ///     })
    /// }
    /// ```
    pub fn ack_transaction<T, E, C, D>(
        &self,
        client: &mut C,
        body: impl FnOnce(&mut C::Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        C: Transactional<D>,
        E: From<Error> + From<C::Error>,
    {
        let before = {
            let mut staged = self.staged.lock();
            if staged.transaction == Some(AckTransaction::Committed) {
                return Err(Error::invalid("the task has already been acked by ack_transaction").into());
            }
            // The transaction counts as failed until it commits, so that a panic in `body` cannot be followed by an ack.
            staged.transaction = Some(AckTransaction::Failed);
            staged.clone()
        };
        let result = client.transact(|transaction| {
            let value = body(transaction)?;
            self.send_ack_in(transaction)?;
            Ok(value)
        });
        match result {
            Ok(_) => {
                self.lease.mark_maybe_acked();
                self.staged.lock().transaction = Some(AckTransaction::Committed);
            }
            Err(_) => *self.staged.lock() = before,
        }
        result
    }

    pub(crate) fn ack_transaction_state(&self) -> Option<AckTransaction> {
        self.staged.lock().transaction
    }

    /// Whether `ack_in` or `begin_external_ack` was called. Only the database knows whether that ack was committed.
    pub(crate) fn has_tried_own_ack(&self) -> bool {
        self.lease.is_maybe_acked() || self.staged.lock().ack_in_failed
    }

    /// What is sent in place of an ack once the holder has tried its own: a failure, unless that ack was committed.
    pub(crate) fn failure_unless_acked(&self) -> Settlement {
        let failure = self.lease.settlement(self.failure(ACK_NOT_COMMITTED.into()));
        if self.lease.is_maybe_acked() { failure.unless_acked() } else { failure }
    }

    pub(super) fn confirm_own_ack(&self, deadline: impl Fn(&Store) -> Deadline<'static>) -> Result<(), Error> {
        let settle = |store: &Store| match store.settle(deadline(store), self.failure_unless_acked())? {
            result @ (SettleResult::Done | SettleResult::Lost) => Ok(result),
            _ => Err(Error::invalid(ACK_NOT_COMMITTED)),
        };
        self.apply("acking", SettleResult::Done, settle).map(drop)
    }
}

//! Settling only the messages of a batch that were handled.

use super::partial_statement::PartialSettlement;
use super::settlement::{Action, Settlement};
use crate::broker::{Keyed, Kind};
use crate::lease::{Claim, Handled, Staged};
use crate::task::Message;

impl Claim<Keyed> {
    /// Calls `handle` for each message in order, and [marks](Self::mark_handled) each as handled when that
    /// returns `Ok`. So after a failure or a panic, only the message at fault is blamed.
    ///
    /// # Errors
    ///
    /// The first error of `handle`.
    ///
    /// # Example
    ///
    /// ```
    /// use pgwake::{Batch, Failure};
    ///
    /// fn deliver(batch: &Batch) -> Result<(), Failure> {
    ///     batch.try_each(|message| Ok(println!("{}", std::str::from_utf8(message.payload())?)))
    /// }
    ///
    /// let batch = Batch::detached("customer-17", [&b"created"[..], b"\xff", b"paid"]);
    /// assert!(deliver(&batch).is_err());
    /// assert_eq!(batch.unhandled().len(), 2);
    /// ```
    pub fn try_each<E>(&self, mut handle: impl FnMut(&Message) -> Result<(), E>) -> Result<(), E> {
        let first = self.messages.len() - self.unhandled().len();
        for (index, message) in self.messages.iter().enumerate().skip(first) {
            self.note_handled(index);
            handle(message)?;
        }
        self.note_handled(self.messages.len());
        Ok(())
    }

    /// Notes that `message` and all before it are done, with the follow-ups added so far. It does no I/O.
    ///
    /// If the batch then fails or is released, those messages are acked all the same. The failure applies to
    /// the next message alone, and the ones after that come again without having spent an attempt. A failure
    /// after the last message was marked fails the batch as a whole. A message from another batch is ignored.
    pub fn mark_handled(&self, message: &Message) {
        if let Some(index) = self.messages.iter().position(|own| own.id() == message.id()) {
            self.note_handled(index + 1);
        }
    }

    /// The messages that have not been [marked as handled](Self::mark_handled).
    pub fn unhandled(&self) -> &[Message] {
        let handled = self.staged.lock().handled.map_or(0, |handled| handled.messages);
        self.messages.get(handled..).unwrap_or_default()
    }
}

impl<K: Kind> Claim<K> {
    /// Notes that the first `count` messages are done, and that a failure is the fault of the next.
    pub(crate) fn note_handled(&self, count: usize) {
        if K::KEYED {
            let mut staged = self.staged.lock();
            if staged.handled.is_none_or(|handled| handled.messages < count) {
                staged.handled = Some(Handled { messages: count, follow_ups: staged.follow_ups.len() });
            }
        }
    }

    /// The request that applies `action` to the first unhandled message, if the holder has noted its progress.
    pub(crate) fn partial_settlement(&self, action: &Action) -> Option<PartialSettlement> {
        let staged = self.staged.lock();
        let Staged { handled, result, follow_ups, .. } = &*staged;
        let handled = (*handled)?;
        let culprit = self.messages.get(handled.messages).filter(|_| self.messages.len() > 1)?;
        Some(PartialSettlement {
            settlement: Settlement::new(self.lease.receipt, culprit.id(), action.clone()),
            result: result.clone(),
            follow_ups: follow_ups.iter().take(handled.follow_ups).cloned().collect(),
        })
    }
}

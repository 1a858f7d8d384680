//! Runs a closure on one of the pool's connections, within a deadline and with retries.

use std::sync::Arc;

use super::reply::ReplySlot;
use super::threads::{Job, Pool, Urgency};
use crate::db::connection::Connection;
use crate::db::retry::{Deadline, Retry};
use crate::error::Result;

impl Pool {
    /// Runs `body` on a connection thread, and again after each transient error that `retry` allows.
    ///
    /// Its second argument is true if the reply to an earlier try was lost, so that try may have committed.
    pub fn run<T: Send + 'static>(
        &self,
        deadline: Deadline<'_>,
        retry: Retry,
        urgency: Urgency,
        body: impl Fn(&mut Connection, bool) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        self.run_with_undo(deadline, retry, urgency, body, |_, _| {})
    }

    /// Like [`run`](Self::run), but a result that arrives after the caller has given up is passed to `undo`.
    pub(super) fn run_with_undo<T: Send + 'static>(
        &self,
        deadline: Deadline<'_>,
        retry: Retry,
        urgency: Urgency,
        body: impl Fn(&mut Connection, bool) -> Result<T> + Send + Sync + 'static,
        undo: impl Fn(&mut Connection, T) + Send + Sync + 'static,
    ) -> Result<T> {
        let closures = Arc::new((body, undo));
        deadline.retry(retry, |until, in_doubt| {
            let attempt = Arc::new(Attempt { closures: closures.clone(), in_doubt, reply: ReplySlot::new() });
            let job: Arc<dyn Job> = attempt.clone();
            self.submit(job.clone(), urgency);
            attempt.reply.wait(deadline, until, || self.replace_stalled()).inspect_err(|_| self.withdraw(&job))
        })
    }
}

/// One try of a closure.
struct Attempt<B, U, T> {
    closures: Arc<(B, U)>,
    in_doubt: bool,
    reply: ReplySlot<T>,
}

impl<B, U, T> Job for Attempt<B, U, T>
where
    B: Fn(&mut Connection, bool) -> Result<T> + Send + Sync,
    U: Fn(&mut Connection, T) + Send + Sync,
    T: Send,
{
    fn run(&self, connection: Result<&mut Connection>) {
        let (body, undo) = &*self.closures;
        match connection {
            _ if !self.reply.mark_sent() => {}
            Ok(connection) => {
                if let Some(unwanted) = self.reply.answer(body(connection, self.in_doubt)) {
                    undo(connection, unwanted);
                }
            }
            Err(error) => drop(self.reply.answer(Err(error))),
        }
    }

    fn has_more(&self) -> bool {
        false
    }
}

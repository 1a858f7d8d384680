//! Waiting for a task to end.

use std::time::{Duration, Instant};

use crate::broker::Broker;
use crate::db::Deadline;
use crate::error::Result;
use crate::task::TaskId;
use crate::time::after;
use crate::wake::{PollHint, WaitMode};

/// How a task ended, as [`Broker::wait`](crate::Broker::wait) reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It was acked, with this result; empty if it had none.
    Done(Vec<u8>),
    /// It is dead, with this last error.
    Dead(String),
    /// It was cancelled.
    Cancelled,
}

impl Broker {
    /// Blocks until a task is done, dead or cancelled, or returns `None` after `timeout`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the task has no outcome to wait for: it was enqueued without
    /// [`keep`](crate::NewTask::keep), its outcome has expired, or the id is wrong.
    ///
    /// # Example
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use pgwake::{NewTask, Outcome};
    /// # let broker = pgwake::Broker::connect("")?;
    /// let request = broker.queue("thumbnails")?.enqueue(NewTask::new("cat.png").keep(Duration::from_secs(60)))?;
    /// if let Some(Outcome::Done(thumbnail)) = broker.wait(request.id(), Duration::from_secs(10))? {
    ///     println!("{} bytes", thumbnail.len());
    /// }
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn wait(&self, id: TaskId, timeout: Duration) -> Result<Option<Outcome>> {
        let deadline = after(Instant::now(), timeout);
        let waiters =
            self.context().notifier.private(self.store().schema.outcome_topic(id), self.context().poll_backoff);
        self.context().notifier.start();
        let call_deadline = Deadline { interrupt: Some(waiters.closed()), ..self.store().deadline_at(deadline) };
        let waited: Result<_> = waiters
            .wait(deadline, WaitMode::Poll, || Ok((self.store().outcome(call_deadline, id)?, PollHint::default())));
        waited.map_err(|error| error.context(format_args!("waiting for task {id}")))
    }
}

//! Typed jobs: a name and default options for a payload type.

use std::time::Duration;

use serde::Serialize;

use crate::backoff::Backoff;
use crate::error::Result;
use crate::task::NewTask;

/// A payload type with a name, by which a [`Router`](crate::Router) finds its handler. Needs the `json` feature.
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use pgwake::{Job, NewTask};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct SendEmail { to: String }
///
/// impl Job for SendEmail {
///     const NAME: &'static str = "send_email";
///     const MAX_ATTEMPTS: Option<u32> = Some(5);
///     const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));
/// }
///
/// let task = NewTask::job(&SendEmail { to: "ann@example.com".into() })?;
/// # Ok::<(), pgwake::Error>(())
/// ```
pub trait Job {
    /// The name that is stored with each task. Tasks that are waiting keep the old one if you change it.
    const NAME: &'static str;

    /// The names that this job has had before. A router passes their tasks to the same handler.
    const FORMER_NAMES: &'static [&'static str] = &[];

    /// The one queue whose workers know this job. An enqueue of [`NewTask::job`] to any other is refused.
    const QUEUE: Option<&'static str> = None;

    /// The [`max_attempts`](NewTask::max_attempts) that [`NewTask::job`] starts with.
    const MAX_ATTEMPTS: Option<u32> = None;

    /// The [`priority`](NewTask::priority) that [`NewTask::job`] starts with.
    const PRIORITY: Option<i16> = None;

    /// How long the handler may run, in place of its queue's [timeout](crate::PoolBuilder::timeout).
    const TIMEOUT: Option<Duration> = None;

    /// The delays before retries, in place of its queue's [backoff](crate::Queue::with_retry_backoff).
    const BACKOFF: Option<Backoff> = None;
}

impl NewTask {
    /// A task with `job` as its JSON payload, and with the name and defaults of its type. Needs the `json` feature.
    ///
    /// # Errors
    ///
    /// [`Payload`](crate::ErrorKind::Payload) if `job` has no JSON form.
    pub fn job<J: Job + Serialize>(job: &J) -> Result<Self> {
        let mut task = Self::json(job)?.job_name(J::NAME).with(|options| options.only_queue = J::QUEUE);
        (task.max_attempts, task.priority) = (J::MAX_ATTEMPTS, J::PRIORITY);
        Ok(task)
    }
}

//! Running a queue's tasks on the calling thread, for users' tests.

use std::time::Duration;

use crate::broker::{Kind, Queue};
use crate::error::{Error, Result};
use crate::task::TaskId;
use crate::worker::{Decision, Ending, Handler, Private, catch_panic, ending_of, error_of, keep_values};

/// These end a test whose tasks keep making new ones.
const MAX_CALLS: usize = 100_000;
const MAX_SKIPS: usize = 1000;

/// One call of a handler by [`Queue::run_inline`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InlineRun {
    id: TaskId,
    job_name: Option<String>,
    ending: Ending,
    error: Option<String>,
}

impl InlineRun {
    /// The task, the batch's first message, or the message at fault.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Its job name.
    pub fn job_name(&self) -> Option<&str> {
        self.job_name.as_deref()
    }

    /// What became of it.
    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// Why it failed, if it did.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }
}

impl<K: Kind> Queue<K> {
    /// Runs `handler` on this thread, one task at a time, until no task is ready. This is meant for tests.
    ///
    /// Tasks are settled as a worker settles them, and a follow-up to this queue runs too. A failure or panic of
    /// the handler is no error here: it shows in the returned list, which has an element for each call.
    ///
    /// # Errors
    ///
    /// A bad option or route, or a queue that still has ready tasks after 100,000 calls.
    ///
    /// # Example
    ///
    /// ```no_run
    /// use pgwake::{Ending, Task};
    /// # let emails = pgwake::Broker::connect("")?.queue("emails")?;
    ///
    /// emails.enqueue("ann@example.com")?;
    /// let runs = emails.run_inline(&|task: &Task| Ok(assert_eq!(task.payload(), b"ann@example.com")))?;
    /// assert_eq!(runs[0].ending(), Ending::Done);
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn run_inline(&self, handler: &impl Handler<K>) -> Result<Vec<InlineRun>> {
        keep_values(|| self.run_ready(handler))
    }

    fn run_ready(&self, handler: &impl Handler<K>) -> Result<Vec<InlineRun>> {
        handler.check(Private).map_err(self.doing("running"))?;
        let (queue, mut runs) = (self.clone().with_renewal(true), Vec::new());
        while let Some(claim) = queue.fetch_blocking(Duration::ZERO)? {
            if runs.len() == MAX_CALLS {
                claim.release(Duration::ZERO)?;
                return Err(self.doing("running")(Error::invalid(format!(
                    "tasks are still ready after {MAX_CALLS} calls"
                ))));
            }
            let Decision { id, request, .. } = Decision::new(&claim, catch_panic(|| handler.handle(&claim)));
            let result = request.send(self.store()).map_err(self.doing("settling a task of"))?;
            let message = claim.all_messages().iter().find(|message| message.id() == id);
            let ending = ending_of(request.settlement(), result, true);
            runs.push(InlineRun {
                id,
                job_name: message.and_then(|message| message.job_name()).map(String::from),
                ending,
                error: error_of(request.settlement(), ending).map(String::from),
            });
        }
        Ok(runs)
    }

    /// As [`run_inline`](Self::run_inline), but whenever no task is ready it [skips the delays](Self::make_due)
    /// and goes on. So it ends when every task is done or dead, without waiting for any retry.
    ///
    /// # Errors
    ///
    /// As for `run_inline`, or a queue that still has delayed tasks after 1,000 skips.
    pub fn drain_inline(&self, handler: &impl Handler<K>) -> Result<Vec<InlineRun>> {
        keep_values(|| self.run_all(handler))
    }

    fn run_all(&self, handler: &impl Handler<K>) -> Result<Vec<InlineRun>> {
        let mut runs = Vec::new();
        for _ in 0..MAX_SKIPS {
            runs.append(&mut self.run_ready(handler)?);
            // A retry can come due by itself between the last fetch and the skip, so one more pass makes sure.
            if self.make_due()? == 0 {
                let late = self.run_ready(handler)?;
                if late.is_empty() {
                    return Ok(runs);
                }
                runs.extend(late);
            }
        }
        Err(self.doing("draining")(Error::invalid(format!("tasks are still delayed after {MAX_SKIPS} skips"))))
    }

    /// Makes every task that waits for a delay or a retry due now, in the order in which they would have come
    /// due. Returns how many. It takes one transaction however many there are, so it is meant for tests.
    pub fn make_due(&self) -> Result<u64> {
        self.store().make_due(self.name(), K::KEYED).map_err(self.doing("skipping the delays of"))
    }
}

//! Running a queue's tasks on the calling thread, for users' tests.

use std::time::Duration;

use crate::admin::{Filter, TaskInfo, WaitReason};
use crate::broker::{Kind, Queue};
use crate::error::{Error, Result};
use crate::task::{State, TaskId};
use crate::worker::{AnyHandler, Decision, Ending, catch_panic, ending_of, error_of, keep_values};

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
    pub fn run_inline(&self, handler: &impl AnyHandler<K>) -> Result<Vec<InlineRun>> {
        keep_values(|| self.run_ready(handler))
    }

    fn run_ready(&self, handler: &impl AnyHandler<K>) -> Result<Vec<InlineRun>> {
        handler.form().check().map_err(self.doing("running"))?;
        let (queue, mut runs) = (self.clone().with_renewal(true), Vec::new());
        while let Some(claim) = queue.fetch_blocking(Duration::ZERO)? {
            if runs.len() == MAX_CALLS {
                claim.release(Duration::ZERO)?;
                return Err(self.doing("running")(Error::invalid(format!(
                    "tasks are still ready after {MAX_CALLS} calls"
                ))));
            }
            let Decision { subject, request } =
                Decision::new(&claim, catch_panic(|| handler.form().handle_one(&claim)));
            let result = request.send(self.store()).map_err(self.doing("settling a task of"))?;
            let ending = ending_of(request.settlement(), result, true);
            runs.push(InlineRun {
                id: subject.id,
                job_name: subject.job_name().map(String::from),
                ending,
                error: error_of(request.settlement(), ending).map(String::from),
            });
        }
        Ok(runs)
    }

    /// As [`run_inline`](Self::run_inline), but whenever no task is ready it [skips the delays](Self::make_due)
    /// and goes on. So it ends when every task is done or dead, without waiting for any retry. It does wait for a
    /// rate limit or a hold. It skips the sleeps of steps, and once nothing else is left, their waits time out.
    ///
    /// # Errors
    ///
    /// As for `run_inline`, a queue that still has delayed tasks after 1,000 skips, or a task that cannot run here. Such
    /// a task is paused, waits for a group's members in another queue, runs elsewhere, or is held back for longer than
    /// the broker's [timeout](crate::BrokerBuilder::timeout).
    pub fn drain_inline(&self, handler: &impl AnyHandler<K>) -> Result<Vec<InlineRun>> {
        keep_values(|| self.run_all(handler))
    }

    fn run_all(&self, handler: &impl AnyHandler<K>) -> Result<Vec<InlineRun>> {
        let refuse = |problem: String| self.doing("draining")(Error::invalid(problem));
        let (mut runs, mut skips, mut stuck) = (Vec::new(), 0, None);
        loop {
            let ran = self.run_ready(handler)?;
            stuck = stuck.filter(|_| ran.is_empty());
            runs.extend(ran);
            if self.make_due()? > 0
                || (!K::KEYED && self.store().time_out_waits(self.name()).map_err(self.doing("draining"))?)
            {
                skips += 1;
                if skips == MAX_SKIPS {
                    return Err(refuse(format!("tasks are still delayed after {MAX_SKIPS} skips")));
                }
                continue;
            }
            let Some(left) = self.first_unfinished_task().map_err(self.doing("draining"))? else { return Ok(runs) };
            let held_back = self.store().task_held_back(left.id()).map_err(self.doing("draining"))?;
            match held_back.and_then(|rule| rule.remaining()).filter(|&time| time <= self.store().timeout) {
                Some(time) => std::thread::sleep(time),
                // A retry or a permit may have come since the last fetch, so a task gets a second pass.
                None if stuck.replace(left.id()) != Some(left.id()) => {}
                None => {
                    let rule = held_back.map(|rule| format!("{rule} keeps it back"));
                    let why = rule.or(left.wait_reason().map(|reason| reason.to_string()));
                    let why = why.as_deref().unwrap_or("it is running elsewhere");
                    return Err(refuse(format!("task {} cannot run, because {why}", left.id())));
                }
            }
        }
    }

    /// A task of this queue and kind that has yet to run or end. One that has expired never runs.
    fn first_unfinished_task(&self) -> Result<Option<TaskInfo>> {
        let filter = Filter::new().queue(self.name()).state(State::Ready).state(State::Scheduled).state(State::Running);
        let is_left =
            |task: &TaskInfo| task.key().is_some() == K::KEYED && task.wait_reason() != Some(WaitReason::Expired);
        let mut after = None;
        loop {
            let page = self.store().search(&filter, 10, after)?;
            after = page.next_cursor();
            let left = page.tasks.into_iter().find(is_left);
            if left.is_some() || after.is_none() {
                return Ok(left);
            }
        }
    }

    /// Makes every task that waits for a delay, a retry or a step's sleep due now, in the order in which they would have come
    /// due. Returns how many. It takes one transaction however many there are, so it is meant for tests.
    pub fn make_due(&self) -> Result<u64> {
        self.store().make_due(self.name(), K::KEYED).map_err(self.doing("skipping the delays of"))
    }
}

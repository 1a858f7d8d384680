//! What a job knows of its task.

use pgwake::{Batch, Claim, Keyed, Kind, Message, Plain, Task, TaskId};

use super::streams::capture::Transcript;

/// A task or a keyed message.
pub struct Job<'a, K: Kind> {
    pub claim: &'a Claim<K>,
    pub id: TaskId,
    pub queue: &'a str,
    pub key: &'a str,
    pub payload: &'a [u8],
    /// Its input's number in a run, and otherwise its task's id.
    pub number: u64,
    /// Where a run wants its output.
    pub transcript: Option<&'a Transcript>,
    /// A keyed message has none, since it cannot have steps.
    pub step_token: Option<i64>,
}

impl<'a> Job<'a, Plain> {
    pub fn of_task(queue: &'a str, task: &'a Task) -> Self {
        let (id, number) = (task.id(), task.id().get().unsigned_abs());
        Self {
            claim: task,
            id,
            queue,
            key: "",
            payload: task.payload(),
            number,
            transcript: None,
            step_token: Some(task.step_token()),
        }
    }
}

impl<'a> Job<'a, Keyed> {
    pub fn of_message(queue: &'a str, batch: &'a Batch, message: &'a Message) -> Self {
        let (id, number) = (message.id(), message.id().get().unsigned_abs());
        Self {
            claim: batch,
            id,
            queue,
            key: batch.key(),
            payload: message.payload(),
            number,
            transcript: None,
            step_token: None,
        }
    }
}

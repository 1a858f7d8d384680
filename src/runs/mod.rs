//! The record behind `pgwake run`: a list of inputs, a job for each, and what has become of them.
//!
//! A run has a queue, whose tasks hand its jobs to any number of processes. But only the record says what is done,
//! so cancelling, purging or acking those tasks never makes an input count as done.
//!
//! Each process [opens](Run::open) the run, [lists](Run::list) its inputs, and [serves](Run::pool) the queue. Its
//! handler [records](Run::record) how each job ended, and the worker stores that before it settles the job's task.
//! An input is known by its bytes and by how many equal ones came before it in its list. It keeps the number that it
//! got when it was first listed.
//!
//! It is public only because the command is a crate of its own. It is no part of the API, and may change in any release.

mod calls;
mod ended;
mod jobs;
mod list;
mod output;
mod progress;
mod session;

pub use ended::{EndedJob, OutputPart, Shown, StoredOutput};
pub use list::{InputState, Line, Listed, NewInput};
pub use output::JobResult;
pub use progress::RunInfo;
pub use session::{Role, Run, RunOptions};

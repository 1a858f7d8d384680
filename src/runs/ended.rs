//! What is recorded of a job that has ended.

use std::fmt;

use crate::task::TaskId;

/// A job that has succeeded, or failed for good.
#[derive(Debug)]
pub struct EndedJob {
    /// Its [number](super::Run::number_of).
    pub number: u64,
    /// Its task.
    pub task: TaskId,
    /// Why it failed, if it did.
    pub error: Option<String>,
    /// As [`NewInput::stamp`](super::NewInput::stamp), but taken after the job, which may have edited the file.
    pub stamp: Option<Vec<u8>>,
    /// The names, as in a stamp, of the files that changed while it ran, each with whether it existed before.
    pub written: Vec<(Vec<u8>, bool)>,
    /// What it wrote.
    pub output: StoredOutput,
    /// Where that was printed, if it was.
    pub shown: Option<Shown>,
}

/// Where output was printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shown {
    /// A number that stands for a file or a terminal, or 0 for a place that keeps nothing, such as a pipe.
    pub place: i64,
    /// The length of that file afterwards.
    pub length: u64,
}

/// The next bytes of a job's two streams.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OutputPart {
    /// Standard output.
    pub stdout: Vec<u8>,
    /// Standard error.
    pub stderr: Vec<u8>,
}

/// A job's output, ready to be [recorded](super::Run::record).
#[derive(Debug)]
pub struct StoredOutput {
    pub(super) first: OutputPart,
    /// The id and the number of the further parts, which are in the database already.
    pub(super) id: Option<i64>,
    pub(super) parts: i32,
}

impl fmt::Debug for OutputPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutputPart").field("stdout", &self.stdout.len()).field("stderr", &self.stderr.len()).finish()
    }
}

//! Exit statuses, and the report of an error.

use std::fmt;
use std::process::ExitCode;

use crate::output;

/// Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Error = 1,
    Usage = 2,
    /// The awaited task is dead, or the emptied queue has dead tasks or followers that wait for their retry.
    Dead = 3,
    /// The awaited task was cancelled.
    Cancelled = 4,
    /// The wait ended before the task did, or the worker stopped before its queue was empty.
    Unfinished = 5,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// Wrong usage that the argument parser cannot see. The message is a `&'static str` or a `String`.
#[derive(Debug)]
pub struct Usage<T = &'static str>(pub T);

impl<T: fmt::Display> fmt::Display for Usage<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: fmt::Display + fmt::Debug> std::error::Error for Usage<T> {}

pub fn report(error: &anyhow::Error) -> Exit {
    output::say(format_args!("error: {}", describe(error)));
    if error.is::<Usage>() || error.is::<Usage<String>>() { Exit::Usage } else { Exit::Error }
}

/// An error followed by its causes. The library's errors already include theirs.
pub fn describe(error: &anyhow::Error) -> String {
    let depth = error.chain().position(|cause| cause.is::<pgwake::Error>()).map_or(usize::MAX, |index| index + 1);
    Vec::from_iter(error.chain().take(depth).map(ToString::to_string)).join(": ")
}

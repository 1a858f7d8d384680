//! Where a placeholder stands in a shell's script.

use std::ops::Range;

use super::placeholder::Candidate;
use super::programs::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quoting {
    None,
    Single,
    /// Double quotes, or a here-document that is expanded.
    Double,
    /// No reference to a variable would stand for exactly its value here.
    Unusable,
}

/// A candidate for a placeholder, and its surroundings.
pub struct Site {
    pub candidate: Candidate,
    pub quoting: Quoting,
    pub role: Role,
    /// The text, with its quotes, of the argument that consists of this placeholder alone.
    pub argument: Option<Range<usize>>,
}

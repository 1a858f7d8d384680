//! Helps users to test their handlers.

mod detached;
mod inline;

pub use inline::InlineRun;

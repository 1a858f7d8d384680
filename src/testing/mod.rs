//! Helps users to test their handlers.

mod detached;
mod inline;

pub use detached::DetachedBuilder;
pub use inline::InlineRun;

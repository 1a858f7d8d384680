//! What operators do: count, search, cancel, retry and purge.

mod attempt;
mod bulk;
mod bulk_statement;
mod control;
mod cursor;
mod failures;
mod filter;
mod info;
mod inspect;
mod queue;
mod reschedule;
mod reschedule_statement;
mod search;
mod stats;

pub use attempt::{Attempt, WaitReason};
pub use bulk::{BulkAction, BulkOperation};
pub use cursor::Cursor;
pub use failures::{FailureGroup, FailureReport};
pub use filter::{Filter, MAX_SEARCH_TASKS};
pub use info::{Health, Outcome, QueueInfo, Stats, TaskInfo};
pub use queue::Page;
pub use reschedule::Reschedule;

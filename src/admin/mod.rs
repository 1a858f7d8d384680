//! What operators do: count, search, cancel, retry and purge.

mod attempt;
mod bloat;
mod bulk;
mod bulk_action;
mod bulk_statement;
mod control;
mod correction;
mod cursor;
mod erase;
mod failures;
mod filter;
mod inspect;
mod outcome;
mod page;
mod queue;
mod queue_info;
mod reschedule;
mod reschedule_statement;
mod search;
mod stats;
mod task;
mod task_info;
#[cfg(feature = "web")]
mod unchanged;
mod unfinished;

pub use attempt::{Attempt, WaitReason};
pub use bulk::BulkOperation;
pub use bulk_action::BulkAction;
pub use correction::Correction;
pub use cursor::Cursor;
pub use failures::{FailureGroup, FailureReport};
pub use filter::{Filter, MAX_SEARCH_TASKS};
pub use outcome::Outcome;
pub use page::Page;
pub use queue_info::QueueInfo;
pub use reschedule::Reschedule;
pub use task_info::TaskInfo;

//! What operators ask of a running system: searches, failures, workers and metrics, and bulk repairs.

mod attempt;
mod bulk;
mod failures;
mod filter;
mod metrics;
mod series;
mod workers;

pub use attempt::{Attempt, WaitReason};
pub use bulk::{BulkAction, BulkOperation};
pub use failures::{FailureGroup, FailureReport};
pub use filter::{Filter, MAX_SEARCH_TASKS};
pub use metrics::{Histogram, JobMetrics, TaskCounts};
pub use series::{Series, SeriesPoint};
pub use workers::WorkerInfo;

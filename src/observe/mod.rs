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
pub use filter::{Filter, SEARCH_BOUND};
pub use metrics::{Counts, Histogram, JobMetrics};
pub use series::{Point, Series};
pub use workers::WorkerInfo;

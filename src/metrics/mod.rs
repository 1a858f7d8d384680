//! What monitoring reads: counts and histograms of jobs, time series, and the list of workers.

mod jobs;
mod series;
mod statement;
mod workers;
mod workers_statement;

pub use jobs::{Histogram, JobMetrics, TaskCounts};
pub use series::{Series, SeriesPoint};
pub use workers::WorkerInfo;

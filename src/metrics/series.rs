//! Throughput, backlog and age over time, for charts.

use std::time::{Duration, SystemTime};

use super::jobs::{TaskCounts, check_scope};
use crate::broker::Broker;
use crate::error::Result;

/// How long a sample of the backlog stands in for missing ones. Idle consumers take one about every 30 s.
const SAMPLE_LIFE: Duration = Duration::from_secs(45);

/// One interval of a [`Series`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeriesPoint {
    pub(crate) at: SystemTime,
    pub(crate) counts: TaskCounts,
    pub(crate) backlog: Option<u64>,
    pub(crate) backlog_age: Option<Duration>,
    pub(crate) running: Option<u64>,
}

impl SeriesPoint {
    /// When the interval starts.
    pub fn at(&self) -> SystemTime {
        self.at
    }

    /// The tasks and attempts that ended in it.
    pub fn counts(&self) -> TaskCounts {
        self.counts
    }

    /// The highest backlog that was sampled in it. It is `None` if no process took a sample.
    pub fn backlog(&self) -> Option<u64> {
        self.backlog
    }

    /// The highest age of the backlog that was sampled in it.
    pub fn backlog_age(&self) -> Option<Duration> {
        self.backlog_age
    }

    /// The highest number of running tasks that was sampled in it.
    pub fn running(&self) -> Option<u64> {
        self.running
    }
}

/// Evenly spaced points up to the present, from [`Broker::series`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Series {
    pub(crate) step: Duration,
    pub(crate) points: Vec<SeriesPoint>,
}

impl Series {
    /// The length of each interval.
    pub fn step(&self) -> Duration {
        self.step
    }

    /// The points, oldest first, with no interval left out. The last interval has not ended yet.
    pub fn points(&self) -> &[SeriesPoint] {
        &self.points
    }

    /// Repeats each sample in the intervals soon after it that have none, so that only outages are gaps.
    fn fill_short_gaps(mut self) -> Self {
        let (life, mut sampled) = (SAMPLE_LIFE.max(self.step), None::<SeriesPoint>);
        for point in &mut self.points {
            if point.backlog.is_some() {
                sampled = Some(*point);
            } else if let Some(last) = sampled.filter(|last| point.at <= last.at + life) {
                *point = SeriesPoint { at: point.at, counts: point.counts, ..last };
            }
        }
        self
    }
}

impl Broker {
    /// The throughput, backlog and age of one queue, or of all together, over the last `span`.
    ///
    /// The step is 10 s for a span of up to 15 minutes, a minute for up to 6 hours, and otherwise 15 minutes.
    ///
    /// # Errors
    ///
    /// A span of more than 7 days, or a bad queue name.
    pub fn series(&self, queue: Option<&str>, span: Duration) -> Result<Series> {
        let series = check_scope(queue, span).and_then(|()| self.store().series(queue, span));
        series.map(Series::fill_short_gaps).map_err(|error| error.context("reading a time series"))
    }

    /// Stores every queue's backlog for the [series](Self::series), unless some process has just done so.
    ///
    /// Consumers do this as part of their upkeep. A monitoring process can call it every 10 s, so that the
    /// charts go on while no consumer runs. It does nothing if the role may not write the samples.
    pub fn sample_backlogs(&self) -> Result<()> {
        self.store().sample_backlogs().map_err(|error| error.context("sampling the backlogs"))
    }
}

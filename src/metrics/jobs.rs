//! Counts and histograms for each queue and job name.

use std::time::Duration;

use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::broker::Broker;
use crate::error::{Error, Result};

/// How long metrics are kept.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

/// The milliseconds at which buckets end. `histogram_bounds` in metrics.sql has the same list.
const BOUNDS: [u64; 19] = [
    1, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000, 900_000, 3_600_000, 21_600_000,
    86_400_000,
];

/// How tasks and attempts ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskCounts {
    pub(crate) done: u64,
    pub(crate) failed: u64,
    pub(crate) dead: u64,
    pub(crate) expired: u64,
}

impl TaskCounts {
    /// Tasks that were acked.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// Attempts that failed or whose lease ran out, a dead task's last one included.
    pub fn failed(&self) -> u64 {
        self.failed
    }

    /// Tasks that died.
    pub fn dead(&self) -> u64 {
        self.dead
    }

    /// Tasks that expired.
    pub fn expired(&self) -> u64 {
        self.expired
    }
}

/// Durations, counted in 20 buckets from under a millisecond to over a day.
///
/// The buckets end at 1, 5, 10, 25, 50, 100, 250 and 500 ms; 1, 2.5, 5, 10 and 30 s; 1, 5 and 15 minutes; and 1, 6 and
/// 24 hours. The last takes the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Histogram {
    pub(crate) counts: Vec<u64>,
    pub(crate) sum: Duration,
}

impl Histogram {
    /// Each bucket's upper bound and its own count, in rising order. The last bucket has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bounds = BOUNDS.into_iter().map(|bound| Some(Duration::from_millis(bound)));
        bounds.chain([None]).zip(self.counts.iter().copied())
    }

    /// The number of durations.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their total.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Their mean, or `None` if there are none.
    pub fn mean(&self) -> Option<Duration> {
        Some(self.count()).filter(|&count| count > 0).map(|count| self.sum.div_f64(count as f64))
    }

    /// Estimates the duration under which `fraction` of them lie, such as 0.5 for the median.
    ///
    /// It interpolates within a bucket. It is `None` if there are none, or `fraction` is not from 0 to 1.
    pub fn quantile(&self, fraction: f64) -> Option<Duration> {
        let mut rank = (0.0..=1.0).contains(&fraction).then(|| fraction * self.count() as f64)?;
        let mut lower = Duration::ZERO;
        for (bound, count) in self.buckets() {
            let upper = bound.unwrap_or(lower);
            if count > 0 && rank <= count as f64 {
                return Some(lower + (upper - lower).mul_f64(rank / count as f64));
            }
            rank -= count as f64;
            lower = upper;
        }
        None
    }
}

/// What happened to the tasks of one queue and job name, over all processes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobMetrics {
    pub(crate) queue: String,
    pub(crate) job: Option<String>,
    pub(crate) counts: TaskCounts,
    pub(crate) wait_time: Histogram,
    pub(crate) run_time: Histogram,
}

impl JobMetrics {
    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// The job name, if the tasks have one. Names beyond a queue's first 100 are counted as `(other)`.
    pub fn job_name(&self) -> Option<&str> {
        self.job.as_deref()
    }

    /// How its tasks and attempts ended.
    pub fn counts(&self) -> TaskCounts {
        self.counts
    }

    /// The time from coming due to being claimed, for each attempt that was acked or failed.
    pub fn wait_time(&self) -> &Histogram {
        &self.wait_time
    }

    /// The time from the claim to the ack or the failure, for the same attempts.
    pub fn run_time(&self) -> &Histogram {
        &self.run_time
    }
}

pub(super) fn check_scope(queue: Option<&str>, span: Duration) -> Result<()> {
    if span > RETENTION {
        return Err(Error::invalid("the span must be at most 7 days, which is how long metrics are kept"));
    }
    queue.map_or(Ok(()), |name| check_name("queue", name, MAX_NAME_BYTES))
}

impl Broker {
    /// The counts and histograms of the last `span`, for each job of one queue or of all, ordered by name.
    ///
    /// They are stored by the hour, so they start at the beginning of the hour that the span reaches into.
    ///
    /// # Errors
    ///
    /// A span of more than 7 days, or a bad queue name.
    pub fn metrics(&self, queue: Option<&str>, span: Duration) -> Result<Vec<JobMetrics>> {
        let metrics = check_scope(queue, span).and_then(|()| self.store().job_metrics(queue, Some(span)));
        metrics.map_err(|error| error.context("reading metrics"))
    }

    /// The counts and histograms of every queue and job since it was first counted, for a monitoring system.
    ///
    /// They only grow, except that a job which has been idle for 7 days is dropped.
    pub fn metric_totals(&self) -> Result<Vec<JobMetrics>> {
        self.store().job_metrics(None, None).map_err(|error| error.context("reading metrics"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_interpolates_within_its_bucket() {
        let mut histogram = Histogram { counts: vec![0; 20], sum: Duration::ZERO };
        assert_eq!((histogram.quantile(0.5), histogram.mean()), (None, None));
        (histogram.counts[8], histogram.counts[19]) = (8, 2);
        let millis = [0.0, 0.4, 0.8, 1.0].map(|fraction| histogram.quantile(fraction).unwrap().as_millis());
        assert_eq!(millis, [500, 750, 1000, 86_400_000]);
        assert_eq!([-0.1, 1.1, f64::NAN].map(|fraction| histogram.quantile(fraction)), [None; 3]);
    }

    #[test]
    fn the_bounds_are_those_of_the_database() {
        let seconds = BOUNDS.map(|millis| (millis as f64 / 1000.0).to_string()).join(", ");
        assert!(include_str!("log.sql").contains(&format!("'{{{seconds}}}'")), "{seconds}");
    }
}

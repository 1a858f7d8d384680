//! The limits that can be set, and their bounds.

use std::fmt;
use std::time::Duration;

use crate::error::{Error, Result};

/// The largest concurrency, and the most starts in a rate's period.
const MAX_COUNT: u32 = 1_000_000_000;
const MAX_WEIGHT: u32 = 1_000_000;

/// A shorter period could not be used fully, because a claim takes about a millisecond.
const MIN_PERIOD: Duration = Duration::from_millis(10);
const MAX_PERIOD: Duration = Duration::from_secs(366 * 86_400);

/// At most [`count`](Self::count) starts in any window as long as [`period`](Self::period).
///
/// It displays as `pgwake limit` takes it, such as `20/1s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub(crate) count: u32,
    pub(crate) period: Duration,
}

impl Rate {
    /// The most starts in one period.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The length of the window.
    pub fn period(&self) -> Duration {
        self.period
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("d", 86_400_000_000), ("h", 3_600_000_000), ("m", 60_000_000), ("s", 1_000_000), ("ms", 1000)];
        let micros = self.period.as_micros();
        let (unit, size) = units.into_iter().find(|&(_, size)| micros.is_multiple_of(size)).unwrap_or(("us", 1));
        write!(f, "{}/{}{unit}", self.count, micros / size)
    }
}

/// The limits of a queue over all processes, for [`Queue::set_limits`](crate::Queue::set_limits).
///
/// A start is a claim, so retries count, and a [`Batch`](crate::Batch) counts as one. The tenant limits apply
/// to each [tenant](crate::NewTask::tenant) separately, and tasks that name none count as one more tenant.
///
/// # Example
///
/// ```no_run
/// # use std::time::Duration;
/// # let emails = pgwake::Broker::connect("")?.queue("emails")?;
/// let second = Duration::from_secs(1);
/// emails.set_limits(pgwake::Limits::new().concurrency(5).rate(20, second).tenant_concurrency(2))?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Limits {
    pub(crate) concurrency: Option<u32>,
    pub(crate) rate: Option<Rate>,
    pub(crate) tenant_concurrency: Option<u32>,
    pub(crate) tenant_rate: Option<Rate>,
}

impl Limits {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most leases at once, from 1 to a billion.
    ///
    /// A task that waits for its retry holds no slot. If the limit is lowered, nothing starts until the count is under
    /// it. A claim under a limit is flushed, so its slot also stays taken through a crash of the server.
    #[must_use]
    pub fn concurrency(self, count: u32) -> Self {
        Self { concurrency: Some(count), ..self }
    }

    /// The most starts in any window of `period`. The count is from 1 to a billion, and the period from
    /// 10 ms to 366 days.
    ///
    /// A task that is claimed and given back counts too, and starts from before the rate was set do not. A handler
    /// begins a little after its claim, so a start counts for slightly longer than `period`, and a busy queue reaches a
    /// few percent less than the rate.
    #[must_use]
    pub fn rate(self, count: u32, period: Duration) -> Self {
        Self { rate: Some(Rate { count, period }), ..self }
    }

    /// As [`concurrency`](Self::concurrency), for each tenant.
    #[must_use]
    pub fn tenant_concurrency(self, count: u32) -> Self {
        Self { tenant_concurrency: Some(count), ..self }
    }

    /// As [`rate`](Self::rate), for each tenant.
    #[must_use]
    pub fn tenant_rate(self, count: u32, period: Duration) -> Self {
        Self { tenant_rate: Some(Rate { count, period }), ..self }
    }

    /// What [`concurrency`](Self::concurrency) set.
    pub fn max_concurrency(&self) -> Option<u32> {
        self.concurrency
    }

    /// What [`rate`](Self::rate) set.
    pub fn max_rate(&self) -> Option<Rate> {
        self.rate
    }

    /// What [`tenant_concurrency`](Self::tenant_concurrency) set.
    pub fn max_tenant_concurrency(&self) -> Option<u32> {
        self.tenant_concurrency
    }

    /// What [`tenant_rate`](Self::tenant_rate) set.
    pub fn max_tenant_rate(&self) -> Option<Rate> {
        self.tenant_rate
    }

    pub(super) fn check(&self) -> Result<()> {
        check_count("concurrency", self.concurrency, MAX_COUNT)?;
        check_rate("rate", self.rate)?;
        check_count("tenant_concurrency", self.tenant_concurrency, MAX_COUNT)?;
        check_rate("tenant_rate", self.tenant_rate)
    }
}

/// One tenant's overrides, for [`Queue::set_tenant_limits`](crate::Queue::set_tenant_limits).
///
/// A limit that is set here replaces the queue's limit for each tenant, upwards or downwards. The limits of
/// the whole queue still apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TenantLimits {
    pub(crate) weight: Option<u32>,
    pub(crate) concurrency: Option<u32>,
    pub(crate) rate: Option<Rate>,
}

impl TenantLimits {
    /// No overrides.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many starts the tenant gets in each of its turns, from 1 to a million. The default is 1.
    #[must_use]
    pub fn weight(self, weight: u32) -> Self {
        Self { weight: Some(weight), ..self }
    }

    /// Replaces [`Limits::tenant_concurrency`].
    #[must_use]
    pub fn concurrency(self, count: u32) -> Self {
        Self { concurrency: Some(count), ..self }
    }

    /// Replaces [`Limits::tenant_rate`].
    #[must_use]
    pub fn rate(self, count: u32, period: Duration) -> Self {
        Self { rate: Some(Rate { count, period }), ..self }
    }

    /// What [`weight`](Self::weight) set, or 1.
    pub fn starts_per_turn(&self) -> u32 {
        self.weight.unwrap_or(1)
    }

    /// What [`concurrency`](Self::concurrency) set.
    pub fn max_concurrency(&self) -> Option<u32> {
        self.concurrency
    }

    /// What [`rate`](Self::rate) set.
    pub fn max_rate(&self) -> Option<Rate> {
        self.rate
    }

    pub(super) fn check(&self) -> Result<()> {
        check_count("weight", self.weight, MAX_WEIGHT)?;
        check_count("concurrency", self.concurrency, MAX_COUNT)?;
        check_rate("rate", self.rate)
    }
}

fn check_count(field: &str, count: Option<u32>, max: u32) -> Result<()> {
    count.map_or(Ok(()), |count| crate::bounds::check_count(field, count as usize, max as usize))
}

fn check_rate(field: &str, rate: Option<Rate>) -> Result<()> {
    let Some(Rate { count, period }) = rate else { return Ok(()) };
    check_count(field, Some(count), MAX_COUNT)?;
    if !(MIN_PERIOD..=MAX_PERIOD).contains(&period) {
        return Err(Error::invalid(format!("the period of {field} must be between 10ms and 366 days, not {period:?}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_displays_its_period_in_the_largest_whole_unit() {
        let rates = [10_500, 250_000, 1_000_000, 90_000_000, 172_800_000_000]
            .map(|micros| Rate { count: 3, period: Duration::from_micros(micros) }.to_string());
        assert_eq!(rates, ["3/10500us", "3/250ms", "3/1s", "3/90s", "3/2d"]);
    }
}

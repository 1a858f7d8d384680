//! When a periodic task ticks. No I/O and no clock.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::cron_fields::CronFields;
use crate::bounds::check_span;
use crate::error::{Error, Result};
use crate::time::CENTURY;

/// When a periodic task ticks, by the database's clock.
///
/// Declare it in code with [`Broker::schedule`](crate::Broker::schedule), or store it in the database with
/// [`Broker::set_schedule`](crate::Broker::set_schedule). A new or edited schedule starts with its next tick.
///
/// If the clock goes back by up to a minute, a schedule waits for it. After a larger step it follows the new time, so
/// those times can tick again.
///
/// # Example
///
/// ```no_run
/// # use std::time::Duration;
/// # use pgwake::Schedule;
/// # let broker = pgwake::Broker::connect("")?;
/// let reports = broker.queue("reports")?;
/// let hourly = Schedule::every(Duration::from_secs(3600)).skip_while_unfinished(true);
/// let ticking = broker.schedule("usage report", hourly, move |_tick| Ok(reports.envelope("usage")))?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Schedule {
    rule: Rule,
    pub(crate) missed: MissedTicks,
    pub(crate) skip_while_unfinished: bool,
}

#[derive(Clone, Debug)]
enum Rule {
    Every(Duration),
    #[cfg(feature = "cron")]
    Cron(Box<super::cron::Cron>),
}

/// What a schedule does when the oldest tick that it owes is more than a minute late, as after an outage.
///
/// Ticks that are less late are always enqueued. It parses from, and displays as, its name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MissedTicks {
    /// Enqueues only the latest tick.
    #[default]
    Latest,
    /// Enqueues every tick, oldest first.
    All,
    /// Enqueues the latest tick if that is at most a minute late, and otherwise waits for the next.
    Skip,
}

/// A rule as the database records it: either `cron` and `zone`, or `every`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RuleText {
    pub cron: Option<String>,
    pub zone: Option<String>,
    pub every: Option<Duration>,
}

impl Schedule {
    fn new(rule: Rule) -> Self {
        Self { rule, missed: MissedTicks::default(), skip_while_unfinished: false }
    }

    /// Ticks at each multiple of `interval` since 1970 began in UTC, so hourly means on the hour.
    /// It must be at least 1 ms.
    pub fn every(interval: Duration) -> Self {
        // The database keeps no finer time, and a tick must equal its stored value.
        Self::new(Rule::Every(Duration::from_micros(interval.min(CENTURY).as_micros() as u64)))
    }

    /// Ticks by a cron expression in an IANA time zone. Needs the `cron` feature.
    ///
    /// It has five fields, or six with seconds first. As in Vixie cron, a day must match both the day of the
    /// month and the day of the week if either field starts with `*`, and otherwise one of them.
    ///
    /// When clocks go forward, a fixed time that is skipped ticks at the end of the gap. When they go back,
    /// one that is repeated ticks once. Expressions with a wildcard or step in the time follow the clock:
    /// they have no ticks in a gap, and tick in both passes of a repeated hour.
    ///
    /// A seventh field is the year. Names such as `MON` and `JAN`, the day modifiers `L`, `W` and `#`, and shorthands
    /// such as `@daily` work too.
    ///
    /// # Errors
    ///
    /// An expression that does not parse or never ticks, or an unknown time zone.
    ///
    /// # Example
    ///
    /// ```
    /// let weekday_mornings = pgwake::Schedule::cron("30 6 * * MON-FRI", "Europe/Berlin")?;
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    #[cfg(feature = "cron")]
    pub fn cron(expression: &str, time_zone: &str) -> Result<Self> {
        Ok(Self::new(Rule::Cron(Box::new(super::cron::Cron::parse(expression, time_zone)?))))
    }

    /// What to do about ticks that were missed. The default is [`MissedTicks::Latest`].
    #[must_use]
    pub fn missed_ticks(self, missed: MissedTicks) -> Self {
        Self { missed, ..self }
    }

    /// Whether to leave out a tick while the schedule's last task is waiting, running or due for a retry.
    /// The default is `false`.
    #[must_use]
    pub fn skip_while_unfinished(self, skip: bool) -> Self {
        Self { skip_while_unfinished: skip, ..self }
    }

    /// The first tick after `time`, or `None` if there are no more.
    ///
    /// This is a preview. The server decides the real ticks, with its own time zone data.
    pub fn tick_after(&self, time: SystemTime) -> Option<SystemTime> {
        match &self.rule {
            Rule::Every(interval) => {
                let past = time.duration_since(UNIX_EPOCH).ok()?.as_nanos().checked_rem(interval.as_nanos())?;
                time.checked_add(
                    *interval - Duration::new((past / 1_000_000_000) as u64, (past % 1_000_000_000) as u32),
                )
            }
            #[cfg(feature = "cron")]
            Rule::Cron(cron) => cron.after(time),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.text().every.map_or(Ok(()), |interval| check_span("interval", interval))
    }

    pub(crate) fn text(&self) -> RuleText {
        match &self.rule {
            Rule::Every(interval) => RuleText { every: Some(*interval), ..RuleText::default() },
            #[cfg(feature = "cron")]
            Rule::Cron(cron) => {
                RuleText { cron: Some(cron.expression.clone()), zone: Some(cron.zone_name.clone()), every: None }
            }
        }
    }

    pub(crate) fn cron_fields(&self) -> CronFields {
        match &self.rule {
            Rule::Every(_) => CronFields::default(),
            #[cfg(feature = "cron")]
            Rule::Cron(cron) => cron.fields(),
        }
    }
}

impl MissedTicks {
    /// Its name in the `schedules` view.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Latest => "latest",
            Self::All => "all",
            Self::Skip => "skip",
        }
    }
}

impl fmt::Display for MissedTicks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for MissedTicks {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut policies = [Self::Latest, Self::All, Self::Skip].into_iter();
        policies
            .find(|policy| policy.as_str().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| Error::invalid(format!("{text:?} is no policy for missed ticks; use latest, all or skip")))
    }
}

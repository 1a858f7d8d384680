//! When a periodic task ticks. No I/O and no clock.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::bounds::check_span;
use crate::error::Result;
use crate::time::CENTURY;

/// Ticks that are later than this were missed rather than delayed.
const CATCH_UP: Duration = Duration::from_secs(60);

/// When a periodic task ticks, by the database's clock.
///
/// A new schedule starts with its next tick. If the oldest tick that is owed is at most a minute late,
/// all are enqueued. After a longer gap, as when every process was down, only the latest is.
///
/// # Example
///
/// ```no_run
/// # use std::time::Duration;
/// # use pgwake::Schedule;
/// # let broker = pgwake::Broker::connect("")?;
/// let reports = broker.queue("reports")?;
/// let hourly = Schedule::every(Duration::from_secs(3600));
/// let ticking = broker.schedule("usage report", hourly, move |_tick| Ok(reports.envelope("usage")))?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Schedule(Rule);

#[derive(Clone, Debug)]
enum Rule {
    Every(Duration),
    #[cfg(feature = "cron")]
    Cron(Box<croner::Cron>, jiff::tz::TimeZone),
}

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Enqueue(SystemTime),
    Sleep(Duration),
}

impl Schedule {
    /// Ticks at each multiple of `interval` since 1970 began in UTC, so hourly means on the hour.
    /// It must be at least 1 ms.
    pub fn every(interval: Duration) -> Self {
        Self(Rule::Every(interval))
    }

    /// Ticks by a cron expression in an IANA time zone. Needs the `cron` feature.
    ///
    /// It has five fields, or six with seconds first. As in Vixie cron, a day must match both the day of the
    /// month and the day of the week if either field starts with `*`, and otherwise one of them.
    ///
    /// When clocks go forward, a fixed time that is
    /// skipped ticks at the end of the gap. When they go back, one that is repeated ticks once.
    /// Expressions with a wildcard or step in the time follow the clock: they have no ticks in a gap,
    /// and tick in both passes of a repeated hour.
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
        use crate::error::Error;
        use croner::parser::{CronParser, FixedTimeRule};

        let bad =
            |problem: &dyn std::fmt::Display| Error::invalid(format!("bad cron expression {expression:?}: {problem}"));
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
        let parser = parser.dom_and_dow(has_starred_day_field(expression)).build();
        let cron = parser.parse(expression.trim()).map_err(|error| bad(&error))?;
        let zone = jiff::tz::TimeZone::get(time_zone.trim());
        let zone = zone.map_err(|error| Error::invalid(format!("bad time zone {time_zone:?}: {error}")))?;
        let schedule = Self(Rule::Cron(Box::new(cron), zone));
        schedule.after(UNIX_EPOCH).ok_or_else(|| bad(&"it never ticks"))?;
        Ok(schedule)
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            Rule::Every(interval) => check_span("interval", interval),
            #[cfg(feature = "cron")]
            Rule::Cron(..) => Ok(()),
        }
    }

    /// What to do at `now`, given the last tick that was enqueued.
    pub(super) fn next(&self, last: SystemTime, now: SystemTime) -> Next {
        let Some(tick) = self.after(last) else { return Next::Sleep(CENTURY) };
        match now.duration_since(tick) {
            Err(early) => Next::Sleep(early.duration()),
            Ok(late) if late <= CATCH_UP => Next::Enqueue(tick),
            Ok(_) => Next::Enqueue(self.latest(now).map_or(tick, |latest| latest.max(tick))),
        }
    }

    /// The first tick after `time`.
    fn after(&self, time: SystemTime) -> Option<SystemTime> {
        match &self.0 {
            Rule::Every(interval) => self.latest(time)?.checked_add(whole_micros(*interval)),
            #[cfg(feature = "cron")]
            Rule::Cron(cron, zone) => {
                Some(cron.find_next_occurrence(&zoned(time, zone)?, false).ok()?.timestamp().try_into().ok()?)
            }
        }
    }

    /// The last tick at or before `time`.
    fn latest(&self, time: SystemTime) -> Option<SystemTime> {
        match &self.0 {
            Rule::Every(interval) => {
                let past =
                    time.duration_since(UNIX_EPOCH).ok()?.as_nanos().checked_rem(whole_micros(*interval).as_nanos())?;
                Some(time - Duration::from_nanos(past.try_into().ok()?))
            }
            #[cfg(feature = "cron")]
            Rule::Cron(cron, zone) => {
                Some(cron.find_previous_occurrence(&zoned(time, zone)?, true).ok()?.timestamp().try_into().ok()?)
            }
        }
    }
}

/// The database keeps no finer time, and a tick must equal its stored self.
fn whole_micros(interval: Duration) -> Duration {
    Duration::from_micros(interval.min(CENTURY).as_micros() as u64)
}

/// Vixie cron looks only at a day field's first character, so `*/2` counts as a wildcard too.
#[cfg(feature = "cron")]
fn has_starred_day_field(expression: &str) -> bool {
    let fields = Vec::from_iter(expression.split_whitespace());
    let day_of_month = if fields.len() == 5 { 2 } else { 3 };
    [day_of_month, day_of_month + 2].iter().filter_map(|&index| fields.get(index)).any(|field| field.starts_with('*'))
}

#[cfg(feature = "cron")]
fn zoned(time: SystemTime, zone: &jiff::tz::TimeZone) -> Option<jiff::ZonedDateTime> {
    let second = jiff::Timestamp::try_from(time).ok()?.as_second();
    Some(jiff::Timestamp::from_second(second).ok()?.to_zoned_datetime(zone.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second)
    }

    #[test]
    fn delayed_ticks_all_come_and_missed_ones_collapse() {
        let schedule = Schedule::every(Duration::from_secs(10));
        assert_eq!(schedule.next(at(1003), at(1004)), Next::Sleep(Duration::from_secs(6)));
        assert_eq!(schedule.next(at(1000), at(1010)), Next::Enqueue(at(1010)));
        assert_eq!(schedule.next(at(1000), at(1070)), Next::Enqueue(at(1010)));
        assert_eq!(schedule.next(at(1000), at(1075)), Next::Enqueue(at(1070)));
        assert!(matches!(Schedule::every(Duration::MAX).next(at(5), at(9)), Next::Sleep(_)));
    }

    #[cfg(feature = "cron")]
    #[test]
    fn a_fixed_time_ticks_once_on_the_days_that_clocks_change() {
        let time = |text: &str| SystemTime::try_from(text.parse::<jiff::Timestamp>().unwrap()).unwrap();
        let nightly = Schedule::cron("30 2 * * *", "Europe/Berlin").unwrap();
        assert_eq!(nightly.after(time("2026-03-28T01:30Z")), Some(time("2026-03-29T01:00Z")));
        assert_eq!(nightly.after(time("2026-10-24T00:30Z")), Some(time("2026-10-25T00:30Z")));
        assert_eq!(nightly.after(time("2026-10-25T00:30Z")), Some(time("2026-10-26T01:30Z")));
        let hourly = Schedule::cron("30 * * * *", "Europe/Berlin").unwrap();
        assert_eq!(hourly.after(time("2026-10-25T00:30Z")), Some(time("2026-10-25T01:30Z")));
        assert_eq!(
            nightly.next(time("2026-06-01T00:30Z"), time("2026-06-09T12:00:00.5Z")),
            Next::Enqueue(time("2026-06-09T00:30Z"))
        );
    }

    #[cfg(feature = "cron")]
    #[test]
    fn day_fields_combine_as_in_vixie_cron() {
        let time = |text: &str| SystemTime::try_from(text.parse::<jiff::Timestamp>().unwrap()).unwrap();
        // 1 June 2026 is a Monday.
        for (expression, next) in [
            ("0 0 */2 * 1", "06-15"),
            ("0 0 0 */2 * MON", "06-15"),
            ("0 0 10 * */2", "09-10"),
            ("0 0 1-31/2 * 1", "06-03"),
            ("0 0 20 * 1", "06-08"),
            ("0 0 */2 * *", "06-03"),
        ] {
            let tick = Schedule::cron(expression, "UTC").unwrap().after(time("2026-06-01T00:00Z"));
            assert_eq!(tick, Some(time(&format!("2026-{next}T00:00Z"))), "{expression}");
        }
    }

    #[cfg(feature = "cron")]
    #[test]
    fn bad_expressions_and_zones_are_refused() {
        for (expression, zone, word) in [
            ("61 * * * *", "UTC", "61"),
            ("", "UTC", "cron"),
            ("0 0 30 2 *", "UTC", "never"),
            ("* * * * *", "Mars/Gale", "Mars"),
        ] {
            assert!(Schedule::cron(expression, zone).unwrap_err().to_string().contains(word), "{expression}");
        }
    }
}

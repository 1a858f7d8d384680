//! A cron expression in a time zone.

use std::fmt::Display;
use std::time::{SystemTime, UNIX_EPOCH};

use croner::parser::{CronParser, FixedTimeRule};
use croner::{CronComponent, JobType, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use super::cron_fields::CronFields;
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub(super) struct Cron {
    /// As it was written, but with single spaces and in upper case.
    pub expression: String,
    pub zone_name: String,
    parsed: croner::Cron,
    zone: TimeZone,
}

impl Cron {
    pub fn parse(written: &str, zone_name: &str) -> Result<Self> {
        let bad = |problem: &dyn Display| Error::invalid(format!("bad cron expression {written:?}: {problem}"));
        let fields = Vec::from_iter(written.trim_start_matches('\u{feff}').split_whitespace());
        let expression = fields.join(" ").to_uppercase();
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
        let parser = parser.dom_and_dow(has_starred_day_field(&fields)).build();
        let parsed = parser.parse(&expression).map_err(|error| bad(&error))?;
        let zone = TimeZone::get(zone_name.trim());
        let zone = zone.map_err(|error| Error::invalid(format!("bad time zone {zone_name:?}: {error}")))?;
        let zone_name = zone.iana_name().unwrap_or(zone_name.trim()).to_owned();
        let cron = Self { expression, zone_name, parsed, zone };
        cron.after(UNIX_EPOCH).ok_or_else(|| bad(&"it never ticks"))?;
        Ok(cron)
    }

    /// The first tick after `time`.
    pub fn after(&self, time: SystemTime) -> Option<SystemTime> {
        self.parsed.find_next_occurrence(&self.zoned(time)?, false).ok()?.timestamp().try_into().ok()
    }

    fn zoned(&self, time: SystemTime) -> Option<ZonedDateTime> {
        let second = Timestamp::try_from(time).ok()?.as_second();
        Some(Timestamp::from_second(second).ok()?.to_zoned_datetime(self.zone.clone()))
    }

    pub fn fields(&self) -> CronFields {
        let pattern = &self.parsed.pattern;
        let values = |field: &CronComponent| Vec::from_iter(field.values().into_iter().map(i32::from));
        let years = values(&pattern.years);
        let every_year = years.len() > usize::from(pattern.years.max - pattern.years.min);
        // Months of 28, 29, 30 and 31 days.
        let months = [(2001, 2), (2004, 2), (2001, 4), (2001, 1)];
        let days = months.into_iter().flat_map(|(year, month)| (0..7).map(move |first| self.days(year, month, first)));
        CronFields {
            fixed_time: self.parsed.determine_job_type() == JobType::FixedTime,
            seconds: values(&pattern.seconds),
            minutes: values(&pattern.minutes),
            hours: values(&pattern.hours),
            days: days.collect(),
            months: values(&pattern.months),
            years: (!every_year).then_some(years),
        }
    }

    /// A bit for each day that would match in this month, if it began `first_weekday` days after a Sunday.
    fn days(&self, year: i32, month: u32, first_weekday: u32) -> i32 {
        let matches = |&index: &u32| {
            let weekday = Weekday::from_days_from_sunday((first_weekday + index) % 7);
            // A day past the end of the month is an error.
            self.parsed.pattern.day_match(year, month, index + 1, weekday).unwrap_or(false)
        };
        (0..31).filter(matches).map(|index| 1 << index).sum()
    }
}

/// Vixie cron reads only a day field's first character, so `*/2` counts as a wildcard too.
fn has_starred_day_field(fields: &[&str]) -> bool {
    let day_of_month = if fields.len() == 5 { 2 } else { 3 };
    [day_of_month, day_of_month + 2].iter().filter_map(|&index| fields.get(index)).any(|field| field.starts_with('*'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> SystemTime {
        text.parse::<Timestamp>().unwrap().try_into().unwrap()
    }

    #[test]
    fn a_fixed_time_ticks_once_on_the_days_that_clocks_change() {
        let nightly = Cron::parse("30 2 * * *", "Europe/Berlin").unwrap();
        assert_eq!(nightly.after(time("2026-03-28T01:30Z")), Some(time("2026-03-29T01:00Z")));
        assert_eq!(nightly.after(time("2026-10-24T00:30Z")), Some(time("2026-10-25T00:30Z")));
        assert_eq!(nightly.after(time("2026-10-25T00:30Z")), Some(time("2026-10-26T01:30Z")));
        let hourly = Cron::parse("30 * * * *", "Europe/Berlin").unwrap();
        assert_eq!(hourly.after(time("2026-10-25T00:30Z")), Some(time("2026-10-25T01:30Z")));
    }

    #[test]
    fn day_fields_combine_as_in_vixie_cron() {
        // 1 June 2026 is a Monday.
        for (expression, next) in [
            ("0 0 */2 * 1", "06-15"),
            ("0 0 0 */2 * MON", "06-15"),
            ("0 0 10 * */2", "09-10"),
            ("0 0 1-31/2 * 1", "06-03"),
            ("0 0 20 * 1", "06-08"),
            ("0 0 */2 * *", "06-03"),
        ] {
            let tick = Cron::parse(expression, "UTC").unwrap().after(time("2026-06-01T00:00Z"));
            assert_eq!(tick, Some(time(&format!("2026-{next}T00:00Z"))), "{expression}");
        }
    }

    #[test]
    fn spacing_and_letter_case_make_no_other_rule() {
        let cron = Cron::parse("\u{feff} 30  6\t* * mon-Fri\r\n", " europe/berlin ").unwrap();
        assert_eq!((&*cron.expression, &*cron.zone_name), ("30 6 * * MON-FRI", "Europe/Berlin"));
    }

    #[test]
    fn bad_expressions_and_zones_are_refused() {
        for (expression, zone, word) in [
            ("61 * * * *", "UTC", "61"),
            ("", "UTC", "cron"),
            ("0 0 30 2 *", "UTC", "never"),
            ("* * * * *", "Mars/Gale", "Mars"),
        ] {
            assert!(Cron::parse(expression, zone).unwrap_err().to_string().contains(word), "{expression}");
        }
    }
}

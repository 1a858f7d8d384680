//! Durations and moments, as people type and read them.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};

/// A duration such as `90s`, `1h30m` or `2d`.
pub fn duration(text: &str) -> Result<Duration> {
    Ok(pgwake::parse::duration(text)?)
}

pub fn positive_duration(text: &str) -> Result<Duration> {
    let parsed = duration(text)?;
    ensure!(parsed >= Duration::from_millis(1), "it must be at least 1ms");
    Ok(parsed)
}

/// A date and time in ISO 8601. Without an offset or a zone's name, it is local.
pub fn moment(text: &str) -> Result<SystemTime> {
    let text = text.trim();
    let timestamp = if text.contains('[') {
        text.parse::<ZonedDateTime>()?.timestamp()
    } else if let Ok(timestamp) = text.parse() {
        timestamp
    } else {
        let local: civil::DateTime =
            text.parse().map_err(|_| anyhow!("write a time such as 2031-05-17T09:00:00Z or '2031-05-17 09:00'"))?;
        // With no zone set at all, local time is UTC. A mistyped one must not silently mean that too.
        let is_zone_set = std::env::var_os("TZ").is_some_and(|zone| !zone.is_empty());
        ensure!(!is_zone_set || TimeZone::try_system().is_ok(), "TZ names no time zone; correct it, or add an offset");
        let timestamp = TimeZone::system().to_ambiguous_timestamp(local).unambiguous();
        timestamp.map_err(|_| anyhow!("the local clock skips or repeats that time; add an offset such as +01:00"))?
    };
    ensure!(timestamp >= Timestamp::UNIX_EPOCH, "it is before 1970; write the year in full");
    Ok(timestamp.try_into()?)
}

/// RFC 3339 in UTC, for programs.
pub fn utc(time: SystemTime) -> Option<String> {
    Some(format!("{:.6}", Timestamp::try_from(time).ok()?))
}

/// In the local zone, for people.
pub fn local(time: SystemTime) -> String {
    ZonedDateTime::try_from(time).map_or_else(|_| "-".into(), |time| time.strftime("%F %T%:z").to_string())
}

/// In at most two units.
pub fn brief(span: Duration) -> String {
    match span.as_secs() {
        0..60 => format!("{:.1}s", span.as_secs_f64()),
        secs @ 60..3600 => format!("{}m{:02}s", secs / 60, secs % 60),
        secs @ 3600..86_400 => format!("{}h{:02}m", secs / 3600, secs / 60 % 60),
        secs => format!("{}d{:02}h", secs / 86_400, secs / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units_or_are_seconds() {
        for (text, millis) in [("0", 0), ("1.5", 1500), ("250ms", 250), ("1h 30m", 5_400_000), ("2d", 172_800_000)] {
            assert_eq!(duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
        for text in ["", "-1", "-5m", "5m ago", "1 month", "nan", "inf", "soon", "1e15", "1,000s", "1M"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_brief_duration_has_its_two_largest_units() {
        let briefs = [5, 61, 3720, 93_600].map(|secs| brief(Duration::from_secs(secs)));
        assert_eq!(briefs, ["5.0s", "1m01s", "1h02m", "1d02h"]);
    }
}

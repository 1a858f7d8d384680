//! Reads durations and rates as the command and the dashboard take them.
//!
//! It is public only because the command is a crate of its own. It is no part of the API, and may change in any release.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

use crate::error::{Error, Result};
use crate::time::CENTURY;

/// Reads a duration such as `90s`, `1h30m` or `2d`. A bare number is seconds, as for `sleep`.
///
/// # Errors
///
/// Text that is no duration, could be misread, or is longer than 100 years.
pub fn duration(text: &str) -> Result<Duration> {
    // The parser would read `1,000s` as one second, and `1M`, which is a month to many tools, as a minute.
    require(!text.contains(','), "write it without commas, such as 1.5s or 1000s")?;
    let is_month = |unit: &str| unit == "M" && !text.trim().starts_with('P');
    let has_month = text.split(|c: char| !c.is_alphabetic()).any(is_month);
    require(!has_month, "M could be minutes or months; write m, or days as 30d")?;
    let with_units = || {
        let span: Span = text.trim().parse().ok()?;
        Duration::try_from(span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?).ok()
    };
    let parsed = text.trim().parse().map_or_else(|_| with_units(), |secs| Duration::try_from_secs_f64(secs).ok());
    let parsed = parsed.ok_or_else(|| Error::invalid("write a duration such as 500ms, 90s, 5m, 1h30m or 2d"))?;
    // The library counts anything longer as a century, so it would not mean what was typed.
    require(parsed <= CENTURY, "it must be at most 100 years")?;
    Ok(parsed)
}

/// Reads the count of a concurrency limit or of a rate.
///
/// # Errors
///
/// Anything but a whole number from 1 to 1,000,000,000.
pub fn count(text: &str) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=1_000_000_000).contains(count));
    count.ok_or_else(|| Error::invalid("the count must be a whole number from 1 to 1,000,000,000"))
}

/// Reads a rate such as `20/1s`, as a count and a period. A unit alone stands for one of it, as in `500/hour`.
///
/// # Errors
///
/// A bad [`count`] or [`duration`], or a period that is not from 10 ms to 366 days.
pub fn rate(text: &str) -> Result<(u32, Duration)> {
    let parts = text.split_once('/');
    let (starts, period) =
        parts.ok_or_else(|| Error::invalid("write a count and a period, such as 20/1s or 500/1h"))?;
    let period = period.trim();
    let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
    let period = if period.ends_with('M') { period.into() } else { period.to_ascii_lowercase() };
    let period = duration(&format!("{one}{period}"))?;
    let periods = Duration::from_millis(10)..=Duration::from_secs(366 * 86_400);
    require(periods.contains(&period), "the period must be from 10ms to 366d")?;
    Ok((count(starts)?, period))
}

fn require(is_met: bool, message: &str) -> Result<()> {
    if is_met { Ok(()) } else { Err(Error::invalid(message)) }
}

//! Numbers, durations and times as people read them.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use crate::TaskId;

/// Such as `12,345`.
pub fn number(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", number(count / 1000), count % 1000),
    }
}

pub fn plural(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// The first ten, such as `#4, #17`.
pub fn ids(ids: &[TaskId]) -> String {
    Vec::from_iter(ids.iter().take(10).map(|id| format!("#{id}"))).join(", ")
        + if ids.len() > 10 { ", …" } else { "" }
}

/// Two or three digits, such as `0.25`, `4.5`, `120` or `3.4k`.
pub fn compact(value: f64) -> String {
    let (value, unit) = match value {
        999_500.0.. => (value / 1e6, "M"),
        999.5.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let digits = match value {
        ..1.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => return format!("{value:.0}{unit}"),
    };
    format!("{}{unit}", digits.trim_end_matches('0').trim_end_matches('.'))
}

/// In at most two units, such as `40ms`, `2.5s` or `3h 5m`.
pub fn duration(span: Duration) -> String {
    let two_units = |large: u64, large_unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit} {small}{small_unit}"),
    };
    match span.as_secs() {
        0 if span.is_zero() => "0s".into(),
        0 if span.as_millis() == 0 => "<1ms".into(),
        0 => format!("{}ms", span.as_millis()),
        1..10 => format!("{}s", compact(span.as_secs_f64())),
        secs @ 10..60 => format!("{secs}s"),
        secs @ 60..3600 => two_units(secs / 60, "m", secs % 60, "s"),
        secs @ 3600..86_400 => two_units(secs / 3600, "h", secs / 60 % 60, "m"),
        secs => two_units(secs / 86_400, "d", secs / 3600 % 24, "h"),
    }
}

/// In as many units as it takes, such as `1d 30m`.
pub fn exact_duration(span: Duration) -> String {
    let units =
        [("d", 86_400_000_000), ("h", 3_600_000_000), ("m", 60_000_000), ("s", 1_000_000), ("ms", 1000), ("µs", 1)];
    let mut rest = span.as_micros();
    let parts = units.into_iter().filter_map(|(unit, size)| {
        let count = rest / size;
        rest %= size;
        (count > 0).then(|| format!("{count}{unit}"))
    });
    Vec::from_iter(parts).join(" ")
}

/// The time on the clocks of a zone, or in UTC if this machine does not know the zone.
pub fn in_zone(time: SystemTime, zone: &str) -> String {
    let zoned = Timestamp::try_from(time).and_then(|time| time.in_tz(zone));
    zoned.map_or_else(|_| utc(time), |zoned| zoned.strftime("%F %T %Z").to_string())
}

/// Such as `3m 5s ago` or `in 2h`.
pub fn relative(time: SystemTime) -> String {
    let whole = |span: Duration| duration(Duration::from_secs(span.as_secs()));
    match time.elapsed().map_err(|ahead| ahead.duration()) {
        Ok(span) | Err(span) if span.as_secs() == 0 => "now".into(),
        Ok(span) => format!("{} ago", whole(span)),
        Err(span) => format!("in {}", whole(span)),
    }
}

pub fn utc(time: SystemTime) -> String {
    Timestamp::try_from(time).map_or_else(|_| "far away".into(), |time| time.strftime("%F %T UTC").to_string())
}

pub fn bytes(size: usize) -> String {
    match size {
        0..1024 => plural(size as u64, "byte"),
        1024..1_048_576 => format!("{:.1} KiB", size as f64 / 1024.0),
        _ => format!("{:.1} MiB", size as f64 / 1_048_576.0),
    }
}

/// The start of a text on one line, for a table's cell.
pub fn excerpt(text: &str) -> String {
    let mut characters = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let start = String::from_iter(characters.by_ref().take(160));
    if characters.next().is_some() { start + "…" } else { start }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_durations_are_brief() {
        assert_eq!([0, 999, 1000, 5_004_003].map(number), ["0", "999", "1,000", "5,004,003"]);
        assert_eq!([0.0, 0.25, 10.0, 120.4, 999.9, 3.44e6].map(compact), ["0", "0.25", "10", "120", "1k", "3.4M"]);
        let spans = [0, 40, 2500, 60_000, 11_100_000].map(Duration::from_millis);
        assert_eq!(spans.map(duration), ["0s", "40ms", "2.5s", "1m", "3h 5m"]);
    }
}

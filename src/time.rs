//! Arithmetic on time that cannot overflow.

use std::time::{Duration, Instant};

/// Any longer duration counts as this one, so that no arithmetic on time overflows.
pub(crate) const CENTURY: Duration = Duration::from_secs(3_155_760_000);

/// The moment `span` after `now`.
pub(crate) fn after(now: Instant, span: Duration) -> Instant {
    now + span.min(CENTURY)
}

/// Converts a duration to the seconds that the SQL functions take.
pub(crate) fn to_seconds(span: Duration) -> f64 {
    span.min(CENTURY).as_secs_f64()
}

/// Converts seconds from the database to a duration. A negative number becomes zero.
pub(crate) fn from_seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).map_or(CENTURY, |span| span.min(CENTURY))
}

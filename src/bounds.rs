//! The bounds on the sizes of names, payloads and options, and the checks that enforce them.

use std::time::{Duration, SystemTime};

use crate::error::{Error, Result};

/// The longest queue name, key, dedup key or schedule name, in bytes.
pub const MAX_NAME_BYTES: usize = 255;

/// The largest payload or result, in bytes: 64 MiB.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 20;

/// The most tasks in one call.
pub const MAX_ENQUEUE_TASKS: usize = 1_000_000;

/// The most bytes of payloads, keys and queue names in one call: 256 MiB.
pub const MAX_ENQUEUE_BYTES: usize = 256 << 20;

/// The most entries on one page of a listing.
pub(crate) const MAX_PAGE_SIZE: usize = 10_000;

/// The server's limit on the names of schemas and channels.
pub(crate) const MAX_IDENTIFIER_BYTES: usize = 63;

/// Longer failure messages are cut, as they are stored with the task.
pub(crate) const MAX_ERROR_BYTES: usize = 16 << 10;

pub(crate) fn check_name(field: &str, name: &str, max_bytes: usize) -> Result<()> {
    if name.is_empty() || name.len() > max_bytes {
        return Err(Error::invalid(format!("{field} must be 1 to {max_bytes} bytes long, not {}", name.len())));
    }
    if name.contains('\0') {
        return Err(Error::invalid(format!("{field} must not contain NUL, which PostgreSQL cannot store in text")));
    }
    Ok(())
}

pub(crate) fn check_size(field: &str, bytes: &[u8]) -> Result<()> {
    if bytes.len() > MAX_PAYLOAD_BYTES {
        let size = bytes.len();
        return Err(Error::invalid(format!("{field} must be at most {MAX_PAYLOAD_BYTES} bytes (64 MiB), not {size}")));
    }
    Ok(())
}

pub(crate) fn check_span(field: &str, span: Duration) -> Result<()> {
    if span < Duration::from_millis(1) {
        return Err(Error::invalid(format!("{field} must be at least 1ms, not {span:?}")));
    }
    Ok(())
}

pub(crate) fn check_time(field: &str, time: SystemTime) -> Result<()> {
    /// 9999-12-30, the last day that every time zone can write with four digits.
    const LATEST: Duration = Duration::from_secs(253_402_128_000);

    if time > SystemTime::UNIX_EPOCH + LATEST {
        return Err(Error::invalid(format!("{field} must be before the year 10000")));
    }
    Ok(())
}

pub(crate) fn check_count(field: &str, count: usize, max: usize) -> Result<()> {
    if !(1..=max).contains(&count) {
        return Err(Error::invalid(format!("{field} must be between 1 and {max}, not {count}")));
    }
    Ok(())
}

/// A failure message as it is stored: without NUL, and bounded.
pub(crate) fn storable(mut message: String) -> String {
    let end = (0..=MAX_ERROR_BYTES.min(message.len())).rfind(|&end| message.is_char_boundary(end));
    message.truncate(end.unwrap_or(0));
    message.replace('\0', "\u{FFFD}")
}

//! A position in a listing or a search, and its form as text.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};

/// PostgreSQL's `infinity` in microseconds since 1970. The driver cannot send a later time.
const LATEST: u64 = i64::MAX as u64 + 946_684_800_000_000;

/// A position in a [listing](crate::Queue::list) or a [search](crate::Broker::search).
///
/// It converts to and from text that is safe in a URL, with `to_string` and `parse`. It is only meaningful
/// with the filter that it came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// These three say when the search began.
    pub(super) as_of: SystemTime,
    pub(super) last_task: i64,
    pub(super) next_xact: i64,
    pub(crate) queue: Vec<u8>,
    /// One of the sources that search.sql numbers.
    pub(crate) source: i32,
    pub(crate) priority: i16,
    pub(crate) at: SystemTime,
    pub(crate) id: i64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let Self { last_task, next_xact, source, priority, id, .. } = self;
        write!(f, "{:x}.{last_task}.{next_xact}.{source}.{priority}.{:x}.{id}.q", micros(self.as_of), micros(self.at))?;
        self.queue.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).ok_or_else(|| Error::invalid("that is not a cursor from an earlier page"))
    }
}

fn parse(text: &str) -> Option<Cursor> {
    let time = |hex| {
        let micros = u64::from_str_radix(hex, 16).ok().filter(|&micros| micros <= LATEST)?;
        UNIX_EPOCH.checked_add(Duration::from_micros(micros))
    };
    let [as_of, last_task, next_xact, source, priority, at, id, queue] =
        Vec::from_iter(text.splitn(8, '.')).try_into().ok()?;
    let queue = queue.strip_prefix('q')?;
    let bytes = (0..queue.len()).step_by(2).map(|start| u8::from_str_radix(queue.get(start..start + 2)?, 16).ok());
    Some(Cursor {
        as_of: time(as_of)?,
        last_task: last_task.parse().ok()?,
        next_xact: next_xact.parse().ok().filter(|&number| number >= 0)?,
        queue: bytes.collect::<Option<_>>()?,
        source: source.parse().ok()?,
        priority: priority.parse().ok()?,
        at: time(at)?,
        id: id.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_survives_as_text_and_damaged_text_is_refused() {
        let at = UNIX_EPOCH + Duration::from_micros(1_900_000_000_123_456);
        let cursor = Cursor {
            as_of: at,
            last_task: 50,
            next_xact: 900,
            queue: "é. q".into(),
            source: 1,
            priority: -7,
            at,
            id: 42,
        };
        let text = cursor.to_string();
        assert_eq!(format!(" {text}\r\n").parse::<Cursor>().unwrap(), cursor);
        for bad in ["", "1.2.3", &text[..text.len() - 1], "ffffffffffffffff.0.0.0.0.0.0.q", "0.0.0.0.0.0.0.qaéa"] {
            assert!(bad.parse::<Cursor>().is_err(), "{bad}");
        }
    }
}

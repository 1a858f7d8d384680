//! Makes a run of very short jobs record its outcomes in fewer statements.
//!
//! The worker's completer sends a statement as soon as it has an outcome. With jobs of a millisecond that is a commit for
//! every job or two, and a server on the same machine then takes as much processor time as the jobs do. The completer
//! also calls the event hook, so a pause in the hook lets the next statement's outcomes gather.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The least time between two statements. A crash repeats the jobs of about this much time.
const INTERVAL: Duration = Duration::from_millis(25);

/// Events that come closer together than this belong to one statement.
const SAME_STATEMENT: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Pacing {
    /// When the last event came, and when the last statement's first one did.
    last: Mutex<Option<(Instant, Instant)>>,
}

impl Pacing {
    /// Called for each recorded outcome, whose job took `ran_for`. It never delays after a job that is longer than the pause.
    pub fn pause(&self, ran_for: Duration) {
        let (mut last, now) = (self.last.lock(), Instant::now());
        *last = Some(match *last {
            Some((event, statement)) if now - event < SAME_STATEMENT => (now, statement),
            Some((_, statement)) if ran_for < INTERVAL => {
                std::thread::sleep(INTERVAL.saturating_sub(now - statement));
                (Instant::now(), Instant::now())
            }
            _ => (now, now),
        });
    }
}

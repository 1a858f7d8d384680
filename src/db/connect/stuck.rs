//! Counts the threads that are stuck in the driver, and slows down new connections when there are many.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};

/// With this many threads stuck, only one connection is tried in each `DIAL_INTERVAL`.
const CAP: usize = 32;

/// Connecting never stops altogether, or threads that stay stuck would make an outage last for ever.
const DIAL_INTERVAL: Duration = Duration::from_secs(5);

/// Threads that were given up on. The driver cannot be interrupted, so each ends only when its link does.
#[derive(Default)]
pub(crate) struct StuckThreads(Mutex<State>);

#[derive(Default)]
struct State {
    threads: Vec<JoinHandle<()>>,
    last_admitted: Option<Instant>,
}

impl StuckThreads {
    pub fn abandon(&self, thread: JoinHandle<()>) {
        self.0.lock().threads.push(thread);
    }

    /// Asks whether another connection may be tried.
    pub(super) fn admit(&self, now: Instant) -> Result<()> {
        let mut state = self.0.lock();
        state.threads.retain(|thread| !thread.is_finished());
        let stuck = state.threads.len();
        if stuck >= CAP && state.last_admitted.is_some_and(|last| now < last + DIAL_INTERVAL) {
            return Err(Error::new(ErrorKind::Unavailable, format!("{stuck} connections are stalled")));
        }
        state.last_admitted = Some(now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::thread::spawn;

    #[test]
    fn past_the_cap_connections_are_slowed_but_never_stopped() {
        let (stuck, now) = (StuckThreads::default(), Instant::now());
        let (_release, stalled) = crossbeam_channel::bounded::<()>(0);
        for _ in 0..CAP {
            stuck.admit(now).unwrap();
            let stalled = stalled.clone();
            stuck.abandon(spawn("test", move || stalled.recv().unwrap_or_default()).unwrap());
        }
        assert!(stuck.admit(now).unwrap_err().is_transient());
        stuck.admit(now + DIAL_INTERVAL).unwrap();
        stuck.admit(now + DIAL_INTERVAL).unwrap_err();
    }
}

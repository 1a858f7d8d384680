//! Notices when the server's clock steps forward. It has no I/O and no clock of its own.
//!
//! Such a step ends all leases at once. The next claim would then take the tasks that this process is still running,
//! start them a second time, and count each as a crash. So a claim states the latest time that it expects on the
//! server, and takes nothing if the server is past it.

use std::time::{Duration, Instant, SystemTime};

/// A smaller step cannot be told from a statement that was slow to arrive.
const MIN_STEP: Duration = Duration::from_secs(1);

/// The server's time in the last reply, and when that statement was sent.
#[derive(Clone, Copy, Default)]
pub(super) struct ServerClock(Option<(SystemTime, Instant)>);

impl ServerClock {
    pub fn read_at(server_time: SystemTime, sent: Instant) -> Self {
        Self(Some((server_time, sent)))
    }

    /// The latest time on the server at which a claim that is sent `now` is safe. A renewed lease always has half
    /// of its term left, so a step of a third ends none.
    pub fn latest(self, now: Instant, lease: Duration) -> Option<SystemTime> {
        let (server_time, sent) = self.0?;
        let margin = (lease / 3).clamp(MIN_STEP, crate::time::CENTURY);
        server_time.checked_add(now.saturating_duration_since(sent) + margin)
    }
}

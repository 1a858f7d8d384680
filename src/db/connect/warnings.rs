//! Logs each warning about a connection's settings once, although every new connection meets the same problem.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// Messages can quote a server's errors, so the number that is remembered and logged is bounded.
const MAX_WARNINGS: usize = 32;

#[derive(Default)]
pub(super) struct Warnings(Mutex<BTreeSet<String>>);

impl Warnings {
    pub fn once(&self, message: String) {
        let mut logged = self.0.lock();
        if logged.len() < MAX_WARNINGS && logged.insert(message.clone()) {
            drop(logged);
            log::warn!(target: "pgwake::connect", "{message}");
        }
    }
}

//! The figures that describe a queue's load.

use std::time::Duration;

/// A queue's load, over all processes and SQL producers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub(crate) backlog: u64,
    pub(crate) backlog_age: Duration,
    pub(crate) add_rate: f64,
    pub(crate) dispatch_rate: f64,
}

impl Stats {
    /// Tasks or messages that are ready. Exact up to 10,000, and an estimate beyond.
    ///
    /// Messages that are behind a retry of their key are left out, because no worker could take them.
    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    /// How long the oldest of them has been ready; zero if there is none.
    pub fn backlog_age(&self) -> Duration {
        self.backlog_age
    }

    /// Tasks that became ready per second, over the last 30 s. An estimate.
    ///
    /// A delayed task counts when it comes due, and so does each retry.
    pub fn add_rate(&self) -> f64 {
        self.add_rate
    }

    /// Tasks claimed per second, over the last 30 s. An estimate.
    pub fn dispatch_rate(&self) -> f64 {
        self.dispatch_rate
    }
}

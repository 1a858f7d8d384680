//! What the database reports about one queue.

use crate::broker::Stats;

/// Everything about one queue name, plain tasks and keyed messages together.
///
/// The counts of long queues are [estimates](Self::is_exact).
#[derive(Clone, Debug, PartialEq)]
pub struct QueueInfo {
    pub(crate) name: String,
    pub(crate) stats: Stats,
    pub(crate) running: u64,
    pub(crate) scheduled: u64,
    pub(crate) dead: u64,
    pub(crate) paused: bool,
    pub(crate) is_exact: bool,
    pub(crate) is_held: bool,
    pub(crate) is_unserved: bool,
}

impl QueueInfo {
    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its backlog and rates.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Tasks held under a lease. They are counted, and never estimated.
    pub fn running(&self) -> u64 {
        self.running
    }

    /// Tasks waiting for a delay, a retry or a group, and messages behind a retry of their key.
    pub fn scheduled(&self) -> u64 {
        self.scheduled
    }

    /// Dead tasks.
    pub fn dead(&self) -> u64 {
        self.dead
    }

    /// Whether the queue is paused.
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Whether the whole queue is on [hold](crate::Queue::hold).
    pub fn is_on_hold(&self) -> bool {
        self.is_held
    }

    /// Whether plain tasks or keyed messages are ready, while no live worker serves their kind, none of them is
    /// running, and none was claimed in the last 30 s.
    pub fn is_unserved(&self) -> bool {
        self.is_unserved
    }

    /// Whether every task was counted. If not, the larger counts come from a sample.
    pub fn is_exact(&self) -> bool {
        self.is_exact
    }
}

//! Throwaway servers and unreliable links, for the tests and the benchmarks.

#![allow(dead_code, reason = "each test or benchmark uses a part")]

pub mod alone;
pub mod db;
pub mod pgbouncer;
pub mod proxy;
pub mod server;
pub mod tour;

use std::time::{Duration, Instant};

/// Far longer than anything should take, so that only a bug reaches it.
pub const LONG: Duration = Duration::from_secs(30);

/// A poll interval so long that only a notification can explain a wake-up.
pub const NEVER: Duration = Duration::from_secs(3600);

pub const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

/// Waits for a condition by checking it repeatedly.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "never happened: {what}");
        // Many conditions open a connection, so a long wait asks less often and leaves the processors to the work.
        std::thread::sleep((start.elapsed() / 8).clamp(ms(5), ms(100)));
    }
}

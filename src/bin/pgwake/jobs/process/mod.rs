//! The jobs' processes: how they start, are signalled, and end with their worker.

pub mod child;
pub mod groups;
pub mod init;
pub mod launch;
pub mod signals;
pub mod watchdog;

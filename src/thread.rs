//! Starts the library's threads.

use std::thread::JoinHandle;

use crate::error::{Error, ErrorKind, Result};

/// Starts a thread named `pgwake-{role}`. Running out of threads is a transient error, not a panic.
pub(crate) fn spawn<T: Send + 'static>(role: &str, body: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let started = std::thread::Builder::new().name(format!("pgwake-{role}")).spawn(body);
    started.map_err(|error| Error::caused_by(ErrorKind::Overloaded, error).context("cannot start a thread"))
}

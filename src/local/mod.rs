//! A private PostgreSQL server, run from the programs that are installed on this machine.
//!
//! | File | Job |
//! |---|---|
//! | `server.rs` | The public handle, and the order of the steps that start or join a server. |
//! | `directory.rs` | The files of a server, and the directory that holds its socket. |
//! | `cluster.rs` | Creates the data directory, and starts PostgreSQL on it. |
//! | `repair.rs` | Undoes what archivers and other tools do to a data directory. |
//! | `supervisor.rs` | The process that stops the server after its last user. |
//! | `programs.rs`, `account.rs` | Which programs run, and as whom. |
//! | `lock.rs` | File locks, which tell whether a process is alive without trusting a process id. |
//! | `files.rs` | Opens and removes files. |

mod account;
mod cluster;
mod directory;
mod files;
mod isolated;
mod lock;
mod programs;
mod repair;
mod server;
mod supervisor;

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

pub use server::LocalServer;

use crate::error::{Error, ErrorKind, Result};

/// The longest wait for any one step. It leaves time to replay a full write-ahead log after a crash.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);

const DISK_FULL: &str = "the disk is full; free at least 100 MB, or choose a directory on another disk";

fn out_of_reach() -> Error {
    Error::invalid(
        "it is running, but its socket is out of reach: the temporary directory was cleaned, or the server belongs to \
         an older pgwake, another container or a hard-linked copy; let the commands that are using it end, or interrupt \
         them, and then try again",
    )
}

/// Repeats `attempt` until it returns a value, for at most [`STEP_TIMEOUT`].
fn poll<T>(waiting_for: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        if start.elapsed() > STEP_TIMEOUT {
            return Err(Error::new(ErrorKind::Timeout, format!("waited {STEP_TIMEOUT:?} for {waiting_for}")));
        }
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// Turns an I/O error into one that names the file.
trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let cause: io::Error = error.into();
            let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            let error = Error::caused_by(ErrorKind::InvalidInput, cause).context(format_args!("{path:?}"));
            if is_full { error.explained(ErrorKind::Overloaded, DISK_FULL) } else { error }
        })
    }
}

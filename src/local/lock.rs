//! Locks on files. The kernel releases one when the last process that has the file open ends, however it ends.

use std::fs::File;
use std::path::PathBuf;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::AtPath;
use super::files::open_private;
use crate::error::Result;

/// An open lock file. Two values for one path exclude each other, also within one process.
pub(super) struct Lock {
    file: File,
    path: PathBuf,
}

impl Lock {
    /// Opens the file without locking it.
    pub fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { file: open_private(&path)?, path })
    }

    pub fn try_exclusive(&self) -> Result<bool> {
        self.try_lock(FlockOperation::NonBlockingLockExclusive)
    }

    pub fn try_shared(&self) -> Result<bool> {
        self.try_lock(FlockOperation::NonBlockingLockShared)
    }

    fn try_lock(&self, operation: FlockOperation) -> Result<bool> {
        match flock(&self.file, operation) {
            Err(Errno::WOULDBLOCK | Errno::INTR) => Ok(false),
            result => result.map(|()| true).at(&self.path),
        }
    }

    pub fn unlock(&self) {
        // Closing the file releases the lock too, so a failure here only delays that.
        let _ = flock(&self.file, FlockOperation::Unlock);
    }

    /// Returns a descriptor for a child process, which then holds the lock until it and its own children end.
    pub fn for_child(&self) -> Result<File> {
        self.file.try_clone().at(&self.path)
    }
}

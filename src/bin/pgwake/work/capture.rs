//! What is held of a job's output: its unfinished line, its result, and the end of its errors. All are bounded.

use std::io::{self, Read, Seek, Write};

use pgwake::{Failure, MAX_PAYLOAD_BYTES};
use tempfile::SpooledTempFile;

/// A longer line is passed on in pieces.
const LINE_BYTES: usize = 1 << 20;

/// How much of standard error is stored with a failure.
const TAIL_BYTES: usize = 2 << 10;

/// Up to here, sending a result that nobody keeps is cheaper than asking. Beyond, it waits on disk.
const SMALL_RESULT_BYTES: usize = 64 << 10;

/// Regroups a stream into whole lines.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    /// Returns what can be printed now.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let held = self.0.len();
        self.0.extend_from_slice(bytes);
        let end = match bytes.iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => held + newline + 1,
            // One byte stays, so that `finish` knows that the line is open.
            None if self.0.len() > LINE_BYTES => self.0.len() - 1,
            None => return Vec::new(),
        };
        let rest = self.0.split_off(end);
        std::mem::replace(&mut self.0, rest)
    }

    /// The last line, with the newline that it lacks, so that another job's line does not continue it.
    pub fn finish(mut self) -> Vec<u8> {
        if !self.0.is_empty() {
            self.0.push(b'\n');
        }
        self.0
    }
}

/// The end of a stream.
#[derive(Default)]
pub struct Tail {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        let excess = self.bytes.len().saturating_sub(TAIL_BYTES);
        self.is_cut |= excess > 0;
        self.bytes.drain(..excess);
    }

    /// `cause`, followed by the tail if there is one.
    pub fn explain(&self, cause: &str) -> String {
        match String::from_utf8_lossy(&self.bytes).trim() {
            "" => cause.into(),
            tail => format!("{cause}: {}{tail}", if self.is_cut { "..." } else { "" }),
        }
    }
}

/// Standard output, as the task's result.
pub enum Spool {
    Held { file: SpooledTempFile, size: usize },
    Unwanted,
    Lost(Failure),
}

impl Spool {
    pub fn new() -> Self {
        Self::Held { file: SpooledTempFile::new(SMALL_RESULT_BYTES), size: 0 }
    }

    /// `is_kept` is asked once, and only when the output has grown large.
    pub fn push(&mut self, bytes: &[u8], is_kept: impl FnOnce() -> bool) {
        let Self::Held { file, size } = self else { return };
        let was_small = *size <= SMALL_RESULT_BYTES;
        *size += bytes.len();
        if was_small && *size > SMALL_RESULT_BYTES && !is_kept() {
            *self = Self::Unwanted;
        } else if *size > MAX_PAYLOAD_BYTES {
            let limit = MAX_PAYLOAD_BYTES >> 20;
            *self = Self::Lost(Failure::permanent(format!("the output is over the limit of {limit} MiB for a result")));
        } else if let Err(error) = file.write_all(bytes) {
            *self = Self::Lost(spool_failure(&error));
        }
    }

    pub fn finish(self) -> Result<Vec<u8>, Failure> {
        let mut result = Vec::new();
        match self {
            Self::Held { mut file, .. } => {
                file.rewind().and_then(|()| file.read_to_end(&mut result)).map_err(|error| spool_failure(&error))?;
            }
            Self::Unwanted => {}
            Self::Lost(failure) => return Err(failure),
        }
        Ok(result)
    }
}

fn spool_failure(error: &io::Error) -> Failure {
    format!("cannot keep the output in a temporary file: {error}").into()
}

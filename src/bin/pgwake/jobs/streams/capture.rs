//! Bounded buffers for a job's output: its unfinished line, its result, and the ends of its streams.

use std::cell::RefCell;
use std::io::{self, Read, Seek, Write};

use pgwake::MAX_PAYLOAD_BYTES;
use tempfile::SpooledTempFile;

use crate::output::text;

/// A longer line is passed on in pieces.
const LINE_BYTES: usize = 1 << 20;

/// A tag is cut at the length of the longest path on Linux.
const TAG_BYTES: usize = 4096;

/// How much of each stream is stored with a failure.
const TAIL_BYTES: usize = 2 << 10;

/// A result up to this size is sent without asking whether the task keeps it. A larger one waits on disk.
const SMALL_RESULT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Out,
    Error,
}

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

/// Starts each line of a stream with a tag and a tab.
pub struct Tagger {
    prefix: String,
    is_inside_line: bool,
}

impl Tagger {
    /// The tag is escaped, so that it stays on one line, and is cut, since it is repeated for every line.
    pub fn new(tag: &[u8]) -> Self {
        Self { prefix: text::line(&tag[..tag.len().min(TAG_BYTES)]) + "\t", is_inside_line: false }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut tagged = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if !std::mem::replace(&mut self.is_inside_line, !piece.ends_with(b"\n")) {
                tagged.extend_from_slice(self.prefix.as_bytes());
            }
            tagged.extend_from_slice(piece);
        }
        tagged
    }

    pub fn is_inside_line(&self) -> bool {
        self.is_inside_line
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

    /// `None` if the stream had nothing but white space.
    pub fn text(&self) -> Option<String> {
        match String::from_utf8_lossy(&self.bytes).trim() {
            "" => None,
            tail => Some(format!("{}{tail}", if self.is_cut { "..." } else { "" })),
        }
    }
}

/// Both streams as the job wrote them, which a run prints and stores.
pub struct Transcript {
    /// Whether the lines are also printed as they come.
    pub is_printed_live: bool,
    streams: RefCell<[SpooledTempFile; 2]>,
}

impl Transcript {
    pub fn new(is_printed_live: bool) -> Self {
        Self { is_printed_live, streams: [(); 2].map(|()| SpooledTempFile::new(SMALL_RESULT_BYTES)).into() }
    }

    pub fn push(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        self.streams.borrow_mut()[stream as usize].write_all(bytes)
    }

    /// Standard output and standard error.
    pub fn into_streams(self) -> [SpooledTempFile; 2] {
        self.streams.into_inner()
    }
}

/// Standard output, as the task's result.
pub enum Spool {
    Held { file: SpooledTempFile, size: usize },
    Unwanted,
    TooLarge,
}

impl Spool {
    pub fn new() -> Self {
        Self::Held { file: SpooledTempFile::new(SMALL_RESULT_BYTES), size: 0 }
    }

    /// Calls `is_kept` at most once, when the output has grown large.
    pub fn push(&mut self, bytes: &[u8], is_kept: impl FnOnce() -> bool) -> io::Result<()> {
        let Self::Held { file, size } = self else { return Ok(()) };
        let was_small = *size <= SMALL_RESULT_BYTES;
        *size += bytes.len();
        if was_small && *size > SMALL_RESULT_BYTES && !is_kept() {
            *self = Self::Unwanted;
        } else if *size > MAX_PAYLOAD_BYTES {
            *self = Self::TooLarge;
        } else {
            file.write_all(bytes)?;
        }
        Ok(())
    }

    /// Takes the result, which is `None` if it is over the limit.
    pub fn finish(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut result = Vec::new();
        match std::mem::replace(self, Self::Unwanted) {
            Self::Held { mut file, .. } => drop(file.rewind().and_then(|()| file.read_to_end(&mut result))?),
            Self::Unwanted => {}
            Self::TooLarge => return Ok(None),
        }
        Ok(Some(result))
    }
}

//! Takes one attempt's output to wherever the options send it.

use std::io::{Seek, Write};

use anyhow::{Context, Result};
use tempfile::SpooledTempFile;

use super::capture::{Lines, Stream, Tagger, Tail};
use super::logs::OutputFiles;
use super::printer::Part;

/// Grouped output beyond this size waits in a temporary file.
const MEMORY_BYTES: usize = 64 << 10;

pub const CANNOT_SPOOL: &str = "cannot keep a job's output in a temporary file; check TMPDIR";

pub struct Relay {
    pub files: Option<OutputFiles>,
    /// The end of each stream, which explains a failure.
    tails: [Tail; 2],
    /// Whether a failure is explained with standard output too. A run stores all of that by itself.
    pub quotes_output: bool,
    /// Whether nothing is to be printed from here.
    pub is_muted: bool,
    streams: [(Option<Tagger>, Buffer); 2],
}

enum Buffer {
    Lines(Lines),
    Whole(SpooledTempFile),
}

impl Relay {
    pub fn new(files: Option<OutputFiles>, tag: Option<&[u8]>, is_grouped: bool) -> Self {
        let buffer = || match is_grouped {
            true => Buffer::Whole(SpooledTempFile::new(MEMORY_BYTES)),
            false => Buffer::Lines(Lines::default()),
        };
        Self {
            files,
            tails: Default::default(),
            quotes_output: false,
            is_muted: false,
            streams: [(); 2].map(|()| (tag.map(Tagger::new), buffer())),
        }
    }

    /// Returns what should be printed now.
    pub fn push(&mut self, stream: Stream, bytes: &[u8]) -> Result<Vec<u8>> {
        self.files.iter_mut().try_for_each(|files| files.write(stream, bytes))?;
        self.tails[stream as usize].push(bytes);
        if self.is_muted {
            return Ok(Vec::new());
        }
        let (tagger, buffer) = &mut self.streams[stream as usize];
        let tagged = tagger.as_mut().map(|tagger| tagger.push(bytes));
        let bytes = tagged.as_deref().unwrap_or(bytes);
        match buffer {
            Buffer::Lines(lines) => Ok(lines.push(bytes)),
            Buffer::Whole(file) => file.write_all(bytes).map(|()| Vec::new()).context(CANNOT_SPOOL),
        }
    }

    /// `cause`, followed by the ends of the streams. Standard output starts a line, so that it does not tell apart
    /// failures that have the same cause.
    pub fn explain(&self, cause: &str) -> String {
        let [output, error] = [Stream::Out, Stream::Error].map(|stream| self.tails[stream as usize].text());
        let error = error.map(|tail| format!(": {tail}")).unwrap_or_default();
        let output = output.filter(|_| self.quotes_output).map(|tail| format!("\nstandard output: {tail}"));
        format!("{cause}{error}{}", output.unwrap_or_default())
    }

    /// Takes what has not been printed. Grouped output without a tag is unchanged, so it may be binary.
    pub fn finish(&mut self) -> Result<Vec<Part>> {
        let mut parts = Vec::<Part>::new();
        for (stream, (tagger, buffer)) in [Stream::Out, Stream::Error].into_iter().zip(&mut self.streams) {
            match std::mem::replace(buffer, Buffer::Lines(Lines::default())) {
                Buffer::Lines(lines) => {
                    let last = Some(lines.finish()).filter(|last| !last.is_empty());
                    parts.extend(last.map(|last| (stream, Box::new(std::io::Cursor::new(last)) as _)));
                }
                Buffer::Whole(mut file) => {
                    if tagger.as_ref().is_some_and(Tagger::is_inside_line) {
                        file.write_all(b"\n").context(CANNOT_SPOOL)?;
                    }
                    if file.stream_position()? > 0 {
                        file.rewind()?;
                        parts.push((stream, Box::new(file)));
                    }
                }
            }
        }
        Ok(parts)
    }
}

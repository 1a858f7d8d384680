//! Holds the ids of new tasks until they are committed, and then prints them.

use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use anyhow::{Context, Result};
use pgwake::Enqueued;
use serde_json::json;
use tempfile::SpooledTempFile;

use crate::output::{self, Format, text};

/// Beyond this many bytes, the ids are kept in a temporary file.
const MEMORY_BYTES: usize = 8 << 20;

pub struct Receipts {
    format: Format,
    /// Whether the JSON says of each task if it replaced another.
    shows_replaced: bool,
    lines: BufWriter<SpooledTempFile>,
    skipped: u64,
    replaced: u64,
}

impl Receipts {
    pub fn new(format: Format, shows_replaced: bool) -> Self {
        let lines = BufWriter::new(SpooledTempFile::new(MEMORY_BYTES));
        Self { format, shows_replaced, lines, skipped: 0, replaced: 0 }
    }

    /// Forgets the ids of a transaction that was rolled back.
    pub fn clear(&mut self) {
        *self = Self::new(self.format, self.shows_replaced);
    }

    pub fn add(&mut self, sent: &[Enqueued]) -> Result<()> {
        self.replaced += sent.iter().filter(|task| task.has_replaced()).count() as u64;
        self.skipped += sent.iter().filter(|task| !task.is_new() && !task.has_replaced()).count() as u64;
        let written = sent.iter().try_for_each(|task| {
            if self.format == Format::Text {
                return writeln!(self.lines, "{}", task.id());
            }
            let mut object = json!({ "id": task.id().get(), "new": task.is_new() });
            if self.shows_replaced {
                object["replaced"] = task.has_replaced().into();
            }
            writeln!(self.lines, "{object}")
        });
        written.and_then(|()| self.lines.flush()).context("cannot keep the ids in a temporary file; check TMPDIR")
    }

    pub fn print(mut self) -> Result<()> {
        self.lines.rewind()?;
        let mut lines = BufReader::new(self.lines.get_mut());
        while let piece @ [_, ..] = lines.fill_buf()? {
            output::write(piece)?;
            let length = piece.len();
            lines.consume(length);
        }
        if self.skipped > 0 && self.format == Format::Text {
            output::say(format_args!("skipped {} whose dedup key was taken", text::tasks(self.skipped)));
        }
        if self.replaced > 0 && self.format == Format::Text {
            output::say(format_args!("replaced {} with the same dedup key", text::tasks(self.replaced)));
        }
        Ok(())
    }
}

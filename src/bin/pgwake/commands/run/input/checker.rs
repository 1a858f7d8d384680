//! Checks a table's header and rows, and keeps the rows in a temporary file until the jobs need them.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};

use anyhow::{Context, Result, ensure};
use pgwake::MAX_PAYLOAD_BYTES;

use super::InputOptions;
use crate::jobs::template::{Needs, row};

pub const CANNOT_SPOOL: &str = "cannot keep the table in a temporary file; check TMPDIR";

/// Takes a table's rows one at a time.
pub struct Checker<'a> {
    options: &'a InputOptions,
    needs: &'a Needs,
    /// The place and the number of cells of the first row.
    first: Option<(String, usize)>,
    names: Vec<String>,
    spool: BufWriter<File>,
    pub remarks: Vec<String>,
    has_padded_cell: bool,
}

impl<'a> Checker<'a> {
    pub fn new(options: &'a InputOptions, needs: &'a Needs) -> Result<Self> {
        let spool = BufWriter::new(tempfile::tempfile().context(CANNOT_SPOOL)?);
        Ok(Self { options, needs, first: None, names: Vec::new(), spool, remarks: Vec::new(), has_padded_cell: false })
    }

    /// Returns the file of rows, at its start, and the remarks.
    pub fn finish(self) -> Result<(File, Vec<String>)> {
        let mut file = self.spool.into_inner().map_err(|error| error.into_error()).context(CANNOT_SPOOL)?;
        file.rewind()?;
        Ok((file, self.remarks))
    }

    /// Takes the row at `place`, unless it is empty.
    pub fn add(&mut self, cells: &[&str], place: &str) -> Result<()> {
        if cells.iter().all(|cell| cell.trim().is_empty()) {
            return Ok(());
        }
        let is_header = self.first.is_none() && self.options.header.is_some();
        self.first.get_or_insert_with(|| (place.into(), cells.len()));
        if is_header { self.take_header(cells) } else { self.take_row(cells, place) }.with_context(|| place.to_owned())
    }

    fn take_header(&mut self, cells: &[&str]) -> Result<()> {
        self.names = cells.iter().map(|name| name.trim().into()).collect();
        self.needs.check_header(&self.names)
    }

    fn take_row(&mut self, cells: &[&str], place: &str) -> Result<()> {
        let (count, needed) = (cells.len(), self.needs.width);
        // Under --colsep without a header, rows may differ, as the words of lines do.
        let first = self.first.as_ref().filter(|_| self.options.csv || self.options.header.is_some());
        let mut cells = cells;
        if let Some((first_place, width)) = first {
            ensure!(count >= *width, "it has {}, and {first_place} has {width}", columns(count));
            // A separator that is not in quotes has moved the cells after it, or the first row is a title.
            ensure!(
                cells[*width..].iter().all(|cell| cell.is_empty()),
                "it has {}, and {first_place} has {width}; put a cell that holds the separator in quotes, \
                 and remove any title above the table",
                columns(count)
            );
            cells = &cells[..*width];
        }
        // With -n, the numbers run on through a job's rows, and the job is checked as a whole.
        ensure!(
            cells.len() >= needed || self.options.max_args.is_some(),
            "it has {}, and the command has {{{needed}}}",
            columns(cells.len())
        );
        let is_title = self.names.len() > 1 && self.names[1..].iter().all(String::is_empty);
        ensure!(
            !is_title || cells[1..].iter().all(|cell| cell.is_empty()),
            "the header names only its first column; remove any title above the table"
        );
        if cells.iter().any(|cell| cell.trim() != *cell) && !std::mem::replace(&mut self.has_padded_cell, true) {
            self.remarks.push(format!("spaces around cells were kept, first on {place}"));
        }
        let payload = row::encode(&self.names, cells);
        ensure!(payload.len() <= MAX_PAYLOAD_BYTES, "it is over the limit of {} MiB", MAX_PAYLOAD_BYTES >> 20);
        self.spool.write_all(&payload).and_then(|()| self.spool.write_all(b"\0")).context(CANNOT_SPOOL)
    }
}

fn columns(count: usize) -> String {
    format!("{count} column{}", if count == 1 { "" } else { "s" })
}

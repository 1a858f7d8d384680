//! Reads CSV as Excel, LibreOffice and Google Sheets save it.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use pgwake::MAX_PAYLOAD_BYTES;

use super::checker::{CANNOT_SPOOL, Checker};
use crate::input::records::Records;

/// The separators that spreadsheets use, depending on their language and on the format that was chosen.
const SEPARATORS: [(u8, &str); 3] = [(b',', "commas"), (b';', "semicolons"), (b'\t', "tabs")];

/// The last line of the copy, which no text has. The parser takes the rest of the file for a cell whose quote is not
/// closed, and this line is then not a row of its own.
const END: &str = "\0";

/// Gives `checker` each row. Without `separator`, the file itself must show which one it has.
pub fn read(input: File, separator: Option<u8>, checker: &mut Checker<'_>) -> Result<()> {
    let (text, declared) = copy_as_text(input)?;
    let separator = match separator.or(declared) {
        Some(separator) => separator,
        None => {
            let (separator, name) = find_separator(&text)?;
            checker.remarks.extend((separator != b',').then(|| format!("its columns were split at {name}")));
            separator
        }
    };
    let mut rows = Rows::new(&text, separator)?;
    while let Some((line, row)) = rows.next()? {
        checker.add(&Vec::from_iter(row), &format!("line {line}"))?;
    }
    Ok(())
}

/// Copies the input as UTF-8 with LF line endings, line for line, so that it can be read more than once. Also returns
/// the separator that a first line such as `sep=;` declares to Excel.
fn copy_as_text(input: File) -> Result<(File, Option<u8>)> {
    let (mut lines, mut declared) = (Records::lines(input)?, None);
    let mut copy = BufWriter::new(tempfile::tempfile().context(CANNOT_SPOOL)?);
    let mut is_first = true;
    lines.allows_returns = true;
    while let Some(mut line) = lines.read_even_blank()? {
        if let (true, [b's', b'e', b'p', b'=', separator]) = (std::mem::take(&mut is_first), &line[..]) {
            declared = Some(*separator);
            line.clear();
        }
        // Excel's "CSV (Macintosh)" ends its lines with a carriage return alone.
        line.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        line.push(b'\n');
        copy.write_all(&line).context(CANNOT_SPOOL)?;
    }
    writeln!(copy, "{END}").context(CANNOT_SPOOL)?;
    Ok((copy.into_inner().map_err(|error| error.into_error()).context(CANNOT_SPOOL)?, declared))
}

/// Chooses the separator that splits the first row. If several do, only one may split all rows alike.
fn find_separator(text: &File) -> Result<(u8, &'static str)> {
    let mut candidates = Vec::new();
    for (separator, name) in SEPARATORS {
        // An error means that the quotes do not fit this separator.
        if let Ok(Some((width @ 2.., is_even))) = shape(text, separator) {
            candidates.push(((separator, name), width, is_even));
        }
    }
    let even = Vec::from_iter(candidates.iter().filter(|(.., is_even)| *is_even));
    match (&candidates[..], &even[..]) {
        ([], _) => Ok(SEPARATORS[0]),
        ([(only, ..)], _) | (_, [(only, ..)]) => Ok(*only),
        _ => {
            let names =
                Vec::from_iter(candidates.iter().map(|((_, name), width, _)| format!("{width} columns at {name}")));
            bail!(
                "its first row splits into {}; say which with --colsep, as in --csv --colsep ';'",
                names.join(", or ")
            )
        }
    }
}

/// The number of cells in the first row that is not empty, and whether every other such row has as many.
fn shape(text: &File, separator: u8) -> Result<Option<(usize, bool)>> {
    let (mut rows, mut first) = (Rows::new(text, separator)?, None);
    let is_filler = |c: char| c.is_whitespace() || ",;".contains(c);
    while let Some((_, row)) = rows.next()? {
        if row.as_slice().chars().all(is_filler) {
            continue;
        }
        // Under the wrong separator, `1;"a,b"` is cut inside its quotes.
        let is_cut = row.iter().any(|cell| cell.contains(";\"") || cell.contains("\t\"") || cell.contains(",\""));
        let width = *first.get_or_insert(row.len());
        if width == 1 || row.len() != width || (is_cut && row.iter().any(|cell| cell.matches('"').count() % 2 == 1)) {
            return Ok(Some((width, false)));
        }
    }
    Ok(first.map(|width| (width, true)))
}

struct Rows<'a> {
    reader: csv::Reader<BufReader<std::io::Take<&'a File>>>,
    row: StringRecord,
}

impl<'a> Rows<'a> {
    fn new(mut text: &'a File, separator: u8) -> Result<Self> {
        text.rewind()?;
        let mut builder = ReaderBuilder::new();
        let reader =
            builder.delimiter(separator).has_headers(false).flexible(true).from_reader(BufReader::new(text.take(0)));
        Ok(Self { reader, row: StringRecord::new() })
    }

    /// The next row, with the line on which it starts.
    fn next(&mut self) -> Result<Option<(u64, &StringRecord)>> {
        // The limit keeps a quote that is never closed from filling the memory.
        self.reader.get_mut().get_mut().set_limit(MAX_PAYLOAD_BYTES as u64);
        if !self.reader.read_record(&mut self.row)? || self.row.as_slice() == END {
            return Ok(None);
        }
        // The position that the parser gives a row is before the blank lines above it, so this counts back from its end.
        let (cells, end) = (self.row.as_slice(), self.reader.position().line());
        let is_closed = !cells.contains(END) && self.reader.get_ref().get_ref().limit() > 0;
        let line = end - cells.matches('\n').count() as u64 - u64::from(is_closed);
        ensure!(is_closed, "line {line}: a quote is not closed, or the row is over {} MiB", MAX_PAYLOAD_BYTES >> 20);
        Ok(Some((line, &self.row)))
    }
}

//! Splits a file into payloads, holding one at a time.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use pgwake::MAX_PAYLOAD_BYTES;

/// Room for what surrounds a payload on its line: a byte-order mark and the line's ending.
const FRAMING: usize = 8;

pub struct Records {
    reader: Box<dyn BufRead>,
    form: Form,
    /// The number of the last record that was read. Blank ones count too.
    number: u64,
    first_padded: Option<u64>,
    /// Whether a line may hold carriage returns, which the caller then deals with.
    pub allows_returns: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Utf8Lines,
    /// The decoder replaces invalid UTF-16 with U+FFFD, so that character is refused in this form only.
    Utf16Lines,
    NulSeparated,
}

impl Records {
    /// Lines of UTF-8, or of UTF-16 after a byte-order mark.
    pub fn lines(input: impl Read + 'static) -> Result<Self> {
        let mut input = BufReader::new(input);
        let form = if matches!(input.fill_buf()?, [0xfe | 0xff, ..]) { Form::Utf16Lines } else { Form::Utf8Lines };
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
        Ok(Self {
            reader: Box::new(BufReader::new(decoded)),
            form,
            number: 0,
            first_padded: None,
            allows_returns: false,
        })
    }

    /// Any bytes, as `find -print0` writes them.
    pub fn nul_separated(input: impl Read + 'static) -> Self {
        Self {
            reader: Box::new(BufReader::new(input)),
            form: Form::NulSeparated,
            number: 0,
            first_padded: None,
            allows_returns: false,
        }
    }

    /// Names the last record that was read.
    pub fn place(&self) -> String {
        format!("{} {}", if self.form == Form::NulSeparated { "record" } else { "line" }, self.number)
    }

    /// The first line that ended in a space, which nobody sees in an editor.
    pub fn first_padded(&self) -> Option<u64> {
        self.first_padded
    }

    /// The next payload that is not blank.
    pub fn read(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(payload) = self.read_even_blank()? {
            let is_text = self.form != Form::NulSeparated;
            if payload.is_empty() || (is_text && std::str::from_utf8(&payload).is_ok_and(|line| line.trim().is_empty()))
            {
                continue;
            }
            if is_text && payload.ends_with(b" ") {
                self.first_padded.get_or_insert(self.number);
            }
            return Ok(Some(payload));
        }
        Ok(None)
    }

    /// The next record, without its ending.
    pub fn read_even_blank(&mut self) -> Result<Option<Vec<u8>>> {
        let (separator, mut record) = (if self.form == Form::NulSeparated { 0 } else { b'\n' }, Vec::new());
        if self.reader.by_ref().take((MAX_PAYLOAD_BYTES + FRAMING) as u64).read_until(separator, &mut record)? == 0 {
            return Ok(None);
        }
        self.number += 1;
        record.pop_if(|last| *last == separator);
        self.payload(record).map(Some).with_context(|| self.place())
    }

    fn payload(&self, record: Vec<u8>) -> Result<Vec<u8>> {
        let too_long = || anyhow!("it is over the limit of {} MiB", MAX_PAYLOAD_BYTES >> 20);
        ensure!(record.len() < MAX_PAYLOAD_BYTES + FRAMING, too_long());
        let payload = if self.form == Form::NulSeparated { record } else { self.text(&record)?.into() };
        ensure!(payload.len() <= MAX_PAYLOAD_BYTES, too_long());
        Ok(payload)
    }

    fn text<'a>(&self, line: &'a [u8]) -> Result<&'a str> {
        let line = std::str::from_utf8(line).map_err(|_| anyhow!("it is not UTF-8 text; save the file as UTF-8"))?;
        // Files that were joined have a byte-order mark at the start of each part.
        let line = line.trim_start_matches('\u{feff}').trim_end_matches('\r');
        ensure!(
            !line.contains('\0'),
            "it is not text, as it holds NUL; save the file as UTF-8, or split at NUL with -0"
        );
        ensure!(
            self.allows_returns || !line.contains('\r'),
            "it holds a carriage return; save the file with LF or CRLF line endings"
        );
        ensure!(self.form != Form::Utf16Lines || !line.contains('\u{fffd}'), "it is not valid UTF-16 text");
        Ok(line)
    }
}

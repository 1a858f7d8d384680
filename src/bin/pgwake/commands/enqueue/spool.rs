//! Reads and checks a whole input before any of it is sent.
//!
//! The transaction then never waits for a slow producer, and can be run again after a deadlock.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use serde::de::IgnoredAny;
use tempfile::SpooledTempFile;

use crate::input::records::Records;
use crate::input::task_options::TaskOptions;
use crate::output::{self, text};

/// Beyond this many bytes, the input is kept in a temporary file.
const MEMORY_BYTES: usize = 8 << 20;

const TEMPORARY_FILE: &str = "cannot keep the input in a temporary file; check TMPDIR";

pub struct Spool {
    /// The payloads, each followed by the separator, which none of them contains.
    file: SpooledTempFile,
    separator: u8,
    count: u64,
}

impl Spool {
    /// Reads the file at `path`, or standard input for `-`. `before_reading` runs once the file is open.
    pub fn read(
        path: &Path,
        is_nul_separated: bool,
        options: &TaskOptions,
        before_reading: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let name = if path.as_os_str() == "-" { "standard input".into() } else { path.display().to_string() };
        let cannot_read = || format!("cannot read {name}");
        let (file, bar) = open(path).with_context(cannot_read)?;
        before_reading()?;
        let input = bar.wrap_read(file);
        let records = if is_nul_separated { Ok(Records::nul_separated(input)) } else { Records::lines(input) };
        let mut records = records.with_context(cannot_read)?;

        let separator = if is_nul_separated { 0 } else { b'\n' };
        let mut spool = Self { file: SpooledTempFile::new(MEMORY_BYTES), separator, count: 0 };
        let filled = spool.fill(&mut records, options, &bar).and_then(|()| spool.check_json(path));
        bar.finish_and_clear();
        let json_note = filled.context(name.clone()).context("nothing was enqueued")?;
        if spool.count == 0 {
            output::say(format_args!("nothing was enqueued, as {name} holds no tasks"));
        }
        if let Some(note) = json_note {
            output::say(format_args!("{name}: {note}"));
        }
        if let Some(line) = records.first_padded() {
            output::say(format_args!("{name}: spaces at the ends of lines were kept, first on line {line}"));
        }
        Ok(spool)
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// The payloads, from the start.
    pub fn payloads(&mut self) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        self.file.rewind()?;
        Ok(BufReader::new(&mut self.file).split(self.separator))
    }

    fn fill(&mut self, records: &mut Records, options: &TaskOptions, bar: &ProgressBar) -> Result<()> {
        let mut file = BufWriter::new(&mut self.file);
        while let Some(payload) = records.read()? {
            self.count += 1;
            if self.count == 2 {
                options.check_for_many()?;
            }
            file.write_all(&payload).and_then(|()| file.write_all(&[self.separator])).context(TEMPORARY_FILE)?;
            // The task is made now only so that a bad dedup key is reported with its line.
            drop(options.task(payload).with_context(|| records.place())?);
            if self.count.is_multiple_of(4096) {
                bar.set_message(format!("read {}", text::tasks(self.count)));
            }
        }
        file.flush().context(TEMPORARY_FILE)
    }

    /// Refuses a JSON document whose lines are not its items. Lines that are each a whole JSON value pass.
    ///
    /// A single line that holds an array may be meant as one task. Unless the file's name says otherwise it
    /// is taken as that, and a note is returned.
    fn check_json(&mut self, path: &Path) -> Result<Option<&'static str>> {
        if self.separator != b'\n' {
            return Ok(None);
        }
        let first = self.payloads()?.next().transpose()?.unwrap_or_default();
        let Some(&opening @ (b'[' | b'{')) = first.trim_ascii_start().first() else { return Ok(None) };
        self.file.rewind()?;
        let mut values =
            serde_json::Deserializer::from_reader(BufReader::new(&mut self.file)).into_iter::<IgnoredAny>();
        let Some(Ok(_)) = values.next() else { return Ok(None) };
        let spans_lines = values.byte_offset() > first.len();
        let is_lone_array = opening == b'[' && values.next().is_none();
        let has_json_name = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        if is_lone_array && (spans_lines || has_json_name) {
            bail!("it is a JSON array, but a task is a line; put each item on a line with `jq -c '.[]'`");
        }
        if spans_lines {
            bail!("it is JSON that spans lines, but a task is a line; put each value on a line with `jq -c .`");
        }
        Ok(is_lone_array.then_some("its JSON array becomes one task; for a task for each item, use `jq -c '.[]'`"))
    }
}

fn open(path: &Path) -> Result<(File, ProgressBar)> {
    let file =
        if path.as_os_str() == "-" { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
    let metadata = file.metadata()?;
    let bar = if file.is_terminal() {
        ProgressBar::hidden()
    } else if metadata.is_file() {
        output::progress_bar("[{bar:30}] {percent}% {wide_msg}")?
    } else {
        output::progress_bar("{spinner} {bytes} {wide_msg}")?
    };
    bar.set_length(metadata.len());
    Ok((file, bar))
}

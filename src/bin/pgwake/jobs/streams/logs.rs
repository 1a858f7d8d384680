//! `--log-dir` and `--joblog`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgwake::TaskId;
use serde_json::Value;

use super::capture::Stream;
use crate::output::text;

/// The two files that hold one attempt's output. Their names never depend on the input.
pub struct OutputFiles([(PathBuf, File); 2]);

impl OutputFiles {
    /// Creates `ID.ATTEMPT.stdout` and `ID.ATTEMPT.stderr`. An attempt's number comes again after an interruption or
    /// a manual retry, and the names then get a suffix, so that no earlier output is overwritten.
    pub fn create(directory: &Path, id: TaskId, attempt: u32) -> Result<Self> {
        let create = |name: String| {
            let path = directory.join(name);
            File::create_new(&path).map(|file| (path, file))
        };
        let (mut stem, mut repeats) = (format!("{id}.{attempt}"), 1);
        loop {
            match create(format!("{stem}.stdout")).and_then(|out| Ok([out, create(format!("{stem}.stderr"))?])) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => repeats += 1,
                files => return files.map(Self).with_context(|| format!("cannot write to {}", directory.display())),
            }
            stem = format!("{id}.{attempt}-{repeats}");
        }
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        let (path, file) = &mut self.0[stream as usize];
        file.write_all(bytes).with_context(|| format!("cannot write to {}", path.display()))
    }

    pub fn path(&self, stream: Stream) -> &Path {
        &self.0[stream as usize].0
    }
}

/// A file with one line of JSON for each attempt.
pub struct JobLog {
    path: PathBuf,
    file: File,
}

impl JobLog {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).open(path);
        Ok(Self { path: path.into(), file: file.with_context(|| format!("cannot open {}", path.display()))? })
    }

    /// Each line is one write in append mode, so several workers can share the file.
    pub fn append(&self, record: &Value) -> Result<()> {
        let written = (&self.file).write_all(text::json_line(record).as_bytes());
        written.with_context(|| format!("cannot write to {}", self.path.display()))
    }
}

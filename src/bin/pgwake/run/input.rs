//! Reads a run's inputs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pgwake::LocalServer;

use crate::records::Records;
use crate::{output, text};

/// A file that is open, and has not been read yet.
pub struct Source {
    file: File,
    name: String,
    is_nul_separated: bool,
}

pub struct Inputs {
    records: Records,
    name: String,
    private_files: u64,
}

impl Source {
    pub fn open(path: Option<&Path>, is_nul_separated: bool) -> Result<Self> {
        let (name, file) = match path.filter(|path| path.as_os_str() != "-") {
            Some(path) => (path.display().to_string(), File::open(path)),
            None => ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        };
        let file = file.with_context(|| format!("cannot read {name}"))?;
        ensure!(!file.metadata()?.is_dir(), "cannot read {name}: it is a directory");
        if file.is_terminal() {
            output::say("reading inputs from the terminal, one a line; end them with Ctrl-D");
        }
        Ok(Self { file, name, is_nul_separated })
    }

    /// Reads a regular file to its end and goes back, so that a bad line is found before any job starts.
    pub fn check(&self) -> Result<()> {
        if !self.file.metadata()?.is_file() {
            return Ok(());
        }
        let start = (&self.file).stream_position()?;
        let mut inputs = Self { file: self.file.try_clone()?, name: self.name.clone(), ..*self }.read()?;
        while inputs.next()?.is_some() {}
        Ok((&self.file).seek(SeekFrom::Start(start)).map(drop)?)
    }

    /// Blocks until the first bytes arrive.
    pub fn read(self) -> Result<Inputs> {
        let Self { file, name, is_nul_separated } = self;
        let records = if is_nul_separated { Ok(Records::nul_separated(file)) } else { lines(file) };
        Ok(Inputs { records: records.with_context(|| format!("cannot read {name}"))?, name, private_files: 0 })
    }
}

/// The decoder waits for three bytes, in case they are a byte-order mark. A first line of one character would wait for
/// the second line, so it is given a mark, which the decoder drops.
fn lines(file: File) -> Result<Records> {
    let mut input = BufReader::new(file);
    let mark = if matches!(input.fill_buf()?, [0..0x80] | [0..0x80, _]) { "\u{feff}" } else { "" };
    Records::lines(mark.as_bytes().chain(input))
}

impl Inputs {
    pub fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            match self.records.read().with_context(|| self.name.clone())? {
                // `find . | pgwake run -- gzip` lists the files of private servers too, and the jobs would destroy them.
                Some(input) if LocalServer::owns(OsStr::from_bytes(&input)) => self.private_files += 1,
                input => return Ok(input),
            }
        }
    }

    /// What the user should know about the input, once it has ended.
    pub fn remarks(&self) -> Vec<String> {
        let padded = self.records.first_padded();
        let padded =
            padded.map(|line| format!("{}: spaces at the ends of lines were kept, first on line {line}", self.name));
        let private = (self.private_files > 0).then(|| {
            format!("left out the paths in private servers' directories ({})", text::count(self.private_files))
        });
        padded.into_iter().chain(private).collect()
    }
}

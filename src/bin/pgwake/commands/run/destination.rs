//! Where standard output leads, and whether what an earlier process printed there is still there.

use std::fs::File;
use std::io::{IsTerminal, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::Result;
use pgwake::runs::Shown;
use rustix::fs::{OFlags, fcntl_getfl};

use super::identity;
use crate::output::Format;

/// The place of a pipe or a socket, whose reader is new each time.
const FLEETING: i64 = 0;

/// All terminals count as one place.
const TERMINAL: i64 = 1;

/// With `--json`, jobs' output goes to standard error, among the messages.
const MESSAGES: i64 = 2;

pub struct Destination {
    place: i64,
    /// Standard output, if it is a regular file.
    file: Option<File>,
}

impl Destination {
    pub fn of_stdout(format: Format) -> Result<Self> {
        let stdout = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        let about = stdout.metadata()?;
        let place = if format == Format::Json {
            MESSAGES
        } else if stdout.is_terminal() {
            TERMINAL
        } else if about.is_file() || about.file_type().is_char_device() {
            // A file system may give a deleted file's inode to the next one, so the time of creation counts too.
            let identity = format!("{} {} {:?}", about.dev(), about.ino(), about.created().ok());
            identity::digest([identity.as_bytes()]) as i64
        } else {
            FLEETING
        };
        Ok(Self { place, file: (about.is_file() && place != MESSAGES).then_some(stdout) })
    }

    /// Whether output that was printed to `place` is here already.
    pub fn holds(&self, place: Option<i64>) -> bool {
        self.place != FLEETING && place == Some(self.place)
    }

    /// How much of a file's earlier content counts as printed. Only a file that was opened with `>>` keeps any.
    pub fn kept_content(&self) -> Result<Option<Shown>> {
        let Some(file) = &self.file else { return Ok(None) };
        let length = if fcntl_getfl(file)?.contains(OFlags::APPEND) { file.metadata()?.len() } else { 0 };
        Ok(Some(Shown { place: self.place, length }))
    }

    /// The mark for output that has just been printed.
    pub fn mark(&self) -> Shown {
        // Output whose end is unknown counts as lost in any file.
        let length = self.file.as_ref().map_or(0, |mut file| file.stream_position().unwrap_or(u64::MAX >> 1));
        Shown { place: self.place, length }
    }
}

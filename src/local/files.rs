//! Opening and removing the server's files.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;

use super::AtPath;
use crate::error::Result;

/// Opens a file that only its owner can use, for reading and appending, and creates it if it is missing.
pub(super) fn open_private(path: &Path) -> Result<File> {
    let no_links = OFlags::NOFOLLOW.bits() as i32;
    File::options().read(true).append(true).create(true).mode(0o600).custom_flags(no_links).open(path).at(path)
}

pub(super) fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

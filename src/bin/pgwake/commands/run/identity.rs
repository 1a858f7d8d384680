//! The names by which a run and its inputs are recognised when the command is repeated.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::jobs::template::row::Columns;
use crate::shell;

/// It keeps `--name` from taking over, or `--fresh` from deleting, an application's queue.
const PREFIX: &str = "run-";

pub fn parse_name(name: &str) -> Result<String, String> {
    const LIMIT: usize = pgwake::MAX_NAME_BYTES - PREFIX.len();
    if (1..=LIMIT).contains(&name.len()) { Ok(name.into()) } else { Err(format!("it must be 1 to {LIMIT} bytes long")) }
}

/// The run's queue: `run-NAME`, or else `run-PROGRAM-DIGEST`. `private` is the directory of the private server.
pub fn queue_name(
    name: Option<&str>,
    command: &[OsString],
    columns: Columns,
    private: Option<&Path>,
) -> Result<String> {
    if let Some(name) = name {
        return Ok(format!("{PREFIX}{name}"));
    }
    let current = std::env::current_dir().context("cannot find the current directory")?;
    // A directory that holds its own server can be renamed or moved without losing its runs.
    let holds_server =
        private.and_then(|path| path.canonicalize().ok()).is_some_and(|path| path.parent() == Some(&current));
    let directory = if holds_server { b"." } else { current.as_os_str().as_bytes() };
    let digest =
        digest([directory].into_iter().chain(command.iter().map(|word| word.as_bytes())).chain(layout(columns)));
    let program = command.first().and_then(|program| Path::new(program).file_name()).unwrap_or_default();
    let program = String::from_iter(program.to_string_lossy().chars().filter(char::is_ascii_alphanumeric).take(20));
    Ok(format!("{PREFIX}{program}-{:016x}", digest >> 64))
}

/// The command as the run stores, compares and shows it.
pub fn command_text(command: &[OsString], columns: Columns) -> Vec<u8> {
    let words = command.iter().map(|word| shell::quote(word.as_bytes()));
    Vec::from_iter(words.chain(layout(columns).map(Vec::from))).join(&b' ')
}

/// A payload is one value or several depending on this, so a process that differs in it would misread the run's inputs.
fn layout(columns: Columns) -> Option<&'static [u8]> {
    match columns {
        Columns::One => None,
        Columns::Numbered => Some(b"# with numbered columns"),
        Columns::Named => Some(b"# with named columns"),
    }
}

/// For each file or directory that an input's values name, 8 bytes that stand for its name and 8 that change with it.
///
/// It leaves out the inode and its time of change, or copying or restoring a project would make every job run again.
pub fn stamp(input: &[u8], columns: Columns) -> Option<Vec<u8>> {
    let cells = columns.decode(input);
    let files = cells.iter().filter_map(|cell| Some((cell, std::fs::metadata(OsStr::from_bytes(&cell.value)).ok()?)));
    // Beside other values, a directory is mostly where the jobs write, so each job would make the earlier ones run again.
    let stamp =
        files.filter(|(_, file)| file.is_file() || (file.is_dir() && cells.len() == 1)).flat_map(|(cell, file)| {
            let size = if file.is_dir() { 0 } else { file.len().cast_signed() };
            let facts = [size, file.mtime(), file.mtime_nsec()].map(i64::to_be_bytes);
            [digest([&cell.value[..]]), digest([facts.as_flattened()])].map(|hash| (hash as u64).to_be_bytes())
        });
    Some(Vec::from_iter(stamp.flatten())).filter(|stamp| !stamp.is_empty())
}

/// The names of the files that differ between two stamps of an input, each with whether it existed before.
pub fn written(before: &[u8], after: &[u8]) -> Vec<(Vec<u8>, bool)> {
    let has = |start: &[u8]| before.chunks(16).any(|file| file.starts_with(start));
    Vec::from_iter(after.chunks(16).filter(|file| !has(file)).map(|file| (file[..8].to_vec(), has(&file[..8]))))
}

/// The first 128 bits of the SHA-256 of `parts`, each ended by NUL. Changing this would make every run start over.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let hash = parts.into_iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0])).finalize();
    hash.iter().take(16).fold(0, |number, &byte| number << 8 | u128::from(byte))
}

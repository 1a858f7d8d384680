//! Undoes what archivers, sync tools and file managers do to a data directory that lies among a project's files.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::AtPath;
use super::account::Account;
use super::files::ignore_missing;
use crate::error::Result;

/// PostgreSQL needs these directories even when they are empty, and Git, object stores and many archivers drop those.
const DIRECTORIES: [&str; 13] = [
    "pg_commit_ts",
    "pg_dynshmem",
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat",
    "pg_stat_tmp",
    "pg_tblspc",
    "pg_twophase",
    "pg_wal/archive_status",
];

/// Makes `data` fit for the server again. No server may be running on it.
pub(super) fn repair(data: &Path, account: Account) -> Result<()> {
    // The first pass makes the directories writable, and the second gives the account what was made in between.
    normalize(data, account)?;
    let missing = Vec::from_iter(DIRECTORIES.map(|name| data.join(name)).into_iter().filter(|path| !path.exists()));
    missing.iter().try_for_each(|path| fs::create_dir_all(path).at(path))?;
    if restore_empty_files(data)? || !missing.is_empty() {
        normalize(data, account)?;
    }
    Ok(())
}

/// Brings back the files of empty tables, which `find -empty -delete` removes. Returns whether any was missing.
///
/// The supervisor lists them after it has stopped the server, so the list is exact until the next start.
fn restore_empty_files(data: &Path) -> Result<bool> {
    let (list, mut was_any_missing) = (data.with_extension("empty"), false);
    let is_table = |name: &&str| {
        let rest = name.strip_prefix("./base/").or(name.strip_prefix("./global/"));
        rest.is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_".contains(&byte)))
    };
    // A last line without its end was cut short by a crash, and may name some other table.
    let text = fs::read_to_string(&list).unwrap_or_default();
    for name in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).filter(is_table) {
        match File::create_new(data.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => was_any_missing = created.map(|_| true).at(&data.join(name))?,
        }
    }
    ignore_missing(fs::remove_file(&list)).at(&list)?;
    Ok(was_any_missing)
}

/// Gives everything under `path` the owner and the mode that PostgreSQL gave it, and removes file managers' litter.
fn normalize(path: &Path, account: Account) -> Result<()> {
    let metadata = path.symlink_metadata().at(path)?;
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    if metadata.is_file() && (name.starts_with(b".") || name == b"Thumbs.db" || name == b"desktop.ini") {
        // The server takes any file in `pg_tblspc` for a tablespace, and then cannot recover from a crash.
        return fs::remove_file(path).at(path);
    }
    if metadata.is_symlink() {
        return Ok(());
    }
    let is_shared = metadata.is_file() && metadata.nlink() > 1;
    if is_shared {
        unshare(path).at(path)?;
    }
    if is_shared || metadata.uid() != account.uid() {
        account.give(path)?;
    }
    if metadata.mode() & 0o777 != mode(&metadata) {
        fs::set_permissions(path, Permissions::from_mode(mode(&metadata))).at(path)?;
    }
    if metadata.is_dir() {
        let entries = path.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>).at(path)?;
        entries.iter().try_for_each(|entry| normalize(&entry.path(), account))?;
    }
    Ok(())
}

fn mode(metadata: &Metadata) -> u32 {
    if metadata.is_dir() { 0o700 } else { 0o600 }
}

/// Replaces a hard link by a copy. After `cp -al` or a tool that merges equal files, the server's writes to one name
/// would otherwise change the other too.
fn unshare(path: &Path) -> io::Result<()> {
    let mut copy = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    io::copy(&mut File::open(path)?, copy.as_file_mut())?;
    copy.as_file().sync_all()?;
    copy.persist(path).map(drop).map_err(|failure| failure.error)
}

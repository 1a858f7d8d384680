//! The files of one server.
//!
//! | File | Holds |
//! |---|---|
//! | `cluster/data/` | PostgreSQL's data directory. |
//! | `cluster/data.empty` | The data directory's empty files, while the server is stopped. |
//! | `server.log` | The output of PostgreSQL's programs. |
//! | `runtime` | The path of the runtime directory, which holds the socket and the supervisor's pipe, and whose it is. |
//! | `start.lock` | A lock that is held while a process starts or joins the server. |
//! | `users.lock` | A lock that all users of the server share. |
//! | `server.lock` | A lock that every PostgreSQL process inherits. |
//! | `supervisor.lock` | A lock that the supervisor holds. |

use std::fs::{DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::AtPath;
use super::account::Account;
use super::files::open_private;
use super::lock::Lock;
use crate::db::PRIVATE_SOCKET_PREFIX;
use crate::error::{Error, Result};

/// The names in a server's directory. It may hold the user's own files beside these.
const OWN_NAMES: [&str; 8] =
    ["cluster", "server.log", "runtime", "start.lock", "users.lock", "server.lock", "supervisor.lock", ".gitignore"];

/// A socket's path may have 103 bytes on macOS, and we add 38 to that of the temporary directory.
const MAX_TEMPORARY_PATH_BYTES: usize = 64;

pub(super) struct Directory {
    path: PathBuf,
    pub account: Account,
    /// Whether this is also the runtime directory, and is therefore deleted when the server stops.
    pub is_temporary: bool,
}

impl Directory {
    pub fn temporary(account: Account) -> Result<Self> {
        Ok(Self { path: new_runtime_directory(account)?, account, is_temporary: true })
    }

    /// Opens a directory that outlives the server, and creates it if it is missing.
    pub fn kept(path: &Path, account: Account) -> Result<Self> {
        let path = std::path::absolute(path).at(path)?;
        if !path.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(&path).at(&path)?;
            // The directory is often made inside a project, whose repository must not pick up a database.
            let ignore = path.join(".gitignore");
            std::fs::write(&ignore, "*\n").at(&ignore)?;
        }
        // Without this check, `--local .` would overwrite a project's own `runtime` or `server.log`.
        let taken = ["cluster", "server.log", "runtime"].into_iter().find(|name| path.join(name).exists());
        if let Some(name) = taken.filter(|_| !holds_server(&path)) {
            return Err(Error::invalid(format!("it has a {name:?} that is not a server's; choose a new directory")));
        }
        let owner = path.join("users.lock").symlink_metadata().map(|metadata| metadata.uid()).ok();
        if let Some(owner) = owner.filter(|&owner| owner != rustix::process::geteuid().as_raw()) {
            return Err(Error::invalid(format!(
                "it belongs to user {owner}; run as that user, take it over with `chown -R`, or choose another directory"
            )));
        }
        Ok(Self { path, account, is_temporary: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn lock(&self, name: &str) -> Result<Lock> {
        Lock::open(self.path.join(name).with_extension("lock"))
    }

    /// Returns the directory that holds the socket. The caller must hold the start lock.
    ///
    /// A socket cannot be in the kept directory, whose path may be too long for one. The recorded
    /// directory is reused for as long as it exists, so a server that was killed comes back at the same URL.
    pub fn runtime(&self) -> Result<PathBuf> {
        if let Some(path) = self.existing_runtime() {
            return Ok(path);
        }
        let (path, record) = (new_runtime_directory(self.account)?, self.path.join("runtime"));
        let (mut file, text) = (open_private(&record)?, format!("{}\n{}", path.display(), self.identity()?));
        let written = file.set_len(0).and_then(|()| file.write_all(text.as_bytes()));
        written.at(&record).inspect_err(|_| drop(std::fs::remove_dir(&path)))?;
        Ok(path)
    }

    /// Tells this directory from a copy of it. The identity survives a move, as the running server does.
    fn identity(&self) -> Result<String> {
        let path = self.path.join("users.lock");
        path.metadata().map(|metadata| format!("{} {}", metadata.dev(), metadata.ino())).at(&path)
    }

    /// Returns the recorded runtime directory, if it is this directory's own, is still there and is still private.
    pub fn existing_runtime(&self) -> Option<PathBuf> {
        if self.is_temporary {
            return Some(self.path.clone());
        }
        let record = std::fs::read_to_string(self.path.join("runtime")).ok()?;
        // A copy of a live directory has the original's record, and would take over its socket.
        let (path, _) = record.split_once('\n').filter(|(_, owner)| self.identity().is_ok_and(|own| own == *owner))?;
        // The supervisor deletes this path, so a damaged record must not be believed.
        let path = PathBuf::from(path);
        let is_ours = is_plain(&path) && path.file_name()?.to_str()?.starts_with(PRIVATE_SOCKET_PREFIX);
        // After a reboot, another user could have made a directory of the same name.
        let metadata = path.symlink_metadata().ok()?;
        let is_private = metadata.is_dir() && metadata.uid() == self.account.uid() && metadata.mode() & 0o077 == 0;
        (is_ours && is_private).then_some(path)
    }
}

/// Whether a server has been started in `directory`. Either file may be missing: one is empty, and one comes late.
pub(super) fn holds_server(directory: &Path) -> bool {
    directory.join("users.lock").exists() || directory.join("cluster/data/PG_VERSION").exists()
}

/// Whether `path` is a server's directory, or one of the server's files in it.
pub(super) fn is_of_server(path: &Path) -> bool {
    // Another program may have a `users.lock` too, and its files are not ours to hide.
    let is_server = |directory: &Path| directory.join("cluster").is_dir() && holds_server(directory);
    let is_own = |entry: &&Path| entry.file_name().is_some_and(|name| OWN_NAMES.iter().any(|own| name == *own));
    (!path.as_os_str().is_empty() && is_server(path))
        || path.ancestors().filter(is_own).filter_map(Path::parent).any(is_server)
}

fn new_runtime_directory(account: Account) -> Result<PathBuf> {
    let preferred = std::env::temp_dir();
    let is_open_to_all = |path: &Path, bits: u32| path.metadata().is_ok_and(|metadata| metadata.mode() & bits == bits);
    let is_usable = is_plain(&preferred)
        && preferred.as_os_str().len() <= MAX_TEMPORARY_PATH_BYTES
        && preferred.is_dir()
        && (!account.is_borrowed()
            || is_open_to_all(&preferred, 0o003) && preferred.ancestors().all(|path| is_open_to_all(path, 0o001)));
    let parent = if is_usable { preferred } else { "/tmp".into() };
    let mut builder = tempfile::Builder::new();
    builder.prefix(PRIVATE_SOCKET_PREFIX).rand_bytes(10).permissions(Permissions::from_mode(0o700));
    let directory = builder.tempdir_in(&parent).at(&parent)?;
    account.take_over(directory.path())?;
    Ok(directory.keep())
}

/// Whether a path is absolute, and needs no quoting in a shell, a server setting or a URL.
fn is_plain(path: &Path) -> bool {
    let is_plain_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
    path.is_absolute() && path.as_os_str().as_encoded_bytes().iter().all(is_plain_byte)
}

//! The account that runs the server. PostgreSQL refuses to run as root, so root borrows another account.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use super::AtPath;
use crate::error::{Error, Result};

/// The only variables that the programs inherit. The rest may hold secrets, or `PG*` settings for another server.
const INHERITED: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

#[derive(Clone, Copy)]
pub(super) enum Account {
    /// The user of this process.
    Own,
    /// An unprivileged account, because this process is root's.
    Borrowed { uid: u32, gid: u32 },
}

impl Account {
    pub fn choose() -> Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Ok(Self::Own);
        }
        // Unrelated services may run as `nobody`, so PostgreSQL's own account comes first.
        let passwd = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
        ["postgres", "nobody"].iter().find_map(|name| Self::named(name, &passwd)).ok_or_else(|| {
            Error::invalid(
                "PostgreSQL cannot run as root, and there is no account named postgres or nobody; \
                 create one with `useradd --system postgres`, or run as another user",
            )
        })
    }

    fn named(name: &str, passwd: &str) -> Option<Self> {
        let fields = passwd.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        // macOS writes nobody's ids as -2.
        let mut ids = fields.split(':').skip(1).map(|id| id.parse::<i64>().ok().map(|id| id as u32));
        Some(Self::Borrowed { uid: ids.next()?.filter(|&uid| uid != 0)?, gid: ids.next()?? })
    }

    pub fn is_borrowed(self) -> bool {
        matches!(self, Self::Borrowed { .. })
    }

    pub fn uid(self) -> u32 {
        match self {
            Self::Own => rustix::process::geteuid().as_raw(),
            Self::Borrowed { uid, .. } => uid,
        }
    }

    /// Makes the account the owner of `path` and of everything under it, unless it owns `path` already.
    pub fn take_over(self, path: &Path) -> Result<()> {
        let Self::Borrowed { uid, .. } = self else { return Ok(()) };
        let metadata = path.symlink_metadata().at(path)?;
        if metadata.uid() == uid {
            return Ok(());
        }
        // The directory itself comes last, so that an interrupted run is completed by the next.
        if metadata.is_dir() {
            for entry in path.read_dir().at(path)? {
                self.take_over(&entry.at(path)?.path())?;
            }
        }
        self.give(path)
    }

    /// Makes a borrowed account the owner of `path` alone.
    pub fn give(self, path: &Path) -> Result<()> {
        let Self::Borrowed { uid, gid } = self else { return Ok(()) };
        std::os::unix::fs::lchown(path, Some(uid), Some(gid)).at(path)
    }

    /// Prepares a command that runs as the account, in a process group that the terminal's Ctrl-C does not reach.
    pub fn command(self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        // Without TZ, initdb may read every time zone file to guess the system's.
        command.env("TZ", "UTC").env("LC_ALL", "C").current_dir("/").process_group(0).stdin(Stdio::null());
        if let Self::Borrowed { uid, gid } = self {
            command.uid(uid).gid(gid);
        }
        command
    }
}

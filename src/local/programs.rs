//! Finds an installation of PostgreSQL.

use std::path::{Path, PathBuf};

use super::account::Account;
use crate::error::{Error, Result};

const OLDEST_VERSION: u32 = 14;

/// The search by version number ends here, which is about 25 years of releases away.
const NEWEST_VERSION: u32 = 45;

/// Where packages put the programs when they keep them off `PATH`: Debian, Red Hat, Alpine, Homebrew and Postgres.app.
const PACKAGE_DIRECTORIES: [&str; 6] = [
    "/usr/lib/postgresql/{}/bin",
    "/usr/pgsql-{}/bin",
    "/usr/libexec/postgresql{}",
    "/opt/homebrew/opt/postgresql@{}/bin",
    "/usr/local/opt/postgresql@{}/bin",
    "/Applications/Postgres.app/Contents/Versions/{}/bin",
];

/// Package managers, each with the command that installs the programs. The first also stands in for an unknown one.
const INSTALLERS: [(&str, &str); 6] = [
    ("apt", "apt install postgresql"),
    ("dnf", "dnf install postgresql-server"),
    ("zypper", "zypper install postgresql-server"),
    ("pacman", "pacman -S postgresql"),
    ("apk", "apk add postgresql"),
    ("brew", "brew install postgresql"),
];

/// The directory of one installation's server programs.
pub(super) struct Programs(PathBuf);

impl Programs {
    /// Finds the major version that made an existing data directory, or any supported version for a new one.
    pub fn find(account: Account, data_version: Option<u32>) -> Result<Self> {
        let named = std::env::var_os("PG_BIN").filter(|directory| !directory.is_empty()).map(PathBuf::from);
        let mut rejected = Vec::new();
        for directory in named.clone().map_or_else(usual_directories, |directory| vec![directory]) {
            let programs = Self(std::path::absolute(&directory).unwrap_or(directory));
            // Client packages bring some of the programs, without the server.
            if !["initdb", "pg_ctl", "postgres"].iter().all(|name| programs.path(name).is_file()) {
                if named.is_some() {
                    rejected.push(format!("PG_BIN is {:?}, which lacks initdb, pg_ctl or postgres", programs.0));
                }
                continue;
            }
            match programs.version(account) {
                Ok(version) if data_version.map_or(version >= OLDEST_VERSION, |wanted| wanted == version) => {
                    return Ok(programs);
                }
                Ok(version) => rejected.push(format!("{:?} has version {version}", programs.0)),
                Err(problem) => rejected.push(format!("{:?} {problem}", programs.0)),
            }
        }
        let found = if rejected.is_empty() { String::new() } else { format!(" ({})", rejected.join("; ")) };
        Err(Error::invalid(match data_version {
            None => format!(
                "PostgreSQL {OLDEST_VERSION} or later was not found{found}; install it with `{}`, \
                 or set PG_BIN to the directory that holds initdb",
                install_command()
            ),
            Some(version) => format!(
                "its data was written by PostgreSQL {version}, which was not found{found}; install version {version} \
                 or set PG_BIN to its programs, or delete the directory to start again without its tasks"
            ),
        }))
    }

    pub fn path(&self, program: &str) -> PathBuf {
        self.0.join(program)
    }

    /// Asks for the major version as `account`, which also proves that the account can run the programs.
    fn version(&self, account: Account) -> Result<u32, String> {
        let output =
            account.command(&self.path("pg_ctl")).arg("--version").output().map_err(|error| match account {
                Account::Borrowed { uid, .. } => format!(
                    "cannot be run by user {uid}, who runs the server in place of root: {error}; \
                 let every user read it, or run as a user other than root"
                ),
                Account::Own => format!("cannot be run: {error}"),
            })?;
        major_version(&String::from_utf8_lossy(&output.stdout))
            .ok_or_else(|| format!("does not work: {}", String::from_utf8_lossy(&output.stderr).trim()))
    }
}

/// The one line that installs the programs on this machine.
fn install_command() -> String {
    let directories = ["/usr/bin", "/sbin", "/opt/homebrew/bin", "/usr/local/bin"];
    let is_installed = |manager: &str| directories.iter().any(|directory| Path::new(directory).join(manager).exists());
    let (manager, command) = INSTALLERS.into_iter().find(|(manager, _)| is_installed(manager)).unwrap_or(INSTALLERS[0]);
    let needs_sudo = manager != "brew" && !rustix::process::geteuid().is_root();
    format!("{}{command}", if needs_sudo { "sudo " } else { "" })
}

/// Lists the directories of `PATH`, and then those of packages from the newest version down.
fn usual_directories() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let packages = (OLDEST_VERSION..=NEWEST_VERSION)
        .rev()
        .flat_map(|version| PACKAGE_DIRECTORIES.map(|pattern| pattern.replace("{}", &version.to_string()).into()));
    std::env::split_paths(&path).filter(|directory| Path::is_absolute(directory)).chain(packages).collect()
}

/// Reads 15 from `pg_ctl (PostgreSQL) 15.4 (Debian 15.4-1)`, and 19 from `19beta1`.
pub(super) fn major_version(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}

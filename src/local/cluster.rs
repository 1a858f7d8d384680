//! Creates the data directory, and runs PostgreSQL's programs on it.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::directory::Directory;
use super::files::{ignore_missing, open_private};
use super::lock::Lock;
use super::programs::{Programs, major_version};
use super::repair::repair;
use super::{AtPath, DISK_FULL, STEP_TIMEOUT, out_of_reach, poll};
use crate::error::{Error, ErrorKind, Result};

/// The number in the socket's name. No TCP port is opened.
pub(super) const PORT: u16 = 5432;

const DATA: &str = "data";

const IF_DAMAGED: &str = "if the directory was copied while it was in use, or has lost files, restore it from a copy \
    that was made while no command ran, or delete it to start again without its tasks";

/// `initdb` writes here, and the result is renamed once it is on disk, so [`DATA`] is always complete.
const UNFINISHED_DATA: &str = "data.new";

/// A log that has grown past this size is emptied at the next start.
const MAX_LOG_BYTES: u64 = 1 << 20;

/// With less free space than one segment of the write-ahead log, a failure is blamed on the disk.
const MIN_FREE_BYTES: u64 = 16 << 20;

/// The start of every script. The standard library can pass a child only its three standard descriptors, so
/// the lock arrives as standard output and moves to descriptor 5. The working directory moves to descriptor 4.
const PROLOGUE: &str = "exec 4<. 5>&1 >&2 && cd / || exit\n";

pub(super) struct Cluster<'a> {
    pub directory: &'a Directory,
    pub programs: Programs,
    /// The parent of the data directory. It belongs to the server's account.
    path: PathBuf,
    handle: File,
    log: File,
}

impl<'a> Cluster<'a> {
    pub fn open(directory: &'a Directory) -> Result<Self> {
        let path = directory.path().join("cluster");
        let version = std::fs::read_to_string(path.join(DATA).join("PG_VERSION")).ok();
        let programs = Programs::find(directory.account, version.as_deref().and_then(major_version))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&path).at(&path)?;
        directory.account.take_over(&path)?;
        let (handle, log) = (File::open(&path).at(&path)?, open_private(&directory.path().join("server.log"))?);
        Ok(Self { directory, programs, path, handle, log })
    }

    /// Removes the `postmaster.pid` of a server that is not running on this directory. After a copy it names the
    /// original's server, which the supervisor would stop. The caller must hold the start lock.
    pub fn forget_absent_server(&self) -> Result<()> {
        let (lock, data) = (self.directory.lock("server")?, self.path.join(DATA));
        if !lock.try_exclusive()? {
            return Ok(());
        }
        let pid_file = data.join("postmaster.pid");
        let pid = std::fs::read_to_string(&pid_file).ok().and_then(|text| text.lines().next()?.parse::<u32>().ok());
        let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
        // A server works in its data directory. A second one on the same files would destroy them.
        let is_running =
            |pid: &u32| identity(format!("/proc/{pid}/cwd").as_ref()).is_some_and(|it| Some(it) == identity(&data));
        if let Some(pid) = pid.filter(is_running) {
            return Err(Error::invalid(format!(
                "its lock files were removed or replaced while its server, process {pid}, was running; \
                 let the commands that are using it end, or interrupt them, and then try again"
            )));
        }
        lock.unlock();
        ignore_missing(std::fs::remove_file(&pid_file)).at(&pid_file)
    }

    /// Returns once the server accepts connections, and starts it unless it is running.
    ///
    /// The programs hold `pipe`, the supervisor's, until they are done. If this process is killed
    /// meanwhile, the supervisor therefore still finds the server that they started, and stops it.
    pub fn ensure_running(&self, runtime: &Path, pipe: &File) -> Result<()> {
        let lock = self.directory.lock("server")?;
        poll("a server that another process is starting or stopping", || {
            if !lock.try_exclusive()? {
                return Ok(self.is_ready(runtime)?.then_some(()));
            }
            if self.log.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
                self.log.set_len(0).at(self.directory.path())?;
            }
            if !self.path.join(DATA).exists() {
                return self.create(&lock, pipe).and_then(|()| self.start(runtime, &lock, pipe)).map(Some);
            }
            repair(&self.path.join(DATA), self.directory.account)?;
            self.start(runtime, &lock, pipe).map(Some).map_err(|error| match error.kind() {
                ErrorKind::Database => Error::new(ErrorKind::Database, format!("{error}; {IF_DAMAGED}")),
                _ => error,
            })
        })
    }

    /// Prepares a shell script that holds `lock` and finds the data directory in `PGDATA`.
    pub fn shell(&self, script: &str, lock: &Lock) -> Result<Command> {
        let mut command = self.directory.account.command(Path::new("/bin/sh"));
        command.arg("-c").arg(format!("{PROLOGUE}{script}")).arg("pgwake-local");
        command.current_dir(self.reached_through(self.handle.as_raw_fd())).env("PGDATA", self.for_scripts(DATA));
        command.stdout(lock.for_child()?).stderr(self.log.try_clone().at(self.directory.path())?);
        Ok(command)
    }

    /// On Linux, a path through an open descriptor works whatever the length of the real path, and also
    /// when the server's account may not enter the parents, as under `/root`.
    fn reached_through(&self, descriptor: i32) -> PathBuf {
        match Path::new("/proc/self/fd").is_dir() {
            true => format!("/proc/self/fd/{descriptor}").into(),
            false => self.path.clone(),
        }
    }

    fn for_scripts(&self, name: &str) -> PathBuf {
        self.reached_through(4).join(name)
    }

    /// Explains why a script could not be run at all.
    pub fn spawn_error(&self, cause: io::Error) -> Error {
        let is_denied = cause.kind() == io::ErrorKind::PermissionDenied && self.directory.account.is_borrowed();
        let error = Error::caused_by(ErrorKind::Overloaded, cause).context("cannot run /bin/sh");
        let cure = "the account that runs the server in place of root cannot enter the directory; \
                    choose one whose parents every user may enter, or run as a user other than root";
        if is_denied { error.explained(ErrorKind::InvalidInput, cure) } else { error }
    }

    fn is_ready(&self, runtime: &Path) -> Result<bool> {
        let says_ready = || {
            let pid_file = std::fs::read_to_string(self.path.join(DATA).join("postmaster.pid")).unwrap_or_default();
            pid_file.lines().nth(7).is_some_and(|status| status.trim() == "ready")
        };
        let socket = runtime.join(format!(".s.PGSQL.{PORT}"));
        // A server that was killed leaves its status behind, so the socket must answer too.
        match says_ready().then(|| UnixStream::connect(&socket)) {
            // A server changes its status before it removes its socket, so somebody else has removed this one.
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound && says_ready() => Err(out_of_reach()),
            connected => Ok(connected.is_some_and(|connected| connected.is_ok())),
        }
    }

    fn create(&self, lock: &Lock, pipe: &File) -> Result<()> {
        let (unfinished, data) = (self.path.join(UNFINISHED_DATA), self.path.join(DATA));
        ignore_missing(std::fs::remove_dir_all(&unfinished)).at(&unfinished)?;
        let mut initdb = self.program("initdb", lock, pipe)?;
        initdb.env("PGDATA", self.for_scripts(UNFINISHED_DATA));
        // initdb removes its files after a failure, which would hide that the disk was full.
        initdb.args([
            "--username=postgres",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
            "--no-clean",
        ]);
        self.run("initdb", initdb).inspect_err(|_| drop(std::fs::remove_dir_all(&unfinished)))?;
        if !self.directory.is_temporary {
            sync_tree(&unfinished).at(&unfinished)?;
        }
        std::fs::rename(&unfinished, &data).at(&data)?;
        // A parent that this user may not read was not made by us, and needs no flush.
        let mut parents = self.path.ancestors().take(3).filter_map(|parent| File::open(parent).ok());
        parents.try_for_each(|parent| parent.sync_all()).at(&self.path)
    }

    fn start(&self, runtime: &Path, lock: &Lock, pipe: &File) -> Result<()> {
        // Holding the lock proves that no earlier server is alive. PostgreSQL would instead trust the
        // process id in these files, which another program may have been given since.
        for stale in [self.path.join(DATA).join("postmaster.pid"), runtime.join(format!(".s.PGSQL.{PORT}.lock"))] {
            ignore_missing(std::fs::remove_file(&stale)).at(&stale)?;
        }
        // Root connects whatever the mode, and the other processes of a borrowed account should not.
        let mode = if self.directory.account.is_borrowed() { "0000" } else { "0700" };
        let settings = format!(
            "-c listen_addresses= -c port={PORT} -c unix_socket_directories={} -c unix_socket_permissions={mode} \
             -c max_connections=300",
            runtime.display()
        );
        let mut pg_ctl = self.program("pg_ctl", lock, pipe)?;
        pg_ctl.args(["start", "--silent", "--timeout", &STEP_TIMEOUT.as_secs().to_string(), "-o", &settings]);
        self.run("postgres", pg_ctl)
    }

    fn program(&self, name: &str, lock: &Lock, pipe: &File) -> Result<Command> {
        let mut command = self.shell(r#"exec "$@""#, lock)?;
        command.arg(self.programs.path(name)).stdin(pipe.try_clone().at(&self.path)?);
        Ok(command)
    }

    /// Runs a program to its end. If it fails, the error quotes what it logged.
    fn run(&self, name: &str, mut command: Command) -> Result<()> {
        let (mut log, mut output) = (&self.log, Vec::new());
        let start = log.seek(SeekFrom::End(0)).at(self.directory.path())?;
        let status = command.status().map_err(|error| self.spawn_error(error))?;
        if status.success() {
            return Ok(());
        }
        log.seek(SeekFrom::Start(start)).and_then(|_| log.read_to_end(&mut output)).at(self.directory.path())?;
        let output = String::from_utf8_lossy(&output);
        // A full disk may have had no room for the message either.
        let free = rustix::fs::fstatvfs(&self.handle).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        if output.contains("No space left") || free.is_ok_and(|free| free < MIN_FREE_BYTES) {
            return Err(Error::new(ErrorKind::Overloaded, format!("{name} failed: {DISK_FULL}")));
        }
        let is_cause =
            |line: &&str| ["FATAL", "PANIC", "DETAIL", "HINT", "error"].iter().any(|word| line.contains(word));
        let causes = Vec::from_iter(output.lines().filter(is_cause).take(5));
        let cause =
            if causes.is_empty() { output.lines().last().unwrap_or_default().into() } else { causes.join("; ") };
        Err(Error::new(ErrorKind::Database, format!("{name} failed ({status}): {cause}")))
    }
}

/// Flushes every file and directory under `root`.
///
/// initdb would flush its thousand files one after another. Concurrent flushes share the file system's commits.
fn sync_tree(root: &Path) -> io::Result<()> {
    const THREADS: usize = 16;
    let (mut paths, mut unread) = (vec![root.to_owned()], vec![root.to_owned()]);
    while let Some(directory) = unread.pop() {
        for entry in directory.read_dir()? {
            let entry = entry?;
            unread.extend(entry.file_type()?.is_dir().then(|| entry.path()));
            paths.push(entry.path());
        }
    }
    // The standard library's flush also empties the drive's cache on macOS, which is too slow for each
    // file. The caller's flush of the parents does that once.
    let sync = |paths: &[PathBuf]| paths.iter().try_for_each(|path| Ok(rustix::fs::fsync(File::open(path)?)?));
    std::thread::scope(|scope| {
        let chunks = paths.chunks(paths.len().div_ceil(THREADS));
        let threads = chunks.map(|chunk| std::thread::Builder::new().spawn_scoped(scope, move || sync(chunk)));
        let threads = threads.collect::<io::Result<Vec<_>>>()?;
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())))
    })
}

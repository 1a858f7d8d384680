//! The shell process that stops the server after its last user.
//!
//! Every user holds a named pipe open for writing, and the supervisor reads from it. The kernel closes the pipe
//! of a process that ends, so the supervisor reads the end of the input after the last user, even one that was killed.
//!
//! Opening the pipe is not enough to join, because the supervisor may have just read the end. A new user therefore
//! writes a line and waits for the answer, which proves that the supervisor will read again.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::cluster::Cluster;
use super::files::ignore_missing;
use super::lock::Lock;
use super::{AtPath, out_of_reach, poll};
use crate::error::{Error, ErrorKind, Result};

/// The arguments are the runtime directory, `pg_ctl` and the shutdown mode. The loop runs in the background, so
/// it is no child of the process that started it, and that process has nothing to reap later. The list of empty files
/// is for `repair.rs`.
const SCRIPT: &str = r#"trap '' INT TERM HUP QUIT
exec 3<"$1/pipe"
exec </dev/null
{
    while read -r line <&3; do true >"$1/answer"; done
    [ ! -e "$PGDATA/postmaster.pid" ] || "$2" stop --silent --mode "$3"
    [ -e "$PGDATA/postmaster.pid" ] || (cd "$PGDATA" && find . -type f -size 0 >"$PGDATA.empty")
    rm -rf "$1"
} &"#;

/// A supervisor ends right after it has removed its pipe. One that lasts this long without a pipe has been robbed of it.
const LAST_STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// One user's hold on the server. Dropping it closes the pipe.
pub(super) struct Hold {
    pub runtime: PathBuf,
    pub pipe: File,
}

/// Joins the running supervisor, or else starts one. The caller must hold the start lock.
pub(super) fn join(cluster: &Cluster<'_>) -> Result<Hold> {
    let lock = cluster.directory.lock("supervisor")?;
    // The supervisor removes the runtime directory as it ends, so a failure here only means waiting for that.
    let mut asked = cluster.directory.existing_runtime().and_then(|runtime| ask_to_join(runtime).ok());
    let began = Instant::now();
    poll("the server's supervisor to answer or to end", || {
        if lock.try_exclusive()? {
            return start(cluster, &lock).map(Some);
        }
        if asked.is_none() && began.elapsed() > LAST_STEP_TIMEOUT {
            return Err(out_of_reach());
        }
        Ok(asked.take_if(|hold| hold.runtime.join("answer").exists()))
    })
}

fn ask_to_join(runtime: PathBuf) -> Result<Hold> {
    // The pipe is opened first, so that any answer which appears from now on was given while we held it.
    let mut pipe = open_pipe(&runtime)?;
    ignore_missing(std::fs::remove_file(runtime.join("answer"))).at(&runtime)?;
    pipe.write_all(b"\n").at(&runtime)?;
    Ok(Hold { runtime, pipe })
}

fn start(cluster: &Cluster<'_>, lock: &Lock) -> Result<Hold> {
    let (directory, runtime) = (cluster.directory, cluster.directory.runtime()?);
    // A pipe that is left from a killed supervisor is reused, because that supervisor's users still hold it.
    let path = runtime.join("pipe");
    if !path.exists() {
        // Neither the standard library nor rustix can make a named pipe on macOS.
        let mut mkfifo = directory.account.command(Path::new("mkfifo"));
        mkfifo.env("PATH", search_path()).args(["-m", "600"]).arg(&path).output().at(Path::new("mkfifo"))?;
    }
    let pipe = open_pipe(&runtime)?;
    let mut command = cluster.shell(SCRIPT, lock)?;
    let mode = if directory.is_temporary { "immediate" } else { "fast" };
    command.env("PATH", search_path()).arg(&runtime).arg(cluster.programs.path("pg_ctl")).arg(mode);
    // The script holds the pipe while it opens its own end, which would block if this process were killed just then.
    let status = command.stdin(pipe.try_clone().at(&path)?).status().map_err(|error| cluster.spawn_error(error))?;
    if !status.success() {
        return Err(Error::new(ErrorKind::Overloaded, format!("the supervisor did not start ({status})")));
    }
    Ok(Hold { runtime, pipe })
}

/// Returns a `PATH` that has the standard tools even if this process's does not.
fn search_path() -> std::ffi::OsString {
    let mut path = std::ffi::OsString::from("/usr/bin:/bin:");
    path.push(std::env::var_os("PATH").unwrap_or_default());
    path
}

/// Opens the pipe for reading too, so that neither opening nor writing depends on a living supervisor.
fn open_pipe(runtime: &Path) -> Result<File> {
    let (path, flags) = (runtime.join("pipe"), OFlags::NOFOLLOW | OFlags::NONBLOCK);
    File::options().read(true).write(true).custom_flags(flags.bits() as i32).open(&path).at(&path)
}

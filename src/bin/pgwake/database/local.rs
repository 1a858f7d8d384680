//! `--local`: a private server in a directory, in place of a database that the user has set up.

use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use crossbeam_channel::Sender;
use parking_lot::Mutex;
use pgwake::LocalServer;
use signal_hook::consts::SIGTERM;

use crate::database::Database;
use crate::{exit, output};

/// Where `run` keeps its server when nothing names a database.
pub const DEFAULT_DIRECTORY: &str = ".pgwake";

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

/// Why the private server is lost for good, once it is.
static LOSS: Mutex<Option<anyhow::Error>> = Mutex::new(None);

/// Whether a flag or a variable, such as one of libpq's, says which database to use.
pub fn is_database_named(database: &Database) -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    directory(database).is_some()
        || database.database_url.as_ref().is_some_and(|url| !url.trim().is_empty())
        || ["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGSERVICE"].into_iter().any(is_set)
}

/// Makes a command that names no database use the server that `run` has left in the current directory.
pub fn find_default(database: &mut Database) {
    if !is_database_named(database) && LocalServer::exists(DEFAULT_DIRECTORY) {
        output::say(format_args!("using the private server in {DEFAULT_DIRECTORY}"));
        database.local = Some(DEFAULT_DIRECTORY.into());
    }
}

/// Fails if a private server is asked for that is not there yet, since its directory is then probably mistyped.
pub fn require_existing(database: &Database) -> Result<()> {
    match directory(database).filter(|directory| !LocalServer::exists(directory)) {
        Some(directory) => {
            bail!("there is no private server in {directory:?}; check --local, or create one with migrate")
        }
        None => Ok(()),
    }
}

/// A private server, which runs at least until this is dropped.
pub struct Private {
    /// Dropping the sender ends the thread that watches the server.
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
    _server: LocalServer,
}

/// Starts or joins the private server, if one is asked for, migrates it and points `database` at it.
pub fn start(database: &mut Database) -> Result<Option<Private>> {
    let private = start_unmigrated(database)?;
    if private.is_some() {
        database.open()?.migrate()?;
    }
    Ok(private)
}

/// The same for `migrate`, whose options would come too late if the server were migrated first.
pub fn start_unmigrated(database: &mut Database) -> Result<Option<Private>> {
    let Some(directory) = directory(database).map(Path::to_owned) else { return Ok(None) };
    let server = LocalServer::start(&directory)?;
    (database.database_url, database.listener_url) = (Some(server.url().into()), None);
    let (broker, url, (stop, stopped)) = (database.open()?, server.url().to_owned(), crossbeam_channel::bounded(0));
    let watch = move || {
        while stopped.recv_timeout(WATCH_INTERVAL).is_err_and(|error| error.is_timeout()) {
            if broker.health().is_err()
                && let Err(error) = revive(&directory, &url)
            {
                LOSS.lock().replace(error);
                drop(signal_hook::low_level::raise(SIGTERM));
                return;
            }
        }
    };
    let watcher = std::thread::Builder::new().name("server".into()).spawn(watch).context("cannot start a thread")?;
    Ok(Some(Private { watcher: Some((stop, watcher)), _server: server }))
}

/// Starts a server again that has died. Nobody else would, and a worker waits out an outage for ever.
fn revive(directory: &Path, url: &str) -> Result<()> {
    let gone =
        || anyhow!("the private server in {directory:?} was removed or replaced while this command was using it");
    let revived = match LocalServer::exists(directory).then(|| LocalServer::start(directory)) {
        Some(Ok(server)) if server.url() == url => Ok(()),
        // A start also fails if the directory is removed while it is under way.
        Some(Err(error)) if LocalServer::exists(directory) => Err(error.into()),
        _ => Err(gone()),
    };
    // A command that does not handle SIGTERM ends before it could report the loss.
    revived.inspect_err(|error| output::say(format_args!("stopping: {}", exit::describe(error))))
}

/// Fails if the private server was lost, which is why the command has stopped.
pub fn check_not_lost() -> Result<()> {
    LOSS.lock().take().map_or(Ok(()), Err)
}

impl Drop for Private {
    fn drop(&mut self) {
        if let Some((stop, watcher)) = self.watcher.take() {
            drop(stop);
            drop(watcher.join());
        }
    }
}

/// An empty value counts as none, as it does for the other variables.
pub fn directory(database: &Database) -> Option<&Path> {
    database.local.as_deref().filter(|directory| !directory.is_empty()).map(Path::new)
}

//! The public handle to a local server.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::account::Account;
use super::cluster::{Cluster, PORT};
use super::directory::{self, Directory};
use super::lock::Lock;
use super::poll;
use super::supervisor::{self, Hold};
use crate::broker::Broker;
use crate::error::Result;

/// A private PostgreSQL server, for tests, examples and programs that have no database of their own.
///
/// It runs the installed `initdb` and `postgres`, version 14 or later. They are taken from the directory
/// that `PG_BIN` names, or else from `PATH` or the places where packages put them. The server has
/// PostgreSQL's default durability and allows 300 connections. It listens on a Unix socket that only
/// its owner can use, and on no TCP port. Root's server runs as the user `postgres` or `nobody`.
///
/// Dropping the last handle stops the server and waits for that. If the process is killed instead, a
/// small supervisor process stops it. Ctrl-C in the terminal does not reach the server, so a program
/// can still settle its tasks while it shuts down.
///
/// # Example
///
/// ```
/// let broker = pgwake::LocalServer::temporary()?.broker()?;
/// broker.queue("emails")?.enqueue("ann@example.com")?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[must_use = "the server stops when this is dropped"]
pub struct LocalServer(Arc<User>);

/// One use of the server, which a handle shares with its brokers.
struct User {
    url: String,
    /// This is `None` only while starting and while dropping.
    hold: Option<Hold>,
    users: Lock,
    supervisor: Lock,
}

impl LocalServer {
    /// Starts an empty server, whose files are deleted when it stops.
    ///
    /// # Errors
    ///
    /// PostgreSQL is not installed, or the disk is full. The message says what to do.
    pub fn temporary() -> Result<Self> {
        let started = Account::choose().and_then(Directory::temporary).and_then(|directory| {
            Self::start_in(&directory).inspect_err(|_| drop(std::fs::remove_dir_all(directory.path())))
        });
        started.map_err(|error| error.context("cannot start a temporary PostgreSQL server"))
    }

    /// Starts the server that is kept in `directory`, or joins it if it is running.
    ///
    /// The directory and the database are created if they are missing. Any number of handles, in any
    /// processes of one user, share the server, and it stops after the last of them. After a kill or a
    /// power cut, the next start recovers everything that was committed. The server's log is
    /// `server.log` in the directory. A copy of the directory is a server of its own, and a start repairs the modes,
    /// empty files and empty directories that archivers lose.
    ///
    /// # Errors
    ///
    /// PostgreSQL is not installed, or not in the major version that wrote the directory; the directory
    /// is another user's; or the disk is full. The message says what to do. Each step, such as the
    /// recovery after a crash, may take two minutes before it fails with
    /// [`Timeout`](crate::ErrorKind::Timeout).
    pub fn start(directory: impl AsRef<Path>) -> Result<Self> {
        let path = directory.as_ref();
        let directory = Account::choose().and_then(|account| Directory::kept(path, account));
        let started = directory.and_then(|directory| Self::start_in(&directory));
        started.map_err(|error| error.context(format_args!("cannot start the PostgreSQL server in {path:?}")))
    }

    /// Whether a server is kept in `directory`, so that [`start`](Self::start) would not create one.
    pub fn exists(directory: impl AsRef<Path>) -> bool {
        directory::holds_server(directory.as_ref())
    }

    /// Whether `path` is the directory of any kept server, or one of that server's files. A program that walks a
    /// project's files should leave those alone.
    #[doc(hidden)]
    pub fn owns(path: impl AsRef<Path>) -> bool {
        directory::is_of_server(path.as_ref())
    }

    /// Returns a migrated broker with the default options. It keeps the server running, so this handle may be dropped.
    ///
    /// # Errors
    ///
    /// Those of [`Broker::migrate`].
    pub fn broker(&self) -> Result<Broker> {
        let user = self.0.clone();
        let builder = Broker::builder(self.url()).connector(move |config| {
            // The broker keeps this closure for as long as it can connect, and the closure keeps the server.
            let _server = &user;
            Ok(config.connect(postgres::NoTls)?)
        });
        let broker = builder.connect_lazy()?;
        broker.migrate().map(|()| broker)
    }

    /// Returns a migrated broker that shares no queue or task with any other, for one test.
    ///
    /// The first call starts a temporary server, which lasts until the process ends. Each broker has a new
    /// schema there. Tables that a test creates through [`Broker::open_client`] go to a second new schema,
    /// so tests can use the same table names. A test whose SQL names the schema `pgwake` needs a
    /// [server of its own](Self::temporary).
    ///
    /// # Errors
    ///
    /// Those of [`temporary`](Self::temporary).
    ///
    /// # Example
    ///
    /// ```
    /// let broker = pgwake::LocalServer::isolated_broker()?;
    /// let emails = broker.queue("emails")?;
    /// emails.enqueue("ann@example.com")?;
    /// assert_eq!(emails.describe()?.backlog(), 1);
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn isolated_broker() -> Result<Broker> {
        super::isolated::broker()
    }

    /// The connection URL, for [`Broker::connect`], `psql` or any other client.
    ///
    /// It holds no password, and it works only while a handle keeps the server running. A broker ignores the `PG*`
    /// variables for this URL, since they describe some other server.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    fn start_in(directory: &Directory) -> Result<Self> {
        let (users, supervisor) = (directory.lock("users")?, directory.lock("supervisor")?);
        poll("the last user to stop the server", || Ok(users.try_shared()?.then_some(())))?;
        // From here on, a failure drops this value, which stops whatever was started.
        let mut server = User { url: String::new(), hold: None, users, supervisor };

        let starting = directory.lock("start")?;
        poll("another process to start the server", || Ok(starting.try_exclusive()?.then_some(())))?;
        let cluster = Cluster::open(directory)?;
        cluster.forget_absent_server()?;
        let hold = server.hold.insert(supervisor::join(&cluster)?);
        cluster.ensure_running(&hold.runtime, &hold.pipe)?;
        let host = hold.runtime.to_string_lossy().replace('/', "%2F");
        server.url = format!("postgres://postgres@{host}:{PORT}/postgres");
        Ok(Self(Arc::new(server)))
    }
}

impl User {
    /// Lets go of the server. The last user waits until it has stopped, so that its directory can be moved or deleted.
    fn leave(&mut self) -> Result<()> {
        self.hold = None;
        self.users.unlock();
        if self.users.try_exclusive()? {
            poll("the server to stop", || Ok(self.supervisor.try_exclusive()?.then_some(())))?;
        }
        Ok(())
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if let Err(error) = self.leave() {
            log::warn!("the local server may still be running: {error}");
        }
    }
}

impl fmt::Debug for LocalServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalServer").field("url", &self.url()).finish_non_exhaustive()
    }
}

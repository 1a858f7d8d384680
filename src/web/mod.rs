//! The web dashboard, with `/metrics` and `/healthz`.
//!
//! `server` and `http` move bytes, `app` checks and routes each request, `pages` read, and `actions` write.
//! All data goes through the crate's public API.

mod actions;
mod app;
mod auth;
mod bulk;
mod confirm;
mod context;
mod filter;
mod format;
mod health;
mod http;
mod limits;
mod memory;
mod pages;
mod params;
mod permits;
mod problem;
mod prometheus;
mod selection;
mod server;
mod status;
mod view;

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use self::app::App;
use self::auth::Secrets;
use self::params::Url;
use self::server::Server;
use crate::thread::spawn;
use crate::{Broker, BrokerBuilder, Error, ErrorKind, Result};

/// One connection for each request that may run at once, and one for a bulk action, the health check and sampling.
const MAX_CONNECTIONS: usize = app::MAX_RUNNING + 1;

/// Someone is waiting for the page, so a database that is down is retried only briefly.
const RETRY_TIME: Duration = Duration::from_secs(1);

/// How much longer a statement that is under way may take.
const STATEMENT_TIME: Duration = Duration::from_secs(9);

/// The step of the finest series.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);

/// A running web dashboard. Dropping it closes its port, and stops a bulk action after the current step.
///
/// It has threads and at most four database connections of its own, so no number of requests can keep a
/// worker in the same process waiting for a connection.
///
/// A change is a POST with a form token that other sites cannot read, and acts once however often it is sent. A long
/// action goes on in the background, one at a time. Unless it is read-only, the dashboard also samples the backlogs, so
/// that its charts go on while no worker runs.
///
/// | Limit | Past it |
/// |---|---|
/// | 3 requests at work | A request waits 5 s for its turn, and then gets 503. |
/// | 64 HTTP connections | The oldest that waits for its client is closed. |
/// | 5 s to send a request, and 60 s to receive the response | 408, or the connection is closed. |
/// | 64 KiB for a request's head, and 64 KiB for its body | 431 and 413 |
/// | 10 s for a database call | 503 |
/// | 10 KiB of text in a payload that is corrected | Use `pgwake retry --payload`. |
/// | 64 KiB of a text payload on a page, or 4 KiB as hex | The page links to the whole payload. |
///
/// # Example
///
/// ```no_run
/// use pgwake::{Broker, Dashboard};
///
/// let database = Broker::builder("postgres://localhost/app");
/// let dashboard = Dashboard::builder(database.clone()).read_only(true).start()?;
/// println!("open {}", dashboard.link());
/// let broker = database.connect()?;
/// # Ok::<(), pgwake::Error>(())
/// ```
#[must_use = "dropping it stops the dashboard"]
pub struct Dashboard {
    server: Server,
    broker: Broker,
    token: String,
    /// The sampling thread ends when this is dropped.
    _sampling: Sender<()>,
}

impl Dashboard {
    /// Returns a builder. The dashboard takes the connection settings and the schema from `database`, and
    /// chooses its own pool size and timeouts.
    pub fn builder(database: BrokerBuilder) -> DashboardBuilder {
        DashboardBuilder { database, address: "127.0.0.1:7878".into(), token: None, is_read_only: false }
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// A link that signs a browser in. It contains the token, so treat it as a password.
    pub fn link(&self) -> String {
        format!("http://{}/?{}", self.server.reachable_address(), Url::to("").with("token", &self.token).query())
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        self.broker.close();
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("address", &self.address()).finish_non_exhaustive()
    }
}

/// The options of a [`Dashboard`].
#[derive(Clone)]
#[must_use]
pub struct DashboardBuilder {
    database: BrokerBuilder,
    address: String,
    token: Option<String>,
    is_read_only: bool,
}

impl DashboardBuilder {
    /// The `ADDRESS:PORT` to listen on. The default is `127.0.0.1:7878`, and port 0 takes any free one.
    ///
    /// The dashboard speaks plain HTTP, so put a proxy with TLS in front of any address but loopback.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { address: address.into(), ..self }
    }

    /// The secret that gives access: 8 to 512 visible ASCII characters. Spaces and line ends around it are
    /// ignored. The default is a random one, which is in [`Dashboard::link`].
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Whether to refuse every change. The default is `false`.
    pub fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    /// Starts serving. A database that is down is no error: the pages say so until it is back.
    ///
    /// # Errors
    ///
    /// A bad token or connection string, or an address that cannot be listened on.
    pub fn start(self) -> Result<Dashboard> {
        let token = self.token.as_deref().map_or_else(auth::random_token, auth::check_token)?;
        let database = self.database.listen(false).max_connections(MAX_CONNECTIONS);
        let broker = database.timeout(RETRY_TIME).grace(STATEMENT_TIME).connect_lazy()?;

        let cannot_listen = |error| {
            Error::caused_by(ErrorKind::InvalidInput, error)
                .context(format_args!("cannot listen on {:?}", self.address))
        };
        let listener = TcpListener::bind(self.address.trim()).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let app = App::new(broker.clone(), Secrets::new(&token)?, self.is_read_only);
        let server = Server::start(listener, address, Arc::new(move |request: &http::Request| app.respond(request)))?;

        let (sampling, stopped) = crossbeam_channel::bounded(0);
        if !self.is_read_only {
            let broker = broker.clone();
            spawn("web-sampler", move || sample_backlogs(&broker, &stopped))?;
        }
        Ok(Dashboard { server, broker, token, _sampling: sampling })
    }
}

/// Leaves out the token.
impl fmt::Debug for DashboardBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DashboardBuilder");
        fields.field("address", &self.address).field("read_only", &self.is_read_only).finish_non_exhaustive()
    }
}

/// Keeps the charts going while no worker runs, which is when a growing backlog matters most.
fn sample_backlogs(broker: &Broker, stopped: &Receiver<()>) {
    while stopped.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        if let Err(error) = broker.sample_backlogs() {
            log::debug!("{error}");
        }
    }
}

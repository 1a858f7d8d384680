//! Opens a connection to whichever host is writable, within a deadline.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use postgres::config::SslMode as DriverSslMode;
use postgres::{Client, Config};

use super::connection::{Connection, classify};
use super::retry::{Deadline, Retry};
use super::stuck::StuckThreads;
use super::target::{Host, SslMode, Target};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::thread::spawn;
use crate::time::{CENTURY, after};

pub(crate) type Connector = Arc<dyn Fn(&Config) -> Result<Client, BoxError> + Send + Sync>;

pub(crate) struct Dialer {
    target: Target,
    connector: Option<Connector>,
    /// The host that worked last, which is tried first.
    last_good_host: AtomicUsize,
    has_connected: AtomicBool,
    pub stuck: Arc<StuckThreads>,
}

impl Dialer {
    pub fn new(target: Target, connector: Option<Connector>, stuck: Arc<StuckThreads>) -> Result<Arc<Self>> {
        let over_network = target.hosts.iter().any(|host| !host.is_socket);
        if cfg!(not(feature = "tls")) && connector.is_none() && over_network && target.ssl_mode >= SslMode::Require {
            return Err(Error::invalid(
                "its sslmode demands TLS; enable pgwake's \"tls\" feature, or give the broker a connector",
            ));
        }
        Ok(Arc::new(Self { target, connector, last_good_host: 0.into(), has_connected: false.into(), stuck }))
    }

    /// Tries each host for at most `connect_timeout`. `role` is added to the application name.
    pub fn dial(self: &Arc<Self>, role: &'static str) -> Result<Connection> {
        self.dial_until(role, after(Instant::now(), CENTURY))
    }

    /// The same, with retries, within a call's deadline.
    pub fn dial_within(self: &Arc<Self>, role: &'static str, deadline: Deadline<'_>) -> Result<Connection> {
        deadline.retry(Retry::Harmless, |_, _| self.dial_until(role, after(deadline.deadline, deadline.grace)))
    }

    fn dial_until(self: &Arc<Self>, role: &'static str, end: Instant) -> Result<Connection> {
        let hosts = &self.target.hosts;
        let first = self.last_good_host.load(Relaxed);
        let mut failure: Option<Error> = None;
        for index in (first..hosts.len()).chain(0..first) {
            let timeout = self.target.connect_timeout.min(end.saturating_duration_since(Instant::now()));
            if timeout.is_zero() && failure.is_some() {
                // This host's turn comes first next time, or short calls would never get past a stalled one.
                self.last_good_host.store(index, Relaxed);
                break;
            }
            match self.dial_in_time(hosts[index].clone(), role, timeout) {
                Ok(connection) => {
                    self.last_good_host.store(index, Relaxed);
                    self.has_connected.store(true, Relaxed);
                    return Ok(connection);
                }
                Err(error) => {
                    let error =
                        self.reclassify(error).context(format_args!("cannot connect to {}", hosts[index].label));
                    // While any host may yet recover, the failure is transient.
                    failure = Some(match failure {
                        Some(earlier) if earlier.is_transient() => earlier.context(error),
                        Some(earlier) => error.context(earlier),
                        None => error,
                    });
                }
            }
        }
        Err(failure.unwrap_or_else(|| Error::invalid("the connection string has no host")))
    }

    /// A handshake that fails with no SQLSTATE is not misconfigured if it has worked before. To the driver,
    /// a server that cannot fork looks like one that has no TLS.
    fn reclassify(&self, error: Error) -> Error {
        match error.before_sending() {
            error
                if error.kind() == ErrorKind::Database
                    && error.sqlstate().is_none()
                    && self.has_connected.load(Relaxed) =>
            {
                error.explained(ErrorKind::Unavailable, "it worked before")
            }
            error => error,
        }
    }

    /// The driver's own timeout covers only the socket, so the handshake gets a thread that can be abandoned.
    fn dial_in_time(self: &Arc<Self>, mut host: Host, role: &'static str, timeout: Duration) -> Result<Connection> {
        self.stuck.admit(Instant::now())?;
        let name = format!("{}{role}", host.config.get_application_name().unwrap_or_default());
        host.config.application_name(&name);
        let (sender, receiver) = crossbeam_channel::bounded(0);
        let dialer = self.clone();
        let thread = spawn("connect", move || {
            drop(sender.send(dialer.open(host).and_then(|(client, encrypted)| Connection::examine(client, encrypted))));
        })?;
        receiver.recv_timeout(timeout).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => {
                self.stuck.abandon(thread);
                Err(Error::new(ErrorKind::Timeout, format!("no answer within {timeout:.1?}")))
            }
            // The driver panics when it cannot build its runtime, for want of descriptors.
            RecvTimeoutError::Disconnected => Err(Error::new(ErrorKind::Overloaded, "connecting panicked")),
        })
    }

    /// Returns the client, and whether it uses TLS if that is known.
    fn open(&self, Host { mut config, is_socket, .. }: Host) -> Result<(Client, Option<bool>)> {
        let mode = if is_socket { SslMode::Disable } else { self.target.ssl_mode };
        config.ssl_mode(match mode {
            SslMode::Disable => DriverSslMode::Disable,
            SslMode::Allow | SslMode::Prefer => DriverSslMode::Prefer,
            _ => DriverSslMode::Require,
        });
        let Some(connector) = &self.connector else {
            return self.open_built_in(&config, mode).map(|(client, encrypted)| (client, Some(encrypted)));
        };
        connector(&config).map(|client| (client, None)).map_err(|error| match error.downcast::<postgres::Error>() {
            Ok(error) => classify(*error),
            Err(error) => Error::caused_by(ErrorKind::Unavailable, error),
        })
    }

    #[cfg(feature = "tls")]
    fn open_built_in(&self, config: &Config, mode: SslMode) -> Result<(Client, bool)> {
        let tls = || super::tls::connect(config, mode, &self.target.ssl_files);
        // As in libpq, the two lenient modes try the other way when the first is refused.
        let or_else = |first: Error, second: &dyn Fn() -> Result<(Client, bool)>| match first.kind() {
            ErrorKind::Database => second().map_err(|second| if second.is_transient() { second } else { first }),
            _ => Err(first),
        };
        match mode {
            SslMode::Disable => open_plain(config),
            SslMode::Allow => open_plain(config).or_else(|error| or_else(error, &tls)),
            SslMode::Prefer => tls().or_else(|error| or_else(error, &|| open_plain(config))),
            _ => tls(),
        }
    }

    #[cfg(not(feature = "tls"))]
    fn open_built_in(&self, config: &Config, _: SslMode) -> Result<(Client, bool)> {
        open_plain(config)
    }
}

fn open_plain(config: &Config) -> Result<(Client, bool)> {
    let client = config.clone().ssl_mode(DriverSslMode::Disable).connect(postgres::NoTls).map_err(classify)?;
    Ok((client, false))
}

//! Opens a connection to whichever host is writable, within a deadline.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use postgres::config::SslMode as DriverSslMode;
use postgres::{Client, Config};

use super::passfile;
use super::stuck::StuckThreads;
use super::target::{Host, SOCKET_DIRECTORIES, Target};
use super::tls_options::SslMode;
use super::warnings::Warnings;
use crate::db::connection::{Connection, classify};
use crate::db::retry::{Deadline, Retry};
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
    warnings: Warnings,
    pub stuck: Arc<StuckThreads>,
}

impl Dialer {
    pub fn new(target: Target, connector: Option<Connector>, stuck: Arc<StuckThreads>) -> Result<Arc<Self>> {
        let over_network = target.hosts.iter().any(|host| !host.is_socket);
        if cfg!(not(feature = "tls")) && connector.is_none() && over_network && target.tls.mode >= SslMode::Require {
            return Err(Error::invalid(
                "its sslmode demands TLS; enable pgwake's \"tls\" feature, or give the broker a connector",
            ));
        }
        Ok(Arc::new(Self {
            target,
            connector,
            last_good_host: 0.into(),
            has_connected: false.into(),
            warnings: Warnings::default(),
            stuck,
        }))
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
                // This host is tried first next time, or short calls would never get past a stalled one.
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
        let error = failure.unwrap_or_else(|| Error::invalid("the connection string has no host"));
        if self.target.has_default_host && error.is_transient() && !self.has_connected.load(Relaxed) {
            let (kind, directories) = (error.kind(), SOCKET_DIRECTORIES.join(" or "));
            return Err(error.explained(
                kind,
                format_args!(
                    "no host was given, so pgwake looked for a socket in {directories}, and failing that for localhost; \
                     start that server, or name another in the connection string (DATABASE_URL for the command) or PGHOST"
                ),
            ));
        }
        Err(error)
    }

    /// Makes a handshake failure with no SQLSTATE transient if the same settings have worked before. To the
    /// driver, a server that cannot fork looks like one that has no TLS.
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
            drop(sender.send(dialer.open(host)));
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

    /// Connects, with the password file's password if none was given. The file is read for each connection,
    /// so that a changed password takes effect.
    fn open(&self, mut host: Host) -> Result<Connection> {
        let mut note = None;
        if let Some(path) = &self.target.passfile {
            match passfile::look_up(path, host.passfile_key.each_ref().map(String::as_str)) {
                Ok(None) => {
                    note = path.exists().then(|| format!("no line of {path:?} matches {}", host.passfile_key.join(":")))
                }
                Ok(Some(password)) => {
                    host.config.password(password);
                    note = Some(format!("the password came from {path:?}"));
                }
                Err(why) => {
                    let warning = format!("the password file {path:?} is ignored, because {why}");
                    self.warnings.once(warning.clone());
                    note = Some(warning);
                }
            }
        }
        let (is_local, oddity) = (host.is_local, host.config.get_password().and_then(password_oddity));
        let application_name = host.config.get_application_name().unwrap_or_default().into();
        let (client, encrypted) = self.open_client(host).map_err(|error| {
            // The driver reports a missing password with no SQLSTATE.
            let is_about_password =
                error.sqlstate() == Some("28P01") || error.to_string().ends_with("password missing");
            let notes = note.as_deref().into_iter().chain(oddity).filter(|_| is_about_password);
            notes.fold(error, |error, note| error.explained(ErrorKind::Database, note))
        })?;
        Connection::examine(client, application_name, encrypted, is_local)
    }

    /// Returns the client, and whether it uses TLS if that is known.
    fn open_client(&self, Host { mut config, is_socket, .. }: Host) -> Result<(Client, Option<bool>)> {
        let mode = if is_socket { SslMode::Disable } else { self.target.tls.mode };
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

    /// As in libpq, `allow` and `prefer` try the other way when their first choice is refused.
    #[cfg(feature = "tls")]
    fn open_built_in(&self, config: &Config, mode: SslMode) -> Result<(Client, bool)> {
        let tls = || super::tls::connect(config, &self.target.tls, &self.warnings);
        let (first, second) = match mode {
            SslMode::Disable => return open_plain(config),
            SslMode::Allow => match open_plain(config) {
                Err(error) if !error.is_transient() => (error, tls()),
                opened => return opened,
            },
            SslMode::Prefer => match tls() {
                Err(error) if !error.is_transient() => (error, open_plain(config)),
                opened => return opened,
            },
            _ => return tls(),
        };
        if mode == SslMode::Prefer && second.is_ok() && first.sqlstate().is_none() {
            self.warnings
                .once(format!("connecting without TLS, which sslmode=prefer allows, because TLS failed: {first}"));
        }
        second.map_err(|second| {
            // When only the second try reached the server's login, its error is the one to act on.
            match (second.is_transient(), first.sqlstate(), second.sqlstate()) {
                (true, ..) => second,
                (false, None, Some(_)) => second.context(format_args!("{first}; on the second try")),
                _ => first,
            }
        })
    }

    #[cfg(not(feature = "tls"))]
    fn open_built_in(&self, config: &Config, _: SslMode) -> Result<(Client, bool)> {
        open_plain(config)
    }
}

/// Names a likely slip in a password that was refused. Neither can be corrected, as both are valid in a password.
fn password_oddity(password: &[u8]) -> Option<&'static str> {
    match password {
        [b' ' | b'\t', ..] | [.., b' ' | b'\t'] => Some("the spaces around the password were taken as part of it"),
        [b'"', .., b'"'] | [b'\'', .., b'\''] => Some("the quotes around the password were taken as part of it"),
        _ => None,
    }
}

fn open_plain(config: &Config) -> Result<(Client, bool)> {
    let client = config.clone().ssl_mode(DriverSslMode::Disable).connect(postgres::NoTls).map_err(classify)?;
    Ok((client, false))
}

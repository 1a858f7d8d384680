//! One open connection, and the way that statements are run on it.

use std::fmt::Display;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use postgres::row::RowIndex;
use postgres::types::{FromSql, Type};
use postgres::{Client, Row};

use super::params::Param;
use super::prepared::{PreparedStatements, is_outdated};
use crate::error::{Error, ErrorKind, Result};
use crate::time::{CENTURY, from_seconds};

/// The timeout frees the locks of a client that vanishes before its commit.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'";

pub(crate) struct Connection {
    pub client: Client,
    pub encrypted: bool,
    /// Whether it is a Unix socket or goes to a loopback address.
    pub is_local: bool,
    /// Whether the schema's version was checked on this connection.
    pub schema_checked: bool,
    /// How long the connection may stay idle. This is half of the server's `idle_session_timeout`, because a
    /// statement sent just as the server hangs up would have an unknown outcome.
    pub(super) max_idle: Duration,
    /// How to begin a transaction, if the session's defaults will not do.
    begin: Option<String>,
    prepared: PreparedStatements,
    broken: bool,
}

impl Connection {
    /// Refuses a read-only server, and notes which of its defaults must be overridden.
    pub(super) fn examine(
        mut client: Client,
        application_name: String,
        encrypted: Option<bool>,
        is_local: bool,
    ) -> Result<Self> {
        let sql = "SELECT pg_catalog.current_setting('transaction_read_only'), \
                   pg_catalog.current_setting('transaction_isolation'), \
                   pg_catalog.current_setting('synchronous_commit'), \
                   pg_catalog.date_part('epoch', pg_catalog.current_setting('idle_session_timeout', true)::interval)";
        let row = client.query_typed_one(sql, &[]).map_err(classify)?;
        if column::<&str>(&row, 0)? == "on" {
            return Err(read_only());
        }
        let begin = match (column(&row, 1)?, column(&row, 2)?) {
            (_, "off") => Some(format!("{BEGIN}; SET LOCAL synchronous_commit = on")),
            ("read committed", _) => None,
            _ => Some(BEGIN.into()),
        };
        let idle_limit = column::<Option<f64>>(&row, 3)?.filter(|&seconds| seconds > 0.0);
        let max_idle = idle_limit.map_or(CENTURY, |seconds| from_seconds(seconds) / 2);
        let encrypted = encrypted.unwrap_or_else(|| {
            let sql = "SELECT ssl FROM pg_catalog.pg_stat_ssl WHERE pid = pg_catalog.pg_backend_pid()";
            client.query_typed_one(sql, &[]).and_then(|row| row.try_get(0)).unwrap_or(false)
        });
        let prepared = PreparedStatements::new(application_name);
        Ok(Self { client, encrypted, is_local, schema_checked: false, max_idle, begin, prepared, broken: false })
    }

    /// Runs one statement in a READ COMMITTED transaction of its own, and waits for the flush.
    pub fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        if let Err(error) = self.prepared.prepare_if_due(&mut self.client, sql, params) {
            self.broken = true;
            return Err(Error::from_driver(error).before_sending());
        }
        if let Some(statement) = self.prepared.get(sql) {
            let values = Vec::from_iter(params.iter().map(|(value, _)| *value));
            match self.transaction(|client| client.query(&statement, &values)) {
                Err(error) if is_outdated(error.sqlstate()) => self.prepared.clear(),
                rows => return rows,
            }
        }
        self.transaction(|client| client.query_typed(sql, params))
    }

    /// The same, for a statement that yields exactly one row.
    pub fn query_one(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Row> {
        let row = self.query(sql, params)?.pop();
        row.ok_or_else(|| Error::new(ErrorKind::Database, "the server returned no row"))
    }

    /// Sends an empty notification. A read-only node would pass it on, but no work arrives there, so
    /// that is an error, and the next connection searches for the primary.
    pub fn notify(&mut self, channel: &str) -> Result<()> {
        let sql = "SELECT pg_catalog.current_setting('transaction_read_only'), \
                   CASE WHEN NOT pg_catalog.current_setting('transaction_read_only')::boolean \
                   THEN pg_catalog.pg_notify($1, '') END";
        if column::<&str>(&self.query_one(sql, &[(&channel, Type::TEXT)])?, 0)? == "on" {
            self.broken = true;
            return Err(read_only());
        }
        Ok(())
    }

    /// Runs `body` as one transaction. It must send a single message, unless the transaction is explicit.
    pub fn transaction<T>(&mut self, body: impl FnOnce(&mut Client) -> Result<T, postgres::Error>) -> Result<T> {
        let client = &mut self.client;
        let result = match &self.begin {
            None => body(client).map_err(Error::from_driver),
            Some(begin) => match client.batch_execute(begin).and_then(|()| body(client)) {
                Ok(value) => client.batch_execute("COMMIT").map(|()| value).map_err(Error::from_driver),
                Err(error) => {
                    self.broken |= client.batch_execute("ROLLBACK").is_err();
                    Err(Error::from_driver(error).before_sending())
                }
            },
        };
        // A node that has become read-only counts as a broken connection too, so that the next one looks for the primary.
        self.broken |=
            result.as_ref().is_err_and(|error| error.is_in_doubt() || error.kind() == ErrorKind::Unavailable);
        result
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken || self.client.is_closed()
    }

    /// Runs `wait`, then notices whether the server hung up meanwhile, without a round trip. That
    /// spares the next statement an unknown outcome. It also drops a pooler's stray notifications.
    pub(super) fn idle<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        /// The driver's timers tick in milliseconds, so polling a younger timer would block.
        const SURELY_EXPIRED: Duration = Duration::from_millis(2);

        let since = Instant::now();
        let mut notifications = self.client.notifications();
        while !notifications.is_empty() && notifications.iter().next().is_ok() {}
        // The driver learns that the server has closed the connection only when it reads its socket, which it does only
        // in a wait. A wait whose timer has run out by then reads the socket without blocking.
        let mut expired = notifications.timeout_iter(Duration::ZERO);
        let value = wait();
        self.broken |= since.elapsed() >= SURELY_EXPIRED && expired.next().is_err();
        value
    }
}

/// Classifies an error that came while connecting.
///
/// One with neither an I/O cause nor a SQLSTATE means bad settings, such as a missing password. Of the server's
/// errors, only those known to need a person are permanent, because proxies report overload with codes such as XX000.
pub(super) fn classify(error: postgres::Error) -> Error {
    let is_io = std::error::Error::source(&error).is_none_or(|source| source.is::<std::io::Error>());
    if !is_io && error.code().is_none() {
        return Error::caused_by(ErrorKind::Database, error);
    }
    // Waiting cures none of these: a refused login, an unknown database, a missing grant, a bad setting and an unsupported request.
    const PERMANENT: [&str; 6] = ["28", "3D", "42", "22", "55P02", "0A"];
    let error = Error::from_driver(error);
    let is_permanent = error.sqlstate().is_some_and(|code| PERMANENT.iter().any(|prefix| code.starts_with(prefix)));
    if is_permanent || error.is_transient() { error } else { error.explained(ErrorKind::Unavailable, "this may pass") }
}

fn read_only() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is read-only")
}

pub(crate) fn column<'a, T: FromSql<'a>>(row: &'a Row, index: impl RowIndex + Display) -> Result<T> {
    row.try_get(index).map_err(|error| Error::caused_by(ErrorKind::Database, error))
}

pub(crate) fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

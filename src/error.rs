//! The crate's one error type.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;

/// What went wrong, for code that reacts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, option or connection string was refused. Nothing was written.
    InvalidInput,
    /// The schema is missing, or too old or too new for this library.
    Schema,
    /// The server could not be reached, is restarting, or is read-only. Transient.
    Unavailable,
    /// The server is short of connections, memory or disk, or cancelled the statement. Transient.
    Overloaded,
    /// Another transaction was in the way. Transient.
    Conflict,
    /// The server did not answer in time. Transient.
    Timeout,
    /// The reply was lost, so the write may or may not have been committed.
    OutcomeUnknown,
    /// The task was settled, cancelled or claimed again, and is no longer the caller's.
    LeaseLost,
    /// The broker was closed.
    Closed,
    /// The server refused for a reason that waiting will not cure, such as a password or a grant.
    Database,
    /// A payload could not be converted to or from its type.
    Payload,
    /// The caller's own closure failed. [`source`](StdError::source) is its error.
    Callback,
    /// A step waits, so the handler must return. It will run again from the top, and no attempt is spent.
    Suspended,
}

/// Any failure of this crate. Its text says what was being done and why that failed.
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    sqlstate: Option<String>,
    /// The statement was sent and may have been committed.
    in_doubt: bool,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call can safely be made again, and may then succeed.
    ///
    /// [`ErrorKind::OutcomeUnknown`] is not transient, because repeating the call may do the work twice.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::{Conflict, Overloaded, Timeout, Unavailable};
        matches!(self.kind(), Unavailable | Overloaded | Conflict | Timeout)
    }

    /// Whether the trouble may end by itself, for a statement that is safe to send twice.
    pub(crate) fn may_pass(&self) -> bool {
        self.is_transient() || self.kind() == ErrorKind::OutcomeUnknown
    }

    pub(crate) fn is_refused_login(&self) -> bool {
        self.sqlstate().is_some_and(|code| code.starts_with("28"))
    }

    /// The server's five-character code, if the server raised the error.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.sqlstate.as_deref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner { kind, message: message.into(), source: None, sqlstate: None, in_doubt: false }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn locked() -> Self {
        Self::new(ErrorKind::Conflict, "an open transaction has the task locked")
    }

    pub(crate) fn suspended() -> Self {
        Self::new(ErrorKind::Suspended, "the task is suspended at a step, and will run again from the top")
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the broker is closed")
    }

    /// The error for a word that no function of the schema returns.
    pub(crate) fn unexpected(word: &str) -> Self {
        Self::new(ErrorKind::Schema, format!("the schema has been changed by hand: it answered {word:?}"))
    }

    pub(crate) fn caused_by(kind: ErrorKind, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let mut error = Self::new(kind, with_causes(&*source));
        error.0.sqlstate = source.downcast_ref().and_then(postgres::Error::code).map(|code| code.code().into());
        error.0.source = Some(source.into());
        error
    }

    /// Classifies an error of the driver by its SQLSTATE. Without one, the link failed.
    pub(crate) fn from_driver(error: postgres::Error) -> Self {
        let Some(server) = error.as_db_error() else {
            return Self::caused_by(ErrorKind::Unavailable, error).in_doubt();
        };
        let ends_session = server.parsed_severity() != Some(postgres::error::Severity::Error);
        Self::from_server(server.code().code(), server.message(), ends_session).with_source(error)
    }

    /// Classifies an error that the server raised.
    pub(crate) fn from_server(code: &str, message: &str, ends_session: bool) -> Self {
        // An ERROR rolls the statement back. A session that ends, or a pooler that loses its server,
        // may do so after the commit.
        let in_doubt = code.starts_with("08") || ends_session;
        // The schema's own refusals are whole sentences, whose prefix is meant for other clients.
        let message = match message.strip_prefix("pgwake: ") {
            Some(refusal) if kind_of(code) == ErrorKind::InvalidInput => refusal.into(),
            refusal => format!("{} (SQLSTATE {code})", refusal.unwrap_or(message)),
        };
        Self(Box::new(Inner { kind: kind_of(code), message, source: None, sqlstate: Some(code.into()), in_doubt }))
    }

    pub(crate) fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Says what was being done.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }

    /// Reclassifies the error, and says what follows from it.
    pub(crate) fn explained(mut self, kind: ErrorKind, advice: impl fmt::Display) -> Self {
        self.0.kind = kind;
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    /// Marks the statement as possibly committed.
    pub(crate) fn in_doubt(mut self) -> Self {
        self.0.in_doubt = true;
        self
    }

    /// Marks the statement as certainly not committed.
    pub(crate) fn before_sending(mut self) -> Self {
        self.0.in_doubt = false;
        self
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.0.in_doubt
    }

    pub(crate) fn outcome_unknown(self) -> Self {
        self.explained(ErrorKind::OutcomeUnknown, "the outcome is unknown: it may or may not have been committed")
    }
}

fn kind_of(sqlstate: &str) -> ErrorKind {
    match (sqlstate.get(..2).unwrap_or_default(), sqlstate) {
        (_, "PW001") => ErrorKind::LeaseLost,
        (_, "PW002" | "22023") => ErrorKind::InvalidInput,
        ("53", _) | (_, "57014") => ErrorKind::Overloaded,
        (_, "57P04") => ErrorKind::Database,
        // Connection, operator and I/O failures; a read-only node; idle and transaction timeouts.
        ("08" | "57" | "58", _) | (_, "25006" | "25P03" | "25P04") => ErrorKind::Unavailable,
        ("40", _) | (_, "55P03") => ErrorKind::Conflict,
        _ => ErrorKind::Database,
    }
}

/// An error's text, followed by the text of each of its [sources](StdError::source).
///
/// Many errors display only their outermost layer: a `postgres` error says just "db error". Use this
/// to store the whole chain with [`fail`](crate::Claim::fail), [`fail_permanently`](crate::Claim::fail_permanently)
/// or a [`Failure`](crate::Failure).
///
/// # Example
///
/// ```
/// let error = "port=x".parse::<pgwake::postgres::Config>().unwrap_err();
/// assert_eq!(error.to_string(), "invalid connection string");
/// assert_eq!(pgwake::with_causes(&error), "invalid connection string: invalid value for option `port`");
/// ```
pub fn with_causes(error: &(dyn StdError + 'static)) -> String {
    let mut text = error.to_string();
    let mut cause = error;
    // The text of this crate's error already includes its causes.
    while let Some(next) = cause.source().filter(|_| !cause.is::<Error>()) {
        // Some errors already end with the text of their source.
        let addition = format!(": {next}");
        if !text.ends_with(&addition) && text != addition[2..] {
            text += &addition;
        }
        cause = next;
    }
    text
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The server's messages can quote stored text, which must not steer a terminal or forge a log line.
        self.0.message.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sqlstates_that_waiting_can_cure_are_transient() {
        for code in ["08006", "08P01", "53300", "53100", "57014", "57P01", "57P03", "57P05", "25006", "40001", "55P03"]
        {
            assert!(Error::new(kind_of(code), "").is_transient(), "{code}");
        }
        for code in ["28P01", "3D000", "42501", "57P04", "23505", "PW001", "", "é"] {
            assert!(!Error::new(kind_of(code), "").is_transient(), "{code}");
        }
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(Error::invalid("a\x1b[2J\nb").to_string(), "a\\u{1b}[2J\\nb");
    }
}

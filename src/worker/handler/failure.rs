//! How a handler says that its task is not done.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{BoxError, Error, with_causes};
use crate::lease::Stop;

/// A handler's error. `?` makes one from any error, and the task is then retried.
///
/// Its text is stored with the task. That includes the causes of `anyhow`, boxed, I/O and `postgres` errors.
/// To include the causes of an error type of your own, box it or pass it through [`with_causes`].
///
/// A [`Stop::Shutdown`] snoozes. A `Permanent` error, of the `anyhow` feature, is permanent. Both also hold
/// when they are the cause of a boxed or `anyhow` error. Rust does not let `?` look inside an error type of your own,
/// so box one that wraps a `Permanent`.
///
/// Because everything that displays converts into a `Failure`, it cannot implement `Display` itself.
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use pgwake::{Failure, Task};
///
/// fn resize(task: &Task) -> Result<(), Failure> {
///     let path = std::str::from_utf8(task.payload()).map_err(Failure::permanent)?;
///     if std::fs::exists("/run/maintenance")? {
///         return Err(Failure::snooze(Duration::from_secs(60)));
///     }
///     let image = std::fs::read(path)?;
///     Ok(())
/// }
/// # assert!(resize(&Task::detached([0xff])).unwrap_err().is_permanent());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure(pub(crate) Reason);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Retry(String),
    RetryAfter(String, Duration),
    Permanent(String),
    Snooze(Duration),
}

impl Failure {
    /// A failure that retrying cannot cure. See [`fail_permanently`](crate::Claim::fail_permanently).
    pub fn permanent(why: impl Display + 'static) -> Self {
        Self(Reason::Permanent(text_of(&why)))
    }

    /// A failure that is retried after `delay` in place of the backoff's delay, as for an HTTP 429.
    ///
    /// Unlike a [snooze](Self::snooze), it spends the attempt and stores `why`, so a task that keeps failing
    /// this way ends up dead. The task keeps its id.
    pub fn retry_after(why: impl Display + 'static, delay: Duration) -> Self {
        Self(Reason::RetryAfter(text_of(&why), delay))
    }

    /// Not a failure at all: the task comes again after `delay`, without having spent an attempt.
    pub fn snooze(delay: Duration) -> Self {
        Self(Reason::Snooze(delay))
    }

    /// Whether the task will be dead whatever attempts it has left.
    pub fn is_permanent(&self) -> bool {
        matches!(self.0, Reason::Permanent(_))
    }

    /// The delay, if this is a snooze.
    pub fn snoozed_for(&self) -> Option<Duration> {
        if let Reason::Snooze(delay) = self.0 { Some(delay) } else { None }
    }

    /// The delay, if this failure names [its own](Self::retry_after).
    pub fn retry_delay(&self) -> Option<Duration> {
        if let Reason::RetryAfter(_, delay) = self.0 { Some(delay) } else { None }
    }

    /// The text that will be stored, unless this is a snooze.
    pub fn message(&self) -> Option<&str> {
        match &self.0 {
            Reason::Retry(text) | Reason::RetryAfter(text, _) | Reason::Permanent(text) => Some(text),
            Reason::Snooze(_) => None,
        }
    }

    /// Wraps the failure of a step's closure.
    pub(crate) fn into_error(self) -> Error {
        Error::caused_by(crate::error::ErrorKind::Callback, Carried(self))
    }

    /// Gives an ordinary failure this delay before its retry.
    pub(super) fn or_retry_after(self, delay: Duration) -> Self {
        if let Reason::Retry(why) = self.0 { Self(Reason::RetryAfter(why, delay)) } else { self }
    }

    pub(super) fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Self(Reason::Retry(format!("the handler panicked: {}", text.unwrap_or("with no message"))))
    }
}

/// A failure as the cause of an [`Error`], so that it is still permanent, delayed or a snooze when `?` converts it back.
#[derive(Debug)]
struct Carried(Failure);

impl Display for Carried {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.message().unwrap_or("it snoozed"))
    }
}

impl StdError for Carried {}

impl<E: Display + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        // Some wrappers skip the error that they wrap, so an I/O error's content is visited too.
        let mut causes = std::iter::successors(as_known_error(&error), |&cause| {
            let content = cause.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
            content.map_or_else(|| cause.source(), |content| Some(content as _))
        });
        if causes.clone().any(|cause| cause.downcast_ref() == Some(&Stop::Shutdown)) {
            Self::snooze(Duration::ZERO)
        } else if let Some(Carried(Self(reason))) = causes.clone().find_map(|cause| cause.downcast_ref()) {
            Self(match *reason {
                Reason::Retry(_) => Reason::Retry(text_of(&error)),
                Reason::RetryAfter(_, delay) => Reason::RetryAfter(text_of(&error), delay),
                Reason::Permanent(_) => Reason::Permanent(text_of(&error)),
                Reason::Snooze(delay) => Reason::Snooze(delay),
            })
        } else if causes.any(is_permanent) {
            Self::permanent(error)
        } else {
            Self(Reason::Retry(text_of(&error)))
        }
    }
}

/// An error that makes its [`Failure`] permanent, under any amount of context. Needs the `anyhow` feature.
///
/// It is for code that returns `anyhow::Result` or a boxed error, and so cannot return [`Failure::permanent`].
///
/// # Example
///
/// ```
/// use anyhow::Context;
/// use pgwake::{Failure, Permanent};
///
/// let charge = || -> anyhow::Result<()> { Err(Permanent::new("the card was stolen").into()) };
/// let failure = Failure::from(charge().context("charging order 17").unwrap_err());
/// assert!(failure.is_permanent());
/// assert_eq!(failure.message(), Some("charging order 17: the card was stolen"));
/// ```
#[cfg(feature = "anyhow")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permanent(String);

#[cfg(feature = "anyhow")]
impl Permanent {
    /// Takes the text of `why`, as [`Failure::permanent`] does.
    pub fn new(why: impl Display + 'static) -> Self {
        Self(text_of(&why))
    }
}

#[cfg(feature = "anyhow")]
impl Display for Permanent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(feature = "anyhow")]
impl StdError for Permanent {}

#[cfg(feature = "anyhow")]
fn is_permanent(cause: &(dyn StdError + 'static)) -> bool {
    cause.is::<Permanent>()
}

#[cfg(not(feature = "anyhow"))]
fn is_permanent(_: &(dyn StdError + 'static)) -> bool {
    false
}

fn text_of(error: &(impl Display + 'static)) -> String {
    as_known_error(error).map_or_else(|| format!("{error:#}"), with_causes)
}

/// `anyhow` errors and boxes do not implement `Error`, so `Failure` can only require `Display`. The common
/// error types are therefore recognised by downcasting.
fn as_known_error(error: &dyn Any) -> Option<&(dyn StdError + 'static)> {
    #[cfg(feature = "anyhow")]
    if let Some(error) = error.downcast_ref::<anyhow::Error>() {
        return Some(&**error);
    } else if let Some(error) = error.downcast_ref::<Permanent>() {
        return Some(error);
    }
    None.or_else(|| error.downcast_ref::<Stop>().map(|error| error as &dyn StdError))
        .or_else(|| error.downcast_ref::<Error>().map(|error| error as _))
        .or_else(|| error.downcast_ref::<postgres::Error>().map(|error| error as _))
        .or_else(|| error.downcast_ref::<std::io::Error>().map(|error| error as _))
        .or_else(|| error.downcast_ref::<Arc<dyn StdError + Send + Sync>>().map(|error| &**error as _))
        .or_else(|| error.downcast_ref::<Box<dyn StdError + Send>>().map(|error| &**error as _))
        .or_else(|| error.downcast_ref::<BoxError>().map(|error| &**error as _))
        .or_else(|| error.downcast_ref::<Box<dyn StdError>>().map(|error| &**error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn any_error_converts_with_its_causes() {
        let message = |failure: Failure| failure.message().unwrap().to_owned();
        assert_eq!(message(anyhow::anyhow!("inner").context("outer").into()), "outer: inner");
        assert_eq!(message(Box::<dyn StdError>::from("boxed").into()), "boxed");
        assert_eq!(message(std::io::Error::other("disk").into()), "disk");
        let driver = || "port=x".parse::<postgres::Config>().unwrap_err();
        assert!(message(BoxError::from(driver()).into()).contains("`port`"));
        assert!(message(Failure::permanent(driver())).contains("`port`"));
        assert!(message(std::io::Error::other(driver()).into()).contains("`port`"));
    }

    #[test]
    #[cfg(feature = "anyhow")]
    fn a_permanent_cause_stays_permanent_under_context() {
        let payload = || Permanent::new("bad");
        let failure = Failure::from(anyhow::Error::from(payload()).context("inner").context("outer"));
        assert_eq!((failure.is_permanent(), failure.message()), (true, Some("outer: inner: bad")));
        assert!(Failure::from(std::io::Error::other(payload())).is_permanent());
        assert!(Failure::from(BoxError::from(Permanent::new("no"))).is_permanent());
        assert!(!Failure::from(anyhow::Error::from(Error::closed()).context("outer")).is_permanent());
    }

    #[test]
    fn only_a_shutdown_snoozes_and_no_error_of_the_library_is_permanent() {
        assert_eq!(Failure::from(Stop::Shutdown).snoozed_for(), Some(Duration::ZERO));
        assert_eq!(Failure::from(Stop::Timeout).snoozed_for(), None);
        assert!(!Failure::from(Error::new(ErrorKind::Payload, "")).is_permanent());
        assert!(!Failure::from(Error::closed()).is_permanent());
    }
}

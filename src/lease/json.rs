//! Typed payloads.

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use crate::broker::Plain;
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Message, NewTask};

impl NewTask {
    /// A task whose payload is `value` as JSON. Needs the `json` feature.
    ///
    /// # Errors
    ///
    /// [`Payload`](ErrorKind::Payload) if it has no JSON form.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Result<Self> {
        let payload = serde_json::to_vec(value);
        payload
            .map(Self::from)
            .map_err(|error| Error::caused_by(ErrorKind::Payload, error).context("writing a JSON payload"))
    }
}

impl Claim<Plain> {
    /// Parses the payload as JSON. Needs the `json` feature.
    ///
    /// # Errors
    ///
    /// [`Payload`](ErrorKind::Payload). With `?` in a handler the task is retried, so that a newer worker can still
    /// run it during a rolling deploy.
    ///
    /// # Example
    ///
    /// ```
    /// #[derive(serde::Deserialize)]
    /// struct Email { to: String }
    ///
    /// let task = pgwake::Task::detached(r#"{"to": "ann@example.com"}"#);
    /// assert_eq!(task.json::<Email>()?.to, "ann@example.com");
    /// # Ok::<(), pgwake::Error>(())
    /// ```
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        parse(self.payload())
    }
}

impl Message {
    /// Parses the payload as JSON. Needs the `json` feature.
    ///
    /// # Errors
    ///
    /// [`Payload`](ErrorKind::Payload). With `?` in a handler the task is retried, so that a newer worker can still
    /// run it during a rolling deploy.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        parse(self.payload())
    }
}

fn parse<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T> {
    serde_json::from_slice(payload).map_err(|error| {
        Error::caused_by(ErrorKind::Payload, error)
            .context(format_args!("the payload is no {}", std::any::type_name::<T>()))
    })
}

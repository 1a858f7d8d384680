//! Steps whose values are serde types, stored as JSON.

use std::error::Error as StdError;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::in_step;
use crate::db::Transactional;
use crate::error::{Error, ErrorKind, Result};
use crate::lease::Task;
use crate::worker::Failure;

impl Task {
    /// Runs `body` and stores its value as JSON, unless an earlier attempt did: then it only returns that value. Needs the
    /// `json` feature. [`step_bytes`](Self::step_bytes) has the details.
    ///
    /// # Errors
    ///
    /// As for `step_bytes`, and [`Payload`](ErrorKind::Payload) if the stored value is no `T`.
    ///
    /// # Example
    ///
    /// ```
    /// use pgwake::{Failure, Task};
    /// # fn charge(_: &[u8], _: &str) -> std::io::Result<String> { Ok("ch_17".into()) }
    ///
    /// fn order(task: &Task) -> Result<(), Failure> {
    ///     let charge_id: String = task.step("charge", |key| charge(task.payload(), key))?;
    ///     task.step("report", |_| anyhow::Ok(println!("charged as {charge_id}")))?;
    ///     Ok(())
    /// }
    /// # order(&Task::detached("")).unwrap();
    /// ```
    pub fn step<T: Serialize + DeserializeOwned, E: Into<Failure>>(
        &self,
        name: &str,
        body: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T> {
        parse(name, &self.step_bytes(name, |key| write(&body(key).map_err(Into::<Failure>::into)?))?)
    }

    /// [`step_transaction_bytes`](Self::step_transaction_bytes) with a value that is stored as JSON. Needs the `json` feature.
    ///
    /// # Errors
    ///
    /// As for `step_transaction_bytes`, and [`Payload`](ErrorKind::Payload) if the stored value is no `T`.
    pub fn step_transaction<T: Serialize + DeserializeOwned, C, D>(
        &self,
        client: &mut C,
        name: &str,
        body: impl FnOnce(&mut C::Transaction<'_>) -> Result<T, Failure>,
    ) -> Result<T>
    where
        C: Transactional<D, Error: StdError + Send + Sync + 'static>,
    {
        parse(name, &self.step_transaction_bytes(client, name, |transaction| write(&body(transaction)?))?)
    }

    /// [`step_wait_bytes`](Self::step_wait_bytes) for a promise whose value is JSON. Needs the `json` feature.
    ///
    /// # Errors
    ///
    /// As for `step_wait_bytes`, and [`Payload`](ErrorKind::Payload) if the value is no `T`.
    pub fn step_wait<T: DeserializeOwned>(
        &self,
        name: &str,
        promise: impl AsRef<str>,
        timeout: Duration,
    ) -> Result<Option<T>> {
        self.step_wait_bytes(name, promise, timeout)?.map(|value| parse(name, &value)).transpose()
    }
}

fn write(value: &impl Serialize) -> Result<Vec<u8>, Failure> {
    serde_json::to_vec(value).map_err(|error| format!("its value has no JSON form: {error}").into())
}

/// The attempt that ran a step also gets its value from the JSON, so that it sees what every later attempt will see.
fn parse<T: DeserializeOwned>(name: &str, value: &[u8]) -> Result<T> {
    serde_json::from_slice(value).map_err(|error| {
        let error = Error::caused_by(ErrorKind::Payload, error);
        in_step(name, error.context(format_args!("its stored value is no {}", std::any::type_name::<T>())))
    })
}

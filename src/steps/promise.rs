//! Resolving promises.

use postgres::types::Type;

use crate::bounds::{MAX_NAME_BYTES, check_name};
use crate::broker::Broker;
use crate::db::{Executor, Retry, column};
use crate::error::{Error, Result};

/// The SQL function `resolve` has the same bound.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// The names of the promises that the ends of children resolve start with this.
pub(super) const RESERVED_PREFIX: &str = "pgwake:";

impl Broker {
    /// Gives a promise its value, and wakes every task that [waits](crate::Task::step_wait_bytes) for it. Returns `false` if
    /// the promise has a value already: the first one wins.
    ///
    /// The value is kept for seven days, so a task that begins to wait later gets it too. After that the name is free again.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a value over 1 MiB, or a name that is not 1 to 255 bytes long or
    /// starts with `pgwake:`. After [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) it is safe to call again.
    pub fn resolve(&self, promise: &str, value: impl AsRef<[u8]>) -> Result<bool> {
        let store = self.store();
        let send = |()| {
            let (name, value) = (promise.to_owned(), value.as_ref().to_vec());
            // A second try would report that it lost, to the value that the first had stored.
            store.wrote(store.call(store.default_deadline(), Retry::Never, move |schema, connection| {
                let sql = "SELECT pgwake.resolve($1, $2, true)";
                column(&schema.query_public(connection, sql, &[(&name, Type::TEXT), (&value, Type::BYTEA)])?, 0)
            }))
        };
        check(promise, value.as_ref()).and_then(send).map_err(resolving(promise))
    }

    /// Resolves a promise as part of your transaction, at any isolation level. No task is locked or woken before it commits.
    pub fn resolve_in<D>(&self, client: &mut impl Executor<D>, promise: &str, value: impl AsRef<[u8]>) -> Result<bool> {
        let (store, value) = (self.store(), value.as_ref());
        let send = |()| {
            let sql = "SELECT pgwake.resolve($1, $2, false)";
            store.wrote(store.schema.query_in(client, sql, &[(&promise, Type::TEXT), (&value, Type::BYTEA)]))?.get(0)
        };
        check(promise, value).and_then(send).map_err(resolving(promise))
    }
}

fn resolving(promise: &str) -> impl FnOnce(Error) -> Error {
    move |error| error.context(format_args!("resolving {promise:?}"))
}

fn check(promise: &str, value: &[u8]) -> Result<()> {
    if value.len() > MAX_VALUE_BYTES {
        return Err(Error::invalid(format!(
            "a promise's value must be at most {MAX_VALUE_BYTES} bytes (1 MiB), not {}",
            value.len()
        )));
    }
    check_promise_name(promise)
}

pub(super) fn check_promise_name(promise: &str) -> Result<()> {
    if promise.starts_with(RESERVED_PREFIX) {
        return Err(Error::invalid(format!(
            "a promise's name must not start with {RESERVED_PREFIX}, which is reserved"
        )));
    }
    check_name("a promise's name", promise, MAX_NAME_BYTES)
}

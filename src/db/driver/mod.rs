//! The caller's own connection, of any driver that the library knows.
//!
//! Each driver is supported through its own traits, and Rust cannot rule out that one type has those of two drivers.
//! So the traits here have a parameter that names the driver, which keeps the implementations apart.

#[cfg(feature = "diesel")]
mod diesel;
mod postgres;
mod reply;

pub(crate) use reply::Reply;

use super::params::Param;
use crate::error::Result;

/// Your own connection or transaction, on which the calls that end in `_in` run.
///
/// That is a client or a transaction of the `postgres` crate. With the feature `diesel` it is also a `PgConnection`, plain
/// or pooled. For any other driver, see [`Envelope::statement`](crate::Envelope::statement).
///
/// The compiler infers `Driver`. To pass a connection on, write `fn sign_up<D>(client: &mut impl Executor<D>)`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection that pgwake can use",
    note = "pass a client or a transaction of the `postgres` crate, or enable pgwake's feature `diesel` for a `PgConnection`"
)]
pub trait Executor<Driver> {
    /// Runs a statement that yields one row.
    #[doc(hidden)]
    fn query_row(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Reply>;
}

/// Your own connection, on which [`ack_transaction`](crate::Claim::ack_transaction) can begin and commit a transaction.
///
/// That is a `postgres::Client`, or a guard or pooled connection that dereferences to one. With the feature `diesel` it is
/// also a `PgConnection`, plain or pooled. The compiler infers `Driver`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a connection on which pgwake can begin a transaction",
    note = "pass a `postgres::Client`, or enable pgwake's feature `diesel` for a `PgConnection`"
)]
pub trait Transactional<Driver> {
    /// What your closure is given: a `postgres::Transaction`, or Diesel's connection itself.
    type Transaction<'a>: Executor<Self::TransactionDriver>;

    /// The driver's error, which your closure's error type must be able to hold.
    type Error;

    #[doc(hidden)]
    type TransactionDriver;

    /// Runs `body` in a transaction. `Ok` means that it is committed.
    #[doc(hidden)]
    fn transact<T, E>(&mut self, body: impl FnOnce(&mut Self::Transaction<'_>) -> Result<T, E>) -> Result<T, E>
    where
        E: From<crate::error::Error> + From<Self::Error>;
}

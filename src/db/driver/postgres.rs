//! Connections of the `postgres` crate.

use std::ops::DerefMut;

use postgres::{Client, GenericClient, Transaction};

use super::{Executor, Reply, Transactional};
use crate::db::Param;
use crate::error::{Error, Result};

#[derive(Debug)]
pub enum Postgres {}

/// Stands for a client behind a pointer, such as a pool's connection or a mutex's guard.
#[derive(Debug)]
pub enum PostgresPointer {}

impl<C: GenericClient> Executor<Postgres> for C {
    fn query_row(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Reply> {
        self.query_typed_one(sql, params).map(Reply::from).map_err(Error::from_driver)
    }
}

impl Transactional<Postgres> for Client {
    type Transaction<'a> = Transaction<'a>;
    type Error = postgres::Error;
    type TransactionDriver = Postgres;

    fn transact<T, E>(&mut self, body: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>) -> Result<T, E>
    where
        E: From<Error> + From<postgres::Error>,
    {
        let mut transaction = self.transaction()?;
        let value = body(&mut transaction)?;
        transaction.commit()?;
        Ok(value)
    }
}

impl<P: DerefMut<Target = Client>> Transactional<PostgresPointer> for P {
    type Transaction<'a> = Transaction<'a>;
    type Error = postgres::Error;
    type TransactionDriver = Postgres;

    fn transact<T, E>(&mut self, body: impl FnOnce(&mut Transaction<'_>) -> Result<T, E>) -> Result<T, E>
    where
        E: From<Error> + From<postgres::Error>,
    {
        <Client as Transactional<Postgres>>::transact(self, body)
    }
}

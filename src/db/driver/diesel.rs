//! Diesel's connections.
//!
//! Both drivers use PostgreSQL's binary format. So values are encoded and decoded as for the `postgres` crate, and
//! Diesel only carries their bytes.

use std::io::Write;

use bytes::BytesMut;
use diesel::connection::{LoadConnection, TransactionManager};
use diesel::deserialize::{self, QueryableByName};
use diesel::pg::Pg;
use diesel::query_builder::{BoxedSqlQuery, SqlQuery};
use diesel::result::{DatabaseErrorKind, Error as DieselError};
use diesel::row::{Field, NamedRow, Row};
use diesel::serialize::{self, Output, ToSql};
use diesel::sql_types::{Array, BigInt, Binary, Bool, Double, Integer, Text};
use diesel::{Connection, RunQueryDsl};
use postgres::types::{IsNull, Type};

use super::{Executor, Reply, Transactional};
use crate::db::Param;
use crate::error::{Error, ErrorKind, Result};

#[derive(Debug)]
pub enum Diesel {}

impl<C: LoadConnection + Connection<Backend = Pg>> Executor<Diesel> for C {
    fn query_row(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Reply> {
        let query = params.iter().try_fold(diesel::sql_query(sql).into_boxed(), bind)?;
        query.get_result::<BinaryRow>(self).map(|row| row.0).map_err(classify)
    }
}

impl<C: LoadConnection + Connection<Backend = Pg>> Transactional<Diesel> for C {
    type Transaction<'a> = C;
    type Error = DieselError;
    type TransactionDriver = Diesel;

    fn transact<T, E>(&mut self, body: impl FnOnce(&mut C) -> Result<T, E>) -> Result<T, E>
    where
        E: From<Error> + From<DieselError>,
    {
        // Inside a transaction Diesel would only set a savepoint, and the task would count as acked before the commit.
        if C::TransactionManager::transaction_manager_status_mut(self).transaction_depth()?.is_some() {
            return Err(
                Error::invalid("the connection is already in a transaction; use a call that ends in `_in`").into()
            );
        }
        self.transaction(body)
    }
}

type Query = BoxedSqlQuery<'static, Pg, SqlQuery>;

fn bind(query: Query, (value, sql_type): &Param<'_>) -> Result<Query> {
    let mut bytes = BytesMut::new();
    let value = match value.to_sql_checked(sql_type, &mut bytes) {
        Ok(IsNull::No) => BinaryValue(Some(bytes)),
        Ok(IsNull::Yes) => BinaryValue(None),
        Err(error) => return Err(Error::caused_by(ErrorKind::InvalidInput, error)),
    };
    Ok(match *sql_type {
        Type::BOOL => query.bind::<Bool, _>(value),
        Type::INT4 => query.bind::<Integer, _>(value),
        Type::INT8 => query.bind::<BigInt, _>(value),
        Type::FLOAT8 => query.bind::<Double, _>(value),
        Type::TEXT => query.bind::<Text, _>(value),
        Type::BYTEA => query.bind::<Binary, _>(value),
        Type::TEXT_ARRAY => query.bind::<Array<Text>, _>(value),
        Type::BYTEA_ARRAY => query.bind::<Array<Binary>, _>(value),
        _ => return Err(Error::invalid(format!("a value of type {sql_type} cannot be sent through Diesel"))),
    })
}

#[derive(Debug)]
struct BinaryValue(Option<BytesMut>);

impl<SqlType> ToSql<SqlType, Pg> for BinaryValue {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        let Some(bytes) = &self.0 else { return Ok(serialize::IsNull::Yes) };
        out.write_all(bytes)?;
        Ok(serialize::IsNull::No)
    }
}

struct BinaryRow(Reply);

impl QueryableByName<Pg> for BinaryRow {
    fn build<'a>(row: &impl NamedRow<'a, Pg>) -> deserialize::Result<Self> {
        let value_at = |index: usize| {
            let field = Row::get(row, index)?;
            let value = field.value()?;
            Some((Type::from_oid(value.get_oid().get()).unwrap_or(Type::UNKNOWN), value.as_bytes().to_vec()))
        };
        Ok(Self(Reply::from_binary((0..row.field_count()).map(value_at).collect())))
    }
}

/// Gives an error the kind that it would have had with the `postgres` crate.
fn classify(error: DieselError) -> Error {
    let DieselError::DatabaseError(kind, information) = &error else {
        return Error::caused_by(ErrorKind::Database, error);
    };
    let is_closed = matches!(kind, DatabaseErrorKind::ClosedConnection | DatabaseErrorKind::UnableToSendCommand);
    match information.sqlstate() {
        Some(code) => Error::from_server(code.as_str(), information.message(), is_closed).with_source(error),
        None => Error::caused_by(ErrorKind::Unavailable, error).in_doubt(),
    }
}

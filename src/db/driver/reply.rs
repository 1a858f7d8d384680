//! The row that a statement returned, whichever driver ran it.

use postgres::Row;
use postgres::types::FromSql;

use crate::db::column;
use crate::error::Result;

#[derive(Debug)]
pub struct Reply(Columns);

#[derive(Debug)]
enum Columns {
    Row(Row),
    /// Each value in PostgreSQL's binary format, with its type. `None` is NULL.
    #[cfg(feature = "diesel")]
    Binary(Vec<Option<(postgres::types::Type, Vec<u8>)>>),
}

impl Reply {
    #[cfg(feature = "diesel")]
    pub(super) fn from_binary(values: Vec<Option<(postgres::types::Type, Vec<u8>)>>) -> Self {
        Self(Columns::Binary(values))
    }

    /// The value of the column at `index`.
    pub(crate) fn get<'a, T: FromSql<'a>>(&'a self, index: usize) -> Result<T> {
        match &self.0 {
            Columns::Row(row) => column(row, index),
            #[cfg(feature = "diesel")]
            Columns::Binary(values) => match values.get(index) {
                Some(Some((sql_type, bytes))) if T::accepts(sql_type) => T::from_sql(sql_type, bytes),
                Some(None) => T::from_sql_null(&postgres::types::Type::UNKNOWN),
                _ => Err(format!("column {index} is missing or has another type").into()),
            }
            .map_err(|error| crate::error::Error::caused_by(crate::error::ErrorKind::Database, error)),
        }
    }
}

impl From<Row> for Reply {
    fn from(row: Row) -> Self {
        Self(Columns::Row(row))
    }
}

//! Where a claimed row lies in its table.

use postgres::types::private::BytesMut;
use postgres::types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked};

use crate::error::BoxError;

/// A row's `ctid` as of its claim, which spares the ack an index lookup. It is only a hint: a renewal or
/// `VACUUM FULL` moves the row, so the server checks the id and the token of what it finds there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place([u8; 6]);

impl FromSql<'_> for Place {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(raw.try_into()?))
    }

    accepts!(TID);
}

impl ToSql for Place {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    accepts!(TID);
    to_sql_checked!();
}

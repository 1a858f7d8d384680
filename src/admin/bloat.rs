//! Finding out that vacuum cannot keep the tables small.

use crate::broker::Broker;
use crate::db::{Retry, column};
use crate::error::Result;

impl Broker {
    /// A sentence for an operator, if dead rows are piling up because of an old snapshot or a stopped vacuum.
    ///
    /// It names the table, and the backend, replication slot, prepared transaction or setting that is the cause.
    ///
    /// A role without `pg_read_all_stats` cannot see when another role's transaction began, and so names it later.
    pub fn bloat_warning(&self) -> Result<Option<String>> {
        let warning = self.store().call(self.store().default_deadline(), Retry::Harmless, |schema, connection| {
            column(&schema.query_one(connection, "SELECT pgwake.bloat_warning()", &[])?, 0)
        });
        warning.map_err(|error| error.context("checking for bloat"))
    }
}

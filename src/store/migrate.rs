//! Installs and upgrades the schema.

use std::time::Instant;

use super::{Schema, Store};
use crate::db::{Deadline, Retry, column};
use crate::error::Result;
use crate::info::Health;

/// What takes the tables from each format to the next. A released entry never changes, and a
/// release that changes only functions adds an empty one.
const FORMATS: &[&str] = &[include_str!("sql/format_1.sql")];

pub(super) const FORMAT: i32 = FORMATS.len() as i32;

/// Replaced whole by every migration, each after those that it binds to.
const FUNCTIONS: &[&str] = &[
    include_str!("sql/views.sql"),
    include_str!("sql/notify.sql"),
    include_str!("sql/enqueue.sql"),
    include_str!("sql/keys.sql"),
    include_str!("sql/settle.sql"),
    include_str!("sql/pick.sql"),
    include_str!("sql/claim.sql"),
    include_str!("sql/stats.sql"),
    include_str!("sql/inspect.sql"),
    include_str!("sql/control.sql"),
    include_str!("sql/settings.sql"),
];

pub(crate) fn migration_sql(schema: &Schema) -> String {
    let formats = FORMATS.iter().zip(1..).map(|(sql, format)| format!("IF _version < {format} THEN\n{sql}END IF;\n"));
    // `$` is escaped too, or a name could end the block that it stands in.
    let literal = schema.name.replace('\\', r"\\").replace('\'', "''").replace('$', r"\x24");
    include_str!("sql/migrate.sql")
        .replace("{formats}", &formats.collect::<String>())
        .replace("{functions}", &FUNCTIONS.join("\n"))
        .replace("{version}", &FORMAT.to_string())
        .replace("{schema}", &format!("E'{literal}'"))
}

impl Store {
    pub fn migrate(&self) -> Result<()> {
        self.call(self.default_deadline(), Retry::Idempotent, |schema, connection| {
            if schema.version(connection)? < FORMAT {
                let sql = format!("SET LOCAL statement_timeout = 0; {}", migration_sql(schema));
                connection.transaction(|client| client.batch_execute(&sql))?;
            }
            Ok(())
        })
    }

    pub fn check_schema(&self, limit: Deadline<'_>) -> Result<()> {
        self.call(limit, Retry::Harmless, Schema::check)
    }

    /// Opens a connection, unless one is open.
    pub fn reach(&self, limit: Deadline<'_>) -> Result<()> {
        self.call(limit, Retry::Harmless, |_, _| Ok(()))
    }

    pub fn health(&self) -> Result<Health> {
        self.call(self.default_deadline(), Retry::Harmless, |schema, connection| {
            let start = Instant::now();
            let row = connection.query_one("SELECT pg_catalog.current_setting('server_version')", &[])?;
            let round_trip = start.elapsed();
            let schema = match schema.check(connection) {
                Err(error) if error.is_transient() => return Err(error),
                verdict => verdict,
            };
            Ok(Health { server_version: column(&row, 0)?, encrypted: connection.encrypted, round_trip, schema })
        })
    }
}

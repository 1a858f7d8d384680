//! Upgrades large tables from format 1 without stopping the queues for the time that their new indexes take.
//!
//! The indexes are built concurrently before the migration, which then finds them in place. Release 0.1.0 works
//! at every step, and an upgrade that is interrupted can be started again.

use std::time::{Duration, Instant};

use postgres::types::Type;

use crate::db::{Connection, column, quote_identifier};
use crate::error::{Error, ErrorKind, Result};
use crate::store::{FORMAT, Schema};

/// How long a migration may run once it has its locks. It builds indexes, and sending it again would not help.
pub(super) const BUILD_TIME: Duration = Duration::from_secs(3600);

/// The statements of an upgrade.
pub(super) struct Scripts {
    pub whole: String,
    /// Only adds what the new indexes need, and leaves the format as it is.
    pub indexed_columns: String,
}

pub(super) const INDEXES: &str = include_str!("../store/sql/format_2/indexes.sql");

/// Below this size, the migration itself builds the indexes in a fraction of a second.
const LARGE_BYTES: i64 = 16 << 20;

/// How long the old index outlives the migration. A claim that began before the migration needs that index.
const OLD_CLAIMS_END_WITHIN: Duration = Duration::from_secs(1);

const LOCK_PAUSE: Duration = Duration::from_millis(100);

impl Schema {
    pub(super) fn upgrade(&self, connection: &mut Connection, scripts: &Scripts, lock_wait: Duration) -> Result<()> {
        if self.version(connection)? > 1 || !self.is_large(connection)? {
            return run(connection, &scripts.whole);
        }
        if !connection.has_own_session()? {
            log::warn!("behind a pooler, an upgrade stops the queues while it builds indexes");
            return run(connection, &scripts.whole);
        }
        // Closing the connection ends the session's settings and its lock.
        connection.close_after_use();
        self.await_turn(connection)?;
        if self.version(connection)? >= FORMAT {
            return Ok(());
        }
        run(connection, &scripts.indexed_columns)?;
        if let Err(error) = self.build_indexes(connection, lock_wait) {
            log::warn!("the upgrade stops the queues while it builds indexes, because of this: {error}");
        }
        run(connection, &format!("SET LOCAL pgwake.keep_old_index = on; {}", scripts.whole))?;
        std::thread::sleep(OLD_CLAIMS_END_WITHIN);
        let drop_old = self.qualify("DROP INDEX CONCURRENTLY pgwake.work_due_v1");
        if let Err(error) = connection.client.batch_execute(&drop_old).map_err(Error::from_driver) {
            log::warn!("the upgrade is complete, but left an index that slows enqueues; run `{drop_old}`: {error}");
        }
        Ok(())
    }

    fn is_large(&self, connection: &mut Connection) -> Result<bool> {
        let sql = "SELECT pg_catalog.sum(pg_catalog.pg_relation_size(pg_catalog.format('%I.%I', $1, name))) >= $2 \
                   FROM pg_catalog.unnest('{work, message, finished}'::text[]) name";
        column(&connection.query_one(sql, &[(&&*self.name, Type::TEXT), (&LARGE_BYTES, Type::INT8)])?, 0)
    }

    /// Takes the migration's lock. It polls, because a concurrent build waits for every statement that is running,
    /// and so would deadlock with one that waits for the lock.
    fn await_turn(&self, connection: &mut Connection) -> Result<()> {
        // The lock belongs to the session, so the server must end that if this process vanishes.
        connection.query("SET idle_session_timeout = '30s'", &[])?;
        let sql = "SELECT pg_catalog.pg_try_advisory_lock(pg_catalog.hashtextextended('pgwake migration ' || $1, 0))";
        let began = Instant::now();
        while !column::<bool>(&connection.query_one(sql, &[(&&*self.name, Type::TEXT)])?, 0)? {
            if began.elapsed() >= BUILD_TIME {
                return Err(Error::new(ErrorKind::Timeout, "another process has not finished its upgrade"));
            }
            std::thread::sleep(LOCK_PAUSE);
        }
        Ok(())
    }

    fn build_indexes(&self, connection: &mut Connection, lock_wait: Duration) -> Result<()> {
        let settings = "SELECT pg_catalog.set_config(name, CASE name WHEN 'search_path' THEN $1 \
                        WHEN 'lock_timeout' THEN $2 ELSE '0' END, false) FROM pg_catalog.pg_settings \
                        WHERE name IN ('search_path', 'lock_timeout', 'statement_timeout', 'transaction_timeout')";
        let millis = i32::try_from(lock_wait.as_millis()).unwrap_or(i32::MAX).to_string();
        connection.query(settings, &[(&quote_identifier(&self.name), Type::TEXT), (&millis, Type::TEXT)])?;
        let sql = String::from_iter(INDEXES.split_inclusive('\n').filter(|line| !line.starts_with("--")));
        for statement in sql.split_inclusive(';') {
            let statement = statement.replace("CREATE INDEX", "CREATE INDEX CONCURRENTLY");
            connection.client.batch_execute(&statement).map_err(Error::from_driver)?;
        }
        Ok(())
    }
}

/// Runs a migration's script as one transaction.
pub(crate) fn run(connection: &mut Connection, script: &str) -> Result<()> {
    connection.transaction(|client| client.batch_execute(&format!("SET LOCAL statement_timeout = 0; {script}")))
}

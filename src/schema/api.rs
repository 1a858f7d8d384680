//! The calls that install the schema and check it.

use super::health::Health;
use crate::broker::Broker;
use crate::error::Result;

impl Broker {
    /// Installs or upgrades the schema. Any number of processes may call it at once, and on a current
    /// schema it only reads the version.
    ///
    /// An upgrade needs the tables to itself. While another transaction uses them, it tries again and again
    /// without holding up the queues, for as long as the broker's [timeout](crate::BrokerBuilder::timeout).
    /// The new indexes of large tables are built beforehand, while the queues run. That may take up to an hour.
    ///
    /// # Errors
    ///
    /// [`Database`](crate::ErrorKind::Database) with SQLSTATE 55006, naming the backend whose transaction
    /// outlasted the timeout. The schema then still has its old format.
    pub fn migrate(&self) -> Result<()> {
        self.store().migrate().map_err(|error| error.context(format_args!("migrating {:?}", self.store().schema.name)))
    }

    /// The SQL that [`migrate`](Self::migrate) runs, for your own migration tool. It is one statement,
    /// so an upgrade by it stops the queues while it builds indexes.
    pub fn migration_sql(&self) -> String {
        self.store().migration_sql()
    }

    /// Asks the server for its version, and checks the schema.
    pub fn health(&self) -> Result<Health> {
        self.store().health()
    }
}

//! The calls that install the schema and check it.

use std::time::Duration;

use super::health::Health;
use crate::broker::Broker;
use crate::error::Result;

impl Broker {
    /// Installs the schema, or upgrades one that no process of an older release is using. Any number of processes may
    /// call it at once, and on a current schema it only reads the version.
    ///
    /// An upgrade copies the tables in one transaction, and needs them to itself. It waits for other transactions for
    /// the broker's [timeout](crate::BrokerBuilder::timeout), without holding up the queues.
    ///
    /// # Errors
    ///
    /// [`Database`](crate::ErrorKind::Database), with SQLSTATE 55000 if old processes are at work, and 55006 if a
    /// transaction outlasted the timeout. The error names them, and the schema is unchanged.
    pub fn migrate(&self) -> Result<()> {
        self.migrating(None)
    }

    /// Like [`migrate`](Self::migrate), but upgrades under the processes of an older release, which fail from then on.
    ///
    /// It stops their claims, and waits up to `wait` for the tasks that they are running. A task that is still running
    /// then is named in a warning, keeps its attempt, and runs again when its lease ends. If the upgrade is interrupted,
    /// nothing has changed.
    pub fn migrate_and_stop_old(&self, wait: Duration) -> Result<()> {
        self.migrating(Some(wait))
    }

    fn migrating(&self, for_tasks: Option<Duration>) -> Result<()> {
        let store = self.store();
        store.migrate(for_tasks).map_err(|error| error.context(format_args!("migrating {:?}", store.schema.name)))
    }

    /// The SQL that [`migrate`](Self::migrate) runs, for your own migration tool. It is one statement.
    pub fn migration_sql(&self) -> String {
        self.store().migration_sql()
    }

    /// Asks the server for its version, and checks the schema.
    pub fn health(&self) -> Result<Health> {
        self.store().health()
    }
}

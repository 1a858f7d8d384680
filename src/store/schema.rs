//! One schema: its name in statements and notifications, and whether this library can use it.

use std::sync::Arc;

use postgres::Row;

use crate::bounds::{MAX_IDENTIFIER_BYTES, check_name};
use crate::db::{Connection, Executor, Param, Reply, column, quote_identifier};
use crate::error::{Error, ErrorKind, Result};
use crate::task::{GroupId, TaskId};
use crate::wake::Topic;

/// The stored format that this library reads and writes.
pub(crate) const FORMAT: i32 = 3;

#[derive(Clone)]
pub(crate) struct Schema {
    pub name: Arc<str>,
    prefix: Arc<str>,
}

impl Schema {
    pub fn new(name: &str) -> Result<Self> {
        check_name("schema", name, MAX_IDENTIFIER_BYTES)?;
        if name.starts_with("pg_") || name == "$user" {
            return Err(Error::invalid(format!("schema must not be {name:?}, which PostgreSQL reserves")));
        }
        Ok(Self { name: name.into(), prefix: format!("{}.", quote_identifier(name)).into() })
    }

    pub fn work_topic(&self, queue: &str, keyed: bool) -> Topic {
        self.topic(format!("{}:{queue}", if keyed { "keyed" } else { "plain" }))
    }

    pub fn outcome_topic(&self, id: TaskId) -> Topic {
        self.topic(format!("outcome:{id}"))
    }

    /// The topic that is notified when the group finishes.
    pub fn group_topic(&self, id: GroupId) -> Topic {
        self.topic(format!("group:{id}"))
    }

    /// The topic that is notified when any running task is cancelled.
    pub fn revoked_topic(&self) -> Topic {
        self.topic("revoked".into())
    }

    /// Says that upkeep has something new to do.
    pub fn maintenance_topic(&self) -> Topic {
        self.topic("maintenance".into())
    }

    fn topic(&self, payload: String) -> Topic {
        Topic { channel: self.name.to_string(), payload: Some(payload) }
    }

    /// Runs a statement, in which `pgwake.` stands for this schema.
    pub(crate) fn query(&self, connection: &mut Connection, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        self.check_once(connection)?;
        connection.query(&self.qualify(sql), params).map_err(|error| self.diagnose(connection, error))
    }

    pub(crate) fn query_one(&self, connection: &mut Connection, sql: &str, params: &[Param<'_>]) -> Result<Row> {
        self.check_once(connection)?;
        self.query_public(connection, sql, params)
    }

    /// Runs a statement that uses only the public SQL interface, which every later format keeps.
    pub(crate) fn query_public(&self, connection: &mut Connection, sql: &str, params: &[Param<'_>]) -> Result<Row> {
        connection.query_one(&self.qualify(sql), params).map_err(|error| self.diagnose(connection, error))
    }

    /// Runs a statement that yields one row on the caller's own connection.
    pub(crate) fn query_in<D>(&self, client: &mut impl Executor<D>, sql: &str, params: &[Param<'_>]) -> Result<Reply> {
        // The caller's transaction is aborted by now, so the schema cannot be asked which of the two is too old.
        let advice = "the schema is missing or has another format; run `pgwake migrate`, or upgrade this program";
        client.query_row(&self.qualify(sql), params).map_err(|error| match error {
            // Outside a transaction, a lost reply may follow the statement's commit.
            error if error.is_in_doubt() => error.outcome_unknown(),
            error if is_missing(&error) => error.explained(ErrorKind::Schema, advice),
            error => error,
        })
    }

    /// Reads the stored format, or 0 if the schema is not installed. A newer format than this library's is an error.
    pub(crate) fn version(&self, connection: &mut Connection) -> Result<i32> {
        let version = match connection.query_one(&self.qualify("SELECT version FROM pgwake.schema_version()"), &[]) {
            Err(error) if is_missing(&error) => 0,
            row => column(&row?, 0)?,
        };
        if version > FORMAT {
            let name = &self.name;
            let problem = format!("schema {name:?} has format {version}, which is newer than this program's {FORMAT}");
            return Err(Error::new(ErrorKind::Schema, format!("{problem}; upgrade pgwake")));
        }
        Ok(version)
    }

    pub(crate) fn check(&self, connection: &mut Connection) -> Result<()> {
        let problem = match self.version(connection)? {
            FORMAT => return Ok(()),
            0 => format!("schema {:?} is not installed", self.name),
            old => format!("schema {:?} has the older format {old}", self.name),
        };
        Err(Error::new(ErrorKind::Schema, format!("{problem}; call Broker::migrate, or run `pgwake migrate`")))
    }

    fn check_once(&self, connection: &mut Connection) -> Result<()> {
        if !connection.schema_checked {
            self.check(connection).map_err(Error::before_sending)?;
            connection.schema_checked = true;
        }
        Ok(())
    }

    pub(crate) fn qualify(&self, sql: &str) -> String {
        sql.replace("pgwake.", &self.prefix)
    }

    /// A missing function usually means that the schema has changed since this connection checked it. The version is read
    /// again, because the advice for a newer schema is the opposite of that for an older one.
    fn diagnose(&self, connection: &mut Connection, error: Error) -> Error {
        if !is_missing(&error) {
            return error;
        }
        connection.schema_checked = false;
        let is_damaged = || error.explained(ErrorKind::Schema, "the schema has been changed by hand");
        self.check(connection).map_or_else(Error::before_sending, |()| is_damaged())
    }
}

/// Whether the error says that the schema or one of its functions does not exist.
fn is_missing(error: &Error) -> bool {
    matches!(error.sqlstate(), Some("3F000" | "42883"))
}

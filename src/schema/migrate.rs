//! Installs and upgrades the schema.

use std::time::{Duration, Instant};

use postgres::SimpleQueryMessage;

use super::health::Health;
use super::script::{Patience, script};
use crate::db::{Deadline, Retry, column};
use crate::error::{Error, Result};
use crate::store::{FORMAT, Schema, Store};

/// How long an upgrade may run once it has its locks. It copies every table, and sending it again would not help.
const COPY_TIME: Duration = Duration::from_secs(3600);

/// Has the server end the migration if its client is killed, or the queues would stay locked for as long as the upgrade
/// would have waited. Servers on some systems cannot do that, and refuse the setting.
const WATCH_CLIENT: &str = "DO 'BEGIN SET LOCAL client_connection_check_interval = 500; \
                            EXCEPTION WHEN invalid_parameter_value THEN NULL; END'";

/// Follows the script in its transaction, and gives the ids of the running tasks that an upgrade has cut off.
const READ_CUT_OFF: &str = "SELECT pg_catalog.current_setting('pgwake.cut_off', true)";

impl Store {
    pub fn migration_sql(&self) -> String {
        script(&self.schema, Patience { for_locks: self.timeout, for_tasks: None })
    }

    /// Installs or upgrades the schema. `for_tasks` is as in [`Patience`].
    pub fn migrate(&self, for_tasks: Option<Duration>) -> Result<()> {
        let deadline = self.default_deadline();
        deadline.retry(Retry::Idempotent, |_, _| match self.call(deadline, Retry::Harmless, Schema::version)? {
            FORMAT => Ok(()),
            0 => self.run_script(deadline, Retry::Idempotent, self.migration_sql()),
            _ => self.upgrade(deadline.deadline, for_tasks),
        })
    }

    /// The first try gives up quickly, so that whoever waits for the upgrade is told what it waits for.
    fn upgrade(&self, give_up_at: Instant, for_tasks: Option<Duration>) -> Result<()> {
        let is_in_use = |error: &Error| error.sqlstate() == Some("55006");
        let attempt = |for_locks: Duration| {
            let grace = COPY_TIME.saturating_add(for_locks).saturating_add(for_tasks.unwrap_or_default());
            let deadline = Deadline { grace, ..self.deadline_at(Instant::now()) };
            self.run_script(deadline, Retry::Never, script(&self.schema, Patience { for_locks, for_tasks }))
        };
        let result = attempt(Duration::ZERO).or_else(|error| {
            if !is_in_use(&error) {
                return Err(error);
            }
            log::warn!(target: "pgwake::migrate", "the upgrade is waiting: {error}");
            attempt(give_up_at.saturating_duration_since(Instant::now()))
        });
        result.map_err(|error| match (is_in_use(&error), error.kind()) {
            (true, kind) => error.explained(kind, "the upgrade gave up, so try again once that transaction has ended"),
            _ => error,
        })
    }

    fn run_script(&self, deadline: Deadline<'_>, retry: Retry, script: String) -> Result<()> {
        let sql = format!("SET LOCAL statement_timeout = 0; {WATCH_CLIENT}; {script} {READ_CUT_OFF}");
        let replies = self
            .call(deadline, retry, move |_, connection| connection.transaction(|client| client.simple_query(&sql)))?;
        for reply in replies {
            if let SimpleQueryMessage::Row(row) = reply
                && let Ok(Some(ids)) = row.try_get(0)
            {
                warn_of_cut_off(&Vec::from_iter(ids.split_whitespace()));
            }
        }
        Ok(())
    }

    pub fn health(&self) -> Result<Health> {
        self.call(self.default_deadline(), Retry::Harmless, |schema, connection| {
            let start = Instant::now();
            let row = connection.query_one("SELECT pg_catalog.current_setting('server_version')", &[])?;
            let round_trip = start.elapsed();
            let schema_name = schema.name.clone();
            let schema = match schema.check(connection) {
                Err(error) if error.is_transient() => return Err(error),
                result => result,
            };
            // Each function carries the schema's name in its `search_path`, which ALTER SCHEMA does not update.
            let sql = "SELECT path FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace, \
                       pg_catalog.unnest(p.proconfig) setting, substring(setting FROM '^search_path=(.*), pg_temp$') path \
                       WHERE n.nspname = $1 AND p.proname = 'cancel' AND path <> pg_catalog.quote_ident($1)";
            let renamed = connection.query(sql, &[(&&*schema_name, postgres::types::Type::TEXT)])?;
            Ok(Health {
                renamed_from: renamed.first().map(|row| column(row, 0)).transpose()?,
                server_version: column(&row, 0)?,
                encrypted: connection.encrypted,
                local: connection.is_local,
                round_trip,
                schema,
            })
        })
    }
}

fn warn_of_cut_off(ids: &[&str]) {
    const SHOWN: usize = 20;
    if !ids.is_empty() {
        let shown = ids.get(..SHOWN).unwrap_or(ids).join(", ");
        let more = ids.get(SHOWN..).filter(|rest| !rest.is_empty()).map(|rest| format!(" and {} more", rest.len()));
        log::warn!(
            target: "pgwake::migrate",
            "the upgrade cut off these running tasks, which will run again when their leases end: {shown}{}",
            more.unwrap_or_default()
        );
    }
}

//! Installs and upgrades the schema.

use std::time::{Duration, Instant};

use super::upgrade::run;
use super::{Schema, Store};
use crate::db::{Deadline, Retry, column};
use crate::error::Result;
use crate::info::Health;
use crate::time::to_seconds;

/// The files that take the tables from each format to the next. A released entry never changes, and a
/// release that changes only functions adds an empty one.
const FORMATS: &[&[&str]] = &[&[include_str!("sql/format_1.sql")], FORMAT_2];

#[rustfmt::skip]
const FORMAT_2: &[&str] = &[
    INDEXED_COLUMNS,
    INDEXES,
    include_str!("sql/format_2/tasks.sql"),
    include_str!("sql/format_2/types.sql"),
    include_str!("sql/format_2/schedules.sql"),
    include_str!("sql/format_2/facts.sql"),
    include_str!("sql/format_2/limits.sql"),
    include_str!("sql/format_2/groups.sql"),
];

const INDEXED_COLUMNS: &str = include_str!("sql/format_2/indexed_columns.sql");
pub(super) const INDEXES: &str = include_str!("sql/format_2/indexes.sql");

pub(super) const FORMAT: i32 = FORMATS.len() as i32;

/// Every migration replaces all the functions and views. A view, or a function in plain SQL, must come after
/// whatever it calls.
const FUNCTIONS: &[&str] = &[
    include_str!("sql/basics.sql"),
    include_str!("sql/views.sql"),
    include_str!("sql/notify.sql"),
    include_str!("sql/scan.sql"),
    include_str!("sql/dedup.sql"),
    include_str!("sql/enqueue.sql"),
    include_str!("sql/enqueue_public.sql"),
    include_str!("sql/replace.sql"),
    include_str!("sql/keys.sql"),
    include_str!("sql/history.sql"),
    include_str!("sql/group_counts.sql"),
    include_str!("sql/group_followers.sql"),
    include_str!("sql/groups.sql"),
    include_str!("sql/finish.sql"),
    include_str!("sql/settle.sql"),
    include_str!("sql/settle_part.sql"),
    include_str!("sql/renew.sql"),
    include_str!("sql/progress.sql"),
    include_str!("sql/claim_rules.sql"),
    include_str!("sql/claim_tasks.sql"),
    include_str!("sql/claim_keys.sql"),
    include_str!("sql/limits.sql"),
    include_str!("sql/tenants.sql"),
    include_str!("sql/claim.sql"),
    include_str!("sql/claim_short.sql"),
    include_str!("sql/counts.sql"),
    include_str!("sql/limit_control.sql"),
    include_str!("sql/stats.sql"),
    include_str!("sql/metrics.sql"),
    include_str!("sql/workers.sql"),
    include_str!("sql/search.sql"),
    include_str!("sql/inspect.sql"),
    include_str!("sql/control.sql"),
    include_str!("sql/reschedule.sql"),
    include_str!("sql/expiry.sql"),
    include_str!("sql/schedule_rules.sql"),
    include_str!("sql/schedules.sql"),
    include_str!("sql/maintenance.sql"),
    include_str!("sql/clients_v1.sql"),
    include_str!("sql/version.sql"),
];

/// Stands for `{index_plans}` in a function's header. It keeps plans on the indexes, and since such plans
/// seem costly to the planner, it turns compilation off.
const INDEX_PLANS: &str = "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off \
    SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off";

/// Stands for `{insert_plans}`: the part of those settings that an enqueue needs. Each one costs it time.
const INSERT_PLANS: &str = "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off";

/// How long a migration may run once it has its locks. It builds indexes, and sending it again would not help.
pub(super) const BUILD_TIME: Duration = Duration::from_secs(3600);

/// The statements of an upgrade.
pub(super) struct Scripts {
    pub whole: String,
    /// Only adds what the new indexes need, and leaves the format as it is.
    pub indexed_columns: String,
}

impl Store {
    pub fn migration_sql(&self) -> String {
        let format =
            |(files, format): (&&[&str], i32)| format!("IF _version < {format} THEN\n{}END IF;\n", files.join("\n"));
        self.script(&(String::from_iter(FORMATS.iter().zip(1..).map(format)) + &FUNCTIONS.join("\n")))
    }

    /// One statement that makes `changes` under the tables' locks, unless the schema is current.
    fn script(&self, changes: &str) -> String {
        // `$` is escaped too, or a name could end the block that it stands in.
        let literal = self.schema.name.replace('\\', r"\\").replace('\'', "''").replace('$', r"\x24");
        include_str!("sql/migrate.sql")
            .replace("{lock_tables}", include_str!("sql/lock_tables.sql"))
            .replace("{changes}", changes)
            .replace("{grants}", include_str!("sql/grants.sql"))
            .replace("{index_plans}", INDEX_PLANS)
            .replace("{insert_plans}", INSERT_PLANS)
            .replace("{lock_wait}", &to_seconds(self.timeout).to_string())
            .replace("{version}", &FORMAT.to_string())
            .replace("{schema}", &format!("E'{literal}'"))
    }

    pub fn migrate(&self) -> Result<()> {
        let deadline = self.default_deadline();
        deadline.retry(Retry::Idempotent, |_, _| match self.call(deadline, Retry::Harmless, Schema::version)? {
            FORMAT.. => Ok(()),
            0 => {
                let script = self.migration_sql();
                self.call(deadline, Retry::Idempotent, move |_, connection| run(connection, &script))
            }
            _ => {
                // Only an upgrade waits for other transactions and has rows to index.
                let deadline = Deadline { grace: BUILD_TIME, ..self.deadline_at(Instant::now()) };
                let scripts = Scripts { whole: self.migration_sql(), indexed_columns: self.script(INDEXED_COLUMNS) };
                let lock_wait = self.timeout;
                self.call(deadline, Retry::Never, move |schema, connection| {
                    schema.upgrade(connection, &scripts, lock_wait)
                })
            }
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
                result => result,
            };
            Ok(Health {
                server_version: column(&row, 0)?,
                encrypted: connection.encrypted,
                local: connection.is_local,
                round_trip,
                schema,
            })
        })
    }
}

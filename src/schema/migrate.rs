//! Installs and upgrades the schema.

use std::time::Instant;

use super::health::Health;
use super::upgrade::{BUILD_TIME, INDEXES, Scripts, run};
use crate::db::{Deadline, Retry, column};
use crate::error::Result;
use crate::store::{FORMAT, Schema, Store};
use crate::time::to_seconds;

/// The files that take the tables from each format to the next. A released entry never changes, and a
/// release that changes only functions adds an empty one.
const FORMATS: &[&[&str]] =
    &[&[include_str!("../store/sql/format_1.sql")], FORMAT_2, &[include_str!("../runs/tables.sql")]];

#[rustfmt::skip]
const FORMAT_2: &[&str] = &[
    INDEXED_COLUMNS,
    INDEXES,
    include_str!("../store/sql/format_2/tasks.sql"),
    include_str!("../store/sql/format_2/types.sql"),
    include_str!("../store/sql/format_2/schedules.sql"),
    include_str!("../store/sql/format_2/facts.sql"),
    include_str!("../store/sql/format_2/limits.sql"),
    include_str!("../store/sql/format_2/groups.sql"),
];

const INDEXED_COLUMNS: &str = include_str!("../store/sql/format_2/indexed_columns.sql");

const _: () = assert!(FORMATS.len() == FORMAT as usize);

/// Every migration replaces all the functions and views. A view, or a function in plain SQL, must come after
/// whatever it calls.
const FUNCTIONS: &[&str] = &[
    include_str!("../store/sql/basics.sql"),
    include_str!("../store/sql/views.sql"),
    include_str!("../store/sql/notify.sql"),
    include_str!("../store/sql/scan.sql"),
    include_str!("../store/sql/dedup.sql"),
    include_str!("../store/sql/enqueue.sql"),
    include_str!("../store/sql/enqueue_public.sql"),
    include_str!("../store/sql/replace.sql"),
    include_str!("../store/sql/keys.sql"),
    include_str!("../store/sql/history.sql"),
    include_str!("../store/sql/group_counts.sql"),
    include_str!("../store/sql/group_followers.sql"),
    include_str!("../store/sql/groups.sql"),
    include_str!("../store/sql/finish.sql"),
    include_str!("../store/sql/settle.sql"),
    include_str!("../store/sql/settle_part.sql"),
    include_str!("../store/sql/renew.sql"),
    include_str!("../store/sql/progress.sql"),
    include_str!("../store/sql/claim_rules.sql"),
    include_str!("../store/sql/claim_tasks.sql"),
    include_str!("../store/sql/claim_keys.sql"),
    include_str!("../store/sql/limits.sql"),
    include_str!("../store/sql/tenants.sql"),
    include_str!("../store/sql/claim.sql"),
    include_str!("../store/sql/claim_short.sql"),
    include_str!("../store/sql/counts.sql"),
    include_str!("../store/sql/limit_control.sql"),
    include_str!("../store/sql/stats.sql"),
    include_str!("../store/sql/metrics.sql"),
    include_str!("../store/sql/workers.sql"),
    include_str!("../store/sql/search.sql"),
    include_str!("../store/sql/inspect.sql"),
    include_str!("../store/sql/control.sql"),
    include_str!("../store/sql/reschedule.sql"),
    include_str!("../store/sql/expiry.sql"),
    include_str!("../store/sql/schedule_rules.sql"),
    include_str!("../store/sql/schedules.sql"),
    include_str!("../store/sql/maintenance.sql"),
    include_str!("../holder/takeover.sql"),
    include_str!("../runs/runs.sql"),
    include_str!("../store/sql/clients_v1.sql"),
    include_str!("../store/sql/version.sql"),
];

/// Stands for `{index_plans}` in a function's header. It keeps plans on the indexes, and since such plans
/// seem costly to the planner, it turns compilation off.
const INDEX_PLANS: &str = "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off \
    SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off";

/// Stands for `{insert_plans}`: the part of those settings that an enqueue needs. Each one costs it time.
const INSERT_PLANS: &str = "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off";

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
        include_str!("../store/sql/migrate.sql")
            .replace("{lock_tables}", include_str!("../store/sql/lock_tables.sql"))
            .replace("{changes}", changes)
            .replace("{grants}", include_str!("../store/sql/grants.sql"))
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

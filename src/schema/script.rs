//! Puts the SQL files together into the one statement that installs or upgrades the schema.

use std::time::Duration;

use crate::store::{FORMAT, Schema};
use crate::time::to_seconds;

/// The current schema. A type, a view or a function in plain SQL must come after whatever it uses.
const DEFINITIONS: &[&str] = &[
    include_str!("tables.sql"),
    include_str!("basics.sql"),
    include_str!("../task/record.sql"),
    include_str!("../wake/notify.sql"),
    include_str!("../enqueue/options.sql"),
    include_str!("../enqueue/dedup.sql"),
    include_str!("../enqueue/replace.sql"),
    include_str!("../enqueue/enqueue.sql"),
    include_str!("../lease/keys.sql"),
    include_str!("../lease/locks.sql"),
    include_str!("../lease/renew.sql"),
    include_str!("../settle/requeue.sql"),
    include_str!("../settle/end.sql"),
    include_str!("../settle/settle.sql"),
    include_str!("../claim/state.sql"),
    include_str!("../limits/allowance.sql"),
    include_str!("../limits/slots.sql"),
    include_str!("../limits/settings.sql"),
    include_str!("../claim/in_order.sql"),
    include_str!("../claim/turns.sql"),
    include_str!("../claim/by_turn.sql"),
    include_str!("../claim/batches.sql"),
    include_str!("../claim/admit.sql"),
    include_str!("../claim/poll.sql"),
    include_str!("../group/counts.sql"),
    include_str!("../group/groups.sql"),
    include_str!("../group/followers.sql"),
    include_str!("../steps/tables.sql"),
    include_str!("../steps/steps.sql"),
    include_str!("../steps/waits.sql"),
    include_str!("../steps/promises.sql"),
    include_str!("../steps/children.sql"),
    include_str!("../schedule/rule.sql"),
    include_str!("../schedule/schedule.sql"),
    include_str!("../metrics/log.sql"),
    include_str!("../metrics/rollup.sql"),
    include_str!("../admin/counts.sql"),
    include_str!("../admin/running.sql"),
    include_str!("../admin/stats.sql"),
    include_str!("../admin/tenants.sql"),
    include_str!("../admin/failures.sql"),
    include_str!("../admin/search.sql"),
    include_str!("../admin/inspect.sql"),
    include_str!("../admin/repair.sql"),
    include_str!("../admin/erase.sql"),
    include_str!("../admin/bloat.sql"),
    include_str!("../upkeep/heartbeat.sql"),
    include_str!("../upkeep/upkeep.sql"),
    include_str!("../claim/consumer.sql"),
    include_str!("../holder/takeover.sql"),
    include_str!("../runs/tables.sql"),
    include_str!("../runs/tasks.sql"),
    include_str!("../runs/sessions.sql"),
    include_str!("../runs/lists.sql"),
    include_str!("../runs/outcomes.sql"),
    include_str!("../runs/progress.sql"),
    include_str!("roles.sql"),
];

/// What an upgrade does before it creates the current schema, and what it does afterwards.
const BEFORE_UPGRADE: &[&str] =
    &[include_str!("upgrade/refuse.sql"), include_str!("upgrade/stop_old.sql"), include_str!("upgrade/set_aside.sql")];
const AFTER_UPGRADE: &[&str] = &[include_str!("upgrade/copy.sql"), include_str!("upgrade/drop_old.sql")];

/// Stands for `{entry}` in the header of a function that clients call.
///
/// A queue can go from empty to millions of rows between two ANALYZEs, so plans are kept on the indexes whatever the
/// statistics say. Such plans seem costly to the planner, which would then compile them. With `row_security` off, a
/// policy that would hide tasks is an error, where it would otherwise make a full queue look empty.
const ENTRY: &str = "SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan SET enable_seqscan = off \
    SET enable_bitmapscan = off SET enable_sort = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off \
    SET row_security = off";

/// Stands for `{bounded_entry}`, in a function that only the library calls and that must not wait long for a lock.
const BOUNDED_ENTRY: &str = "{entry} SET lock_timeout = '2s'";

/// How an upgrade treats whoever is using the old schema.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// How long it waits for transactions that hold the tables.
    pub for_locks: Duration,
    /// How long it waits for the running tasks of old processes. With `None` it refuses to upgrade under them.
    pub for_tasks: Option<Duration>,
}

pub(super) fn script(schema: &Schema, patience: Patience) -> String {
    // `$` is escaped too, or a name could end the block that it stands in.
    let literal = schema.name.replace('\\', r"\\").replace('\'', "''").replace('$', r"\x24");
    include_str!("migrate.sql")
        .replace("{before_upgrade}", &BEFORE_UPGRADE.join("\n"))
        .replace("{definitions}", &DEFINITIONS.join("\n"))
        .replace("{after_upgrade}", &AFTER_UPGRADE.join("\n"))
        .replace("{bounded_entry}", BOUNDED_ENTRY)
        .replace("{entry}", ENTRY)
        .replace("{lock_wait}", &to_seconds(patience.for_locks).to_string())
        .replace("{stop_old}", &patience.for_tasks.map_or("NULL".into(), |time| to_seconds(time).to_string()))
        .replace("{version}", &FORMAT.to_string())
        .replace("{schema}", &format!("E'{literal}'"))
}

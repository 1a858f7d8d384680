//! Concurrency limits, rates, holds and fairness between tenants.

mod concurrency;
mod fairness;
mod rate;
mod settings;

use std::time::Duration;

use pgwake::{Claim, Kind, NewTask, Queue, Task};

use crate::support::db::Db;

/// Enqueues `count` tasks for a tenant. The name "-" stands for no tenant.
fn fill(queue: &Queue, tenant: &str, count: usize) {
    queue.enqueue_many((0..count).map(|_| task_of(tenant))).unwrap();
}

fn task_of(tenant: &str) -> NewTask {
    if tenant == "-" { NewTask::new("x") } else { NewTask::new("x").tenant(tenant) }
}

/// Claims until nothing more may start.
fn take_all<K: Kind>(queue: &Queue<K>) -> Vec<Claim<K>> {
    std::iter::from_fn(|| queue.fetch_blocking(Duration::ZERO).unwrap()).collect()
}

/// The tasks' tenants, run together.
fn tenants(tasks: &[Task]) -> String {
    tasks.iter().map(|task| task.tenant().unwrap_or("-")).collect()
}

/// Claims from `q` as a worker does, and returns the tenants of what it got, run together.
fn claim_many(db: &Db, wanted: usize, ahead: usize) -> String {
    db.value(&format!(
        "SELECT coalesce(string_agg(coalesce(tenant, '-'), '' ORDER BY array_position(start_order, id), n), '')
         FROM pgwake.poll('q', false, {wanted}, {ahead}, 1000000, 'any', 7, 3600, NULL, 1, 1, false, NULL, NULL, NULL),
              unnest(ids, tenants) WITH ORDINALITY task (id, tenant, n)"
    ))
}

/// How many rows and index entries of `work` a claim of one task from `q` reads.
fn rows_read_by_a_claim(db: &Db) -> i64 {
    let mut client = db.client();
    let mut transaction = client.transaction().unwrap();
    let claim = "SELECT pgwake.poll('q', false, 1, 0, 0, 'any', 7, 3600, NULL, 1, 1, false, NULL, NULL, NULL)";
    db.execute_in(&mut transaction, claim);
    let read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
                WHERE oid = 'pgwake.work'::regclass
                   OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'pgwake.work'::regclass)";
    transaction.query_one(&db.sql(read), &[]).unwrap().get(0)
}
